"""Keep fields true when a trim or a resample leaves out steps.

Most fields keep the values of the steps that stay. These need more: flags and sparse rewards, counters, the numbers of
goal steps, the observations of the next step, actions that are deltas, and LeRobot's timed messages. No format declares
the first four, so they are recognized by their names and then by their values.

`find_motion` is the one rule for which steps are idle, which both trims and samplers use.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import groupby

import numpy as np

from demoreel.dataset.column import ChangedColumn, Column, WrappedColumn, read_values, readable_rows, runs, starts_of
from demoreel.dataset.field import AXES, PERSISTENT, Dimensions, Field, format_dimensions, rotation_width
from demoreel.dataset.guesses import is_named_action, with_evidence
from demoreel.dataset.mapped_columns import KeptSteps, keep_steps
from demoreel.dataset.rotations import from_matrices, to_matrices
from demoreel.dataset.view import View
from demoreel.errors import DamageError

_SUMMED_PARTS = ("joint", *AXES, "gripper", "other")
_SLACK = 0.01  # of a step, since the times are float32
_BEFORE = r"(.*[/.])?"
_GOAL = re.compile(r"(task[/.]|.*(goal|waypoint|keyframe)s?[_/.])(step|frame|time_?step)s?(_(index|idx|id|number))?")
_NEXT = re.compile(r"next[_./](obs|observations?|states?)([/.].*)?")

# A rule takes an episode's recorded values, the steps that stay, and the step at which a trim cuts the episode off (or
# its length). It returns the values of the steps that stay.
Rule = Callable[[np.ndarray, np.ndarray, int], np.ndarray]


def with_kept_steps(key: str, column: Column, kept: KeptSteps) -> Column:
    """Return the column as it is after an edit, by the rule that its key and its dtype suggest."""
    name, field = key.lower(), column.field
    if _NEXT.fullmatch(name):
        return keep_steps(column, _ends_of_spans(kept))
    if field.kind != "numeric" or field.shape not in ((), (1,)) or field.dtype.kind not in "buif":
        return keep_steps(column, kept)
    if name == "index" and field.dtype.kind in "ui":  # LeRobot's, which counts through all episodes
        return _RestatedColumn(column, kept, _counter, shifts=starts_of(kept.before - kept.lengths))
    for pattern, rule in _RULES:
        if re.fullmatch(pattern, name) and (field.dtype.kind != "b" or rule not in (_goal_step, _counter)):
            return _RestatedColumn(column, kept, rule, lost_end=name == "is_last")
    return keep_steps(column, kept)


def is_stale_as_goal(key: str, column: Column) -> bool:
    """Whether an edit has left out steps of this field, and did not know it for the numbers of goal steps."""
    if _GOAL.fullmatch(key.lower()):
        return False
    recorded = (column.uncut(episode) for episode in range(len(column.starts) - 1))
    return sum(own.starts[number + 1] - own.starts[number] for own, number in recorded) != column.starts[-1]


def _ends_of_spans(kept: KeptSteps) -> KeptSteps:
    """Replace each step that stays with the last one before the next that stays."""
    if kept.listed is None:
        return kept
    ends = np.roll(kept.listed, -1) - 1
    has_steps = kept.lengths > 0
    ends[np.cumsum(kept.lengths)[has_steps] - 1] = kept.stops[has_steps] - 1
    return replace(kept, listed=ends)


def _start_flag(values: np.ndarray, steps: np.ndarray, stop: int) -> np.ndarray:
    """Flag a step if it was flagged, or any step that is left out before it."""
    return np.fmax.reduceat(values[: steps[-1] + 1], np.append(0, steps[:-1] + 1))


def _end_flag(values: np.ndarray, steps: np.ndarray, stop: int) -> np.ndarray:
    """Flag a step if it was flagged, or any step that is left out after it. So the episode ends at its new end."""
    return np.fmax.reduceat(values, steps)


def _outcome_flag(values: np.ndarray, steps: np.ndarray, stop: int) -> np.ndarray:
    """Like `_end_flag`, but what happened after the cut never happens in the trimmed episode."""
    return np.fmax.reduceat(values[:stop], steps)


def _truncation_flag(values: np.ndarray, steps: np.ndarray, stop: int) -> np.ndarray:
    """Like `_outcome_flag`, and an episode whose end is cut off is truncated at its new last step."""
    flags = _outcome_flag(values, steps, stop)
    if stop < len(values):
        flags[-1] = 1
    return flags


def _sparse_reward(values: np.ndarray, steps: np.ndarray, stop: int) -> np.ndarray:
    """A sparse reward has two values. The one that the episode does not begin with is treated as an outcome."""
    if len(np.unique(values)) != 2 or not np.isfinite(values).all():
        return values[steps]
    return (np.fmax if values[0] == values.min() else np.fmin).reduceat(values[:stop], steps)


def _counter(values: np.ndarray, steps: np.ndarray, stop: int) -> np.ndarray:
    is_counter = (np.diff(values) == 1).all()
    return values[: len(steps)] if is_counter else values[steps]


def _goal_step(values: np.ndarray, steps: np.ndarray, stop: int) -> np.ndarray:
    """Renumber goals as the first step that stays at or after each, or else the last. Negative ones mean none."""
    goals = values[steps]
    return np.where(goals >= 0, steps.searchsorted(goals).clip(max=len(steps) - 1), goals).astype(values.dtype)


# The first pattern that matches the whole key decides.
_RULES: list[tuple[str | re.Pattern[str], Rule]] = [
    ("is_first", _start_flag),
    (rf"is_last|{_BEFORE}(is_)?dones?", _end_flag),
    (_BEFORE + r"(is_)?(truncated|truncations?|timeouts?)", _truncation_flag),
    (_BEFORE + r"(is_)?(terminals?|terminated|terminations?|success|fail|terminate_episode)", _outcome_flag),
    (_BEFORE + r"(rewards?|discounts?)", _sparse_reward),
    (_GOAL, _goal_step),
    (_BEFORE + r"((frame|step)_(index|idx|id|number|count)|steps?|time_?steps?|elapsed_steps|t)", _counter),
]


class _RestatedColumn(ChangedColumn):
    """The steps that stay, with the values that `rule` gives. An extra last row stays as it is.

    With `lost_end`, an end that is lost to damage counts as flagged. `shifts` are taken off each episode's values.
    """

    def __init__(
        self, recorded: Column, kept: KeptSteps, rule: Rule, lost_end: bool = False, shifts: np.ndarray | None = None
    ) -> None:
        super().__init__(keep_steps(recorded, kept), lambda values: values)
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
        """Apply the rule to an episode. The result is empty if the values stay as they were recorded."""
        recorded, length, before = self._recorded, self._kept.lengths.item(episode), self._kept.before.item(episode)
        rows = readable_rows(recorded, episode)[:before]
        try:
            values = read_values(recorded, rows).reshape(-1)
        except DamageError:
            return np.empty(0, self.field.dtype)
        if len(rows) < before and self._lost_end:
            values = np.append(values, True).astype(values.dtype)
        steps = self._kept.recorded(np.full(length, episode), np.arange(length))
        restated = self._rule(values, steps[steps < len(rows)], self._kept.stops.item(episode))
        if self._shifts is not None and values[0] == recorded.starts[episode]:
            return restated - self._shifts.item(episode)
        return restated


def delta_actions(data: View) -> dict[str, Field]:
    """Find the commands that hold deltas, as far as is known or their values show."""
    fields, actions = {key: column.field for key, column in with_evidence(data).columns.items()}, data.roles.action
    return {
        key: field
        for key, field in fields.items()
        if (key in actions or is_named_action(key)) and any(one.motion == "delta" for one in field.dimensions or ())
    }


def accumulate_deltas(data: View, kept_steps: list[np.ndarray]) -> dict[str, Column]:
    """Make a column for each command of deltas, in which a step that stays also has the motion up to the next.

    `kept_steps` has the ascending steps of every episode of the source. Raises ValueError where that cannot be exact.
    """
    source = data.source
    if all(len(steps) == length for steps, length in zip(kept_steps, source.lengths.tolist(), strict=True)):
        return {}
    columns: dict[str, Column] = {}
    for key, field in delta_actions(data).items():
        _require_exact(key, field, data)
        column = source.columns[key]
        spans = np.ones(column.starts[-1], np.int64)
        for start, steps, length in zip(column.starts.tolist(), kept_steps, source.lengths.tolist(), strict=False):
            spans[start + steps] = np.diff(steps, append=length)
        columns[key] = _AccumulatedDeltas(column, field, spans)
    return columns


def _require_exact(key: str, field: Field, data: View) -> None:
    dimensions = field.dimensions or ()
    if field.dtype.kind != "f":
        cause = f"they are {field.dtype}, which may be codes and not amounts"
    elif any(one.motion is None and one.part != "gripper" for one in dimensions):
        cause = "it is not known whether its other dimensions are deltas too"
    elif any(one.motion == "delta" and one.part == "rotation" for one in dimensions):
        cause = "the form or the scale of its rotation is not known"
    elif any(one.motion == "delta" and one.part is None for one in dimensions):
        cause = "it is not known which of them form a rotation, which must be composed and not summed"
    else:
        return
    raise ValueError(
        f"{key!r} of {data.path} holds deltas ({format_dimensions(dimensions)}), so leaving out steps would lose "
        f"motion. They cannot be added up, because {cause}. Say what they are, as in "
        f"describe(dimensions={{{key!r}: 'delta xyz, delta rotvec, position gripper'}}) or '7 delta joints', "
        "with 'velocity' for 'delta' if they are speeds; or drop the field, and train on the state with Relative."
    )


class _AccumulatedDeltas(WrappedColumn):
    """Row `r` is the motion of the `spans[r]` rows from it. Dimensions that are not deltas keep its own value."""

    def __init__(self, inner: Column, field: Field, spans: np.ndarray) -> None:
        super().__init__(inner, field)
        self.is_slice = False
        self._spans = spans
        dimensions = field.dimensions or ()
        self._summed = [at for at, one in enumerate(dimensions) if one.motion == "delta" and one.part in _SUMMED_PARTS]
        self._rotations = list(_delta_rotations(dimensions))
        self._grippers = [
            (at, *sorted((one.closed, one.open)))
            for at, one in enumerate(dimensions)
            if one.motion == "delta" and one.closed is not None and one.open is not None
        ]

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        if not len(rows):
            return
        covered, firsts = self._covered(rows)
        values = read_values(self.inner, covered).reshape(len(covered), -1).astype(np.float64)
        total, spans = values[firsts], self._spans[rows]
        total[:, self._summed] = np.add.reduceat(values[:, self._summed], firsts)
        for at, low, high in self._grippers:  # to be told twice to shut is to be told once
            total[:, at] = total[:, at].clip(low, high)
        for place, form in self._rotations:
            turns = to_matrices(values[:, place], form)
            composed = turns[firsts]
            for later in range(1, spans.max()):  # about fixed axes, so each later turn multiplies from the left
                goes_on = spans > later
                composed[goes_on] = turns[firsts[goes_on] + later] @ composed[goes_on]
            total[spans > 1, place] = from_matrices(composed[spans > 1], form)
        out[...] = total.reshape(out.shape)

    def absent(self, rows: np.ndarray) -> np.ndarray | None:
        covered, firsts = self._covered(rows)
        absent = self.inner.absent(covered)
        return absent if absent is None or not len(rows) else np.logical_or.reduceat(absent, firsts)

    def _covered(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The inner rows that `rows` cover, one span after another, and where each span begins among them."""
        spans = self._spans[rows]
        firsts = starts_of(spans)[:-1]
        return (rows - firsts).repeat(spans) + np.arange(spans.sum()), firsts

    each = Column.each
    read_boxes = Column.read_boxes
    each_compact = Column.each_compact
    origin = Column.origin
    uncut = Column.uncut


