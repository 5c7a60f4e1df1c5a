"""Write to a bucket. An object is made in a local file, and then arrives whole and checked, or not at all.

Unlike reading, nothing here answers from a remembered listing.
"""

import errno
import hashlib
import shutil
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from io import BytesIO
from os import PathLike
from typing import IO, NamedTuple, TypeVar

from demoreel.errors import DataError, OutputError, byte_size
from demoreel.runtime.threads import thread_pool
from demoreel.storage.remote import retries
from demoreel.storage.remote.services import Service, service_for

_SHARE_OF_FREE_DISK = 0.5  # sizes are estimates, and the cache of a remote source may be on the same disk
Item = TypeVar("Item")
Result = TypeVar("Result")
Guard = Callable[[], None]
CHUNK_BYTES = 8 << 20  # held in memory for one request. S3 wants 5 MiB or more, and GCS a multiple of 256 KiB.
MD5_TAG = "demoreel-md5"
ABSENT = ""  # the version of an object that is not there
_REQUESTS_AT_ONCE = 16
_LEAST_BYTES_A_SECOND = 16 << 10
_BUCKETS = {"s3": "s3:S3Bucket", "gs": "gcs:GcsBucket"}


class Stored(NamedTuple):
    size: int
    version: str
    md5: str = ""  # known only for what `upload` wrote, and not in listings


class Bucket(ABC):
    """The requests of one service. Each is retried, and a condition that does not hold raises FileExistsError.

    `guard` is called before each try, and raises if no more may be sent.
    """

    def __init__(self, service: Service, guard: Guard | None = None) -> None:
        self._service, self._guard = service, guard

    def objects(self, folder: PathLike) -> Iterator[tuple[str, Stored]]:
        """List the objects at any depth, by their path within `folder`. A key that ends in a slash is a folder."""
        prefix = prefix_of(folder)
        try:
            yield from ((key[len(prefix) :], one) for key, one in self._list(folder, prefix) if not key.endswith("/"))
        except FileNotFoundError:
            bucket = bucket_and_key(folder)[0]
            raise OutputError(f"{folder} cannot be written: there is no bucket {bucket!r}. Make it first.") from None

    @abstractmethod
    def _list(self, folder: PathLike, prefix: str) -> Iterator[tuple[str, Stored]]: ...

    @abstractmethod
    def head(self, path: PathLike) -> Stored | None: ...

    @abstractmethod
    def read(self, path: PathLike) -> bytes | None: ...

    @abstractmethod
    def delete(self, path: PathLike) -> None:
        """Delete an object, if it is there."""

    @abstractmethod
    def abandon_uploads(self, folder: PathLike, is_ours: Callable[[str], bool]) -> None:
        """Free what killed processes had sent of their large objects. `is_ours` is given a path within `folder`."""

    @abstractmethod
    def _put(self, path: PathLike, file: IO[bytes], size: int, md5: str, over: str | None) -> str:
        """Upload a file, and give its new version."""

    @abstractmethod
    def _join(self, path: PathLike, sources: Sequence[tuple[PathLike, int]]) -> None: ...

    def upload(self, path: PathLike, content: IO[bytes] | bytes, over: str | None = None, md5: str = "") -> Stored:
        """Store an object. With `over`, replace only that version. The same content found there counts as success."""
        file = BytesIO(content) if isinstance(content, bytes) else content
        md5, size = md5 or md5_of(file), file.seek(0, 2)
        try:
            return Stored(size, self._put(path, file, size, md5, over), md5)
        except (FileExistsError, FileNotFoundError) as error:
            if (found := self.head(path)) is not None and found.md5 == md5:
                return found  # it was only the reply to an earlier try that was lost
            if isinstance(error, FileExistsError) or over:
                raise FileExistsError(f"{path} was written by another process meanwhile.") from None
        raise OutputError(f"{path} cannot be written: its bucket does not exist, or the upload was cancelled.")

    def join(self, path: PathLike, sources: Sequence[tuple[PathLike, int]]) -> None:
        """Have the service copy objects, given with their sizes, into one. All but the last hold a chunk or more."""
        try:
            self._join(path, sources)
        except FileNotFoundError:
            raise OutputError(f"{path} cannot be written: a part of it is gone. Run the same call again.") from None
        if (found := self.head(path)) is None or found.size != sum(size for _, size in sources):
            self.delete(path)
            raise OutputError(f"{path} was not copied whole within its bucket. Run the same call again.")

    def _call(self, path: PathLike, request: Callable[[], Result]) -> Result:
        def guarded() -> Result:
            if self._guard is not None:
                self._guard()
            return request()

        try:
            return self._service.call(path, guarded)
        except DataError as error:
            raise OutputError(error.problem) from error.__cause__


def bucket_of(path: PathLike, guard: Guard | None = None) -> Bucket:
    service = service_for(path)  # first, as it names the extra to install
    module, _, name = _BUCKETS[str(path).partition(":")[0]].partition(":")
    return getattr(import_module(f"demoreel.storage.remote.{module}"), name)(service, guard)


def bucket_and_key(path: PathLike) -> tuple[str, str]:
    bucket, _, key = str(path).partition("://")[2].partition("/")
    return bucket, key


def prefix_of(folder: PathLike) -> str:
    return f"{key}/" if (key := bucket_and_key(folder)[1]) else ""


def patience(body: bytes | None) -> float:
    """Give the seconds that a request may take. The clients' own limit starts only once the body is sent."""
    return retries.REQUEST_SECONDS if body is None else retries.SILENT_SECONDS + len(body) / _LEAST_BYTES_A_SECOND


def md5_of(file: IO[bytes]) -> str:
    md5 = hashlib.md5(usedforsecurity=False)
    file.seek(0)
    while block := file.read(1 << 20):
        md5.update(block)
    return md5.hexdigest()


def at_once(request: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Make many short requests side by side. They use no core, so `map_threads` would allow too few."""
    with thread_pool(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(request, items))


@contextmanager
def spool(path: PathLike, expected_bytes: int = 0) -> Iterator[IO[bytes]]:
    """Yield a local file to make an object in, once the disk has room. It has no name, so a kill leaves nothing."""
    with naming_spool_errors(path), _room.taken(expected_bytes), tempfile.TemporaryFile() as file:
        yield file


@contextmanager
def naming_spool_errors(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno is None:  # ours, or a library's own
            raise
        raise OutputError(
            f"{path} cannot be made in {tempfile.gettempdir()}, from where it is uploaded: {error.strerror}. "
            "Make room, or name another folder in TMPDIR, and run the same call again."
        ) from error


class _Room:
    """Lets only as many objects be made at a time as the disk has room for."""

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
