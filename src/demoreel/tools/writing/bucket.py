"""Write a job's parts into a bucket, so that it can be stopped at any point and continued.

A part is made in a local file and uploaded after its receipt, which is named by the part's checksum. No upload
replaces a part. So whichever of two writers wins, the object leads to the receipt that is true of it.
"""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from demoreel.errors import OutputError, OutputExistsError, byte_size
from demoreel.storage.cache import digest
from demoreel.storage.locations import look_again
from demoreel.storage.outages import failing_on_outage
from demoreel.storage.remote.spool import spool
from demoreel.storage.remote.uploads import ABSENT, at_once, bucket_of, md5_of
from demoreel.tools.writing.folder import LOCK, not_ours
from demoreel.tools.writing.job import Advance, Job, Part, Receipt
from demoreel.tools.writing.lease import Lease, leased
from demoreel.tools.writing.parts import write_parts
from demoreel.tools.writing.progress import Report


@dataclass(frozen=True)
class BucketParts:
    key: str
    out: Path
    state: Path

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
                bucket.upload(path, cast(IO[bytes], _Stoppable(file, advance)), over=ABSENT, md5=md5)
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

    def is_done() -> bool:
        look_again(out)
        with failing_on_outage(out):  # or a sound output would be replaced as a damaged one
            return out.is_dir() and job.is_done(out)  # once it is known for a folder, one listing tells of all parts

    _require_ours(job, out)
    try:
        with leased(out / LOCK, out, lambda: not holds_objects(state) and is_done(), report) as lease:
            if lease is None:
                return
            if not is_done():
                _write(job, out, state, lease, report)
            at_once(lease.bucket.delete, [state / name for name, _ in lease.bucket.objects(state)])
    finally:
        look_again(out)


def _write(job: Job, out: Path, state: Path, lease: Lease, report: Report) -> None:
    with failing_on_outage(out):
        job.require_replaceable(out)
    plan, bucket, index = job.plan(), lease.bucket, out / job.index_name
    present = {file.relative_to(out).as_posix() for file in job.own_files(out)}
    destination = BucketParts(plan.key, out, state)
    receipts, waiting = destination.done_and_waiting(plan.parts, present)
    verb = "Continuing" if receipts else "Replacing" if bucket.head(index) else "Writing"
    report.say(f"{verb} {out}: {to_upload(waiting)}.")
    lease.confirm()
    destination.begin()
    bucket.delete(index)  # first, so that what is left does not open
    at_once(bucket.delete, [out / name for name in present - receipts.keys()])
    content = plan.index(receipts | write_parts(waiting, destination, report, lease.require_held))
    names = {part.name for part in plan.parts}
    if gone := sorted(names - dict(bucket.objects(out)).keys()):
        raise OutputError(f"Something else has removed {out / gone[0]}. Run the same call again: it continues.")
    lease.confirm()
    bucket.abandon_uploads(out, names.__contains__)
    bucket.upload(index, content)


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
