"""Resize frames shaped height x width, or height x width x channels."""

import threading
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image

try:
    import cykooz_resizer
except ImportError:  # it has no wheel for Arm Linux
    cykooz_resizer = None

_LARGE_FRAME_BYTES = 512 << 10
_per_thread = threading.local()


def resize_nearest(frame: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """For depth and labels, where a blend of two pixels is a value that never was. Samples at pixel centres."""
    rows, columns = ((2 * np.arange(new) + 1) * old // (2 * new) for new, old in zip(size, frame.shape, strict=False))
    return frame.take(rows, axis=0).take(columns, axis=1)


def resize_bilinear(frame: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Antialiased, as torchvision's is."""
    if frame.shape[:2] == size:
        return frame
    channels = frame.reshape(*frame.shape[:2], -1)
    if frame.dtype == np.uint8 and channels.shape[2] <= 4 and cykooz_resizer is not None:
        if not hasattr(_per_thread, "resizer"):
            _per_thread.resizer = _Resizer()
        resized = _per_thread.resizer.resize(channels, size)
    else:
        resized = _with_pillow(channels, size)
    return resized.reshape(*size, *frame.shape[2:])


class _Resizer:
    """One thread's cykooz resizer. Its own images copy their pixels while they hold the GIL, which suits small frames.

    Large ones are shown to it without a copy as Pillow images, in the modes that can map memory: one byte or four.
    """

    def __init__(self) -> None:
        fir: Any = cykooz_resizer
        self._resizer = fir.Resizer()
        self._options = fir.ResizeOptions(fir.ResizeAlg.convolution(fir.FilterType.bilinear), use_alpha=False)
        self._image, self._output = fir.ImageData, lru_cache(maxsize=4)(fir.ImageData)
        self._pixel_types = (fir.PixelType.U8, fir.PixelType.U8x2, fir.PixelType.U8x3, fir.PixelType.U8x4)
        self._kept: dict[str, np.ndarray] = {}

    def resize(self, frame: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        frame, (height, width, channels) = np.ascontiguousarray(frame), frame.shape
        if channels != 3 or frame.nbytes < _LARGE_FRAME_BYTES:
            pixel_type = self._pixel_types[channels - 1]
            out = self._output(size[1], size[0], pixel_type)
            self._resizer.resize(self._image(width, height, pixel_type, frame.tobytes()), out, self._options)
            return np.frombuffer(out.get_buffer(), np.uint8)
        if 2 * height >= 3 * size[0]:
            # The vertical pass treats every channel alike, so it can see the frame as a wide grey one.
            short = self._into(frame.reshape(height, -1, 1), self._scratch("short", size[0], width * 3, 1))
            frame = short.reshape(size[0], width, 3)
        wide = _widened(frame, self._scratch("wide", len(frame), width, 4))
        return _narrowed(self._into(wide, self._scratch("resized", *size, 4)))

    def _into(self, pixels: np.ndarray, out: np.ndarray) -> np.ndarray:
        self._resizer.resize_pil(_as_image(pixels), _as_image(out), self._options)
        return out

    def _scratch(self, name: str, height: int, width: int, channels: int) -> np.ndarray:
        if len(self._kept.get(name, ())) < height * width * channels:
            self._kept[name] = np.empty(height * width * channels, np.uint8)
        return np.ndarray((height, width, channels), np.uint8, self._kept[name])


def _as_image(pixels: np.ndarray) -> Image.Image:
    height, width, channels = pixels.shape
    mode = "L" if channels == 1 else "CMYK"  # four channels, none of them taken for alpha
    image = Image.frombuffer(mode, (width, height), pixels.data, "raw", mode, 0, 1)  # type: ignore[arg-type]
    image.readonly = 0  # or it would be copied before it is written to
    return image


def _widened(frame: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Four bytes for each pixel of three, moved as one word. The fourth is the next pixel's first, and is not used."""
    pixels = out.reshape(-1, 4)
    pixels.view(np.uint32)[:-1, 0] = np.ndarray(len(pixels) - 1, np.uint32, frame, strides=(3,))
    pixels[-1, :3] = frame[-1, -1]
    return out


def _narrowed(frame: np.ndarray) -> np.ndarray:
    """The reverse. Words are written in order, so each one's fourth byte is overwritten by the next."""
    words = frame.reshape(-1).view(np.uint32)
    out = np.empty(3 * len(words) + 1, np.uint8)
    np.ndarray(len(words), np.uint32, out, strides=(3,))[:] = words
    return out[:-1]


def _with_pillow(frame: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    def resized(pixels: np.ndarray) -> np.ndarray:
        return np.asarray(Image.fromarray(pixels).resize(size[::-1], Image.Resampling.BILINEAR))

    if frame.dtype == np.uint8 and frame.shape[2] == 3:
        return resized(frame)
    planes = np.stack([resized(plane.astype(np.float32)) for plane in frame.transpose(2, 0, 1)], axis=-1)
    return (planes if frame.dtype.kind == "f" else planes.round()).astype(frame.dtype)
