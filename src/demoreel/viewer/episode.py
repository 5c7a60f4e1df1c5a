"""Gather what an episode's page shows: its fields, its frames, and the sample that a model gets."""

import math
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from demoreel.dataset.field import dimension_labels
from demoreel.dataset.view import EpisodeView, View
from demoreel.errors import DataError, UnknownNameError
from demoreel.formats.outline import preview
from demoreel.render.display import (
    camera_keys,
    colour_scale,
    coloured_frames,
    colourize,
    is_drawable,
    recorded_times,
    title_of,
    to_jpeg,
)
from demoreel.sampling.action_rewrites import nearest_kept
from demoreel.sampling.batches import reader_of
from demoreel.sampling.clocks import FixedRate, Timing
from demoreel.sampling.recipe import Recipe, bound_of
from demoreel.sampling.samples import Samples
from demoreel.sampling.window import Window, clock_of, is_timed, slots_of
from demoreel.tools.info import first_tasks
from demoreel.tools.sample import Entry, one_sample, starter_sample
from demoreel.tools.timeline import Timeline, timeline
from demoreel.transforms.schema import PAD_SUFFIX
from demoreel.viewer.state import ViewerState

LONGEST_SIDE, _THUMBNAIL_SIDE = 1280, 192
_MOST_FRAMES = 16
_MOST_CAMERAS = 6  # shown at first
_MOST_META = 100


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
        "mark": state.marks.of([episode.id]).get(episode.id, {}),
        "marksFile": str(state.marks.path),
    }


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
    fields = [
        {"field": number, "key": key, "names": dimension_labels(field), "shown": key in main}
        for number, (key, field) in enumerate(state.data.fields.items())
        if is_drawable(field)
    ]
    return sorted(fields, key=lambda field: main.index(field["key"]) if field["shown"] else len(main))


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
        self._data = data
        self._scale = lru_cache(64)(lambda position, key: colour_scale(data[position], key))

    def run(self, position: int, key: str, steps: range, longest_side: int = LONGEST_SIDE) -> _FrameRun:
        """Encode consecutive frames, for which a video is decoded once. One that fails does not stop the others."""
        if not self._data.fields[key].is_picture:
            raise ValueError(f"{key!r} holds no frames.")
        jpegs, problems, legend = [], [], ""
        for frame in coloured_frames(self._data[position], key, np.array(steps, np.int64), self._scale(position, key)):
            problems.append(frame if isinstance(frame, str) else None)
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


def describe_sample(one_episode: View, recipe: Recipe | None, step: int) -> tuple[dict[str, Any], list[bytes]]:
    """Describe each key of the sample at `step`, and return the JPEG frames that the description lists."""
    entries, jpegs = [], []
    index = step if recipe is None else nearest_kept(one_episode, bound_of(recipe).fields, step)
    for entry in one_sample(one_episode, recipe, index).entries:
        frames, legend, own_jpegs = _entry_frames(entry)
        entries.append({**_describe_entry(entry), "frames": frames, "legend": legend})
        jpegs += own_jpegs
    windows = starter_sample(one_episode) if recipe is None else recipe.windows
    fields = one_episode.fields
    drawn = [window for window in windows.values() if window.field in fields and is_drawable(fields[window.field])]
    chunks = [_describe_chunk(one_episode, window, step) for window in drawn if slots_of(window).ndim]
    return {"step": step, "entries": entries, "chunks": chunks}, jpegs


def _describe_entry(entry: Entry) -> dict[str, Any]:
    if entry.spec.field.kind == "text":
        values = " | ".join(map(preview, dict.fromkeys(entry.values.flat)))
    else:
        values = entry.range_text
    return {
        "key": entry.key,
        "shape": entry.values.shape,
        "dtype": entry.dtype,
        "values": values,
        "nonFinite": entry.non_finite,
        "isPad": None if entry.is_pad is None else entry.is_pad.reshape(-1).tolist(),
        "fillerDimensions": 0 if entry.is_filler is None else int(entry.is_filler.sum()),
    }


def _entry_frames(entry: Entry) -> tuple[list[dict[str, Any]], str, list[bytes]]:
    if entry.frames is None:
        return [], "", []
    slots = range(len(entry.frames))[-_MOST_FRAMES:]
    colours, legend = colourize(entry.frames[slots.start :], entry.spec.field.kind)
    offsets = entry.spec.offsets or (None,)
    frames = [
        {"offset": offsets[slot % len(offsets)], "isPad": entry.is_pad is not None and bool(entry.is_pad.flat[slot])}
        for slot in slots
    ]
    left_out = f"last {len(slots)} of {len(entry.frames):,} frames" if slots.start else ""
    return frames, ", ".join(filter(None, [left_out, legend])), [to_jpeg(one, LONGEST_SIDE) for one in colours]


def _describe_chunk(one_episode: View, window: Window, step: int) -> dict[str, Any]:
    """Read a window before any transform, so that it is in the curves' units. Of several chunks, take the last."""
    samples, count = Samples(one_episode, {"values": window}), len(slots_of(window))
    sample = samples[step]
    values = sample["values"].reshape(-1, math.prod(one_episode.fields[window.field].shape))[-count:]
    origin = len(samples) - 1 if window.origin == "goal" else step
    return {
        "key": window.field,
        "origin": origin,
        "steps": _slot_steps(samples, window, max(0, origin + int(np.ravel(window.shift)[-1]))).tolist(),
        "isPad": sample["values" + PAD_SUFFIX].reshape(-1)[-count:].tolist(),
        "values": np.ma.masked_invalid(values.astype(np.float64)).T.tolist(),  # None where not finite
    }


def _slot_steps(samples: Samples, window: Window, origin: int) -> np.ndarray:
    """Find the step of each slot. Padding lies where it would if the episode went on at its usual pace."""
    slots, length, episode = slots_of(window), len(samples), reader_of(samples).data[0].number
    if not is_timed(window):
        return origin + slots + window.latency

    def on(timing: Timing) -> np.ndarray:
        clock = clock_of(window, timing, None)
        return clock.wanted(np.array([episode]), np.array([origin]))[0][0]

    timing = reader_of(samples).timing()
    places, evenly = on(timing), on(FixedRate(timing.period or 1))
    return np.select([places < 0, places >= length], [evenly.clip(max=-1), evenly.clip(min=length)], places)
