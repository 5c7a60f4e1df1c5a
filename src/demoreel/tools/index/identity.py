"""Tell whether a dataset's files are those that an index was made from.

Names, sizes and modification times cannot tell: copying tools set the times. So a file passes if it is the very file
that was indexed and is untouched, which takes no read, or if its content has the same checksum.
"""

import hashlib
import re
from collections.abc import Iterator
from typing import NamedTuple

from demoreel.errors import DataError, counted
from demoreel.formats import registry
from demoreel.runtime.executors import map_shards
from demoreel.storage import limits
from demoreel.storage.file_errors import naming_os_errors
from demoreel.storage.files import SourceFile
from demoreel.storage.locations import Location, forget_listings, is_remote

SUFFIX = ".index"
# What no reader looks at. Other hidden files count: Zarr's metadata is in them.
_NEVER_READ = re.compile(r"\._.*|\.git.*|\.nfs.*|\.cache|\.DS_Store|\.ipynb_checkpoints|__MACOSX")
_NEVER_READ_FILES = (SUFFIX, ".md")
_BLOCK_BYTES = 4 << 20
_SAMPLES, _SAMPLE_BYTES = 16, 16 << 10


class FileState(NamedTuple):
    """A file as it is now. `place` tells it from another with the same size and times."""

    file: SourceFile
    place: int | str  # its inode, which a shared disk shows alike wherever it is mounted; or its remote location


class IndexedFile(NamedTuple):
    """A file as it was indexed. The checksums are "" in an index that is not for copies."""

    state: FileState
    sampled: str = ""
    whole: str = ""


def stat_files(root: Location) -> dict[str, FileState]:
    """List a dataset's files by their names below `root`. If that is a file itself, its name is ""."""
    forget_listings(root)
    files = dict(_stat_below(root, "", ()))
    for suffix in registry.suffixes("COMPANION_SUFFIXES") if "" in files else ():
        forget_listings(companion := root.with_name(root.name + suffix))
        files |= _stat_below(companion, suffix, ())
    return files


def _stat_below(path: Location, name: str, above: tuple[Location, ...]) -> Iterator[tuple[str, FileState]]:
    limits.require_depth(path, len(above))
    with naming_os_errors(path):
        if path.is_file():  # which a link to a file that was never downloaded is not
            yield name, FileState(SourceFile.at(path), str(path) if is_remote(path) else path.stat().st_ino)
        elif path.is_dir() and (real := path.resolve()) not in above:  # not a link back up
            for child in sorted(path.iterdir()):
                is_note = child.suffix.lower() in _NEVER_READ_FILES and not child.is_dir()
                if not is_note and not _NEVER_READ.fullmatch(child.name):
                    yield from _stat_below(child, f"{name}/{child.name}".lstrip("/"), (*above, real))


def record_files(files: dict[str, FileState], for_copies: bool) -> dict[str, IndexedFile]:
    """Note each file for an export, with its checksums if the export is for copies."""
    if not for_copies:
        return {name: IndexedFile(state) for name, state in files.items()}

    def record(state: FileState) -> IndexedFile:
        return IndexedFile(state, _sampled_checksum(state.file), _whole_checksum(state.file))

    return dict(zip(files, map_shards(record, list(files.values()), "Taking checksums"), strict=True))


def require_same(then: dict[str, IndexedFile], now: dict[str, FileState], trust_copy: bool) -> int:
    """Raise DataError, with a clause that says why, if the files differ. Returns how many bytes were read to tell."""
    _refuse([name for name in then if name not in now], "missing here")
    _refuse([name for name in now if name not in then], "not in the index")
    _refuse([name for name in now if now[name].file.size != then[name].state.file.size], "of another size")
    others = [name for name in now if not _is_untouched(then[name].state, now[name])]
    _refuse(
        [name for name in others if not then[name].whole],
        "changed or copied, and the index was exported without the checksums that for_copies=True adds",
    )

    def compare(pair: tuple[IndexedFile, FileState]) -> int | None:
        record, (file, _) = pair
        if _sampled_checksum(file) != record.sampled:
            return None
        sampled = sum(size for _, size in _sample_spans(file))
        if sampled == file.size or (trust_copy and _seconds(file) == _seconds(record.state.file)):
            return sampled
        return file.size if _whole_checksum(file) == record.whole else None

    read = map_shards(compare, [(then[name], now[name]) for name in others], "Comparing checksums")
    _refuse([name for name, size in zip(others, read, strict=True) if size is None], "different in content")
    return sum(filter(None, read))


def _refuse(names: list[str], fault: str) -> None:
    if names:
        others = f", as {'is' if len(names) == 2 else 'are'} {counted(len(names) - 1, 'other')}" if names[1:] else ""
        raise DataError(f"{names[0] or 'the file'} is {fault}{others}")


def _is_untouched(then: FileState, now: FileState) -> bool:
    """No program can set the last of a file's times, and a remote file has the service's version of it there."""
    return (then.file[1:], then.place) == (now.file[1:], now.place)


def _seconds(file: SourceFile) -> int:
    """Give as much of a file's time as every archive and file system keeps."""
    return file.modified_ns // 10**9


def _sample_spans(file: SourceFile) -> list[tuple[int, int]]:
    """Choose offsets and sizes, spread from the start to the end. They cover a small file whole."""
    if file.size <= _SAMPLES * _SAMPLE_BYTES:
        return [(0, file.size)]
    return [((file.size - _SAMPLE_BYTES) * number // (_SAMPLES - 1), _SAMPLE_BYTES) for number in range(_SAMPLES)]


def _sampled_checksum(file: SourceFile) -> str:
    return _checksum(file, _sample_spans(file))


def _whole_checksum(file: SourceFile) -> str:
    return _checksum(file, [(at, min(_BLOCK_BYTES, file.size - at)) for at in range(0, file.size, _BLOCK_BYTES)])


def _checksum(file: SourceFile, spans: list[tuple[int, int]]) -> str:
    found, block = hashlib.sha256(), memoryview(bytearray(min(file.size, _BLOCK_BYTES)))
    for offset, size in spans:
        if size:
            file.open().read_into(offset, block[:size])
            found.update(block[:size])
    return found.hexdigest()
