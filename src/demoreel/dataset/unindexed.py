"""A large remote dataset, of which only the metadata is read until more is needed."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import numpy as np

from demoreel.dataset.field import Field
from demoreel.dataset.source import Catalog, Roles
from demoreel.dataset.view import View, checked_position
from demoreel.errors import UNREADABLE, DamageError, counted, listing
from demoreel.runtime.threads import Once
from demoreel.storage.locations import Location

FEW_EPISODES = 256  # a view of more has the whole dataset indexed, which the cache then keeps for every view
_VIEWS_KEPT = 16


class CatalogReader:
    """Indexes the `expected` episodes of a catalog, or some of them. A dataset and its views share one.

    `read_some` returns a view of the episodes with some ids, or None if the files are not as the catalog says.
    """

    def __init__(
        self,
        catalog: Catalog,
        expected: np.ndarray,
        read_all: Callable[[], View],
        read_some: Callable[[Sequence[str]], View | None],
    ) -> None:
        self.catalog, self.expected = catalog, expected
        self.is_relied_on = False  # a caller has had a count or a position from the catalog
        self._read_all, self._read_some = Once(read_all), read_some

    def ids(self, chosen: np.ndarray) -> list[str]:
        return [self.catalog.ids[number] for number in chosen.tolist()]

    def all(self) -> View:
        found = self._read_all()
        if self.is_relied_on and found.ids != self.ids(self.expected):
            raise self._not_as_declared(found)
        return found

    def some(self, chosen: np.ndarray) -> View:
        few = self.ids(np.unique(chosen))
        found = (self._read_some(few) if 0 < len(few) <= FEW_EPISODES else None) or self.all()
        if not set(few) <= set(found.ids):
            raise self._not_as_declared(found)
        return found.select(self.ids(chosen))

    def _not_as_declared(self, found: View) -> DamageError:
        declared = self.ids(self.expected)
        there = set(found.ids)
        lost = [name for name in declared if name not in there]
        return DamageError(
            f"{self.catalog.path} declares {counted(len(declared), 'episode')}, and its files hold {len(found):,}"
            f"{f', without {listing(lost)}' if lost else ''}. So counts and positions taken from it do not hold. "
            "Open it again: it is indexed now."
        )


class UnindexedView(View):
    """A view that indexes one episode, or a few, alone. Any other use indexes them all, and it is then a plain view.

    `chosen` are positions in the catalog. With none, it is the whole dataset.
    """

    def __init__(self, reader: CatalogReader, chosen: np.ndarray | None = None) -> None:
        self._reader, self._catalog = reader, reader.catalog
        self._chosen = reader.expected if chosen is None else chosen
        self._read = Once(reader.all if chosen is None else partial(reader.some, chosen))
        self._found: View | None = None
        self._one = lru_cache(_VIEWS_KEPT)(lambda position: reader.some(self._chosen[position : position + 1]))

    def __getattr__(self, name: str) -> Any:
        """Index the episodes when one of the attributes that `View.__init__` sets is first used."""
        if name not in ("source", "episodes", "reopen", "is_whole"):
            raise AttributeError(name)
        return getattr(self._indexed(), name)

    @property
    def path(self) -> Location:
        return self._catalog.path

    @property
    def format(self) -> str:
        return self._catalog.format

    @property
    def fps(self) -> float | None:
        return self._catalog.fps or self._representative().source.fps  # which the table of recorders may give

    @property
    def splits(self) -> tuple[str, ...]:
        return tuple(self._catalog.splits)

    @property
    def fields(self) -> Mapping[str, Field]:
        return super().fields if (shown := self._representative()) is self else shown.fields

    @property
    def roles(self) -> Roles:
        return self._representative().source.meaning.roles

    def __len__(self) -> int:
        if self._found is not None:
            return len(self._found)
        self._reader.is_relied_on = True
        return len(self._chosen)

    def __getitem__(self, position: Any) -> Any:
        if self._found is not None or isinstance(position, slice | str):
            return super().__getitem__(position)
        return self._one(checked_position(position, len(self), "episode"))[0]

    def select(self, which: Iterable[Any] | Callable[[Any], object]) -> View:
        if self._found is not None or callable(which):
            return self._indexed().select(which)
        self._reader.is_relied_on = True
        return UnindexedView(self._reader, self._chosen[self.positions(which)])

    def train_val_split(self, val: float = 0.1, seed: int = 0) -> tuple[View, View]:
        """Split the episodes that are really there, so that the split is the same in every run."""
        return self._indexed().train_val_split(val, seed)

    def __repr__(self) -> str:
        if self._found is not None:
            return super().__repr__()
        return f"<Dataset {str(self.path)!r}: {self.format}, {counted(len(self), 'episode')}, not indexed yet>"

    @property
    def ids(self) -> list[str]:
        return super().ids if self._found is not None else self._reader.ids(self._chosen)

    @property
    def declared(self) -> Catalog | None:
        return self._catalog.of(self._chosen) if self._found is None and len(self._chosen) else None

    def first(self) -> View:
        return self._one(0) if self._found is None else super().first()

    def _representative(self) -> View:
        """Return the view that tells the fields and their meaning: the first episode, until all are indexed."""
        if self._found is None and len(self._chosen):
            with suppress(*UNREADABLE):  # that one is lost
                return self.first()
        return self

    def _indexed(self) -> View:
        self._found = found = self._read()
        super().__init__(found.source, found.reopen, None if found.is_whole else found.episodes)
        return found
