"""HDF5: robomimic, LIBERO, Isaac Lab, ManiSkill, ALOHA, RoboMME, and other layouts by their shape."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from demoreel.errors import DataError, Problem
from demoreel.formats.hdf5.finding import files_at, recognizes
from demoreel.formats.options import Option
from demoreel.storage.files import SourceFile

if TYPE_CHECKING:  # the command line imports this for its flags, before it needs NumPy
    from demoreel.dataset.source import OpenOptions, Source

__all__ = ["OPTIONS", "check", "read", "recognizes"]

VERIFIED_BY_READING = FIELDS_MAY_DIFFER = True
_SELECT = "To keep only some episodes, use dr.open(path).select([0, 1])."
_REFUSAL = "episodes= and length_from= describe HDF5 layouts, and {root} is {format}. " + _SELECT


def _rule(value: object) -> str:
    if not isinstance(value, str):  # LeRobot's keyword takes a list
        raise TypeError(f"episodes says what makes an episode in an HDF5 file, as a string. {_SELECT}")
    return value


OPTIONS = (
    Option(
        "episodes",
        "RULE",
        "HDF5: what makes an episode: groups ('runs/*'), each file ('/') or last-step flags ('terminals,timeouts').",
        flag="--episodes-from",  # not `--episodes`, which would read as a choice among them
        check=_rule,
        refusal=_REFUSAL,
    ),
    Option("length_from", "KEY", "HDF5: the array that has one row per step.", "--length-from", refusal=_REFUSAL),
)


def read(path: Path, options: "OpenOptions") -> "Source":
    from demoreel.formats.hdf5.reader import read_arrays
    from demoreel.formats.hdf5.timesteps import read_timesteps

    files = files_at(path)
    return (read_timesteps if _have_timesteps(files) else read_arrays)(path, files, options)


def check(source: "Source", deep: bool) -> Iterator[Problem]:
    from demoreel.formats.hdf5.checks import declared_counts

    return declared_counts(source)


def environment() -> list[str]:
    from demoreel.formats.hdf5.indexing import installed_filters

    return ["hdf5plugin"] * installed_filters()


def _have_timesteps(files: list[SourceFile]) -> bool:
    """The first file that can be read decides. The reader reports the others."""
    from demoreel.formats.hdf5.timesteps import holds_timesteps

    for file in files:
        with suppress(DataError):
            return holds_timesteps(file)
    return False
