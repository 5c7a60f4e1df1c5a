"""The slow part of a first open: read the metadata, every table's footer and every video's header, for the cache."""

from bisect import bisect_left
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from demoreel.dataset.field import TASK, TEXT, TEXT_FIELD, Field, array_kind, picture_kind
from demoreel.dataset.mixed_types import mixed_types
from demoreel.errors import DataError, Problem, counted, facts_of
from demoreel.formats.lerobot import tables
from demoreel.formats.lerobot.files import DatasetFiles
from demoreel.formats.lerobot.info import Feature, Info
from demoreel.formats.lerobot.metadata import Declared, declared_episodes, declared_tasks, declared_texts
from demoreel.formats.lerobot.table_scan import Placement, Table, episode_list, scan_table
from demoreel.formats.lerobot.tasks import list_name
from demoreel.formats.lerobot.video_survey import survey_camera, unreadable_videos
from demoreel.media.images import decode_image
from demoreel.runtime.executors import map_shards
from demoreel.storage import limits
from demoreel.storage.cache import Cache
from demoreel.storage.cache_file import Draft
from demoreel.storage.file_errors import raise_if_transient

_UNDECLARED = Feature("", (), (), False)
_TRIES = 8


def survey(info: Info, files: DatasetFiles, cache: Cache, only: dict[int, Declared] | None = None) -> Draft:
    """Arrays have a row per episode. `meta` describes the fields, and holds the messages for `Source`."""
    missing: list[str] = []
    declared = only or declared_episodes(info, files, missing)
    scanned = map_shards(partial(scan_table, info), files.data, "Reading tables")
    if only:  # the others are not amiss for being left out
        scanned = [
            replace(table, episodes=[found for found in table.episodes if found[0] in only]) for table in scanned
        ]
        info = replace(info, total_episodes=len(only))
    placement = Placement(info, scanned, declared)
    missing += placement.missing
    rows = np.array(list(placement.rows.values()), np.int64).reshape(-1, 3)
    arrays = {"numbers": np.array(list(placement.rows), np.int64), "rows": rows}
    meta: dict[str, Any] = {"missing": missing, "notes": placement.notes, "unread": {}, "columns": {}, "cameras": {}}
    if not len(rows):
        missing += unreadable_videos(files)
        return Draft(meta, arrays)

    used = [scanned[position] for position in np.unique(rows[:, 0])]
    stored_keys = dict.fromkeys(key for table in used for key in table.stored)
    for key in {**info.features, **stored_keys}:
        try:
            if key in info.video_paths:
                meta["cameras"][key], arrays[f"clips/{key}"] = survey_camera(
                    key, info, files, placement, cache, missing
                )
            elif key in stored_keys:
                meta["columns"][key] = _survey_column(key, info, scanned, used, placement, missing)
            else:
                missing.append(
                    Problem(
                        f"info.json declares {key!r}, and no data file has that column.",
                        "missing-field",
                        file=files.info.path,
                        field=key,
                    )
                )
                raise DataError("no data file has that column")
        except DataError as error:
            meta["unread"][key] = Problem(str(raise_if_transient(error)).rstrip("."), **facts_of(error))
    has_task_index = "task_index" in meta["columns"]
    meta["tasks"] = sorted(declared_tasks(info, files, missing).items()) if has_task_index else []
    meta["lists"], meta["numbered"] = _numbered_texts(meta, files, used, missing)
    if not meta["tasks"]:
        meta["episode_tasks"] = [placement.declared[number].tasks for number in placement.rows]
    return Draft(meta, arrays)


def _numbered_texts(
    meta: dict[str, Any], files: DatasetFiles, used: list[Table], missing: list[str]
) -> tuple[dict[str, Any], dict[str, str]]:
    """The lists of texts besides that of tasks, by name, and for each column that points into a list, its name."""
    lists = {}
    for name, file in files.text_lists.items():
        if f"{name}_index" in meta["columns"]:
            faults: list[str] = []
            if (texts := declared_texts(file, name, faults)) or not faults:
                lists[name] = sorted(texts.items())
                missing += faults
            elif name not in meta["columns"]:  # other tools use such names for files of their own
                meta["unread"][name] = Problem(f"it has no list of texts: {faults[0].rstrip('.')}", "unsupported")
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


