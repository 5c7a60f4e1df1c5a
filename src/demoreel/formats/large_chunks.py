"""Unpack what is stored in large compressed chunks once, however many reads and threads go through it."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from demoreel.errors import DataError
from demoreel.runtime.threads import Once
from demoreel.storage.cache import StoredEntry

Values = TypeVar("Values")
# Scans read blocks of at least this size, so a smaller chunk is unpacked twice at most.
LARGE_CHUNK_BYTES = 2 << 20


class _Chunk(Once[Values]):
    def __init__(self, unpack: Callable[[], Values], height: int) -> None:
        super().__init__(unpack)
        self.is_read = np.zeros(height, bool)


class LargeChunks(Generic[Values]):
    """The unpacked chunks of one field: those that a read is using, and the latest one with rows still to be read."""

    def __init__(self) -> None:
        self._in_use: WeakValueDictionary[Hashable, _Chunk[Values]] = WeakValueDictionary()
        self._unfinished: Once[Values] | None = None

    def __contains__(self, key: Hashable) -> bool:
        return key in self._in_use

    def __reduce__(self) -> tuple[Any, ...]:
        return LargeChunks, ()

    def share(self, key: Hashable, unpack: Callable[[], Values], rows: np.ndarray, height: int) -> Once[Values]:
        """A function that gives the chunk's values, which other threads share for as long as the caller holds it.

        The caller wants these `rows` of the chunk's `height`. Until all have been wanted, it is kept for later reads.
        """
        chunk = self._in_use.setdefault(key, _Chunk(unpack, height))
        chunk.is_read[rows] = True
        if not chunk.is_read.all():
            self._unfinished = chunk
        elif self._unfinished is chunk:
            self._unfinished = None
        return chunk


class CachedRows:
    """Rows that cannot be read one by one where they lie, so `store` copies them all to the cache on first use."""

    def __init__(self, store: Callable[[], StoredEntry | None]) -> None:
        self._store = store
        self._entry = Once(store)

    def get(self, row: int) -> bytes | bytearray | None:
        """Return a row's bytes, or None if the cache cannot give them and the caller must unpack the source."""
        if entry := self._entry():
            try:
                return entry.blob(row)
            except DataError:  # the cache was cleared or damaged, and the next read fills it again
                self._entry = Once(self._store)
        return None
