"""Read a column's rows from front to back, in pieces that take little memory."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from demoreel.dataset.column import Column
from demoreel.errors import DamageError, DataError

_READ_BYTES = 2 << 20


class Piece(NamedTuple):
    first_row: int
    values: np.ndarray  # valid until the next piece is taken


def read_span(column: Column, start: int, stop: int) -> Iterator[tuple[int, np.ndarray | DataError]]:
    """Yield each piece's first row and its values; or one row, and why it cannot be read."""
    most = stop - start
    while start < stop:
        try:
            for values in _pieces(column, start, min(start + most, stop)):
                yield start, values
                start += len(values)
            most *= 2
        except DamageError as error:
            if most == 1:
                yield start, error
                start += 1
            most = 1  # the fault may lie in a later row, so go on in small steps


def _pieces(column: Column, start: int, stop: int) -> Iterator[np.ndarray]:
    if column.keeps_place:
        yield from (value[None] for value in column.each(np.arange(start, stop)))
        return
    field = column.field
    most = max(1, _READ_BYTES // max(1, field.nbytes))
    buffer = np.empty((min(most, stop - start), *field.shape), field.dtype)
    for first in range(start, stop, most):
        rows = np.arange(first, min(first + most, stop))
        column.read(rows, buffer[: len(rows)])
        yield buffer[: len(rows)]


def rebatch(pieces: Iterable[Piece], most: int) -> Iterator[Piece]:
    """Yield the same rows in pieces of `most`, or fewer where the next row does not follow."""
    buffer, first, held = np.empty(0), 0, 0
    for first_row, values in pieces:
        if not len(buffer):
            buffer = np.empty((most, *values.shape[1:]), values.dtype)
        for row, value in enumerate(values, first_row):
            if held and (held == most or row != first + held):
                yield Piece(first, buffer[:held])
                held = 0
            first = row - held
            buffer[held] = value
            held += 1
    if held:
        yield Piece(first, buffer[:held])
