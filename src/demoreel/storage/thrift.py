"""Thrift's compact protocol, in which Parquet writes its page headers and its footer."""

from typing import Any, NamedTuple

from demoreel.storage import limits

TRUE, FALSE, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST, SET, _MAP, STRUCT = range(1, 13)
_LONGEST_NUMBER = 10  # bytes
_LONG_LIST = 15  # from this length on, it follows the list's first byte


class Typed(NamedTuple):
    """A value and its kind. That of a list is a list of these, and that of a struct is a `Struct`."""

    kind: int
    value: Any


Struct = dict[int, Typed]  # by field number


def read_struct(data: bytes) -> tuple[Struct, int]:
    """Return the struct at the start of `data`, and its size.

    Raises IndexError if it goes on past the end, and ValueError if it is none.
    """
    reader = _Reader(data)
    return reader.value(STRUCT, 0), reader.at


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._data, self.at = data, 0

    def value(self, kind: int, depth: int) -> Any:
        if depth > limits.MAX_DEPTH:
            raise ValueError("it is nested too deeply")
        if kind in (I16, I32, I64):
            number = self._unsigned()
            return number >> 1 ^ -(number & 1)
        if kind in (TRUE, FALSE, BYTE, DOUBLE, BINARY):
            return self._take(self._unsigned() if kind == BINARY else 8 if kind == DOUBLE else 1)
        if kind in (LIST, SET):
            count, inner = divmod(self._take(1)[0], 16)
            count = self._unsigned() if count == _LONG_LIST else count
            return [Typed(inner, self.value(inner, depth + 1)) for _ in range(count)]
        if kind != STRUCT:
            raise ValueError(f"Parquet has no values of the kind {kind}")
        fields, number = {}, 0
        while head := self._take(1)[0]:
            step, kind = divmod(head, 16)
            number = number + step if step else self.value(I16, depth)
            fields[number] = Typed(kind, b"" if kind in (TRUE, FALSE) else self.value(kind, depth + 1))
        return fields

    def _take(self, size: int) -> bytes:
        self.at += size
        if self.at > len(self._data):
            raise IndexError("it is cut off")
        return self._data[self.at - size : self.at]

    def _unsigned(self) -> int:
        number = 0
        for place in range(_LONGEST_NUMBER):
            byte = self._take(1)[0]
            number |= (byte & 127) << 7 * place
            if byte < 128:
                return number
        raise ValueError("a number has no end")


def encode(kind: int, value: Any) -> bytes:
    """The inverse of reading. Numbers are not negative, and lists are not empty."""
    if kind in (I16, I32, I64):
        return _unsigned(value << 1)
    if kind in (LIST, SET):
        head = bytes([min(len(value), _LONG_LIST) << 4 | value[0].kind])
        return head + (_unsigned(len(value)) if len(value) >= _LONG_LIST else b"") + b"".join(encode(*v) for v in value)
    if kind == STRUCT:
        return b"".join(bytes([one.kind]) + encode(I16, number) + encode(*one) for number, one in value.items()) + b"\0"
    return _unsigned(len(value)) + value if kind == BINARY else value


def _unsigned(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _unsigned(number >> 7)
