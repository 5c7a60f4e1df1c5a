"""Put a LeRobot dataset's episodes and columns together from its index, which only a first open has to build.

A large remote dataset can also be listed from meta/ alone, and a few of its episodes read without the others' files.
"""

import copy
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from demoreel.dataset.column import Column, Gap, starts_of
from demoreel.dataset.field import PERSISTENT, SUBTASK, TASK, TEXT_FIELD, Field, picture_kind
from demoreel.dataset.numbered_texts import text_key
from demoreel.dataset.small_columns import SmallColumns, is_small
from demoreel.dataset.source import SMALLEST_FILE_BYTES, Catalog, Source
from demoreel.errors import UNREADABLE, Problem
from demoreel.formats.conventions import add_column
from demoreel.formats.lerobot.columns import ArrayColumn, ImageColumn, Tables, modality_slices
from demoreel.formats.lerobot.episode_meta import from_columns
from demoreel.formats.lerobot.metadata import (
    DatasetFiles,
    DeclaredEpisode,
    Info,
    declared_episodes,
    parse_episode,
    read_info,
)
from demoreel.formats.lerobot.texts import NO_TEXT, IndexedTexts, active_subtasks, listed_tasks
from demoreel.formats.saved_meaning import FILE, with_meaning_file
from demoreel.formats.video import CLIP, Camera, VideoColumn
from demoreel.media.video_depth import DepthScale
from demoreel.runtime.threads import Once, map_threads
from demoreel.storage.cache import Cache, Draft, Entry
from demoreel.storage.files import SourceFile, as_spelled, is_named
from demoreel.storage.locations import Location, scandir

COSTLY_FILES, COSTLY_BYTES = 32, 32 << 20
_INDEX_NAME = "lerobot"  # its name in the cache


def read_dataset(root: Location) -> Source:
    info = read_info(root)
    return source_of(info, DatasetFiles.of(info))


def source_of(
    info: Info, files: DatasetFiles, only: dict[int, DeclaredEpisode] | None = None, name: object = _INDEX_NAME
) -> Source:
    """Make the source of all episodes, or of those in `only`, whose index needs its own `name` in the cache."""
    root, cache = info.root, Cache(info.root)
    tables_version, videos_version = files.versions()
    small = SmallColumns(cache, name, (name, tables_version))
    version, modality = (small.depends_on, videos_version), as_spelled(root / "meta" / "modality.json")

    def build() -> Draft:
        from demoreel.formats.lerobot.indexing import build_index

        return build_index(info, files, cache, only)

    found = cache.load(name, version, build)
    numbers, rows = found.arrays["numbers"], found.arrays["rows"]
    missing, unread = found.meta["missing"], found.meta["unread"]
    tables = Tables(files.data, rows, starts_of(rows[:, 2]), cache)

    units = {key: feature.unit for key, feature in info.features.items()}
    stored = found.meta["columns"]
    columns = {key: _table_column(key, stored[key], units.get(key), tables, small) for key in stored}
    timestamps = _one_number(columns, "timestamp")
    for key, video in found.meta["cameras"].items():
        depth, clips = info.features[key].depth_scale, found.arrays[f"clips/{key}"]
        field = _video_field(key, video["size"], depth)
        camera = Camera(files.videos[key], clips, info.fps, timestamps, cache, only is not None, depth)
        columns[key] = VideoColumn(field, tables.starts, {at: Gap(*gap) for at, gap in video["gaps"]}, camera)
    columns = {key: columns[key] for key in {**info.features, **columns} if key in columns}
    modalities = [SourceFile.at(modality)] if modality.is_file() else []
    if len(numbers):
        try:
            slices, unfit = modality_slices(modality, columns) if modalities else ({}, {})
            columns, unread = columns | slices, unread | unfit
        except UNREADABLE as error:
            missing.append(error.problem)
        _add_task(columns, found, files, tables.starts)
        _add_numbered_texts(columns, found, files)
        _add_subtask(columns, timestamps, small)
    declared = Once(lambda: {n: episode.record for n, episode in (only or declared_episodes(info, files, [])).items()})
    source = Source(
        "lerobot",
        root,
        ids=list(map(str, numbers.tolist())),
        lengths=rows[:, 2].copy(),
        columns=columns,
        meta=lambda episode: from_columns(copy.deepcopy(declared().get(numbers.item(episode), {})), info.episodes_path),
        variant=info.version,
        fps=info.fps,
        time_key=None if timestamps is None else "timestamp",
        splits=_split_members(info, numbers),
        missing=missing,
        notes=found.meta["notes"],
        unread=unread,
        file_of=lambda episode: files.data[rows[episode, 0]].path,
        version=(version, modalities),
        files=lambda: [*files.every(), *modalities],
    )
    return with_meaning_file(source, root / "meta" / FILE, info.total_episodes)


