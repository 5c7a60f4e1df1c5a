"""Choose where each episode's frames come from: a shared video, a temporary one, or the recorder's still images.

LeRobot writes stills while it records. To save an episode it writes the rows, encodes each camera into a temporary
video, deletes the stills, and moves the video into place. With streaming there are no stills. A kill leaves all of
these lying, and a resumed run records under the same episode number, over the same stills. So for an episode whose
saving was not finished, frames are used only if the files, or their times, show them to be of the same take as the
rows. How frames look shows nothing, since takes look alike.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from demoreel.errors import DamageError, counted
from demoreel.formats.lerobot.metadata import DatasetFiles, DeclaredEpisode, Info
from demoreel.formats.lerobot.salvage import file_times
from demoreel.formats.lerobot.salvage.rows import StoredEpisode
from demoreel.formats.lerobot.salvage.stretches import Stretch, Video
from demoreel.formats.lerobot.tables import FooterlessFile
from demoreel.media.images import decode_image
from demoreel.storage.cache import Cache
from demoreel.storage.files import SourceFile, children
from demoreel.storage.locations import Location

_NUMBERED = re.compile(r"(?:episode|frame)[-_]([0-9]{1,9})(?:\.(?:png|tiff))?", re.IGNORECASE)
_TEMPORARY = re.compile(r"(.+)_([0-9]{3,9}|streaming)\.mp4", re.IGNORECASE)
_NO_FRAMES = "no file holds frames that can be proved to be its own"
_ANOTHER_TAKE = "its frames cannot be told from those of another take, which was recorded under the same number"
_UNFINISHED = "its video was never finished, or lacks frames"
_WRITTEN_OVER = "a later take was recorded over its stills"
_UNDATED = (
    "only the times of the files could show that its stills are not another take's, and these are not the recorder's. "
    "Repair the original, or a copy that keeps times, as `cp -a` does"
)

Stills = list[SourceFile]
Frames = Stretch | Stills | str  # or else why there are none, as a clause


def read_still(file: SourceFile) -> np.ndarray:
    return decode_image(file.open().read(0, file.size), file.path)


@dataclass
class _Left:
    """What lies about of one episode and camera."""

    stills: dict[int, SourceFile] = field(default_factory=dict)
    numbered: list[SourceFile] = field(default_factory=list)  # temporary videos
    streamed: list[SourceFile] = field(default_factory=list)  # those of any episode, which have no number


class Leftovers:
    """The stills and temporary videos in a dataset's folder. `can_resume` if LeRobot would go on recording into it."""

    def __init__(
        self, info: Info, files: DatasetFiles, declared: Mapping[int, DeclaredEpisode], cache: Cache, can_resume: bool
    ) -> None:
        self._info, self._files, self._cache = info, files, cache
        # Version 2 does not load a dataset that has the rows of an unsaved episode.
        self._can_resume = (can_resume or not info.total_episodes) and not info.file_per_episode
        self._listed_tables = {episode.data_path for episode in declared.values()}
        self._folders = {key: _numbered_in(info.root / "images" / key) for key in info.video_paths}
        self._videos: dict[tuple[str, int | None], list[SourceFile]] = {}
        temporary = {one: _inside(one) for one in _inside(info.root) if one.name.startswith("tmp") and one.is_dir()}
        self._empty_folders = [folder for folder, inside in temporary.items() if not inside]
        for path in chain.from_iterable(temporary.values()):
            if match := _TEMPORARY.fullmatch(path.name):
                number = int(match[2]) if match[2].isdecimal() else None
                self._videos.setdefault((match[1], number), []).append(SourceFile.at(path))

    @property
    def numbers(self) -> set[int]:
        """The episodes of which there are stills or a temporary video."""
        stills = {number for own in self._folders.values() for number, folder in own.items() if _numbered_in(folder)}
        return stills | {number for _, number in self._videos if number is not None}

    def choose(self, episode: StoredEpisode, shared: Mapping[str, Stretch | None]) -> dict[str, Frames]:
        """Return the frames of each camera in `shared`, which has the episode's place in the dataset's videos."""
        left = {key: self._left(key, episode.number) for key in self._folders}
        if episode.is_saved:
            return {key: self._of_saved(key, episode, left, shared[key]) for key in shared}
        is_dated = not self._info.file_per_episode and self._are_times_original(episode, left)
        return {key: self._of_unsaved(key, episode, left, shared[key], is_dated) for key in shared}

    def _left(self, key: str, number: int) -> _Left:
        folder = self._folders[key].get(number)
        stills = {step: SourceFile.at(path) for step, path in _numbered_in(folder).items()} if folder else {}
        return _Left(stills, *(self._videos.get((key.replace("/", "_"), own), []) for own in (number, None)))

    def _opened(self, files: list[SourceFile], length: int) -> list[Stretch]:
        videos = filter(None, (Video.of(file, self._cache) for file in files))
        return [Stretch(video, 0, video.frames) for video in videos if video.frames >= length and not video.is_cut]

    def _are_times_original(self, episode: StoredEpisode, left: Mapping[str, _Left]) -> bool:
        own = [file for one in left.values() for file in (*one.stills.values(), *one.numbered)]
        earlier = [*self._files.episode_lists, *(one for one in self._files.data if one.path in self._listed_tables)]
        if episode.file.path in self._listed_tables:  # its own run wrote to them
            earlier = []
        return file_times.are_original(self._info.root, [*self._files.every(), *own], earlier, [episode.file, *own])

    def _of_saved(self, key: str, episode: StoredEpisode, left: Mapping[str, _Left], shared: Stretch | None) -> Frames:
        own = left[key]
        if all(step in own.stills for step in range(episode.length)):
            is_batched = shared is None or self._waits_for_batch(key, episode, left, shared)
            if is_batched is None:
                return _UNDATED
            if is_batched:
                return [own.stills[step] for step in range(episode.length)]
        if shared is not None:
            return shared if shared.size >= episode.length else dropped_frames(shared.size, episode.length)
        temporary = self._opened(own.numbered, episode.length)
        if len(temporary) == 1 and episode.first_row:  # the first of a run may find one of the run before
            return temporary[0]
        return _NO_FRAMES

    def _waits_for_batch(
        self, key: str, episode: StoredEpisode, left: Mapping[str, _Left], shared: Stretch
    ) -> bool | None:
        """Tell whether a saved episode's stills are its own, and the video a killed run's. None if nothing tells.

        It is the other way round if it began a run with streaming, which leaves a killed run's stills lying.
        """
        if episode.first_row or self._info.file_per_episode:
            return True
        if episode.number + 1 < self._info.total_episodes:
            return bool(self._left(key, episode.number + 1).stills)
        if self._are_times_original(episode, left):
            return left[key].stills[0].modified_ns > shared.video.index.file.modified_ns
        return None

    def _of_unsaved(
        self, key: str, episode: StoredEpisode, left: Mapping[str, _Left], shared: Stretch | None, is_dated: bool
    ) -> Frames:
        length, own = episode.length, left[key]
        temporary, stills = self._opened(own.numbered, length), _decodable(own.stills, length)
        if self._info.features[key].is_depth and not episode.number:
            if not stills:
                return "the scale of its depth was never written"
            return self._doubt_about(stills, episode, left, is_dated) or stills
        if shared is not None and shared.video.is_cut and (stills or temporary or own.streamed):
            shared = None  # the kill came while the longer video was copied over it
        if shared is not None and shared.start:  # appended to what its own run saved
            return shared if shared.size >= length else dropped_frames(shared.size, length)
        if len(temporary) == 1 and episode.first_row:
            return temporary[0]

        # Any other video may be that of a killed run.
        streamed = [one for one in self._opened(own.streamed, length) if one.size == length]
        shared = shared if shared and shared.size >= length and shared.stop == shared.video.frames else None
        if is_dated and isinstance(episode.file, FooterlessFile):
            # Nothing wrote to the table after these rows, and a take's video is finished after its rows.
            for video in filter(None, (shared, *temporary, *streamed)):
                if video.video.index.file.modified_ns >= episode.file.modified_ns:
                    return video
        elif not stills:
            return self._undated_video(episode, left, own, shared, temporary, streamed)
        if stills:
            return self._doubt_about(stills, episode, left, is_dated) or stills
        return _UNFINISHED if own.streamed else _NO_FRAMES

    def _undated_video(
        self,
        episode: StoredEpisode,
        left: Mapping[str, _Left],
        own: _Left,
        shared: Stretch | None,
        temporary: list[Stretch],
        streamed: list[Stretch],
    ) -> Frames:
        """Without times, a video is the episode's only if no other could be."""
        has_stills = any(one.stills or one.numbered for one in left.values())
        if own.streamed and has_stills and not episode.first_row:  # runs of both kinds were killed
            return _ANOTHER_TAKE
        if own.streamed and not has_stills:
            if not (temporary := streamed):
                return _UNFINISHED
            if len(own.streamed) > 1 or self._empty_folders:
                return _ANOTHER_TAKE
        if shared and not _is_older(shared, episode.length, bool(temporary), has_stills):
            temporary = [*temporary, shared]
        return _ANOTHER_TAKE if temporary[1:] else temporary[0] if temporary else _NO_FRAMES

    def _doubt_about(
        self, stills: Stills, episode: StoredEpisode, left: Mapping[str, _Left], is_dated: bool
    ) -> str | None:
        """Say why the stills may be of a later take than the rows, or of an earlier one than a streaming run's."""
        streams = [] if episode.first_row else [file for own in left.values() for file in own.streamed]
        if not is_dated:
            # A later take would have begun the stills of every camera, also of one whose own were encoded and deleted.
            may_be_retaken = self._can_resume and all(0 in own.stills for own in left.values())
            return _UNDATED if may_be_retaken or streams else None
        last = max(file.modified_ns for file in stills)
        if self._can_resume and last > episode.file.modified_ns:
            return _WRITTEN_OVER
        if episode.first_row:  # only the first episode of a run finds an earlier take's stills
            return None
        folders = [time for folder in self._empty_folders if (time := SourceFile.at(folder).modified_ns) > last]
        if isinstance(episode.file, FooterlessFile):  # a stream's folder is made before the rows, an encoder's after
            is_streamed = any(time < episode.file.modified_ns for time in folders)
        else:  # on Ctrl-C a stream's folder is removed, and an encoder's stays
            is_streamed = not folders and not any(own.numbered or not own.stills for own in left.values())
        return _UNFINISHED if is_streamed or any(file.modified_ns > last for file in streams) else None


def _is_older(shared: Stretch, length: int, has_temporary: bool, has_stills: bool) -> bool:
    """Tell whether a video in an unsaved episode's place holds what a killed run saved, rather than that episode."""
    if has_temporary:  # were that the older one, its stills would be gone, and no frame of them left over in this
        return shared.size > length
    return shared.size == shared.overwritten and not has_stills  # a stream leaves no trace until it has many frames


def dropped_frames(frames: int, rows: int) -> str:
    return f"the encoder kept {counted(frames, 'frame')} for its {counted(rows, 'step')}, and nothing tells which"


def _decodable(stills: Mapping[int, SourceFile], length: int) -> Stills | None:
    """Return the stills of `length` steps, or None if any is missing or cut off."""
    with suppress(DamageError, KeyError):
        found = [stills[step] for step in range(length)]
        for file in found:
            read_still(file)
        return found
    return None


def _inside(folder: Location) -> list[Location]:
    return children(folder) if folder.is_dir() else []


def _numbered_in(folder: Location) -> dict[int, Location]:
    return {int(match[1]): path for path in _inside(folder) if (match := _NUMBERED.fullmatch(path.name))}
