"""Run work that is split by shard: on threads, or on a cluster if one is in use.

Readers call `map_shards`. Writers give `Shards` to an `Executor`, since their shards are long, report their progress,
and must all stop at the first error.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, as_completed
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from os import PathLike
from typing import Generic, Protocol

from demoreel.runtime.progress import progress_bar
from demoreel.runtime.threads import QUIET_SECONDS, Item, Result, map_threads, thread_pool

Advance = Callable[[int], None]


@dataclass(frozen=True)
class Shards(Generic[Item, Result]):
    """`work` is to be done on each item. It may be done twice, and on another machine, so only what it returns counts.

    It may be a closure, and hold datasets, caches, files and plain data, but no column. It tells how far it is by
    calling its second argument, which raises when it is time to stop.
    """

    work: Callable[[Item, Advance], Result]
    items: Sequence[Item]
    output: PathLike[str] | None = None  # the folder of the unfinished output, which every machine must see
    wants_gpu: bool = False  # one for each piece of work, if the cluster has any


class Executor(Protocol):
    def run(self, shards: Shards[Item, Result], advance: Advance) -> list[Result]:
        """Give the results in the items' order. An error is raised only once no more work is being done."""
        ...


@dataclass(frozen=True)
class Threads:
    """The executor of this machine."""

    count: int

    def run(self, shards: Shards[Item, Result], advance: Advance) -> list[Result]:
        stopping = threading.Event()

        def advance_or_stop(amount: int) -> None:
            if stopping.is_set():
                raise CancelledError
            advance(amount)

        with thread_pool(self.count) as pool:
            try:
                futures = [pool.submit(shards.work, item, advance_or_stop) for item in shards.items]
                for future in as_completed(futures):
                    future.result()
                return [future.result() for future in futures]
            finally:
                stopping.set()


# Other threads do not inherit it, so a loader that runs meanwhile, and work within work, stay on their machine.
_cluster: ContextVar[Executor | None] = ContextVar("cluster", default=None)


def cluster() -> Executor | None:
    """Give the executor that `on_ray` has put in place for this thread, if there is one."""
    return _cluster.get()


@contextmanager
def using(executor: Executor) -> Iterator[None]:
    token = _cluster.set(executor)
    try:
        yield
    finally:
        _cluster.reset(token)


def map_shards(work: Callable[[Item], Result], items: Sequence[Item], label: str, threads: int = 4) -> list[Result]:
    """Do as `map_threads` does, but on the cluster if one is in use. `work` must be fit for that, as `Shards` says.

    With no cluster and 0 `threads`, the work is done on the calling thread.
    """
    if (executor := cluster()) is None:
        return map_threads(work, items, label, threads) if threads else [work(item) for item in items]

    def counting(item: Item, advance: Advance) -> Result:
        result = work(item)
        advance(1)
        return result

    with progress_bar(label, len(items), QUIET_SECONDS) as advance:
        return executor.run(Shards(counting, items), advance)


def cache_by_cluster(work: Callable[[Item], object], items: Sequence[Item], label: str) -> None:
    """If a cluster is in use, have it do `work` now, so that what that caches is in this machine's cache."""

    def for_its_entries(item: Item) -> None:
        work(item)

    if cluster() is not None:
        map_shards(for_its_entries, items, label)
