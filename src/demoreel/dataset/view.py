"""A list of episodes that share their fields."""

import hashlib
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any, SupportsIndex, overload

import numpy as np

from demoreel.dataset.column import runs
from demoreel.dataset.episode import EpisodeView
from demoreel.dataset.field import Field
from demoreel.dataset.idle import IDLE_TOLERANCE
from demoreel.dataset.marks import Marks
from demoreel.dataset.meaning import Roles
from demoreel.dataset.positions import checked_position, checked_positions
from demoreel.dataset.source import Catalog, Source
from demoreel.errors import DataError, counted, unknown_name
from demoreel.storage.cache import Cache, digest
from demoreel.storage.cache_file import Draft
from demoreel.storage.locations import Location


class View:
    """A sequence of episodes that share their fields. Get one from `demoreel.open`.

    `data[3]` is an `Episode`, `data[:10]` is a dataset of the first ten, and a loop gives each episode in turn. Methods
    that return a dataset return a view, which reads the same files and copies nothing.

    Examples:
        >>> data = dr.open("demos.hdf5")
        >>> len(data), data.fps, data.fields["action"].shape
        (4, 10.0, (7,))
        >>> data.roles
        Roles(action=('action',), state=('state',), cameras=('image',))
        >>> data[0]
        <Episode 'demo_0': 20 steps>
    """

    def __init__(self, source: Source, reopen: Callable[[], Source], episodes: np.ndarray | None = None) -> None:
        self.source = source
        self.reopen = reopen
        self.is_whole = episodes is None
        self.episodes = np.arange(len(source.ids)) if episodes is None else episodes

    @property
    def path(self) -> Location:
        """The file or folder that was opened; after a merge, that of the first dataset."""
        return self.source.path

    @property
    def format(self) -> str:
        """The name of the format, such as "lerobot" or "hdf5"."""
        return self.source.format

    @property
    def fps(self) -> float | None:
        """Steps per second, if the files, the table of recorders or the user give it."""
        return self.source.fps

    @property
    def splits(self) -> tuple[str, ...]:
        """The names that `open(split=)` accepts."""
        return tuple(self.source.splits)

    @property
    def fields(self) -> Mapping[str, Field]:
        """The `Field` of each key, which gives the shape, dtype and meaning of one step."""
        return _Fields(self.source)

    @property
    def roles(self) -> Roles:
        """The keys of the `action`, the `state` and the `cameras`, each a tuple that is empty where it is not known."""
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

    def select(
        self, which: Iterable[int] | Iterable[str] | Callable[[EpisodeView], object] | str | os.PathLike[str]
    ) -> "View":
        """Choose some of the episodes.

        Args:
            which: Positions or ids, in the order wanted, or a function that is true for each episode to keep. Or the
                path of a marks file from the viewer: episodes marked "drop" are left out, and others trimmed as marked.

        Returns:
            A view of those episodes.

        Raises:
            IndexError: If a position is out of range.
            DataError: If an id is unknown, or the marks are for other data.

        Examples:
            >>> data = dr.open("demos.hdf5")
            >>> [episode.id for episode in data.select([2, 0])]
            ['demo_2', 'demo_0']
            >>> len(data.select(lambda episode: "cube" in episode.task))
            4
        """
        if isinstance(which, str | os.PathLike):
            from demoreel.dataset.editing import marked

            return marked(self, Marks.load(which))
        return View(self.source, self.reopen, self.episodes[self.positions(which)])

    def edit(
        self,
        *,
        drop_episodes: Iterable[int] | Iterable[str] | Callable[[EpisodeView], object] | None = None,
        trim: tuple[int, int] | None = None,
        trim_idle: str | None = None,
        idle_tolerance: float = IDLE_TOLERANCE,
        drop_fields: str | Iterable[str] = (),
        resample: float | None = None,
        tasks: Mapping[str, str] | Callable[[str], str] | None = None,
        channel_order: Mapping[str, str] | None = None,
        flip: Mapping[str, str] | None = None,
        rename: Mapping[str, str] | None = None,
    ) -> "View":
        """Trim, resample or correct the data, in the order of the arguments. Nothing is written, and no frame is read.

        Args:
            drop_episodes: Leave these out: positions, ids, or those for which a function is true.
            trim: How many steps to cut from the start and from the end of every episode.
            trim_idle: A field of positions. The ends at which it stands still, within `idle_tolerance`, are cut.
            idle_tolerance: The largest change in one step, in the units of `trim_idle`, that counts as standing still.
            drop_fields: Leave these out.
            resample: A lower rate. The recorded step nearest to each tick stays. Nothing is interpolated, and
                actions that are deltas are added up.
            tasks: New task text for old, as a dict or a function.
            channel_order: For each camera, "bgr" if it is stored with red and blue swapped.
            flip: For each camera, "vertical", "horizontal" or "both" (a half turn).
            rename: New field names for old.

        Returns:
            A view with the edits, to train on, pack or convert.

        Raises:
            DataError: If an episode or a field does not exist.
            ValueError: If an edit cannot be made, such as a trim that would leave nothing of an episode.

        Examples:
            >>> data = dr.open("demos.hdf5").edit(drop_episodes=["demo_1"], trim=(5, 0), rename={"image": "top"})
            >>> len(data), data[0]["top"].shape
            (3, (15, 48, 64, 3))
        """
        from demoreel.dataset import editing
        from demoreel.dataset.field_edits import DropFields, FixFrames, RenameFields

        data = self
        if drop_episodes is not None:
            data = self.select(np.flatnonzero(~np.isin(self.episodes, self.episodes[self.positions(drop_episodes)])))
        if trim is not None:
            data = editing.trimmed(data, trim)
        if trim_idle is not None:
            data = editing.without_idle_ends(data, trim_idle, idle_tolerance)
        if dropped := editing.keys(drop_fields):
            data = editing.view(data, DropFields(dropped))
        if resample is not None:
            data = editing.resampled(data, resample)
        if tasks is not None:
            data = editing.retasked(data, tasks)
        if channel_order or flip:
            fixes = editing.pairs("channel_order", channel_order), editing.pairs("flip", flip)
            data = editing.view(data, FixFrames(*fixes))
        return editing.view(data, RenameFields(editing.pairs("rename", rename))) if rename else data

    def describe(
        self,
        file: str | os.PathLike[str] | None = None,
        *,
        action: str | Iterable[str] | None = None,
        state: str | Iterable[str] | None = None,
        cameras: str | Iterable[str] | None = None,
        instruction: str | None = None,
        fps: float | None = None,
        channel_order: Mapping[str, str] | None = None,
        units: Mapping[str, str] | None = None,
        names: Mapping[str, Iterable[str]] | None = None,
        dimensions: Mapping[str, str] | None = None,
        deltas: Mapping[str, Iterable[int] | Iterable[str]] | None = None,
    ) -> "View":
        """Say what the data means, in place of what demoreel knew or assumed.

        A key may be a pattern, such as "images/*". What you leave out stays as it was.

        Args:
            file: A JSON, YAML or TOML file of these keywords, as `save_description` writes. The keywords override it.
            action: The fields that make up the command, in order.
            state: The fields that make up the robot's own state, in order.
            cameras: The frames that a policy sees.
            instruction: The field of text that becomes the task.
            fps: Steps per second.
            channel_order: For each camera, the order in which it is stored: "rgb" or "bgr". It is served as RGB.
            units: For each field, "m", "mm", "rad" or "deg". No value is converted.
            names: For each field, the names of its dimensions.
            dimensions: For each field, what its dimensions are, such as "delta xyz, delta rotvec, position gripper".
            deltas: For each field, the numbers or names of the dimensions that hold a change in one step.

        Returns:
            A view with that meaning, which presets, mixes and conversions follow.

        Raises:
            DataError: If a key matches no field, or the file cannot be read.
            ValueError: If a value does not fit its field.

        Examples:
            >>> data = dr.open("demos.hdf5").describe(names={"state": ["x", "y", "z", "rx", "ry", "rz", "gripper"]})
            >>> data.fields["state"].names
            ('x', 'y', 'z', 'rx', 'ry', 'rz', 'gripper')
        """
        from demoreel.dataset import editing

        stated = {"action": action, "state": state, "cameras": cameras, "instruction": instruction, "fps": fps}
        for_fields = {"channel_order": channel_order, "units": units, "names": names, "dimensions": dimensions}
        return editing.with_description(self, file, {**stated, **for_fields, "deltas": deltas})

    def save_description(self, path: str | os.PathLike[str]) -> None:
        """Write all that is known of the data's meaning to a file, which you can correct and pass to `describe`.

        Args:
            path: The file to write. It is JSON, or YAML or TOML if its name ends so.

        Raises:
            DataError: If the file exists or cannot be written.

        Examples:
            >>> dr.open("demos.hdf5").describe(fps=30).save_description("meaning.json")
            >>> dr.open("demos.hdf5").describe("meaning.json").fps
            30.0
        """
        from demoreel.dataset.description_files import save_description

        save_description(self, path)

    def train_val_split(self, val: float = 0.1, seed: int = 0) -> tuple["View", "View"]:
        """Split the episodes into a set for training and one for validation.

        Args:
            val: The share of the episodes to hold out, between 0 and 1. Each set gets at least one.
            seed: With the episodes' ids, it alone decides the split, so a copy or a pack is split in the same way.

        Returns:
            The training view and the validation view, which have no episode in common.

        Raises:
            ValueError: If `val` is not between 0 and 1, or there are fewer than two episodes.

        Examples:
            >>> train, val = dr.open("demos.hdf5").train_val_split(val=0.25)
            >>> len(train), len(val)
            (3, 1)
        """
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

    def _repr_html_(self) -> str:
        from demoreel.render.notebook import dataset_html

        return dataset_html(self)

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


Dataset = View
