"""AirExo's whole-arm datasets: their arguments as windows over scene folders, and the arithmetic from those to keys.

Values stay float64 until the end, as in the original, since a gripper class can turn on the last bit.
"""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple, SupportsIndex

import numpy as np

from demoreel.dataset.rotations import wrap_angles
from demoreel.dataset.view import View
from demoreel.errors import DataError, needing_extra, unknown_name
from demoreel.formats import opening
from demoreel.formats.scenes import SCENE_NAME
from demoreel.loading.prefetch import prefetch
from demoreel.loading.ranks import cores_of_this_rank
from demoreel.media.edits import FrameEdit
from demoreel.sampling.anchors import Anchors
from demoreel.sampling.batches import (
    BatchReader,
    MapDataset,
    PendingBatch,
    Supply,
    Traits,
    read_batch,
    reader_of,
)
from demoreel.sampling.samples import SampleReader, Samples, samples_of
from demoreel.sampling.window import Window
from demoreel.storage.pickles import load_pickled
from demoreel.transforms.base import FrameChange, Transform, at_least, require_choice
from demoreel.transforms.draws import Draws
from demoreel.transforms.frames import FrameTransform, ToFloat
from demoreel.transforms.schema import PAD_SUFFIX, Allocate, Batch, Spec

_MAX_FREQ = 20
# Setting one of these changes the original's samples.
_NOT_SETTABLE = ("data", "timestamps", "memory", "img_process", "depth_process")
SIDES = ("left", "right")
BALLS_TASK = "gather_balls"
SHELF_TASK = "grasp_from_the_curtained_shelf"
# Prefixes of the windows: the anchor and then older steps, or the anchor and then later ones.
PAST, FUTURE = "past/", "future/"
TIME, LAST_TIME = FUTURE + "time", "last_time"

_JOINTS, _TCP = slice(0, 7), slice(14, 21)
_READINGS = {"joint_vel": slice(7, 14), "tcpvel": slice(21, 27), "fttcp": slice(27, 33), "ftbase": slice(33, 39)}
_REDUCED_JOINTS = 4
# The gripper opens 0.085 m. Trained models and the published statistics expect this tenfold scale.
_OPEN_WIDTH = 0.85
_EPSILON = np.finfo(np.float64).eps
_SMALL_SIDES = 128
IMAGE, FEATURES, DEPTH = "obs/image", "obs/image_rep", "obs/depth"
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_TELEOPERATED_WIDTH, _JOINT_COUNT = 39, 7
_BLOCK_SAMPLES = 64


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


class WholeArmDataset(MapDataset["WholeArmReader"]):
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


