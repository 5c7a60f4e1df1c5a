"""What to read around each sample's step."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

_MAX_OFFSET = 2**40  # far past any episode, and safe from overflow


@dataclass(frozen=True, init=False)
class Window:
    """One entry of a sample.

    `offsets` count steps from the sample's own. A list gives a time axis and a `<name>_is_pad` mask, which is true
    where an offset lies outside the episode and the edge step stands in. A single int gives neither.
    `size` resizes frames to (height, width). `dtype` casts values as `astype` does, without scaling.
    """

    field: str
    offsets: int | tuple[int, ...]
    size: tuple[int, int] | None
    dtype: np.dtype | None

    def __init__(
        self,
        field: str,
        offsets: int | Iterable[int] = 0,
        *,
        size: tuple[int, int] | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        if not isinstance(field, str):
            raise TypeError(f"A window's field is a name such as 'action', not {field!r}.")
        object.__setattr__(self, "field", field)
        object.__setattr__(self, "offsets", _checked_offsets(field, offsets))
        object.__setattr__(self, "size", None if size is None else _checked_size(field, size))
        object.__setattr__(self, "dtype", None if dtype is None else _checked_dtype(field, dtype))


def _checked_offsets(field: str, offsets: int | Iterable[int]) -> int | tuple[int, ...]:
    def step(offset: SupportsIndex) -> int:
        if abs(number := operator.index(offset)) > _MAX_OFFSET:
            raise ValueError(f"Window({field!r}): the offset {number} is past the limit of {_MAX_OFFSET:,} steps.")
        return number

    try:
        if not isinstance(offsets, Iterable) or getattr(offsets, "ndim", 1) == 0:
            return step(offsets)  # type: ignore[arg-type]
        steps = tuple(map(step, offsets))
    except TypeError:
        raise TypeError(f"Window({field!r}): offsets are whole steps, such as 0 or [-1, 0], not {offsets!r}.") from None
    if not steps:
        raise ValueError(f"Window({field!r}): offsets is empty. Give at least one step.")
    return steps


def _checked_size(field: str, size: tuple[int, int]) -> tuple[int, int]:
    try:
        height, width = map(operator.index, size)
    except (TypeError, ValueError):
        height = width = 0
    if min(height, width) < 1:
        raise ValueError(f"Window({field!r}): size is (height, width) in whole pixels, not {size!r}.")
    return height, width


def _checked_dtype(field: str, dtype: DTypeLike) -> np.dtype:
    try:
        if np.dtype(dtype).kind in "buif":
            return np.dtype(dtype).newbyteorder("=")
    except TypeError:
        pass
    raise TypeError(f"Window({field!r}): dtype is a NumPy number type, such as 'float32', not {dtype!r}.")
