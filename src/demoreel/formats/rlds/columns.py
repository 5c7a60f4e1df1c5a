"""A column for each step feature: small ones held whole, frames and large tensors read a step at a time."""

from collections.abc import Iterator, Mapping
from itertools import islice

import numpy as np

from demoreel.dataset.column import Column, DecodedColumn, Gap
from demoreel.dataset.small_columns import EpisodeValues, SmallColumns, is_small
from demoreel.errors import DamageError
from demoreel.formats.rlds.episodes import Episodes
from demoreel.formats.rlds.example import parse_header
from demoreel.formats.rlds.features import UNKNOWN, Shape
from demoreel.formats.rlds.values import UnevenError, decode_frame, decode_rows
from demoreel.media.images import require_frame
from demoreel.storage import limits

_EPISODES_PROBED = 8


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
    """Frames may differ in size, which a window's `size` evens out."""

    def each(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        for data, path in self._frames(rows):
            yield decode_frame(self._feature, data, path)

    def _frames(self, rows: np.ndarray) -> Iterator[tuple[bytearray, str]]:
        for data, path in self._stored(rows):
            del data[: parse_header(data)[0]]  # a bytearray drops its head without a copy
            require_frame(data, path)
            yield data, path


class _Pictures(_Frames):
    """Frames that any image decoder reads right, as those of float32 images are not."""

    is_encoded = True

    def encoded(self, rows: np.ndarray) -> Iterator[bytes | bytearray]:
        """Each row's JPEG or PNG file, as stored."""
        return (data for data, _ in self._frames(rows))


def step_column(episodes: Episodes, number: int, gaps: Mapping[int, Gap], small: SmallColumns) -> Column:
    """Raises UnevenError if the feature has no one shape."""
    feature = episodes.features[number]
    shape = _indexed_shape(episodes, number)
    if UNKNOWN in shape:
        shape = _probed_shape(_Tensors(episodes, number, shape, gaps))
    limits.require_step_size(f"{episodes.shards[0].file.path}: {feature.key!r}", shape, feature.dtype.itemsize)
    if feature.encoding == "image" and not feature.sequences:
        return (_Frames if feature.dtype == np.float32 else _Pictures)(episodes, number, shape, gaps)
    field = feature.field(shape)
    if feature.encoding == "image" or not is_small(field):
        return _Tensors(episodes, number, shape, gaps)
    return small.make(feature.key, field, episodes.starts, lambda: whole_episodes(episodes, number, shape, gaps), gaps)


def whole_episodes(episodes: Episodes, number: int, shape: Shape, gaps: Mapping[int, Gap]) -> Iterator[EpisodeValues]:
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
    """The shape of one decoded step: the last readable one of an early episode, as that is never an empty frame."""
    lengths = enumerate(np.diff(column.starts).tolist())
    readable = ((episode, column.gaps.get(episode, Gap(length, "")).first_step) for episode, length in lengths)
    rows = (column.starts[episode] + steps - 1 for episode, steps in readable if steps)
    cause = "no step holds a value"
    for row in islice(rows, _EPISODES_PROBED):
        try:
            return next(column.each(np.array([row]))).shape
        except DamageError as error:
            cause = str(error).rstrip(".")
    raise UnevenError(f"features.json leaves its shape open, and no step tells it ({cause})")
