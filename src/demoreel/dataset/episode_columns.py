"""Columns that are worked out an episode at a time."""

from collections.abc import Callable

import numpy as np

from demoreel.dataset.column import ChangedColumn, Column, starts_of
from demoreel.dataset.field import Field
from demoreel.runtime.threads import Once


class _StepNumbers(Column):
    in_memory = True

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        out[...] = self.locate(rows)[1]


class _Rewritten(ChangedColumn):
    """Its `change` is given whole episodes."""

    def __init__(self, inner: Column, rewrite: Callable[[np.ndarray], np.ndarray]) -> None:
        inner.prepare()  # which may find more gaps
        super().__init__(inner, rewrite)
        self.in_memory = True
        self._values = Once(self._rewrite_all)

    def prepare(self) -> None:
        self._values()

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        values = self._values()
        if self.gaps:
            self.locate(rows)
        values.take(rows, 0, out, "clip")

    each = Column.each

    def _rewrite_all(self) -> np.ndarray:
        values = np.zeros((self.starts[-1], *self.field.shape), self.field.dtype)
        for episode, (start, stop) in enumerate(zip(self.starts[:-1], self.starts[1:], strict=True)):
            stop = min(stop, start + self.gaps[episode].first_step) if episode in self.gaps else stop
            if start < stop:
                self.inner.read(np.arange(start, stop), values[start:stop])
                values[start:stop] = self.change(values[start:stop])
        return values


def step_numbers(lengths: np.ndarray) -> Column:
    return _StepNumbers(Field((), np.dtype(np.int64)), starts_of(lengths))


def rewritten(column: Column, rewrite: Callable[[np.ndarray], np.ndarray]) -> Column:
    """`rewrite` takes an episode's values and gives others of the same shape and dtype, which stay in memory."""
    return _Rewritten(column, rewrite)
