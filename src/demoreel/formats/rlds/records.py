"""Read TFRecord framing, and take apart the `tf.train.Example` in each record from its protobuf headers alone."""

import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import IntEnum
from typing import NamedTuple

import google_crc32c
import numpy as np

from demoreel.errors import DamageError, Problem
from demoreel.storage import limits
from demoreel.storage.files import SourceFile

_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")
_PEEK_BYTES = 4096
_CHECK_BLOCK = 1 << 20
Read = Callable[[int, int], bytearray]  # offset, size
_LENGTH_DELIMITED = 2
_MAX_HEADER_BYTES = 6  # a tag, and the length of anything under 2 GiB
_MAX_VARINT_BYTES = 10
_MAX_REPEAT_BYTES = 1 << 20
_SCANNED_BYTES = 1 << 18


class RecordError(DamageError):
    """A record's framing or content is wrong, which the shard's index notes."""


class _CutOffError(RecordError):
    pass


class ShardReader:
    """Reads a shard for one thread. It reads a little ahead, as indexing a record takes many tiny reads."""

    def __init__(self, file: SourceFile) -> None:
        self._file = file
        self._opened = file.open()
        self._start, self._block = 0, bytearray()

    def read(self, offset: int, size: int) -> bytearray:
        if size > _PEEK_BYTES:
            return self._opened.read(offset, size)
        at = offset - self._start
        if at < 0 or at + size > len(self._block):
            self._block = self._opened.read(offset, max(size, min(_PEEK_BYTES, self._file.size - offset)))
            self._start, at = offset, 0
        return self._block[at : at + size]

    def records(self) -> Iterator[tuple[int, int]]:
        """Yield the offset and size of each record's data. Raises RecordError where the framing breaks."""
        path, offset, number = self._file.path, 0, 0
        while offset < self._file.size:
            start = offset + _HEADER.size
            size = self._record_size(offset, number) if start <= self._file.size else 0
            offset = start + size + _FOOTER.size
            if offset > self._file.size:
                raise _CutOffError(f"{path} is cut off: it ends inside record {number}. Copy it again.", "cut-off-file")
            yield start, size
            number += 1

    def verify(self) -> None:
        """Raise DataError at the first record whose checksum is wrong."""
        for _, problem in self.wrong_checksums():
            raise RecordError(problem)

    def wrong_checksums(self) -> Iterator[tuple[int, Problem]]:
        """Read every whole record, and give the number of each that is not as it was written."""
        with suppress(_CutOffError):  # that is missing data, which the index reports
            for number, (start, size) in enumerate(self.records()):
                crc, stop = 0, start + size
                for at in range(start, stop, _CHECK_BLOCK):
                    crc = google_crc32c.extend(crc, bytes(self.read(at, min(_CHECK_BLOCK, stop - at))))
                if (mask_crc(crc),) != _FOOTER.unpack(self.read(stop, _FOOTER.size)):
                    text = f"{self._file.path}: record {number} fails its checksum. Copy the file again."
                    yield number, Problem(text, "bad-checksum", file=self._file.path)

    def _record_size(self, offset: int, number: int) -> int:
        header = bytes(self.read(offset, _HEADER.size))
        size, checksum = _HEADER.unpack(header)
        where = f"{self._file.path}: record {number}"
        if checksum != mask_crc(google_crc32c.value(header[:8])):
            if offset == 0 and header.startswith(b"\x1f\x8b"):
                raise RecordError(
                    f"{self._file.path} is compressed, so it cannot be read by offset. Run gunzip on it.", "unsupported"
                )
            raise RecordError(f"{where} has a length that fails its checksum. Copy the file again.", "corrupt-file")
        try:
            limits.require_within(where, "bytes", size, limits.MAX_RECORD_BYTES)
        except DamageError as error:
            raise RecordError(error.problem) from None
        return size


def mask_crc(crc: int) -> int:
    """Return a CRC-32C in the masked form that TFRecord stores."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


class ListKind(IntEnum):
    """The field numbers within `tf.train.Feature`."""

    BYTES = 1
    FLOATS = 2
    INTEGERS = 3


class StoredList(NamedTuple):
    """Where a list's values lie. Numbers are packed; each item of a bytes list has its own header."""

    kind: int
    start: int
    stop: int


class VarintEnds:
    """Where the numbers of a packed list end. As an array, that would take eight bytes for each pixel of a camera."""

    def __init__(self, data: bytearray) -> None:
        raw = np.frombuffer(data, np.uint8)
        _require_whole_varints(raw)
        self._blocks = [raw[start : start + _SCANNED_BYTES] for start in range(0, len(raw), _SCANNED_BYTES)]
        self._count = sum(int(np.count_nonzero(block < 0x80)) for block in self._blocks)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, every: slice) -> np.ndarray:
        """Return the ends that a slice selects, which must have the form `first::step`."""
        found, first = [np.empty(0, np.int64)], every.start
        for number, block in enumerate(self._blocks):
            ends = np.flatnonzero(block < 0x80)
            found.append(ends[first :: every.step] + (number * _SCANNED_BYTES + 1))
            first += len(found[-1]) * every.step - len(ends)
        return np.concatenate(found)


