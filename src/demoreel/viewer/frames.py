"""Frames as JPEG, for a browser."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from demoreel.dataset.view import View
from demoreel.errors import DataError
from demoreel.render.display import as_jpeg, colour_scale, each_frame
from demoreel.render.frames import shown

LONGEST_SIDE, _THUMBNAIL_SIDE = 1280, 192


class Run(NamedTuple):
    jpegs: list[bytes]  # empty where there is a problem
    problems: list[str | None]
    legend: str


class Cameras:
    def __init__(self, data: View) -> None:
        self._data = data
        self._scale = lru_cache(64)(lambda position, key: colour_scale(data[position], key))

    def run(self, position: int, key: str, steps: range, longest_side: int = LONGEST_SIDE) -> Run:
        """Consecutive frames, for which a video is decoded once. A frame that fails does not stop the others."""
        field = self._data.fields[key]
        if not field.is_picture:
            raise ValueError(f"{key!r} holds no frames.")
        scale = self._scale(position, key)
        jpegs, problems, legend = [], [], ""
        for frame in each_frame(self._data[position], key, np.array(steps, np.int64)):
            problems.append(frame if isinstance(frame, str) else None)
            if isinstance(frame, str):
                jpegs.append(b"")
            else:
                colours, legend = shown(frame.reshape(1, *frame.shape[:2], -1), field.kind, scale)
                jpegs.append(as_jpeg(colours[0], min(longest_side, LONGEST_SIDE)))
        return Run(jpegs, problems, legend)

    def thumbnail(self, position: int, key: str) -> bytes:
        """From the middle: episodes begin alike."""
        middle = len(self._data[position]) // 2
        run = self.run(position, key, range(middle, middle + 1), _THUMBNAIL_SIDE)
        if run.problems[0]:
            raise DataError(run.problems[0])
        return run.jpegs[0]
