"""Resize frames shaped height x width, or height x width x channels."""

from ctypes import addressof
from functools import lru_cache

import numpy as np

from demoreel.kernels import Change, Job, library


def nearest_pixels(old: int, new: int) -> np.ndarray:
    """Along one axis, the old pixel that lies under the centre of each new one."""
    return (2 * np.arange(new) + 1) * old // (2 * new)


def resize_nearest(frame: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize depth or labels, where a blend of two pixels is a value that never was."""
    rows, columns = map(nearest_pixels, frame.shape, size)
    return frame.take(rows, axis=0).take(columns, axis=1)


def resize_bilinear(frame: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize colour with antialiasing, as torchvision does."""
    if frame.shape[:2] == size:
        return frame
    if frame.ndim != 3:
        return resize_bilinear(frame.reshape(*frame.shape[:2], -1), size).reshape(*size, *frame.shape[2:])
    if frame.dtype != np.uint8:
        return _resize_as_floats(frame, size)
    frame = with_packed_rows(frame)
    job, change = _whole_frame(frame.shape, frame.strides[0], size)
    out = np.empty((*size, frame.shape[2]), np.uint8)
    if not library().edit_frames(job, frame.ctypes.data, None, addressof(change), 255, None, out.ctypes.data):
        raise MemoryError
    return out


def with_packed_rows(frames: np.ndarray) -> np.ndarray:
    """Copy uint8 frames [..., width, channels], unless the bytes of each row follow each other, as the C code needs."""
    channels, (pixel_stride, channel_stride) = frames.shape[-1], frames.strides[-2:]
    return frames if pixel_stride == channels and (channel_stride == 1 or channels == 1) else frames.copy()


@lru_cache(64)
def _whole_frame(shape: tuple[int, int, int], row_stride: int, size: tuple[int, int]) -> tuple[Job, Change]:
    if min(*shape, *size) < 1:
        raise ValueError(f"A frame of shape {shape} cannot be resized to {size}.")
    job = Job(1, 1, *shape, 0, row_stride, *size, out_row_stride=size[1] * shape[2])
    return job, Change(height=shape[0], width=shape[1], brightness=1, contrast=1, saturation=1)


def _resize_as_floats(frame: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    from PIL import Image

    images = (Image.fromarray(plane.astype(np.float32)) for plane in frame.transpose(2, 0, 1))
    planes = np.stack([np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR)) for image in images], axis=-1)
    return (planes if frame.dtype.kind == "f" else planes.round()).astype(frame.dtype)
