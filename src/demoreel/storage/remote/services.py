"""What every service offers, and this process's one connection to each."""

import asyncio
import gc
import hashlib
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple, TypeVar

from demoreel.errors import DataError, RefusedError, needing_extra
from demoreel.runtime.threads import Once, at_fork
from demoreel.storage.remote import retries
from demoreel.storage.remote.address import Address

Result = TypeVar("Result")
MOST_REQUESTS = 64  # at once, to one service from one process
_HALTED_SECONDS = 2  # without a sign of life, after which a loop is examined
# For each scheme: the module, the class, and the extra that they need.
_SERVICES = {
    "s3": ("s3", "S3", "s3"),
    "gs": ("gcs", "Gcs", "gcs"),
    "hf": ("hub", "Hub", "hub"),
    "http": ("web", "Web", "remote"),
    "https": ("web", "Web", "remote"),
}


class Entry(NamedTuple):
    """What a listing says of one file or folder."""

    size: int = 0
    version: str = ""  # differs whenever the content does: an ETag, a generation or a blob's hash
    is_folder: bool = False
    has_ranges: bool = True
    address: str = ""  # of this very version, where it has one
    is_encoded: bool = False  # stored with a Content-Encoding: only reading it all tells its true size

    @property
    def stamp(self) -> int:
        """The version as a number, which takes the place of a local file's time."""
        return int.from_bytes(hashlib.blake2b(self.version.encode(), digest_size=7).digest(), "little")


FOLDER = Entry(is_folder=True)


class Revision(NamedTuple):
    """The state of a repository that is being read."""

    name: str  # a branch, a tag or a commit
    commit: str