def _survey_column(
    key: str, info: Info, scanned: list[Table], used: list[Table], placement: Placement, missing: list[str]
) -> dict[str, Any]:
    """Raises DataError, with a clause that says why, if the column makes no field."""
    first = next((held for table in used if (held := table.stored.get(key))), None)
    if first is None:
        raise DataError("its values are neither numbers, text nor images")
    holders = [table for table in used if _family(table.stored.get(key)) == _family(first)]
    feature = info.features.get(key, _UNDECLARED)
    if first == "encoded":
        if empty := sum(len(table.empty_images[key]) for table in holders):
            example = next(table.file.path for table in holders if table.empty_images[key])
            missing.append(
                Problem(
                    f"{key!r} has {counted(empty, 'empty frame')}, the first in {example}.",
                    parts=_empty_frames(key, scanned, placement),
                )
            )
        field = _image_field(key, feature, holders)
    elif any(key in table.with_messages for table in holders):
        field = TEXT_FIELD
    else:
        field = _array_field(key, feature, holders)
        if len({table.stored[key] for table in holders}) > 1:
            placement.notes += mixed_types(key, _stored_types(key, scanned, placement), field.dtype)
    limits.require_step_size("it", field.shape, field.dtype.itemsize)
    paths = {table.file.path for table in holders}
    lacking = [number for number, rows in placement.rows.items() if scanned[rows.file].file.path not in paths]
    if lacking:
        missing.append(
            Problem(
                f"The data files of {episode_list(lacking)} have no column {key!r} like that of the others.", parts=[]
            )
        )
    return {
        "field": [field.shape, field.dtype.name, field.kind, feature.names_for(field.shape)],
        "lacking": sorted({placement.rows[number].file for number in lacking}),
        "has_nulls": any(key in table.with_nulls for table in holders),
        "is_encoded": first == "encoded",
    }


def _empty_frames(key: str, scanned: list[Table], placement: Placement) -> list[Problem]:
    found = []
    for number, (file, first, length) in placement.rows.items():
        path, rows = scanned[file].file.path, scanned[file].empty_images.get(key, [])
        if own := rows[bisect_left(rows, first) : bisect_left(rows, first + length)]:
            text = f"{path} has {counted(len(own), 'empty frame')}."
            place: dict[str, Any] = {"file": path, "episode": number, "field": key, "step": own[0] - first}
            found.append(Problem(text, "empty-frame", **place, frames=len(own)))
    return found


def _stored_types(key: str, scanned: list[Table], placement: Placement) -> dict[str, tuple[str, np.dtype]]:
    of_episodes = {str(number): scanned[rows.file] for number, rows in placement.rows.items()}
    return {
        episode: (table.file.path, np.dtype(table.stored[key]))
        for episode, table in of_episodes.items()
        if _family(table.stored.get(key)) == "number"
    }


def _family(stored: str | None) -> str | None:
    return stored if stored in (None, "encoded", TEXT.name) else "number"


def _array_field(key: str, feature: Feature, holders: list[Table]) -> Field:
    """Files that differ in dtype get one that holds them all. If they differ in shape, the declared one wins."""
    dtype = np.result_type(*{str(table.stored[key]) for table in holders})
    if feature.shape[:1] == (0,):  # declared as null, as BEHAVIOR-1K does for a width that depends on the task
        _require_one_width(key, holders)
    shapes: list[tuple[int, ...]] = []
    for table in holders[:_TRIES]:
        with suppress(DataError), tables.parquet(table.file) as opened:  # its episodes say so when they are read
            shape = next((s for s in map(tables.step_shape, tables.batches(opened, key)) if s is not None), None)
            shapes += [] if shape is None else [shape]
        if feature.shape in shapes or () in shapes:
            break
    shape = feature.shape if feature.shape in shapes or not shapes else shapes[0]
    if dtype != TEXT and (feature.is_depth or feature.unit) and len(shape) > 1 and shape[2:] in ((), (1,)):
        return Field(shape, dtype, "depth")
    return Field(shape, dtype, "text" if dtype == TEXT else array_kind(key, shape, dtype))


def _require_one_width(key: str, holders: list[Table]) -> None:
    widths: set[int] = set()
    for table in holders:
        with suppress(DataError), tables.parquet(table.file) as opened:
            widths |= tables.row_lengths(tables.whole_column(opened, key))
        if len(widths) > 1:
            text = f"it has no fixed width: some steps have {min(widths)} values, and others {max(widths)}"
            raise DataError(Problem(text, "uneven-field"))


def _image_field(key: str, feature: Feature, holders: list[Table]) -> Field:
    kind = "depth" if feature.is_depth else picture_kind(key)
    for table in [table for table in holders if table.image_bytes[key]][:_TRIES]:
        with tables.parquet(table.file) as opened:
            frames = (data for batch in tables.batches(opened, key) for data in tables.encoded_rows(batch) if data)
            for data in islice(frames, _TRIES):
                with suppress(DataError):
                    frame = decode_image(data, table.file.path)
                    return Field(frame.shape, frame.dtype, kind)
    if feature.dtype != "image":
        raise DataError("it holds bytes that are not images")
    return Field((*feature.frame_size, 3), np.dtype(np.uint8), kind)
