"""An exported index: a ZIP file of JSON and of the bytes of plain arrays. Nothing in it is ever run."""

import json
import math
import threading
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import IO, Any

import numpy as np
from numpy.lib.format import descr_to_dtype

from demoreel.errors import DataError
from demoreel.storage.cache import Draft, Pieces, StoredEntry, from_json, release_pages, to_json
from demoreel.storage.decoding import decode
from demoreel.storage.documents import parse_json, version_fault
from demoreel.storage.files import SourceFile
from demoreel.tools.index.identity import IndexedFile

VERSION = 1
_HEADER = "index.json"
_KIND = "demoreel index"
_BLOCK_BYTES = 4 << 20
_UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, LookupError, TypeError, RuntimeError, OSError)


class ArchiveError(Exception):
    """The exported file cannot be read. This is no DamageError, which readers would take for damage to the dataset."""


@dataclass(frozen=True)
class Header:
    """What an index was made from. Every version of the file has `kind`, `version` and `release` beside these."""

    root: str
    options: dict[str, Any]
    environment: list[str]  # whatever else decides what its entries hold
    files: dict[str, IndexedFile]
    linked: list[SourceFile]  # wherever they lie
    entries: list[str]


def write_archive(out: IO[bytes], release: str, header: Header, entries: list[StoredEntry]) -> None:
    with zipfile.ZipFile(out, "w") as archive:
        about = {"kind": _KIND, "version": VERSION, "release": release, **asdict(header)}
        archive.writestr(_HEADER, json.dumps(about), zipfile.ZIP_DEFLATED)
        for number, stored in enumerate(entries):
            layout = [[name, shape, dtype] for name, (_, shape, dtype) in stored.layout.items()]
            archive.writestr(f"{number}/entry.json", to_json([stored.meta, layout]), zipfile.ZIP_DEFLATED)
            for position, array in enumerate(stored.load().arrays.values()):
                with archive.open(f"{number}/{position}", "w", force_zip64=True) as member:
                    data = array.reshape(-1).view(np.uint8)
                    for start in range(0, len(data), _BLOCK_BYTES):
                        member.write(data[start : start + _BLOCK_BYTES].data)
                        release_pages(array)


class Archive:
    """Reads an exported index, or raises ArchiveError for whatever is unreadable. ZIP's checksums cover every byte."""

    def __init__(self, stream: IO[bytes]) -> None:
        # Entries are read on many threads, and early Python 3.12 and 3.13 lose their place in a shared ZipFile.
        self._lock = threading.Lock()
        with _reading():
            self._zip = zipfile.ZipFile(stream)
            self._about = parse_json(bytearray(self._zip.read(_HEADER)), f"its {_HEADER}")
            if self._about["kind"] != _KIND:
                raise ValueError("it is another kind of file")
            self.version, self.release = self._about["version"], str(self._about["release"])
            if type(self.version) is not int:  # a newer one is only reported
                raise ValueError(f"it {version_fault(self.version, VERSION)}")

    def header(self) -> Header:
        """Read the header of a file of this version."""
        with _reading():
            return decode(Header, self._about)

    def draft(self, number: int) -> Draft:
        """Give one entry. Its large arrays are read only as they are written to the cache."""
        with _reading(), self._lock:
            meta, layout = from_json(self._zip.read(f"{number}/entry.json"))
            arrays = {
                name: self._array(f"{number}/{position}", tuple(shape), descr_to_dtype(dtype))
                for position, (name, shape, dtype) in enumerate(layout)
            }
            return Draft(dict(meta), arrays)

    def _array(self, member: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray | Pieces:
        size = math.prod(shape) * dtype.itemsize
        if self._zip.getinfo(member).file_size != size:
            raise ValueError("an array has the wrong size")
        if size <= _BLOCK_BYTES or not shape:
            return np.frombuffer(self._zip.read(member), dtype).reshape(shape)
        row_bytes = size // shape[0]

        def blocks() -> Iterator[np.ndarray]:
            with _reading(), self._lock:
                file = self._zip.open(member)
            with _reading(), file:
                while data := self._read(file, max(1, _BLOCK_BYTES // row_bytes) * row_bytes):
                    yield np.frombuffer(data, dtype).reshape(-1, *shape[1:])

        return Pieces(shape, dtype, blocks())

    def _read(self, member: IO[bytes], size: int) -> bytes:
        with self._lock:
            return member.read(size)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (*_UNREADABLE, DataError) as error:
        raise ArchiveError(str(error)) from error
