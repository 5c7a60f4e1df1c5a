"""Shift and scale numbers: by their statistics, or from one stated range to another."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from demoreel.dataset.field import Dimension
from demoreel.transforms.base import Scaling, Step, Transform, Upstream, freeze, require_choice
from demoreel.transforms.schema import Batch, Dims, Schema, Spec, dim_mask, new_array, numbers_of, without_filler
from demoreel.transforms.statistics import Stats, stats_from_json, stats_to_json

_NEEDED = {"mean_std": ("mean", "std"), "min_max": ("min", "max"), "quantile": ("q01", "q99")}
_NOISE = 1e-6  # a smaller spread counts as none, as does one within the rounding of the values
_RARELY_MOVES = 1e-4  # quantiles this close, and this small a share of the range, would blow up the rare values


@dataclass(frozen=True)
class Normalize(Transform):
    """Normalize each dimension of `key`. A constant one is shifted to 0 and not scaled.

    Args:
        key: The key of the sample to change.
        mode: "mean_std" gives (x - mean) / std. "min_max" maps min and max, and "quantile" q01 and q99, to -1 and 1.
            Where those quantiles all but meet, min and max stand in.
        skip: Dimensions to leave alone, such as a gripper. With none, those that the mask of loaded `stats` names.
        clip: True clips results to [-1, 1], and a number to that bound. Clipped values cannot be restored.
        stats: Statistics to use. With none, they are fitted on the values that reach this transform.
        fit_padding: Fit on padded slots too.

    Examples:
        >>> data, windows = dr.open("demos.hdf5"), {"state": dr.Window("state")}
        >>> samples = dr.Samples(data, windows, [dr.Normalize("state", "min_max", skip=[6])])
        >>> samples.take([0, 19])["state"][:, 0].tolist()
        [-1.0, 1.0]
    """

    key: str
    mode: str = "mean_std"
    _: KW_ONLY
    skip: Dims = ()
    clip: bool | float = False
    stats: Stats | None = None
    fit_padding: bool = False

    def __post_init__(self) -> None:
        require_choice("Normalize's mode", self.mode, _NEEDED)
        if isinstance(self.stats, Mapping):
            if any(isinstance(entry, Stats) for entry in self.stats.values()):
                raise TypeError(f"stats are those of one field. Pass stats=found[FIELD], one of {list(self.stats)}.")
            object.__setattr__(self, "stats", stats_from_json(self.stats))
        if not isinstance(self.stats, Stats | None):
            raise TypeError(f"stats are one field's, such as demoreel.stats(data)['action'], not {self.stats!r}.")
        super().__post_init__()
        if self.skip == () and self.stats is not None and "mask" in self.stats.notes:
            object.__setattr__(self, "skip", freeze(np.flatnonzero(np.logical_not(self.stats.notes["mask"]))))

    def _fit(self, upstream: Upstream) -> "Normalize":
        if self.stats is not None:
            return replace(self, stats=upstream.reorder(self.key, self.stats))
        self._bounds(numbers_of(upstream.schema, self.key))  # mistakes are told before the slow part
        return replace(self, stats=upstream.measure(self.key, self.mode == "quantile", self.fit_padding))

    def _bind(self, schema: Schema) -> Step:
        spec = numbers_of(schema, self.key)
        bounds = self._bounds(spec)
        centre, spread = self._centre_and_spread(spec)
        skipped = dim_mask(self.key, spec.field, self.skip)
        if (unusable := ~(np.isfinite(centre) & np.isfinite(spread) & (spread >= 0)) & ~skipped).any():
            dims = sorted(set(np.atleast_1d(unusable).nonzero()[-1].tolist()))
            raise ValueError(f"dimensions {dims} of {self.key!r} have no usable statistics. List them in skip.")
        constant = is_constant(centre, spread, spec.as_float().field.dtype)
        spec = replace(spec, is_normalized=True)
        # Each dataset is scaled in its own way, so all that stays of a gripper's convention is its direction.
        spec = _rescaled(spec, ~skipped, lambda closed, opened: (-1, 1) if closed < opened else (1, -1))
        step = _affine(self.key, spec, np.where(skipped, 0, centre), np.where(skipped | constant, 1, spread), bounds)
        if self.stats is None or self.stats.min is None or self.stats.max is None:
            return step
        return replace(step, clip=partial(_clip, self.key, self.stats.min, self.stats.max))

    def _bounds(self, spec: Spec) -> tuple[np.ndarray, np.ndarray] | None:
        skipped = dim_mask(self.key, spec.field, self.skip)
        if not (isinstance(self.clip, int | float) and self.clip >= 0):
            raise ValueError(f"clip is True, False or a positive bound, not {self.clip!r}.")
        bound = np.where(skipped, np.inf, float(self.clip))
        return (-bound, bound) if self.clip else None

    def _centre_and_spread(self, spec: Spec) -> tuple[np.ndarray, np.ndarray]:
        if self.stats is None:
            raise ValueError("it has no statistics. Give stats=, or take the recipe from Samples, which fits them.")
        first, second = (self._statistic(self.stats, name, spec) for name in _NEEDED[self.mode])
        if self.mode == "mean_std":
            return first, second
        if self.mode == "quantile" and self.stats.min is not None and self.stats.max is not None:
            least, most = (self._statistic(self.stats, name, spec) for name in _NEEDED["min_max"])
            first, second = quantile_ends(first, second, least, most)
        return (first + second) / 2, (second - first) / 2

    def _statistic(self, stats: Stats, name: str, spec: Spec) -> np.ndarray:
        values = getattr(stats, name)
        if values is None:
            raise ValueError(f"the mode {self.mode!r} needs {name}, which these statistics lack.")
        if values.shape == (1,) and not spec.field.shape:
            return values[0]
        if values.shape not in (spec.field.shape, spec.shape):  # the latter has a row for each slot
            raise ValueError(f"its statistics have the shape {values.shape}, but {self.key!r} has {spec.field.shape}.")
        return values

    def _to_json(self) -> dict[str, Any]:
        return {**super()._to_json(), "stats": self.stats and stats_to_json(self.stats)}


@dataclass(frozen=True)
class Rescale(Transform):
    """Map values linearly, so that the two numbers of `source` become the two of `target`.

    Args:
        key: The key of the sample to change.
        source: Two values as they are, such as a gripper's (open, closed).
        target: What those two become.
        dims: The dimensions to map, by position or name. With none, all.
        clip: Keep the results between the two numbers of `target`.

    Examples:
        >>> data, windows = dr.open("demos.hdf5"), {"action": dr.Window("action", range(4))}
        >>> dr.Samples(data, windows, [dr.Rescale("action", (0, 1), (0, 80), dims=-1)])[8]["action"][:, -1].tolist()
        [80.0, 40.0, 0.0, 0.0]
    """

    key: str
    source: tuple[float, float]
    target: tuple[float, float]
    dims: Dims | None = None
    _: KW_ONLY
    clip: bool = False

    def _bind(self, schema: Schema) -> Step:
        spec = without_filler(numbers_of(schema, self.key), self.key)
        for ends in (self.source, self.target):
            is_pair = np.shape(ends) == (2,) and np.array(ends).dtype.kind in "if"
            if not is_pair or not np.isfinite(ends).all() or ends[0] == ends[1]:
                raise ValueError(f"source and target are each two different numbers, not {ends!r}.")
        chosen = dim_mask(self.key, spec.field, range(spec.width) if self.dims is None else self.dims)
        spread = (self.source[1] - self.source[0]) / (self.target[1] - self.target[0])
        centre = self.source[0] - self.target[0] * spread
        bounds = np.where(chosen, min(self.target), -np.inf), np.where(chosen, max(self.target), np.inf)
        centres, spreads = np.where(chosen, centre, 0), np.where(chosen, spread, 1)
        low, high = sorted(self.target) if self.clip else (-np.inf, np.inf)
        spec = _rescaled(spec, chosen, lambda *ends: ((np.array(ends) - centre) / spread).clip(low, high).round(9))
        return _affine(self.key, spec, centres, spreads, bounds if self.clip else None)


def quantile_ends(
    q01: np.ndarray, q99: np.ndarray, least: np.ndarray, most: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the values that become -1 and 1: the quantiles, or the bounds where those all but meet."""
    narrow = q99 - q01 < _RARELY_MOVES * np.minimum(most - least, np.maximum(1, np.abs(q01)))
    return np.where(narrow, least, q01), np.where(narrow, most, q99)


