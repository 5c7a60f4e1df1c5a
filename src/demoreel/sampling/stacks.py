"""Read the small fields of many datasets of a mix in one pass, and not in one round of Python for each dataset.

Datasets are alike if they have the same windows over arrays in memory, and transforms that only scale those and then
move their columns. They differ in numbers alone: episodes, statistics and columns. A `Stack` holds those numbers in
tables with a row for each dataset, and looks them up for each sample. The values stay in each dataset's own array.

This is only a shortcut. It gives the same bits as the datasets' own readers, which serve whatever does not fit it.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from demoreel.dataset.column import starts_of
from demoreel.dataset.small_columns import plain_array
from demoreel.kernels import library
from demoreel.sampling.batches import read_batch
from demoreel.sampling.clocks import Timing
from demoreel.sampling.plan import AnchorIndex
from demoreel.sampling.samples import SampleReader
from demoreel.sampling.window import BoundWindow, is_timed
from demoreel.transforms.arranging import DatasetIndex, Presence
from demoreel.transforms.base import Scaling
from demoreel.transforms.schema import PAD_SUFFIX, Batch

_PIECE_BYTES = 1 << 16  # scaled at once, so that the numbers looked up for a large batch take little memory
_KEEPS_ZERO = (0, 1, -np.inf, np.inf)  # the centre, the spread and the bounds of a column of filler


@dataclass
class _Key:
    """How one dataset makes one key: it takes a window of `values`, scales it, and moves its columns."""

    bound: BoundWindow
    values: np.ndarray
    starts: np.ndarray
    columns: np.ndarray  # for each number of a slot in the result, its place in a row of `values`, or -1 for filler
    is_placed: bool = False
    scalings: list[Scaling] = field(default_factory=list)

    @property
    def form(self) -> Hashable:
        """What must be equal for datasets to share a stack."""
        return self.bound.plan_key, self.values.dtype, tuple(one.low is None for one in self.scalings)

    def placed(self, scaling: Scaling) -> list[np.ndarray]:
        """Move a scaling's numbers to the result's columns, each as [slots, columns], so that it can be done last."""
        spec = self.bound.spec
        slots = math.prod(spec.time)
        parts = [np.broadcast_to(part, spec.shape).reshape(slots, -1) for part in scaling if part is not None]
        return [
            np.where(self.columns < 0, part.dtype.type(filler), part[:, self.columns])
            for part, filler in zip(parts, _KEEPS_ZERO, strict=False)
        ]


@dataclass(frozen=True)
class _Member:
    reader: SampleReader
    keys: dict[str, _Key]
    example: Batch  # of one sample, which shows the entries of a batch, and the values of those that never change

    @property
    def form(self) -> Hashable:
        entries = tuple((name, one.shape, one.dtype) for name, one in self.example.items())
        return entries, tuple((name, key.form) for name, key in self.keys.items())


class Stack:
    """Reads samples of several datasets that are alike, given by their numbers among the `total` of a mix."""

    def __init__(self, members: Mapping[int, _Member], total: int) -> None:
        self._rows = np.full(total, -1)  # of each dataset, in the tables
        self._rows[list(members)] = range(len(members))
        first, *_ = listed = list(members.values())
        self._example = first.example
        timing = first.reader.timing  # never called, since these windows count in steps
        self._windows = {name: _StackedWindow([one.keys[name] for one in listed], timing) for name in first.keys}
        changing = {name + suffix for name in first.keys for suffix in ("", PAD_SUFFIX)}
        self._constants = {
            name: np.concatenate([one.example[name] for one in listed]) for name in first.example.keys() - changing
        }
        # Samples and episodes are numbered on through the datasets. Each dataset's `starts` end with one spare entry.
        indexes = [one.reader.index for one in listed]
        self._first_samples = starts_of([len(index) for index in indexes])[:-1]
        first_episodes = starts_of([len(one.reader.data.source.lengths) + 1 for one in listed])[:-1]
        stretches = [
            (index.episodes + episode, index.ends + sample, index.shifts + sample)
            for index, episode, sample in zip(indexes, first_episodes, self._first_samples, strict=True)
        ]
        self._index = AnchorIndex(*np.concatenate(stretches, axis=1))

    def holds(self, datasets: np.ndarray) -> np.ndarray:
        """Tell which of these datasets are in this stack."""
        return self._rows[datasets] >= 0

    def read(self, datasets: np.ndarray, samples: np.ndarray) -> Batch:
        """Read a batch, given each sample's dataset [B] and its number in that dataset [B]."""
        which = self._rows[datasets]
        episodes, steps = self._index.locate(self._first_samples[which] + samples)
        made = {name: table.take(which, 0) for name, table in self._constants.items()}
        for name, window in self._windows.items():
            made[name], made[name + PAD_SUFFIX] = window.read(which, episodes, steps)
        return {name: made[name].reshape(len(which), *one.shape[1:]) for name, one in self._example.items()}


