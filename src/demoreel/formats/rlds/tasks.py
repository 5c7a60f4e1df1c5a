"""Find the task text. RLDS has no place for it, so each dataset chose its own."""

from collections.abc import Iterator, Mapping

import numpy as np

from demoreel.dataset.column import Column
from demoreel.dataset.field import TASK, TEXT, TEXT_FIELD, as_text
from demoreel.dataset.small_columns import EpisodeValues, SmallColumns
from demoreel.errors import DataError
from demoreel.formats.rlds.columns import whole_episodes
from demoreel.formats.rlds.episodes import Episodes
from demoreel.formats.rlds.features import Feature
from demoreel.formats.rlds.records import RecordError

# The last part of a key, best first.
_NAMES = (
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


def task_column(
    episodes: Episodes, columns: Mapping[str, Column], metadata: list[Feature], small: SmallColumns
) -> Column | None:
    """Text in the steps wins over text in the episode's metadata, and that over an instruction stored as numbers."""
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
    return [feature for name in _NAMES for feature in by_depth if feature.name.rpartition("/")[2] == name]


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
        for values in whole_episodes(episodes, episodes.features.index(feature), feature.shape, column.gaps):
            if isinstance(values, DataError):
                yield values
            elif values.min() < 0 or values.max() > 255:  # a tokenizer's ids, which are not text
                yield np.array([""] * len(values), TEXT)
            else:
                yield np.array([as_text(row.tobytes().rstrip(b"\0")) for row in values.astype(np.uint8)], TEXT)

    return small.make(TASK, TEXT_FIELD, episodes.starts, texts, column.gaps)
