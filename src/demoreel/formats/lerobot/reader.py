"""Put a dataset's episodes and columns together from its survey, which only a first open has to make."""

import copy
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from demoreel.dataset.column import Column, Gap, starts_of
from demoreel.dataset.field import TASK, Field, picture_kind
from demoreel.dataset.small_columns import SmallColumns, is_small
from demoreel.dataset.source import Source
from demoreel.errors import DataError, Problem
from demoreel.formats.lerobot.files import DatasetFiles
from demoreel.formats.lerobot.info import Info, read_info
from demoreel.formats.lerobot.modality import modality_slices
from demoreel.formats.lerobot.table_columns import ArrayColumn, ImageColumn, Tables
from demoreel.formats.lerobot.tasks import IndexedTasks, listed_tasks
from demoreel.formats.lerobot.video_column import Camera, VideoColumn
from demoreel.storage.cache import Cache
from demoreel.storage.cache_file import Draft, Entry
from demoreel.storage.files import SourceFile
from demoreel.storage.folders import as_spelled
from demoreel.storage.threads import Once

if TYPE_CHECKING:
    from demoreel.formats.lerobot.metadata import Declared

SURVEY = "lerobot"  # its name in the cache


def read_dataset(root: Path) -> Source:
    info = read_info(root)
    return source_of(info, DatasetFiles.of(info))


def source_of(info: Info, files: DatasetFiles, only: "dict[int, Declared] | None" = None) -> Source:
    """With `only`, of just those episodes, and `files` are theirs."""
    root, cache, name = info.root, Cache(info.root), SURVEY if only is None else (SURVEY, list(only))
    small = SmallColumns(cache, name, (name, files.tables_version()))
    version, modality = (small.depends_on, files.videos_version()), as_spelled(root / "meta" / "modality.json")
    found = cache.load(name, version, lambda: _survey(info, files, cache, only))
    numbers, rows = found.arrays["numbers"], found.arrays["rows"]
    missing, unread = found.meta["missing"], found.meta["unread"]
    tables = Tables(files.data, rows, starts_of(rows[:, 2]), cache)

    columns = {key: _table_column(key, column, tables, small) for key, column in found.meta["columns"].items()}
    timestamps = _one_number(columns, "timestamp")
    for key, video in found.meta["cameras"].items():
        field = Field((*video["size"], 3), np.dtype(np.uint8), picture_kind(key))
        camera = Camera(files.videos[key], found.arrays[f"clips/{key}"], info.fps, timestamps, cache, only is not None)
        columns[key] = VideoColumn(field, tables.starts, {at: Gap(*gap) for at, gap in video["gaps"]}, camera)
    columns = {key: columns[key] for key in {**info.features, **columns} if key in columns}
    if len(numbers):
        _add_slices(modality, columns, unread, missing)
        _add_task(columns, found, files, tables.starts)
    modalities = [SourceFile.at(modality)] if modality.is_file() else []
    return Source(
        "lerobot",
        root,
        ids=list(map(str, numbers.tolist())),
        lengths=rows[:, 2].copy(),
        columns=columns,
        meta=_episode_meta(info, files, numbers, only),
        variant=info.version,
        fps=info.fps,
        time_key=None if timestamps is None else "timestamp",
        splits=split_members(info, numbers),
        missing=missing,
        notes=found.meta["notes"],
        unread=unread,
        file_of=lambda episode: files.data[rows[episode, 0]].path,
        version=(version, modalities),
        files=lambda: [*files.every(), *modalities],
    )


def split_members(info: Info, numbers: np.ndarray) -> dict[str, np.ndarray]:
    return {name: np.arange(*numbers.searchsorted((span.start, span.stop))) for name, span in info.splits.items()}


def _survey(info: Info, files: DatasetFiles, cache: Cache, only: "dict[int, Declared] | None") -> Draft:
    from demoreel.formats.lerobot.survey import survey

    return survey(info, files, cache, only)


def _table_column(key: str, found: dict[str, Any], tables: Tables, small: SmallColumns) -> Column:
    shape, dtype, kind, names = found["field"]
    field = Field(tuple(shape), np.dtype(dtype), kind, names and tuple(names))
    gaps = {
        episode: Gap(0, _no_column(tables.files[tables.rows[episode, 0]].path, key))
        for episode in np.flatnonzero(np.isin(tables.rows[:, 0], found["lacking"])).tolist()
    }
    if found["is_encoded"]:
        return ImageColumn(key, field, tables, gaps)
    if is_small(field):
        return small.make(key, field, tables.starts, partial(tables.episodes, key, field, gaps), gaps)
    return ArrayColumn(key, field, tables, gaps, found["has_nulls"])


def _no_column(path: str, key: str) -> Problem:
    return Problem(f"{path} has no column {key!r} like the other files'.", "missing-field", file=path)


def _one_number(columns: dict[str, Column], key: str) -> Column | None:
    column = columns.get(key)
    return column if column and column.field.kind == "numeric" and math.prod(column.field.shape) == 1 else None


def _add_slices(path: Path, columns: dict[str, Column], unread: dict[str, str], missing: list[str]) -> None:
    if path.is_file():
        try:
            slices, unfit = modality_slices(path, columns)
        except DataError as error:
            missing.append(str(error))
        else:
            columns |= slices
            unread |= unfit


def _add_task(columns: dict[str, Column], found: Entry, files: DatasetFiles, starts: np.ndarray) -> None:
    task_index = _one_number(columns, "task_index")
    if task_index and found.meta["tasks"]:
        if TASK in columns:
            columns[f"stored/{TASK}"] = columns.pop(TASK)
        columns[TASK] = IndexedTasks(task_index, found.meta["tasks"], files.task_lists[0].path)
    elif TASK not in columns and "episode_tasks" in found.meta:
        columns[TASK] = listed_tasks(found.meta["episode_tasks"], starts, is_indexed=task_index is not None)


def _episode_meta(
    info: Info, files: DatasetFiles, numbers: np.ndarray, only: "dict[int, Declared] | None"
) -> Callable[[int], dict[str, Any]]:
    def load() -> dict[int, dict[str, Any]]:
        from demoreel.formats.lerobot.metadata import declared_episodes

        return {number: episode.record for number, episode in (only or declared_episodes(info, files, [])).items()}

    records = Once(load)
    return lambda episode: copy.deepcopy(records().get(numbers.item(episode), {}))