def _split_members(info: Info, numbers: np.ndarray) -> dict[str, np.ndarray]:
    """Find each split's episodes. A lone split of all episodes holds them even if numbers skip, as BEHAVIOR-1K's do."""
    if list(info.splits.values()) == [range(info.total_episodes)] and len(numbers) <= info.total_episodes:
        return {name: np.arange(len(numbers)) for name in info.splits}
    return {name: np.arange(*numbers.searchsorted((span.start, span.stop))) for name, span in info.splits.items()}


def _video_field(key: str, size: list[int], depth: DepthScale | None) -> Field:
    if depth is None:
        return Field((*size, 3), np.dtype(np.uint8), picture_kind(key))
    return Field((*size, 1), depth.dtype, "depth", unit=depth.unit)


def _table_column(key: str, found: dict[str, Any], unit: str | None, tables: Tables, small: SmallColumns) -> Column:
    shape, dtype, kind, names = found["field"]
    field = Field(tuple(shape), np.dtype(dtype), kind, names and tuple(names), unit)
    gaps = {}
    for episode in np.flatnonzero(np.isin(tables.rows[:, 0], found["lacking"])).tolist():
        path = tables.files[tables.rows[episode, 0]].path
        text = f"{path} has no column {key!r} like the other files'."
        gaps[episode] = Gap(0, Problem(text, "missing-field", file=path))
    if found["is_encoded"]:
        return ImageColumn(key, field, tables, gaps)
    if is_small(field):
        return small.make(key, field, tables.starts, partial(tables.episodes, key, field, gaps), gaps)
    return ArrayColumn(key, field, tables, gaps, found["has_nulls"])


def _one_number(columns: dict[str, Column], key: str) -> Column | None:
    column = columns.get(key)
    return column if column and column.field.kind == "numeric" and math.prod(column.field.shape) == 1 else None


def _add_task(columns: dict[str, Column], found: Entry, files: DatasetFiles, starts: np.ndarray) -> None:
    task_index = _one_number(columns, "task_index")
    if task_index and found.meta["tasks"]:
        add_column(columns, TASK, IndexedTexts(task_index, found.meta["tasks"], TASK, files.task_lists[0].path))
    elif TASK not in columns and "episode_tasks" in found.meta:
        columns[TASK] = listed_tasks(found.meta["episode_tasks"], starts, is_indexed=task_index is not None)


def _add_numbered_texts(columns: dict[str, Column], found: Entry, files: DatasetFiles) -> None:
    """Give each column such as subtask_index a field with its texts, unless a stored column has that key."""
    for key, name in found.meta["numbered"].items():
        if (text := text_key(key, columns[key].field)) and text not in columns:
            file = files.task_lists[0] if name == TASK else files.text_lists[name]
            texts = found.meta["tasks"] if name == TASK else found.meta["lists"][name]
            columns[text] = IndexedTexts(columns[key], [(NO_TEXT, ""), *texts], name, file.path)


def _add_subtask(columns: dict[str, Column], timestamps: Column | None, small: SmallColumns) -> None:
    messages = columns.get(PERSISTENT)
    if messages and messages.field == TEXT_FIELD and timestamps and SUBTASK not in columns:
        subtasks = partial(active_subtasks, messages, timestamps)
        columns[SUBTASK] = small.make(SUBTASK, TEXT_FIELD, messages.starts, subtasks)


