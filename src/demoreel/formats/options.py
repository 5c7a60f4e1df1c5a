"""How a format declares its options. The command line reads them at its start, so this imports nothing heavy."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

_WITH_KEYWORDS = ("hdf5", "zarr", "ros")  # formats whose options are keywords of `open`, in the order of `--help`


class Option(NamedTuple):
    """One entry of a format's `OPTIONS`. Without a `flag`, it follows the format's name: `format="toy:gain=2"`."""

    name: str
    metavar: str | None
    help: str
    flag: str = ""
    type: Any = str | None  # of the flag's value
    parse: Callable[[Any], Any] = lambda typed: typed  # from what was typed to a value that JSON can hold
    check: Callable[[Any], Any] = lambda value: value  # raises, or returns the value in a form that can be hashed
    refusal: str = ""  # what is said if the flag is given for another format, with {root} and {format}


@cache
def keyword_options() -> dict[str, tuple[str, Option]]:
    """For each keyword of `open` that belongs to one format, that format's name and its declaration."""
    declared = {name: import_module(f"demoreel.formats.{name}").OPTIONS for name in _WITH_KEYWORDS}
    return {one.name: (name, one) for name, options in declared.items() for one in options if one.flag}
