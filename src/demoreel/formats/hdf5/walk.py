"""Build the index of one file by visiting each of its groups and arrays.

A file may have thousands of like arrays. Once HDF5 has described one, the others are described from their headers.
"""

import math
import struct
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import product, repeat
from operator import gt
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5d, h5f, h5g, h5l, h5o

from demoreel.dataset.field import as_text
from demoreel.errors import Problem
from demoreel.formats.hdf5 import hints
from demoreel.formats.hdf5.h5_files import H5PY_ERRORS, opened
from demoreel.formats.hdf5.headers import Group, Headers, Pattern
from demoreel.formats.hdf5.index import CHUNK, LEAF, Form, Index, Part
from demoreel.formats.hdf5.leaves import (
    Leaf,
    describe,
    filters_of,
    is_plain_numbers,
    largest_chunk,
    read_by_offset,
    step_bytes,
)
from demoreel.runtime.threads import Once
from demoreel.storage import limits
from demoreel.storage.files import SourceFile
from demoreel.storage.locations import as_path, is_remote

_MOST_MODELS = 16  # for one name
_CHUNK = struct.Struct("<qq")
# Groups that each link twice to the next make a small file with billions of paths.
MAX_VISITS_PER_GROUP = 100
_NOTHING = Leaf(Form("unread"))


class Whole(NamedTuple):
    """An array with all of its rows written."""

    form: Form
    rows: int
    chunk_rows: int
    chunks: bytes  # CHUNK records


class _Model(NamedTuple):
    pattern: Pattern
    form: Form  # as if left to HDF5, if it is chunked
    row_bytes: int
    filters: tuple[int, ...]


