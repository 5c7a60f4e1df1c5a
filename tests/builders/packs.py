"""A dataset in memory with everything that a pack must keep, and a comparison of any two datasets.

`python tests/builders/packs.py FOLDER` writes it as a pack, which is how the fixtures were made.
"""

import copy
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import demoreel as dr
from demoreel.dataset.column import Column, Gap, starts_of
from demoreel.dataset.field import TEXT, Field
from demoreel.dataset.source import Source
from demoreel.dataset.view import View
from demoreel.errors import DamageError, Problem

LENGTHS = [5, 1, 7, 3]
# The fixture of version 1 holds these. Add to them in a test, not here.
META = {
    "plain": {"none": None, "flag": True, "count": 2**70, "rate": 0.1, "words": ["a", "\udcff"]},
    "array": np.arange(6, dtype=np.int16).reshape(2, 3),
    "strings": np.array([["a", b"b"]], object),
    "scalar": np.float32(0.1),
    "bytes": b"\x00\xff",
    "tuple": (1, float("inf")),
    "by_number": {3: "three"},
    "lookalike": {"$type": "bytes", "value": "not bytes"},
}


class ArrayColumn(Column):
    """`faults` are rows that raise, and `absent` those that are marked as having no value."""

    def __init__(self, values, lengths=LENGTHS, kind="numeric", names=None, gaps=None, absent=(), faults=()):
        super().__init__(Field(values.shape[1:], values.dtype, kind, names), starts_of(lengths), gaps)
        self.values, self.marked, self.faults = values, list(absent), list(faults)
        self.rows_read = []

    def read(self, rows, out):
        self.locate(rows)
        for row in np.intersect1d(rows, self.faults).tolist():
            raise DamageError(f"row {row} is torn")
        self.rows_read += rows.tolist()
        out[...] = self.values[rows]

    def absent(self, rows):
        return np.isin(rows, self.marked) if self.marked else None


def spy_on_reads(column):
    """Returns a list, to which every row that is read from this column from now on is added."""
    seen, name = [], "read" if column.in_memory else "each"
    real = getattr(column, name)
    setattr(column, name, lambda rows, *out: seen.extend(rows.tolist()) or real(rows, *out))
    return seen


def frames(count, height=12, width=16, channels=(3,)):
    """Smooth, and different in each frame and channel."""
    row, y, x, channel = np.ogrid[:count, :height, :width, : channels[0] if channels else 1]
    levels = 10 + row * 5 % 90 + y * 40 // height + x * 40 // width + channel * 20
    return levels.astype(np.uint8).reshape(count, height, width, *channels)


def columns():
    steps = sum(LENGTHS)
    row = np.arange(steps)
    force = np.where(np.isin(row, [3, 4, 5, 15]), np.nan, row / 4)
    text = np.array([["pick", "", "café \udcff"][number % 3] for number in row], TEXT)
    return {
        "action": ArrayColumn(np.stack([row / 8, -row], axis=1).astype("f4"), names=("x", "y")),
        "obs/state": ArrayColumn(np.arange((steps + 4) * 6).reshape(-1, 2, 3), np.add(LENGTHS, 1)),
        "obs/camera": ArrayColumn(frames(steps), kind="image", gaps={2: Gap(4, Problem("camera.mp4 is cut off"))}),
        "obs/depth": ArrayColumn(frames(steps, channels=()).astype("u2") * 257, kind="depth", faults=[1, 2]),
        "force": ArrayColumn(force, absent=[3, 4, 5, 15]),
        "done": ArrayColumn(np.isin(row + 1, starts_of(LENGTHS))),
        "note": ArrayColumn(text, kind="text", absent=[7], faults=[7]),
        "time": ArrayColumn(1e9 + row / 30),
        "task": ArrayColumn(np.repeat(np.array(["lift", "push", "lift", "pour"], TEXT), LENGTHS), kind="text"),
    }


def dataset(folder, chosen=None, lengths=LENGTHS, **changes):
    """Of `columns()`, or else of the `chosen` columns and sound. Its path is a file in `folder`."""
    path = folder / "source.bin"
    if not path.exists():
        path.write_bytes(b"recording")
    task = ArrayColumn(np.full(sum(lengths), "", TEXT), lengths, "text")
    source = Source(
        format="memory",
        path=path,
        ids=[f"run_{number}" for number in range(len(lengths))],
        lengths=np.array(lengths),
        columns=columns() if chosen is None else {"task": task, **chosen},
        meta=lambda episode: {"number": episode, **META},
    )
    if chosen is None:
        splits = {"train": np.array([0, 1, 3]), "valid": np.array([2])}
        source = replace(source, fps=30.0, time_key="time", splits=splits, missing=[Problem("camera.mp4 is cut off")])
    source = replace(source, **changes)
    return dr.Dataset(View(source, lambda: source))


def open_partial(path, **options):
    with pytest.warns(dr.DataWarning, match="only partly there"):
        return dr.open(path, **options)


def assert_identical(got, want):
    """Equal in type and in bits, at every depth."""
    if isinstance(want, dict):  # a copy of an episode's read-only meta has the plain types
        got, want = copy.deepcopy((got, want))
    assert type(got) is type(want)
    if isinstance(want, dict):
        assert_identical(list(got.items()), list(want.items()))
    elif isinstance(want, list | tuple):
        for pair in zip(got, want, strict=True):
            assert_identical(*pair)
    elif isinstance(want, np.ndarray | np.generic):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        assert_identical(*(value.tolist() if want.dtype.hasobject else value.tobytes() for value in (got, want)))
    else:
        assert repr(got) == repr(want)


def assert_same_dataset(got, want, lossy=()):
    assert (dict(got.fields), list(got.fields)) == (dict(want.fields), list(want.fields))
    assert (got.fps, got.splits) == (want.fps, want.splits)
    for ours, theirs in zip(got, want, strict=True):
        assert_identical([ours.id, len(ours), ours.meta], [theirs.id, len(theirs), theirs.meta])
        assert_identical(ours.timestamps, theirs.timestamps)
        for key in want.fields:
            assert ours[key].shape == theirs[key].shape
            for step in range(len(theirs[key])):
                _assert_same_step(ours[key], theirs[key], step, key in lossy)


def _assert_same_step(ours, theirs, step, is_lossy):
    try:
        expected = theirs[step : step + 1]
    except dr.DataError:
        with pytest.raises(dr.DataError):
            ours[step]
    else:
        if is_lossy:
            np.testing.assert_allclose(ours[step : step + 1], expected, atol=6)
        else:
            assert_identical(ours[step : step + 1], expected)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        dr.pack(dataset(Path(scratch)), sys.argv[1], frames="jpeg")
