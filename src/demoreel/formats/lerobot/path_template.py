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
_NUMBER_NAME = re.compile(r"chunk|file|episode|index|idx|num|^(ep|id?|n)$")


class PathTemplate:
    """A pattern with a blank for the number of a file, and perhaps for those of its chunk and its camera's key.

    Hand-made datasets give these other names, so they are told by their places and renamed to `chunk` and `file`.
    Raises ValueError for a pattern with any more blanks, or that leads out of `root`.

    Attributes:
        is_per_episode: The number of a file is that of its one episode. Otherwise the episode's metadata gives it.
    """

    def __init__(self, root: Path, pattern: str, video_key: str = "", *, is_shared: bool, episodes: int) -> None:
        self._root = root
        self._pattern, file_blank = _with_usual_blanks(pattern, video_key)
        if PureWindowsPath(self._pattern).anchor or ".." in PureWindowsPath(self._pattern).parts:
            raise ValueError(f"the path {self._pattern!r} leads out of the dataset's folder")
        self._parts = [part for part in self._pattern.split("/") if part not in ("", ".")]
        self._levels = list(map(_expression, self._parts))
        self.is_per_episode = not is_shared or ("episode" in file_blank and len(self.files()) == episodes)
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


def _with_usual_blanks(pattern: str, video_key: str) -> tuple[str, str]:
    """The pattern with the camera filled in and its numbers renamed, and the name that the file's number had."""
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


def _entries(folder: str) -> list[os.DirEntry[str]]:
    with suppress(OSError), scanned(folder) as entries:  # whatever should be in it is reported as missing
        return sorted(entries, key=attrgetter("name"))
    return []
