"""The frame kernels' work by its definitions, in slow and plain NumPy, in float64."""

import numpy as np

GREY = np.array([0.299, 0.587, 0.114])


def resized(frame, size):
    """Each output pixel is a mean under a triangle, which widens as the frame shrinks."""
    for axis, new in enumerate(size):
        old = frame.shape[axis]
        distances = (np.arange(old) + 0.5)[None] - (np.arange(new) + 0.5)[:, None] * old / new
        weights = np.clip(1 - np.abs(distances) / max(1, old / new), 0, None)
        frame = np.moveaxis(np.tensordot(weights / weights.sum(1, keepdims=True), frame, (1, axis)), 0, axis)
    return frame


def hue_turned(rgb, turn):
    """By way of HSV."""
    high, span = rgb.max(-1, keepdims=True), np.ptp(rgb, axis=-1, keepdims=True)
    each = (np.roll(rgb, -1, -1) - np.roll(rgb, -2, -1)) / np.where(span, span, 1) + [0, 2, 4]
    sixths = np.take_along_axis(each, rgb.argmax(-1)[..., None], -1) + 6 * turn
    places = (sixths + np.array([5, 3, 1])) % 6
    return high - span * np.minimum(places, 4 - places).clip(0, 1)


def jittered(frame, hue, brightness, contrast, saturation, white=255):
    """A frame of one or two channels is grey, and a second or fourth channel stays."""
    count = 3 if frame.shape[2] >= 3 else 1
    colours, weights = frame[..., :count].astype(float), GREY if count == 3 else np.ones(1)
    colours = hue_turned(colours, hue) if count == 3 else colours
    colours = (colours * brightness).clip(0, white)
    colours = (colours * contrast + (1 - contrast) * (colours @ weights).mean()).clip(0, white)
    colours = (colours * saturation + (1 - saturation) * (colours @ weights)[..., None]).clip(0, white)
    return np.concatenate([colours, frame[..., count:]], -1)


def rgb_of(y, u, v, red, blue, is_full_range):
    """From the planes of YUV 4:2:0. `red` and `blue` are those colours' shares in luma."""
    u, v = ((plane.repeat(2, 0).repeat(2, 1) - 128.0) * (1 if is_full_range else 255 / 224) for plane in (u, v))
    y = y * 1.0 if is_full_range else (y - 16.0) * 255 / 219
    r, b = y + 2 * (1 - red) * v, y + 2 * (1 - blue) * u
    return np.stack([r, (y - red * r - blue * b) / (1 - red - blue), b], -1).clip(0, 255)
