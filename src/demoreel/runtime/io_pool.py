"""A thread pool in which a job that waits for the network lets the next one start.

Simply having many threads would hide the wait too, but once the data is cached they cost a fifth of the speed.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

_this_thread = threading.local()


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
