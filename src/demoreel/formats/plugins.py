"""The class that a plug-in extends, and the adapter that makes a reader of it."""

import inspect
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any

from demoreel.dataset.source import GENERAL_KEYWORDS, OpenOptions, Source
from demoreel.errors import Problem
from demoreel.formats.array_episodes import Recording, naming_errors, source_of
from demoreel.formats.options import Option
from demoreel.storage import limits
from demoreel.storage.files import SourceFile, children, content_file
from demoreel.storage.locations import Location
from demoreel.storage.snapshot import Snapshot

# `open`, `check` and `index` take the first keywords themselves, and `convert` the second.
_RESERVED = {*GENERAL_KEYWORDS, "path", "data", "deep", "export", "import_from", "for_copies", "trust_copy"}
_RESERVED_TO_WRITE = {"data", "out", "to", "mapping", "fps", "size", "dry_run", "overwrite", "compare_all", "progress"}


@dataclass(frozen=True)
class Fault:
    """Something that a format's `check` has found. It becomes a `Finding` of the report.

    Args:
        message: A sentence that says what is wrong, and what to do about it.
        code: One of the codes that the manual's page on checking lists. It decides whether the finding is an error, a
            warning or a note. `Report.sound` leaves out the episodes that have an error.
        episode: The id of the episode that it is about.
        field: The key of the field.
        step: The number of the step.
        file: The file that is at fault.

    Examples:
        >>> from demoreel.plugins import Fault
        >>> fault = Fault("The stored checksum does not match. Copy the file again.", "bad-checksum", episode="monday")
    """

    message: str
    code: str = "damaged"
    _: KW_ONLY
    episode: str | None = None
    field: str | None = None
    step: int | None = None
    file: str | os.PathLike[str] | None = None


class Format(ABC):
    """The base class of a format that another package adds. Only `read` is required.

    Declare each option as an attribute that is an `Option`. demoreel makes an instance without arguments for each call,
    and puts the options' values in those attributes. It never pickles an instance or its arrays: another process calls
    `read` itself. A `path` is a `Location`, which may be remote.

    Attributes:
        title: What messages call its datasets, in the plural, such as "logger files (*.log)".
        version: With None, nothing that is read or computed is cached. Give any text to let demoreel cache small fields
            and statistics, and change that text whenever the same files would give other values.
        is_thread_safe: Whether many threads may index its lazy arrays at once. If not, they take turns.
        write_options: The options of `write`, by name. Each becomes a keyword of `convert`, and
            `--write-option NAME=VALUE` on the command line.
        index_file: The one file that `write` makes without which the dataset does not open. In a bucket it is copied
            into place last, so only a format that names it can be written to one.
        file_patterns: Shell patterns, such as "*.npz", for the other files that `write` makes. With `overwrite`, a
            folder is replaced only if it holds no file but these and the index file.

    Examples:
        >>> from demoreel.plugins import Format, Recording, register
        >>> class Npz(Format):
        ...     def recognizes(self, path):
        ...         return path.suffix == ".npz"
        ...
        ...     def read(self, path):
        ...         with path.open("rb") as file:
        ...             return Recording([dict(np.load(file))], fps=10)
        ...
        ...     def check(self, path, deep):
        ...         yield from ()
        >>> register("npz", Npz)
        >>> np.savez("run.npz", action=np.zeros((20, 7)))
        >>> data = dr.open("run.npz")
        >>> data.format, data[0]["action"].shape
        ('npz', (20, 7))
    """

    title: str = ""
    version: str | None = None
    is_thread_safe: bool = False
    write_options: Mapping[str, Option] = MappingProxyType({})
    index_file: str | None = None
    file_patterns: Sequence[str] = ()

    def recognizes(self, path: Location) -> bool:
        """Tell from names or first bytes whether a path is a dataset of this format. Damage is for `read` to explain.

        The built-in formats are asked first. A path that one of them recognizes, or that no format does, still opens
        with `format=NAME`.

        Args:
            path: A file or a folder.

        Returns:
            Whether `read` should be given it. Unless this method is overridden, False.
        """
        return False

    @abstractmethod
    def read(self, path: Location) -> Recording:
        """Return the episodes at a path. It is called at every `open`, so leave frames to lazy arrays.

        Args:
            path: The dataset's file or folder.

        Returns:
            The episodes. The same files and options must give the same ones, in the same order.

        Raises:
            DataError: If the files are damaged. What a parser raises, such as ValueError, becomes one that names them.
        """

    def check(self, path: Location, deep: bool) -> Iterable[Fault]:
        """Find the faults that reading does not reveal, such as stale metadata. `demoreel.check` adds them to its own.

        Args:
            path: The dataset's file or folder.
            deep: Whether slow checks are wanted too, such as those of checksums.

        Returns:
            The faults. Unless this method is overridden, none.
        """
        return ()

    def write(self, data: Any, folder: Path, options: Mapping[str, Any]) -> None:
        """Write a dataset in this format. With this method, `demoreel.convert` takes the format's name.

        demoreel then gives the folder to `read`. It moves the folder into place only if that returns the same episodes
        in the same order, with every field under its key and with equal values.

        Args:
            data: A `Dataset` with the fields to write, under the keys and at the size that the user has asked for.
            folder: An empty local folder. It is not the output's final path.
            options: The checked value, or the default, of each of `write_options`.

        Raises:
            NotImplementedError: Unless this method is overridden.

        Examples:
            >>> from demoreel.plugins import Format, Recording, register
            >>> class Archives(Format):
            ...     def read(self, path):
            ...         return Recording([dict(np.load(file)) for file in sorted(path.glob("*.npz"))])
            ...
            ...     def write(self, data, folder, options):
            ...         for number, episode in enumerate(data):
            ...             np.savez(folder / f"{number:06}.npz", **{key: episode[key][:] for key in data.fields})
            >>> register("archives", Archives)
            >>> dr.convert("demos.hdf5", "demos_npz", "archives", mapping={"task": None}, progress=False).episodes
            4
        """
        raise NotImplementedError


