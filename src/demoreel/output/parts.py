"""The files that an output consists of, and writing many of them at once."""

from collections.abc import Callable, Sequence
from typing import IO, Any, NamedTuple, Protocol

from demoreel.errors import OutputExistsError
from demoreel.output.progress import Report
from demoreel.runtime.executors import Advance, Shards, Threads, cluster
from demoreel.runtime.threads import usable_cores
from demoreel.storage.locations import Location

Receipt = dict[str, Any]
LOCK = ".demoreel.lock"
ITSELF = "."  # the name within an output that is a single file
_MAX_THREADS = 32


class Part(Protocol):
    """One file of an output. It is a pure function of the part's attributes, so any thread or machine can write it."""

    @property
    def name(self) -> str:
        """Its path within the output."""

    @property
    def work(self) -> int:
        """What the amounts that it reports to `advance` add up to."""

    @property
    def expected_bytes(self) -> int: ...

    def write(self, out: IO[bytes], advance: Advance) -> Receipt:
        """Returns, as JSON, what the metadata must tell of the file. `advance` raises when it is time to stop."""


class Workspace(NamedTuple):
    """Where the parts of an unfinished output are kept."""

    key: str  # differs whenever a part's content would, and parts written under another key are not reused
    folder: Location  # holds the parts, under their names
    state: Location  # holds their receipts


def write_parts(
    parts: Sequence[Part],
    store: Callable[[Part, Advance], Receipt],
    state: Location,
    report: Report,
    guard: Callable[[], None] = lambda: None,
) -> dict[str, Receipt]:
    """Call `store` on each part, on threads or on the cluster that is in use.

    `store` keeps a part, whole or not at all, with its receipt. It can be pickled, and calling it twice, even at once,
    does no harm. `guard` is called whenever a part advances, and raises to stop them all.
    """
    # One more than the cores, as some thread usually waits for the disk.
    executor = cluster() or Threads(min(usable_cores() + 1, _MAX_THREADS))
    shards = Shards(store, parts, state, any(getattr(part, "wants_gpu", False) for part in parts))
    with report.progress(sum(part.work for part in parts)) as advance:

        def guarded(amount: int) -> None:
            guard()
            advance(amount)

        receipts = executor.run(shards, guarded)
    return {part.name: receipt for part, receipt in zip(parts, receipts, strict=True)}


def staging_folder(out: Location) -> Location:
    """Return the hidden folder beside `out` in which it is staged."""
    return out.with_name(f".{out.name}.demoreel-unfinished")


def not_ours(out: Location) -> OutputExistsError:
    return OutputExistsError(f"{out} exists, and demoreel did not make it. Choose a new folder, or remove this one.")
