"""Put a folder into the page cache, or take it out."""

import math
import os
import time
from pathlib import Path

CAN_EVICT = hasattr(os, "posix_fadvise")
_BANDWIDTH_BYTES = 1 << 30


def files_in(folder: Path) -> list[Path]:
    return sorted(filter(Path.is_file, folder.rglob("*")))


def megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in files_in(folder)) / 1e6


def read_through(folder: Path, most: float = math.inf) -> int:
    """Read the files front to back, and return how many bytes that was."""
    buffer, total = bytearray(4 << 20), 0
    for path in files_in(folder):
        with path.open("rb", buffering=0) as file:
            while total < most and (count := file.readinto(buffer)):
                total += count
    return total


def evict(folder: Path) -> None:
    os.sync()  # pages that are not yet written would stay
    for path in files_in(folder):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def sequential_mb_per_s(folder: Path) -> float:
    evict(folder)
    start = time.perf_counter()
    return read_through(folder, _BANDWIDTH_BYTES) / 1e6 / (time.perf_counter() - start)
