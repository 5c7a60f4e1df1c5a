"""Keep what was learnt from a dataset in the user's cache folder. Any fault here costs time, never a result."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs

from demoreel import __version__
from demoreel.errors import DataError
from demoreel.storage.cache_file import Draft, Entry, StoredEntry
from demoreel.storage.files import SourceFile

# Raise this with any change to what an entry holds or means. Older entries are then rebuilt.
_REVISION = 5
_LABEL = "source"
_OWN_FOLDER = re.compile(r"dataset-[0-9a-f]{32}")
_OWN_FILE = re.compile(rf"[0-9a-f]{{32}}\.(entry|lock|part)|{_LABEL}")


def cache_folder() -> Path:
    chosen = os.environ.get("DEMOREEL_CACHE")
    try:
        return Path(chosen or platformdirs.user_cache_dir("demoreel")).expanduser().absolute()
    except RuntimeError:  # a user with no home, as in some containers, gets a cache that cannot be written
        return Path(os.devnull, "demoreel")


def digest(value: object) -> str:
    return hashlib.blake2b(ascii(value).encode(), digest_size=16).hexdigest()


class Cache:
    """The entries of one dataset. Each has a name, and holds for as long as `depends_on` stays the same.

    `depends_on` is any value with a faithful `repr`: the `SourceFile`s read, and the options that matter.
    """

    def __init__(self, dataset: Path) -> None:
        self._dataset = dataset
        self._folder = cache_folder() / f"dataset-{digest(str(dataset))}"

    def load(self, name: object, depends_on: object, build: Callable[[], Draft]) -> Entry:
        """The entry, built now if need be, and kept only in memory if the cache cannot be written."""
        if stored := self.store(name, depends_on, build):
            with suppress(OSError, DataError):  # cleared by another process since it was verified
                return stored.load()
        return build().in_memory()

    def store(self, name: object, depends_on: object, build: Callable[[], Draft]) -> StoredEntry | None:
        """The entry on disk, built now if need be. None if the cache cannot be written."""
        path = self._folder / f"{digest(name)}.entry"
        fingerprint = digest((__version__, _REVISION, name, depends_on))
        if stored := _current(path, fingerprint):
            return stored
        from filelock import FileLock

        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / _LABEL).write_bytes(os.fsencode(self._dataset))
            with FileLock(path.with_suffix(".lock")):  # of many ranks, one builds and the others wait
                if stored := _current(path, fingerprint):
                    return stored
                _write(path, build(), fingerprint)
                return _current(path, fingerprint)
        except (OSError, NotImplementedError):  # the latter: a file system without locks
            return None


def also_depend_on(meta: dict[str, Any], files: Iterable[SourceFile]) -> None:
    """Tie an entry to files that only its building revealed, such as the targets of links."""
    meta["also_depends_on"] = list(files)


def _current(path: Path, fingerprint: str) -> StoredEntry | None:
    stored = StoredEntry.verified(str(path), fingerprint)
    try:
        others = stored.meta.get("also_depends_on", []) if stored else []
        return stored if all(SourceFile.at(other[0]) == tuple(other) for other in others) else None
    except DataError:
        return None


def _write(path: Path, draft: Draft, fingerprint: str) -> None:
    partial = path.with_suffix(".part")  # one name is enough, as the writer holds the lock
    try:
        with partial.open("wb") as out:
            draft.write(out, fingerprint)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@dataclass(frozen=True)
class CachedDataset:
    """What the cache holds for one dataset."""

    source: str
    folder: Path
    size: int

    def is_below(self, path: Path) -> bool:
        """Whether the dataset is, or was, at or below `path`."""
        return Path(os.path.realpath(self.source)).is_relative_to(os.path.realpath(path.expanduser()))

    def clear(self) -> None:
        for file in _own_files(self.folder):
            file.unlink(missing_ok=True)
        with suppress(OSError):  # someone else's file is in it
            self.folder.rmdir()


def cached_datasets() -> Iterator[CachedDataset]:
    """Only what demoreel wrote is listed, as DEMOREEL_CACHE may name a folder that holds other things."""
    for folder in sorted(cache_folder().glob("dataset-*")):
        if _OWN_FOLDER.fullmatch(folder.name) and folder.is_dir() and not folder.is_symlink():
            source, size = "(unknown)", 0
            with suppress(OSError):
                size = sum(file.stat().st_size for file in _own_files(folder))
                source = os.fsdecode((folder / _LABEL).read_bytes())
            yield CachedDataset(source, folder, size)


def _own_files(folder: Path) -> list[Path]:
    return [file for file in folder.iterdir() if _OWN_FILE.fullmatch(file.name) and file.is_file()]
