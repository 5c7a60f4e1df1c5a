"""Write the files under meta/, in either version of the format."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

_CHUNK_SIZE = 1000  # files in a folder
_EPISODES_AT_ONCE = 32


class FileSpan(NamedTuple):
    """An episode's rows in a data file, or its frames in a video."""

    file: int
    start: int
    stop: int


class EpisodeEntry(NamedTuple):
    """What the list of episodes tells of one."""

    number: int
    tasks: list[str]
    first_index: int
    rows: FileSpan
    clips: dict[str, FileSpan]
    stats: dict[str, dict[str, Any]]

    @property
    def basics(self) -> dict[str, Any]:
        return {"episode_index": self.number, "tasks": self.tasks, "length": self.rows.stop - self.rows.start}


class Version(ABC):
    """What differs between the versions of the format: where episodes go, and how the lists under meta/ are stored."""

    name: str
    data_path: str
    video_path: str
    depth_flag: str  # its name in a camera's info
    shares_files: bool
    knows_one_channel: bool  # whether its LeRobot reads grey and depth images rightly
    knows_language: bool  # whether it has language columns

    @abstractmethod
    def path_numbers(self, file: int) -> dict[str, int]:
        """Return the numbers that fill the templates of the two paths."""

    @abstractmethod
    def write_lists(self, meta: Path, tasks: Sequence[str], episodes: Iterator[EpisodeEntry], fps: float) -> None:
        """Write the lists of tasks and episodes into the folder `meta`."""

    @abstractmethod
    def _own_info(self, episodes: int, cameras: int) -> dict[str, Any]:
        """Return the entries of info.json that only this version has."""

    def info(
        self,
        features: Mapping[str, dict[str, Any]],
        fps: float,
        lengths: Sequence[int],
        tasks: int,
        splits: Mapping[str, str],
        robot_type: str | None,
    ) -> dict[str, Any]:
        """Return the content of info.json. `features` has each feature's declaration."""
        cameras = sum(feature["dtype"] == "video" for feature in features.values())
        return {
            "codebase_version": self.name,
            "robot_type": robot_type,
            "total_episodes": len(lengths),
            "total_frames": sum(lengths),
            "total_tasks": tasks,
            "chunks_size": _CHUNK_SIZE,
            **self._own_info(len(lengths), cameras),
            "fps": fps,
            "splits": splits,
            "data_path": self.data_path,
            "video_path": self.video_path if cameras else None,
            "features": features,
        }


class FilePerEpisode(Version):
    name = "v2.1"
    data_path = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
    video_path = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    depth_flag = "video.is_depth_map"
    shares_files = False
    knows_one_channel = False  # it takes 16-bit pixels for signed, and demands statistics of three channels
    knows_language = False

    def path_numbers(self, file: int) -> dict[str, int]:
        return {"episode_chunk": file // _CHUNK_SIZE, "episode_index": file}

    def _own_info(self, episodes: int, cameras: int) -> dict[str, Any]:
        return {"total_videos": episodes * cameras, "total_chunks": -(-episodes // _CHUNK_SIZE)}

    def write_lists(self, meta: Path, tasks: Sequence[str], episodes: Iterator[EpisodeEntry], fps: float) -> None:
        with (meta / "tasks.jsonl").open("w") as file:
            file.writelines(_line({"task_index": number, "task": task}) for number, task in enumerate(tasks))
        with (meta / "episodes.jsonl").open("w") as file, (meta / "episodes_stats.jsonl").open("w") as stats:
            for episode in episodes:
                file.write(_line(episode.basics))
                stats.write(_line({"episode_index": episode.number, "stats": episode.stats}))


class SharedFiles(Version):
    name = "v3.0"
    data_path = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
    video_path = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
    depth_flag = "is_depth_map"
    shares_files = True
    knows_one_channel = True
    knows_language = True

    def path_numbers(self, file: int) -> dict[str, int]:
        return {"chunk_index": file // _CHUNK_SIZE, "file_index": file % _CHUNK_SIZE}

    def _own_info(self, episodes: int, cameras: int) -> dict[str, Any]:
        return {"data_files_size_in_mb": 100, "video_files_size_in_mb": 200}  # LeRobot's, for what it adds later

    def write_lists(self, meta: Path, tasks: Sequence[str], episodes: Iterator[EpisodeEntry], fps: float) -> None:
        write_text_table(meta, "task", tasks)
        records = (self._record(episode, fps) for episode in episodes)
        _write_records(meta / "episodes" / "chunk-000" / "file-000.parquet", records)

    def _record(self, episode: EpisodeEntry, fps: float) -> dict[str, Any]:
        record = episode.basics | self._file_of("data", episode.rows.file)
        record["dataset_from_index"] = episode.first_index
        record["dataset_to_index"] = episode.first_index + record["length"]
        for name, clip in episode.clips.items():
            record |= self._file_of(f"videos/{name}", clip.file)
            record[f"videos/{name}/from_timestamp"] = clip.start / fps
            record[f"videos/{name}/to_timestamp"] = clip.stop / fps
        for name, stats in episode.stats.items():
            record |= {f"stats/{name}/{statistic}": values for statistic, values in stats.items()}
        return record | self._file_of("meta/episodes", 0)

    def _file_of(self, prefix: str, file: int) -> dict[str, int]:
        return {f"{prefix}/{blank}": number for blank, number in self.path_numbers(file).items()}


def _line(record: dict[str, Any]) -> str:
    return json.dumps(record) + "\n"


def write_text_table(meta: Path, name: str, texts: Sequence[str]) -> None:
    """Write the list of tasks or subtasks. LeRobot reads it with pandas, and takes the text from the frame's index."""
    types = {f"{name}_index": ("int64", "int64"), name: ("unicode", "object")}
    columns = [
        {"name": column, "field_name": column, "pandas_type": kind, "numpy_type": dtype, "metadata": None}
        for column, (kind, dtype) in types.items()
    ]
    pandas = json.dumps({"index_columns": [name], "column_indexes": [], "columns": columns})
    arrays = [pa.array(range(len(texts)), pa.int64()), pa.array(texts, pa.string())]
    pq.write_table(pa.table(arrays, list(types), metadata={"pandas": pandas}), meta / f"{name}s.parquet")


def _write_records(path: Path, records: Iterable[dict[str, Any]]) -> None:
    """Hold few Python objects at a time, but write large row groups: each has a footer entry for every column."""
    batches = map(pa.RecordBatch.from_pylist, _in_lists(records))
    groups = map(pa.Table.from_batches, _in_lists(batches))
    first = next(groups)
    path.parent.mkdir(parents=True, exist_ok=True)
    with pq.ParquetWriter(path, first.schema) as writer:
        writer.write_table(first)
        for group in groups:
            writer.write_table(group)


def _in_lists(items: Iterable[Any]) -> Iterator[list[Any]]:
    rest = iter(items)
    while few := list(islice(rest, _EPISODES_AT_ONCE)):
        yield few


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=4) + "\n")
