"""What an episode's page needs, apart from frames and curves: its fields, its clock and its bands.

What one viewer shows. What the first page needs, without reading a frame. Frames as JPEG, for a browser. What the model
sees at one step: each key of the sample, and where its windows lie on the curves.
"""

import math
import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from demoreel.dataset.episode import EpisodeView
from demoreel.dataset.field import dimension_labels
from demoreel.dataset.view import View
from demoreel.errors import DataError, UnknownNameError, unknown_name
from demoreel.formats.outline import preview
from demoreel.render.display import (
    as_jpeg,
    camera_keys,
    colour_scale,
    each_frame,
    is_drawable,
    recorded_times,
    shown,
    title_of,
)
from demoreel.sampling.action_rewrites import nearest_kept
from demoreel.sampling.clocks import FixedRate, Timing
from demoreel.sampling.recipe import Recipe
from demoreel.sampling.samples import Samples
from demoreel.sampling.window import Window, clock_of, is_timed, slots_of
from demoreel.tools.info import describe, first_tasks
from demoreel.tools.sample import Entry, number_text, one_sample, starter_sample
from demoreel.tools.starter import starter_fields
from demoreel.tools.timeline import Timeline, timeline
from demoreel.transforms.schema import PAD_SUFFIX
from demoreel.viewer.marking import MarksFile

_NOT_UNICODE = re.compile("[\ud800-\udfff]")
LONGEST_SIDE, _THUMBNAIL_SIDE = 1280, 192
_MOST_FRAMES = 16
_MOST_CAMERAS = 6  # shown at first
_MOST_META = 100


@dataclass(frozen=True)
class Viewed:
    data: View
    location: str  # as typed
    open_options: dict[str, Any]
    marks: MarksFile
    recipe: Recipe | None = None
    description: str | None = None  # the file that `data` was described with

    def __post_init__(self) -> None:
        """Pages name episodes by position, which may move until a large remote dataset is indexed."""
        _ = self.data.lengths

    @cached_property
    def main_fields(self) -> list[str]:
        """The likeliest cameras, state and actions."""
        return starter_fields(self.data)

    @cached_property
    def ids(self) -> list[str]:
        return [episode.id for episode in self.data]

    def position_of(self, wanted: str) -> int:
        """From an id as an address spells it, which has no way to write bytes that are not UTF-8."""
        for position, name in enumerate(self.ids):
            if _NOT_UNICODE.sub("\ufffd", name) == wanted:
                return position
        raise unknown_name("episode", wanted, self.ids, self.data.path)


def describe_dataset(viewed: Viewed) -> dict[str, Any]:
    data, about = viewed.data, describe(viewed.data)
    return {
        "name": title_of(data.source),
        "about": {**asdict(about), "tasks": len(about.tasks)},
        "ids": viewed.ids,
        "lengths": data.lengths.tolist(),
        **_tasks(data),
        "thumbnailField": _thumbnail_field(viewed),
        "marks": viewed.marks.of(viewed.ids),
        "marksFile": str(viewed.marks.path),
    }


def _tasks(data: View) -> dict[str, Any]:
    """Each text is sent once."""
    numbers: dict[str, int] = {}
    of_episodes = [numbers.setdefault(task, len(numbers)) for task in first_tasks(data)]
    return {"tasks": list(numbers), "taskNumbers": of_episodes}


def _thumbnail_field(viewed: Viewed) -> int | None:
    """A colour camera that looks at the scene, if there is one."""
    fields = viewed.data.fields
    pictures = [key for key in [*viewed.main_fields, *fields] if fields[key].is_picture]
    pictures.sort(key=lambda key: (fields[key].kind != "image", any(part in key for part in ("wrist", "hand"))))
    return list(fields).index(pictures[0]) if pictures else None


def describe_episode(viewed: Viewed, position: int) -> dict[str, Any]:
    data, episode, ids = viewed.data, viewed.data[position], viewed.ids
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
        "curves": _curve_fields(viewed),
        "hasRecipe": viewed.recipe is not None,
        "mark": viewed.marks.of([episode.id]).get(episode.id, {}),
        "marksFile": str(viewed.marks.path),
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


def _curve_fields(viewed: Viewed) -> list[dict[str, Any]]:
    """The actions, the state and what the recipe reads come first, and are shown at once."""
    main = sorted(viewed.main_fields, key=lambda key: key not in viewed.data.roles.action)
    main += viewed.recipe._fields if viewed.recipe else ()
    fields = [
        {"field": number, "key": key, "names": dimension_labels(field), "shown": key in main}
        for number, (key, field) in enumerate(viewed.data.fields.items())
        if is_drawable(field)
    ]
    return sorted(fields, key=lambda field: main.index(field["key"]) if field["shown"] else len(main))


def bands(one_episode: View) -> list[dict[str, Any]]:
    """For each discrete value, the steps at which it changes and what it is from there on; None where absent."""
    try:
        lanes = _lanes(timeline(one_episode))
    except UnknownNameError:  # nothing here is discrete
        return []
    watched = {lane["label"] for lane in lanes}
    for key, field in one_episode.fields.items():  # RoboMME's usual four leave out its subgoals and its gripper
        if key not in watched and field.dtype.kind in "bO" and field.shape == ():
            with suppress(DataError):
                lanes += [lane for lane in _lanes(timeline(one_episode, fields=[key])) if _is_steady(lane)]
    return [lane for lane in lanes if len(lane["starts"]) > 1]


def _lanes(found: Timeline) -> list[dict[str, Any]]:
    (episode,), lanes = found.episodes, []
    for label in found.fields:
        runs = [run for run in episode.runs if label in run.changed]
        starts, texts = [run.position for run in runs], [_text(run.values[label]) for run in runs]
        lanes.append({"label": label, "starts": starts, "texts": texts, "stop": episode.steps})
    return lanes


