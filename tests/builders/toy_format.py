"""A format as another package would add it: a `.toy` file is a NumPy archive of `lengths` and an array for each field.

Tests of what lies above the readers use it, so that they do not depend on any one of them.
"""

import sys

import numpy as np
import pytest

from demoreel.dataset.column import Column, Gap, starts_of
from demoreel.dataset.field import TEXT, TEXT_FIELD, Field, array_kind
from demoreel.dataset.source import Source
from demoreel.errors import Problem
from demoreel.formats import registry

NAME = "toy"
LENGTHS = [5, 3, 7, 4]
STARTS = starts_of(LENGTHS)


class ArrayColumn(Column):
    def __init__(self, key, values, starts, gaps):
        numeric = Field(values.shape[1:], values.dtype, array_kind(key, values.shape[1:], values.dtype))
        super().__init__(TEXT_FIELD if values.dtype.kind == "U" else numeric, starts, gaps)
        self.values = values.astype(TEXT) if values.dtype.kind == "U" else values
        self.rows_read = []

    def read(self, rows, out):
        self.locate(rows)
        self.rows_read += rows.tolist()
        out[...] = self.values[rows]


def recognizes(path):
    return path.suffix == ".toy"


def read(path, options):
    with np.load(path) as file:
        arrays = dict(file)
    lengths, cut = arrays.pop("lengths"), arrays.pop("cut").tolist()
    gaps = {episode: Gap(1, Problem(f"the camera of run_{episode} is cut off")) for episode in cut}
    columns = {
        key: ArrayColumn(key, values, starts_of(lengths), gaps if key == "camera" else {})
        for key, values in arrays.items()
    }
    return Source(
        format=NAME,
        path=path,
        ids=[f"run_{number}" for number in range(len(lengths))],
        lengths=lengths,
        columns=columns,
        meta=lambda episode: {"number": episode},
        time_key="time" if "time" in columns else None,
        splits={"train": np.arange(len(lengths) - 1), "val": np.array([len(lengths) - 1])},
        missing=[gap.reason for gap in gaps.values()],
        notes=[Problem("Frames are RGB. If they are not, pass channel_order='bgr'.")],
        unread={"blob": "it is opaque"},
    )


def write(path, lengths=LENGTHS, cut=(), **more):
    """Returns the arrays. The camera of each episode in `cut` has only its first frame."""
    rng, steps = np.random.default_rng(0), sum(lengths)
    arrays = {
        "action": rng.normal(size=(steps, 2)).astype(np.float32),
        "state": rng.normal(size=(steps, 3)),
        "camera": rng.integers(0, 256, (steps, 6, 8, 3), np.uint8),
        **more,
    }
    with path.open("wb") as file:
        np.savez(file, lengths=lengths, cut=np.array(cut, int), **arrays)
    return arrays


@pytest.fixture(scope="module", autouse=True)
def installed(tmp_path_factory):
    """As `pip install` would leave it. A test module gets it with `installed = toy_format.installed`."""
    folder = tmp_path_factory.mktemp("site-packages")
    record = folder / "toy_format-1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: toy-format\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text(f"[{registry.ENTRY_POINT_GROUP}]\n{NAME} = {__name__}\n")
    sys.path.append(str(folder))
    registry._installed_formats.cache_clear()
    yield
    sys.path.remove(str(folder))
    registry._installed_formats.cache_clear()
