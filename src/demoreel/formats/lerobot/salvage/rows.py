"""Find the episodes and the tasks in a dataset's tables, whether or not those have footers and are listed."""

import io
import math
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from demoreel.dataset.column import runs
from demoreel.dataset.field import TEXT_FIELD, Field
from demoreel.errors import DamageError, Problem
from demoreel.formats.lerobot import tables
from demoreel.formats.lerobot.metadata import DatasetFiles, DeclaredEpisode, Info, declared_tasks
from demoreel.formats.lerobot.salvage.footers import with_footer
from demoreel.formats.lerobot.tables import FooterlessFile
from demoreel.formats.lerobot.texts import MEMBERS
from demoreel.formats.lerobot.writer.features import Feature
from demoreel.formats.lerobot.writer.steps import TableWriter
from demoreel.storage.decoding import as_numbers
from demoreel.storage.documents import read_json, read_json_lines
from demoreel.storage.files import SourceFile

_COUNTERS = {"frame_index": 1, "episode_index": 0, "index": 1}  # and by how much each grows in a step
_NUMBER = Field((), np.dtype(np.float64))
_ROUNDING = 1e-4  # of stored statistics, as a share of a value
_Ranges = Mapping[str, Any]  # for each feature its statistics, of which "min" and "max" are used


@dataclass(frozen=True)
class StoredEpisode:
    """An episode's rows in a data file."""

    number: int
    file: SourceFile
    first_row: int
    length: int
    first_index: int | None  # the number of steps that were recorded before it, in any run
    task_numbers: frozenset[int]
    is_saved: bool = False  # the recorder got to the end of saving it, so no later take has its number
    follows_interruption: bool = False  # the run before its own ended while it saved an episode


def with_footers(info: Info, files: DatasetFiles) -> DatasetFiles:
    """Return the files, with a footer made for each table that has none and has rows that can be proved."""
    schemas = [*_schema_of_any(files.data), *_declared_schema(info)]
    widths = {key: None if key in MEMBERS else math.prod(one.shape) for key, one in info.features.items()}
    widths |= {key: 1 for key, one in info.features.items() if one.dtype == "image"}

    def mended_steps(file: SourceFile) -> FooterlessFile | None:
        by_order: dict[tuple[str, ...], FooterlessFile] = {}
        for schema in (schema for schema in schemas if tuple(schema.names) not in by_order):
            mended = with_footer(file, schema, widths, are_steps)
            if mended and not _has_swapped_columns(info, files, mended):
                by_order[tuple(schema.names)] = mended
        return next(iter(by_order.values())) if len(by_order) == 1 else None  # two orders that fit prove neither

    return replace(
        files,
        data=[(has_no_footer(file) and mended_steps(file)) or file for file in files.data],
        episode_lists=[(has_no_footer(file) and _mended_list(info, file)) or file for file in files.episode_lists],
        task_lists=[(has_no_footer(file) and _mended_tasks(file)) or file for file in files.task_lists],
    )


def has_no_footer(file: SourceFile) -> bool:
    with suppress(DamageError), tables.parquet(file):
        return False
    return file.path.lower().endswith(".parquet")


def _schema_of_any(files: list[SourceFile]) -> list[Any]:
    for file in files:
        with suppress(DamageError), tables.parquet(file) as opened:
            schema = opened.schema_arrow.remove_metadata()
            return [] if any(map(tables.holds_messages, schema)) else [schema]  # whose types differ from file to file
    return []


def _declared_schema(info: Info) -> list[Any]:
    """Return the columns that LeRobot writes for these features, unless one is of a type that it does not know."""
    features, empty = [], io.BytesIO()
    for key, declared in info.features.items():
        if key in MEMBERS or declared.dtype in ("image", "string"):
            storage: Any = "messages" if key in MEMBERS else "image" if declared.dtype == "image" else "values"
            features.append(Feature(key, key, TEXT_FIELD, storage))
        elif declared.dtype in tables.NUMBER_NAMES and all(declared.shape):
            shape = () if declared.shape == (1,) else declared.shape
            features.append(Feature(key, key, Field(shape, np.dtype(declared.dtype))))
        elif declared.dtype != "video":
            return []
    if not features:
        return []
    with closing(TableWriter(empty, features)):
        pass
    return [pq.read_schema(empty).remove_metadata()]


