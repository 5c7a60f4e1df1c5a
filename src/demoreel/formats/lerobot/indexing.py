"""Build the index of a dataset from its metadata, every table's footer and every video's header.

This is the slow part of a first open. The result is cached.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from demoreel.dataset.column import Gap, runs
from demoreel.dataset.field import TASK, TEXT, TEXT_FIELD, Field, array_kind, picture_kind
from demoreel.dataset.small_columns import mixed_types
from demoreel.errors import DamageError, Problem, counted, listing
from demoreel.formats.lerobot import tables
from demoreel.formats.lerobot.metadata import (
    Clip,
    DatasetFiles,
    DeclaredEpisode,
    Feature,
    Info,
    declared_episodes,
    declared_tasks,
    declared_texts,
    next_episode_list,
    parse_episode,
)
from demoreel.formats.lerobot.texts import list_name
from demoreel.formats.video import CLIP, ClipFrames
from demoreel.media.images import decode_image
from demoreel.media.mp4 import declared_frames, declared_size
from demoreel.media.video_depth import DepthScale, holds_depth
from demoreel.media.video_index import VideoIndex, probe_video
from demoreel.runtime.executors import map_shards
from demoreel.storage import limits
from demoreel.storage.cache import Cache, Draft
from demoreel.storage.file_errors import missing_file
from demoreel.storage.files import SourceFile

_NUMBER = Field((), np.dtype(np.float64))
_UNKNOWN_SCALE = Problem(
    "it is depth video, and nothing says what distances its pixels stand for. demoreel reads LeRobot's 12-bit depth, "
    "which info.json marks with is_depth_map, and BEHAVIOR-1K's",
    "unsupported",
)
_NO_PLACE = Problem("The episode's metadata does not say where in the videos it lies.", "bad-metadata")
_UNDECLARED = Feature("", (), (), False)
_TRIES = 8


class _Rows(NamedTuple):
    """Consecutive rows of one data file."""

    file: int
    first: int
    length: int


@dataclass
class _Table:
    """What the index needs to know of one data file."""

    file: SourceFile
    error: Problem | None = None
    stored: dict[str, str | None] = field(default_factory=dict)  # each column's `tables.storage_of`
    episodes: list[tuple[int, int, int]] = field(default_factory=list)  # number, first row, length
    with_nulls: set[str] = field(default_factory=set)
    with_messages: set[str] = field(default_factory=set)
    highest: dict[str, float] = field(default_factory=dict)  # of GR00T's annotations, as the footer has it
    image_bytes: dict[str, int] = field(default_factory=dict)
    empty_images: dict[str, list[int]] = field(default_factory=dict)  # their rows


class _Placement:
    """Which rows hold each episode. What the tables hold counts for more than what the metadata declares."""

    def __init__(self, info: Info, data_files: list[_Table], declared: dict[int, DeclaredEpisode]) -> None:
        self.rows: dict[int, _Rows] = {}
        self.tables: dict[int, _Table] = {}  # the one that holds each episode's rows
        self.declared = dict(declared)
        self.missing = [table.error for table in data_files if table.error]
        self.notes: list[Problem] = []
        self._info, self._data_files = info, data_files
        self._info_path = info.root / "meta" / "info.json"
        found: dict[int, list[_Rows]] = {}
        for position, table in enumerate(data_files):
            for number, first, length in table.episodes:
                found.setdefault(number, []).append(_Rows(position, first, length))
        self._admit_undeclared(sorted(found.keys() - declared.keys()))
        lost: dict[str, list[int]] = {}
        for number, episode in sorted(self.declared.items()):
            if number in found:
                self._place(number, episode, found[number])
            else:
                lost.setdefault(episode.data_path, []).append(number)
        self._report(lost)

    def _admit_undeclared(self, numbers: list[int]) -> None:
        info = self._info
        admitted = [number for number in numbers if number < info.total_episodes]
        for number in admitted:
            unknown = DeclaredEpisode("", {}, None, [], {})
            self.declared[number] = parse_episode(info, number, {}) if info.file_per_episode else unknown
        if admitted:
            lost = "" if info.file_per_episode else f" Their list may be lost: there is no {next_episode_list(info)}."
            text = f"The metadata does not list {episode_list(admitted)}, found in the data files.{lost}"
            self.missing.append(Problem(text, "bad-metadata", file=info.episodes_path, episodes=len(admitted)))
        if surplus := numbers[len(admitted) :]:
            text = (
                f"Left out: {episode_list(surplus)}, in the data files but past total_episodes. See `demoreel repair`."
            )
            self.notes.append(Problem(text, "stale-total", file=self._info_path, expected=info.total_episodes))

    def _place(self, number: int, episode: DeclaredEpisode, candidates: list[_Rows]) -> None:
        as_declared = [rows for rows in candidates if self._path(rows) == episode.data_path]
        if self._info.file_per_episode:
            candidates = as_declared or candidates
        whole = [rows for rows in candidates if rows.length == episode.length]
        best = [rows for rows in whole if rows in as_declared] or whole or candidates
        rows, path = best[0], self._path(best[0])
        if len(best) > 1:
            paths = " and ".join(sorted(set(map(self._path, best)))[:2])
            text = f"The rows of episode {number} are split or repeated, in {paths}. It is left out."
            self.missing.append(Problem(text, "wrong-rows", file=path, episode=number))
            return
        self.rows[number], self.tables[number] = rows, self._data_files[rows.file]
        problem = partial(Problem, episode=number, expected=episode.length)
        if episode.data_path and rows not in as_declared:
            found = sum(other.length for other in as_declared)
            text = (
                f"Episode {number} is declared in {episode.data_path}, with {episode.length} rows expected and "
                f"{found} found. It is read from {path}."
            )
            self.notes.append(problem(text, "wrong-rows", file=episode.data_path, found=found))
        if episode.length is not None and episode.length != rows.length:
            text = f"Episode {number} declares {episode.length} rows, and {path} has {rows.length}."
            report, code = (
                (self.missing, "missing-rows") if rows.length < episode.length else (self.notes, "wrong-rows")
            )
            report.append(problem(text, code, file=path, found=rows.length))

    def _report(self, lost: dict[str, list[int]]) -> None:
        errors = {table.file.path: table.error for table in self._data_files}
        if absent := [path for path in lost if path not in errors]:
            others = f", as {'is' if len(absent) == 2 else 'are'} {counted(len(absent) - 1, 'other data file')}"
            text = f"{absent[0]} is missing{others if absent[1:] else ''}. Finish the download or copy."
            self.missing.append(Problem(text, parts=map(missing_file, absent)))
        for path, numbers in lost.items():
            if path in errors and not errors[path]:
                rows = sum(self.declared[number].length or 0 for number in numbers)
                text = f"{path} lacks {episode_list(numbers)}: {counted(rows, 'row')} expected, 0 found."
                episode = None if numbers[1:] else numbers[0]
                self.missing.append(Problem(text, "missing-rows", file=path, episode=episode, expected=rows, found=0))
        if numbers := sorted(chain.from_iterable(lost.values())):
            text = f"No rows can be read of {episode_list(numbers)}."
            self.missing.append(Problem(text, "missing-rows", episodes=list(map(str, numbers))))
        if (found := len(self.declared)) < (total := self._info.total_episodes):
            text = f"info.json counts {counted(total, 'episode')}, and the other files know of {found:,}."
            self.missing.append(Problem(text, "stale-total", file=self._info_path, expected=total, found=found))

    def _path(self, rows: _Rows) -> str:
        return self._data_files[rows.file].file.path


def build_index(info: Info, files: DatasetFiles, cache: Cache, only: dict[int, DeclaredEpisode] | None = None) -> Draft:
    """Build the cache entry. Its arrays have a row per episode, and its `meta` has the fields and the problems."""
    missing: list[Problem] = []
    declared = only or declared_episodes(info, files, missing)
    data_files = map_shards(partial(_index_table, info), files.data, "Reading tables")
    if only:  # the others are not amiss for being left out
        for table in data_files:
            table.episodes = [found for found in table.episodes if found[0] in only]
        info = replace(info, total_episodes=len(only))
    placement = _Placement(info, data_files, declared)
    missing += placement.missing
    rows = np.array(list(placement.rows.values()), np.int64).reshape(-1, 3)
    arrays = {"numbers": np.array(list(placement.rows), np.int64), "rows": rows}
    meta: dict[str, Any] = {"missing": missing, "notes": placement.notes, "unread": {}, "columns": {}, "cameras": {}}
    if not len(rows):
        videos = list(chain.from_iterable(files.videos.values()))  # which are usually lost for the same reason
        missing += [one for one in map_shards(_frames_or_error, videos, "Checking videos") if isinstance(one, Problem)]
        return Draft(meta, arrays)

    used = [data_files[position] for position in np.unique(rows[:, 0])]
    stored_keys = dict.fromkeys(key for table in used for key in table.stored)
    for key in {**info.features, **stored_keys}:
        try:
            if key in info.video_paths:
                camera = _index_camera(key, info, files, placement, cache, missing)
                meta["cameras"][key], arrays[f"clips/{key}"] = camera
            elif key in stored_keys:
                meta["columns"][key] = _index_column(key, info, used, placement, missing)
            else:
                text = f"info.json declares {key!r}, and no data file has that column."
                missing.append(Problem(text, "missing-field", file=files.info.path, field=key))
                raise DamageError("no data file has that column")
        except DamageError as error:
            meta["unread"][key] = error.problem.replace(text=str(error).rstrip("."))
    has_task_index = "task_index" in meta["columns"]
    meta["tasks"] = sorted(declared_tasks(info, files, missing).items()) if has_task_index else []
    meta["lists"], meta["numbered"] = _numbered_texts(meta, files, used, missing)
    if not meta["tasks"]:
        meta["episode_tasks"] = [placement.declared[number].tasks for number in placement.rows]
    return Draft(meta, arrays)


def _index_table(info: Info, file: SourceFile) -> _Table:
    try:
        with tables.parquet(file) as opened:
            table = _Table(file, stored={column.name: tables.storage_of(column.type) for column in opened.schema_arrow})
            table.with_messages = {column.name for column in opened.schema_arrow if tables.holds_messages(column)}
            table.stored |= dict.fromkeys(table.with_messages, TEXT.name)
            if len(table.stored) < len(opened.schema_arrow):
                raise DamageError(f"{file.path} has two columns of one name. Write it again.")
            table.episodes = _episodes_in(info, file, opened)
            _read_statistics(opened.metadata, table)
            for key in (key for key, held in table.stored.items() if held == "encoded"):
                sizes = [len(data) for batch in tables.batches(opened, key) for data in tables.encoded_rows(batch)]
                table.image_bytes[key] = sum(sizes)
                table.empty_images[key] = [row for row, size in enumerate(sizes) if not size]
            return table
    except DamageError as error:
        return _Table(file, error.problem.replace(file=file.path))


def _episodes_in(info: Info, file: SourceFile, opened: Any) -> list[tuple[int, int, int]]:
    rows = opened.metadata.num_rows
    limits.require_within(file.path, "rows", rows, limits.MAX_EPISODE_STEPS)
    if rows != sum(opened.metadata.row_group(group).num_rows for group in range(opened.num_row_groups)):
        raise DamageError(f"{file.path} has a footer whose row counts disagree. Copy it again.")
    if info.file_per_episode:
        return [(info.data_path.numbers(file)["file"], 0, rows)] if rows else []
    column = opened.schema_arrow.field("episode_index") if "episode_index" in opened.schema_arrow.names else None
    if column is None or tables.storage_of(column.type) in (None, "encoded", "object"):
        raise DamageError(f"{file.path} has no episode_index column of numbers to tell its episodes apart.")
    where = f"{file.path}: 'episode_index'"
    numbers = np.asarray(tables.to_numpy(tables.whole_column(opened, "episode_index"), _NUMBER, where))
    if not ((numbers >= 0) & (numbers < 2**53) & (numbers == numbers.round())).all():
        raise DamageError(f"{where} holds values that are not episode numbers. Write it again.")
    return [(int(numbers[start]), start, stop - start) for start, stop in runs(numbers)]


def _read_statistics(footer: Any, table: _Table) -> None:
    """Note the columns in which the footer does not rule out nulls, and the highest number of each annotation."""
    for group in map(footer.row_group, range(footer.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            key, found = chunk.path_in_schema, chunk.statistics
            while key not in table.stored and ".list." in key:  # the path goes on into nested lists
                key = key.rpartition(".list.")[0]
            if found is None or not found.has_null_count or found.null_count:
                table.with_nulls.add(key)
            if key.startswith("annotation.") and found and found.has_min_max and isinstance(found.max, int):
                table.highest[key] = max(found.max, table.highest.get(key, found.max))


def episode_list(numbers: list[int]) -> str:
    """Word ascending numbers as "episodes 0-28, 31"."""
    spans = [(numbers[start], numbers[stop - 1]) for start, stop in runs(np.array(numbers) - np.arange(len(numbers)))]
    words = [str(first) if first == last else f"{first}-{last}" for first, last in spans]
    return f"episode {words[0]}" if len(numbers) == 1 else f"episodes {listing(words, 6)}"


def _numbered_texts(
    meta: dict[str, Any], files: DatasetFiles, used: list[_Table], missing: list[Problem]
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the lists of texts besides that of tasks, by name, and the list into which each column points."""
    lists = {}
    for name, file in files.text_lists.items():
        if f"{name}_index" in meta["columns"]:
            faults: list[Problem] = []
            if (texts := declared_texts(file, name, faults)) or not faults:
                lists[name] = sorted(texts.items())
                missing += faults
            elif name not in meta["columns"]:  # other tools use such names for files of their own
                meta["unread"][name] = Problem(f"it has no list of texts: {faults[0].text.rstrip('.')}", "unsupported")
    numbered = {}
    for key in meta["columns"].keys() - {"task_index"}:
        name = list_name(key, meta["columns"])
        # An annotation that goes past the end of the list is a number of another kind.
        is_task = (
            name == TASK and meta["tasks"] and all(one.highest.get(key, 0) <= meta["tasks"][-1][0] for one in used)
        )
        if is_task or name in lists:
            numbered[key] = name
    return lists, dict(sorted(numbered.items()))


