"""Turn lists of sample numbers into batches, on threads that work ahead of the training loop.

Where batches are so quick to make that the Python around each is much of its cost, several are made as one bundle.
"""

import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing, nullcontext, suppress
from functools import partial
from itertools import islice
from time import perf_counter, thread_time
from typing import TypeVar

import numpy as np

from demoreel.loading.devices import Device
from demoreel.loading.ranks import cores_of_this_rank
from demoreel.runtime.threads import WAITING_JOBS, thread_pool
from demoreel.sampling.batches import BatchReader, Job, PendingBatch
from demoreel.transforms.draws import Draws
from demoreel.transforms.schema import Allocate, Batch

_WORTH_REUSE_BYTES = 256 << 10  # below this, malloc reuses memory as well and for less
# More than a steady loop ever gives back at once. They fill only when a caller drops many batches that it had kept.
_MAX_SPARES = 64
_MAX_SPARE_BYTES = 1 << 30
_ROUNDED_BELOW_BYTES = 64 << 20
_LINE_BYTES = 64
Start = Callable[[np.ndarray], PendingBatch]
Clock = Callable[[], float]
Bundle = tuple[list[Job], Callable[[], Iterator[Batch]]]
# Work that takes this long dwarfs the Python around it. More would only make batches come in bursts.
_ENOUGH_SECONDS = 0.1
_MAX_DEFAULT_THREADS = 16
_IN_MEMORY_THREADS = 2  # more would wait for the GIL
_BYTES_AHEAD = 1 << 30
_SMALL_BYTES_AHEAD = 128 << 20
_BUNDLE_BYTES = 64 << 20
_IN_MEMORY_BUNDLE_BYTES = 8 << 20  # transforms pass over these again and again, so they should stay in the CPU's cache
_BUNDLE_BATCHES = 64
Made = TypeVar("Made")


class Bundler:
    """Learns how long a sample takes, so that slow batches are left alone however small they are."""

    def __init__(self) -> None:
        self._seconds_each = math.inf

    def bundles(self, start: Start, batches: Iterator[np.ndarray], most: int, clock: Clock) -> Iterator[Bundle]:
        """Join up to `most` of these lists of samples. A finished bundle gives its batches, as slices of its arrays."""
        for first in batches:
            seconds = self._seconds_each * len(first)
            count = most if seconds * most <= _ENOUGH_SECONDS else max(1, int(_ENOUGH_SECONDS / seconds))
            yield self._bundle(start, [first, *islice(batches, count - 1)], clock)

    def _bundle(self, start: Start, batches: list[np.ndarray], clock: Clock) -> Bundle:
        samples, took = np.concatenate(batches), []
        # If several fail as one, each is made alone, so that the error comes in its own batch's turn.
        attempt = suppress(Exception) if len(batches) > 1 else nullcontext()
        alone = (start(own).run() for own in batches)

        def timed(job: Job) -> None:
            with attempt:
                began = clock()
                job()
                took.append(clock() - began)

        def finish(started: PendingBatch) -> Iterator[Batch]:
            if len(took) == len(started.jobs):
                self._seconds_each = sum(took) / len(samples)
                with attempt:
                    return _slices(started.finish(), batches)
            return alone

        with attempt:
            started = start(samples)
            return [partial(timed, job) for job in started.jobs], partial(finish, started)
        return [], lambda: alone


def _slices(whole: Batch, batches: list[np.ndarray]) -> Iterator[Batch]:
    stop = 0
    for samples in batches:
        start, stop = stop, stop + len(samples)
        yield {name: values[start:stop] for name, values in whole.items()}


def default_threads() -> int:
    return min(_MAX_DEFAULT_THREADS, cores_of_this_rank())


