"""Build the index of one HDF5 file by visiting each of its groups and arrays.

A file may have thousands of like arrays. Once h5py has described one, the others are described from their headers.
"""

import math
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from itertools import product, repeat
from operator import gt
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5a, h5d, h5f, h5g, h5i, h5l, h5o, h5s, h5t, h5z

from demoreel.dataset.field import as_text
from demoreel.errors import DamageError, Problem
from demoreel.formats.hdf5.files import H5PY_ERRORS, open_file, plain_value
from demoreel.formats.hdf5.headers import Group, Headers, Pattern, addresses_are_offsets
from demoreel.formats.hdf5.index import CHUNK, LEAF, Form, Index, Part, Storage
from demoreel.formats.hdf5.metadata import HINT_NAMES, array_hints, group_hints, hint_subject
from demoreel.formats.hdf5.rows import raw_colours, row_bytes
from demoreel.runtime.threads import Once
from demoreel.storage import limits
from demoreel.storage.files import SourceFile
from demoreel.storage.locations import as_path, is_remote

_MAX_ROWS = 1 << 48
_SMALLEST_FRAME_BYTES = 64
_FRAMES_TRIED = 4
_SMALLEST_TILE_BYTES = 2048  # HDF5 gets through smaller ones faster, even on one thread
_VLEN_DESCRIPTOR = np.dtype([("length", "<u4"), ("place", "V12")])
_OWN_PIPELINES: dict[tuple[int, ...], Storage] = {
    (): "raw",
    (h5z.FILTER_DEFLATE,): "gzip",
    (h5z.FILTER_SHUFFLE, h5z.FILTER_DEFLATE): "shuffled gzip",
}
_MOST_KNOWN_ARRAYS = 16  # for one name
_CHUNK = struct.Struct("<qq")
# Groups that each link twice to the next make a small file with billions of paths.
_MAX_VISITS_PER_GROUP = 100


class Leaf(NamedTuple):
    """What one array holds, and where its bytes lie."""

    form: Form
    rows: int = -1
    written: int = 0
    chunk_rows: int = 1
    chunks: bytes = b""  # CHUNK records
    empty_frames: int = 0


_NOTHING = Leaf(Form("unread"))


class _KnownArray(NamedTuple):
    """An array that h5py has described, with the pattern of its header."""

    pattern: Pattern
    form: Form  # as if left to HDF5, if it is chunked
    row_bytes: int
    filters: tuple[int, ...]


def index_file(file: SourceFile) -> Index:
    with open_file(file) as handle:
        indexer = _Indexer(file)
        indexer.root(handle)
    return Index(
        [Part(file, 0, len(indexer.paths), indexer.hints)],
        list(indexer.holders),
        list(indexer.forms),
        indexer.paths,
        np.array(indexer.leaves, LEAF),
        np.frombuffer(indexer.chunks, CHUNK),
        indexer.broken_links,
    )


