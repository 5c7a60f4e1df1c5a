"""Express the whole-arm datasets' arguments as windows and frame transforms."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from demoreel.compat.arm_values import BALLS_TASK, FUTURE, LAST_TIME, PAST, SHELF_TASK, SIDES, TIME, Gripper
from demoreel.dataset.view import View
from demoreel.errors import DataError
from demoreel.sampling.anchors import Anchors
from demoreel.sampling.samples import Samples
from demoreel.sampling.window import Window
from demoreel.transforms.base import FrameChange, Transform
from demoreel.transforms.frames import FrameTransform, ToFloat
from demoreel.transforms.schema import PAD_SUFFIX, Batch, Spec

_SMALL_SIDES = 128
IMAGE, FEATURES, DEPTH = "obs/image", "obs/image_rep", "obs/depth"
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_TELEOPERATED_WIDTH, _JOINTS = 39, 7


@dataclass(frozen=True)
class HalfTurn(FrameTransform):
    """Turn by 180 degrees. Unlike `open(flip="both")`, this comes after the resize."""

    def _change(self, spec: Spec) -> tuple[Spec, FrameChange]:
        return spec, lambda frames, _, out: np.copyto(out, frames[:, ::-1, ::-1])


@dataclass(frozen=True)
class TorchNearest(FrameTransform):
    """Resize by torchvision's NEAREST, which samples at pixel corners. `Window` uses centres."""

    size: tuple[int, int]

    def _change(self, spec: Spec) -> tuple[Spec, FrameChange]:
        # torch finds positions in float32, except in its kernel for large float64 pictures. That moves some by a pixel.
        precise = spec.field.dtype == np.float64 and sum(self.size) > _SMALL_SIDES
        rows, columns = (_sources(old, new, precise) for old, new in zip(spec.field.shape, self.size, strict=False))

        def change(frames: np.ndarray, _: np.ndarray | None, out: np.ndarray) -> None:
            out[...] = frames.take(rows, axis=1).take(columns, axis=2).reshape(out.shape)

        return spec.with_field(shape=tuple(self.size)), change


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
        """`views` are some of IMAGE, FEATURES and DEPTH."""
        hops, time_key = self._hops, self._time_key()
        past, future = range(0, -self.history - 1, -1), range(self.horizon + 1)
        windows = {TIME: hops(time_key, future), LAST_TIME: Window(time_key, origin="goal")}
        for field in [*self._arms(), *(gripper.field for gripper in self.grippers().values())]:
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
        """The fields that a view is made from."""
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

    def grippers(self) -> dict[str, Gripper]:
        """Those that every chosen scene has. The shelf task needs the left, so a scene without it fails when read."""
        if self.in_the_wild:
            return {side: Gripper(f"robot_{side}", _JOINTS) for side in SIDES}
        needed = "left" if self.task == SHELF_TASK else None
        sides = [side for side in SIDES if side == needed or self._is_in_every_scene(f"gripper_{side}")]
        for field in (f"gripper_{side}" for side in sides):
            if len(shape := self.data.fields[field].shape) != 1 or not shape[0]:
                raise DataError(
                    f"{self.data.path} has {field!r} of shape {shape}, but a row, position first, is needed."
                )
        return {side: Gripper(f"gripper_{side}", 0) for side in sides}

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
        least = _JOINTS + 1 if self.in_the_wild else _TELEOPERATED_WIDTH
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
        """A camera's window options, and the transforms after them."""
        if view == FEATURES:
            return {"dtype": np.float32}, []
        size = _resized(self.data.fields[field].shape, self.size)
        turn = [HalfTurn(field)] if self.in_the_wild and self.task == BALLS_TASK else []
        if view == DEPTH:
            return {}, [TorchNearest(field, size), *turn]
        return {"size": size}, [*turn, ToFloat(field, mean=_IMAGENET_MEAN, std=_IMAGENET_STD)]


def joined_view(raw: Batch, view: str, cameras: list[str]) -> np.ndarray:
    """[B, T, ...], with a camera axis after time if there are two."""
    parts = [raw[field][:, :, None] if view == DEPTH else raw[field] for field in cameras]
    return parts[0] if len(parts) == 1 else np.stack(parts, axis=2)


def _scene_path(root: str, name: str) -> str:
    """Spelt as the original spells it. `Path` would drop a leading "./"."""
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
