"""The known formats: their names, their readers and their options.

The command line imports this to build its flags, so it imports nothing heavy.
"""

import pkgutil
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any, Literal, Protocol, cast

from demoreel.errors import DataWarning, UnknownNameError, suggestion, unknown_name
from demoreel.formats.options import FlagOption, Option, advice_on, check_value, joined
from demoreel.storage.locations import Location

if TYPE_CHECKING:
    from demoreel.dataset.source import OpenOptions, Source
    from demoreel.formats.plugins import Format

ENTRY_POINT_GROUP = "demoreel.formats"
# In the order in which they are tried. As in an entry point, each names a `Reader` or a subclass of `plugins.Format`.
BUILT_IN = {
    "pack": "demoreel.formats.pack",
    "folders": "demoreel.formats.folders",
    "lerobot": "demoreel.formats.lerobot",
    "rlds": "demoreel.formats.rlds",
    "scenes": "demoreel.formats.scenes",
    "zarr": "demoreel.formats.zarr",
    "ros": "demoreel.formats.ros",
    "hdf5": "demoreel.formats.hdf5",
}
_WITH_FLAGS = ("hdf5", "zarr", "ros", "folders")  # `--help` imports these packages, so they must not import NumPy

# The plug-ins that this process has registered by hand.
registered: dict[str, type] = {}

# What a reader may say of itself, by a constant of this name that is True.
Trait = Literal[
    "VERIFIED_BY_READING",  # `read` verifies no checksums, so `checksums=True` reads every value
    "INDEXED_BY_SPLIT",  # opening one split makes other cache entries than opening the whole
    "FIELDS_MAY_DIFFER",  # nothing says what fields an episode should have
    "ABSENT_FRAMES_ARE_DROPPED",  # the camera sent none in time, and no recorder marked it so
    "FILES_STAND_ALONE",  # one stray file makes any folder look like a dataset
    "GATHERS_FILES",  # asked for by name, it reads the files at any depth below a folder as one dataset
    "NEEDS_NO_LISTING",  # its metadata names every file, so it opens on a web server that lists no folders
    "TIMES_START_AT_ZERO",  # a conversion to it counts the times of a trimmed episode from zero again
    "SORTED_JOINTS_IN_V1",  # the release that wrote statistics of version 1 sorted its joints by name
]


class WrongOptionError(TypeError, ValueError):
    """A format has no such option. Python calls that a TypeError, and the commands take a ValueError for bad usage."""


class Reader(Protocol):
    """What the library asks of a format. A built-in format is a module with these members, and a plug-in gets them
    from `plugins.PluginReader`.

    Beside the traits, these members are optional:

    - `OPTIONS`: a dict with an `Option` for each of the format's own keywords of `open`.
    - `check(source, deep)` yields a Problem for each fault that reading does not reveal, such as stale metadata. With
      `deep` it also verifies checksums. If that repeats the work of a read, `check_before_reading` stands in for it
      when every value is about to be read.
    - `declared(path, options, always)` returns a `Catalog`, by which a large remote dataset opens unindexed.
    - `read_salvaged(path)` returns a `Source` of all that can be proved, where that is more than `read` gives.
    - `split_parts(path)` lists the datasets in folders such as train and val, which `read(path)` joins as its splits.
    - `environment()` names the installed decoders that its cache entries depend on.
    - `read_outline(path, open_files)` returns the `Item` that `tree` shows in place of the episodes and fields.
    - `WRITERS`: for each name that `convert` takes, where its `writing.base.Writer` is, as "module:attribute".
    - `UNWRITTEN_VARIANTS`: the layouts that its writers cannot hold all of, which `repair` writes as a pack.
    - `BOOKKEEPING`: the keys that follow from an episode's place and length, which a conversion need not keep.
    - `extras(source)` returns the files and the entries of metadata that a source has besides its episodes, by name.
    - `credit(source)` returns what its metadata states of "licence", "citation", "homepage" and "robot".
    - `ARCHIVE_SUFFIXES`: the endings of files that the search below a folder treats as folders.
    - `COMPANION_SUFFIXES`: what is added to a file's name to name another file that is read with it.
    """

    DESCRIPTION: str  # what messages call its datasets, in the plural

    def recognizes(self, path: Location) -> bool:
        """Take a quick look at names or first bytes. Damage is for `read` to explain."""
        ...

    def read(self, path: Location, options: "OpenOptions") -> "Source": ...


def register(name: str, format: "type[Format]") -> None:
    """Add a format to this process, as from a script or a notebook. A package declares an entry point instead.

    A pickled dataset takes the class along, so it opens in a worker too. The commands know only installed formats.

    Args:
        name: What `format=` and `Dataset.format` call it. It replaces an earlier plug-in of that name.
        format: A subclass of `Format`.

    Raises:
        ValueError: If a built-in format has that name.
        TypeError: If the class has no `read`, or an option whose name demoreel uses itself.

    Examples:
        >>> from demoreel.plugins import Format, Recording, register
        >>> class Table(Format):
        ...     def read(self, path):
        ...         return Recording([{"action": np.loadtxt(path)}])
        >>> register("table", Table)
        >>> np.savetxt("run.txt", np.zeros((20, 7)))
        >>> len(dr.open("run.txt", format="table")[0])
        20
    """
    from demoreel.formats.plugins import PluginReader

    if name in BUILT_IN:
        raise ValueError(f"{name!r} is a built-in format. Choose another name.")
    PluginReader(name, format)  # so that a mistake in the class shows here
    registered[name] = format


