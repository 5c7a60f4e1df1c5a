"""Zarr v2 and v3 replay buffers, as Diffusion Policy and UMI write them, in a folder or a zip. Read without zarr."""

from dataclasses import replace
from pathlib import Path

from demoreel.dataset.source import OpenOptions, Source
from demoreel.storage.files import SourceFile
from demoreel.storage.folders import as_spelled

DATA, ENDS = "data/", "meta/episode_ends"
V2_ARRAY, V2_GROUP, V2_ATTRIBUTES, V3_NODE = ".zarray", ".zgroup", ".zattrs", "zarr.json"


def recognizes(path: Path) -> bool:
    if path.is_dir():
        return (path / ENDS).is_dir() or (_is_group(path) and not _is_inside_store(path))
    name = path.name.lower()
    return path.is_file() and (name.endswith(".zarr.zip") or (name.endswith(".zip") and _zips_a_store(path)))


def read(path: Path, options: OpenOptions) -> Source:
    from demoreel.formats.zarr.reader import read_buffer

    return read_buffer(path, options)


def check(source: Source, deep: bool) -> list[str]:
    """Raises DataError at the first chunk that fails a checksum, which a read of some of its rows cannot verify."""
    if deep:
        read(source.path, replace(source.options, checksums=True))
    return []


def check_before_reading(source: Source, deep: bool) -> list[str]:
    """As `check`, for a caller that goes on to read every value, so that no chunk is decoded twice."""
    from demoreel.formats.zarr.arrays import Array
    from demoreel.formats.zarr.reader import read_buffer

    if deep:
        read_buffer(source.path, replace(source.options, checksums=True), Array.verify_what_reads_skip)
    return []


def environment() -> list[str]:
    from demoreel.formats.zarr.codecs import installed_packages

    return installed_packages()


def _is_group(folder: Path) -> bool:
    return (folder / V2_GROUP).is_file() or as_spelled(folder / V3_NODE).is_file()


def _is_inside_store(folder: Path) -> bool:
    return _is_group(folder.parent) or (folder.parent / ENDS).is_dir()


def _zips_a_store(path: Path) -> bool:
    """The first entries' names tell, even in a zip that is cut off. Failing that, the last of its directory do."""
    file = SourceFile.at(path)
    size = min(file.size, 1 << 20)
    ends = (file.open().read(offset, size) for offset in (0, file.size - size))
    return any(name.encode() in data for data in ends for name in (V2_GROUP, V2_ARRAY, V3_NODE))