def is_constant(centre: np.ndarray, spread: np.ndarray, dtype: Any) -> np.ndarray:
    """Mark where a spread is too small to scale by, for values of this type of float."""
    return np.less_equal(spread, np.maximum(_NOISE, 2 * np.finfo(dtype).eps * np.abs(centre)))


def _clip(key: str, least: np.ndarray, most: np.ndarray, batch: Batch) -> None:
    values = batch[key]  # compared, so that a NaN among the values or the bounds changes nothing
    batch[key] = np.where(values < least, least, np.where(values > most, most, values)).astype(values.dtype)


def _rescaled(spec: Spec, chosen: np.ndarray, new_ends: Callable[[float, float], Iterable[float]]) -> Spec:
    """Return the spec once its `chosen` dimensions are scaled. `new_ends` converts a gripper's two values."""
    known = list(spec.field.dimensions or ())
    for place, one in enumerate(known):
        if chosen.flat[place] and one.closed is not None and one.open is not None:
            known[place] = Dimension(one.motion, one.part, *map(float, new_ends(one.closed, one.open)))
    keeps_unit = all(known and known[place].part == "gripper" for place in np.flatnonzero(chosen))
    return spec.with_field(dimensions=tuple(known) or None, unit=spec.field.unit if keeps_unit else None)


def _affine(
    key: str, spec: Spec, centre: np.ndarray, spread: np.ndarray, bounds: tuple[np.ndarray, np.ndarray] | None
) -> Step:
    """Make the step that computes (x - centre) / spread."""
    spec = spec.as_float()
    dtype = spec.field.dtype
    centre, spread = centre.astype(dtype), spread.astype(dtype)
    low, high = (None, None) if bounds is None else (bound.astype(dtype) for bound in bounds)
    # NumPy is several times faster over a whole window than over many short rows.
    window_centre, window_spread = (np.broadcast_to(part, spec.shape).copy() for part in (centre, spread))
    of_window, of_step = Scaling(window_centre, window_spread, low, high), Scaling(centre, spread, low, high)

    def for_slots(values: np.ndarray) -> Scaling:
        if values.shape[1:] == spec.shape:
            return of_window
        if centre.ndim > len(spec.field.shape):
            raise ValueError(f"{key!r} has statistics for each slot, so it needs its whole shape, {spec.shape}.")
        return of_step

    def forward(batch: Batch) -> None:
        values = batch[key]
        batch[key] = for_slots(values).apply(values, new_array(batch, values.shape, dtype))

    def backward(batch: Batch) -> None:
        shift, scale, *_ = for_slots(batch[key])
        batch[key] = np.multiply(batch[key], scale, dtype=dtype) + shift

    return Step((key,), {key: spec}, forward, backward, exact=bounds is None, scaling=of_window)
