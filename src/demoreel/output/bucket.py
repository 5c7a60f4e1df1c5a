"""A bucket as the destination of a transaction.

A part is made in a local file and uploaded after its receipt, which is named by the part's checksum. An upload
replaces only the version that was there before the writing began. So whichever of two writers wins, the object leads to
the receipt that is true of it.

Nothing can be renamed in a bucket. The service copies a staged output into place object by object, and the one without
which no reader opens it goes last. A journal lets the next call tell what a killed one left from others' files.
"""

import json
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from demoreel.errors import OutputError, OutputExistsError, byte_size
from demoreel.output.lease import Lease
from demoreel.output.parts import ITSELF, LOCK, Part, Receipt, Workspace, not_ours, staging_folder, write_parts
from demoreel.output.progress import Report
from demoreel.runtime.executors import Advance
from demoreel.storage.cache import digest
from demoreel.storage.locations import Location, forget_listings
from demoreel.storage.remote.uploads import ABSENT, Stored, at_once, bucket_of, md5_of, naming_spool_errors, spool

_JOURNAL = "publishing.json"


class BucketDestination:
    """`FolderDestination` describes the methods."""

    _lease: Lease  # from when the lock is held

    def __init__(self, out: Location, report: Report) -> None:
        self._out, self._report = out, report
        self._bucket = bucket_of(out)  # and then the lease's, which sends nothing once the lock is lost

    @property
    def _staging(self) -> Location:
        return staging_folder(self._out)

    @property
    def _record(self) -> Location:
        """It is not in the cache, which other machines lack."""
        return self._out.with_name(f".{self._out.name}.demoreel-done")

    def holds_files(self, folder: Location) -> bool:
        return any(name != LOCK for name, _ in self._bucket.objects(folder))

    @contextmanager
    def lock_in_place(self, index: Location, state: Location, is_finished: Callable[[], bool]) -> Iterator[bool]:
        out, holds_files = self._out, self.holds_files
        if out.parent != out and self._bucket.head(out):
            raise not_ours(out)
        # A writer at work has one of its two marks there at every moment, and may go from either to the other.
        if holds_files(out) and not (holds_files(state) or self._bucket.head(index) or holds_files(state)):
            raise not_ours(out)
        with self._locked(out, is_finished) as held:
            yield held

    def lock_staging(self, is_finished: Callable[[], bool]) -> AbstractContextManager[bool]:
        if (out := self._out).parent == out:
            raise OutputError(f"{out} is a whole bucket, which has no room beside it to work in. Give a path in it.")
        return self._locked(self._staging, is_finished)

    @contextmanager
    def _locked(self, folder: Location, is_finished: Callable[[], bool]) -> Iterator[bool]:
        try:
            with Lease(folder / LOCK, self._out).held(is_finished, self._report) as lease:
                if lease is not None:
                    self._lease, self._bucket = lease, lease.bucket
                yield lease is not None
        finally:
            forget_listings(self._out)
            forget_listings(folder)

    def receipts(self, space: Workspace, parts: Sequence[Part]) -> dict[str, Receipt]:
        present = dict(self._bucket.objects(space.folder))
        stored = [part for part in parts if part.name in present]
        found = zip(stored, at_once(BucketParts(space).receipt, stored), strict=True)
        return {part.name: receipt for part, receipt in found if receipt is not None}

    def begin(self, space: Workspace, parts: Sequence[Part], leftovers: Collection[str]) -> str:
        self._lease.confirm()
        self._bucket.upload(space.state / "begun", b"begun")  # a folder exists only while something is in it
        self.remove(space.folder, leftovers)
        return f"about {byte_size(sum(part.expected_bytes for part in parts))} to upload"

    def write(self, space: Workspace, parts: Sequence[Part]) -> dict[str, Receipt]:
        present = dict(self._bucket.objects(space.folder))
        store = BucketParts(space, {part.name: present[part.name].version for part in parts if part.name in present})
        receipts = write_parts(parts, store.write, space.state, self._report, self._lease.require_held)
        forget_listings(space.folder)
        return receipts

    def add(self, folder: Location, write: Callable[[Path], None], last: str) -> None:
        with naming_spool_errors(self._out), tempfile.TemporaryDirectory() as local:
            write(Path(local))
            names = [file.relative_to(local).as_posix() for file in Path(local).rglob("*") if file.is_file()]
            for name in sorted(names, key=lambda name: name == last):
                with Path(local, name).open("rb") as file:
                    self._bucket.upload(folder / name, file)
        forget_listings(folder)

    def join(self, space: Workspace, parts: Sequence[Part], name: str) -> None:
        present = dict(self._bucket.objects(space.folder))
        self._bucket.join(space.folder / name, [(space.folder / one.name, present[one.name].size) for one in parts])

    def remove(self, folder: Location, names: Collection[str]) -> None:
        if names:
            self._lease.confirm()
            at_once(self._bucket.delete, [folder / name for name in names])

    def clear(self, folder: Location) -> None:
        at_once(self._bucket.delete, [folder / name for name, _ in self._bucket.objects(folder)])

    def replace_index(self, space: Workspace, parts: Sequence[Part], index: Location, content: bytes) -> None:
        names = {part.name for part in parts}
        if gone := sorted(names - dict(self._bucket.objects(space.folder)).keys()):
            raise OutputError(
                f"Something else has removed {space.folder / gone[0]}. Run the same call again: it continues."
            )
        self._lease.confirm()
        self._bucket.abandon_uploads(space.folder, names.__contains__)
        self._bucket.upload(index, content)

    def occupants(self, key: str) -> list[str] | None:
        found, journal = self._objects_at(self._out), self._json(self._staging / _JOURNAL)
        if journal and (journal["key"] == key or journal["last"] not in found):
            old, new = journal["old"], journal["new"]
            if all(old.get(name) == one.version or new.get(name) == one.size for name, one in found.items()):
                return None
        forget_listings(self._out)
        return sorted(found) or None

    def publish(self, key: str, result: Location, last: str, record: Any) -> None:
        out, bucket = self._out, self._bucket
        old = {name: stored.version for name, stored in self._objects_at(out).items()}
        new = {name: stored.size for name, stored in self._objects_at(result).items()}
        self._lease.confirm()
        bucket.upload(self._staging / _JOURNAL, json.dumps({"key": key, "last": last, "old": old, "new": new}).encode())

        def copy(name: str) -> None:
            bucket.join(out / name, [(result / name, new[name])])

        if last != ITSELF:  # a single object is replaced in one step
            bucket.delete(out / last)
            at_once(bucket.delete, [out / name for name in old.keys() - new.keys()])
            at_once(copy, new.keys() - {last})
            self._lease.confirm()
        copy(last)
        bucket.upload(self._record, json.dumps({"of": self._identity(key), "record": record}).encode())
        published = {out / name for name in new}
        bucket.abandon_uploads(out.parent, lambda name: out.parent / name in published)

    def recorded(self, key: str) -> Any:
        stored = self._json(self._record)
        return stored.get("record") if stored and stored.get("of") == self._identity(key) else None

    def discard(self, key: str, keep_own: bool = False) -> None:
        staging, kept = self._staging, {LOCK, key} if keep_own else {LOCK}
        # While the output may be half in place, the journal is needed, and what was being copied is its whole copy.
        if self.recorded(key) is None and (journal := self._json(staging / _JOURNAL)):
            kept |= {_JOURNAL} if journal["key"] == key else {_JOURNAL, journal["key"]}
        self.remove(staging, [name for name, _ in self._bucket.objects(staging) if name.partition("/")[0] not in kept])
        if not keep_own:
            self._bucket.abandon_uploads(staging, lambda _: True)

    def _identity(self, key: str) -> str:
        return digest((key, sorted((name, *one[:2]) for name, one in self._objects_at(self._out).items())))

    def _objects_at(self, path: Location) -> dict[str, Stored]:
        itself = self._bucket.head(path)
        return dict(self._bucket.objects(path)) | ({ITSELF: itself} if itself else {})

    def _json(self, path: Location) -> dict[str, Any] | None:
        with suppress(ValueError):
            found = json.loads(self._bucket.read(path) or b"")
            return found if isinstance(found, dict) else None
        return None


