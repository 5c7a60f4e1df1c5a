"""Find the steps at which an episode's values change, and fold the runs of equal steps between them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from demoreel.dataset.field import STEP_NUMBER, Field
from demoreel.dataset.guesses import Hint
from demoreel.dataset.small_columns import is_small
from demoreel.dataset.view import EpisodeView, View, match_names
from demoreel.errors import DamageError, DataError, UnknownNameError, listing, unknown_name

_ROBOMME = ("action/choice_action", "info/is_subgoal_boundary", "info/is_video_demo", "action/waypoint_action")
_ELEMENT = re.compile(r"(.+)\[(.+)\]", re.DOTALL)
_EPISODES_TRIED = 20
_MOST_STATES = 8


@dataclass(frozen=True)
class Run:
    """Steps that repeat the values of the first. `start` and `stop` are stored step numbers, which can jump."""

    start: int
    stop: int  # one past the last
    steps: int
    position: int  # of the first step in its episode, from 0
    values: dict[str, Any]  # None where absent
    changed: list[str]  # empty for a run that only unfolding has started


@dataclass(frozen=True)
class EpisodeTimeline:
    id: str
    steps: int
    runs: list[Run]


@dataclass(frozen=True)
class Timeline:
    fields: list[str]
    episodes: list[EpisodeTimeline]
    notes: list[str]


class _Track(NamedTuple):
    """One watched value over an episode. `values` means nothing where `absent` is true."""

    values: np.ndarray
    absent: np.ndarray


@dataclass(frozen=True)
class _Watch:
    """A field, or one element of it. Where a step lacks the first of `keys`, the next is read."""

    label: str
    keys: tuple[str, ...]
    element: int | None = None
    above: float | None = None  # watch only whether the value is over this
    is_opening: bool = False  # of a gripper, which is worth watching even if it moves smoothly

    def track(self, episode: EpisodeView) -> _Track:
        values, absent = _read_track(episode, self.keys[0])
        for key in self.keys[1:]:
            other = _read_track(episode, key)
            values = values.astype(np.result_type(values, other.values))
            values[absent] = other.values[absent]
            absent = absent & other.absent
        values = values if self.element is None else values[:, self.element]
        return _Track(values if self.above is None else values > self.above, absent)


def timeline(
    data: View,
    *,
    fields: Sequence[str] = (),
    episodes: Sequence[str] = (),
    tolerance: float = 0,
    around: int | None = None,
    window: int = 10,
) -> Timeline:
    """Fold each episode into runs of equal values.

    Args:
        fields: What to watch. With none, RoboMME's four fields, or else the discrete ones.
        episodes: Ids, or the numbers that end them. With none, every episode.
        tolerance: How far a number may be from its value at the start of the run.
        around: A stored step number. The steps within `window` of it each get a run of their own.
    """
    if not tolerance >= 0:
        raise ValueError(f"The tolerance must be 0 or more, not {tolerance}.")
    if window < 0:
        raise ValueError(f"The window must be 0 or more steps, not {window}.")
    chosen = _choose_episodes(data, episodes)
    data = chosen if data.declared else data  # the other episodes are not indexed just to choose fields
    watches = [_parse_watch(data, text) for text in dict.fromkeys(fields)] or _default_watches(data)
    unfolded = range(0) if around is None else range(around - window, around + window + 1)
    folded = []
    for episode in chosen:
        tracks = {watch.label: watch.track(episode) for watch in watches}
        numbers = episode[STEP_NUMBER][:].reshape(-1) if STEP_NUMBER in episode else np.arange(len(episode))
        folded.append(EpisodeTimeline(episode.id, len(episode), _runs(tracks, numbers.tolist(), tolerance, unfolded)))
    notes = list(map(str, data.source.notes)) if STEP_NUMBER in data.fields else []
    return Timeline([watch.label for watch in watches], folded, notes)


def _choose_episodes(data: View, wanted: Sequence[str]) -> View:
    ids, positions = data.ids, []
    for name in wanted:
        if not (found := match_names(name, ids)):
            raise unknown_name("episode", name, ids, data.path)
        positions += found
    return data.select(dict.fromkeys(positions)) if wanted else data


def _runs(tracks: dict[str, _Track], numbers: list[int], tolerance: float, unfolded: range) -> list[Run]:
    changes = _changes(tracks, tolerance)
    starts = sorted({*changes, *(position for position, number in enumerate(numbers) if number in unfolded)})
    return [
        Run(
            start=numbers[start],
            stop=numbers[stop - 1] + 1,
            steps=stop - start,
            position=start,
            values={label: None if track.absent[start] else track.values[start] for label, track in tracks.items()},
            changed=changes.get(start, []),
        )
        for start, stop in pairwise([*starts, len(numbers)])
    ]


def _changes(tracks: dict[str, _Track], tolerance: float) -> dict[int, list[str]]:
    """Map each position to the labels that change there. Comparing with the run's start lets a slow drift show."""
    from_previous = {label: _differs(track, slice(1, None), slice(-1), 0) for label, track in tracks.items()}
    changes, start = {0: list(tracks)}, 0
    for position in (np.flatnonzero(np.logical_or.reduce(list(from_previous.values()))) + 1).tolist():
        if tolerance:
            now, then = slice(position, position + 1), slice(start, start + 1)
            labels = [label for label, track in tracks.items() if _differs(track, now, then, tolerance)[0]]
        else:
            labels = [label for label, differs in from_previous.items() if differs[position - 1]]
        if labels:
            changes[position], start = labels, position
    return changes


