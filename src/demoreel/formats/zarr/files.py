"""The names in a Zarr store, and how to recognize one."""

from demoreel.storage.files import SourceFile, as_spelled
from demoreel.storage.locations import Location

DATA, ENDS = "data/", "meta/episode_ends"
V2_ARRAY, V2_GROUP, V2_ATTRIBUTES, V3_NODE = ".zarray", ".zgroup", ".zattrs", "zarr.json"


def recognizes(path: Location) -> bool:
    if path.is_dir():
        return (path / ENDS).is_dir() or (_is_group(path) and not _is_inside_store(path))
    name = path.name.lower()
    return path.is_file() and (name.endswith(".zarr.zip") or (name.endswith(".zip") and _zips_a_store(path)))


def _is_group(folder: Location) -> bool:
    return (folder / V2_GROUP).is_file() or as_spelled(folder / V3_NODE).is_file()


def _is_inside_store(folder: Location) -> bool:
    return _is_group(folder.parent) or (folder.parent / ENDS).is_dir()


def _zips_a_store(path: Location) -> bool:
    """Whether a zip holds a store, by the names near its start, which a cut-off zip has too, or near its end."""
    file = SourceFile.at(path)
    size = min(file.size, 1 << 20)
    ends = (file.open().read(offset, size) for offset in (0, file.size - size))
    return any(name.encode() in data for data in ends for name in (V2_GROUP, V2_ARRAY, V3_NODE))
