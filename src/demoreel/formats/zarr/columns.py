"""Columns over the arrays of a replay buffer, in which episodes lie one after another."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from demoreel.dataset.column import Column, Gap, starts_of
from demoreel.dataset.derived_columns import channels_last
from demoreel.dataset.small_columns import SmallColumns, episode_values, is_small
from demoreel.formats.conventions import is_channels_first
from demoreel.formats.zarr.arrays import Array
from demoreel.formats.zarr.episodes import Episodes
from demoreel.formats.zarr.survey import field_of


class _Rows(Column):
    def __init__(self, array: Array, starts: np.ndarray, first_rows: np.ndarray, gaps: Mapping[int, Gap]) -> None:
        super().__init__(field_of(array.name, array.spec), starts, gaps)
        self._array, self._first_rows = array, first_rows
        self.codec = array.spec.codecs[-1].name if array.spec.codecs else None

    def prepare(self) -> None:
        self._array.require_decodable()

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        self._array.read(self._in_array(rows), out)

    def each(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        return self._array.each(self._in_array(rows))

    def _in_array(self, rows: np.ndarray) -> np.ndarray:
        episodes, steps = self.locate(rows)
        return self._first_rows[episodes] + steps


def make_column(array: Array, episodes: Episodes, gaps: Mapping[int, Gap], small: SmallColumns) -> Column:
    starts = starts_of(episodes.lengths)
    column = _Rows(array, starts, episodes.first_rows, gaps)
    field = column.field
    if is_small(field) and not array.lacking:
        return small.make(array.name, field, starts, partial(episode_values, column), gaps)
    return channels_last(column) if is_channels_first(array.name, field.shape, field.dtype) else column
