"""Rotations in each of the forms that robot data stores them in, as vectors along the last axis."""

import warnings

import numpy as np

from demoreel.dataset.field import rotation_width


def width_of(form: str) -> int:
    if width := rotation_width(form):
        return width
    raise ValueError(
        f"{form!r} is not a form of rotation. Choose 'quat_xyzw' or 'quat_wxyz' (the order must be stated), "
        "'euler_xyz' (roll, pitch and yaw about fixed axes; any order; capitals turn with the body), 'rotvec', "
        "'matrix' (row by row), '6d' (its first two rows) or '6d_columns'."
    )


def to_matrices(values: np.ndarray, form: str) -> np.ndarray:
    """Turn [..., width] into float64 [..., 3, 3]. Values that are no rotation, such as a zero quaternion, give NaN."""
    values = np.asarray(values, np.float64)
    if form in ("matrix", "6d", "6d_columns"):  # a model's output is only nearly orthonormal
        rows = _orthonormal(values[..., :3], values[..., 3:6])
        return rows.swapaxes(-1, -2) if form == "6d_columns" else rows
    from scipy.spatial.transform import Rotation

    usable = np.isfinite(values).all(axis=-1) & (values.any(axis=-1) | (not form.startswith("quat")))
    matrices, valid = np.full((*usable.shape, 3, 3), np.nan), values[usable]
    if len(valid):
        if form.startswith("quat"):
            rotation = Rotation.from_quat(np.roll(valid, -1, axis=-1) if form == "quat_wxyz" else valid)
        else:
            rotation = Rotation.from_rotvec(valid) if form == "rotvec" else Rotation.from_euler(form[-3:], valid)
        matrices[usable] = rotation.as_matrix()
    return matrices


def from_matrices(matrices: np.ndarray, form: str) -> np.ndarray:
    """Turn [..., 3, 3] into float64 [..., width]. Quaternions have w >= 0. At gimbal lock, the third angle is 0."""
    if form in ("matrix", "6d", "6d_columns"):
        rows = matrices.swapaxes(-1, -2) if form == "6d_columns" else matrices
        return rows.reshape(*matrices.shape[:-2], 9)[..., : width_of(form)]
    usable = np.isfinite(matrices).all(axis=(-1, -2))
    values = np.full((*usable.shape, width_of(form)), np.nan)
    if usable.any():
        values[usable] = _from_valid_matrices(matrices[usable], form)
    return values


def slerp(first: np.ndarray, second: np.ndarray, fraction: float, form: str) -> np.ndarray:
    start = to_matrices(first, form)
    turn = from_matrices(start.swapaxes(-1, -2) @ to_matrices(second, form), "rotvec")
    return from_matrices(start @ to_matrices(turn * fraction, "rotvec"), form)


def wrap_angles(angles: np.ndarray) -> np.ndarray:
    """Wrap angles into [-pi, pi). Those that are there already keep every bit."""
    turns = np.floor((np.asarray(angles, np.float64) + np.pi) / (2 * np.pi))
    return (angles - turns * (2 * np.pi)).astype(angles.dtype)


def _orthonormal(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore", divide="ignore"):
        first = first / np.linalg.norm(first, axis=-1, keepdims=True)
        second = second - (first * second).sum(axis=-1, keepdims=True) * first
        second = second / np.linalg.norm(second, axis=-1, keepdims=True)
    return np.stack([first, second, np.cross(first, second)], axis=-2)


def _from_valid_matrices(matrices: np.ndarray, form: str) -> np.ndarray:
    from scipy.spatial.transform import Rotation

    rotation = Rotation.from_matrix(matrices)
    if form.startswith("quat"):
        return np.roll(rotation.as_quat(canonical=True), int(form == "quat_wxyz"), axis=-1)
    if form == "rotvec":
        return rotation.as_rotvec()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Gimbal lock")  # the angles given still describe the rotation exactly
        return rotation.as_euler(form[-3:])
