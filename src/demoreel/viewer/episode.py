"""Gather what an episode's page shows: its fields, its frames, and the sample that a model gets."""

from collections import Counter
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from demoreel.dataset.field import Dimension, Field, dimension_labels
from demoreel.dataset.view import EpisodeView, View
from demoreel.errors import DataError, UnknownNameError
from demoreel.formats.outline import preview
from demoreel.render.display import (
    camera_keys,
    colour_scale,
    coloured_frames,
    is_drawable,
    read_curves,
    recorded_times,
    title_of,
    to_jpeg,
)
from demoreel.sampling.recipe import bound_of
from demoreel.tools.check.report import path_shortener
from demoreel.tools.info import first_tasks
from demoreel.tools.timeline import Timeline, timeline
from demoreel.transforms.pairing import match_names
from demoreel.viewer.state import ViewerState

LONGEST_SIDE, _THUMBNAIL_SIDE = 1280, 192
_MOST_CAMERAS = 6  # shown at first
_MOST_META = 100
_MOST_TASKS = 1000
_LARGEST_EXACT = 2**53  # of the whole numbers in a float64


def describe_episode(state: ViewerState, position: int) -> dict[str, Any]:
    """Gather what an episode's page needs, apart from its frames and curves."""
    data, episode, ids = state.data, state.data[position], state.ids
    return {
        "dataset": title_of(data.source),
        "position": position,
        "episodes": len(data),
        "id": episode.id,
        "previous": ids[position - 1] if position else None,
        "next": ids[position + 1] if position + 1 < len(ids) else None,
        "length": len(episode),
        "task": first_tasks(data.select([position]))[0],
        "meta": _meta(episode),
        "fps": data.fps,
        "times": None if (times := recorded_times(episode)) is None else times.round(6).tolist(),
        "cameras": _cameras(data),
        "curves": _curve_fields(state),
        "hasRecipe": state.recipe is not None,
        "stopsAt": state.function,
        "mark": state.marks.get(episode.id),
        "marksFile": str(state.marks.path),
    }


def describe_left_out(state: ViewerState, wanted: str) -> dict[str, Any] | None:
    """Say why an episode that the files name, such as an empty one, is not in the dataset. Of any other, say None."""
    reasons = [problem.text for problem in state.problems if problem.episode == wanted]
    if not reasons or wanted in state.ids:
        return None
    shorten = path_shortener(state.data.path)
    return {"dataset": title_of(state.data.source), "id": wanted, "leftOut": list(map(shorten, reasons))}


def _meta(episode: EpisodeView) -> list[tuple[str, str]]:
    try:
        return [(str(name), preview(value)) for name, value in episode.meta.items()][:_MOST_META]
    except DataError as error:
        return [("unreadable", str(error))]


def _cameras(data: View) -> list[dict[str, Any]]:
    first = camera_keys(data)[:_MOST_CAMERAS]
    return [
        {"field": number, "key": key, "size": field.shape[:2], "shown": key in first}
        for number, (key, field) in enumerate(data.fields.items())
        if field.is_picture
    ]


def _curve_fields(state: ViewerState) -> list[dict[str, Any]]:
    """List the fields that can be drawn. The actions, the state and what the recipe reads are shown first."""
    main = sorted(state.main_fields, key=lambda key: key not in state.data.roles.action)
    main += bound_of(state.recipe).fields if state.recipe else ()
    drawable = {key: field for key, field in state.data.fields.items() if is_drawable(field)}
    roles, numbers = state.data.roles, {key: number for number, key in enumerate(state.data.fields)}
    states = {key: drawable[key] for key in roles.state if key in drawable and key not in roles.action}
    partners = {key: _partners(drawable[key], states) for key in roles.action if key in drawable}
    paired = {partner for key in partners if key in main for partner in partners[key]}
    return [
        {
            "field": numbers[key],
            "key": key,
            "names": (names := dimension_labels(drawable[key])),
            "partners": partners.get(key, []),
            "shown": key in main and not paired >= {(key, place) for place in range(len(names))},
        }
        for key in sorted(drawable, key=lambda key: main.index(key) if key in main else len(main))
    ]


