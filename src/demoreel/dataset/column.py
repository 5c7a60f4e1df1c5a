"""The one seam between formats and everything else."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from demoreel.dataset.field import Field
from demoreel.dataset.row_runs import RowRuns
from demoreel.errors import DataError


class Gap(NamedTuple):
    """From `first_step` to its end, an episode's rows are not there. `reason` names the file and the cause."""

    first_step: int
    reason: str


def starts_of(lengths: np.ndarray | list[int]) -> np.ndarray:
    """The first row of each episode, and then the total."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def runs(*keys: np.ndarray) -> Iterator[tuple[int, int]]:
    """Start and stop of each stretch in which none of the equally long `keys` changes."""
    changes = np.logical_or.reduce([key[1:] != key[:-1] for key in keys])
    edges = [0, *(np.flatnonzero(changes) + 1).tolist(), len(keys[0])] if len(keys[0]) else []
    return pairwise(edges)


class Column(ABC):
    """One field over a whole dataset. Rows are numbered through the episodes: step `s` of `e` is `starts[e] + s`.

    Making a column is cheap, and reading it is safe from many threads at once.
    """

    # True if a read is a plain copy from memory, which is not worth a thread.
    in_memory = False
    # True if a frame is had only by decoding video.
    is_video = False
    # True if the values are a slice of another field's.
    is_slice = False

    def __init__(self, field: Field, starts: np.ndarray, gaps: Mapping[int, Gap] | None = None) -> None:
        self.field = field
        self.starts = starts
        self.gaps = dict(gaps or {})

    def prepare(self) -> None:  # noqa: B027
        """Do now the loading that the first read would do."""

    def build_index(self) -> None:
        """Put in the cache now all that later reads would, but for copies of frames."""
        self.prepare()

    def release(self) -> None:  # noqa: B027
        """Let go of the memory that a long scan has touched. Reads still work."""

    @abstractmethod
    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        """Fill `out`, which is contiguous, with `rows`. They come in any order and may repeat."""

    def read_runs(self, runs: RowRuns) -> np.ndarray | None:
        """A new array [B, T, ...] of these rows; None if the column has no quicker way than `read`."""
        return None

    def each(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Ascending `rows` one at a time, for work that is done per frame. Each is valid until the next is taken."""
        out = np.empty((1, *self.field.shape), self.field.dtype)
        for position in range(len(rows)):
            self.read(rows[position : position + 1], out)
            yield out[0]

    def absent(self, rows: np.ndarray) -> np.ndarray | None:
        """Which rows the recorder marked as having no value; None if the column has no such rows."""
        return None

    def origin(self, episode: int) -> "tuple[Column, int] | None":
        """The column that holds this episode's rows, unchanged and whole, and its number there; None if edited."""
        return self, episode

    def uncut(self, episode: int) -> "tuple[Column, int]":
        """The column that holds this episode with the steps that edits have left out, and its number there."""
        return self, episode

    def holes(self) -> Mapping[int, str]:
        """Rows outside `gaps` that an index shows to be unreadable, and why. Of a run of them, the first is enough."""
        return {}

    def locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The episode and step of each row. Raises DataError for a row in a gap."""
        episodes = self.starts.searchsorted(rows, side="right") - 1
        steps = rows - self.starts[episodes]
        if self.gaps:
            for episode, step in zip(episodes.tolist(), steps.tolist(), strict=True):
                if episode in self.gaps and step >= self.gaps[episode].first_step:
                    raise DataError(self.gaps[episode].reason)
        return episodes, steps


class DecodedColumn(Column):
    """A column whose rows are costly and come one at a time. A read decodes each distinct row once."""

    @abstractmethod
    def each(self, rows: np.ndarray) -> Iterator[np.ndarray]: ...

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        slots: dict[int, list[int]] = {}
        for slot, row in enumerate(rows.tolist()):
            slots.setdefault(row, []).append(slot)
        distinct = sorted(slots)
        for row, value in zip(distinct, self.each(np.array(distinct, np.int64)), strict=True):
            if value.shape != self.field.shape or value.dtype != self.field.dtype:
                resizing_helps = self.field._is_picture and value.shape[:2] != self.field.shape[:2]
                raise DataError(
                    f"A step is {value.dtype} {value.shape}, but the field is {self.field.dtype} {self.field.shape}."
                    + (" Frames of mixed sizes need Window(size=...)." if resizing_helps else "")
                )
            for slot in slots[row]:
                out[slot] = value


def first_failure(column: Column, rows: np.ndarray) -> tuple[int, Exception] | None:
    """After a read of `rows` has failed: the position of the first that fails alone, and its error."""
    out = np.empty((1, *column.field.shape), column.field.dtype)
    for position in range(len(rows)):
        try:
            column.read(rows[position : position + 1], out)
        except Exception as error:
            return position, error
    return None
