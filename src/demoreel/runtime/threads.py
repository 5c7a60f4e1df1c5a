"""Thread helpers that the readers and the loader share.

A thread pool in which a job that waits for the network lets the next one start. Simply having many threads would hide
the wait too, but once the data is cached they cost a fifth of the speed.
"""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, Generic, TypeVar
from weakref import WeakSet

from demoreel.runtime.progress import progress_bar

_this_thread = threading.local()
Item = TypeVar("Item")
Result = TypeVar("Result")
_THREAD_NAME = "demoreel"
QUIET_SECONDS = 2  # before reading shows a progress bar
WAITING_JOBS = 16


class TurnTakingPool(Executor):
    """Jobs start in order, whenever fewer than `threads` are at work. At most `waiting` more are under way."""

    def __init__(self, threads: int, waiting: int, name: str) -> None:
        self._pool = ThreadPoolExecutor(threads + waiting, name)
        self._free_turns, self._free_threads = threads, threads + waiting
        self._queue: deque[tuple[Future, Callable[[], Any]]] = deque()
        self._is_shut = False
        self._lock = threading.RLock()  # the garbage collector can shut a pool down from within

    def submit(self, work: Callable[..., Any], /, *args: Any, **options: Any) -> Future:
        future: Future = Future()
        self._queue.append((future, partial(work, *args, **options)))
        self._count(0, 0)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        """Jobs that have not started are always dropped, and those that wait for the network give up."""
        with self._lock:
            self._is_shut = True
            while self._queue:
                self._queue.popleft()[0].cancel()
        self._pool.shutdown(wait)

    def _count(self, turns: int, threads: int) -> None:
        with self._lock:
            self._free_turns, self._free_threads = self._free_turns + turns, self._free_threads + threads
            while self._queue and self._free_turns > 0 and self._free_threads > 0:
                self._free_turns, self._free_threads = self._free_turns - 1, self._free_threads - 1
                future, job = self._queue.popleft()
                try:
                    self._pool.submit(self._run, future, job)
                except RuntimeError:  # the interpreter is ending
                    future.cancel()
                    self.shutdown(wait=False)

    def _run(self, future: Future, job: Callable[[], Any]) -> None:
        _this_thread.pool = self
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(job())
        except BaseException as error:
            future.set_exception(error)
        finally:
            self._count(1, 1)


class Abandoned(BaseException):
    """Ends a job whose result nobody waits for. It is no Exception, which a reader might take for damage."""


def require_wanted() -> None:
    """For long waits, which would otherwise hold up Ctrl-C."""
    pool: TurnTakingPool | None = getattr(_this_thread, "pool", None)
    if pool is not None and pool._is_shut:
        raise Abandoned


@contextmanager
def waiting_for_network() -> Iterator[None]:
    """The job goes on afterwards without waiting for a turn, as it may hold a lock that those at work need."""
    pool: TurnTakingPool | None = getattr(_this_thread, "pool", None)
    if pool is not None:
        pool._count(1, 0)
    try:
        yield
    finally:
        if pool is not None:
            pool._count(-1, 0)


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
