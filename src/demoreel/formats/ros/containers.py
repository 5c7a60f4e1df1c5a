"""Read the messages of a ROS 1 bag, an MCAP file or a ROS 2 bag's SQLite file. The first bytes tell which it is.

Files are read front to back, without their indexes, which an interrupted recording lacks. The parsers raise EOFError
where a file is cut off and ValueError if it is corrupt, and `explaining_damage` makes a DataError of either.
"""

import bz2
import os
import shutil
import sqlite3
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from demoreel.dataset.field import as_text
from demoreel.errors import DamageError, needing_extra
from demoreel.formats.ros import LOG_SUFFIX
from demoreel.storage import limits
from demoreel.storage.file_errors import naming_os_errors
from demoreel.storage.files import SourceFile
from demoreel.storage.locations import Location, as_path
from demoreel.storage.open_files import OpenFile

NOWHERE = -1
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_BLOCK_BYTES = 1 << 20
_ROS1_MAGIC = b"#ROSBAG V2.0\n"
_ROS1_MESSAGE, _ROS1_INDEX, _ROS1_CHUNK, _ROS1_CHUNK_INFO, _ROS1_CONNECTION = 2, 4, 5, 6, 7
_MCAP_MAGIC = b"\x89MCAP0\r\n"
_MCAP_FOOTER, _MCAP_SCHEMA, _MCAP_CHANNEL, _MCAP_MESSAGE, _MCAP_CHUNK = range(2, 7)
_MCAP_METADATA = 12
_MCAP_RECORD_HEAD = 9
_MCAP_MESSAGE_HEAD = struct.Struct("<HIQ8x")  # channel, sequence number, the time of receipt and that of publishing
_SQLITE_MAGIC = b"SQLite format 3\0"
_KINDS = {_ROS1_MAGIC: "ROS 1", _MCAP_MAGIC: "MCAP", _SQLITE_MAGIC: "ROS 2 SQLite", _ZSTD_MAGIC: "zstd"}


class Channel(NamedTuple):
    topic: str
    type: str
    encoding: str  # of the messages: "ros1", "cdr", "protobuf", "json", or one that is not read
    definition: str  # "" if the bag has none


class Message(NamedTuple):
    channel: Channel
    time: int  # when the recorder received it, in nanoseconds
    data: memoryview
    offset: int = NOWHERE  # of `data` in the file, if it lies there as it is
    row: int = NOWHERE  # in SQLite's table of messages
    sequence: int = 0  # MCAP's count of a channel's messages, if the writer keeps one


Metadata = dict[str, dict[str, str]]  # MCAP's records of that name, each by its own name


class _Region(NamedTuple):
    """A file, or a chunk of one in memory."""

    fetch: Callable[[int, int], Any]
    size: int
    offset: int = 0  # in the file

    @classmethod
    def of(cls, data: bytes | bytearray | memoryview, offset: int = NOWHERE) -> "_Region":
        view = memoryview(data)
        return cls(lambda start, size: view[start : start + size], len(view), offset)

    def read(self, start: int, size: int) -> memoryview:
        if start + size > self.size:
            raise EOFError
        _require_modest(size)
        return memoryview(self.fetch(start, size))

    def number(self, start: int, size: int) -> int:
        return int.from_bytes(self.read(start, size), "little")

    def message(self, channel: Channel | None, time: int, start: int, size: int, sequence: int = 0) -> Message:
        if channel is None or size < 0 or time >= 1 << 62:
            raise ValueError("a message has no topic or an impossible time")
        offset = NOWHERE if self.offset < 0 else self.offset + start
        return Message(channel, time, self.read(start, size), offset, NOWHERE, sequence)

    def chunk(self, start: int, size: int, compression: str, unpacked_size: int) -> "_Region":
        """Return the records of a chunk. If it is cut off, they are as many as are there."""
        _require_modest(unpacked_size)
        stored = self.read(start, min(size, max(0, self.size - start)))
        if compression in ("", "none"):
            inner = _Region.of(stored, self.offset + start)
        else:
            inner = _Region.of(_unpack(stored, compression, unpacked_size + 1))
        if len(stored) == size and inner.size != unpacked_size:
            raise ValueError(f"a chunk holds {inner.size:,} bytes and declares {unpacked_size:,}")
        return inner


