"""Put the rows and frames that were found together as a source, whose `missing` and `notes` tell what was done."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice, pairwise
from typing import Any

import numpy as np

from demoreel.dataset.column import NO_HOLES, Column, DecodedColumn, Gap, Holes
from demoreel.dataset.field import TASK, Field
from demoreel.dataset.mapped_columns import concatenate, keep_first_rows
from demoreel.dataset.source import Source
from demoreel.errors import DamageError, Problem, counted, listing
from demoreel.formats.lerobot.indexing import episode_list
from demoreel.formats.lerobot.metadata import (
    Clip,
    DatasetFiles,
    DeclaredEpisode,
    Info,
    declared_episodes,
    parse_episode,
    read_info,
)
from demoreel.formats.lerobot.reader import source_of
from demoreel.formats.lerobot.salvage.frames import Frames, Leftovers, Stills, dropped_frames, read_still
from demoreel.formats.lerobot.salvage.lost_info import rebuild_info
from demoreel.formats.lerobot.salvage.rows import StoredEpisode, known_tasks, stored_episodes, with_footers
from demoreel.formats.lerobot.salvage.stretches import SharedVideos, Stretch, Video
from demoreel.formats.lerobot.tables import FooterlessFile
from demoreel.formats.lerobot.texts import IndexedTexts
from demoreel.formats.lerobot.writer.appending import STATE
from demoreel.formats.video import CLIP, Camera, ClipFrames, VideoColumn
from demoreel.runtime.threads import map_threads
from demoreel.storage.cache import Cache, digest
from demoreel.storage.files import SourceFile
from demoreel.storage.locations import Location

_MOST_NAMED = 10_000  # of the episodes that only a total tells of, which may be any number
_TASK_LISTS = ("tasks.parquet", "tasks.jsonl")  # whose loss is told for each episode that it leaves without a task
_CUT, _STILLS = 1, 2  # the columns of a camera, after the reader's own
_Chosen = dict[int, dict[str, Frames | Clip]]  # by episode and camera


def salvage(root: Location) -> Source:
    info, rebuilt = _read_info(root)
    files, cache, lost = with_footers(info, DatasetFiles.of(info)), Cache(root), list[Problem]()
    list_faults: list[Problem] = []
    declared = declared_episodes(info, files, list_faults)
    can_resume = not list_faults and not any(isinstance(file, FooterlessFile) for file in files.episode_lists)
    stored = stored_episodes(info, files, declared, can_resume, lost)
    episodes = _one_of_each_number(stored, declared, lost)
    leftovers = Leftovers(info, files, declared, cache, can_resume)
    lost += _without_rows(info, declared, stored, leftovers)
    if not episodes:
        told = [one if one.episode is None else one.replace(text=f"Episode {one.episode}: {one}") for one in lost]
        return Source("lerobot", root, [], np.empty(0, np.int64), {}, lambda _: {}, missing=told)

    videos = {
        file.path: video
        for key, own in files.videos.items()
        for file, video in zip(own, map_threads(lambda file: Video.of(file, cache), own, f"Reading {key}"), strict=True)
        if video
    }
    chosen = _choose_frames(info, files, declared, episodes, stored, videos, leftovers)
    only = {one.number: _as_found(info, one, declared.get(one.number), chosen[one.number]) for one in episodes}
    files = replace(files, videos={key: _with_temporary(own, key, chosen) for key, own in files.videos.items()})
    source = source_of(info, files, only, ("salvaged", digest([repr(only), repr(files.every())])))
    cut = {path: video for path, video in videos.items() if video.is_cut}
    cameras = {key: _camera(source, info, key, chosen, cut, cache) for key in info.video_paths if key in source.columns}
    told_of = {one.file for one in lost if one.file} | {str(root / "meta" / name) for name in _TASK_LISTS}
    lost += [one for one in source.missing if one.file not in told_of]
    columns = {
        **source.columns,
        **cameras,
        **_tasks(source, known_tasks(info, files, declared, episodes), episodes, lost),
    }
    is_one_split = [span.start for span in info.splits.values()] in ([], [0])  # whose end is one of the stale totals
    splits = {name: np.arange(len(source.ids)) for name in info.splits} if is_one_split else source.splits
    notes = list(map(Problem, _notes(files, declared, episodes, chosen)))
    if rebuilt:
        text = f"{files.info.path} is lost, and with it the robot's type and the names of dimensions."
        lost.append(Problem(text, "bad-metadata"))
    return replace(source, columns=columns, splits=splits, missing=lost, notes=notes, version=None, rebuilt=rebuilt)


def _read_info(root: Location) -> tuple[Info, dict[str, Any] | None]:
    """Also returns what stands in for info.json, if that is lost."""
    try:
        return read_info(root), None
    except DamageError as error:
        if error.problem.code in ("unsupported", "pointer-file"):
            raise
        if rebuilt := rebuild_info(root):
            return read_info(root, rebuilt), rebuilt
        text = (
            f"{root / 'meta' / 'info.json'} is lost, and the other files do not prove what it said. In a copy of the "
            "dataset (`cp -a`), put in its place the info.json of a recording with the same robot and cameras, set "
            "total_episodes and total_frames to 0, and repair that."
        )
        raise DamageError(error.problem.replace(text=text)) from error


def _one_of_each_number(
    stored: list[StoredEpisode], declared: Mapping[int, DeclaredEpisode], lost: list[Problem]
) -> list[StoredEpisode]:
    """Of two takes with one number, the listed one counts, or else the first: a resumed run writes from the front."""
    takes: dict[int, list[StoredEpisode]] = {}
    for episode in stored:
        takes.setdefault(episode.number, []).append(episode)
    kept = []
    for number, own in takes.items():
        listed = declared.get(number)
        whole = [one for one in own if listed is None or one.length == listed.length] if own[1:] else own
        best = [one for one in whole if listed and one.file.path == listed.data_path] or whole
        if not best or (listed is None and own[1:] and own[0].file == own[1].file):
            text = f"Its rows are split or repeated, in {listing(sorted({one.file.path for one in own}), 2)}."
            lost.append(Problem(text, "wrong-rows", episode=number))
            continue
        kept.append(best[0])
        for other in (one for one in own if one is not best[0]):
            text = f"{other.file.path} holds {counted(other.length, 'more row')} under the number {number}."
            lost.append(Problem(text, "wrong-rows"))
        if listed and best[0].length < (listed.length or 0):
            text = f"It had {counted(listed.length or 0, 'step')}, and {best[0].file.path} holds {best[0].length:,}."
            lost.append(Problem(text, "missing-rows", episode=number))
    return kept


def _without_rows(
    info: Info, declared: Mapping[int, DeclaredEpisode], episodes: list[StoredEpisode], leftovers: Leftovers
) -> Iterator[Problem]:
    stored = {one.number for one in episodes}
    known = {one.number for one in episodes if one.is_saved} | declared.keys()
    unknown = (number for number in range(info.total_episodes) if number not in known)
    saved = {*declared, *islice(unknown, min(max(0, info.total_episodes - len(known)), _MOST_NAMED))}
    for number in sorted((saved | leftovers.numbers) - stored):
        if number in declared:
            text = f"Its rows are not in {declared[number].data_path}, or that file is cut off before their end."
        elif number in saved:
            text = "It was saved, and no table holds its rows now. A run that is resumed after a kill overwrites them."
        else:
            text = "The recorder was stopped before it wrote the episode's values. Only frames are left."
        yield Problem(text, "missing-rows", episode=number)
    if (ready := info.root / STATE / "ready").is_dir():
        text = (
            f"{ready} holds an episode that is not in place yet. Open a Recorder on the dataset, which finishes that."
        )
        yield Problem(text, "missing-rows")


def _choose_frames(
    info: Info,
    files: DatasetFiles,
    declared: Mapping[int, DeclaredEpisode],
    episodes: list[StoredEpisode],
    stored: list[StoredEpisode],
    videos: Mapping[str, Video],
    leftovers: Leftovers,
) -> _Chosen:
    chosen: _Chosen = {one.number: {} for one in episodes}
    shared: dict[int, dict[str, Stretch | None]] = {one.number: {} for one in episodes}
    # Where numbers go back, an older run's table begins, whose videos have been written over.
    end = next((at for at, (a, b) in enumerate(pairwise(stored), 1) if b.number <= a.number), len(stored))
    for key in info.video_paths:
        placed = {number: one.clips[key] for number, one in declared.items() if key in one.clips}
        if info.file_per_episode:
            own = {one.number: videos.get(parse_episode(info, one.number, {}).clips[key].path) for one in episodes}
            found = {number: Stretch(video, 0, video.frames) for number, video in own.items() if video}
        else:
            found = SharedVideos(info, key, files.videos[key], videos, placed).stretches(stored[:end])
        for episode in episodes:
            clip = placed.get(episode.number)
            if clip and clip.path in videos:
                chosen[episode.number][key] = _unless_dropped(clip, videos[clip.path], episode.length, info.fps)
            else:
                shared[episode.number][key] = found.get(episode.number)
    for episode in episodes:
        for key, own_frames in leftovers.choose(episode, shared[episode.number]).items():
            clip = declared[episode.number].clips.get(key) if episode.number in declared else None
            chosen[episode.number][key] = (
                clip if clip and isinstance(own_frames, str) else own_frames
            )  # the reader says why
    return chosen


def _unless_dropped(clip: Clip, video: Video, length: int, fps: float) -> Clip | str:
    """A clip that was too short from the start lacks frames anywhere, and not just at its end."""
    frames = ClipFrames(video.index.frame_times, clip.start, clip.stop, fps).count
    return dropped_frames(frames, length) if max(frames, (clip.stop - clip.start) * fps + 0.5) < length else clip


def _as_found(
    info: Info, episode: StoredEpisode, declared: DeclaredEpisode | None, frames: Mapping[str, Frames | Clip]
) -> DeclaredEpisode:
    clips = {
        key: own.clip(episode.length, info.fps) if isinstance(own, Stretch) else own for key, own in frames.items()
    }
    record = {"episode_index": episode.number, "length": episode.length}
    return replace(
        declared or DeclaredEpisode("", {}, None, [], record),
        data_path=episode.file.path,
        clips={key: clip for key, clip in clips.items() if isinstance(clip, Clip)},
        length=episode.length,
    )


def _with_temporary(files: list[SourceFile], key: str, chosen: _Chosen) -> list[SourceFile]:
    used = (own.video.index.file for cameras in chosen.values() if isinstance(own := cameras[key], Stretch))
    return list(dict.fromkeys([*files, *used]))


class _StillsColumn(DecodedColumn):
    def __init__(self, field: Field, starts: np.ndarray, stills: Mapping[int, Stills], gaps: Mapping[int, Gap]) -> None:
        super().__init__(field, starts, gaps)
        self._stills = stills

    def each(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        episodes, steps = (numbers.tolist() for numbers in self.locate(rows))
        for episode, step in zip(episodes, steps, strict=True):
            frame, file = read_still(self._stills[episode][step]), self._stills[episode][step]
            if (frame.shape, frame.dtype) != (self.field.shape, self.field.dtype):
                raise DamageError(f"{file.path} is {frame.dtype} {frame.shape}, unlike the others.", "changing-field")
            yield frame


class _CutVideoColumn(VideoColumn):
    """The reader refuses a video whose end is cut off. If its index comes first, the frames up to the cut decode."""

    def __init__(self, field: Field, starts: np.ndarray, camera: Camera, reasons: Mapping[int, Problem]) -> None:
        super().__init__(field, starts, {}, camera)
        for episode, reason in reasons.items():
            times = self._video(camera.clips["file"].item(episode)).frame_times
            if (is_lost := self._match(times, episode, np.arange(self._length(episode))) < 0).any():
                self.gaps[episode] = Gap(int(is_lost.argmax()), reason)

    def holes(self) -> Holes:
        return NO_HOLES


def _camera(source: Source, info: Info, key: str, chosen: _Chosen, cut: Mapping[str, Video], cache: Cache) -> Column:
    """Take each episode from the reader's column, from a video that is cut off, or from stills."""
    read, count, paths = source.columns[key], len(source.ids), list(cut)
    owners, clips, stills, gaps = np.zeros(count, np.int64), np.zeros(count, CLIP), {}, {}
    for at, (number, length) in enumerate(zip(map(int, source.ids), source.lengths.tolist(), strict=True)):
        own = chosen[number][key]
        own = own.clip(length, info.fps) if isinstance(own, Stretch) else own
        if isinstance(own, str):
            owners[at], gaps[at] = _STILLS, Gap(0, Problem(f"{own[0].upper()}{own[1:]}.", "missing-rows"))
        elif isinstance(own, list):
            owners[at], stills[at] = _STILLS, own
        elif own.path in cut and at in read.gaps and read.gaps[at].reason.code == "cut-off-file":
            owners[at], clips[at] = _CUT, (paths.index(own.path), own.start, own.stop)
    if not owners.any():
        return read
    files, times = [video.index.file for video in cut.values()], source.columns.get(source.time_key or "")
    camera = Camera(files, clips, info.fps, times, cache, depth=info.features[key].depth_scale)
    reasons = {at: read.gaps[at].reason for at in np.flatnonzero(owners == _CUT).tolist()}
    others = (
        _CutVideoColumn(read.field, read.starts, camera, reasons),
        _StillsColumn(read.field, read.starts, stills, gaps),
    )
    return keep_first_rows(concatenate(read.field, [read, *others]), owners * count + np.arange(count), source.lengths)


