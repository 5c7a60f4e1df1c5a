"""Choose where each episode's frames come from: a shared video, a temporary one, or the recorder's still images.

LeRobot writes stills while it records. To save an episode it writes the rows, encodes each camera into a temporary
video, deletes the stills, and moves the video into place. With streaming there are no stills. A kill leaves all of
these lying, and a resumed run records under the same episode number, over the same stills. So for an episode whose
saving was not finished, frames are used only if nothing shows that they may be of another take than the rows.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice

import numpy as np

from demoreel.errors import DamageError, counted
from demoreel.formats.lerobot.metadata import Info
from demoreel.formats.lerobot.salvage.rows import StoredEpisode
from demoreel.formats.lerobot.salvage.stretches import Stretch, Video
from demoreel.media.images import decode_image
from demoreel.storage.cache import Cache
from demoreel.storage.files import SourceFile, children
from demoreel.storage.locations import Location

_NUMBERED = re.compile(r"(?:episode|frame)[-_]([0-9]{1,9})(?:\.(?:png|tiff))?", re.IGNORECASE)
_TEMPORARY = re.compile(r"(.+)_([0-9]{3,9}|streaming)\.mp4", re.IGNORECASE)
_CELLS = 16  # along each side of the grey thumbnails that are compared
_CODEC_ERROR = 16  # of 255: more than a codec changes the mean of a cell by
_COMPARED_FRAMES = 16
# A change of take is a jump of twice any other in the episode, or the only one of three times those within a few steps.
_TIMES_ANY, _TIMES_NEAR, _NEAR_STEPS = 2, 3, 5
_NOISE = 1  # of 255, by which it must exceed that
_NO_FRAMES = "no file holds frames that can be proved to be its own"
_ANOTHER_TAKE = "its frames cannot be told from those of another take, which was recorded under the same number"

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

    def __init__(self, info: Info, cache: Cache, can_resume: bool) -> None:
        self._info, self._cache, self._can_resume = info, cache, can_resume
        self._folders = {key: _numbered_in(info.root / "images" / key) for key in info.video_paths}
        self._videos: dict[tuple[str, int | None], list[SourceFile]] = {}
        temporary = [_inside(one) for one in _inside(info.root) if one.name.startswith("tmp") and one.is_dir()]
        self._has_unbegun_video = not all(temporary)
        for path in chain.from_iterable(temporary):
            if match := _TEMPORARY.fullmatch(path.name):
                number = int(match[2]) if match[2].isdecimal() else None
                self._videos.setdefault((match[1], number), []).append(SourceFile.at(path))

    @property
    def numbers(self) -> set[int]:
        """The episodes of which there are stills or a temporary video."""
        stills = {number for own in self._folders.values() for number, folder in own.items() if _numbered_in(folder)}
        return stills | {number for _, number in self._videos if number is not None}

    def may_be_retaken(self, episode: StoredEpisode) -> bool:
        return not episode.is_saved and (self._can_resume or not self._info.total_episodes)

    def choose(self, episode: StoredEpisode, shared: Mapping[str, Stretch | None]) -> dict[str, Frames]:
        """Return the frames of each camera in `shared`, which has the episode's place in the dataset's videos."""
        left = {key: self._left(key, episode.number) for key in shared}
        if episode.is_saved:
            return {key: self._of_saved(episode, left[key], shared[key]) for key in shared}
        has_stills = any(own.stills or own.numbered for own in left.values())
        whole = {key: stills for key in shared if (stills := _decodable(left[key].stills, episode.length))}
        chosen = {
            key: self._of_unsaved(key, episode, left[key], whole.get(key), shared[key], has_stills) for key in left
        }
        from_stills = {key: whole[key] for key, own in chosen.items() if isinstance(own, list)}
        if from_stills and self.may_be_retaken(episode):
            from_videos = [(key, own) for key, own in chosen.items() if isinstance(own, Stretch)]
            is_overwritten = any(not self._shows_the_same(key, own, left[key].stills) for key, own in from_videos)
            if is_overwritten or not self._are_of_one_take(from_stills, episode):
                chosen |= dict.fromkeys(from_stills, _ANOTHER_TAKE)
        return {key: own[: episode.length] if isinstance(own, list) else own for key, own in chosen.items()}

    def _left(self, key: str, number: int) -> _Left:
        folder = self._folders[key].get(number)
        stills = {step: SourceFile.at(path) for step, path in _numbered_in(folder).items()} if folder else {}
        return _Left(stills, *(self._videos.get((key.replace("/", "_"), own), []) for own in (number, None)))

    def _opened(self, files: list[SourceFile], length: int) -> list[Stretch]:
        videos = filter(None, (Video.of(file, self._cache) for file in files))
        return [Stretch(video, 0, video.frames) for video in videos if video.frames >= length and not video.is_cut]

    def _of_saved(self, episode: StoredEpisode, left: _Left, shared: Stretch | None) -> Frames:
        """Its stills are there only while it waits for batched encoding, and a video in its place is then older."""
        if all(step in left.stills for step in range(episode.length)):
            return [left.stills[step] for step in range(episode.length)]
        if shared is not None:
            return shared if shared.size >= episode.length else dropped_frames(shared.size, episode.length)
        temporary = self._opened(left.numbered, episode.length)
        if len(temporary) == 1 and episode.first_row:  # the first of a run may find one of the run before
            return temporary[0]
        return _NO_FRAMES

    def _of_unsaved(
        self,
        key: str,
        episode: StoredEpisode,
        left: _Left,
        stills: Stills | None,
        shared: Stretch | None,
        has_stills: bool,
    ) -> Frames:
        length, temporary = episode.length, self._opened(left.numbered, episode.length)
        if self._info.features[key].is_depth and not episode.number:
            return stills or "the scale of its depth was never written"
        if shared is not None and shared.video.is_cut and (stills or temporary or left.streamed):
            shared = None  # the kill came while the longer video was copied over it
        if shared is not None and shared.start:  # appended to what its own run saved
            return shared if shared.size >= length else dropped_frames(shared.size, length)
        if len(temporary) == 1 and episode.first_row:
            return stills if stills and self._shows_the_same(key, temporary[0], left.stills) else temporary[0]
        if left.streamed and has_stills and not episode.first_row:  # runs of both kinds were killed
            return _ANOTHER_TAKE
        if left.streamed and not has_stills:
            if not (temporary := [one for one in self._opened(left.streamed, length) if one.size == length]):
                return "its video was never finished, or lacks frames"
            if len(left.streamed) > 1 or self._has_unbegun_video:
                return _ANOTHER_TAKE
        # A video that the episode would begin may still be that of a killed run.
        fills_file = shared is not None and shared.size >= length and shared.stop == shared.video.frames
        if shared and fills_file and not _is_older(shared, length, bool(stills), bool(temporary), has_stills):
            temporary.append(shared)
        if stills:
            return stills if all(self._shows_the_same(key, one, left.stills) for one in temporary) else _ANOTHER_TAKE
        if len(temporary) > 1:
            return _ANOTHER_TAKE
        return temporary[0] if temporary else _NO_FRAMES

    def _shows_the_same(self, key: str, video: Stretch, stills: Mapping[int, SourceFile]) -> bool:
        from demoreel.media.video_decoder import decode_frames

        steps = sorted(step for step in stills if step < video.size)
        if self._info.features[key].is_depth:  # which is not compared
            return not steps
        steps = steps[:: max(1, len(steps) // _COMPARED_FRAMES)]
        with suppress(DamageError):
            frames = decode_frames(video.video.index, [video.start + step for step in steps], None)
            pairs = zip(map(np.asarray, frames), (read_still(stills[step]) for step in steps), strict=True)
            return all(abs(_thumbnail(a) - _thumbnail(b)).max() <= _CODEC_ERROR for a, b in pairs)
        return False

    def _are_of_one_take(self, stills: Mapping[str, Stills], episode: StoredEpisode) -> bool:
        """Where one take was written over another, the picture jumps. It may do so only after the last step."""
        colour = [own for key, own in stills.items() if not self._info.features[key].is_depth]
        has_more = any(len(own) > episode.length for own in stills.values())
        jumps = set(map(_jump_in, colour)) - {None}
        return jumps == {episode.length} and not episode.first_row if has_more else not jumps


def _is_older(shared: Stretch, length: int, has_whole_stills: bool, has_temporary: bool, has_stills: bool) -> bool:
    """Tell whether a video in an unsaved episode's place holds what a killed run saved, rather than that episode."""
    if has_whole_stills:  # they would have been deleted before it was moved there
        return bool(shared.overwritten)
    if has_temporary:  # were that the older one, its stills would be gone, and no frame of them left over in this
        return shared.size > length
    return shared.size == shared.overwritten and not has_stills  # a stream leaves no trace until it has many frames