ValueEnds = np.ndarray | range | VarintEnds


class Example:
    """One record's `tf.train.Example`. It finds each feature's list, and reads no values until they are asked for."""

    def __init__(self, read: Read, start: int, size: int) -> None:
        self.read = read
        self._features: dict[str, tuple[int, int]] = {}
        for _, *features in _fields(read, start, start + size):
            for _, *entry in _fields(read, *features):
                parts = {number: (begin, end) for number, begin, end in _fields(read, *entry)}
                begin, end = parts.get(1, (0, 0))
                self._features[read(begin, end - begin).decode(errors="replace")] = parts.get(2, (0, 0))

    def __contains__(self, key: str) -> bool:
        return key in self._features

    def find(self, key: str, kind: ListKind) -> StoredList:
        if key not in self._features:
            raise RecordError("it is not in the record")
        found, start, stop = _only_field(self.read, *self._features[key]) or (kind, 0, 0)
        if found != kind:
            raise RecordError("it is stored as another type than features.json declares")
        if kind != ListKind.BYTES:
            _, start, stop = _only_field(self.read, start, stop) or (0, start, start)
        return StoredList(kind, start, stop)

    def data(self, stored: StoredList) -> bytearray:
        return self.read(stored.start, stored.stop - stored.start)

    def value_ends(self, stored: StoredList) -> ValueEnds:
        """Return where each value ends, counted from the list's start."""
        size = stored.stop - stored.start
        if stored.kind == ListKind.BYTES:
            return _item_ends(self.read, stored.start, stored.stop)
        if stored.kind == ListKind.INTEGERS:
            return VarintEnds(self.data(stored))
        if size % 4:
            raise RecordError("it ends inside a number")
        return range(4, size + 1, 4)


def parse_header(data: bytearray) -> tuple[int, int]:
    """Return the size of the header that `data` starts with, and the size of the content after it."""
    size = 0
    for position, byte in enumerate(data[1:_MAX_HEADER_BYTES]):
        size |= (byte & 0x7F) << 7 * position
        if byte < 0x80:
            return position + 2, size
    raise RecordError("it holds a broken protobuf length")


def split_items(data: bytearray) -> list[bytearray]:
    """Return the items of a bytes list, without their headers."""

    def read(offset: int, size: int) -> bytearray:
        return data[offset : offset + size]

    repeats = _repeats(read, 0, len(data))
    return [data[start:stop] for _, start, stop in _fields(read, 0, len(data) // repeats)] * repeats


def decode_varints(data: bytearray) -> np.ndarray:
    raw = np.frombuffer(data, np.uint8)
    _require_whole_varints(raw)
    ends = np.flatnonzero(raw < 0x80) + 1
    if len(ends) == len(raw):
        return raw.astype(np.int64)
    sizes = np.diff(ends, prepend=0)
    if sizes.max() > _MAX_VARINT_BYTES:
        raise RecordError("it holds an integer of more than 64 bits")
    values = raw[ends - 1].astype(np.int64)  # the last byte is the most significant
    for back in range(2, int(sizes.max()) + 1):
        values = np.where(sizes >= back, values << 7 | raw.take(ends - back, mode="clip") & 0x7F, values)
    return values


def _require_whole_varints(raw: np.ndarray) -> None:
    if len(raw) and raw[-1] >= 0x80:
        raise RecordError("it ends inside a number")


def _fields(read: Read, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Yield the number, start and stop of each field of a message. In an Example, all are length-delimited."""
    while start < stop:
        head = read(start, min(_MAX_HEADER_BYTES, stop - start))
        if head[0] & 0x87 != _LENGTH_DELIMITED:
            raise RecordError("it holds a protobuf field that TFDS does not write")
        header, size = parse_header(head)
        start += header + size
        if start > stop:
            raise RecordError("it holds a protobuf field that runs past its end")
        yield head[0] >> 3, start - size, start


def _only_field(read: Read, start: int, stop: int) -> tuple[int, int, int] | None:
    field = next(_fields(read, start, stop), None)
    if field is not None and field[2] != stop:
        raise RecordError("its values are stored in several pieces")
    return field


def _item_ends(read: Read, start: int, stop: int) -> np.ndarray | range:
    if (repeats := _repeats(read, start, stop)) > 1:
        return range((stop - start) // repeats, stop - start + 1, (stop - start) // repeats)
    return np.fromiter((end - start for _, _, end in _fields(read, start, stop)), np.int64)


def _repeats(read: Read, start: int, stop: int) -> int:
    """Count how often a bytes list repeats one item, as an instruction does. A list of different items gives 1."""
    if not 0 < stop - start <= _MAX_REPEAT_BYTES:
        return 1
    size = next(_fields(read, start, stop))[2] - start
    count, rest = divmod(stop - start, size)
    return count if not rest and read(start, stop - start) == read(start, size) * count else 1
