"""The column, which is the one seam between formats and everything else, and the tables of rows that it cannot read."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from demoreel.dataset.field import Field
from demoreel.errors import DamageError, Problem


class Gap(NamedTuple):
    """From `first_step` to its end, an episode's rows are not there. `reason` names the file and the cause."""

    first_step: int
    reason: Problem


class LostRows(NamedTuple):
    """The rows from `start` up to `stop` cannot be read. `reason` names the file and the cause."""

    start: int
    stop: int
    reason: Problem


class Holes(Mapping[int, Problem]):
    """Rows that cannot be read, wherever they lie in their episodes. It maps each such row to the reason.

    There can be millions, so they are held as ascending `spans` of a start and a stop, and `reason` words the message
    for a row only when that is asked for.
    """

    def __init__(self, spans: Sequence[tuple[int, int]] | np.ndarray, reason: Callable[[int], Problem]) -> None:
        self._edges = np.array(spans, np.int64).reshape(-1)
        self._reason = reason

    @classmethod
    def where(cls, is_hole: np.ndarray, reason: Callable[[int], Problem]) -> "Holes":
        """Make the table from a flag for every row."""
        return cls(np.flatnonzero(np.diff(is_hole, prepend=False, append=False)), reason)

    @classmethod
    def of(cls, reasons: Mapping[int, Problem]) -> "Holes":
        """Make the table from the reason for each row."""
        return cls([(row, row + 1) for row in sorted(reasons)], reasons.__getitem__)

    def covers(self, rows: np.ndarray) -> np.ndarray:
        """Return a flag for each of `rows`, which is True if it is a hole."""
        return self._edges.searchsorted(rows, side="right") % 2 == 1

    def require_readable(self, rows: np.ndarray) -> None:
        """Raise DataError for the first of `rows` that is a hole."""
        if len(self._edges) and (is_hole := self.covers(rows)).any():
            raise DamageError(self._reason(rows.item(is_hole.argmax())))

    def __getitem__(self, row: int) -> Problem:
        if not self.covers(np.array(row)):
            raise KeyError(row)
        return self._reason(row)

    def __iter__(self) -> Iterator[int]:
        return (row for start, stop in self._edges.reshape(-1, 2).tolist() for row in range(start, stop))

    def __len__(self) -> int:
        return int((self._edges[1::2] - self._edges[::2]).sum())


