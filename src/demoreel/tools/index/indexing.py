"""Build now the cache entries that a training run would build as it goes, and export or import them."""

import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from demoreel.dataset.source import GENERAL_KEYWORDS
from demoreel.dataset.view import View, locations_of, prepare_for_cluster
from demoreel.errors import DataError, DataWarning, OutputError, Problem
from demoreel.formats import opening, registry
from demoreel.runtime.executors import cluster
from demoreel.storage.cache import (
    HOLDS_FILE_TIMES,
    Draft,
    StoredEntry,
    digest,
    entry_suppliers,
    entry_watchers,
    release,
)
from demoreel.storage.cache_settings import cache_folder
from demoreel.storage.files import SourceFile, content_file
from demoreel.storage.locations import Location, as_path, forget_listings, is_remote
from demoreel.storage.outputs import atomic_write, output_path, require_apart, require_replaceable
from demoreel.tools.index.archive import VERSION, Archive, ArchiveError, Header, write_archive
from demoreel.tools.index.identity import SUFFIX, FileState, record_files, require_same, stat_files

_APPLIED_LATER = ("task", "channel_order", "flip", "checksums")  # keywords of `open` that no entry depends on


@dataclass(frozen=True)
class Indexed:
    """What `index` put in the cache.

    Attributes:
        path: The dataset's path.
        episodes: How many episodes it has.
        steps: How many steps it has.
        entries: How many entries of the cache make up the index.
        bytes: The size of those entries.
        built: How many entries this process built from the data.
        imported: How many it took from `import_from`.
        compared_bytes: How much of the data was read to prove that it is a copy.
        exported: The file that was written, or None.
    """

    path: str
    episodes: int
    steps: int
    entries: int
    bytes: int
    built: int
    imported: int
    compared_bytes: int
    exported: str | None


def index(
    path: str | os.PathLike[str],
    *,
    export: str | os.PathLike[str] | None = None,
    import_from: str | os.PathLike[str] | None = None,
    for_copies: bool | None = None,
    trust_copy: bool = False,
    **options: Any,
) -> Indexed:
    """Put a dataset's whole index in the cache: where its frames lie, and the values of its small fields.

    Args:
        path: The dataset's folder or file, as `open` takes it.
        export: Also write it to this file, whose name ends in ".index".
        import_from: Take it from such a file, not from the data. One made from other data raises DataError. One from
            another release gives a DataWarning, and the index is built.
        for_copies: Whether the export has a checksum of every file, so that it holds for a copy of the dataset too.
            That reads all the data once. With none: yes for a local dataset, and no for a remote one.
        trust_copy: Take a copied file for the same, without reading it all, if its size, its modification time and
            16 sampled blocks are. A change elsewhere in it would go unnoticed.
        **options: The keywords of `open` that training will use. An import brings its own.

    Returns:
        The size of the index, and how much of it was built or imported.

    Raises:
        DataError: If the dataset does not open, the import is of other data, or the cache cannot be written.

    Examples:
        >>> result = dr.index("demos.hdf5", export="demos.index")
        >>> result.episodes, result.steps
        (4, 80)
    """
    if (for_copies is not None and export is None) or (trust_copy and import_from is None):
        raise ValueError("for_copies=True goes with an export, and trust_copy=True with an import.")
    if import_from is not None and cluster() is not None:
        raise ValueError(
            "An import fills this machine's cache, and leaves a cluster nothing to do. Run it without Ray."
        )
    given = {name: value for name, value in options.items() if value is not None and name not in _APPLIED_LATER}
    file = as_path(import_from or "")
    forget_listings(path)
    forget_listings(file)
    with ExitStack() as stack:
        archive = None if import_from is None else stack.enter_context(_open_archive(file))
        header = None if archive is None else _usable_header(archive, file)
        root, resolved = opening.resolve(path, {**options, **(header.options if header else {}), **given})
        wanted = {name: value for name, value in resolved.keywords().items() if name not in _APPLIED_LATER}
        if header:
            _require_same_options(header, given, file)
        out = None if export is None else _check_output(root, export)
        files = stat_files(root) if header or out else {}
        source, compared = None, 0
        if archive and header:
            compared = _require_same_data(header, root, files, trust_copy, file)
            source = _Import.of(archive, header, str(root), files)
        collector = _Collector(str(root), source)
        with collector.collecting(), _undo_if_changed(collector, root, files):
            data = _build(root, {**wanted, "checksums": options.get("checksums", False)})
    if collector.failure is not None:
        raise OutputError(f"The cache in {cache_folder()} cannot be written ({collector.failure}). Set DEMOREEL_CACHE.")
    if out is not None:
        require_apart(locations_of(data), out)
        _export(out, collector, root, wanted, files, not is_remote(root) if for_copies is None else for_copies)
    entries = collector.entries
    return Indexed(
        path=str(root),
        episodes=len(data),
        steps=int(data.lengths.sum()),
        entries=len(entries),
        bytes=sum(stored.file.size for stored in entries.values()),
        built=len(collector.built & entries.keys()),
        imported=len(collector.imported & entries.keys()),
        compared_bytes=compared,
        exported=None if out is None else str(out),
    )


