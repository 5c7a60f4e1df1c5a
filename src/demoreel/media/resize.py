"""Resize frames shaped height x width, or height x width x channels."""

import threading
from typing import Any

import numpy as np

try:
    import cykooz_resizer
except ImportError:  # it has no wheel for Arm Linux
    cykooz_resizer = None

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
        resized = _with_cykooz(channels, size)
    else:
        resized = _with_pillow(channels, size)
    return resized.reshape(*size, *frame.shape[2:])


def _with_cykooz(frame: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    fir: Any = cykooz_resizer
    if not hasattr(_per_thread, "resizer"):
        bilinear = fir.ResizeAlg.convolution(fir.FilterType.bilinear)
        _per_thread.resizer, _per_thread.options = fir.Resizer(), fir.ResizeOptions(bilinear, use_alpha=False)
    height, width, channels = frame.shape
    pixel = (fir.PixelType.U8, fir.PixelType.U8x2, fir.PixelType.U8x3, fir.PixelType.U8x4)[channels - 1]
    out = fir.ImageData(size[1], size[0], pixel)
    _per_thread.resizer.resize(fir.ImageData(width, height, pixel, frame.tobytes()), out, _per_thread.options)
    return np.frombuffer(out.get_buffer(), np.uint8)


def _with_pillow(frame: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    from PIL import Image

    def resized(pixels: np.ndarray) -> np.ndarray:
        return np.asarray(Image.fromarray(pixels).resize(size[::-1], Image.Resampling.BILINEAR))

    if frame.dtype == np.uint8 and frame.shape[2] == 3:
        return resized(frame)
    planes = np.stack([resized(plane.astype(np.float32)) for plane in frame.transpose(2, 0, 1)], axis=-1)
    return (planes if frame.dtype.kind == "f" else planes.round()).astype(frame.dtype)
