"""Keep what was learnt from a dataset in the user's cache folder. Any fault here costs time, never a result."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from demoreel.errors import DataError
from demoreel.storage.cache_file import Draft, Entry, StoredEntry, seal
from demoreel.storage.cache_settings import cache_folder
from demoreel.storage.files import SourceFile
from demoreel.storage.locations import Location, as_path, is_remote
from demoreel.storage.outputs import remove, write_then_rename
from demoreel.version import __version__

# Raise this with any change to what an entry holds or means. Older entries are then rebuilt.
_REVISION = 9
# A key of `meta`, true if the arrays hold times of files. An imported index cannot carry those over to a copy.
HOLDS_FILE_TIMES = "holds_file_times"
_LABEL = "source"
_OWN_FOLDER = re.compile(r"dataset-[0-9a-f]{32}")
_OWN_FILE = re.compile(rf"[0-9a-f]{{32}}\.(entry|local|lock|part|seal)|{_LABEL}")


class Supplier(Protocol):
    """Takes part in building entries, while an index is built or imported."""

    def supply(self, dataset: str, name: object) -> Draft | None:
        """The entry from elsewhere, or None to have it built."""

    def cannot_store(self, dataset: str, error: Exception) -> None: ...


# For the whole process, as readers work on many threads.
entry_suppliers: list[Supplier] = []
entry_watchers: list[Callable[[StoredEntry], None]] = []  # each is shown every entry that is found or built


def release() -> str:
    """Entries of one release mean the same on every machine."""
    return f"{__version__} (index revision {_REVISION})"


def digest(value: object) -> str:
    return hashlib.blake2b(ascii(value).encode(), digest_size=16).hexdigest()


class Cache:
    """The entries of one dataset. Each has a name, and holds for as long as `depends_on` stays the same.

    `depends_on` is any value with a faithful `repr`: the `SourceFile`s read, and the options that matter.
    Without `is_portable`, entries describe the files on this disk, and never travel to another machine.
    """

    def __init__(self, dataset: Location, is_portable: bool = True) -> None:
        self.dataset, self._is_portable = dataset, is_portable
        self.folder = cache_folder() / f"dataset-{digest(str(dataset))}"

    def load(self, name: object, depends_on: object, build: Callable[[], Draft]) -> Entry:
        """The entry, built now if need be, and kept only in memory if the cache cannot be written."""
        if stored := self.store(name, depends_on, build):
            with suppress(OSError, DataError):  # cleared by another process since it was verified
                return stored.load()
        return build().in_memory()

    def store(self, name: object, depends_on: object, build: Callable[[], Draft]) -> StoredEntry | None:
        """The entry on disk, built now if need be. None if the cache cannot be written."""
        stored = _current(*self._place(name, depends_on)) or self._built(name, depends_on, build)
        if stored and self._is_portable:
            for watcher in tuple(entry_watchers):
                watcher(replace(stored, key=(str(self.dataset), name)))
        return stored

    def has(self, name: object) -> bool:
        """Whether an entry of this name was built here, though it may no longer hold."""
        return os.path.isfile(self._place(name, None)[0])  # noqa: PTH113  # which, unlike Path's, never raises

    def entry_files(self) -> list[Path]:
        """Those on disk now, but for copies of frames, which are no part of an index."""
        return [path for path in sorted(self.folder.glob("*.entry")) if StoredEntry.is_without_blobs(str(path))]

    def made_folder(self) -> Path:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # it may hold data that others may not read
        (self.folder / _LABEL).write_bytes(os.fsencode(self.dataset))
        return self.folder

    def _place(self, name: object, depends_on: object) -> tuple[Path, str]:
        suffix = "entry" if self._is_portable else "local"
        return self.folder / f"{digest(name)}.{suffix}", digest((__version__, _REVISION, name, depends_on))

    def _built(self, name: object, depends_on: object, build: Callable[[], Draft]) -> StoredEntry | None:
        from filelock import FileLock

        path, fingerprint = self._place(name, depends_on)
        dataset, suppliers = str(self.dataset), tuple(entry_suppliers) if self._is_portable else ()
        try:
            self.made_folder()
            with FileLock(path.with_suffix(".lock")):  # of many ranks, one builds and the others wait
                if stored := _current(path, fingerprint):
                    return stored
                supplied = next(filter(None, (supplier.supply(dataset, name) for supplier in suppliers)), None)
                _write(self.dataset, path, lambda: supplied or build(), fingerprint)
                return _current(path, fingerprint)
        except (OSError, NotImplementedError) as error:  # the latter: a file system without locks
            for supplier in suppliers:
                supplier.cannot_store(dataset, error)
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


def _write(dataset: Location, path: Path, build: Callable[[], Draft], fingerprint: str) -> None:
    partial = path.with_suffix(".part")  # one name is enough, as the writer holds the lock
    # A draft may read the source as it is written. An entry has a checksum, so a power cut does no harm.
    with write_then_rename(path, partial, durable=False) as out:
        draft = build()
        draft.write(out, fingerprint)
    if not draft.blobs:
        with suppress(DataError):  # cleared by another process
            seal(SourceFile.at(path))


@dataclass(frozen=True)
class CachedDataset:
    """What the cache holds for one dataset."""

    source: str
    folder: Path
    size: int

    def is_below(self, path: Location) -> bool:
        """Whether the dataset is, or was, at or below `path`."""
        if is_remote(self.source) or is_remote(path):
            return is_remote(self.source) == is_remote(path) and as_path(self.source).is_relative_to(as_path(path))
        return Path(os.path.realpath(self.source)).is_relative_to(os.path.realpath(as_path(path)))

    def clear(self) -> None:
        for file in _own_files(self.folder):
            remove(file)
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
