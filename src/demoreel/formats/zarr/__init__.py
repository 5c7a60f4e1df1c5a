"""Zarr v2 and v3 replay buffers, as Diffusion Policy and UMI write them, in a folder or a zip. Read without zarr."""

from dataclasses import replace
from typing import TYPE_CHECKING

from demoreel.errors import Problem
from demoreel.formats.options import FlagOption
from demoreel.storage.locations import Location

if TYPE_CHECKING:  # the command line reads the options before it needs NumPy
    from demoreel.dataset.source import OpenOptions, Source

DESCRIPTION = "Zarr replay buffers (with meta/episode_ends)"
ARCHIVE_SUFFIXES = (".zarr.zip",)
OPTIONS = {
    "absent_chunks": FlagOption(
        str,
        "Zarr: absent chunks are missing, or fill.",
        choices=("missing", "fill"),
        flag="--absent-chunks",
        metavar="RULE",
    ),
}


def recognizes(path: Location) -> bool:
    from demoreel.formats.zarr import stores

    return stores.recognizes(path)


def split_parts(path: Location) -> list[Location]:
    from demoreel.formats.zarr.splits import split_stores

    return list(split_stores(path))


def read(path: Location, options: "OpenOptions") -> "Source":
    from demoreel.formats.zarr.splits import read_buffers

    return read_buffers(path, options)


def check(source: "Source", deep: bool) -> list[Problem]:
    """Raises DataError at the first chunk that fails a checksum, which a read of some of its rows cannot verify."""
    if deep:
        read(source.path, replace(source.options, checksums=True))
    return []


def check_before_reading(source: "Source", deep: bool) -> list[Problem]:
    """Do what `check` does for a caller that goes on to read every value, so that no chunk is decoded twice."""
    from demoreel.formats.zarr.arrays import Array
    from demoreel.formats.zarr.splits import read_buffers

    if deep:
        read_buffers(source.path, replace(source.options, checksums=True), Array.verify_what_reads_skip)
    return []


def environment() -> list[str]:
    from demoreel.formats.zarr.codecs import installed_packages

    return installed_packages()
