"""Read the plainest groups and arrays from their headers, which is many times faster than having HDF5 open each.

A file often has thousands of arrays whose headers differ only in a few numbers, such as the address of their bytes.
Once HDF5 has opened one of them, its header becomes a `Pattern`, and the others are read by matching that.

Only the version 1 headers and symbol tables that h5py writes by default are parsed. Anything else, and anything that
looks amiss, is left to HDF5.
"""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from demoreel.errors import DamageError
from demoreel.storage.files import SourceFile

_HEADER = struct.Struct("<BxH4xI4x")  # version, messages, and the size of the first block of them
_MESSAGE = struct.Struct("<HHB3x")  # kind, size, flags
_TWO_NUMBERS = struct.Struct("<QQ")
_HEAP = struct.Struct("<5s3xQ8xQ")  # signature and version, the size of the names, their address
_TREE = struct.Struct("<5sBH16x")  # signature and kind, level, children; then keys and children in turn
_NODE = struct.Struct("<5sxH")  # signature and version, symbols
_SYMBOL = struct.Struct("<QQI20x")  # where its name is, its header's address, its kind
_ATTRIBUTE_NAME = struct.Struct("<BxH4x")  # version, the size of the name that follows
# A text of variable length is a reference into a global heap, which neighbouring texts share.
_TEXT_REFERENCE = struct.Struct("<IQI")  # its length, the heap's address, its number there
_GLOBAL_HEAP = struct.Struct("<5s3xQ")  # signature and version, and the heap's size
_HEAP_ITEM = struct.Struct("<H6xQ")  # number and size, before bytes that are padded to a multiple of 8
_NOTHING, _SPACE, _TYPE, _OLD_FILL, _FILL, _LAYOUT, _FILTERS = 0, 1, 3, 4, 5, 8, 11  # kinds of message
_ATTRIBUTE, _MORE, _SYMBOLS, _TIME = 12, 16, 17, 18
_OF_GROUPS = {_NOTHING, _ATTRIBUTE, _MORE, _SYMBOLS, _TIME}
_OF_ARRAYS = {_NOTHING, _SPACE, _TYPE, _OLD_FILL, _FILL, _LAYOUT, _FILTERS, _ATTRIBUTE, _TIME}
_SHARED, _SOFT_LINK, _CONTIGUOUS, _CHUNKED = 2, 2, b"\3\1", b"\3\2"
_MOST_BYTES = 16 << 20
_PEEK_BYTES, _AHEAD_BYTES = 512, 8192
_UNREADABLE = (DamageError, ValueError, struct.error)


class Group(NamedTuple):
    members: list[tuple[bytes, int]]  # names, in order, and the addresses of their headers
    attributes: list[bytes]


class Pattern(NamedTuple):
    """The header of an array, with blanks for the numbers in which two arrays of one form differ."""

    parts: struct.Struct  # fixed bytes in turn with the blanks
    fixed: tuple[Any, ...]
    is_chunked: bool

    def match(self, header: bytearray) -> tuple[int, int, bytes] | None:
        """Match a header against the result of `Headers.pattern`, and return None if it differs.

        The result is the array's rows, and then the address and size of its bytes, or its tree and chunk shape.
        """
        if len(header) < self.parts.size:
            return None
        parts = self.parts.unpack_from(header)
        rows, most_rows, address, extent = parts[1:8:2]
        if self.is_chunked and int.from_bytes(extent[:4], "little") > most_rows:  # which HDF5 refuses
            return None
        return (rows, address, extent) if parts[::2] == self.fixed and 0 < rows <= most_rows else None

    def match_address(self, header: bytearray) -> int | None:
        """Match a header against the result of `Headers.fixed_pattern`, and return the address of the array's bytes."""
        parts = self.parts.unpack_from(header) if len(header) >= self.parts.size else ()
        return parts[1] if parts[::2] == self.fixed else None


def addresses_are_offsets(file_id: Any) -> bool:
    """Whether the addresses in a file that h5py has open are offsets of 8 bytes, as `Headers` takes them to be."""
    creation = file_id.get_create_plist()
    return not creation.get_userblock() and creation.get_sizes() == (8, 8)


