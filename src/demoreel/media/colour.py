"""Change the hue, brightness, contrast and saturation of frames, as torchvision's `adjust_*` functions do.

The work is done in place on one plane per channel, where NumPy's loops use SIMD and release the GIL. The hue is
turned in the frames' own dtype, and the other three fold into one multiplication and one addition.
"""

import math
import threading
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

_GREY = np.array([0.299, 0.587, 0.114], np.float32)
# Small frames go together, to spend fewer Python calls; large ones alone, to stay near the CPU's cache.
_PIXELS_AT_ONCE = 1 << 17
# Added to a float32 from 0 to 256, it puts the whole part in a byte of its own, which saves a pass to convert it.
_BYTE_BIAS, _WHOLE_BYTE = 2.0**15, 1 if np.little_endian else 2
_per_thread = threading.local()


class Adjustment(NamedTuple):
    """A part of a full turn of the colour wheel, and three factors. They are applied in this order."""

    hue: float = 0.0
    brightness: float = 1.0
    contrast: float = 1.0
    saturation: float = 1.0


def adjust_colour(frames: np.ndarray, by: Adjustment, white: float, out: np.ndarray) -> None:
    """Fill `out` from `frames` [T, height, width, 1 or 3], whose values run from 0 to `white`."""
    together = max(1, _PIXELS_AT_ONCE // (frames.shape[1] * frames.shape[2]))
    for start in range(0, len(frames), together):
        _adjust(frames[start : start + together], by, white, out[start : start + together])


def _adjust(frames: np.ndarray, by: Adjustment, white: float, out: np.ndarray) -> None:
    channels = frames.shape[3]
    planes = _scratch("planes", (channels, *frames.shape[:3]), frames.dtype)
    thirds = round(by.hue * 3)  # a turn by a third of the wheel only renames the channels
    for channel in range(channels):
        np.copyto(planes[(channel + thirds) % channels], frames[..., channel])
    if channels == 3 and by.hue != 0:
        _turn_hue(planes, by.hue * 6 - thirds * 2)
    if (by.brightness, by.contrast, by.saturation) != (1, 1, 1):
        planes = _changed_levels(planes, by, white)
    for channel in range(channels):
        np.copyto(out[..., channel], planes[channel], casting="unsafe")


def _scratch(name: str, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Kept between calls, since page faults on fresh memory would cost as much as the work."""
    kept, size = vars(_per_thread), math.prod(shape) * np.dtype(dtype).itemsize
    if len(kept.get(name, ())) < size:
        kept[name] = np.empty(size, np.uint8)
    return np.ndarray(shape, dtype, kept[name])


def _turn_hue(planes: np.ndarray, sixths: float) -> None:
    """By up to a sixth of the wheel either way: the same as going through HSV, but with no division or branch.

    A pixel's highest and lowest values stay. Its channels take turns to travel between the two, a whole way in each
    sixth. So a channel rises by what is left of the travel once the next has fallen to the lowest, and the reverse.
    """
    work = _scratch("work", (14, *planes.shape[1:]), planes.dtype)
    room, moves = work[:12].reshape(2, 2, *planes.shape)
    high, low = planes.max(axis=0, out=work[12]), planes.min(axis=0, out=work[13])
    np.subtract(high, planes, out=room[0])
    np.subtract(planes, low, out=room[1])
    travel = _scaled(np.subtract(high, low, out=high), abs(sixths), low)

    np.minimum(room[::-1], travel, out=moves)
    np.subtract(travel, moves, out=moves)
    shift = 1 if sixths > 0 else 2  # which channel is next
    np.minimum(room[:, :-shift], moves[:, shift:], out=room[:, :-shift])
    np.minimum(room[:, -shift:], moves[:, :shift], out=room[:, -shift:])
    planes += room[0]
    planes -= room[1]


def _scaled(values: np.ndarray, share: float, out: np.ndarray) -> np.ndarray:
    product = _scratch("product", values.shape, np.float32)
    np.copyto(product, values, casting="unsafe")  # twice as fast as a multiplication that converts
    product *= share
    if out.dtype.kind != "f":
        product += 0.5
    np.copyto(out, product, casting="unsafe")
    return out


def _changed_levels(planes: np.ndarray, by: Adjustment, white: float) -> np.ndarray:
    """Values that brightness or contrast would push out of range are clipped beforehand, so the three can fold."""
    channels, count, height, width = planes.shape
    work = _scratch("work", (channels + 1, count, height, width), np.float32)
    levels, grey = work[:-1], work[-1]
    weights = _GREY if channels == 3 else np.ones(1, np.float32)
    gain, offsets = by.brightness * by.contrast, np.zeros(count)
    rounding = 0.0 if planes.dtype.kind == "f" else 0.5
    bias = _BYTE_BIAS if planes.dtype == np.uint8 else 0.0

    np.copyto(levels, planes, casting="unsafe")
    if by.brightness > 1:
        levels.clip(0, white / by.brightness, out=levels)
    if by.contrast != 1:  # about each frame's mean grey
        rows = np.einsum("cthw->tch", levels)  # faster than `sum`, but in float32 only exact enough for a row
        offsets = np.einsum("tch,c->t", rows, weights, dtype=float)
        offsets *= by.brightness * (1 - by.contrast) / (height * width)
    if by.contrast > 1 and gain > 0:
        for frame, offset in enumerate(offsets.tolist()):
            levels[:, frame].clip(-offset / gain, min(white, (white - offset) / gain), out=levels[:, frame])
    added = (offsets + (bias + rounding)).astype(np.float32)[:, None, None]
    if by.saturation != 1:
        np.einsum("c,cthw->thw", weights * (gain * (1 - by.saturation)), levels, out=grey)
        added = np.add(grey, added, out=grey)
    levels *= gain * by.saturation
    levels += added
    if by.saturation > 1:
        levels.clip(bias, bias + white, out=levels)
    return levels.view(np.uint8)[..., _WHOLE_BYTE::4] if bias else levels
