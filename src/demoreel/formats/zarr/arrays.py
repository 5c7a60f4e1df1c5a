"""Read rows of an indexed array, decoding no more of each chunk than they take.

A band is the chunks that lie side by side and hold the same rows.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import product
from typing import Any

import numpy as np

from demoreel.dataset.column import LostRows, runs
from demoreel.dataset.field import TEXT, Field, as_text
from demoreel.errors import DamageError, DataError
from demoreel.formats.conventions import stored_kind
from demoreel.formats.large_chunks import LARGE_CHUNK_BYTES, LargeChunks
from demoreel.formats.zarr.codecs import BLOSC_HEADER, BloscHeader, blosc_header, claimed_size, decode, decompressor
from demoreel.formats.zarr.metadata import ArraySpec
from demoreel.formats.zarr.stores import DATA, Member, Place, Store
from demoreel.storage import limits
from demoreel.storage.scattered import Span, looking_ahead

_BLOSC_UNCOMPRESSED, _BLOSC_UNSPLIT = 0x02, 0x10
_BLOCK_START = struct.Struct("<I")
_WIDEST_FILTER = 8  # a filter may store a byte as a double
# A row of a chunk table: the chunk's number in the grid, its offset and size in its file, and the file's `Place`.
TABLE_WIDTH = 8
_SMALL_CHUNK_BYTES = 1 << 20


class Chunk:
    """A chunk that lies in `size` bytes of a file, from `offset`. It keeps what it decodes, and serves one thread."""

    def __init__(self, spec: ArraySpec, member: Member, offset: int, size: int) -> None:
        self._spec, self._member, self._offset, self._size = spec, member, offset, size

    def fill(self, first_row: int, out: np.ndarray) -> None:
        """Fill `out`, which is contiguous and has rows of the chunk's shape, with the rows from `first_row`."""
        out[...] = self.values[first_row : first_row + len(out)]

    @cached_property
    def values(self) -> np.ndarray:
        spec, shape = self._spec, [self._spec.chunk[axis] for axis in self._spec.axes]
        most = limits.MAX_STEP_BYTES if spec.stored_dtype.hasobject else spec.chunk_bytes * _WIDEST_FILTER + 1024
        data: Any = self._read(0, self._size)
        with self._naming_damage():
            for codec in reversed(spec.codecs):
                data = decode(codec, data, most, self._member.where)
                if codec.is_image and _without_ones(np.shape(data)) != _without_ones(shape):
                    raise ValueError(f"it holds a picture of {np.shape(data)}, and a chunk is {spec.chunk}")
            values = data if spec.stored_dtype.hasobject else np.frombuffer(data, spec.stored_dtype)
            if spec.stored_dtype.kind in "SU":
                limits.require_characters(values)
                values = np.array([as_text(text) for text in values.tolist()], TEXT)
            return np.reshape(values, shape).transpose(np.argsort(spec.axes))

    def require_whole(self) -> None:
        """Tell a chunk that is cut off by its size and headers, where its codec allows."""
        names = [codec.name for codec in self._spec.codecs]
        stored = self._size - 4 * (names[-1:] == ["crc32c"])
        names = names[:-1] if stored < self._size else names
        if names and not self._member.by_offset:  # the zip's own checksum guards it, and a look would inflate it
            return
        with self._naming_damage():
            size = claimed_size(names[-1], self._read, stored) if names else stored
            if len(names) <= 1 and size not in (None, self._spec.chunk_bytes) and self._spec.stored_dtype != TEXT:
                raise ValueError(f"it does not hold the {self._spec.chunk_bytes:,} bytes of a chunk")

    def _read(self, offset: int, size: int) -> bytearray:
        return self._member.read(self._offset + offset, size)

    @contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except (DataError, MemoryError, ImportError):
            raise
        except Exception as error:  # decoders raise a dozen unrelated types on bad bytes
            text = f"{self._member.where} is cut off or corrupt ({error}). Copy it again."
            raise DamageError(text, "corrupt-file", file=self._member.where) from error


