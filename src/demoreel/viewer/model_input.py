"""What the model sees at one step: each key of the sample, and where its windows lie on the curves."""

import math
from typing import Any

import numpy as np

from demoreel.dataset.view import View
from demoreel.formats.outline import preview
from demoreel.render.display import as_jpeg, is_drawable
from demoreel.render.frames import shown
from demoreel.sampling.action_rewrites import nearest_kept
from demoreel.sampling.clocks import FixedRate, Timing
from demoreel.sampling.recipe import Recipe
from demoreel.sampling.samples import Samples
from demoreel.sampling.window import Window, clock_of, is_timed, slots_of
from demoreel.tools.sample import Entry, number_text, one_sample, starter_sample
from demoreel.transforms.schema import PAD_SUFFIX
from demoreel.viewer.frames import LONGEST_SIDE

_MOST_FRAMES = 16


def sample_at(one_episode: View, recipe: Recipe | None, step: int) -> tuple[dict[str, Any], list[bytes]]:
    """The facts, and the frames that they list, in order."""
    entries, jpegs = [], []
    index = step if recipe is None else nearest_kept(one_episode, recipe._fields, step)
    for entry in one_sample(one_episode, recipe, index).entries:
        frames, legend, own_jpegs = _frames(entry)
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


def _frames(entry: Entry) -> tuple[list[dict[str, Any]], str, list[bytes]]:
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
