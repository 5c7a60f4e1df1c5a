"""The files of a dataset, as they are now. What is cached about the dataset depends on these."""

import re
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path

from demoreel.formats.lerobot.info import Info
from demoreel.storage.cache import digest
from demoreel.storage.files import SourceFile
from demoreel.storage.folders import as_spelled, children


@dataclass(frozen=True)
class DatasetFiles:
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
        if info.file_per_episode:
            episode_lists = _existing(meta / "episodes.jsonl")
        else:
            episode_lists = _tables_below(meta / "episodes")
        task_lists = _lists_of(meta, "task")
        numbered = {key.removesuffix("_index") for key in info.features if re.fullmatch(r"\w+_index", key)}
        names = sorted({"subtask", *numbered} - {"task", "episode", "frame"})
        return cls(
            SourceFile.at(meta / "info.json"),
            episode_lists,
            task_lists[:1] if info.file_per_episode else task_lists[-1:],  # a conversion can leave the other behind
            {name: file for name in names for file in _lists_of(meta, name)},
            data=[],
            videos={},
        )

    def every(self) -> list[SourceFile]:
        videos = chain.from_iterable(self.videos.values())
        return [self.info, *self.episode_lists, *self.task_lists, *self.text_lists.values(), *self.data, *videos]

    def tables_version(self) -> str:
        """Changes with any file but a video."""
        return _version([self.info, *self.episode_lists, *self.task_lists, *self.text_lists.values(), *self.data])

    def videos_version(self) -> str:
        return _version(list(chain.from_iterable(self.videos.values())))


def next_episode_list(info: Info) -> Path:
    """In v3: the first name in LeRobot's order that no list of episodes has."""
    places = (divmod(number, info.chunk_size) for number in count())
    paths = (info.root / f"meta/episodes/chunk-{chunk:03d}/file-{file:03d}.parquet" for chunk, file in places)
    return next(path for path in paths if not as_spelled(path).exists())


def _lists_of(meta: Path, name: str) -> list[SourceFile]:
    return _existing(meta / f"{name}s.jsonl") + _existing(meta / f"{name}s.parquet")


def _existing(path: Path) -> list[SourceFile]:
    return [SourceFile.at(path)] if as_spelled(path).is_file() else []


def _tables_below(folder: Path) -> list[SourceFile]:
    """Whatever their names, as LeRobot takes them: early v3 datasets have `file_000.parquet`."""
    chunks = [chunk for chunk in children(folder) if chunk.is_dir()] if folder.is_dir() else []
    return [
        file
        for chunk in chunks
        for path in children(chunk)
        if path.suffix.lower() == ".parquet"
        for file in _existing(path)
    ]


def _version(files: list[SourceFile]) -> str:
    return digest(list(map(tuple, files)))  # plain tuples print several times faster
