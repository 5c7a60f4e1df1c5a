"""Local files in which objects are made before they are uploaded, as many at a time as the disk has room for."""

import errno
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from demoreel.errors import OutputError, byte_size
from demoreel.storage.locations import Location

_SHARE_OF_FREE_DISK = 0.5  # sizes are estimates, and the cache of a remote source may be on the same disk


class _Room:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._taken = self._free = 0

    @contextmanager
    def taken(self, size: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._taken or self._taken + size <= self._free * _SHARE_OF_FREE_DISK)
            if not self._taken:
                self._free = shutil.disk_usage(tempfile.gettempdir()).free
            if size > self._free:
                raise OSError(errno.ENOSPC, f"it needs about {byte_size(size)}, and {byte_size(self._free)} is free")
            self._taken += size
        try:
            yield
        finally:
            with self._changed:
                self._taken -= size
                self._changed.notify_all()


_room = _Room()


@contextmanager
def spool(path: Location, expected_bytes: int = 0) -> Iterator[IO[bytes]]:
    """The file has no name, so a killed process leaves nothing."""
    with naming_spool_errors(path), _room.taken(expected_bytes), tempfile.TemporaryFile() as file:
        yield file


@contextmanager
def naming_spool_errors(path: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno is None:  # ours, or a library's own
            raise
        raise OutputError(
            f"{path} cannot be made in {tempfile.gettempdir()}, from where it is uploaded: {error.strerror}. "
            "Make room, or name another folder in TMPDIR, and run the same call again."
        ) from error
