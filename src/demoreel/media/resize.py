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

# The resizer copies its input twice, holding the GIL. From this size on, it pays to shrink the height in place first.
_LARGE_FRAME_BYTES = 1 << 20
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
    """One thread's cykooz resizer, with the output images that it last used."""

    def __init__(self) -> None:
        fir: Any = cykooz_resizer
        self._image = fir.ImageData
        self._pixel_types = (fir.PixelType.U8, fir.PixelType.U8x2, fir.PixelType.U8x3, fir.PixelType.U8x4)
        self._resizer = fir.Resizer()
        self._options = fir.ResizeOptions(fir.ResizeAlg.convolution(fir.FilterType.bilinear), use_alpha=False)
        self._output = lru_cache(maxsize=4)(fir.ImageData)
        self._grey_output = lru_cache(maxsize=4)(Image.new)

    def resize(self, frame: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        height, width, channels = frame.shape
        if frame.nbytes >= _LARGE_FRAME_BYTES and size[0] < height:
            height, pixels = size[0], self._shortened(frame, size[0])
        else:
            pixels = np.ascontiguousarray(frame).tobytes()  # alone, `tobytes` is slow on a flipped frame
        pixel_type = self._pixel_types[channels - 1]
        out = self._output(size[1], size[0], pixel_type)
        self._resizer.resize(self._image(width, height, pixel_type, pixels), out, self._options)
        return np.frombuffer(out.get_buffer(), np.uint8)

    def _shortened(self, frame: np.ndarray, height: int) -> bytes:
        """The vertical pass treats every channel alike, so it can see the frame as a wide grey one, without a copy."""
        grey = Image.fromarray(np.ascontiguousarray(frame).reshape(len(frame), -1))
        out = self._grey_output("L", (grey.width, height))
        self._resizer.resize_pil(grey, out, self._options)
        return out.tobytes()


def _with_pillow(frame: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    def resized(pixels: np.ndarray) -> np.ndarray:
        return np.asarray(Image.fromarray(pixels).resize(size[::-1], Image.Resampling.BILINEAR))

    if frame.dtype == np.uint8 and frame.shape[2] == 3:
        return resized(frame)
    planes = np.stack([resized(plane.astype(np.float32)) for plane in frame.transpose(2, 0, 1)], axis=-1)
    return (planes if frame.dtype.kind == "f" else planes.round()).astype(frame.dtype)
