"""Measure statistics and histograms of a dataset's fields, or statistics of what a model is given."""

import math
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from demoreel.dataset.column import first_failure, read_values, starts_of
from demoreel.dataset.field import Dimension, Field, dimension_labels
from demoreel.dataset.view import DatasetLike, View, view_of
from demoreel.errors import DataError, DataWarning, counted, unknown_name
from demoreel.formats.opening import open as open_dataset
from demoreel.runtime.executors import map_shards
from demoreel.sampling.action_rewrites import FIELDS, rewrite_of, with_rewrites
from demoreel.sampling.batches import reader_of
from demoreel.sampling.samples import ReaderOutput, Samples
from demoreel.storage.locations import Location
from demoreel.tools.stats.files import check_layout, grippers_among, mask_of, save_stats, with_roles
from demoreel.transforms.pipeline import error_context
from demoreel.transforms.statistics import (
    COUNTS,
    MOST_DIMENSIONS,
    Stats,
    arrays_of,
    measure,
    stats_from_json,
    stats_to_json,
    with_names,
    with_notes,
)

_BINS = 40
_MOST_HISTOGRAMS = 128
_BLOCK_BYTES = 4 << 20


def stats(
    data: DatasetLike | Samples | str | os.PathLike[str],
    fields: str | Iterable[str] | None = None,
    *,
    quantiles: bool = True,
    images: bool = False,
    frames: int = 100,
    seed: int = 0,
) -> dict[str, Stats]:
    """Measure exact statistics for each field and dimension, in float64. They are cached until the data changes.

    Args:
        data: A dataset (a split or selection too) or its path. Or samples, to measure each key as the model
            gets it: after all transforms, and without padding.
        fields: What to measure. With none, every numeric field of up to 1,024 values a step.
        quantiles: False leaves them out, which saves time on large data.
        images: Also measure every image and depth field. Unless this is set or one is named, no frame is decoded.
            They are measured per channel, and uint8 colour on a scale of 0 to 1.
        frames: How many frames of each such field to draw.
        seed: Decides which frames are drawn.

    Returns:
        The `Stats` of each field, by its key.

    Raises:
        DataError: If a field does not exist, or a step is corrupt.

    Warns:
        DataWarning: If steps are left out because the files lack them.

    Examples:
        >>> found = dr.stats("demos.hdf5")
        >>> found["state"].mean[:2].tolist(), found["state"].max[:2].tolist()
        ([2.375, 1.5], [4.75, 3.0])
    """
    for name, value, least in (("frames", frames, 1), ("seed", seed, 0)):
        if not isinstance(value, Integral) or value < least:
            raise ValueError(f"{name} must be a whole number, at least {least}, not {value!r}.")
    keys = None if fields is None else [fields] if isinstance(fields, str) else list(fields)
    if isinstance(data, Samples):
        if images:
            raise ValueError("Image statistics are measured on a dataset. Pass the dataset in place of its samples.")
        return _measure_samples(data, keys, quantiles)
    if isinstance(data, str | os.PathLike):
        data = open_dataset(data)
    if not isinstance(data, DatasetLike):
        raise TypeError(f"stats takes a dataset, its path or a Samples, not {type(data).__name__}.")
    data = view_of(data)
    found, keys = {}, chosen_fields(data, keys, images)
    of_field = partial(_cached_stats, data, quantiles=bool(quantiles), frames=int(frames), seed=int(seed))
    # A cluster takes a field as a whole, so its sums are added in the same order as here.
    for key, (measured, gap) in zip(keys, map_shards(of_field, keys, "Measuring", threads=0), strict=True):
        found[key] = with_names(measured, None if data.fields[key].is_picture else data.fields[key].names)
        if gap:
            warnings.warn(f"The statistics of {key!r} leave out {gap}", DataWarning, stacklevel=2)
    return found


def side_by_side(parts: Sequence[Stats]) -> Stats:
    """Combine the statistics of several fields into those of the vector that joins them."""
    if len(parts) == 1:
        return parts[0]
    shared = [name for name in arrays_of(parts[0]) if all(name in arrays_of(part) for part in parts)]
    totals = {name: total for name, total in parts[0].notes.items() if name in ("episodes", "steps")}
    return Stats(
        notes=totals, **{name: np.concatenate([arrays_of(part)[name].ravel() for part in parts]) for name in shared}
    )


def action_mask(data: View, keys: Sequence[str], loader: str) -> list[bool]:
    """Flag the dimensions that Octo or OpenVLA normalizes, in the action that joins these fields."""
    if list(keys) == [FIELDS[loader]] and (rewrite := rewrite_of(data, loader)):
        width = data.fields[keys[0]].shape[0]
        return [at not in rewrite.grippers and at - width not in rewrite.grippers for at in range(width)]
    fields = [data.fields[key] for key in keys]
    known = [one for field in fields for one in field.dimensions or [Dimension()] * math.prod(field.shape)]
    if len(fields[0].shape) > 1 or not grippers_among(known):
        return [True] * len(known)
    return mask_of(side_by_side(list(stats(data, keys).values())), known, loader)


