"""Any frames as RGB for the eye: colour as it is, depth in a colour map, and labels in distinct colours."""

from typing import NamedTuple

import numpy as np

from demoreel.dataset.field import Kind
from demoreel.tools.sample import finite_range, number_text

# Near to far. Lightness falls all the way, and the end is still told from the black of no reading.
_DEPTH_COLOURS = np.array([(253, 231, 80), (110, 205, 100), (35, 150, 140), (55, 90, 145), (75, 30, 110)])
_DEPTH_PERCENTILES = (1, 99)
_DEPTH_SHADES = 1024
_NO_READING = 1e-5  # zero, after the rounding of ToFloat and back


class Shown(NamedTuple):
    frames: np.ndarray  # uint8 [slots, height, width, 3]
    legend: str  # how values became colours, where that is not plain


def shown(frames: np.ndarray, kind: Kind, scale: np.ndarray | None = None) -> Shown:
    """From [slots, height, width, channels]. All slots share one scale, which the values in `scale` fix if given."""
    if kind == "depth":
        return _depth(frames[..., 0], scale)
    if kind == "segmentation" and frames.shape[-1] != 3:
        return _labels(frames[..., 0])
    return _colour(frames[..., :3] if frames.shape[-1] >= 3 else frames[..., [0, 0, 0]], scale)


def _colour(frames: np.ndarray, scale: np.ndarray | None) -> Shown:
    if frames.dtype == np.uint8:
        return Shown(frames, "")
    low, high = (end or 0 for end in finite_range(frames if scale is None else scale))
    # Only the values can tell whether white is 1 or 255. The margin allows for rounding in ToFloat and back.
    usual = [(0, 1), (0, 255), (-1, 1)]
    fitting = (ends for ends in usual if ends[0] - 1e-3 <= low and high <= ends[1] + 1e-3)
    black, white = next(fitting, (min(0, low), max(1, high)))
    scaled = np.nan_to_num((frames.astype(np.float64) - black) / (white - black)).clip(0, 1)
    return Shown((255 * scaled).round().astype(np.uint8), f"black {number_text(black)}, white {number_text(white)}")


def _depth(depth: np.ndarray, scale: np.ndarray | None) -> Shown:
    read = _is_reading(depth)
    if not read.any():
        return Shown(np.zeros((*depth.shape, 3), np.uint8), "no readings")
    readings = scale[_is_reading(scale)] if scale is not None and _is_reading(scale).any() else depth[read]
    # A few stray pixels would flatten the rest.
    near, far = np.percentile(readings.astype(np.float64), _DEPTH_PERCENTILES).tolist()
    share = (np.where(read, depth.astype(np.float64), near) - near) / (far - near or 1)
    stops = np.linspace(0, _DEPTH_SHADES, len(_DEPTH_COLOURS))
    shades = np.stack([np.interp(np.arange(_DEPTH_SHADES + 1), stops, channel) for channel in _DEPTH_COLOURS.T], -1)
    palette = np.vstack([(0, 0, 0), shades]).round().astype(np.uint8)
    legend = f"yellow {number_text(near)}, purple {number_text(far)}{'' if read.all() else ', black no reading'}"
    return Shown(palette.take((share.clip(0, 1) * _DEPTH_SHADES + 1.5).astype(np.intp) * read, axis=0), legend)


def _is_reading(depth: np.ndarray) -> np.ndarray:
    return np.isfinite(depth) & (np.abs(depth) > _NO_READING)


def _labels(labels: np.ndarray) -> Shown:
    """A label's colour depends on its number alone, so it is the same in every picture. 0 is black."""
    numbers = np.nan_to_num(labels.astype(np.float64), posinf=0, neginf=0).round()[..., None]
    colours = 60 + 195 * (numbers * np.array([0.8192, 0.6710, 0.5497]) % 1)  # steps that spread evenly over a cube
    return Shown((colours * (numbers != 0)).astype(np.uint8), "one colour for each label")
