"""Describe the thousands of like arrays of a file from their headers, once HDF5 has described one of them."""

import math
import struct
from functools import lru_cache
from itertools import product, repeat
from operator import gt
from typing import Any, NamedTuple

from demoreel.formats.hdf5.headers import Headers, Pattern
from demoreel.formats.hdf5.index import Form
from demoreel.formats.hdf5.leaves import Leaf, filters_of, is_plain_numbers, largest_chunk, read_by_offset, step_bytes

_MOST_MODELS = 16  # for one name
_CHUNK = struct.Struct("<qq")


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
