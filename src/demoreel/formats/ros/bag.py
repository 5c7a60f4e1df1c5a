"""One recording: its files, what its metadata declares, and its messages."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from demoreel.errors import DataError, Problem, counted
from demoreel.formats.ros import containers
from demoreel.formats.ros.finding import METADATA, METADATA_KEY, SUFFIX, bag_files
from demoreel.formats.ros.records import Message
from demoreel.storage.documents import read_document
from demoreel.storage.file_errors import raise_if_transient
from demoreel.storage.files import SourceFile
from demoreel.storage.folders import natural_key
from demoreel.storage.locations import as_path


@dataclass(frozen=True)
class Bag:
    path: Path  # a file, or the folder of a ROS 2 bag
    files: list[SourceFile]
    companions: list[SourceFile]  # the metadata and write-ahead logs

    @classmethod
    def at(cls, path: Path) -> "Bag":
        paths = bag_files(path) if path.is_dir() else [path]
        others = [path / METADATA, *(as_path(f"{file}{containers.LOG_SUFFIX}") for file in paths)]
        files = [SourceFile.at(file) for file in paths if not path.is_dir() or file.exists()]
        return cls(path, files, [SourceFile.at(other) for other in others if other.exists()])


@dataclass
class Scan:
    """One pass over a bag. It gives one unbroken stretch, so that steps on either side of a loss are not neighbours."""

    bag: Bag
    problems: list[str] = field(default_factory=list)
    kind: str = ""
    ends_early: bool = False
    declared: dict[str, Any] = field(default_factory=dict)

    def messages(self) -> Iterator[tuple[int, Message]]:
        """Each with the number of its file."""
        numbers, count = {as_path(file.path).name: number for number, file in enumerate(self.bag.files)}, 0
        names = self._names(list(numbers))
        for position, name in enumerate(names):
            try:
                if name not in numbers:
                    path = self.bag.path / name
                    raise DataError(Problem(f"{path} is missing. Finish the copy.", "missing-file", file=path))
                file = self.bag.files[numbers[name]]
                self.kind = containers.kind_of(file)
                for message in containers.messages(file):
                    count += 1
                    yield numbers[name], message
            except DataError as error:
                self.problems.append(str(raise_if_transient(error)))
                self.ends_early = bool(count)
                if count and (later := names[position + 1 :]):
                    text = f"{self.bag.path} is read up to the damage, without its last {counted(len(later), 'file')}."
                    self.problems.append(Problem(text, "missing-rows", file=self.bag.path / later[0]))
                    return
        if not self.problems and count < (expected := self.declared.get("message_count", 0)):
            text = f"{self.bag.path / METADATA} counts {counted(expected, 'message')}, and the bag holds {count:,}."
            self.problems.append(Problem(text, "missing-rows", file=self.bag.path, expected=expected, found=count))

    def _names(self, found: list[str]) -> list[str]:
        """The files that the metadata lists, or without it those that are there."""
        if not self.bag.path.is_dir():
            return found
        try:
            self.declared = _declared(self.bag.path / METADATA)
        except DataError as error:
            self.problems.append(Problem(str(raise_if_transient(error)), "bad-metadata", file=self.bag.path / METADATA))
            return found
        listed = {PurePosixPath(str(name)).name for name in self.declared["relative_file_paths"]}
        # Old releases list a file without its suffix, and people unpack a file and leave the list as it was.
        by_stem = {SUFFIX.sub("", name): name for name in found}
        names = {name if name in found else by_stem.get(SUFFIX.sub("", name), name) for name in listed}
        if len(names) == len(found) == 1:  # renamed
            return found
        unlisted = [name for stem, name in by_stem.items() if stem not in {SUFFIX.sub("", name) for name in names}]
        for name in unlisted:
            text = f"{self.bag.path / METADATA} does not list {name}, so that is not read. Run `ros2 bag reindex`."
            self.problems.append(Problem(text, "bad-metadata", file=self.bag.path / METADATA))
        return sorted(names, key=natural_key)


def _declared(path: Path) -> dict[str, Any]:
    declared: Any = read_document(path).get(METADATA_KEY)
    try:
        counts = [topic["message_count"] for topic in declared["topics_with_message_count"] or []]
        is_whole = declared["version"] and isinstance(declared["relative_file_paths"], list)
        if is_whole and isinstance(declared["message_count"], int) and (counts or not declared["message_count"]):
            return declared
    except (KeyError, TypeError):
        pass
    raise DataError(f"{path} is cut off or malformed. The bag is read without it; `ros2 bag reindex` writes it again.")


def lost_metadata(root: Path, paths: list[Path]) -> list[str]:
    """ROS 2 names a bag's files after its folder, and writes the metadata when the recording ends."""
    problems: dict[Path, str] = {}
    for path in paths if root.is_dir() else []:
        metadata = path.parent / METADATA
        if re.fullmatch(rf"{re.escape(path.parent.name)}(_0)?\.(mcap|db3)(\.zstd)?", path.name):
            state, code = ("unreadable", "bad-metadata") if metadata.exists() else ("missing", "missing-file")
            text = (
                f"{metadata} is {state}, as an interrupted recording leaves it, so each file beside it is an episode. "
                "Run `ros2 bag reindex`."
            )
            problems[metadata] = Problem(text, code, file=metadata)
    return list(problems.values())