class Service(ABC):
    """A connection to one kind of service, whose requests all run on `loop`.

    A subclass makes `fs`, the fsspec file system, with its listing cache and, where it can, its retries turned off.
    """

    fs: Any
    advice_on_credentials: str
    lists_everything = True  # so a name that a listing lacks is absent

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._slots = asyncio.Semaphore(MOST_REQUESTS)

    def start(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def key(self, location: str | os.PathLike[str]) -> str:
        """Give the path of a location in `fs`."""
        return os.fspath(location).partition("://")[2]

    def entry(self, path: Address) -> Entry | None:
        try:
            found = self._entry_of(self.call(path, lambda: self.fs.info(self.key(path))))
        except FileNotFoundError:
            return None
        except RefusedError:  # S3 will not say that a key is absent to one who may list only some folders
            if self.listing(path):
                return FOLDER
            raise
        if found.size == 0 and not found.is_folder:
            with suppress(RefusedError):
                return FOLDER if self.listing(path) else found
        return found

    def listing(self, folder: Address) -> dict[str, Entry]:
        key = self.key(folder)
        try:
            listed = self.call(folder, lambda: self.fs.ls(key, detail=True))
        except FileNotFoundError:  # which is also how the clients speak of an empty folder
            return {}
        # Some tools leave an empty object with a folder's name. So folders come last, and take its place.
        in_order = sorted(listed, key=lambda info: info["type"] == "directory")
        found = {info["name"][len(key) + 1 :].rstrip("/"): self._entry_of(info) for info in in_order}
        return {name: one for name, one in found.items() if name not in ("", ".", "..") and "/" not in name}

    def forget(self, path: Address) -> None:
        self.fs.invalidate_cache()

    def revision(self, path: Address) -> Revision | None:
        """Give the commit that is being read, or None if the service has no repositories."""
        return None

    def decoded_size(self, path: Address, entry: Entry) -> int:
        """Measure the content of an entry that `is_encoded`. Raises ReplacedError if that version is gone."""
        with suppress(FileNotFoundError):
            return len(self.start(self.call_async(path, lambda: self._decoded(path, entry))).result())
        raise retries.ReplacedError

    async def read(self, path: Address, entry: Entry, start: int, stop: int) -> bytes:
        """Read exactly those bytes of exactly that version. Raises ReplacedError if it is gone."""

        async def attempt() -> bytes:
            data = await (self._decoded(path, entry) if entry.is_encoded else self._read(path, entry, start, stop))
            if len(data) != stop - start:
                raise retries.BrokenReplyError(f"{len(data):,} bytes came in place of {stop - start:,}")
            return data

        try:
            return await self.call_async(path, attempt)
        except FileNotFoundError:
            pass
        raise retries.ReplacedError

    def call(self, location: object, action: Callable[[], Result]) -> Result:
        """Repeat `action` while it fails in a way that may pass. FileNotFoundError and FileExistsError get out."""
        pauses = retries.pauses()
        while True:
            try:
                return action()
            except Exception as error:
                outcome = self._pause_or_failure(location, error, next(pauses, None))
            if isinstance(outcome, Exception):
                raise outcome
            time.sleep(outcome)

    async def call_async(self, location: object, action: Callable[[], Awaitable[Result]]) -> Result:
        pauses = retries.pauses()
        while True:
            try:
                async with self._slots:
                    return await asyncio.wait_for(action(), retries.REQUEST_SECONDS)
            except Exception as error:
                outcome = self._pause_or_failure(location, error, next(pauses, None))
            if isinstance(outcome, Exception):
                raise outcome
            await asyncio.sleep(outcome)

    def _pause_or_failure(self, location: object, error: Exception, pause: float | None) -> float | Exception:
        if isinstance(error, DataError | retries.ReplacedError):
            return error
        if retries.may_pass(error) or self._recovers_from(error):
            if pause is not None:
                return max(pause, retries.pause_asked(error))
        elif isinstance(error, FileNotFoundError | FileExistsError):
            return (FileExistsError if isinstance(error, FileExistsError) else FileNotFoundError)(str(location))
        return retries.explain(location, error, self.advice_on_credentials)

    def _recovers_from(self, error: Exception) -> bool:
        """Change something so that another try is worth it, and tell whether that could be done."""
        return False

    def _entry_of(self, info: dict[str, Any]) -> Entry:
        return FOLDER if info["type"] == "directory" else Entry(int(info["size"]), self._version(info))

    def _version(self, info: dict[str, Any]) -> str:
        raise NotImplementedError

    async def _decoded(self, path: Address, entry: Entry) -> bytes:
        """Fetch the whole content of an entry that `is_encoded`."""
        raise NotImplementedError

    @abstractmethod
    async def _read(self, path: Address, entry: Entry, start: int, stop: int) -> bytes: ...


def service_for(location: str | os.PathLike[str]) -> Service:
    return _connections[0].services[os.fspath(location).partition(":")[0]]()


def switch_if_halted(service: Service) -> bool:
    """If the garbage collector has halted that service's loop, let the spare loop take over, and return True.

    A collection can start on any thread. Freeing an object of h5py takes h5py's lock, which a thread that reads HDF5
    holds while it waits for its request. Only one collection runs at a time, so the spare cannot be halted meanwhile.
    Once it has served that request, the halted loop finishes its own and becomes the spare.
    """
    is_running = threading.Event()
    service.loop.call_soon_threadsafe(is_running.set)
    if is_running.wait(_HALTED_SECONDS):
        return False
    collections = gc.get_stats()
    gc.collect(0)  # does nothing during another collection
    if gc.get_stats() != collections:
        return False
    global _connections
    current, spare = _connections
    if service.loop is current.loop():
        _connections = spare, current
    return True


def disconnect() -> None:
    """Have the next request connect anew, with the credentials and endpoints that are set by then."""
    global _connections
    _former.extend(_connections)  # a forked child must not close them: the sockets are its parent's too
    _connections = _Connections(), _Connections()


class _Connections:
    """An event loop on a thread of its own, and the services that use it. Each is made on first use."""

    def __init__(self) -> None:
        self.loop = Once(_start_loop)
        self.services = {scheme: Once(partial(self._connect, scheme)) for scheme in _SERVICES}

    def _connect(self, scheme: str) -> Service:
        module, name, extra = _SERVICES[scheme]
        with needing_extra(extra, f"Access to {scheme}:// locations"):
            return getattr(import_module(f"demoreel.storage.remote.{module}"), name)(self.loop())


def _start_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="requests of demoreel", daemon=True).start()
    return loop


_connections = _Connections(), _Connections()  # the one in use, and the spare
_former: list[_Connections] = []
at_fork(after_in_child=disconnect)
