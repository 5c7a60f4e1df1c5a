"""Walk a pickle's opcodes without running them: check every length it claims, and step over its large payloads."""

import pickle
import pickletools
import struct
from collections.abc import Callable
from typing import NamedTuple

from demoreel.storage import limits

SKIPPED_PAST_BYTES = 1024
_BLOCK = 4096
_LONGEST_HEAD = 9  # an opcode and an 8-byte length
_MAX_LINE_BYTES = 1 << 16

_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
# Extension codes reach a global without naming it, so they are left out.
_ARGUMENTS = {ord(op.code): op.arg.n if op.arg else 0 for op in pickletools.opcodes if not op.name.startswith("EXT")}
_STOP, _FRAME, _LONG_BINPUT, _PUT = pickle.STOP + pickle.FRAME + pickle.LONG_BINPUT + pickle.PUT
_TWO_LINES = pickle.GLOBAL + pickle.INST
_RAW_BYTES = pickle.BINBYTES + pickle.BINBYTES8 + pickle.BYTEARRAY8
_PLAIN_SIZES = {
    code: 1 + size for code, size in _ARGUMENTS.items() if size >= 0 and code not in (_STOP, _FRAME, _LONG_BINPUT)
}


class Bytes(NamedTuple):
    """Something to read from by offset."""

    where: str
    size: int
    read: Callable[[int, int], bytes | bytearray]


class Skimmer:
    """Copies one pickle, with the persistent id `(offset, size)` in place of each large run of raw bytes."""

    def __init__(self, source: Bytes, start: int) -> None:
        self._source = source
        self._copy = bytearray()
        self._next = start  # the offset in the source of the byte after the copy's last

    def skim(self) -> tuple[bytearray, int]:
        """The copy, and the offset just past the pickle's end. Raises EOFError if it has no end."""
        copy, at = self._copy, 0
        while True:
            if at + _LONGEST_HEAD > len(copy):
                self._extend(at + 1, at + _LONGEST_HEAD)
            if size := _PLAIN_SIZES.get(copy[at]):
                at += size
            elif copy[at] == _STOP:
                return copy[: at + 1], self._offset(at + 1)
            else:
                at = self._step_over(at)

    def _step_over(self, at: int) -> int:
        code = self._copy[at]
        if code not in _ARGUMENTS:
            raise ValueError(f"byte {self._offset(at):,} is no accepted opcode")
        if code == _FRAME:  # optional, and its length would be wrong once a payload is cut out
            self._extend(at + _LONGEST_HEAD)
            del self._copy[at : at + _LONGEST_HEAD]
            return at
        if code == _LONG_BINPUT:
            self._check_memo(int.from_bytes(self._copy[at + 1 : at + 5], "little"), at)
            return at + 5
        if _ARGUMENTS[code] in _LENGTH_BYTES:
            return self._step_over_payload(at, at + 1 + _LENGTH_BYTES[_ARGUMENTS[code]])
        end = self._line_end(self._line_end(at) if code in _TWO_LINES else at)
        if code == _PUT:
            self._check_memo(int(self._copy[at + 1 : end]), at)
        return end

    def _step_over_payload(self, at: int, start: int) -> int:
        size, offset = int.from_bytes(self._copy[at + 1 : start], "little"), self._offset(start)
        if offset + size > self._source.size:
            raise EOFError
        if size <= SKIPPED_PAST_BYTES or self._copy[at] not in _RAW_BYTES:
            limits.require_within(self._source.where, "bytes in one value", size, limits.MAX_RECORD_BYTES)
            return start + size
        numbers = b"".join(pickle.LONG1 + struct.pack("<Bq", 8, number) for number in (offset, size))
        self._copy[at : start + size] = reference = numbers + pickle.TUPLE2 + pickle.BINPERSID
        self._next = max(self._next, offset + size)
        return at + len(reference)

    def _line_end(self, at: int) -> int:
        while (end := self._copy.find(b"\n", at)) < 0:
            limits.require_within(self._source.where, "bytes in one line", len(self._copy) - at, _MAX_LINE_BYTES)
            self._extend(len(self._copy) + 1)
        return end + 1

    def _check_memo(self, index: int, at: int) -> None:
        """The unpickler allocates a table as long as the highest index, and a real one is below the opcode count."""
        limits.require_within(self._source.where, "earlier values", index, at)

    def _offset(self, at: int) -> int:
        return self._next - (len(self._copy) - at)

    def _extend(self, needed: int, wanted: int = 0) -> None:
        if (lacking := max(needed, wanted) - len(self._copy)) > 0:
            size = min(lacking + _BLOCK, self._source.size - self._next)
            if size > 0:
                self._copy += self._source.read(self._next, size)
                self._next += size
        if len(self._copy) < needed:
            raise EOFError
