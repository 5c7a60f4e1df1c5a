"""Scan a column in blocks of whole episodes, so that memory stays bounded and the work is done on arrays."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from demoreel.dataset.column import Column, first_failure, read_values, runs, starts_of
from demoreel.errors import UNREADABLE

_BLOCK_VALUES = 1 << 20


@dataclass(frozen=True)
class Block:
    """Some rows of a column, at least one: the episode, the step and the values [rows, dimensions] of each."""

    episodes: np.ndarray
    steps: np.ndarray
    values: np.ndarray

    @cached_property
    def numbers(self) -> np.ndarray:
        """The values as float64, with NaN for those that are not finite."""
        numbers = self.values.astype(np.float64)
        numbers[np.isinf(numbers)] = np.nan
        return numbers

    @cached_property
    def edges(self) -> np.ndarray:
        """The first row of each episode, and then the total."""
        return np.flatnonzero(np.diff(self.episodes, prepend=-1, append=-1))

    @cached_property
    def follows(self) -> np.ndarray:
        """For each row but the last, whether the next is the next step of the same episode."""
        return (np.diff(self.episodes) == 0) & (np.diff(self.steps) == 1)

    def by_episode(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Split ascending `rows` into one array for each episode that has some."""
        return (rows[start:stop] for start, stop in runs(self.episodes[rows]))


class Failure(NamedTuple):
    """The first step of an episode that could not be read."""

    episode: int
    step: int
    error: Exception


def blocks_of(column: Column, episodes: np.ndarray) -> Iterator[Block | Failure]:
    """Read distinct `episodes` in order, skipping those that have a gap and the rows that are marked as absent."""
    column.prepare()  # which may find more gaps
    episodes = episodes[~np.isin(episodes, list(column.gaps))]
    values_before = starts_of(np.diff(column.starts)[episodes])[:-1] * max(8, math.prod(column.field.shape))
    for start, stop in runs(values_before // _BLOCK_VALUES):
        yield from _read(column, episodes[start:stop])
        column.release()


def _read(column: Column, episodes: np.ndarray) -> Iterator[Block | Failure]:
    counts = column.starts[episodes + 1] - column.starts[episodes]
    owners = episodes.repeat(counts)
    steps = np.arange(len(owners)) - starts_of(counts)[:-1].repeat(counts)
    rows = column.starts[owners] + steps
    try:
        if (absent := column.absent(rows)) is not None:
            owners, steps, rows = owners[~absent], steps[~absent], rows[~absent]
        if not len(rows):
            return
        values = read_values(column, rows)
    except UNREADABLE as error:
        if len(episodes) == 1:
            position, cause = first_failure(column, rows) or (0, error)
            yield Failure(episodes.item(0), steps.item(position), cause)
        else:
            for half in np.array_split(episodes, 2):
                yield from _read(column, half)
    else:
        yield Block(owners, steps, values.reshape(len(rows), -1))
