"""Learn from h5py what one array holds and where its bytes lie."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5a, h5d, h5i, h5s, h5t, h5z

from demoreel.errors import DataError
from demoreel.formats.hdf5.h5_files import H5PY_ERRORS, plain
from demoreel.formats.hdf5.index import Form, Storage
from demoreel.formats.hdf5.rows import row_bytes
from demoreel.storage import limits
from demoreel.storage.files import SourceFile

_MAX_ROWS = 1 << 48
_SMALLEST_FRAME_BYTES = 64
_FRAMES_TRIED = 4
_VLEN_DESCRIPTOR = np.dtype([("length", "<u4"), ("place", "V12")])
_OWN_PIPELINES: dict[tuple[int, ...], Storage] = {
    (): "raw",
    (h5z.FILTER_DEFLATE,): "gzip",
    (h5z.FILTER_SHUFFLE, h5z.FILTER_DEFLATE): "shuffled gzip",
}


class Leaf(NamedTuple):
    form: Form
    rows: int = -1
    written: int = 0
    chunk_rows: int = 1
    chunks: Sequence[tuple[int, int]] = ()
    empty_frames: int = 0


def describe(array: h5d.DatasetID, holder: SourceFile, where: str) -> Leaf:
    shape = array.shape or ()
    rows = shape[0] if shape else -1
    limits.require_within(where, "rows", max(rows, 0), _MAX_ROWS)
    form, is_plain = _form_of_type(array.get_type().encode())
    leaf = Leaf(form._replace(shape=(*shape[1:], *form.shape), names=_names(array)), rows)
    if form.content == "unread" or rows <= 0:
        return leaf
    leaf = _located(array, leaf, is_plain)
    if leaf.written and _may_be_frames(leaf.form):
        with suppress(*H5PY_ERRORS):  # a read of the field will tell
            leaf = _as_frames(h5py.Dataset(array), leaf, holder)
    if leaf.form.content == "frames" and leaf.form.frame is None:
        return leaf._replace(form=_unread("its rows are bytes of unknown meaning, or frames that do not decode"))
    return leaf


def _unread(why: str) -> Form:
    return Form("unread", why_unread=why)


@lru_cache(256)
def _form_of_type(encoded: bytes) -> tuple[Form, bool]:
    """The form of one element, and whether its bytes in the file are those that NumPy would hold."""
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
            names = plain(h5py.Dataset(array).attrs["names"])
            if isinstance(names, list) and all(isinstance(name, str) for name in names):
                return tuple(names)
    return None


def _located(array: h5d.DatasetID, leaf: Leaf, is_plain: bool) -> Leaf:
    properties = array.get_create_plist()
    layout = properties.get_layout()
    if layout == h5d.VIRTUAL or properties.get_external_count():
        kind = "virtual" if layout == h5d.VIRTUAL else "external"
        return leaf._replace(form=_unread(f"it has {kind} storage, where HDF5 would fill in for absent files"))
    if layout == h5d.CHUNKED:
        return _chunked(array, properties, leaf, is_plain)
    size = array.get_storage_size()
    if not size and _step_bytes(leaf.form):
        return leaf
    if layout == h5d.CONTIGUOUS and is_plain and 0 < size == leaf.rows * _step_bytes(leaf.form):
        return Leaf(leaf.form._replace(storage="raw"), leaf.rows, leaf.rows, leaf.rows, [(array.get_offset(), size)])
    return leaf._replace(written=leaf.rows)


def _step_bytes(form: Form) -> int:
    return math.prod(form.shape) * np.dtype(form.dtype).itemsize


def _chunked(array: h5d.DatasetID, properties: Any, leaf: Leaf, is_plain: bool) -> Leaf:
    (height, *tile), step = properties.get_chunk(), array.shape[1:]
    bands = -(-leaf.rows // height)
    tiles = math.prod(-(-size // side) for size, side in zip(step, tile, strict=True))
    storage = _OWN_PIPELINES.get(tuple(properties.get_filter(n)[0] for n in range(properties.get_nfilters())))
    by_offset = storage is not None and is_plain and tuple(tile) == step and _addresses_are_reliable(array)
    if not tiles or (not by_offset and array.get_num_chunks() == bands * tiles):
        return leaf._replace(written=leaf.rows, chunk_rows=height)
    chunks = sorted(_stored_chunks(array)) if _lists_chunks_right(array) else []
    counts = Counter(chunk.chunk_offset[0] // height for chunk in chunks)
    whole = next(band for band in range(bands + 1) if band == bands or counts[band] < tiles)
    leaf = leaf._replace(written=min(whole * height, leaf.rows), chunk_rows=height)
    size = height * _step_bytes(leaf.form)
    unusual = any(chunk.filter_mask or any(chunk.chunk_offset[1:]) or chunk.size > 2 * size + 64 for chunk in chunks)
    if storage is None or not by_offset or unusual or size > limits.MAX_STEP_BYTES:
        return leaf
    places = [(chunk.byte_offset, chunk.size) for chunk in chunks[:whole]]
    return leaf._replace(form=leaf.form._replace(storage=storage), chunks=places)


def _lists_chunks_right(array: h5d.DatasetID) -> bool:
    """HDF5 gives wrong positions if the only dimension without a limit is not the first."""
    unlimited = [limit == h5s.UNLIMITED for limit in array.get_space().get_simple_extent_dims(True)]
    return unlimited[0] or sum(unlimited) != 1


def _addresses_are_reliable(array: h5d.DatasetID) -> bool:
    """Versions of HDF5 differ on whether a chunk's address counts the user block."""
    return h5i.get_file_id(array).get_create_plist().get_userblock() == 0 and _lists_chunks_right(array)


