"""List the files at or below a path with their sizes and times, to tell later whether any has changed."""

import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from demoreel.errors import DataError, RefusedError
from demoreel.storage.cache import digest
from demoreel.storage.files import SourceFile, children
from demoreel.storage.locations import Location, forget_listings, is_remote
from demoreel.storage.remote.uploads import at_once

Listing = list[tuple[str, int, int, int]]  # each file's name, size and times


def files_digest(root: Path, *others: Path) -> str:
    """Return a digest of the names, sizes and times, or remote versions, of the files at or below these paths."""
    return digest(list_files(root, *others))


def list_files(root: Location, *others: Location) -> Listing:
    for path in (root, *others):
        forget_listings(path)
    each = (_objects_below(path) if is_remote(path) else _files_below(path, set()) for path in (root, *others))
    files = list(chain.from_iterable(each))
    return [(os.path.relpath(file.path, root), *file[1:]) for file in files]


def _objects_below(root: Location) -> Iterator[SourceFile]:
    """A service that fails raises, as a fingerprint that lacked files would have a sound output replaced."""

    def look(path: Location) -> tuple[list[Location], list[SourceFile]]:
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


def _files_below(path: Location, visited: set[str]) -> Iterator[SourceFile]:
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