def _differs(track: _Track, now: slice, then: slice, tolerance: float) -> np.ndarray:
    values, absent = track
    return (absent[now] != absent[then]) | (~absent[now] & _rows_differ(values[now], values[then], tolerance))


def _read_track(episode: EpisodeView, key: str) -> _Track:
    """Read a field. Absent rows are skipped: a flag or a text has no NaN, so reading one would raise."""
    column, steps = episode.source.column(key), np.arange(len(episode))
    absent = column.absent(column.starts[episode.number] + steps)
    if absent is None:
        return _Track(episode[key][: len(episode)], np.zeros(len(episode), bool))
    values = np.zeros((len(episode), *column.field.shape), column.field.dtype)
    values[~absent] = episode[key][steps[~absent]]
    return _Track(values, absent)


def _parse_watch(data: View, text: str) -> _Watch:
    """Read a key, the last part of one, or `key[element]` with the element's position or name."""
    match = None if text in data.fields else _ELEMENT.fullmatch(text)
    key = match[1] if match else text
    if len(longer := [other for other in data.fields if other.endswith(f"/{key}")]) == 1 and key not in data.fields:
        key = longer[0]
    field = data.fields[key]
    if field.is_picture:
        raise ValueError(f"{key!r} holds frames, which a timeline cannot show. Choose a field of numbers or text.")
    if not match:
        return _Watch(key, (key,))
    return _Watch(f"{key}[{match[2]}]", (key,), _element(key, field, match[2]))


def _element(key: str, field: Field, text: str) -> int:
    if field.names and text in field.names:
        return field.names.index(text)
    if not re.fullmatch(r"-?[0-9]+", text):
        raise unknown_name("element name", text, field.names or (), repr(key))
    if not (field.shape and -field.shape[0] <= int(text) < field.shape[0]):
        raise IndexError(f"{key!r} has no element {text}: one step of it has the shape {field.shape}.")
    return int(text)


