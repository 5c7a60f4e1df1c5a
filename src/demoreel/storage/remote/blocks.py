"""Blocks of remote files on the local disk, which all ranks share. Any fault here costs time, never a result.

A file with holes holds a run of one object's blocks, after a table of their checksums. Nothing is locked: writers of
one block write the same bytes, and a reader trusts a block only once it has seen it match its checksum.
"""

import os
import threading
import zlib
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path

from demoreel.errors import DataError
from demoreel.runtime.threads import at_fork
from demoreel.storage.cache import digest
from demoreel.storage.files import MAX_OPEN_FILES, OpenFile, SourceFile
from demoreel.storage.remote.quota import Quota, blocks_folder, size_limit

BLOCK_BYTES = 256 << 10
BLOCKS_IN_SEGMENT = 64
_TABLE_BYTES, _RECORD_BYTES = 4096, 8


class _Segment(OpenFile):
    """While it is open its blocks stay, even if another process removes it to make room."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.verified: set[int] = set()
        with suppress(OSError):
            os.utime(path)  # the least recently used go first


class Blocks:
    """Of one version of one object."""

    def __init__(self, file: SourceFile) -> None:
        self._size, self._folder, self._limit = file.size, blocks_folder(), size_limit()
        self._prefix = str(self._folder / digest((tuple(file), BLOCK_BYTES, BLOCKS_IN_SEGMENT)))

    def read_into(self, block: int, start: int, out: memoryview) -> bool:
        """Fill `out` from `start` bytes into the block. False if the block is not here."""
        try:
            if (segment := self._holder(block)) is not None:
                segment.read_into(_place(block) + start, out)
        except DataError:  # someone has cut the file
            _shared.drop(self._path(block))
            return False
        return segment is not None

    def has(self, block: int) -> bool:
        return self._holder(block) is not None

    def keep(self, first: int, data: bytes) -> bool:
        """Blocks of one segment. False if there is no room, or the cache cannot be written."""
        path, view = self._path(first), memoryview(data)
        table = b"".join(_record(view[at : at + BLOCK_BYTES]) for at in range(0, len(data), BLOCK_BYTES))
        try:
            if not _shared.take_room(self._folder, self._limit, len(data) + 2 * _TABLE_BYTES):
                return False
            with open(path, "r+b", opener=_creating) as file:
                file.seek(_place(first))
                file.write(data)
                file.seek(first % BLOCKS_IN_SEGMENT * _RECORD_BYTES)
                file.write(table)
                file.flush()
                if os.path.sameopenfile(file.fileno(), (segment := _shared.segment(path)).descriptor):
                    segment.verified.update(range(first, first + len(table) // _RECORD_BYTES))
                else:
                    _shared.drop(path)
        except (OSError, NotImplementedError):  # the latter: a file system without locks
            _shared.quotas.clear()  # so that the folder is made again, if it has been cleared
            return False
        return True

    def _holder(self, block: int) -> _Segment | None:
        try:
            segment = _shared.segment(self._path(block))
            if block not in segment.verified:
                record = segment.read(block % BLOCKS_IN_SEGMENT * _RECORD_BYTES, _RECORD_BYTES)
                size = min(BLOCK_BYTES, self._size - block * BLOCK_BYTES)
                if not any(record) or record != _record(memoryview(segment.read(_place(block), size))):
                    return None
                segment.verified.add(block)
        except (OSError, DataError):
            return None
        return segment

    def _path(self, block: int) -> str:
        return f"{self._prefix}-{block // BLOCKS_IN_SEGMENT}.blocks"


def _place(block: int) -> int:
    return _TABLE_BYTES + block % BLOCKS_IN_SEGMENT * BLOCK_BYTES


def _record(block: memoryview) -> bytes:
    return (len(block) << 32 | zlib.crc32(block)).to_bytes(_RECORD_BYTES, "little")


def _creating(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o666)


class _Shared:
    """This process's open segments, and its share of the room."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._segments: OrderedDict[str, _Segment] = OrderedDict()
        self.quotas: dict[tuple[Path, int], Quota] = {}

    def segment(self, path: str) -> _Segment:
        with self._lock:
            if path in self._segments:
                self._segments.move_to_end(path)
                return self._segments[path]
        segment = _Segment(path)
        with self._lock:
            segment = self._segments.setdefault(path, segment)
            if len(self._segments) > MAX_OPEN_FILES:
                self._segments.popitem(last=False)
        return segment

    def drop(self, path: str) -> None:
        with self._lock:
            self._segments.pop(path, None)

    def take_room(self, folder: Path, limit: int, size: int) -> bool:
        """Called only on the thread of the requests."""
        return self.quotas.setdefault((folder, limit), Quota(folder, limit)).take(size)


_shared = _Shared()
at_fork(after_in_child=_shared.reset)
