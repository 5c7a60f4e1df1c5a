"""Check the positions that callers give, counting negative ones from the end as Python does."""

import operator
from collections.abc import Iterable
from typing import SupportsIndex

import numpy as np

from demoreel.errors import counted


def checked_position(position: SupportsIndex, count: int, noun: str) -> int:
    number = operator.index(position)
    if not -count <= number < count:
        raise IndexError(f"There is no {noun} {number}: positions count from 0, over {counted(count, noun)}.")
    return number % count


def checked_positions(positions: Iterable[int], count: int, noun: str) -> np.ndarray:
    numbers = np.asarray(positions if hasattr(positions, "__array__") else list(positions))
    if numbers.ndim != 1 or (numbers.size and numbers.dtype.kind not in "iu"):
        hint = " For a mask, pass numpy.flatnonzero(mask)." if numbers.dtype == bool else ""
        raise TypeError(f"Give {noun} positions as a flat list of integers, not {numbers.dtype} {numbers.shape}.{hint}")
    if not numbers.size:
        return np.empty(0, np.int64)
    for extreme in (numbers.min(), numbers.max()):
        checked_position(extreme, count, noun)
    return numbers.astype(np.int64) % count