def read_catalog(root: Location, always: bool) -> Catalog | None:
    """List the episodes that meta/ declares.

    Unless `always`, the result is None if indexing is cheap or done, or if anything looks amiss, which an open must
    report.
    """
    if not always and Cache(root).has(_INDEX_NAME):
        return None
    info, faults = read_info(root), list[Problem]()
    listed = DatasetFiles.of_metadata(info)
    cameras = {key: template.as_written() for key, template in info.video_paths.items()}
    as_written = replace(info, data_path=info.data_path.as_written(), video_paths=cameras)
    declared = dict(sorted(declared_episodes(as_written, listed, faults).items()))
    lengths = [episode.length or 0 for episode in declared.values()]
    tables = {episode.data_path for episode in declared.values()}
    videos = {clip.path for episode in declared.values() for clip in episode.clips.values()}
    sharing = {number for key in info.video_paths for number in _overlapping_episodes(declared, key, info.fps)}
    is_sound = not faults and not sharing and all(lengths) and len(declared) == info.total_episodes
    if not always and not (is_sound and _is_whole_and_costly(tables | videos)):
        return None

    def read(ids: Sequence[str]) -> Source | None:
        if not sharing.isdisjoint(map(int, ids)):
            return None
        chosen = {number: parse_episode(info, number, declared[number].record) for number in map(int, ids)}
        files = replace(
            listed,
            data=_present(episode.data_path for episode in chosen.values()),
            videos={
                key: _present(episode.clips[key].path for episode in chosen.values() if key in episode.clips)
                for key in info.video_paths
            },
        )
        source = source_of(info, files, chosen, (_INDEX_NAME, list(chosen)))
        # Rows that are not where they are declared may be in any other file.
        is_as_declared = source.ids == list(ids) and source.lengths.tolist() == [one.length for one in chosen.values()]
        paths = map(source.file_of, range(len(ids))) if is_as_declared and source.file_of else ()
        return source if list(paths) == [episode.data_path for episode in chosen.values()] else None

    return Catalog(
        "lerobot",
        root,
        ids=list(map(str, declared)),
        splits=_split_members(info, np.array(list(declared), np.int64)),
        read=read,
        lengths=np.array(lengths, np.int64),
        tasks=[episode.tasks[0] if episode.tasks else "" for episode in declared.values()],
        variant=info.version,
        fps=info.fps,
    )


def _overlapping_episodes(declared: dict[int, DeclaredEpisode], camera: str, fps: float) -> list[int]:
    """Find the episodes that claim another's frames, which a look at only one of them would not show."""
    from demoreel.formats.lerobot.indexing import overlapping_clips

    files: dict[str, int] = {}
    numbers = [number for number, episode in declared.items() if camera in episode.clips]
    clips = (declared[number].clips[camera] for number in numbers)
    places = np.array([(files.setdefault(clip.path, len(files)), clip.start, clip.stop) for clip in clips], CLIP)
    return [numbers[at] for at in overlapping_clips(places, [declared[n].length or 0 for n in numbers], fps)]


def _is_whole_and_costly(paths: set[str]) -> bool:
    """Whether all these files are there and would be slow to index, by the listings of their folders alone."""
    folders = sorted({path.rpartition("/")[0] for path in paths})
    listed = {path: size for sizes in map_threads(_sizes_in, folders, "Listing files") for path, size in sizes.items()}
    sizes = [listed.get(path, 0) for path in paths]
    return min(sizes, default=0) >= SMALLEST_FILE_BYTES and (len(sizes) > COSTLY_FILES or sum(sizes) > COSTLY_BYTES)


def _sizes_in(folder: str) -> dict[str, int]:
    with suppress(OSError), scandir(folder) as entries:
        return {entry.path: entry.stat().st_size for entry in entries}
    return {}


def _present(paths: Iterable[str]) -> list[SourceFile]:
    return [SourceFile.at(path) for path in sorted(set(paths)) if is_named(path)]
