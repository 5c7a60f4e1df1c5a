"""Build now the cache entries that a training run would build as it goes, and export or import them.

An exported index is a ZIP file of JSON and of the bytes of plain arrays. Nothing in it is ever run.

It is imported only for the files that it was made from. Names, sizes and modification times cannot tell which those
are, as copying tools set the times. So a file passes if it is the very file that was indexed and is untouched, which
takes no read, or if its content has the same checksum.
"""

import hashlib
import json
import math
import os
import re
import threading
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib.format import descr_to_dtype

from demoreel.dataset.source import GENERAL_KEYWORDS
from demoreel.dataset.view import View, locations_of, prepare_for_cluster
from demoreel.errors import DataError, DataWarning, OutputError, Problem, counted
from demoreel.formats import opening, registry
from demoreel.runtime.executors import cluster, map_shards
from demoreel.storage import limits
from demoreel.storage.cache import (
    HOLDS_FILE_TIMES,
    Draft,
    Pieces,
    StoredEntry,
    digest,
    entry_suppliers,
    entry_watchers,
    from_json,
    release,
    release_pages,
    to_json,
)
from demoreel.storage.cache_settings import cache_folder
from demoreel.storage.decoding import decode
from demoreel.storage.documents import parse_json, version_fault
from demoreel.storage.file_errors import naming_os_errors
from demoreel.storage.files import SourceFile, content_file
from demoreel.storage.locations import Location, as_path, forget_listings, is_remote
from demoreel.storage.outputs import atomic_write, output_path, require_apart, require_replaceable

_APPLIED_LATER = ("task", "channel_order", "flip", "checksums")  # keywords of `open` that no entry depends on
SUFFIX = ".index"
# What no reader looks at. Other hidden files count: Zarr's metadata is in them.
_NEVER_READ = re.compile(r"\._.*|\.git.*|\.nfs.*|\.cache|\.DS_Store|\.ipynb_checkpoints|__MACOSX")
_NEVER_READ_FILES = (SUFFIX, ".md")
_SAMPLES, _SAMPLE_BYTES = 16, 16 << 10
VERSION = 1
_HEADER = "index.json"
_KIND = "demoreel index"
_BLOCK_BYTES = 4 << 20
_UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, LookupError, TypeError, RuntimeError, OSError)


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
        files = _stat_files(root) if header or out else {}
        source, compared = None, 0
        if archive and header:
            compared = _require_same_data(header, root, files, trust_copy, file)
            source = _Import(archive, header, str(root), files)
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


class FileState(NamedTuple):
    """A file as it is now. `place` tells it from another with the same size and times."""

    file: SourceFile
    place: int | str  # its inode, which a shared disk shows alike wherever it is mounted; or its remote location

    @property
    def stamp(self) -> object:
        """No program can set the last of a file's times, and a remote file has the service's version of it there."""
        return self.file[1:], self.place


class IndexedFile(NamedTuple):
    """A file as it was indexed. The checksums are "" in an index that is not for copies."""

    state: FileState
    sampled: str = ""
    whole: str = ""


def _stat_files(root: Location) -> dict[str, FileState]:
    """List a dataset's files by their names below `root`. If that is a file itself, its name is ""."""
    forget_listings(root)
    files = dict(_stat_below(root, "", ()))
    for suffix in registry.suffixes("COMPANION_SUFFIXES") if "" in files else ():
        forget_listings(companion := root.with_name(root.name + suffix))
        files |= _stat_below(companion, suffix, ())
    return files


def _stat_below(path: Location, name: str, above: tuple[Location, ...]) -> Iterator[tuple[str, FileState]]:
    limits.require_depth(path, len(above))
    with naming_os_errors(path):
        if path.is_file():  # which a link to a file that was never downloaded is not
            yield name, FileState(SourceFile.at(path), str(path) if is_remote(path) else path.stat().st_ino)
        elif path.is_dir() and (real := path.resolve()) not in above:  # not a link back up
            for child in sorted(path.iterdir()):
                is_note = child.suffix.lower() in _NEVER_READ_FILES and not child.is_dir()
                if not is_note and not _NEVER_READ.fullmatch(child.name):
                    yield from _stat_below(child, f"{name}/{child.name}".lstrip("/"), (*above, real))


