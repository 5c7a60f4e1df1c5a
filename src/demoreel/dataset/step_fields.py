"""Keep the fields that speak of an episode's steps true when an edit leaves some out.

They are flags and sparse rewards, which mark an end or an event; counters; the numbers of goal steps; and the
observations of the next step. No format declares them, so they are known by their names and then by their values.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

import numpy as np

from demoreel.dataset.column import ChangedColumn, Column, runs, starts_of
from demoreel.dataset.mapped_columns import KeptSteps, cut
from demoreel.errors import DataError

_BEFORE = r"(.*[/.])?"
_FLAG = re.compile(
    _BEFORE + r"(is_)?(dones?|terminals?|terminated|terminations?|truncated|truncations?|timeouts?|success|fail"
    r"|terminate_episode)"
)
_REWARD = re.compile(_BEFORE + r"(rewards?|discounts?)")
_COUNTER = re.compile(_BEFORE + r"((frame|step)_(index|idx|id|number|count)|steps?|time_?steps?|elapsed_steps|t)")
_GOAL = re.compile(r"(task[/.]|.*(goal|waypoint|keyframe)s?[_/.])(step|frame|time_?step)s?(_(index|idx|id|number))?")
_NEXT = re.compile(r"next[_./](obs|observations?|states?)([/.].*)?")

# From an episode's recorded values, and the steps that stay, the values of those steps.
Rule = Callable[[np.ndarray, np.ndarray], np.ndarray]


def with_kept_steps(key: str, column: Column, kept: KeptSteps) -> Column:
    """The column after an edit. Most fields simply keep the values of the steps that stay."""
    name, field = key.lower(), column.field
    if _NEXT.fullmatch(name):
        return cut(column, _ends_of_spans(kept))
    if field.kind != "numeric" or field.shape not in ((), (1,)) or field.dtype.kind not in "buif":
        return cut(column, kept)
    if name == "index" and field.dtype.kind in "ui":  # LeRobot's, which counts through all episodes
        return _Restated(column, kept, _recounted, shifts=starts_of(kept.before - kept.lengths))
    if name == "is_first":
        return _Restated(column, kept, _since_previous)
    if name == "is_last":
        return _Restated(column, kept, _until_next, lost_end=True)
    if _FLAG.fullmatch(name):
        return _Restated(column, kept, _until_next)
    if _REWARD.fullmatch(name):
        return _Restated(column, kept, _sparse_until_next)
    if field.dtype.kind != "b" and _GOAL.fullmatch(name):
        return _Restated(column, kept, _renumbered)
    if field.dtype.kind != "b" and _COUNTER.fullmatch(name):
        return _Restated(column, kept, _recounted)
    return cut(column, kept)


def is_stale_as_goal(key: str, column: Column) -> bool:
    """Whether an edit has left out steps of this field, and did not know it for the numbers of goal steps."""
    if _GOAL.fullmatch(key.lower()):
        return False
    recorded = (column.uncut(episode) for episode in range(len(column.starts) - 1))
    return sum(own.starts[number + 1] - own.starts[number] for own, number in recorded) != column.starts[-1]


def _ends_of_spans(kept: KeptSteps) -> KeptSteps:
    """In place of each step that stays, the last one before the next that stays."""
    if kept.listed is None:
        return kept
    ends = np.roll(kept.listed, -1) - 1
    has_steps = kept.lengths > 0
    ends[np.cumsum(kept.lengths)[has_steps] - 1] = kept.stops[has_steps] - 1
    return replace(kept, listed=ends)


def _until_next(values: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """A step is flagged if it or any that is left out after it was."""
    return np.fmax.reduceat(values, steps)


def _since_previous(values: np.ndarray, steps: np.ndarray) -> np.ndarray:
    return np.fmax.reduceat(values[: steps[-1] + 1], np.append(0, steps[:-1] + 1))


def _sparse_until_next(values: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """A sparse reward has two values, of which the one that the episode does not begin with is the event."""
    if len(np.unique(values)) != 2 or not np.isfinite(values).all():
        return values[steps]
    return (np.fmax if values[0] == values.min() else np.fmin).reduceat(values, steps)


def _recounted(values: np.ndarray, steps: np.ndarray) -> np.ndarray:
    is_counter = (np.diff(values) == 1).all()
    return values[: len(steps)] if is_counter else values[steps]


def _renumbered(values: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """A goal is the first step that stays at or after it, or else the last. A negative number stands for none."""
    goals = values[steps]
    return np.where(goals >= 0, steps.searchsorted(goals).clip(max=len(steps) - 1), goals).astype(values.dtype)


class _Restated(ChangedColumn):
    """The steps that stay, with the values that `rule` gives. An extra last row stays as it is.

    With `lost_end`, an end that is lost to damage counts as flagged. `shifts` are taken off each episode's values.
    """

    def __init__(
        self, recorded: Column, kept: KeptSteps, rule: Rule, lost_end: bool = False, shifts: np.ndarray | None = None
    ) -> None:
        super().__init__(cut(recorded, kept), lambda values: values)
        self._recorded, self._kept, self._rule, self._lost_end, self._shifts = recorded, kept, rule, lost_end, shifts
        self._episode: Callable[[int], np.ndarray] = lru_cache(None)(self._restate)

    each = Column.each

    def uncut(self, episode: int) -> tuple[Column, int]:
        return self.inner.uncut(episode)

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        self.inner.read(rows, out)
        episodes, steps = self.locate(rows)
        for start, stop in runs(episodes):
            values, own = self._episode(episodes.item(start)), steps[start:stop]
            is_step = own < len(values)
            out[start:stop][is_step] = values[own[is_step]].reshape(-1, *self.field.shape)

    def _restate(self, episode: int) -> np.ndarray:
        """Empty where the values stay as they were recorded."""
        recorded, length, before = self._recorded, self._kept.lengths.item(episode), self._kept.before.item(episode)
        gap = recorded.gaps.get(episode)
        readable = before if gap is None else min(before, gap.first_step)
        values = np.empty((readable, *self.field.shape), self.field.dtype)
        try:
            recorded.read(recorded.starts[episode] + np.arange(readable), values)
        except DataError as error:
            if isinstance(error.__cause__, OSError):  # a failed read says nothing about the data
                raise
            return values[:0].reshape(-1)
        values = values.reshape(-1)
        if readable < before:
            values = np.append(values, True).astype(values.dtype) if self._lost_end else values
        steps = self._kept.recorded(np.full(length, episode), np.arange(length))
        restated = self._rule(values, steps[steps < readable])
        if self._shifts is not None and values[0] == recorded.starts[episode]:
            return restated - self._shifts.item(episode)
        return restated
