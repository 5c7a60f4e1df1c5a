"""Prepare an episode for display: its frames as RGB, its numbers as charts, and its clock.

The viewer, notebooks and exported videos all draw from here. Where a frame cannot be read, they get the reason instead.
"""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import simplejpeg

from demoreel.dataset.column import runs
from demoreel.dataset.field import Field, Kind, dimension_labels
from demoreel.dataset.source import Source
from demoreel.dataset.view import EpisodeView, View
from demoreel.errors import DataError
from demoreel.media.resize import resize_bilinear
from demoreel.tools.sample import finite_range, number_text
from demoreel.tools.starter import starter_fields

# Near to far. Lightness falls all the way, and the end is still told from the black of no reading.
_DEPTH_COLOURS = np.array([(253, 231, 80), (110, 205, 100), (35, 150, 140), (55, 90, 145), (75, 30, 110)])
_DEPTH_PERCENTILES = (1, 99)
_DEPTH_SHADES = 1024
_NO_READING = 1e-5  # zero, after the rounding of ToFloat and back
# Of middle lightness, so that they show on white and on black.
COLOURS = ("#3b82f6", "#ea580c", "#16a34a", "#c026d3", "#ca9a04", "#0ea5b7", "#e11d48", "#7c8594")
_MOST_CURVES = 128  # of one field; wider ones, such as point clouds, are not drawn
_SMALL_SIDE = 320  # such frames are enlarged on the screen, and so would be their artefacts
_SCALE_FRAMES, _SCALE_PIXELS = 5, 4096


class NotRecorded(str):
    """The reason why a step has no frame, when the recorder left it out and nothing is damaged."""


def dataset_of(episode: EpisodeView) -> View:
    """Wrap an episode as a dataset, for the tools that take one. The result cannot be pickled."""
    return View(episode.source, lambda: episode.source, np.array([episode.number]))


def title_of(source: Source) -> str:
    """Name a dataset by its file or folder. A version folder, such as RLDS's `1.0.0`, gets its parent's name too."""
    paths = [one.path for one in source.parts]
    return " + ".join("/".join(path.parts[-2:]) if re.fullmatch(r"[0-9.]+", path.name) else path.name for path in paths)


def camera_keys(data: View) -> list[str]:
    """List the fields that hold frames, with the colour cameras first."""
    pictures = [key for key, field in data.fields.items() if field.is_picture]
    current = [key for key in pictures if not key.startswith("next")]  # robomimic stores each frame twice
    return sorted(current or pictures, key=lambda key: data.fields[key].kind != "image")


def each_frame(episode: EpisodeView, key: str, steps: np.ndarray) -> Iterator[np.ndarray | str]:
    """Yield each step's frame, or the reason why there is none. A frame is valid until the next is taken."""
    column = episode.source.column(key)
    rows = column.starts[episode.number] + steps
    is_absent = _is_absent(episode, key, steps)
    together: Iterator[np.ndarray] | None = None
    with suppress(DataError):
        together = column.each(rows[~is_absent])
    for position, step in enumerate(steps.tolist()):
        if is_absent[position]:
            yield NotRecorded(f"No frame was recorded at step {step}.")
            continue
        if together is not None:
            with suppress(DataError):
                yield next(together)
                continue
            together = None  # the fault may lie in a later frame, so each is now tried alone
        try:
            (frame,) = column.each(rows[position : position + 1])
            yield frame
        except DataError as error:
            yield str(episode.source.read_error(key, episode.number, step, error))
    # A video's decoder is kept for the next run only if its pass comes to an end.
    next(together or iter(()), None)


def evenly_spaced(total: int, most: int) -> np.ndarray:
    """Choose up to `most` of `total` positions, including the first and the last."""
    return np.linspace(0, total - 1, min(total, most), dtype=np.int64)


