"""`demoreel.index`: build now what a training run would build as it goes, and export or import the result."""

import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from demoreel.dataset.source import GENERAL_KEYWORDS
from demoreel.dataset.view import View, locations_of, prepare_for_cluster
from demoreel.errors import DataError, DataWarning, OutputError
from demoreel.formats import opening, registry
from demoreel.runtime.executors import cluster
from demoreel.storage.cache import release
from demoreel.storage.cache_settings import cache_folder
from demoreel.storage.files import SourceFile, content_file
from demoreel.storage.locations import Location, as_path, forget_listings, is_remote
from demoreel.storage.outputs import atomic_write, output_path, require_apart, require_replaceable
from demoreel.tools.index.archive import VERSION, Archive, DamagedError, Header, write_archive
from demoreel.tools.index.entries import Collector, Offer
from demoreel.tools.index.identity import SUFFIX, Present, files_of, recorded, require_same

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
        raise ValueError("--for-copies goes with an export, and --trust-copy with an import.")
    if import_from is not None and cluster() is not None:
        raise ValueError(
            "An import fills this machine's cache, and leaves a cluster nothing to do. Run it without Ray."
        )
    given = {name: value for name, value in options.items() if value is not None and name not in _APPLIED_LATER}
    file = as_path(import_from or "")
    forget_listings(path)
    forget_listings(file)
    with ExitStack() as stack:
        archive = None if import_from is None else stack.enter_context(_opened(file))
        header = None if archive is None else _usable_header(archive, file)
        root, resolved = opening.resolve(path, {**options, **(header.options if header else {}), **given})
        wanted = {name: value for name, value in resolved.keywords().items() if name not in _APPLIED_LATER}
        if header:
            _require_same_options(header, given, file)
        out = None if export is None else _checked_output(root, export)
        files = files_of(root) if header or out else {}
        offer, compared = None, 0
        if archive and header:
            compared = _require_same_data(header, root, files, trust_copy, file)
            offer = Offer.of(archive, header, str(root), files)
        collector = Collector(str(root), offer)
        with collector.collecting(), _undone_unless_unchanged(collector, root, files):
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
    data = _built(root, options)
    if registry.has_trait(data.format, "INDEXED_BY_SPLIT") and "split" not in options:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DataWarning)  # the whole has given it
            for split, members in data.source.splits.items():
                if len(members):
                    _built(root, {**options, "split": split, "checksums": False})
    return data


def _built(root: Location, options: dict[str, Any]) -> View:
    data = opening.open(root, **options)
    prepare_for_cluster(data, data.source.columns)
    for key, column in data.source.columns.items():
        try:
            column.build_index()
        except ImportError as error:  # a run that does not read this field will not mind
            warnings.warn(f"{key!r} is not indexed: {error}", DataWarning, stacklevel=4)
    return data


@contextmanager
def _opened(location: Location) -> Iterator[Archive]:
    file = content_file(location)
    try:
        with file.stream() as stream:
            yield Archive(stream)
    except DamagedError as error:
        raise DataError(f"{file.path} is not a readable index ({error}). Copy or export it again.") from error


def _usable_header(archive: Archive, file: Location) -> Header | None:
    """None, after a warning, if its entries would mean something else here."""
    header = archive.header() if (archive.version, archive.release) == (VERSION, release()) else None
    if header is None:
        why = f"by demoreel {archive.release}, and this is {release()}"
    elif header.environment != (here := _environment(header.options.get("format"))):
        why = f"with {' and '.join(header.environment) or 'no decoders'}, and here is {' and '.join(here) or 'none'}"
    elif not header.options.keys() <= {*GENERAL_KEYWORDS, *registry.options_of(str(header.options.get("format")))}:
        raise DamagedError("it names options that do not exist")
    else:
        return header
    warnings.warn(f"{file} was exported {why}. The index is built from the data instead.", DataWarning, stacklevel=3)
    return None


def _require_same_options(header: Header, given: dict[str, Any], file: Location) -> None:
    for name, value in given.items():
        if (theirs := header.options.get(name)) != value and (name, theirs) != ("split", None):
            raise DataError(f"{file} was exported with {name}={theirs!r}, not {value!r}. Import it as it was made.")


def _environment(format_name: object) -> list[str]:
    """What a format's entries depend on, beside the release, the files and the options."""
    return list(getattr(registry.format_named(str(format_name)), "environment", list)()) if format_name else []


def _require_same_data(
    header: Header, root: Location, files: dict[str, Present], trust_copy: bool, file: Location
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
def _undone_unless_unchanged(collector: Collector, root: Location, files: dict[str, Present]) -> Iterator[None]:
    """What was imported for a file that changed meanwhile would pass for an index of its new content."""
    try:
        yield
    finally:
        if files and files_of(root) != files:
            for stored in collector.entries.values():
                with suppress(OSError):
                    Path(stored.file.path).unlink()
            raise DataError(f"{root} changed while it was being indexed. Try again once nothing writes to it.")


def _checked_output(root: Location, export: str | os.PathLike[str]) -> Location:
    out = output_path(export)
    if out.suffix != SUFFIX:  # which keeps a slip from replacing another kind of file
        raise ValueError(f"The name of an exported index ends in {SUFFIX}, and {out} does not.")
    require_apart([root], out)
    require_replaceable(out, "an index of demoreel", _is_index)  # TensorFlow's checkpoints end in .index too
    return out


def _is_index(path: Location) -> bool:
    with _opened(path):
        return True


def _export(
    out: Location,
    collector: Collector,
    root: Location,
    options: dict[str, Any],
    files: dict[str, Present],
    for_copies: bool,
) -> None:
    entries = dict(sorted(collector.entries.items()))
    linked = {SourceFile(*other) for stored in entries.values() for other in stored.meta.get("also_depends_on", [])}
    with _undone_unless_unchanged(collector, root, files if for_copies else {}):
        records = recorded(files, for_copies)
    header = Header(str(root), options, _environment(options["format"]), records, sorted(linked), list(entries))
    with atomic_write(out) as stream:
        write_archive(stream, release(), header, list(entries.values()))
