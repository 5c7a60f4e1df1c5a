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
    count, height, width, channels = frames.shape
    pictures = _scratch("planes", (channels, count, height, width), frames.dtype)
    planes = pictures.reshape(channels, count, -1)
    thirds = round(by.hue * 3)  # a turn by a third of the wheel only renames the channels
    for channel in range(channels):
        np.copyto(pictures[(channel + thirds) % channels], frames[..., channel])
    if channels == 3 and by.hue != 0:
        _turn_hue(planes, by.hue * 6 - thirds * 2)
    if (by.brightness, by.contrast, by.saturation) != (1, 1, 1):
        _change_levels(planes, by, white)
    for channel in range(channels):
        np.copyto(out[..., channel], pictures[channel])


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
    product = np.multiply(values, np.float32(share), out=_scratch("product", values.shape, np.float32))
    if out.dtype.kind != "f":
        product += 0.5
    np.copyto(out, product, casting="unsafe")
    return out


def _change_levels(planes: np.ndarray, by: Adjustment, white: float) -> None:
    """Values that brightness or contrast would push out of range are clipped beforehand, so the three can fold."""
    work = _scratch("work", (len(planes) + 1, *planes.shape[1:]), np.float32)
    levels, grey = work[:-1], work[-1]
    weights = _GREY if len(planes) == 3 else np.ones(1, np.float32)
    gain, offsets = by.brightness * by.contrast, np.zeros((planes.shape[1], 1), np.float32)
    rounding = 0.0 if planes.dtype.kind == "f" else 0.5

    np.copyto(levels, planes, casting="unsafe")
    if by.brightness > 1:
        levels.clip(0, white / by.brightness, out=levels)
    if by.contrast != 1:  # about each frame's mean grey
        sums = np.einsum("c,ct->t", weights, levels.sum(axis=2))
        offsets[:, 0] = sums * (by.brightness * (1 - by.contrast) / planes.shape[2])
    if by.contrast > 1 and gain > 0:
        for frame, offset in enumerate(offsets[:, 0].tolist()):
            levels[:, frame].clip(-offset / gain, min(white, (white - offset) / gain), out=levels[:, frame])
    added = offsets + rounding
    if by.saturation != 1:
        np.einsum("c,ctp->tp", weights * (gain * (1 - by.saturation)), levels, out=grey)
        added = np.add(grey, added, out=grey)
    levels *= gain * by.saturation
    levels += added
    if by.saturation > 1:
        levels.clip(0, white, out=levels)
    np.copyto(planes, levels, casting="unsafe")
