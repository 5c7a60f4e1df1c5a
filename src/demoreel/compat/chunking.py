"""`chunk_act_obs`: every window of one trajectory at once, on NumPy arrays or on TensorFlow tensors."""

import logging
import operator
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

_log = logging.getLogger(__name__)


class _Arrays(NamedTuple):
    """The few operations needed. With TensorFlow's, the function traces into a graph like any other."""

    module: Any  # has maximum, minimum, where and zeros_like
    steps_of: Callable[[Any], Any]
    integers: Callable[[Any], Any]
    gather: Callable[[Any, Any], Any]


def chunk_act_obs(
    traj: Mapping[str, Any], backward_windows_size: int = 0, backward_delta: int = 1, forward_window_size: int = 0
) -> dict[str, Any]:
    """Give each of a trajectory's T steps its history of observations and its chunk of actions.

    Args:
        traj: NumPy arrays or TensorFlow tensors, which are left unchanged: "observation", a dict of arrays [T, ...],
            and "action" [T, D]. It may hold each step's goal step as `traj["task"]["timestep"]` [T], without which the
            goal is the last step, and "absolute_action_mask" [T, D].
        backward_windows_size: How many older observations come before the current one.
        backward_delta: How many steps lie from one observation to the next.
        forward_window_size: How many actions follow the current one.

    Returns:
        The trajectory with each observation as [T, backward_windows_size + 1, ...], oldest first. Before the start, the
            first step repeats and the observation "pad_mask" is false. "action" is [T, forward_window_size + 1, D].
            Past the goal, its absolute dimensions repeat the goal's action and the others are 0.

    Raises:
        ValueError: If a size is negative, an array has the wrong shape, or a goal lies outside the trajectory.

    Examples:
        >>> traj = {"observation": {"state": np.array([10, 11, 12])}, "action": np.zeros((3, 7))}
        >>> dr.compat.chunk_act_obs(traj, backward_windows_size=1)["observation"]["state"].tolist()
        [[10, 10], [10, 11], [11, 12]]
    """
    sizes = {
        "backward_windows_size": backward_windows_size,
        "backward_delta": backward_delta,
        "forward_window_size": forward_window_size,
    }
    for name, size in sizes.items():
        if operator.index(size) < 0:
            raise ValueError(f"{name} must be 0 or more, not {size}.")
    arrays = _arrays_for(traj["action"])
    history = arrays.steps_of(traj["action"])[:, None] + np.arange(-backward_windows_size, 1) * backward_delta
    rows = arrays.module.maximum(history, 0)
    observation = _map_nested(lambda values: arrays.gather(values, rows), traj["observation"])
    return {
        **traj,
        "observation": {**observation, "pad_mask": history >= 0},
        "action": _action_chunks(traj, forward_window_size, arrays),
    }


def _action_chunks(traj: Mapping[str, Any], future: int, arrays: _Arrays) -> Any:
    if len(shape := np.shape(traj["action"]) if arrays.module is np else traj["action"].shape) != 2:
        raise ValueError(f"traj['action'] must have the shape (steps, dimensions), not {shape}.")
    steps, task = arrays.steps_of(traj["action"]), traj.get("task", {})
    goals = arrays.integers(task["timestep"]) if "timestep" in task else steps[-1:]
    if arrays.module is np and goals.ndim != 1:
        raise ValueError(f"traj['task']['timestep'] must have the shape (steps,), not {goals.shape}.")
    goals = goals[:, None]
    wanted = steps[:, None] + np.arange(future + 1)
    actions = arrays.gather(traj["action"], arrays.module.minimum(wanted, goals))
    kept = (wanted <= goals)[..., None]
    if "absolute_action_mask" in traj:
        kept = kept | (arrays.integers(traj["absolute_action_mask"]) != 0)[..., None, :]
    elif future > 0:
        _log.warning(
            "forward_window_size > 0 but no absolute_action_mask was provided. Every dimension is taken to be "
            "relative, so actions past the goal are 0."
        )
    return arrays.module.where(kept, actions, arrays.module.zeros_like(actions))


def _arrays_for(action: Any) -> _Arrays:
    tf: Any = sys.modules.get("tensorflow")  # never imported here: a caller who holds its tensors has done that
    if tf is not None and tf.is_tensor(action):
        return _Arrays(
            tf,
            lambda values: tf.range(tf.shape(values, out_type=tf.int64)[0]),
            lambda values: tf.cast(values, tf.int64),
            tf.gather,
        )
    return _Arrays(np, lambda values: np.arange(len(values)), lambda values: np.asarray(values, np.int64), _take)


def _take(values: Any, rows: np.ndarray) -> np.ndarray:
    values = np.asarray(values)
    outside = rows[(rows < 0) | (rows >= (len(values) if values.ndim else 0))]
    if outside.size:
        raise ValueError(
            f"Step {outside[0]} is outside an array of shape {values.shape}. Every observation needs a row for each "
            "action, and each goal in traj['task']['timestep'] must be a step of the trajectory."
        )
    return values[rows]


def _map_nested(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _map_nested(change, inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(_map_nested(change, inner) for inner in value)
    return change(value)
