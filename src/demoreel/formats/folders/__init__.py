"""Folders of frames, videos, tables and arrays, as labs record them. A layout says how their files make episodes."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from demoreel.errors import Problem
from demoreel.formats.options import FlagOption
from demoreel.storage.locations import Location, as_path

if TYPE_CHECKING:  # the command line reads the options before it needs NumPy
    from demoreel.dataset.source import OpenOptions, Source

DESCRIPTION = "folders of a robot's frames and tables"
VERIFIED_BY_READING = FIELDS_MAY_DIFFER = ABSENT_FRAMES_ARE_DROPPED = True
CLAIMED = "claimed"  # the cache entry of a path that was found to be such a folder
OPTIONS = {
    "layout": FlagOption(
        str,
        "Folders: the path of a layout file, which says how the files make episodes.",
        flag="--layout-file",
        metavar="FILE",
        convert=lambda path: os.fspath(as_path(path)),
    )
}


def recognizes(path: Location) -> bool:
    from demoreel.formats.folders.files import layout_file

    return layout_file(path) is not None


def claims(path: Location, has_hdf5: bool) -> bool:
    from demoreel.formats.folders import recognizing

    return recognizing.claims(path, has_hdf5)


def extends_hdf5(path: Location) -> bool:
    from demoreel.formats.folders import recognizing

    return recognizing.extends_hdf5(path)


def was_claimed(path: Location) -> bool:
    """Whether the path was claimed with the files that it has now, so that it need not be searched for others."""
    from demoreel.storage.cache import Cache

    if not Cache(path, is_portable=False).has(CLAIMED):  # as for every other format, which imports no more than this
        return False
    from demoreel.formats.folders import recognizing

    return recognizing.is_as_claimed(path)


def read(path: Location, options: "OpenOptions") -> "Source":
    from demoreel.formats.folders.reader import read_folder

    return read_folder(path, options)


def check(source: "Source", deep: bool) -> Iterator[Problem]:
    from demoreel.formats.folders.reader import cut_off_stills

    return cut_off_stills(source)
