"""The messages of an MCAP file."""

import zlib
from collections.abc import Iterator

from demoreel.dataset.field import as_text
from demoreel.formats.ros.records import Channel, Message, Region

MAGIC = b"\x89MCAP0\r\n"
_FOOTER, _SCHEMA, _CHANNEL, _MESSAGE, _CHUNK = range(2, 7)
_RECORD_HEAD = 9
_MESSAGE_HEAD = 22  # channel, sequence number, the time of receipt and that of publishing


def messages(file: Region) -> Iterator[Message]:
    known = _Known()
    for kind, start, size in _records(file, len(MAGIC)):
        if kind == _FOOTER:
            if file.read(start + size, len(MAGIC)) != MAGIC:
                raise ValueError("its footer is malformed")
            return
        if kind == _CHUNK:
            chunk = _chunk(file, start)
            for record in _records(chunk, 0):
                yield from known.take(chunk, *record)
        else:
            yield from known.take(file, kind, start, size)
    raise EOFError


def _records(region: Region, start: int) -> Iterator[tuple[int, int, int]]:
    """The kind of each, and the start and size of its content."""
    while start < region.size:
        size, kind = divmod(region.number(start, _RECORD_HEAD), 256)
        if not kind:
            raise ValueError("it has zeros in place of a record")
        yield kind, start + _RECORD_HEAD, size
        start += _RECORD_HEAD + size
    if start > region.size:
        raise EOFError


def _chunk(file: Region, start: int) -> Region:
    unpacked_size, checksum = file.number(start + 16, 8), file.number(start + 24, 4)
    (compression,), start = _texts(file, start + 28, 1)
    chunk = file.chunk(start + 8, file.number(start, 8), compression, unpacked_size)
    if checksum and chunk.size == unpacked_size and zlib.crc32(chunk.read(0, chunk.size)) != checksum:
        raise ValueError("a chunk does not match its checksum")
    return chunk


def _texts(region: Region, start: int, count: int) -> tuple[list[str], int]:
    """Strings that follow each other, and where they end."""
    texts = []
    for _ in range(count):
        size = region.number(start, 4)
        texts.append(as_text(region.read(start + 4, size)))
        start += 4 + size
    return texts, start


class _Known:
    """The schemas and channels so far."""

    def __init__(self) -> None:
        self._schemas: dict[int, list[str]] = {}
        self._channels: dict[int, Channel] = {}

    def take(self, region: Region, kind: int, start: int, size: int) -> Iterator[Message]:
        if kind == _MESSAGE:
            head = region.read(start, _MESSAGE_HEAD)
            channel, time = self._channels.get(int.from_bytes(head[:2], "little")), int.from_bytes(head[6:14], "little")
            yield region.message(channel, time, start + _MESSAGE_HEAD, size - _MESSAGE_HEAD)
        elif kind == _SCHEMA:
            self._schemas[region.number(start, 2)] = _texts(region, start + 2, 3)[0]
        elif kind == _CHANNEL:
            type_name, _, definition = self._schemas.get(region.number(start + 2, 2), ("", "", ""))
            (topic, encoding), _ = _texts(region, start + 4, 2)
            self._channels[region.number(start, 2)] = Channel(topic, type_name, encoding, definition)
