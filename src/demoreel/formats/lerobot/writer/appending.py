"""Add episodes to a LeRobot v3.0 dataset, so that it opens whenever the process dies or the power fails.

An episode's files, and the new versions of those under meta/, are written to `.recording/staged`, and flushed to the
disk. Renaming that folder to `ready` commits the episode. Its files are then moved into place, in an order in which no
file refers to one that is not there yet. The next writer finishes a `ready` folder, and deletes a `staged` one.

Each episode has its own data file and videos, so nothing that holds recorded steps is ever written again.
"""

import errno
import math
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from demoreel.dataset.column import Column, read_values
from demoreel.dataset.source import Source
from demoreel.errors import DataError, OutputError, OutputExistsError, listing
from demoreel.formats.lerobot.episode_meta import column_types, to_columns
from demoreel.formats.lerobot.metadata import DatasetFiles, Info, declared_tasks, read_info
from demoreel.formats.lerobot.reader import read_dataset
from demoreel.formats.lerobot.writer.card import card
from demoreel.formats.lerobot.writer.features import Feature, default_encoding
from demoreel.formats.lerobot.writer.metadata import (
    CHUNK_SIZE,
    SHARED_FILES,
    EpisodeEntry,
    FileSpan,
    episode_record,
    write_json,
    write_text_table,
)
from demoreel.formats.lerobot.writer.names import TextList
from demoreel.formats.lerobot.writer.steps import Entry, is_measured, statistics_shape
from demoreel.formats.writing.credits import CARD, Credits
from demoreel.media.video_encoder import ENCODERS, Encoding, has_encoder
from demoreel.storage.documents import read_json
from demoreel.storage.outputs import move
from demoreel.transforms.statistics import MOST_DIMENSIONS, QUANTILES, arrays_of, measure

STATE = ".recording"
_LIST_PATH = "meta/episodes/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_EPISODES_IN_A_LIST = 100  # the last list is written again with each episode, so this bounds the work
_PUBLISHED_IN_ORDER = ("videos/", "data/", "meta/tasks.", "meta/episodes/", "meta/stats.", "meta/info.")
_SAMPLED_STEPS, _SAMPLED_VALUES = 1 << 15, 1 << 19  # of a feature, for its quantiles
_BLOCK_STEPS = 1 << 14
_SYSTEM_FILES = (".DS_Store", "Thumbs.db", "desktop.ini", "lost+found")
_MISCOUNTS = ("stale-total", "wrong-rows")
_MOMENTS = ("min", "max", "mean", "std")
_Place = tuple[int, int]  # the numbers of a file's chunk, and of the file in it


@contextmanager
def naming_write_errors(root: Path, advice: str = "") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, DataError):
            raise
        if isinstance(error, FileNotFoundError) and not root.exists():
            raise OutputError(
                f"{root} is gone: it was moved or deleted, or its disk was. Make a new recorder."
            ) from error
        cause = "the disk is full" if error.errno in (errno.ENOSPC, errno.EDQUOT) else error.strerror or error
        raise OutputError(
            f"{root} cannot be written: {cause}. The ended episodes are safe. {advice}".strip()
        ) from error


