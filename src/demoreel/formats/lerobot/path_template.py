"""The patterns in info.json that say where files lie, such as `data/chunk-{chunk_index:03d}/...`."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from functools import lru_cache
from operator import attrgetter
from pathlib import Path, PureWindowsPath
from string import Formatter

from demoreel.storage.files import SourceFile
from demoreel.storage.folders import as_spelled
from demoreel.storage.locations import as_path, is_remote, scanned

_NUMBER_FORMAT = re.compile(r"(0[0-9]{1,2})?d?")


class PathTemplate:
    """Raises ValueError for a pattern that has other blanks than `numbers`, or that leads out of `root`."""

    def __init__(self, root: Path, pattern: str, numbers: tuple[str, ...], video_key: str = "") -> None:
        self._root = root
        self._pattern = pattern.replace("{video_key}", video_key.replace("{", "{{").replace("}", "}}"))
        if PureWindowsPath(self._pattern).anchor or ".." in PureWindowsPath(self._pattern).parts:
            raise ValueError(f"the path {self._pattern!r} leads out of the dataset's folder")
        self._parts = [part for part in self._pattern.split("/") if part not in ("", ".")]
        self._levels = [_expression(part, numbers) for part in self._parts]
        if not self._parts or f"{{{numbers[-1]}" not in self._pattern:
            raise ValueError(f"the path {self._pattern!r} lacks {{{numbers[-1]}}}")
        self.path: Callable[..., str] = lru_cache(4)(self._path)  # in v3, thousands of episodes in a row share a file

    def as_written(self) -> "PathTemplate":
        """One whose `path` does not look for another spelling, which would list remote folders one after another."""
        plain = copy(self)
        plain.path = (f"{self._root}/".replace("{", "{{").replace("}", "}}") + "/".join(self._parts)).format
        return plain

    def _path(self, **numbers: int) -> str:
        if is_remote(self._root):
            return str(as_spelled(self._root / "/".join(self._parts).format(**numbers)))
        path = str(self._root) + "".join(os.sep + part.format(**numbers) for part in self._parts)
        return path if os.path.lexists(path) else str(as_spelled(Path(path)))

    def numbers(self, file: SourceFile) -> dict[str, int]:
        """What fills the blanks for one of `files()`."""
        names = as_path(file.path).parts[-len(self._levels) :]
        matches = (level.fullmatch(name) for level, name in zip(self._levels, names, strict=True))
        return {key: int(value) for match in matches if match for key, value in match.groupdict().items()}

    def files(self) -> list[SourceFile]:
        """Those that exist, in order. Every open does this for every file, hence no `Path`."""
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


def _expression(part: str, numbers: tuple[str, ...]) -> re.Pattern[str]:
    expression = ""
    for literal, name, style, conversion in Formatter().parse(part):
        stem, dot, extension = literal.rpartition(".")
        either_case = f"{re.escape(stem + dot)}(?:{re.escape(extension)}|{re.escape(extension.upper())})"
        expression += either_case if dot and name is None else re.escape(literal)
        if name is None:
            continue
        if name not in numbers or conversion or not _NUMBER_FORMAT.fullmatch(style or ""):
            raise ValueError(f"the path {part!r} has a blank that is not one of {', '.join(numbers)}")
        expression += "[0-9]+" if f"<{name}>" in expression else f"(?P<{name}>[0-9]+)"
    return re.compile(expression)


def _entries(folder: str) -> list[os.DirEntry[str]]:
    with suppress(OSError), scanned(folder) as entries:  # whatever should be in it is reported as missing
        return sorted(entries, key=attrgetter("name"))
    return []
