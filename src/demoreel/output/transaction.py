"""Write an output so that it is complete or absent, only one process writes it, and a stopped call continues.

A `Transaction` writes an output's parts to a `Destination`, which is a folder or a bucket. A part gets a receipt once
it is safely stored, so the next call writes only the others. The parts then become the output in one of two ways:

- `write_in_place` is for a format with an index. The new parts go beside the old ones, under other names. The index is
  replaced in one step, and only then are the old parts deleted.
- `write_staged` is for other tools' formats, whose readers know no mark for "unfinished". The output is written and
  verified in a hidden folder, and then moved into place.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from demoreel.errors import DataError, OutputError
from demoreel.output.bucket import BucketDestination
from demoreel.output.folder import FolderDestination
from demoreel.output.parts import Part, Receipt, Workspace, staging_folder
from demoreel.output.progress import Report
from demoreel.storage.locations import Location

Destination = FolderDestination | BucketDestination  # which have the same methods


class MismatchError(DataError):
    """An output does not hold what was meant to be written."""


@dataclass(frozen=True)
class Transaction:
    """The writing of one output, while its lock is held."""

    out: Location
    destination: Destination
    space: Workspace
    report: Report

    def write(
        self, parts: Sequence[Part], leftovers: Collection[str] = (), verb: str = "Writing"
    ) -> dict[str, Receipt]:
        """Write the parts that are not yet stored, and return the receipts of all. Other `leftovers` are deleted."""
        receipts = self.destination.receipts(self.space, parts)
        waiting = [part for part in parts if part.name not in receipts]
        room = self.destination.begin(self.space, waiting, set(leftovers) - receipts.keys())
        if any(part.expected_bytes for part in waiting):
            self.report.say(f"{'Continuing' if receipts else verb} {self.out}: {room}.")
        return receipts | self.destination.write(self.space, waiting)

    def write_joined(self, parts: Sequence[Part], name: str) -> Location:
        """Write the parts, and make of them one file, whose path is returned."""
        self.write(parts)
        self.destination.join(self.space, parts, name)
        return self.space.folder / name


class Plan(Protocol):
    """The parts of an output that has an index."""

    key: str  # of the workspace
    parts: list[Part]

    def index(self, receipts: Mapping[str, Receipt]) -> bytes:
        """Return the content of the index file, from each part's receipt."""


class InPlaceJob(Protocol):
    """What a tool gives to `write_in_place`."""

    index_name: str  # the file that is written last, and without which the output does not open
    unfinished_name: str  # the folder that holds the state of an unfinished output

    def is_done(self, out: Location) -> bool:
        """Tell whether `out` is already this job's whole result. It is quick, and writes nothing."""

    def plan(self) -> Plan: ...

    def require_replaceable(self, out: Location, plan: Plan) -> None:
        """Raises OutputExistsError if an earlier result in `out` holds data that would be lost."""

    def own_parts(self, out: Location) -> set[str]:
        """Return the names of the parts that any job of this kind has left in `out`. Nothing else is ever deleted."""

    def unused_parts(self, out: Location) -> set[str]:
        """Return those of the own parts that the index in `out` does not use."""


def write_in_place(job: InPlaceJob, out: Location, report: Report) -> None:
    """Of several processes that call this at once, on any machines, one writes and the others wait for it."""
    destination, index, state = _destination_at(out, report), out / job.index_name, out / job.unfinished_name

    def is_finished() -> bool:
        return not destination.holds_files(state) and job.is_done(out)

    with destination.lock_in_place(index, state, is_finished) as held:
        if not held:
            return
        if job.is_done(out):
            destination.remove(out, job.unused_parts(out))  # a kill after the commit has left them
        else:
            plan = job.plan()
            job.require_replaceable(out, plan)
            space, leftovers = Workspace(plan.key, out, state), job.unused_parts(out)
            verb = "Replacing" if index.exists() else "Writing"
            receipts = Transaction(out, destination, space, report).write(plan.parts, leftovers, verb)
            destination.replace_index(space, plan.parts, index, plan.index(receipts))
            destination.remove(out, job.own_parts(out) - receipts.keys())
        destination.clear(state)


class StagedJob(Protocol):
    """What a tool gives to `write_staged`."""

    key: str  # differs whenever the output would
    opened_by: str  # the file without which no reader opens the output
    writes_again: bool  # whether an output that was published under this key is written anew

    def require_replaceable(self, names: list[str]) -> None:
        """Raises OutputExistsError unless what is at the output's path, which holds these files, may be destroyed."""

    def write(self, transaction: Transaction) -> Location:
        """Returns the finished output: the workspace's folder, or a file in it."""

    def verify(self, result: Location) -> Any:
        """Raises MismatchError if `result` is wrong. Returns JSON, not None, which a repeated call gets back."""


def write_staged(job: StagedJob, out: Location, report: Report) -> tuple[Any, bool]:
    """Returns what `job.verify` did, and whether this call wrote the output. Other callers wait, as above."""
    destination, key, staging = _destination_at(out, report), job.key, staging_folder(out)

    def require_replaceable() -> None:
        if (names := destination.occupants(key)) is not None:
            job.require_replaceable(names)

    def is_finished() -> bool:
        return not (job.writes_again or destination.holds_files(staging)) and destination.recorded(key) is not None

    with destination.lock_staging(is_finished) as held:
        if not job.writes_again and (record := destination.recorded(key)) is not None:
            if held:
                destination.discard(key)
            return record, False
        if not held:
            raise OutputError(f"{out} changed while it was being looked at. Run the same call again.")
        require_replaceable()
        destination.discard(key, keep_own=True)
        space = Workspace(key, staging / key / "output", staging / key / "state")
        result = job.write(Transaction(out, destination, space, report))
        try:
            record = job.verify(result)
        except MismatchError:
            destination.discard(key)
            raise
        require_replaceable()  # again, as hours may have passed
        destination.publish(key, result, job.opened_by, record)
        destination.discard(key)
    return record, True


def _destination_at(out: Location, report: Report) -> Destination:
    return FolderDestination(out, report) if isinstance(out, Path) else BucketDestination(out, report)
