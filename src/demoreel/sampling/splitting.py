"""Split one window's work on a batch into jobs that are worth a thread each."""

import time
from collections.abc import Callable
from functools import partial

# Each job costs a fraction of a millisecond of Python, during which it holds the GIL and other threads may stall.
_LEAST_JOB_SECONDS = 0.004


class Splitter:
    """Learns how long a sample takes, so that decoding or a cold disk gets every thread and a plain copy one."""

    def __init__(self) -> None:
        self._seconds_each: float | None = None

    def jobs(self, fill: Callable[[slice], None], samples: int, most: int) -> list[Callable[[], None]]:
        worth = most if self._seconds_each is None else int(self._seconds_each * samples / _LEAST_JOB_SECONDS)
        size = -(-samples // max(1, min(most, worth)))
        return [partial(self._timed, fill, start, min(start + size, samples)) for start in range(0, samples, size)]

    def _timed(self, fill: Callable[[slice], None], start: int, stop: int) -> None:
        began = time.perf_counter()
        fill(slice(start, stop))
        each = (time.perf_counter() - began) / (stop - start)
        self._seconds_each = each if self._seconds_each is None else (self._seconds_each + each) / 2