class Prefetcher:
    """Makes one loader's batches. It keeps its memory, and what it has learnt of their cost, from epoch to epoch."""

    def __init__(self, batch_size: int, threads: int | None, device: Device | None) -> None:
        self._batch_size, self._threads, self._device = batch_size, threads, device
        self._buffers = BufferPool()
        self._bundler = Bundler()

    @property
    def threads(self) -> int:
        return default_threads() if self._threads is None else self._threads

    def batches(
        self, reader: BatchReader, batches: Iterator[np.ndarray], draws: Callable[[np.ndarray], Draws]
    ) -> Generator[Batch, None, None]:
        """Make the batches, and yield them in order. Closing the generator ends its threads."""
        threads = self.threads
        traits, batch_bytes = reader.traits, max(1, reader.sample_bytes * self._batch_size)
        allocate: Allocate = self._buffers.allocate
        if self._device is not None:
            allocate = self._device.allocator(allocate)

        def start(samples: np.ndarray) -> PendingBatch:
            return reader.start(samples, draws(samples), allocate, max(1, threads))

        if threads == 0 and not (traits.can_join and traits.in_memory):
            return (start(samples).run() for samples in batches)
        waiting = WAITING_JOBS if traits.is_remote else 0
        if not traits.can_join:
            return prefetch(map(start, batches), threads, _count_ahead(batch_bytes, threads + waiting), waiting)
        # Each member of a mix gets only its share of a bundle, so a mix has larger bundles.
        each_bytes = _IN_MEMORY_BUNDLE_BYTES if traits.in_memory else _BUNDLE_BYTES
        bundle_bytes = min(_BUNDLE_BYTES, each_bytes * traits.members)
        most = min(_BUNDLE_BATCHES * traits.members, max(1, bundle_bytes // batch_bytes))
        if traits.in_memory:
            # Time spent waiting for the GIL is not counted, or a busy loop would make bundles small and so dearer.
            bundles = self._bundler.bundles(partial(_as_one_job, start), batches, most, thread_time)
            if threads == 0:
                return (batch for bundle in bundles for batch in _run(*bundle))
            # Smaller shares are so quick to copy that two threads would do little but pass the GIL to and fro.
            threads = min(threads, _IN_MEMORY_THREADS if bundle_bytes < _BUNDLE_BYTES else 1)
            return _flatten(prefetch(bundles, threads, threads))
        bundles = self._bundler.bundles(start, batches, most, perf_counter)
        return _flatten(prefetch(bundles, threads, _count_ahead(most * batch_bytes, threads + waiting), waiting))


def _count_ahead(each_bytes: int, threads: int) -> int:
    """Decide how many batches to make ahead: usually two, one if they are huge, and more if each is one small job."""
    return max(1, min(2, _BYTES_AHEAD // each_bytes), min(threads + 1, _SMALL_BYTES_AHEAD // each_bytes))


def _as_one_job(start: Start, samples: np.ndarray) -> PendingBatch:
    """What is in memory leaves no jobs for the threads, so give them all of the work."""
    made: list[Batch] = []
    return PendingBatch([lambda: made.append(start(samples).run())], made.pop)


def _run(jobs: list[Job], finish: Callable[[], Made]) -> Made:
    for job in jobs:
        job()
    return finish()


def _flatten(bundles: Generator[Iterator[Batch], None, None]) -> Generator[Batch, None, None]:
    with closing(bundles):
        for bundle in bundles:
            yield from bundle


def prefetch(
    started: Iterator[tuple[list[Job], Callable[[], Made]]], threads: int, ahead: int, waiting: int = 0
) -> Generator[Made, None, None]:
    """Finish batches in order, at most `ahead` of the one handed out. Closing the generator ends its threads.

    An error is raised in its batch's turn, after every batch before it.
    """
    queue: deque[tuple[Callable[[], Made], list[Future[None]]]] = deque()

    def finish_first() -> Made:
        finish, futures = queue.popleft()
        for future in reversed(futures):  # the last to start is likely the last to end, so this thread wakes once
            future.exception()
        for future in futures:
            future.result()
        return finish()

    with ExitStack() as stack:
        stack.callback(queue.clear)  # on Python 3.10, a closed generator's locals can outlive it in a reference cycle
        pool = stack.enter_context(thread_pool(threads, waiting))  # it starts no thread until it is given a job
        while True:
            try:
                jobs, finish = next(started)
            except StopIteration:
                break
            except Exception:
                while queue:
                    yield finish_first()
                raise
            queue.append((finish, [pool.submit(job) for job in jobs]))
            if len(queue) > ahead or not jobs:
                del jobs, finish  # or the batch's memory could not be reused
                yield finish_first()
        while queue:
            yield finish_first()


class BufferPool:
    """Reuses the memory of large batches, since faulting in fresh pages costs more than filling them.

    Memory comes back only when the array handed out, and every view or tensor made from it, is gone.
    """

    def __init__(self) -> None:
        self._spare: deque[np.ndarray] = deque(maxlen=_MAX_SPARES)
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return BufferPool, ()

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        if size < _WORTH_REUSE_BYTES:
            return np.empty(shape, dtype)
        with self._lock:
            memory = self._take(size)
        # NumPy points every view at the array that stands on the memoryview, so that array outlives them all.
        lease = np.frombuffer(memory.data[:size], dtype)
        weakref.finalize(lease, self._spare.append, memory).atexit = False
        return lease.reshape(shape)

    def _take(self, size: int) -> np.ndarray:
        """The spare that came back last is the likeliest to be in the CPU's cache still."""
        spares = [self._spare.pop() for _ in range(len(self._spare))]  # meanwhile, finalizers only ever append
        fitting = next((spare for spare in spares if size <= len(spare) <= 2 * size), None)
        room = _MAX_SPARE_BYTES
        for spare in spares:
            if spare is not fitting and (room := room - len(spare)) >= 0:
                self._spare.appendleft(spare)
        return _allocate_aligned(size) if fitting is None else fitting


def _allocate_aligned(size: int) -> np.ndarray:
    """Allocate memory that starts on a cache line, so that no wide store falls across two."""
    if size < _ROUNDED_BELOW_BYTES:  # so that bundles of other lengths can use it; pages never touched cost nothing
        size = 1 << (size - 1).bit_length()
    memory = np.empty(size + _LINE_BYTES, np.uint8)
    first = -memory.ctypes.data % _LINE_BYTES
    return memory[first : first + size]
