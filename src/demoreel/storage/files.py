"""Read source files by offset, from any thread, through a bounded pool of descriptors."""

import os
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple, cast
from weakref import WeakValueDictionary

from demoreel.errors import DamageError, DataError, FileSystemError
from demoreel.runtime.threads import at_fork
from demoreel.storage.file_errors import changed_file, missing_file, naming_os_errors, unreadable
from demoreel.storage.folders import as_spelled
from demoreel.storage.locations import Location, as_path, is_remote
from demoreel.storage.open_files import Stream

if TYPE_CHECKING:
    from demoreel.storage.snapshot import Snapshot

MAX_OPEN_FILES = 64
_ALLOCATED_ON_TRUST = 16 << 20  # a larger read is first checked against the size of the file
_MAX_OFFSET = 1 << 62
_LFS_POINTER = b"version https://git-lfs"

snapshots: "WeakValueDictionary[int, Snapshot]" = WeakValueDictionary()  # of the datasets that are open
# For each file that was touched without harm: its status-change time since, and its attributes.
_excused: "dict[SourceFile, tuple[int, str]]" = {}


class SourceFile(NamedTuple):
    """A file as it was when first seen. Reading it after it has changed is an error, since offsets may have moved.

    A remote one has its version in place of the times.
    """

    path: str
    size: int
    modified_ns: int
    # The status-change time. Tools that restore the modification time, as `cp -p` does, cannot restore this one.
    touched_ns: int

    @classmethod
    def at(cls, path: str | Location) -> "SourceFile":
        place = as_path(path) if is_remote(path) else Path(path)
        try:
            status = place.stat()
        except FileNotFoundError as error:
            if (other := as_spelled(place)) == place:
                raise unreadable(place, error) from error
            return cls.at(other)
        except OSError as error:
            raise unreadable(place, error) from error
        except ValueError as error:  # metadata can name a file with a null byte
            raise DamageError(f"{str(path)!r} is not a possible file name. What names it is corrupt.") from error
        return cls(str(place if is_remote(path) else path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def open(self) -> "OpenFile":
        """The pooled descriptor, which stays open while the result is referenced."""
        try:
            opened = _pool.get(self)
            opened.require_version(self)
        except OSError as error:
            raise self._unreadable(error) from error
        return opened

    @contextmanager
    def stream(self) -> Iterator[IO[bytes]]:
        """For libraries. If a read fails, that is the error which comes out, whatever the library makes of it."""
        with Stream(self.path, self.size, self.open().read_into) as stream:
            try:
                yield cast(IO[bytes], stream)
            finally:
                if stream.failure is not None:
                    raise stream.failure

    @contextmanager
    def path_or_stream(self) -> Iterator[str | IO[bytes]]:
        """For libraries that are faster by path, which only a local file has."""
        if is_remote(self.path):
            with self.stream() as stream:
                yield stream
        else:
            self.require_unchanged()
            yield self.path

    def require_unchanged(self) -> None:
        """For libraries that open the file by its path."""
        try:
            self._require_same(cast(os.stat_result, as_path(self.path).stat()))
        except OSError as error:
            raise self._unreadable(error) from error

    def _unreadable(self, error: OSError) -> DataError:
        has_vanished = isinstance(error, FileNotFoundError) and self.size > 0  # which is a change, and no damage
        return FileSystemError(missing_file(self.path)) if has_vanished else unreadable(self.path, error)

    def accept_copy(self) -> None:
        """On another machine, take the file under this path for this one, if it has the size and modification time."""
        if (here := SourceFile.at(self.path))[:3] != self[:3]:
            raise DamageError(f"Its {self.path} has another size or time.")
        if here != self:
            _excused[self] = here.touched_ns, ""

    def require_content(self) -> None:
        """Refuse the two stand-ins that downloads leave behind: an empty file and a Git LFS pointer."""
        if self.size == 0:
            raise DamageError(
                f"{self.path} is empty, as an unfinished write or copy leaves it. Copy it again.",
                "empty-file",
                file=self.path,
            )
        if len(_LFS_POINTER) < self.size < 1024 and self.open().read(0, len(_LFS_POINTER)) == _LFS_POINTER:
            raise DamageError(
                f"{self.path} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.",
                "pointer-file",
                file=self.path,
            )

    def _require_same(self, status: os.stat_result, opened: "OpenFile | None" = None) -> None:
        if (status.st_size, status.st_mtime_ns) != (self.size, self.modified_ns):
            raise changed_file(self.path)
        if status.st_ctime_ns != self.touched_ns and os.name == "posix":  # Windows gives the time of creation
            touched_ns, attributes = _excused.get(self, (None, None))
            if status.st_ctime_ns != touched_ns:
                self._require_only_touched(status, opened or OpenFile(self.path), attributes)
                _excused[self] = status.st_ctime_ns, attributes_of(status)

    def _require_only_touched(self, status: os.stat_result, opened: "OpenFile", attributes: str | None) -> None:
        """The status-change time alone has moved, as it does with both `chmod` and `cp -p`. Refuse the second."""
        alive = list(filter(None, (reference() for reference in snapshots.valuerefs())))  # safe among threads
        verdicts = [snapshot.is_only_touched(self, opened, attributes) for snapshot in alive]
        # With no name left, the file was deleted or replaced, and its descriptor still gives the old bytes.
        if status.st_nlink and not any(verdicts):
            raise changed_file(self.path, is_certain=False)


def attributes_of(status: os.stat_result) -> str:
    """What `chmod`, `chown` and `ln` change."""
    return f"{status.st_mode:o} {status.st_uid}:{status.st_gid} {status.st_nlink}"


class OpenFile:
    """Reads use `pread`, not a memory map: a file that shrinks then gives an error instead of SIGBUS."""

    descriptor = -1

    def __init__(self, path: str) -> None:
        self.path = path
        self.descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        self._seek_lock = threading.Lock()

    def __del__(self, close: Any = os.close) -> None:  # bound early: `os` may be gone at interpreter exit
        if self.descriptor >= 0:
            close(self.descriptor)

    @cached_property
    def real_path(self) -> str:
        return self.path if is_remote(self.path) else os.path.realpath(self.path)

    def require_version(self, file: SourceFile) -> None:
        file._require_same(os.fstat(self.descriptor), self)

    def size(self) -> int:
        with naming_os_errors(self.path):
            return os.fstat(self.descriptor).st_size

    def read(self, offset: int, size: int) -> bytearray:
        if not 0 <= size <= _ALLOCATED_ON_TRUST and not 0 <= size <= self.size() - int(offset):
            raise self.lacks(offset, size)
        data = bytearray(size)
        self.read_into(offset, memoryview(data))
        return data

    def read_into(self, offset: int, out: memoryview) -> None:
        """Fill all of `out`, which is contiguous."""
        if not 0 <= offset <= _MAX_OFFSET:  # Linux would take -1 to mean the current position
            raise self.lacks(offset, out.nbytes)
        try:
            while (done := self._read_some(offset, out)) < out.nbytes:
                if done == 0:
                    raise self.lacks(offset, out.nbytes)
                offset, out = offset + done, out.cast("B")[done:]
        except OSError as error:
            raise unreadable(self.path, error) from error

    def lacks(self, offset: int, size: int) -> DataError:
        if size < 0 or not 0 <= offset <= _MAX_OFFSET:
            return DamageError(
                f"{self.path} is corrupt: it claims {size:,} bytes at offset {offset:,}. Copy it again.",
                "corrupt-file",
                file=self.path,
            )
        return DamageError(
            f"{self.path} is cut off: {size:,} bytes are missing at offset {offset:,}. Copy it again.",
            "cut-off-file",
            file=self.path,
        )

    def _read_some(self, offset: int, out: memoryview) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self.descriptor, [out], offset)
        with self._seek_lock, open(self.descriptor, "rb", buffering=0, closefd=False) as file:  # Windows
            file.seek(offset)
            return file.readinto(out)


class _Pool:
    """Keeps the most recently used files open. One that is dropped closes when its last reader lets go."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._files: OrderedDict[SourceFile, OpenFile] = OrderedDict()

    def get(self, file: SourceFile) -> OpenFile:
        with self._lock:
            if file in self._files:
                self._files.move_to_end(file)
                return self._files[file]
        opened = _opened(file)  # outside the lock: opening can be slow on a network disk
        with self._lock:
            self._files[file] = opened
            if len(self._files) > MAX_OPEN_FILES:
                self._files.popitem(last=False)
        return opened

    def drop(self, real_paths: list[str]) -> None:
        folders = tuple(path.rstrip(os.sep) + os.sep for path in real_paths)
        with self._lock:
            for file in [
                file for file, opened in self._files.items() if (opened.real_path + os.sep).startswith(folders)
            ]:
                del self._files[file]


def _opened(file: SourceFile) -> OpenFile:
    if not is_remote(file.path):
        return OpenFile(file.path)
    from demoreel.storage.remote.file import RemoteFile

    return RemoteFile(file)


_pool = _Pool()
at_fork(after_in_child=_pool.reset)  # another thread may have held the lock


def close_files_at(*paths: Path) -> None:
    """Close the pooled files at or below these local paths. Windows neither deletes nor renames an open file."""
    _pool.drop([os.path.realpath(path) for path in paths])


def content_file(path: str | Location) -> SourceFile:
    """The file at `path`, which must exist and hold real content."""
    file = SourceFile.at(path)
    file.require_content()
    return file
