"""One episode, and its fields as lazy arrays."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from demoreel.dataset.column import first_failure
from demoreel.dataset.field import TASK
from demoreel.dataset.source import Source
from demoreel.errors import DataError, counted

_ITERATION_BLOCK_BYTES = 32 << 20


class EpisodeView:
    """The episode with this number in a source. The public `Episode` wraps it."""

    def __init__(self, source: Source, number: int) -> None:
        self.source = source
        self.number = number

    @property
    def id(self) -> str:
        return self.source.ids[self.number]

    @property
    def task(self) -> str:
        return self[TASK][0]

    @cached_property
    def meta(self) -> dict[str, Any]:
        return self.source.meta(self.number)

    @property
    def timestamps(self) -> np.ndarray | None:
        key = self.source.time_key
        return None if key is None else self[key][: len(self)].astype(np.float64).reshape(-1)

    def __len__(self) -> int:
        return self.source.lengths.item(self.number)

    def __getitem__(self, key: str) -> "LazyArray":
        if not isinstance(key, str):
            raise TypeError(f"An episode is indexed by field name. For a step, write episode[field][{key!r}].")
        return LazyArray(self.source, self.number, key)

    def __contains__(self, key: object) -> bool:
        return key in self.source.columns

    def __iter__(self) -> Iterator[str]:
        return iter(self.source.columns)

    def __repr__(self) -> str:
        return f"<Episode {self.id!r}: {counted(len(self), 'step')}>"


class LazyArray:
    """One field of one episode, as `episode[key]` gives it.

    Indexed like a NumPy array, it reads just the steps asked for. `np.asarray` reads them all.

    Attributes:
        shape: The number of rows, followed by the shape of one step.
        dtype: The dtype of the values.
        ndim: The number of axes.
    """

    def __init__(self, source: Source, episode: int, key: str) -> None:
        self._source, self._episode, self._key = source, episode, key
        self._column = source.column(key)
        self._start, stop = self._column.starts[episode : episode + 2].tolist()
        self.shape = (stop - self._start, *self._column.field.shape)
        self.dtype = self._column.field.dtype
        self.ndim = len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        first, *rest = (index or (slice(None),)) if isinstance(index, tuple) else (index,)
        if first is None or first is Ellipsis or (np.asarray(first).dtype == bool and np.ndim(first) != 1):
            return self[:][index]
        steps = self._steps(first)
        values = self._read(steps.reshape(-1))
        if not rest and steps.ndim:
            return values.reshape(*steps.shape, *self.shape[1:])
        # An index of the same kind stands in for the first, so that NumPy's rules for mixing kinds hold.
        same_kind = slice(None) if isinstance(first, slice) else np.arange(steps.size).reshape(steps.shape)[()]
        return values[(same_kind, *rest)]

    def __iter__(self) -> Iterator[Any]:
        block = max(1, _ITERATION_BLOCK_BYTES // max(1, self._column.field.nbytes))
        for start in range(0, len(self), block):
            yield from self[start : start + block]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("A field is read from disk, so it cannot be had without a copy.")
        return np.asarray(self[:], dtype)

    def __repr__(self) -> str:
        return f"<{self._key!r} of episode {self._source.ids[self._episode]!r}: {self.dtype} {self.shape}>"

    def _steps(self, index: Any) -> np.ndarray:
        try:
            return np.asarray(np.arange(len(self))[index])
        except IndexError as error:
            raise IndexError(f"{self!r}: {error}") from None

    def _read(self, steps: np.ndarray) -> np.ndarray:
        out = np.empty((len(steps), *self.shape[1:]), self.dtype)
        try:
            if len(steps):
                self._column.read(self._start + steps, out)
        except DataError as error:
            position, cause = first_failure(self._column, self._start + steps) or (0, error)
            raise self._source.read_error(self._key, self._episode, steps[position], cause) from cause.__cause__
        return out
