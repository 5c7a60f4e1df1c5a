"""Write a job's parts into a folder, so that it can be stopped at any point and continued.

A part is renamed into place once it is safely on disk, and then gets a receipt. The index comes last.
"""

import errno
import json
import os
import shutil
import time
import uuid
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from demoreel.errors import OutputError, OutputExistsError, byte_size
from demoreel.output.job import Advance, Job, Part, Plan, Receipt
from demoreel.output.parts import write_parts
from demoreel.output.progress import Report
from demoreel.output.transaction import write_in_place
from demoreel.storage.cache import digest
from demoreel.storage.outputs import remove, renamed_into

LOCK = ".demoreel.lock"
_SECONDS_BETWEEN_TRIES = 0.05


def write_folder(job: Job, out: Path, report: Report) -> None:
    """Of several processes that call this at once, one writes and the others wait for it."""
    state = out / job.unfinished_name
    if job.is_done(out) and not state.exists():
        return
    with naming_write_errors(out):
        for spelling in (out, Path(os.path.realpath(out))):  # "new/../mine" exists only once "new" is made
            _require_ours(job, spelling)
        with held(out, report):
            write_in_place(job, out, _Place(out, state), report)


@dataclass(frozen=True)
class _Place:
    out: Path
    state: Path

    def done_and_waiting(self, plan: Plan) -> tuple[dict[str, Receipt], list[Part]]:
        return done_and_waiting(plan.key, plan.parts, self.out, self.state)

    def begin(self, waiting: Sequence[Part], leftovers: Collection[str]) -> str:
        partials = list(self.state.glob("*.part"))
        freed = sum(file.stat().st_size for file in (*partials, *(self.out / name for name in leftovers)))
        room = require_room(self.out, waiting, shutil.disk_usage(self.out).free + freed)
        self.state.mkdir(exist_ok=True)
        for partial in partials:
            remove(partial)
        return room

    def remove(self, names: Collection[str]) -> None:
        for name in names:
            remove(self.out / name)

    def write(self, plan: Plan, waiting: Sequence[Part], report: Report) -> dict[str, Receipt]:
        return write_waiting(plan.key, waiting, self.out, self.state, report)

    def commit(self, plan: Plan, index_name: str, index: bytes) -> None:
        with renamed_into(self.out / index_name, _partial_in(self.state)) as file:
            file.write(index)

    def end(self) -> None:
        shutil.rmtree(self.state, ignore_errors=True)


def done_and_waiting(key: str, parts: Sequence[Part], out: Path, state: Path) -> tuple[dict[str, Receipt], list[Part]]:
    """The receipts of the parts that an earlier call wrote under this key, and the other parts."""
    receipts = {part.name: found for part in parts if (found := _receipt(key, part, out, state)) is not None}
    return receipts, [part for part in parts if part.name not in receipts]


def require_room(out: Path, parts: Sequence[Part], free: int) -> str:
    """Returns words on how much is needed."""
    needed = sum(part.expected_bytes for part in parts)
    if needed > free:
        raise OutputError(
            f"{out} needs about {byte_size(needed)} of disk, and {byte_size(free)} is free. "
            "Make room, choose another disk, or write fewer fields or smaller frames. "
            "An earlier output keeps its room until the new one is complete."
        )
    return f"about {byte_size(needed)} to write, with {byte_size(free)} free"


def write_waiting(key: str, parts: Sequence[Part], out: Path, state: Path, report: Report) -> dict[str, Receipt]:
    return write_parts(parts, _Folder(key, out, state), report)


@dataclass(frozen=True)
class _Folder:
    key: str
    out: Path
    state: Path

    def write(self, part: Part, advance: Advance) -> Receipt:
        with renamed_into(self.out / part.name, _partial_in(self.state)) as file:
            receipt, size = part.write(file, advance), file.seek(0, os.SEEK_END)
        _receipt_path(self.key, part, self.state).write_text(json.dumps({"bytes": size, "receipt": receipt}))
        return receipt


def _receipt_path(key: str, part: Part, state: Path) -> Path:
    return state / f"{digest((key, part.name))}.json"


def _receipt(key: str, part: Part, out: Path, state: Path) -> Receipt | None:
    """None if the part is still to be written. A receipt that was cut off does not parse."""
    with suppress(OSError, ValueError):
        stored = json.loads(_receipt_path(key, part, state).read_bytes())
        if (out / part.name).stat().st_size == stored["bytes"]:
            return stored["receipt"]
    return None


def _partial_in(state: Path) -> Path:
    return state / f"{uuid.uuid4().hex}.part"  # two workers may be writing the same part


@contextmanager
def held(folder: Path, report: Report) -> Iterator[None]:
    """Make the folder, and keep other processes out of it."""
    with _kept_if_used(folder), _locked(folder, report):
        yield


@contextmanager
def _kept_if_used(out: Path) -> Iterator[None]:
    """A call that is refused before it has written anything takes back the folders that it made."""
    made = [folder for folder in (out, *out.parents) if not folder.exists()]
    try:
        yield
    finally:
        with suppress(OSError):  # not empty, so in use
            for folder in made:
                folder.rmdir()


@contextmanager
def _locked(out: Path, report: Report) -> Iterator[None]:
    lock = FileLock(out / LOCK)
    if not _acquired(lock, out):
        report.say(f"Waiting for another process that is writing {out}.")
        while not _acquired(lock, out):
            time.sleep(_SECONDS_BETWEEN_TRIES)
    try:
        yield
    finally:
        is_refused = False
        try:
            if _names_in(out) == {LOCK}:  # while it is held, so that no writer has just taken it
                (out / LOCK).unlink()
        except OSError as error:
            is_refused = isinstance(error, PermissionError)
        lock.release()
        if is_refused:  # Windows deletes no open file, so there it cannot go while another writer has it either
            with suppress(OSError):
                (out / LOCK).unlink()


def _acquired(lock: BaseFileLock, out: Path) -> bool:
    try:
        out.mkdir(parents=True, exist_ok=True)  # each time, since a holder may take the folder back
    except FileExistsError:  # and may do so between mkdir's attempt and its look at what is there
        if os.path.lexists(out) and not out.is_dir():
            raise
    try:
        lock.acquire(timeout=0)
    except (Timeout, FileNotFoundError):
        return False
    except NotImplementedError:
        raise OutputError(f"{out} is on a file system without locks. Write to another, then copy it.") from None
    return True


def _names_in(folder: Path) -> set[str]:
    return {child.name for child in folder.iterdir()}


def _require_ours(job: Job, out: Path) -> None:
    """From one listing, as a writer at work has one of its two marks there at every moment, but not the same one."""
    if not os.path.lexists(out):
        return
    names = _names_in(out) if out.is_dir() else None
    if names is None or (names - {LOCK} and not names & {job.unfinished_name, job.index_name}):
        raise not_ours(out)


def not_ours(out: Path) -> OutputExistsError:
    return OutputExistsError(f"{out} exists, and demoreel did not make it. Choose a new folder, or remove this one.")


@contextmanager
def naming_write_errors(out: Path) -> Iterator[None]:
    try:
        yield
    except OutputError:
        raise
    except OSError as error:
        if error.errno is None:  # a library's own, which is not about this folder
            raise
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        advice = " Make room and run the same call again: it continues." if is_full else ""
        about = f" ({error.filename})" if error.filename else ""
        raise OutputError(f"{out} cannot be written: {error.strerror}{about}.{advice}") from error
