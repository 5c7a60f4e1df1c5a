"""Read rows of indexed arrays: by offset where their storage allows, which needs neither h5py's lock nor the GIL."""

import math
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np

from demoreel.dataset.column import runs
from demoreel.errors import DamageError
from demoreel.formats.hdf5.files import as_name, open_as_stream, open_file
from demoreel.formats.hdf5.index import Form, Index
from demoreel.storage.scattered import read_scattered

_RAW_COLOUR_SHAPES = {math.prod(shape): shape for shape in ((480, 640, 3), (720, 1280, 3))}
_FILE_ENDS = (b"\xff\xd9", b"IEND\xaeB`\x82")  # of JPEG and of PNG


def read_rows(index: Index, leaves: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """Fill `out[i]` with row `rows[i]` of the leaf `leaves[i]`. The rows must be written ones of `out`'s shape."""
    if not out.size:
        return
    records = index.leaves.take(leaves)
    numbers = records["form"]
    distinct = [numbers[0]] if (numbers == numbers[0]).all() else np.unique(numbers)
    for number in distinct:
        form = index.forms[number]
        if len(distinct) == 1 and out.dtype == form.dtype:
            _read_alike(index, form, leaves, records, rows, out)
        else:
            slots = np.flatnonzero(numbers == number)
            stored = np.empty((len(slots), *form.shape), form.dtype)
            _read_alike(index, form, leaves[slots], records[slots], rows[slots], stored)
            out[slots] = stored


def read_leaf(index: Index, leaf: int, rows: np.ndarray | None = None) -> np.ndarray:
    """Read these rows of one leaf as they are stored, or by default all that are written."""
    form = index.form(leaf)
    rows = np.arange(index.leaves["written"][leaf]) if rows is None else rows
    out = np.empty((len(rows), *form.shape), form.dtype)
    read_rows(index, np.full(len(rows), leaf), rows, out)
    return out


def read_band(index: Index, leaf: int, band: int) -> np.ndarray:
    """Read all the written rows of the chunks that lie side by side at `band`, without a second copy of them."""
    form, record = index.form(leaf), index.leaves[leaf]
    first = band * int(record["chunk_rows"])
    stop = min(first + int(record["chunk_rows"]), int(record["written"]))
    if form.storage == "library":
        with _file_of(index, np.array([leaf])) as file:
            return file[as_name(index.paths[leaf])][first:stop]
    return _read_band(index, form, leaf, record["first_chunk"] + band * len(_tiles(form)), 0, stop - first)


def row_bytes(row: Any) -> bytes:
    """Strip the padding from a row that holds an encoded frame. JPEG and PNG never end in a zero, as others may."""
    from demoreel.media.images import looks_encoded

    data = row if isinstance(row, bytes) else row.tobytes()
    trimmed = data.rstrip(b"\0")
    return trimmed if not trimmed or looks_encoded(trimmed) else data


def raw_colours(path: str, row: Any) -> np.ndarray | None:
    """The frame in a row that holds pixels in place of a file, as some of RoboMIND's do. None for any other row.

    The pixels are what OpenCV's decoder gives for the files beside them, so they are turned to match what ours gives.
    """
    from demoreel.media.images import looks_encoded

    if "rgb_images/" not in path or not isinstance(row, np.ndarray) or row.size not in _RAW_COLOUR_SHAPES:
        return None
    is_file = looks_encoded(row[:16].tobytes()) and row_bytes(row).endswith(_FILE_ENDS)
    return None if is_file else np.ascontiguousarray(row.reshape(_RAW_COLOUR_SHAPES[row.size])[..., ::-1])


def _read_alike(
    index: Index, form: Form, leaves: np.ndarray, records: np.ndarray, rows: np.ndarray, out: np.ndarray
) -> None:
    bands, within = np.divmod(rows, records["chunk_rows"])
    if form.storage == "library":
        _read_with_h5py(index, leaves, rows, bands, out)
    elif form.storage == "raw":
        _read_raw(index, records["holder"], records["first_chunk"] + bands, within, out)
    else:
        for first_chunk, slots in _group(records["first_chunk"] + bands * len(_tiles(form))):
            first, stop = int(within[slots].min()), int(within[slots].max()) + 1
            out[slots] = _read_band(index, form, leaves[slots[0]], first_chunk, first, stop)[within[slots] - first]


def _read_raw(index: Index, holders: np.ndarray, chunks: np.ndarray, within: np.ndarray, out: np.ndarray) -> None:
    """Make one read for each stretch of rows that lie one after another in a file."""
    memory = out.reshape(len(out), -1).view(np.uint8)
    size = memory.shape[1]
    addresses = index.chunks["address"][chunks] + within * size
    distances = np.where(holders[1:] == holders[:-1], np.diff(addresses), -1)
    edges = np.flatnonzero(np.concatenate([[True], distances != size, [True]]))
    starts, stops = edges[:-1], edges[1:]
    # A padded window repeats its edge row. Copying it costs less than a read for each repeat.
    is_repeat = np.concatenate([[False], distances == 0])[starts] & (stops - starts == 1)
    starts, stops = starts[~is_repeat], stops[~is_repeat]
    stretches = np.stack([holders[starts], addresses[starts], starts * size, stops * size], axis=1)
    in_file_order = stretches[np.lexsort((addresses[starts], holders[starts]))]
    read_scattered(index.holders, in_file_order, memory.reshape(-1).data)
    following = np.append(starts[1:], len(out))
    for stop, end in np.stack([stops, following], axis=1)[stops < following].tolist():
        memory[stop:end] = memory[stop - 1]


def _group(keys: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each distinct key, and the positions that have it."""
    order = np.argsort(keys, kind="stable")
    return ((keys.item(order[start]), order[start:stop]) for start, stop in runs(keys[order]))


@lru_cache(64)
def _tiles(form: Form) -> list[tuple[tuple[slice, ...], ...]]:
    """List each chunk of a band: its place in the rows, and the part of it that lies inside them."""
    axes = [
        [(slice(start, start + side), slice(size - start)) for start in range(0, size, side)]
        for size, side in zip(form.shape, form.tile, strict=True)
    ]
    every_row = [(slice(None), slice(None))]
    return [tuple(zip(*spans, strict=True)) for spans in product(every_row, *axes)]


def _read_band(index: Index, form: Form, leaf: int, first_chunk: int, first: int, stop: int) -> np.ndarray:
    """Read the rows `first` to `stop` from the one chunk, or the tiles side by side, that hold them."""
    record, tiles = index.leaves[leaf], _tiles(form)
    file, height, dtype = index.holders[record["holder"]].open(), int(record["chunk_rows"]), np.dtype(form.dtype)
    size = math.prod(form.tile) * dtype.itemsize
    out = np.empty((stop - first, *form.shape), dtype)
    chunks = index.chunks[first_chunk : first_chunk + len(tiles)].tolist()
    try:
        for (address, stored_size), (place, inside) in zip(chunks, tiles, strict=True):
            if form.storage == "raw tiles":
                values = np.frombuffer(file.read(address + first * size, len(out) * size), dtype)
            else:
                values = _inflate(file.read(address, stored_size), form, height * size).reshape(height, -1)[first:stop]
            if form.tile == form.shape:
                return values.reshape(out.shape)
            out[place] = values.reshape(len(out), *form.tile)[inside]
    except (zlib.error, ValueError) as error:
        raise DamageError(f"{index.where(leaf)} has a corrupt chunk ({error}). Copy the file again.") from error
    return out


def _inflate(data: bytearray, form: Form, size: int) -> np.ndarray:
    """Unpack the whole chunk, even where its first rows would do, because only its end has the checksum."""
    memory = np.frombuffer(zlib.decompress(data, bufsize=size), np.uint8).reshape(size)  # at any other size it copies
    if form.storage == "shuffled gzip":
        memory = memory.reshape(np.dtype(form.dtype).itemsize, -1).T.ravel()
    return memory.view(form.dtype)


def _read_with_h5py(index: Index, leaves: np.ndarray, rows: np.ndarray, bands: np.ndarray, out: np.ndarray) -> None:
    for _, in_part in _group(index.leaves["part"][leaves]):
        with _file_of(index, leaves[in_part]) as file:
            for leaf, in_leaf in _group(leaves[in_part]):
                array = file[as_name(index.paths[leaf])]
                slots = in_part[in_leaf]
                for span in _spans(slots[np.argsort(rows[slots])], rows, bands):
                    first, last = rows.item(span[0]), rows.item(span[-1])
                    out[span] = array[first : last + 1][rows[span] - first]


def _file_of(index: Index, leaves: np.ndarray) -> AbstractContextManager[Any]:
    """Open the file of leaves that are all in one part with h5py."""
    records = index.leaves.take(leaves)
    for holder in np.unique(records["holder"]):
        index.holders[holder].require_unchanged()
    return (open_file if records["linked"].any() else open_as_stream)(index.file(leaves.item(0)))


def _spans(slots: np.ndarray, rows: np.ndarray, bands: np.ndarray) -> list[np.ndarray]:
    """Split slots in row order where neither a chunk is shared nor a row follows, so each chunk is decoded once."""
    apart = (np.diff(rows[slots]) > 1) & (np.diff(bands[slots]) > 0)
    return np.split(slots, np.flatnonzero(apart) + 1)
