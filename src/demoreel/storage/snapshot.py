"""Tell whether a dataset's files still hold what they held when it was opened.

Sizes and times alone cannot tell. `cp -p` replaces a file's content and keeps both, while a copy on another machine has
the same content under other times. The status-change time (ctime) moves with every write, but also with `chmod`, a new
hard link or a backup. So the first open of a dataset takes checksums, within a fixed budget. One that covers a whole
file decides. Any other file is trusted only if a new mode, owner or link count explains why its time has moved.
"""

import hashlib
import os
import platform
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from demoreel.errors import DataError
from demoreel.storage.cache import Cache, Draft, digest
from demoreel.storage.file_errors import changed_file
from demoreel.storage.files import SourceFile, attributes_of, snapshots
from demoreel.storage.locations import Location, is_remote
from demoreel.storage.open_files import OpenFile

BLOCK_BYTES = 16 << 10
MAX_FILES = 1024  # that get a checksum
MAX_BLOCKS = 1024  # over all files, so a dataset of up to 16 MiB is read whole
_MAX_SPREAD = 64  # blocks of one file that is not read whole, as each costs a seek
_LANDMARKS = 4


class Identity(NamedTuple):
    """A summary of a dataset's files that is small enough for a pickle. The strings are digests."""

    stamps: str  # of every file's name, size and both times
    newest_ns: int = 0  # the latest status change
    content: str = ""  # of every file's name and size, and of the checksums
    is_whole: bool = False  # the checksums cover every byte
    modified: str = ""  # of the modification times
    unchecked: str = ""  # of the stamps of the files that no checksum covers whole
    attributes: str = ""  # of the modes, owners and link counts of those that have a checksum
    landmarks: tuple[str, ...] = ()  # a copy shares none of these with its original


class Snapshot:
    """The files of a dataset as they were when it was opened. While it is alive, reads of them consult it.

    Args:
        variant: Tells apart the openings of one dataset that read different files, such as its splits.
        version: Has a faithful `repr`, which changes with the size or a time of any of the files.
        files: Lists them. It is called only if the cache does not know this version.
    """

    def __init__(
        self, root: Location, variant: object, version: object, files: Callable[[], Iterable[SourceFile]]
    ) -> None:
        self._root, self._files = root, files
        if is_remote(root):  # the service gives each object a version, which leaves no doubt
            self.identity = Identity(digest(version))
            return
        cache = Cache(root, is_portable=False)
        self._found = cache.load(
            ("snapshot", variant), version, lambda: Draft(_take_checksums(root, self._list_files()))
        ).meta
        *facts, landmarks = self._found["identity"]
        self.identity = Identity._make((*facts, tuple(landmarks)))
        snapshots[id(self)] = self

    def holds_the_same_as(self, then: Identity) -> bool:
        """Tell whether these files are the ones that `then` describes, or a copy of them. More may have been added."""
        now = self.identity
        if now.stamps == then.stamps or is_remote(self._root):
            return now.stamps == then.stamps
        if now.content != then.content:
            return _stamps(file for file in self._list_files() if file.touched_ns <= then.newest_ns) == then.stamps
        if now.is_whole or set(now.landmarks).isdisjoint(then.landmarks):
            return True
        # These are the very same files, and the checksums have gaps. So the times count too.
        return now.modified == then.modified and (now.unchecked == then.unchecked or now.attributes != then.attributes)

    def is_only_touched(self, file: SourceFile, opened: OpenFile, last_seen: str | None) -> bool:
        """Tell whether a file is shown to hold what it held, though its status-change time has moved.

        `last_seen` are its attributes after an earlier touch. Raises DataError if its content is seen to differ.
        """
        now = attributes_of(status := os.fstat(opened.descriptor))
        if file in self._checksums:
            blocks, checksum, before = self._checksums[file]
            if _checksum(opened, file.size, blocks) != checksum:
                raise changed_file(file.path)
            return blocks >= _blocks_in(file.size) or now != (last_seen or before)
        usual = self._found["usual_attributes"]  # those that all the files with a checksum shared
        is_ours = Path(file.path).is_relative_to(self._root) and file.touched_ns <= self.identity.newest_ns
        if not is_ours or (last_seen or usual) in (None, now):
            return False
        # `cp -p` can bring another mode or owner too, but only `chmod -R` or `chown -R` gives them to other files.
        return any(_access(other.path) == (status.st_mode, status.st_uid, status.st_gid) for other in self._checksums)

    @cached_property
    def _checksums(self) -> dict[SourceFile, tuple[int, str, str]]:
        return {SourceFile(*found[:4]): tuple(found[4:]) for found in self._found["checksums"]}

    def _list_files(self) -> list[SourceFile]:
        return sorted({file for file in self._files() if file.size > 0})


