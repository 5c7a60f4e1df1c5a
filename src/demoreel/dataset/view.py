"""Views of a source: a list of episodes that share their fields, one episode, and its fields as lazy arrays."""

import hashlib
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, SupportsIndex, overload

import numpy as np

from demoreel.dataset.column import first_failure, runs
from demoreel.dataset.field import TASK, Field
from demoreel.dataset.source import Catalog, Roles, Source
from demoreel.errors import DataError, counted, listing, unknown_name
from demoreel.runtime.executors import cache_by_cluster, cluster
from demoreel.storage.cache import Cache, Draft, digest
from demoreel.storage.locations import Location, as_path

_ITERATION_BLOCK_BYTES = 32 << 20
_LAST_NUMBER = re.compile(r"([0-9]{1,18})(\.[A-Za-z][A-Za-z0-9]*)?$")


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

    def read_until_gap(self, key: str) -> np.ndarray:
        """Read a field's rows, up to the first that is known to be lost."""
        column = self.source.column(key)
        column.prepare()  # which may find more gaps
        gap = column.gaps.get(self.number)
        return self[key][: None if gap is None else gap.first_step]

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
        """Return a view of the first episode alone, which is indexed even if the others are not."""
        return self[:1]

    @cached_property
    def lengths(self) -> np.ndarray:
        return self.source.lengths[self.episodes]

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the episodes' ids and lengths, in order. It survives moving or copying the files."""
        lengths = self.lengths.tolist()
        return hashlib.blake2b(ascii((self.ids, lengths)).encode(), digest_size=8).hexdigest()

    @property
    def paths(self) -> list[Location]:
        """The path of every dataset that is read, of which a merge has more than one."""
        return [source.path for source in self.source.parts]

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
        """Return a function that opens these episodes again, and pickles small."""
        return partial(_unpickle, *self.__reduce__()[1])

    def remember(self, name: object, build: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Build a JSON result about these episodes, or take it from the cache until the files change."""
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


def locations_of(data: View | Source) -> list[Location]:
    """List every place that a dataset reads, so that no output is written over one.

    These are the path of each merged source, and the files read from outside it, such as ManiSkill's JSON.
    """
    if isinstance(data, View) and data.declared is not None:  # a remote folder, which would be indexed for this
        return [data.path]
    found = []
    for source in (data.source if isinstance(data, View) else data).parts:
        found += [source.path, *map(as_path, source.linked_files)]
        if source.linked_files or not source.path.is_dir():  # a folder holds the others, and they can be very many
            found += [as_path(file.path) for file in source.files()]
    return list(dict.fromkeys(found))


def prepare_for_cluster(data: View, keys: Iterable[str]) -> None:
    """Load these fields once for a whole cluster, if one is in use, and not once on each of its machines.

    A fault is left for the work that meets it.
    """
    if cluster() is None:
        return
    columns = {key: data.source.column(key) for key in keys}
    gathered = [key for key, column in columns.items() if column.in_memory]
    # The others first, and from here: they share indexes, whose building is itself spread over the cluster.
    for key in columns:
        if key not in gathered:
            _prepare(data, key)
    cache_by_cluster(partial(_prepare, data), gathered, "Gathering small fields")


def _prepare(data: View, key: str) -> None:
    with suppress(DataError, ImportError):
        data.source.column(key).prepare()


def checked_position(position: SupportsIndex, count: int, noun: str) -> int:
    """Check a position that a caller gave. A negative one counts from the end, as in Python."""
    number = operator.index(position)
    if not -count <= number < count:
        raise IndexError(f"There is no {noun} {number}: positions count from 0, over {counted(count, noun)}.")
    return number % count


def checked_positions(positions: Iterable[int], count: int, noun: str) -> np.ndarray:
    numbers = np.asarray(positions if hasattr(positions, "__array__") else list(positions))
    if numbers.ndim != 1 or (numbers.size and numbers.dtype.kind not in "iu"):
        hint = " For a mask, pass numpy.flatnonzero(mask)." if numbers.dtype == bool else ""
        raise TypeError(f"Give {noun} positions as a flat list of integers, not {numbers.dtype} {numbers.shape}.{hint}")
    if not numbers.size:
        return np.empty(0, np.int64)
    for extreme in (numbers.min(), numbers.max()):
        checked_position(extreme, count, noun)
    return numbers.astype(np.int64) % count


def find_episode(wanted: str, ids: Sequence[str], where: object) -> str:
    """Find the one id that someone means by what they typed, which may be just the number that ends it."""
    found = [wanted] if wanted in ids else sorted({ids[position] for position in match_names(wanted.strip(), ids)})
    if not found:
        raise unknown_name("episode", wanted, ids, where)
    if len(found) > 1:
        raise ValueError(f"{wanted!r} could be any of the episodes {listing(found)}. Give the whole id.")
    return found[0]


def match_names(wanted: str | int, names: Sequence[str]) -> list[int]:
    """Find the positions of the name itself, or else of those that end in that number: "3" finds `episode_3`."""
    wanted = str(wanted)
    if exact := [position for position, name in enumerate(names) if wanted in (name, name.rpartition("/")[2])]:
        return exact
    if not (wanted.isascii() and wanted.isdecimal()):
        return []
    matches = enumerate(map(_LAST_NUMBER.search, names))
    return [position for position, match in matches if match and int(match[1]) == int(wanted)]
