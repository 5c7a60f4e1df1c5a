"""Index one shard: where each record, each feature's list and each large step lies. Then decode lists as TFDS would.

Indexing decodes no value.
"""

import math
import zlib
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from demoreel.dataset.field import TEXT, as_text
from demoreel.errors import DamageError, Problem
from demoreel.formats.rlds.metadata import UNKNOWN, Feature, Shape
from demoreel.formats.rlds.records import (
    Example,
    ListKind,
    RecordError,
    ShardReader,
    StoredList,
    ValueEnds,
    decode_varints,
    split_items,
)
from demoreel.media.images import decode_image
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


class UnevenError(DamageError):
    """Values that differ in shape. That is valid in TFDS, but they do not make an array."""


def stored_shape(example: Example, feature: Feature, rows: int, count: int) -> Shape:
    """Return the shape of one of `rows` rows that hold `count` values in all. What needs decoding stays UNKNOWN."""
    outer, inner = feature.sequences, feature.item_shape
    if feature.is_ragged:
        outer = tuple(_constant(example, feature.lengths_key(level), 1)[0] for level in range(len(outer)))
    if feature.stores_shape:
        inner = _constant(example, feature.shape_key, len(inner))
    counted, uncounted = (outer + inner, ()) if feature.encoding == "none" else (outer, inner)
    if UNKNOWN in counted:
        if counted.count(UNKNOWN) > 1:
            raise UnevenError("its shape is not stored")
        size = count // max(1, -rows * math.prod(counted))
        counted = tuple(size if known == UNKNOWN else known for known in counted)
    if count != (expected := rows * math.prod(counted)):
        raise RecordError(f"it holds {count:,} values where {expected:,} belong")
    return counted + uncounted


def decode_rows(feature: Feature, data: bytearray, rows: int, shape: Shape, where: str) -> np.ndarray:
    """Return an array [rows, *shape]. Encoded values fill in the dimensions that are UNKNOWN."""
    try:
        if feature.encoding == "none":
            return _plain_values(feature, data).reshape(rows, *shape)
        outer, inner = shape[: len(feature.sequences)], shape[len(feature.sequences) :]
        items = [_decode_item(feature, item, inner, where) for item in split_items(data)]
        values = np.stack(items) if items else np.empty((0, *(max(size, 0) for size in inner)), feature.dtype)
        return values.reshape(rows, *outer, *values.shape[1:])
    except (ValueError, zlib.error, RecordError) as error:
        raise DamageError(
            f"{where}: {feature.key!r} does not hold {feature.dtype} values of shape {shape} ({error}). "
            "Its shape varies, or the file is corrupt."
        ) from error


def decode_frame(feature: Feature, data: bytes | bytearray, where: str) -> np.ndarray:
    if feature.dtype == np.float32:  # the four bytes of each number are the channels of an RGBA PNG
        pixels = decode_image(data, where)
        if pixels.shape[2] != 4 or pixels.dtype != np.uint8:
            raise DamageError(f"{where}: {feature.key!r} holds a float32 image that is not an RGBA PNG. It is corrupt.")
        return pixels.view("<f4")
    channels = feature.item_shape[2]
    return decode_image(data, where, None if channels == UNKNOWN else channels, fast_dct=True)


def metadata_value(example: Example, feature: Feature, where: str) -> Any:
    """Return a Python scalar, a list of strings or an array, or None if the record has no value of one shape."""
    if feature.values_key not in example:
        return None
    try:
        stored = example.find(feature.values_key, feature.list_kind)
        with suppress(UnevenError):
            shape = stored_shape(example, feature, 1, len(example.value_ends(stored)))
            values = decode_rows(feature, example.data(stored), 1, shape, where)
            if feature.is_flag_as_text and not shape:
                return {"true": True, "false": False}.get(values.item())
            return values.tolist()[0] if feature.dtype == TEXT or not shape else values[0]
    except RecordError as error:
        raise RecordError(f"{where}: {feature.key!r} cannot be read, as {error}. Copy the file again.") from error
    return None


def _constant(example: Example, key: str, width: int) -> Shape:
    """Return the `width` sizes that the list at `key` repeats."""
    sizes = decode_varints(example.data(example.find(key, ListKind.INTEGERS)))
    if len(sizes) % width or sizes.min(initial=0) < 0:
        raise RecordError("its stored shape is broken")
    sizes = sizes.reshape(-1, width)
    if (sizes != sizes[:1]).any():
        raise UnevenError("its shape varies")
    return tuple(sizes[0].tolist()) if len(sizes) else (0,) * width


def _plain_values(feature: Feature, data: bytearray) -> np.ndarray:
    if feature.list_kind == ListKind.FLOATS:
        return np.frombuffer(data, "<f4").astype(feature.dtype, copy=False)
    if feature.list_kind == ListKind.INTEGERS:
        return decode_varints(data).astype(feature.dtype, copy=False)  # which keeps the bits of a uint64
    return np.array([as_text(item) for item in split_items(data)], TEXT)


def _decode_item(feature: Feature, data: bytes | bytearray, shape: Shape, where: str) -> np.ndarray:
    if feature.encoding == "image":
        frame = decode_frame(feature, data, where)
        if frame.dtype != feature.dtype or any(a not in (b, UNKNOWN) for a, b in zip(shape, frame.shape, strict=True)):
            raise ValueError(f"a frame is {frame.dtype} {frame.shape}")
        return frame
    if feature.encoding == "zlib":
        most = limits.MAX_STEP_BYTES if UNKNOWN in shape else math.prod(shape) * feature.dtype.itemsize
        inflater = zlib.decompressobj()
        data = inflater.decompress(data, min(most, limits.MAX_STEP_BYTES) + 1)
        if not inflater.eof:
            raise ValueError(f"its zlib stream does not end within {most:,} bytes")
    return np.frombuffer(data, feature.dtype).reshape(shape)
