"""Write an output in a hidden folder beside its place, and move it there once it is whole.

This is for other tools' formats. Their readers know no mark for "unfinished", so until then nothing is at the path.
"""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from demoreel.errors import OutputError
from demoreel.tools.writing.folder import done_and_waiting, held, naming_write_errors, require_room, write_waiting
from demoreel.tools.writing.job import Part, Receipt
from demoreel.tools.writing.progress import Report

_SUFFIX = ".demoreel-unfinished"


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

    def publish(self, result: Path) -> None:
        """Move `folder`, or a file in it, into place. Whatever is there goes."""
        for file in [result] if result.is_file() else filter(Path.is_file, result.rglob("*")):
            with file.open("r+b") as opened:
                os.fsync(opened.fileno())  # or a power cut could leave a file of zeros in an output that looks whole
        if self._out.is_dir():  # which a rename does not replace
            self._out.rename(self._workshop / "replaced")
        result.replace(self._out)
        self.discard()

    def discard(self, but: str | None = None) -> None:
        for child in self._workshop.glob("*"):
            if child.is_dir() and child.name != but:
                shutil.rmtree(child)


@contextmanager
def staged(out: Path, key: str, report: Report) -> Iterator[Stage]:
    """Of several processes that call this at once, one enters and the others wait for it."""
    if os.path.ismount(out) or out == Path.cwd():
        raise OutputError(f"{out} is a mount point or the current folder, which cannot be replaced. Give a path in it.")
    workshop = out.with_name(f".{out.name}{_SUFFIX}")
    try:
        with naming_write_errors(out), held(workshop, report):
            yield Stage(workshop, out, key, report)
    finally:
        with suppress(OSError):  # not empty, so there is something to continue
            workshop.rmdir()