@dataclass(frozen=True)
class ArmValues:
    task: str
    joints_only: bool  # in the wild, nothing else is recorded
    grippers: Mapping[str, str]  # by side, the field that has its position, in counts from 0 (open) to 255
    tcp_actions: bool
    deltas: bool
    class_threshold: float | None  # None: gripper actions are widths

    def __call__(self, raw: Batch) -> Batch:
        out = {
            "obs/is_pad": raw[f"{PAST}robot_left{PAD_SUFFIX}"],
            "action/is_pad": raw[TIME + PAD_SUFFIX][:, 1:].copy(),
            # By time, not by step: the last frame may be listed twice.
            "action/is_terminate": (raw[TIME][:, 1:] == raw[LAST_TIME][:, None]).astype(np.int64)[..., None],
        }
        is_pad = out["action/is_pad"]
        for side in SIDES:
            past = raw[f"{PAST}robot_{side}"]
            out[f"obs/{side}_joint"] = _single(past[..., _JOINTS])
            if not self.joints_only:
                out.update({f"obs/{side}_{name}": _single(past[..., part]) for name, part in _READINGS.items()})
            out[f"action/{side}_robot"] = self._arm_actions(raw[f"{FUTURE}robot_{side}"], is_pad)
        if not self.joints_only:
            poses = _tcp_poses(np.stack([raw[f"{PAST}robot_{side}"][..., _TCP] for side in SIDES]))
            out.update({f"obs/{side}_tcp": _single(pose) for side, pose in zip(SIDES, poses, strict=True)})
        position = _JOINT_COUNT if self.joints_only else 0
        for side, field in self.grippers.items():
            out[f"obs/{side}_gripper"] = _single(_widths(raw[PAST + field][..., position, None]))
            out[f"action/{side}_gripper"] = self._gripper_actions(_widths(raw[FUTURE + field][..., position, None]))
        if self.task in (BALLS_TASK, SHELF_TASK):
            out["obs/robot_state"], out["obs/robot_state_reduced"] = self._combined(out, "obs", "joint")
            out["action/robot"], out["action/robot_reduced"] = self._combined(out, "action", "robot")
        return out

    def _arm_actions(self, readings: np.ndarray, is_pad: np.ndarray) -> np.ndarray:
        targets = _tcp_poses(readings[..., _TCP]) if self.tcp_actions else readings[..., _JOINTS]
        if not self.deltas:
            return _single(targets[:, 1:])
        changes = targets[:, 1:] - targets[:, :-1]
        if self.tcp_actions:
            changes[..., 3:] = wrap_angles(changes[..., 3:])
        changes[is_pad] = 0
        return _single(changes)

    def _gripper_actions(self, widths: np.ndarray) -> np.ndarray:
        if self.class_threshold is None:
            return _single(widths[:, 1:])
        changes = widths[:, 1:] - widths[:, :-1]  # 0 in padding, which holds
        return np.where(np.abs(changes) < self.class_threshold, 0, np.sign(changes)).astype(np.int64)

    def _combined(self, out: Batch, group: str, arm: str) -> tuple[np.ndarray, np.ndarray]:
        left, right = (out[f"{group}/{side}_{arm}"] for side in SIDES)
        if self.task == SHELF_TASK:
            left = reduced_left = _joined(left, out[f"{group}/left_gripper"])
        else:
            reduced_left = left[..., :_REDUCED_JOINTS]
        return _joined(left, right), _joined(reduced_left, right[..., :_REDUCED_JOINTS])


def _single(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32, order="C")


def _joined(*parts: np.ndarray) -> np.ndarray:
    return np.concatenate(parts, axis=-1, dtype=np.float32)


def _widths(counts: np.ndarray) -> np.ndarray:
    return (255.0 - counts) / 255.0 * _OPEN_WIDTH


def _tcp_poses(readings: np.ndarray) -> np.ndarray:
    """Convert [..., 7] of xyz and a wxyz quaternion to [..., 6] of xyz, roll, pitch and yaw.

    Not `rotations.from_matrices`, which describes the same turn by other numbers at half turns and near gimbal lock.
    A tool that points straight down is such a half turn, and a trained model expects the original's sign of pi.
    """
    w, x, y, z = np.moveaxis(readings[..., 3:].astype(np.float64), -1, 0)
    norm = w * w + x * x + y * y + z * z
    scale = 2 / np.where(norm < _EPSILON, np.inf, norm)  # a zero quaternion is no turn
    x2, y2, z2 = x * scale, y * scale, z * scale
    r00, r10 = 1 - (y * y2 + z * z2), x * y2 + w * z2  # entries of the rotation matrix
    cos_pitch = np.sqrt(r00 * r00 + r10 * r10)
    poses = np.empty((*w.shape, 6))
    poses[..., :3] = readings[..., :3]
    poses[..., 3] = np.arctan2(y * z2 + w * x2, 1 - (x * x2 + y * y2))
    poses[..., 4] = np.arctan2(w * y2 - x * z2, cos_pitch)
    poses[..., 5] = np.arctan2(r10, r00)
    if (locked := cos_pitch <= 4 * _EPSILON).any():  # roll and yaw turn about one axis, and roll takes it all
        poses[locked, 3] = np.arctan2(-(y * z2 - w * x2), 1 - (x * x2 + z * z2))[locked]
        poses[locked, 5] = 0
    return poses


