"""How the values of each action dimension are spread over a dataset."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from demoreel.dataset.field import Field
from demoreel.dataset.view import View
from demoreel.errors import DataError
from demoreel.tools.stats.compute import _Rows

_BINS = 40
_MOST_DIMENSIONS = 128


@dataclass(frozen=True)
class Histogram:
    """Of the finite values, in equal bins from `low` to `high`. Without any, both are None."""

    label: str
    low: float | None
    high: float | None
    counts: list[int]


@dataclass(frozen=True)
class FieldHistograms:
    key: str
    dimensions: list[Histogram]
    problem: str  # what is left out, and why


def action_histograms(data: View) -> list[FieldHistograms]:
    """Exact counts, which are cached until the data changes."""
    return [
        _of_field(data, key)
        for key, field in data.fields.items()
        if key in data.roles.action and field.dtype.kind in "buif" and 0 < math.prod(field.shape) <= _MOST_DIMENSIONS
    ]


def dimension_labels(field: Field) -> list[str]:
    """The recorded name of each value in a step, or else its index."""
    if field.names and len(field.names) == math.prod(field.shape):
        return list(field.names)
    return [str(list(index)) if index else "value" for index in np.ndindex(field.shape)]


def _of_field(data: View, key: str) -> FieldHistograms:
    try:
        found = data.remember(("histograms", key, _BINS), lambda: _measure(_Rows(data, key)))
    except DataError as error:
        return FieldHistograms(key, [], str(error))
    labelled = zip(dimension_labels(data.fields[key]), found["dimensions"], strict=True)
    dimensions = [Histogram(label, *rest) for label, rest in labelled]
    return FieldHistograms(key, dimensions, found["gap"] and f"Leaves out {found['gap']}")


def _measure(rows: _Rows) -> dict[str, Any]:
    width = math.prod(rows.field.shape)
    low, high, counts = np.full(width, np.inf), np.full(width, -np.inf), np.zeros(width * _BINS, np.int64)
    for block in rows.blocks():
        values, finite = _as_table(block)
        low = np.minimum(low, values.min(0, where=finite, initial=np.inf))
        high = np.maximum(high, values.max(0, where=finite, initial=-np.inf))
    half_span = np.where(high > low, high / 2 - low / 2, 1)  # halves cannot overflow
    for block in rows.blocks():
        values, finite = _as_table(block)
        dimensions = finite.nonzero()[1]
        shares = (values[finite] / 2 - low[dimensions] / 2) / half_span[dimensions]
        bins = np.minimum(shares * _BINS, _BINS - 1).astype(np.int64)
        counts += np.bincount(dimensions * _BINS + bins, minlength=len(counts))
    each = zip(low.tolist(), high.tolist(), counts.reshape(width, _BINS).tolist(), strict=True)
    return {"dimensions": [one if any(one[2]) else (None, None, one[2]) for one in each], "gap": rows.gap}


def _as_table(block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    values = block.reshape(len(block), -1).astype(np.float64)
    return values, np.isfinite(values)
