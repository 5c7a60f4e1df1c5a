"""Send a value to every worker once, with the cache entries that it needs and a way to tell that they see its files.

Entries also travel back, so that what one machine has indexed no other indexes again. As in the cache itself, a fault
in that costs time, never a result: an entry is verified when it is used.
"""

import inspect
import io
import os
import pickle
import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import IO, Any, cast

import ray
from filelock import FileLock
from ray import cloudpickle

from demoreel.dataset.column import Column
from demoreel.dataset.view import View
from demoreel.errors import ClusterError, DataError
from demoreel.storage.cache import Cache, StoredEntry, digest, entry_watchers, release
from demoreel.storage.files import SourceFile
from demoreel.storage.locations import Location, forget_listings, is_remote
from demoreel.storage.outputs import write_then_rename

_PIECE_BYTES = 64 << 20
_TAIL_BYTES = 32  # which hold the entry's checksum
_Stamp = tuple[int, bytes]
_LOCK = type(threading.Lock())
_MEMOIZED: Any = type(lru_cache(abs))
_SAME_PLACE = "Every node must see the source under the same path: on a shared disk, or in a bucket that it may read."


@dataclass(frozen=True)
class Broadcast:
    """A handle to a value in Ray's object store. Each worker unpickles it once, however many tasks it runs."""

    release: str
    name: str
    payload: Any

    @classmethod
    def of(cls, value: object, entries: "SharedEntries") -> "Broadcast":
        pickler = _Pickler(out := io.BytesIO())
        try:
            pickler.dump(value)
        except (TypeError, pickle.PicklingError) as error:
            raise ClusterError(f"This work cannot be sent to Ray, as part of it does not pickle: {error}") from error
        files, paths = ([], []) if pickler.holds_a_dataset else _files_to_check(pickler)  # opening it tells more
        needed = [shared for dataset in pickler.datasets for shared in entries.all_of(dataset)]
        payload = _Payload(out.getvalue(), list(pickler.datasets), needed, files, paths)
        return cls(release(), uuid.uuid4().hex, ray.put(payload))

    def receive(self) -> "Received":
        if self.release != release():
            raise ClusterError(f"{this_node()} has demoreel {release()}, not {self.release}. Install the same on all.")
        with _receiving:
            if self.name not in _received:
                _received.clear()
                payload: _Payload = ray.get(self.payload)
                for dataset in payload.datasets:
                    forget_listings(dataset)  # a worker outlives a job, and the source may have changed since the last
                payload.require_seen()
                _store_entries(payload.entries)
                _received[self.name] = Received(
                    pickle.loads(payload.content), payload.datasets, SharedEntries(payload.entries)
                )
            return _received[self.name]


@dataclass(frozen=True)
class Received:
    value: Any
    datasets: list[Location]
    entries: "SharedEntries"  # what the driver has already


_received: dict[str, Received] = {}
_receiving = threading.Lock()


def _files_to_check(pickler: "_Pickler") -> tuple[list[SourceFile], list[Location]]:
    """Choose every local file, and a single remote one, since all nodes that may read a bucket find the same in it."""
    files = [file for file in pickler.files if not is_remote(file.path)]
    paths: list[Location] = [path for path in pickler.paths if isinstance(path, Path) and os.path.lexists(path)]
    files += islice((file for file in pickler.files if is_remote(file.path)), 1)
    paths += islice((path for path in pickler.paths if not isinstance(path, Path) and path.exists()), 1)
    return files, paths


@dataclass(frozen=True)
class _Payload:
    content: bytes
    datasets: list[Location]
    entries: list["SharedEntry"]
    files: list[SourceFile]
    paths: list[Location]

    def require_seen(self) -> None:
        """Refuse to work without the files. Indexing would take them for missing, and open the dataset without them."""
        try:
            for file in self.files:
                file.accept_copy()
            for path in self.paths:
                if not (path.exists() or path.is_symlink()):
                    raise DataError(f"It has no {path}.")
        except (DataError, OSError) as error:
            raise ClusterError(f"{this_node()} does not see the source. {error}\n  {_SAME_PLACE}") from error


class _Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    """Pickles work for another machine, and notes which datasets and files it meets."""

    def __init__(self, out: io.BytesIO) -> None:
        super().__init__(out)
        self.datasets: dict[Location, None] = {}
        self.files: dict[SourceFile, None] = {}
        self.paths: dict[Location, None] = {}
        self.holds_a_dataset = False

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, View):
            self.datasets |= dict.fromkeys(value.paths)
            self.holds_a_dataset = True
            return _reopen, (value.opener(), _state_of(value))
        if isinstance(value, Cache):  # whose folder is another on each machine
            self.datasets[value.dataset] = None
            return Cache, (value.dataset,)
        if isinstance(value, _LOCK):
            return threading.Lock, ()
        if isinstance(value, _MEMOIZED) and inspect.ismethod(value.__wrapped__):  # one object's own, which has no name
            return _memoize, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, BaseException) and value.__cause__:  # which pickle would drop
            return _restore_cause, (value.__reduce__(), picklable(value.__cause__))
        if isinstance(value, Column):
            raise AssertionError("Work for a cluster holds a column. It must hold the dataset and the key.")
        if isinstance(value, SourceFile):
            self.files[value] = None
        elif isinstance(value, Path) or (isinstance(value, os.PathLike) and is_remote(value)):
            self.paths[cast(Location, value)] = None
        return super().reducer_override(value)


