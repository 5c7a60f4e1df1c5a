"""HDF5: robomimic, LIBERO, Isaac Lab, ManiSkill, ALOHA, RoboMME, and other layouts by their shape."""

from collections.abc import Iterator
from contextlib import suppress

from demoreel.dataset.source import OpenOptions, Source
from demoreel.errors import UNREADABLE, Problem
from demoreel.formats.hdf5.files import files_at, recognizes
from demoreel.storage.files import SourceFile
from demoreel.storage.locations import Location

__all__ = ["check", "read", "recognizes"]

VERIFIED_BY_READING = FIELDS_MAY_DIFFER = True


def read(path: Location, options: OpenOptions) -> Source:
    from demoreel.formats.hdf5.reader import read_arrays
    from demoreel.formats.hdf5.timesteps.reader import read_timesteps

    files = files_at(path)
    return (read_timesteps if _have_timesteps(files) else read_arrays)(path, files, options)


def check(source: Source, deep: bool) -> Iterator[Problem]:
    from demoreel.formats.hdf5.checks import declared_counts

    return declared_counts(source)


def environment() -> list[str]:
    from demoreel.formats.hdf5.files import has_filter_plugins

    return ["hdf5plugin"] * has_filter_plugins()


def _have_timesteps(files: list[SourceFile]) -> bool:
    """Whether the files have a group for every step. The first that can be read decides."""
    from demoreel.formats.hdf5.timesteps.reader import holds_timesteps

    for file in files:
        with suppress(*UNREADABLE):
            return holds_timesteps(file)
    return False
