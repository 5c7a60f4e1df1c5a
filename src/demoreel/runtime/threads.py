"""Thread helpers that the readers and the loader share."""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Generic, TypeVar
from weakref import WeakSet

from demoreel.runtime.io_pool import TurnTakingPool
from demoreel.runtime.progress import progress_bar

Item = TypeVar("Item")
Result = TypeVar("Result")
_THREAD_NAME = "demoreel"
QUIET_SECONDS = 2  # before reading shows a progress bar
WAITING_JOBS = 16


def at_fork(**hooks: Callable[[], object]) -> None:
    """Call `os.register_at_fork`, which Windows lacks because it cannot fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def thread_pool(threads: int, waiting: int = 0) -> Iterator[Executor]:
    """A pool that, however it is left, drops its waiting work and ends its threads.

    Beside those at work, up to `waiting` jobs may be waiting for the network.
    """
    pool = TurnTakingPool(threads, waiting, _THREAD_NAME) if waiting else ThreadPoolExecutor(threads, _THREAD_NAME)
    is_finalizing = sys.is_finalizing  # by then, this module's names may be gone
    try:
        yield pool
    finally:
        # A loop that is still held at exit is closed after its threads have ended, when `threading` no longer works.
        if not is_finalizing():
            # The garbage collector can close an abandoned loop from a pool's own thread, which cannot wait for itself.
            pool.shutdown(wait=not threading.current_thread().name.startswith(_THREAD_NAME), cancel_futures=True)


def map_files(work: Callable[[Item], Result], items: Sequence[Item], label: str, threads: int = 4) -> list[Result]:
    """Do per-file work on a few threads. If it takes long, show progress on the terminal."""
    results: list[Result] = []
    waiting = WAITING_JOBS if threads > 1 else 0
    with (
        thread_pool(min(threads, usable_cores()), waiting) as pool,
        progress_bar(label, len(items), QUIET_SECONDS) as advance,
    ):
        for result in pool.map(work, items):
            results.append(result)
            advance(1)
    return results


class Once(Generic[Result]):
    """A value made on first use, by one thread while the others wait."""

    def __init__(self, make: Callable[[], Result]) -> None:
        self._make = make
        self._made: list[Result] = []
        self._lock = threading.Lock()

    def __call__(self) -> Result:
        if not self._made:
            _being_made.add(self)
            with self._lock:
                if not self._made:
                    self._made.append(self._make())
            _being_made.discard(self)
        return self._made[0]


def _release_locks() -> None:
    """A forked worker has no copy of the thread that was making a value."""
    for once in _being_made:
        once._lock = threading.Lock()


_being_made: WeakSet[Once] = WeakSet()
at_fork(after_in_child=_release_locks)