def dumps(value: object) -> bytes:
    _Pickler(out := io.BytesIO()).dump(value)
    return out.getvalue()


def picklable(error: BaseException) -> BaseException:
    """Give the error, or a stand-in if it does not survive pickling, as those of some libraries do not."""
    try:
        pickle.loads(dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return error


def _restore_cause(reduced: tuple[Any, ...], cause: BaseException) -> BaseException:
    error = reduced[0](*reduced[1])
    if reduced[2:]:
        error.__setstate__(reduced[2])
    error.__cause__ = cause
    return error


def _memoize(method: Callable[..., Any], parameters: dict[str, Any]) -> Callable[..., Any]:
    return lru_cache(**parameters)(method)


def _state_of(data: View) -> str:
    """Digest what a node that lacks a decoder would see differently. Reopening itself refuses changed files."""
    return digest([(source.missing, source.unread) for source in data.source.parts])


def _reopen(reopen: Callable[[], View], state: str) -> View:
    try:
        data = reopen()
    except DataError as error:
        fault = "cannot open the source, or finds it other than it was"
        raise ClusterError(f"{this_node()} {fault}: {error}\n  {_SAME_PLACE}") from error
    if _state_of(data) != state:
        raise ClusterError(
            f"{this_node()} finds {data.path} to be other than it was when it was opened. If it has changed, open it "
            f"again.\n  {_SAME_PLACE} It needs the same extras of demoreel too."
        )
    return data


def this_node() -> str:
    return f"The Ray node {ray.util.get_node_ip_address()}"


@dataclass(frozen=True)
class SharedEntry:
    """One cache entry's file, in Ray's object store."""

    dataset: Location
    name: str
    stamp: _Stamp
    pieces: list[Any]


class SharedEntries:
    """Puts each version of an entry in the object store once."""

    def __init__(self, known: Iterable[SharedEntry] = ()) -> None:
        self._known = {(shared.dataset, shared.name): shared for shared in known}

    def all_of(self, dataset: Location) -> list[SharedEntry]:
        return [shared for file in Cache(dataset).entry_files() if (shared := self.of(dataset, file))]

    def of(self, dataset: Location, path: Location) -> SharedEntry | None:
        with suppress(OSError), path.open("rb") as file:
            stamp, known = _stamp(file), self._known.get((dataset, path.name))
            if known is None or known.stamp != stamp:
                file.seek(0)
                pieces = [ray.put(file.read(_PIECE_BYTES)) for _ in range(0, stamp[0], _PIECE_BYTES)]
                self._known[dataset, path.name] = SharedEntry(dataset, path.name, stamp, pieces)
            return self._known[dataset, path.name]
        return None


UsedEntries = list[tuple[StoredEntry, SharedEntry]]


@contextmanager
def collect_used(datasets: Iterable[Location], entries: SharedEntries) -> Iterator[UsedEntries]:
    """On a worker, yield a list that is filled at the end with the entries of these datasets that the block used."""
    seen: list[StoredEntry] = []
    used: UsedEntries = []
    entry_watchers.append(watch := seen.append)
    try:
        yield used
    finally:
        entry_watchers.remove(watch)
    by_name = {str(dataset): dataset for dataset in datasets}
    for path, entry in {entry.file.path: entry for entry in seen if not entry.has_blobs}.items():
        if entry.key[0] in by_name and (shared := entries.of(by_name[entry.key[0]], Path(path))):
            used.append((entry, shared))


def adopt_used(used: UsedEntries) -> None:
    """On the driver, store entries as if they had been used here, so that an export of the index holds them."""
    _store_entries(shared for _, shared in used)
    for entry, shared in used if entry_watchers else ():
        if _holds(path := Cache(shared.dataset).folder / shared.name, shared):
            for watcher in tuple(entry_watchers):
                watcher(replace(entry, file=SourceFile.at(path)))


def _store_entries(entries: Iterable[SharedEntry]) -> None:
    """Put the entries in this machine's cache, unless it has them."""
    by_dataset = defaultdict(list)
    for shared in entries:
        by_dataset[shared.dataset].append(shared)
    for dataset, own in by_dataset.items():
        with suppress(OSError, NotImplementedError):
            folder = Cache(dataset).made_folder()
            own_name = folder / digest("arriving")
            with FileLock(own_name.with_suffix(".lock")):  # of a node's many workers, one fetches
                for shared in own:
                    if not _holds(folder / shared.name, shared):
                        _write(shared, own_name.with_suffix(".part"), folder / shared.name)


def _write(shared: SharedEntry, partial: Path, path: Path) -> None:
    # The worker that held it may have died.
    with suppress(ray.exceptions.RayError), write_then_rename(path, partial, durable=False) as file:
        for piece in shared.pieces:
            file.write(ray.get(piece))


def _holds(path: Path, shared: SharedEntry) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return _stamp(file) == shared.stamp
    return False


def _stamp(file: IO[bytes]) -> _Stamp:
    size = file.seek(0, os.SEEK_END)
    file.seek(max(0, size - _TAIL_BYTES))
    return size, file.read()