class _StackedWindow:
    """One key of all datasets in a stack."""

    def __init__(self, keys: Sequence[_Key], timing: Callable[[], Timing]) -> None:
        self._values = [key.values for key in keys]  # keeps the addresses valid
        self._arrays = np.array([(one.ctypes.data, len(one), one[0].size) for one in self._values], np.int64)
        self._columns = np.array([key.columns for key in keys], np.int64)
        [self._planner] = keys[0].bound.planners(np.concatenate([key.starts for key in keys]), timing)
        # For each scaling in turn, its two or four parts, each as [datasets, slots, columns].
        self._scalings = [
            np.stack([key.placed(key.scalings[turn]) for key in keys], axis=1) for turn in range(len(keys[0].scalings))
        ]

    def read(self, which: np.ndarray, episodes: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the values [B, slots, columns] and their mask [B, slots]."""
        rows, is_pad = self._planner.plan(episodes, steps)
        values = np.empty((*rows.shape, self._columns.shape[1]), self._values[0].dtype)
        given = [np.ascontiguousarray(one, np.int64) for one in (self._arrays, self._columns, which, rows)]
        addresses = [one.ctypes.data for one in given]
        if not library().take_from_arrays(*addresses, *values.shape, values.itemsize, values.ctypes.data):
            raise IndexError("A window reaches a row that its field does not have.")
        for table in self._scalings:
            out = values if values.dtype == table.dtype else np.empty_like(values, table.dtype)
            size = max(1, _PIECE_BYTES // table[0, 0].nbytes)
            for piece in (slice(start, start + size) for start in range(0, len(out), size)):
                Scaling(*table.take(which[piece], 1)).apply(values[piece], out[piece])
            values = out
        return values, is_pad


def stacks_of(readers: Sequence[SampleReader], fewest: int) -> dict[int, Stack]:
    """Stack the datasets of a mix wherever `fewest` or more are alike. Return their stacks, by their numbers."""
    alike: dict[Hashable, dict[int, _Member]] = {}
    for number, reader in enumerate(readers):
        if keys := _keys_of(reader):
            member = _Member(reader, keys, read_batch(reader, np.zeros(1, np.int64)))
            alike.setdefault(member.form, {})[number] = member
    stacks: dict[int, Stack] = {}
    for members in alike.values():
        if len(members) >= fewest:
            stacks |= dict.fromkeys(members, Stack(members, len(readers)))
    return stacks


def _keys_of(reader: SampleReader) -> dict[str, _Key] | None:
    """Tell how a dataset makes each window's key, or return None if it does anything that a stack cannot."""
    recipe = reader.recipe
    if not len(reader) or recipe.uses_goal or reader.anchors.one_per_episode:
        return None
    if any(spec.field.kind != "numeric" for spec in recipe.schema.values()):
        return None
    keys = {}
    for output in reader.gatherer.outputs:
        bound, values = output.bound, plain_array(output.column)
        if values is None or not values.size or not values.flags.c_contiguous or values.itemsize > 8:
            return None
        if is_timed(bound.window) or not bound.is_as_stored or output.name.endswith(PAD_SUFFIX):
            return None
        keys[output.name] = _Key(bound, values, output.column.starts, np.arange(values[0].size))
    for number, step in recipe.pipeline.steps.items():
        if isinstance(recipe.transforms[number], Presence | DatasetIndex) and keys.keys().isdisjoint(step.writes):
            continue  # it adds the same to every sample
        if len(step.reads) != 1 or (key := keys.get(step.reads[0])) is None:
            return None
        if step.placing is not None and key.values.ndim == 2:
            key.columns, key.is_placed = np.where(step.placing < 0, -1, key.columns[step.placing]), True
        elif step.scaling is not None and not key.is_placed and not _clips_to_one_zero(step.scaling):
            key.scalings.append(step.scaling)
        else:
            return None
    return keys


def _clips_to_one_zero(scaling: Scaling) -> bool:
    """Given a single bound of 0, NumPy may leave -0.0 as it is, where an array of such bounds makes it 0.0."""
    return any(bound is not None and bound.size == 1 and not bound.any() for bound in (scaling.low, scaling.high))
