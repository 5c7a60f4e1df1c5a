"""Give each step feature a column, and find the task text.

Small features are held whole. Frames and large tensors are read a step at a time.
"""

from collections.abc import Iterator, Mapping
from itertools import accumulate, islice
from typing import Any

import numpy as np

from demoreel.dataset.column import Column, DecodedColumn, Gap, starts_of
from demoreel.dataset.field import TASK, TEXT, TEXT_FIELD, as_text
from demoreel.dataset.small_columns import EpisodeValues, SmallColumns, is_small
from demoreel.errors import DamageError, DataError, Problem
from demoreel.formats.rlds.index import (
    FIRST_ROW,
    LENGTH,
    OFFSET,
    SIZE,
    ShardIndex,
    UnevenError,
    decode_frame,
    decode_rows,
    metadata_value,
)
from demoreel.formats.rlds.metadata import UNKNOWN, Feature, Shape
from demoreel.formats.rlds.records import Example, RecordError, ShardReader, parse_header
from demoreel.media.images import require_frame
from demoreel.storage import limits
from demoreel.storage.scattered import read_scattered

_BYTES_AT_ONCE = 2 << 20
_EPISODES_PROBED = 8
# The last parts of the keys that hold a task, the best first.
_TASK_NAMES = (
    "language_instruction",
    "natural_language_instruction",
    "instruction",
    "task_instruction",
    "task_description",
    "language_annotation",
    "language",
    "task",
    "task_name",
)


class Episodes:
    """The indexed episodes of a dataset, numbered through its shards. A feature is known by its position."""

    def __init__(self, shards: list[ShardIndex], features: list[Feature]) -> None:
        self.shards = shards
        self.features = features
        self._files = [shard.file for shard in shards]
        self.lengths = np.concatenate([np.empty(0, np.int64), *(shard.episodes[:, LENGTH] for shard in shards)])
        self.starts = starts_of(self.lengths)
        self.shard_starts = starts_of([len(shard.episodes) for shard in shards])
        self._row_index = list(accumulate((feature.needs_row_index for feature in features), initial=0))

    def place(self, episode: int) -> tuple[ShardIndex, int]:
        """Return an episode's shard, and its position there."""
        shard = int(self.shard_starts.searchsorted(episode, side="right")) - 1
        return self.shards[shard], episode - self.shard_starts.item(shard)

    def whole_list(self, feature: int, episode: int) -> tuple[bytearray, str]:
        """Return the stored bytes of all of an episode's steps, and the path that they came from."""
        shard, position = self.place(episode)
        offset, size = shard.lists[position, feature].tolist()
        return shard.file.open().read(shard.episodes.item(position, OFFSET) + offset, size), shard.file.path

    def steps(self, feature: int, episodes: np.ndarray, steps: np.ndarray) -> Iterator[tuple[bytearray, str]]:
        """Yield the stored bytes of each step, and the path that they came from."""
        numbers = self.shard_starts.searchsorted(episodes, side="right") - 1
        positions = episodes - self.shard_starts[numbers]
        stretches, end = [], 0
        for number, position, step in zip(numbers.tolist(), positions.tolist(), steps.tolist(), strict=True):
            shard = self.shards[number]
            start, stop = self._step_span(shard, feature, position, step)
            offset = shard.episodes.item(position, OFFSET) + shard.lists.item(position, feature, 0)
            stretches.append((number, offset + start, end, end := end + stop - start))
            if end >= _BYTES_AT_ONCE:
                yield from self._read(stretches)
                stretches, end = [], 0
        yield from self._read(stretches)

    def _read(self, stretches: list[tuple[int, int, int, int]]) -> Iterator[tuple[bytearray, str]]:
        """Read many stretches together, so that a cold disk has many reads in flight."""
        data = np.empty(stretches[-1][3] if stretches else 0, np.uint8).data  # a bytearray is zeroed under the GIL
        read_scattered(self._files, stretches, data)
        return ((bytearray(data[start:stop]), self._files[number].path) for number, _, start, stop in stretches)

    def metadata(self, features: list[Feature], episode: int) -> dict[str, Any]:
        shard, position = self.place(episode)
        record = shard.episodes[position].tolist()
        example = Example(ShardReader(shard.file).read, record[OFFSET], record[SIZE])
        return {feature.name: metadata_value(example, feature, shard.file.path) for feature in features}

    def _step_span(self, shard: ShardIndex, feature: int, position: int, step: int) -> tuple[int, int]:
        if not self.features[feature].needs_row_index:
            size = shard.lists.item(position, feature, 1) // shard.episodes.item(position, LENGTH)
            return step * size, (step + 1) * size
        index, row = self._row_index[feature], shard.episodes.item(position, FIRST_ROW) + step
        return shard.row_ends.item(index, row - 1) if step else 0, shard.row_ends.item(index, row)


