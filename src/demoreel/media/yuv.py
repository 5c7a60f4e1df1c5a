"""Convert decoded video to RGB late, so that only the wanted pixels are converted, straight into their place."""

import struct
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from demoreel.kernels import library

# `Conversion` in kernels/frames.c. One is made for each frame, which takes a ctypes structure several times as long.
_CONVERSION = struct.Struct("3P14q")
_FULL_RANGE = 2
# The shares of red and blue in luma, by FFmpeg's number for the colour space. An untagged video is BT.601.
_BT601, _BT709, _BT2020 = (0.299, 0.114), (0.2126, 0.0722), (0.2627, 0.0593)
_LUMA_SHARES = {1: _BT709, 2: _BT601, 5: _BT601, 6: _BT601, 9: _BT2020}


class YuvFrame:
    """A decoded picture of 8-bit YUV 4:2:0, as nearly all video is. Its shape and dtype are those of its RGB pixels."""

    dtype = np.dtype(np.uint8)

    def __init__(self, picture: Any, gains: tuple[int, ...]) -> None:
        self._picture, self._gains = picture, gains
        self.shape = (picture.height, picture.width, 3)

    @classmethod
    def of(cls, picture: Any) -> "YuvFrame | None":
        """Wrap a frame of PyAV's. The result is None for any other kind of picture, which FFmpeg must convert."""
        stored, shares = picture.format.name, _LUMA_SHARES.get(picture.colorspace)
        # FFmpeg interpolates the chroma if a side is odd, and rounds otherwise in very narrow frames.
        is_usual_size = picture.height % 2 == picture.width % 2 == 0 and picture.width >= 16
        if stored not in ("yuv420p", "yuvj420p") or shares is None or not is_usual_size:
            return None
        return cls(picture, _gains(*shares, picture.color_range == _FULL_RANGE or stored == "yuvj420p"))

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        self.write_rgb(out := np.empty(self.shape, self.dtype))
        return out

    def write_rgb(self, out: np.ndarray, box: Sequence[int] | None = None) -> None:
        """Fill `out`, a contiguous frame. Given top, left, height and width, fill only that box and perhaps its rim."""
        top, left, height, width = box or (0, 0, *self.shape[:2])
        bottom, right = top + height, left + width
        if not (0 <= top < bottom <= self.shape[0] and 0 <= left < right <= self.shape[1]):
            raise ValueError(f"The box {box} is empty, or lies outside a frame of shape {self.shape}.")
        if (out.shape, out.dtype) != (self.shape, self.dtype) or not out.flags.carray:
            raise ValueError(f"An output of {out.dtype} {out.shape} does not suit a frame of shape {self.shape}.")
        y, u, v = self._picture.planes
        planes = y.buffer_ptr, u.buffer_ptr, v.buffer_ptr, y.line_size, u.line_size, v.line_size
        edges = top - top % 2, left - left % 2, bottom + bottom % 2, right + right % 2  # 2x2 pixels share their chroma
        library().yuv_to_rgb(_CONVERSION.pack(*planes, *edges, 3 * self.shape[1], *self._gains), out.ctypes.data)


@cache
def _gains(red: float, blue: float, is_full_range: bool) -> tuple[int, ...]:
    """The luma of black, and then the gains, in the order that C takes them."""
    black, luma, chroma = (0, 1.0, 1.0) if is_full_range else (16, 255 / 219, 255 / 224)
    to_red, to_blue, green = 2 * (1 - red) * chroma, 2 * (1 - blue) * chroma, 1 - red - blue
    gains = luma, to_red, -to_blue * blue / green, -to_red * red / green, to_blue
    return black, *(round(gain * 2**13) for gain in gains)