def _record_files(files: dict[str, FileState], for_copies: bool) -> dict[str, IndexedFile]:
    """Note each file for an export, with its checksums if the export is for copies."""
    if not for_copies:
        return {name: IndexedFile(state) for name, state in files.items()}

    def record(state: FileState) -> IndexedFile:
        return IndexedFile(state, _checksum(state.file, _sample_spans(state.file)), _checksum(state.file))

    return dict(zip(files, map_shards(record, list(files.values()), "Taking checksums"), strict=True))


def _require_same_files(then: dict[str, IndexedFile], now: dict[str, FileState], trust_copy: bool) -> int:
    """Raise DataError, with a clause that says why, if the files differ. Returns how many bytes were read to tell."""
    _refuse([name for name in then if name not in now], "missing here")
    _refuse([name for name in now if name not in then], "not in the index")
    _refuse([name for name in now if now[name].file.size != then[name].state.file.size], "of another size")
    others = [name for name in now if now[name].stamp != then[name].state.stamp]
    _refuse(
        [name for name in others if not then[name].whole],
        "changed or copied, and the index was exported without the checksums that for_copies=True adds",
    )

    def compare(pair: tuple[IndexedFile, FileState]) -> int | None:
        record, (file, _) = pair
        if _checksum(file, spans := _sample_spans(file)) != record.sampled:
            return None
        sampled = sum(size for _, size in spans)
        if sampled == file.size or (trust_copy and _seconds(file) == _seconds(record.state.file)):
            return sampled
        return file.size if _checksum(file) == record.whole else None

    read = map_shards(compare, [(then[name], now[name]) for name in others], "Comparing checksums")
    _refuse([name for name, size in zip(others, read, strict=True) if size is None], "different in content")
    return sum(filter(None, read))


def _refuse(names: list[str], fault: str) -> None:
    if names:
        others = f", as {'is' if len(names) == 2 else 'are'} {counted(len(names) - 1, 'other')}" if names[1:] else ""
        raise DataError(f"{names[0] or 'the file'} is {fault}{others}")


def _seconds(file: SourceFile) -> int:
    """Give as much of a file's time as every archive and file system keeps."""
    return file.modified_ns // 10**9


