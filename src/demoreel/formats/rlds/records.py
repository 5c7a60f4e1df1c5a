"""TFRecord framing: a length and its checksum, then the data and its checksum."""

import struct
from collections.abc import Iterator
from contextlib import suppress

import google_crc32c

from demoreel.errors import DamageError, Problem
from demoreel.storage import limits
from demoreel.storage.files import SourceFile

_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")
_PEEK_BYTES = 4096
_CHECK_BLOCK = 1 << 20


class RecordError(DamageError):
    """A record's framing or content is wrong, which the shard's index notes."""


class _CutOffError(RecordError):
    pass


class ShardReader:
    """Reads a shard for one thread. It reads a little ahead, as walking a record takes many tiny steps."""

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
        """The offset and size of each record's data. Raises RecordError where the framing breaks."""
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
                if (masked(crc),) != _FOOTER.unpack(self.read(stop, _FOOTER.size)):
                    text = f"{self._file.path}: record {number} fails its checksum. Copy the file again."
                    yield number, Problem(text, "bad-checksum", file=self._file.path)

    def _record_size(self, offset: int, number: int) -> int:
        header = bytes(self.read(offset, _HEADER.size))
        size, checksum = _HEADER.unpack(header)
        where = f"{self._file.path}: record {number}"
        if checksum != masked(google_crc32c.value(header[:8])):
            if offset == 0 and header.startswith(b"\x1f\x8b"):
                raise RecordError(
                    f"{self._file.path} is compressed, so it cannot be read by offset. Run gunzip on it.", "unsupported"
                )
            raise RecordError(f"{where} has a length that fails its checksum. Copy the file again.", "corrupt-file")
        try:
            limits.require_within(where, "bytes", size, limits.MAX_RECORD_BYTES)
        except DamageError as error:
            raise RecordError(str(error)) from None
        return size


def masked(crc: int) -> int:
    """A CRC-32C as TFRecord stores it."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
