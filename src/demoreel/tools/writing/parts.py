"""Have many parts written at once."""

import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError, as_completed
from typing import Protocol

from demoreel.storage.threads import thread_pool, usable_cores
from demoreel.tools.writing.job import Advance, Part, Receipt
from demoreel.tools.writing.progress import Report

_MAX_THREADS = 32


class Destination(Protocol):
    """Where parts go. It can be pickled, so that another machine can write to it."""

    def write(self, part: Part, advance: Advance) -> Receipt:
        """Store the part, whole or not at all, and then its receipt. Doing so twice, even at once, does no harm."""
        ...


def write_parts(parts: Sequence[Part], destination: Destination, report: Report) -> dict[str, Receipt]:
    stopping = threading.Event()

    def advance_or_stop(amount: int) -> None:
        if stopping.is_set():
            raise CancelledError
        advance(amount)

    def write(part: Part) -> tuple[str, Receipt]:
        return part.name, destination.write(part, advance_or_stop)

    threads = min(
        usable_cores() + 1, _MAX_THREADS
    )  # one more than the cores, as some thread usually waits for the disk
    with report.progress(sum(part.work for part in parts)) as advance, thread_pool(threads) as pool:
        try:
            return dict(done.result() for done in as_completed([pool.submit(write, part) for part in parts]))
        finally:
            stopping.set()