def _sample_spans(file: SourceFile) -> list[tuple[int, int]]:
    """Choose offsets and sizes, spread from the start to the end. They cover a small file whole."""
    if file.size <= _SAMPLES * _SAMPLE_BYTES:
        return [(0, file.size)]
    return [((file.size - _SAMPLE_BYTES) * number // (_SAMPLES - 1), _SAMPLE_BYTES) for number in range(_SAMPLES)]


def _checksum(file: SourceFile, spans: list[tuple[int, int]] | None = None) -> str:
    """Hash the parts of a file that have these offsets and sizes, or else all of it."""
    found, block = hashlib.sha256(), memoryview(bytearray(min(file.size, _BLOCK_BYTES)))
    for offset, size in spans or [(0, file.size)]:
        for start in range(offset, offset + size, _BLOCK_BYTES):
            file.open().read_into(start, part := block[: offset + size - start])
            found.update(part)
    return found.hexdigest()


class ArchiveError(Exception):
    """The exported file cannot be read. This is no DamageError, which readers would take for damage to the dataset."""


@dataclass(frozen=True)
class Header:
    """What an index was made from. Every version of the file has `kind`, `version` and `release` beside these."""

    root: str
    options: dict[str, Any]
    environment: list[str]  # whatever else decides what its entries hold
    files: dict[str, IndexedFile]
    linked: list[SourceFile]  # wherever they lie
    entries: list[str]


def _write_archive(out: IO[bytes], release: str, header: Header, entries: list[StoredEntry]) -> None:
    with zipfile.ZipFile(out, "w") as archive:
        about = {"kind": _KIND, "version": VERSION, "release": release, **asdict(header)}
        archive.writestr(_HEADER, json.dumps(about), zipfile.ZIP_DEFLATED)
        for number, stored in enumerate(entries):
            layout = [[name, shape, dtype] for name, (_, shape, dtype) in stored.layout.items()]
            archive.writestr(f"{number}/entry.json", to_json([stored.meta, layout]), zipfile.ZIP_DEFLATED)
            for position, array in enumerate(stored.load().arrays.values()):
                with archive.open(f"{number}/{position}", "w", force_zip64=True) as member:
                    data = array.reshape(-1).view(np.uint8)
                    for start in range(0, len(data), _BLOCK_BYTES):
                        member.write(data[start : start + _BLOCK_BYTES].data)
                        release_pages(array)


class Archive:
    """Reads an exported index, or raises ArchiveError for whatever is unreadable. ZIP's checksums cover every byte."""

    def __init__(self, stream: IO[bytes]) -> None:
        # Entries are read on many threads, and early Python 3.12 and 3.13 lose their place in a shared ZipFile.
        self._lock = threading.Lock()
        with _reading():
            self._zip = zipfile.ZipFile(stream)
            self._about = parse_json(bytearray(self._zip.read(_HEADER)), f"its {_HEADER}")
            if self._about["kind"] != _KIND:
                raise ValueError("it is another kind of file")
            self.version, self.release = self._about["version"], str(self._about["release"])
            if type(self.version) is not int:  # a newer one is only reported
                raise ValueError(f"it {version_fault(self.version, VERSION)}")

    def header(self) -> Header:
        """Read the header of a file of this version."""
        with _reading():
            return decode(Header, self._about)

    def draft(self, number: int) -> Draft:
        """Give one entry. Its large arrays are read only as they are written to the cache."""
        with _reading(), self._lock:
            meta, layout = from_json(self._zip.read(f"{number}/entry.json"))
            arrays = {
                name: self._array(f"{number}/{position}", tuple(shape), descr_to_dtype(dtype))
                for position, (name, shape, dtype) in enumerate(layout)
            }
            return Draft(dict(meta), arrays)

    def _array(self, member: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray | Pieces:
        size = math.prod(shape) * dtype.itemsize
        if self._zip.getinfo(member).file_size != size:
            raise ValueError("an array has the wrong size")
        if size <= _BLOCK_BYTES or not shape:
            return np.frombuffer(self._zip.read(member), dtype).reshape(shape)
        row_bytes = size // shape[0]

        def blocks() -> Iterator[np.ndarray]:
            with _reading(), self._lock:
                file = self._zip.open(member)
            with _reading(), file:
                while data := self._read(file, max(1, _BLOCK_BYTES // row_bytes) * row_bytes):
                    yield np.frombuffer(data, dtype).reshape(-1, *shape[1:])

        return Pieces(shape, dtype, blocks())

    def _read(self, member: IO[bytes], size: int) -> bytes:
        with self._lock:
            return member.read(size)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (*_UNREADABLE, DataError) as error:
        raise ArchiveError(str(error)) from error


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
        return _require_same_files(header.files, files, trust_copy)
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
        if files and _stat_files(root) != files:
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
        records = _record_files(files, for_copies)
    header = Header(str(root), options, _environment(options["format"]), records, sorted(linked), list(entries))
    with atomic_write(out) as stream:
        _write_archive(stream, release(), header, list(entries.values()))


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


class _Import:
    """The entries of an exported index, for files that have been found to be the same."""

    def __init__(self, archive: Archive, header: Header, root: str, files: dict[str, FileState]) -> None:
        self._archive = archive
        self._numbers = {key: number for number, key in enumerate(header.entries)}
        self._moved = {tuple(record.state.file): files[name].file for name, record in header.files.items()}
        self._old_root = None if header.root == root else header.root

    def draft(self, key: str) -> Draft | None:
        if key not in self._numbers:
            return None
        try:
            draft = self._archive.draft(self._numbers[key])
            if draft.meta.get(HOLDS_FILE_TIMES) and any(then[1:] != now[1:] for then, now in self._moved.items()):
                return None
            return replace(draft, meta=self._relocate(draft.meta))
        except _NotRelocatableError:
            return None

    def _relocate(self, value: Any) -> Any:
        """Replace the files that a value names by today's. Text stays, since a path in it may be a recorded value."""
        if isinstance(value, dict):
            return {self._relocate(key): self._relocate(item) for key, item in value.items()}
        if isinstance(value, list):
            is_file = list(map(type, value[:5])) == [str, int, int, int] and tuple(value) in self._moved
            return self._moved[tuple(value)] if is_file else list(map(self._relocate, value))
        if isinstance(value, Problem):
            self._relocate(value.as_keywords())
        if isinstance(value, str) and self._old_root is not None and self._old_root in value:
            raise _NotRelocatableError
        return value


class _NotRelocatableError(Exception):
    """An entry names the place where it was made, in a way that cannot be carried over."""
