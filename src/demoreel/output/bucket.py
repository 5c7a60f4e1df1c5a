"""Write a job's parts into a bucket, so that it can be stopped at any point and continued.

A part is made in a local file and uploaded after its receipt, which is named by the part's checksum. An upload
replaces only the version that was there before the job began. So whichever of two writers wins, the object leads to the
receipt that is true of it.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, cast

from demoreel.errors import OutputError, OutputExistsError, byte_size
from demoreel.output.folder import LOCK, not_ours
from demoreel.output.job import Advance, Job, Part, Plan, Receipt
from demoreel.output.lease import Lease, leased
from demoreel.output.parts import write_parts
from demoreel.output.progress import Report
from demoreel.output.transaction import write_in_place
from demoreel.storage.cache import digest
from demoreel.storage.locations import look_again
from demoreel.storage.remote.spool import spool
from demoreel.storage.remote.uploads import ABSENT, at_once, bucket_of, md5_of


@dataclass(frozen=True)
class BucketParts:
    key: str
    out: Path
    state: Path
    replaced: Mapping[str, str] = field(default_factory=dict)  # the versions of parts that are to be written again

    def begin(self) -> None:
        """A folder exists only while something is in it."""
        bucket_of(self.state).upload(self.state / "begun", b"begun")

    def write(self, part: Part, advance: Advance) -> Receipt:
        path, bucket = self.out / part.name, bucket_of(self.out)
        with spool(path, part.expected_bytes) as file:
            receipt, md5 = part.write(file, advance), md5_of(file)
            advance(0)  # which raises if it is time to stop
            bucket.upload(self._receipt_path(part, md5), json.dumps(receipt).encode())
            try:
                over = self.replaced.get(part.name, ABSENT)
                bucket.upload(path, cast(IO[bytes], _Stoppable(file, advance)), over=over, md5=md5)
            except FileExistsError:
                if (earlier := self._receipt(part)) is None:
                    raise OutputExistsError(f"{path} has appeared, and this call did not make it.") from None
                return earlier
        return receipt

    def done_and_waiting(
        self, parts: Sequence[Part], present: Collection[str]
    ) -> tuple[dict[str, Receipt], list[Part]]:
        there = [part for part in parts if part.name in present]
        found = zip(there, at_once(self._receipt, there), strict=True)
        receipts = {part.name: receipt for part, receipt in found if receipt is not None}
        return receipts, [part for part in parts if part.name not in receipts]

    def _receipt(self, part: Part) -> Receipt | None:
        bucket = bucket_of(self.out)
        stored = bucket.head(self.out / part.name)
        content = bucket.read(self._receipt_path(part, stored.md5)) if stored else None
        return None if content is None else json.loads(content)

    def _receipt_path(self, part: Part, md5: str) -> Path:
        return self.state / f"{digest((self.key, part.name, md5))}.json"


@dataclass(frozen=True)
class _Stoppable:
    """A file for an upload, which then ends at its next chunk once it is time to stop."""

    file: IO[bytes]
    advance: Advance

    def seek(self, offset: int, whence: int = 0) -> int:
        return self.file.seek(offset, whence)

    def read(self, size: int = -1) -> bytes:
        self.advance(0)
        return self.file.read(size)


def write_bucket(job: Job, out: Path, report: Report) -> None:
    """Of several processes that call this at once, on any machines, one writes and the others wait for it."""
    state = out / job.unfinished_name

    def is_needless() -> bool:
        return not holds_objects(state) and job.is_done(out)

    _require_ours(job, out)
    try:
        with leased(out / LOCK, out, is_needless, report) as lease:
            if lease is not None:
                write_in_place(job, out, _Place(out, state, lease), report)
    finally:
        look_again(out)


@dataclass(frozen=True)
class _Place:
    out: Path
    state: Path
    lease: Lease

    def done_and_waiting(self, plan: Plan) -> tuple[dict[str, Receipt], list[Part]]:
        return BucketParts(plan.key, self.out, self.state).done_and_waiting(plan.parts, self._versions())

    def begin(self, waiting: Sequence[Part], leftovers: Collection[str]) -> str:
        self.lease.confirm()
        BucketParts("", self.out, self.state).begin()
        return to_upload(waiting)

    def remove(self, names: Collection[str]) -> None:
        if names:
            self.lease.confirm()
            at_once(self.lease.bucket.delete, [self.out / name for name in names])

    def write(self, plan: Plan, waiting: Sequence[Part], report: Report) -> dict[str, Receipt]:
        there = self._versions()
        replaced = {part.name: there[part.name] for part in waiting if part.name in there}
        destination = BucketParts(plan.key, self.out, self.state, replaced)
        return write_parts(waiting, destination, report, self.lease.require_held)

    def commit(self, plan: Plan, index_name: str, index: bytes) -> None:
        names = {part.name for part in plan.parts}
        if gone := sorted(names - self._versions().keys()):
            raise OutputError(
                f"Something else has removed {self.out / gone[0]}. Run the same call again: it continues."
            )
        self.lease.confirm()
        self.lease.bucket.abandon_uploads(self.out, names.__contains__)
        self.lease.bucket.upload(self.out / index_name, index)

    def end(self) -> None:
        bucket = self.lease.bucket
        at_once(bucket.delete, [self.state / name for name, _ in bucket.objects(self.state)])

    def _versions(self) -> dict[str, str]:
        return {name: stored.version for name, stored in self.lease.bucket.objects(self.out)}


def to_upload(parts: Sequence[Part]) -> str:
    return f"about {byte_size(sum(part.expected_bytes for part in parts))} to upload"


def holds_objects(folder: Path) -> bool:
    """Besides a lock."""
    return any(name != LOCK for name, _ in bucket_of(folder).objects(folder))


def _require_ours(job: Job, out: Path) -> None:
    """A writer at work has one of its two marks there at every moment, and may go from either to the other."""
    bucket, state = bucket_of(out), out / job.unfinished_name
    if out.parent != out and bucket.head(out):
        raise not_ours(out)
    if holds_objects(out) and not (holds_objects(state) or bucket.head(out / job.index_name) or holds_objects(state)):
        raise not_ours(out)
