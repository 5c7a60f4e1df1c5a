"""A dataset seen as training samples: one per step, each a set of windows around that step."""

import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, SupportsIndex

import numpy as np

from demoreel.dataset.dataset import Dataset
from demoreel.dataset.positions import checked_position, checked_positions
from demoreel.errors import DataWarning
from demoreel.sampling.gather import Batch, Gatherer
from demoreel.sampling.plan import Anchors
from demoreel.sampling.window import Window

_TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])")
_VALIDATION = re.compile(r"(?<![a-z])(val|valid|validation|dev|eval|test)(?![a-z])")


class Samples:
    """Samples in episode order, then step order. Also a map-style dataset for torch's DataLoader."""

    def __init__(self, data: Dataset, windows: Mapping[str, Window]) -> None:
        if not isinstance(data, Dataset):
            raise TypeError(f"Samples takes what demoreel.open returns, not {type(data).__name__}.")
        if not isinstance(windows, Mapping) or not all(isinstance(window, Window) for window in windows.values()):
            raise TypeError("Give windows by name, such as {'action': Window('action', offsets=range(8))}.")
        if not windows:
            raise ValueError("Give at least one window, such as {'action': Window('action')}.")
        self.__setstate__((data, dict(windows)))
        _warn_of_mixed_splits(data)

    def __getstate__(self) -> tuple[Dataset, dict[str, Window]]:
        return self._data, self._windows

    def __setstate__(self, state: tuple[Dataset, dict[str, Window]]) -> None:
        self._data, self._windows = state
        self._anchors = Anchors.of_stretches(self._data._episodes, 0, self._data._lengths)
        self._gatherer = Gatherer(self._data._source, self._anchors, self._windows)

    def __len__(self) -> int:
        return len(self._anchors)

    def __getitem__(self, index: SupportsIndex) -> dict[str, Any]:
        return self.__getitems__([checked_position(index, len(self), "sample")])[0]

    def __getitems__(self, indices: list[int]) -> list[dict[str, Any]]:
        """What torch's DataLoader calls for a batch. It expects a list of samples, to collate."""
        batch = self.take(indices)
        return [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]

    def take(self, indices: Iterable[int]) -> Batch:
        """These samples as one batch: arrays with a leading batch axis, and lists for text."""
        return self._gatherer.take(checked_positions(indices, len(self), "sample"))

    def locate(self, index: SupportsIndex) -> tuple[str, int]:
        """The episode id and the step of a sample."""
        episodes, steps = self._anchors.locate(np.array([checked_position(index, len(self), "sample")]))
        return self._data._source.ids[episodes[0]], steps.item()

    def __repr__(self) -> str:
        return f"<Samples: {len(self):,} of {list(self._windows)} from {str(self._data.path)!r}>"


def _warn_of_mixed_splits(data: Dataset) -> None:
    splits = {name: np.isin(data._episodes, members) for name, members in data._source.splits.items()}
    if any(members.all() for name, members in splits.items() if _is_role(name)):
        return
    training = [name for name, members in splits.items() if members.any() and _TRAINING.search(name.lower())]
    validation = [name for name, members in splits.items() if members.any() and _VALIDATION.search(name.lower())]
    if training and validation:
        first, second = min(training, key=len), min(validation, key=len)
        warnings.warn(
            f"These samples span the splits {first!r} and {second!r} of {data.path}. "
            f"To keep validation data out of training, open it with split={first!r}.",
            DataWarning,
            stacklevel=3,
        )


def _is_role(split: str) -> bool:
    return bool(_TRAINING.search(split.lower()) or _VALIDATION.search(split.lower()))