class FilePlan:
    """Which fields go under which names in a statistics file. It is checked before anything is measured.

    Args:
        names: The name in the file of each field.
        by_role: Also put the action and the state under the names that the layout's tool looks for.
        rewrite: For Octo and OpenVLA, take the action as their loaders rewrite it.
    """

    def __init__(
        self, data: View, names: Mapping[str, str], layout: str, dataset: str | None, by_role: bool, rewrite: bool
    ) -> None:
        entries: dict[str, tuple[str, ...]] = {name: (key,) for key, name in names.items()}
        if by_role:
            entries = with_roles(data.roles, entries, layout)
        check_layout(layout, list(entries), dataset)
        self._mask = None
        if layout in FIELDS:
            if rewrite and entries["action"] == data.roles.action and rewrite_of(data, layout):
                data, entries["action"] = with_rewrites(data, [FIELDS[layout]]), (FIELDS[layout],)
            self._mask = {"action": action_mask(data, entries["action"], layout)}
        self._entries, self._layout, self._dataset = entries, layout, dataset
        self.data = data  # with the rewritten action, if that is taken
        self.keys = [*names, *(key for keys in entries.values() for key in keys)]

    def save(self, found: Mapping[str, Stats], file: Location) -> None:
        """Write the file from the statistics of `keys`, replacing whatever is there."""
        joined = {name: side_by_side([found[key] for key in keys]) for name, keys in self._entries.items()}
        save_stats(joined, file, self._layout, dataset=self._dataset, mask=self._mask, overwrite=True)


def _measure_samples(samples: Samples, keys: list[str] | None, quantiles: bool) -> dict[str, Stats]:
    schema = reader_of(samples).recipe.schema
    numeric = [key for key, spec in schema.items() if spec.field.kind == "numeric" and spec.at_padding is None]
    for key in keys or []:
        if key not in numeric:
            raise unknown_name("numeric key", key, numeric, "A sample")

    def measure_key(key: str) -> Stats:
        reader = reader_of(samples)
        with error_context(f"Statistics of {key!r}"):
            found = _with_totals(ReaderOutput(reader).measure(key, quantiles, padding=False), reader.data)
        return with_names(found, reader.recipe.schema[key].field.names)

    chosen = numeric if keys is None else keys
    return dict(zip(chosen, map_shards(measure_key, chosen, "Measuring", threads=0), strict=True))


def _with_totals(found: Stats, data: View) -> Stats:
    return with_notes(found, episodes=len(data), steps=int(data.lengths.sum()))


def chosen_fields(data: View, keys: list[str] | None, images: bool) -> list[str]:
    if keys is None:
        keys = [key for key, field in data.fields.items() if _is_plain(field)]
    if images:
        keys = [*keys, *(key for key, field in data.fields.items() if field.kind in ("image", "depth"))]
    for key in keys:
        if (field := data.fields[key]).dtype.kind not in "buif":
            held = "text" if field.kind == "text" else field.dtype
            raise ValueError(f"{key!r} holds {held}, which has no statistics. Choose fields that hold numbers.")
    return list(dict.fromkeys(keys))


def _is_plain(field: Field) -> bool:
    return field.kind == "numeric" and field.dtype.kind in "buif" and math.prod(field.shape) <= MOST_DIMENSIONS


def _cached_stats(data: View, key: str, quantiles: bool, frames: int, seed: int) -> tuple[Stats, str]:
    draw = (frames, seed) if data.fields[key].is_picture else None

    def build() -> dict[str, Any]:
        rows = _ReadableRows(data, key)
        found = _measure_pixels(rows, quantiles, *draw) if draw else _measure_values(rows, quantiles)
        return {"stats": stats_to_json(found, notes=True), "gap": rows.gap}

    stored = data.remember(("stats", key, quantiles, draw), build)
    return _with_totals(stats_from_json(stored["stats"]), data), stored["gap"]


