"""Read many stretches of many files at once, so that a cold disk is bound by its bandwidth and not its latency."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby, pairwise
from operator import itemgetter
from typing import cast

import numpy as np

from demoreel.errors import DataError
from demoreel.kernels import library
from demoreel.runtime.threads import Item, usable_cores
from demoreel.storage.files import SourceFile
from demoreel.storage.locations import Location, is_remote

# Each is the file's number, the offset in it, and the start and stop of the place that the bytes go to.
Stretches = np.ndarray | Sequence[Sequence[int]]
Span = tuple[SourceFile, int, int]  # with an offset and a size
_FILES_AT_ONCE = min(32, max(4, 128 // usable_cores()))  # that each thread holds open, beside the pool
_ITEMS_AHEAD = 32
_HINT_BYTES = 256 << 10  # the kernel cuts a longer hint down to the disk's read-ahead size


def read_scattered(files: Sequence[SourceFile], stretches: Stretches, out: memoryview) -> None:
    """Fill parts of `out`, a view of bytes. Stretches of one file should be next to each other in the list."""
    table, memory = np.asarray(stretches, np.int64).reshape(-1, 4), np.frombuffer(out, np.uint8)
    if len(table) and is_remote(files[table.item(0)].path):
        return _read_remote(files, table.tolist(), out)
    waiting: list[list[int]] = []
    for numbers, group in _groups(table):
        opened = {number: files[number].open() for number in dict.fromkeys(numbers)}
        waiting += _read_cached([opened[number].descriptor for number in numbers], group, memory)
    if len(waiting) > 1 and hasattr(os, "posix_fadvise"):
        _request(files, waiting)
    for number, own in groupby(waiting, itemgetter(0)):
        file = files[number].open()
        for _, offset, start, stop in own:
            file.read_into(offset, out[start:stop])


def looking_ahead(
    place: str | Location, items: Iterable[Item], spans: Callable[[Item], Iterable[Span]]
) -> Iterable[Item]:
    """For a loop that reads each item's spans in turn. If `place` is remote, those of the next are on their way."""
    return _prefetching(items, spans) if is_remote(place) else items


def _prefetching(items: Iterable[Item], spans: Callable[[Item], Iterable[Span]]) -> Iterator[Item]:
    requested: deque[Item] = deque()
    for item in items:
        with suppress(DataError):  # the read itself will say so
            for file, offset, size in spans(item):
                file.open().prefetch(offset, size)
        requested.append(item)
        if len(requested) > _ITEMS_AHEAD:
            yield requested.popleft()
    yield from requested


def _read_remote(files: Sequence[SourceFile], stretches: list[list[int]], out: memoryview) -> None:
    from demoreel.storage.remote.file import RemoteFile, read_all

    opened = {number: cast(RemoteFile, files[number].open()) for number in {stretch[0] for stretch in stretches}}
    read_all((opened[number], offset, out[start:stop]) for number, offset, start, stop in stretches)


def _groups(table: np.ndarray) -> Iterator[tuple[list[int], np.ndarray]]:
    """The stretches of as many files as may be open at once, with their files' numbers."""
    numbers = table[:, 0].tolist()
    edges = [at for at, number in enumerate(numbers) if not at or number != numbers[at - 1]][::_FILES_AT_ONCE]
    return ((numbers[start:stop], table[start:stop]) for start, stop in pairwise([*edges, len(numbers)]))


def _read_cached(descriptors: list[int], stretches: np.ndarray, out: np.ndarray) -> list[list[int]]:
    """Read what needs no wait for the disk, and return the other stretches.

    It is one call to C, since taking the GIL back after each read would cost more than a small read does.
    """
    table, is_done = stretches.copy(), np.empty(len(stretches), bool)
    table[:, 0] = descriptors
    room = len(out) if out.flags.writeable else -1
    left = library().read_cached(table.ctypes.data, len(table), out.ctypes.data, room, is_done.ctypes.data)
    if left < 0:
        raise AssertionError("A stretch lies outside its buffer.")
    return stretches[~is_done].tolist() if left else []


def _request(files: Sequence[SourceFile], stretches: list[list[int]]) -> None:
    """Have the kernel start on all of them now."""
    with suppress(OSError):
        for number, group in groupby(stretches, itemgetter(0)):
            opened = files[number].open()
            for _, offset, start, stop in group:
                end = offset + stop - start
                for piece in range(offset, end, _HINT_BYTES):
                    os.posix_fadvise(opened.descriptor, piece, min(_HINT_BYTES, end - piece), os.POSIX_FADV_WILLNEED)
