"""Columns whose rows are rows of others: some steps or episodes of one, or several end to end."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from demoreel.dataset.column import NO_HOLES, Column, Gap, Holes, read_values, runs, starts_of
from demoreel.dataset.field import Field
from demoreel.errors import Problem
from demoreel.runtime.threads import Once

_StepMap = Callable[[np.ndarray, np.ndarray], np.ndarray]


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


class _MappedColumn(Column):
    """Reads its rows from the inner columns, and leaves it to them to refuse a row in a gap."""

    def __init__(self, field: Field, inners: Sequence[Column], lengths: np.ndarray) -> None:
        super().__init__(field, starts_of(lengths))
        self._inners = inners
        self._prepared = Once(self._prepare_inners)
        self.gaps = self._find_gaps()
        self.inherit_abilities(inners)

    @abstractmethod
    def _find_rows(self, rows: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
        """Return which inner column holds each row (None if there is only one), and the row's number there."""

    @abstractmethod
    def _find_episode(self, episode: int) -> tuple[Column, int]:
        """Return the inner column that holds an episode, and the episode's number there."""

    @abstractmethod
    def _find_gaps(self) -> dict[int, Gap]: ...

    def prepare(self) -> None:
        self._prepared()

    def build_index(self) -> None:
        for inner in self._inners:
            inner.build_index()

    def release(self) -> None:
        for inner in self._inners:
            inner.release()

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        for inner, slots, inner_rows in self._by_owner(rows):
            if len(inner_rows) == len(rows):
                inner.read(inner_rows, out)
            else:
                out[slots] = read_values(inner, inner_rows)

    def read_boxes(self, rows: np.ndarray, boxes: np.ndarray, out: np.ndarray) -> None:
        owners = list(self._by_owner(rows))
        if len(owners) == 1:
            inner, _, inner_rows = owners[0]
            inner.read_boxes(inner_rows, boxes, out)
        else:
            self.read(rows, out)

    def each(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        for inner, inner_rows in self._in_order(rows):
            yield from inner.each(inner_rows)

    def each_compact(self, rows: np.ndarray) -> Iterator[Any]:
        for inner, inner_rows in self._in_order(rows):
            yield from inner.each_compact(inner_rows)

    def chunks(self, rows: np.ndarray) -> np.ndarray:
        chunks = np.empty(len(rows), np.int64)
        for inner, slots, inner_rows in self._by_owner(rows):
            chunks[slots] = inner.chunks(inner_rows) * len(self._inners) + self._inners.index(inner)
        return chunks

    def encoded(self, rows: np.ndarray) -> Iterator[bytes | bytearray]:
        for inner, inner_rows in self._in_order(rows):
            yield from inner.encoded(inner_rows)

    def holes(self) -> Holes:
        theirs = {inner: inner.holes() for inner in self._inners}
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
        inner, number = self._find_episode(episode)
        is_whole = self.starts[episode + 1] - self.starts[episode] == inner.starts[number + 1] - inner.starts[number]
        return inner.origin(number) if is_whole else None

    def uncut(self, episode: int) -> tuple[Column, int]:
        inner, number = self._find_episode(episode)
        return inner.uncut(number)

    def _prepare_inners(self) -> None:
        for inner in self._inners:
            inner.prepare()  # which may find more gaps
        self.gaps = self._find_gaps()

    def _by_owner(self, rows: np.ndarray) -> Iterator[tuple[Column, np.ndarray | slice, np.ndarray]]:
        owners, inner_rows = self._find_rows(rows)
        if owners is None:
            yield self._inners[0], slice(None), inner_rows
            return
        for owner in np.unique(owners).tolist():
            slots = np.flatnonzero(owners == owner)
            yield self._inners[owner], slots, inner_rows[slots]

    def _in_order(self, rows: np.ndarray) -> Iterator[tuple[Column, np.ndarray]]:
        owners, inner_rows = self._find_rows(rows)
        owners = np.zeros(len(rows), np.int64) if owners is None else owners
        ascents = np.cumsum(np.diff(inner_rows, prepend=0) < 0)  # an inner column is owed ascending rows
        return ((self._inners[owners.item(start)], inner_rows[start:stop]) for start, stop in runs(owners, ascents))


class _Concatenation(_MappedColumn):
    """Several columns, end to end."""

    def __init__(self, field: Field, inners: Sequence[Column]) -> None:
        self._first_episodes = starts_of([len(inner.starts) - 1 for inner in inners])
        super().__init__(field, inners, np.concatenate([np.diff(inner.starts) for inner in inners]))
        self._first_rows = self.starts[self._first_episodes]

    def _find_rows(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        owners = self._first_rows.searchsorted(rows, side="right") - 1
        return owners, rows - self._first_rows[owners]

    def _find_episode(self, episode: int) -> tuple[Column, int]:
        owner = int(self._first_episodes.searchsorted(episode, side="right")) - 1
        return self._inners[owner], episode - self._first_episodes.item(owner)

    def _find_gaps(self) -> dict[int, Gap]:
        pairs = zip(self._first_episodes.tolist(), self._inners, strict=False)
        return {first + episode: gap for first, inner in pairs for episode, gap in inner.gaps.items()}


class _Selection(_MappedColumn):
    """Some steps of some `episodes`. `recorded` takes its own episodes and steps, and returns the inner steps."""

    def __init__(self, inner: Column, episodes: np.ndarray, lengths: np.ndarray, recorded: _StepMap) -> None:
        self._inner, self._episodes, self._recorded = inner, episodes, recorded
        self._inner_starts = inner.starts[episodes]
        super().__init__(inner.field, [inner], lengths)

    def _find_rows(self, rows: np.ndarray) -> tuple[None, np.ndarray]:
        episodes = self.starts.searchsorted(rows, side="right") - 1
        return None, self._inner_starts[episodes] + self._recorded(episodes, rows - self.starts[episodes])

    def _find_episode(self, episode: int) -> tuple[Column, int]:
        return self._inner, self._episodes.item(episode)

    def _find_gaps(self) -> dict[int, Gap]:
        gaps = {}
        for episode in np.flatnonzero(np.isin(self._episodes, list(self._inner.gaps))).tolist():
            first_lost, reason = self._inner.gaps[self._episodes.item(episode)]
            steps = np.arange(self.starts[episode + 1] - self.starts[episode])
            readable = int(self._recorded(np.full(len(steps), episode), steps).searchsorted(first_lost))
            if readable < len(steps):
                gaps[episode] = Gap(readable, reason)
        return gaps


def keep_steps(column: Column, kept: KeptSteps) -> Column:
    lengths = np.diff(column.starts) - kept.before + kept.lengths
    return _Selection(column, np.arange(len(lengths)), lengths, kept.recorded)


def keep_first_rows(column: Column, episodes: np.ndarray, lengths: np.ndarray) -> Column:
    """The first `lengths` rows of these `episodes`, which may come in any order."""
    return _Selection(column, episodes, lengths, lambda _, steps: steps)


def concatenate(field: Field, columns: Sequence[Column]) -> Column:
    return _Concatenation(field, columns)
