"""The lists of episodes and of tasks under meta/. A damaged list is reported, and the rest is still read."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from demoreel.errors import DataError, Problem
from demoreel.formats.lerobot import tables
from demoreel.formats.lerobot.files import DatasetFiles
from demoreel.formats.lerobot.info import Info
from demoreel.storage.file_errors import lasting, missing_file
from demoreel.storage.files import SourceFile
from demoreel.storage.json_files import expecting_layout, read_json_lines
from demoreel.storage.locations import as_path


@dataclass(frozen=True)
class Clip:
    """Where an episode lies in a video, in seconds."""

    path: str
    start: float = 0.0
    stop: float = math.inf


@dataclass(frozen=True)
class Declared:
    """What the metadata says of one episode."""

    data_path: str
    clips: dict[str, Clip]
    length: int | None
    tasks: list[str]
    record: dict[str, Any]


def declared_episodes(info: Info, files: DatasetFiles, missing: list[str]) -> dict[int, Declared]:
    episodes: dict[int, Declared] = {}
    if not files.episode_lists:
        name = "episodes.jsonl" if info.file_per_episode else "episodes"
        missing.append(missing_file(info.root / "meta" / name))
    for file in files.episode_lists:
        try:
            with expecting_layout(as_path(file.path)):
                for record in _records(file):
                    number = _whole(record["episode_index"])
                    episode = declaration(info, number, record)
                    if episodes.setdefault(number, episode).clips != episode.clips:
                        missing.append(
                            Problem(
                                f"{file.path} lists episode {number} again, at another place in the videos.",
                                "bad-metadata",
                                file=file.path,
                                episode=number,
                            )
                        )
                        episodes[number] = replace(episode, clips={})
        except DataError as error:
            missing.append(str(lasting(error)))
    return episodes


def declaration(info: Info, number: int, record: dict[str, Any]) -> Declared:
    length = None if record.get("length") is None else _whole(record["length"])
    if info.file_per_episode:
        blanks = {"episode_chunk": number // info.chunk_size, "episode_index": number}
        data_path = info.data_path.path(**blanks)
        clips = {key: Clip(template.path(**blanks)) for key, template in info.video_paths.items()}
    else:
        data_path = info.data_path.path(**_file_numbers(record, "data"))
        clips = {key: clip for key in info.video_paths if (clip := _shared_clip(info, key, record, length))}
    tasks = record.get("tasks") or []
    tasks = [task for task in (tasks if isinstance(tasks, list) else [tasks]) if isinstance(task, str)]
    return Declared(data_path, clips, length, tasks, record)


def _shared_clip(info: Info, key: str, record: dict[str, Any], length: int | None) -> Clip | None:
    start, stop = (record.get(f"videos/{key}/{end}_timestamp") for end in ("from", "to"))
    if stop is None and start is not None and length is not None:
        stop = start + length / info.fps
    if start is None or stop is None or not 0 <= start <= stop < math.inf:
        return None
    return Clip(info.video_paths[key].path(**_file_numbers(record, f"videos/{key}")), float(start), float(stop))


def _file_numbers(record: dict[str, Any], prefix: str) -> dict[str, int]:
    return {name: _whole(record[f"{prefix}/{name}"]) for name in ("chunk_index", "file_index")}


def declared_tasks(info: Info, files: DatasetFiles, missing: list[str]) -> dict[int, str]:
    """The text of each task_index."""
    tasks: dict[int, str] = {}
    ambiguous: set[int] = set()
    if not files.task_lists:
        name = "tasks.jsonl" if info.file_per_episode else "tasks.parquet"
        missing.append(missing_file(info.root / "meta" / name))
    for file in files.task_lists:
        try:
            with expecting_layout(as_path(file.path)):
                for record in _records(file):
                    # pandas stores an index without a name under the second key.
                    text = record["task"] if "task" in record else record["__index_level_0__"]
                    if not isinstance(text, str):
                        raise TypeError(f"the task {text!r} is not text")
                    number = _whole(record["task_index"])
                    if tasks.setdefault(number, text) != text:
                        ambiguous.add(number)
                        both = f"{file.path} gives the task_index {number} to both {tasks[number]!r} and {text!r}."
                        missing.append(Problem(both, "bad-metadata", file=file.path))
        except DataError as error:
            missing.append(str(lasting(error)))
    return {number: text for number, text in tasks.items() if number not in ambiguous}


def _records(file: SourceFile) -> Iterator[dict[str, Any]]:
    if file.path.lower().endswith(".jsonl"):
        yield from read_json_lines(as_path(file.path))
        return
    with tables.parquet(file) as opened:
        keys = [key for key in opened.schema_arrow.names if not key.startswith("stats/")]
        yield from opened.read(keys, use_threads=False).to_pylist()


def _whole(value: Any) -> int:
    """Some writers store every number as a double."""
    if int(value) != value or not 0 <= value < 1 << 62:
        raise ValueError(f"{value!r} is not a count or an index")
    return int(value)
