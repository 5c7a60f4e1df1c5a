"""The lists of episodes and of tasks under meta/. A damaged list is reported, and the rest is still read."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from demoreel.errors import DataError, Problem
from demoreel.formats.lerobot import tables
from demoreel.formats.lerobot.files import DatasetFiles
from demoreel.formats.lerobot.info import Info
from demoreel.formats.lerobot.path_template import PathTemplate
from demoreel.storage.file_errors import missing_file, raise_if_transient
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
            missing.append(str(raise_if_transient(error)))
    return episodes


def declaration(info: Info, number: int, record: dict[str, Any]) -> Declared:
    length = None if record.get("length") is None else _whole(record["length"])
    data_path = _path(info, info.data_path, number, record, "data")
    clips = {key: clip for key in info.video_paths if (clip := _clip(info, key, number, record, length))}
    tasks = record.get("tasks") or []
    tasks = [task for task in (tasks if isinstance(tasks, list) else [tasks]) if isinstance(task, str)]
    return Declared(data_path, clips, length, tasks, record)


def _clip(info: Info, key: str, number: int, record: dict[str, Any], length: int | None) -> Clip | None:
    template, prefix = info.video_paths[key], f"videos/{key}"
    start, stop = record.get(f"{prefix}/from_timestamp"), record.get(f"{prefix}/to_timestamp")
    if info.file_per_episode or (template.is_per_episode and start is None):
        return Clip(_path(info, template, number, record, prefix))
    if stop is None and start is not None and length is not None:
        stop = start + length / info.fps
    if start is None or stop is None or not 0 <= start <= stop < math.inf:
        return None
    return Clip(_path(info, template, number, record, prefix), float(start), float(stop))


def _path(info: Info, template: PathTemplate, number: int, record: dict[str, Any], prefix: str) -> str:
    if template.is_per_episode:
        return template.path(chunk=number // info.chunk_size, file=number)
    return template.path(chunk=_whole(record[f"{prefix}/chunk_index"]), file=_whole(record[f"{prefix}/file_index"]))


def declared_tasks(info: Info, files: DatasetFiles, missing: list[str]) -> dict[int, str]:
    """The text of each task_index."""
    if not files.task_lists:
        name = "tasks.jsonl" if info.file_per_episode else "tasks.parquet"
        missing.append(missing_file(info.root / "meta" / name))
    return declared_texts(files.task_lists[0], "task", missing) if files.task_lists else {}


def declared_texts(file: SourceFile, name: str, missing: list[str]) -> dict[int, str]:
    """The text of each number in a list of tasks, of subtasks or of whatever else `name` is."""
    texts: dict[int, str] = {}
    ambiguous: set[int] = set()
    try:
        with expecting_layout(as_path(file.path)):
            for record in _records(file):
                # pandas stores an index without a name under the second key.
                text = record[name] if name in record else record["__index_level_0__"]
                if not isinstance(text, str):
                    raise TypeError(f"the {name} {text!r} is not text")
                number = _whole(record[f"{name}_index"])
                if texts.setdefault(number, text) != text:
                    ambiguous.add(number)
                    both = f"{file.path} gives the {name}_index {number} to both {texts[number]!r} and {text!r}."
                    missing.append(Problem(both, "bad-metadata", file=file.path))
    except DataError as error:
        missing.append(str(raise_if_transient(error)))
    return {number: text for number, text in texts.items() if number not in ambiguous}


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
