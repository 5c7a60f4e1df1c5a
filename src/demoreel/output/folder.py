"""A local folder as the destination of a transaction.

A part is renamed into place once it is safely on disk, and then gets a receipt. A staged output is renamed too.
"""

import errno
import json
import os
import shutil
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from demoreel.errors import OutputError, byte_size
from demoreel.output.listing import files_digest
from demoreel.output.parts import ITSELF, LOCK, Part, Receipt, Workspace, not_ours, staging_folder, write_parts
from demoreel.output.progress import Report
from demoreel.runtime.executors import Advance
from demoreel.storage.cache import Cache, Draft, digest
from demoreel.storage.files import close_files_at
from demoreel.storage.locations import Location
from demoreel.storage.outputs import exchange, move, remove, write_then_rename

_SET_ASIDE = "replaced"
_SECONDS_BETWEEN_TRIES = 0.05
_COPIED_AT_ONCE = 1 << 20


class FolderDestination:
    """Serves one output, `out`. `BucketDestination` has the same methods, which are described here.

    A lock waits for other writers. It yields False, with nothing locked or written, if `is_finished` turns true first.
    """

    def __init__(self, out: Path, report: Report) -> None:
        self._out, self._report = out, report

    @property
    def _staging(self) -> Path:
        return Path(staging_folder(self._out))

    def holds_files(self, folder: Location) -> bool:
        """Tell whether an unfinished call has left this folder."""
        return folder.exists()

    @contextmanager
    def lock_in_place(self, index: Location, state: Location, is_finished: Callable[[], bool]) -> Iterator[bool]:
        """Keep other writers out of `out`. It is refused if it holds files but neither `index` nor `state`."""
        out = self._out
        with _naming_write_errors(out):
            if is_finished():
                yield False
                return
            for spelling in (out, Path(os.path.realpath(out))):  # "new/../mine" exists only once "new" is made
                _require_ours(spelling, {index.name, state.name})
            with _kept_if_used(out), _locked(out, self._report):
                yield True

    @contextmanager
    def lock_staging(self, is_finished: Callable[[], bool]) -> Iterator[bool]:
        """Keep other writers out of the staging folder."""
        out = self._out
        if os.path.ismount(out) or out == Path.cwd():
            raise OutputError(
                f"{out} is a mount point or the current folder, which cannot be replaced. Give a path in it."
            )
        with _naming_write_errors(out):
            if is_finished():
                yield False
                return
            try:
                with _kept_if_used(self._staging), _locked(self._staging, self._report):
                    self._restore()
                    yield True
            finally:
                with suppress(OSError):  # not empty, so there is something to continue
                    self._staging.rmdir()

    def receipts(self, space: Workspace, parts: Sequence[Part]) -> dict[str, Receipt]:
        """Return the receipts of those parts that an earlier call has stored."""
        receipts = {}
        for part in parts:
            with suppress(OSError, ValueError):  # a receipt that was cut off does not parse
                stored = json.loads(_receipt_path(space, part).read_bytes())
                if Path(space.folder, part.name).stat().st_size == stored["bytes"]:
                    receipts[part.name] = stored["receipt"]
        return receipts

    def begin(self, space: Workspace, parts: Sequence[Part], leftovers: Collection[str]) -> str:
        """Mark the output as being written, and delete `leftovers`. Returns words on how much room `parts` need."""
        folder, state = Path(space.folder), Path(space.state)
        unwanted = [*state.glob("*.part"), *(folder / name for name in leftovers)]
        room = self._require_room(folder, parts, freed=sum(file.stat().st_size for file in unwanted))
        state.mkdir(parents=True, exist_ok=True)
        for file in unwanted:
            remove(file)
        return room

    def write(self, space: Workspace, parts: Sequence[Part]) -> dict[str, Receipt]:
        return write_parts(parts, partial(_store_part, space), space.state, self._report)

    def add(self, folder: Location, write: Callable[[Path], None], last: str) -> None:
        """Add to `folder` what `write` puts in the local folder that it is given. The file `last` arrives last."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        write(Path(folder))

    def join(self, space: Workspace, parts: Sequence[Part], name: str) -> None:
        """Make one more file of these stored parts, in their order."""
        remove(space.folder / name)
        self._require_room(Path(space.folder), parts)
        with Path(space.folder, name).open("wb") as whole:
            for part in parts:
                with Path(space.folder, part.name).open("rb") as piece:
                    shutil.copyfileobj(piece, whole, _COPIED_AT_ONCE)

    def remove(self, folder: Location, names: Collection[str]) -> None:
        for name in names:
            remove(folder / name)

    def clear(self, folder: Location) -> None:
        """Delete a folder with all that it holds, if it is there."""
        close_files_at(Path(folder))
        shutil.rmtree(Path(folder), ignore_errors=True)

    def replace_index(self, space: Workspace, parts: Sequence[Part], index: Location, content: bytes) -> None:
        with write_then_rename(Path(index), _partial_in(Path(space.state))) as file:
            file.write(content)

    def occupants(self, key: str) -> list[str] | None:
        """Return the names of the files in `out` that publishing would destroy. None if the place is free."""
        out = self._out
        if not out.is_dir():
            return [ITSELF] if out.exists() else None
        files = (path for path in out.rglob("*") if path.is_symlink() or not path.is_dir())
        return sorted(path.relative_to(out).as_posix() for path in files) if any(out.iterdir()) else None

    def publish(self, key: str, result: Location, last: str, record: Any) -> None:
        """Put a staged folder or file in place of whatever is at `out`, and keep `record`, which is JSON."""
        result = Path(result)
        for file in [result] if result.is_file() else filter(Path.is_file, result.rglob("*")):
            with file.open("r+b") as opened:
                os.fsync(opened.fileno())  # or a power cut could leave a file of zeros in an output that looks whole
        if self._out.is_dir():  # which a rename does not replace
            self._replace_folder(result)
        else:
            move(result, self._out)
        self._cached_record(key, lambda: Draft({"record": record}))

    def recorded(self, key: str) -> Any:
        """Return the record, if `out` is, untouched, what was published under this key. Otherwise return None."""

        def unknown() -> Draft:
            raise LookupError(key)

        with suppress(LookupError):
            return self._cached_record(key, unknown) if self.occupants(key) else None
        return None

    def discard(self, key: str, keep_own: bool = False) -> None:
        """Empty the staging folder. With `keep_own`, what was staged under this key stays."""
        for child in self._staging.glob("*"):
            if child.is_dir() and not (keep_own and child.name == key):
                close_files_at(child)
                shutil.rmtree(child)

    def _cached_record(self, key: str, build: Callable[[], Draft]) -> Any:
        """The record is in the cache, so that the output holds nothing but its format's own files."""
        return Cache(self._out).load(("published", key), files_digest(self._out), build).meta["record"]

    def _require_room(self, folder: Path, parts: Sequence[Part], freed: int = 0) -> str:
        """Returns words on how much is needed."""
        nearest = next(place for place in (folder, *folder.parents) if place.exists())
        needed, free = sum(part.expected_bytes for part in parts), shutil.disk_usage(nearest).free + freed
        if needed > free:
            raise OutputError(
                f"{self._out} needs about {byte_size(needed)} of disk, and {byte_size(free)} is free. "
                "Make room, choose another disk, or write fewer fields or smaller frames. "
                "An earlier output keeps its room until the new one is complete."
            )
        return f"about {byte_size(needed)} to write, with {byte_size(free)} free"

    def _replace_folder(self, result: Path) -> None:
        # It leaves its receipts first, or a later call could take the old output's files for finished parts.
        move(result, new := self._staging / uuid.uuid4().hex)
        if not exchange(new, self._out):
            try:
                move(self._out, self._staging / _SET_ASIDE)
                move(new, self._out)
            finally:
                self._restore()

    def _restore(self) -> None:
        """Put back an old output that was set aside, unless the new one has taken its place. A kill can leave one."""
        if (old := self._staging / _SET_ASIDE).exists():
            # It is renamed before it is deleted, so that half of it is never put back.
            move(old, self._staging / uuid.uuid4().hex if self._out.exists() else self._out)


def _store_part(space: Workspace, part: Part, advance: Advance) -> Receipt:
    with write_then_rename(Path(space.folder, part.name), _partial_in(Path(space.state))) as file:
        receipt, size = part.write(file, advance), file.seek(0, os.SEEK_END)
    _receipt_path(space, part).write_text(json.dumps({"bytes": size, "receipt": receipt}))
    return receipt


def _receipt_path(space: Workspace, part: Part) -> Path:
    return Path(space.state, f"{digest((space.key, part.name))}.json")


def _require_ours(out: Path, marks: set[str]) -> None:
    """It lists `out` only once: a writer at work has one of the marks there at every moment, but not the same one."""
    if not os.path.lexists(out):
        return
    names = _names_in(out) if out.is_dir() else None
    if names is None or (names - {LOCK} and not names & marks):
        raise not_ours(out)


def _partial_in(state: Path) -> Path:
    return state / f"{uuid.uuid4().hex}.part"  # two workers may be writing the same part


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


@contextmanager
def _naming_write_errors(out: Path) -> Iterator[None]:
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
