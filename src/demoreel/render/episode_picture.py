"""The picture of each step of an exported episode: the task and the time, the cameras, and curves under a cursor."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import ImageColor

from demoreel.dataset.episode import EpisodeView
from demoreel.dataset.field import TASK
from demoreel.errors import DataError
from demoreel.media.resize import resize_bilinear, resize_nearest
from demoreel.render.canvas import FAINT, INK, RULE, SCALE, Block, text_width
from demoreel.render.charts import COLOURS, Chart
from demoreel.render.display import NotRecorded, colour_scale, each_frame, title_of
from demoreel.render.frames import shown
from demoreel.tools.sample import number_text

# In points.
_WIDTH, _MARGIN, _GAP, _HEADER, _LINE, _CAPTION = 640, 12, 10, 40, 13, 23
_INNER = _WIDTH - 2 * _MARGIN
_HALF = (_INNER - _GAP) // 2
_TALLEST_CAMERA, _PLOT_HEIGHT, _AXIS = 280, 84, 42
_SMALL, _LARGE = 8, 11
_CAMERAS_IN_ONE_ROW = 4


class Box(NamedTuple):
    left: int
    top: int
    width: int
    height: int

    def of(self, picture: np.ndarray) -> np.ndarray:
        """A view of these points' pixels."""
        left, top, width, height = (SCALE * number for number in self)
        return picture[top : top + height, left : left + width]


class Pictures:
    """What never changes is drawn once. Only the frames, the header and the cursors are drawn for each step."""

    def __init__(
        self, episode: EpisodeView, cameras: Sequence[str], charts: Sequence[Chart], times: np.ndarray
    ) -> None:
        self._episode, self._times, self._tasks = episode, times, _tasks(episode)
        self._cameras = dict(zip(cameras, _camera_boxes(episode, cameras), strict=True))
        self._scales = {key: colour_scale(episode, key) for key in cameras}
        below = max((box.top + box.height + _CAPTION + _GAP for box in self._cameras.values()), default=_HEADER)
        bottoms = [below, _HEADER if len(cameras) == 1 else below]  # a lone camera has charts beside it
        placed = []
        for chart in charts:
            side = bottoms.index(min(bottoms))
            block = _chart_block(chart)
            placed.append((block, Box(_MARGIN + side * (_HALF + _GAP), bottoms[side], block.width, block.height)))
            bottoms[side] += block.height + _GAP
        self._plots = [Box(box.left + _AXIS, box.top + _LINE, _HALF - _AXIS, _PLOT_HEIGHT) for _, box in placed]
        self._still = np.array(Block(_WIDTH, max(bottoms)).image())
        for block, box in placed:
            box.of(self._still)[:] = block.image()
        self._captions: dict[str, tuple[str, np.ndarray]] = {}
        self.size: tuple[int, int] = self._still.shape[:2]

    def each(self, steps: np.ndarray) -> Iterator[np.ndarray]:
        """Of ascending steps. One frame of each camera is in memory at a time."""
        streams = [each_frame(self._episode, key, steps) for key in self._cameras]
        for step, *frames in zip(steps.tolist(), *streams, strict=True):
            picture = self._still.copy()
            Box(0, 0, _WIDTH, _HEADER).of(picture)[:] = self._header(step).image()
            for key, frame in zip(self._cameras, frames, strict=True):
                self._draw_camera(picture, key, frame)
            for plot in self._plots:
                pixels = plot.of(picture)
                left = round(step / max(1, len(self._episode) - 1) * (pixels.shape[1] - SCALE))
                pixels[:, left : left + SCALE] = ImageColor.getrgb(INK)
            yield picture

    def _header(self, step: int) -> Block:
        block, name = Block(_WIDTH, _HEADER), f"Episode {self._episode.id}"
        task = self._tasks[step] if step < len(self._tasks) else ""
        block.text((_MARGIN, 14), task or name, _LARGE, room=_INNER)
        block.text((_MARGIN, 29), f"{name} of " * bool(task) + title_of(self._episode.source), _SMALL, FAINT, room=440)
        clock = f"step {step:,} / {len(self._episode) - 1:,}     {self._times[step]:.2f} s"
        block.text((_WIDTH - _MARGIN, 29), clock, _SMALL, anchor="rm")
        return block

    def _draw_camera(self, picture: np.ndarray, key: str, frame: np.ndarray | str) -> None:
        box, kind = self._cameras[key], self._episode.source.column(key).field.kind
        pixels = box.of(picture)
        if isinstance(frame, NotRecorded):
            pixels[:], legend = ImageColor.getrgb(RULE), "not recorded"
        elif isinstance(frame, str):
            raise DataError(frame)
        else:
            colours, legend = shown(frame.reshape(1, *frame.shape[:2], -1), kind, self._scales[key])
            is_blended = kind == "image" and len(pixels) < 4 * len(frame)
            pixels[:] = (resize_bilinear if is_blended else resize_nearest)(colours[0], pixels.shape[:2])
        if key not in self._captions or self._captions[key][0] != legend:
            self._captions[key] = legend, _caption(key, legend, box.width)
        Box(box.left, box.top + box.height, box.width, _CAPTION).of(picture)[:] = self._captions[key][1]


