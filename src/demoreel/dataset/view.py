"""A view: a list of episodes that share their fields."""

import hashlib
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any, SupportsIndex, overload

import numpy as np

from demoreel.dataset.column import runs
from demoreel.dataset.episode import EpisodeView
from demoreel.dataset.field import Field
from demoreel.dataset.meaning import Roles
from demoreel.dataset.positions import checked_position, checked_positions
from demoreel.dataset.source import Catalog, Source
from demoreel.errors import DataError, counted, unknown_name
from demoreel.storage.cache import Cache, Draft, digest
from demoreel.storage.locations import Location


class View:
    """Some episodes of a source, in order. The library works with this class, and the public `Dataset` wraps it.

    Attributes:
        source: Every episode that was opened, and the columns.
        episodes: The numbers in `source` of the episodes that the view holds.
        reopen: A function that pickles small, and opens `source` again.
    """

    def __init__(self, source: Source, reopen: Callable[[], Source], episodes: np.ndarray | None = None) -> None:
        self.source = source
        self.reopen = reopen
        self.is_whole = episodes is None
        self.episodes = np.arange(len(source.ids)) if episodes is None else episodes

    @property
    def path(self) -> Location:
        return self.source.path

    @property
    def format(self) -> str:
        return self.source.format

    @property
    def fps(self) -> float | None:
        return self.source.fps

    @property
    def splits(self) -> tuple[str, ...]:
        return tuple(self.source.splits)

    @property
    def fields(self) -> Mapping[str, Field]:
        return _Fields(self.source)

    @property
    def roles(self) -> Roles:
        return self.source.meaning.roles

    def __len__(self) -> int:
        return len(self.episodes)

    @overload
    def __getitem__(self, position: SupportsIndex) -> EpisodeView: ...
    @overload
    def __getitem__(self, position: slice) -> "View": ...
    def __getitem__(self, position: SupportsIndex | slice) -> "EpisodeView | View":
        if isinstance(position, slice):
            return self.select(range(len(self))[position])
        if isinstance(position, str):
            raise TypeError(f"A dataset is indexed by episode position. For a field, write data[0][{position!r}].")
        return EpisodeView(self.source, self.episodes.item(checked_position(position, len(self), "episode")))

    def __iter__(self) -> Iterator[EpisodeView]:
        return (EpisodeView(self.source, episode) for episode in self.episodes.tolist())

    def select(self, which: Iterable[int] | Iterable[str] | Callable[[EpisodeView], object]) -> "View":
        """Choose episodes by position, by id, or by a function that is true for each one to keep."""
        return View(self.source, self.reopen, self.episodes[self.positions(which)])

    def train_val_split(self, val: float = 0.1, seed: int = 0) -> tuple["View", "View"]:
        """Split the episodes by a digest of the seed and their ids, so that a copy is split in the same way."""
        ids = self.ids
        distinct = sorted(set(ids), key=lambda name: digest((operator.index(seed), name)))
        if not 0 < val < 1 or len(distinct) < 2:
            raise ValueError(f"A split needs val between 0 and 1 and two episodes, not {val!r} and {len(distinct)}.")
        held_out = set(distinct[: min(max(1, round(val * len(distinct))), len(distinct) - 1)])
        is_val = np.array([name in held_out for name in ids])
        return self.select(np.flatnonzero(~is_val)), self.select(np.flatnonzero(is_val))

    def __repr__(self) -> str:
        size = f"{counted(len(self), 'episode')}, {counted(int(self.lengths.sum()), 'step')}"
        return f"<Dataset {str(self.path)!r}: {self.format}, {size}, fields {list(self.fields)}>"

    @property
    def ids(self) -> list[str]:
        return [self.source.ids[episode] for episode in self.episodes.tolist()]

    @property
    def declared(self) -> Catalog | None:
        """What the metadata says of these episodes, if they are not indexed yet."""
        return None

    def first(self) -> "View":
        """The first episode alone, indexed."""
        return self[:1]

    @cached_property
    def lengths(self) -> np.ndarray:
        return self.source.lengths[self.episodes]

    @cached_property
    def fingerprint(self) -> str:
        """Of the episodes' ids and lengths, in order. It survives moving or copying the files."""
        lengths = self.lengths.tolist()
        return hashlib.blake2b(ascii((self.ids, lengths)).encode(), digest_size=8).hexdigest()

    @property
    def paths(self) -> list[Location]:
        """Of every dataset that is read: more than one after a merge."""
        return [source.path for source in self.source.merged or [self.source]]

    def positions(self, which: Iterable[Any] | Callable[[EpisodeView], object]) -> np.ndarray:
        if isinstance(which, str):
            raise TypeError(f"Give episode ids in a list: [{which!r}].")
        if callable(which):
            return np.array([position for position, episode in enumerate(self) if which(episode)], np.int64)
        given: Any = which if hasattr(which, "__array__") else list(which)
        names = [isinstance(item, str) for item in given] if np.asarray(given).dtype.kind in "UO" else []
        if not any(names):
            return checked_positions(given, len(self), "episode")
        if not all(names):
            raise TypeError("Give either episode ids, which are strings, or positions, not both.")
        positions = {name: position for position, name in enumerate(self.ids)}
        for name in given:
            if name not in positions:
                raise unknown_name("episode", str(name), positions, self.path)
        return np.array([positions[name] for name in given], np.int64)

    def opener(self) -> Callable[[], "View"]:
        """Opens these episodes again, and pickles small."""
        return partial(_unpickle, *self.__reduce__()[1])

    def remember(self, name: object, build: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """A JSON result about these episodes, which is cached until the files change."""
        source = self.source
        if source.version is None:
            return build()
        entry = ("result", name, source.options, source.edits, digest(self.episodes.tolist()))
        return Cache(source.path).load(entry, source.version, lambda: Draft(build())).meta

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the way to open the dataset again, not its index or values."""
        episodes = None if self.is_whole else _as_ranges(self.episodes)
        return _unpickle, (self.reopen, episodes, self.fingerprint)


class ViewHolder:
    """The base of the public `Dataset`, by which the layers below it get at its view."""

    def __init__(self, view: View) -> None:
        self._view = view


DatasetLike = View | ViewHolder


def view_of(data: DatasetLike) -> View:
    """Unwrap a dataset that a user has passed in."""
    if not isinstance(data, DatasetLike):
        raise TypeError(f"This takes what demoreel.open returns, not {type(data).__name__}.")
    return data if isinstance(data, View) else data._view


class _Fields(Mapping[str, Field]):
    """A mapping whose KeyError suggests the nearest name."""

    def __init__(self, source: Source) -> None:
        self.source = source

    def __getitem__(self, key: str) -> Field:
        return self.source.column(key).field

    def __contains__(self, key: object) -> bool:
        return key in self.source.columns

    def __iter__(self) -> Iterator[str]:
        return iter(self.source.columns)

    def __len__(self) -> int:
        return len(self.source.columns)

    def __repr__(self) -> str:
        return repr(dict(self))


def _as_ranges(episodes: np.ndarray) -> list[tuple[int, int]]:
    spans = runs(episodes - np.arange(len(episodes)))
    return [(episodes.item(start), episodes.item(stop - 1) + 1) for start, stop in spans]


def _unpickle(reopen: Callable[[], Source], ranges: list[tuple[int, int]] | None, fingerprint: str) -> View:
    source = reopen()
    episodes = None if ranges is None else np.array([n for span in ranges for n in range(*span)], np.int64)
    data = View(source, reopen, episodes)
    if data.episodes.max(initial=-1) >= len(source.ids) or data.fingerprint != fingerprint:
        raise DataError(f"{source.path} holds other episodes than when it was opened. Open the dataset again.")
    return data
