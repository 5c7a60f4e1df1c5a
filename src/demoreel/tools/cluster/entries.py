"""Carry cache entries between machines, so that what one has indexed no other indexes again.

As in the cache itself, any fault here costs time, never a result: an entry is verified when it is used.
"""

import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import ray
from filelock import FileLock

from demoreel.storage.cache import Cache, digest

_PIECE_BYTES = 64 << 20
_TAIL_BYTES = 32  # which hold the entry's checksum
_Stamp = tuple[int, bytes]


@dataclass(frozen=True)
class Parcel:
    """One entry's file, in Ray's object store."""

    dataset: Path
    name: str
    stamp: _Stamp
    pieces: list[Any]


class Parcels:
    """Puts each version of an entry in the object store once."""

    def __init__(self, known: Iterable[Parcel] = ()) -> None:
        self._known = {(parcel.dataset, parcel.name): parcel for parcel in known}

    def all_of(self, dataset: Path) -> list[Parcel]:
        files = Cache(dataset).entry_files()
        self.new(dataset, files)
        return [parcel for file in files if (parcel := self._known.get((dataset, file.name)))]

    def new(self, dataset: Path, files: Iterable[Path]) -> list[Parcel]:
        """Of those files that are not known yet."""
        made = []
        for path in files:
            with suppress(OSError), path.open("rb") as file:
                stamp, known = _stamp(file), self._known.get((dataset, path.name))
                if known is None or known.stamp != stamp:
                    file.seek(0)
                    pieces = [ray.put(file.read(_PIECE_BYTES)) for _ in range(0, stamp[0], _PIECE_BYTES)]
                    made.append(Parcel(dataset, path.name, stamp, pieces))
                    self._known[dataset, path.name] = made[-1]
        return made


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
    try:
        with suppress(ray.exceptions.RayError):  # the worker that held it has died
            with partial.open("wb") as file:
                for piece in parcel.pieces:
                    file.write(ray.get(piece))
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _holds(path: Path, parcel: Parcel) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return _stamp(file) == parcel.stamp
    return False


def _stamp(file: IO[bytes]) -> _Stamp:
    size = file.seek(0, os.SEEK_END)
    file.seek(max(0, size - _TAIL_BYTES))
    return size, file.read()
