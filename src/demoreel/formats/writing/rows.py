"""Which rows go into which shard, and reading them front to back."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from demoreel.dataset.column import Column, runs, starts_of
from demoreel.errors import DamageError, DataError

_READ_BYTES = 2 << 20


class Span(NamedTuple):
    """Rows that are consecutive both in the source and in the pack."""

    source_row: int
    pack_row: int
    rows: int


class Piece(NamedTuple):
    first_row: int
    values: np.ndarray  # valid until the next piece is taken


def cut(source_rows: np.ndarray, pack_rows: np.ndarray, counts: np.ndarray, most: int) -> Iterator[tuple[Span, ...]]:
    """Share episodes, given by their first rows and counts, among shards of at most `most` rows.

    Only an episode that is longer than a shard is split, so a video is rarely entered in the middle.
    """
    pieces = -(-counts // most)
    episodes = np.repeat(np.arange(len(counts)), pieces)
    steps = (np.arange(len(episodes)) - starts_of(pieces)[episodes]) * most
    source_rows, pack_rows = source_rows[episodes] + steps, pack_rows[episodes] + steps
    before = starts_of(np.minimum(counts[episodes] - steps, most))
    first = 0
    while first < len(episodes):
        last = int(before.searchsorted(before[first] + most, side="right")) - 1
        shifts = (rows[first:last] - before[first:last] for rows in (source_rows, pack_rows))
        joined = [(first + start, first + stop) for start, stop in runs(*shifts)]
        yield tuple(Span(source_rows.item(a), pack_rows.item(a), before.item(b) - before.item(a)) for a, b in joined)
        first = last


def read_span(column: Column, start: int, stop: int) -> Iterator[tuple[int, np.ndarray | DataError]]:
    """Each piece's first row and its values; or one row, and why it cannot be read."""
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


def regrouped(pieces: Iterable[Piece], most: int) -> Iterator[Piece]:
    """The same rows in pieces of `most`, or fewer where the next row does not follow."""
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
