"""The layout of one cache entry: blobs, named arrays, a JSON footer, then a checksum."""

import json
import math
import mmap
import os
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from demoreel.errors import DamageError, DataError, Problem
from demoreel.storage.files import SourceFile
from demoreel.storage.open_files import OpenFile

MAPPED_PAST_BYTES = 64 << 20
_MAGIC = b"demoreel"
_TRAILER = struct.Struct("<QI8s")  # footer size, CRC-32 of the arrays and the footer, magic
_BLOBS = "@blobs"  # the array that lists them
_BLOB = np.dtype([("offset", "<i8"), ("size", "<i8"), ("checksum", "<u4")])
_PROBLEM = "\0problem"  # the key of an object that stands for one
_ALIGNMENT = 64
_CHECK_BLOCK = 1 << 20
_UNREADABLE = (DataError, OSError, ValueError, KeyError, TypeError, RecursionError)


@dataclass(frozen=True)
class Pieces:
    """An array that arrives as consecutive blocks of rows, so that it is written without being held whole."""

    shape: tuple[int, ...]
    dtype: np.dtype
    blocks: Iterable[np.ndarray]

    def joined(self) -> np.ndarray:
        array, start = np.empty(self.shape, self.dtype), 0
        for block in self._checked_blocks():
            array[start : start + len(block)] = block
            start += len(block)
        return array

    def _checked_blocks(self) -> Iterator[np.ndarray]:
        """A reader's slip must not leave rows unset, or shift those that follow."""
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
    """What to store. Arrays are written in order and `meta` last, so consuming `Pieces` may still add to it.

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

        table = np.fromiter(_written(self.blobs, out), _BLOB)
        blob_bytes = out.tell()
        for name, array in {**({_BLOBS: table} if len(table) else {}), **self.arrays}.items():
            put(bytes(-out.tell() % _ALIGNMENT))
            layout[name] = [out.tell(), list(map(int, array.shape)), dtype_to_descr(np.dtype(array.dtype))]
            for block in array._checked_blocks() if isinstance(array, Pieces) else [array]:
                put(np.ascontiguousarray(block, array.dtype).reshape(-1).view(np.uint8))
        footer = {"fingerprint": fingerprint, "blob_bytes": blob_bytes, "layout": layout, "meta": self.meta}
        put(text := to_json(footer))
        out.write(_TRAILER.pack(len(text), checksum, _MAGIC))


def to_json(value: Any) -> bytes:
    return json.dumps(value, default=lambda problem: {_PROBLEM: Problem.as_keywords(problem)}).encode()


def from_json(text: bytes | bytearray) -> Any:
    def revived(stored: dict[str, Any]) -> Any:
        return Problem(**stored[_PROBLEM]) if _PROBLEM in stored else stored

    return json.loads(text, object_hook=revived)


def _written(blobs: Iterable[bytes], out: IO[bytes]) -> Iterator[tuple[int, int, int]]:
    for blob in blobs:
        yield out.tell(), len(blob), zlib.crc32(blob)
        out.write(blob)


@dataclass(frozen=True)
class Entry:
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
        """None if the file is absent, damaged, or made from other sources. One that is sealed is not read through."""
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
                seal(file)
            return stored
        except _UNREADABLE:
            return None

    @staticmethod
    def is_without_blobs(path: str) -> bool:
        """From the footer alone. False for a file that is no entry."""
        try:
            return _BLOBS not in _footer(OpenFile(path), SourceFile.at(path).size - _TRAILER.size)[0]["layout"]
        except _UNREADABLE:
            return False

    def blob(self, number: int) -> bytearray:
        """Raises DataError if the entry is gone or the blob is damaged. A damaged entry is removed."""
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


def seal(file: SourceFile) -> None:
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
    """The footer that stops at `end`, and the entry's checksum."""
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
