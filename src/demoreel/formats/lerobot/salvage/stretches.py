"""Find the frames of episodes that no list places, in the videos that episodes share.

LeRobot appends each episode to the camera's last video, or begins the next file. So the episodes that follow one whose
place is known lie after it, in order, and that is proved if their lengths fill each file exactly, from key frame to
key frame. Where they do not, because frames were dropped or left over, the marks that an encoder leaves as it starts
tell the episodes apart. Without those, nothing in the file is used.

A recording that is resumed after a kill writes over the killed run's files: its table first, and its videos later. So
a video may be older than the table beside it until the new run has saved an episode. `frames` decides about those.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from demoreel.errors import DamageError
from demoreel.formats.lerobot.metadata import Clip, Info
from demoreel.formats.lerobot.salvage.rows import StoredEpisode, place_of
from demoreel.formats.lerobot.tables import FooterlessFile
from demoreel.media.encoder_marks import EncoderMarks, encoder_marks
from demoreel.media.video_index import VideoIndex, video_stream
from demoreel.storage.cache import Cache
from demoreel.storage.files import SourceFile


@dataclass(frozen=True)
class Video:
    """A video that opens. If its end is cut off, `frames` still counts those that it had."""

    index: VideoIndex
    frames: int

    @classmethod
    def of(cls, file: SourceFile, cache: Cache) -> "Video | None":
        with suppress(DamageError), video_stream(file) as (_, stream):
            index = VideoIndex.of(file, cache)
            return cls(index, max(stream.frames, len(index.frame_times)))
        return None

    @property
    def is_cut(self) -> bool:
        return len(self.index.frame_times) < self.frames

    @cached_property
    def marks(self) -> EncoderMarks | None:
        return encoder_marks(self.index)

    def can_begin_at(self, frame: int) -> bool:
        index = self.index
        return frame >= len(index.frame_times) or index.frame_packets[frame] == index.frame_entries[frame]


class Stretch(NamedTuple):
    """The frames of a video from `start` up to `stop`."""

    video: Video
    start: int
    stop: int
    overwritten: int = 0  # steps of a killed run, whose files the run of these frames took over

    @property
    def size(self) -> int:
        return self.stop - self.start

    def clip(self, length: int, fps: float) -> Clip:
        """Place an episode at its start. The times are the video's own, which drift a little with each join."""
        times = self.video.index.frame_times
        start, stop = (times.item(at) if at < len(times) else at / fps for at in (self.start, self.start + length))
        return Clip(self.video.index.file.path, start, max(stop, start + (length - 0.25) / fps))


class SharedVideos:
    """The videos of one camera. `videos` are those that open, and `placed` has the clips that the lists declare."""

    def __init__(
        self, info: Info, key: str, files: list[SourceFile], videos: Mapping[str, Video], placed: Mapping[int, Clip]
    ) -> None:
        self._info, self._placed = info, placed
        self._places = {file.path: place_of(info.video_paths[key].numbers(file)) for file in files}
        self._videos = {place: videos[path] for path, place in self._places.items() if path in videos}

    def stretches(self, episodes: Sequence[StoredEpisode]) -> dict[int, Stretch]:
        """Return those of the `episodes` that are not placed. One has fewer frames than rows if some were dropped."""
        found: dict[int, Stretch] = {}
        for start, stop in self._runs(episodes):
            before, run = episodes[start - 1] if start else None, episodes[start:stop]
            if (missed := _steps_between(before, run[0])) is None:
                continue
            # A run begins a file. The rest of the one before may hold the take that was interrupted.
            free = list(self._free_after(before, found))
            free = [one for one in free if not one.start] if run[0].follows_interruption else free
            overwritten = missed if before and self._may_have_overwritten(before, run[0]) else 0
            is_exact_fit = sum(one.size for one in free) == missed + sum(one.length for one in run)
            if missed and is_exact_fit == bool(overwritten):
                continue  # nothing tells whether the videos hold the episodes in between
            if after := episodes[stop : stop + 1]:
                later = _steps_between(run[-1], after[0])
            else:
                later = self._info.total_frames - (run[-1].first_index or 0) - run[-1].length
            for whole in _without_first(missed - overwritten, free):
                parts = _by_lengths(whole, run, later) or _by_marks(whole, run, later)
                for episode, part in zip(run, parts, strict=False):
                    found[episode.number] = part._replace(overwritten=overwritten)
                if not parts or parts[-1].stop < whole.stop or not (run := run[len(parts) :]):
                    break
        return found

    def _runs(self, episodes: Sequence[StoredEpisode]) -> Iterator[tuple[int, int]]:
        """Yield the start and stop of each run of episodes that follow each other and are not placed."""

        def goes_on(before: StoredEpisode, one: StoredEpisode) -> bool:
            return self._placed.keys().isdisjoint((before.number, one.number)) and _steps_between(before, one) == 0

        starts = [at for at, one in enumerate(episodes) if not at or not goes_on(episodes[at - 1], one)]
        spans = pairwise([*starts, len(episodes)])
        return (span for span in spans if episodes[span[0]].number not in self._placed)

    def _free_after(self, episode: StoredEpisode | None, found: Mapping[int, Stretch]) -> Iterator[Stretch]:
        """Yield what follows an episode in the videos, up to the next that is placed, or to a file that is lost."""
        fps, place, start = self._info.fps, None if episode else (0, 0), 0
        if episode and (own := found.get(episode.number)):
            place, start = self._places[own.video.index.file.path], own.stop
        elif episode and (clip := self._placed.get(episode.number)):
            place, start = self._places.get(clip.path), round(clip.stop * fps)
        while place and (video := self._videos.get(place)):
            begins = (round(one.start * fps) for one in self._placed.values() if one.path == video.index.file.path)
            taken = [frame for frame in begins if frame >= start]
            if start < (stop := min([video.frames, *taken])):
                yield Stretch(video, start, stop)
            place, start = None if taken else _next_place(self._info, place), 0

    def _may_have_overwritten(self, before: StoredEpisode, first: StoredEpisode) -> bool:
        """Tell whether an episode begins the very file that follows a finished one, as a resumed run does."""
        places = [place_of(self._info.data_path.numbers(one.file)) for one in (before, first)]
        return _next_place(self._info, places[0]) == places[1] and not isinstance(before.file, FooterlessFile)


