"""From windows over raw arm and gripper readings to the whole-arm datasets' keys. Arithmetic only, a batch at a time.

Values stay float64 until the end, as in the original, since a gripper class can turn on the last bit.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from demoreel.dataset.rotations import wrapped
from demoreel.transforms.schema import PAD_SUFFIX, Batch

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


class Gripper(NamedTuple):
    """Where a gripper's position is recorded, in counts from 0 (open) to 255."""

    field: str
    position: int


@dataclass(frozen=True)
class ArmValues:
    task: str
    joints_only: bool  # in the wild, nothing else is recorded
    grippers: Mapping[str, Gripper]  # by side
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
        for side, (field, position) in self.grippers.items():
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
            changes[..., 3:] = wrapped(changes[..., 3:])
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
    """[..., 7] of xyz and a wxyz quaternion to [..., 6] of xyz, roll, pitch and yaw.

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
        """For values of this shape in one sample."""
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
