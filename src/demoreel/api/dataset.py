"""`Dataset` and `Episode`, as users see them."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, SupportsIndex, overload

import numpy as np

from demoreel.api.read_only import read_only
from demoreel.dataset.field import IDLE_TOLERANCE, Field
from demoreel.dataset.source import Roles
from demoreel.dataset.view import EpisodeView, LazyArray, ViewHolder
from demoreel.storage.locations import Location

_Meta = Mapping[str, Any]


class Dataset(ViewHolder):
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

    @property
    def path(self) -> Location:
        """The file or folder that was opened; after a merge, that of the first dataset."""
        return self._view.path

    @property
    def format(self) -> str:
        """The name of the format, such as "lerobot" or "hdf5"."""
        return self._view.format

    @property
    def fps(self) -> float | None:
        """Steps per second, if the files, the table of recorders or the user give it."""
        return self._view.fps

    @property
    def splits(self) -> tuple[str, ...]:
        """The names that `open(split=)` accepts."""
        return self._view.splits

    @property
    def fields(self) -> Mapping[str, Field]:
        """The `Field` of each key, which gives the shape, dtype and meaning of one step."""
        return self._view.fields

    @property
    def roles(self) -> Roles:
        """The keys of the `action`, the `state` and the `cameras`, each a tuple that is empty where it is not known."""
        return self._view.roles

    def __len__(self) -> int:
        return len(self._view)

    @overload
    def __getitem__(self, position: SupportsIndex) -> "Episode": ...
    @overload
    def __getitem__(self, position: slice) -> "Dataset": ...
    def __getitem__(self, position: SupportsIndex | slice) -> "Episode | Dataset":
        return Dataset(self._view[position]) if isinstance(position, slice) else Episode(self._view[position])

    def __iter__(self) -> Iterator["Episode"]:
        return map(Episode, self._view)

    def select(
        self,
        which: Iterable[int] | Iterable[str] | Callable[["Episode"], object] | str | os.PathLike[str],
        *,
        only_kept: bool = False,
    ) -> "Dataset":
        """Choose some of the episodes.

        Args:
            which: Positions or ids, in the order wanted, or a function that is true for each episode to keep. Or the
                path of a marks file from the viewer: episodes marked "drop" are left out, and others trimmed as marked.
                Its labels become the fields "task", "subtask" and "episode_success", and `meta["success"]`.
            only_kept: With a marks file, take only the episodes that are marked "keep".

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
            from demoreel.dataset import editing

            return Dataset(editing.apply_marks(self._view, which, only_kept))
        if only_kept:
            raise ValueError("only_kept goes with the path of a marks file.")
        return Dataset(self._view.select(_for_views(which)))

    def edit(
        self,
        *,
        drop_episodes: Iterable[int] | Iterable[str] | Callable[["Episode"], object] | None = None,
        trim: tuple[int, int] | None = None,
        trim_idle: str | None = None,
        idle_tolerance: float = IDLE_TOLERANCE,
        drop_fields: str | Iterable[str] = (),
        resample: float | None = None,
        tasks: Mapping[str, str] | Callable[[str], str] | None = None,
        set_task: Mapping[str, str] | Mapping[int, str] | Callable[["Episode"], str | None] | None = None,
        set_meta: Mapping[str, _Meta] | Mapping[int, _Meta] | Callable[["Episode"], _Meta | None] | None = None,
        channel_order: Mapping[str, str] | None = None,
        flip: Mapping[str, str] | None = None,
        join: Mapping[str, Iterable[str]] | None = None,
        reorder: Mapping[str, Iterable[str]] | None = None,
        rename: Mapping[str, str] | None = None,
    ) -> "Dataset":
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
            set_task: The task of some episodes, by id or position. Or a function of an episode, which returns None to
                leave it as it is.
            set_meta: Entries to add to the `meta` of some episodes, or to replace there, given like `set_task`.
            channel_order: For each camera, "bgr" if it is stored with red and blue swapped.
            flip: For each camera, "vertical", "horizontal" or "both" (a half turn).
            join: For each new field, the fields of numbers that it replaces, which it holds side by side.
            reorder: For each field, the names of all its dimensions, in the order wanted.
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

        return Dataset(
            editing.edit(
                self._view,
                drop_episodes=_for_views(drop_episodes),
                trim=trim,
                trim_idle=trim_idle,
                idle_tolerance=idle_tolerance,
                drop_fields=drop_fields,
                resample=resample,
                tasks=tasks,
                set_task=_for_views(set_task),
                set_meta=_for_views(set_meta),
                channel_order=channel_order,
                flip=flip,
                join=join,
                reorder=reorder,
                rename=rename,
            )
        )

    def derive(self, key: str, function: Callable[["Episode"], Any]) -> "Dataset":
        """Add a computed field, or replace a field with one.

        The function is called now, once for each episode, and a copy of its results is kept. So it need not pickle, and
        statistics, packs and conversions follow the values that it gave.

        Args:
            key: The name of the field.
            function: Takes an `Episode`, and returns an array or a list with one row for each step, or one text.

        Returns:
            A view with the field.

        Raises:
            DataError: If a result has another length than its episode, or other rows than the other results.

        Examples:
            >>> data = dr.open("demos.hdf5").derive("size", lambda episode: np.abs(episode["action"]).max(axis=1))
            >>> data[0]["size"].shape
            (20,)
        """
        from demoreel.formats.own_arrays import derive

        return Dataset(derive(self._view, key, _for_views(function)))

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
    ) -> "Dataset":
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
        return Dataset(editing.describe(self._view, file, {**stated, **for_fields, "deltas": deltas}))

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
        from demoreel.dataset.description import save_description

        save_description(self._view, path)

    def train_val_split(self, val: float = 0.1, seed: int = 0) -> tuple["Dataset", "Dataset"]:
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
        training, validation = self._view.train_val_split(val, seed)
        return Dataset(training), Dataset(validation)

    def __repr__(self) -> str:
        return repr(self._view)

    def _repr_html_(self) -> str:
        from demoreel.render.notebook import dataset_html

        return dataset_html(self._view)