def sampled_checksum(file: SourceFile) -> str:
    """Tell one recording from another by its size and a few blocks. Marks files hold this, so it must never change."""
    return f"{file.size} {_checksum(file.open(), file.size, 8)}"


def _take_checksums(root: Location, files: list[SourceFile]) -> dict[str, Any]:
    checksums: dict[SourceFile, tuple[int, str]] = {}
    attributes, landmarks = [], []
    for file, blocks in _share_budget(files):
        with suppress(DataError, OSError):  # a read of the file will tell
            opened = OpenFile(file.path)  # not pooled, or these would push out the files in use
            file.require_same(os.fstat(opened.descriptor), opened)
            checksums[file] = blocks, _checksum(opened, file.size, blocks)
            attributes.append(attributes_of(status := os.fstat(opened.descriptor)))
            landmarks.append(f"{status.st_ino} {file.size}")
    del landmarks[_LANDMARKS:]
    with suppress(OSError):  # the folder above stays even if every file is written anew
        landmarks.append(f"{root.parent.stat().st_ino} {platform.node()}")
    unchecked = [file for file in files if file not in checksums or checksums[file][0] < _blocks_in(file.size)]
    identity = Identity(
        stamps=_stamps(files),
        newest_ns=max((file.touched_ns for file in files), default=0),
        content=digest(([file[:2] for file in files], list(checksums.values()))),
        is_whole=not unchecked,
        modified=digest([file.modified_ns for file in files]),
        unchecked=_stamps(unchecked),
        attributes=digest(attributes),
        landmarks=tuple(landmarks),
    )
    return {
        "identity": identity,
        "checksums": [(*file, *checksums[file], one) for file, one in zip(checksums, attributes, strict=True)],
        "usual_attributes": attributes[0] if len(set(attributes)) == 1 else None,
    }


def _share_budget(files: list[SourceFile]) -> Iterator[tuple[SourceFile, int]]:
    """Choose the files that get a checksum, and of how many blocks. What small files leave goes to larger ones."""
    count, left = min(len(files), MAX_FILES), MAX_BLOCKS
    chosen = sorted((files[number * len(files) // count] for number in range(count)), key=lambda file: file.size)
    for done, file in enumerate(chosen):
        share, whole = max(1, left // (count - done)), _blocks_in(file.size)
        yield file, (blocks := whole if whole <= share else min(share, _MAX_SPREAD))
        left -= blocks


def _checksum(opened: OpenFile, size: int, blocks: int) -> str:
    """Hash the whole file if `blocks` cover it, and otherwise the middle block of each of that many equal parts."""
    if blocks >= _blocks_in(size):
        spans = [(start, min(64 * BLOCK_BYTES, size - start)) for start in range(0, size, 64 * BLOCK_BYTES)]
    else:
        spans = [((size * (2 * part + 1) // blocks - BLOCK_BYTES) // 2, BLOCK_BYTES) for part in range(blocks)]
    found = hashlib.sha256()
    for span in spans:
        found.update(opened.read(*span))
    return found.hexdigest()[:16]


def _access(path: str) -> tuple[int, int, int] | None:
    with suppress(OSError):
        return (status := Path(path).stat()).st_mode, status.st_uid, status.st_gid
    return None


def _blocks_in(size: int) -> int:
    return -(-size // BLOCK_BYTES)


def _stamps(files: Iterable[SourceFile]) -> str:
    return digest(list(map(tuple, files)))  # plain tuples print several times faster
