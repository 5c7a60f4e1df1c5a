"""Write an episode as an MP4 or a GIF, with its task, its time, its cameras, and curves under a cursor."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np
from PIL import Image, ImageColor

from demoreel.dataset.field import TASK
from demoreel.dataset.view import EpisodeView, locations_of
from demoreel.errors import DataError, DataWarning, OutputError, listing
from demoreel.media.resize import resize_bilinear, resize_nearest
from demoreel.media.video_encoder import Encoding, encode_video, has_encoder
from demoreel.output.progress import Report
from demoreel.render.canvas import FAINT, INK, PAPER, RULE, SCALE, Block, text_width
from demoreel.render.display import (
    COLOURS,
    Chart,
    Colourized,
    NotRecorded,
    camera_keys,
    charts_of,
    colour_scale,
    coloured_frames,
    curve_keys,
    dataset_of,
    evenly_spaced,
    is_drawable,
    read_curves,
    recorded_times,
    title_of,
)
from demoreel.runtime.threads import usable_cores
from demoreel.storage.locations import Location
from demoreel.storage.outputs import atomic_write, output_path, require_apart, require_free
from demoreel.tools.sample import number_text

# In points.
_WIDTH, _MARGIN, _GAP, _HEADER, _LINE, _CAPTION = 640, 12, 10, 40, 13, 23
_INNER = _WIDTH - 2 * _MARGIN
_HALF = (_INNER - _GAP) // 2
_TALLEST_CAMERA, _PLOT_HEIGHT, _AXIS = 280, 84, 42
_SMALL, _LARGE = 8, 11
_CAMERAS_IN_ONE_ROW = 4
_GIF_WIDTH = 800
_MOST_PIXELS = 250_000_000  # Pillow keeps every frame until the last, at a byte for each pixel
# A GIF counts in hundredths of a second, in 16 bits, and browsers slow down a delay of one.
_GIF_FASTEST, _GIF_SLOWEST = 50, 0.002
_PALETTE_PICTURES, _OWN_COLOURS = 5, (PAPER, INK, FAINT, RULE, *COLOURS)
_MOST_CAMERAS, _MOST_CHARTS = 24, 16
_SLOWEST, _FASTEST = 0.001, 10_000
_CRF, _KEYFRAME_INTERVAL, _MOST_THREADS = 20, 60, 4
_CHOOSE = "Choose what to draw with `fields` (--field)."


def export(
    episode: EpisodeView,
    path: str | os.PathLike[str],
    *,
    fields: str | Iterable[str] | None = None,
    fps: float | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> Location:
    """`Episode.export` describes the arguments."""
    out, report = output_path(path), Report("Exporting", quiet=not progress)
    _require_destination(episode, out, overwrite)
    rate, times = _clock(episode, fps)
    cameras, numbers = _choose_fields(episode, fields)
    pictures = StepPictures(episode, cameras, _read_charts(episode, numbers), times)
    gif = _Gif(pictures, len(episode), rate) if out.suffix.lower() == ".gif" else None
    with atomic_write(out) as file, report.progress(len(gif.steps if gif else episode)) as advance:
        if gif:
            gif.write(file, advance)
        else:
            _write_mp4(file, pictures, len(episode), rate, advance)
        _require_destination(episode, out, overwrite)  # something may have come there meanwhile
    return out


def _require_destination(episode: EpisodeView, out: Location, overwrite: bool) -> None:
    if out.suffix.lower() not in (".mp4", ".gif"):
        raise ValueError(f"An export's name must end in .mp4 or .gif, and {out} does not.")
    require_apart(locations_of(episode.source), out)
    require_free(out, overwrite)


def _clock(episode: EpisodeView, fps: float | None) -> tuple[float, np.ndarray]:
    """Return the rate to play at, and the time to show at each step."""
    times = recorded_times(episode) if fps is None else None
    rate = episode.source.fps if fps is None else float(fps)
    if rate is None:
        if times is None:
            raise ValueError(f"{episode.source.path} does not record its rate. Give the steps per second as fps=...")
        rate = (len(times) - 1) / times.item(-1)
    if not _SLOWEST <= rate <= _FASTEST:
        raise ValueError(f"The rate must be from {_SLOWEST} to {_FASTEST:,} steps per second, not {rate:g}.")
    return rate, np.arange(len(episode)) / rate if times is None else times


def _choose_fields(episode: EpisodeView, fields: str | Iterable[str] | None) -> tuple[list[str], list[str]]:
    """Return the keys of the cameras to draw, and those of the curves."""
    data = dataset_of(episode)
    if fields is None:
        fields = _drop_missing(episode, [*camera_keys(data), *curve_keys(data)])
    keys = list(dict.fromkeys([fields] if isinstance(fields, str) else fields))
    cameras = [key for key in keys if data.fields[key].is_picture]
    numbers = [key for key in keys if key not in cameras]
    for key in numbers:
        if not is_drawable(field := data.fields[key]):
            raise ValueError(f"{key!r} is {field.kind} {field.shape}. Only frames, and up to 128 numbers, are drawn.")
    if not keys or len(cameras) > _MOST_CAMERAS:
        found = f"{len(cameras):,} cameras, and the limit is {_MOST_CAMERAS}" if keys else "no cameras or curves"
        raise ValueError(f"The export would have {found}. {_CHOOSE}")
    return cameras, numbers


def _drop_missing(episode: EpisodeView, keys: list[str]) -> list[str]:
    """Leave out the fields that have no step at all. If that is all of them, keep them for the read to explain."""
    gaps = {key: episode.source.column(key).gaps.get(episode.number) for key in keys}
    missing = {key: gap.reason for key, gap in gaps.items() if gap and gap.first_step == 0}
    if len(missing) == len(keys):
        return keys
    for key, reason in missing.items():
        warnings.warn(f"The export leaves out {key!r}: {reason}", DataWarning, stacklevel=5)
    return [key for key in keys if key not in missing]


def _read_charts(episode: EpisodeView, keys: list[str]) -> list[Chart]:
    values = {}
    for key in keys:
        values[key], gap = read_curves(episode, key)
        if gap:
            raise DataError(f"Cannot read {key!r} of episode {episode.id}. {gap}")
    charts = charts_of(episode, values)
    if left_out := [chart.title for chart in charts[_MOST_CHARTS:]]:
        message = f"An export holds {_MOST_CHARTS} charts, so it leaves out {listing(left_out, 3)}. {_CHOOSE}"
        warnings.warn(message, DataWarning, stacklevel=4)
    return charts[:_MOST_CHARTS]


class _Box(NamedTuple):
    left: int
    top: int
    width: int
    height: int

    def of(self, picture: np.ndarray) -> np.ndarray:
        """Return the pixels of `picture` that lie in this box, as a view to draw on."""
        left, top, width, height = (SCALE * number for number in self)
        return picture[top : top + height, left : left + width]


class StepPictures:
    """Draws the picture of each step. The charts are drawn once, since only their cursors move."""

    def __init__(
        self, episode: EpisodeView, cameras: Sequence[str], charts: Sequence[Chart], times: np.ndarray
    ) -> None:
        self._episode, self._times, self._tasks = episode, times, episode.read_until_gap(TASK)
        self._cameras = dict(zip(cameras, _camera_boxes(episode, cameras), strict=True))
        self._scales = {key: colour_scale(episode, key) for key in cameras}
        below = max((box.top + box.height + _CAPTION + _GAP for box in self._cameras.values()), default=_HEADER)
        bottoms = [below, _HEADER if len(cameras) == 1 else below]  # a lone camera has charts beside it
        placed = []
        for chart in charts:
            side = bottoms.index(min(bottoms))
            block = _chart_block(chart)
            placed.append((block, _Box(_MARGIN + side * (_HALF + _GAP), bottoms[side], block.width, block.height)))
            bottoms[side] += block.height + _GAP
        self._plots = [_Box(box.left + _AXIS, box.top + _LINE, _HALF - _AXIS, _PLOT_HEIGHT) for _, box in placed]
        self._still = np.array(Block(_WIDTH, max(bottoms)).image())
        for block, box in placed:
            box.of(self._still)[:] = block.image()
        self._captions: dict[str, tuple[str, np.ndarray]] = {}
        self.size: tuple[int, int] = self._still.shape[:2]

    def each(self, steps: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the pictures of ascending steps. One frame of each camera is in memory at a time."""
        streams = [coloured_frames(self._episode, key, steps, scale) for key, scale in self._scales.items()]
        for step, *frames in zip(steps.tolist(), *streams, strict=True):
            picture = self._still.copy()
            _Box(0, 0, _WIDTH, _HEADER).of(picture)[:] = self._header(step).image()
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

    def _draw_camera(self, picture: np.ndarray, key: str, frame: Colourized | str) -> None:
        box, kind = self._cameras[key], self._episode.source.column(key).field.kind
        pixels = box.of(picture)
        if isinstance(frame, NotRecorded):
            pixels[:], legend = ImageColor.getrgb(RULE), "not recorded"
        elif isinstance(frame, str):
            raise DataError(frame)
        else:
            colours, legend = frame
            is_blended = kind == "image" and len(pixels) < 4 * len(colours)
            pixels[:] = (resize_bilinear if is_blended else resize_nearest)(colours, pixels.shape[:2])
        if key not in self._captions or self._captions[key][0] != legend:
            self._captions[key] = legend, _caption(key, legend, box.width)
        _Box(box.left, box.top + box.height, box.width, _CAPTION).of(picture)[:] = self._captions[key][1]