def _index_column(
    key: str, info: Info, used: list[_Table], placement: _Placement, missing: list[Problem]
) -> dict[str, Any]:
    """Describe a column's field. If it makes none, the error's text is a clause that says why."""
    first = next((held for table in used if (held := table.stored.get(key))), None)
    if first is None:
        raise DamageError("its values are neither numbers, text nor images")
    holders = [table for table in used if _family(table.stored.get(key)) == _family(first)]
    feature = info.features.get(key, _UNDECLARED)
    if first == "encoded":
        if empty := sum(len(table.empty_images[key]) for table in holders):
            example = next(table.file.path for table in holders if table.empty_images[key])
            text = f"{key!r} has {counted(empty, 'empty frame')}, the first in {example}."
            missing.append(Problem(text, parts=_empty_frames(key, placement)))
        field = _image_field(key, feature, holders)
    elif any(key in table.with_messages for table in holders):
        field = TEXT_FIELD
    else:
        field = _array_field(key, feature, holders)
        if len({table.stored[key] for table in holders}) > 1:
            stored = {
                str(number): (table.file.path, np.dtype(table.stored[key]))
                for number, table in placement.tables.items()
                if _family(table.stored.get(key)) == "number"
            }
            placement.notes += mixed_types(key, stored, field.dtype)
    limits.require_step_size("it", field.shape, field.dtype.itemsize)
    lacking = [number for number, table in placement.tables.items() if _family(table.stored.get(key)) != _family(first)]
    if lacking:
        text = f"The data files of {episode_list(lacking)} have no column {key!r} like that of the others."
        missing.append(Problem(text, parts=[]))
    return {
        "field": [field.shape, field.dtype.name, field.kind, feature.names_for(field.shape)],
        "lacking": sorted({placement.rows[number].file for number in lacking}),
        "has_nulls": any(key in table.with_nulls for table in holders),
        "is_encoded": first == "encoded",
    }


