"""An episode for the eye: its frames, curves and clock, with a reason in the place of whatever is not there."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import simplejpeg

from demoreel.dataset.episode import EpisodeView
from demoreel.dataset.field import Field
from demoreel.dataset.source import Source
from demoreel.dataset.view import View
from demoreel.errors import DataError
from demoreel.media.resize import resize_bilinear

_MOST_CURVES = 128  # of one field; wider ones, such as point clouds, are not drawn
_SMALL_SIDE = 320  # such frames are enlarged on the screen, and so would be their artefacts
_SCALE_FRAMES, _SCALE_PIXELS = 5, 4096


class NotRecorded(str):
    """Why a step has no frame, where that is no damage."""


def alone(episode: EpisodeView) -> View:
    """For the tools that take a dataset. It does not pickle."""
    return View(episode.source, lambda: episode.source, np.array([episode.number]))


def title_of(source: Source) -> str:
    """A folder such as RLDS's `1.0.0` says little without the one above it."""
    paths = [one.path for one in source.merged or [source]]
    return " + ".join("/".join(path.parts[-2:]) if re.fullmatch(r"[0-9.]+", path.name) else path.name for path in paths)


def camera_keys(data: View) -> list[str]:
    """Colour comes first."""
    pictures = [key for key, field in data.fields.items() if field.is_picture]
    current = [key for key in pictures if not key.startswith("next")]  # robomimic stores each frame twice
    return sorted(current or pictures, key=lambda key: data.fields[key].kind != "image")


def each_frame(episode: EpisodeView, key: str, steps: np.ndarray) -> Iterator[np.ndarray | str]:
    """Each step's frame, which is valid until the next is taken; or why there is none."""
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


def spread(total: int, most: int) -> np.ndarray:
    """Evenly spaced positions, the first and the last among them."""
    return np.linspace(0, total - 1, min(total, most), dtype=np.int64)


def colour_scale(episode: EpisodeView, key: str) -> np.ndarray | None:
    """Some pixels from all over an episode. They fix one scale of colours for it, so that it does not flicker."""
    field = episode.source.column(key).field
    if field.kind == "segmentation" or (field.kind == "image" and field.dtype == np.uint8):
        return None
    frames = each_frame(episode, key, spread(len(episode), _SCALE_FRAMES))
    pixels = [frame.flat[:: frame.size // _SCALE_PIXELS | 1] for frame in frames if not isinstance(frame, str)]
    return np.concatenate(pixels) if pixels else None


def as_jpeg(colours: np.ndarray, longest_side: int, quality: int | None = None) -> bytes:
    height, width = colours.shape[:2]
    if (shrink := longest_side / max(height, width)) < 1:
        colours = resize_bilinear(colours, (max(1, round(height * shrink)), max(1, round(width * shrink))))
    usual, subsampling = (95, "444") if max(colours.shape) <= _SMALL_SIDE else (85, "420")
    return simplejpeg.encode_jpeg(np.ascontiguousarray(colours), quality or usual, "RGB", subsampling)


def is_drawable(field: Field) -> bool:
    return field.kind == "numeric" and field.dtype.kind in "buif" and 0 < math.prod(field.shape) <= _MOST_CURVES


def curves(episode: EpisodeView, key: str) -> tuple[np.ndarray, str | None]:
    """The values [steps, dimensions] as floats, NaN where there are none; and why, if they could not be read."""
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
    """Seconds from the first step, if the recorded ones can serve as a clock and `open` was given no rate."""
    with suppress(DataError):
        times = episode.timestamps if episode.source.options.fps is None else None
        if times is None or len(times) < len(episode) or not np.isfinite(times).all():
            return None
        if (np.diff(times) >= 0).all() and times[-1] > times[0]:
            return times - times[0]
    return None


def _is_absent(episode: EpisodeView, key: str, steps: np.ndarray) -> np.ndarray:
    """Past the end of a field that is shorter than its episode lie the next episode's rows."""
    column, is_absent = episode.source.column(key), steps >= len(episode[key])
    with suppress(DataError):  # the read will say why
        if (marked := column.absent(column.starts[episode.number] + steps[~is_absent])) is not None:
            is_absent[~is_absent] = marked
    return is_absent
