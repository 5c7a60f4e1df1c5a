"""Pack work up for other machines, with the indexes that it needs and the means to tell that they see its files."""

import inspect
import io
import os
import pickle
import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

import ray
from ray import cloudpickle

from demoreel.cluster.entries import Parcel, Parcels, unpack
from demoreel.dataset.column import Column
from demoreel.dataset.view import View
from demoreel.errors import ClusterError, DataError
from demoreel.storage.cache import Cache, digest, release
from demoreel.storage.files import SourceFile
from demoreel.storage.locations import Location, is_remote, look_again

_LOCK = type(threading.Lock())
_MEMO: Any = type(lru_cache(abs))
_SAME_PLACE = "Every node must see the source under the same path: on a shared disk, or in a bucket that it may read."


class _Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    """Notes which datasets and files it meets."""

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
            return _reopened, (value.opener(), _state_of(value))
        if isinstance(value, Cache):  # whose folder is another on each machine
            self.datasets[value.dataset] = None
            return Cache, (value.dataset,)
        if isinstance(value, _LOCK):
            return threading.Lock, ()
        if isinstance(value, _MEMO) and inspect.ismethod(value.__wrapped__):  # one object's own, which has no name
            return _memo, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, BaseException) and value.__cause__:  # which pickle would drop
            return _caused, (value.__reduce__(), portable(value.__cause__))
        if isinstance(value, Column):
            raise AssertionError("Work for a cluster holds a column. It must hold the dataset and the key.")
        if isinstance(value, SourceFile):
            self.files[value] = None
        elif isinstance(value, Path) or (isinstance(value, os.PathLike) and is_remote(value)):
            self.paths[cast(Path, value)] = None
        return super().reducer_override(value)


def pickled(value: object) -> bytes:
    _Pickler(out := io.BytesIO()).dump(value)
    return out.getvalue()


def portable(error: BaseException) -> BaseException:
    """The error, or a stand-in if it does not survive pickling, as those of some libraries do not."""
    try:
        pickle.loads(pickled(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return error


def _caused(reduced: tuple[Any, ...], cause: BaseException) -> BaseException:
    error = reduced[0](*reduced[1])
    if reduced[2:]:
        error.__setstate__(reduced[2])
    error.__cause__ = cause
    return error


def _memo(method: Callable[..., Any], parameters: dict[str, Any]) -> Callable[..., Any]:
    return lru_cache(**parameters)(method)


def _state_of(data: View) -> str:
    """What a node that lacks a decoder would see otherwise. Reopening itself refuses files that have changed."""
    return digest([(source.missing, source.unread) for source in data.source.merged or [data.source]])


def _reopened(reopen: Callable[[], View], state: str) -> View:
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
class _Cargo:
    content: bytes
    datasets: list[Location]
    parcels: list[Parcel]
    files: list[SourceFile]
    paths: list[Location]

    def require_seen(self) -> None:
        """An indexer would take a file that it cannot see for a missing one, and the dataset would open without it."""
        try:
            for file in self.files:
                file.accept_copy()
            for path in self.paths:
                if not (path.exists() or path.is_symlink()):
                    raise DataError(f"It has no {path}.")
        except (DataError, OSError) as error:
            raise ClusterError(f"{this_node()} does not see the source. {error}\n  {_SAME_PLACE}") from error


@dataclass(frozen=True)
class Shipment:
    """Stands for a value that is in the object store. Each worker unpickles it once, however many tasks it runs."""

    release: str
    name: str
    cargo: Any

    @classmethod
    def of(cls, value: object, parcels: Parcels) -> "Shipment":
        pickler = _Pickler(out := io.BytesIO())
        try:
            pickler.dump(value)
        except (TypeError, pickle.PicklingError) as error:
            raise ClusterError(f"This work cannot be sent to Ray, as part of it does not pickle: {error}") from error
        files, paths = ([], []) if pickler.holds_a_dataset else _witnesses(pickler)  # opening it tells more
        entries = [parcel for dataset in pickler.datasets for parcel in parcels.all_of(dataset)]
        cargo = _Cargo(out.getvalue(), list(pickler.datasets), entries, files, paths)
        return cls(release(), uuid.uuid4().hex, ray.put(cargo))

    def opened(self) -> "Opened":
        if self.release != release():
            raise ClusterError(f"{this_node()} has demoreel {release()}, not {self.release}. Install the same on all.")
        with _opening:
            if self.name not in _opened:
                _opened.clear()
                cargo: _Cargo = ray.get(self.cargo)
                for dataset in cargo.datasets:
                    look_again(dataset)  # a worker outlives a job, and the source may have changed since the last
                cargo.require_seen()
                unpack(cargo.parcels)
                _opened[self.name] = Opened(pickle.loads(cargo.content), cargo.datasets, Parcels(cargo.parcels))
            return _opened[self.name]


@dataclass(frozen=True)
class Opened:
    value: Any
    datasets: list[Location]
    parcels: Parcels  # what the driver has already


_opened: dict[str, Opened] = {}
_opening = threading.Lock()


def _witnesses(pickler: _Pickler) -> tuple[list[SourceFile], list[Location]]:
    """Every local file. Of remote ones a single one, since all nodes that may read a bucket find the same in it."""
    files, paths = list(pickler.files), list(pickler.paths)
    remote_file = next(([file] for file in files if is_remote(file.path)), [])
    remote_path = next(([path] for path in paths if is_remote(path) and path.exists()), [])
    return (
        [*(file for file in files if not is_remote(file.path)), *remote_file],
        [*(path for path in paths if not is_remote(path) and os.path.lexists(path)), *remote_path],
    )
