"""Find the files and folders that are bags."""

import re
from contextlib import suppress

from demoreel.errors import UNREADABLE, DamageError
from demoreel.storage import limits
from demoreel.storage.files import children
from demoreel.storage.locations import Location

METADATA = "metadata.yaml"
METADATA_KEY = "rosbag2_bagfile_information"
# `rosbag reindex` leaves the damaged original behind as x.orig.bag.
SUFFIX = re.compile(r"(?<!\.orig)\.(bag(\.active)?|(mcap|db3)(\.zstd)?)$", re.IGNORECASE)
_EPISODE, _ANNOTATION = "episode.mcap", "annotation.mcap"
_HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf")
_FOLDERS_TRIED = 32


def recognizes(path: Location) -> bool:
    if not path.is_dir():
        return bool(SUFFIX.search(path.name))
    if _has_metadata(path):
        return True
    below = children(path)
    if any(child.suffix.lower() in _HDF5_SUFFIXES for child in below):  # often converted from the bags beside them
        return False
    folders = [child for child in below if child.is_dir()][:_FOLDERS_TRIED]
    if any(map(_is_bag_file, below)) or 2 * sum(map(_holds_one_bag, folders)) > len(folders):
        return True
    return bool(folders) and all(map(_is_task_folder, folders))


def bags_at(path: Location) -> list[Location]:
    """List the bag that `path` is, or all those below it. A ROS 2 bag with metadata is its folder."""
    if not (found := _bags_below(path, set(), 0) if path.is_dir() else [path]):
        raise DamageError(f"{path} holds no .bag, .mcap or .db3 file, and no folder of a ROS 2 bag.")
    return found


def _bags_below(folder: Location, seen: set[Location], depth: int) -> list[Location]:
    limits.require_depth(folder, depth)
    if folder.resolve() in seen:
        return []
    seen.add(folder.resolve())
    if _has_metadata(folder):
        return [folder]
    found = []
    for child in children(folder):
        if child.is_dir():
            found += _bags_below(child, seen, depth + 1)
        elif _is_bag_file(child):
            found.append(child)
    return found


def annotations_of(path: Location) -> list[Location]:
    """List the file that adds topics to an episode's file, as ABC-130k adds its subtasks."""
    return [other] if path.name == _EPISODE and (other := path.with_name(_ANNOTATION)).is_file() else []


def bag_files(folder: Location) -> list[Location]:
    return list(filter(_is_bag_file, children(folder)))


def _has_metadata(folder: Location) -> bool:
    with suppress(OSError):
        if (folder / METADATA).is_file():
            with (folder / METADATA).open("rb") as file:
                return METADATA_KEY.encode() in file.read(1024)
    return False


def _is_bag_file(path: Location) -> bool:
    is_part = path.name == _ANNOTATION and path.with_name(_EPISODE).is_file()
    return bool(SUFFIX.search(path.name)) and not path.is_dir() and not is_part


def _is_task_folder(folder: Location) -> bool:
    """Whether it is laid out as ABC-130k's `<task>/episode_*/episode.mcap`."""
    with suppress(*UNREADABLE):
        episodes = [child for child in children(folder) if child.name.startswith("episode_")]
        return bool(episodes) and (episodes[0] / _EPISODE).is_file()
    return False


def _holds_one_bag(folder: Location) -> bool:
    with suppress(*UNREADABLE):
        return _has_metadata(folder) or (len(bag_files(folder)) == 1 and not any(map(_has_metadata, children(folder))))
    return False
