"""What the files under meta/ declare: the features, where the files lie, and the lists of episodes and of tasks.

A damaged list is reported, and the rest is still read.
"""

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import chain, count
from operator import attrgetter
from pathlib import Path, PureWindowsPath
from string import Formatter
from typing import Any, Literal

from demoreel.errors import DamageError, Problem
from demoreel.media.video_depth import DepthScale
from demoreel.storage import limits
from demoreel.storage.cache import digest
from demoreel.storage.decoding import Object, blaming, decode, get_entry
from demoreel.storage.documents import read_json, read_json_lines
from demoreel.storage.file_errors import missing_file
from demoreel.storage.files import SourceFile, as_spelled, children
from demoreel.storage.locations import FolderEntry, Location, as_path, is_remote, scandir

_NUMBER_FORMAT = re.compile(r"(0[0-9]{1,2})?d?")
_NUMBER_NAME = re.compile(r"chunk|file|episode|index|idx|num|^(ep|id?|n)$")
_Number = float | str  # some recorders put numbers in quotes
_VERSIONS = ("v2.0", "v2.1", "v3.0")
_DEPTH_FLAGS = ("is_depth_map", "video.is_depth_map")
# What a depth video's info calls each member of a DepthScale.
DEPTH_ENTRIES = {
    "near": "video.depth_min",
    "far": "video.depth_max",
    "shift": "video.shift",
    "is_logarithmic": "video.use_log",
}
# BEHAVIOR-1K declares no scale. This one is from its loader, in obs_utils.py.
_BEHAVIOR_DEPTH = DepthScale(near=0.0, bits=14)


