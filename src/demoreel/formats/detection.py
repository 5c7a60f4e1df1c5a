"""Find the dataset at or below a path, and its format."""

from collections.abc import Mapping
from contextlib import suppress

from demoreel.errors import UNREADABLE, DataError, listing
from demoreel.formats.options import joined
from demoreel.formats.registry import BUILT_IN, format_named, has_trait, member_of, options_of, readers, suffixes
from demoreel.storage.files import children, content_file, require_existing
from demoreel.storage.locations import Location, is_remote

_FOLDERS = "folders"
_SEARCH_DEPTH = 3
_SEARCH_FOLDERS = 500
_DEEPEST_FILE = 4  # LeRobot's videos
_PART_FOLDERS = ("meta", "data", "videos", "images", "shards")  # opening one of these opens its dataset


def locate(path: Location, wanted: str | None, options: Mapping[str, object] | None = None) -> tuple[Location, str]:
    """Return the dataset at `path` or the only one a few folders below it, and the name of its format.

    `options` are those that the caller gave for the format.
    """
    given = {name for name, value in (options or {}).items() if value is not None}
    if wanted in (None, _FOLDERS) and given & set(options_of(_FOLDERS)):
        require_existing(path)
        return path, _FOLDERS
    if is_remote(path) and not path.exists():
        for name in BUILT_IN:
            if wanted in (None, name) and has_trait(name, "NEEDS_NO_LISTING") and _recognized(path, name):
                return path, name
    require_existing(path)
    if wanted is not None and getattr(format_named(wanted), "GATHERS_FILES", False):
        return path, wanted  # the search would find only some of its files
    may_be_loose = wanted is None and not given
    if may_be_loose and member_of(_FOLDERS, "was_claimed", None)(path):
        return path, _FOLDERS
    found, is_complete = _search(path, wanted)
    if may_be_loose and is_complete and [name for _, name in found] == ["hdf5"]:
        # Episodes keep the ids that they have without the files beside them, so marks and splits hold either way.
        home = found[0][0]
        if (home != path or not home.is_dir()) and member_of(_FOLDERS, "extends_hdf5", None)(home):
            return home, _FOLDERS
    if may_be_loose and _is_loose_files(path, {name for _, name in found}):
        return path, _FOLDERS
    if len(found) == 1 and is_complete:
        return found[0]
    for home in dict.fromkeys([path, found[0][0].parent]) if found and is_complete else ():
        if _are_splits(home, found):
            return home, found[0][1]
    if not found and path.name in _PART_FOLDERS and (owner := _owner_of(path.parent, wanted)):
        return path.parent, owner
    if wanted is not None and not found:
        return path, wanted  # its reader says what is lacking
    raise _several_datasets(path, found) if found else _no_dataset(path)


def _are_splits(path: Location, found: list[tuple[Location, str]]) -> bool:
    """Whether one reader would join just these datasets, as the splits of one."""
    parts = member_of(found[0][1], "split_parts", lambda _: ())(path)
    return set(parts) == {place for place, _ in found}


def _is_loose_files(path: Location, found: set[str]) -> bool:
    """Whether the reader of folders takes a path. It gets only what holds no other dataset but HDF5 files."""
    if found - {"hdf5"} or (found and not path.is_dir()) or (not found and _home_of(path)):
        return False
    return bool(member_of(_FOLDERS, "claims", None)(path, bool(found)))


def _home_of(path: Location) -> Location | None:
    """Return the folder of the dataset that a path is part of."""
    for parent in path.parents[:_DEEPEST_FILE]:
        with suppress(DataError, OSError):  # a folder above that cannot be listed is not the user's mistake
            if _owner_of(parent, None):
                return parent
    return None


def _search(path: Location, wanted: str | None) -> tuple[list[tuple[Location, str]], bool]:
    """Return the datasets at or below `path` with their formats, and whether every folder in reach was looked at."""
    found, level, visited = [], [path], 0
    for _ in range(_SEARCH_DEPTH + 1):
        below: list[Location] = []
        for candidate in level[: _SEARCH_FOLDERS - visited]:
            visited += 1
            try:
                if name := _recognized(candidate, wanted):
                    found.append((candidate, name))
                elif candidate.is_dir():
                    archives = suffixes("ARCHIVE_SUFFIXES")
                    below += [one for one in children(candidate) if one.is_dir() or one.name.lower().endswith(archives)]
            except (*UNREADABLE, OSError):
                if candidate == path:
                    raise
        level = below
    return found, visited < _SEARCH_FOLDERS


def _recognized(path: Location, wanted: str | None) -> str | None:
    tried = readers() if wanted is None else [(wanted, format_named(wanted))]
    return next((name for name, reader in tried if reader.recognizes(path)), None)


def _owner_of(folder: Location, wanted: str | None) -> str | None:
    """Return the format of the folder, if that makes everything below it a part of one dataset."""
    name = _recognized(folder, wanted)
    return None if name is None or has_trait(name, "FILES_STAND_ALONE") else name


def _several_datasets(path: Location, found: list[tuple[Location, str]]) -> DataError:
    places = listing([f"{place.relative_to(path)} ({name})" for place, name in found])
    first, *others = {name for _, name in found}
    can_join = not others and has_trait(first, "GATHERS_FILES")
    advice = f" To read them as one, pass format={first!r}." if can_join else ""
    return DataError(f"{path} is not one dataset. Open one of those below it: {places}.{advice}")


def _no_dataset(path: Location) -> DataError:
    if path.is_file():
        content_file(path)
    if home := _home_of(path):
        return DataError(f"{path} is part of a dataset. Open its folder, {home}.")
    sought = joined([reader.DESCRIPTION for _, reader in readers()], "and")
    message = f"{path} is not a dataset that demoreel can read. It looked for {sought}."
    for name in BUILT_IN:
        if has_trait(name, "GATHERS_FILES") and path.is_dir():
            files = format_named(name).DESCRIPTION
            message += f" For {files} more than {_SEARCH_DEPTH} folders down, pass format={name!r}."
    return DataError(f"{message} If it is frames and tables with other names, pass format={_FOLDERS!r}.")
