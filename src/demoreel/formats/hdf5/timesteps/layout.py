"""The names in a file that has a group for every step, and quick ways to list them."""

import os
import re
from contextlib import suppress
from typing import Any

from demoreel.dataset.field import as_text
from demoreel.formats.hdf5.h5_files import H5PY_ERRORS
from demoreel.formats.hdf5.low_level import members
from demoreel.storage.files import SourceFile
from demoreel.storage.folders import natural_key

EPISODE = re.compile(rb"episode_[0-9]+(_.*)?")
STEP = re.compile(rb"timestep_(-?[0-9]{1,18})")
DUPLICATE = re.compile(rb"timestep_[0-9]+_.*", re.DOTALL)  # the recorder's suffix is `_dupK`
NO_ADDRESS = 0  # of what is reached through a soft or external link, and so may lie in another file
_HARD_LINK = 0
_MOST_OUTER_GROUPS = 32


def member_addresses(group: Any, path: bytes = b".") -> dict[bytes, int]:
    """Where the header of each member lies, in the file of the group at `path`."""
    found: dict[bytes, int] = {}

    def note(name: bytes, link: Any) -> None:
        found[name] = link.u if link.type == _HARD_LINK else NO_ADDRESS

    group.links.iterate(note, info=True, obj_name=path)
    return found


def episode_paths(file_id: Any) -> list[bytes]:
    """In natural order. Early recordings keep them one level down, in a group named after the task."""
    top = members(file_id)
    paths = [name for name in top if EPISODE.fullmatch(name)]
    if not paths and len(top) <= _MOST_OUTER_GROUPS:
        for outer in top:
            with suppress(*H5PY_ERRORS):  # not a group
                paths += [b"%s/%s" % (outer, name) for name in members(file_id, outer) if EPISODE.fullmatch(name)]
    return sorted(paths, key=lambda path: natural_key(as_text(path)))


def file_of(object_id: Any) -> SourceFile:
    """The file that holds an object, which an external link makes another than the one opened."""
    from h5py import h5f

    return SourceFile.at(os.path.abspath(os.fsdecode(h5f.get_name(object_id))))  # noqa: PTH100
