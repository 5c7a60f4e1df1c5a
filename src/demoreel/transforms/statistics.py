"""The statistics of one field, and how they are measured."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from demoreel.errors import suggestion
from demoreel.storage.decoding import Object, decode
from demoreel.transforms.quantiles import Blocks, Sketch, chunks, exact_quantiles

MOST_DIMENSIONS = 1024  # wider fields, such as point clouds, are measured only when named
QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
COUNTS = ("count", "skipped")
# The note on an entry of a file of version 1, which has no names of dimensions. It holds the entry's key.
V1_KEY = "version_1_key"
NAMES = (*COUNTS, "mean", "std", "min", "max", *QUANTILES)
_VALUES_HELD = 1 << 23  # 64 MiB, and as much again while they are sorted


@dataclass(frozen=True, eq=False, init=False)
class Stats:
    """The statistics of one field. Get them from `stats` or `load_stats`, or state your own.

    Each is an array in the shape of one step, or None if it is unknown. Counts are int64 and the rest float64. A
    dimension without a finite value has NaN throughout.

    Args:
        notes: What was measured.
        **given: Any of the statistics by name, as lists or arrays. A count may be one number for all dimensions.

    Attributes:
        count: The number of finite values.
        skipped: The number of NaNs, infinities and absent values, which enter nothing else.
        mean: The mean.
        std: The standard deviation, which divides by `count`.
        min: The least value.
        max: The greatest value.
        q01: The 1st percentile.
        q10: The 10th percentile.
        q50: The median.
        q90: The 90th percentile.
        q99: The 99th percentile.
        notes: What was measured, such as which sample of frames. It takes no part in equality.

    Raises:
        ValueError: If the statistics differ in shape.

    Examples:
        >>> own = dr.Stats(mean=[0, 1], std=[2, 2])
        >>> own.mean.tolist(), own.q99
        ([0.0, 1.0], None)
    """

    count: np.ndarray | None
    skipped: np.ndarray | None
    mean: np.ndarray | None
    std: np.ndarray | None
    min: np.ndarray | None
    max: np.ndarray | None
    q01: np.ndarray | None
    q10: np.ndarray | None
    q50: np.ndarray | None
    q90: np.ndarray | None
    q99: np.ndarray | None
    notes: Mapping[str, Any]

    def __init__(self, *, notes: Mapping[str, Any] | None = None, **given: Any) -> None:
        for name in given:
            if name not in NAMES:
                raise TypeError(_no_such_statistic(name))
        arrays = {name: _as_array(name, value) for name, value in given.items() if value is not None}
        shapes = {name: array.shape for name, array in arrays.items() if array.ndim or name not in COUNTS}
        if len(set(shapes.values())) > 1:
            raise ValueError(f"The statistics of one field must all have one shape, but these have {shapes}.")
        shape = next(iter(shapes.values()), ())
        for name in NAMES:  # a broadcast view is read-only
            object.__setattr__(self, name, np.broadcast_to(arrays[name], shape) if name in arrays else None)
        object.__setattr__(self, "notes", dict(notes or {}))

    def __getitem__(self, name: str) -> np.ndarray | None:
        if name not in NAMES:
            raise KeyError(_no_such_statistic(name))
        return getattr(self, name)

    def __eq__(self, other: object) -> bool:
        return stats_to_json(self) == stats_to_json(other) if isinstance(other, Stats) else NotImplemented

    def __hash__(self) -> int:
        return hash((stats_shape(self), *arrays_of(self)))

    def __repr__(self) -> str:
        shown = (
            f"{name}={np.array2string(array, 10_000, 6, separator=', ')}" for name, array in arrays_of(self).items()
        )
        return f"Stats({', '.join(shown)})"


def arrays_of(stats: Stats) -> dict[str, np.ndarray]:
    """Return the statistics that are known, by name."""
    return {name: array for name in NAMES if (array := stats[name]) is not None}


def stats_shape(stats: Stats) -> tuple[int, ...]:
    """Return the shape that all the statistics share."""
    return next((array.shape for array in arrays_of(stats).values()), ())


def with_notes(stats: Stats, **notes: Any) -> Stats:
    return Stats(notes={**stats.notes, **notes}, **arrays_of(stats))


def with_names(stats: Stats, names: Sequence[str] | None) -> Stats:
    """Note what the dimensions on the last axis are called, if they have names."""
    return with_notes(stats, names=list(names)) if names and stats_shape(stats)[-1:] == (len(names),) else stats


def stats_to_json(stats: Stats, notes: bool = False) -> dict[str, Any]:
    """Make strict JSON, in which unknown statistics are left out, NaN is null, and an infinity is "inf" or "-inf"."""
    stored = {name: _as_lists(array) for name, array in arrays_of(stats).items()}
    return {**stored, "notes": dict(stats.notes)} if notes and stats.notes else stored


def stats_from_json(stored: Mapping[str, Any]) -> Stats:
    # A lone null is the NaN of a field that has no axis.
    values: dict[str, Any] = {
        name: math.nan if value is None else value for name, value in decode(Object, stored, "stats").items()
    }
    return Stats(**values)


def _no_such_statistic(name: object) -> str:
    return f"There is no statistic {name!r}.{suggestion(str(name), NAMES)} They are {', '.join(NAMES)}."


def _as_array(name: str, value: Any) -> np.ndarray:
    try:
        array = np.array(value.tolist() if hasattr(value, "tolist") else value, np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"The statistic {name!r} must be an array of numbers: {error}") from None
    if name == "std" and (array < 0).any():
        raise ValueError(f"The statistic 'std' cannot be negative, but holds {array[array < 0][0]}.")
    if name not in COUNTS:
        return array
    if not ((array >= 0) & (array < 2.0**63) & (array == array.round())).all():
        raise ValueError(f"The statistic {name!r} must hold whole numbers, none below 0.")
    return array.astype(np.int64)


def _as_lists(array: np.ndarray) -> Any:
    values = array.astype(object)
    values[np.isnan(array)], values[array == np.inf], values[array == -np.inf] = None, "inf", "-inf"
    return values.tolist()


class _Moments:
    """Count, mean, spread and bounds per dimension, pooled from parts by the rule of Chan, Golub and LeVeque."""

    def __init__(self, dimensions: int) -> None:
        self.count = np.zeros(dimensions, np.int64)
        self._mean, self._squares = np.zeros(dimensions), np.zeros(dimensions)
        self._min, self._max = np.full(dimensions, np.nan), np.full(dimensions, np.nan)

    def add(self, chunk: np.ndarray) -> None:
        """Take in the values of `chunk` [dimensions, rows], leaving out its NaNs."""
        missing = np.isnan(chunk)
        if some_missing := missing.any():
            count = chunk.shape[1] - missing.sum(axis=1)
        else:
            count = np.full(len(chunk), chunk.shape[1])
        mean = (np.where(missing, 0, chunk) if some_missing else chunk).sum(axis=1) / np.maximum(count, 1)
        centred = chunk - mean[:, None]
        if some_missing:
            centred[missing] = 0
        share = count / np.maximum(self.count + count, 1)
        distance = mean - self._mean
        self._squares += np.einsum("dr,dr->d", centred, centred) + distance * (distance * (self.count * share))
        self._mean += distance * share
        self.count += count
        self._min = np.fmin(self._min, np.fmin.reduce(chunk, axis=1))
        self._max = np.fmax(self._max, np.fmax.reduce(chunk, axis=1))

    def result(self) -> dict[str, np.ndarray]:
        std = np.sqrt(self._squares / np.where(self.count, self.count, np.nan))
        # Rounding must not give a constant dimension a spread, nor a mean other than its value.
        mean, std = self._mean.clip(self._min, self._max), np.where(self._min == self._max, 0, std)
        return {"count": self.count, "mean": mean, "std": std, "min": self._min, "max": self._max}


def measure(blocks: Blocks, shape: tuple[int, ...], quantiles: bool = True, held: int = _VALUES_HELD) -> Stats:
    """Measure the rows that `blocks()` yields as arrays [n, *shape]. It must yield the same rows whenever called.

    That is once if the rows hold at most `held` values or no quantiles are wanted, and otherwise usually twice.
    """
    dimensions = math.prod(shape)
    moments, sketch = _Moments(dimensions), Sketch(max(1, held // max(1, dimensions)))
    rows = 0
    with np.errstate(over="ignore", invalid="ignore"):  # values whose squares overflow have an infinite spread
        for chunk in chunks(blocks, range(dimensions)):
            rows += chunk.shape[1]
            moments.add(chunk)
            if quantiles:
                sketch.add(chunk)
        found = {**moments.result(), "skipped": rows - moments.count}
        if quantiles:
            levels = exact_quantiles(blocks, sketch, moments.count, list(QUANTILES.values()), held)
            found |= dict(zip(QUANTILES, levels.T, strict=True))
    return Stats(notes=None, **{name: array.reshape(shape) for name, array in found.items()})
