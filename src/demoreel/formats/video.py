"""A camera whose frames are in video files."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from demoreel.dataset.column import Column, DecodedColumn, Gap, Holes, each_distinct, read_values, runs
from demoreel.dataset.field import Field
from demoreel.errors import DamageError, Problem, counted
from demoreel.media.containers import MP4, container_of
from demoreel.media.mp4 import steady_times
from demoreel.media.video_depth import DepthScale
from demoreel.media.video_index import VideoIndex
from demoreel.media.yuv import YuvFrame, write_pixels
from demoreel.runtime.executors import cache_by_cluster
from demoreel.runtime.threads import map_threads
from demoreel.storage.cache import Cache
from demoreel.storage.files import SourceFile

# An episode's video, and its span there in seconds.
CLIP = np.dtype([("file", np.int64), ("start", np.float64), ("stop", np.float64)])
# Packet indexes are kept in memory for about this many frames and files a camera. Others come from the cache again.
_INDEXED_FRAMES = 4_000_000
_INDEXED_FILES = 4096


class ClipFrames:
    """The frames of a video that belong to one episode."""

    def __init__(self, frame_times: np.ndarray, start: float, stop: float, fps: float) -> None:
        self._start = start
        interval = (frame_times.item(-1) - frame_times.item(0)) / max(1, len(frame_times) - 1)
        self._half_frame = min(1 / fps, interval or 1 / fps) / 2
        self.first, end = frame_times.searchsorted((start - self._half_frame, stop - self._half_frame)).tolist()
        self.count = end - self.first
        self._times = frame_times[self.first : end]

    def at(self, timestamps: np.ndarray) -> np.ndarray:
        """The frame shown at each of an episode's timestamps, or -1 where none is within half a frame."""
        if not self.count:
            return np.full(len(timestamps), -1)
        wanted = self._start + timestamps
        after = self._times.searchsorted(wanted).clip(max=self.count - 1)
        before = (after - 1).clip(0)
        nearest = np.where(wanted - self._times[before] <= self._times[after] - wanted, before, after)
        return np.where(abs(self._times[nearest] - wanted) < self._half_frame, self.first + nearest, -1)


@dataclass(frozen=True)
class Camera:
    files: list[SourceFile]
    clips: np.ndarray
    fps: float
    timestamps: Column | None
    cache: Cache
    is_glanced_at: bool = False  # only a few episodes are read, so a video is not indexed beyond their clips
    depth: DepthScale | None = None


