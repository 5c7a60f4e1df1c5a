"""What differs between the two versions: where episodes go, and how the lists under meta/ are stored."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol

CHUNK_SIZE = 1000  # files in a folder
_EPISODES_AT_ONCE = 32


class Place(NamedTuple):
    """An episode's rows in a data file, or its frames in a video."""

    file: int
    start: int
    stop: int


class EpisodeEntry(NamedTuple):
    number: int
    tasks: list[str]
    first_index: int
    rows: Place
    clips: dict[str, Place]
    stats: dict[str, dict[str, Any]]

    @property
    def basics(self) -> dict[str, Any]:
        return {"episode_index": self.number, "tasks": self.tasks, "length": self.rows.stop - self.rows.start}


class Layout(Protocol):
    version: str
    data_path: str
    video_path: str
    depth_flag: str  # its name in a camera's info
    shares_files: bool
    knows_one_channel: bool  # whether its LeRobot reads grey and depth images rightly
    knows_language: bool  # whether it has language columns

    def blanks(self, file: int) -> dict[str, int]:
        """What fills the two paths."""
        ...

    def info(self, episodes: int, cameras: int) -> dict[str, Any]:
        """The entries of info.json that only this version has."""
        ...

    def write_lists(self, meta: Path, tasks: Sequence[str], episodes: Iterator[EpisodeEntry], fps: float) -> None: ...


class FilePerEpisode:
    version = "v2.1"
    data_path = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
    video_path = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    depth_flag = "video.is_depth_map"
    shares_files = False
    knows_one_channel = False  # it takes 16-bit pixels for signed, and demands statistics of three channels
    knows_language = False

    def blanks(self, file: int) -> dict[str, int]:
        return {"episode_chunk": file // CHUNK_SIZE, "episode_index": file}

    def info(self, episodes: int, cameras: int) -> dict[str, Any]:
        return {"total_videos": episodes * cameras, "total_chunks": -(-episodes // CHUNK_SIZE)}

    def write_lists(self, meta: Path, tasks: Sequence[str], episodes: Iterator[EpisodeEntry], fps: float) -> None:
        with (meta / "tasks.jsonl").open("w") as file:
            file.writelines(_line({"task_index": number, "task": task}) for number, task in enumerate(tasks))
        with (meta / "episodes.jsonl").open("w") as file, (meta / "episodes_stats.jsonl").open("w") as stats:
            for episode in episodes:
                file.write(_line(episode.basics))
                stats.write(_line({"episode_index": episode.number, "stats": episode.stats}))


class SharedFiles:
    version = "v3.0"
    data_path = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
    video_path = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
    depth_flag = "is_depth_map"
    shares_files = True
    knows_one_channel = True
    knows_language = True

    def blanks(self, file: int) -> dict[str, int]:
        return {"chunk_index": file // CHUNK_SIZE, "file_index": file % CHUNK_SIZE}

    def info(self, episodes: int, cameras: int) -> dict[str, Any]:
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
        return {f"{prefix}/{blank}": number for blank, number in self.blanks(file).items()}


def _line(record: dict[str, Any]) -> str:
    return json.dumps(record) + "\n"


def write_text_table(meta: Path, name: str, texts: Sequence[str]) -> None:
    """Write the list of tasks or subtasks. LeRobot reads it with pandas, and takes the text from the frame's index."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    types = {f"{name}_index": ("int64", "int64"), name: ("unicode", "object")}
    columns = [
        {"name": column, "field_name": column, "pandas_type": kind, "numpy_type": dtype, "metadata": None}
        for column, (kind, dtype) in types.items()
    ]
    pandas = json.dumps({"index_columns": [name], "column_indexes": [], "columns": columns})
    arrays = [pa.array(range(len(texts)), pa.int64()), pa.array(texts, pa.string())]
    pq.write_table(pa.table(arrays, list(types), metadata={"pandas": pandas}), meta / f"{name}s.parquet")


def _write_records(path: Path, records: Iterable[dict[str, Any]]) -> None:
    """Few Python objects at a time, but large row groups, since each has a footer entry for hundreds of columns."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    rest = iter(records)
    batches = (pa.RecordBatch.from_pylist(few) for few in iter(lambda: list(islice(rest, _EPISODES_AT_ONCE)), []))
    groups = map(pa.Table.from_batches, iter(lambda: list(islice(batches, _EPISODES_AT_ONCE)), []))
    first = next(groups)
    path.parent.mkdir(parents=True, exist_ok=True)
    with pq.ParquetWriter(path, first.schema) as writer:
        writer.write_table(first)
        for group in groups:
            writer.write_table(group)
