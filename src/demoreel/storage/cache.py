"""Keep what was learnt from a dataset in the user's cache folder. Any fault here costs time, never a result.

An entry is one file: blobs, named arrays, a JSON footer, and then a checksum.
"""

import hashlib
import json
import math
import mmap
import os
import re
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from demoreel.errors import DamageError, DataError, Problem
from demoreel.storage.cache_settings import cache_folder
from demoreel.storage.files import SourceFile
from demoreel.storage.locations import Location, as_path, is_remote
from demoreel.storage.open_files import OpenFile
from demoreel.storage.outputs import remove, write_then_rename
from demoreel.version import __version__

MAPPED_PAST_BYTES = 64 << 20
_MAGIC = b"demoreel"
_TRAILER = struct.Struct("<QI8s")  # footer size, CRC-32 of the arrays and the footer, magic
_BLOBS = "@blobs"  # the array that lists them
_BLOB = np.dtype([("offset", "<i8"), ("size", "<i8"), ("checksum", "<u4")])
_PROBLEM = "\0problem"  # the key of an object that stands for one
_ALIGNMENT = 64
_CHECK_BLOCK = 1 << 20
_UNREADABLE = (DataError, OSError, ValueError, KeyError, TypeError, RecursionError)
# Raise this with any change to what an entry holds or means. Older entries are then rebuilt.
_REVISION = 9
# A key of `meta`, true if the arrays hold times of files. An imported index cannot carry those over to a copy.
HOLDS_FILE_TIMES = "holds_file_times"
_LABEL = "source"
_OWN_FOLDER = re.compile(r"dataset-[0-9a-f]{32}")
_OWN_FILE = re.compile(rf"[0-9a-f]{{32}}\.(entry|local|lock|part|seal)|{_LABEL}")


@dataclass(frozen=True)
class Pieces:
    """An array that arrives as consecutive blocks of rows, so that it is written without being held whole."""

    shape: tuple[int, ...]
    dtype: np.dtype
    blocks: Iterable[np.ndarray]

    def joined(self) -> np.ndarray:
        array, start = np.empty(self.shape, self.dtype), 0
        for block in self.checked_blocks():
            array[start : start + len(block)] = block
            start += len(block)
        return array

    def checked_blocks(self) -> Iterator[np.ndarray]:
        """Yield the blocks. Fail if they do not fill the array, as rows would be unset or shifted."""
        rows = 0
        for block in self.blocks:
            rows += len(block)
            if rows > self.shape[0] or (len(block) and block.shape[1:] != tuple(self.shape[1:])):
                raise AssertionError(f"A block of {block.shape} does not fit in an array of {self.shape}.")
            if len(block):
                yield block
        if rows != self.shape[0]:
            raise AssertionError(f"Blocks of {rows} rows in all do not fill an array of {self.shape}.")


@dataclass(frozen=True)
class Draft:
    """An entry to be stored. Arrays are written in order and `meta` last, so consuming `Pieces` may add to it.

    `blobs` are for what is too large to verify whole. They are read one by one, with `StoredEntry.blob`.
    """

    meta: dict[str, Any] = field(default_factory=dict)
    arrays: Mapping[str, np.ndarray | Pieces] = field(default_factory=dict)
    blobs: Iterable[bytes] = ()

    def in_memory(self) -> "Entry":
        arrays = {name: array.joined() if isinstance(array, Pieces) else array for name, array in self.arrays.items()}
        return Entry(from_json(to_json(self.meta)), arrays)  # through JSON, to equal what a file would give

    def write(self, out: IO[bytes], fingerprint: str) -> None:
        checksum, layout = 0, {}

        def put(data: Any) -> None:
            nonlocal checksum
            checksum = zlib.crc32(data, checksum)
            out.write(data)

        table = np.fromiter(_write_blobs(self.blobs, out), _BLOB)
        blob_bytes = out.tell()
        for name, array in {**({_BLOBS: table} if len(table) else {}), **self.arrays}.items():
            put(bytes(-out.tell() % _ALIGNMENT))
            layout[name] = [out.tell(), list(map(int, array.shape)), dtype_to_descr(np.dtype(array.dtype))]
            for block in array.checked_blocks() if isinstance(array, Pieces) else [array]:
                put(np.ascontiguousarray(block, array.dtype).reshape(-1).view(np.uint8))
        footer = {"fingerprint": fingerprint, "blob_bytes": blob_bytes, "layout": layout, "meta": self.meta}
        put(text := to_json(footer))
        out.write(_TRAILER.pack(len(text), checksum, _MAGIC))


@dataclass(frozen=True)
class Entry:
    """An entry that has been loaded."""

    meta: dict[str, Any]
    arrays: dict[str, np.ndarray]