def names() -> list[str]:
    """Return the name of every format, the built-in ones first."""
    return list({**BUILT_IN, **registered, **_installed()})


def format_named(name: str, plugin: type | None = None) -> Reader:
    """Return a format's reader, or that of `plugin` under this name."""
    if (found := plugin or registered.get(name)) is None:
        # Installed formats are looked up last, as that takes a tenth of a quick `open`.
        if not (target := BUILT_IN.get(name) or _installed().get(name)):
            raise unknown_name("format", name, names(), "demoreel")
        found = _load(target)
    if not isinstance(found, type):
        return cast(Reader, found)
    from demoreel.formats.plugins import PluginReader

    return PluginReader(name, found)


def readers() -> Iterator[tuple[str, Reader]]:
    """Yield every format in the order in which they are tried. A plug-in that is broken costs only itself."""
    for name in BUILT_IN:
        yield name, format_named(name)
    for name in names()[len(BUILT_IN) :]:
        try:
            reader = format_named(name)
        except Exception as error:  # importing another package can raise anything
            warnings.warn(f"The format {name!r} is installed, but does not load: {error!r}", DataWarning, stacklevel=2)
        else:
            yield name, reader


def has_trait(name: str, trait: Trait) -> bool:
    """Tell whether a format has a trait. The format of a source that no reader made has none."""
    return bool(member_of(name, trait, False))


def member_of(name: str, member: str, default: Any) -> Any:
    """Return an optional member of a format's reader. The format of a source that no reader made has none."""
    with suppress(UnknownNameError):
        return getattr(format_named(name), member, default)
    return default


def suffixes(kind: Literal["ARCHIVE_SUFFIXES", "COMPANION_SUFFIXES"]) -> tuple[str, ...]:
    """Return what the built-in formats list under this name."""
    return tuple(suffix for name in BUILT_IN for suffix in getattr(format_named(name), kind, ()))


def options_of(name: str) -> Mapping[str, Option]:
    """Return a format's own keywords of `open`."""
    return getattr(format_named(name), "OPTIONS", {})


def flag_options() -> dict[str, FlagOption]:
    """Return the formats' options that have flags of their own, by keyword."""
    declared = (pair for name in _WITH_FLAGS for pair in options_of(name).items())
    return {keyword: option for keyword, option in declared if isinstance(option, FlagOption)}


def check_options(name: str, root: Location, given: Mapping[str, Any], general: Iterable[str]) -> dict[str, Any]:
    """Return the value of each of a format's options that was given or has a default. None stands for not given.

    A format would ignore any other keyword, and the caller would believe that it had been applied, so those raise.
    `general` are the keywords that every format takes.
    """
    own = options_of(name)
    for keyword, value in given.items():
        if keyword not in own and (value is not None or _owner_of_option(keyword) is None):
            raise wrong_option(keyword, name, root, general)
    values = {
        keyword: option.default if given.get(keyword) is None else check_value(keyword, option, given[keyword])
        for keyword, option in own.items()
    }
    return {keyword: value for keyword, value in values.items() if value is not None}


def wrong_option(keyword: str, name: str, root: Location, general: Iterable[str]) -> WrongOptionError:
    """Return the error for a keyword that the format `name` does not take."""
    own = options_of(name)
    nearest = suggestion(keyword, [*own, *general])
    if owner := _owner_of_option(keyword):
        theirs = getattr(owner, "OPTIONS", {})
        subject = joined([f"{one}=..." for one in theirs], "and") + (" are" if len(theirs) > 1 else " is")
        advice = advice_on(theirs[keyword]) or nearest or " Leave it out."
        return WrongOptionError(f"{subject} for {owner.DESCRIPTION}, and {root} is {name}.{advice}")
    if not own:
        return WrongOptionError(f"There is no option {keyword!r}.{nearest} The format {name} has none of its own.")
    listed = "".join(f"\n  {one}: {option.help}" for one, option in own.items())
    return WrongOptionError(f"There is no option {keyword!r}.{nearest} Those of {name} are:{listed}")


@cache
def _installed() -> dict[str, str]:
    from importlib.metadata import entry_points

    points = entry_points(group=ENTRY_POINT_GROUP)
    return {point.name: ":".join(filter(None, [point.module, point.attr])) for point in points}


@cache
def _load(target: str) -> Any:
    return pkgutil.resolve_name(target if ":" in target else f"{target}:")


def _owner_of_option(keyword: str) -> Reader | None:
    return next((reader for _, reader in readers() if keyword in getattr(reader, "OPTIONS", {})), None)
