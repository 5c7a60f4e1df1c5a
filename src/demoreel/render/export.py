"""Write an episode as an MP4 or a GIF of its cameras and curves."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from demoreel.dataset.episode import EpisodeView
from demoreel.dataset.locations import locations_of
from demoreel.errors import DataError, DataWarning, OutputError, listing
from demoreel.media.video_encoder import Encoding, encode_video, has_encoder
from demoreel.output.progress import Report
from demoreel.render.charts import Chart, charts_of, curve_keys
from demoreel.render.display import alone, camera_keys, curves, is_drawable, recorded_times
from demoreel.render.episode_picture import Pictures
from demoreel.render.gif import Gif
from demoreel.runtime.threads import usable_cores
from demoreel.storage.outputs import output_path, require_apart, require_free, written_whole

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
) -> Path:
    """`Episode.export` describes the arguments."""
    out, report = output_path(path), Report("Exporting", quiet=not progress)
    _require_destination(episode, out, overwrite)
    rate, times = _clock(episode, fps)
    cameras, numbers = _chosen(episode, fields)
    pictures = Pictures(episode, cameras, _charts(episode, numbers), times)
    gif = Gif(pictures, len(episode), rate) if out.suffix.lower() == ".gif" else None
    with _whole_or_absent(out) as file, report.progress(len(gif.steps if gif else episode)) as advance:
        if gif:
            gif.write(file, advance)
        else:
            _write_mp4(file, pictures, len(episode), rate, advance)
        _require_destination(episode, out, overwrite)  # something may have come there meanwhile
    return out


def _require_destination(episode: EpisodeView, out: Path, overwrite: bool) -> None:
    if out.suffix.lower() not in (".mp4", ".gif"):
        raise ValueError(f"An export's name must end in .mp4 or .gif, and {out} does not.")
    require_apart(locations_of(episode.source), out)
    require_free(out, overwrite)


def _clock(episode: EpisodeView, fps: float | None) -> tuple[float, np.ndarray]:
    """The rate to play at, and the time to show at each step."""
    times = recorded_times(episode) if fps is None else None
    rate = episode.source.fps if fps is None else float(fps)
    if rate is None:
        if times is None:
            raise ValueError(f"{episode.source.path} does not record its rate. Give the steps per second as fps=...")
        rate = (len(times) - 1) / times.item(-1)
    if not _SLOWEST <= rate <= _FASTEST:
        raise ValueError(f"The rate must be from {_SLOWEST} to {_FASTEST:,} steps per second, not {rate:g}.")
    return rate, np.arange(len(episode)) / rate if times is None else times


def _chosen(episode: EpisodeView, fields: str | Iterable[str] | None) -> tuple[list[str], list[str]]:
    """The keys of the cameras, and of the curves."""
    data = alone(episode)
    if fields is None:
        fields = _without_missing(episode, [*camera_keys(data), *curve_keys(data)])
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


def _without_missing(episode: EpisodeView, keys: list[str]) -> list[str]:
    """Fields with no step at all are left out. If that is all of them, they stay, for the read to explain."""
    gaps = {key: episode.source.column(key).gaps.get(episode.number) for key in keys}
    missing = {key: gap.reason for key, gap in gaps.items() if gap and gap.first_step == 0}
    if len(missing) == len(keys):
        return keys
    for key, reason in missing.items():
        warnings.warn(f"The export leaves out {key!r}: {reason}", DataWarning, stacklevel=5)
    return [key for key in keys if key not in missing]


def _charts(episode: EpisodeView, keys: list[str]) -> list[Chart]:
    values = {}
    for key in keys:
        values[key], gap = curves(episode, key)
        if gap:
            raise DataError(f"Cannot read {key!r} of episode {episode.id}. {gap}")
    charts = charts_of(episode, values)
    if left_out := [chart.title for chart in charts[_MOST_CHARTS:]]:
        message = f"An export holds {_MOST_CHARTS} charts, so it leaves out {listing(left_out, 3)}. {_CHOOSE}"
        warnings.warn(message, DataWarning, stacklevel=4)
    return charts[:_MOST_CHARTS]


def _write_mp4(file: IO[bytes], pictures: Pictures, length: int, fps: float, advance: Callable[[int], None]) -> None:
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


@contextmanager
def _whole_or_absent(out: Path) -> Iterator[IO[bytes]]:
    try:
        with written_whole(out) as file:
            yield file
    except OSError as error:
        if error.errno is None:  # ours, or a library's own
            raise
        raise OutputError(f"{out} cannot be written: {error.strerror}.") from error