def kind_of(file: SourceFile) -> str:
    file.require_content()
    with explaining_damage(file):
        return _KINDS[_magic(_Region(file.open().read, file.size))]


def messages(file: SourceFile, metadata: Metadata) -> Iterator[Message]:
    """Yield the messages in the order stored, and add to `metadata`.

    Where the file is damaged, an error follows the last message that is whole.
    """
    file.require_content()
    with explaining_damage(file), naming_os_errors(file.path):
        for message in _stored_messages(as_path(file.path), _Region(file.open().read, file.size), metadata, False):
            # ROS 2 can compress each message. No CDR starts like that.
            if message.channel.encoding == "cdr" and message.data[:4] == _ZSTD_MAGIC:
                data = _unpack(message.data, "zstd", limits.MAX_STEP_BYTES)
                message = Message(message.channel, message.time, memoryview(data))
            yield message


@contextmanager
def explaining_damage(file: SourceFile) -> Iterator[None]:
    try:
        yield
    except EOFError:
        text = (
            f"{file.path} is cut off, as an interrupted recording or copy leaves it. Copy it again, if there is more."
        )
        raise DamageError(text, "cut-off-file", file=file.path, size=file.size) from None
    except ValueError as error:
        text = f"{file.path} is not a sound bag: {error}. Copy it again."
        raise DamageError(text, "corrupt-file", file=file.path) from None


def _magic(file: _Region) -> bytes:
    head = bytes(file.read(0, min(file.size, len(_SQLITE_MAGIC))))
    for magic in _KINDS:
        if head.startswith(magic):
            return magic
        if magic.startswith(head):
            raise EOFError
    raise ValueError("it does not start as a ROS 1 bag of version 2.0, an MCAP file or an SQLite file does")


def _stored_messages(path: Location, file: _Region, metadata: Metadata, is_own_copy: bool) -> Iterator[Message]:
    magic = _magic(file)
    if magic == _SQLITE_MAGIC:
        return _from_database(path, file, is_own_copy)
    if magic != _ZSTD_MAGIC:
        return _ros1_messages(file) if magic == _ROS1_MAGIC else _mcap_messages(file, metadata)
    if is_own_copy:
        raise ValueError("it is compressed twice")
    return _from_zstd(path, file.size, metadata)


def _from_zstd(path: Location, size: int, metadata: Metadata) -> Iterator[Message]:
    with _scratch_file() as copy:
        with path.open("rb") as source, copy.open("wb") as out:
            out.writelines(_zstd_blocks(source, max(size * limits.MAX_EXPANSION, limits.MAX_STEP_BYTES)))
        unpacked = _Region(OpenFile(str(copy)).read, copy.stat().st_size)
        yield from map(_without_place, _stored_messages(copy, unpacked, metadata, True))


def _without_place(message: Message) -> Message:
    return message._replace(offset=NOWHERE, row=NOWHERE)


def _unpack(data: memoryview, compression: str, most: int) -> bytes:
    """Decompress `data`, up to about `most` bytes."""
    if compression == "zstd":
        return b"".join(_zstd_blocks(data, most))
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


def _zstd_blocks(source: Any, most: int) -> Iterator[bytes]:
    """Decompress `source`, which is bytes or a file, a block at a time."""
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


class _Ros1Fields(dict[bytes, bytes]):
    """A record's header."""

    @classmethod
    def of(cls, view: memoryview) -> "_Ros1Fields":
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


