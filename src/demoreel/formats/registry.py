"""The known formats, and finding which of them a path holds."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Literal, Protocol, cast

from demoreel.dataset.source import OpenOptions, Source
from demoreel.errors import UNREADABLE, DataError, UnknownNameError, listing, unknown_name
from demoreel.storage.files import children, content_file, require_existing
from demoreel.storage.locations import Location, is_remote

ENTRY_POINT_GROUP = "demoreel.formats"
_BUILT_IN = ("pack", "lerobot", "rlds", "scenes", "zarr", "ros", "hdf5")
_SEARCH_DEPTH = 3
_SEARCH_FOLDERS = 500
_DEEPEST_FILE = 4  # LeRobot's videos
_PART_FOLDERS = ("meta", "data", "videos", "images", "shards")  # opening one of these opens its dataset
_NO_HOME = (None, "hdf5", "ros")  # one stray file of these formats makes any folder look like a dataset

# What a format may say of itself, by a constant of this name that is True.
Trait = Literal[
    "VERIFIED_BY_READING",  # `read` verifies no checksums, so `checksums=True` reads every value
    "INDEXED_BY_SPLIT",  # opening one split makes other cache entries than opening the whole
    "FIELDS_MAY_DIFFER",  # nothing says what fields an episode should have
    "ABSENT_FRAMES_ARE_DROPPED",  # the camera sent none in time, and no recorder marked it so
]


class Format(Protocol):
    """A module or an object with these two functions.

    It may have a third, `check(source, deep)`, which yields a Problem for each fault that reading does not reveal,
    such as stale metadata. With `deep` it also verifies checksums. If that repeats work of a read,
    `check_before_reading` stands in for it when every value is about to be read.
    """

    def recognizes(self, path: Location) -> bool:
        """A quick look at names or first bytes. Damage is for `read` to explain."""
        ...

    def read(self, path: Location, options: OpenOptions) -> Source: ...


def format_named(name: str) -> Format:
    """Installed formats are looked up only for a name that is not built in, as that takes a tenth of a quick `open`."""
    if name in _BUILT_IN:
        return cast(Format, import_module(f"demoreel.formats.{name}"))
    if name not in (installed := _installed_formats()):
        raise unknown_name("format", name, [*_BUILT_IN, *installed], "demoreel")
    return installed[name]


def has_trait(name: str, trait: Trait) -> bool:
    """False also for a source that no reader made."""
    with suppress(UnknownNameError):
        return bool(getattr(format_named(name), trait, False))
    return False


def locate(path: Location, wanted: str | None) -> tuple[Location, str]:
    """The dataset at `path` or the only one a few folders below it, and the name of its format."""
    if is_remote(path) and not path.exists() and wanted in (None, "pack") and _recognized(path, "pack"):
        return path, "pack"  # on a web server that lists no folders: its manifest names every file
    require_existing(path)
    if wanted is not None:
        format_named(wanted)
    if wanted == "hdf5":
        return path, wanted  # its reader gathers files from any depth, where this search would find only some
    found, level, visited = [], [path], 0
    for _ in range(_SEARCH_DEPTH + 1):
        below: list[Location] = []
        for candidate in level[: _SEARCH_FOLDERS - visited]:
            visited += 1
            try:
                name = _recognized(candidate, wanted)
                if name:
                    found.append((candidate, name))
                elif candidate.is_dir():
                    below += [child for child in children(candidate) if child.is_dir() or _is_zip(child)]
            except (*UNREADABLE, OSError):
                if candidate == path:
                    raise
        level = below
    if len(found) == 1 and visited < _SEARCH_FOLDERS:
        return found[0]
    if not found and path.name in _PART_FOLDERS and (name := _recognized(path.parent, wanted)) not in _NO_HOME:
        return path.parent, str(name)
    if wanted is not None and not found:
        return path, wanted  # its reader says what is lacking
    raise _not_one_dataset(path, found)


def _is_zip(path: Location) -> bool:
    return path.name.lower().endswith(".zarr.zip")


def _recognized(path: Location, wanted: str | None) -> str | None:
    return next((name for name, known in _formats() if wanted in (None, name) and known.recognizes(path)), None)


def _formats() -> Iterator[tuple[str, Format]]:
    for name in _BUILT_IN:
        yield name, format_named(name)
    yield from _installed_formats().items()


@cache
def _installed_formats() -> dict[str, Format]:
    from importlib.metadata import entry_points

    return {point.name: point.load() for point in entry_points(group=ENTRY_POINT_GROUP)}


def _not_one_dataset(path: Location, found: list[tuple[Location, str]]) -> DataError:
    if found:
        names = listing([f"{place.relative_to(path)} ({name})" for place, name in found])
        joined = " To read them as one, pass format='hdf5'." if {name for _, name in found} == {"hdf5"} else ""
        return DataError(f"{path} is not one dataset. Open one of those below it: {names}.{joined}")
    if path.is_file():
        content_file(path)
    for parent in path.parents[:_DEEPEST_FILE]:
        with suppress(DataError, OSError):  # a folder above that cannot be listed is not the user's mistake
            if _recognized(parent, None) not in _NO_HOME:
                return DataError(f"{path} is part of a dataset. Open its folder, {parent}.")
    return DataError(
        f"{path} is not a dataset that demoreel can read. It looked for a LeRobot folder (with meta/info.json), "
        "an RLDS folder (with dataset_info.json and .tfrecord shards), scene folders (sceneN/meta.json), "
        "a Zarr replay buffer (with meta/episode_ends), ROS bags, a pack and HDF5 files."
        + (f" For HDF5 files more than {_SEARCH_DEPTH} folders down, pass format='hdf5'." if path.is_dir() else "")
    )
