"""Crop, resize, flip, jitter, letterbox and convert the frames of many samples in one pass.

Frames of uint8 go through `kernels/frames.c` in a single call. Other dtypes, and resizing by nearest neighbour, take
the stages one at a time. Either way, a fused edit gives exactly the values of its parts run in turn.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from demoreel.kernels import Job, library
from demoreel.media.resize import resize_bilinear, with_packed_rows

Samples = slice | np.ndarray
# The columns of a table with a row for each sample, which C reads as `Change`.
_BOX, _FLIPS, _JITTER = slice(0, 4), slice(4, 6), slice(6, 10)


class Jitter(NamedTuple):
    """A part of a full turn of the colour wheel, and three factors. They are applied in this order."""

    hue: float = 0.0
    brightness: float = 1.0
    contrast: float = 1.0
    saturation: float = 1.0


@dataclass(frozen=True)
class FrameEdit:
    """Stages that run in the order of these fields. An array has a row for each sample, or one row for all."""

    size: tuple[int, int] | None = None  # the frame, or its box, is resized to this
    boxes: np.ndarray | None = None  # [B, 4]: top, left, height and width
    # To resize without blending: given the old and the new length of an axis, which old pixel each new one is.
    nearest: Callable[[int, int], np.ndarray] | None = None
    flips: np.ndarray | None = None  # [B, 2]: whether to reverse the rows, and the columns
    jitters: np.ndarray | None = None  # [B, 4], as in `Jitter`
    white: float = 255.0
    bars: np.ndarray | None = None  # [channels]: the result is centred in a larger output, between bars of this colour
    to_float: np.ndarray | None = None  # float32 [2, channels]: a scale and a bias; the output has channels first

    def then(self, later: "FrameEdit") -> "FrameEdit | None":
        """One edit that does the work of both. It is None if `later` must see the whole result of this one."""
        if later.size is not None or later.bars is not None or self.to_float is not None:
            return later if self.does_nothing else None
        if self.bars is not None and (later.flips is not None or later.jitters is not None):
            return None
        both = replace(self, to_float=later.to_float)
        if later.flips is not None:  # flips and jitter give the same values in either order
            both = replace(both, flips=later.flips if self.flips is None else self.flips ^ later.flips)
        if later.jitters is not None:
            return replace(both, jitters=later.jitters, white=later.white) if self.jitters is None else None
        return both

    @property
    def does_nothing(self) -> bool:
        return all(stage is None for stage in (self.size, self.flips, self.jitters, self.bars, self.to_float))


class FramePass:
    """An edit for a batch of `count` samples, whose frames have this shape. Any thread may run any of its samples."""

    def __init__(self, edit: FrameEdit, shape: tuple[int, ...], count: int) -> None:
        self._edit, self._shape = edit, (*shape, 1)[:3]
        height, width, channels = self._shape
        self._size = edit.size or (height, width)
        self._table = np.empty((count, _JITTER.stop))
        self._table[:, _BOX] = (0, 0, height, width) if edit.boxes is None else edit.boxes
        self._table[:, _FLIPS] = 0 if edit.flips is None else edit.flips
        self._table[:, _JITTER] = Jitter() if edit.jitters is None else edit.jitters
        self.boxes = self._table[:, _BOX].astype(np.int64)  # all that the pass reads of each sample's frames
        corners, sides = self.boxes[:, :2], self.boxes[:, 2:]
        if ((corners < 0) | (sides < 1) | (corners + sides > (height, width))).any() or min(*self._size, channels) < 1:
            raise ValueError(f"A box is empty, or lies outside frames of shape {shape}.")
        if edit.jitters is not None and not (abs(edit.jitters[:, 0]) <= 0.5).all():
            raise ValueError("A hue is turned by more than half of the wheel.")
        if edit.to_float is not None and (edit.to_float.shape != (2, channels) or edit.to_float.dtype != np.float32):
            raise ValueError(f"Frames of shape {shape} need a float32 scale and bias for each channel.")

    def run(self, frames: np.ndarray, samples: Samples, out: np.ndarray, which: np.ndarray | None = None) -> None:
        """Fill `out` [b, T, ...], which is contiguous, for b of the batch's samples.

        `frames` is [b * T, ...]. With `which` [b * T], it is any number of frames, and `which` picks among them.
        """
        table, count = np.ascontiguousarray(self._table[samples]), out.shape[0] * out.shape[1]
        frames = frames if frames.ndim == 4 else frames[..., None]
        if which is not None:
            which = np.ascontiguousarray(which, np.int64).reshape(-1)
            if ((which < 0) | (which >= len(frames))).any():
                raise ValueError(f"A frame's number is not below {len(frames)}.")
        if (len(table), count, frames.shape[1:]) != (len(out), len(frames if which is None else which), self._shape):
            raise ValueError(f"Frames of shape {frames.shape} do not match an output of shape {out.shape}.")
        if not count:
            return
        inner = self._inner(out, frames.dtype)
        if frames.dtype == np.uint8 and self._edit.nearest is None:
            self._run_kernel(with_packed_rows(frames), which, table, inner)
        else:
            frames = frames if which is None else frames[which]
            self._run_stages(frames.reshape(len(table), -1, *self._shape), table, inner)

    def _inner(self, out: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Draw the bars, and return the part of `out` between them as [b * T, height, width, channels]."""
        edit, (height, width), channels = self._edit, self._size, self._shape[2]
        pixels = out.reshape(-1, *(*out.shape[2:], 1)[:3])
        if edit.to_float is not None:
            pixels, dtype = pixels.transpose(0, 2, 3, 1), np.dtype(np.float32)
        full_height, full_width = pixels.shape[1:3]
        top, left = (full_height - height) // 2, (full_width - width) // 2
        fits = (full_height, full_width) == (height, width) if edit.bars is None else min(top, left) >= 0
        if not (fits and (pixels.shape[3], out.dtype) == (channels, dtype) and out.flags.carray):
            raise ValueError(f"An output of {out.dtype} {out.shape} does not suit {dtype} frames of size {self._size}.")
        if edit.bars is None:
            return pixels
        if edit.to_float is None:
            row = np.full((full_width, channels), edit.bars, dtype)  # whole rows are copied faster than pixels
        else:
            row = (edit.bars.astype(dtype) * edit.to_float[0] + edit.to_float[1])[None]
        pixels[:, :top] = pixels[:, top + height :] = row
        pixels[:, :, :left], pixels[:, :, left + width :] = row[:left], row[: full_width - width - left]
        return pixels[:, top : top + height, left : left + width]

    def _run_kernel(self, frames: np.ndarray, which: np.ndarray | None, table: np.ndarray, out: np.ndarray) -> None:
        edit, (out_frame, out_row, _, out_plane) = self._edit, out.strides
        counts = len(table), len(out) // len(table)
        job = Job(*counts, *self._shape, *frames.strides[:2], *self._size, out_frame, out_row, out_plane)
        to_float = None if edit.to_float is None else edit.to_float.tobytes()
        numbers = None if which is None else which.ctypes.data
        if not library().edit_frames(
            job, frames.ctypes.data, numbers, table.ctypes.data, edit.white, to_float, out.ctypes.data
        ):
            raise MemoryError

    def _run_stages(self, frames: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
        edit, slots = self._edit, frames.shape[1]
        for sample, (window, change) in enumerate(zip(frames, table, strict=True)):
            top, left, height, width, flips_rows, flips_columns = map(int, change[: _FLIPS.stop].tolist())
            window = window[:, top : top + height, left : left + width]
            if edit.nearest is not None:
                rows, columns = map(edit.nearest, (height, width), self._size)
                window = window.take(rows, axis=1).take(columns, axis=2)
            elif (height, width) != self._size:
                window = np.stack([resize_bilinear(frame, self._size) for frame in window])
            if edit.jitters is not None:
                window = np.stack([_jittered(frame, change[_JITTER], edit.white) for frame in window])
            into = out[sample * slots : (sample + 1) * slots]
            if flips_columns:
                _copy_by_channel(into, window[:, :: -1 if flips_rows else 1, ::-1])
            else:
                np.copyto(into, window[:, :: -1 if flips_rows else 1], casting="unsafe")
            if edit.to_float is not None:
                into *= edit.to_float[0]
                into += edit.to_float[1]


def split_channels(frame: np.ndarray, out: np.ndarray) -> None:
    """Copy a uint8 frame [H, W, C] into `out` [C, H, W], which is contiguous."""
    frame, (height, width, channels) = np.ascontiguousarray(frame), frame.shape
    if not (frame.dtype == out.dtype == np.uint8 and out.shape == (channels, height, width) and out.flags.carray):
        raise ValueError(f"An output of {out.dtype} {out.shape} does not suit a frame of {frame.dtype} {frame.shape}.")
    library().split_channels(frame.ctypes.data, height * width, channels, out.ctypes.data)


def _jittered(frame: np.ndarray, jitter: np.ndarray, white: float) -> np.ndarray:
    """Jitter one frame of any dtype, by way of float32. A last channel of alpha or depth is kept."""
    height, width, channels = frame.shape
    colours, pixels = 3 if channels >= 3 else 1, height * width
    padded = np.zeros((colours, pixels + -pixels % 8), np.float32)
    planes = padded[:, :pixels].reshape(colours, height, width).transpose(1, 2, 0)
    _copy_by_channel(planes, frame[..., :colours])
    library().jitter_floats(padded.ctypes.data, *padded.shape, pixels, jitter.tobytes(), white)
    if frame.dtype.kind != "f":
        padded.round(out=padded)
    out = frame.copy()
    _copy_by_channel(out, planes)
    return out


def _copy_by_channel(out: np.ndarray, frames: np.ndarray) -> None:
    """Where the pixels do not lie in order, NumPy copies several times faster this way than pixel by pixel."""
    for channel in range(frames.shape[-1]):
        np.copyto(out[..., channel], frames[..., channel], casting="unsafe")
