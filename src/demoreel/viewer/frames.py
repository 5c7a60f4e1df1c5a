"""Frames as JPEG, for a browser."""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import simplejpeg

from demoreel.dataset.dataset import Dataset
from demoreel.dataset.episode import Episode
from demoreel.errors import DataError
from demoreel.media.resize import resize_bilinear
from demoreel.tools.sample_frames import shown

_LONGEST_SIDE, _THUMBNAIL_SIDE = 1280, 192
_SMALL_SIDE = 320  # such frames are enlarged on the screen, and so would be their artefacts
_SCALE_FRAMES, _SCALE_PIXELS = 5, 4096


class Run(NamedTuple):
    jpegs: list[bytes]  # empty where there is a problem
    problems: list[str | None]
    legend: str


class Cameras:
    def __init__(self, data: Dataset) -> None:
        self._data = data
        self._scale = lru_cache(64)(self._pixels_across)

    def run(self, position: int, key: str, steps: range, longest_side: int = _LONGEST_SIDE) -> Run:
        """Consecutive frames, for which a video is decoded once. A frame that fails does not stop the others."""
        field = self._data.fields[key]
        if not field._is_picture:
            raise ValueError(f"{key!r} holds no frames.")
        needs_scale = field.kind == "depth" or (field.kind == "image" and field.dtype != np.uint8)
        scale = self._scale(position, key) if needs_scale else None
        jpegs, problems, legend = [], [], ""
        for frame in _each(self._data[position], key, np.array(steps, np.int64)):
            problems.append(frame if isinstance(frame, str) else None)
            if isinstance(frame, str):
                jpegs.append(b"")
            else:
                colours, legend = shown(frame.reshape(1, *frame.shape[:2], -1), field.kind, scale)
                jpegs.append(as_jpeg(colours[0], longest_side))
        return Run(jpegs, problems, legend)

    def thumbnail(self, position: int, key: str) -> bytes:
        """From the middle: episodes begin alike."""
        middle = len(self._data[position]) // 2
        run = self.run(position, key, range(middle, middle + 1), _THUMBNAIL_SIDE)
        if run.problems[0]:
            raise DataError(run.problems[0])
        return run.jpegs[0]

    def _pixels_across(self, position: int, key: str) -> np.ndarray | None:
        """Some pixels from all over an episode. They fix one scale of colours for it, so that it does not flicker."""
        episode = self._data[position]
        steps = np.unique(np.linspace(0, len(episode) - 1, _SCALE_FRAMES, dtype=np.int64))
        frames = (frame for frame in _each(episode, key, steps) if not isinstance(frame, str))
        pixels = [frame.flat[:: frame.size // _SCALE_PIXELS | 1] for frame in frames]
        return np.concatenate(pixels) if pixels else None


def as_jpeg(colours: np.ndarray, longest_side: int = _LONGEST_SIDE) -> bytes:
    height, width = colours.shape[:2]
    if (shrink := longest_side / max(height, width)) < 1:
        colours = resize_bilinear(colours, (max(1, round(height * shrink)), max(1, round(width * shrink))))
    quality, subsampling = (95, "444") if max(colours.shape) <= _SMALL_SIDE else (85, "420")
    return simplejpeg.encode_jpeg(np.ascontiguousarray(colours), quality, "RGB", subsampling)


def _each(episode: Episode, key: str, steps: np.ndarray) -> Iterator[np.ndarray | str]:
    """Each step's frame, which is valid until the next is taken; or why there is none."""
    column = episode._source.column(key)
    rows = column.starts[episode._number] + steps
    absent = column.absent(rows)
    absent = np.zeros(len(rows), bool) if absent is None else absent
    together: Iterator[np.ndarray] | None = None
    with suppress(DataError):
        together = column.each(rows[~absent])
    for position, step in enumerate(steps.tolist()):
        if absent[position]:
            yield f"No frame was recorded at step {step}."
            continue
        if together is not None:
            with suppress(DataError):
                yield next(together)
                continue
            together = None  # the fault may lie in a later frame, so each is now tried alone
        try:
            (frame,) = column.each(rows[position : position + 1])
            yield frame
        except DataError as error:
            yield str(episode._source.read_error(key, episode._number, step, error))
    # A video's decoder is kept for the next run only if its pass comes to an end.
    next(together or iter(()), None)