def colour_scale(episode: EpisodeView, key: str) -> np.ndarray | None:
    """Sample pixels from all over an episode. They fix one scale of colours, so that playback does not flicker."""
    field = episode.source.column(key).field
    if field.kind == "segmentation" or (field.kind == "image" and field.dtype == np.uint8):
        return None
    frames = each_frame(episode, key, evenly_spaced(len(episode), _SCALE_FRAMES))
    pixels = [frame.flat[:: frame.size // _SCALE_PIXELS | 1] for frame in frames if not isinstance(frame, str)]
    return np.concatenate(pixels) if pixels else None


def to_jpeg(colours: np.ndarray, longest_side: int, quality: int | None = None) -> bytes:
    height, width = colours.shape[:2]
    if (shrink := longest_side / max(height, width)) < 1:
        colours = resize_bilinear(colours, (max(1, round(height * shrink)), max(1, round(width * shrink))))
    usual, subsampling = (95, "444") if max(colours.shape) <= _SMALL_SIDE else (85, "420")
    return simplejpeg.encode_jpeg(np.ascontiguousarray(colours), quality or usual, "RGB", subsampling)


def is_drawable(field: Field) -> bool:
    return field.kind == "numeric" and field.dtype.kind in "buif" and 0 < math.prod(field.shape) <= _MOST_CURVES


def read_curves(episode: EpisodeView, key: str) -> tuple[np.ndarray, str | None]:
    """Read a field as floats [steps, dimensions], with NaN where it has none, and say why any are missing."""
    column, steps = episode.source.column(key), np.arange(len(episode))
    if not is_drawable(column.field):
        raise ValueError(f"{key!r} cannot be drawn as curves.")
    column.prepare()  # which may find more gaps
    gap = column.gaps.get(episode.number)
    steps = steps if gap is None else steps[: gap.first_step]
    steps = steps[~_is_absent(episode, key, steps)]
    dtype = "<f4" if np.can_cast(column.field.dtype, np.float32) else "<f8"
    values = np.full((len(episode), math.prod(column.field.shape)), np.nan, dtype)
    values[steps] = episode[key][steps].reshape(len(steps), values.shape[1])
    return values, None if gap is None else f"Missing from step {gap.first_step:,} on. {gap.reason}"


def recorded_times(episode: EpisodeView) -> np.ndarray | None:
    """Return the seconds since the first step, if they can serve as a clock and `open` was given no rate."""
    with suppress(DataError):
        times = episode.timestamps if episode.source.options.fps is None else None
        if times is None or len(times) < len(episode) or not np.isfinite(times).all():
            return None
        if (np.diff(times) >= 0).all() and times[-1] > times[0]:
            return times - times[0]
    return None


def _is_absent(episode: EpisodeView, key: str, steps: np.ndarray) -> np.ndarray:
    """Flag the steps that have no value, including those past the end of a field shorter than its episode."""
    column, is_absent = episode.source.column(key), steps >= len(episode[key])
    with suppress(DataError):  # the read will say why
        if (marked := column.absent(column.starts[episode.number] + steps[~is_absent])) is not None:
            is_absent[~is_absent] = marked
    return is_absent


class Colourized(NamedTuple):
    frames: np.ndarray  # uint8 [..., height, width, 3]
    legend: str  # how values became colours, where that is not plain


def colourize(frames: np.ndarray, kind: Kind, scale: np.ndarray | None = None) -> Colourized:
    """Turn frames [..., height, width, channels] into RGB: depth by a colour map, and labels by a palette.

    All frames share one scale of colours. The values in `scale` fix it, if they are given.
    """
    if kind == "depth":
        return _colourize_depth(frames[..., 0], scale)
    if kind == "segmentation" and frames.shape[-1] != 3:
        return _colourize_labels(frames[..., 0])
    return _colourize_image(frames[..., :3] if frames.shape[-1] >= 3 else frames[..., [0, 0, 0]], scale)


def coloured_frames(
    episode: EpisodeView, key: str, steps: np.ndarray, scale: np.ndarray | None
) -> Iterator[Colourized | str]:
    """Yield each step's frame as RGB [height, width, 3] with its legend, or the reason why there is none."""
    kind = episode.source.column(key).field.kind
    for frame in each_frame(episode, key, steps):
        yield frame if isinstance(frame, str) else colourize(frame.reshape(*frame.shape[:2], -1), kind, scale)


def _colourize_image(frames: np.ndarray, scale: np.ndarray | None) -> Colourized:
    if frames.dtype == np.uint8:
        return Colourized(frames, "")
    low, high = (end or 0 for end in finite_range(frames if scale is None else scale))
    # Only the values can tell whether white is 1 or 255. The margin allows for rounding in ToFloat and back.
    usual = [(0, 1), (0, 255), (-1, 1)]
    fitting = (ends for ends in usual if ends[0] - 1e-3 <= low and high <= ends[1] + 1e-3)
    black, white = next(fitting, (min(0, low), max(1, high)))
    scaled = np.nan_to_num((frames.astype(np.float64) - black) / (white - black)).clip(0, 1)
    return Colourized(
        (255 * scaled).round().astype(np.uint8), f"black {number_text(black)}, white {number_text(white)}"
    )


def _colourize_depth(depth: np.ndarray, scale: np.ndarray | None) -> Colourized:
    read = _is_reading(depth)
    if not read.any():
        return Colourized(np.zeros((*depth.shape, 3), np.uint8), "no readings")
    readings = scale[_is_reading(scale)] if scale is not None and _is_reading(scale).any() else depth[read]
    # A few stray pixels would flatten the rest.
    near, far = np.percentile(readings.astype(np.float64), _DEPTH_PERCENTILES).tolist()
    share = (np.where(read, depth.astype(np.float64), near) - near) / (far - near or 1)
    stops = np.linspace(0, _DEPTH_SHADES, len(_DEPTH_COLOURS))
    shades = np.stack([np.interp(np.arange(_DEPTH_SHADES + 1), stops, channel) for channel in _DEPTH_COLOURS.T], -1)
    palette = np.vstack([(0, 0, 0), shades]).round().astype(np.uint8)
    legend = f"yellow {number_text(near)}, purple {number_text(far)}{'' if read.all() else ', black no reading'}"
    return Colourized(palette.take((share.clip(0, 1) * _DEPTH_SHADES + 1.5).astype(np.intp) * read, axis=0), legend)


def _is_reading(depth: np.ndarray) -> np.ndarray:
    return np.isfinite(depth) & (np.abs(depth) > _NO_READING)


def _colourize_labels(labels: np.ndarray) -> Colourized:
    """A label's colour depends on its number alone, so it is the same in every picture. 0 is black."""
    numbers = np.nan_to_num(labels.astype(np.float64), posinf=0, neginf=0).round()[..., None]
    colours = 60 + 195 * (numbers * np.array([0.8192, 0.6710, 0.5497]) % 1)  # steps that spread evenly over a cube
    return Colourized((colours * (numbers != 0)).astype(np.uint8), "one colour for each label")


@dataclass(frozen=True)
class Chart:
    """Some dimensions of a field, drawn on one scale. There are at most as many as there are colours."""

    title: str
    labels: list[str]
    values: np.ndarray  # [steps, dimensions]

    @cached_property
    def range(self) -> tuple[float, float] | tuple[None, None]:
        return finite_range(self.values)

    def lines(self, dimension: int, columns: int) -> list[np.ndarray]:
        """Return each unbroken stretch of a dimension as points (across, down) from 0 to 1.

        Where several steps share one of the `columns`, their lowest and highest are drawn, so that no spike is lost.
        """
        low, high = self.range
        if low is None or high is None:
            return []
        values = self.values[:, dimension].astype(np.float64)
        values[~np.isfinite(values)] = np.nan
        steps = np.arange(len(values))
        if len(values) > 2 * columns:
            firsts = np.linspace(0, len(values), columns, endpoint=False, dtype=np.int64)
            ends = np.fmin.reduceat(values, firsts), np.fmax.reduceat(values, firsts)
            steps, values = firsts.repeat(2), np.stack(ends, axis=1).ravel()
        half_span = high / 2 - low / 2  # the whole may overflow
        down = (high / 2 - values / 2) / half_span if half_span else np.where(np.isnan(values), np.nan, 0.5)
        points, is_hole = np.stack([steps / max(1, len(self.values) - 1), down], axis=1), np.isnan(values)
        return [points[start:stop] for start, stop in runs(is_hole) if not is_hole[start]]


def curve_keys(one_episode: View) -> list[str]:
    """List the state and the actions. Broken actions are included, so that their absence gets explained."""
    drawable = [key for key, field in one_episode.fields.items() if is_drawable(field)]
    keys = [key for key in starter_fields(one_episode) if key in drawable]
    return list(dict.fromkeys([*keys, *(key for key in one_episode.roles.action if key in drawable)]))


def charts_of(episode: EpisodeView, values: Mapping[str, np.ndarray]) -> list[Chart]:
    """Make the charts of these fields, interleaved so that the same joints of a state and an action are adjacent."""
    parts = [
        _split_into_charts(key, dimension_labels(episode.source.column(key).field), own) for key, own in values.items()
    ]
    return [chart for turn in zip_longest(*parts) for chart in turn if chart is not None]


def _split_into_charts(key: str, labels: list[str], values: np.ndarray) -> list[Chart]:
    spans = [slice(first, first + len(COLOURS)) for first in range(0, len(labels), len(COLOURS))]
    return [
        Chart(key if len(spans) == 1 else f"{key} ({number} of {len(spans)})", labels[span], values[:, span])
        for number, span in enumerate(spans, 1)
    ]