class _Tensors(DecodedColumn):
    def __init__(self, episodes: Episodes, number: int, shape: Shape, gaps: Mapping[int, Gap]) -> None:
        self._episodes, self._number, self._feature = episodes, number, episodes.features[number]
        super().__init__(self._feature.field(shape), episodes.starts, gaps)

    def each(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        for data, path in self._stored(rows):
            yield decode_rows(self._feature, data, 1, self.field.shape, path)[0]

    def _stored(self, rows: np.ndarray) -> Iterator[tuple[bytearray, str]]:
        return self._episodes.steps(self._number, *self.locate(rows))


class _Frames(_Tensors):
    """Encoded frames. They may differ in size, which a window's `size` evens out."""

    def encoded(self, rows: np.ndarray) -> Iterator[bytes | bytearray]:
        return (data for data, _ in self._frames(rows))

    def each(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        for data, path in self._frames(rows):
            yield decode_frame(self._feature, data, path)

    def _frames(self, rows: np.ndarray) -> Iterator[tuple[bytearray, str]]:
        for data, path in self._stored(rows):
            del data[: parse_header(data)[0]]  # a bytearray drops its head without a copy
            require_frame(data, path)
            yield data, path


def step_column(episodes: Episodes, number: int, gaps: Mapping[int, Gap], small: SmallColumns) -> Column:
    """Return the column of a step feature. Raises UnevenError if its steps differ in shape."""
    feature = episodes.features[number]
    shape = _indexed_shape(episodes, number)
    if UNKNOWN in shape:
        shape = _probed_shape(_Tensors(episodes, number, shape, gaps))
    limits.require_step_size(f"{episodes.shards[0].file.path}: {feature.key!r}", shape, feature.dtype.itemsize)
    if feature.encoding == "image" and not feature.sequences:
        frames = _Frames(episodes, number, shape, gaps)
        frames.is_encoded = feature.dtype != np.float32  # which an ordinary image decoder would read wrongly
        return frames
    field = feature.field(shape)
    if feature.encoding == "image" or not is_small(field):
        return _Tensors(episodes, number, shape, gaps)
    return small.make(feature.key, field, episodes.starts, lambda: _whole_episodes(episodes, number, shape, gaps), gaps)


def _whole_episodes(episodes: Episodes, number: int, shape: Shape, gaps: Mapping[int, Gap]) -> Iterator[EpisodeValues]:
    for episode, length in enumerate(episodes.lengths.tolist()):
        if episode in gaps:
            yield DamageError(gaps[episode].reason)
            continue
        data, path = episodes.whole_list(number, episode)  # a failed read is raised, so that it is not cached
        try:
            yield decode_rows(episodes.features[number], data, length, shape, path)
        except DamageError as error:
            yield error


def _indexed_shape(episodes: Episodes, number: int) -> Shape:
    feature = episodes.features[number]
    seen = [shape for shard in episodes.shards for shape in shard.shapes.get(feature.key, ())]
    if any(shape is None or shape != seen[0] for shape in seen):
        raise UnevenError("its shape is not the same in every step", "uneven-field")
    return tuple(seen[0]) if seen else feature.shape


def _probed_shape(column: _Tensors) -> Shape:
    """Decode one step for its shape. The last readable one of an episode is chosen, as it is no empty frame."""
    lengths = enumerate(np.diff(column.starts).tolist())
    readable = ((episode, column.gaps.get(episode, Gap(length, Problem(""))).first_step) for episode, length in lengths)
    rows = (column.starts[episode] + steps - 1 for episode, steps in readable if steps)
    cause = "no step holds a value"
    for row in islice(rows, _EPISODES_PROBED):
        try:
            return next(column.each(np.array([row]))).shape
        except DamageError as error:
            cause = str(error).rstrip(".")
    raise UnevenError(f"features.json leaves its shape open, and no step tells it ({cause})")


def task_column(
    episodes: Episodes, columns: Mapping[str, Column], metadata: list[Feature], small: SmallColumns
) -> Column | None:
    """Find the task text. RLDS has no place for it, so each dataset chose its own.

    Text in the steps wins over text in the episode's metadata, and that over an instruction stored as numbers.
    """
    in_steps = _by_preference([feature for feature in episodes.features if feature.name in columns])
    for feature in in_steps:
        if columns[feature.name].field == TEXT_FIELD:
            return columns[feature.name]
    for feature in _by_preference(metadata):
        if feature.dtype == TEXT and feature.shape == ():
            return _from_metadata(episodes, feature, small)
    for feature in in_steps:
        if feature.name == "observation/instruction" and feature.dtype == np.int32 and feature.shape == (512,):
            return _from_byte_values(episodes, feature, columns[feature.name], small)
    return None


def _by_preference(features: list[Feature]) -> list[Feature]:
    by_depth = sorted(features, key=lambda feature: feature.name.count("/"))
    return [feature for name in _TASK_NAMES for feature in by_depth if feature.name.rpartition("/")[2] == name]


def _from_metadata(episodes: Episodes, feature: Feature, small: SmallColumns) -> Column:
    def texts() -> Iterator[EpisodeValues]:
        for episode, length in enumerate(episodes.lengths.tolist()):
            try:
                yield np.array([episodes.metadata([feature], episode)[feature.name] or ""] * length, TEXT)
            except RecordError as error:
                yield error

    return small.make(TASK, TEXT_FIELD, episodes.starts, texts)


def _from_byte_values(episodes: Episodes, feature: Feature, column: Column, small: SmallColumns) -> Column:
    """Language Table stores the UTF-8 bytes of its instruction as 512 integers, padded with zeros."""

    def texts() -> Iterator[EpisodeValues]:
        for values in _whole_episodes(episodes, episodes.features.index(feature), feature.shape, column.gaps):
            if isinstance(values, DataError):
                yield values
            elif values.min() < 0 or values.max() > 255:  # a tokenizer's ids, which are not text
                yield np.array([""] * len(values), TEXT)
            else:
                yield np.array([as_text(row.tobytes().rstrip(b"\0")) for row in values.astype(np.uint8)], TEXT)

    return small.make(TASK, TEXT_FIELD, episodes.starts, texts, column.gaps)