def numbers_of(table: Any, key: str) -> np.ndarray:
    column = table.column(key).combine_chunks()
    shape = tables.step_shape(column) or ()
    return np.asarray(tables.to_numpy(column, replace(_NUMBER, shape=() if shape == (1,) else shape), key))


def are_steps(table: Any) -> bool:
    """Tell whether the columns that count steps count them, which no other column would in their place."""
    keys = [key for key in _COUNTERS if key in table.column_names]
    if "episode_index" not in keys or len(keys) < 2 or any(column.null_count for column in table.columns):
        return False
    follows = np.diff(numbers_of(table, "episode_index")) == 0
    return all((np.diff(numbers_of(table, key))[follows] == _COUNTERS[key]).all() for key in keys)


def _has_swapped_columns(info: Info, files: DatasetFiles, file: FooterlessFile) -> bool:
    """Tell whether the stored statistics show that two columns that look alike, as state and action do, are swapped."""
    with tables.parquet(file) as opened:
        keys = [one.name for one in opened.schema_arrow if tables.storage_of(one.type) in tables.NUMBER_NAMES]
        table = opened.read_row_group(0, keys, use_threads=False)
    numbers = numbers_of(table, "episode_index")
    table, ranges = table.slice(*next(runs(numbers))), _ranges_of(info, files, int(numbers[0]))
    extremes = {}
    for key in (key for key in keys if key in ranges and key not in _COUNTERS):
        with suppress(DamageError):
            values = numbers_of(table, key)
            extremes[key] = np.array([values.min(0), values.max(0)]).reshape(2, -1)

    def fits(column: str, key: str) -> bool:
        with suppress(KeyError, TypeError, ValueError):
            least, most = (as_numbers(ranges[key][name], name).reshape(-1) for name in ("min", "max"))
            slack = _ROUNDING * np.maximum(abs(least), abs(most))
            return bool(((least - slack <= extremes[column]) & (extremes[column] <= most + slack)).all())
        return False

    alike = [(a, b) for a, b in combinations(extremes, 2) if extremes[a].shape == extremes[b].shape]
    return any(fits(a, b) and fits(b, a) and not (fits(a, a) and fits(b, b)) for a, b in alike)


def _ranges_of(info: Info, files: DatasetFiles, episode: int) -> _Ranges:
    """Return the statistics of the episode, or else those of the dataset if they take it in."""
    with suppress(DamageError, KeyError, TypeError):
        for line in read_json_lines(info.root / "meta" / "episodes_stats.jsonl") if info.version == "v2.1" else ():
            if line["episode_index"] == episode:
                return dict(line["stats"])
    for file in [] if info.file_per_episode else files.episode_lists:
        with suppress(DamageError, KeyError), tables.parquet(file) as opened:
            names = [name for name in opened.schema_arrow.names if name.endswith(("/min", "/max", "episode_index"))]
            for row in opened.read(names, use_threads=False).to_pylist():
                if row["episode_index"] == episode:
                    return {key: {n: row.get(f"stats/{key}/{n}") for n in ("min", "max")} for key in info.features}
    with suppress(DamageError):
        return read_json(info.root / "meta" / "stats.json") if episode < info.total_episodes else {}
    return {}


def _mended_list(info: Info, file: SourceFile) -> FooterlessFile | None:
    """Read the columns with which LeRobot begins a list of episodes. Their statistics follow, and are not needed."""
    counts = ["length", "data/chunk_index", "data/file_index", "dataset_from_index", "dataset_to_index"]
    columns = [("episode_index", pa.int64()), ("tasks", pa.list_(pa.string())), *((key, pa.int64()) for key in counts)]
    places = {"chunk_index": pa.int64(), "file_index": pa.int64(), "from_timestamp": pa.float64()}
    places["to_timestamp"] = pa.float64()
    clips = [(f"videos/{key}/{name}", kind) for key in info.video_paths for name, kind in places.items()]

    def are_episodes(table: Any) -> bool:
        number = partial(numbers_of, table)
        spans = number("dataset_to_index") - number("dataset_from_index")
        return bool((spans == number("length")).all() and spans.all() and (np.diff(number("episode_index")) > 0).all())

    schemas = (pa.schema(columns + clips), pa.schema(columns))  # the second is that of batched encoding
    return next(filter(None, (with_footer(file, one, {"tasks": None}, are_episodes, True) for one in schemas)), None)