class GrowingDataset:
    """A folder that this process alone adds episodes to. Until it has one, `features` is empty.

    Attributes:
        features: Every feature by its name, with those that LeRobot derives.
        scratch: A folder for the files of the episode that is being recorded.
        episodes: How many the dataset has.
    """

    def __init__(self, root: Path, fps: float) -> None:
        self.root, self.fps, self.features = root, fps, dict[str, Feature]()
        self.episodes = self.steps = 0
        self.scratch, self._staged, self._ready = (root / STATE / name for name in ("scratch", "staged", "ready"))
        self._info: dict[str, Any] = {}
        self._tasks: list[str] = []
        self._stats: dict[str, Any] = {}
        self._totals: dict[str, _Totals] = {}
        self._last_places: dict[str, _Place] = {}  # by camera, and under "" that of the data files
        self._list: Any = None  # the last list of episodes, as a table
        self._list_place: _Place = (0, 0)
        self._lock = FileLock(root / STATE / "lock", thread_local=False)
        with naming_write_errors(root):
            self._require_ours()
            self._acquire()
            try:
                self.publish()
                self.clear_scratch()
                if (root / "meta/info.json").exists():
                    self._continue()
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        for folder in (self.scratch, self._staged):
            shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            Path(self._lock.lock_file).unlink()  # while it is held, so that no other recorder has just taken it
        self._lock.release()
        with suppress(OSError):
            (self.root / STATE).rmdir()

    def clear_scratch(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir()

    def task_numbers(self, tasks: Sequence[str]) -> np.ndarray:
        """Return the number that each text has, or will have once an episode with these tasks is committed."""
        return self._with_tasks(tasks).numbers(tasks)

    def commit(
        self,
        features: Mapping[str, Feature],
        tasks: Sequence[str],
        files: Mapping[str, Path],
        stats: Mapping[str, Entry],
        numbers: Mapping[str, np.ndarray],
        episode_meta: Mapping[str, Any],
    ) -> None:
        """Add an episode for good, to be shown by `publish`. If this fails, nothing has changed and it may be repeated.

        `tasks` has each step's text, and `files` each camera's video, and under "" the table. `stats` are those of each
        measured feature, and `numbers` has the values of the ones that are not pictures, in rows of that shape.
        """
        self.publish()
        shutil.rmtree(self._staged, ignore_errors=True)
        (meta := self._staged / "meta").mkdir(parents=True)
        length, texts = len(tasks), self._with_tasks(tasks).texts
        info = self._info_after(features, length, len(texts))
        places = {key: self._after(self._last_places.get(key)) for key in files}
        spans = {key: FileSpan(0, 0, length) for key in files if key}
        columns = self._meta_columns(episode_meta)
        entry = EpisodeEntry(
            self.episodes, list(dict.fromkeys(tasks)), self.steps, FileSpan(0, 0, length), spans, {**stats}, columns
        )
        episode_list, list_place = self._list_after(entry, places)
        totals = self._totals | {
            key: self._totals.get(key, _Totals()).with_steps(values, self.steps * (len(values) // length))
            for key, values in numbers.items()
        }
        overall = self._stats | {
            key: totals[key].entry(self.steps + length) if key in numbers else self._pooled(key, own, length)
            for key, own in stats.items()
        }

        self._stage_wider_lists(columns)
        (list_path := self._staged / _path(_LIST_PATH, list_place)).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(episode_list, list_path)
        if texts != self._tasks:
            write_text_table(meta, "task", texts)
        write_json(meta / "stats.json", overall)
        write_json(meta / "info.json", info)
        if not self._info:
            (self._staged / CARD).write_bytes(card(info, Credits()))
        moves = {
            file: self._staged / _path(info["video_path" if key else "data_path"], places[key], key)
            for key, file in files.items()
        }
        try:
            for file, staged in moves.items():
                staged.parent.mkdir(parents=True, exist_ok=True)
                file.rename(staged)
            for path in [*self._staged.rglob("*"), self._staged]:
                _flush(path)
            self._staged.rename(self._ready)
        except BaseException:
            for file, staged in moves.items():
                if staged.exists():
                    staged.rename(file)
            raise
        finally:
            if self._ready.exists():  # also if Ctrl+C came just after the rename
                self.features, self._info, self._tasks, self._stats = dict(features), info, texts, overall
                self._totals, self._last_places, self._list, self._list_place = totals, places, episode_list, list_place
                self.episodes, self.steps = self.episodes + 1, self.steps + length

    def publish(self) -> None:
        """Move the files of a committed episode into place. Each move is on the disk before the next is made."""
        if not self._ready.exists():
            return
        _flush(self._ready.parent)
        names = [path.relative_to(self._ready).as_posix() for path in self._ready.rglob("*") if path.is_file()]
        for name in sorted(sorted(names), key=_turn):
            _make_folder((path := self.root / name).parent)
            move(self._ready / name, path)
            _flush(path.parent)
        shutil.rmtree(self._ready)

    def _require_ours(self) -> None:
        if self.root.exists() and not self.root.is_dir():
            raise OutputExistsError(f"{self.root} is a file, and a recording is a folder. Choose another path.")
        names = sorted(path.name for path in self.root.glob("*") if path.name not in (STATE, *_SYSTEM_FILES))
        if names and not (self._ready.exists() or (self.root / "meta/info.json").is_file()):
            raise OutputExistsError(
                f"{self.root} holds {listing(names, 4)}, and is not a LeRobot dataset. Choose a new or empty folder."
            )

    def _acquire(self) -> None:
        _make_folder(self.root / STATE)
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            raise OutputError(
                f"Another recorder is writing to {self.root}. Close it, or choose another folder."
            ) from None
        except NotImplementedError:
            raise OutputError(f"{self.root} is on a file system without locks. Record to another.") from None

    def _continue(self) -> None:
        """Take up a dataset that exists. One that is not whole is refused, as new episodes could hide what it has."""
        info, self._info = read_info(self.root), read_json(self.root / "meta/info.json")
        if info.version != "v3.0":
            raise self._refusal(f"it is LeRobot {info.version}", "Convert it with `demoreel convert --to lerobot`.")
        if not math.isclose(info.fps, self.fps):
            raise self._refusal(f"it has {info.fps:g} steps per second, not {self.fps:g}", "Give its own rate.")
        templates = (self._info["data_path"], self._info.get("video_path") or SHARED_FILES.video_path)
        if templates != (SHARED_FILES.data_path, SHARED_FILES.video_path):
            raise self._refusal("its files are not named as LeRobot names them", "Convert it to LeRobot again.")
        files = DatasetFiles.of(info)
        if not (info.total_episodes or files.data or files.episode_lists or any(files.videos.values())):
            raise self._refusal("it declares features, and has no episode", "Delete it, and record afresh.")
        source, tasks = read_dataset(self.root), declared_tasks(info, files, [])
        self.episodes, self.steps = info.total_episodes, int(source.lengths.sum())
        faults = [
            problem.text for problem in (*source.missing, *(note for note in source.notes if note.code in _MISCOUNTS))
        ]
        is_counted = source.ids == list(map(str, range(self.episodes))) and self._info.get("total_frames") == self.steps
        if faults or not is_counted or sorted(tasks) != list(range(len(tasks))):
            fault = faults[0].rstrip(".") if faults else "its episodes, steps or tasks are not numbered as it declares"
            raise self._refusal(fault, "`demoreel check` tells more, and `demoreel repair` mends it in a copy.")
        self._tasks = [tasks[number] for number in range(len(tasks))]
        self.features = {key: self._feature(info, source, key) for key in info.features}
        templates_by_key = {"": (info.data_path, files.data)}
        templates_by_key |= {key: (info.video_paths[key], own) for key, own in files.videos.items()}
        for key, (template, own) in templates_by_key.items():
            self._last_places[key] = max((one["chunk"], one["file"]) for one in map(template.numbers, own))
        last = Path(files.episode_lists[-1].path)
        self._list = pq.read_table(last, partitioning=None)
        self._list_place = _number_in(last.parent.name), _number_in(last.stem)
        if last != self.root / _path(_LIST_PATH, self._list_place):
            raise self._refusal(f"{last} is not named as LeRobot names it", "Convert it to LeRobot again.")
        self._stats = read_json(path) if (path := self.root / "meta/stats.json").is_file() else {}
        for key, feature in self.features.items():
            if is_totalled(feature):
                self._totals[key] = _Totals.of_column(source.columns[key], statistics_shape(feature))

    def _feature(self, info: Info, source: Source, key: str) -> Feature:
        declared, field = info.features[key], source.column(key).field
        if declared.dtype == "language" or key == "task":
            raise self._refusal(f"the recorder cannot write its {key!r}", "Merge the two datasets afterwards.")
        if declared.dtype == "image":
            return Feature(key, key, replace(field, shape=(*field.shape, 1)[:3]), "image")
        if declared.dtype != "video":
            return Feature(key, key, replace(field, shape=() if field.shape == (1,) else field.shape))
        stated, scale = self._info["features"][key].get("info") or {}, declared.depth_scale
        usual, codec = default_encoding(), "hevc" if scale else stated.get("video.codec")
        if codec not in ENCODERS or not has_encoder(codec):
            raise self._refusal(f"{key!r} is {codec} video, which cannot be encoded here", "Convert it with --codec.")
        crf, interval = stated.get("video.crf") or usual.crf, stated.get("video.g") or usual.keyframe_interval
        return Feature(key, key, field, "video", encoding=Encoding(codec, int(crf), int(interval), scale), depth=scale)

    def _refusal(self, why: str, advice: str) -> DataError:
        return DataError(f"{self.root} cannot be continued: {why}. {advice} Or record to a new folder.")

    def _with_tasks(self, tasks: Sequence[str]) -> TextList:
        texts = TextList(self._tasks)
        texts.add(tasks)
        return texts

    def _after(self, place: _Place | None) -> _Place:
        if place is None:
            return 0, 0
        # LeRobot sorts files by name, and so would put file-1000 before file-999.
        is_full = place[1] + 1 >= min(CHUNK_SIZE, int(self._info.get("chunks_size") or CHUNK_SIZE))
        return (place[0] + 1, 0) if is_full else (place[0], place[1] + 1)

    def _info_after(self, features: Mapping[str, Feature], length: int, tasks: int) -> dict[str, Any]:
        if not (info := self._info):
            fps = int(self.fps) if self.fps.is_integer() else self.fps
            declared = {key: feature.declaration(SHARED_FILES, fps) for key, feature in features.items()}
            info = SHARED_FILES.info(declared, fps, [], 0, {}, None)
        splits = dict(info.get("splits") or {"train": f"0:{self.episodes}"})
        first, _, stop = str(splits.get("train", "")).partition(":")
        if stop == str(self.episodes):  # a split is one run of episodes, so only the last can grow
            splits["train"] = f"{first}:{self.episodes + 1}"
        counts = {"total_episodes": self.episodes + 1, "total_frames": self.steps + length, "total_tasks": tasks}
        return info | counts | {"splits": splits}

    def _list_after(self, entry: EpisodeEntry, places: Mapping[str, _Place]) -> tuple[Any, _Place]:
        """Return the last list of episodes with this one, and its place. LeRobot needs the same columns in all."""
        is_full = self._list is not None and len(self._list) >= _EPISODES_IN_A_LIST
        list_place, record = (
            self._after(self._list_place) if is_full else self._list_place,
            episode_record(entry, self.fps),
        )
        prefixes = {f"videos/{key}" if key else "data": place for key, place in places.items()}
        for prefix, (chunk, file) in (prefixes | {"meta/episodes": list_place}).items():
            record |= {f"{prefix}/chunk_index": chunk, f"{prefix}/file_index": file}
        if self._list is None:
            return pa.Table.from_pylist([record]), list_place
        schema = (before := _with_columns(self._list, entry.meta)).schema
        row = pa.Table.from_arrays([_as_column(record.get(one.name), one) for one in schema], schema=schema)
        return row if is_full else pa.concat_tables([before, row]).combine_chunks(), list_place

    def _lists(self) -> list[Path]:
        return sorted((self.root / "meta/episodes").glob("*/*.parquet"))

    def _meta_columns(self, meta: Mapping[str, Any]) -> dict[str, Any]:
        """A key that is a column already keeps its type. LeRobot takes the columns of all lists from the first."""
        if not meta:
            return {}
        known = {one.name: str(one.type) for path in self._lists()[:1] for one in pq.read_schema(path)}
        return to_columns(
            meta, {key: kind for key, kind in column_types([meta]).items() if known.get(key, kind) == kind}
        )

    def _stage_wider_lists(self, columns: Mapping[str, Any]) -> None:
        """Give the lists that are there the columns that this episode is the first to have."""
        if self._list is None or columns.keys() <= set(self._list.schema.names):
            return
        for path in self._lists():
            (staged := self._staged / path.relative_to(self.root)).parent.mkdir(parents=True, exist_ok=True)
            pq.write_table(_with_columns(pq.read_table(path, partitioning=None), columns), staged)

    def _pooled(self, key: str, new: Entry, length: int) -> Entry:
        """Add an episode to the statistics of a camera. Its quantiles are a mean of the episodes', as in LeRobot."""
        old = {name: np.array(values, np.float64) for name, values in self._stats.get(key, {}).items()}
        own = {name: np.array(values, np.float64) for name, values in new.items()}
        if any(name not in old or old[name].shape != own[name].shape for name in _MOMENTS):
            return new
        share = length / (self.steps + length)
        pooled = _pool(old, own, share) | {"count": (old.get("count", 0) + own["count"]).astype(np.int64)}
        pooled |= {name: old[name] + share * (own[name] - old[name]) for name in QUANTILES if name in old}
        return {name: values.tolist() for name, values in pooled.items()}


def _pool(old: Mapping[str, np.ndarray], new: Mapping[str, np.ndarray], share: Any) -> dict[str, np.ndarray]:
    """Combine the moments of two sets of values, of which `new` has this share. NaN stands for a set without any."""
    (mean, std), (new_mean, new_std) = (
        [np.where(np.isnan(one["mean"]), other[name], one[name]) for name in ("mean", "std")]
        for one, other in ((old, new), (new, old))
    )
    variance = (1 - share) * std**2 + share * new_std**2 + share * (1 - share) * (new_mean - mean) ** 2
    extremes = {"min": np.fmin(old["min"], new["min"]), "max": np.fmax(old["max"], new["max"])}
    return extremes | {"mean": mean + share * (new_mean - mean), "std": np.sqrt(variance)}


class _Totals:
    """The statistics of a feature of numbers, in memory and time that do not grow with the dataset.

    The moments are exact. The quantiles are those of a sample, which holds every step until there are too many.
    """

    def __init__(self) -> None:
        self._moments: dict[str, np.ndarray] = {}
        self._sample: np.ndarray = np.empty(0)
        self._lots: np.ndarray = np.empty(0, np.uint64)

    @staticmethod
    def of_column(column: Column, shape: tuple[int, ...]) -> "_Totals":
        totals, steps = _Totals(), column.starts.item(-1)
        for first in range(0, steps, _BLOCK_STEPS):
            values = read_values(column, np.arange(first, min(first + _BLOCK_STEPS, steps)))
            rows = values.reshape(-1, *shape)
            totals = totals.with_steps(rows, first * (len(rows) // len(values)))
        return totals

    def with_steps(self, values: np.ndarray, first_index: int) -> "_Totals":
        result, new = _Totals(), _measure(values, quantiles=False)
        # Each step draws a lot from its index, and those with the lowest stay. So a restart keeps the same sample.
        lots = np.arange(first_index, first_index + len(values), dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        if old := self._moments:
            count = old["count"] + new["count"]
            new = _pool(old, new, new["count"] / np.maximum(count, 1)) | {"count": count}
            values, lots = np.concatenate([self._sample, values]), np.concatenate([self._lots, lots])
        if len(values) > (most := min(_SAMPLED_STEPS, _SAMPLED_VALUES // values[0].size)):
            kept = np.argpartition(lots, most)[:most]
            values, lots = values[kept], lots[kept]
        result._moments, result._sample, result._lots = new, values, lots
        return result

    def entry(self, steps: int) -> Entry:
        found = _measure(self._sample, quantiles=True) | {name: self._moments[name] for name in _MOMENTS}
        return {name: found[name].tolist() for name in (*_MOMENTS, *QUANTILES)} | {"count": [steps]}


def _measure(values: np.ndarray, quantiles: bool) -> dict[str, np.ndarray]:
    return arrays_of(measure(lambda: iter([values]), values.shape[1:], quantiles))


def is_totalled(feature: Feature) -> bool:
    """Whether the recorder keeps statistics of this feature of numbers, for which it holds an episode's in memory."""
    return feature.storage == "values" and is_measured(feature) and math.prod(feature.field.shape) <= MOST_DIMENSIONS


def _with_columns(table: Any, scalars: Mapping[str, Any]) -> Any:
    """Add an empty column for each scalar that has none. The table's metadata would describe only the old ones."""
    for name, scalar in scalars.items():
        if name not in table.schema.names:
            table = table.append_column(name, pa.nulls(len(table), scalar.type)).replace_schema_metadata()
    return table


def _as_column(value: Any, column: Any) -> Any:
    """Convert a value to the type that the list has for it. A statistic of another shape is left empty."""
    try:
        return pa.array([value]).cast(column.type, safe=False)
    except pa.ArrowException:
        if not column.name.startswith("stats/"):
            raise
        return pa.nulls(1, column.type)


def _number_in(name: str) -> int:
    return int("".join(filter(str.isdecimal, name)) or 0)


def _path(template: str, place: _Place, video_key: str = "") -> str:
    return template.format(chunk_index=place[0], file_index=place[1], video_key=video_key)


def _turn(name: str) -> int:
    return next((turn for turn, start in enumerate(_PUBLISHED_IN_ORDER) if name.startswith(start)), 0)


def _make_folder(folder: Path) -> None:
    """Make a folder and its parents, so that they outlast a power cut."""
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _flush(folder.parent)


def _flush(path: Path) -> None:
    """Wait until a file's content, or a folder's names, are on the disk. Windows cannot open a folder, nor needs to."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