@dataclass(frozen=True)
class BucketParts:
    """Stores parts and finds their receipts, on any machine."""

    space: Workspace
    replaced: Mapping[str, str] = field(default_factory=dict)  # the versions of parts that are to be written again

    def write(self, part: Part, advance: Advance) -> Receipt:
        path = self.space.folder / part.name
        bucket = bucket_of(path, partial(advance, 0))  # so an upload ends at its next chunk once it is time to stop
        with spool(path, part.expected_bytes) as file:
            receipt, md5 = part.write(file, advance), md5_of(file)
            bucket.upload(self._receipt_path(part, md5), json.dumps(receipt).encode())
            try:
                bucket.upload(path, file, over=self.replaced.get(part.name, ABSENT), md5=md5)
            except FileExistsError:
                if (earlier := self.receipt(part)) is None:
                    raise OutputExistsError(f"{path} has appeared, and this call did not make it.") from None
                return earlier
        return receipt

    def receipt(self, part: Part) -> Receipt | None:
        bucket = bucket_of(self.space.folder)
        stored = bucket.head(self.space.folder / part.name)
        content = bucket.read(self._receipt_path(part, stored.md5)) if stored else None
        return None if content is None else json.loads(content)

    def _receipt_path(self, part: Part, md5: str) -> Location:
        return self.space.state / f"{digest((self.space.key, part.name, md5))}.json"