def _mended_tasks(file: SourceFile) -> FooterlessFile | None:
    schema = pa.schema([("task_index", pa.int64()), ("task", pa.string())])
    return with_footer(file, schema, {}, lambda table: bool((np.diff(numbers_of(table, "task_index")) == 1).all()))


def stored_episodes(
    info: Info, files: DatasetFiles, declared: Mapping[int, DeclaredEpisode], can_resume: bool, lost: list[Problem]
) -> list[StoredEpisode]:
    """List the episodes in the order of their files. A number can come twice, after a recording was resumed."""
    found: list[StoredEpisode] = []
    for file in sorted(files.data, key=lambda file: place_of(info.data_path.numbers(file))):
        try:
            own = list(_episodes_in(info, file))
        except DamageError as error:
            text = f"{file.path} has no footer, and no rows of it can be proved."
            lost.append(
                error.problem.replace(file=file.path, text=text if error.problem.code == "cut-off-file" else str(error))
            )
            continue
        for episode in own:
            is_saved = episode.number < info.total_episodes or episode.number in declared or episode is not own[-1]
            if follows := bool(found) and episode is own[0] and _is_replaced(found[-1], episode, declared, can_resume):
                text = f"An interrupted take of episode {found[-1].number} was recorded anew. Its rows are left out."
                lost.append(Problem(text, "wrong-rows"))
                found.pop()
            found.append(replace(episode, is_saved=is_saved, follows_interruption=follows))
    return found


def _is_replaced(
    last: StoredEpisode, following: StoredEpisode, declared: Mapping[int, DeclaredEpisode], can_resume: bool
) -> bool:
    """After Ctrl-C in mid-save, a finished table ends with rows that no list has. The next run reuses their number."""
    previous, listed = (getattr(declared.get(number), "data_path", None) for number in (last.number - 1, last.number))
    is_unlisted = previous == last.file.path != listed
    return is_unlisted and (following.number == last.number or (can_resume and listed is None))


def place_of(numbers: Mapping[str, int]) -> tuple[int, int]:
    return numbers.get("chunk", 0), numbers["file"]


def _episodes_in(info: Info, file: SourceFile) -> Iterator[StoredEpisode]:
    with tables.parquet(file) as opened:
        keys = [key for key in ("episode_index", "index", "task_index") if key in opened.schema_arrow.names]
        keys = [key for key in keys if tables.storage_of(opened.schema_arrow.field(key).type) in tables.NUMBER_NAMES]
        table, rows = opened.read(keys, use_threads=False), opened.metadata.num_rows
    columns = {key: numbers_of(table, key) for key in keys}
    columns = {key: own.astype(np.int64) for key, own in columns.items() if ((own >= 0) & (own < 2**53)).all()}
    if info.file_per_episode:
        columns["episode_index"] = np.full(rows, info.data_path.numbers(file)["file"])
    if (numbers := columns.get("episode_index")) is None:
        raise DamageError(f"{file.path} has no episode_index column of numbers to tell its episodes apart.")
    for start, stop in runs(numbers):
        first = columns["index"].item(start) if "index" in columns else None
        tasks = frozenset(columns.get("task_index", numbers[:0])[start:stop].tolist())
        yield StoredEpisode(numbers.item(start), file, start, stop - start, first, tasks)


def known_tasks(
    info: Info, files: DatasetFiles, declared: Mapping[int, DeclaredEpisode], episodes: list[StoredEpisode]
) -> dict[int, str]:
    """Return the text of each task_index. One that the list lacks is shown by an episode that has no other task."""
    shown: dict[int, set[str]] = {}
    for episode in (one for one in episodes if one.number in declared and len(one.task_numbers) == 1):
        shown.setdefault(min(episode.task_numbers), set()).update(declared[episode.number].tasks)
    return {number: min(texts) for number, texts in shown.items() if len(texts) == 1} | declared_tasks(info, files, [])
