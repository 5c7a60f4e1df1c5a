"""What the headers of a compressed chunk tell without decoding it. Each function raises ValueError for a bad one."""

import struct
from collections.abc import Callable
from typing import Any, NamedTuple

Read = Callable[[int, int], Any]  # offset and size, to bytes
BLOSC_HEADER = struct.Struct("<BBBBIII")
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_ZSTD_REPEAT_BLOCK = 1


class BloscHeader(NamedTuple):
    version: int
    codec_version: int
    flags: int
    item_bytes: int
    size: int
    block_size: int
    stored_size: int


def claimed_size(codec: str, read: Read, stored_size: int) -> int | None:
    """The size of the decoded bytes, if the codec's framing tells it."""
    if codec == "blosc":
        return blosc_header(read, stored_size).size
    if codec == "zstd":
        return _zstd_size(read, stored_size)
    if codec in ("lz4", "gzip"):
        return _number(read, stored_size, 0 if codec == "lz4" else stored_size - 4, 4)
    return None


def blosc_header(read: Read, stored_size: int) -> BloscHeader:
    """Blosc trusts the size in its header, and would read past the end of a chunk that is cut off."""
    if stored_size < BLOSC_HEADER.size:
        raise ValueError("it ends inside its header")
    header = BloscHeader(*BLOSC_HEADER.unpack(read(0, BLOSC_HEADER.size)))
    if header.stored_size != stored_size:
        raise ValueError(f"it has {stored_size:,} of the {header.stored_size:,} bytes that its header gives")
    return header


def _zstd_size(read: Read, stored_size: int) -> int | None:
    """Also walks the frame's blocks, to see that it ends within the chunk. RFC 8878 gives the layout."""
    descriptor = _number(read, stored_size, 4, 1)
    if bytes(read(0, 4)) != _ZSTD_MAGIC:
        raise ValueError("it is not a Zstandard frame")
    is_one_segment = descriptor >> 5 & 1
    at = 6 - is_one_segment + (0, 1, 2, 4)[descriptor & 3]
    width = (is_one_segment, 2, 4, 8)[descriptor >> 6]
    size = _number(read, stored_size, at, width) + (256 if width == 2 else 0) if width else None
    at, block = at + width, 0
    while not block & 1:
        block = _number(read, stored_size, at, 3)
        at += 3 + (1 if block >> 1 & 3 == _ZSTD_REPEAT_BLOCK else block >> 3)
    at += descriptor & 4  # its checksum
    if at != stored_size:
        raise ValueError(f"it has {stored_size:,} bytes, and its frame ends at {at:,}")
    return size


def _number(read: Read, stored_size: int, offset: int, width: int) -> int:
    if not 0 <= offset <= stored_size - width:
        raise ValueError("it ends inside a frame")
    return int.from_bytes(read(offset, width), "little")