def _stored_chunks(array: h5d.DatasetID) -> list[Any]:
    if not hasattr(array, "chunk_iter"):  # HDF5 before 1.12.3
        return [array.get_chunk_info(number) for number in range(array.get_num_chunks())]
    chunks: list[Any] = []
    array.chunk_iter(chunks.append)
    return chunks


def _may_be_frames(form: Form) -> bool:
    if _step_bytes(form) > limits.MAX_STEP_BYTES:
        return False
    if form.content == "numbers":
        return form.dtype == "|u1" and form.shape[1:] in ((), (1,)) and _step_bytes(form) >= _SMALLEST_FRAME_BYTES
    return not form.shape and (form.dtype == "|O" or _step_bytes(form) >= _SMALLEST_FRAME_BYTES)


def _as_frames(array: h5py.Dataset, leaf: Leaf, holder: SourceFile) -> Leaf:
    """The leaf as encoded frames if it holds such, and otherwise as it is."""
    from demoreel.media.images import decode_image, looks_encoded

    tried = sorted({*range(min(_FRAMES_TRIED, leaf.written)), leaf.written // 2, leaf.written - 1})
    for row in tried:
        data = row_bytes(array[row])
        if data and not looks_encoded(data) and leaf.form.content != "frames":
            return leaf
        if data:
            leaf = leaf._replace(form=leaf.form._replace(content="frames"))
            with suppress(DataError):
                frame = decode_image(data, holder.path)
                form = leaf.form._replace(frame=(frame.shape, frame.dtype.str))
                return leaf._replace(form=form, empty_frames=_empty_frames(array, leaf, holder, tried))
    return leaf


def _empty_frames(array: h5py.Dataset, leaf: Leaf, holder: SourceFile, tried: list[int]) -> int:
    rows, source = range(leaf.written), holder.open()
    if leaf.form.storage == "raw":
        size, height = _step_bytes(leaf.form), leaf.chunk_rows
        return sum(not any(source.read(leaf.chunks[row // height][0] + row % height * size, 2)) for row in rows)
    size = array.id.get_storage_size()
    if leaf.form.dtype == "|O" and array.id.get_offset() and size == leaf.rows * _VLEN_DESCRIPTOR.itemsize:
        return int(np.sum(np.frombuffer(source.read(array.id.get_offset(), size), _VLEN_DESCRIPTOR)["length"] == 0))
    # Counting takes a read of every frame here, so it is done only if a few show the need.
    if all(row_bytes(array[row]) for row in tried):
        return 0
    return sum(not row_bytes(array[row]) for row in rows)