def _ros1_messages(file: _Region) -> Iterator[Message]:
    channels: dict[int, Channel] = {}
    records = _ros1_records(file, len(_ROS1_MAGIC))
    if (first := next(records, None)) is None:
        raise EOFError
    if (header := first[1]).get(b"encryptor"):
        raise ValueError("it is encrypted, and `rosbag decrypt` undoes that")
    chunks = chunks_listed = 0
    for outer in records:
        kind, fields, start, size = outer
        chunks += kind == _ROS1_CHUNK
        chunks_listed += kind == _ROS1_CHUNK_INFO
        region = file  # the records of a chunk that was never closed lie outside it
        if kind == _ROS1_CHUNK:
            region = file.chunk(start, size, as_text(fields[b"compression"]), fields.number(b"size"))
        for kind, fields, start, size in [outer] if region is file else _ros1_records(region, 0):
            if kind == _ROS1_MESSAGE:
                nanoseconds, seconds = divmod(fields.number(b"time"), 1 << 32)
                yield region.message(channels.get(fields.number(b"conn")), seconds * 10**9 + nanoseconds, start, size)
            elif kind == _ROS1_CONNECTION:
                about = _Ros1Fields.of(region.read(start, size))
                topic, name, definition = map(as_text, (fields[b"topic"], about[b"type"], about[b"message_definition"]))
                channels[fields.number(b"conn")] = Channel(topic, name, "ros1", definition)
            elif kind not in (_ROS1_INDEX, _ROS1_CHUNK_INFO):
                raise ValueError(f"a record is of the unknown kind {kind}")
    if not header.number(b"index_pos") or min(chunks, chunks_listed) < header.number(b"chunk_count"):
        raise EOFError


def _ros1_records(region: _Region, start: int) -> Iterator[tuple[int, _Ros1Fields, int, int]]:
    """Yield the kind and the header of each record, and the start and size of its content."""
    while start < region.size:
        header_size = region.number(start, 4)
        header = region.read(start + 4, header_size + 4)
        fields, size = _Ros1Fields.of(header[:-4]), int.from_bytes(header[-4:], "little")
        yield fields.number(b"op"), fields, start + header_size + 8, size
        start += header_size + 8 + size
    if start > region.size:
        raise EOFError


def _mcap_messages(file: _Region, metadata: Metadata) -> Iterator[Message]:
    schemas: dict[int, list[str]] = {}
    channels: dict[int, Channel] = {}
    for outer in _mcap_records(file, len(_MCAP_MAGIC)):
        kind, start, size = outer
        if kind == _MCAP_FOOTER:
            if file.read(start + size, len(_MCAP_MAGIC)) != _MCAP_MAGIC:
                raise ValueError("its footer is malformed")
            return
        region = _mcap_chunk(file, start) if kind == _MCAP_CHUNK else file
        for kind, start, size in [outer] if region is file else _mcap_records(region, 0):
            if kind == _MCAP_MESSAGE:
                number, sequence, time = _MCAP_MESSAGE_HEAD.unpack(region.read(start, head := _MCAP_MESSAGE_HEAD.size))
                yield region.message(channels.get(number), time, start + head, size - head, sequence)
            elif kind == _MCAP_SCHEMA:
                schemas[region.number(start, 2)] = _mcap_texts(region, start + 2, 3)[0]
            elif kind == _MCAP_CHANNEL:
                type_name, _, definition = schemas.get(region.number(start + 2, 2), ("", "", ""))
                (topic, encoding), _ = _mcap_texts(region, start + 4, 2)
                channels[region.number(start, 2)] = Channel(topic, type_name, encoding, definition)
            elif kind == _MCAP_METADATA:
                (name,), at = _mcap_texts(region, start, 1)
                pairs, at = _Region.of(region.read(at + 4, region.number(at, 4))), 0
                while at < pairs.size:
                    (key, value), at = _mcap_texts(pairs, at, 2)
                    metadata.setdefault(name, {})[key] = value
    raise EOFError


def _mcap_records(region: _Region, start: int) -> Iterator[tuple[int, int, int]]:
    """Yield the kind of each record, and the start and size of its content."""
    while start < region.size:
        size, kind = divmod(region.number(start, _MCAP_RECORD_HEAD), 256)
        if not kind:
            raise ValueError("it has zeros in place of a record")
        yield kind, start + _MCAP_RECORD_HEAD, size
        start += _MCAP_RECORD_HEAD + size
    if start > region.size:
        raise EOFError


def _mcap_chunk(file: _Region, start: int) -> _Region:
    unpacked_size, checksum = file.number(start + 16, 8), file.number(start + 24, 4)
    (compression,), start = _mcap_texts(file, start + 28, 1)
    chunk = file.chunk(start + 8, file.number(start, 8), compression, unpacked_size)
    if checksum and chunk.size == unpacked_size and zlib.crc32(chunk.read(0, chunk.size)) != checksum:
        raise ValueError("a chunk does not match its checksum")
    return chunk


