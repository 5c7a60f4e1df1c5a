"""Open a replay buffer, and cut it into episodes at `meta/episode_ends`.

The arrays under `data/` are fields, and those under `meta/` describe the episodes.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from demoreel.dataset.column import Column, Gap, LostRows, starts_of
from demoreel.dataset.small_columns import SmallColumns, episode_text, episode_values, is_small
from demoreel.dataset.source import OpenOptions, Source
from demoreel.errors import DamageError, DataError, Problem, counted
from demoreel.formats import conventions
from demoreel.formats.zarr.arrays import Array
from demoreel.formats.zarr.codecs import installed_packages, missing_package
from demoreel.formats.zarr.indexing import Indexer
from demoreel.formats.zarr.metadata import parse_array
from demoreel.formats.zarr.stores import DATA, ENDS, Store, open_store
from demoreel.runtime.threads import map_threads
from demoreel.storage import limits
from demoreel.storage.cache import Cache, Entry
from demoreel.storage.locations import Location

_MAX_META_BYTES = 1 << 20


@dataclass(frozen=True)
class _Episodes:
    """The episodes that have readable steps."""

    numbers: np.ndarray  # positions in `episode_ends`
    first_rows: np.ndarray
    lengths: np.ndarray

    @cached_property
    def ids(self) -> list[str]:
        return [f"episode_{number}" for number in self.numbers.tolist()]

    def gaps(self, losses: Sequence[LostRows]) -> dict[int, Gap]:
        """Give each episode that has lost rows a gap from the first of them. `losses` ascend."""
        gaps: dict[int, Gap] = {}
        ends = self.first_rows + self.lengths
        for start, stop, reason in losses:
            for episode in range(ends.searchsorted(start, "right"), self.first_rows.searchsorted(stop)):
                gaps.setdefault(episode, Gap(max(0, start - self.first_rows.item(episode)), reason))
        return gaps

    def readable(self, losses: Sequence[Sequence[LostRows]]) -> "_Episodes":
        """Leave out the episodes whose first row every array lacks."""
        kept = np.zeros(len(self.numbers), bool)
        for of_array in losses:
            has_start = np.ones_like(kept)
            for start, stop, _ in of_array:
                has_start[self.first_rows.searchsorted(start) : self.first_rows.searchsorted(stop)] = False
            kept |= has_start
        return _Episodes(self.numbers[kept], self.first_rows[kept], self.lengths[kept])


def read_buffer(path: Location, options: OpenOptions, verify: Callable[[Array], None] = Array.verify) -> Source:
    store, cache, installed, rule = open_store(path), Cache(path), installed_packages(), options.get("absent_chunks")
    version = (store.version, rule, installed)
    entry = cache.load(("zarr", rule), version, lambda: Indexer(store, rule, installed).draft())
    found, arrays = entry.meta, _arrays(store, entry, installed)
    if ENDS not in arrays:
        raise _no_ends(path, found)
    ends = _read_ends(arrays.pop(ENDS))
    if options.checksums:
        map_threads(verify, [array for array in arrays.values() if not array.missing_package], "Verifying chunks")

    fields = {array.key: array for array in arrays.values() if _has_steps(array, ends)}
    mismatches, misaligned = _row_mismatches(fields, ends)
    unread = {name.removeprefix(DATA): why for name, why in found["unread"].items()}
    unread |= {key: f"it has {fields.pop(key).spec.shape[0]:,} rows, and not one for each step" for key in misaligned}
    listed = _cut(ends, max((array.spec.shape[0] for array in fields.values()), default=0))
    lost = {key: list(array.losses) for key, array in fields.items()}
    for key in fields.keys() & mismatches:
        lost[key].append(LostRows(fields[key].spec.shape[0], 1 << 62, mismatches[key]))
    episodes = listed.readable(list(lost.values()))

    small, attributes = SmallColumns(cache, rule, version), found["attributes"] or {}
    columns = {key: _make_column(array, episodes, episodes.gaps(lost[key]), small) for key, array in fields.items()}
    descriptions = [array for array in arrays.values() if not _has_steps(array, ends)]
    losses = [_loss_problem(loss, array, listed, ends) for array in arrays.values() for loss in array.losses]
    rates = (conventions.positive(attributes.get(name)) for name in conventions.FPS_NAMES)
    return Source(
        "zarr",
        path,
        episodes.ids,
        episodes.lengths,
        conventions.with_task(columns, _stated_task(found["attributes"], episodes)),
        lambda episode: _episode_meta(attributes, descriptions, len(ends), episodes.numbers.item(episode)),
        variant=f"v{found['version']}",
        fps=next(filter(None, rates), None),
        time_key=next((key for key in fields if _holds_seconds(fields[key], columns[key], episodes)), None),
        missing=[*found["missing"], *mismatches.values(), *losses],
        notes=[
            *found["notes"],
            *(Problem(f"{array.where} {array.missing_package}") for array in arrays.values() if array.missing_package),
        ],
        unread=unread,
        version=version,
        files=store.files,
    )


def _arrays(store: Store, entry: Entry, installed: list[str]) -> dict[str, Array]:
    arrays = {}
    for name, about in entry.meta["arrays"].items():
        spec, losses = parse_array(about["declared"], name), [LostRows(*loss) for loss in about["losses"]]
        arrays[name] = Array(store, name, spec, entry.arrays[name], missing_package(spec.codecs, installed), losses)
    return arrays


def _no_ends(path: Location, found: Mapping[str, Any]) -> DataError:
    for problem in found["missing"]:
        if problem.field == ENDS:
            return DamageError(problem)
    if ENDS in found["unread"]:
        return DamageError(f"{path}/{ENDS} is not read, because {found['unread'][ENDS]}.")
    return DamageError(
        f"{path} has no array {ENDS}. demoreel reads Zarr replay buffers: arrays under data/ that run through all "
        "episodes, and the row at which each episode ends."
    )


def _read_ends(array: Array) -> np.ndarray:
    if array.losses:
        raise DamageError(array.losses[0].reason)
    spec = array.spec
    limits.require_within(array.where, "episodes", spec.shape[0], limits.MAX_EPISODE_STEPS)
    if spec.shape[1:] in ((), (1,)) and spec.dtype.kind in "iuf":
        ends = array.values(0, spec.shape[0]).reshape(-1).astype(np.float64)
        lengths = np.diff(ends, prepend=0) if np.isfinite(ends).all() else None
        if lengths is not None and (ends == ends.round()).all() and (lengths >= 0).all():
            longest = int(lengths.max(initial=0))
            limits.require_within(array.where, "steps in an episode", longest, limits.MAX_EPISODE_STEPS)
            return ends.astype(np.int64)
    text = f"{array.where} is not a rising list of row numbers. Restore the array that the recorder wrote."
    raise DamageError(text, "bad-metadata", file=array.where)


def _cut(ends: np.ndarray, most_rows: int) -> _Episodes:
    edges = np.concatenate([[0], ends]).clip(max=most_rows)
    numbers = np.flatnonzero(np.diff(edges))
    return _Episodes(numbers, edges[numbers], np.diff(edges)[numbers])


def _row_mismatches(arrays: Mapping[str, Array], ends: np.ndarray) -> tuple[dict[str, Problem], list[str]]:
    """A problem for each array whose rows are not the steps, and the keys of those that are too far off to read.

    An interrupted recording leaves arrays an episode apart. Beyond that, one may be at another rate, and then none of
    its rows is where the episodes say.
    """
    steps, longest = int(ends.max(initial=0)), int(np.diff(ends, prepend=0).max(initial=0))
    rows = {key: array.spec.shape[0] for key, array in arrays.items()}
    problems, too_far_off = {}, []
    for key, count in rows.items():
        if count != steps:
            where, code = arrays[key].where, "missing-rows" if count < steps else "bad-metadata"
            text = (
                f"{where} has {counted(count, 'row')}, but meta/episode_ends gives {counted(steps, 'step')}. "
                "An interrupted recording or a bad merge leaves that."
            )
            problems[key] = Problem(text, code, file=where, field=key, expected=steps, found=count)
            if len(set(rows.values())) > 1 and (abs(count - steps) > longest or not steps / 2 < count < steps * 2):
                too_far_off.append(key)
    return problems, too_far_off


def _has_steps(array: Array, ends: np.ndarray) -> bool:
    """Whether an array is a field. One under `data/` with one row, or one for each episode, describes them instead."""
    rows = array.spec.shape[0]
    return array.name.startswith(DATA) and (rows == (ends[-1] if len(ends) else 0) or rows not in (1, len(ends)))


def _loss_problem(loss: LostRows, array: Array, episodes: _Episodes, ends: np.ndarray) -> Problem:
    """Report lost rows with the episode and the step at which they begin."""
    if not _has_steps(array, ends) or not (gaps := episodes.gaps([loss])):
        return loss.reason.replace(field=array.key)
    first = min(gaps)
    return loss.reason.replace(field=array.key, episode=episodes.ids[first], step=gaps[first].first_step)


def _stated_task(attributes: dict[str, Any] | None, episodes: _Episodes) -> Column | None:
    count, starts = len(episodes.lengths), starts_of(episodes.lengths)
    if attributes is None:
        column = episode_text([""] * count, starts)
        reason = "The store's attributes may name the task, and cannot be read. Copy them again, or pass task=..."
        column.gaps = dict.fromkeys(range(count), Gap(0, Problem(reason)))
        return column
    texts = (attributes.get(name) for name in conventions.TASK_NAMES)
    return next((episode_text([text] * count, starts) for text in texts if isinstance(text, str) and text), None)


def _holds_seconds(array: Array, column: Column, episodes: _Episodes) -> bool:
    def first_values(episode: int, count: int) -> np.ndarray:
        return array.values(first := episodes.first_rows.item(episode), first + count)

    return not column.gaps and conventions.holds_seconds(array.key, column.field, column.starts, first_values)


def _make_column(array: Array, episodes: _Episodes, gaps: Mapping[int, Gap], small: SmallColumns) -> Column:
    column = _ArrayColumn(array, starts_of(episodes.lengths), episodes.first_rows, gaps)
    if is_small(array.field) and not array.missing_package:
        return small.make(array.name, array.field, column.starts, partial(episode_values, column), gaps)
    return conventions.with_channels_last(array.name, column)


class _ArrayColumn(Column):
    keeps_place = True

    def __init__(self, array: Array, starts: np.ndarray, first_rows: np.ndarray, gaps: Mapping[int, Gap]) -> None:
        super().__init__(array.field, starts, gaps)
        self._array, self._first_rows = array, first_rows
        self.codec = array.spec.codecs[-1].name if array.spec.codecs else None

    def prepare(self) -> None:
        self._array.require_decodable()

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        self._array.read(self._in_array(rows), out)

    def each(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        return self._array.each(self._in_array(rows))

    def chunks(self, rows: np.ndarray) -> np.ndarray:
        spec = self._array.spec
        is_read_in_parts = [codec.name for codec in spec.codecs] in ([], ["blosc"])
        return rows if is_read_in_parts else self._in_array(rows) // spec.chunk[0]

    def _in_array(self, rows: np.ndarray) -> np.ndarray:
        episodes, steps = self.locate(rows)
        return self._first_rows[episodes] + steps


def _episode_meta(attributes: dict[str, Any], arrays: list[Array], episodes: int, number: int) -> dict[str, Any]:
    """Return the attributes, the episode's row of each array that has one for each of `episodes`, and small arrays."""
    meta = deepcopy(attributes)
    for array in arrays:
        rows, *shape = array.spec.shape
        start, stop = (number, number + 1) if rows == episodes else (0, rows)
        if (stop - start) * math.prod(shape) * array.spec.dtype.itemsize > _MAX_META_BYTES:
            continue
        if loss := next((loss for loss in array.losses if loss.start < stop and start < loss.stop), None):
            raise DamageError(loss.reason)
        values = array.values(start, stop)
        meta[array.name.partition("/")[2]] = values if len(values) != 1 else values[0] if shape else values.item()
    return meta
