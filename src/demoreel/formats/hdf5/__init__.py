"""HDF5: robomimic, LIBERO, Isaac Lab, ManiSkill, ALOHA, RoboMME, and other layouts by their shape."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from demoreel.errors import UNREADABLE, Problem
from demoreel.formats.options import FlagOption
from demoreel.storage.locations import Location

if TYPE_CHECKING:  # the command line reads the options before it needs NumPy
    from demoreel.dataset.source import OpenOptions, Source
    from demoreel.formats.outline import Item
    from demoreel.storage.files import SourceFile

DESCRIPTION = "HDF5 files"
WRITERS = {"hdf5": "demoreel.formats.hdf5.writer:HDF5"}
UNWRITTEN_VARIANTS = ("RoboMME",)
VERIFIED_BY_READING = FIELDS_MAY_DIFFER = FILES_STAND_ALONE = GATHERS_FILES = True
OPTIONS = {
    "episodes": FlagOption(
        str,
        "HDF5: what makes an episode: groups ('runs/*'), each file ('/') or last-step flags ('terminals,timeouts').",
        flag="--episodes-from",  # not `--episodes`, which would read as a choice among them
        metavar="RULE",
        advice="To keep only some episodes, use dr.open(path).select([0, 1]).",  # as LeRobot's keyword does
    ),
    "length_from": FlagOption(str, "HDF5: the array that has one row per step.", flag="--length-from", metavar="KEY"),
}


def recognizes(path: Location) -> bool:
    from demoreel.formats.hdf5 import files

    return files.recognizes(path)


def split_parts(path: Location) -> list[Location]:
    from demoreel.formats.hdf5 import files

    return files.split_folders(path)


def read(path: Location, options: "OpenOptions") -> "Source":
    from demoreel.formats.hdf5.files import files_at
    from demoreel.formats.hdf5.reader import read_arrays
    from demoreel.formats.hdf5.timesteps.reader import read_timesteps

    files = files_at(path)
    return (read_timesteps if _have_timesteps(files) else read_arrays)(path, files, options)


def check(source: "Source", deep: bool) -> Iterator[Problem]:
    from demoreel.formats.hdf5.reader import declared_counts

    return declared_counts(source)


def credit(source: "Source") -> dict[str, str | None]:
    from demoreel.formats.hdf5.metadata import robot_named

    with suppress(*UNREADABLE):  # the first episode may be one that is left out for its damage
        return {"robot": robot_named(source.meta(0))} if source.ids else {}
    return {}


def read_outline(path: Location, open_files: ExitStack) -> "Item":
    from demoreel.formats.hdf5 import outline

    return outline.outline(path, open_files)


def environment() -> list[str]:
    from demoreel.formats.hdf5.files import has_filter_plugins

    return ["hdf5plugin"] * has_filter_plugins()


def _have_timesteps(files: list["SourceFile"]) -> bool:
    """Whether the files have a group for every step. The first that can be read decides."""
    from demoreel.formats.hdf5.timesteps.reader import holds_timesteps

    for file in files:
        with suppress(*UNREADABLE):
            return holds_timesteps(file)
    return False