@dataclass(frozen=True)
class StoredEntry:
    """An entry on disk whose arrays and footer have been verified."""

    file: SourceFile
    meta: dict[str, Any]
    layout: dict[str, list[Any]]
    key: tuple[str, object] = ("", None)  # the dataset and the name that it was asked for by

    @property
    def has_blobs(self) -> bool:
        return _BLOBS in self.layout

    @classmethod
    def verified(cls, path: str, fingerprint: str) -> "StoredEntry | None":
        """Open an entry, or return None if it is absent, damaged or stale. A sealed entry is not read through."""
        try:
            file = SourceFile.at(path)
            opened = OpenFile(path)  # not pooled: Windows cannot replace a stale entry while it is open
            end = file.size - _TRAILER.size
            footer, checksum = _footer(opened, end)
            if footer["fingerprint"] != fingerprint:
                return None
            stored = cls(file, footer["meta"], footer["layout"])
            if _is_sealed(file):
                return stored
            found, block = 0, memoryview(bytearray(min(end, _CHECK_BLOCK)))
            for start in range(footer["blob_bytes"], end, _CHECK_BLOCK):
                opened.read_into(start, block[: end - start])
                found = zlib.crc32(block[: end - start], found)
            if found != checksum:
                return None
            if not stored.has_blobs:
                _seal(file)
            return stored
        except _UNREADABLE:
            return None

    @staticmethod
    def is_without_blobs(path: str) -> bool:
        """Tell from its footer whether a file is an entry that holds no blobs."""
        try:
            return _BLOBS not in _footer(OpenFile(path), SourceFile.at(path).size - _TRAILER.size)[0]["layout"]
        except _UNREADABLE:
            return False

    def blob(self, number: int) -> bytearray:
        """Read one blob. Raises DataError if the entry is gone or damaged, and removes a damaged one."""
        opened = self.file.open()
        listed = opened.read(self.layout[_BLOBS][0] + number * _BLOB.itemsize, _BLOB.itemsize)
        offset, size, checksum = np.frombuffer(listed, _BLOB).item()
        data = opened.read(offset, size)
        if zlib.crc32(data) != checksum:
            with suppress(OSError):
                Path(self.file.path).unlink()
            raise DamageError(f"{self.file.path} is damaged. Run `demoreel cache clear`.")
        return data

    def load(self) -> Entry:
        """Small entries are read into memory. Large ones are mapped, so that ranks and workers share their pages."""
        opened = self.file.open()
        data: Any
        if self.file.size > MAPPED_PAST_BYTES:
            # Safe from SIGBUS: entries are replaced or unlinked, never shortened.
            data = mmap.mmap(opened.descriptor, 0, access=mmap.ACCESS_READ)
        else:
            data = np.empty(self.file.size, np.uint8)
            opened.read_into(0, data.data)
        arrays = {}
        for name, (offset, shape, description) in self.layout.items():
            dtype = descr_to_dtype(description)
            arrays[name] = np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape)
        return Entry(self.meta, arrays)


class Supplier(Protocol):
    """Something that takes part in building entries, while an index is built or imported."""

    def supply(self, dataset: str, name: object) -> Draft | None:
        """Return the entry from elsewhere, or None to have it built."""

    def cannot_store(self, dataset: str, error: Exception) -> None: ...


# For the whole process, as readers work on many threads.
entry_suppliers: list[Supplier] = []
entry_watchers: list[Callable[[StoredEntry], None]] = []  # each is shown every entry that is found or built


def release() -> str:
    """Name this release. Its entries mean the same on every machine."""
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
        """Return the entry, built now if need be, and kept only in memory if the cache cannot be written."""
        if stored := self.store(name, depends_on, build):
            with suppress(OSError, DataError):  # cleared by another process since it was verified
                return stored.load()
        return build().in_memory()

    def store(self, name: object, depends_on: object, build: Callable[[], Draft]) -> StoredEntry | None:
        """Return the entry on disk, built now if need be, or None if the cache cannot be written."""
        stored = _find_current(*self._place(name, depends_on)) or self._build(name, depends_on, build)
        if stored and self._is_portable:
            for watcher in tuple(entry_watchers):
                watcher(replace(stored, key=(str(self.dataset), name)))
        return stored

    def has(self, name: object) -> bool:
        """Tell whether an entry of this name was built here, though it may no longer hold."""
        return os.path.isfile(self._place(name, None)[0])  # noqa: PTH113  # which, unlike Path's, never raises

    def entry_files(self) -> list[Path]:
        """List the entries on disk, except for copies of frames, which are no part of an index."""
        return [path for path in sorted(self.folder.glob("*.entry")) if StoredEntry.is_without_blobs(str(path))]

    def made_folder(self) -> Path:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # it may hold data that others may not read
        (self.folder / _LABEL).write_bytes(os.fsencode(self.dataset))
        return self.folder

    def _place(self, name: object, depends_on: object) -> tuple[Path, str]:
        suffix = "entry" if self._is_portable else "local"
        return self.folder / f"{digest(name)}.{suffix}", digest((__version__, _REVISION, name, depends_on))

    def _build(self, name: object, depends_on: object, build: Callable[[], Draft]) -> StoredEntry | None:
        from filelock import FileLock

        path, fingerprint = self._place(name, depends_on)
        dataset, suppliers = str(self.dataset), tuple(entry_suppliers) if self._is_portable else ()
        try:
            self.made_folder()
            with FileLock(path.with_suffix(".lock")):  # of many ranks, one builds and the others wait
                if stored := _find_current(path, fingerprint):
                    return stored
                supplied = next(filter(None, (supplier.supply(dataset, name) for supplier in suppliers)), None)
                # One name is enough for the unfinished file, as the writer holds the lock.
                # A draft may read the source as it is written. An entry has a checksum, so a power cut does no harm.
                with write_then_rename(path, path.with_suffix(".part"), durable=False) as out:
                    draft = supplied or build()
                    draft.write(out, fingerprint)
                if not draft.blobs:
                    with suppress(DataError):  # cleared by another process
                        _seal(SourceFile.at(path))
                return _find_current(path, fingerprint)
        except (OSError, NotImplementedError) as error:  # the latter: a file system without locks
            for supplier in suppliers:
                supplier.cannot_store(dataset, error)
            return None