class Headers:
    """A parser of one file's headers. Its methods return None for whatever HDF5 has to read."""

    def __init__(self, file: SourceFile) -> None:
        self._opened, self._size = file.open(), file.size
        self._start, self._block = 0, bytearray()  # read ahead, as a group's parts mostly lie together
        self._heap_address, self._heap = -1, dict[int, bytes]()  # the global heap that was read last

    def read(self, address: int) -> bytearray:
        """Like `peek`, but without reading ahead, for headers that lie far apart."""
        return self._opened.read(address, min(_PEEK_BYTES, self._size - address))

    def peek(self, address: int) -> bytearray:
        """Read enough bytes from `address` to hold a usual header, or none if that is outside the file."""
        at = address - self._start
        if not 0 <= at <= len(self._block) - _PEEK_BYTES:
            size = min(_AHEAD_BYTES, self._size - address)
            self._start, at, self._block = address, 0, self._opened.read(address, size) if size > 0 else bytearray()
        return self._block[at : at + _PEEK_BYTES]

    def group(self, address: int, header: bytearray) -> Group | None:
        """Parse a group. The result is None for any other object, and for a group with a link that is not hard."""
        try:
            messages = self._messages(address, header, _OF_GROUPS)
            ((tree, heap),) = [_TWO_NUMBERS.unpack(body) for kind, _, body in messages if kind == _SYMBOLS]
            attributes = [_attribute_name(body) for kind, _, body in messages if kind == _ATTRIBUTE]
            return Group(self._members(tree, heap), attributes)
        except _UNREADABLE:
            return None

    def pattern(self, address: int, header: bytearray) -> Pattern | None:
        """Make the pattern of all arrays that are like this one in all but their number of rows and their place."""
        try:
            messages = self._messages(address, header, _OF_ARRAYS)
            ((space_at, space),) = [(at, body) for kind, at, body in messages if kind == _SPACE]
            ((layout_at, layout),) = [(at, body) for kind, at, body in messages if kind == _LAYOUT]
            version, rank, has_limits = space[:3]
        except _UNREADABLE:
            return None
        if (version, has_limits) != (1, 1) or not 8 < 8 + 16 * rank <= len(space):
            return None
        is_chunked = layout[:3] == _CHUNKED + bytes([rank % 255 + 1])  # an element's size counts as a dimension
        skipped, extent = (3, 4 * rank) if is_chunked else (2, 8)
        if not (is_chunked or layout[:2] == _CONTIGUOUS) or len(layout) < skipped + 8 + extent or layout_at < space_at:
            return None
        numbers = [(space_at + 8, "Q"), (space_at + 8 + 8 * rank, "Q")]
        numbers += [(layout_at + skipped, "Q"), (layout_at + skipped + 8, f"{extent}s")]
        return _with_blanks(header, messages, numbers, is_chunked)

    def fixed_pattern(self, address: int, header: bytearray) -> Pattern | None:
        """Make the pattern of all contiguous arrays that are like this one in all but their place."""
        try:
            messages = self._messages(address, header, _OF_ARRAYS)
            ((layout_at, layout),) = [(at, body) for kind, at, body in messages if kind == _LAYOUT]
        except _UNREADABLE:
            return None
        if layout[:2] != _CONTIGUOUS or len(layout) < 2 + _TWO_NUMBERS.size:
            return None
        return _with_blanks(header, messages, [(layout_at + 2, "Q")], False)

    def text(self, address: int, size: int) -> bytes | None:
        """Read the one text of variable length that the `size` bytes at `address` refer to."""
        try:
            length, heap, number = _TEXT_REFERENCE.unpack(self._read(address, size))
            if heap != self._heap_address:
                self._heap_address, self._heap = heap, self._global_heap(heap)
        except _UNREADABLE:
            return None
        text = self._heap.get(number)
        return text if text is not None and len(text) == length and b"\0" not in text else None

    def chunks(self, tree: int, rank: int) -> list[tuple[int, ...]] | None:
        """List each chunk's size, its skipped filters, its first place on each axis, a zero, and its address."""
        found: list[tuple[int, ...]] = []
        try:
            for chunk in self._tree(tree, b"TREE\1", f"<II{rank + 2}Q"):
                if chunk[-2] or (found and chunk[2:-1] <= found[-1][2:-1]):
                    return None
                found.append(chunk)
        except _UNREADABLE:
            return None
        return found

    def _read(self, address: int, size: int) -> bytearray:
        if size > _MOST_BYTES or address + size > self._size:
            raise ValueError("outside the file")
        return self._opened.read(address, size)

    def _part(self, address: int, peeked: bytearray, start: int, size: int) -> bytearray:
        return peeked[start : start + size] if start + size <= len(peeked) else self._read(address + start, size)

    def _messages(self, address: int, header: bytearray, kinds: set[int]) -> list[tuple[int, int, bytearray]]:
        """List the kind of each message, where its body lies from the header's start, and that body."""
        version, count, size = _HEADER.unpack_from(header)
        if version != 1:
            raise ValueError("a later header")
        messages: list[tuple[int, int, bytearray]] = []
        blocks = [self._part(address, header, _HEADER.size, size)]
        for block in blocks:
            at = 0
            while at < len(block):
                kind, size, flags = _MESSAGE.unpack_from(block, at)
                start, at = at + _MESSAGE.size, at + _MESSAGE.size + size
                if kind not in kinds or flags & _SHARED or at > len(block) or len(messages) == count:
                    raise ValueError("another message")
                messages.append((kind, _HEADER.size + start, block[start:at]))
                if kind == _MORE:
                    blocks.append(self._read(*_TWO_NUMBERS.unpack(block[start:at])))
                    if sum(map(len, blocks)) > _MOST_BYTES:
                        raise ValueError("too many messages")
        return messages

    def _members(self, tree: int, heap: int) -> list[tuple[bytes, int]]:
        start = self.peek(heap)
        signature, size, address = _HEAP.unpack_from(start)
        if signature != b"HEAP\0":
            raise ValueError("no heap")
        names = bytes(self._part(heap, start, address - heap, size) if address > heap else self._read(address, size))
        members: list[tuple[bytes, int]] = []
        for _, child in self._tree(tree, b"TREE\0", "<QQ"):
            node = self.peek(child)
            signature, count = _NODE.unpack_from(node)
            if signature != b"SNOD\1" or not count:
                raise ValueError("no symbols")
            for at, address, kind in _SYMBOL.iter_unpack(self._part(child, node, _NODE.size, count * _SYMBOL.size)):
                name = names[at : names.index(0, min(at, len(names)))]
                if kind >= _SOFT_LINK or name <= (members[-1][0] if members else b"") or b"/" in name:
                    raise ValueError("another symbol")
                members.append((name, address))
        return members

    def _global_heap(self, address: int) -> dict[int, bytes]:
        signature, size = _GLOBAL_HEAP.unpack(self._read(address, _GLOBAL_HEAP.size))
        if signature != b"GCOL\1":
            raise ValueError("no heap")
        heap, at, items = bytes(self._read(address, size)), _GLOBAL_HEAP.size, {}
        while (start := at + _HEAP_ITEM.size) <= size:
            number, length = _HEAP_ITEM.unpack_from(heap, at)
            if not number:  # the free space
                break
            items[number], at = heap[start : start + length], start + (length + 7) // 8 * 8
        return items

    def _tree(
        self, address: int, kind: bytes, entry: str, wanted_level: int | None = None
    ) -> Iterator[tuple[int, ...]]:
        """Yield the keys and children of the lowest level. Callers stop where keys fail to rise, which ends a cycle."""
        start = self.peek(address)
        signature, level, count = _TREE.unpack_from(start)
        if signature != kind or wanted_level not in (None, level) or not count:
            raise ValueError("no tree")
        for found in struct.iter_unpack(entry, self._part(address, start, _TREE.size, count * struct.calcsize(entry))):
            yield from self._tree(found[-1], kind, entry, level - 1) if level else (found,)


def _with_blanks(
    header: bytearray, messages: list[tuple[int, int, bytearray]], blanks: list[tuple[int, str]], is_chunked: bool
) -> Pattern | None:
    """Make a pattern with `blanks`, which ascend and are each a position and a struct code, and one for any time."""
    end = _HEADER.size + _HEADER.unpack_from(header)[2]
    if end > len(header):
        return None
    times = [(at + 4, "I") for kind, at, body in messages if kind == _TIME and at > blanks[-1][0] and len(body) == 8]
    codes, stop = "<", 0
    for at, code in blanks + times:
        codes, stop = f"{codes}{at - stop}s{code}", at + struct.calcsize(f"<{code}")
    parts = struct.Struct(f"{codes}{end - stop}s")
    return Pattern(parts, parts.unpack_from(header)[::2], is_chunked)


def _attribute_name(body: bytearray) -> bytes:
    version, size = _ATTRIBUTE_NAME.unpack_from(body)
    if version not in (1, 2, 3):
        raise ValueError("a later attribute")
    start = _ATTRIBUTE_NAME.size + (version == 3)  # which has a byte for its encoding
    name = bytes(body[start : start + size])
    if name.index(0) != size - 1:
        raise ValueError("a name of another size")
    return name[:-1]
