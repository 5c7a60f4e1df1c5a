"""Turn lists of sample numbers into batches: on how many threads, how many at a time, and how far ahead.

Several batches are made as one, a bundle, where they are so quick that the Python around each is much of its cost.
"""

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, nullcontext, suppress
from functools import partial
from itertools import islice
from time import perf_counter

import numpy as np

from demoreel.loading.buffers import BufferPool
from demoreel.loading.cores import cores_of_this_rank
from demoreel.loading.prefetch import prefetched
from demoreel.loading.torch_support import Device
from demoreel.runtime.threads import WAITING_JOBS
from demoreel.sampling.batches import Allocate, BatchSource, Job, Started
from demoreel.transforms.draws import Draws
from demoreel.transforms.layout import Batch

Start = Callable[[np.ndarray], Started]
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


class Bundler:
    """Learns how long a sample takes, so that slow batches are left alone however small they are."""

    def __init__(self) -> None:
        self._seconds_each = math.inf

    def bundles(self, start: Start, batches: Iterator[np.ndarray], most: int) -> Iterator[Bundle]:
        """Join up to `most` of these lists of samples. A finished bundle gives its batches, as slices of its arrays."""
        for first in batches:
            seconds = self._seconds_each * len(first)
            count = most if seconds * most <= _ENOUGH_SECONDS else max(1, int(_ENOUGH_SECONDS / seconds))
            yield self._bundle(start, [first, *islice(batches, count - 1)])

    def _bundle(self, start: Start, batches: list[np.ndarray]) -> Bundle:
        samples, took = np.concatenate(batches), []
        # If several fail as one, each is made alone, so that the error comes in its own batch's turn.
        attempt = suppress(Exception) if len(batches) > 1 else nullcontext()
        alone = (start(own).run() for own in batches)

        def timed(job: Job) -> None:
            with attempt:
                began = perf_counter()
                job()
                took.append(perf_counter() - began)

        def finish(started: Started) -> Iterator[Batch]:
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


class Feeder:
    """One loader's. Its memory, and what it has learnt of the data's pace, last from epoch to epoch."""

    def __init__(self, batch_size: int, threads: int | None, device: Device | None) -> None:
        self._batch_size, self._threads, self._device = batch_size, threads, device
        self._buffers = BufferPool()
        self._bundler = Bundler()

    def batches(
        self, source: BatchSource, batches: Iterator[np.ndarray], draws: Callable[[np.ndarray], Draws]
    ) -> Generator[Batch, None, None]:
        """In order. Closing the generator ends its threads."""
        threads = default_threads() if self._threads is None else self._threads
        traits, batch_bytes = source._traits, max(1, source._sample_bytes * self._batch_size)
        allocate: Allocate = self._buffers.allocate
        if self._device is not None and not traits.in_memory:  # only the caller's thread may touch its device
            allocate = self._device.allocator(allocate)

        def start(samples: np.ndarray) -> Started:
            return source._start(samples, draws(samples), allocate, max(1, threads))

        if threads == 0:
            return (start(samples).run() for samples in batches)
        waiting = WAITING_JOBS if traits.is_remote else 0
        if not traits.can_join:
            return prefetched(map(start, batches), threads, _ahead(batch_bytes, threads + waiting), waiting)
        if traits.in_memory:
            most, threads = _most(batch_bytes, _IN_MEMORY_BUNDLE_BYTES), min(threads, _IN_MEMORY_THREADS)
            bundles = self._bundler.bundles(partial(_as_one_job, start), batches, most)
            return _flattened(prefetched(bundles, threads, threads))
        most = _most(batch_bytes, _BUNDLE_BYTES)
        bundles = self._bundler.bundles(start, batches, most)
        return _flattened(prefetched(bundles, threads, _ahead(most * batch_bytes, threads + waiting), waiting))


def _most(batch_bytes: int, bundle_bytes: int) -> int:
    return min(_BUNDLE_BATCHES, max(1, bundle_bytes // batch_bytes))


def _ahead(each_bytes: int, threads: int) -> int:
    """Two, or one of huge batches. A small batch may be one job, so it takes more of those to occupy the threads."""
    return max(1, min(2, _BYTES_AHEAD // each_bytes), min(threads + 1, _SMALL_BYTES_AHEAD // each_bytes))


def _as_one_job(start: Start, samples: np.ndarray) -> Started:
    """What is in memory leaves no jobs for the threads, so give them all of the work."""
    made: list[Batch] = []
    return Started([lambda: made.append(start(samples).run())], made.pop)


def _flattened(bundles: Generator[Iterator[Batch], None, None]) -> Generator[Batch, None, None]:
    with closing(bundles):
        for bundle in bundles:
            yield from bundle
