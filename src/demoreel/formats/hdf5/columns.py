"""Columns over the arrays of HDF5 files."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from demoreel.dataset.column import Column, DecodedColumn, runs
from demoreel.dataset.derived_columns import channels_last
from demoreel.dataset.small_columns import SmallColumns, episode_values, is_small
from demoreel.errors import DataError
from demoreel.formats.conventions import is_channels_first
from demoreel.formats.hdf5.fields import StoredField
from demoreel.formats.hdf5.index import Index
from demoreel.formats.hdf5.rows import read_leaf, read_rows, row_bytes

# Rows that are used one by one are read in blocks of about this size, so that they share reads and chunks.
_BLOCK_BYTES = 4 << 20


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
            if (stop - start) * self.field._step_bytes >= _BLOCK_BYTES or stop == len(leaves):
                yield slice(start, stop)
                start = stop


class _Arrays(_Stored):
    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        read_rows(self._index, *self._places(rows), out)

    def each(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        for block in self._blocks(*self._places(rows)):
            yield from _values(self, rows[block])


class _Frames(_Stored, DecodedColumn):
    """Frames that are encoded in some episodes, or not all of one size."""

    def each(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        from demoreel.media.images import decode_image

        for leaf, row in self._as_stored(rows):
            if self._index.form(leaf).frame is None:
                yield row.astype(self.field.dtype, copy=False)
            else:
                yield decode_image(row_bytes(row), self._index.where(leaf), self.field.shape[2])

    def _as_stored(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        leaves, places = self._places(rows)
        for start, stop in runs(leaves):
            leaf = leaves.item(start)
            for block in self._blocks(leaves[start:stop], places[start:stop]):
                yield from ((leaf, row) for row in read_leaf(self._index, leaf, places[start:stop][block]))


class EncodedFrames(_Frames):
    def encoded(self, rows: np.ndarray) -> Iterator[bytes | bytearray]:
        """Each row's JPEG or PNG file, without padding."""
        for leaf, row in self._as_stored(rows):
            if not (data := row_bytes(row)):
                raise DataError(f"{self._index.where(leaf)} holds an empty frame: the recorder stored no image.")
            yield data


def _values(column: Column, rows: np.ndarray) -> np.ndarray:
    out = np.empty((len(rows), *column.field.shape), column.field.dtype)
    column.read(rows, out)
    return out
