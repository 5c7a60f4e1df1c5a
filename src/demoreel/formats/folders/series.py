"""What an index is made from: a key's rows, the recording that holds them, and the episode that has steps."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from demoreel.dataset.field import Field, as_text
from demoreel.dataset.small_columns import SMALL_STEP_BYTES
from demoreel.errors import Problem
from demoreel.formats.alignment import DAMAGED, EMPTY
from demoreel.formats.folders.contents import Stored

ENCODED: tuple[str, ...] = ()  # as the names of a series' field, it tells that the rows are image files
Values = dict[str, str]  # of placeholders
USUAL_EXTRA_ROWS = (0, 1)  # many recorders also keep what they saw after the last action


@dataclass
class Series:
    """The rows of one key in one episode.

    `data` has an entry for each row: the value itself, a PLACE, or its row in the `sources`, which are videos or
    leaves of the HDF5 index. `numbers` and `times` (in nanoseconds) are the rows' own, if they have any.
    """

    field: Field
    holder: Literal["values", "places", "video", "hdf5"]
    data: np.ndarray
    file: int
    sources: Mapping[int, int] = dataclasses.field(default_factory=dict)  # the number of each, and its count of rows
    numbers: np.ndarray | None = None
    times: np.ndarray | None = None
    status: np.ndarray | None = None
    faults: Mapping[int, Problem] = dataclasses.field(default_factory=dict)  # by row
    has_file_per_row: bool = False
    may_be_cut: bool = False
    order: Literal["as saved", "by step", "repeats", "unknown"] = "as saved"
    stored: Stored | None = None  # of HDF5
    stream: int = 0
    values: Values = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.data)

    def read(self) -> np.ndarray:
        """Return the values of a series that is small."""
        if self.stored is None:
            return self.data
        values = self.stored.read()[self.data]
        return np.frompyfunc(as_text, 1, 1)(values) if self.field.kind == "text" else values

    @property
    def is_small(self) -> bool:
        return self.holder == "values" or (self.holder == "hdf5" and self.field.nbytes <= SMALL_STEP_BYTES)

    def take(self, rows: np.ndarray) -> "Series":
        taken = {name: own[rows] for name in ("numbers", "times", "status") if (own := getattr(self, name)) is not None}
        faults = {
            new: self.faults[old] for new, old in enumerate(rows.tolist() if self.faults else ()) if old in self.faults
        }
        return replace(self, data=self.data[rows], faults=faults, **taken)


@dataclass
class Recording:
    """All that the files hold of one episode, or of several that the layout cuts apart."""

    id: str
    values: Values
    series: dict[str, Series] = field(default_factory=dict)
    meta: dict[str, Any] = field(default_factory=dict)
    faults: dict[int, Problem] = field(default_factory=dict)  # by stream
    table_rows: tuple[np.ndarray, int] | None = None  # its rows in a table of all episodes, and that table's count
    span: tuple[int, int] | None = None  # the numbers of its steps, if it was cut out


class Lined(NamedTuple):
    """For each step, the row of the series that stands for it, and the step's status."""

    series: Series
    rows: np.ndarray
    status: np.ndarray
    by: str = "row"


@dataclass
class Episode:
    """A recording with its steps. `own_rows` are the rows of its `clock`, the series that gives the steps."""

    recording: Recording
    clock: Series
    own_rows: np.ndarray
    numbers: np.ndarray | None
    times: np.ndarray | None
    lined: dict[str, Lined | Problem] = field(default_factory=dict)
    lost_first: int = 0  # how many rows its table lacks at the start, going by the numbers in other episodes
    kept: slice = field(default_factory=lambda: slice(0, 0))

    def __len__(self) -> int:
        return len(self.own_rows)


def series_by_key(recordings: list[Recording]) -> dict[str, list[Series]]:
    found = defaultdict(list)
    for recording in recordings:
        for key, series in recording.series.items():
            found[key].append(series)
    return dict(found)


def holding(series: Series, values: np.ndarray) -> Series:
    own = replace(series.field, dtype=values.dtype)
    return replace(series, field=own, holder="values", data=values, stored=None, sources={}, faults={})


def row_status(
    count: int, absent: np.ndarray | None = None, faults: Mapping[int, Problem] | None = None
) -> np.ndarray | None:
    status = np.zeros(count, np.uint8) if absent is None else (absent * EMPTY).astype(np.uint8)
    status[list(faults or ())] = DAMAGED
    return status if status.any() else None


def joined_key(prefix: str, name: str) -> str:
    return "/".join(filter(None, [prefix, name]))