NO_HOLES = Holes.of({})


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

    # A subclass declares its abilities here. `inherit_abilities` gives them to a column that is made of others.
    # True if a read is a plain copy from memory, which is not worth a thread.
    in_memory = False
    # True if a frame is had only by decoding video.
    is_video = False
    # True if the rows come from several columns, which may store them in different ways.
    is_merged = False
    # True if the values are a slice of another field's.
    is_slice = False
    # True if `each` may give frames of other sizes than the field's, which `read` refuses.
    sizes_vary = False
    # True if `each` is the best way through many rows, since it keeps its place in a video or a chunk.
    keeps_place = False
    # True if the column can give `encoded` rows.
    is_encoded = False
    # The name of the Zarr codec that is applied last, by which a recorder may be known.
    codec: str | None = None

    def __init__(self, field: Field, starts: np.ndarray, gaps: Mapping[int, Gap] | None = None) -> None:
        self.field = field
        self.starts = starts
        self.gaps = dict(gaps or {})

    def inherit_abilities(self, inners: "Sequence[Column]") -> None:
        """Take the abilities of the columns from which this one gets its rows."""
        self.in_memory = all(inner.in_memory for inner in inners)
        self.is_video = any(inner.is_video for inner in inners)
        self.is_merged = len(inners) > 1 or any(inner.is_merged for inner in inners)
        self.is_slice = all(inner.is_slice for inner in inners)
        self.sizes_vary = any(inner.sizes_vary for inner in inners)
        self.keeps_place = any(inner.keeps_place for inner in inners)
        self.is_encoded = all(inner.is_encoded for inner in inners)
        codecs = {inner.codec for inner in inners}
        self.codec = codecs.pop() if len(codecs) == 1 else None

    def is_encoded_in(self, episode: int) -> bool:
        """True if this episode's frames are stored as JPEG or PNG, whatever the others' are."""
        return self.is_encoded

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

    def read_boxes(self, rows: np.ndarray, boxes: np.ndarray, out: np.ndarray) -> None:
        """Do a `read` of frames that are to be cropped. The pixels outside each one's box may be left unfilled.

        `boxes` [N, 4] holds the top, left, height and width of each.
        """
        self.read(rows, out)

    def each(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Ascending `rows` one at a time, for work that is done per frame. Each is valid until the next is taken."""
        out = np.empty((1, *self.field.shape), self.field.dtype)
        for position in range(len(rows)):
            self.read(rows[position : position + 1], out)
            yield out[0]

    def each_compact(self, rows: np.ndarray) -> Iterator[Any]:
        """Do what `each` does, but a frame of video may come as a `YuvFrame`, which is half the size."""
        return self.each(rows)

    def chunks(self, rows: np.ndarray) -> np.ndarray:
        """A number for each row, which is the same for rows that are decoded from one key frame or compressed chunk."""
        return rows

    def encoded(self, rows: np.ndarray) -> Iterator[bytes | bytearray]:
        """The JPEG or PNG file of each row, as it is stored. Only a column that `is_encoded` has them."""
        raise NotImplementedError

    def absent(self, rows: np.ndarray) -> np.ndarray | None:
        """Which rows the recorder marked as having no value; None if the column has no such rows."""
        return None

    def origin(self, episode: int) -> "tuple[Column, int] | None":
        """The column that holds this episode's rows, unchanged and whole, and its number there; None if edited."""
        return self, episode

    def uncut(self, episode: int) -> "tuple[Column, int]":
        """The column that holds this episode with the steps that edits have left out, and its number there."""
        return self, episode

    def holes(self) -> Holes:
        """The rows outside `gaps` that an index shows to be unreadable: damaged, or `absent` where there is no NaN."""
        return NO_HOLES

    def locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The episode and step of each row. Raises DataError for a row in a gap."""
        episodes = self.starts.searchsorted(rows, side="right") - 1
        steps = rows - self.starts[episodes]
        if self.gaps:
            for episode, step in zip(episodes.tolist(), steps.tolist(), strict=True):
                if episode in self.gaps and step >= self.gaps[episode].first_step:
                    raise DamageError(self.gaps[episode].reason)
        return episodes, steps


class DecodedColumn(Column):
    """A column whose rows are costly and come one at a time. A read decodes each distinct row once."""

    sizes_vary = keeps_place = True

    @abstractmethod
    def each(self, rows: np.ndarray) -> Iterator[np.ndarray]: ...

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        read_through_each(self, rows, out)


class WrappedColumn(Column):
    """Another column with the same values, under another `field` if one is given. It forwards every ability.

    A subclass overrides only what it changes. One that changes values extends `ChangedColumn` instead, since the fast
    paths that this class forwards would hand out the inner column's values.
    """

    def __init__(self, inner: Column, field: Field | None = None) -> None:
        self.inner = inner
        self.field = field or inner.field
        self.starts = inner.starts
        self.inherit_abilities([inner])

    def __init_subclass__(cls) -> None:
        if cls.read is not WrappedColumn.read and cls.origin is WrappedColumn.origin:
            raise TypeError(f"{cls.__name__} reads values of its own, so it must extend ChangedColumn.")

    @property
    def gaps(self) -> dict[int, Gap]:  # type: ignore[override]
        return self.inner.gaps  # not a copy, because loading may find more

    def is_encoded_in(self, episode: int) -> bool:
        return self.inner.is_encoded_in(episode)

    def prepare(self) -> None:
        self.inner.prepare()

    def build_index(self) -> None:
        self.inner.build_index()

    def release(self) -> None:
        self.inner.release()

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        self.inner.read(rows, out)

    def read_boxes(self, rows: np.ndarray, boxes: np.ndarray, out: np.ndarray) -> None:
        self.inner.read_boxes(rows, boxes, out)

    def each(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        return self.inner.each(rows)

    def each_compact(self, rows: np.ndarray) -> Iterator[Any]:
        return self.inner.each_compact(rows)

    def chunks(self, rows: np.ndarray) -> np.ndarray:
        return self.inner.chunks(rows)

    def encoded(self, rows: np.ndarray) -> Iterator[bytes | bytearray]:
        return self.inner.encoded(rows)

    def absent(self, rows: np.ndarray) -> np.ndarray | None:
        return self.inner.absent(rows)

    def origin(self, episode: int) -> tuple[Column, int] | None:
        return self.inner.origin(episode)

    def uncut(self, episode: int) -> tuple[Column, int]:
        return self.inner.uncut(episode)

    def holes(self) -> Holes:
        return self.inner.holes()


class ChangedColumn(WrappedColumn):
    """Another column's rows with other values. It has the same damage, but offers no way to the stored values.

    `change` takes rows [N, ...] of the inner column and returns the same rows of `field`, without writing to its input.
    """

    def __init__(self, inner: Column, change: Callable[[np.ndarray], np.ndarray], field: Field | None = None) -> None:
        super().__init__(inner, field)
        self.change = change
        self.is_slice = self.is_encoded = False

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        out[...] = self.change(read_values(self.inner, rows))

    def each(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        for row in self.inner.each(rows):
            yield self.change(row[None] if isinstance(row, np.ndarray) else np.array([row], self.inner.field.dtype))[0]

    read_boxes = Column.read_boxes
    each_compact = Column.each_compact
    is_encoded_in = Column.is_encoded_in
    encoded = Column.encoded
    origin = Column.origin
    uncut = Column.uncut


def has_rows(column: Column) -> np.ndarray:
    """Return a flag for each episode, which is False if its gap begins at its first step."""
    flags = np.ones(len(column.starts) - 1, bool)
    flags[[episode for episode, gap in column.gaps.items() if not gap.first_step]] = False
    return flags


def readable_rows(column: Column, episode: int) -> np.ndarray:
    """Return an episode's rows, up to its gap if it has one."""
    rows = np.arange(column.starts[episode], column.starts[episode + 1])
    return rows[: column.gaps[episode].first_step] if episode in column.gaps else rows


def read_values(column: Column, rows: np.ndarray) -> np.ndarray:
    """Read `rows` into a new array."""
    out = np.empty((len(rows), *column.field.shape), column.field.dtype)
    column.read(rows, out)
    return out


def read_through_each(column: Column, rows: np.ndarray, out: np.ndarray) -> None:
    """Do a `read` by taking each distinct row once from `column.each`."""
    for value, slots in each_distinct(column.each, column.field, rows):
        for slot in slots:
            out[slot] = value


def each_distinct(
    each: Callable[[np.ndarray], Iterator[Any]], field: Field, rows: np.ndarray
) -> Iterator[tuple[Any, list[int]]]:
    """Take each distinct row once from `each`, check it against the field, and give it with its places in `rows`."""
    slots: dict[int, list[int]] = {}
    for slot, row in enumerate(rows.tolist()):
        slots.setdefault(row, []).append(slot)
    distinct = sorted(slots)
    for row, value in zip(distinct, each(np.array(distinct, np.int64)), strict=True):
        if value.shape != field.shape or value.dtype != field.dtype:
            resizing_helps = field.is_picture and value.shape[:2] != field.shape[:2]
            raise DamageError(
                f"A step is {value.dtype} {value.shape}, but the field is {field.dtype} {field.shape}."
                + (" Frames of mixed sizes need Window(size=...)." if resizing_helps else "")
            )
        yield value, slots[row]


def first_failure(column: Column, rows: np.ndarray) -> tuple[int, Exception] | None:
    """After a read of `rows` has failed: the position of the first that fails alone, and its error."""
    for position in range(len(rows)):
        try:
            read_values(column, rows[position : position + 1])
        except Exception as error:
            return position, error
    return None