def _empty_frames(key: str, placement: _Placement) -> Iterator[Problem]:
    for number, (_, first, length) in placement.rows.items():
        path, rows = placement.tables[number].file.path, placement.tables[number].empty_images.get(key, [])
        if own := rows[bisect_left(rows, first) : bisect_left(rows, first + length)]:
            text, step = f"{path} has {counted(len(own), 'empty frame')}.", own[0] - first
            yield Problem(text, "empty-frame", file=path, episode=number, field=key, step=step, frames=len(own))


def _family(stored: str | None) -> str | None:
    return stored if stored in (None, "encoded", TEXT.name) else "number"


def _array_field(key: str, feature: Feature, holders: list[_Table]) -> Field:
    """Make a field whose dtype holds that of every file. If files differ in shape, the declared one wins."""
    dtype = np.result_type(*{str(table.stored[key]) for table in holders})
    if feature.shape[:1] == (0,):  # declared as null, as BEHAVIOR-1K does for a width that depends on the task
        _require_one_width(key, holders)
    shapes: list[tuple[int, ...]] = []
    for table in holders[:_TRIES]:
        with suppress(DamageError), tables.parquet(table.file) as opened:  # its episodes say so when they are read
            shape = next((s for s in map(tables.step_shape, tables.batches(opened, key)) if s is not None), None)
            shapes += [] if shape is None else [shape]
        if feature.shape in shapes or () in shapes:
            break
    shape = feature.shape if feature.shape in shapes or not shapes else shapes[0]
    if dtype != TEXT and (feature.is_depth or feature.unit) and len(shape) > 1 and shape[2:] in ((), (1,)):
        return Field(shape, dtype, "depth")
    return Field(shape, dtype, "text" if dtype == TEXT else array_kind(key, shape, dtype))