def _build(root: Location, options: dict[str, Any]) -> View:
    data = _open_and_index(root, options)
    if registry.has_trait(data.format, "INDEXED_BY_SPLIT") and "split" not in options:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DataWarning)  # the whole has given it
            for split, members in data.source.splits.items():
                if len(members):
                    _open_and_index(root, {**options, "split": split, "checksums": False})
    return data


def _open_and_index(root: Location, options: dict[str, Any]) -> View:
    data = opening.open(root, **options)
    prepare_for_cluster(data, data.source.columns)
    for key, column in data.source.columns.items():
        try:
            column.build_index()
        except ImportError as error:  # a run that does not read this field will not mind
            warnings.warn(f"{key!r} is not indexed: {error}", DataWarning, stacklevel=4)
    return data


@contextmanager
def _open_archive(location: Location) -> Iterator[Archive]:
    file = content_file(location)
    try:
        with file.stream() as stream:
            yield Archive(stream)
    except ArchiveError as error:
        raise DataError(f"{file.path} is not a readable index ({error}). Copy or export it again.") from error


def _usable_header(archive: Archive, file: Location) -> Header | None:
    """Give the header, or warn and give None if the entries would mean something else here."""
    header = archive.header() if (archive.version, archive.release) == (VERSION, release()) else None
    if header is None:
        why = f"by demoreel {archive.release}, and this is {release()}"
    elif header.environment != (here := _environment(header.options.get("format"))):
        why = f"with {' and '.join(header.environment) or 'no decoders'}, and here is {' and '.join(here) or 'none'}"
    elif not header.options.keys() <= {*GENERAL_KEYWORDS, *registry.options_of(str(header.options.get("format")))}:
        raise ArchiveError("it names options that do not exist")
    else:
        return header
    warnings.warn(f"{file} was exported {why}. The index is built from the data instead.", DataWarning, stacklevel=3)
    return None


def _require_same_options(header: Header, given: dict[str, Any], file: Location) -> None:
    for name, value in given.items():
        if (theirs := header.options.get(name)) != value and (name, theirs) != ("split", None):
            raise DataError(f"{file} was exported with {name}={theirs!r}, not {value!r}. Import it as it was made.")


def _environment(format_name: object) -> list[str]:
    """Name what a format's entries depend on, beside the release, the files and the options."""
    return list(getattr(registry.format_named(str(format_name)), "environment", list)()) if format_name else []


def _require_same_data(
    header: Header, root: Location, files: dict[str, FileState], trust_copy: bool, file: Location
) -> int:
    try:
        for other in header.linked:  # a link may name its target by an absolute path, so nothing here may move
            if header.root != str(root) or SourceFile.at(other.path) != other:
                raise DataError(
                    f"it has a link to {other.path}, so it holds only where it was made, for the same files"
                )
        return require_same(header.files, files, trust_copy)
    except DataError as error:
        raise DataError(
            f"{file} is not an index of {root}: {str(error).rstrip('.')}. Index this data without importing."
        ) from error


@contextmanager
def _undo_if_changed(collector: "_Collector", root: Location, files: dict[str, FileState]) -> Iterator[None]:
    """Delete the entries if a file changes in the block, or they would pass for an index of its new content."""
    try:
        yield
    finally:
        if files and stat_files(root) != files:
            for stored in collector.entries.values():
                with suppress(OSError):
                    Path(stored.file.path).unlink()
            raise DataError(f"{root} changed while it was being indexed. Try again once nothing writes to it.")


def _check_output(root: Location, export: str | os.PathLike[str]) -> Location:
    out = output_path(export)
    if out.suffix != SUFFIX:  # which keeps a slip from replacing another kind of file
        raise ValueError(f"The name of an exported index ends in {SUFFIX}, and {out} does not.")
    require_apart([root], out)
    require_replaceable(out, "an index of demoreel", _is_index)  # TensorFlow's checkpoints end in .index too
    return out


