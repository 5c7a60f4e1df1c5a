"""Columns made from another: turned, resized or cast."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from demoreel.dataset.column import Column, DecodedColumn
from demoreel.dataset.field import Field
from demoreel.errors import DataError

FLIPS = {"vertical": (0,), "horizontal": (1,), "both": (0, 1)}


class _PerFrame(DecodedColumn):
    def __init__(self, inner: Column, field: Field, change: Callable[[np.ndarray], np.ndarray]) -> None:
        super().__init__(field, inner.starts, inner.gaps)
        self._inner = inner
        self._change = change
        self.is_video = inner.is_video

    def holes(self) -> Mapping[int, str]:
        return self._inner.holes()

    def prepare(self) -> None:
        self._inner.prepare()

    def each(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        return map(self._change, self._inner.each(rows))

    def absent(self, rows: np.ndarray) -> np.ndarray | None:
        return self._inner.absent(rows)


class _Cast(Column):
    def __init__(self, inner: Column, dtype: np.dtype) -> None:
        super().__init__(replace(inner.field, dtype=dtype), inner.starts, inner.gaps)
        self._inner = inner
        self.in_memory = inner.in_memory

    def prepare(self) -> None:
        self._inner.prepare()

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        stored = np.empty(out.shape, self._inner.field.dtype)
        self._inner.read(rows, stored)
        if stored.dtype.kind == "f" and out.dtype.kind != "f" and not np.isfinite(stored).all():
            raise DataError(f"it is absent or not finite, which {out.dtype} cannot hold. Leave it as floats.")
        np.copyto(out, stored, casting="unsafe")

    def absent(self, rows: np.ndarray) -> np.ndarray | None:
        return self._inner.absent(rows)


def cast(column: Column, dtype: np.dtype) -> Column:
    return column if column.field.dtype == dtype else _Cast(column, dtype)


def flipped(column: Column, flip: str) -> Column:
    return _PerFrame(column, column.field, lambda frame: np.flip(frame, FLIPS[flip]))


def red_and_blue_swapped(column: Column) -> Column:
    order = [2, 1, 0, 3][: column.field.shape[2]]
    return _PerFrame(column, column.field, lambda frame: frame[..., order])


def channels_last(column: Column) -> Column:
    channels, height, width = column.field.shape
    return _PerFrame(
        column, replace(column.field, shape=(height, width, channels)), lambda frame: frame.transpose(1, 2, 0)
    )


def resizer(field: Field) -> Callable[[np.ndarray, tuple[int, int]], np.ndarray]:
    from demoreel.media.resize import resize_bilinear, resize_nearest

    return resize_bilinear if field.kind == "image" else resize_nearest


def resized(column: Column, size: tuple[int, int]) -> Column:
    if column.field.shape[:2] == size and not isinstance(column, DecodedColumn):  # encoded frames can differ in size
        return column
    resize = resizer(column.field)
    field = replace(column.field, shape=(*size, *column.field.shape[2:]))
    return _PerFrame(column, field, lambda frame: resize(frame, size))
