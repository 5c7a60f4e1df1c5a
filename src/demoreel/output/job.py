"""What a tool provides in order to have a folder written."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Protocol

from demoreel.storage.locations import Location

Advance = Callable[[int], None]
Receipt = dict[str, Any]


class Part(Protocol):
    """One file of an output. It is a pure function of the part's attributes, so any thread or machine can write it."""

    @property
    def name(self) -> str:
        """Its path within the output."""
        ...

    @property
    def work(self) -> int:
        """What the amounts that it reports to `advance` add up to."""
        ...

    @property
    def expected_bytes(self) -> int: ...

    def write(self, out: IO[bytes], advance: Advance) -> Receipt:
        """Returns, as JSON, what the index needs to know of the file. `advance` raises when it is time to stop."""
        ...


class Plan(Protocol):
    @property
    def key(self) -> str:
        """Differs whenever a part's content would. Parts written under another key are not reused."""
        ...

    @property
    def parts(self) -> Sequence[Part]: ...

    def index(self, receipts: Mapping[str, Receipt]) -> bytes:
        """The content of the index file, from each part's receipt."""
        ...


class Job(Protocol):
    index_name: str  # the file that is written last, and without which the output does not open
    unfinished_name: str  # the folder that holds the state of an unfinished output

    def is_done(self, out: Path) -> bool:
        """Whether `out` is already this job's whole result. Quick, and it writes nothing."""
        ...

    def plan(self) -> Plan: ...

    def require_replaceable(self, out: Location, plan: Plan) -> None:
        """Raises OutputExistsError if an earlier result in `out` holds data that would be lost."""
        ...

    def own_parts(self, out: Location) -> set[str]:
        """The names of the parts that any job of this kind has left in `out`. Nothing else is ever deleted."""
        ...

    def unused_parts(self, out: Path) -> set[str]:
        """Those of them that the index in `out` does not use."""
        ...
