"""The pixels of raw and compressed image messages, as height x width x channels with colour in RGB."""

import re
import struct
from itertools import product
from typing import NamedTuple

import numpy as np

from demoreel.errors import DamageError
from demoreel.formats.ros.decoder import UnreadableError
from demoreel.storage import limits

_NAMED = re.compile(r"(mono|rgb|bgr)(a?)(8|16)")
_OPENCV = re.compile(r"(8U|8S|16U|16S|32S|32F|64F)C([134]?)")
# Where the first luma, and the blue and red differences, lie in the four bytes of two pixels.
_YUV = {"yuv422": (1, 0, 2), "uyvy": (1, 0, 2), "yuv422_yuy2": (0, 1, 3), "yuyv": (0, 1, 3)}
_BAYER = re.compile(r"bayer_(rggb|bggr|gbrg|grbg)(8|16)")
_NV12 = "nv12"  # a plane of luma, and then one of half as many rows with the blue and red differences in turn
_DEPTH_HEAD = struct.Struct("<iff")  # compressed_depth_image_transport's: a format, and two quantization terms


class FrameFormat(NamedTuple):
    """How a frame is stored. A compressed one has only an `encoding`, which is the message's format."""

    encoding: str
    height: int = 0
    width: int = 0
    row_bytes: int = 0
    is_big_endian: bool = False

    def require_size(self, size: int) -> None:
        """Raises ValueError unless `size` bytes hold such a frame."""
        if not size:
            raise ValueError("the frame is empty")
        if self.height:
            dtype, channels = self._pixel()
            rows = self.height * 1.5 if self.encoding == _NV12 else self.height
            fits = 0 < self.width * channels * dtype.itemsize <= self.row_bytes and rows * self.row_bytes == size
            fits &= self.encoding != _NV12 or not (self.height % 2 or self.width % 2)
            if not fits or (self.encoding in _YUV and self.width % 2):
                raise ValueError(f"{size:,} bytes are not a {self.height} x {self.width} frame of {self.encoding}")
            if self.height * self.width > limits.MAX_IMAGE_PIXELS:
                raise ValueError(f"the frame has more than the limit of {limits.MAX_IMAGE_PIXELS:,} pixels")

    def is_ready(self, shape: tuple[int, ...], dtype: np.dtype) -> bool:
        """Whether the stored bytes are that array as they are."""
        if not self.height or self.encoding.startswith("bgr"):
            return False
        stored, channels = self._pixel()
        is_dense = self.row_bytes == self.width * channels * stored.itemsize
        return is_dense and (stored, (self.height, self.width, channels)) == (dtype, shape)

    def decode(self, data: memoryview, where: str) -> np.ndarray:
        if not self.height:
            return _decompress(bytes(data), self.encoding.lower(), where)
        dtype, channels = self._pixel()
        strides = (self.row_bytes, channels * dtype.itemsize, dtype.itemsize)
        pixels: np.ndarray = np.ndarray((self.height, self.width, channels), dtype, data, strides=strides)
        if self.encoding in _YUV:
            return _from_yuv(pixels.reshape(self.height, -1, 4), *_YUV[self.encoding])
        if self.encoding == _NV12:
            shape, start = (self.height // 2, self.width // 2, 2), self.height * self.row_bytes
            colour: np.ndarray = np.ndarray(shape, dtype, data, start, (self.row_bytes, 2, 1))
            pairs = np.stack([pixels.reshape(self.height, -1, 2), colour.repeat(2, axis=0)], axis=-1)
            return _from_yuv(pairs.reshape(self.height, -1, 4), *_YUV["yuyv"])
        if match := _BAYER.fullmatch(self.encoding):
            return _demosaic(pixels[..., 0], match[1])
        if self.encoding.startswith(("rgb", "bgr")):
            pixels = _channels(pixels, (0, 1, 2) if self.encoding.startswith("rgb") else (2, 1, 0))
        return np.ascontiguousarray(pixels, dtype.newbyteorder("="))

    def _pixel(self) -> tuple[np.dtype, int]:
        order = ">" if self.is_big_endian else "<"
        if self.encoding in _YUV:
            return np.dtype(np.uint8), 2
        if self.encoding == _NV12:
            return np.dtype(np.uint8), 1
        if match := _BAYER.fullmatch(self.encoding):
            return np.dtype(f"{order}u{int(match[2]) // 8}"), 1
        if match := _NAMED.fullmatch(self.encoding):
            return np.dtype(f"{order}u{int(match[3]) // 8}"), 1 if match[1] == "mono" else 3 + len(match[2])
        if match := _OPENCV.fullmatch(self.encoding):
            kind = {"U": "u", "S": "i", "F": "f"}[match[1][-1]]
            return np.dtype(f"{order}{kind}{int(match[1][:-1]) // 8}"), int(match[2] or 1)
        raise UnreadableError(f"its frames have the encoding {self.encoding[:40]!r}")


def _channels(pixels: np.ndarray, order: tuple[int, ...]) -> np.ndarray:
    """Reorder channels a plane at a time, which is several times faster than copying a reversed view."""
    if order == tuple(range(pixels.shape[2])):
        return pixels
    out = np.empty((*pixels.shape[:2], len(order)), pixels.dtype)
    for to, source in enumerate(order):
        out[..., to] = pixels[..., source]
    return out


def _from_yuv(pairs: np.ndarray, luma: int, blue: int, red: int) -> np.ndarray:
    """Convert from BT.601 with limited range, as cv_bridge does."""
    y = 1.164 * (pairs[..., luma::2].astype(np.float32) - 16)
    u, v = (pairs[..., at, None].astype(np.float32) - 128 for at in (blue, red))
    colour = np.stack([y + 1.596 * v, y - 0.813 * v - 0.391 * u, y + 2.018 * u], axis=-1)
    return colour.round().clip(0, 255).astype(np.uint8).reshape(len(pairs), -1, 3)


def _demosaic(mosaic: np.ndarray, pattern: str) -> np.ndarray:
    """Interpolate bilinearly, as cv_bridge does. `pattern` has the colours of the top left 2 x 2 pixels, row by row."""
    out = np.empty((*mosaic.shape, 3), mosaic.dtype.newbyteorder("="))
    wide = np.pad(mosaic, 1, "reflect").astype(f"u{2 * mosaic.itemsize}")  # which continues the pattern
    for site in range(4):
        top, left = divmod(site, 2)
        target = out[top::2, left::2]
        for channel, colour in enumerate("rgb"):
            around = [
                wide[1 + top + down :: 2, 1 + left + right :: 2][: len(target), : target.shape[1]]
                for down, right in ([(0, 0)] if pattern[site] == colour else product((-1, 0, 1), repeat=2))
                if pattern[(top + down) % 2 * 2 + (left + right) % 2] == colour
            ]
            target[..., channel] = (sum(around) + len(around) // 2) // len(around)
    return out


def _decompress(data: bytes, form: str, where: str) -> np.ndarray:
    from demoreel.media.images import decode_image, looks_encoded

    if "compresseddepth" in form and not looks_encoded(data):
        if "rvl" in form:
            raise DamageError(f"{where} holds depth that is compressed with RVL. Record it as PNG.")
        pixels = decode_image(data[_DEPTH_HEAD.size :], where)
        if not form.startswith("32f"):
            return pixels
        _, scale, shift = _DEPTH_HEAD.unpack_from(data)  # metres were stored as inverse depth
        with np.errstate(all="ignore"):
            return np.where(pixels, np.float32(scale) / (pixels.astype(np.float32) - np.float32(shift)), np.nan)
    pixels = decode_image(data, where)
    if pixels.shape[2] == 1 and (match := _BAYER.match(form)):
        return _demosaic(pixels[..., 0], match[1])
    if pixels.shape[2] < 3:
        return pixels
    # "rgb8; jpeg compressed rgb8" means that OpenCV's encoder, which expects BGR, was given RGB.
    return _channels(pixels, (2, 1, 0) if "compressed rgb" in form else (0, 1, 2))
