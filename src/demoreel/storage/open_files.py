"""Open files that are read by offset, and a pool that bounds how many stay open."""

import io
import os
import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any, Generic, TypeVar

from demoreel.errors import DamageError, DataError
from demoreel.storage.file_errors import naming_os_errors, unreadable

Key = TypeVar("Key")
File = TypeVar("File", bound="OpenFile")
MAX_OPEN_FILES = 64  # in one pool
_ALLOCATED_ON_TRUST = 16 << 20  # a larger read is first checked against the size of the file
_MAX_OFFSET = 1 << 62


class OpenFile:
    """A local file that any thread can read by offset. `RemoteFile` is its remote counterpart.

    Reads use `pread` and not a memory map, so a file that shrinks gives an error instead of SIGBUS.
    """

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
        return os.path.realpath(self.path)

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

    def prefetch(self, offset: int, size: int) -> None:
        """Start to fetch bytes that will soon be read. Only a remote file has anything to do."""

    def lacks(self, offset: int, size: int) -> DataError:
        """Make the error for a read that lies outside the file."""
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


class FilePool(Generic[Key, File]):
    """Keeps the most recently used files open. One that is dropped closes when its last reader lets go.

    It has no lock that a fork or a halted thread could leave taken. Each step is one atomic operation of the
    dictionary, given keys that are strings, numbers or tuples of them.
    """

    def __init__(self, open_file: Callable[[Key], File]) -> None:
        self._open = open_file
        self._files: OrderedDict[Key, File] = OrderedDict()

    def get(self, key: Key) -> File:
        try:
            self._files.move_to_end(key)
            return self._files[key]
        except KeyError:
            pass
        opened = self._files.setdefault(key, self._open(key))
        if len(self._files) > MAX_OPEN_FILES:
            with suppress(KeyError):  # another thread has dropped them all
                self._files.popitem(last=False)
        return opened

    def items(self) -> list[tuple[Key, File]]:
        return [(key, opened) for key in list(self._files) if (opened := self._files.get(key))]

    def drop(self, key: Key) -> None:
        self._files.pop(key, None)


class Stream(io.RawIOBase):
    """A file object over reads by offset, for libraries that want one.

    It keeps its first failure, since a library may take that for damage, or for the end of the file.
    """

    def __init__(self, name: str, size: int, read_into: Callable[[int, memoryview], None]) -> None:
        self.name, self.read_into = name, read_into
        self.failure: BaseException | None = None
        self._size, self._position = size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(f"{self.name} has nothing before its start.")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")[: max(0, self._size - self._position)]
        try:
            if out:
                self.read_into(self._position, out)
        except BaseException as error:  # Ctrl-C too
            self.failure = self.failure or error
            raise
        self._position += len(out)
        return len(out)

    def readall(self) -> bytes:
        return self.read(max(0, self._size - self._position)) or b""
