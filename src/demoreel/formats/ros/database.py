"""The messages of a ROS 2 bag's SQLite file."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from demoreel.dataset.field import as_text
from demoreel.formats.ros.records import Channel, Message, Region

MAGIC = b"SQLite format 3\0"


def whole_pages(file: Region) -> tuple[int, bool]:
    """How many bytes SQLite may be shown, as it would fill a page that is cut with zeros; and whether that is all."""
    header = file.read(0, 100)
    page = max(512, int.from_bytes(header[16:18], "big") if bytes(header[16:18]) != b"\0\1" else 1 << 16)
    size = file.size - file.size % page
    return size, size == file.size >= page * int.from_bytes(header[28:32], "big")


def messages(path: Path, is_own_copy: bool) -> Iterator[Message]:
    with _connected(path, is_own_copy) as database:
        tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
        if not {"topics", "messages"} <= tables:
            raise ValueError("it is an SQLite file without the tables of a bag")
        definitions = {}
        if "message_definitions" in tables:  # since ROS 2 Iron
            definitions = dict(
                database.execute("SELECT topic_type, encoded_message_definition FROM message_definitions")
            )
        channels = {
            number: Channel(str(topic), str(name), str(encoding), str(definitions.get(name) or ""))
            for number, topic, name, encoding in database.execute(
                "SELECT id, name, type, serialization_format FROM topics"
            )
        }
        for row, topic, time, data in database.execute(
            "SELECT id, topic_id, timestamp, data FROM messages ORDER BY id"
        ):
            if not (isinstance(row, int) and isinstance(time, int) and time >= 0 and isinstance(data, bytes)):
                raise ValueError(f"its message {row} is malformed")
            yield Region.of(data).message(channels.get(topic), time, 0, len(data))._replace(row=row)


def rows(path: Path, wanted: Iterable[int]) -> Iterator[bytes]:
    """The data of these messages. Each call has a connection of its own, so threads and forked workers share none."""
    with _connected(path, False) as database:
        for row in wanted:
            if not (found := database.execute("SELECT data FROM messages WHERE id = ?", (row,)).fetchone()):
                raise ValueError(f"its message {row} is gone")
            yield found[0]


@contextmanager
def _connected(path: Path, is_own_copy: bool) -> Iterator[sqlite3.Connection]:
    """Only as `immutable` does SQLite write nothing beside a file. It then ignores a write-ahead log."""
    address = path.as_uri() + ("" if is_own_copy else "?mode=ro&immutable=1")
    try:
        with closing(sqlite3.connect(address, uri=True, check_same_thread=False)) as database:
            database.text_factory = as_text
            if is_own_copy:
                database.execute("PRAGMA writable_schema = ON")  # or a file shorter than it declares is refused whole
            yield database
    except sqlite3.Error as error:
        raise ValueError(str(error)) from None
