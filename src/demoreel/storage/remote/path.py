"""The remote implementation of `Location`.

A folder is listed once, which answers for all its files. Listings are remembered until `forget` is called.
"""

import errno
import io
import os
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import IO, Literal, NamedTuple

from demoreel.errors import RefusedError
from demoreel.storage.file_errors import changed_file
from demoreel.storage.open_files import Stream
from demoreel.storage.remote.address import Address
from demoreel.storage.remote.file import RemoteFile
from demoreel.storage.remote.retries import ReplacedError
from demoreel.storage.remote.services import Entry, Revision, service_for

_entries: dict["RemotePath", Entry | None] = {}
_listings: dict["RemotePath", dict[str, Entry]] = {}
_decoded_sizes: dict[tuple["RemotePath", str], int] = {}  # of one version, so they are never forgotten
_UNKNOWN = Entry(-1)


class _Status(NamedTuple):
    st_size: int
    st_mtime_ns: int  # the object's version
    st_ino: int
    st_ctime_ns: int = 0
    st_dev: int = 0


class RemotePath(Address):
    """A service that fails raises TransientError. A file counts as absent only if the service says so."""

    @property
    def path(self) -> str:
        """The address as text, under the name that `os.DirEntry` has for it."""
        return str(self)

    def resolve(self) -> "RemotePath":
        return self

    absolute = resolve

    def exists(self) -> bool:
        return self._entry() is not None

    def is_dir(self) -> bool:
        return (found := self._entry()) is not None and found.is_folder

    def is_file(self) -> bool:
        return (found := self._entry()) is not None and not found.is_folder

    def is_symlink(self) -> bool:
        return False

    def stat(self) -> _Status:
        if (found := self._sized_entry()) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        return _Status(found.size, found.stamp, hash(self))

    def iterdir(self) -> Iterator["RemotePath"]:
        if not self.is_dir():
            self.stat()
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(self))
        return (RemotePath(self.anchor, (*self.names, name)) for name in self._listing())

    def glob(self, pattern: str) -> Iterator["RemotePath"]:
        first, _, rest = pattern.partition("/")
        for child in self.iterdir() if self.is_dir() else ():
            if fnmatchcase(child.name, first):
                yield from child.glob(rest) if rest else [child]

    def open(self, mode: Literal["rb"] = "rb") -> IO[bytes]:
        if mode != "rb":
            raise io.UnsupportedOperation(f"{self} can only be read, as bytes.")
        status = self.stat()
        file = self.open_version(status.st_size, status.st_mtime_ns)
        return io.BufferedReader(Stream(file.path, status.st_size, file.read_into))

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return file.read()

    def open_version(self, size: int, stamp: int) -> RemoteFile:
        """Open the file as it was when `stat` gave this size and time."""
        return RemoteFile(self, size, stamp, self._sized_entry)

    def revision(self) -> Revision | None:
        return service_for(self).revision(self)

    def forget(self) -> None:
        """Forget what is known of this location, of what is below it, and of the folders above it."""
        for remembered in (_entries, _listings):
            for other in list(remembered):
                if other.is_relative_to(self) or self.is_relative_to(other):
                    remembered.pop(other, None)
        service_for(self).forget(self)

    def _entry(self) -> Entry | None:
        """Find what is here, from a listing if one can tell."""
        parent = self.parent
        if self.names and (found := _listings.get(parent, {}).get(self.name)):
            return found
        if (known := _entries.get(self, _UNKNOWN)) is not _UNKNOWN:
            return known
        service = service_for(self)
        known_above = [] if parent in _listings else [one for one in map(_entries.get, self.parents) if one]
        if not all(one.is_folder for one in known_above):
            return None
        # List only below a folder that was asked for: those above it may be huge, or closed to this user.
        if self.names and (parent in _listings or known_above):
            try:
                found = parent._listing().get(self.name) if parent.is_dir() else None
                if found is not None or service.lists_everything:
                    return found
            except RefusedError:
                pass  # a file may be readable in a folder that cannot be listed
        _entries[self] = found = service.entry(self)
        return found

    def _sized_entry(self) -> Entry | None:
        """Do as `_entry` does, but give a file that is stored with a Content-Encoding the size of its content."""
        if (found := self._entry()) is None or not found.is_encoded:
            return found
        if (self, found.version) not in _decoded_sizes:
            try:
                _decoded_sizes[self, found.version] = service_for(self).decoded_size(self, found)
            except ReplacedError:
                raise changed_file(str(self)) from None
        return found._replace(size=_decoded_sizes[self, found.version], has_ranges=False)

    def _listing(self) -> dict[str, Entry]:
        if (known := _listings.get(self)) is None:
            _listings[self] = known = service_for(self).listing(self)
        return known