class Scaling(NamedTuple):
    """One key's entry in `norm_stats`."""

    mean: Any
    std: Any

    @classmethod
    def of(cls, key: str, entry: Mapping[str, Any], shape: tuple[int, ...]) -> "Scaling":
        """Check an entry against the shape that its key has in one sample."""
        if "mean" not in entry or "std" not in entry:
            raise ValueError(f"norm_stats[{key!r}] needs both a 'mean' and a 'std'.")
        # Python numbers stay so, because they leave the arithmetic in float32.
        mean, std = (
            part if type(part) in (int, float) else np.asarray(part.detach().cpu() if hasattr(part, "cpu") else part)
            for part in (entry["mean"], entry["std"])
        )
        for part in map(np.shape, (mean, std)):
            if len(part) > len(shape) or any(a not in (1, b) for a, b in zip(part[::-1], shape[::-1], strict=False)):
                raise ValueError(f"norm_stats[{key!r}] has the shape {part}, which does not fit the key's {shape}.")
        return cls(mean, std + (std == 0))  # a constant dimension is only shifted

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return _single((values - self.mean) / self.std)


@dataclass(frozen=True)
class HalfTurn(FrameTransform):
    """Turn by 180 degrees. Unlike `open(flip="both")`, this comes after the resize."""

    def _change(self, spec: Spec) -> tuple[Spec, FrameChange]:
        return spec, lambda _: FrameEdit(flips=np.array([[True, True]]))


@dataclass(frozen=True)
class TorchNearest(FrameTransform):
    """Resize by torchvision's NEAREST, which samples at pixel corners. `Window` uses centres."""

    size: tuple[int, int]

    def _change(self, spec: Spec) -> tuple[Spec, FrameChange]:
        # torch finds positions in float32, except in its kernel for large float64 pictures. That moves some by a pixel.
        precise = spec.field.dtype == np.float64 and sum(self.size) > _SMALL_SIDES
        edit = FrameEdit(self.size, nearest=partial(_sources, precise=precise))
        return spec.with_field(shape=self.size), lambda _: edit


def _sources(old: int, new: int, precise: bool) -> np.ndarray:
    if precise:
        return np.arange(new) * old // new
    positions = np.arange(new, dtype=np.float32) * (np.float32(old) / np.float32(new))
    return np.minimum(positions.astype(np.int64), old - 1)