class PathTemplate:
    """A pattern with a blank for the number of a file, and perhaps for those of its chunk and its camera's key.

    Hand-made datasets give these other names, so they are told by their places and renamed to `chunk` and `file`.
    Raises ValueError for a pattern with any more blanks, or that leads out of `root`.

    Attributes:
        is_per_episode: The number of a file is that of its one episode. Otherwise the episode's metadata gives it.
    """

    def __init__(self, root: Location, pattern: str, video_key: str = "", *, is_shared: bool, episodes: int) -> None:
        self._root = root
        self._pattern, file_blank = _with_usual_blanks(pattern, video_key)
        if PureWindowsPath(self._pattern).anchor or ".." in PureWindowsPath(self._pattern).parts:
            raise ValueError(f"the path {self._pattern!r} leads out of the dataset's folder")
        self._parts = [part for part in self._pattern.split("/") if part not in ("", ".")]
        self._levels = list(map(_expression, self._parts))
        self.is_per_episode = not is_shared or ("episode" in file_blank and len(self.files()) == episodes)
        self.path: Callable[..., str] = lru_cache(4)(self._path)  # in v3, thousands of episodes in a row share a file

    def as_written(self) -> "PathTemplate":
        """Return a copy whose `path` tries no other spelling, which would list remote folders one after another."""
        plain = copy(self)
        plain.path = (f"{self._root}/".replace("{", "{{").replace("}", "}}") + "/".join(self._parts)).format
        return plain

    def _path(self, **numbers: int) -> str:
        if is_remote(self._root):
            return str(as_spelled(self._root / "/".join(self._parts).format(**numbers)))
        path = str(self._root) + "".join(os.sep + part.format(**numbers) for part in self._parts)
        return path if os.path.lexists(path) else str(as_spelled(Path(path)))

    def numbers(self, file: SourceFile) -> dict[str, int]:
        """Return the numbers that fill the blanks for one of `files()`."""
        names = as_path(file.path).parts[-len(self._levels) :]
        matches = (level.fullmatch(name) for level, name in zip(self._levels, names, strict=True))
        return {key: int(value) for match in matches if match for key, value in match.groupdict().items()}

    def files(self) -> list[SourceFile]:
        """List the files that exist, in order. Every open does this for every file, so it uses plain strings."""
        paths = [str(self._root)]
        for level in self._levels:
            entries = [entry for folder in paths for entry in _entries(folder) if level.fullmatch(entry.name)]
            paths = [entry.path for entry in entries]
        files = []
        for path, entry in zip(paths, entries, strict=True):
            try:
                status = entry.stat()
            except OSError:  # a link to a file that was never downloaded
                continue
            files.append(SourceFile(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        return files


def _with_usual_blanks(pattern: str, video_key: str) -> tuple[str, str]:
    """Fill in the camera and rename the numbers. Returns that pattern, and the name that the file's number had."""
    pieces = list(Formatter().parse(pattern))
    blanks = [(name, style or "", conversion) for _, name, style, conversion in pieces if name is not None]
    if not all(name.isidentifier() and _NUMBER_FORMAT.fullmatch(style) and not how for name, style, how in blanks):
        raise ValueError(f"the path {pattern!r} has a blank that is not a plain name, such as {{file_index:03d}}")
    cameras = {name for name, style, _ in blanks if video_key and not style and not _NUMBER_NAME.search(name)}
    numbers = list(dict.fromkeys(name for name, *_ in blanks if name not in cameras))
    numbers.sort(key=lambda name: "chunk" not in name)
    if len(cameras) > 1 or len(numbers) not in (1, 2) or "chunk" in numbers[-1]:
        raise ValueError(f"the path {pattern!r} needs a blank for its file, and has room for its chunk and its camera")
    text = ""
    for literal, name, style, _ in pieces:
        text += (literal + (video_key if name in cameras else "")).replace("{", "{{").replace("}", "}}")
        if name in numbers:
            text += f"{{{'file' if name == numbers[-1] else 'chunk'}:{style}}}"
    return text, numbers[-1]


def _expression(part: str) -> re.Pattern[str]:
    expression = ""
    for literal, name, *_ in Formatter().parse(part):
        stem, dot, extension = literal.rpartition(".")
        either_case = f"{re.escape(stem + dot)}(?:{re.escape(extension)}|{re.escape(extension.upper())})"
        expression += either_case if dot and name is None else re.escape(literal)
        if name is not None:
            expression += "[0-9]+" if f"<{name}>" in expression else f"(?P<{name}>[0-9]+)"
    return re.compile(expression)


def _entries(folder: str) -> list[FolderEntry]:
    with suppress(OSError), scandir(folder) as entries:  # whatever should be in it is reported as missing
        return sorted(entries, key=attrgetter("name"))
    return []


@dataclass(frozen=True)
class Feature:
    """What info.json declares of one column or camera. Where the files differ from it, they win."""

    dtype: str
    shape: tuple[int, ...]
    names: tuple[str, ...]
    is_depth: bool
    unit: Literal["m", "mm"] | None = None  # in which depth was recorded
    depth_scale: DepthScale | None = None  # of a depth video, if it is known

    def names_for(self, shape: tuple[int, ...]) -> tuple[str, ...] | None:
        """Return the names, if they are those of a vector's elements rather than of an array's axes."""
        return self.names if len(shape) <= 1 and self.names and len(self.names) == math.prod(shape) else None

    @property
    def frame_size(self) -> tuple[int, int]:
        """The height and width of a frame, whether the recorder declares the channels first or last."""
        sizes = self.shape[1:] if len(self.shape) == 3 and self.shape[0] <= 4 < self.shape[2] else self.shape
        return (sizes[0], sizes[1]) if len(sizes) >= 2 else (0, 0)


@dataclass(frozen=True)
class Info:
    """What meta/info.json declares."""

    root: Location
    version: str
    fps: float
    total_episodes: int
    total_frames: int
    chunk_size: int
    features: dict[str, Feature]
    splits: dict[str, range]
    data_path: PathTemplate
    video_paths: dict[str, PathTemplate]

    @property
    def file_per_episode(self) -> bool:
        return self.version != "v3.0"

    @property
    def episodes_path(self) -> Location:
        """The file or the folder that lists the episodes."""
        return self.root / "meta" / ("episodes.jsonl" if self.file_per_episode else "episodes")


def read_info(root: Location, rebuilt: Mapping[str, Any] | None = None) -> Info:
    path = root / "meta" / "info.json"
    try:
        declared = dict(rebuilt or read_json(path))
    except DamageError as error:
        if error.problem.code != "empty-file":
            raise
        text = f"{path} is empty. Copy it again, or if the recorder was killed, try `demoreel repair`."
        raise DamageError(error.problem.replace(text=text)) from error
    with blaming(path):
        get = partial(get_entry, declared)
        version = "v" + str(get("codebase_version", Any)).removeprefix("v")
        if version not in _VERSIONS:
            raise DamageError(
                f"{path} declares LeRobot {version!r}, and demoreel reads {', '.join(_VERSIONS)}. "
                "Use a revision of the dataset in one of those.",
                "unsupported",
            )
        fps, chunk_size = float(get("fps", _Number)), int(get("chunks_size", _Number, 0) or 1000)
        if not 0 < fps < math.inf or chunk_size < 1:
            raise ValueError(f"fps is {fps} and chunks_size is {chunk_size}, and both must be positive")
        features = {
            key: _feature(f"{path}: {key!r}", entry, version)
            for key, entry in get("features", dict[str, Object]).items()
        }
        if declared.get("robot_type") == "R1Pro" and get("data_path", str).startswith("data/task-"):
            for key in (key for key in features if key.startswith("observation.images.depth.")):
                features[key] = replace(features[key], is_depth=True, depth_scale=_BEHAVIOR_DEPTH)
        total_episodes = int(get("total_episodes", _Number, 0) or 0)
        template = partial(PathTemplate, root, is_shared=version == "v3.0", episodes=total_episodes)
        cameras = [key for key, feature in features.items() if feature.dtype == "video"]
        return Info(
            root,
            version,
            fps,
            total_episodes,
            total if isinstance(total := declared.get("total_frames"), int) else 0,
            chunk_size,
            features,
            _splits(decode(Object, declared.get("splits") or {}, "splits")),
            template(get("data_path", str)),
            {key: template(get("video_path", str), key) for key in cameras},
        )


def _feature(where: str, entry: dict[str, Any], version: str) -> Feature:
    shape = get_entry(entry, "shape", list[_Number | None] | int) if entry.get("shape") else []
    shape = (shape,) if isinstance(shape, int) else tuple(max(0, int(size or 0)) for size in shape)
    limits.require_step_size(where, shape, 1)
    older, newer = (decode(Object, entry.get(part) or {}, part) for part in ("video_info", "info"))
    info, is_depth = older | newer, any(part.get(flag) for part in (older, newer) for flag in _DEPTH_FLAGS)
    unit = info["depth_unit"] if info.get("depth_unit") in ("m", "mm") else None
    feature = Feature(
        str(get_entry(entry, "dtype", Any)), shape, tuple(_names(where, entry.get("names"), 0)), is_depth, unit
    )
    scale = {member: info[name] for member, name in DEPTH_ENTRIES.items() if info.get(name) is not None}
    if is_depth and feature.dtype == "video" and (scale or version == "v3.0"):  # where LeRobot has defaults
        scale = decode(dict[str, float | bool], scale)
        return replace(feature, depth_scale=DepthScale(**scale, unit=unit or "m"))
    return feature


def _names(where: str, names: Any, depth: int) -> list[str]:
    """Flatten names, which recorders write as ["a", "b"], [["a", "b"]], {"motors": ["a", "b"]} or {"a": 0, "b": 1}."""
    limits.require_depth(where, depth)
    if isinstance(names, dict):
        if all(isinstance(position, int) for position in names.values()):
            return sorted(names, key=names.__getitem__)
        names = list(names.values())
    if isinstance(names, list):
        return [name for part in names for name in _names(where, part, depth + 1)]
    return [] if names is None else [str(names)]


def _splits(declared: dict[str, Any]) -> dict[str, range]:
    """Parse the splits. One that is no range of episodes is left out, so that asking for it is an error."""
    spans = {name: re.fullmatch(r"([0-9]{1,18}):([0-9]{1,18})", str(span).strip()) for name, span in declared.items()}
    return {name: range(int(span[1]), int(span[2])) for name, span in spans.items() if span}


@dataclass(frozen=True)
class DatasetFiles:
    """The files of a dataset, as they are now. What is cached about the dataset depends on these."""

    info: SourceFile
    episode_lists: list[SourceFile]
    task_lists: list[SourceFile]
    text_lists: dict[str, SourceFile]  # such as meta/subtasks.parquet, under the name "subtask"
    data: list[SourceFile]
    videos: dict[str, list[SourceFile]]

    @classmethod
    def of(cls, info: Info) -> "DatasetFiles":
        videos = {key: template.files() for key, template in info.video_paths.items()}
        return replace(cls.of_metadata(info), data=info.data_path.files(), videos=videos)

    @classmethod
    def of_metadata(cls, info: Info) -> "DatasetFiles":
        meta = info.root / "meta"
        task_lists = _lists_of(meta, "task")
        numbered = {key.removesuffix("_index") for key in info.features if re.fullmatch(r"\w+_index", key)}
        names = sorted({"subtask", *numbered} - {"task", "episode", "frame"})
        return cls(
            next(iter(_if_present(path := meta / "info.json")), SourceFile(str(path), 0, 0, 0)),  # lost, in a repair
            (_if_present if info.file_per_episode else _tables_below)(info.episodes_path),
            task_lists[:1] if info.file_per_episode else task_lists[-1:],  # a conversion can leave the other behind
            {name: file for name in names for file in _lists_of(meta, name)},
            data=[],
            videos={},
        )

    def every(self) -> list[SourceFile]:
        videos = chain.from_iterable(self.videos.values())
        return [self.info, *self.episode_lists, *self.task_lists, *self.text_lists.values(), *self.data, *videos]

    def versions(self) -> tuple[str, str]:
        """Return a digest that changes with any file but a video, and one that changes with any video."""
        tables, videos = replace(self, videos={}).every(), chain.from_iterable(self.videos.values())
        return digest(list(map(tuple, tables))), digest(list(map(tuple, videos)))  # plain tuples print much faster


def next_episode_list(info: Info) -> Location:
    """Return the first path in LeRobot v3's order that no list of episodes has."""
    places = (divmod(number, info.chunk_size) for number in count())
    paths = (info.root / f"meta/episodes/chunk-{chunk:03d}/file-{file:03d}.parquet" for chunk, file in places)
    return next(path for path in paths if not as_spelled(path).exists())


def _lists_of(meta: Location, name: str) -> list[SourceFile]:
    return _if_present(meta / f"{name}s.jsonl") + _if_present(meta / f"{name}s.parquet")


def _if_present(path: Location) -> list[SourceFile]:
    return [SourceFile.at(path)] if as_spelled(path).is_file() else []


def _tables_below(folder: Location) -> list[SourceFile]:
    """List the tables whatever their names, as LeRobot does. Early v3 datasets have `file_000.parquet`."""
    chunks = [chunk for chunk in children(folder) if chunk.is_dir()] if folder.is_dir() else []
    tables = [path for chunk in chunks for path in children(chunk) if path.suffix.lower() == ".parquet"]
    return [file for path in tables for file in _if_present(path)]


@dataclass(frozen=True)
class Clip:
    """Where an episode lies in a video, in seconds."""

    path: str
    start: float = 0.0
    stop: float = math.inf


@dataclass(frozen=True)
class DeclaredEpisode:
    """What the metadata says of one episode."""

    data_path: str
    clips: dict[str, Clip]
    length: int | None
    tasks: list[str]
    record: dict[str, Any]


def declared_episodes(info: Info, files: DatasetFiles, missing: list[Problem]) -> dict[int, DeclaredEpisode]:
    episodes: dict[int, DeclaredEpisode] = {}
    if not files.episode_lists:
        text = f"{info.episodes_path} is missing. If the recorder was killed, `demoreel repair` makes it anew."
        missing.append(missing_file(info.episodes_path).replace(text=text))
    for file in files.episode_lists:
        try:
            with blaming(file.path):
                for record in _records(file):
                    number = _whole(record, "episode_index")
                    episode = parse_episode(info, number, record)
                    if episodes.setdefault(number, episode).clips != episode.clips:
                        text = f"{file.path} lists episode {number} again, at another place in the videos."
                        missing.append(Problem(text, "bad-metadata", file=file.path, episode=number))
                        episodes[number] = replace(episode, clips={})
        except DamageError as error:
            missing.append(error.problem)
    return episodes


def parse_episode(info: Info, number: int, record: dict[str, Any]) -> DeclaredEpisode:
    length = None if record.get("length") is None else _whole(record, "length")
    data_path = _path(info, info.data_path, number, record, "data")
    clips = {key: clip for key in info.video_paths if (clip := _clip(info, key, number, record, length))}
    tasks = record.get("tasks") or []
    tasks = [task for task in (tasks if isinstance(tasks, list) else [tasks]) if isinstance(task, str)]
    return DeclaredEpisode(data_path, clips, length, tasks, record)


def _clip(info: Info, key: str, number: int, record: dict[str, Any], length: int | None) -> Clip | None:
    template, prefix = info.video_paths[key], f"videos/{key}"
    start, stop = record.get(f"{prefix}/from_timestamp"), record.get(f"{prefix}/to_timestamp")
    if info.file_per_episode or (template.is_per_episode and start is None):
        return Clip(_path(info, template, number, record, prefix))
    if type(start) is not float or type(stop) is not float:  # the usual case is spared the time
        start, stop = (get_entry(record, f"{prefix}/{end}_timestamp", float, None) for end in ("from", "to"))
    if stop is None and start is not None and length is not None:
        stop = start + length / info.fps
    if start is None or stop is None or not 0 <= start <= stop < math.inf:
        return None
    return Clip(_path(info, template, number, record, prefix), float(start), float(stop))


def _path(info: Info, template: PathTemplate, number: int, record: dict[str, Any], prefix: str) -> str:
    if template.is_per_episode:
        return template.path(chunk=number // info.chunk_size, file=number)
    return template.path(chunk=_whole(record, f"{prefix}/chunk_index"), file=_whole(record, f"{prefix}/file_index"))


def declared_tasks(info: Info, files: DatasetFiles, missing: list[Problem]) -> dict[int, str]:
    """Read the text of each task_index."""
    if not files.task_lists:
        name = "tasks.jsonl" if info.file_per_episode else "tasks.parquet"
        missing.append(missing_file(info.root / "meta" / name))
    return declared_texts(files.task_lists[0], "task", missing) if files.task_lists else {}


def declared_texts(file: SourceFile, name: str, missing: list[Problem]) -> dict[int, str]:
    """Read the text of each number in a list of tasks, of subtasks or of whatever else `name` is."""
    texts: dict[int, str] = {}
    ambiguous: set[int] = set()
    try:
        with blaming(file.path):
            for record in _records(file):
                # pandas stores an index without a name under the second key.
                text = get_entry(record, name if name in record else "__index_level_0__", str)
                number = _whole(record, f"{name}_index")
                if texts.setdefault(number, text) != text:
                    ambiguous.add(number)
                    both = f"{file.path} gives the {name}_index {number} to both {texts[number]!r} and {text!r}."
                    missing.append(Problem(both, "bad-metadata", file=file.path))
    except DamageError as error:
        missing.append(error.problem)
    return {number: text for number, text in texts.items() if number not in ambiguous}


def _records(file: SourceFile) -> Iterator[dict[str, Any]]:
    if file.path.lower().endswith(".jsonl"):
        yield from read_json_lines(as_path(file.path))
        return
    from demoreel.formats.lerobot import tables

    with tables.parquet(file) as opened:
        keys = [key for key in opened.schema_arrow.names if not key.startswith("stats/")]
        yield from opened.read(keys, use_threads=False).to_pylist()


def _whole(record: dict[str, Any], key: str) -> int:
    """Read a count or an index. Some writers store every number as a double."""
    value = record[key] if type(record.get(key)) is int else get_entry(record, key, float)
    if int(value) != value or not 0 <= value < 1 << 62:
        raise ValueError(f"{value!r} is not a count or an index")
    return int(value)
