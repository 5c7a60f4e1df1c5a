"""Random changes to frames, and letterboxing.

Saved loader states rely on each transform turning its random numbers into a change in the way that it does now.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from demoreel.media.edits import FrameEdit, Jitter
from demoreel.media.resize import nearest_pixels
from demoreel.storage.limits import MAX_IMAGE_PIXELS
from demoreel.transforms.base import FrameChange, require_choice
from demoreel.transforms.frames import FrameTransform
from demoreel.transforms.schema import Spec

Range = float | Sequence[float]  # one number, or (low, high)


@dataclass(frozen=True)
class RandomCrop(FrameTransform):
    """Cut a random box out of frames and resize it. At deployment it is the centre box of the middle scale and ratio.

    Args:
        keys: One key of frames, or several. All of them, and every frame of a window, get the same change.
        size: The (height, width) of the result. With none, that of the frames.
        scale: The box's share of the frame's area, as (low, high) or one number.
        ratio: The box's width over its height, as a multiple of the frame's own: (low, high) or one number. It yields
            where the box would not fit.

    Examples:
        >>> data, windows = dr.open("demos.hdf5"), {"image": dr.Window("image")}
        >>> dr.Samples(data, windows, [dr.RandomCrop("image", (32, 32), scale=(0.8, 1.0))])[0]["image"].shape
        (32, 32, 3)
    """

    size: Sequence[int] | None = None
    _: KW_ONLY
    scale: Range = (0.8, 1.0)
    ratio: Range = 1.0
    _DRAWS: ClassVar[int] = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.size is not None:
            _size(self.size)
        self._ranges()

    def _ranges(self) -> tuple[tuple[float, float], tuple[float, float]]:
        return (
            _range("scale", self.scale, "above 0 and at most 1", lambda scale: 0 < scale <= 1),
            _range("ratio", self.ratio, "above 0", lambda ratio: ratio > 0),
        )

    def _change(self, spec: Spec) -> tuple[Spec, FrameChange]:
        height, width, *channels = spec.field.shape
        size = (height, width) if self.size is None else _size(self.size)
        nearest, (scales, ratios) = _nearest(spec), self._ranges()

        def change(random: np.ndarray | None) -> FrameEdit:
            for_scale, for_ratio, down, across = np.full((4, 1), 0.5) if random is None else random.T
            scale = scales[0] + (scales[1] - scales[0]) * for_scale
            ratio = ratios[0] * (ratios[1] / ratios[0]) ** for_ratio
            ratio = np.minimum(np.maximum(ratio, scale), 1 / scale)
            (top, rows), (left, columns) = _span(height, scale / ratio, down), _span(width, scale * ratio, across)
            return FrameEdit(size, np.array([top, left, rows, columns]).T, nearest)

        return spec.with_field(shape=(*size, *channels)), change


@dataclass(frozen=True)
class RandomFlip(FrameTransform):
    """Mirror frames by chance, but never at deployment. Actions and states do not change with them.

    Args:
        keys: One key of frames, or several. All of them, and every frame of a window, get the same change.
        direction: "horizontal" swaps left and right, and "vertical" top and bottom.
        probability: The chance that a sample is mirrored.

    Examples:
        >>> data, windows = dr.open("demos.hdf5"), {"image": dr.Window("image")}
        >>> image = dr.Samples(data, windows, [dr.RandomFlip("image", probability=1)])[0]["image"]
        >>> np.array_equal(image, data[0]["image"][0, :, ::-1])
        True
    """

    direction: str = "horizontal"
    _: KW_ONLY
    probability: float = 0.5
    _DRAWS: ClassVar[int] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("direction", self.direction, ("horizontal", "vertical"))
        if not (_is_number(self.probability) and 0 <= self.probability <= 1):
            raise ValueError(f"probability must be a number from 0 to 1, not {self.probability!r}.")

    def _change(self, spec: Spec) -> tuple[Spec, FrameChange]:
        axis = np.array([self.direction == "vertical", self.direction == "horizontal"])

        def change(random: np.ndarray | None) -> FrameEdit:
            return FrameEdit(flips=None if random is None else (random < self.probability) & axis)

        return spec, change


@dataclass(frozen=True)
class ColorJitter(FrameTransform):
    """Change hue, brightness, contrast and saturation at random, in that order, but never at deployment.

    Args:
        keys: One key of frames, or several. All of them, and every frame of a window, get the same change. Depth and
            labels pass unchanged.
        brightness: The (low, high) of a factor, or `x` for (1 - x, 1 + x).
        contrast: A factor, given in the same way.
        saturation: A factor, given in the same way.
        hue: (low, high) in turns of the colour wheel, from -0.5 to 0.5, or `x` for (-x, x).
        white: The value of white in frames that are stored as floats, such as 1 or 255.

    Examples:
        >>> data, windows = dr.open("demos.hdf5"), {"image": dr.Window("image")}
        >>> image = dr.Samples(data, windows, [dr.ColorJitter("image", brightness=0.2, hue=0.05)])[0]["image"]
        >>> image.dtype.name, np.array_equal(image, data[0]["image"][0])
        ('uint8', False)
    """

    _: KW_ONLY
    brightness: Range = 0.0
    contrast: Range = 0.0
    saturation: Range = 0.0
    hue: Range = 0.0
    white: float | None = None
    _DRAWS: ClassVar[int] = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        if self._ranges() == [(neutral, neutral) for neutral in Jitter()]:
            raise ValueError("ColorJitter would change nothing. Give brightness=, contrast=, saturation= or hue=.")
        if self.white is not None and not (_is_number(self.white) and self.white > 0):
            raise ValueError(f"white must be a number above 0, not {self.white!r}.")

    def _ranges(self) -> list[tuple[float, float]]:
        ranges = []
        for name, neutral in Jitter()._asdict().items():
            value, (least, most) = getattr(self, name), (-0.5, 0.5) if name == "hue" else (0, 100)
            if _is_number(value) and 0 <= value <= most - neutral:
                ranges.append((max(least, neutral - value), neutral + value))
            elif _is_pair(value) and least <= value[0] <= value[1] <= most:
                ranges.append(value)
            else:
                raise ValueError(
                    f"{name} must be a number from 0 to {most - neutral:g}, or (low, high) within {least} to {most}; "
                    f"not {value!r}."
                )
        return ranges

    def _change(self, spec: Spec) -> tuple[Spec, FrameChange]:
        if spec.field.kind != "image":
            return spec, lambda _: FrameEdit()
        channels = math.prod(spec.field.shape[2:])
        if channels > 4:
            raise ValueError(f"frames of {channels} channels are neither grey nor RGB. Leave that key out.")
        white, (lows, highs) = self._white(spec), np.array(self._ranges(), float).T

        def change(random: np.ndarray | None) -> FrameEdit:
            return FrameEdit(jitters=None if random is None else lows + (highs - lows) * random, white=white)

        return spec, change

    def _white(self, spec: Spec) -> float:
        dtype = spec.field.dtype
        most = np.iinfo(dtype).max if dtype.kind in "ui" else math.inf
        if self.white is None and spec.white not in (0xFF, 0xFFFF):
            raise ValueError(f"the frames are {dtype}, so their scale is unknown. Give white=1 or white=255.")
        if self.white is not None and self.white > most:
            raise ValueError(f"white is {self.white}, but {dtype} frames reach only {most}.")
        return float(self.white or spec.white or most)


@dataclass(frozen=True)
class Letterbox(FrameTransform):
    """Resize frames without distortion, and centre them between bars.

    Args:
        keys: One key of frames, or several. All of them, and every frame of a window, get the same change.
        size: The (height, width) of the result.
        fill: The colour of the bars, as one number or one for each channel. In depth and labels they are 0.

    Examples:
        >>> data, windows = dr.open("demos.hdf5"), {"image": dr.Window("image")}
        >>> image = dr.Samples(data, windows, [dr.Letterbox("image", (32, 32), fill=128)])[0]["image"]
        >>> image.shape, image[0, 0].tolist()
        ((32, 32, 3), [128, 128, 128])
    """

    size: Sequence[int]
    _: KW_ONLY
    fill: float | Sequence[float] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        _size(self.size)
        if not all(map(_is_number, self.fill if isinstance(self.fill, tuple) else [self.fill])):
            raise ValueError(f"fill must be one number, or one per channel, not {self.fill!r}.")

    def _change(self, spec: Spec) -> tuple[Spec, FrameChange]:
        size, bars = _size(self.size), self._fill(spec).astype(spec.field.dtype)
        edit = FrameEdit(size_within(spec.field.shape, size), nearest=_nearest(spec), bars=bars)
        return spec.with_field(shape=(*size, *spec.field.shape[2:])), lambda _: edit

    def _fill(self, spec: Spec) -> np.ndarray:
        fill, dtype = np.array(self.fill if spec.field.kind == "image" else 0, float, ndmin=1), spec.field.dtype
        if len(fill) not in (1, channels := math.prod(spec.field.shape[2:])):
            raise ValueError(f"fill has {len(fill)} numbers, but the frames have {channels} channels.")
        if dtype.kind in "ui" and (fill != fill.round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max)).any():
            raise ValueError(f"fill is {self.fill!r}, which {dtype} frames cannot hold.")
        return fill


def size_within(shape: Sequence[int], size: tuple[int, int]) -> tuple[int, int]:
    """The largest height and width that fit `size` and have the proportions of frames of this shape."""
    height, width = shape[:2]
    return max(1, min(size[0], height * size[1] // width)), max(1, min(size[1], width * size[0] // height))


def _nearest(spec: Spec) -> Callable[[int, int], np.ndarray] | None:
    """Depth and labels are never blended."""
    return None if spec.field.kind == "image" else nearest_pixels


def _span(pixels: int, squared_shares: np.ndarray, random: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The start and the length of each sample's box along one axis."""
    lengths = np.minimum(pixels, np.maximum(1, np.rint(pixels * np.sqrt(squared_shares))))
    return np.floor(random * (pixels - lengths + 1)), lengths


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and all(map(_is_number, value))


def _range(name: str, value: Any, rule: str, allowed: Callable[[float], bool]) -> tuple[float, float]:
    ends = (value, value) if _is_number(value) else value
    if not (_is_pair(ends) and ends[0] <= ends[1] and all(map(allowed, ends))):
        raise ValueError(f"{name} must be one number or (low, high), {rule}; not {value!r}.")
    return ends


def _size(size: Any) -> tuple[int, int]:
    if not (_is_pair(size) and all(isinstance(side, int) and side > 0 for side in size)):
        raise ValueError(f"size must be (height, width) in whole pixels, such as (224, 224), not {size!r}.")
    if size[0] * size[1] > MAX_IMAGE_PIXELS:
        raise ValueError(f"size is {size}, and the limit is {MAX_IMAGE_PIXELS:,} pixels.")
    return size
