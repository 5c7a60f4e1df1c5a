"""Read rows of one chunk, decoding no more of it than they take."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from demoreel.dataset.field import TEXT, as_text
from demoreel.errors import DataError, Problem
from demoreel.formats.zarr.codecs import decode, decompressor
from demoreel.formats.zarr.framing import BLOSC_HEADER, BloscHeader, blosc_header, claimed_size
from demoreel.formats.zarr.metadata import ArraySpec
from demoreel.formats.zarr.stores import Member
from demoreel.storage import limits

_BLOSC_UNCOMPRESSED, _BLOSC_UNSPLIT = 0x02, 0x10
_BLOCK_START = struct.Struct("<I")
_WIDEST_FILTER = 8  # a filter may store a byte as a double


class Chunk:
    """`size` bytes of a file, from `offset`. It keeps what it has decoded, and serves one thread."""

    def __init__(self, spec: ArraySpec, member: Member, offset: int, size: int) -> None:
        self._spec, self._member, self._offset, self._size = spec, member, offset, size

    def fill(self, first_row: int, out: np.ndarray) -> None:
        """`out` is contiguous, and its rows have the shape of the chunk's."""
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
                values = _as_texts(values)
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
            raise DataError(Problem(text, "corrupt-file", file=self._member.where)) from error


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
        """Decoded as a stream of its own, which holds this one block."""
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


def chunk_type(spec: ArraySpec, member: Member) -> type[Chunk]:
    if not member.by_offset or spec.dtype != spec.stored_dtype or list(spec.axes) != sorted(spec.axes):
        return Chunk
    kinds: dict[tuple[str, ...], type[Chunk]] = {(): _RawChunk, ("blosc",): _BloscChunk}
    return kinds.get(tuple(codec.name for codec in spec.codecs), Chunk)


def _without_ones(shape: tuple[int, ...] | list[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _as_texts(values: np.ndarray) -> np.ndarray:
    limits.require_characters(values)
    return np.array([as_text(text) for text in values.tolist()], TEXT)