def _is_steady(lane: dict[str, Any]) -> bool:
    return 2 * len(lane["starts"]) <= lane["stop"]


def _text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else preview(value.flat[0] if value.size == 1 else value)


class Run(NamedTuple):
    jpegs: list[bytes]  # empty where there is a problem
    problems: list[str | None]
    legend: str


class Cameras:
    def __init__(self, data: View) -> None:
        self._data = data
        self._scale = lru_cache(64)(lambda position, key: colour_scale(data[position], key))

    def run(self, position: int, key: str, steps: range, longest_side: int = LONGEST_SIDE) -> Run:
        """Consecutive frames, for which a video is decoded once. A frame that fails does not stop the others."""
        field = self._data.fields[key]
        if not field.is_picture:
            raise ValueError(f"{key!r} holds no frames.")
        scale = self._scale(position, key)
        jpegs, problems, legend = [], [], ""
        for frame in each_frame(self._data[position], key, np.array(steps, np.int64)):
            problems.append(frame if isinstance(frame, str) else None)
            if isinstance(frame, str):
                jpegs.append(b"")
            else:
                colours, legend = shown(frame.reshape(1, *frame.shape[:2], -1), field.kind, scale)
                jpegs.append(as_jpeg(colours[0], min(longest_side, LONGEST_SIDE)))
        return Run(jpegs, problems, legend)

    def thumbnail(self, position: int, key: str) -> bytes:
        """From the middle: episodes begin alike."""
        middle = len(self._data[position]) // 2
        run = self.run(position, key, range(middle, middle + 1), _THUMBNAIL_SIDE)
        if run.problems[0]:
            raise DataError(run.problems[0])
        return run.jpegs[0]


def sample_at(one_episode: View, recipe: Recipe | None, step: int) -> tuple[dict[str, Any], list[bytes]]:
    """The facts, and the frames that they list, in order."""
    entries, jpegs = [], []
    index = step if recipe is None else nearest_kept(one_episode, recipe._fields, step)
    for entry in one_sample(one_episode, recipe, index).entries:
        frames, legend, own_jpegs = _entry_frames(entry)
        entries.append({**_facts(entry), "frames": frames, "legend": legend})
        jpegs += own_jpegs
    windows = starter_sample(one_episode) if recipe is None else recipe.windows
    fields = one_episode.fields
    drawn = [window for window in windows.values() if window.field in fields and is_drawable(fields[window.field])]
    chunks = [_chunk(one_episode, window, step) for window in drawn if slots_of(window).ndim]
    return {"step": step, "entries": entries, "chunks": chunks}, jpegs


def _facts(entry: Entry) -> dict[str, Any]:
    if entry.spec.field.kind == "text":
        values = " | ".join(map(preview, dict.fromkeys(entry.values.flat)))
    else:
        values = " to ".join(number_text(end) for end in dict.fromkeys(entry.range) if end is not None)
    return {
        "key": entry.key,
        "shape": entry.values.shape,
        "dtype": "str" if entry.spec.field.kind == "text" else entry.values.dtype.name,
        "values": values,
        "nonFinite": entry.non_finite,
        "isPad": None if entry.is_pad is None else entry.is_pad.reshape(-1).tolist(),
        "fillerDimensions": 0 if entry.is_filler is None else int(entry.is_filler.sum()),
    }


def _entry_frames(entry: Entry) -> tuple[list[dict[str, Any]], str, list[bytes]]:
    if entry.frames is None:
        return [], "", []
    slots = range(len(entry.frames))[-_MOST_FRAMES:]
    colours, legend = shown(entry.frames[slots.start :], entry.spec.field.kind)
    offsets = entry.spec.offsets or (None,)
    frames = [
        {"offset": offsets[slot % len(offsets)], "isPad": entry.is_pad is not None and bool(entry.is_pad.flat[slot])}
        for slot in slots
    ]
    left_out = f"last {len(slots)} of {len(entry.frames):,} frames" if slots.start else ""
    return frames, ", ".join(filter(None, [left_out, legend])), [as_jpeg(one, LONGEST_SIDE) for one in colours]


def _chunk(one_episode: View, window: Window, step: int) -> dict[str, Any]:
    """Before any transform, and so in the curves' units. Of a chunk for each step of a history, the last."""
    samples, count = Samples(one_episode, {"values": window}), len(slots_of(window))
    sample = samples[step]
    values = sample["values"].reshape(-1, math.prod(one_episode.fields[window.field].shape))[-count:]
    origin = len(samples) - 1 if window.origin == "goal" else step
    return {
        "key": window.field,
        "origin": origin,
        "steps": _places(samples, window, max(0, origin + int(np.ravel(window.shift)[-1]))).tolist(),
        "isPad": sample["values" + PAD_SUFFIX].reshape(-1)[-count:].tolist(),
        "values": np.ma.masked_invalid(values.astype(np.float64)).T.tolist(),  # None where not finite
    }


def _places(samples: Samples, window: Window, origin: int) -> np.ndarray:
    """The step of each slot. Padding lies where its steps would be if the episode went on at its usual pace."""
    slots, length, episode = slots_of(window), len(samples), samples._data[0].number
    if not is_timed(window):
        return origin + slots + window.latency

    def on(timing: Timing) -> np.ndarray:
        clock = clock_of(window, timing, None)
        return clock.wanted(np.array([episode]), np.array([origin]))[0][0]

    timing = samples._timing()
    places, evenly = on(timing), on(FixedRate(timing.period or 1))
    return np.select([places < 0, places >= length], [evenly.clip(max=-1), evenly.clip(min=length)], places)