def _is_index(path: Location) -> bool:
    with _open_archive(path):
        return True


def _export(
    out: Location,
    collector: "_Collector",
    root: Location,
    options: dict[str, Any],
    files: dict[str, FileState],
    for_copies: bool,
) -> None:
    entries = dict(sorted(collector.entries.items()))
    linked = {SourceFile(*other) for stored in entries.values() for other in stored.meta.get("also_depends_on", [])}
    with _undo_if_changed(collector, root, files if for_copies else {}):
        records = record_files(files, for_copies)
    header = Header(str(root), options, _environment(options["format"]), records, sorted(linked), list(entries))
    with atomic_write(out) as stream:
        write_archive(stream, release(), header, list(entries.values()))


class _Collector:
    """Sees each entry of the dataset at `root` that is used, and supplies from `source` those that would be built."""

    def __init__(self, root: str, source: "_Import | None") -> None:
        self._root, self._source = root, source
        self.entries: dict[str, StoredEntry] = {}
        self.imported: set[str] = set()
        self.built: set[str] = set()
        self.failure: Exception | None = None

    @contextmanager
    def collecting(self) -> Iterator[None]:
        entry_suppliers.append(self)
        entry_watchers.append(self._see)
        try:
            yield
        finally:
            entry_suppliers.remove(self)
            entry_watchers.remove(self._see)

    def supply(self, dataset: str, name: object) -> Draft | None:
        if (key := self._key(dataset, name)) is None:
            return None
        draft = self._source.draft(key) if self._source else None
        (self.imported if draft else self.built).add(key)
        return draft

    def cannot_store(self, dataset: str, error: Exception) -> None:
        if self._key(dataset, None):
            self.failure = error

    def _see(self, stored: StoredEntry) -> None:
        if not stored.has_blobs and (key := self._key(*stored.key)):
            self.entries[key] = stored

    def _key(self, dataset: str, name: object) -> str | None:
        """Name an entry in a way that holds wherever the dataset lies. Returns None for another dataset's."""
        return None if self._below(dataset) is None else digest(self._portable((dataset, name)))

    def _portable(self, name: object) -> object:
        if type(name) is tuple:
            return tuple(map(self._portable, name))
        return name if not isinstance(name, str) or (below := self._below(name)) is None else [below]

    def _below(self, path: str) -> str | None:
        rest = path.removeprefix(self._root).replace(os.sep, "/")
        return rest if path.startswith(self._root) and rest[:1] in ("", "/") else None


@dataclass(frozen=True)
class _Import:
    """The entries of an exported index, for files that have been found to be the same."""

    archive: Archive
    numbers: dict[str, int]
    moved: dict[tuple[Any, ...], SourceFile]  # each file then, and now
    old_root: str | None  # None if the dataset has not moved

    @classmethod
    def of(cls, archive: Archive, header: Header, root: str, files: dict[str, FileState]) -> "_Import":
        numbers = {key: number for number, key in enumerate(header.entries)}
        moved = {tuple(record.state.file): files[name].file for name, record in header.files.items()}
        return cls(archive, numbers, moved, None if header.root == root else header.root)

    def draft(self, key: str) -> Draft | None:
        if key not in self.numbers:
            return None
        try:
            draft = self.archive.draft(self.numbers[key])
            if draft.meta.get(HOLDS_FILE_TIMES) and any(then[1:] != now[1:] for then, now in self.moved.items()):
                return None
            return replace(draft, meta=self._relocate(draft.meta))
        except _NotRelocatableError:
            return None

    def _relocate(self, value: Any) -> Any:
        """Replace the files that a value names by today's. Text stays, since a path in it may be a recorded value."""
        if isinstance(value, dict):
            return {self._relocate(key): self._relocate(item) for key, item in value.items()}
        if isinstance(value, list):
            is_file = list(map(type, value[:5])) == [str, int, int, int] and tuple(value) in self.moved
            return self.moved[tuple(value)] if is_file else list(map(self._relocate, value))
        if isinstance(value, Problem):
            self._relocate(value.as_keywords())
        if isinstance(value, str) and self.old_root is not None and self.old_root in value:
            raise _NotRelocatableError
        return value


class _NotRelocatableError(Exception):
    """An entry names the place where it was made, in a way that cannot be carried over."""
