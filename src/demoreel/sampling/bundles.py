"""Make several batches as one, for samples so quick to gather that the Python around each batch is most of its cost."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from itertools import islice

import numpy as np

from demoreel.sampling.batches import Started
from demoreel.sampling.prefetch import prefetched
from demoreel.transforms.layout import Batch

_BUNDLE_BYTES = 8 << 20
_MOST_BATCHES = 64
_MOST_THREADS = 2  # more would wait for the GIL


def bundled(
    make: Callable[[np.ndarray], Batch], batches: Iterator[np.ndarray], batch_bytes: int, threads: int
) -> Generator[Batch, None, None]:
    """`make` gives the batch of these samples, on any thread. Each batch handed out is a slice of a larger one."""
    size = min(_MOST_BATCHES, max(1, _BUNDLE_BYTES // max(1, batch_bytes)))
    bundles = iter(lambda: list(islice(batches, size)), [])
    threads = min(threads, _MOST_THREADS)
    with closing(prefetched((_started(make, bundle) for bundle in bundles), threads, threads)) as made:
        for one in made:
            yield from one["batches"]


def _started(make: Callable[[np.ndarray], Batch], bundle: list[np.ndarray]) -> Started:
    whole: Batch = {}

    def job() -> None:
        with suppress(Exception):  # then each batch is made alone, so that the error comes in its turn
            whole.update(make(np.concatenate(bundle)))

    def each() -> Iterator[Batch]:
        stop = 0
        for samples in bundle:
            start, stop = stop, stop + len(samples)
            yield {name: values[start:stop] for name, values in whole.items()} if whole else make(samples)

    return Started([job], lambda: {"batches": each()})
