"""Find the files of a dataset, and read them by offset from any thread, refusing one that has changed."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol, cast
from weakref import WeakValueDictionary

from demoreel.errors import DamageError, DataError, FileSystemError, PathNotFoundError, suggestion
from demoreel.storage.file_errors import changed_file, error_class, missing_file, naming_os_errors, unreadable
from demoreel.storage.locations import Location, Status, as_path, is_remote
from demoreel.storage.open_files import FilePool, OpenFile, Stream

_LFS_POINTER = b"version https://git-lfs"


class Witness(Protocol):
    """What a file asks of a `snapshot.Snapshot` when its status-change time has moved."""

    def is_only_touched(self, file: "SourceFile", opened: OpenFile, last_seen: str | None) -> bool: ...


snapshots: WeakValueDictionary[int, Witness] = WeakValueDictionary()  # of the datasets that are open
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

    def open(self) -> OpenFile:
        """Return the pooled descriptor, which stays open while the result is referenced."""
        try:
            opened = _pool.get(self)
            if opened.descriptor >= 0:  # each request for a remote file names its version
                self.require_same(os.fstat(opened.descriptor), opened)
        except OSError as error:
            raise self._unreadable(error) from error
        return opened

    @contextmanager
    def stream(self) -> Iterator[IO[bytes]]:
        """Give a file object for a library. If a read fails, that error comes out, whatever the library makes of it."""
        with Stream(self.path, self.size, self.open().read_into) as stream:
            try:
                yield cast(IO[bytes], stream)
            finally:
                if stream.failure is not None:
                    raise stream.failure

    @contextmanager
    def path_or_stream(self) -> Iterator[str | IO[bytes]]:
        """Give a local file's path, by which libraries read faster, or a stream of a remote file."""
        if is_remote(self.path):
            with self.stream() as stream:
                yield stream
        else:
            self.require_unchanged()
            yield self.path

    def require_unchanged(self) -> None:
        """Check the file before a library opens it by its path."""
        try:
            self.require_same(as_path(self.path).stat())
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

    def require_same(self, status: Status, opened: OpenFile | None = None) -> None:
        """Raise TransientError unless the file whose status this is still holds what it held."""
        if (status.st_size, status.st_mtime_ns) != (self.size, self.modified_ns):
            raise changed_file(self.path)
        # Windows gives the time of creation, and a remote file has no such time.
        if status.st_ctime_ns != self.touched_ns and os.name == "posix" and isinstance(status, os.stat_result):
            touched_ns, attributes = _excused.get(self, (None, None))
            if status.st_ctime_ns != touched_ns:
                self._require_only_touched(status, opened or OpenFile(self.path), attributes)
                _excused[self] = status.st_ctime_ns, attributes_of(status)

    def _require_only_touched(self, status: os.stat_result, opened: OpenFile, attributes: str | None) -> None:
        """The status-change time alone has moved, as it does with both `chmod` and `cp -p`. Refuse the second."""
        alive = list(filter(None, (reference() for reference in snapshots.valuerefs())))  # safe among threads
        verdicts = [snapshot.is_only_touched(self, opened, attributes) for snapshot in alive]
        # With no name left, the file was deleted or replaced, and its descriptor still gives the old bytes.
        if status.st_nlink and not any(verdicts):
            raise changed_file(self.path, is_certain=False)


def attributes_of(status: os.stat_result) -> str:
    """Describe what `chmod`, `chown` and `ln` change."""
    return f"{status.st_mode:o} {status.st_uid}:{status.st_gid} {status.st_nlink}"


def _open(file: SourceFile) -> OpenFile:
    if not is_remote(file.path):
        return OpenFile(file.path)
    from demoreel.storage.remote.path import RemotePath

    return RemotePath.parse(file.path).open_version(file.size, file.modified_ns)


_pool = FilePool(_open)


def close_files_at(*paths: Path) -> None:
    """Close the pooled files at or below these local paths. Windows neither deletes nor renames an open file."""
    folders = tuple(os.path.realpath(path).rstrip(os.sep) + os.sep for path in paths)
    for file, opened in _pool.items():
        if (opened.real_path + os.sep).startswith(folders):
            _pool.drop(file)


def content_file(path: str | Location) -> SourceFile:
    """Return the file at `path`, which must exist and hold real content."""
    file = SourceFile.at(path)
    file.require_content()
    return file


def natural_key(name: str) -> tuple[list[Any], str]:
    """Return a key that sorts `demo_2` before `demo_10`."""
    parts: list[Any] = re.split(r"([0-9]{1,600})", name)  # `int` refuses very long numbers
    parts[1::2] = map(int, parts[1::2])
    return parts, name


def children(folder: Location) -> list[Location]:
    """List what a folder holds, in natural order, without hidden entries such as `.DS_Store` and `._x`."""
    with naming_os_errors(folder):
        visible = [child for child in folder.iterdir() if not child.name.startswith((".", "__MACOSX"))]
    return sorted(visible, key=lambda child: natural_key(child.name))


def require_existing(path: Location) -> None:
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        raise PathNotFoundError(f"{path} does not exist.{_hint(path)}") from None
    except (OSError, ValueError) as error:
        raise error_class(error)(f"{path} cannot be opened: {getattr(error, 'strerror', error)}.") from error


def _hint(path: Location) -> str:
    if str(path).startswith(("http:", "https:")):
        return " If it is a folder, its server must show an index of it."
    with suppress(DataError):
        if path.parent.is_dir():
            return suggestion(path.name, (child.name for child in children(path.parent)))
    return ""


def as_spelled(path: Location) -> Location:
    """Return the path, or the same with its extension in upper case if only that exists."""
    other = path.with_suffix(path.suffix.upper()) if path.suffix else path
    return other if not is_named(path) and is_named(other) else path


def is_named(path: str | Location) -> bool:
    """Tell whether its folder has that name, if only as a broken link."""
    return as_path(path).exists() if is_remote(path) else os.path.lexists(path)
