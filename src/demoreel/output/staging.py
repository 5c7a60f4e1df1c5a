"""Write an output in a hidden folder beside its place, and move it there once it is whole.

This is for other tools' formats. Their readers know no mark for "unfinished", so until then nothing is at the path.
"""

import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from demoreel.errors import OutputError
from demoreel.output.folder import done_and_waiting, held, naming_write_errors, require_room, write_waiting
from demoreel.output.job import Part, Receipt
from demoreel.output.listing import files_digest
from demoreel.output.progress import Report
from demoreel.storage.cache import Cache
from demoreel.storage.cache_file import Draft
from demoreel.storage.files import close_files_at
from demoreel.storage.outputs import exchange, move, remove

ITSELF = "."  # the name within an output that is a single file
_SET_ASIDE = "replaced"
_COPIED_AT_ONCE = 1 << 20


class Stage:
    """Parts are written under `folder`. They outlive a call that fails, for the next one with the same key."""

    def __init__(self, workshop: Path, out: Path, key: str, report: Report) -> None:
        self._workshop, self._out, self._key, self._report = workshop, out, key, report
        self.folder, self._state = workshop / key / "output", workshop / key / "state"

    def write(self, parts: Sequence[Part]) -> dict[str, Receipt]:
        self.discard(but=self._key)
        for partial in self._state.glob("*.part"):
            partial.unlink()
        receipts, waiting = done_and_waiting(self._key, parts, self.folder, self._state)
        room = require_room(self._out, waiting, shutil.disk_usage(self._workshop).free)
        if any(part.expected_bytes for part in waiting):
            self._report.say(f"{'Continuing' if receipts else 'Writing'} {self._out}: {room}.")
        for folder in (self.folder, self._state):
            folder.mkdir(parents=True, exist_ok=True)
        return receipts | write_waiting(self._key, waiting, self.folder, self._state, self._report)

    def add(self, write: Callable[[Path], None]) -> None:
        """Add to `folder` the small files that `write` puts in the local folder that it is given."""
        write(self.folder)

    def join(self, parts: Sequence[Part], name: str) -> Path:
        """Write the parts, and make of them one file in `folder`."""
        remove(self.folder / name)
        self.write(parts)
        require_room(self._out, parts, shutil.disk_usage(self._workshop).free)
        with (self.folder / name).open("wb") as whole:
            for part in parts:
                with (self.folder / part.name).open("rb") as piece:
                    shutil.copyfileobj(piece, whole, _COPIED_AT_ONCE)
        return self.folder / name

    def occupants(self) -> list[str] | None:
        """The names of the files that publishing would destroy. None if the place is free."""
        out = self._out
        if not out.is_dir():
            return [ITSELF] if out.exists() else None
        files = (path for path in out.rglob("*") if path.is_symlink() or not path.is_dir())
        return sorted(path.relative_to(out).as_posix() for path in files) if any(out.iterdir()) else None

    def publish(self, result: Path, record: Any) -> None:
        """Move `folder`, or a file in it, into place. Whatever is there goes. `record` is JSON, for `recorded`."""
        for file in [result] if result.is_file() else filter(Path.is_file, result.rglob("*")):
            with file.open("r+b") as opened:
                os.fsync(opened.fileno())  # or a power cut could leave a file of zeros in an output that looks whole
        if self._out.is_dir():  # which a rename does not replace
            self._replace_folder(result)
        else:
            move(result, self._out)
        self.discard()
        self._cached(record)

    def _replace_folder(self, result: Path) -> None:
        # Away from the receipts first, or a later call could take the old output's files for finished parts.
        move(result, new := self._workshop / uuid.uuid4().hex)
        if not exchange(new, self._out):
            try:
                move(self._out, self._workshop / _SET_ASIDE)
                move(new, self._out)
            finally:
                self.settle()

    def settle(self) -> None:
        """Put back an old output that was set aside, unless the new one has taken its place. A kill can leave one."""
        if (old := self._workshop / _SET_ASIDE).exists():
            # Renamed before it is deleted, so that half of it is never put back.
            move(old, self._workshop / uuid.uuid4().hex if self._out.exists() else self._out)

    def recorded(self) -> Any:
        """None unless the files in place are, untouched, what was published under this key."""
        return self._cached(None) if self.occupants() else None

    def _cached(self, record: Any) -> Any:
        """The record is in the cache, so that the output holds nothing but its format's own files."""
        version, draft = files_digest(self._out), Draft({"record": record})
        return Cache(self._out).load(("published", self._key), version, lambda: draft).meta["record"]

    def discard(self, but: str | None = None) -> None:
        for child in self._workshop.glob("*"):
            if child.is_dir() and child.name != but:
                close_files_at(child)
                shutil.rmtree(child)


def workshop_of(out: Path) -> Path:
    return out.with_name(f".{out.name}.demoreel-unfinished")


@contextmanager
def staged(out: Path, key: str, report: Report) -> Iterator[Stage]:
    """Of several processes that call this at once, one enters and the others wait for it."""
    if os.path.ismount(out) or out == Path.cwd():
        raise OutputError(f"{out} is a mount point or the current folder, which cannot be replaced. Give a path in it.")
    workshop = workshop_of(out)
    try:
        with naming_write_errors(out), held(workshop, report):
            (stage := Stage(workshop, out, key, report)).settle()
            yield stage
    finally:
        with suppress(OSError):  # not empty, so there is something to continue
            workshop.rmdir()
