"""A file object over reads by offset, for libraries that want one."""

import io
import os
from collections.abc import Callable
from typing import Any


class Stream(io.RawIOBase):
    """It keeps its first failure, since a library may take that for damage, or for the end of the file."""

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