def _default_watches(data: View) -> list[_Watch]:
    """Choose RoboMME's four fields if any is there, and otherwise the discrete ones."""
    if watches := [watch for key in _ROBOMME if (watch := _in_either_place(data, key))]:
        return watches
    episodes = [data[position] for position in range(0, len(data), 1 + len(data) // _EPISODES_TRIED)]
    candidates = [
        watch for key, field in data.fields.items() for watch in _candidates(key, field, key in data.roles.action)
    ]
    if watches := [watch for candidate in candidates if (watch := _discrete(candidate, episodes))]:
        return watches
    small = [repr(key) for key, field in data.fields.items() if is_small(field)]
    raise UnknownNameError(
        f"{data.path} has no flag, text or gripper state to watch. Choose with --field from {listing(small, 30)}."
    )


def _in_either_place(data: View, key: str) -> _Watch | None:
    """Watch one of RoboMME's fields, which some recordings keep directly under the timestep."""
    keys = [place for place in (key, key.rpartition("/")[2]) if place in data.fields]
    forms = {(data.fields[place].shape, data.fields[place].kind) for place in keys}
    if len(forms) > 1:
        raise DataError(f"{data.path} stores {keys[0]!r} and {keys[1]!r} in different forms. Choose one with --field.")
    return _Watch(keys[0], tuple(keys)) if keys else None


def _candidates(key: str, field: Field, is_action: bool) -> list[_Watch]:
    if not is_small(field):
        return []
    known = dict(enumerate(field.dimensions or ()))

    def is_gripper(name: str, at: int) -> bool:
        return (at in known and known[at].part == "gripper") or bool(Hint.GRIPPER.search(name))

    def is_opening(name: str, at: int) -> bool:
        """For a speed, crossing the middle of its range says nothing."""
        is_speed = (at in known and known[at].motion == "velocity") or Hint.SPEED.search(name)
        return is_gripper(name, at) and not is_speed

    if field.dtype.kind in "bO" or field.shape in ((), (1,)) or Hint.GRIPPER.search(key):
        return [_Watch(key, (key,), is_opening=is_opening(key, 0))]
    if len(field.shape) != 1 or not field.shape[0]:
        return []
    names = field.names or tuple(map(str, range(field.shape[0])))
    grippers = [(f"{key}[{name}]", at) for at, name in enumerate(names) if is_gripper(name, at)]
    if not grippers and (is_action or Hint.ACTION.search(key)):  # by custom, the gripper comes last
        grippers = [(f"{key}[{field.shape[0] - 1}]", field.shape[0] - 1)]
    return [_Watch(label, (key,), at, is_opening=is_opening(label, at)) for label, at in grippers]


def _discrete(watch: _Watch, episodes: list[EpisodeView]) -> _Watch | None:
    """Keep a watch if it is discrete. A gripper that moves smoothly is watched for which half of its range it is in."""
    try:
        tracks = [values[~absent] for values, absent in map(watch.track, episodes)]
    except DamageError:  # partly there, which opening it has warned of; asking for the field says why
        return None
    if _is_discrete(tracks):
        return watch
    seen = np.concatenate(tracks)
    if not watch.is_opening:
        return None
    if watch.element is None and seen.ndim == 2 and seen.shape[1] > 1:
        # By custom the position comes first, before the other finger's or a force, a status and a time.
        return _discrete(replace(watch, label=f"{watch.label}[0]", element=0), episodes)
    if seen.dtype.kind in "iuf" and seen.size == len(seen) > 0:
        middle = float(f"{(float(seen.min()) + float(seen.max())) / 2:.3g}")
        if _is_steady(halves := [values > middle for values in tracks]) and _count_changes(halves):
            return replace(watch, label=f"{watch.label} > {middle:g}", above=middle)
    return None


def _is_discrete(tracks: list[np.ndarray]) -> bool:
    """Whether values are flags, text that mostly stays as it is, or steady numbers that move among a few states."""
    kind = tracks[0].dtype.kind
    if kind == "b":
        return True
    if kind == "O":
        return _is_steady(tracks) and any(text for values in tracks for text in values.flat)
    return (
        _is_steady(tracks)
        and _count_changes(tracks) > 0
        and len(np.unique(np.concatenate(tracks), axis=0)) <= _MOST_STATES
    )


def _is_steady(tracks: list[np.ndarray]) -> bool:
    return 2 * _count_changes(tracks) <= sum(len(values[1:]) for values in tracks)


def _count_changes(tracks: list[np.ndarray]) -> int:
    return sum(int(_rows_differ(values[1:], values[:-1]).sum()) for values in tracks)


def _rows_differ(values: np.ndarray, before: np.ndarray, tolerance: float = 0) -> np.ndarray:
    """Which rows differ in any element. NaN equals NaN, and `tolerance` applies to numbers alone."""
    differs = values != before
    if values.dtype.kind in "fc":
        differs &= ~(np.isnan(values) & np.isnan(before))
    if tolerance and values.dtype.kind in "iufc":
        with np.errstate(invalid="ignore", over="ignore"):
            differs &= ~(np.abs(np.subtract(values, before, dtype=np.result_type(values, np.float64))) <= tolerance)
    return differs.any(axis=tuple(range(1, differs.ndim)))
