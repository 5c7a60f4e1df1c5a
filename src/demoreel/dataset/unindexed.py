"""A large remote dataset, of which only the metadata is read until more is needed."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from demoreel.dataset.dataset import Dataset
from demoreel.dataset.field import Field
from demoreel.dataset.positions import checked_position
from demoreel.dataset.source import Catalog, Source
from demoreel.errors import DataError, DataWarning, counted, listing
from demoreel.storage.threads import Once

FEW_EPISODES = 256  # a view of more has the whole dataset indexed, which the cache then keeps for every view
_VIEWS_KEPT = 16


class Unindexed(Dataset):
    """One episode, or a view of a few, is indexed alone. Anything else indexes them all, and this is then that dataset.

    Until then, positions are those of the catalog. Views go by ids, so they keep their episodes if positions move.

    Args:
        chosen: Positions in the catalog. With `is_all`, they are all that `read_all` is expected to give.
        read_some: A dataset of the episodes with these ids, or None if the files are not as the catalog says.
    """

    def __init__(
        self,
        catalog: Catalog,
        chosen: np.ndarray,
        read_all: Callable[[], Dataset],
        read_some: Callable[[Sequence[str]], Dataset | None],
        is_all: bool = True,
    ) -> None:
        self._catalog, self._chosen, self._is_all = catalog, chosen, is_all
        self._read_all = Once(partial(_compared, catalog, chosen, read_all)) if is_all else read_all
        self._read_some = read_some
        self._found: Dataset | None = None
        self._indexed = Once(self._index)
        self._one = lru_cache(_VIEWS_KEPT)(lambda position: self._view(np.array([position]))._indexed())

    @cached_property
    def _source(self) -> Source:  # type: ignore[override]
        return self._indexed()._source

    @cached_property
    def _episodes(self) -> np.ndarray:  # type: ignore[override]
        return self._indexed()._episodes

    @cached_property
    def _reopen(self) -> Callable[[], Source]:  # type: ignore[override]
        return self._indexed()._reopen

    @cached_property
    def _is_whole(self) -> bool:  # type: ignore[override]
        return self._indexed()._is_whole

    @property
    def path(self) -> Path:
        return self._catalog.path

    @property
    def format(self) -> str:
        return self._catalog.format

    @property
    def fps(self) -> float | None:
        return self._catalog.fps

    @property
    def splits(self) -> tuple[str, ...]:
        return tuple(self._catalog.splits)

    @property
    def fields(self) -> Mapping[str, Field]:
        """Until all are indexed, the first episode's."""
        if self._found is None and len(self):
            with suppress(DataError):  # that one is lost
                return self._first().fields
        return super().fields

    def __len__(self) -> int:
        return len(self._chosen if self._found is None else self._found)

    def __getitem__(self, position: Any) -> Any:
        if self._found is not None or isinstance(position, slice | str):
            return super().__getitem__(position)
        return self._one(checked_position(position, len(self), "episode"))[0]

    def select(self, which: Iterable[Any] | Callable[[Any], object] | str | os.PathLike[str]) -> Dataset:
        if self._found is not None or callable(which) or isinstance(which, str | os.PathLike):
            return self._indexed().select(which)
        return self._view(self._positions(which))

    def train_val_split(self, val: float = 0.1, seed: int = 0) -> tuple[Dataset, Dataset]:
        """Of the episodes that are really there, so that it is the same in every run."""
        return self._indexed().train_val_split(val, seed)

    def __repr__(self) -> str:
        if self._found is not None:
            return super().__repr__()
        return f"<Dataset {str(self.path)!r}: {self.format}, {counted(len(self), 'episode')}, not indexed yet>"

    def _repr_html_(self) -> str:
        if self._found is not None:
            return super()._repr_html_()
        from html import escape

        return f"<pre>{escape(repr(self))}</pre>"

    @property
    def _ids(self) -> list[str]:
        return super()._ids if self._found is not None else [self._catalog.ids[one] for one in self._chosen.tolist()]

    @property
    def _declared(self) -> Catalog | None:
        return self._catalog.of(self._chosen) if self._found is None and len(self._chosen) else None

    def _first(self) -> Dataset:
        return self._one(0) if self._found is None else super()._first()

    def _view(self, positions: np.ndarray) -> "Unindexed":
        return Unindexed(self._catalog, self._chosen[positions], self._read_all, self._read_some, is_all=False)

    def _index(self) -> Dataset:
        self._found = found = self._read_all() if self._is_all else self._read_chosen()
        return found

    def _read_chosen(self) -> Dataset:
        few = [self._catalog.ids[one] for one in np.unique(self._chosen).tolist()]
        found = (self._read_some(few) if 0 < len(few) <= FEW_EPISODES else None) or self._read_all()
        wanted, there = self._ids, set(found._ids)
        if lost := [name for name in wanted if name not in there]:
            text = f"{self.path} declares episodes that have no readable steps: {listing(lost)}."
            if len(lost) == len(wanted):
                raise DataError(f"{text} Open it again for positions that count only the others.")
            warnings.warn(f"{text} The view leaves them out.", DataWarning, stacklevel=2)
        return found.select([name for name in wanted if name in there])


def _compared(catalog: Catalog, chosen: np.ndarray, read_all: Callable[[], Dataset]) -> Dataset:
    found = read_all()
    if found._ids != [catalog.ids[one] for one in chosen.tolist()]:
        text = f"{catalog.path} declares {counted(len(chosen), 'episode')}, and its files hold {len(found):,}."
        warnings.warn(f"{text} Positions in the indexed dataset count only those.", DataWarning, stacklevel=2)
    return found
