"""Turn the whole numbers that a depth video stores into distances."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np


@dataclass(frozen=True)
class DepthScale:
    """Codes of `bits` bits run from `near` to `far` metres, in even steps of the distance or of log(distance + shift).

    The defaults are LeRobot's. Distances are given as float32 metres, or as whole millimetres in uint16.
    """

    near: float = 0.01
    far: float = 10.0
    shift: float = 3.5
    is_logarithmic: bool = True
    bits: int = 12
    unit: Literal["m", "mm"] = "m"

    def __post_init__(self) -> None:
        is_finite = all(map(math.isfinite, (self.near, self.far, self.shift)))
        if not is_finite or self.near >= self.far or (self.is_logarithmic and self.near + self.shift <= 0):
            raise ValueError(f"depth from {self.near} to {self.far} m with a shift of {self.shift} makes no scale")

    @property
    def pixel_format(self) -> str:
        """The format that a frame is decoded to, in which each pixel is a code."""
        return "gray12le" if self.bits == 12 else "gray16le"

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32 if self.unit == "m" else np.uint16)

    def fits(self, pixel_format: str) -> bool:
        """Whether a video can hold these codes. One of 8 bits is only a picture of the depth."""
        return pixel_format.endswith("12le" if self.bits == 12 else ("10le", "12le", "16le"))

    def distances(self, codes: np.ndarray) -> np.ndarray:
        """Turn codes [height, width] into distances [height, width, 1]."""
        return self._table.take(codes, mode="clip")[..., None]

    def codes(self, distances: np.ndarray) -> np.ndarray:
        """Turn distances that `distances` gave back into codes."""
        return self._table.searchsorted(distances[..., 0]).astype(np.uint16)

    def nearest(self, distances: np.ndarray) -> np.ndarray:
        """Round any distances to those that the scale has. NaN, which means no reading, becomes the least."""
        midpoints = (self._table[:-1].astype(np.float64) + self._table[1:]) / 2
        return self._table[midpoints.searchsorted(np.nan_to_num(distances))]

    @cached_property
    def _table(self) -> np.ndarray:
        """The distance of each code. Each step is rounded to float32, so millimetres round as in LeRobot."""
        first, last = (math.log(end + self.shift) if self.is_logarithmic else end for end in (self.near, self.far))
        step = (last - first) / ((1 << self.bits) - 1)
        metres = np.arange(1 << self.bits, dtype=np.float32) * np.float32(step) + np.float32(first)
        if self.is_logarithmic:
            metres = np.exp(metres, dtype=np.float64).astype(np.float32) - np.float32(self.shift)
        metres = metres.clip(self.near, self.far)
        return (metres if self.unit == "m" else np.rint(metres * 1000).clip(0, 65535)).astype(self.dtype)


def holds_depth(pixel_format: str) -> bool:
    """Whether pixels have one channel of 10 to 16 bits, which is how recorders store distances."""
    return pixel_format.startswith("gray1")
