"""Read rows of an indexed array. A band is the chunks that lie side by side and hold the same rows."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import product
from typing import NamedTuple

import numpy as np

from demoreel.dataset.column import runs
from demoreel.errors import DataError, Problem
from demoreel.formats.large_chunks import LARGE_CHUNK_BYTES, LargeChunks
from demoreel.formats.zarr import DATA
from demoreel.formats.zarr.chunks import Chunk, chunk_type
from demoreel.formats.zarr.metadata import ArraySpec
from demoreel.formats.zarr.stores import Place, Store
from demoreel.storage.scattered import Span, looking_ahead

# A row of a chunk table: the chunk's number in the grid, its offset and size in its file, and the file's `Place`.
TABLE_WIDTH = 8
_SMALL_CHUNK_BYTES = 1 << 20


class Loss(NamedTuple):
    """Rows that cannot be read."""

    start: int
    stop: int
    reason: str


class Array:
    """A chunk that `table` lacks reads as the fill value, so callers keep out of `losses`, which ascend."""

    def __init__(
        self,
        store: Store,
        name: str,
        spec: ArraySpec,
        table: np.ndarray,
        lacking: str | None,
        losses: Sequence[Loss] = (),
    ) -> None:
        self.name, self.key, self.where = name, name.removeprefix(DATA), f"{store.path}/{name}"
        self.spec, self.losses = spec, losses
        self.lacking = lacking  # the package that decoding takes, if it is not installed
        self._store, self._table, self._numbers = store, table, np.ascontiguousarray(table[:, 0])
        self._large = LargeChunks[list[Chunk | None]]()

    def require_decodable(self) -> None:
        if self.lacking:
            raise DataError(Problem(f"{self.where} {self.lacking}", "unsupported"))

    @cached_property
    def tiles(self) -> list[tuple[int, ...]]:
        """The position of each chunk of a band."""
        return list(product(*map(range, self.spec.grid[1:])))

    def chunk(self, band: int, tile: int) -> Chunk | None:
        if (stored := self._stored(band, tile)) is None:
            return None
        member = self._store.member(*stored[:2])
        return chunk_type(self.spec, member)(self.spec, member, *stored[2:])

    def _stored(self, band: int, tile: int) -> tuple[str, Place, int, int] | None:
        """The chunk's file, and its offset and size there."""
        number = band * len(self.tiles) + tile
        at = self._numbers.searchsorted(number)
        if at == len(self._numbers) or self._numbers[at] != number:
            return None
        _, offset, size, *place = self._table[at].tolist()
        return f"{self.name}/{self.spec.key((band, *self.tiles[tile]))}", tuple(place), offset, size

    def _small_chunks(self, row: int) -> list[Span]:
        """Of a large chunk, only a part may be needed."""
        chunks = filter(None, (self._stored(row // self.spec.chunk[0], tile) for tile in range(len(self.tiles))))
        return [self._store.span(*chunk) for chunk in chunks if chunk[-1] <= _SMALL_CHUNK_BYTES]

    def inside(self, tile: int) -> tuple[slice, ...]:
        """The part of a chunk's row that lies within the array."""
        sides = zip(self.tiles[tile], self.spec.chunk[1:], self.spec.shape[1:], strict=True)
        return tuple(slice(size - at * side) for at, side, size in sides)

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        """Each chunk is opened once. Rows that follow each other here and in `out` are filled together."""
        self.require_decodable()
        order = np.argsort(rows, kind="stable")
        bands, within = np.divmod(rows[order], self.spec.chunk[0])
        count, band = np.arange(len(rows)), None
        each_run = runs(bands, within - count, order - count)
        for start, stop in looking_ahead(
            self.where, each_run, lambda run: self._small_chunks(rows.item(order[run[0]]))
        ):
            if bands[start] != band:
                band = bands.item(start)
                chunks = self._band(band, rows)
            self._fill(chunks(), within.item(start), out[order[start] : order[start] + stop - start])

    def each(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        self.require_decodable()
        out, band = np.empty((1, *self.spec.shape[1:]), self.spec.dtype), None
        for row in looking_ahead(self.where, rows.tolist(), self._small_chunks):
            if row // self.spec.chunk[0] != band:
                band = row // self.spec.chunk[0]
                chunks = self._band(band, rows)
            self._fill(chunks(), row % self.spec.chunk[0], out)
            yield out[0]

    def values(self, start: int, stop: int) -> np.ndarray:
        out = np.empty((stop - start, *self.spec.shape[1:]), self.spec.dtype)
        self.read(np.arange(start, stop), out)
        return out

    def verify(self) -> None:
        """Decode every stored chunk whole, which checks whatever checksums there are."""
        for number in self._numbers.tolist():
            if chunk := self.chunk(*divmod(number, len(self.tiles))):
                _ = chunk.values

    def verify_what_reads_skip(self) -> None:
        """Check the zip's checksum of each chunk that is read in parts. Any other chunk is verified by reading it."""
        for number in self._numbers.tolist():
            if stored := self._stored(*divmod(number, len(self.tiles))):
                member = self._store.member(*stored[:2])
                if not member.has_checksum:  # then no file of this store has one
                    return
                if chunk_type(self.spec, member) is not Chunk:
                    member.read(*stored[2:])

    def _band(self, band: int, rows: np.ndarray) -> Callable[[], list[Chunk | None]]:
        """Gives the band's chunks to a read of `rows`. Large ones that can only be decoded whole are shared."""
        spec, chunks = self.spec, [self.chunk(band, tile) for tile in range(len(self.tiles))]
        is_large = spec.chunk[0] > 1 and spec.chunk_bytes * len(chunks) > LARGE_CHUNK_BYTES
        if not is_large or any(chunk and type(chunk) is not Chunk for chunk in chunks):
            return lambda: chunks
        height, first = spec.chunk[0], band * spec.chunk[0]
        within = rows[rows // height == band] - first
        return self._large.share(band, partial(_decoded, chunks), within, min(height, spec.shape[0] - first))

    def _fill(self, chunks: list[Chunk | None], first_row: int, out: np.ndarray) -> None:
        sides = self.spec.chunk[1:]
        for tile, chunk in enumerate(chunks):
            if chunk and sides == out.shape[1:]:
                chunk.fill(first_row, out)
                continue
            spans = (slice(at * side, (at + 1) * side) for at, side in zip(self.tiles[tile], sides, strict=True))
            place = (slice(None), *spans)
            if chunk:
                chunk.fill(first_row, whole := np.empty((len(out), *sides), out.dtype))
                out[place] = whole[(slice(None), *self.inside(tile))]
            else:
                out[place] = self.spec.fill


def _decoded(chunks: list[Chunk | None]) -> list[Chunk | None]:
    for chunk in filter(None, chunks):
        _ = chunk.values
    return chunks
