"""Keep blocks of remote files on the local disk, for all ranks and under a size limit.

A sparse file holds a run of one object's blocks, after a table of their checksums. Blocks are not locked: writers of
one block write the same bytes, and a reader trusts a block only once it has seen it match its checksum. So any fault
here costs time, never a result.
"""

import os
import re
import shutil
import threading
import zlib
from collections import OrderedDict
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from demoreel.errors import DataError
from demoreel.runtime.threads import at_fork
from demoreel.storage.cache import cache_folder, digest
from demoreel.storage.files import MAX_OPEN_FILES, OpenFile, SourceFile

LIMIT_VARIABLE = "DEMOREEL_CACHE_LIMIT"
_USUAL_LIMIT = 50 * 10**9
_SIZE = re.compile(r"\s*([0-9]+(?:\.[0-9]+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
_OWN_FILE = re.compile(r"[0-9a-f]{32}-[0-9]+\.blocks")
# A process takes room a share at a time. What is over `_FULL` is for the shares that others have not yet used.
_SHARES, _LARGEST_SHARE = 1024, 64 << 20
_FULL, _AFTER_CLEARING = 0.9, 0.75
_LEFT_FREE = 10**9
_LOCK_SECONDS = 10
BLOCK_BYTES = 256 << 10
BLOCKS_IN_SEGMENT = 64
_TABLE_BYTES, _RECORD_BYTES = 4096, 8


class Kept(NamedTuple):
    used_ns: int
    size: int
    path: Path


def blocks_folder() -> Path:
    return cache_folder() / "blocks"


def size_limit() -> int:
    return _parsed(os.environ.get(LIMIT_VARIABLE) or str(_USUAL_LIMIT))


@cache
def _parsed(text: str) -> int:
    if not (match := _SIZE.fullmatch(text)):
        raise ValueError(f"{LIMIT_VARIABLE} must be a size, such as 200GB, not {text!r}.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index((match[2] or " ").lower()))


def kept_files(folder: Path) -> list[Kept]:
    """The least recently used first. They have holes, so their size is that on the disk."""
    found = []
    for path in folder.glob("*.blocks"):
        with suppress(OSError):
            if _OWN_FILE.fullmatch(path.name):
                status = path.stat()
                found.append(Kept(status.st_mtime_ns, getattr(status, "st_blocks", 0) * 512 or status.st_size, path))
    return sorted(found)


class Quota:
    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit = folder, limit
        self._share = 0

    def take(self, size: int) -> bool:
        """Whether that much more may be written. Raises OSError if the folder cannot be used."""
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
