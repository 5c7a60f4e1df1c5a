"""Convert decoded video to RGB late, so that only the wanted pixels are converted, straight into their place."""

import struct
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from demoreel.kernels import library

# `Conversion` in kernels/frames.c. One is made for each frame, which takes a ctypes structure several times as long.
_CONVERSION = struct.Struct("3P14q")
Places = tuple[int, ...]
_FULL_RANGE = 2
# The shares of red and blue in luma, by FFmpeg's number for the colour space. An untagged video is BT.601.
_BT601, _BT709, _BT2020 = (0.299, 0.114), (0.2126, 0.0722), (0.2627, 0.0593)
_LUMA_SHARES = {1: _BT709, 2: _BT601, 5: _BT601, 6: _BT601, 9: _BT2020}


class YuvFrame:
    """A decoded picture of 8-bit YUV 4:2:0, as nearly all video is. Its shape and dtype are those of its RGB pixels."""

    dtype = np.dtype(np.uint8)

    def __init__(self, height: int, width: int, planes: Sequence[Any], places: Places, gains: tuple[int, ...]) -> None:
        """`planes` are the three buffers, and `places` their addresses and then the bytes from row to row in each."""
        self._planes, self._places, self._gains = planes, places, gains
        self.shape, self.nbytes = (height, width, 3), height * width * 3 // 2

    @classmethod
    def of(cls, picture: Any) -> "YuvFrame | None":
        """Wrap a frame of PyAV's. The result is None for any other kind of picture, which FFmpeg must convert."""
        stored, shares = picture.format.name, _LUMA_SHARES.get(picture.colorspace)
        # FFmpeg interpolates the chroma if a side is odd, and rounds otherwise in very narrow frames.
        is_usual_size = picture.height % 2 == picture.width % 2 == 0 and picture.width >= 16
        if stored not in ("yuv420p", "yuvj420p") or shares is None or not is_usual_size:
            return None
        y, u, v = planes = picture.planes
        places = y.buffer_ptr, u.buffer_ptr, v.buffer_ptr, y.line_size, u.line_size, v.line_size
        gains = _gains(*shares, picture.color_range == _FULL_RANGE or stored == "yuvj420p")
        return cls(picture.height, picture.width, planes, places, gains)

    def copy_into(self, buffer: np.ndarray) -> "YuvFrame":
        """Copy the frame out of the decoder's memory, into the first `nbytes` of a flat array of uint8."""
        height, width, _ = self.shape
        luma, address = height * width, buffer.ctypes.data
        starts, widths = (0, luma, luma + luma // 4), (width, width // 2, width // 2)
        planes = [buffer[start:stop] for start, stop in pairwise((*starts, self.nbytes))]
        for source, stride, plane, columns in zip(self._planes, self._places[3:], planes, widths, strict=True):
            shape = len(plane) // columns, columns
            plane.reshape(shape)[...] = np.ndarray(shape, np.uint8, source, strides=(stride, 1))
        return YuvFrame(height, width, planes, (*(address + start for start in starts), *widths), self._gains)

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
        edges = top - top % 2, left - left % 2, bottom + bottom % 2, right + right % 2  # 2x2 pixels share their chroma
        library().yuv_to_rgb(_CONVERSION.pack(*self._places, *edges, 3 * self.shape[1], *self._gains), out.ctypes.data)


def write_pixels(frame: np.ndarray | YuvFrame, out: np.ndarray, box: Sequence[int] | None = None) -> None:
    """Fill `out` with a frame of either kind. Given a box, the pixels outside it may be left unfilled."""
    if isinstance(frame, YuvFrame):
        frame.write_rgb(out, box)
    elif box is None:
        out[...] = frame
    else:
        top, left, height, width = box
        out[top : top + height, left : left + width] = frame[top : top + height, left : left + width]


@cache
def _gains(red: float, blue: float, is_full_range: bool) -> tuple[int, ...]:
    """The luma of black, and then the gains, in the order that C takes them."""
    black, luma, chroma = (0, 1.0, 1.0) if is_full_range else (16, 255 / 219, 255 / 224)
    to_red, to_blue, green = 2 * (1 - red) * chroma, 2 * (1 - blue) * chroma, 1 - red - blue
    gains = luma, to_red, -to_blue * blue / green, -to_red * red / green, to_blue
    return black, *(round(gain * 2**13) for gain in gains)