def _mcap_texts(region: _Region, start: int, count: int) -> tuple[list[str], int]:
    """Read `count` strings that follow each other. Returns them, and where they end."""
    texts = []
    for _ in range(count):
        size = region.number(start, 4)
        texts.append(as_text(region.read(start + 4, size)))
        start += 4 + size
    return texts, start


def _from_database(path: Location, file: _Region, is_own_copy: bool) -> Iterator[Message]:
    size, is_whole = _whole_pages(file)
    log = path.with_name(path.name + LOG_SUFFIX)  # holds the last messages, if the recorder was killed
    has_log = log.is_file() and log.stat().st_size > 0
    if is_whole and not has_log and isinstance(path, Path):  # SQLite reads only local files
        yield from _sqlite_messages(path, is_own_copy)
        return
    with _scratch_file() as copy, suppress(*(() if is_whole else (ValueError,))):
        _copy(path, copy)
        os.truncate(copy, size)
        if has_log:
            _copy(log, Path(f"{copy}{LOG_SUFFIX}"))
        yield from map(_without_place, _sqlite_messages(copy, True))
    if not is_whole:
        raise EOFError


def _whole_pages(file: _Region) -> tuple[int, bool]:
    """Return the size of the whole pages, as SQLite would fill a cut one with zeros, and whether that is all."""
    header = file.read(0, 100)
    page = max(512, int.from_bytes(header[16:18], "big") if bytes(header[16:18]) != b"\0\1" else 1 << 16)
    size = file.size - file.size % page
    return size, size == file.size >= page * int.from_bytes(header[28:32], "big")


def _sqlite_messages(path: Path, is_own_copy: bool) -> Iterator[Message]:
    with _connect(path, is_own_copy) as database:
        tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
        if not {"topics", "messages"} <= tables:
            raise ValueError("it is an SQLite file without the tables of a bag")
        query = "SELECT topic_type, encoded_message_definition FROM message_definitions"
        definitions = dict(database.execute(query)) if "message_definitions" in tables else {}  # since ROS 2 Iron
        topics = database.execute("SELECT id, name, type, serialization_format FROM topics")
        channels = {
            number: Channel(str(topic), str(name), str(encoding), str(definitions.get(name) or ""))
            for number, topic, name, encoding in topics
        }
        rows = database.execute("SELECT id, topic_id, timestamp, data FROM messages ORDER BY id")
        for row, topic, time, data in rows:
            if not (isinstance(row, int) and isinstance(time, int) and time >= 0 and isinstance(data, bytes)):
                raise ValueError(f"its message {row} is malformed")
            yield _Region.of(data).message(channels.get(topic), time, 0, len(data))._replace(row=row)


def sqlite_rows(path: Path, wanted: Iterable[int]) -> Iterator[bytes]:
    """Yield the data of these messages. Each call has its own connection, so threads and forked workers share none."""
    with _connect(path, False) as database:
        for row in wanted:
            if not (found := database.execute("SELECT data FROM messages WHERE id = ?", (row,)).fetchone()):
                raise ValueError(f"its message {row} is gone")
            yield found[0]


@contextmanager
def _connect(path: Path, is_own_copy: bool) -> Iterator[sqlite3.Connection]:
    """Connect to a source as `immutable`, or SQLite would write beside it. That ignores a write-ahead log."""
    address = path.as_uri() + ("" if is_own_copy else "?mode=ro&immutable=1")
    try:
        with closing(sqlite3.connect(address, uri=True, check_same_thread=False)) as database:
            database.text_factory = as_text
            if is_own_copy:
                database.execute("PRAGMA writable_schema = ON")  # or a file shorter than it declares is refused whole
            yield database
    except sqlite3.Error as error:
        raise ValueError(str(error)) from None


def _copy(path: Location, copy: Path) -> None:
    with path.open("rb") as source, copy.open("wb") as out:
        shutil.copyfileobj(source, out)


@contextmanager
def _scratch_file() -> Iterator[Path]:
    with TemporaryDirectory(prefix="demoreel-", ignore_cleanup_errors=True) as folder:
        yield Path(folder, "bag")