def _tasks(
    source: Source, texts: dict[int, str], episodes: list[StoredEpisode], lost: list[Problem]
) -> dict[str, Column]:
    """An episode whose task is unknown is kept without one."""
    used = sorted({number for episode in episodes for number in episode.task_numbers})
    if not used or "task_index" not in source.columns or source.columns["task_index"].field.shape not in ((), (1,)):
        return {}
    for episode in (one for one in episodes if not one.task_numbers <= texts.keys()):
        text = "The list of tasks is lost, so it has no task. Give one with task=..."
        lost.append(Problem(text, "bad-metadata", episode=episode.number, field=TASK))
    known = [(number, texts.get(number, "")) for number in used]
    return {TASK: IndexedTexts(source.columns["task_index"], known, TASK, str(source.path))}


def _notes(
    files: DatasetFiles, declared: Mapping[int, DeclaredEpisode], episodes: list[StoredEpisode], chosen: _Chosen
) -> Iterator[str]:
    for file in (file for file in files.every() if isinstance(file, FooterlessFile)):
        yield f"{file.path} has no footer, and was read from its pages."
    if unlisted := sorted(one.number for one in episodes if one.number not in declared):
        yield f"No list of episodes has {episode_list(unlisted)}, found in the data files."
    from_stills = [one for one in episodes if any(isinstance(own, list) for own in chosen[one.number].values())]
    if from_stills:
        yield f"Frames of {episode_list(sorted(one.number for one in from_stills))} come from the recorder's stills."