def _require_one_width(key: str, holders: list[_Table]) -> None:
    widths: set[int] = set()
    for table in holders:
        with suppress(DamageError), tables.parquet(table.file) as opened:
            widths |= tables.row_lengths(tables.whole_column(opened, key))
        if len(widths) > 1:
            text = f"it has no fixed width: some steps have {min(widths)} values, and others {max(widths)}"
            raise DamageError(text, "uneven-field")


def _image_field(key: str, feature: Feature, holders: list[_Table]) -> Field:
    kind = "depth" if feature.is_depth else picture_kind(key)
    for table in [table for table in holders if table.image_bytes[key]][:_TRIES]:
        with tables.parquet(table.file) as opened:
            frames = (data for batch in tables.batches(opened, key) for data in tables.encoded_rows(batch) if data)
            for data in islice(frames, _TRIES):
                with suppress(DamageError):
                    frame = decode_image(data, table.file.path)
                    return Field(frame.shape, frame.dtype, kind)
    if feature.dtype != "image":
        raise DamageError("it holds bytes that are not images")
    return Field((*feature.frame_size, 3), np.dtype(np.uint8), kind)


def _index_camera(
    key: str, info: Info, files: DatasetFiles, placement: _Placement, cache: Cache, missing: list[Problem]
) -> tuple[dict[str, Any], np.ndarray]:
    """Return a camera's size and gaps, and a `CLIP` for each episode. Raises DamageError if it makes no field."""
    depth = info.features[key].depth_scale
    if info.features[key].is_depth and depth is None:
        raise DamageError(_UNKNOWN_SCALE)
    videos = files.videos[key]
    positions = {file.path: position for position, file in enumerate(videos)}
    counts = map_shards(_frames_or_error, videos, f"Checking {key}")
    readable = [file for file, count in zip(videos, counts, strict=True) if not isinstance(count, Problem)]
    # If videos differ, one of the declared size decides.
    as_declared = (file for file in readable if declared_size(file) == info.features[key].frame_size)
    size = _frame_size(chain(as_declared, readable), depth)
    clips = np.zeros(len(placement.rows), CLIP)
    gaps: dict[int, Gap] = {}
    for episode, (number, rows) in enumerate(placement.rows.items()):
        clip = placement.declared[number].clips.get(key)
        if clip is None:
            gaps[episode] = Gap(0, _NO_PLACE)
        elif clip.path not in positions:
            gaps[episode] = Gap(0, missing_file(clip.path))
        elif isinstance(count := counts[positions[clip.path]], Problem):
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
    """Find the episodes that claim a frame that another does. Those that `are_copies` may have the very same span."""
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


