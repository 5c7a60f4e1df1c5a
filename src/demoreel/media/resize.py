"""Resize frames shaped height x width, or height x width x channels."""

import io
import math
import threading
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image

from demoreel.media.pixels import narrowed, widened

try:
    import cykooz_resizer
except ImportError:  # it has no wheel for Arm Linux
    cykooz_resizer = None

_LARGE_FRAME_BYTES = 512 << 10
_PAGE_BYTES = 4096
_BYTE = np.dtype(np.uint8)
_per_thread = threading.local()


def resize_nearest(frame: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """For depth and labels, where a blend of two pixels is a value that never was. Samples at pixel centres."""
    rows, columns = ((2 * np.arange(new) + 1) * old // (2 * new) for new, old in zip(size, frame.shape, strict=False))
    return frame.take(rows, axis=0).take(columns, axis=1)


def resize_bilinear(frame: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Antialiased, as torchvision's is."""
    if frame.shape[:2] == size:
        return frame
    if frame.ndim != 3:
        return resize_bilinear(frame.reshape(*frame.shape[:2], -1), size).reshape(*size, *frame.shape[2:])
    if frame.dtype != _BYTE or frame.shape[2] > 4 or cykooz_resizer is None:
        return _with_pillow(frame, size)
    try:
        resizer: _Resizer = _per_thread.resizer
    except AttributeError:
        resizer = _per_thread.resizer = _Resizer()
    return resizer.resize(frame, size)


class _Resizer:
    """One thread's cykooz resizer. Its own images copy their pixels while they hold the GIL, which suits small frames.

    Large ones are shown to it without a copy as Pillow images, in the modes that can map memory: one byte or four.
    """

    def __init__(self) -> None:
        fir: Any = cykooz_resizer
        self._resizer = fir.Resizer()
        self._options = fir.ResizeOptions(fir.ResizeAlg.convolution(fir.FilterType.bilinear), use_alpha=False)
        self._image, self._output = fir.ImageData, lru_cache(maxsize=4)(fir.ImageData)
        self._kept_stream = lru_cache(maxsize=4)(_padded_stream)
        self._pixel_types = (fir.PixelType.U8, fir.PixelType.U8x2, fir.PixelType.U8x3, fir.PixelType.U8x4)
        self._short, self._wide, self._resized = _Canvas(), _Canvas(), _Canvas()

    def resize(self, frame: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        frame, (height, width, channels) = np.ascontiguousarray(frame), frame.shape
        if channels != 3 or frame.nbytes < _LARGE_FRAME_BYTES:
            pixel_type = self._pixel_types[channels - 1]
            out = self._output(size[1], size[0], pixel_type)
            self._resizer.resize(self._image(width, height, pixel_type, self._as_bytes(frame)), out, self._options)
            return np.ndarray((*size, channels), _BYTE, out.get_buffer())
        if 2 * height >= 3 * size[0]:
            # The vertical pass treats every channel alike, so it can see the frame as a wide grey one.
            short = self._short.shaped(size[0], width * 3, 1)
            self._resizer.resize_pil(_as_image(frame.reshape(height, -1, 1)), short.image, self._options)
            frame = short.pixels.reshape(size[0], width, 3)
        wide, resized = self._wide.shaped(len(frame), width, 4), self._resized.shaped(*size, 4)
        widened(frame, wide.pixels)
        self._resizer.resize_pil(wide.image, resized.image, self._options)
        return narrowed(resized.pixels)

    def _as_bytes(self, frame: np.ndarray) -> bytes:
        """`tobytes` would copy under the GIL. NumPy copies without it, and a BytesIO gives its bytes as they lie."""
        stream = (self._kept_stream if frame.nbytes < _LARGE_FRAME_BYTES else _padded_stream)(frame.nbytes)
        np.ndarray(frame.shape, _BYTE, stream.getbuffer())[...] = frame
        return stream.getvalue()


def _padded_stream(size: int) -> io.BytesIO:
    """Ends in mid-page. The resizer copies its bytes, often to the very next block of memory.

    For a frame of whole pages, such as 256x256, that copy would start 16 bytes further into a page than its source,
    which makes `memcpy` over ten times slower on AMD's Zen 3.
    """
    return io.BytesIO(bytes(size + (_PAGE_BYTES // 2 - size) % _PAGE_BYTES))


class _Canvas:
    """Memory that is kept from frame to frame, seen both as an array and as a Pillow image."""

    image: Image.Image

    def __init__(self) -> None:
        self._memory = self.pixels = np.empty(0, np.uint8)

    def shaped(self, *shape: int) -> "_Canvas":
        if self.pixels.shape != shape:
            if len(self._memory) < math.prod(shape):
                self._memory = np.empty(math.prod(shape), np.uint8)
            pixels = np.ndarray(shape, np.uint8, self._memory)
            self.pixels, self.image = pixels, _as_image(pixels)
        return self


def _as_image(pixels: np.ndarray) -> Image.Image:
    height, width, channels = pixels.shape
    mode = "L" if channels == 1 else "CMYK"  # four channels, none of them taken for alpha
    image = Image.frombuffer(mode, (width, height), pixels.data, "raw", mode, 0, 1)  # type: ignore[arg-type]
    image.readonly = 0  # or it would be copied before it is written to
    return image


def _with_pillow(frame: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    def resized(pixels: np.ndarray) -> np.ndarray:
        return np.asarray(Image.fromarray(pixels).resize(size[::-1], Image.Resampling.BILINEAR))

    if frame.dtype == np.uint8 and frame.shape[2] == 3:
        return resized(frame)
    planes = np.stack([resized(plane.astype(np.float32)) for plane in frame.transpose(2, 0, 1)], axis=-1)
    return (planes if frame.dtype.kind == "f" else planes.round()).astype(frame.dtype)