class Models:
    def __init__(self, headers: Headers, file_size: int) -> None:
        self._headers, self._file_size = headers, file_size
        self._by_name: dict[bytes, list[_Model]] = {}

    def describe(self, name: bytes, header: bytearray) -> Whole | None:
        for model in self._by_name.get(name, ()):
            if found := self._like(model, header):
                return found
        return None

    def learn(self, name: bytes, array: Any, leaf: Leaf, address: int, header: bytearray) -> None:
        """Take an array for a model, if its header alone gives what HDF5 has said of it."""
        known = self._by_name.setdefault(name, [])
        if len(known) == _MOST_MODELS or not is_plain_numbers(array, leaf):
            return
        if pattern := self._headers.pattern(address, header):
            form = leaf.form._replace(storage="library" if pattern.is_chunked else "raw", tile=())
            model = _Model(pattern, form, step_bytes(form), filters_of(array.get_create_plist()))
            if self._like(model, header) == (leaf.form, leaf.written, leaf.chunk_rows, leaf.chunks.tobytes()):
                known.append(model)

    def _like(self, model: _Model, header: bytearray) -> Whole | None:
        if not (found := model.pattern.match(header)):
            return None
        rows, address, extent = found
        if model.pattern.is_chunked:
            return self._chunked(model, rows, address, struct.unpack(f"<{len(extent) // 4}I", extent))
        size = rows * model.row_bytes
        is_sound = int.from_bytes(extent, "little") == size and 0 < address <= self._file_size - size
        return Whole(model.form, rows, rows, _CHUNK.pack(address, size)) if is_sound else None

    def _chunked(self, model: _Model, rows: int, tree: int, chunk: tuple[int, ...]) -> Whole | None:
        stored = self._headers.chunks(tree, len(chunk))
        if not stored or not all(chunk):
            return None
        shape = (rows, *model.form.shape)
        if any(map(gt, chunk[1:], shape[1:])):  # damage, unless that axis may grow
            return None
        unfiltered_bytes = math.prod(chunk) * model.row_bytes // math.prod(model.form.shape)
        if not model.filters and any(one[0] != unfiltered_bytes for one in stored):
            return None
        if len(stored) != math.prod([-(-size // side) for size, side in zip(shape, chunk, strict=True)]):
            return None
        if [one[2:-2] for one in stored] != list(product(*map(range, repeat(0), shape, chunk))):
            return None
        if any(not 0 < one[-1] <= self._file_size - one[0] for one in stored):
            return None
        form, largest = _form_of_chunks(model.form, chunk, model.filters)
        if form is None or any(one[0] > largest or one[1] for one in stored):
            return Whole(model.form, rows, chunk[0], b"")
        return Whole(form, rows, chunk[0], b"".join([_CHUNK.pack(one[-1], one[0]) for one in stored]))


@lru_cache(4096)
def _form_of_chunks(form: Form, chunk: tuple[int, ...], filters: tuple[int, ...]) -> tuple[Form | None, int]:
    found = read_by_offset(form, chunk, filters)
    return found, largest_chunk(found, chunk[0]) if found else 0


def index_file(file: SourceFile) -> Index:
    with opened(file) as handle:
        walk = _Walk(file)
        walk.root(handle)
    return Index(
        [Part(file, 0, len(walk.paths), walk.hints)],
        list(walk.holders),
        list(walk.forms),
        walk.paths,
        np.array(walk.leaves, LEAF),
        np.frombuffer(walk.chunks, CHUNK),
        walk.broken_links,
    )


def _member(parent: Callable[[], Any], name: bytes) -> Any:
    return h5o.open(parent(), name)


class _Walk:
    def __init__(self, file: SourceFile) -> None:
        self.paths: list[str] = []
        self.leaves: list[tuple[int, ...]] = []
        self.chunks = bytearray()  # of CHUNK records, as tiles can run to millions
        self.forms: dict[Form, int] = {}
        self.holders = {file: 0}
        self.hints: dict[str, dict[str, Any]] = {}
        self.broken_links: list[str] = []
        self._file = file
        self._visits = 0
        self._groups: set[tuple[str, object]] = set()
        self._headers = Headers(file)
        self._models = Models(self._headers, file.size)

    def root(self, handle: h5py.File) -> None:
        root, creation = handle["/"].id, handle.id.get_create_plist()
        if not creation.get_userblock() and creation.get_sizes() == (8, 8):
            address = h5g.get_objinfo(root).objno[0]
            if plain := self._headers.group(address, self._headers.peek(address)):
                self._plain_group(plain, address, "", lambda: root)
                return
        self.group(root, "", self._file, False)

    def _plain_group(self, group: Group, address: int, prefix: str, open_group: Callable[[], Any]) -> None:
        """The same as `group` finds, but HDF5 opens only what the headers leave open."""
        self._require_no_loop(address, prefix, self._file)
        own = Once(open_group)
        if not hints.NAMES.isdisjoint(map(as_text, group.attributes)):
            self._note(prefix, hints.of_group(h5py.Group(own())))
        if not group.members and prefix:
            self._add(prefix, _NOTHING, self._file, False)
        for name, place in group.members:
            path, header = prefix + as_text(name), self._headers.peek(place)
            if array := self._models.describe(name, header):
                self._add_whole(path, array)
            elif inner := self._headers.group(place, header):
                self._plain_group(inner, place, f"{path}/", partial(_member, own, name))
            else:
                child = _member(own, name)
                if (leaf := self._child(child, path, self._file, False)) and as_text(name) not in hints.NAMES:
                    self._models.learn(name, child, leaf, place, header)

    def _add_whole(self, path: str, array: Whole) -> None:
        form, first_chunk = self.forms.setdefault(array.form, len(self.forms)), len(self.chunks) // CHUNK.itemsize
        self.leaves.append((array.rows, array.rows, array.chunk_rows, first_chunk, 0, form, 0, 0, False))
        self.paths.append(path)
        self.chunks += array.chunks

    def group(self, group: h5g.GroupID, prefix: str, holder: SourceFile, linked: bool) -> None:
        self._require_no_loop(h5g.get_objinfo(group).objno, prefix, holder)
        self._note(prefix, hints.of_group(h5py.Group(group)))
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
            self.group(child, f"{path}/", holder, linked)
        elif isinstance(child, h5d.DatasetID):
            leaf = describe(child, holder, f"{self._file.path}: {path}")
            self._add(path, leaf, holder, linked)
            group, _, name = path.rpartition("/")
            if name in hints.NAMES and leaf.form.content != "unread" and leaf.rows <= 1 and not leaf.form.shape:
                self._note(group, hints.of_array(name, h5py.Dataset(child)))
            return leaf
        return None

    def _add(self, path: str, leaf: Leaf, holder: SourceFile, linked: bool) -> None:
        form = self.forms.setdefault(leaf.form, len(self.forms))
        place = (form, 0, self._number(holder), linked)
        first_chunk = len(self.chunks) // CHUNK.itemsize
        self.leaves.append((leaf.rows, leaf.written, leaf.chunk_rows, first_chunk, leaf.empty_frames, *place))
        self.paths.append(path)
        self.chunks += leaf.chunks.tobytes()

    def _number(self, holder: SourceFile) -> int:
        return self.holders.setdefault(holder, len(self.holders))

    def _note(self, group: str, found: dict[str, Any]) -> None:
        if found:
            subject = hints.subject(group.rstrip("/"))
            self.hints[subject] = found | self.hints.get(subject, {})

    def _require_no_loop(self, address: object, prefix: str, holder: SourceFile) -> None:
        limits.require_depth(self._file.path, prefix.count("/"))
        self._number(holder)
        self._visits += 1
        self._groups.add((holder.path, address))
        limit = MAX_VISITS_PER_GROUP * len(self._groups)
        limits.require_within(self._file.path, "paths to groups that link to each other", self._visits, limit)

    def _broken_link(self, path: str, target: bytes | tuple[bytes, bytes], holder: SourceFile) -> None:
        name = as_text(target[0] if isinstance(target, tuple) else target)
        self.broken_links.append(
            Problem(
                f"{self._file.path}: {path} is a link to {name}, which is missing or unreadable.",
                "missing-file",
                file=self._file.path,
            )
        )
        self._add(f"{path}/", _NOTHING, holder, True)
        if isinstance(target, tuple):  # the index must be rebuilt when that file appears or is mended
            wanted = as_path(holder.path).parent / name
            self._number(SourceFile.at(next(place for place in (wanted, *wanted.parents) if place.exists())))
