"""Stage an output in a bucket, where nothing can be renamed.

The service copies it into place object by object, and the one without which no reader opens it goes last. A journal
lets the next call tell what a killed one left there from what is somebody else's.
"""

import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from demoreel.errors import OutputError
from demoreel.output.bucket import BucketParts, holds_objects, to_upload
from demoreel.output.folder import LOCK
from demoreel.output.job import Part, Receipt
from demoreel.output.lease import Lease, leased
from demoreel.output.parts import write_parts
from demoreel.output.progress import Report
from demoreel.output.staging import ITSELF, workshop_of
from demoreel.storage.cache import digest
from demoreel.storage.locations import look_again
from demoreel.storage.remote.spool import naming_spool_errors
from demoreel.storage.remote.uploads import Bucket, Stored, at_once, bucket_of

_JOURNAL = "publishing.json"


class BucketStage:
    """`staging.Stage` describes the methods. `last` is the name within the output that makes it open."""

    def __init__(self, out: Path, key: str, last: str, report: Report) -> None:
        self._out, self._key, self._last, self._report = out, key, last, report
        self._workshop = workshop_of(out)
        self._record = out.with_name(f".{out.name}.demoreel-done")  # not in the cache, which other machines lack
        self.folder = self._workshop / key / "output"
        self._parts = BucketParts(key, self.folder, self._workshop / key / "state")
        self._lease: Lease | None = None

    @property
    def _bucket(self) -> Bucket:
        return bucket_of(self._out) if self._lease is None else self._lease.bucket

    def write(self, parts: Sequence[Part]) -> dict[str, Receipt]:
        self._confirm()
        self.discard(but=self._key)
        present = dict(self._bucket.objects(self.folder))
        receipts, waiting = self._parts.done_and_waiting(parts, present)
        if any(part.expected_bytes for part in waiting):
            self._report.say(f"{'Continuing' if receipts else 'Writing'} {self._out}: {to_upload(waiting)}.")
        self._held().require_held()
        self._parts.begin()
        at_once(self._bucket.delete, [self.folder / part.name for part in waiting if part.name in present])
        receipts |= write_parts(waiting, self._parts, self._report, self._held().require_held)
        look_again(self.folder)
        return receipts

    def add(self, write: Callable[[Path], None]) -> None:
        with naming_spool_errors(self._out), tempfile.TemporaryDirectory() as folder:
            write(Path(folder))
            names = [file.relative_to(folder).as_posix() for file in Path(folder).rglob("*") if file.is_file()]
            for name in sorted(names, key=lambda name: name == self._last):
                with Path(folder, name).open("rb") as file:
                    self._bucket.upload(self.folder / name, file)

    def join(self, parts: Sequence[Part], name: str) -> Path:
        self.write(parts)
        present = dict(self._bucket.objects(self.folder))
        self._bucket.join(self.folder / name, [(self.folder / one.name, present[one.name].size) for one in parts])
        return self.folder / name

    def occupants(self) -> list[str] | None:
        found, journal = self._objects_at(self._out), self._json(self._workshop / _JOURNAL)
        if journal and (journal["key"] == self._key or journal["last"] not in found):
            old, new = journal["old"], journal["new"]
            if all(old.get(name) == one.version or new.get(name) == one.size for name, one in found.items()):
                return None
        look_again(self._out)
        return sorted(found) or None

    def publish(self, result: Path, record: Any) -> None:
        bucket, old, new = self._bucket, self._objects_at(self._out), self._objects_at(result)
        versions = {name: one.version for name, one in old.items()}
        sizes = {name: one.size for name, one in new.items()}
        journal = {"key": self._key, "last": self._last, "old": versions, "new": sizes}
        self._confirm()
        bucket.upload(self._workshop / _JOURNAL, json.dumps(journal).encode())

        def copy(name: str) -> None:
            bucket.join(self._out / name, [(result / name, sizes[name])])

        if self._last != ITSELF:  # a single object is replaced in one step
            bucket.delete(self._out / self._last)
            at_once(bucket.delete, [self._out / name for name in old.keys() - new.keys()])
            at_once(copy, new.keys() - {self._last})
            self._confirm()
        copy(self._last)
        bucket.upload(self._record, json.dumps({"of": self._identity(), "record": record}).encode())
        published = {self._out / name for name in new}
        bucket.abandon_uploads(self._out.parent, lambda name: self._out.parent / name in published)
        self.discard()

    def recorded(self) -> Any:
        stored = self._json(self._record)
        return stored.get("record") if stored and stored.get("of") == self._identity() else None

    def discard(self, but: str | None = None) -> None:
        if self._lease is None:
            return
        kept = {LOCK, but}
        # While the output may be half in place, the journal is needed, and what was being copied is its whole copy.
        if self.recorded() is None and (journal := self._json(self._workshop / _JOURNAL)):
            kept |= {_JOURNAL, None if journal["key"] == self._key else journal["key"]}
        names = [name for name, _ in self._bucket.objects(self._workshop) if name.partition("/")[0] not in kept]
        if names:
            self._confirm()
            at_once(self._bucket.delete, [self._workshop / name for name in names])
        if but is None:
            self._bucket.abandon_uploads(self._workshop, lambda _: True)

    def _is_finished(self) -> bool:
        return not holds_objects(self._workshop) and self.recorded() is not None

    def _confirm(self) -> None:
        self._held().confirm()

    def _held(self) -> Lease:
        if self._lease is None:
            raise OutputError(f"{self._out} changed while it was being looked at. Run the same call again.")
        return self._lease

    def _identity(self) -> str:
        return digest((self._key, sorted((name, *one[:2]) for name, one in self._objects_at(self._out).items())))

    def _objects_at(self, path: Path) -> dict[str, Stored]:
        itself = self._bucket.head(path)
        return dict(self._bucket.objects(path)) | ({ITSELF: itself} if itself else {})

    def _json(self, path: Path) -> dict[str, Any] | None:
        with suppress(ValueError):
            found = json.loads(self._bucket.read(path) or b"")
            return found if isinstance(found, dict) else None
        return None


@contextmanager
def staged_in_bucket(out: Path, key: str, last: str, report: Report) -> Iterator[BucketStage]:
    """Of several processes that call this at once, on any machines, one enters and the others wait for it."""
    if out.parent == out:
        raise OutputError(f"{out} is a whole bucket, which has no room beside it to work in. Give a path in it.")
    stage = BucketStage(out, key, last, report)
    try:
        with leased(workshop_of(out) / LOCK, out, stage._is_finished, report) as stage._lease:
            yield stage
    finally:
        look_again(out)
        look_again(workshop_of(out))
