"""Carry cache entries between machines, so that what one has indexed no other indexes again.

As in the cache itself, any fault here costs time, never a result: an entry is verified when it is used.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import ray
from filelock import FileLock

from demoreel.storage.cache import Cache, StoredEntry, digest, entry_watchers
from demoreel.storage.files import SourceFile
from demoreel.storage.locations import Location
from demoreel.storage.outputs import write_then_rename

_PIECE_BYTES = 64 << 20
_TAIL_BYTES = 32  # which hold the entry's checksum
_Stamp = tuple[int, bytes]


@dataclass(frozen=True)
class Parcel:
    """One entry's file, in Ray's object store."""

    dataset: Location
    name: str
    stamp: _Stamp
    pieces: list[Any]


class Parcels:
    """Puts each version of an entry in the object store once."""

    def __init__(self, known: Iterable[Parcel] = ()) -> None:
        self._known = {(parcel.dataset, parcel.name): parcel for parcel in known}

    def all_of(self, dataset: Location) -> list[Parcel]:
        return [parcel for file in Cache(dataset).entry_files() if (parcel := self.of(dataset, file))]

    def of(self, dataset: Location, path: Location) -> Parcel | None:
        with suppress(OSError), path.open("rb") as file:
            stamp, known = _stamp(file), self._known.get((dataset, path.name))
            if known is None or known.stamp != stamp:
                file.seek(0)
                pieces = [ray.put(file.read(_PIECE_BYTES)) for _ in range(0, stamp[0], _PIECE_BYTES)]
                self._known[dataset, path.name] = Parcel(dataset, path.name, stamp, pieces)
            return self._known[dataset, path.name]
        return None


Used = list[tuple[StoredEntry, Parcel]]


@contextmanager
def collecting(datasets: Iterable[Location], parcels: Parcels) -> Iterator[Used]:
    """On a worker. Once the block is left, the list holds the entries of these datasets that were used in it."""
    seen: list[StoredEntry] = []
    used: Used = []
    entry_watchers.append(watch := seen.append)
    try:
        yield used
    finally:
        entry_watchers.remove(watch)
    by_name = {str(dataset): dataset for dataset in datasets}
    for path, entry in {entry.file.path: entry for entry in seen if not entry.has_blobs}.items():
        if entry.key[0] in by_name and (parcel := parcels.of(by_name[entry.key[0]], Path(path))):
            used.append((entry, parcel))


def adopt(used: Used) -> None:
    """On the driver. It is then as if they had been used here, so that an export of the index holds them."""
    unpack(parcel for _, parcel in used)
    for entry, parcel in used if entry_watchers else ():
        if _holds(path := Cache(parcel.dataset).folder / parcel.name, parcel):
            for watcher in tuple(entry_watchers):
                watcher(replace(entry, file=SourceFile.at(path)))


def unpack(parcels: Iterable[Parcel]) -> None:
    """Put in this machine's cache those that it lacks."""
    by_dataset = defaultdict(list)
    for parcel in parcels:
        by_dataset[parcel.dataset].append(parcel)
    for dataset, own in by_dataset.items():
        with suppress(OSError, NotImplementedError):
            folder = Cache(dataset).made_folder()
            own_name = folder / digest("arriving")
            with FileLock(own_name.with_suffix(".lock")):  # of a node's many workers, one fetches
                for parcel in own:
                    if not _holds(folder / parcel.name, parcel):
                        _write(parcel, own_name.with_suffix(".part"), folder / parcel.name)


def _write(parcel: Parcel, partial: Path, path: Path) -> None:
    # The worker that held it may have died.
    with suppress(ray.exceptions.RayError), write_then_rename(path, partial, durable=False) as file:
        for piece in parcel.pieces:
            file.write(ray.get(piece))


def _holds(path: Path, parcel: Parcel) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return _stamp(file) == parcel.stamp
    return False


def _stamp(file: IO[bytes]) -> _Stamp:
    size = file.seek(0, os.SEEK_END)
    file.seek(max(0, size - _TAIL_BYTES))
    return size, file.read()
