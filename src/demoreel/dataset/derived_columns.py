"""Columns whose values are worked out from another's: cast, reordered, joined, turned, resized or rewritten."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from demoreel.dataset.column import (
    NO_HOLES,
    ChangedColumn,
    Column,
    Gap,
    Holes,
    read_through_each,
    read_values,
    readable_rows,
    runs,
    starts_of,
)
from demoreel.dataset.field import MIXED_FLIP, Dimension, Dimensions, Field, order_by_name, rotation_width
from demoreel.dataset.source import ORIGINS, Fact, Meaning, Origin
from demoreel.errors import DamageError, Problem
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
    dimensions = field.dimensions and _reorder_dimensions(field.dimensions, order) if is_vector else None
    ordered = replace(field, shape=wanted.shape, names=wanted.names, dimensions=dimensions)
    return ChangedColumn(column, lambda rows: rows[..., order].reshape(len(rows), *wanted.shape), ordered)


def _reorder_dimensions(dimensions: Dimensions, order: list[int]) -> Dimensions:
    """A rotation keeps its form, such as "quat_xyzw", only if its dimensions stay together and in their order."""
    result, start = list(dimensions), 0
    while start < len(result):
        width = rotation_width(result[start].part) or 1
        own, moved_to = list(range(start, start + width)), order.index(start)
        if order[moved_to : moved_to + width] != own:
            result[start : start + width] = [one._replace(part="rotation") for one in result[start : start + width]]
        start += width
    return tuple(result[place] for place in order)


class JoinedColumn(Column):
    """Fields side by side, in a dtype that holds them all. With `ahead`, a step has the values of the next one.

    The last step then has its own, which as a command means to stay.
    """

    def __init__(self, parts: Mapping[str, Column], lengths: np.ndarray, ahead: bool = False) -> None:
        super().__init__(_joined_field({key: column.field for key, column in parts.items()}), starts_of(lengths))
        self._parts, self._ahead = list(parts.values()), int(ahead)
        self.in_memory = all(part.in_memory for part in self._parts)
        self._find_gaps()

    def prepare(self) -> None:
        for part in self._parts:
            part.prepare()
        self._find_gaps()

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        start = 0
        for part in self._parts:
            own, width = self._rows_of(part, rows), math.prod(part.field.shape)
            absent = part.absent(own) if part.field.dtype.kind != "f" and out.dtype.kind == "f" else None
            present = np.ones(len(rows), bool) if absent is None else ~absent
            part.read(own[present], values := np.empty((present.sum(), *part.field.shape), part.field.dtype))
            _require_exact(values, out.dtype)
            out[present, start : start + width] = values.reshape(len(values), width)
            if absent is not None:
                out[absent, start : start + width] = np.nan
            start += width

    def absent(self, rows: np.ndarray) -> np.ndarray | None:
        marks = [own for part in self._parts if (own := part.absent(self._rows_of(part, rows))) is not None]
        return np.logical_or.reduce(marks) if marks else None

    def holes(self) -> Holes:
        if not any(part.holes() for part in self._parts):
            return NO_HOLES
        rows, reasons = np.arange(self.starts[-1]), dict[int, Problem]()
        for part in self._parts:
            own, holes = self._rows_of(part, rows), part.holes()
            is_hole = holes.covers(own)
            if self.field.dtype.kind == "f" and (absent := part.absent(own)) is not None:  # these read as NaN
                is_hole &= ~absent
            reasons |= {row: holes[own.item(row)] for row in np.flatnonzero(is_hole).tolist()}
        return Holes.of(reasons)

    def _rows_of(self, part: Column, rows: np.ndarray) -> np.ndarray:
        episodes = self.starts.searchsorted(rows, side="right") - 1
        wanted = part.starts[episodes] + rows - self.starts[episodes] + self._ahead
        return np.minimum(wanted, part.starts[episodes + 1] - 1)

    def _find_gaps(self) -> None:
        found = [(gap, episode) for part in self._parts for episode, gap in part.gaps.items()]
        found.sort(key=lambda pair: -pair[0].first_step)  # so that an episode's earliest gap is the one that stays
        self.gaps = {episode: Gap(max(0, gap.first_step - self._ahead), gap.reason) for gap, episode in found}


def _require_exact(values: np.ndarray, dtype: np.dtype) -> None:
    """NumPy joins 64-bit integers and floats as float64, which rounds large ones, such as times in nanoseconds."""
    if values.dtype.kind in "iu" and values.dtype.itemsize == 8 and dtype.kind == "f":
        for number in values[abs(values.astype(dtype)) >= 2 ** (np.finfo(dtype).nmant + 1)].tolist():
            if float(number) != number:
                raise DamageError(
                    f"it joins the integer {number} to other types, and {dtype} would round it. Keep that field apart."
                )


def _joined_field(parts: Mapping[str, Field]) -> Field:
    """Dimensions keep their names if all have one and no two are alike. Otherwise each begins with its field's key."""
    names: list[str] = []
    own: list[str] = []
    dimensions: list[Dimension] = []
    for key, field in parts.items():
        width = math.prod(field.shape)
        named = field.names if field.names and len(field.names) == width else ()
        own += named
        names += [key] if width == 1 and not named else [f"{key}.{name}" for name in named or range(width)]
        dimensions += field.dimensions or [Dimension()] * width
    units = {field.unit for field in parts.values()}
    return Field(
        (len(names),),
        np.result_type(*(field.dtype for field in parts.values())),
        names=tuple(own if len(set(own)) == len(names) else names),
        unit=units.pop() if len(units) == 1 else None,
        dimensions=tuple(dimensions) if any(map(any, dimensions)) else None,
    )


def joined_origins(meaning: Meaning, key: str, parts: Sequence[str]) -> dict[Fact, Origin]:
    """Give each fact about a joined field the highest authority that it has in any part."""
    known = {
        fact: [meaning.origins[fact, part] for part in parts if (fact, part) in meaning.origins]
        for fact in ("units", "names", "dimensions")
    }
    return {(fact, key): max(origins, key=ORIGINS.index) for fact, origins in known.items() if origins}


class ChangedEpisodes(ChangedColumn):
    """Some episodes have other values. Each one's function is given rows and their values, which it changes."""

    def __init__(self, inner: Column, changes: Mapping[int, Callable[[np.ndarray, np.ndarray], None]]) -> None:
        super().__init__(inner, lambda values: values)
        self._changes = changes

    each = Column.each

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        self.inner.read(rows, out)
        episodes = self.locate(rows)[0]
        for start, stop in runs(episodes):
            if change := self._changes.get(episodes.item(start)):
                change(rows[start:stop], out[start:stop])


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