class Episode:
    """One demonstration. Get one by indexing a `Dataset`.

    `len(episode)` is its number of steps, T. `episode[key]` is that field as an array [T, ...] that reads only the
    steps that you index.

    Examples:
        >>> episode = dr.open("demos.hdf5")[0]
        >>> episode.id, episode.task, len(episode)
        ('demo_0', 'lift the cube', 20)
        >>> episode["image"][2:5].shape
        (3, 48, 64, 3)
    """

    def __init__(self, view: EpisodeView) -> None:
        self._view = view

    @property
    def id(self) -> str:
        """The episode's name in its dataset, such as "demo_3"."""
        return self._view.id

    @property
    def task(self) -> str:
        """The task text at the first step; "" if there is none."""
        return self._view.task

    @property
    def meta(self) -> dict[str, Any]:
        """What the recorder stored about the episode as a whole. It is read-only: see `Dataset.edit(set_meta=)`."""
        meta: dict[str, Any] = read_only(self._view.meta)
        return meta

    @property
    def timestamps(self) -> np.ndarray | None:
        """The recorded time of each step, in float64 seconds; None if none was recorded."""
        return self._view.timestamps

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        fields: str | Iterable[str] | None = None,
        fps: float | None = None,
        overwrite: bool = False,
        progress: bool = False,
    ) -> Location:
        """Write a video of the cameras, the curves and the task. The file is complete or absent.

        Args:
            path: An .mp4 or .gif outside the dataset.
            fields: The cameras and numeric fields to draw. By default every camera, a state and the actions.
            fps: Steps per second, in place of the dataset's. It is needed if no rate or times are recorded.
            overwrite: Replace a file at `path`.
            progress: Show on stderr how far it is.

        Returns:
            The path of the video.

        Raises:
            DataError: If the episode cannot be read, or the file exists or cannot be written.

        Examples:
            >>> dr.open("demos.hdf5")[0].export("demo.mp4").name
            'demo.mp4'
        """
        from demoreel.render.export import export

        return export(self._view, path, fields=fields, fps=fps, overwrite=overwrite, progress=progress)

    def __len__(self) -> int:
        return len(self._view)

    def __getitem__(self, key: str) -> LazyArray:
        return self._view[key]

    def __contains__(self, key: object) -> bool:
        return key in self._view

    def __iter__(self) -> Iterator[str]:
        return iter(self._view)

    def __repr__(self) -> str:
        return repr(self._view)

    def _repr_html_(self) -> str:
        from demoreel.render.notebook import episode_html

        return episode_html(self._view)


def _for_views(which: Any) -> Any:
    """Make a user's function of an `Episode` one that the library can call. Ids and positions pass unchanged."""
    return (lambda view: which(Episode(view))) if callable(which) else which