class PluginReader:
    """Gives a `Format` the members of a `registry.Reader`."""

    VERIFIED_BY_READING = True

    def __init__(self, name: str, kind: type) -> None:
        if not issubclass(kind, Format) or inspect.isabstract(kind):
            raise TypeError(f"The format {name!r} must extend demoreel.plugins.Format and have a method read.")
        self._name, self._kind = name, kind
        self.can_write = kind.write is not Format.write
        self.DESCRIPTION = kind.title or f"{name} datasets"
        self.OPTIONS: dict[str, Option] = dict(inspect.getmembers(kind, lambda member: isinstance(member, Option)))
        taken = _RESERVED.union(vars(Format)).intersection(self.OPTIONS)
        if taken := taken | _RESERVED_TO_WRITE.intersection(kind.write_options):
            raise TypeError(f"The format {name!r} cannot have an option {min(taken)!r}, as demoreel uses that name.")

    def recognizes(self, path: Location) -> bool:
        with naming_errors(path, f"what {self._name} looks for"):
            return bool(self.instance(OpenOptions()).recognizes(path))

    def read(self, path: Location, options: OpenOptions) -> Source:
        kind = self._kind
        files = list(_files_below(path, ())) if path.is_dir() else [content_file(path)]
        version = None if kind.version is None else (self._name, kind.version, options.of_format)
        load = partial(self.instance(options).read, path)
        source = source_of(self._name, path, load, files, version, kind.is_thread_safe)
        return replace(source, snapshot=Snapshot(path, None, list(source.files()), source.files))

    def check(self, source: Source, deep: bool) -> Iterator[Problem]:
        with naming_errors(source.path, f"what {self._name} checks"):
            for fault in self.instance(source.options).check(source.path, deep):
                places = {name: getattr(fault, name) for name in ("file", "episode", "field", "step")}
                yield Problem(fault.message, fault.code, **places)

    def instance(self, options: OpenOptions) -> Format:
        """Return an instance that holds the values of its options."""
        instance, given = self._kind(), dict(options.of_format)
        for keyword, option in self.OPTIONS.items():
            setattr(instance, keyword, given.get(keyword, option.default))
        return instance


def _files_below(folder: Location, above: tuple[Location, ...]) -> Iterator[SourceFile]:
    limits.require_depth(folder, len(above))
    if (real := folder.resolve()) not in above:  # a link may lead back up
        for child in children(folder):
            if child.is_dir():
                yield from _files_below(child, (*above, real))
            elif child.exists():
                yield SourceFile.at(child)