def _are_copies(files: DatasetFiles, places: list[_Rows], *episodes: int) -> bool:
    """Whether two episodes hold the same numbers, as when one is repeated to give it more weight or another task."""
    held = []
    for file, first, length in (places[episode] for episode in episodes):
        with suppress(DamageError), tables.parquet(files.data[file]) as opened:
            keys = [key for key in opened.schema_arrow.names if key.startswith(("action", "observation"))]
            held += [opened.read(keys, use_threads=False).slice(first, length)] if keys else []
    return len(held) == 2 and held[0].equals(held[1])


def _frames_or_error(file: SourceFile) -> int | Problem | None:
    try:
        file.require_content()
        return declared_frames(file)
    except DamageError as error:
        return error.problem.replace(file=file.path)


def _frame_size(videos: Iterable[SourceFile], depth: DepthScale | None) -> tuple[int, int] | None:
    for file in videos:
        try:
            size, pixel_format = probe_video(file)
        except DamageError:  # reading it says so
            continue
        if holds_depth(pixel_format) if depth is None else not depth.fits(pixel_format):
            raise DamageError(_UNKNOWN_SCALE)
        return size
    return None


def _shortfall(file: SourceFile, clip: Clip, rows: _Rows, fps: float, files: DatasetFiles, cache: Cache) -> Gap | None:
    """Find the rows that have no frame from the packet index, where the header leaves doubt. No pixel is decoded."""
    try:
        video = VideoIndex.of(file, cache)
    except DamageError as error:
        return Gap(0, error.problem)
    frames = ClipFrames(video.frame_times, clip.start, clip.stop, fps)
    if frames.count == rows.length:
        return None
    is_matched = frames.at(_timestamps(files.data[rows.file], rows, fps)) >= 0
    if is_matched.all():
        return None
    reason = f"{file.path} holds {counted(frames.count, 'frame')} for the episode's {counted(rows.length, 'row')}."
    if clip.start:
        reason += f" The episode starts at {clip.start:g} s, and the video is {video.duration:g} s long."
    problem = Problem(reason, "short-video", file=file.path, expected=rows.length, found=frames.count)
    problem = problem.replace(step=is_matched.argmin(), start=clip.start, video_seconds=video.duration)
    return Gap(int(np.flatnonzero(is_matched).max(initial=-1)) + 1, problem)


def _timestamps(file: SourceFile, rows: _Rows, fps: float) -> np.ndarray:
    with suppress(DamageError, KeyError), tables.parquet(file) as opened:
        column = tables.whole_column(opened, "timestamp").slice(rows.first, rows.length)
        return np.asarray(tables.to_numpy(column, _NUMBER, file.path))
    return np.arange(rows.length) / fps
