"""The indexed episodes of a dataset, numbered through its shards, and the bytes of their features."""

from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from demoreel.dataset.column import starts_of
from demoreel.formats.rlds.example import Example
from demoreel.formats.rlds.features import Feature
from demoreel.formats.rlds.index import FIRST_ROW, LENGTH, OFFSET, SIZE, ShardIndex
from demoreel.formats.rlds.records import ShardReader
from demoreel.formats.rlds.values import metadata_value
from demoreel.storage.files import SourceFile
from demoreel.storage.scattered import read_scattered

_BYTES_AT_ONCE = 2 << 20


class Episodes:
    """Features go by their position in `features`. The shards' arrays are used as they are, never joined."""

    def __init__(self, shards: list[ShardIndex], features: list[Feature]) -> None:
        self.shards = shards
        self.features = features
        self.lengths = np.concatenate([np.empty(0, np.int64), *(shard.episodes[:, LENGTH] for shard in shards)])
        self.starts = starts_of(self.lengths)
        self.shard_starts = starts_of([len(shard.episodes) for shard in shards])
        self._row_index = list(accumulate((feature.needs_row_index for feature in features), initial=0))

    def place(self, episode: int) -> tuple[ShardIndex, int]:
        """An episode's shard, and its position there."""
        shard = int(self.shard_starts.searchsorted(episode, side="right")) - 1
        return self.shards[shard], episode - self.shard_starts.item(shard)

    def whole_list(self, feature: int, episode: int) -> tuple[bytearray, str]:
        """The stored bytes of all of an episode's steps, and the path they came from."""
        shard, position = self.place(episode)
        offset, size = shard.lists[position, feature].tolist()
        return shard.file.open().read(shard.episodes.item(position, OFFSET) + offset, size), shard.file.path

    def steps(self, feature: int, episodes: np.ndarray, steps: np.ndarray) -> Iterator[tuple[bytearray, str]]:
        """The stored bytes of each step, and the path they came from."""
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
        """Together, so that a cold disk has many reads in flight."""
        data = np.empty(stretches[-1][3] if stretches else 0, np.uint8).data  # a bytearray is zeroed under the GIL
        read_scattered(self._files, stretches, data)
        return ((bytearray(data[start:stop]), self._files[number].path) for number, _, start, stop in stretches)

    @cached_property
    def _files(self) -> list[SourceFile]:
        return [shard.file for shard in self.shards]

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
