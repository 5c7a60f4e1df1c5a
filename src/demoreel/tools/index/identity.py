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


class Present(NamedTuple):
    """A file as it is now. `place` tells it from another with the same size and times."""

    file: SourceFile
    place: int | str  # its inode, which a shared disk shows alike wherever it is mounted; or its remote location


class Recorded(NamedTuple):
    """A file as it was indexed. The checksums are "" in an index that is not for copies."""

    present: Present
    sampled: str = ""
    whole: str = ""


def files_of(root: Location) -> dict[str, Present]:
    """By their names below `root`; "" if that is a file itself."""
    forget_listings(root)
    files = dict(_below(root, "", ()))
    for suffix in registry.suffixes("COMPANION_SUFFIXES") if "" in files else ():
        forget_listings(companion := root.with_name(root.name + suffix))
        files |= _below(companion, suffix, ())
    return files


def _below(path: Location, name: str, above: tuple[Location, ...]) -> Iterator[tuple[str, Present]]:
    limits.require_depth(path, len(above))
    with naming_os_errors(path):
        if path.is_file():  # which a link to a file that was never downloaded is not
            yield name, Present(SourceFile.at(path), str(path) if is_remote(path) else path.stat().st_ino)
        elif path.is_dir() and (real := path.resolve()) not in above:  # not a link back up
            for child in sorted(path.iterdir()):
                is_note = child.suffix.lower() in _NEVER_READ_FILES and not child.is_dir()
                if not is_note and not _NEVER_READ.fullmatch(child.name):
                    yield from _below(child, f"{name}/{child.name}".lstrip("/"), (*above, real))


def recorded(files: dict[str, Present], for_copies: bool) -> dict[str, Recorded]:
    def record(present: Present) -> Recorded:
        return Recorded(present, _sampled(present.file), _whole(present.file))

    found = (
        map_shards(record, list(files.values()), "Taking checksums") if for_copies else map(Recorded, files.values())
    )
    return dict(zip(files, found, strict=True))


def require_same(then: dict[str, Recorded], now: dict[str, Present], trust_copy: bool) -> int:
    """Returns how many bytes were read to tell. Raises DataError, with a clause that says why, if they differ."""
    _refuse([name for name in then if name not in now], "missing here")
    _refuse([name for name in now if name not in then], "not in the index")
    _refuse([name for name in now if now[name].file.size != then[name].present.file.size], "of another size")
    others = [name for name in now if not _is_untouched(then[name].present, now[name])]
    _refuse(
        [name for name in others if not then[name].whole],
        "changed or copied, and the index was exported without the checksums that --for-copies adds",
    )

    def compare(pair: tuple[Recorded, Present]) -> int | None:
        record, (file, _) = pair
        if _sampled(file) != record.sampled:
            return None
        sampled = sum(size for _, size in _samples(file))
        if sampled == file.size or (trust_copy and _seconds(file) == _seconds(record.present.file)):
            return sampled
        return file.size if _whole(file) == record.whole else None

    read = map_shards(compare, [(then[name], now[name]) for name in others], "Comparing checksums")
    _refuse([name for name, size in zip(others, read, strict=True) if size is None], "different in content")
    return sum(filter(None, read))


def _refuse(names: list[str], fault: str) -> None:
    if names:
        others = f", as {'is' if len(names) == 2 else 'are'} {counted(len(names) - 1, 'other')}" if names[1:] else ""
        raise DataError(f"{names[0] or 'the file'} is {fault}{others}")


def _is_untouched(then: Present, now: Present) -> bool:
    """No program can set the last of a file's times, and a remote file has the service's version of it there."""
    return (then.file[1:], then.place) == (now.file[1:], now.place)


def _seconds(file: SourceFile) -> int:
    """As much of a time as every archive and file system keeps."""
    return file.modified_ns // 10**9


def _samples(file: SourceFile) -> list[tuple[int, int]]:
    """Offsets and sizes, spread from the start to the end. They are all of a small file."""
    if file.size <= _SAMPLES * _SAMPLE_BYTES:
        return [(0, file.size)]
    return [((file.size - _SAMPLE_BYTES) * number // (_SAMPLES - 1), _SAMPLE_BYTES) for number in range(_SAMPLES)]


def _sampled(file: SourceFile) -> str:
    return _checksum(file, _samples(file))


def _whole(file: SourceFile) -> str:
    return _checksum(file, [(at, min(_BLOCK_BYTES, file.size - at)) for at in range(0, file.size, _BLOCK_BYTES)])


def _checksum(file: SourceFile, spans: list[tuple[int, int]]) -> str:
    found, block = hashlib.sha256(), memoryview(bytearray(min(file.size, _BLOCK_BYTES)))
    for offset, size in spans:
        if size:
            file.open().read_into(offset, block[:size])
            found.update(block[:size])
    return found.hexdigest()