@dataclass(frozen=True)
class ArmWindows:
    data: View
    task: str
    in_the_wild: bool
    period: float  # seconds
    history: int
    horizon: int
    size: int | Sequence[int]

    def samples(self, views: Sequence[str]) -> Samples:
        """Make the raw samples. `views` are some of IMAGE, FEATURES and DEPTH."""
        hops, time_key = self._hops, self._time_key()
        past, future = range(0, -self.history - 1, -1), range(self.horizon + 1)
        windows = {TIME: hops(time_key, future), LAST_TIME: Window(time_key, origin="goal")}
        for field in [*self._arms(), *self.grippers().values()]:
            windows[PAST + field], windows[FUTURE + field] = hops(field, past), hops(field, future)
        transforms: list[Transform] = []
        for view in views:
            for field in self.cameras(view):
                options, changes = self._reading(view, field)
                windows[field] = hops(field, past, **options)
                transforms += changes
        return self._samples(windows, transforms)

    def scene_times(self, root: str) -> dict[str, list[int]]:
        return {_scene_path(root, scene.id): _in_milliseconds(scene[self._time_key()][:]) for scene in self.data}

    def sample_times(self, root: str) -> Iterator[dict[str, Any]]:
        offsets = {"history_timestamps": range(0, -self.history - 1, -1), "action_timestamps": range(self.horizon + 1)}
        samples = self._samples({key: self._hops(self._time_key(), hops) for key, hops in offsets.items()}, [])
        batch = samples.take(range(len(samples)))
        for index in range(len(samples)):
            times = {key: _in_milliseconds(batch[key][index][~batch[key + PAD_SUFFIX][index]]) for key in offsets}
            anchor = {"path": _scene_path(root, samples.locate(index)[0]), "timestamp": times["action_timestamps"][0]}
            yield anchor | {key: landings[1:] for key, landings in times.items()}

    def cameras(self, view: str) -> list[str]:
        """Name the fields that a view is made from."""
        fields, name = self.data.fields, "depth" if view == DEPTH else "image"
        embedded = name == "image" and name in fields and fields[name].kind == "numeric"
        if view == FEATURES and not embedded:
            if "image_rep" not in fields:
                raise DataError(
                    f"{self.data.path} has no field 'image_rep', which obs_visual_rep=True reads. "
                    "Run `demoreel embed` on it, and pass the path of the result."
                )
            return ["image_rep"]
        if view == IMAGE and embedded:
            raise DataError(f"{self.data.path} holds features in place of pictures. Pass obs_visual_rep=True.")
        return [name, f"{name}_up"] if self.task == SHELF_TASK else [name]

    def grippers(self) -> dict[str, str]:
        """Find the grippers that every scene has. The shelf task needs the left, so a scene without it fails later."""
        if self.in_the_wild:
            return {side: f"robot_{side}" for side in SIDES}
        needed = "left" if self.task == SHELF_TASK else None
        sides = [side for side in SIDES if side == needed or self._is_in_every_scene(f"gripper_{side}")]
        fields = {side: f"gripper_{side}" for side in sides}
        for key in fields.values():
            if len(shape := self.data.fields[key].shape) != 1 or not shape[0]:
                raise DataError(f"{self.data.path} has {key!r} of shape {shape}, but a row, position first, is needed.")
        return fields

    @property
    def _milliseconds(self) -> int:
        """Times are whole milliseconds, so rounding the period up changes no hop, and leaves nothing to the slack."""
        return math.ceil(self.period * 1000)

    def _hops(self, field: str, offsets: range, **options: Any) -> Window:
        return Window(field, offsets, hop_rate=1000 / self._milliseconds, fill="hold", **options)

    def _samples(self, windows: dict[str, Window], transforms: list[Transform]) -> Samples:
        return Samples(self.data, windows, transforms, anchors=Anchors(min_seconds_left=self._milliseconds / 1000))

    def _is_in_every_scene(self, field: str) -> bool:
        column = self.data.source.columns.get(field)
        lacking = [] if column is None else [scene for scene, gap in column.gaps.items() if gap.first_step == 0]
        return column is not None and not np.isin(lacking, self.data.episodes).any()

    def _arms(self) -> list[str]:
        arms, fields = [f"robot_{side}" for side in SIDES], self.data.fields
        least = _JOINT_COUNT + 1 if self.in_the_wild else _TELEOPERATED_WIDTH
        for side, arm in zip(SIDES, arms, strict=True):
            if arm not in fields and f"encoder_{side}" in fields:
                raise DataError(
                    f"{self.data.path} holds raw exoskeleton angles and no {arm!r}. Map them to the robot's joints "
                    "with the exoskeleton's calibration first, or read 'encoder_left' through demoreel.Samples."
                )
            if len(shape := fields[arm].shape) != 1 or shape[0] < least:
                hint = "" if self.in_the_wild else " In-the-wild scenes need WholeArmITWDataset."
                raise DataError(f"{self.data.path} has {arm!r} of shape {shape}, but {least} values are needed.{hint}")
        return arms

    def _time_key(self) -> str:
        if (key := self.data.source.time_key) is None:
            raise DataError(f"{self.data.path} has no timestamps. Pass scene folders, or a pack made from them.")
        return key

    def _reading(self, view: str, field: str) -> tuple[dict[str, Any], list[Transform]]:
        """Return a camera's window options, and the transforms after them."""
        if view == FEATURES:
            return {"dtype": np.float32}, []
        size = _resized(self.data.fields[field].shape, self.size)
        turn = [HalfTurn(field)] if self.in_the_wild and self.task == BALLS_TASK else []
        if view == DEPTH:
            return {}, [TorchNearest(field, size), *turn]
        return {"size": size}, [*turn, ToFloat(field, mean=_IMAGENET_MEAN, std=_IMAGENET_STD)]


def _join_cameras(raw: Batch, view: str, cameras: list[str]) -> np.ndarray:
    """Return [B, T, ...], with a camera axis after time if there are two."""
    parts = [raw[field][:, :, None] if view == DEPTH else raw[field] for field in cameras]
    return parts[0] if len(parts) == 1 else np.stack(parts, axis=2)


def _scene_path(root: str, name: str) -> str:
    """Spell a scene's path as the original does. `Path` would drop a leading "./"."""
    return os.path.join(root, name)  # noqa: PTH118


