"""How many samples a second this machine loads, and where the time goes."""

import math
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from types import FrameType

from demoreel.loading.feeding import default_threads
from demoreel.loading.loader import Loader
from demoreel.sampling.samples import Samples
from demoreel.transforms.layout import Batch

STAGES = ("read", "decode", "resize", "transform", "assemble")
# The innermost call that lies in one of these modules decides the stage. The first match wins.
_STAGE_OF_MODULE = {
    "demoreel.media.resize": "resize",
    "demoreel.media": "decode",
    "demoreel.storage": "read",
    "demoreel.formats": "read",
    "demoreel.dataset.small_columns": "read",
    "demoreel.dataset.derived_columns": "transform",
    "demoreel.transforms": "transform",
}
_WARM_UP_SHARE = 0.1
_LOOK_EVERY_SECONDS = 0.001


@dataclass(frozen=True)
class Speed:
    samples_per_second: float
    bytes_per_second: float  # of the arrays in the batches
    first_batch_seconds: float
    samples: int  # how many were timed
    seconds: float
    batch_size: int
    threads: int


def measure_speed(
    samples: Samples,
    batch_size: int = 64,
    threads: int | None = None,
    seconds: float = 5.0,
    advance: Callable[[float], None] = lambda seconds: None,
) -> Speed:
    """Load shuffled batches for about `seconds` after a warm-up. `advance` hears of the timed seconds as they pass."""
    _require_duration(seconds)
    threads = default_threads() if threads is None else threads
    with closing(_endless(Loader(samples, batch_size, threads=threads))) as batches:
        start = time.perf_counter()
        first = next(batches)
        first_batch_seconds = time.perf_counter() - start
        sample_bytes = sum(getattr(values, "nbytes", 0) for values in first.values()) / _size(first)
        del first  # or its memory could not be reused
        _load_for(batches, seconds * _WARM_UP_SHARE)
        count, elapsed = _load_for(batches, seconds, advance)
    rate = count / elapsed
    return Speed(rate, rate * sample_bytes, first_batch_seconds, count, elapsed, batch_size, threads)


def measure_stages(samples: Samples, batch_size: int = 64, seconds: float = 1.0) -> dict[str, float]:
    """Estimate one thread's seconds per sample in each of `STAGES`, by looking often at what it is doing.

    `read` finds, reads and decompresses stored bytes; `decode` is images and video; `assemble` is all the rest.
    Empty where there is no timer to look with: on Windows, and off the main thread.
    """
    _require_duration(seconds)
    if not hasattr(signal, "setitimer") or threading.current_thread() is not threading.main_thread():
        return {}
    with closing(_endless(Loader(samples, batch_size, threads=0))) as batches, _watched() as spent:
        count, _ = _load_for(batches, seconds)
    return {stage: total / count for stage, total in spent.items()}


def _require_duration(seconds: float) -> None:
    if not (math.isfinite(seconds) and seconds > 0):
        raise ValueError(f"seconds must be a positive number, not {seconds!r}.")


def _endless(loader: Loader) -> Generator[Batch, None, None]:
    while True:
        yield from loader


def _size(batch: Batch) -> int:
    return len(next(iter(batch.values())))


def _load_for(
    batches: Iterator[Batch], seconds: float, advance: Callable[[float], None] = lambda seconds: None
) -> tuple[int, float]:
    """How many samples came, and in how many seconds."""
    start, count, elapsed, reported = time.perf_counter(), 0, 0.0, 0.0
    while elapsed < seconds:
        count += _size(next(batches))
        elapsed = time.perf_counter() - start
        if elapsed - reported > 0.1:  # drawing progress can cost more than a batch
            advance(elapsed - reported)
            reported = elapsed
    return count, elapsed


@contextmanager
def _watched() -> Iterator[dict[str, float]]:
    """The seconds that the main thread spends in each stage.

    Timers in the loader would slow every user's training, and a watching thread would get its turn mostly in the
    calls that release the GIL. A signal is handled in the very function that it interrupts.
    """
    spent, before = dict.fromkeys(STAGES, 0.0), time.perf_counter()

    def look(_: int, frame: FrameType | None) -> None:
        nonlocal before
        previous, before = before, time.perf_counter()
        spent[_stage(frame)] += before - previous

    usual_handler = signal.signal(signal.SIGALRM, look)
    signal.siginterrupt(signal.SIGALRM, False)  # native readers may not expect a read to be interrupted
    usual_timer = signal.setitimer(signal.ITIMER_REAL, _LOOK_EVERY_SECONDS, _LOOK_EVERY_SECONDS)
    try:
        yield spent
    finally:
        signal.setitimer(signal.ITIMER_REAL, *usual_timer)
        signal.signal(signal.SIGALRM, usual_handler)


def _stage(frame: FrameType | None) -> str:
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        for prefix, stage in _STAGE_OF_MODULE.items():
            if module.startswith(prefix):
                return stage
        frame = frame.f_back
    return "assemble"
