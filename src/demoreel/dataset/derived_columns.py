"""Columns whose values are worked out from another's: cast, reordered, turned, resized, or rewritten by episode."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from demoreel.dataset.column import ChangedColumn, Column, read_through_each, read_values, readable_rows, starts_of
from demoreel.dataset.field import MIXED_FLIP, Field, order_by_name
from demoreel.errors import DamageError
from demoreel.runtime.threads import Once

FLIPS = {"vertical": (0,), "horizontal": (1,), "both": (0, 1)}


class PerFrameColumn(ChangedColumn):
    """Changes one frame at a time, so that a batch is never held twice and its frames may differ in size."""

    def __init__(self, inner: Column, field: Field, change: Callable[[np.ndarray], np.ndarray]) -> None:
        super().__init__(inner, change, field)
        self.in_memory, self.keeps_place = False, True

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        read_through_each(self, rows, out)

    def each(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        return map(self.change, self.inner.each(rows))


def cast(column: Column, dtype: np.dtype) -> Column:
    def change(stored: np.ndarray) -> np.ndarray:
        if stored.dtype.kind == "f" and dtype.kind != "f" and not np.isfinite(stored).all():
            raise DamageError(f"it is absent or not finite, which {dtype} cannot hold. Leave it as floats.")
        return stored.astype(dtype)

    return column if column.field.dtype == dtype else ChangedColumn(column, change, replace(column.field, dtype=dtype))


def reorder_like(column: Column, wanted: Field) -> Column:
    """Put a column in the order and shape of `wanted`, if that names the same dimensions, or else leave it.

    The shapes may differ by an axis of one, as a trajectory of one point does from a vector.
    """
    field = column.field
    order = order_by_name(field.names, wanted.names)
    is_vector = order is not None and {field.shape, wanted.shape} <= {(len(order),), (1, len(order))}
    if order is None or (field.names, field.shape) == (wanted.names, wanted.shape):
        return column
    if field.shape[-1:] != (len(order),) or not (is_vector or field.shape == wanted.shape):
        return column
    dimensions = field.dimensions and tuple(field.dimensions[place] for place in order) if is_vector else None
    ordered = replace(field, shape=wanted.shape, names=wanted.names, dimensions=dimensions)
    return ChangedColumn(column, lambda rows: rows[..., order].reshape(len(rows), *wanted.shape), ordered)


def flip_frames(column: Column, flip: str) -> Column:
    before = column.field.flip
    axes = set(FLIPS[flip]) ^ set(FLIPS.get(before or "", ()))
    in_all = before if before == MIXED_FLIP else next((name for name, own in FLIPS.items() if set(own) == axes), None)
    return PerFrameColumn(column, replace(column.field, flip=in_all), lambda frame: np.flip(frame, FLIPS[flip]))


def swap_red_and_blue(column: Column) -> ChangedColumn:
    order = [2, 1, 0, 3][: column.field.shape[2]]
    return PerFrameColumn(column, column.field, lambda frame: frame[..., order])


def channels_last(column: Column) -> Column:
    channels, height, width = column.field.shape
    return PerFrameColumn(
        column, replace(column.field, shape=(height, width, channels)), lambda frame: frame.transpose(1, 2, 0)
    )


def resizer(field: Field) -> Callable[[np.ndarray, tuple[int, int]], np.ndarray]:
    from demoreel.media.resize import resize_bilinear, resize_nearest

    return resize_bilinear if field.kind == "image" else resize_nearest


def resize_frames(column: Column, size: tuple[int, int]) -> Column:
    if column.field.shape[:2] == size and not column.sizes_vary:
        return column
    resize = resizer(column.field)
    field = replace(column.field, shape=(*size, *column.field.shape[2:]))
    result = PerFrameColumn(column, field, lambda frame: resize(frame, size))
    result.sizes_vary = False
    return result


class _Rewritten(ChangedColumn):
    """A column whose `change` is given whole episodes. The results stay in memory."""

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
        for episode in range(len(self.starts) - 1):
            if len(rows := readable_rows(self.inner, episode)):
                values[rows[0] : rows[-1] + 1] = self.change(read_values(self.inner, rows))
        return values


def rewrite_episodes(column: Column, rewrite: Callable[[np.ndarray], np.ndarray]) -> Column:
    """`rewrite` takes an episode's values and gives others of the same shape and dtype, which stay in memory."""
    return _Rewritten(column, rewrite)


class _StepNumbers(Column):
    in_memory = True

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        out[...] = self.locate(rows)[1]


def step_numbers(lengths: np.ndarray) -> Column:
    return _StepNumbers(Field((), np.dtype(np.int64)), starts_of(lengths))