def _partners(action: Field, states: dict[str, Field]) -> list[tuple[str, int] | None]:
    """Find for each dimension of an action the one dimension of the state that it commands, as a key and a place."""
    found: list[list[tuple[str, int]]] = [[] for _ in dimension_labels(action)]
    for key, state in states.items():
        if action.unit and state.unit and action.unit != state.unit:
            continue
        if action.names and state.names:
            places = match_names(dimension_labels(action), dimension_labels(state))
            pairs = [(own, place) for own, place in enumerate(places) if place is not None]
        else:
            pairs = [(place, place) for place in range(len(found))] if action.shape == state.shape else []
        for own, place in pairs:
            told, sensed = (
                one.dimensions[at] if one.dimensions else Dimension() for one, at in [(action, own), (state, place)]
            )
            is_same_part = told.part == sensed.part or None in (told.part, sensed.part)
            if is_same_part and (told.motion or "position") == (sensed.motion or "position"):
                found[own].append((key, place))
    return [candidates[0] if len(candidates) == 1 else None for candidates in found]


def describe_curves(episode: EpisodeView, key: str) -> tuple[dict[str, Any], list[bytes]]:
    """Give a field as floats, dimension by dimension, and also as whole numbers if floats would round those."""
    values, problem = read_curves(episode, key)
    parts, stored = [values.T.tobytes()], episode.source.column(key).field.dtype
    if stored.kind in "iu" and (np.abs(values) >= _LARGEST_EXACT).any():  # such as a time in nanoseconds
        exact, steps = np.zeros(values.shape, f"<{stored.kind}8"), np.flatnonzero(np.isfinite(values[:, 0]))
        exact[steps] = episode[key][steps].reshape(len(steps), -1)
        parts.append(exact.T.tobytes())
    problem = problem and path_shortener(episode.source.path)(problem)
    return {"bytes": values.itemsize, "isSigned": stored.kind != "u", "problem": problem}, parts


def commonest_tasks(state: ViewerState) -> list[str]:
    """List the recorded tasks that the editor suggests."""
    return [text for text, _ in Counter(filter(None, state.tasks)).most_common(_MOST_TASKS)]


def describe_bands(one_episode: View) -> list[dict[str, Any]]:
    """List the steps at which each discrete value changes, and its text from there on, or None if absent."""
    try:
        lanes = _lanes(timeline(one_episode))
    except UnknownNameError:  # nothing here is discrete
        return []
    watched = {lane["label"] for lane in lanes}
    for key, field in one_episode.fields.items():  # RoboMME's usual four leave out its subgoals and its gripper
        if key not in watched and field.dtype.kind in "bO" and field.shape == ():
            with suppress(DataError):
                own = _lanes(timeline(one_episode, fields=[key]))
                lanes += [lane for lane in own if 2 * len(lane["starts"]) <= lane["stop"]]  # if it is mostly steady
    return [lane for lane in lanes if len(lane["starts"]) > 1]


def _lanes(found: Timeline) -> list[dict[str, Any]]:
    (episode,), lanes = found.episodes, []
    for label in found.fields:
        runs = [run for run in episode.runs if label in run.changed]
        starts, texts = [run.position for run in runs], [_text(run.values[label]) for run in runs]
        lanes.append({"label": label, "starts": starts, "texts": texts, "stop": episode.steps})
    return lanes


def _text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else preview(value.flat[0] if value.size == 1 else value)


class _FrameRun(NamedTuple):
    jpegs: list[bytes]  # empty where there is a problem
    problems: list[str | None]
    legend: str


class Cameras:
    """Serves a dataset's frames as JPEG."""

    def __init__(self, data: View) -> None:
        self._data, self._shorten = data, path_shortener(data.path)
        self._scale = lru_cache(64)(lambda position, key: colour_scale(data[position], key))

    def run(self, position: int, key: str, steps: range, longest_side: int = LONGEST_SIDE) -> _FrameRun:
        """Encode consecutive frames, for which a video is decoded once. One that fails does not stop the others."""
        if not self._data.fields[key].is_picture:
            raise ValueError(f"{key!r} holds no frames.")
        jpegs, problems, legend = [], [], ""
        for frame in coloured_frames(self._data[position], key, np.array(steps, np.int64), self._scale(position, key)):
            problems.append(self._shorten(frame) if isinstance(frame, str) else None)
            if isinstance(frame, str):
                jpegs.append(b"")
            else:
                colours, legend = frame
                jpegs.append(to_jpeg(colours, min(longest_side, LONGEST_SIDE)))
        return _FrameRun(jpegs, problems, legend)

    def thumbnail(self, position: int, key: str) -> bytes:
        """Encode an episode's middle frame, since episodes begin alike."""
        middle = len(self._data[position]) // 2
        run = self.run(position, key, range(middle, middle + 1), _THUMBNAIL_SIDE)
        if run.problems[0]:
            raise DataError(run.problems[0])
        return run.jpegs[0]