def also_depend_on(meta: dict[str, Any], files: Iterable[SourceFile]) -> None:
    """Tie an entry to files that only its building revealed, such as the targets of links."""
    meta["also_depends_on"] = list(files)


def _find_current(path: Path, fingerprint: str) -> StoredEntry | None:
    stored = StoredEntry.verified(str(path), fingerprint)
    try:
        others = stored.meta.get("also_depends_on", []) if stored else []
        return stored if all(SourceFile.at(other[0]) == tuple(other) for other in others) else None
    except DataError:
        return None


@dataclass(frozen=True)
class CachedDataset:
    """What the cache holds for one dataset."""

    source: str
    folder: Path
    size: int

    def is_below(self, path: Location) -> bool:
        """Tell whether the dataset is, or was, at or below `path`."""
        if is_remote(self.source) or is_remote(path):
            return is_remote(self.source) == is_remote(path) and as_path(self.source).is_relative_to(as_path(path))
        return Path(os.path.realpath(self.source)).is_relative_to(os.path.realpath(as_path(path)))

    def clear(self) -> None:
        for file in _own_files(self.folder):
            remove(file)
        with suppress(OSError):  # someone else's file is in it
            self.folder.rmdir()


def cached_datasets() -> Iterator[CachedDataset]:
    """List only what demoreel wrote, as DEMOREEL_CACHE may name a folder that holds other things."""
    for folder in sorted(cache_folder().glob("dataset-*")):
        if _OWN_FOLDER.fullmatch(folder.name) and folder.is_dir() and not folder.is_symlink():
            source, size = "(unknown)", 0
            with suppress(OSError):
                size = sum(file.stat().st_size for file in _own_files(folder))
                source = os.fsdecode((folder / _LABEL).read_bytes())
            yield CachedDataset(source, folder, size)


def clear_cache_below(path: Location) -> None:
    """Forget the datasets at or below a path that is about to go."""
    for cached in cached_datasets():
        if cached.is_below(path):
            cached.clear()


def _own_files(folder: Path) -> list[Path]:
    return [file for file in folder.iterdir() if _OWN_FILE.fullmatch(file.name) and file.is_file()]


def to_json(value: Any) -> bytes:
    """Encode JSON values, among which may be Problems."""
    return json.dumps(value, default=lambda problem: {_PROBLEM: Problem.as_keywords(problem)}).encode()


def from_json(text: bytes | bytearray) -> Any:
    def revived(stored: dict[str, Any]) -> Any:
        return Problem(**stored[_PROBLEM]) if _PROBLEM in stored else stored

    return json.loads(text, object_hook=revived)


def _write_blobs(blobs: Iterable[bytes], out: IO[bytes]) -> Iterator[tuple[int, int, int]]:
    for blob in blobs:
        yield out.tell(), len(blob), zlib.crc32(blob)
        out.write(blob)


def _seal(file: SourceFile) -> None:
    """Note that a large entry is sound and on the disk, to spare each rank of each run from reading gigabytes.

    Any write to the entry changes its times, which breaks the seal.
    """
    if file.size <= MAPPED_PAST_BYTES:
        return
    with suppress(OSError):
        with Path(file.path).open("r+b") as opened:
            os.fsync(opened.fileno())  # or a power cut could leave zeros under the seal
        Path(file.path).with_suffix(".seal").write_text(repr(file[1:]))


def _is_sealed(file: SourceFile) -> bool:
    with suppress(OSError):
        if file.size > MAPPED_PAST_BYTES:
            return Path(file.path).with_suffix(".seal").read_bytes() == repr(file[1:]).encode()
    return False


def _footer(opened: OpenFile, end: int) -> tuple[Any, int]:
    """Return the footer that stops at `end`, and the entry's checksum."""
    size, checksum, magic = _TRAILER.unpack(opened.read(end, _TRAILER.size))
    if magic != _MAGIC or size > end:
        raise ValueError("no cache entry")
    return from_json(opened.read(end - size, size)), checksum


def release_pages(array: np.ndarray) -> None:
    """If an entry's array is mapped, stop counting its pages as this process's. The next read brings them back."""
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    if isinstance(owner, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        owner.madvise(mmap.MADV_DONTNEED)
