"""Keep the blocks of remote files under their size limit, however many processes add to them."""

import os
import re
import shutil
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from demoreel.storage.cache import cache_folder

LIMIT_VARIABLE = "DEMOREEL_CACHE_LIMIT"
_USUAL_LIMIT = 50 * 10**9
_SIZE = re.compile(r"\s*([0-9]+(?:\.[0-9]+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
_OWN_FILE = re.compile(r"[0-9a-f]{32}-[0-9]+\.blocks")
# A process takes room a share at a time. What is over `_FULL` is for the shares that others have not yet used.
_SHARES, _LARGEST_SHARE = 1024, 64 << 20
_FULL, _AFTER_CLEARING = 0.9, 0.75
_LEFT_FREE = 10**9
_LOCK_SECONDS = 10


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
