"""Keep blocks of remote files on the local disk, for all ranks and under a size limit.

A sparse file holds a run of one object's blocks, after a table of their checksums. Blocks are not locked: writers of
one block write the same bytes, and a reader trusts a block only once it has seen it match its checksum. So any fault
here costs time, never a result.
"""

import hashlib
import os
import re
import shutil
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from demoreel.errors import DataError
from demoreel.runtime.threads import at_fork
from demoreel.storage.cache_settings import cache_folder, size_limit
from demoreel.storage.open_files import FilePool, OpenFile

_OWN_FILE = re.compile(r"[0-9a-f]{32}-[0-9]+\.blocks")
# A process takes room a share at a time. What is over `_FULL` is for the shares that others have not yet used.
_SHARES, _LARGEST_SHARE = 1024, 64 << 20
_FULL, _AFTER_CLEARING = 0.9, 0.75
_LEFT_FREE = 10**9
_LOCK_SECONDS = 10
BLOCK_BYTES = 256 << 10
BLOCKS_IN_SEGMENT = 64
_TABLE_BYTES, _RECORD_BYTES = 4096, 8


class _Segment(OpenFile):
    """A file of blocks. While it is open they stay, even if another process removes it to make room."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.verified: set[int] = set()
        with suppress(OSError):
            os.utime(path)  # the least recently used go first


_segments = FilePool(_Segment)
_quotas: dict[tuple[Path, int], "_Quota"] = {}
at_fork(after_in_child=_quotas.clear)  # a child must reserve room of its own


class Blocks:
    """The cached blocks of one version of one object."""

    def __init__(self, path: str, size: int, stamp: int) -> None:
        self._size, self._folder, self._limit = size, blocks_folder(), size_limit()
        identity = ascii((path, size, stamp, BLOCK_BYTES, BLOCKS_IN_SEGMENT))
        self._prefix = str(self._folder / hashlib.blake2b(identity.encode(), digest_size=16).hexdigest())

    def read_into(self, block: int, start: int, out: memoryview) -> bool:
        """Fill `out` from `start` bytes into the block. Returns False if the block is not here."""
        try:
            if (segment := self._verified_segment(block)) is not None:
                segment.read_into(_offset_of(block) + start, out)
        except DataError:  # someone has cut the file
            _segments.drop(self._path(block))
            return False
        return segment is not None

    def has(self, block: int) -> bool:
        return self._verified_segment(block) is not None

    def keep(self, first: int, data: bytes) -> bool:
        """Store blocks of one segment. Returns False if there is no room, or the cache cannot be written."""
        path, view = self._path(first), memoryview(data)
        table = b"".join(_record(view[at : at + BLOCK_BYTES]) for at in range(0, len(data), BLOCK_BYTES))
        try:
            quota = _quotas.setdefault((self._folder, self._limit), _Quota(self._folder, self._limit))
            if not quota.take(len(data) + 2 * _TABLE_BYTES):
                return False
            with open(path, "r+b", opener=_open_or_create) as file:
                file.seek(_offset_of(first))
                file.write(data)
                file.seek(first % BLOCKS_IN_SEGMENT * _RECORD_BYTES)
                file.write(table)
                file.flush()
                if os.path.sameopenfile(file.fileno(), (segment := _segments.get(path)).descriptor):
                    segment.verified.update(range(first, first + len(table) // _RECORD_BYTES))
                else:
                    _segments.drop(path)
        except (OSError, NotImplementedError):  # the latter: a file system without locks
            _quotas.clear()  # so that the folder is made again, if it has been cleared
            return False
        return True

    def _verified_segment(self, block: int) -> _Segment | None:
        try:
            segment = _segments.get(self._path(block))
            if block not in segment.verified:
                record = segment.read(block % BLOCKS_IN_SEGMENT * _RECORD_BYTES, _RECORD_BYTES)
                size = min(BLOCK_BYTES, self._size - block * BLOCK_BYTES)
                if not any(record) or record != _record(memoryview(segment.read(_offset_of(block), size))):
                    return None
                segment.verified.add(block)
        except (OSError, DataError):
            return None
        return segment

    def _path(self, block: int) -> str:
        return f"{self._prefix}-{block // BLOCKS_IN_SEGMENT}.blocks"


def _offset_of(block: int) -> int:
    return _TABLE_BYTES + block % BLOCKS_IN_SEGMENT * BLOCK_BYTES


def _record(block: memoryview) -> bytes:
    return (len(block) << 32 | zlib.crc32(block)).to_bytes(_RECORD_BYTES, "little")


def _open_or_create(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o666)


class Kept(NamedTuple):
    used_ns: int
    size: int
    path: Path


def blocks_folder() -> Path:
    return cache_folder() / "blocks"


def kept_files(folder: Path) -> list[Kept]:
    """List the files of blocks, the least recently used first. Sizes are those on the disk, without holes."""
    found = []
    for path in folder.glob("*.blocks"):
        with suppress(OSError):
            if _OWN_FILE.fullmatch(path.name):
                status = path.stat()
                found.append(Kept(status.st_mtime_ns, getattr(status, "st_blocks", 0) * 512 or status.st_size, path))
    return sorted(found)


class _Quota:
    """This process's share of the room. Only the thread that makes the requests uses it."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit = folder, limit
        self._share = 0

    def take(self, size: int) -> bool:
        """Take room for that many bytes, if there is any. Raises OSError if the folder cannot be used."""
        if size > self._share:
            wanted = max(size, min(self._limit // _SHARES, _LARGEST_SHARE))
            self._share = wanted if wanted <= self._limit * (_FULL - _AFTER_CLEARING) and self._reserve(wanted) else 0
        if size > self._share:
            return False
        self._share -= size
        return True

    def _reserve(self, size: int) -> bool:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # they may be of data that others may not read
        ledger = self._folder / "used"  # never less than the truth, which is measured only when this says full
        with FileLock(self._folder / "used.lock", timeout=_LOCK_SECONDS):
            free = shutil.disk_usage(self._folder).free - _LEFT_FREE
            try:
                used = int(ledger.read_text())
            except (OSError, ValueError):
                used = self._limit
            if used + size > self._limit * _FULL or size > free:
                used, free = self._clear(size, free)
            ledger.write_text(str(used + size))
        return size <= free

    def _clear(self, wanted: int, free: int) -> tuple[int, int]:
        files = kept_files(self._folder)
        used = sum(file.size for file in files)
        for file in files:
            if used <= self._limit * _AFTER_CLEARING and wanted <= free:
                break
            with suppress(OSError):
                file.path.unlink()
                used, free = used - file.size, free + file.size
        return used, free
