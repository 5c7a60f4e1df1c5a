"""Index one shard: where each record, each feature's list and each large step lies. No value is decoded."""

import math
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from demoreel.errors import Problem
from demoreel.formats.rlds.metadata import UNKNOWN, Feature
from demoreel.formats.rlds.records import Example, RecordError, ShardReader, StoredList, ValueEnds
from demoreel.formats.rlds.values import UnevenError, stored_shape
from demoreel.storage import limits
from demoreel.storage.cache import Draft, Entry
from demoreel.storage.files import SourceFile

# The columns of `ShardIndex.episodes`.
RECORD, OFFSET, SIZE, LENGTH, FIRST_ROW = range(5)
_EMPTY_ITEM_BYTES = 2  # only its header
_Found = tuple[StoredList, ValueEnds]  # a list, and where each of its values ends


@dataclass(frozen=True)
class ShardIndex:
    """The index of one shard. Features are numbered as in `Schema.steps`, and episodes as in `episodes`."""

    file: SourceFile
    episodes: np.ndarray  # [episode, 5]
    lists: np.ndarray  # [episode, feature, 2]: the list's offset within the record, and its size
    row_ends: np.ndarray  # [feature that needs a row index, row]: where the step ends within its list
    records: int  # how many whole records the shard holds
    stepless: int  # how many of them hold no steps
    problems: list[Problem]  # why records are lost
    shapes: dict[str, list[Any]]  # by key, where unknown: the shapes seen (two at most), None for an uneven episode
    faults: list[tuple[int, int, Problem]]  # feature, episode, why it is unreadable there
    empty_frames: list[tuple[int, int, int, int]]  # feature, episode, how many, the step from which all are empty

    @classmethod
    def of(cls, file: SourceFile, entry: Entry) -> "ShardIndex":
        parts: dict[str, Any] = {**entry.arrays, **entry.meta}
        return cls(file, **parts)


def build_index(file: SourceFile, features: list[Feature], only: list[int] | None = None) -> Draft:
    """Index a shard's records, or `only` those of these ascending numbers. Nothing past the last one is read."""
    reader, builder = ShardReader(file), _Builder(features)
    problems: list[Problem] = []
    records = 0
    try:
        for start, size in islice(reader.records(), only[-1] + 1 if only else None):
            try:
                if only is None or records in only:
                    builder.add(Example(reader.read, start, size), records, start, size)
            except RecordError as error:
                problems.append(
                    Problem(f"{file.path}: record {records} is not a readable episode, as {error}.", "corrupt-file")
                )
            records += 1
    except RecordError as error:
        problems.append(error.problem)
    return builder.draft({"records": records, "problems": problems})


class _Builder:
    def __init__(self, features: list[Feature]) -> None:
        self._features = features
        # Any feature of a known size can count the steps. Actions have the first say.
        countable = [number for number, feature in enumerate(features) if _values_per_step(feature)]
        self._counters = sorted(countable, key=lambda number: not features[number].name.startswith("action"))
        self._episodes: list[tuple[int, ...]] = []
        self._lists: list[tuple[int, int]] = []
        self._row_ends: dict[int, list[np.ndarray]] = {
            number: [np.empty(0, np.uint32)] for number, feature in enumerate(features) if feature.needs_row_index
        }
        self._rows = 0
        self._meta: dict[str, Any] = {"stepless": 0, "shapes": {}, "faults": [], "empty_frames": []}

    def add(self, example: Example, record: int, start: int, size: int) -> None:
        found = [_find(example, feature) for feature in self._features]
        length = self._count_steps(found)
        if length == 0:
            self._meta["stepless"] += 1
            return
        for number, result in enumerate(found):
            span, ends = (0, 0), None
            try:
                if isinstance(result, RecordError):
                    raise result
                ends = self._check(example, number, length, result[1])
                span = (max(0, result[0].start - start), result[0].stop - result[0].start)
            except RecordError as error:
                self._meta["faults"].append((number, len(self._episodes), error.problem))
            except UnevenError:
                self._see_shape(number, None)
            self._lists.append(span)
            if number in self._row_ends:
                self._row_ends[number].append(np.zeros(length, np.uint32) if ends is None else ends)
        self._episodes.append((record, start, size, length, self._rows))
        self._rows += length

    def draft(self, meta: dict[str, Any]) -> Draft:
        row_ends = np.array([np.concatenate(ends) for ends in self._row_ends.values()], np.uint32)
        arrays: dict[str, np.ndarray] = {
            "episodes": np.array(self._episodes, np.int64).reshape(-1, 5),
            "lists": np.array(self._lists, np.uint32).reshape(-1, len(self._features), 2),
            "row_ends": row_ends.reshape(len(self._row_ends), self._rows),
        }
        return Draft(self._meta | meta, arrays)

    def _count_steps(self, found: list[_Found | RecordError]) -> int:
        for number in self._counters:
            if not isinstance(result := found[number], RecordError):
                length, rest = divmod(len(result[1]), _values_per_step(self._features[number]))
                if length > limits.MAX_EPISODE_STEPS:
                    raise RecordError(f"it claims {length:,} steps, and the limit is {limits.MAX_EPISODE_STEPS:,}")
                if not rest:
                    return length
        raise RecordError("no feature that features.json declares tells its number of steps")

    def _check(self, example: Example, number: int, length: int, value_ends: ValueEnds) -> np.ndarray | None:
        """Check that a list holds `length` steps. Return where each ends, if the feature needs that."""
        feature, count = self._features[number], len(value_ends)
        shape = stored_shape(example, feature, length, count)
        if shape != feature.shape:
            self._see_shape(number, list(shape))
        if not feature.needs_row_index or not count:
            return None
        ends = np.array(value_ends[count // length - 1 :: count // length], np.uint32)
        if feature.encoding == "image" and count == length:
            filled = np.flatnonzero(np.diff(ends, prepend=0) > _EMPTY_ITEM_BYTES)
            if len(filled) < length:
                empty_from = int(filled.max(initial=-1)) + 1
                self._meta["empty_frames"].append((number, len(self._episodes), length - len(filled), empty_from))
        return ends

    def _see_shape(self, number: int, shape: list[int] | None) -> None:
        seen = self._meta["shapes"].setdefault(self._features[number].key, [])
        if shape not in seen and len(seen) < 2:
            seen.append(shape)


def _find(example: Example, feature: Feature) -> _Found | RecordError:
    try:
        stored = example.find(feature.values_key, feature.list_kind)
        return stored, example.value_ends(stored)
    except RecordError as error:
        return error


def _values_per_step(feature: Feature) -> int:
    """Return how many stored values make one step, or 0 if features.json does not tell."""
    counted = feature.shape if feature.encoding == "none" else feature.sequences
    return 0 if UNKNOWN in counted else math.prod(counted)