def _next_place(info: Info, place: tuple[int, int]) -> tuple[int, int]:
    return (place[0] + 1, 0) if place[1] + 1 >= info.chunk_size else (place[0], place[1] + 1)


def _steps_between(before: StoredEpisode | None, episode: StoredEpisode) -> int | None:
    """Count the steps that were recorded between two episodes, or return None if their numbers do not tell."""
    if episode.number == (before.number + 1 if before else 0):
        return 0
    end = 0 if before is None else None if before.first_index is None else before.first_index + before.length
    return (
        None if end is None or episode.first_index is None or episode.first_index < end else episode.first_index - end
    )


def _without_first(frames: int, stretches: list[Stretch]) -> Iterator[Stretch]:
    for stretch in stretches:
        if frames < stretch.size:
            yield stretch._replace(start=stretch.start + frames)
        frames = max(0, frames - stretch.size)


def _by_lengths(whole: Stretch, run: Sequence[StoredEpisode], later: int | None) -> list[Stretch]:
    """Share a stretch among the first episodes if they fill it, or all but the `later` steps whose rows are lost."""
    edges = list(accumulate((one.length for one in run), initial=whole.start))
    edges, video = [edge for edge in edges if edge <= whole.stop], whole.video
    if whole.stop - edges[-1] not in (0, later if len(edges) > len(run) else 0):
        return []
    starts = video.marks.certain if video.marks else ()
    if any(whole.start < at < edges[-1] and at not in edges for at in starts):
        return []
    return [Stretch(video, *span) for span in pairwise(edges)] if all(map(video.can_begin_at, edges)) else []


def _by_marks(whole: Stretch, run: Sequence[StoredEpisode], later: int | None) -> list[Stretch]:
    """Give each episode what one start of the encoder made."""
    video, parts, start = whole.video, list[Stretch](), whole.start
    if video.is_cut or (marks := video.marks) is None or start not in marks.possible:
        return []
    certain = np.array(sorted({*marks.certain, whole.stop}))
    for episode, following in zip(run, [*run[1:], None], strict=True):
        stop, end = start + episode.length, certain.item(certain.searchsorted(start, side="right"))
        if stop > end or (stop < end and stop not in marks.possible):
            # Frames are left over only in the first episode of a run, from a longer take that was killed.
            could_be_two = following and start < end - following.length and end - following.length in marks.possible
            if could_be_two:
                return parts
            if stop < end and episode.first_row:
                return []
            stop = end
        parts.append(Stretch(video, start, stop))
        if (start := stop) == whole.stop:
            return parts
    return parts if (later or 0) > 0 or isinstance(run[-1].file, FooterlessFile) else []
