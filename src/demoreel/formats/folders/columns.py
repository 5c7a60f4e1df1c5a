"""The columns of a folder: frames and large arrays in their files, rows that were picked, and decoded frames."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from demoreel.dataset.column import Column, DecodedColumn, Gap, Holes, read_values, runs
from demoreel.dataset.derived_columns import PerFrameColumn
from demoreel.dataset.field import Field
from demoreel.dataset.small_columns import RowStatus
from demoreel.formats.folders.contents import NO_OFFSET
from demoreel.formats.folders.files import Listing, suffix_of
from demoreel.formats.folders.loading import load
from demoreel.formats.large_chunks import CachedRows
from demoreel.media.images import decode_image, decode_into
from demoreel.storage.cache import Cache, Draft, StoredEntry
from demoreel.storage.scattered import Span, looking_ahead

# Where a row lies. `size` is that of an image file. One with no offset is `row` of the file's array `number`.
PLACE = np.dtype([("file", "<i4"), ("offset", "<i8"), ("size", "<i8"), ("number", "<i4"), ("row", "<i8")])
WHOLE = -1  # in place of a row: the array is one step
_RARE_STILLS = (".tif", ".tiff", ".webp", ".bmp")  # which a writer cannot copy as it does JPEG and PNG
_Place = tuple[int, int, int, int, int]


class FileRows(DecodedColumn):
    """Rows that are image files or arrays, each at its own place. What is packed is unpacked once, into the cache."""

    def __init__(self, key: str, field: Field, places: np.ndarray, listing: Listing, is_encoded: bool) -> None:
        super().__init__(field, np.array([0, len(places)]))
        self._key, self._places, self._listing, self._has_files = key, places, listing, is_encoded
        suffix = suffix_of(listing.names[places["file"].item(0)])
        self.is_encoded = is_encoded and suffix not in _RARE_STILLS
        self._is_jpeg = suffix in (".jpg", ".jpeg") and field.shape[2:] == (3,)
        self._spill = lru_cache(4096)(self._plan_spill)
        self._array = lru_cache(2)(lambda file: [lru_cache(1)(one.read) for one in load(listing[file]).stored])

    def each(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        field = self.field
        channels = field.shape[2] if self._has_files and field.shape[2] > 1 else None
        for path, data in self._bytes(rows):
            yield (
                decode_image(data, path, channels)
                if self._has_files
                else np.frombuffer(data, field.dtype).reshape(field.shape)
            )

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        """JPEG files are decoded in place, which spares each a copy and fresh memory."""
        if not self._is_jpeg:
            return super().read(rows, out)
        firsts: dict[int, int] = {}
        sources = [firsts.setdefault(row, slot) for slot, row in enumerate(rows.tolist())]
        for slot, (_, data) in zip(firsts.values(), self._bytes(rows[list(firsts.values())]), strict=True):
            if not decode_into(data, out[slot]):
                super().read(rows[slot : slot + 1], out[slot : slot + 1])
        for slot, source in enumerate(sources):
            if slot != source:
                out[slot] = out[source]

    def encoded(self, rows: np.ndarray) -> Iterator[bytes | bytearray]:
        return (data for _, data in self._bytes(rows))

    def _bytes(self, rows: np.ndarray) -> Iterator[tuple[str, bytes | bytearray]]:
        for place in looking_ahead(self._listing.root, self._places[rows].tolist(), self._spans):
            file = self._listing[place[0]]
            if place[1] != NO_OFFSET:
                yield file.path, file.open().read(place[1], place[2] or self.field.nbytes)
            elif self._rows_in_file[place[0]] == 1:
                yield file.path, self._row_of(load(file).stored[place[3]].read(), place[4])
            else:
                file.require_unchanged()
                numbers, spill = self._spill(place[0])
                yield file.path, spill.get(numbers[place[3:]]) or self._unpacked(place[0], *place[3:])

    def _spans(self, place: _Place) -> list[Span]:
        return [] if place[1] == NO_OFFSET else [(self._listing[place[0]], place[1], place[2] or self.field.nbytes)]

    @cached_property
    def _rows_in_file(self) -> np.ndarray:
        return np.bincount(self._places["file"])

    def _plan_spill(self, file: int) -> tuple[dict[tuple[int, int], int], CachedRows]:
        own = self._places[(self._places["file"] == file) & (self._places["offset"] == NO_OFFSET)]
        rows = sorted(set(own[["number", "row"]].tolist()))
        return {row: number for number, row in enumerate(rows)}, CachedRows(partial(self._store, file, rows))

    def _store(self, file: int, rows: list[tuple[int, int]]) -> StoredEntry | None:
        def blobs() -> Iterator[bytes]:
            yield from (self._unpacked(file, *row) for row in rows)
            self._array.cache_clear()

        source = self._listing[file]
        return Cache(self._listing.root).store(
            ("rows", self._key, source.path), (source, rows), lambda: Draft(blobs=blobs())
        )

    def _unpacked(self, file: int, number: int, row: int) -> bytes:
        return self._row_of(self._array(file)[number](), row)

    def _row_of(self, array: bytes | np.ndarray, row: int) -> bytes:
        """The rows of a stack count through all its cameras."""
        if isinstance(array, bytes):
            return array
        return (array if row == WHOLE else array.reshape(-1, *self.field.shape)[row]).tobytes()


class PickedRows(Column):
    """For each step, the row of another column that was lined up with it. With no `rows`, it has the step's number."""

    def __init__(
        self, inner: Column, starts: np.ndarray, rows: np.ndarray | None, status: RowStatus, gaps: Mapping[int, Gap]
    ) -> None:
        super().__init__(inner.field, starts, gaps)
        self._inner, self._rows, self._status = inner, rows, status
        self.inherit_abilities([inner])

    def prepare(self) -> None:
        self._inner.prepare()

    def build_index(self) -> None:
        self._inner.build_index()

    def release(self) -> None:
        self._inner.release()

    def holes(self) -> Holes:
        return self._status.holes

    def absent(self, rows: np.ndarray) -> np.ndarray | None:
        return self._status.absent(rows)

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        picked = self._picked(rows)
        if (absent := self.absent(rows)) is None or not absent.any():
            self._inner.read(picked, out)
        else:
            out[absent], out[~absent] = math.nan, read_values(self._inner, picked[~absent])

    def read_boxes(self, rows: np.ndarray, boxes: np.ndarray, out: np.ndarray) -> None:
        if self.absent(rows) is None:
            self._inner.read_boxes(self._picked(rows), boxes, out)
        else:
            self.read(rows, out)

    def each(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        return self._in_turn(self._inner.each, rows)

    def each_compact(self, rows: np.ndarray) -> Iterator[Any]:
        return self._in_turn(self._inner.each_compact, rows)

    def chunks(self, rows: np.ndarray) -> np.ndarray:
        return self._inner.chunks(rows if self._rows is None else self._rows[rows])

    def _in_turn(self, read: Callable[[np.ndarray], Iterator], rows: np.ndarray) -> Iterator:
        """A row that has no value is read alone, so that its error comes after the rows before it."""
        is_sound = self._status.entry().arrays["status"][rows] == 0
        for start, stop in runs(is_sound):
            own = rows[start:stop]
            yield from self._ascending(read, own) if is_sound[start] else Column.each(self, own)

    def encoded(self, rows: np.ndarray) -> Iterator[bytes | bytearray]:
        return self._ascending(self._inner.encoded, rows)

    def _ascending(self, read: Callable[[np.ndarray], Iterator], rows: np.ndarray) -> Iterator:
        picked = self._picked(rows)
        for start, stop in runs(np.cumsum(np.diff(picked, prepend=0) < 0)):
            yield from read(picked[start:stop])

    def _picked(self, rows: np.ndarray) -> np.ndarray:
        if self.gaps:
            self.locate(rows)
        self.holes().require_readable(rows)
        return rows if self._rows is None else self._rows[rows]


class DecodedFrames(PerFrameColumn):
    """Frames through one of the named decoders, which also takes each step's value of the columns in `using`."""

    def __init__(self, inner: Column, decode: Callable[..., np.ndarray], using: Sequence[Column]) -> None:
        example = decode(np.zeros(inner.field.shape, inner.field.dtype), *(np.ones(one.field.shape) for one in using))
        super().__init__(inner, replace(inner.field, shape=example.shape, dtype=example.dtype, kind="depth"), decode)
        self._using = using

    def each(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        episodes = self.starts.searchsorted(rows, side="right") - 1
        steps = rows - self.starts[episodes]
        values = [
            read_values(one, np.minimum(one.starts[episodes] + steps, one.starts[episodes + 1] - 1))
            for one in self._using
        ]
        return map(self.change, self.inner.each(rows), *values)