def _delta_rotations(dimensions: Dimensions) -> Iterator[tuple[slice, str]]:
    """The place and the form of each rotation that is a delta."""
    start = 0
    for dimension, run in groupby(dimensions):
        stop = start + len(list(run))
        if dimension.motion == "delta" and (width := rotation_width(dimension.part)):
            yield from ((slice(at, at + width), str(dimension.part)) for at in range(start, stop, width))
        start = stop


class RetimedMessages(ChangedColumn):
    """LeRobot's persistent messages, each timed at the first kept step that it held for, at the new rate."""

    def __init__(self, messages: Column, kept: KeptSteps, old_fps: float, new_fps: float) -> None:
        super().__init__(messages, lambda texts: texts)
        self._kept, self._old_fps, self._new_fps = kept, old_fps, new_fps
        self._text: Callable[[int, str], str] = lru_cache(4096)(self._restamp)

    each = Column.each

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        self.inner.read(rows, out)
        out[...] = list(map(self._text, self.locate(rows)[0].tolist(), out.tolist()))

    def _restamp(self, episode: int, text: str) -> str:
        length = self._kept.lengths.item(episode)
        if length == self._kept.before[episode]:
            return text
        steps = self._kept.recorded(np.full(length, episode), np.arange(length))
        try:
            messages = json.loads(text)
            for message in messages:
                old_step = message["timestamp"] * self._old_fps
                if steps[0] - _SLACK <= old_step <= steps[-1] + _SLACK:
                    seconds = steps.searchsorted(old_step - _SLACK) / self._new_fps
                elif old_step < steps[0]:  # it stays in order, before the episode's start
                    seconds = (old_step - steps[0]) / self._old_fps
                else:
                    seconds = (length - 1) / self._new_fps + (old_step - steps[-1]) / self._old_fps
                message["timestamp"] = np.float32(seconds).item()
        except (ValueError, TypeError, KeyError) as error:
            raise DamageError(f"{PERSISTENT!r} holds no list of timed messages ({error}). Drop that field.") from error
        return json.dumps(messages, ensure_ascii=False)


def find_motion(values: np.ndarray, tolerance: float, ends_only: bool) -> np.ndarray:
    """Flag the steps that are not idle: from the last step before a motion to the first step after it."""

    def differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return ((np.abs(first - second) > tolerance) | (np.isnan(first) != np.isnan(second))).any(axis=1)

    if ends_only:  # against the ends themselves, so that a slow drift counts as motion
        has_left = np.logical_or.accumulate(differ(values[1:], values[:1]))
        is_under_way = np.logical_or.accumulate(differ(values[:-1], values[-1:])[::-1])[::-1]
        changes = has_left & is_under_way
    else:
        changes = differ(values[1:], values[:-1])
    return np.append(changes, False) | np.append(False, changes)