def _tasks(episode: EpisodeView) -> np.ndarray:
    """Of the steps that have one."""
    column = episode.source.column(TASK)
    column.prepare()  # which may find more gaps
    gap = column.gaps.get(episode.number)
    return episode[TASK][: None if gap is None else gap.first_step]


def _camera_boxes(episode: EpisodeView, keys: Sequence[str]) -> list[Box]:
    """In rows of equal cells. Each frame keeps its shape."""
    across = len(keys) if len(keys) <= _CAMERAS_IN_ONE_ROW else math.ceil(math.sqrt(1.5 * len(keys)))
    cell = (_INNER + _GAP) // max(2, across) - _GAP
    sizes = []
    for key in keys:
        height, width = episode.source.column(key).field.shape[:2]
        zoom = min(cell / width, _TALLEST_CAMERA / height)
        sizes.append((max(1, round(zoom * width)), max(1, round(zoom * height))))
    down = max((height for _, height in sizes), default=0) + _CAPTION + 3
    return [
        Box(_MARGIN + number % across * (cell + _GAP), _HEADER + number // across * down, *size)
        for number, size in enumerate(sizes)
    ]


def _caption(key: str, legend: str, width: int) -> np.ndarray:
    block, name = Block(width, _CAPTION), key[-width:]
    while len(name) > 4 and text_width(name, _SMALL) > width:  # cameras' names differ at the end
        name = "..." + name[4:]
    block.text((0, 7), name, _SMALL, room=width)
    block.text((0, 17), legend, _SMALL - 1, FAINT, room=width)
    return np.asarray(block.image())


def _chart_block(chart: Chart) -> Block:
    bottom, width = _LINE + _PLOT_HEIGHT, _HALF - _AXIS
    places = _legend_places(chart.labels, width)
    block = Block(_HALF, bottom + (places[-1][1] + 1) * _LINE + 2, fine=2)
    block.text((_AXIS, 5), chart.title, _SMALL + 1, room=width)
    block.box((_AXIS, _LINE), (_HALF - 0.5, bottom), edge=RULE)
    low, high = chart.range
    if low is None or high is None:
        block.text((_AXIS + width / 2, _LINE + _PLOT_HEIGHT / 2), "no finite values", _SMALL, FAINT, "mm")
    else:
        for value, down in ((high, _LINE + 4), (low, bottom - 4)):
            block.text((_AXIS - 3, down), number_text(value), _SMALL - 1, FAINT, "rm")
    for dimension, (label, (left, line), colour) in enumerate(zip(chart.labels, places, COLOURS, strict=False)):
        for stretch in chart.lines(dimension, SCALE * width):
            points = (stretch * (width - 1, _PLOT_HEIGHT - 8) + (_AXIS + 0.5, _LINE + 4)).tolist()
            if len(points) > 1:
                block.line(points, colour)
            else:
                block.dot(points[0], 1.3, colour, colour)
        down = bottom + 9 + line * _LINE
        block.line([(_AXIS + left, down), (_AXIS + left + 7, down)], colour, 3)
        block.text((_AXIS + left + 10, down), label, _SMALL, room=width - 10)
    return block


def _legend_places(labels: Sequence[str], width: int) -> list[tuple[float, int]]:
    """How far across each label starts, and on which line."""
    places, left, line = [], 0.0, 0
    for label in labels:
        needed = 10 + text_width(label[:width], _SMALL)
        if left and left + needed > width:
            left, line = 0, line + 1
        places.append((left, line))
        left += needed + 8
    return places
