"""Run work on the threads of this process.

`map_threads` applies a function to a list. `thread_pool` is for a caller that submits jobs as it goes, as the loader
does. In both, a job that waits for the network lets the next one start. Simply having many threads would hide that wait
too, but once the data is cached they cost a fifth of the speed.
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

Item = TypeVar("Item")
Result = TypeVar("Result")
QUIET_SECONDS = 2  # before reading shows a progress bar
WAITING_JOBS = 16  # that may wait for the network, beside those at work
_THREAD_NAME = "demoreel"
_this_thread = threading.local()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_threads(work: Callable[[Item], Result], items: Sequence[Item], label: str, threads: int = 4) -> list[Result]:
    """Apply `work` to each item on a few threads, and give the results in order. Slow work shows a progress bar."""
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


@contextmanager
def thread_pool(threads: int, waiting: int = 0) -> Iterator[Executor]:
    """Yield a pool that drops its queued jobs and ends its threads, however the block is left.

    Beside the `threads` jobs at work, up to `waiting` more may be waiting for the network.
    """
    left: list[bool] = []
    plain = partial(ThreadPoolExecutor, threads, _THREAD_NAME, setattr, (_this_thread, "left", left))
    pool = IoAwarePool(threads, waiting, _THREAD_NAME) if waiting else plain()
    is_finalizing = sys.is_finalizing  # by then, this module's names may be gone
    try:
        yield pool
    finally:
        left.append(True)
        # A loop that is still held at exit is closed after its threads have ended, when `threading` no longer works.
        if not is_finalizing():
            # The garbage collector can close an abandoned loop from a pool's own thread, which cannot wait for itself.
            pool.shutdown(wait=not threading.current_thread().name.startswith(_THREAD_NAME), cancel_futures=True)


class IoAwarePool(Executor):
    """A pool that starts jobs in order, whenever fewer than `threads` are at work.

    A job inside `waiting_for_network` does not count as at work. At most `waiting` such jobs are under way.
    """

    def __init__(self, threads: int, waiting: int, name: str) -> None:
        self._pool = ThreadPoolExecutor(threads + waiting, name)
        self._free_slots, self._free_threads = threads, threads + waiting
        self._queue: deque[tuple[Future, Callable[[], Any]]] = deque()
        self._is_shut = False
        self._lock = threading.RLock()  # the garbage collector can shut a pool down from within

    def submit(self, work: Callable[..., Any], /, *args: Any, **options: Any) -> Future:
        future: Future = Future()
        self._queue.append((future, partial(work, *args, **options)))
        self._release()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        """Drop the jobs that have not started, and have those that wait for the network give up."""
        with self._lock:
            self._is_shut = True
            while self._queue:
                self._queue.popleft()[0].cancel()
        self._pool.shutdown(wait)

    def _release(self, slots: int = 0, threads: int = 0) -> None:
        """Give back slots and threads, and start the queued jobs for which there is then room."""
        with self._lock:
            self._free_slots += slots
            self._free_threads += threads
            while self._queue and self._free_slots > 0 and self._free_threads > 0:
                self._free_slots -= 1
                self._free_threads -= 1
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
            self._release(slots=1, threads=1)


@contextmanager
def waiting_for_network() -> Iterator[None]:
    """Let another job of this thread's pool start while the block runs.

    The job goes on afterwards without waiting for a free slot, as it may hold a lock that those at work need.
    """
    pool: IoAwarePool | None = getattr(_this_thread, "pool", None)
    if pool is not None:
        pool._release(slots=1)
    try:
        yield
    finally:
        if pool is not None:
            pool._release(slots=-1)


class _Cancelled(BaseException):
    """Ends a job whose result nobody waits for. It is no Exception, so that no reader takes it for damage."""


def raise_if_cancelled() -> None:
    """End this job if its pool has been shut down. A long wait calls this, so that it does not hold up Ctrl-C."""
    pool: IoAwarePool | None = getattr(_this_thread, "pool", None)
    if getattr(_this_thread, "left", None) if pool is None else pool._is_shut:
        raise _Cancelled


def at_fork(**hooks: Callable[[], object]) -> None:
    """Call `os.register_at_fork`, which Windows lacks because it cannot fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


class Once(Generic[Result]):
    """A value that is made on first use, by one thread while the others wait."""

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
    """Free the values that were being made, since a forked worker has no copy of the threads that made them."""
    for once in _being_made:
        once._lock = threading.Lock()


_being_made: WeakSet[Once] = WeakSet()
at_fork(after_in_child=_release_locks)
