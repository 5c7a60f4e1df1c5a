"""Make several batches as one, where they are so quick that the Python around each is much of its cost."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from itertools import islice
from time import perf_counter

import numpy as np

from demoreel.sampling.batches import Job, Started
from demoreel.transforms.layout import Batch

Start = Callable[[np.ndarray], Started]
Bundle = tuple[list[Job], Callable[[], Iterator[Batch]]]
# Work that takes this long dwarfs the Python around it. More would only make batches come in bursts.
_ENOUGH_SECONDS = 0.1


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
