"""Find each episode's frames of one camera, from the videos' headers."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from demoreel.dataset.column import Gap
from demoreel.dataset.field import Field
from demoreel.dataset.video_column import CLIP, ClipFrames
from demoreel.errors import DataError, Problem, counted
from demoreel.formats.lerobot import tables
from demoreel.formats.lerobot.files import DatasetFiles
from demoreel.formats.lerobot.info import Info
from demoreel.formats.lerobot.metadata import Clip
from demoreel.formats.lerobot.table_scan import Placement, Rows, episode_list
from demoreel.media.mp4 import declared_frames, declared_size
from demoreel.media.video_depth import DepthScale, holds_depth
from demoreel.media.video_index import VideoIndex, describe
from demoreel.runtime.executors import map_shards
from demoreel.storage.cache import Cache
from demoreel.storage.file_errors import missing_file, raise_if_transient
from demoreel.storage.files import SourceFile

_SECONDS = Field((), np.dtype(np.float64))
_UNKNOWN_SCALE = Problem(
    "it is depth video, and nothing says what distances its pixels stand for. demoreel reads LeRobot's 12-bit depth, "
    "which info.json marks with is_depth_map, and BEHAVIOR-1K's",
    "unsupported",
)


def survey_camera(
    key: str, info: Info, files: DatasetFiles, placement: Placement, cache: Cache, missing: list[str]
) -> tuple[dict[str, Any], np.ndarray]:
    """The camera's size and gaps, and a `CLIP` for each episode. Raises DataError if it makes no field."""
    depth = info.features[key].depth_scale
    if info.features[key].is_depth and depth is None:
        raise DataError(_UNKNOWN_SCALE)
    videos = files.videos[key]
    positions = {file.path: position for position, file in enumerate(videos)}
    counts = map_shards(_frames_or_error, videos, f"Checking {key}")
    readable = [file for file, count in zip(videos, counts, strict=True) if not isinstance(count, str)]
    # If videos differ, one of the declared size decides.
    as_declared = (file for file in readable if declared_size(file) == info.features[key].frame_size)
    size = _frame_size(chain(as_declared, readable), depth)
    clips = np.zeros(len(placement.rows), CLIP)
    gaps: dict[int, Gap] = {}
    for episode, (number, rows) in enumerate(placement.rows.items()):
        clip = placement.declared[number].clips.get(key)
        if clip is None:
            gaps[episode] = Gap(
                0, Problem("The episode's metadata does not say where in the videos it lies.", "bad-metadata")
            )
        elif clip.path not in positions:
            gaps[episode] = Gap(0, missing_file(clip.path))
        elif isinstance(count := counts[positions[clip.path]], str):
            gaps[episode] = Gap(0, count)
        else:
            clips[episode] = positions[clip.path], clip.start, clip.stop
            room = min(count or 0, clip.stop * info.fps) - clip.start * info.fps
            file = videos[positions[clip.path]]
            if room < rows.length - 0.5 and (gap := _shortfall(file, clip, rows, info.fps, files, cache)):
                gaps[episode] = gap
    numbers = list(placement.rows)
    places = list(placement.rows.values())
    shared = overlapping_clips(clips, [rows.length for rows in places], info.fps, partial(_are_copies, files, places))
    gaps |= {episode: Gap(0, _overlap(clips[episode], videos)) for episode in shared}
    if gaps:
        lacking = episode_list([numbers[episode] for episode in sorted(gaps)])
        missing.append(Problem(f"{key!r} lacks frames in {lacking}: {gaps[min(gaps)].reason}", parts=[]))
    return {"size": size or info.features[key].frame_size, "gaps": list(gaps.items())}, clips


def unreadable_videos(files: DatasetFiles) -> list[str]:
    """For a dataset with no readable table, whose videos are usually lost for the same reason."""
    videos = [file for of_camera in files.videos.values() for file in of_camera]
    return [found for found in map_shards(_frames_or_error, videos, "Checking videos") if isinstance(found, str)]


