"""Change the brightness, contrast, saturation and hue of frames, as torchvision's `adjust_*` functions do.

The work is done in place on float32 planes, where NumPy's loops use SIMD and release the GIL.
"""

import threading
from typing import NamedTuple

import numpy as np

_GREY = np.array([0.299, 0.587, 0.114], np.float32)
# Small frames go together, to spend fewer Python calls; large ones alone, to stay near the CPU's cache.
_PIXELS_AT_ONCE = 1 << 17
_SPARE_PLANES = 5
_per_thread = threading.local()


class Adjustment(NamedTuple):
    """Three factors, and a part of a full turn of the colour wheel. They are applied in this order."""

    brightness: float = 1.0
    contrast: float = 1.0
    saturation: float = 1.0
    hue: float = 0.0


def adjust_colour(frames: np.ndarray, by: Adjustment, white: float, out: np.ndarray) -> None:
    """Fill `out` from `frames` [T, height, width, 1 or 3], whose values run from 0 to `white`."""
    together = max(1, _PIXELS_AT_ONCE // (frames.shape[1] * frames.shape[2]))
    for start in range(0, len(frames), together):
        _adjust(frames[start : start + together], by, white, out[start : start + together])


def _adjust(frames: np.ndarray, by: Adjustment, white: float, out: np.ndarray) -> None:
    *shape, channels = frames.shape
    scratch = _scratch((channels + _SPARE_PLANES) * (frames.size // channels)).reshape(-1, *shape)
    planes, spare = scratch[:channels], scratch[channels:]
    # Turning the hue by a third of the wheel only renames the channels.
    thirds = round(by.hue * 3) if channels == 3 else 0
    np.copyto(planes, frames.transpose(3, 0, 1, 2), casting="unsafe")
    _brighten_and_contrast(planes, by.brightness, by.contrast, white)
    if channels == 3 and by.saturation != 1:
        _saturate(planes, by.saturation, white, spare[0])
    if channels == 3 and by.hue != 0:
        _turn_hue(planes, by.hue * 6 - thirds * 2, spare)
    if out.dtype.kind != "f":
        planes += 0.5
    for channel, plane in enumerate(planes):
        np.copyto(out[..., (channel + thirds) % channels], plane, casting="unsafe")


def _scratch(size: int) -> np.ndarray:
    """Kept between calls, since page faults on fresh memory would cost as much as the work."""
    if len(getattr(_per_thread, "scratch", ())) < size:
        _per_thread.scratch = np.empty(size, np.float32)
    return _per_thread.scratch[:size]


def _brighten_and_contrast(planes: np.ndarray, brightness: float, contrast: float, white: float) -> None:
    if brightness > 1:  # clipped beforehand, so that one multiplication serves both
        planes.clip(0, white / brightness, out=planes)
    if contrast == 1:
        if brightness != 1:
            planes *= brightness
        return
    means = planes.reshape(*planes.shape[:2], -1).mean(axis=2)
    grey = means[0] if len(planes) == 1 else (_GREY[:, None] * means).sum(axis=0)
    planes *= brightness * contrast
    planes += (grey * (brightness * (1 - contrast)))[:, None, None]
    if contrast > 1:
        planes.clip(0, white, out=planes)


def _saturate(planes: np.ndarray, saturation: float, white: float, grey: np.ndarray) -> None:
    np.einsum("c,cp->p", _GREY * (1 - saturation), planes.reshape(3, -1), out=grey.reshape(-1))
    planes *= saturation
    planes += grey
    if saturation > 1:
        planes.clip(0, white, out=planes)


def _turn_hue(planes: np.ndarray, sixths: float, spare: np.ndarray) -> None:
    """By up to a sixth of the wheel either way: the same as going through HSV, but with no division or branch.

    Angles are counted in sixths times the pixel's chroma (its highest channel less its lowest). A channel is
    highest within one sixth of its own hue, lowest beyond two, and falls evenly in between.
    """
    red, green, blue = planes
    high, low, chroma, angle, other = spare
    planes.max(axis=0, out=high)
    planes.min(axis=0, out=low)
    np.subtract(high, low, out=chroma)

    # The angle from red is (high - red) + (green - low) + (blue - low), and is negative on blue's side.
    np.add(green, blue, out=angle)
    angle -= red
    angle -= low
    angle += chroma
    np.copysign(angle, np.subtract(green, blue, out=other), out=angle)
    angle += np.multiply(chroma, sixths, out=other)

    # Green and blue are measured from their opposites, at -1 and 1, so that the angle needs no wrapping.
    np.abs(angle, out=red)
    np.add(angle, chroma, out=green)
    np.subtract(angle, chroma, out=blue)
    both = np.abs(planes[1:], out=planes[1:])
    both -= np.multiply(chroma, 3, out=other)
    np.abs(both, out=both)

    np.subtract(np.add(high, chroma, out=other), planes, out=planes)
    np.minimum(planes, high, out=planes)
    np.maximum(planes, low, out=planes)
