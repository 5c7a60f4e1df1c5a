"""Describe the sample that a model gets at one step, as far as it can be made."""

import math
from collections.abc import Container
from typing import Any

import numpy as np

from demoreel.dataset.view import View
from demoreel.errors import DataError, listing
from demoreel.formats.outline import preview
from demoreel.render.display import colourize, is_drawable, to_jpeg
from demoreel.sampling.action_rewrites import nearest_kept
from demoreel.sampling.batches import reader_of
from demoreel.sampling.bound_recipe import bind_recipe
from demoreel.sampling.clocks import FixedRate, Timing
from demoreel.sampling.recipe import Recipe, bound_of
from demoreel.sampling.samples import Samples
from demoreel.sampling.window import Window, clock_of, is_timed, slots_of
from demoreel.tools.check.report import path_shortener
from demoreel.tools.sample import Entry, one_sample, starter_sample
from demoreel.transforms.arranging import Drop
from demoreel.transforms.frames import FrameTransform, without_keys
from demoreel.transforms.schema import PAD_SUFFIX
from demoreel.viewer.episode import LONGEST_SIDE

_MOST_FRAMES = 16


def describe_sample(one_episode: View, recipe: Recipe | None, step: int) -> tuple[dict[str, Any], list[bytes]]:
    """Describe each key of the sample at `step`, and return the JPEG frames that the description lists."""
    entries, jpegs, problem = [], [], None
    if recipe is not None and (lost := _lost_fields(one_episode, recipe)):
        problem = f"Left out: whatever is made from {listing(list(lost))}. {next(iter(lost.values()))}"
        if lost.keys() == bound_of(recipe).fields.keys():
            raise DataError(problem)
        recipe = _without_fields(recipe, lost)
    index = step if recipe is None else nearest_kept(one_episode, bound_of(recipe).fields, step)
    for entry in one_sample(one_episode, recipe, index).entries:
        frames, legend, own_jpegs = _entry_frames(entry)
        entries.append({**_describe_entry(entry), "frames": frames, "legend": legend})
        jpegs += own_jpegs
    windows = starter_sample(one_episode) if recipe is None else recipe.windows
    fields = one_episode.fields
    drawn = [window for window in windows.values() if window.field in fields and is_drawable(fields[window.field])]
    chunks = [_describe_chunk(one_episode, window, step) for window in drawn if slots_of(window).ndim]
    return {"step": step, "entries": entries, "chunks": chunks, "problem": problem}, jpegs


def _lost_fields(one_episode: View, recipe: Recipe) -> dict[str, str]:
    """Name the recipe's fields that lack rows in this episode, each with the reason."""
    lost = {}
    for key in bound_of(recipe).fields:
        if column := one_episode.source.columns.get(key):  # a rewritten action has none yet
            column.prepare()  # which may find more gaps
            if gap := column.gaps.get(one_episode[0].number):
                lost[key] = path_shortener(one_episode.path)(gap.reason.text)
    return lost


def _without_fields(recipe: Recipe, lost: Container[str]) -> Recipe:
    """Keep of a recipe the keys that depend on none of these fields. They come out as they would from the whole."""
    whole = bound_of(recipe)
    windows = {name: window for name, window in whole.declared_windows.items() if window.field not in lost}
    part = bind_recipe(windows, whole.fields, whole.rate)
    for transform, step in zip(whole.transforms, whole.pipeline.steps.values(), strict=True):
        absent = {*step.reads, *([step.reference.key] if step.reference else [])} - part.schema.keys()
        if isinstance(transform, FrameTransform):  # which treats each key by itself
            part = part.then(without_keys(transform, absent))
        elif not absent:
            part = part.then(transform)
        else:
            for key in step.writes.keys() & part.schema.keys():
                part = part.then(Drop(key))
    return Recipe(part)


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
