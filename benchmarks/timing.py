"""The one stopwatch that demoreel and its peers are timed with."""

import json
import resource
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from statistics import median

WARM_UP_BATCHES = 4  # drains what was prefetched while the loader started
TURNS = 4


def endless(loader: Iterable[object]) -> Iterator[object]:
    while True:
        yield from loader


def start(batches: Iterator[object], warm_up: bool = True) -> dict[str, float]:
    next(batches)
    first_batch_at = time.time()
    for _ in range(WARM_UP_BATCHES if warm_up else 0):
        next(batches)
    return {"first_batch_at": first_batch_at}


def speed(batches: Iterator[object], batch_size: int, seconds: float, together: int = 1) -> dict[str, float]:
    """Worker processes finish `together` batches at about the same time, so only whole groups are timed."""
    count, read_before, began = 0, megabytes_read(), time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        for _ in range(together):
            next(batches)
        count += batch_size * together
    return {"samples_per_s": count / elapsed, "read_mb_per_s": (megabytes_read() - read_before) / elapsed}


def in_turns(sides: list[Callable[[float], float]], seconds: float) -> dict[str, float]:
    """Compare two speeds, each timed for `seconds` in all. In short turns, the machine's drift has little part."""
    turn, pairs = seconds / TURNS, []
    for side in sides:  # its first buffers are fresh memory
        side(turn / 2)
    for direction in [1, -1] * (TURNS // 2):  # each goes first as often as the other
        pairs.append([side(turn) for side in sides[::direction]][::direction])
    first, second = map(median, zip(*pairs, strict=True))
    return {"first_per_s": first, "second_per_s": second, "ratio": median(b / a for a, b in pairs)}


def megabytes_read() -> float:
    """By this process, from the disk and not the page cache."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock * 512 / 1e6


def report(figures: dict[str, float]) -> None:
    """Print one line of JSON for run.py."""
    unit = 1 if sys.platform == "darwin" else 1024
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
    print(json.dumps({**figures, "peak_mb": peak_mb}), flush=True)
