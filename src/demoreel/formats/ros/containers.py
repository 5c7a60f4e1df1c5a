"""The messages of one file of any kind, which its first bytes tell."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from demoreel.errors import DataError, Problem
from demoreel.formats.ros import database, mcap, ros1
from demoreel.formats.ros.records import NOWHERE, ZSTD_MAGIC, Message, Region, unpacked, zstd_blocks
from demoreel.storage import limits
from demoreel.storage.file_errors import naming_os_errors
from demoreel.storage.files import OpenFile, SourceFile
from demoreel.storage.locations import as_path, is_remote

_KINDS = {ros1.MAGIC: "ROS 1", mcap.MAGIC: "MCAP", database.MAGIC: "ROS 2 SQLite", ZSTD_MAGIC: "zstd"}
LOG_SUFFIX = "-wal"


def kind_of(file: SourceFile) -> str:
    file.require_content()
    with explaining_damage(file):
        return _KINDS[_magic(Region(file.open().read, file.size))]


def messages(file: SourceFile) -> Iterator[Message]:
    """In the order stored. Where the file is damaged, DataError follows the last that is whole."""
    file.require_content()
    with explaining_damage(file), naming_os_errors(file.path):
        for message in _stored(as_path(file.path), Region(file.open().read, file.size), False):
            # ROS 2 can compress each message. No CDR starts like that.
            if message.channel.encoding == "cdr" and message.data[:4] == ZSTD_MAGIC:
                data = unpacked(message.data, "zstd", limits.MAX_STEP_BYTES)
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
        raise DataError(Problem(text, "cut-off-file", file=file.path, size=file.size)) from None
    except ValueError as error:
        text = f"{file.path} is not a sound bag: {error}. Copy it again."
        raise DataError(Problem(text, "corrupt-file", file=file.path)) from None


def _magic(file: Region) -> bytes:
    head = bytes(file.read(0, min(file.size, len(database.MAGIC))))
    for magic in _KINDS:
        if head.startswith(magic):
            return magic
        if magic.startswith(head):
            raise EOFError
    raise ValueError("it does not start as a ROS 1 bag of version 2.0, an MCAP file or an SQLite file does")


def _stored(path: Path, file: Region, is_own_copy: bool) -> Iterator[Message]:
    magic = _magic(file)
    if magic == database.MAGIC:
        return _from_database(path, file, is_own_copy)
    if magic != ZSTD_MAGIC:
        return ros1.messages(file) if magic == ros1.MAGIC else mcap.messages(file)
    if is_own_copy:
        raise ValueError("it is compressed twice")
    return _from_zstd(path, file.size)


def _from_zstd(path: Path, size: int) -> Iterator[Message]:
    with _scratch_file() as copy:
        with path.open("rb") as source, copy.open("wb") as out:
            out.writelines(zstd_blocks(source, max(size * limits.MAX_EXPANSION, limits.MAX_STEP_BYTES)))
        yield from map(_unplaced, _stored(copy, Region(OpenFile(str(copy)).read, copy.stat().st_size), True))


def _from_database(path: Path, file: Region, is_own_copy: bool) -> Iterator[Message]:
    size, is_whole = database.whole_pages(file)
    log = path.with_name(path.name + LOG_SUFFIX)  # holds the last messages, if the recorder was killed
    has_log = log.is_file() and log.stat().st_size > 0
    if is_whole and not has_log and not is_remote(path):  # SQLite reads only local files
        yield from database.messages(path, is_own_copy)
        return
    with _scratch_file() as copy, suppress(*(() if is_whole else (ValueError,))):
        _copy(path, copy)
        os.truncate(copy, size)
        if has_log:
            _copy(log, Path(f"{copy}{LOG_SUFFIX}"))
        yield from map(_unplaced, database.messages(copy, True))
    if not is_whole:
        raise EOFError


def _copy(path: Path, copy: Path) -> None:
    with path.open("rb") as source, copy.open("wb") as out:
        shutil.copyfileobj(source, out)


@contextmanager
def _scratch_file() -> Iterator[Path]:
    with TemporaryDirectory(prefix="demoreel-", ignore_cleanup_errors=True) as folder:
        yield Path(folder, "bag")


def _unplaced(message: Message) -> Message:
    return message._replace(offset=NOWHERE, row=NOWHERE)