class _Indexer:
    def __init__(self, file: SourceFile) -> None:
        self.paths: list[str] = []
        self.leaves: list[tuple[int, ...]] = []
        self.chunks = bytearray()  # of CHUNK records, as tiles can run to millions
        self.forms: dict[Form, int] = {}
        self.holders = {file: 0}
        self.hints: dict[str, dict[str, Any]] = {}
        self.broken_links: list[Problem] = []
        self._file = file
        self._visits = 0
        self._groups: set[tuple[str, object]] = set()
        self._headers = Headers(file)
        self._known = KnownArrays(self._headers, file.size)

    def root(self, handle: h5py.File) -> None:
        root = handle["/"].id
        address = h5g.get_objinfo(root).objno[0]
        if addresses_are_offsets(handle.id) and (plain := self._headers.group(address, self._headers.peek(address))):
            self._plain_group(plain, address, "", lambda: root)
        else:
            self._group(root, "", self._file, False)

    def _plain_group(self, group: Group, address: int, prefix: str, open_group: Callable[[], Any]) -> None:
        """Do what `_group` does, but let HDF5 open only the members that their headers do not describe."""
        self._require_no_loop(address, prefix, self._file)
        own = Once(open_group)
        if not HINT_NAMES.isdisjoint(map(as_text, group.attributes)):
            self._note(prefix, group_hints(h5py.Group(own())))
        if not group.members and prefix:
            self._add(prefix, _NOTHING, self._file, False)
        for name, place in group.members:
            path, header = prefix + as_text(name), self._headers.peek(place)
            if array := self._known.describe(name, header):
                self._add(path, array, self._file, False)
            elif inner := self._headers.group(place, header):
                self._plain_group(inner, place, f"{path}/", partial(_member, own, name))
            else:
                child = _member(own, name)
                if (leaf := self._child(child, path, self._file, False)) and as_text(name) not in HINT_NAMES:
                    self._known.learn(name, child, leaf, place, header)

    def _group(self, group: h5g.GroupID, prefix: str, holder: SourceFile, linked: bool) -> None:
        self._require_no_loop(h5g.get_objinfo(group).objno, prefix, holder)
        self._note(prefix, group_hints(h5py.Group(group)))
        links: list[tuple[bytes, int]] = []
        group.links.iterate(lambda name, info: links.append((name, info.type)), info=True)
        if not links and prefix:
            self._add(prefix, _NOTHING, holder, linked)
        for name, kind in links:
            path = prefix + as_text(name)
            try:
                child = h5o.open(group, name)
            except H5PY_ERRORS:
                if kind == h5l.TYPE_HARD:
                    raise
                self._broken_link(path, group.links.get_val(name), holder)
                continue
            if kind == h5l.TYPE_HARD:
                self._child(child, path, holder, linked)
            elif is_remote(holder.path):  # where no link to another file is followed
                self._child(child, path, holder, True)
            else:
                self._child(child, path, SourceFile.at(Path(as_text(h5f.get_name(child))).absolute()), True)

    def _child(self, child: Any, path: str, holder: SourceFile, linked: bool) -> Leaf | None:
        if isinstance(child, h5g.GroupID):
            self._group(child, f"{path}/", holder, linked)
        elif isinstance(child, h5d.DatasetID):
            leaf = describe_array(child, holder, f"{self._file.path}: {path}")
            self._add(path, leaf, holder, linked)
            group, _, name = path.rpartition("/")
            if name in HINT_NAMES and leaf.form.content != "unread" and leaf.rows <= 1 and not leaf.form.shape:
                self._note(group, array_hints(name, h5py.Dataset(child)))
            return leaf
        return None

    def _add(self, path: str, leaf: Leaf, holder: SourceFile, linked: bool) -> None:
        form, rows, written, chunk_rows, chunks, empty_frames = leaf
        number, first_chunk = self.forms.setdefault(form, len(self.forms)), len(self.chunks) // CHUNK.itemsize
        holder_number = 0 if holder is self._file else self._number(holder)
        self.leaves.append((rows, written, chunk_rows, first_chunk, empty_frames, number, 0, holder_number, linked))
        self.paths.append(path)
        self.chunks += chunks

    def _number(self, holder: SourceFile) -> int:
        return self.holders.setdefault(holder, len(self.holders))

    def _note(self, group: str, found: dict[str, Any]) -> None:
        if found:
            subject = hint_subject(group.rstrip("/"))
            self.hints[subject] = found | self.hints.get(subject, {})

    def _require_no_loop(self, address: object, prefix: str, holder: SourceFile) -> None:
        limits.require_depth(self._file.path, prefix.count("/"))
        self._number(holder)
        self._visits += 1
        self._groups.add((holder.path, address))
        limit = _MAX_VISITS_PER_GROUP * len(self._groups)
        limits.require_within(self._file.path, "paths to groups that link to each other", self._visits, limit)

    def _broken_link(self, path: str, target: bytes | tuple[bytes, bytes], holder: SourceFile) -> None:
        name = as_text(target[0] if isinstance(target, tuple) else target)
        text = f"{self._file.path}: {path} is a link to {name}, which is missing or unreadable."
        self.broken_links.append(Problem(text, "missing-file", file=self._file.path))
        self._add(f"{path}/", _NOTHING, holder, True)
        if isinstance(target, tuple):  # the index must be rebuilt when that file appears or is mended
            wanted = as_path(holder.path).parent / name
            self._number(SourceFile.at(next(place for place in (wanted, *wanted.parents) if place.exists())))


def _member(parent: Callable[[], Any], name: bytes) -> Any:
    return h5o.open(parent(), name)