class VideoColumn(DecodedColumn):
    is_video = True

    def __init__(self, field: Field, starts: np.ndarray, gaps: Mapping[int, Gap], camera: Camera) -> None:
        super().__init__(field, starts, gaps)
        self._camera, self.depth = camera, camera.depth
        kept = min(_INDEXED_FILES, _INDEXED_FRAMES * len(camera.files) // max(1, int(starts[-1])))
        self._video: Callable[[int], VideoIndex] = lru_cache(max(2, kept))(
            lambda file: VideoIndex.of(camera.files[file], camera.cache)
        )
        self._span: Callable[[int], VideoIndex] = lru_cache(_INDEXED_FILES)(self._index_span)

    def build_index(self) -> None:
        camera = self._camera
        if camera.timestamps is not None:
            camera.timestamps.build_index()
        used = np.unique(np.delete(camera.clips["file"], [at for at, gap in self.gaps.items() if not gap.first_step]))
        videos, index = [camera.files[file] for file in used.tolist()], partial(_index_video, camera.cache)
        cache_by_cluster(index, videos, "Indexing videos")
        map_threads(index, videos, "Indexing videos")

    def each(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        return map(np.asarray, self.each_compact(rows))

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        self.read_boxes(rows, None, out)

    def read_boxes(self, rows: np.ndarray, boxes: np.ndarray | None, out: np.ndarray) -> None:
        for frame, slots in each_distinct(self.each_compact, self.field, rows):
            for slot in slots:
                write_pixels(frame, out[slot], None if boxes is None else boxes[slot].tolist())

    def each_compact(self, rows: np.ndarray) -> Iterator[np.ndarray | YuvFrame]:
        from demoreel.media.video_decoder import decode_frames

        for _, video, frames in self._by_video(rows):
            yield from decode_frames(video, frames, self.depth)

    def chunks(self, rows: np.ndarray) -> np.ndarray:
        found = [
            video.frame_entries[frames].astype(np.int64) + (at << 32) for at, video, frames in self._by_video(rows)
        ]
        return np.concatenate([rows[:0], *found])

    def _by_video(self, rows: np.ndarray) -> Iterator[tuple[int, VideoIndex, list[int]]]:
        """Split rows into stretches of one video, each with a number for that video and their frames in it."""
        episodes, steps = self.locate(rows)
        files = self._camera.clips["file"][episodes]
        index, numbers = (self._span, episodes) if self._camera.is_glanced_at else (self._video, files)
        for start, stop in runs(numbers):
            video = index(numbers.item(start))
            frames: list[int] = []
            for first, end in runs(episodes[start:stop]):
                frames += self._frames(video, episodes.item(start + first), steps[start + first : start + end])
            yield numbers.item(start), video, frames

    def holes(self) -> Holes:
        by_video: dict[int, list[int]] = {}
        for episode, file in enumerate(self._camera.clips["file"].tolist()):
            if episode not in self.gaps or self.gaps[episode].first_step:
                by_video.setdefault(file, []).append(episode)
        found = map_threads(self._holes_in, list(by_video.values()), "Counting frames")
        return Holes.of({row: reason for holes in found for row, reason in holes.items()})

    def clip(self, episode: int) -> tuple[VideoIndex, np.ndarray]:
        """An episode's video, and the frame there of each step."""
        _, steps = self.locate(np.arange(*self.starts[episode : episode + 2]))
        video = self._video(self._camera.clips["file"].item(episode))
        return video, np.array(self._frames(video, episode, steps))

    def _index_span(self, episode: int) -> VideoIndex:
        camera = self._camera
        file, start, stop = camera.clips.item(episode)
        return VideoIndex.of_span(camera.files[file], camera.cache, start - 1 / camera.fps, stop + 1 / camera.fps)

    def _frames(self, video: VideoIndex, episode: int, steps: np.ndarray) -> list[int]:
        frames = self._match(video.frame_times, episode, steps)
        if frames.min() < 0:
            raise DamageError(self._no_frame(video, episode, steps.item(frames.argmin())))
        return frames.tolist()

    def _match(self, frame_times: np.ndarray, episode: int, steps: np.ndarray) -> np.ndarray:
        """The frame of each step, or -1 where it has none."""
        _, start, stop = self._camera.clips.item(episode)
        clip = ClipFrames(frame_times, start, stop, self._camera.fps)
        if clip.count == self._length(episode):  # counting is exact, and recorded times are often shifted or rounded
            return clip.first + steps
        return clip.at(self._timestamps(episode, steps))

    def _no_frame(self, video: VideoIndex, episode: int, step: int) -> Problem:
        _, start, stop = self._camera.clips.item(episode)
        count, length = ClipFrames(video.frame_times, start, stop, self._camera.fps).count, self._length(episode)
        return Problem(
            f"{video.file.path} has no frame at {start + self._timestamps(episode, np.array([step])).item():g} s: "
            f"it holds {counted(count, 'frame')} for the episode's {counted(length, 'row')}.",
            "short-video",
            file=video.file.path,
            expected=length,
            found=count,
        )

    def _length(self, episode: int) -> int:
        return self.starts.item(episode + 1) - self.starts.item(episode)

    def _holes_in(self, episodes: list[int]) -> dict[int, Problem]:
        """For the episodes of one video. It is indexed only if its header leaves doubt that each step has a frame."""
        file, holes = self._camera.clips["file"].item(episodes[0]), dict[int, Problem]()
        steady = steady_times(source) if container_of(source := self._camera.files[file]) == MP4 else None
        for episode in episodes:
            gap = self.gaps.get(episode)
            steps = np.arange(gap.first_step if gap else self._length(episode))
            try:
                if steady is not None and self._match(steady, episode, steps).min() >= 0:
                    continue
                video = self._span(episode) if self._camera.is_glanced_at else self._video(file)
                lost = steps[self._match(video.frame_times, episode, steps) < 0].tolist()
                reasons = {step: gap.reason if gap else self._no_frame(video, episode, step) for step in lost}
            except DamageError as error:
                reasons = dict.fromkeys(steps.tolist(), error.problem)
            holes |= {self.starts.item(episode) + step: reason for step, reason in reasons.items()}
        return holes

    def _timestamps(self, episode: int, steps: np.ndarray) -> np.ndarray:
        column = self._camera.timestamps
        if column is None:
            return steps / self._camera.fps
        return read_values(column, self.starts[episode] + steps).astype(np.float64).reshape(-1)


def _index_video(cache: Cache, file: SourceFile) -> None:
    with suppress(DamageError):  # damage is for a read of the video to report
        VideoIndex.of(file, cache)
