"""What is where. A folder is listed once, which answers for all its files, and is remembered until `forget`."""

import os
from typing import TYPE_CHECKING

from demoreel.storage.file_errors import changed_file
from demoreel.storage.remote.retries import RefusedError, ReplacedError
from demoreel.storage.remote.services import Entry, service_for

if TYPE_CHECKING:
    from demoreel.storage.remote.path import RemotePath

_entries: dict["RemotePath", Entry | None] = {}
_listings: dict["RemotePath", dict[str, Entry]] = {}
_decoded_sizes: dict[tuple["RemotePath", str], int] = {}  # of one version, so they are never forgotten
_UNKNOWN = Entry(-1)


def entry(path: "RemotePath") -> Entry | None:
    """None if nothing is there."""
    if (siblings := _listings.get(path.parent)) and path.names and (found := siblings.get(path.name)):
        return found
    return _entry(path)


def sized_entry(path: "RemotePath") -> Entry | None:
    """As `entry`, but a file that is stored with a Content-Encoding has the size of its content, and no ranges."""
    if (found := entry(path)) is None or not found.is_encoded:
        return found
    if (path, found.version) not in _decoded_sizes:
        try:
            _decoded_sizes[path, found.version] = service_for(path).decoded_size(path, found)
        except ReplacedError:
            raise changed_file(str(path)) from None
    return found._replace(size=_decoded_sizes[path, found.version], has_ranges=False)


def listing(folder: "RemotePath") -> dict[str, Entry]:
    return _listing(folder)


def _entry(path: "RemotePath") -> Entry | None:
    if (known := _entries.get(path, _UNKNOWN)) is not _UNKNOWN:
        return known
    service = service_for(path)
    known_above = [] if path.parent in _listings else [one for one in map(_entries.get, path.parents) if one]
    if not all(one.is_folder for one in known_above):
        return None
    # Only below a folder that was asked for: those above it may be huge, or closed to this user.
    if path.names and (path.parent in _listings or known_above):
        try:
            above = _entry(path.parent)
            found = _listing(path.parent).get(path.name) if above is not None and above.is_folder else None
            if found is not None or service.lists_everything:
                return found
        except RefusedError:
            pass  # a file may be readable in a folder that cannot be listed
    _entries[path] = found = service.entry(path)
    return found


def _listing(folder: "RemotePath") -> dict[str, Entry]:
    if (known := _listings.get(folder)) is None:
        _listings[folder] = known = service_for(folder).listing(folder)
    return known


def forget(location: str | os.PathLike[str]) -> None:
    """Of the location, what is below it, and the folders above it."""
    from demoreel.storage.remote.path import RemotePath

    path = RemotePath.parse(os.fspath(location))
    for remembered in (_entries, _listings):
        for other in list(remembered):
            if other.is_relative_to(path) or path.is_relative_to(other):
                remembered.pop(other, None)
    service_for(path).forget(path)
