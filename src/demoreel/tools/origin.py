"""The dataset that an output is made from, and the fingerprint that tells when it has changed."""

import copy
import json
import os
from collections.abc import Iterator
from dataclasses import asdict
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from demoreel.dataset.source import Source
from demoreel.dataset.view import View
from demoreel.errors import DataError
from demoreel.formats import opening
from demoreel.formats.saved_meaning import meaning_to_json
from demoreel.storage.cache import digest
from demoreel.storage.files import SourceFile
from demoreel.storage.folders import children
from demoreel.storage.locations import as_path, is_remote, look_again
from demoreel.storage.remote.retries import RefusedError
from demoreel.storage.remote.uploads import at_once

_NOT_CONTENT = ("checksums", "format")
_Listing = list[tuple[str, int, int, int]]  # each file's name, size and times


class Origin:
    def __init__(self, data: View | str | os.PathLike[str]) -> None:
        if not isinstance(data, View | str | os.PathLike):
            raise TypeError(f"Give a path or what demoreel.open returns, not {type(data).__name__}.")
        self.given = data if isinstance(data, View) else opening.open(data)
        self._listed = self._files_now()
        # This opens it again, which refuses files that have changed. So the fingerprint is of what was given.
        self.data = copy.copy(self.given)

    @cached_property
    def options(self) -> dict[str, Any]:
        """The keywords of `open` that bear on the values."""
        given = asdict(self.given.source.options)
        if given["fps"] is not None:
            given["fps"] = float(given["fps"])  # 30, 30.0 and NumPy's 30 are one rate
        return {name: value for name, value in given.items() if value is not None and name not in _NOT_CONTENT}

    @cached_property
    def fingerprint(self) -> str:
        """Of the files' names, sizes and times, the options, the selection, the edits and the meaning.

        No content is read. The meaning is in it because it decides values, such as colours and the order of joints.
        """
        options = sorted((name, value) for name, value in self.options.items() if name != "split")
        edits = filter(None, [self.given.source.edits])
        files = "".join(map(digest, self._listed))
        meaning = json.dumps(meaning_to_json(self.given.source), sort_keys=True)
        return digest((files, options, self.given.episodes.tolist(), self.given.fingerprint, meaning, *edits))

    def require_unchanged(self) -> None:
        if (now := self._files_now()) != self._listed and not self._is_only_touched(now):
            paths = " or ".join(map(str, self.given.paths))
            raise DataError(f"{paths} changed while it was being read. Try again once nothing writes to it.")

    def _is_only_touched(self, now: list[_Listing]) -> bool:
        """Whether nothing but status-change times differ, and the content is the same, as after `chmod`."""
        if [file[:3] for file in chain(*now)] != [file[:3] for file in chain(*self._listed)]:
            return False
        try:
            copy.copy(self.data)
        except DataError:
            return False
        return True

    def _files_now(self) -> list[_Listing]:
        source = self.given.source
        return list(map(_listing_of_source, source.merged or [source]))


def _listing_of_source(source: Source) -> _Listing:
    root = source.path
    sidecar = [root.with_suffix(".json")] if root.is_file() else []  # such as ManiSkill's, which may come later
    return _listing(root, *sidecar, *map(as_path, source.linked_files))


def files_digest(root: Path, *others: Path) -> str:
    """Of the names, sizes and times, or remote versions, of the files at or below these paths."""
    return digest(_listing(root, *others))


def files_record(root: Path) -> tuple[str, int]:
    """For `still_holds`: a digest of the files at or below a path, and the latest status change among them."""
    files = _listing(root)
    return digest(files), max((touched_ns for *_, touched_ns in files), default=0)


def still_holds(root: Path, then: str, newest_ns: int) -> bool:
    """Whether every file of a record is as it was. On a disk, more may have been added."""
    return digest([file for file in _listing(root) if is_remote(root) or file[-1] <= newest_ns]) == then


def _listing(root: Path, *others: Path) -> _Listing:
    for path in (root, *others):
        look_again(path)
    each = (_objects_below(path) if is_remote(path) else _files_below(path, set()) for path in (root, *others))
    files = list(chain.from_iterable(each))
    return [(os.path.relpath(file.path, root), *file[1:]) for file in files]


def _objects_below(root: Path) -> Iterator[SourceFile]:
    """A service that fails raises, as a fingerprint that lacked files would have a sound output replaced."""

    def look(path: Path) -> tuple[list[Path], list[SourceFile]]:
        try:
            inside = children(path) if path.is_dir() else [path]
            return [one for one in inside if one.is_dir()], [SourceFile.at(one) for one in inside if one.is_file()]
        except RefusedError:  # such as a file beside the one that a link is signed for
            return [], []

    level = [root]
    while level:
        found = at_once(look, level)
        level = [folder for folders, _ in found for folder in folders]
        yield from (file for _, files in found for file in files)


def _files_below(path: Path, visited: set[str]) -> Iterator[SourceFile]:
    """Links are followed, as readers follow them. What cannot be listed or found is no part of what they read."""
    try:
        if not path.is_dir():
            yield SourceFile.at(path)
        elif (real := os.path.realpath(path)) not in visited:
            visited.add(real)
            for child in children(path):
                yield from _files_below(child, visited)
    except (DataError, OSError):
        return