class _ReadableRows:
    """The readable rows of one field in a dataset's episodes, numbered from 0."""

    def __init__(self, data: View, key: str) -> None:
        self._source, self._key = data.source, key
        self._column = column = data.source.column(key)
        self.field = column.field
        column.prepare()  # which may find more gaps
        lengths = np.diff(column.starts)
        readable = lengths.copy()
        for episode, gap in column.gaps.items():
            readable[episode] = min(gap.first_step, lengths[episode])
        lost = (lengths - readable)[data.episodes]
        self.lost, self.gap = int(lost.sum()), ""
        if self.lost:
            first = column.gaps[data.episodes.item(lost.nonzero()[0][0])]
            self.gap = f"{counted(self.lost, 'unreadable step')}. {first.reason}"
        self._first_rows = column.starts[data.episodes]
        self._starts = starts_of(readable[data.episodes])

    def __len__(self) -> int:
        return self._starts.item(-1)

    def blocks(self) -> Iterator[np.ndarray]:
        size = max(1, _BLOCK_BYTES // max(64, self.field.nbytes))
        for start in range(0, len(self), size):
            rows = self._with_values(self._in_column(np.arange(start, min(start + size, len(self)))))
            try:
                out = read_values(self._column, rows)
            except DataError as error:
                position, cause = first_failure(self._column, rows) or (0, error)
                raise self._read_error(rows.item(position), cause) from cause.__cause__
            self._column.release()  # or a mapped column would end up resident as a whole
            yield out

    def each(self, positions: np.ndarray) -> Iterator[np.ndarray]:
        rows = self._with_values(np.sort(self._in_column(positions)))
        frames = self._column.each(rows)
        for row in rows.tolist():
            try:
                yield next(frames)
            except DataError as error:
                raise self._read_error(row, error) from error.__cause__

    def _with_values(self, rows: np.ndarray) -> np.ndarray:
        """Leave out the absent rows of integers, which cannot be read. Absent floats read as NaN."""
        absent = None if self.field.dtype.kind == "f" else self._column.absent(rows)
        return rows if absent is None else rows[~absent]

    def _in_column(self, positions: np.ndarray) -> np.ndarray:
        episodes = self._starts.searchsorted(positions, side="right") - 1
        return self._first_rows[episodes] + positions - self._starts[episodes]

    def _read_error(self, row: int, cause: Exception) -> DataError:
        episode = int(self._column.starts.searchsorted(row, side="right")) - 1
        return self._source.read_error(self._key, episode, row - self._column.starts.item(episode), cause)


def _measure_values(rows: _ReadableRows, quantiles: bool) -> Stats:
    found: dict[str, Any] = arrays_of(measure(rows.blocks, rows.field.shape, quantiles))
    return Stats(**{**found, "skipped": len(rows) - found["count"] + rows.lost})


def _measure_pixels(rows: _ReadableRows, quantiles: bool, frames: int, seed: int) -> Stats:
    drawn = np.random.default_rng(seed).choice(len(rows), min(frames, len(rows)), replace=False)
    channels = math.prod(rows.field.shape[2:])
    found = measure(lambda: (frame.reshape(-1, channels) for frame in rows.each(drawn)), (channels,), quantiles)
    divisor = 255 if rows.field.kind == "image" and rows.field.dtype == np.uint8 else 1
    scaled = {name: array if name in COUNTS else array / divisor for name, array in arrays_of(found).items()}
    return Stats(notes={"frames": len(drawn), "seed": seed, "divisor": divisor}, **scaled)


@dataclass(frozen=True)
class Histogram:
    """The counts of a dimension's finite values in equal bins from `low` to `high`. Without any, both are None."""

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
    """Count exactly how each dimension of the action is spread. The result is cached until the data changes."""
    histograms = []
    for key, field in data.fields.items():
        if key in data.roles.action and field.dtype.kind in "buif" and 0 < math.prod(field.shape) <= _MOST_HISTOGRAMS:
            try:
                found = data.remember(("histograms", key, _BINS), partial(_count_bins, data, key))
            except DataError as error:
                histograms.append(FieldHistograms(key, [], str(error)))
                continue
            labelled = zip(dimension_labels(field), found["dimensions"], strict=True)
            dimensions = [Histogram(label, *rest) for label, rest in labelled]
            histograms.append(FieldHistograms(key, dimensions, found["gap"] and f"Leaves out {found['gap']}"))
    return histograms


def _count_bins(data: View, key: str) -> dict[str, Any]:
    rows, width = _ReadableRows(data, key), math.prod(data.fields[key].shape)
    bounds = arrays_of(_measure_values(rows, quantiles=False))
    low, high, counts = bounds["min"].ravel(), bounds["max"].ravel(), np.zeros(width * _BINS, np.int64)
    half_span = np.where(high > low, high / 2 - low / 2, 1)  # halves cannot overflow
    for block in rows.blocks():
        values = block.reshape(len(block), width).astype(np.float64)
        finite = np.isfinite(values)
        dimensions = finite.nonzero()[1]
        shares = (values[finite] / 2 - low[dimensions] / 2) / half_span[dimensions]
        bins = np.minimum(shares * _BINS, _BINS - 1).astype(np.int64)
        counts += np.bincount(dimensions * _BINS + bins, minlength=len(counts))
    each = zip(low.tolist(), high.tolist(), counts.reshape(width, _BINS).tolist(), strict=True)
    return {"dimensions": [one if any(one[2]) else (None, None, one[2]) for one in each], "gap": rows.gap}