def _overlap(clip: Any, videos: list[SourceFile]) -> Problem:
    file, start, stop = clip.item()
    text = (
        f"The metadata puts the episode at {start:g} to {stop:g} s of {videos[file].path}, which overlaps another, "
        "as after a faulty merge. Nothing tells whose frames those are. Correct the places in meta/episodes."
    )
    return Problem(text, "wrong-rows", file=videos[file].path, start=start, stop=stop)


def overlapping_clips(
    clips: np.ndarray, lengths: list[int], fps: float, are_copies: Callable[[int, int], bool] | None = None
) -> list[int]:
    """The episodes that claim a frame that another does. Those that `are_copies` may have the very same span."""
    found: set[int] = set()
    latest, its_file, its_stop = -1, -1, 0.0
    for episode in np.argsort(clips).tolist():
        file, start, stop = clips.item(episode)
        if (stop - start) * fps < lengths[episode] + 1.5:  # some writers put the end a frame late
            stop = min(stop, start + lengths[episode] / fps)
        if file == its_file and min(stop, its_stop) - start > 0.5 / fps:
            is_copy = clips[episode] == clips[latest] and are_copies and are_copies(latest, episode)
            found |= set() if is_copy else {latest, episode}
        if file != its_file or stop > its_stop:
            latest, its_file, its_stop = episode, file, stop
    return sorted(found)


def _are_copies(files: DatasetFiles, places: list[Rows], *episodes: int) -> bool:
    """Whether two episodes hold the same numbers, as when one is repeated to give it more weight or another task."""
    held = []
    for file, first, length in (places[episode] for episode in episodes):
        with suppress(DataError), tables.parquet(files.data[file]) as opened:
            keys = [key for key in opened.schema_arrow.names if key.startswith(("action", "observation"))]
            held += [opened.read(keys, use_threads=False).slice(first, length)] if keys else []
    return len(held) == 2 and held[0].equals(held[1])


def _frames_or_error(file: SourceFile) -> int | str | None:
    try:
        file.require_content()
        return declared_frames(file)
    except DataError as error:
        return Problem(str(raise_if_transient(error)), file=file.path)


def _frame_size(videos: Iterable[SourceFile], depth: DepthScale | None) -> tuple[int, int] | None:
    for file in videos:
        try:
            size, pixel_format = describe(file)
        except DataError:  # reading it says so
            continue
        if holds_depth(pixel_format) if depth is None else not depth.fits(pixel_format):
            raise DataError(_UNKNOWN_SCALE)
        return size
    return None


def _shortfall(file: SourceFile, clip: Clip, rows: Rows, fps: float, files: DatasetFiles, cache: Cache) -> Gap | None:
    """The header leaves doubt that each row has a frame, so ask the packet index. No pixel is decoded."""
    try:
        video = VideoIndex.of(file, cache)
    except DataError as error:
        return Gap(0, str(error))
    frames = ClipFrames(video.frame_times, clip.start, clip.stop, fps)
    if frames.count == rows.length:
        return None
    is_matched = frames.at(_timestamps(files.data[rows.file], rows, fps)) >= 0
    if is_matched.all():
        return None
    reason = f"{file.path} holds {counted(frames.count, 'frame')} for the episode's {counted(rows.length, 'row')}."
    if clip.start:
        reason += f" The episode starts at {clip.start:g} s, and the video is {video.duration:g} s long."
    numbers: dict[str, Any] = {
        "expected": rows.length,
        "found": frames.count,
        "start": clip.start,
        "video_seconds": video.duration,
    }
    problem = Problem(reason, "short-video", file=file.path, step=is_matched.argmin(), **numbers)
    return Gap(int(np.flatnonzero(is_matched).max(initial=-1)) + 1, problem)


def _timestamps(file: SourceFile, rows: Rows, fps: float) -> np.ndarray:
    with suppress(DataError, KeyError), tables.parquet(file) as opened:
        column = tables.whole_column(opened, "timestamp").slice(rows.first, rows.length)
        return np.asarray(tables.to_numpy(column, _SECONDS, file.path))
    return np.arange(rows.length) / fps
