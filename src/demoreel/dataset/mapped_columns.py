"""Columns whose rows are rows of others: some steps or episodes of one, or several end to end."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from demoreel.dataset.column import NO_HOLES, Column, Gap, Holes, runs, starts_of
from demoreel.dataset.field import Field
from demoreel.errors import Problem
from demoreel.runtime.threads import Once


@dataclass(frozen=True)
class KeptSteps:
    """Which steps of each episode stay. They ascend, and lie from `firsts` up to `stops`."""

    before: np.ndarray  # each episode's length
    firsts: np.ndarray
    stops: np.ndarray
    lengths: np.ndarray
    listed: np.ndarray | None = None  # every episode's steps, end to end, unless they are consecutive

    @cached_property
    def _starts(self) -> np.ndarray:
        return starts_of(self.lengths)

    def recorded(self, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Return the number that each step had before the edit. A field's extra last row is the one at `stops`."""
        if self.listed is None:
            return self.firsts[episodes] + steps
        beyond = steps - self.lengths[episodes]
        within = self.listed.take(self._starts[episodes] + steps, mode="clip")
        return np.where(beyond < 0, within, self.stops[episodes] + beyond)


class _RowMap(Protocol):
    """Says which row of which inner column each row of a mapped column is."""

    inners: Sequence[Column]
    starts: np.ndarray

    def find(self, rows: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
        """Return which of `inners` holds each row (None if there is only one), and the row's number there."""
        ...

    def gaps(self) -> dict[int, Gap]: ...

    def origin(self, episode: int) -> tuple[Column, int] | None: ...

    def uncut(self, episode: int) -> tuple[Column, int]: ...


class _KeptRows:
    def __init__(self, inner: Column, kept: KeptSteps) -> None:
        self._inner, self._kept = inner, kept
        self.inners: Sequence[Column] = [inner]
        self.starts = starts_of(np.diff(inner.starts) - kept.before + kept.lengths)

    def find(self, rows: np.ndarray) -> tuple[None, np.ndarray]:
        episodes = self.starts.searchsorted(rows, side="right") - 1
        return None, self._inner.starts[episodes] + self._kept.recorded(episodes, rows - self.starts[episodes])

    def gaps(self) -> dict[int, Gap]:
        gaps = {}
        for episode, gap in self._inner.gaps.items():
            steps = np.arange(self.starts[episode + 1] - self.starts[episode])
            readable = int(self._kept.recorded(np.full(len(steps), episode), steps).searchsorted(gap.first_step))
            if readable < len(steps):
                gaps[episode] = Gap(readable, gap.reason)
        return gaps

    def origin(self, episode: int) -> tuple[Column, int] | None:
        return self._inner.origin(episode) if self._kept.lengths[episode] == self._kept.before[episode] else None

    def uncut(self, episode: int) -> tuple[Column, int]:
        return self._inner.uncut(episode)


class _JoinedRows:
    def __init__(self, inners: Sequence[Column]) -> None:
        self.inners = inners
        self.starts = starts_of(np.concatenate([np.diff(inner.starts) for inner in inners]))
        self._first_episodes = starts_of([len(inner.starts) - 1 for inner in inners])
        self._first_rows = self.starts[self._first_episodes]

    def find(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        owners = self._first_rows.searchsorted(rows, side="right") - 1
        return owners, rows - self._first_rows[owners]

    def gaps(self) -> dict[int, Gap]:
        pairs = zip(self._first_episodes.tolist(), self.inners, strict=False)
        return {first + episode: gap for first, inner in pairs for episode, gap in inner.gaps.items()}

    def origin(self, episode: int) -> tuple[Column, int] | None:
        inner, number = self._owner(episode)
        return inner.origin(number)

    def uncut(self, episode: int) -> tuple[Column, int]:
        inner, number = self._owner(episode)
        return inner.uncut(number)

    def _owner(self, episode: int) -> tuple[Column, int]:
        owner = int(self._first_episodes.searchsorted(episode, side="right")) - 1
        return self.inners[owner], episode - self._first_episodes.item(owner)


class _FirstRows:
    def __init__(self, inner: Column, episodes: np.ndarray, lengths: np.ndarray) -> None:
        self._inner, self._episodes, self._lengths = inner, episodes, lengths
        self.inners: Sequence[Column] = [inner]
        self.starts = starts_of(lengths)
        self._shifts = inner.starts[episodes] - self.starts[:-1]

    def find(self, rows: np.ndarray) -> tuple[None, np.ndarray]:
        return None, rows + self._shifts[self.starts.searchsorted(rows, side="right") - 1]

    def gaps(self) -> dict[int, Gap]:
        gaps = enumerate(map(self._inner.gaps.get, self._episodes.tolist()))
        return {episode: gap for episode, gap in gaps if gap and gap.first_step < self._lengths[episode]}

    def origin(self, episode: int) -> tuple[Column, int] | None:
        number = self._episodes.item(episode)
        is_whole = self._lengths[episode] == self._inner.starts[number + 1] - self._inner.starts[number]
        return self._inner.origin(number) if is_whole else None

    def uncut(self, episode: int) -> tuple[Column, int]:
        return self._inner.uncut(self._episodes.item(episode))


class _MappedColumn(Column):
    """Reads its rows from the inner columns, and leaves it to them to refuse a row in a gap."""

    def __init__(self, field: Field, row_map: _RowMap) -> None:
        super().__init__(field, row_map.starts, row_map.gaps())
        self._map = row_map
        self._prepared = Once(self._prepare_inners)
        self.inherit_abilities(row_map.inners)

    def prepare(self) -> None:
        self._prepared()

    def build_index(self) -> None:
        for inner in self._map.inners:
            inner.build_index()

    def release(self) -> None:
        for inner in self._map.inners:
            inner.release()

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        for inner, slots, inner_rows in self._by_owner(rows):
            if len(inner_rows) == len(rows):
                inner.read(inner_rows, out)
            else:
                values = np.empty((len(inner_rows), *out.shape[1:]), out.dtype)
                inner.read(inner_rows, values)
                out[slots] = values

    def each(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        for inner, inner_rows in self._in_order(rows):
            yield from inner.each(inner_rows)

    def encoded(self, rows: np.ndarray) -> Iterator[bytes | bytearray]:
        for inner, inner_rows in self._in_order(rows):
            yield from inner.encoded(inner_rows)

    def holes(self) -> Holes:
        theirs = {inner: inner.holes() for inner in self._map.inners}
        if not any(theirs.values()):
            return NO_HOLES
        is_hole = np.zeros(self.starts[-1], bool)
        for inner, slots, inner_rows in self._by_owner(np.arange(len(is_hole))):
            is_hole[slots] = theirs[inner].covers(inner_rows)

        def reason(row: int) -> Problem:
            ((inner, _, inner_rows),) = self._by_owner(np.array([row]))
            return theirs[inner][inner_rows.item()]

        return Holes.where(is_hole, reason)

    def absent(self, rows: np.ndarray) -> np.ndarray | None:
        absent = None
        for inner, slots, inner_rows in self._by_owner(rows.reshape(-1)):
            if (flags := inner.absent(inner_rows)) is not None:
                absent = np.zeros(rows.size, bool) if absent is None else absent
                absent[slots] = flags
        return None if absent is None else absent.reshape(rows.shape)

    def origin(self, episode: int) -> tuple[Column, int] | None:
        return self._map.origin(episode)

    def uncut(self, episode: int) -> tuple[Column, int]:
        return self._map.uncut(episode)

    def _prepare_inners(self) -> None:
        for inner in self._map.inners:
            inner.prepare()  # which may find more gaps
        self.gaps = self._map.gaps()

    def _by_owner(self, rows: np.ndarray) -> Iterator[tuple[Column, np.ndarray | slice, np.ndarray]]:
        owners, inner_rows = self._map.find(rows)
        if owners is None:
            yield self._map.inners[0], slice(None), inner_rows
            return
        for owner in np.unique(owners).tolist():
            slots = np.flatnonzero(owners == owner)
            yield self._map.inners[owner], slots, inner_rows[slots]

    def _in_order(self, rows: np.ndarray) -> Iterator[tuple[Column, np.ndarray]]:
        owners, inner_rows = self._map.find(rows)
        owners = np.zeros(len(rows), np.int64) if owners is None else owners
        turns = np.cumsum(np.diff(inner_rows, prepend=0) < 0)  # an inner column is owed ascending rows
        return ((self._map.inners[owners.item(start)], inner_rows[start:stop]) for start, stop in runs(owners, turns))


def keep_steps(column: Column, kept: KeptSteps) -> Column:
    return _MappedColumn(column.field, _KeptRows(column, kept))


def concatenate(field: Field, columns: Sequence[Column]) -> Column:
    return _MappedColumn(field, _JoinedRows(columns))


def keep_first_rows(column: Column, episodes: np.ndarray, lengths: np.ndarray) -> Column:
    """The first `lengths` rows of these `episodes`, which may come in any order."""
    return _MappedColumn(column.field, _FirstRows(column, episodes, lengths))
