"""Columns over the arrays of HDF5 files."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial

import numpy as np

from demoreel.dataset.column import Column, DecodedColumn, runs
from demoreel.dataset.derived_columns import channels_last
from demoreel.dataset.small_columns import SmallColumns, episode_values, is_small
from demoreel.errors import DataError
from demoreel.formats.conventions import is_channels_first
from demoreel.formats.hdf5.fields import StoredField
from demoreel.formats.hdf5.index import Index
from demoreel.formats.hdf5.rows import raw_colours, read_band, read_leaf, read_rows, row_bytes
from demoreel.formats.large_chunks import LARGE_CHUNK_BYTES, LargeChunks

# Rows that are used one by one are read in blocks of about this size, so that they share reads and chunks.
_BLOCK_BYTES = 4 << 20
# A read of fewer rows than this is taken for a shuffled sample, which would not repay putting tiles together.
_FEWEST_SCANNED = 4
_LARGEST_BAND_BYTES = 4 << 30  # HDF5's own limit for one chunk


def make_column(index: Index, key: str, stored: StoredField, small: SmallColumns) -> Column:
    if stored.holds != "arrays":
        return (EncodedFrames if stored.holds == "encoded frames" else _Frames)(index, stored)
    column, field = _Arrays(index, stored), stored.field
    if is_small(field):
        return small.make(key, field, stored.starts, partial(episode_values, column), stored.gaps)
    return channels_last(column) if is_channels_first(key, field.shape, field.dtype) else column


class _Stored(Column):
    def __init__(self, index: Index, stored: StoredField) -> None:
        super().__init__(stored.field, stored.starts, stored.gaps)
        self._index, self._stored = index, stored
        self._bands = LargeChunks[np.ndarray]()

    @cached_property
    def _large_leaves(self) -> frozenset[int]:
        """The leaves in which to read one row is to unpack many others."""
        leaves = self._stored.leaves[self._stored.leaves >= 0]
        heights = self._index.leaves["chunk_rows"][leaves]
        row_size = max(1, self.field.nbytes)
        large = leaves[(heights > max(1, LARGE_CHUNK_BYTES // row_size)) & (heights <= _LARGEST_BAND_BYTES // row_size)]
        forms = {leaf: self._index.form(leaf) for leaf in np.unique(large).tolist()}
        return frozenset(
            leaf for leaf, form in forms.items() if form.content == "numbers" and not form.storage.startswith("raw")
        )

    def _by_band(
        self, leaves: np.ndarray, places: np.ndarray
    ) -> Iterator[tuple[slice, Callable[[], np.ndarray] | None, np.ndarray]]:
        """Stretches of one leaf's rows. One that lies in a large chunk comes with its values, and its rows in them."""
        for start, stop in runs(leaves):
            leaf, own = leaves.item(start), places[start:stop]
            if leaf not in self._large_leaves:
                yield slice(start, stop), None, own
                continue
            form, record = self._index.form(leaf), self._index.leaves[leaf]
            height = int(record["chunk_rows"])
            for first, last in runs(own // height):
                band, within, values = own.item(first) // height, own[first:last] % height, None
                if form.tile == form.shape or last - first >= _FEWEST_SCANNED or (leaf, band) in self._bands:
                    unpack = partial(read_band, self._index, leaf, band)
                    written = min(height, int(record["written"]) - band * height)
                    values = self._bands.share((leaf, band), unpack, within, written)
                yield slice(start + first, start + last), values, within

    def _as_stored(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Each row's leaf, and the row as that holds it."""
        leaves, places = self._places(rows)
        for stretch, band, within in self._by_band(leaves, places):
            leaf, own = leaves.item(stretch.start), places[stretch]
            if band:
                yield from ((leaf, band()[row, ...].copy()) for row in within.tolist())  # a view would pin the chunk
            else:
                for block in self._blocks(leaves[stretch], own):
                    yield from ((leaf, row) for row in read_leaf(self._index, leaf, own[block]))

    def _places(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The leaf of each row, and its row there."""
        episodes, steps = self.locate(rows)
        return self._stored.leaves[episodes], self._stored.first_rows[episodes] + steps

    def _blocks(self, leaves: np.ndarray, places: np.ndarray) -> Iterator[slice]:
        """Rows that share a compressed chunk stay in one block, so that it is decompressed once."""
        records = self._index.leaves.take(leaves)
        is_raw = [self._index.forms[number].storage == "raw" for number in records["form"].tolist()]
        start = 0
        for _, stop in runs(leaves, places // np.where(is_raw, 1, records["chunk_rows"])):
            if (stop - start) * self.field.nbytes >= _BLOCK_BYTES or stop == len(leaves):
                yield slice(start, stop)
                start = stop


class _Arrays(_Stored):
    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        leaves, places = self._places(rows)
        if not self._large_leaves:
            read_rows(self._index, leaves, places, out)
            return
        order = np.lexsort((places, leaves))
        for stretch, band, within in self._by_band(leaves[order], places[order]):
            slots = order[stretch]
            out[slots] = band()[within] if band else read_leaf(self._index, leaves.item(slots[0]), places[slots])

    def each(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        if self._large_leaves:
            yield from (np.asarray(row, self.field.dtype) for _, row in self._as_stored(rows))
        else:
            for block in self._blocks(*self._places(rows)):
                yield from _values(self, rows[block])


class _Frames(_Stored, DecodedColumn):
    """Frames that are encoded in some episodes, or not all of one size."""

    def is_encoded_in(self, episode: int) -> bool:
        leaf = self._stored.leaves.item(episode)
        return leaf >= 0 and self._index.form(leaf).frame is not None

    def each(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        from demoreel.media.images import decode_image

        for leaf, row in self._as_stored(rows):
            if self._index.form(leaf).frame is None:
                yield row.astype(self.field.dtype, copy=False)
            elif (frame := raw_colours(self._index.paths[leaf], row)) is not None:
                yield frame
            else:
                yield decode_image(row_bytes(row), self._index.where(leaf), self.field.shape[2])


class EncodedFrames(_Frames):
    def encoded(self, rows: np.ndarray) -> Iterator[bytes | bytearray]:
        """Each row's JPEG or PNG file, without padding."""
        for leaf, row in self._as_stored(rows):
            if raw_colours(self._index.paths[leaf], row) is not None:
                raise DataError(f"{self._index.where(leaf)} holds a frame as raw pixels, and not as a file.")
            if not (data := row_bytes(row)):
                raise DataError(f"{self._index.where(leaf)} holds an empty frame: the recorder stored no image.")
            yield data


def _values(column: Column, rows: np.ndarray) -> np.ndarray:
    out = np.empty((len(rows), *column.field.shape), column.field.dtype)
    column.read(rows, out)
    return out