def dropped_frames(frames: int, rows: int) -> str:
    return f"the encoder kept {counted(frames, 'frame')} for its {counted(rows, 'step')}, and nothing tells which"


def _decodable(stills: Mapping[int, SourceFile], length: int) -> Stills | None:
    """Return the stills of `length` steps, and of one more if there is one; or None if any is missing or cut off."""

    def leading() -> Iterator[SourceFile]:
        with suppress(DamageError, KeyError):
            for step in range(len(stills)):
                read_still(stills[step])
                yield stills[step]

    found = list(islice(leading(), length + 1)) if len(stills) >= length else []
    return found if len(found) >= length else None


def _jump_in(stills: Stills) -> int | None:
    """Return the step at which the picture changes far more than elsewhere, if there is one."""
    thumbnails = np.array([_thumbnail(read_still(file)) for file in stills])
    changes = abs(np.diff(thumbnails, axis=0)).mean(axis=(1, 2))
    if len(changes) < 2:
        return None
    second, most = np.sort(changes)[-2:]
    if most > _TIMES_ANY * second + _NOISE:
        return int(changes.argmax()) + 1
    around = np.lib.stride_tricks.sliding_window_view(np.pad(changes, _NEAR_STEPS), 2 * _NEAR_STEPS + 1)
    jumps = np.flatnonzero(changes > _TIMES_NEAR * np.delete(around, _NEAR_STEPS, axis=1).max(axis=1) + _NOISE)
    return jumps.item() + 1 if len(jumps) == 1 else None


def _thumbnail(frame: np.ndarray) -> np.ndarray:
    from PIL import Image

    image = Image.fromarray(np.ascontiguousarray(frame[..., 0] if frame.shape[2] == 1 else frame))
    return np.asarray(image.convert("L").resize((_CELLS, _CELLS), Image.Resampling.BOX), np.float32)


def _inside(folder: Location) -> list[Location]:
    return children(folder) if folder.is_dir() else []


def _numbered_in(folder: Location) -> dict[int, Location]:
    return {int(match[1]): path for path in _inside(folder) if (match := _NUMBERED.fullmatch(path.name))}