def _camera_boxes(episode: EpisodeView, keys: Sequence[str]) -> list[_Box]:
    """Lay out the cameras in rows of equal cells. Each frame keeps its aspect ratio."""
    across = len(keys) if len(keys) <= _CAMERAS_IN_ONE_ROW else math.ceil(math.sqrt(1.5 * len(keys)))
    cell = (_INNER + _GAP) // max(2, across) - _GAP
    sizes = []
    for key in keys:
        height, width = episode.source.column(key).field.shape[:2]
        zoom = min(cell / width, _TALLEST_CAMERA / height)
        sizes.append((max(1, round(zoom * width)), max(1, round(zoom * height))))
    down = max((height for _, height in sizes), default=0) + _CAPTION + 3
    return [
        _Box(_MARGIN + number % across * (cell + _GAP), _HEADER + number // across * down, *size)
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
    """Return how far across each label starts, and on which line."""
    places, left, line = [], 0.0, 0
    for label in labels:
        needed = 10 + text_width(label[:width], _SMALL)
        if left and left + needed > width:
            left, line = 0, line + 1
        places.append((left, line))
        left += needed + 8
    return places


def _write_mp4(
    file: IO[bytes], pictures: StepPictures, length: int, fps: float, advance: Callable[[int], None]
) -> None:
    def frames() -> Iterator[np.ndarray]:
        for picture in pictures.each(np.arange(length)):
            yield picture
            advance(1)

    if not has_encoder("h264"):
        raise OutputError(
            "This build of PyAV cannot write H.264. Install its wheel with `pip install av`, or use .gif."
        )
    encoding = Encoding("h264", _CRF, _KEYFRAME_INTERVAL)
    encode_video(file, [frames()], pictures.size, fps, encoding, min(usable_cores(), _MOST_THREADS))


class _Gif:
    """Writes pictures as a GIF that plays at their true rate."""

    def __init__(self, pictures: StepPictures, length: int, fps: float) -> None:
        self._pictures, self._size = pictures, (round(pictures.size[0] * _GIF_WIDTH / pictures.size[1]), _GIF_WIDTH)
        stride = math.ceil(fps / _GIF_FASTEST)
        self.steps = np.arange(0, length, stride)
        if fps < _GIF_SLOWEST:
            raise ValueError(f"A GIF cannot play as slowly as {fps:g} steps per second. Write an .mp4.")
        if len(self.steps) > (most := _MOST_PIXELS // math.prod(self._size)):
            raise ValueError(
                f"A GIF of this size holds at most {most:,} frames, and this episode needs {len(self.steps):,}. "
                "Write an .mp4, which has no limit, or trim or resample the episode first."
            )
        # The moments are rounded, not the delays, so that errors do not add up.
        moments = np.floor(np.arange(len(self.steps) + 1) * (100 * stride / fps) + 0.5).astype(np.int64)
        self._milliseconds = (10 * np.diff(moments).clip(2)).tolist()

    def write(self, file: IO[bytes], advance: Callable[[int], None]) -> None:
        frames, delays = self._frames(advance), self._milliseconds
        duration = delays if len(delays) > 1 else delays[0]
        next(frames).save(file, "GIF", save_all=True, append_images=frames, duration=duration, loop=0)

    def _frames(self, advance: Callable[[int], None]) -> Iterator[Image.Image]:
        palette = self._palette()
        for picture in self._pictures.each(self.steps):
            image = Image.fromarray(resize_bilinear(picture, self._size))
            yield image.quantize(palette=palette, dither=Image.Dither.NONE)
            advance(1)

    def _palette(self) -> Image.Image:
        """Make one palette for all frames, so that what stands still does not flicker and is stored once."""
        steps = self.steps[evenly_spaced(len(self.steps), _PALETTE_PICTURES)]
        pixels = np.concatenate([picture[::5, ::5].reshape(-1, 3) for picture in self._pictures.each(steps)])
        inked = pixels[(pixels != ImageColor.getrgb(PAPER)).any(axis=1)]
        # One entry stays free, for "as in the last frame".
        palette = Image.fromarray(inked[None]).quantize(255 - len(_OWN_COLOURS))
        own = [level for colour in _OWN_COLOURS for level in ImageColor.getrgb(colour)]
        palette.putpalette([*own, *(palette.getpalette() or ())])
        return palette