def _in_milliseconds(seconds: np.ndarray) -> list[int]:
    return np.rint(seconds * 1000).astype(np.int64).tolist()


def _resized(shape: tuple[int, ...], size: int | Sequence[int]) -> tuple[int, int]:
    """As in torchvision, one number is the length of the shorter side."""
    sides = np.ravel(size).tolist()
    if len(sides) not in (1, 2) or not all(isinstance(side, int) and side > 0 for side in sides):
        raise ValueError(f"obs_image_size is (height, width) in whole pixels, not {size!r}.")
    height, width = sides if len(sides) == 2 else (int(sides[0] * side / min(shape[:2])) for side in shape[:2])
    return height, width


class WholeArmReader(BatchReader):
    """Reads the raw windows and turns them into the original's keys, or copies those from memory once preloaded."""

    def __init__(
        self,
        windows: ArmWindows,
        views: Sequence[str],
        values: ArmValues,
        norm_stats: Mapping[str, Mapping[str, Any]],
        preload: bool,
    ) -> None:
        self.windows, self._values = windows, values
        self._cameras = {view: windows.cameras(view) for view in views}
        self.raw = reader_of(windows.samples(views))
        self._scalings: dict[str, Scaling] = {}
        self._memory: Batch | None = None
        shapes = {key: np.shape(values)[1:] for key, values in self.empty.items()}
        self._scalings = {key: Scaling.of(key, norm_stats[key], shapes[key]) for key in shapes if key in norm_stats}
        if preload:
            self._memory = self.read_all(list(shapes))

    def __len__(self) -> int:
        return len(self.raw)

    @property
    def sample_bytes(self) -> int:
        return self.raw.sample_bytes

    @property
    def traits(self) -> Traits:
        return self.raw.traits

    @property
    def empty(self) -> Batch:
        """A batch of no samples, which shows the keys, shapes and dtypes."""
        return read_batch(self, np.empty(0, np.int64))

    def identity(self) -> dict[str, str]:
        return self.raw.identity()

    def datasets(self) -> list[tuple[SampleReader, int]]:
        return self.raw.datasets() if self._memory is None else []

    def start(
        self, samples: np.ndarray, draws: Draws, allocate: Allocate, most_jobs: int, supply: Supply | None = None
    ) -> PendingBatch:
        if (memory := self._memory) is None:
            return self._convert(self.raw.start(samples, draws, allocate, most_jobs, supply))
        batch = {key: allocate((len(samples), *values.shape[1:]), values.dtype) for key, values in memory.items()}

        def copy() -> None:
            for key, values in memory.items():
                values.take(samples, 0, batch[key], "clip")  # the default mode would copy twice

        return PendingBatch([copy], lambda: batch)

    def read_all(self, keys: list[str]) -> Batch:
        """Read these keys of every sample, and only the pictures that are among them."""
        if self._memory is not None:
            return {key: self._memory[key].copy() for key in keys}
        count, empty, threads = len(self), self.empty, cores_of_this_rank()
        whole = {key: np.empty((count, *empty[key].shape[1:]), empty[key].dtype) for key in keys}
        raw = reader_of(self.windows.samples([view for view in self._cameras if view in keys]))
        firsts = range(0, count, _BLOCK_SAMPLES)
        blocks = (np.arange(first, min(first + _BLOCK_SAMPLES, count)) for first in firsts)
        pending = (self._convert(raw.start(block, Draws(0, 0, block), np.empty, threads)) for block in blocks)
        for first, batch in zip(firsts, prefetch(pending, threads, 1), strict=True):
            for key, values in whole.items():
                values[first : first + _BLOCK_SAMPLES] = batch[key]
        return whole

    def _convert(self, pending: PendingBatch) -> PendingBatch:
        def finish() -> Batch:
            raw = pending.finish()
            views = {view: _join_cameras(raw, view, keys) for view, keys in self._cameras.items() if keys[0] in raw}
            batch = {**views, **self._values(raw)}
            return batch | {key: scaling(batch[key]) for key, scaling in self._scalings.items() if key in batch}

        return PendingBatch(pending.jobs, finish)