class KnownArrays:
    """Describes arrays from their headers, if h5py has described a like one of the same name."""

    def __init__(self, headers: Headers, file_size: int) -> None:
        self._headers, self._file_size = headers, file_size
        self._by_name: dict[bytes, list[_KnownArray]] = {}

    def describe(self, name: bytes, header: bytearray) -> Leaf | None:
        for example in self._by_name.get(name, ()):
            if found := self._like(example, header):
                return found
        return None

    def learn(self, name: bytes, array: Any, leaf: Leaf, address: int, header: bytearray) -> None:
        """Remember an array as an example, if its header alone gives what HDF5 has said of it."""
        known = self._by_name.setdefault(name, [])
        if len(known) == _MOST_KNOWN_ARRAYS or not _is_plain_numbers(array, leaf):
            return
        if pattern := self._headers.pattern(address, header):
            form = leaf.form._replace(storage="library" if pattern.is_chunked else "raw", tile=())
            example = _KnownArray(pattern, form, step_bytes(form), _filters_of(array.get_create_plist()))
            if self._like(example, header) == leaf:
                known.append(example)

    def _like(self, example: _KnownArray, header: bytearray) -> Leaf | None:
        if not (found := example.pattern.match(header)):
            return None
        rows, address, extent = found
        if example.pattern.is_chunked:
            return self._chunked(example, rows, address, struct.unpack(f"<{len(extent) // 4}I", extent))
        size = rows * example.row_bytes
        is_sound = int.from_bytes(extent, "little") == size and 0 < address <= self._file_size - size
        return Leaf(example.form, rows, rows, rows, _CHUNK.pack(address, size)) if is_sound else None

    def _chunked(self, example: _KnownArray, rows: int, tree: int, chunk: tuple[int, ...]) -> Leaf | None:
        stored = self._headers.chunks(tree, len(chunk))
        if not stored or not all(chunk):
            return None
        shape = (rows, *example.form.shape)
        if any(map(gt, chunk[1:], shape[1:])):  # damage, unless that axis may grow
            return None
        unfiltered_bytes = math.prod(chunk) * example.row_bytes // math.prod(example.form.shape)
        if not example.filters and any(one[0] != unfiltered_bytes for one in stored):
            return None
        if len(stored) != math.prod([-(-size // side) for size, side in zip(shape, chunk, strict=True)]):
            return None
        if [one[2:-2] for one in stored] != list(product(*map(range, repeat(0), shape, chunk))):
            return None
        if any(not 0 < one[-1] <= self._file_size - one[0] for one in stored):
            return None
        form, largest = _form_by_offset(example.form, chunk, example.filters)
        if form is None or any(one[0] > largest or one[1] for one in stored):
            return Leaf(example.form, rows, rows, chunk[0])
        return Leaf(form, rows, rows, chunk[0], b"".join([_CHUNK.pack(one[-1], one[0]) for one in stored]))


def describe_array(array: h5d.DatasetID, holder: SourceFile, where: str) -> Leaf:
    """Ask h5py what an array holds and where its bytes lie. `holder` is the file that has them."""
    shape = array.shape or ()
    rows = shape[0] if shape else -1
    limits.require_within(where, "rows", max(rows, 0), _MAX_ROWS)
    form, is_plain = _form_of_type(array.get_type().encode())
    leaf = Leaf(form._replace(shape=(*shape[1:], *form.shape), names=_names(array)), rows)
    if form.content == "unread" or rows <= 0:
        return leaf
    leaf = _with_storage(array, leaf, is_plain)
    if leaf.written and _may_be_frames(leaf.form):
        with suppress(*H5PY_ERRORS):  # a read of the field will tell
            leaf = _as_frames(h5py.Dataset(array), leaf, holder)
    if leaf.form.content == "frames" and leaf.form.frame is None:
        return leaf._replace(form=_unread("its rows are bytes of unknown meaning, or frames that do not decode"))
    return leaf


def _is_plain_numbers(array: h5d.DatasetID, leaf: Leaf) -> bool:
    """Whether an array's bytes are as NumPy holds them, and its form was found without a look at its values."""
    element, is_plain = _form_of_type(array.get_type().encode())
    is_plain = is_plain and not element.shape and leaf.form.content == "numbers" and not _may_be_frames(leaf.form)
    return is_plain and leaf.rows > 0 and step_bytes(leaf.form) > 0 and _lists_chunks_right(array)


def _unread(why: str) -> Form:
    return Form("unread", why_unread=why)


@lru_cache(256)
def _form_of_type(encoded: bytes) -> tuple[Form, bool]:
    """Return the form of one element, and whether its bytes in the file are those that NumPy would hold."""
    stored = h5t.decode(encoded)
    try:
        dtype = stored.dtype
    except H5PY_ERRORS:
        return _unread("NumPy has no equivalent of its type"), False
    base = dtype.base
    if h5py.check_string_dtype(base):
        form = Form("text", dtype.shape, base.str)
    elif base.kind in "biuf":
        form = Form("numbers", dtype.shape, base.str)
    elif h5py.check_vlen_dtype(base) == np.uint8 or (base.kind == "V" and not base.names):
        form = Form("frames", dtype.shape, base.str)
    elif h5py.check_vlen_dtype(base) is not None:
        return _unread("its rows differ in length"), False
    else:
        return _unread(f"its type, {dtype}, is neither a number nor text"), False
    return form, base.kind != "O" and stored == h5t.py_create(dtype, logical=True)


def _names(array: h5d.DatasetID) -> tuple[str, ...] | None:
    if h5a.exists(array, b"names"):
        with suppress(*H5PY_ERRORS):
            names = plain_value(h5py.Dataset(array).attrs["names"])
            if isinstance(names, list) and all(isinstance(name, str) for name in names):
                return tuple(names)
    return None


def _with_storage(array: h5d.DatasetID, leaf: Leaf, is_plain: bool) -> Leaf:
    properties = array.get_create_plist()
    layout = properties.get_layout()
    if layout == h5d.VIRTUAL or properties.get_external_count():
        kind = "virtual" if layout == h5d.VIRTUAL else "external"
        return leaf._replace(form=_unread(f"it has {kind} storage, where HDF5 would fill in for absent files"))
    if layout == h5d.CHUNKED:
        return _with_chunks(array, properties, leaf, is_plain)
    size = array.get_storage_size()
    if not size and step_bytes(leaf.form):
        return leaf
    if layout == h5d.CONTIGUOUS and is_plain and 0 < size == leaf.rows * step_bytes(leaf.form):
        whole = _CHUNK.pack(array.get_offset(), size)
        return Leaf(leaf.form._replace(storage="raw"), leaf.rows, leaf.rows, leaf.rows, whole)
    return leaf._replace(written=leaf.rows)


def step_bytes(form: Form) -> int:
    return math.prod(form.shape) * np.dtype(form.dtype).itemsize


def _with_chunks(array: h5d.DatasetID, properties: Any, leaf: Leaf, is_plain: bool) -> Leaf:
    """Add the places of a chunked array's bands. A band is the chunks that hold the same rows: one, or many tiles."""
    chunk = properties.get_chunk()
    bands, *grid = (-(-size // side) for size, side in zip(array.shape, chunk, strict=True))
    tiles = math.prod(grid)
    # Versions of HDF5 differ on whether a chunk's address counts the user block.
    by_offset = (
        is_plain and not h5i.get_file_id(array).get_create_plist().get_userblock() and _lists_chunks_right(array)
    )
    form, largest = _form_by_offset(leaf.form, chunk, _filters_of(properties)) if by_offset else (None, 0)
    if not tiles or (form is None and array.get_num_chunks() == bands * tiles):
        return leaf._replace(written=leaf.rows, chunk_rows=chunk[0])
    stored = _stored_chunks(array)
    whole = _whole_bands(stored[:, 3:] // chunk, bands, grid)
    leaf = leaf._replace(written=min(whole * chunk[0], leaf.rows), chunk_rows=chunk[0])
    addresses, sizes, skipped_filters = stored[: whole * tiles, :3].T
    if form is None or skipped_filters.any() or (sizes > largest).any():
        return leaf
    return leaf._replace(form=form, chunks=np.rec.fromarrays([addresses, sizes], dtype=CHUNK).tobytes())


def _filters_of(properties: Any) -> tuple[int, ...]:
    return tuple(properties.get_filter(number)[0] for number in range(properties.get_nfilters()))


@lru_cache(4096)
def _form_by_offset(form: Form, chunk: tuple[int, ...], filters: tuple[int, ...]) -> tuple[Form | None, int]:
    """Return the form with its storage and tile, and the most bytes that a sound chunk can take in the file.

    The form is None if its chunks are better left to HDF5.
    """
    height, *tile = chunk
    storage = _OWN_PIPELINES.get(filters)
    form = form._replace(tile=(*tile, *form.shape[len(tile) :]))  # an element can be an array itself
    is_tiled, size = form.tile != form.shape, height * math.prod(form.tile) * np.dtype(form.dtype).itemsize
    if storage is None or size > limits.MAX_STEP_BYTES or (is_tiled and size < _SMALLEST_TILE_BYTES):
        return None, 0
    return form._replace(storage="raw tiles" if is_tiled and storage == "raw" else storage), 2 * size + 64


def _whole_bands(positions: np.ndarray, bands: int, grid: list[int]) -> int:
    """Count the first bands that have every tile. `positions` holds each stored chunk's place in the grid."""
    tiles = math.prod(grid)
    count = min(bands, len(positions) // tiles)
    if not count:
        return 0
    expected = np.indices((count, *grid)).reshape(len(grid) + 1, -1).T
    misplaced = np.flatnonzero((positions[: len(expected)] != expected).any(axis=1))
    return misplaced.item(0) // tiles if len(misplaced) else count


def _lists_chunks_right(array: h5d.DatasetID) -> bool:
    """HDF5 gives wrong positions if the only dimension without a limit is not the first."""
    unlimited = [limit == h5s.UNLIMITED for limit in array.get_space().get_simple_extent_dims(True)]
    return unlimited[0] or sum(unlimited) != 1


def _stored_chunks(array: h5d.DatasetID) -> np.ndarray:
    """List the chunks in C order. A row has the address, the size, the skipped filters, and then the offset."""
    chunks: list[Any] = []
    if _lists_chunks_right(array):
        if hasattr(array, "chunk_iter"):
            array.chunk_iter(chunks.append)
        else:  # HDF5 before 1.12.3
            chunks = [array.get_chunk_info(number) for number in range(array.get_num_chunks())]
    rows = [(address, size, skipped, *offset) for offset, skipped, address, size in sorted(chunks)]
    return np.array(rows, np.int64).reshape(-1, 3 + array.rank)


def _may_be_frames(form: Form) -> bool:
    if step_bytes(form) > limits.MAX_STEP_BYTES:
        return False
    if form.content == "numbers":
        return form.dtype == "|u1" and form.shape[1:] in ((), (1,)) and step_bytes(form) >= _SMALLEST_FRAME_BYTES
    return not form.shape and (form.dtype == "|O" or step_bytes(form) >= _SMALLEST_FRAME_BYTES)


def _as_frames(array: h5py.Dataset, leaf: Leaf, holder: SourceFile) -> Leaf:
    """Return the leaf as one of encoded frames if it holds such, and otherwise as it is."""
    from demoreel.media.images import decode_image, looks_encoded

    tried = sorted({*range(min(_FRAMES_TRIED, leaf.written)), leaf.written // 2, leaf.written - 1})
    for row in tried:
        stored = array[row]
        if (frame := raw_colours(as_text(array.name or ""), stored)) is not None:
            return leaf._replace(form=leaf.form._replace(content="frames", frame=(frame.shape, frame.dtype.str)))
        data = row_bytes(stored)
        if data and not looks_encoded(data) and leaf.form.content != "frames":
            return leaf
        if data:
            leaf = leaf._replace(form=leaf.form._replace(content="frames"))
            with suppress(DamageError):
                frame = decode_image(data, holder.path)
                form = leaf.form._replace(frame=(frame.shape, frame.dtype.str))
                return leaf._replace(form=form, empty_frames=_empty_frames(array, leaf, holder, tried))
    return leaf


def _empty_frames(array: h5py.Dataset, leaf: Leaf, holder: SourceFile, tried: list[int]) -> int:
    rows, source = range(leaf.written), holder.open()
    if leaf.form.storage == "raw":
        size, height = step_bytes(leaf.form), leaf.chunk_rows
        addresses = np.frombuffer(leaf.chunks, CHUNK)["address"].tolist()
        return sum(not any(source.read(addresses[row // height] + row % height * size, 2)) for row in rows)
    size = array.id.get_storage_size()
    if leaf.form.dtype == "|O" and array.id.get_offset() and size == leaf.rows * _VLEN_DESCRIPTOR.itemsize:
        return int(np.sum(np.frombuffer(source.read(array.id.get_offset(), size), _VLEN_DESCRIPTOR)["length"] == 0))
    # Counting takes a read of every frame here, so it is done only if a few show the need.
    if all(row_bytes(array[row]) for row in tried):
        return 0
    return sum(not row_bytes(array[row]) for row in rows)
