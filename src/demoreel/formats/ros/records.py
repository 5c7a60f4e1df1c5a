"""What the three containers share. They raise EOFError where a file is cut off, and ValueError if it is corrupt.

They are read front to back, without their indexes, which an interrupted recording lacks.
"""

import bz2
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from demoreel.errors import needing_extra
from demoreel.storage import limits

NOWHERE = -1
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_BLOCK_BYTES = 1 << 20


class Channel(NamedTuple):
    topic: str
    type: str
    encoding: str  # of the messages: "ros1", "cdr", or one that is not read
    definition: str  # "" if the bag has none


class Message(NamedTuple):
    channel: Channel
    time: int  # when the recorder received it, in nanoseconds
    data: memoryview
    offset: int = NOWHERE  # of `data` in the file, if it lies there as it is
    row: int = NOWHERE  # in SQLite's table of messages


class Region(NamedTuple):
    """A file, or a chunk of one in memory."""

    fetch: Callable[[int, int], Any]
    size: int
    offset: int = 0  # in the file

    @classmethod
    def of(cls, data: bytes | bytearray | memoryview, offset: int = NOWHERE) -> "Region":
        view = memoryview(data)
        return cls(lambda start, size: view[start : start + size], len(view), offset)

    def read(self, start: int, size: int) -> memoryview:
        if start + size > self.size:
            raise EOFError
        _require_modest(size)
        return memoryview(self.fetch(start, size))

    def number(self, start: int, size: int) -> int:
        return int.from_bytes(self.read(start, size), "little")

    def message(self, channel: Channel | None, time: int, start: int, size: int) -> Message:
        if channel is None or size < 0 or time >= 1 << 62:
            raise ValueError("a message has no topic or an impossible time")
        return Message(channel, time, self.read(start, size), NOWHERE if self.offset < 0 else self.offset + start)

    def chunk(self, start: int, size: int, compression: str, unpacked_size: int) -> "Region":
        """A chunk's records. Of one that is cut off, as many as are there."""
        _require_modest(unpacked_size)
        stored = self.read(start, min(size, max(0, self.size - start)))
        if compression in ("", "none"):
            inner = Region.of(stored, self.offset + start)
        else:
            inner = Region.of(unpacked(stored, compression, unpacked_size + 1))
        if len(stored) == size and inner.size != unpacked_size:
            raise ValueError(f"a chunk holds {inner.size:,} bytes and declares {unpacked_size:,}")
        return inner


def unpacked(data: memoryview, compression: str, most: int) -> bytes:
    """Up to about `most` bytes of what `data` stands for."""
    if compression == "zstd":
        return b"".join(zstd_blocks(data, most))
    if compression == "bz2":
        decompressor = bz2.BZ2Decompressor()
    elif compression == "lz4":
        with needing_extra("ros", "A bag that is compressed with lz4"):
            import lz4.frame
        decompressor = lz4.frame.LZ4FrameDecompressor()
    else:
        raise ValueError(f"a chunk has the unknown compression {compression[:20]!r}")
    try:
        return decompressor.decompress(bytes(data), most)
    except (OSError, RuntimeError) as error:
        raise ValueError(f"a chunk does not unpack ({error})") from None


def zstd_blocks(source: Any, most: int) -> Iterator[bytes]:
    """`source` is bytes or a file."""
    with needing_extra("ros", "A bag that is compressed with zstd"):
        import zstandard

    reader = zstandard.ZstdDecompressor().stream_reader(source, read_across_frames=True)
    try:
        while block := reader.read(_BLOCK_BYTES):
            if (most := most - len(block)) < 0:
                raise ValueError("it unpacks to more than it can hold")
            yield block
    except zstandard.ZstdError as error:
        raise ValueError(f"it does not unpack ({error})") from None


def _require_modest(size: int) -> None:
    if not 0 <= size <= limits.MAX_RECORD_BYTES:
        raise ValueError(f"a record claims {size:,} bytes, and the limit is {limits.MAX_RECORD_BYTES:,}")
