"""Which steps are samples, and which step is each sample's goal."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from demoreel.dataset.column import Column
from demoreel.dataset.field import IDLE_TOLERANCE
from demoreel.dataset.source import Source
from demoreel.dataset.step_fields import find_motion, is_stale_as_goal
from demoreel.dataset.view import EpisodeView, View
from demoreel.errors import DataError
from demoreel.sampling.clocks import Timing
from demoreel.sampling.plan import AnchorIndex
from demoreel.transforms.base import at_least, require_choice
from demoreel.transforms.draws import Draws


@dataclass(frozen=True, kw_only=True)
class Anchors:
    """Rules for which steps are samples. A step must pass them all. Windows still reach the other steps.

    Args:
        skip_first: Leave out so many steps at the start of each episode.
        skip_last: Leave out so many steps at the end of each episode.
        min_seconds_left: Keep steps that lie at least this long before the episode's last.
        where: For each field, the value that it must have, or a function from an episode's values [T, ...] to a mask
            [T].
        present: Fields that must not be absent or NaN at the step.
        skip_idle: A field of positions. Steps at which it stands still are left out.
        idle: Whether those are left out only at the "ends" of an episode, or "anywhere".
        idle_tolerance: The largest change in one step, in that field's units, that counts as standing still.
        one_per_episode: Each episode is one sample, whose step is drawn anew in each epoch.

    Raises:
        ValueError: If a number is negative, or `idle` is unknown.

    Examples:
        >>> data, windows = dr.open("demos.hdf5"), {"action": dr.Window("action", range(4))}
        >>> len(dr.Samples(data, windows)), len(dr.Samples(data, windows, anchors=dr.Anchors(skip_last=3)))
        (80, 68)
    """

    skip_first: int = 0
    skip_last: int = 0
    min_seconds_left: float | None = None
    where: Mapping[str, Any] | None = None
    present: str | Sequence[str] = ()
    skip_idle: str | None = None
    idle: str = "ends"
    idle_tolerance: float = IDLE_TOLERANCE
    one_per_episode: bool = False

    def __post_init__(self) -> None:
        at_least(0, "skip_first", self.skip_first)
        at_least(0, "skip_last", self.skip_last)
        require_choice("idle", self.idle, ("ends", "anywhere"))
        if not ((self.min_seconds_left or 0) >= 0 and self.idle_tolerance >= 0):
            raise ValueError("min_seconds_left and idle_tolerance cannot be negative.")
        if not isinstance(self.where, Mapping | None):
            raise TypeError("where maps fields to values or functions, such as {'info/is_video_demo': False}.")
        object.__setattr__(self, "present", (self.present,) if isinstance(self.present, str) else tuple(self.present))


@dataclass(frozen=True)
class Goal:
    """How each sample's goal step is chosen, for windows with `origin="goal"` or `until="goal"`.

    Args:
        kind: "last" is the episode's last step. "uniform" draws a step anew in each epoch, never past the last.
        min_distance: The fewest steps ahead that "uniform" draws.
        max_distance: The most steps ahead that it draws. With none, up to the episode's end.
        field: In place of a kind, a field that holds the number of each step's goal step.

    Raises:
        ValueError: If distances are given without "uniform", or a field with it.

    Examples:
        >>> data, windows = dr.open("demos.hdf5"), {"goal": dr.Window("@step", origin="goal")}
        >>> samples = dr.Samples(data, windows, goal=dr.Goal("uniform", min_distance=5, max_distance=10))
        >>> 5 <= int(samples[0]["goal"]) <= 10
        True
    """

    kind: str = "last"
    min_distance: int = 1
    max_distance: int | None = None
    field: str | None = None

    def __post_init__(self) -> None:
        require_choice("A goal's kind", self.kind, ("last", "uniform"))
        at_least(0, "min_distance", self.min_distance)
        if self.max_distance is not None:
            at_least(self.min_distance, "max_distance", self.max_distance)
        if self.kind == "last" and (self.min_distance, self.max_distance) != (1, None):
            raise ValueError("Distances go with Goal('uniform').")
        if self.kind == "uniform" and self.field is not None:
            raise ValueError("A goal is either drawn or read from a field, not both.")


def index_anchors(anchors: Anchors, data: View, timing: Callable[[], Timing]) -> AnchorIndex:
    """Find the steps of `data` that are samples."""
    watched = data.fields.get(anchors.skip_idle) if anchors.skip_idle else None
    if watched and any(one.motion in ("delta", "velocity") for one in watched.dimensions or ()):
        raise ValueError(
            f"skip_idle takes positions, but {anchors.skip_idle!r} holds deltas or velocities, which do not change "
            "in a steady motion. Give a field of the robot's state."
        )
    stops = data.lengths - anchors.skip_last
    if anchors.min_seconds_left is not None:
        stops = np.minimum(stops, timing().steps_before_end(anchors.min_seconds_left, data.episodes, data.lengths))
    if not (anchors.where or anchors.present or anchors.skip_idle):
        return AnchorIndex.of(data.episodes, anchors.skip_first, (stops - anchors.skip_first).clip(0))
    spans = []
    for episode, stop in zip(data, stops.clip(0), strict=True):
        kept = _passing_steps(anchors, episode)
        kept[: anchors.skip_first] = kept[stop:] = False
        spans.append(np.flatnonzero(np.diff(kept, prepend=False, append=False)).reshape(-1, 2))
    firsts, ends = np.concatenate([np.empty((0, 2), np.int64), *spans]).T
    return AnchorIndex.of(data.episodes.repeat([len(found) for found in spans]), firsts, ends - firsts)


def _passing_steps(anchors: Anchors, episode: EpisodeView) -> np.ndarray:
    kept = np.ones(len(episode), bool)
    for key, condition in (anchors.where or {}).items():
        kept &= _meets(key, episode[key][: len(episode)], condition)
    for key in anchors.present:
        kept &= _is_present(episode, key)
    if anchors.skip_idle is not None:
        if episode[anchors.skip_idle].dtype.kind not in "buif":
            raise ValueError(f"skip_idle needs a field of numbers, and {anchors.skip_idle!r} is text.")
        values = episode[anchors.skip_idle][: len(episode)].reshape(len(episode), -1).astype(np.float64)
        kept &= find_motion(values, anchors.idle_tolerance, anchors.idle == "ends")
    return kept


def _meets(key: str, values: np.ndarray, condition: Any) -> np.ndarray:
    if callable(condition):
        mask = np.asarray(condition(values))
        if mask.dtype != bool or mask.size != len(values):
            raise ValueError(f"The function for {key!r} must give one bool per step, not {mask.dtype} {mask.shape}.")
        return mask.reshape(-1)
    if isinstance(condition, str) != (values.dtype == object) or np.shape(condition) not in ((), values.shape[1:]):
        raise ValueError(f"{key!r} can never equal {condition!r}. To test for several values, give a function.")
    condition = np.asarray(condition, values.dtype) if values.dtype.kind == "f" else condition
    return (values == condition).reshape(len(values), -1).all(axis=1)


def _is_present(episode: EpisodeView, key: str) -> np.ndarray:
    column, steps = episode.source.column(key), np.arange(len(episode))
    column.prepare()
    gap = column.gaps.get(episode.number)
    kept = steps < (len(steps) if gap is None else gap.first_step)
    absent = column.absent(column.starts[episode.number] + steps)
    kept &= True if absent is None else ~absent
    if column.field.dtype.kind == "f" and column.field.kind == "numeric" and kept.any():
        kept[kept] = ~np.isnan(episode[key][steps[kept]]).reshape(kept.sum(), -1).any(axis=1)
    return kept


def _goal_column(goal: Goal, source: Source) -> Column | None:
    column = None if goal.field is None else source.column(goal.field)
    if column is not None and (column.field.dtype.kind not in "ui" or column.field.shape not in ((), (1,))):
        raise ValueError(f"A goal's field holds one step number per step, but {goal.field!r} is {column.field}.")
    return column


def require_usable_goal(goal: Goal, source: Source) -> None:
    if (column := _goal_column(goal, source)) and source.edits and is_stale_as_goal(str(goal.field), column):
        raise ValueError(
            f"{goal.field!r} counts the steps from before a trim or a resample. "
            "Rename it to 'goal_step' before that edit, which then renumbers it."
        )


def goal_steps(goal: Goal, source: Source, episodes: np.ndarray, steps: np.ndarray, draws: Draws) -> np.ndarray:
    """Choose the goal step [B] of each sample, given its episode [B] and its own step [B]."""
    last = source.lengths[episodes] - 1
    if column := _goal_column(goal, source):
        stored = np.empty((len(steps), *column.field.shape), column.field.dtype)
        column.read(column.starts[episodes] + steps, stored)
        goals = stored.reshape(-1).astype(np.int64)
        if (outside := (goals < 0) | (goals > last)).any():
            at = outside.argmax()
            cause = DataError(f"it names the goal step {goals[at]}, which the episode does not have.")
            raise source.read_error(str(goal.field), episodes[at], steps[at], cause)
        return goals
    if goal.kind == "last":
        return last
    farthest = last if goal.max_distance is None else np.minimum(steps + goal.max_distance, last)
    return draws.integers("goal", np.minimum(steps + goal.min_distance, last), farthest)
