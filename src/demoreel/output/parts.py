"""Have many parts written at once."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from demoreel.output.job import Advance, Part, Receipt
from demoreel.output.progress import Report
from demoreel.runtime.executors import Shards, Threads, cluster
from demoreel.runtime.threads import usable_cores

_MAX_THREADS = 32


class Destination(Protocol):
    """Where parts go. It can be pickled, so that another machine can write to it."""

    @property
    def state(self) -> Path:
        """The folder that holds the state of the unfinished output."""
        ...

    def write(self, part: Part, advance: Advance) -> Receipt:
        """Store the part, whole or not at all, and then its receipt. Doing so twice, even at once, does no harm."""
        ...


def write_parts(
    parts: Sequence[Part], destination: Destination, report: Report, guard: Callable[[], None] = lambda: None
) -> dict[str, Receipt]:
    """`guard` is called whenever a part advances, and raises to stop them all."""
    # One more than the cores, as some thread usually waits for the disk.
    executor = cluster() or Threads(min(usable_cores() + 1, _MAX_THREADS))
    shards = Shards(
        destination.write, parts, destination.state, any(getattr(part, "wants_gpu", False) for part in parts)
    )
    with report.progress(sum(part.work for part in parts)) as advance:

        def guarded(amount: int) -> None:
            guard()
            advance(amount)

        receipts = executor.run(shards, guarded)
    return {part.name: receipt for part, receipt in zip(parts, receipts, strict=True)}
