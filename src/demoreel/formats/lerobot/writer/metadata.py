"""Write the files under meta/, in either version of the format."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

CHUNK_SIZE = 1000  # files in a folder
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
    meta: dict[str, Any]  # an Arrow scalar for each column of its metadata

    @property
    def basics(self) -> dict[str, Any]:
        return {"episode_index": self.number, "tasks": self.tasks, "length": self.rows.stop - self.rows.start}


class Version(NamedTuple):
    """What differs between the versions of the format: where episodes go, and how the lists under meta/ are stored."""

    name: str
    data_path: str
    video_path: str
    depth_flag: str = "is_depth_map"  # its name in a camera's info
    shares_files: bool = True  # among episodes, which are then listed in Parquet and not in JSON lines
    knows_one_channel: bool = True  # whether its LeRobot reads grey and depth images rightly
    knows_language: bool = True  # whether it has language columns

    def path(self, file: int, video_key: str | None = None) -> str:
        """Return the path of the data file with this number, or with a `video_key` that of the video."""
        template, (chunk, place) = self.video_path if video_key else self.data_path, divmod(file, CHUNK_SIZE)
        return template.format(
            video_key=video_key, episode_chunk=chunk, episode_index=file, chunk_index=chunk, file_index=place
        )

    def write_lists(self, meta: Path, tasks: Sequence[str], episodes: Iterator[EpisodeEntry], fps: float) -> None:
        """Write the lists of tasks and episodes into the folder `meta`."""
        if self.shares_files:
            write_text_table(meta, "task", tasks)
            _write_records(meta / "episodes/chunk-000/file-000.parquet", (episode_record(one, fps) for one in episodes))
            return
        with (meta / "tasks.jsonl").open("w") as file:
            file.writelines(_line({"task_index": number, "task": task}) for number, task in enumerate(tasks))
        with (meta / "episodes.jsonl").open("w") as file, (meta / "episodes_stats.jsonl").open("w") as stats:
            for episode in episodes:
                file.write(_line(episode.basics | {key: value.as_py() for key, value in episode.meta.items()}))
                stats.write(_line({"episode_index": episode.number, "stats": episode.stats}))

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
        sizes = {"data_files_size_in_mb": 100, "video_files_size_in_mb": 200}  # LeRobot's, for what it adds later
        counts = {"total_videos": len(lengths) * cameras, "total_chunks": -(-len(lengths) // CHUNK_SIZE)}
        return {
            "codebase_version": self.name,
            "robot_type": robot_type,
            "total_episodes": len(lengths),
            "total_frames": sum(lengths),
            "total_tasks": tasks,
            "chunks_size": CHUNK_SIZE,
            **(sizes if self.shares_files else counts),
            "fps": fps,
            "splits": splits,
            "data_path": self.data_path,
            "video_path": self.video_path if cameras else None,
            "features": features,
        }


SHARED_FILES = Version(
    "v3.0",
    "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
    "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
)
FILE_PER_EPISODE = Version(
    "v2.1",
    "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    depth_flag="video.is_depth_map",
    shares_files=False,
    knows_one_channel=False,  # it takes 16-bit pixels for signed, and demands statistics of three channels
    knows_language=False,
)


def episode_record(episode: EpisodeEntry, fps: float) -> dict[str, Any]:
    def file_of(prefix: str, file: int) -> dict[str, int]:
        return {f"{prefix}/chunk_index": file // CHUNK_SIZE, f"{prefix}/file_index": file % CHUNK_SIZE}

    record = episode.basics | file_of("data", episode.rows.file)
    record["dataset_from_index"] = episode.first_index
    record["dataset_to_index"] = episode.first_index + record["length"]
    for name, clip in episode.clips.items():
        record |= file_of(f"videos/{name}", clip.file)
        record[f"videos/{name}/from_timestamp"] = clip.start / fps
        record[f"videos/{name}/to_timestamp"] = clip.stop / fps
    for name, stats in episode.stats.items():
        record |= {f"stats/{name}/{statistic}": values for statistic, values in stats.items()}
    return record | file_of("meta/episodes", 0) | episode.meta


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
        for group in chain([first], groups):
            writer.write_table(group)


def _in_lists(items: Iterable[Any]) -> Iterator[list[Any]]:
    rest = iter(items)
    while few := list(islice(rest, _EPISODES_AT_ONCE)):
        yield few


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=4) + "\n")