class _RawChunk(Chunk):
    def fill(self, first_row: int, out: np.ndarray) -> None:
        self._member.read_into(self._offset + first_row * (out.nbytes // len(out)), out.data.cast("B"))


class _BloscChunk(Chunk):
    """Blosc compresses blocks of some 100 kB apart, so one frame of a long chunk costs only the blocks it lies in."""

    _kept: tuple[int, memoryview] | None = None

    def fill(self, first_row: int, out: np.ndarray) -> None:
        at, memory = first_row * (out.nbytes // len(out)), out.data.cast("B")
        header = self._header
        if header.flags & _BLOSC_UNCOMPRESSED:
            self._member.read_into(self._offset + BLOSC_HEADER.size + at, memory)
            return
        while len(memory):
            number, within = divmod(at, header.block_size)
            if self._kept is None or self._kept[0] != number:
                self._kept = number, self._block(number)
            part = self._kept[1][within : within + len(memory)]
            memory[: len(part)] = part
            at, memory = at + len(part), memory[len(part) :]

    @cached_property
    def _header(self) -> BloscHeader:
        with self._naming_damage():
            header = blosc_header(self._read, self._size)
            is_copy = header.flags & _BLOSC_UNCOMPRESSED
            if header.size != self._spec.chunk_bytes or (is_copy and self._size < header.size + BLOSC_HEADER.size):
                raise ValueError(f"it does not hold the {self._spec.chunk_bytes:,} bytes of a chunk")
            if not is_copy and header.block_size * (self._size - BLOSC_HEADER.size) < _BLOCK_START.size * header.size:
                raise ValueError("it is too short for its blocks")
            return header

    @cached_property
    def _starts(self) -> list[int]:
        count = -(-self._header.size // self._header.block_size)
        return np.frombuffer(self._read(BLOSC_HEADER.size, _BLOCK_START.size * count), "<u4").tolist()

    def _block(self, number: int) -> memoryview:
        """Decode one block, by giving it a header that makes it a stream of its own."""
        header, start = self._header, self._starts[number]
        stop = min((other for other in self._starts if start < other < self._size), default=self._size)  # unordered
        size = min(header.block_size, header.size - number * header.block_size)
        flags = header.flags | (_BLOSC_UNSPLIT if size < header.block_size else 0)  # as a short last block is
        lead = BLOSC_HEADER.size + _BLOCK_START.size
        with self._naming_damage():
            if start >= stop:
                raise ValueError("a block lies past its end")
            alone = header._replace(flags=flags, size=size, block_size=size, stored_size=lead + stop - start)
            stream = BLOSC_HEADER.pack(*alone) + _BLOCK_START.pack(lead) + self._read(start, stop - start)
            return memoryview(decompressor("blosc")(stream))


def _chunk_type(spec: ArraySpec, member: Member) -> type[Chunk]:
    if not member.by_offset or spec.dtype != spec.stored_dtype or list(spec.axes) != sorted(spec.axes):
        return Chunk
    kinds: dict[tuple[str, ...], type[Chunk]] = {(): _RawChunk, ("blosc",): _BloscChunk}
    return kinds.get(tuple(codec.name for codec in spec.codecs), Chunk)


def _without_ones(shape: tuple[int, ...] | list[int]) -> list[int]:
    return [size for size in shape if size != 1]


class Array:
    """An indexed array. A chunk that `table` lacks reads as the fill value, so callers must keep out of `losses`."""

    def __init__(
        self,
        store: Store,
        name: str,
        spec: ArraySpec,
        table: np.ndarray,
        missing_package: str | None,
        losses: Sequence[LostRows] = (),
    ) -> None:
        self.name, self.key, self.where = name, name.removeprefix(DATA), f"{store.path}/{name}"
        self.spec, self.losses = spec, losses
        self.missing_package = missing_package  # the package that decoding takes, if it is not installed
        self._store, self._table, self._numbers = store, table, np.ascontiguousarray(table[:, 0])
        self._large = LargeChunks[list[Chunk | None]]()

    @cached_property
    def field(self) -> Field:
        """The field as it is stored, so that channels may come first."""
        shape, dtype = self.spec.shape[1:], self.spec.dtype
        return Field(shape, dtype, "text" if dtype == TEXT else stored_kind(self.name, shape, dtype))

    def require_decodable(self) -> None:
        if self.missing_package:
            raise DamageError(f"{self.where} {self.missing_package}", "unsupported")

    @cached_property
    def tiles(self) -> list[tuple[int, ...]]:
        """The position of each chunk of a band."""
        return list(product(*map(range, self.spec.grid[1:])))

    def chunk(self, band: int, tile: int) -> Chunk | None:
        if (stored := self._stored(band, tile)) is None:
            return None
        member = self._store.member(*stored[:2])
        return _chunk_type(self.spec, member)(self.spec, member, *stored[2:])

    def _stored(self, band: int, tile: int) -> tuple[str, Place, int, int] | None:
        """Return the name and place of a chunk's file, and the chunk's offset and size there."""
        number = band * len(self.tiles) + tile
        at = self._numbers.searchsorted(number)
        if at == len(self._numbers) or self._numbers[at] != number:
            return None
        _, offset, size, *place = self._table[at].tolist()
        return f"{self.name}/{self.spec.key((band, *self.tiles[tile]))}", tuple(place), offset, size

    def _small_chunks(self, row: int) -> list[Span]:
        """List the chunks of a row that are worth fetching ahead. Of a large one, only a part may be needed."""
        chunks = filter(None, (self._stored(row // self.spec.chunk[0], tile) for tile in range(len(self.tiles))))
        return [self._store.span(*chunk) for chunk in chunks if chunk[-1] <= _SMALL_CHUNK_BYTES]

    def inside(self, tile: int) -> tuple[slice, ...]:
        """Return the part of a chunk's row that lies within the array."""
        sides = zip(self.tiles[tile], self.spec.chunk[1:], self.spec.shape[1:], strict=True)
        return tuple(slice(size - at * side) for at, side, size in sides)

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        """Fill `out` with `rows`. Each chunk is opened once, and rows that follow each other are filled together."""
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
                if _chunk_type(self.spec, member) is not Chunk:
                    member.read(*stored[2:])

    def _band(self, band: int, rows: np.ndarray) -> Callable[[], list[Chunk | None]]:
        """Make a function that gives a band's chunks to a read of `rows`. Large ones that decode whole are shared."""
        spec, chunks = self.spec, [self.chunk(band, tile) for tile in range(len(self.tiles))]
        is_large = spec.chunk[0] > 1 and spec.chunk_bytes * len(chunks) > LARGE_CHUNK_BYTES
        if not is_large or any(chunk and type(chunk) is not Chunk for chunk in chunks):
            return lambda: chunks
        height, first = spec.chunk[0], band * spec.chunk[0]
        within = rows[rows // height == band] - first
        return self._large.share(band, partial(_decode_all, chunks), within, min(height, spec.shape[0] - first))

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


def _decode_all(chunks: list[Chunk | None]) -> list[Chunk | None]:
    for chunk in filter(None, chunks):
        _ = chunk.values
    return chunks
