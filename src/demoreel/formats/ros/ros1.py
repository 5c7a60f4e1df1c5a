"""The messages of a ROS 1 bag, version 2.0."""

from collections.abc import Iterator
from typing import NamedTuple

from demoreel.dataset.field import as_text
from demoreel.formats.ros.records import Channel, Message, Region

MAGIC = b"#ROSBAG V2.0\n"
_MESSAGE, _INDEX, _CHUNK, _CHUNK_INFO, _CONNECTION = 2, 4, 5, 6, 7


class _Fields(dict[bytes, bytes]):
    """A record's header."""

    @classmethod
    def of(cls, view: memoryview) -> "_Fields":
        fields, data, start = cls(), bytes(view), 0
        while start < len(data):
            stop = start + 4 + int.from_bytes(data[start : start + 4], "little")
            if stop > len(data):
                raise ValueError("a record's header is malformed")
            name, _, value = data[start + 4 : stop].partition(b"=")
            fields[name], start = value, stop
        return fields

    def __missing__(self, name: bytes) -> bytes:
        raise ValueError(f"a record has no {name.decode()!r}")

    def number(self, name: bytes) -> int:
        return int.from_bytes(self[name], "little")


class _Record(NamedTuple):
    kind: int
    fields: _Fields
    start: int
    size: int


def messages(file: Region) -> Iterator[Message]:
    channels: dict[int, Channel] = {}
    records = _records(file, len(MAGIC))
    if (header := next(records, None)) is None:
        raise EOFError
    if header.fields.get(b"encryptor"):
        raise ValueError("it is encrypted, and `rosbag decrypt` undoes that")
    chunks = chunks_listed = 0
    for record in records:
        if record.kind == _CHUNK:
            compression, size = as_text(record.fields[b"compression"]), record.fields.number(b"size")
            chunk = file.chunk(record.start, record.size, compression, size)
            for inner in _records(chunk, 0):
                yield from _take(chunk, inner, channels)
        else:  # the records of a chunk that was never closed lie outside it
            yield from _take(file, record, channels)
        chunks += record.kind == _CHUNK
        chunks_listed += record.kind == _CHUNK_INFO
    if not header.fields.number(b"index_pos") or min(chunks, chunks_listed) < header.fields.number(b"chunk_count"):
        raise EOFError


def _records(region: Region, start: int) -> Iterator[_Record]:
    while start < region.size:
        header_size = region.number(start, 4)
        header = region.read(start + 4, header_size + 4)
        fields, size = _Fields.of(header[:-4]), int.from_bytes(header[-4:], "little")
        yield _Record(fields.number(b"op"), fields, start + header_size + 8, size)
        start += header_size + 8 + size
    if start > region.size:
        raise EOFError


def _take(region: Region, record: _Record, channels: dict[int, Channel]) -> Iterator[Message]:
    kind, fields, start, size = record
    if kind == _MESSAGE:
        nanoseconds, seconds = divmod(fields.number(b"time"), 1 << 32)
        yield region.message(channels.get(fields.number(b"conn")), seconds * 10**9 + nanoseconds, start, size)
    elif kind == _CONNECTION:
        about = _Fields.of(region.read(start, size))
        topic, type_name, definition = map(as_text, (fields[b"topic"], about[b"type"], about[b"message_definition"]))
        channels[fields.number(b"conn")] = Channel(topic, type_name, "ros1", definition)
    elif kind not in (_INDEX, _CHUNK_INFO):
        raise ValueError(f"a record is of the unknown kind {kind}")
