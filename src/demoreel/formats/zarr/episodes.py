"""Cut a replay buffer at `meta/episode_ends`, and say which steps of each episode an array lacks."""

import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from demoreel.dataset.column import Gap
from demoreel.errors import DataError, Problem, counted
from demoreel.formats.zarr import DATA
from demoreel.formats.zarr.arrays import Array, Loss
from demoreel.storage import limits

_MAX_META_BYTES = 1 << 20


@dataclass(frozen=True)
class Episodes:
    """Those with readable steps."""

    numbers: np.ndarray  # positions in `episode_ends`
    first_rows: np.ndarray
    lengths: np.ndarray

    @cached_property
    def ids(self) -> list[str]:
        return [f"episode_{number}" for number in self.numbers.tolist()]

    def gaps(self, losses: Sequence[Loss]) -> dict[int, Gap]:
        """An episode is readable up to its first lost row. `losses` ascend."""
        gaps: dict[int, Gap] = {}
        ends = self.first_rows + self.lengths
        for start, stop, reason in losses:
            for episode in range(ends.searchsorted(start, "right"), self.first_rows.searchsorted(stop)):
                gaps.setdefault(episode, Gap(max(0, start - self.first_rows.item(episode)), reason))
        return gaps

    def readable(self, losses: Sequence[Sequence[Loss]]) -> "Episodes":
        """Without those of which every array lacks the first row."""
        kept = np.zeros(len(self.numbers), bool)
        for of_array in losses:
            has_start = np.ones_like(kept)
            for start, stop, _ in of_array:
                has_start[self.first_rows.searchsorted(start) : self.first_rows.searchsorted(stop)] = False
            kept |= has_start
        return Episodes(self.numbers[kept], self.first_rows[kept], self.lengths[kept])


def read_ends(array: Array) -> np.ndarray:
    if array.losses:
        raise DataError(array.losses[0].reason)
    spec = array.spec
    limits.require_within(array.where, "episodes", spec.shape[0], limits.MAX_EPISODE_STEPS)
    if spec.shape[1:] in ((), (1,)) and spec.dtype.kind in "iuf":
        ends = array.values(0, spec.shape[0]).reshape(-1).astype(np.float64)
        if (np.isfinite(ends) & (ends == ends.round())).all() and (lengths := np.diff(ends, prepend=0)).min(
            initial=0
        ) >= 0:
            limits.require_within(
                array.where, "steps in an episode", int(lengths.max(initial=0)), limits.MAX_EPISODE_STEPS
            )
            return ends.astype(np.int64)
    text = f"{array.where} is not a rising list of row numbers. Restore the array that the recorder wrote."
    raise DataError(Problem(text, "bad-metadata", file=array.where))


def cut(ends: np.ndarray, most_rows: int) -> Episodes:
    edges = np.concatenate([[0], ends]).clip(max=most_rows)
    numbers = np.flatnonzero(np.diff(edges))
    return Episodes(numbers, edges[numbers], np.diff(edges)[numbers])


def row_mismatches(arrays: Mapping[str, Array], ends: np.ndarray) -> tuple[dict[str, Problem], list[str]]:
    """A problem for each array whose rows are not the steps, and the keys of those that are too far off to read.

    An interrupted recording leaves arrays an episode apart. Beyond that, one may be at another rate, and then none of
    its rows is where the episodes say.
    """
    steps, longest = int(ends.max(initial=0)), int(np.diff(ends, prepend=0).max(initial=0))
    rows = {key: array.spec.shape[0] for key, array in arrays.items()}
    problems = {
        key: Problem(
            f"{arrays[key].where} has {counted(count, 'row')}, but meta/episode_ends gives {counted(steps, 'step')}. "
            "An interrupted recording or a bad merge leaves that.",
            "missing-rows" if count < steps else "bad-metadata",
            file=arrays[key].where,
            field=key,
            expected=steps,
            found=count,
        )
        for key, count in rows.items()
        if count != steps
    }
    is_apart = {key: abs(count - steps) > longest or not steps / 2 < count < steps * 2 for key, count in rows.items()}
    return problems, [key for key in problems if is_apart[key] and len(set(rows.values())) > 1]


def has_steps(array: Array, ends: np.ndarray) -> bool:
    """An array under `data/` with one row, or one for each episode, describes them instead."""
    rows = array.spec.shape[0]
    return array.name.startswith(DATA) and (rows == (ends[-1] if len(ends) else 0) or rows not in (1, len(ends)))


@dataclass(frozen=True)
class EpisodeMeta:
    """The attributes, the episode's row of each array that has one for each, and other small arrays whole."""

    attributes: dict[str, Any]
    arrays: list[Array]
    numbers: np.ndarray
    listed: int

    def __call__(self, episode: int) -> dict[str, Any]:
        meta, number = deepcopy(self.attributes), self.numbers.item(episode)
        for array in self.arrays:
            rows, *shape = array.spec.shape
            start, stop = (number, number + 1) if rows == self.listed else (0, rows)
            if (stop - start) * math.prod(shape) * array.spec.dtype.itemsize > _MAX_META_BYTES:
                continue
            if loss := next((loss for loss in array.losses if loss.start < stop and start < loss.stop), None):
                raise DataError(loss.reason)
            values = array.values(start, stop)
            meta[array.name.partition("/")[2]] = values if len(values) != 1 else values[0] if shape else values.item()
        return meta
