"""AirExo's whole-arm datasets, as windows over scene folders."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, SupportsIndex

import numpy as np

from demoreel.compat.whole_arm_reader import DEPTH, FEATURES, IMAGE, ArmValues, ArmWindows, WholeArmReader
from demoreel.dataset.view import View
from demoreel.errors import DataError, needing_extra, unknown_name
from demoreel.formats import opening
from demoreel.formats.scenes import SCENE_NAME
from demoreel.sampling.batches import MapDataset
from demoreel.sampling.samples import samples_of
from demoreel.storage.pickles import load_pickled
from demoreel.transforms.base import at_least, require_choice
from demoreel.transforms.schema import Batch

_MAX_FREQ = 20
# Setting one of these changes the original's samples.
_NOT_SETTABLE = ("data", "timestamps", "memory", "img_process", "depth_process")


class Settings(dict[str, Any]):
    """Read by key or as attributes. The original looks at it for each sample, so a change must not pass unnoticed."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self:
            raise TypeError(f"Changing cfgs.{name} would not change the samples. Make a new dataset with that value.")
        super().__setitem__(name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


class WholeArmDataset(MapDataset[WholeArmReader]):
    """Teleoperated scenes, with the arguments and samples of AirExo's class of this name.

    Indexing gives torch tensors. `take` and `demoreel.Loader` give NumPy batches, and need no torch.

    Args:
        path: A task's folder of scenes, or what `demoreel.pack` or `demoreel.embed` made of it.
        task_name: "gather_balls" and "grasp_from_the_curtained_shelf" add combined states and actions.
        split: "train" for the scenes whose number passes `train_val_filter`, "val" for the others.
        freq: Hops per second, 20 at most. Each hop goes to the first frame that is at least `1 / freq` seconds away.
        preload: Read every sample into memory now.
        history_horizon: How many older observations follow the current one.
        action_horizon: How many later states are given as actions.
        obs_visual_rep: Give "obs/image_rep", stored features, in place of "obs/image".
        obs_image_size: The (height, width) to resize frames to, or one number for the shorter side.
        obs_with_depth: Also give "obs/depth".
        action_robot: "joint", or "tcp" as xyz, roll, pitch and yaw.
        action_delta: Each arm action is the change over its hop.
        action_gripper_cls: Gripper actions are 1 (open), -1 (close) or 0, for a change below the threshold.
        action_gripper_cls_threshold: That threshold, on AirExo's scale of widths from 0 to 0.85.
        norm_stats: {key: {"mean": ..., "std": ...}}, or the path of such a pickle. It is applied last.
        scene_filter: A function that is true for the numbers of the scenes to use at all.
        train_val_filter: A function that is true for the numbers of the training scenes.
        **kwargs: These are only kept in `cfgs`.

    Attributes:
        cfgs: The settings, to read by key or as attributes.

    Raises:
        ValueError: If an argument is out of range.
        DataError: If the path holds no scenes that can be read.

    Examples:
        >>> dataset = dr.compat.WholeArmDataset("scenes", "gather_balls", history_horizon=1, action_horizon=20)
        >>> dataset.take([0, 1])["obs/image"].shape, dataset.locate(0)
        ((2, 2, 3, 224, 224), ('scene1', 0))
    """

    _IN_THE_WILD: ClassVar[bool] = False

    def __init__(
        self,
        path: str | os.PathLike[str],
        task_name: str,
        split: str = "train",
        freq: float = _MAX_FREQ,
        preload: bool = False,
        history_horizon: int = 0,
        action_horizon: int = 1,
        obs_visual_rep: bool = False,
        obs_image_size: int | Sequence[int] = (224, 224),
        obs_with_depth: bool = False,
        action_robot: str = "joint",
        action_delta: bool = False,
        action_gripper_cls: bool = True,
        action_gripper_cls_threshold: float = 0.03,
        norm_stats: Mapping[str, Mapping[str, Any]] | str | os.PathLike[str] | None = None,
        scene_filter: Callable[[int], object] = lambda number: True,
        train_val_filter: Callable[[int], object] = lambda number: number % 10 != 0,
        **kwargs: Any,
    ) -> None:
        require_choice("split", split, ("train", "val"))
        require_choice("action_robot", action_robot, ("joint", "tcp"))
        if self._IN_THE_WILD and action_robot != "joint":
            raise ValueError("action_robot must be 'joint': in-the-wild scenes record no tcp.")
        if not freq > 0:
            raise ValueError(f"freq must be positive, not {freq!r}.")
        freq = min(freq, _MAX_FREQ)
        stats = load_pickled(os.fspath(norm_stats)) if isinstance(norm_stats, str | os.PathLike) else norm_stats or {}
        self.cfgs = Settings(
            path=path,
            task_name=task_name,
            split=split,
            freq=freq,
            tps=1.0 / freq,
            preload=preload,
            history_horizon=at_least(0, "history_horizon", history_horizon),
            action_horizon=at_least(1, "action_horizon", action_horizon),
            obs_visual_rep=obs_visual_rep,
            obs_image_size=obs_image_size,
            obs_with_depth=obs_with_depth,
            action_robot=action_robot,
            action_delta=action_delta,
            action_gripper_cls=action_gripper_cls,
            action_gripper_cls_threshold=action_gripper_cls_threshold,
            norm_stats=stats,
        )
        self.cfgs.update(kwargs)
        is_training, in_the_wild = split == "train", self._IN_THE_WILD
        data = _open_scenes(path, lambda n: scene_filter(n) and bool(train_val_filter(n)) == is_training)
        windows = ArmWindows(data, task_name, in_the_wild, 1.0 / freq, history_horizon, action_horizon, obs_image_size)
        views = [FEATURES if obs_visual_rep else IMAGE, *([DEPTH] if obs_with_depth else [])]
        threshold = action_gripper_cls_threshold if action_gripper_cls else None
        values = ArmValues(task_name, in_the_wild, windows.grippers(), action_robot == "tcp", action_delta, threshold)
        super().__init__(WholeArmReader(windows, views, values, stats, preload))

    def __add__(self, other: Any) -> Any:
        from torch.utils.data import ConcatDataset

        parts: list[Any] = [self, other]
        return ConcatDataset(parts)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _NOT_SETTABLE:
            raise AttributeError(f"Setting {name} would not change the samples. Override __getitem__, or use a Subset.")
        super().__setattr__(name, value)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {len(self):,} samples from {str(self._reader.windows.data.path)!r}>"

    @cached_property
    def timestamps(self) -> dict[str, list[int]]:
        """The milliseconds of the kept frames, by the path of their scene."""
        return self._reader.windows.scene_times(self.cfgs.path)

    @cached_property
    def data(self) -> tuple[dict[str, Any], ...]:
        """Of each sample: its scene's "path", and its "timestamp", "history_timestamps" and "action_timestamps"."""
        return tuple(self._reader.windows.sample_times(self.cfgs.path))

    def fetch_database(self, fields: Iterable[str] = ()) -> list[Any]:
        """Read some keys of every sample at once. Pictures are read only if they are among them.

        Args:
            fields: Keys of a sample.

        Returns:
            One torch tensor [samples, ...] for each key.

        Raises:
            DataError: If a sample has no such key.

        Examples:
            >>> dataset = dr.compat.WholeArmDataset("scenes", "gather_balls", action_horizon=20)
            >>> [actions] = dataset.fetch_database(["action/robot"])
            >>> actions.shape
            torch.Size([12, 20, 14])
        """
        fields = list(fields)
        for key in fields:
            if key not in self._reader.empty:
                raise unknown_name("key", key, self._reader.empty, f"A sample of {type(self).__name__}")
        whole = self._reader.read_all(fields)
        return _tensors(whole[key] for key in fields)

    def locate(self, index: SupportsIndex) -> tuple[str, int]:
        """Find where a sample comes from.

        Args:
            index: The sample's number.

        Returns:
            The name of its scene, and its step in that scene.

        Raises:
            IndexError: If there is no such sample.
        """
        return samples_of(self._reader.raw).locate(index)

    def _as_samples(self, batch: Batch) -> list[dict[str, Any]]:
        return super()._as_samples(dict(zip(batch, _tensors(batch.values()), strict=True)))


class WholeArmITWDataset(WholeArmDataset):
    """In-the-wild scenes, whose `robot_left` and `robot_right` hold 7 joints and a gripper position.

    The arguments are those of `WholeArmDataset`. The pictures of "gather_balls" are turned by 180 degrees.

    Examples:
        >>> dataset = dr.compat.WholeArmITWDataset("wild_scenes", "gather_balls", action_horizon=20)
        >>> dataset.take([0])["action/robot"].shape
        (1, 20, 14)
    """

    _IN_THE_WILD = True


def _open_scenes(path: str | os.PathLike[str], is_chosen: Callable[[int], object]) -> View:
    """Open the chosen scenes in string order, as the original lists them."""
    data, positions = opening.open(path), []
    for name, position in sorted((episode.id, position) for position, episode in enumerate(data)):
        if not (match := SCENE_NAME.fullmatch(name)):
            raise DataError(f"{data.path} has an episode named {name!r}. Pass scene folders, or a pack made from them.")
        if is_chosen(int(match[1])):
            positions.append(position)
    return data.select(positions)


def _tensors(arrays: Iterable[np.ndarray]) -> list[Any]:
    with needing_extra("torch", "Unlike take() and demoreel.Loader, a sample of tensors"):
        import torch
    return [torch.from_numpy(array) for array in arrays]
