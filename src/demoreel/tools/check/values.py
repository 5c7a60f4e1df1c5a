"""Faults in the numbers themselves: values that are not finite, dimensions that never move, and the clock."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from demoreel.dataset.guesses import is_whole_action
from demoreel.errors import Problem, counted
from demoreel.tools.check.subject import Subject
from demoreel.transforms.statistics import arrays_of

_ROUNDING = 1e-6  # a range below this share of a dimension's magnitude is noise in the last digits
_DROPPED_PAST = 1.75  # times the episode's median interval. One lost frame makes it 2.
_HURRIED_BELOW = 0.85  # times the median
_FEWEST_INTERVALS = 4


def non_finite(subject: Subject) -> Iterator[Problem]:
    for key in filter(subject.is_float, subject.numeric):
        # A sensor that is never there is one finding, not one for each episode.
        unused = _never_finite(subject, key)
        if subject.is_action(key) and not _is_unused_part(subject, key, unused):
            unused = []
        if unused:
            text = f"No value of {subject.dimensions(key, unused)} is finite."
            yield Problem(text, "non-finite-value", field=key, dimensions=unused)
        code = "non-finite-action" if subject.is_action(key) else "non-finite-value"
        for block in subject.blocks(key):
            is_bad = ~np.isfinite(block.values)
            is_bad[:, unused] = False
            for rows in block.by_episode(np.flatnonzero(is_bad.any(axis=1))):
                at = int(is_bad[rows[0]].argmax())
                text = f"It is {block.values[rows[0], at]} in {subject.dimensions(key, [at])}."
                text += f" In all, {len(rows):,} steps are not finite." if len(rows) > 1 else ""
                yield subject.problem(text, code, key, block, rows[0], dimension=at, steps=len(rows))


def absent_actions(subject: Subject) -> Iterator[Problem]:
    """pandas writes NaN as null. Only the action itself is needed at every step, and a waypoint beside it is not."""
    for key in [key for key in subject.numeric if key in subject.data.roles.action or is_whole_action(key)]:
        for episode, step, count in subject.absences(key):
            text = "It has no value." + (f" In all, {count:,} steps have none." if count > 1 else "")
            yield Problem(text, "non-finite-action", episode=episode, field=key, step=step, steps=count)


def _is_unused_part(subject: Subject, key: str, never_finite: list[int]) -> bool:
    """Such as the efforts of a command that gives only positions."""
    parent, is_part, _ = key.rpartition("/")
    siblings = [other for other in subject.signals if other.rpartition("/")[0] == parent and subject.is_float(other)]
    is_empty = len(never_finite) == len(subject.span(key))
    return bool(is_part) and is_empty and any(arrays_of(subject.stats(other))["count"].any() for other in siblings)


def _never_finite(subject: Subject, key: str) -> list[int]:
    seen = [np.isfinite(block.values).any(axis=0) for block in subject.blocks(key)]
    return np.flatnonzero(~np.any(seen, axis=0)).tolist() if seen else []


def constant_dimensions(subject: Subject) -> Iterator[Problem]:
    for key in subject.signals:
        known, span = arrays_of(subject.stats(key)), subject.span(key)
        is_flat = (known["count"] > 1) & ((known["q01"] == known["q99"]) | (span <= _ROUNDING * abs(known["mean"])))
        constant, nearly = (np.flatnonzero(is_flat & which).tolist() for which in (span == 0, span > 0))
        clauses = [f"It never changes in {subject.dimensions(key, constant)}."] if constant else []
        clauses += [f"It keeps one value in 98% of the steps in {subject.dimensions(key, nearly)}."] if nearly else []
        if clauses:
            yield Problem(" ".join(clauses), "constant-dimension", field=key, constant=constant, near_constant=nearly)


def clock(subject: Subject) -> Iterator[Problem]:
    if (key := subject.source.time_key) is None:
        return
    for block in subject.blocks(key):
        times = block.numbers[:, 0]
        intervals = np.append(np.nan, np.where(block.follows, np.diff(times), np.nan))  # the one before each row
        for rows in block.by_episode(np.flatnonzero(intervals < 0)):
            before, after = times[rows[0] - 1 : rows[0] + 1]
            text = f"Time goes back by {before - after:.3g} s, from {before:.12g} to {after:.12g}."
            yield subject.problem(text, "time-backwards", key, block, rows[0], seconds=before - after, steps=len(rows))
        firsts = block.edges[:-1]
        is_uneven = np.fmax.reduceat(intervals, firsts) > _DROPPED_PAST * np.fmin.reduceat(intervals, firsts)
        for start, stop in np.array(list(pairwise(block.edges)))[is_uneven].tolist():
            own = intervals[start:stop]
            usual = np.nanmedian(own)
            late = _not_made_up(own, usual)
            if len(late) and usual > 0 and len(own) > _FEWEST_INTERVALS and not (own < 0).any():
                worst, lost = late[own[late].argmax()], int((np.round(own[late] / usual) - 1).sum())
                text = (
                    f"{own[worst]:.3g} s pass before this step, where {usual:.3g} s is usual. "
                    f"The episode lacks about {counted(lost, 'step')}, in {counted(len(late), 'place')}."
                )
                yield subject.problem(
                    text, "dropped-frames", key, block, start + worst, seconds=own[worst], usual=usual, steps=lost
                )


def _not_made_up(intervals: np.ndarray, usual: float) -> np.ndarray:
    """The long intervals, less those after which short ones catch up: those messages were late, not lost."""
    is_hurried = intervals < _HURRIED_BELOW * usual
    firsts = np.flatnonzero(~is_hurried)
    net = np.add.reduceat(intervals - usual * is_hurried, firsts)
    return firsts[net > _DROPPED_PAST * usual]
