"""The steps at which watched fields change, with the runs between them folded."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from demoreel.dataset.episode import EpisodeView
from demoreel.dataset.field import STEP_NUMBER
from demoreel.dataset.view import View
from demoreel.errors import unknown_name
from demoreel.tools.episode_names import named
from demoreel.tools.timeline.fields import Track, asked_for, by_default, changed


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
    chosen = _chosen(data, episodes)
    data = chosen if data.declared else data  # the other episodes are not indexed just to choose fields
    watches = [asked_for(data, text) for text in dict.fromkeys(fields)] or by_default(data)
    unfolded = range(0) if around is None else range(around - window, around + window + 1)
    folded = []
    for episode in chosen:
        tracks = {watch.label: watch.track(episode) for watch in watches}
        runs = _runs(tracks, _step_numbers(episode), tolerance, unfolded)
        folded.append(EpisodeTimeline(episode.id, len(episode), runs))
    notes = list(data.source.notes) if STEP_NUMBER in data.fields else []
    return Timeline([watch.label for watch in watches], folded, notes)


def _chosen(data: View, wanted: Sequence[str]) -> View:
    ids, positions = data.ids, []
    for name in wanted:
        if not (found := named(name, ids)):
            raise unknown_name("episode", name, ids, data.path)
        positions += found
    return data.select(dict.fromkeys(positions)) if wanted else data


def _step_numbers(episode: EpisodeView) -> list[int]:
    return episode[STEP_NUMBER][:].reshape(-1).tolist() if STEP_NUMBER in episode else list(range(len(episode)))


def _runs(tracks: dict[str, Track], numbers: list[int], tolerance: float, unfolded: range) -> list[Run]:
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


def _changes(tracks: dict[str, Track], tolerance: float) -> dict[int, list[str]]:
    """The labels that change at each position. Comparing with the start of the run lets a slow drift show."""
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


def _differs(track: Track, now: slice, then: slice, tolerance: float) -> np.ndarray:
    values, absent = track
    return (absent[now] != absent[then]) | (~absent[now] & changed(values[now], values[then], tolerance))
