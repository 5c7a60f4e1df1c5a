"""The samples of well-known loaders, on data in any format: their windows, fills, masks and order of operations.

Most take the same first arguments. `observations` lists fields, or maps the names that they get to fields. `action`
is a field, whose window is named "action". A list of fields in the place of one is joined in that order. Left out, they
follow `data.roles`: the cameras under their keys, the state as "state", and the action.
"""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from demoreel.dataset.field import STEP
from demoreel.dataset.view import DatasetLike, View, view_of
from demoreel.errors import listing
from demoreel.sampling.action_rewrites import FIELDS, rewrite_of, with_rewrites
from demoreel.sampling.anchors import Anchors, Goal
from demoreel.sampling.batches import read_batch, reader_of
from demoreel.sampling.samples import ReaderOutput, SampleReader, Samples, add_transforms, as_transforms, samples_of
from demoreel.sampling.window import Window
from demoreel.tools.stats.compute import action_mask, side_by_side
from demoreel.tools.stats.compute import stats as measure_stats
from demoreel.transforms.actions import Gripper, Relative, Rotation
from demoreel.transforms.arranging import Concat, Drop, Slice, Widen
from demoreel.transforms.augment import Letterbox, size_within
from demoreel.transforms.base import Transform, freeze
from demoreel.transforms.functions import Apply
from demoreel.transforms.padding import Fill, Mask, OctoActionMask
from demoreel.transforms.scaling import Normalize, Rescale
from demoreel.transforms.schema import Batch, Dims
from demoreel.transforms.statistics import Stats, arrays_of, stats_shape

__all__ = [
    "act",
    "chunk_act_obs",
    "diffusion_policy",
    "groot",
    "lerobot",
    "octo",
    "openpi",
    "openvla",
    "openvla_oft",
    "robomimic",
    "umi",
    "wholearm",
]

_LEROBOT_TOLERANCE_SECONDS = 1e-4
_LEROBOT_DTYPES = {"f": "float32", "i": "int64", "u": "int64"}
_ACT_LEAST_STD = 0.01
_SAMPLES_TRIED = 8
Keys = str | Sequence[str]  # several are the parts of one vector
Fields = str | Sequence[str] | Mapping[str, Keys]
Size = tuple[int, int] | None
Transforms = Sequence[Transform | Callable[[Batch], Batch]]
Statistics = Mapping[str, Stats] | None
Windows = dict[str, Window]


def lerobot(
    data: DatasetLike,
    delta_timestamps: Mapping[str, Sequence[float]],
    others: Fields = (),
    *,
    drop_n_last_frames: int = 0,
    size: Size = None,
    normalize: str | None = None,
    stats: Statistics = None,
    transforms: Transforms = (),
) -> Samples:
    """Make the samples of LeRobotDataset. As there, numbers come as float32 or int64, however they are stored.

    Args:
        data: The dataset, in any format.
        delta_timestamps: For each field, the seconds from the sample's step at which it is read.
        others: Fields that are read at the step alone.
        drop_n_last_frames: How many steps at the end of each episode are not samples.
        size: The (height, width) to resize frames to.
        normalize: A mode of `Normalize`, or None for raw values.
        stats: Statistics by window name, in place of measured ones.
        transforms: More transforms, which come last.

    Returns:
        Samples under the fields' keys, with `<key>_is_pad` true at padding.

    Raises:
        ValueError: If the dataset has no rate, or a time is not a whole number of steps.

    Examples:
        >>> sample = dr.presets.lerobot(dr.open("demos.hdf5"), {"action": [0, 0.1, 0.2]}, ["state"])[0]
        >>> sample["state"].shape, sample["action"].shape
        ((7,), (3, 7))
    """
    data = view_of(data)
    if data.fps is None:
        raise ValueError(f"{data.path} has no rate, which delta_timestamps need. Open it with fps=.")
    windows = _observation_windows(data, others, size)
    for key, deltas in delta_timestamps.items():
        if off := [d for d in deltas if abs(d - round(d * data.fps) / data.fps) > _LEROBOT_TOLERANCE_SECONDS]:
            raise ValueError(f"The delta_timestamps {off} of {key!r} are not multiples of 1/{data.fps:g} s.")
        windows |= _observation_windows(data, key, size, [round(delta * data.fps) for delta in deltas])
    for name, window in windows.items():
        field = data.fields[window.field]
        if field.kind == "numeric" and (dtype := _LEROBOT_DTYPES.get(field.dtype.kind, field.dtype)) != field.dtype:
            windows[name] = replace(window, dtype=dtype)
    steps = [*_normalizers(data, windows, normalize, stats), *transforms]
    return _build_samples(data, windows, steps, anchors=Anchors(skip_last=drop_n_last_frames))


def diffusion_policy(
    data: DatasetLike,
    observations: Fields | None = None,
    action: Keys | None = None,
    *,
    horizon: int = 16,
    pad_before: int = 1,
    pad_after: int = 7,
    n_obs_steps: int | None = None,
    size: Size = None,
    normalize: str | None = "min_max",
    stats: Statistics = None,
    transforms: Transforms = (),
) -> Samples:
    """Make the samples of Diffusion Policy.

    Args:
        data: The dataset, in any format.
        observations: The fields to observe, or a dict of them by name. With none, the cameras and the state.
        action: The field of the action, or several to join. With none, the dataset's.
        horizon: How many consecutive steps a sample holds.
        pad_before: How many of them may lie before an episode's start. The current action is at this slot.
        pad_after: How many of them may lie past its end.
        n_obs_steps: Read the observations of only the first so many steps. With none, of all.
        size: The (height, width) to resize frames to.
        normalize: A mode of `Normalize`, or None for raw values.
        stats: Statistics by window name, in place of measured ones.
        transforms: More transforms, which come last.

    Returns:
        Samples with observations [n_obs_steps, ...] and "action" [horizon, D].

    Raises:
        ValueError: If `pad_before + pad_after` is not below `horizon`.

    Examples:
        >>> dr.presets.diffusion_policy(dr.open("demos.hdf5"), n_obs_steps=2).recipe.shapes
        {'image': (2, 48, 64, 3), 'state': (2, 7), 'action': (16, 7)}
    """
    data = view_of(data)
    observations, action = _resolve_fields(data, observations, action)
    before, after = (min(max(pad, 0), horizon - 1) for pad in (pad_before, pad_after))
    if before + after >= horizon:
        raise ValueError("pad_before + pad_after must be below horizon, or samples would lie past an episode's end.")
    offsets = range(-before, horizon - before)
    seen = _observation_windows(data, observations, size, offsets[:n_obs_steps])
    windows = _merge_windows(seen, action=_window_over(action, offsets))
    steps = [*_normalizers(data, windows, normalize, stats), *transforms]
    return _build_samples(data, windows, steps, anchors=Anchors(skip_last=horizon - 1 - before - after))


def robomimic(
    data: DatasetLike,
    observations: Fields | None = None,
    action: Keys | None = None,
    *,
    frame_stack: int = 1,
    seq_length: int = 1,
    pad_frame_stack: bool = True,
    pad_seq_length: bool = True,
    goals: Fields = (),
    size: Size = None,
    normalize: str | None = None,
    normalize_action: str | None = None,
    stats: Statistics = None,
    transforms: Transforms = (),
) -> Samples:
    """Make the samples of robomimic's SequenceDataset, which normalizes observations and actions apart.

    Args:
        data: The dataset, in any format.
        observations: The fields to observe, or a dict of them by name. With none, the cameras and the state.
        action: The field of the action, or several to join. With none, the dataset's.
        frame_stack: How many steps of history a sample holds, counting its own.
        seq_length: How many steps it holds from its own on.
        pad_frame_stack: Keep samples whose history begins before the episode.
        pad_seq_length: Keep samples that run past the episode's end.
        goals: Fields to read at the goal step, which are named `goal/<field>`. With the `next_obs` fields, this is
            `goal_mode="last"`.
        size: The (height, width) to resize frames to.
        normalize: A mode of `Normalize` for the observations, or None for raw values.
        normalize_action: The same for the action, as in `action_config`. Its "gaussian" is "mean_std".
        stats: Statistics by window name, in place of measured ones.
        transforms: More transforms, which come last.

    Returns:
        Samples of T = frame_stack - 1 + seq_length steps, with `pad_mask` [T, 1] true where a step is real.

    Examples:
        >>> dr.presets.robomimic(dr.open("demos.hdf5"), ["state"], seq_length=10).recipe.shapes
        {'state': (10, 7), 'action': (10, 7), 'pad_mask': (10, 1)}
    """
    data = view_of(data)
    observations, action = _resolve_fields(data, observations, action, "actions")
    first, last = (0 if pad_frame_stack else frame_stack - 1), (0 if pad_seq_length else seq_length - 1)
    offsets = range(1 - frame_stack, seq_length)
    seen = _observation_windows(data, observations, size, offsets)
    windows = _merge_windows(seen, _goal_windows(data, goals, size, -last))
    actions = {"action": _window_over(action, offsets)}
    steps = [
        *_normalizers(data, windows, normalize, stats),
        *_normalizers(data, actions, normalize_action, stats),
        Mask("action", "pad_mask", last_axis="one"),
        *transforms,
    ]
    windows = _merge_windows(windows, actions)
    return _build_samples(data, windows, steps, anchors=Anchors(skip_first=first, skip_last=last))


def act(
    data: DatasetLike,
    observations: Fields | None = None,
    action: Keys | None = None,
    *,
    chunk: int = 100,
    sim: bool = True,
    size: Size = None,
    normalize: str | None = "mean_std",
    stats: Statistics = None,
    transforms: Transforms = (),
) -> Samples:
    """Make the samples of ACT: one for each episode, at a step that is drawn anew in each epoch.

    Args:
        data: The dataset, in any format.
        observations: The fields to observe, or a dict of them by name. With none, the cameras and the state.
        action: The field of the action, or several to join. With none, the dataset's.
        chunk: How many actions a sample holds.
        sim: False is for a real robot, whose chunk starts a step early.
        size: The (height, width) to resize frames to.
        normalize: A mode of `Normalize`, or None for raw values.
        stats: Statistics by window name, in place of measured ones.
        transforms: More transforms, which come last.

    Returns:
        Samples with one step's observations, "action" [chunk, D] and `is_pad` [chunk].

    Examples:
        >>> samples = dr.presets.act(dr.open("demos.hdf5"), chunk=10)
        >>> len(samples), samples[0]["action"].shape
        (4, (10, 7))
    """
    data = view_of(data)
    observations, action = _resolve_fields(data, observations, action)
    actions = _window_over(action, range(chunk), shift=0 if sim else -1, fill="zero")
    windows = _merge_windows(_observation_windows(data, observations, size), action=actions)
    steps = [
        *map(_with_act_floor, _normalizers(data, windows, normalize, stats)),
        Mask("action", "is_pad", true_for="padding"),
        *transforms,
    ]
    return _build_samples(data, windows, steps, anchors=Anchors(one_per_episode=True))


def umi(
    data: DatasetLike,
    observations: Fields | None = None,
    action: Keys | None = None,
    *,
    obs_horizon: int = 2,
    action_horizon: int = 16,
    stride: int = 3,
    latency: float = 0.0,
    action_padding: bool = False,
    pose: tuple[str, str] | None = None,
    size: Size = None,
    normalize: str | None = "min_max",
    stats: Statistics = None,
    transforms: Transforms = (),
) -> Samples:
    """Make the samples of UMI, for one arm.

    Args:
        data: The dataset, in any format.
        observations: The fields to observe, or a dict of them by name. With none, the cameras and the state.
        action: The field of the action, or several to join. With none, the dataset's.
        obs_horizon: How many observations a sample holds, ending with its own.
        action_horizon: How many actions it holds.
        stride: How many steps lie from one observation or action to the next.
        latency: How many steps after the frames the other observations are read. A fraction interpolates.
        action_padding: Keep samples whose actions run past the episode's end.
        pose: The names of the two observations that hold the position and the rotation vector. They become "pose". It
            and the action's first six dimensions are made relative to the newest pose, as position and 6D rotation.
        size: The (height, width) to resize frames to.
        normalize: A mode of `Normalize`, or None for raw values.
        stats: Statistics by window name, in place of measured ones.
        transforms: More transforms, which come last.

    Returns:
        Samples with observations [obs_horizon, ...] and "action" [action_horizon, D].

    Examples:
        >>> dr.presets.umi(dr.open("demos.hdf5"), action_horizon=4).recipe.shapes
        {'image': (2, 48, 64, 3), 'state': (2, 7), 'action': (4, 7)}
    """
    data = view_of(data)
    observations, action = _resolve_fields(data, observations, action)
    windows: dict[str, Window] = {}
    offsets = _history(obs_horizon, stride)
    for name, key in _by_name(observations).items():
        late = {"latency": latency, "rotation": "rotvec" if pose and name == pose[1] else None}
        options = late if data.fields[_as_keys(key)[0]].kind == "numeric" else {"fill": "hold"}
        windows |= _observation_windows(data, {name: key}, size, offsets, **options)
    windows = _merge_windows(windows, action=_window_over(action, range(action_horizon), stride=stride, fill="hold"))
    keys, posed = _to_normalize(data, windows), ("action", "pose") if pose else ()
    steps: list[Transform] = [Concat(pose, "pose")] if pose else []
    steps += [Relative(key, "pose", range(6), pose="rotvec") for key in posed]
    steps += [Rotation(key, "rotvec", "6d", range(3, 6)) for key in posed]
    for key in dict.fromkeys([*(key for key in keys if key not in (pose or ())), *posed]) if normalize else ():
        own = _stats_for(stats, key, windows.get(key, Window(key)))
        rotation = range(3, 9) if key in posed else ()
        steps.append(Normalize(key, str(normalize), skip=rotation, stats=own, fit_padding=True))
    anchors = Anchors(skip_last=0 if action_padding else (action_horizon - 1) * stride)
    return _build_samples(data, windows, [*steps, *transforms], anchors=anchors)


def wholearm(
    data: DatasetLike,
    observations: Fields | None = None,
    state: Keys | None = None,
    *,
    freq: float = 20,
    history_horizon: int = 0,
    action_horizon: int = 1,
    action_delta: bool = False,
    size: Size = None,
    normalize: str | None = None,
    stats: Statistics = None,
    transforms: Transforms = (),
) -> Samples:
    """Make AirExo's samples, in which the action is the future of the state.

    Args:
        data: The dataset, in any format.
        observations: The fields to observe, or a dict of them by name. With none, the cameras and the state.
        state: The field whose future values are the action, or several to join. With none, the dataset's state.
        freq: Hops per second. Each hop goes to the closest step that is at least `1 / freq` seconds away.
        history_horizon: How many older observations follow the current one.
        action_horizon: How many hops ahead the action reaches.
        action_delta: Give each action as the change over its hop.
        size: The (height, width) to resize frames to.
        normalize: A mode of `Normalize`, or None for raw values.
        stats: Statistics by window name, in place of measured ones.
        transforms: More transforms, which come last.

    Returns:
        Samples with observations [history_horizon + 1, ...], newest first, and "action" [action_horizon, D].

    Examples:
        >>> dr.presets.wholearm(dr.open("demos.hdf5"), freq=5, action_horizon=3)[0]["action"][:, 0].tolist()
        [0.5, 1.0, 1.5]
    """
    data = view_of(data)
    observations, state = _resolve_fields(data, observations, _keys_of_role(data, "state") if state is None else state)
    hops: dict[str, Any] = {"hop_rate": freq, "fill": "hold"}
    windows = _observation_windows(data, observations, size, range(0, -history_horizon - 1, -1), **hops)
    windows = _merge_windows(windows, action=_window_over(state, range(1, action_horizon + 1), **hops))
    keys = _to_normalize(data, windows) if normalize else []
    steps: list[Transform] = [
        Normalize(key, str(normalize), stats=_stats_for(stats, key, windows[key])) for key in keys
    ]
    if action_delta:
        windows = _merge_windows(windows, action_start=_window_over(state))
        steps = [Relative("action", "action_start", against="previous"), Fill("action"), Drop("action_start"), *steps]
    return _build_samples(data, windows, [*steps, *transforms], anchors=Anchors(min_seconds_left=1 / freq))


def octo(
    data: DatasetLike,
    observations: Fields | None = None,
    action: Keys | None = None,
    *,
    window_size: int = 2,
    action_horizon: int = 4,
    goal: Goal | None = None,
    goals: Fields = (),
    absolute: Dims | None = None,
    rewrite: bool | None = None,
    size: Size = None,
    normalize: str | None = "mean_std",
    stats: Statistics = None,
    transforms: Transforms = (),
) -> Samples:
    """Make the samples of Octo, which hold a chunk of actions for each step of the history.

    Args:
        data: The dataset, in any format.
        observations: The fields to observe, or a dict of them by name. With none, the cameras and the state.
        action: The field of the action, or several to join. With none, the dataset's.
        window_size: How many steps of history a sample holds, ending with its own.
        action_horizon: How many actions a chunk holds.
        goal: How the goal step is chosen. With none, it is the last. Octo trains with `Goal("uniform", 0)`.
        goals: Fields to read at the goal step, which are named `goal/<field>`.
        absolute: The action's dimensions that are not normalized. With none, its gripper.
        rewrite: Whether the action is rewritten as the original does it. With none, it is if the original knows the
            dataset.
        size: The (height, width) to resize frames to.
        normalize: A mode of `Normalize`, or None for raw values.
        stats: Statistics by window name, in place of measured ones.
        transforms: More transforms, which come last.

    Returns:
        Samples with "action" [window_size, action_horizon, D]. `timestep_pad_mask` and `action_pad_mask` are true where
            a slot is real.

    Raises:
        ValueError: If the rewrite conflicts with the `action`, `stats` or `transforms` given.

    Examples:
        >>> sample = dr.presets.octo(dr.open("demos.hdf5"))[0]
        >>> sample["action"].shape, sample["timestep_pad_mask"].tolist()
        ((2, 4, 7), [False, True])
    """
    data, observations, action = _resolve_action("octo", view_of(data), observations, action, rewrite, stats)
    absolute = _absolute("octo", data, action, stats) if absolute is None else absolute
    past = _history(window_size)
    windows = _merge_windows(
        _observation_windows(data, observations, size, past),
        _goal_windows(data, goals, size),
        action=_window_over(action, range(action_horizon), shift=past),
        timestep=Window(STEP, past),
        goal_timestep=Window(STEP, origin="goal"),
    )
    masks = [
        Mask("timestep", "timestep_pad_mask"),
        OctoActionMask("action", "timestep", "goal_timestep", "action_pad_mask"),
    ]
    steps = [*_normalizers(data, windows, normalize, stats, skip=absolute, clip=True), *masks]
    return _add_callers_transforms(_build_samples(data, windows, steps, goal=goal), transforms, rewrite)


def openvla(
    data: DatasetLike,
    observations: Fields | None = None,
    action: Keys | None = None,
    *,
    window_size: int = 1,
    future_action_window_size: int = 0,
    absolute: Dims | None = None,
    rewrite: bool | None = None,
    goal: Goal | None = None,
    goals: Fields = (),
    size: Size = None,
    normalize: str | None = "quantile",
    stats: Statistics = None,
    transforms: Transforms = (),
) -> Samples:
    """Make the samples of OpenVLA, whose actions are normalized and then made neutral past the goal.

    Args:
        data: The dataset, in any format.
        observations: The fields to observe, or a dict of them by name. With none, the cameras and the state.
        action: The field of the action, or several to join. With none, the dataset's.
        window_size: How many steps of history a sample holds, ending with its own.
        future_action_window_size: How many actions it holds after those steps.
        absolute: The action's dimensions that are neither normalized nor zeroed. With none, its gripper.
        rewrite: Whether the action is rewritten as the original does it. With none, it is if the original knows the
            dataset.
        goal: How the goal step is chosen. With none, it is the last. OpenVLA trains with `Goal("uniform")`.
        goals: Fields to read at the goal step, which are named `goal/<field>`.
        size: The (height, width) to resize frames to.
        normalize: A mode of `Normalize`, or None for raw values.
        stats: Statistics by window name, in place of measured ones.
        transforms: More transforms, which come last.

    Returns:
        Samples with "action" [window_size + future_action_window_size, D], and `pad_mask` [window_size], which is true
            where an observation is real.

    Raises:
        ValueError: If the rewrite conflicts with the `action`, `stats` or `transforms` given.

    Examples:
        >>> sample = dr.presets.openvla(dr.open("demos.hdf5"), {"image": "image", "instruction": "task"})[0]
        >>> sample["image"].shape, sample["instruction"], sample["action"].shape
        ((1, 48, 64, 3), 'lift the cube', (1, 7))
    """
    data, observations, action = _resolve_action("openvla", view_of(data), observations, action, rewrite, stats)
    absolute = _absolute("openvla", data, action, stats) if absolute is None else absolute
    past = _history(window_size)
    actions = _window_over(action, range(past.start, future_action_window_size + 1), until="goal")
    seen = _merge_windows(_observation_windows(data, observations, size, past), _goal_windows(data, goals, size))
    windows = _merge_windows(seen, action=actions, timestep=Window(STEP, past))
    steps = [
        *_normalizers(data, windows, normalize, stats, skip=absolute, clip=True),
        Fill("action", "neutral", absolute=absolute),
        Mask("timestep", "pad_mask"),
    ]
    return _add_callers_transforms(_build_samples(data, windows, steps, goal=goal), transforms, rewrite)


def openvla_oft(
    data: DatasetLike,
    observations: Fields | None = None,
    action: Keys | None = None,
    *,
    window_size: int = 1,
    future_action_window_size: int = 7,
    absolute: Dims | None = None,
    rewrite: bool | None = None,
    size: Size = None,
    normalize: str | None = "quantile",
    stats: Statistics = None,
    transforms: Transforms = (),
) -> Samples:
    """Make the samples of OpenVLA-OFT, which leaves out the steps whose chunk would run past the episode's end.

    Args:
        data: The dataset, in any format.
        observations: The fields to observe, or a dict of them by name. With none, the cameras and the state.
        action: The field of the action, or several to join. With none, the dataset's.
        window_size: How many steps of history a sample holds, ending with its own.
        future_action_window_size: How many actions it holds after those steps.
        absolute: The action's dimensions that are not normalized. With none, its gripper.
        rewrite: Whether the action is rewritten as the original does it. With none, it is if the original knows the
            dataset.
        size: The (height, width) to resize frames to.
        normalize: A mode of `Normalize`, or None for raw values.
        stats: Statistics by window name, in place of measured ones.
        transforms: More transforms, which come last.

    Returns:
        Samples with the same keys and shapes as those of `openvla`.

    Raises:
        ValueError: If the rewrite conflicts with the `action`, `stats` or `transforms` given.

    Examples:
        >>> samples = dr.presets.openvla_oft(dr.open("demos.hdf5"))
        >>> len(samples), samples[0]["action"].shape
        (52, (8, 7))
    """
    data, observations, action = _resolve_action("openvla", view_of(data), observations, action, rewrite, stats)
    absolute = _absolute("openvla", data, action, stats) if absolute is None else absolute
    past = _history(window_size)
    actions = _window_over(action, range(past.start, future_action_window_size + 1))
    seen = _observation_windows(data, observations, size, past)
    windows = _merge_windows(seen, action=actions, timestep=Window(STEP, past))
    steps = [*_normalizers(data, windows, normalize, stats, skip=absolute, clip=True), Mask("timestep", "pad_mask")]
    samples = _build_samples(data, windows, steps, anchors=Anchors(skip_last=future_action_window_size))
    return _add_callers_transforms(samples, transforms, rewrite)


def chunk_act_obs(
    data: DatasetLike,
    observations: Fields | None = None,
    action: Keys | None = None,
    *,
    backward_windows_size: int = 0,
    backward_delta: int = 1,
    forward_window_size: int = 0,
    absolute: Dims = (),
    goal: Goal | None = None,
    size: Size = None,
    transforms: Transforms = (),
) -> Samples:
    """Make the windows that `compat.chunk_act_obs` makes of each episode, straight from a dataset.

    Args:
        data: The dataset, in any format.
        observations: The fields to observe, or a dict of them by name. With none, the cameras and the state.
        action: The field of the action, or several to join. With none, the dataset's.
        backward_windows_size: How many older observations come before the current one.
        backward_delta: How many steps lie from one observation to the next.
        forward_window_size: How many actions follow the current one.
        absolute: The action's dimensions that keep their value past the goal. The others are 0 there.
        goal: How the goal step is chosen. With none, it is the last.
        size: The (height, width) to resize frames to.
        transforms: More transforms, which come last.

    Returns:
        Samples with "action" [forward_window_size + 1, D], and `pad_mask` true where an observation is real.

    Examples:
        >>> sample = dr.presets.chunk_act_obs(dr.open("demos.hdf5"), backward_windows_size=1, forward_window_size=3)[0]
        >>> sample["action"].shape, sample["pad_mask"].tolist()
        ((4, 7), [False, True])
    """
    data = view_of(data)
    observations, action = _resolve_fields(data, observations, action)
    past = _history(backward_windows_size + 1, backward_delta)
    actions = _window_over(action, range(forward_window_size + 1), until="goal")
    fill = [Fill("action", "neutral", absolute=absolute)]
    if len(_keys_of(actions)) == 1:
        actions, fill = replace(actions, fill="neutral", absolute=absolute), []
    seen = _observation_windows(data, observations, size, past)
    windows = _merge_windows(seen, action=actions, timestep=Window(STEP, past))
    return _build_samples(data, windows, [*fill, Mask("timestep", "pad_mask"), *transforms], goal=goal)


def openpi(
    data: DatasetLike,
    observations: Fields | None = None,
    action: Keys | None = None,
    *,
    action_horizon: int = 50,
    state: str = "state",
    delta: Dims = (),
    width: int | None = None,
    size: Size = None,
    normalize: str | None = "mean_std",
    stats: Statistics = None,
    transforms: Transforms = (),
) -> Samples:
    """Make the samples of openpi. Statistics are fitted after actions are made relative, and include padding.

    Args:
        data: The dataset, in any format.
        observations: The fields to observe, or a dict of them by name. With none, the cameras and the state.
        action: The field of the action, or several to join. With none, the dataset's.
        action_horizon: How many actions a sample holds.
        state: The name of the observation that is the robot's state.
        delta: The action's dimensions to make relative to that state.
        width: Widen the action and the state with zeros to so many dimensions, after normalizing.
        size: The (height, width) of frames, which keep their proportions between black bars.
        normalize: A mode of `Normalize`, or None for raw values. pi0 uses "mean_std", and later models "quantile".
        stats: Statistics by window name, in place of measured ones.
        transforms: More transforms, which come last.

    Returns:
        Samples with one step's observations and "action" [action_horizon, D].

    Examples:
        >>> dr.presets.openpi(dr.open("demos.hdf5"), delta=range(6), width=32, size=(224, 224)).recipe.shapes
        {'image': (224, 224, 3), 'state': (32,), 'action': (50, 32)}
    """
    data = view_of(data)
    action = _resolve_fields(data, observations, action)[1]
    observations = _default_observations(data, state) if observations is None else observations
    seen = _observation_windows(data, observations, size)
    windows = _merge_windows(seen, action=_window_over(action, range(action_horizon)))
    steps: list[Transform] = [Relative("action", state, dims)] if (dims := freeze(delta)) != () else []
    for name, window in seen.items():
        if window.size and (inner := size_within(data.fields[window.field].shape, window.size)) != window.size:
            windows[name] = replace(window, size=inner)
            steps.append(Letterbox(name, window.size))
    for key in _to_normalize(data, windows) if normalize else ():
        own, keys = _stats_for(stats, key, windows[key]), _keys_of(windows[key])
        shape = (_width_of(data, keys),) if keys[1:] else data.fields[keys[0]].shape
        if own is not None and shape:  # a checkpoint's are as wide as its model
            own = Stats(notes=None, **{name: values[..., : shape[-1]] for name, values in arrays_of(own).items()})
        steps.append(Normalize(key, str(normalize), stats=own, fit_padding=True))
    steps += [Widen(key, width) for key in (state, "action")] if width else []
    return _build_samples(data, windows, [*steps, *transforms])


def groot(
    data: DatasetLike,
    observations: Fields | None = None,
    actions: Fields | None = None,
    *,
    observation_indices: Sequence[int] = (0,),
    action_indices: Sequence[int] = range(16),
    not_absolute: Sequence[str] | None = None,
    allow_padding: bool = True,
    video_indices: Sequence[int] | None = None,
    relative: Sequence[Relative] = (),
    size: Size = None,
    normalize: str | None = "min_max",
    stats: Statistics = None,
    transforms: Transforms = (),
) -> Samples:
    """Make the samples of GR00T N1 and N1.5, or of N1.6 and N1.7.

    Args:
        data: The dataset, in any format.
        observations: The fields to observe, or a dict of them by name. With none, the cameras and the state.
        actions: Fields that keep their names, such as those of `modality.json`. With none, the dataset's action.
        observation_indices: The steps from the sample's own at which observations are read.
        action_indices: The steps at which actions are read.
        not_absolute: The actions that are padded with zeros. With none, those that `modality.json` calls not absolute.
        allow_padding: False gives the samples of N1.6 and N1.7: only whole chunks, with values clipped to [-1, 1].
        video_indices: The steps at which frames are read. With none, `observation_indices`.
        relative: A `Relative` for each action that is measured from the state. As in N1.7, each slot of such an action
            is then scaled by its own least and greatest value.
        size: The (height, width) to resize frames to.
        normalize: A mode of `Normalize`, or None for raw values. N1.7 uses "quantile".
        stats: Statistics by window name, in place of measured ones.
        transforms: More transforms, which come last.

    Returns:
        Samples with a slot for each of those steps.

    Raises:
        ValueError: If `not_absolute` names something that is not among the actions.

    Examples:
        >>> dr.presets.groot(dr.open("demos.hdf5")).recipe.shapes
        {'image': (1, 48, 64, 3), 'state': (1, 7), 'action': (16, 7)}
    """
    data = view_of(data)
    if actions is None:
        actions = {"action": _resolve_fields(data, observations, None)[1]}
    observations = _default_observations(data) if observations is None else observations
    windows = _observation_windows(data, observations, size, observation_indices)
    for name, window in windows.items():
        if video_indices is not None and data.fields[window.field].is_picture:
            windows[name] = replace(window, offsets=video_indices)
    if unknown := set(not_absolute or ()) - _by_name(actions).keys():
        raise ValueError(f"not_absolute names {sorted(unknown)}, which are not among the actions.")
    for name, key in _by_name(actions).items():
        if not_absolute is None:
            fill = _fill_by_modality(data, key)
        else:
            fill = {"fill": "zero" if name in not_absolute else "edge"}
        windows = _merge_windows(windows, {name: _window_over(key, action_indices, **fill)})
    clip = not allow_padding or normalize == "quantile"
    anchors = Anchors(skip_last=0 if allow_padding else max(action_indices) - min(action_indices))
    steps = _normalizers(data, windows, normalize, stats, actions=_by_name(actions), clip=clip)
    if relative and steps:
        output = ReaderOutput(reader_of(_build_samples(data, windows, relative, anchors=anchors)))
        mode = "mean_std" if normalize == "mean_std" else "min_max"
        for at, step in enumerate(steps):
            if any(one.key == step.key for one in relative):
                own = step.stats if stats else output.measure(step.key, False, padding=True, by_slot=True)
                steps[at] = replace(step, mode=mode, stats=own)
    return _build_samples(data, windows, [*relative, *steps, *transforms], anchors=anchors)


@dataclass(frozen=True, repr=False)
class _OverParts(Window):
    """The same window over several fields, of which `field` is the first. Each is read, and then they are joined."""

    parts: tuple[str, ...] = ()


def _window_over(keys: Keys, offsets: int | Sequence[int] = 0, **options: Any) -> Window:
    """Make a window over one field, or over several as one vector."""
    parts = _as_keys(keys)
    return _OverParts(parts[0], offsets, parts, **options) if parts[1:] else Window(parts[0], offsets, **options)


def _keys_of(window: Window) -> tuple[str, ...]:
    return window.parts if isinstance(window, _OverParts) else (window.field,)


def _as_keys(keys: Keys) -> tuple[str, ...]:
    if not keys:
        raise ValueError("Give a field, or a list of at least one.")
    return (keys,) if isinstance(keys, str) else tuple(keys)


def _width_of(data: View, keys: Keys) -> int:
    return sum(math.prod(data.fields[key].shape) for key in _as_keys(keys))


def _build_samples(data: View, windows: Windows, steps: Transforms, **options: Any) -> Samples:
    """Make samples that first join the parts of each vector, so that their recipe takes and returns the parts."""
    plain: Windows = {}
    joins = []
    for name, window in windows.items():
        if isinstance(window, _OverParts):
            shared = {one.name: getattr(window, one.name) for one in fields(Window)}
            names = {key: key if key not in {*windows, *plain} - {name} else f"{name}/{key}" for key in window.parts}
            plain |= {own: Window(**{**shared, "field": key}) for key, own in names.items()}
            joins.append(Concat(list(names.values()), name))
        else:
            plain[name] = window
    return Samples(data, plain, [*joins, *steps], **options)


def _resolve_fields(
    data: View, observations: Fields | None, action: Keys | None, usual: str = "action"
) -> tuple[Fields, Keys]:
    """Return the observations and the action, where the roles stand in for what the caller left out.

    A caller who lists the observations is naming fields. Then the action is the field that the original calls `usual`,
    if there is one and the user has described no other.
    """
    if action is None:
        is_described = data.source.meaning.origins.get(("action", "")) == "user"
        is_usual = observations is not None and usual in data.fields and not is_described
        action = usual if is_usual else _keys_of_role(data, "action")
    return _default_observations(data) if observations is None else observations, action


def _default_observations(data: View, state: str = "state") -> dict[str, Keys]:
    """Return each camera under its key, and the state."""
    cameras: dict[str, Keys] = {key: key for key in data.roles.cameras}
    return cameras if cameras and not data.roles.state else {**cameras, state: _keys_of_role(data, "state")}


def _keys_of_role(data: View, name: str) -> tuple[str, ...]:
    keys: tuple[str, ...] = getattr(data.roles, name)
    if not keys:
        numbers = [key for key, field in data.fields.items() if field.kind == "numeric"]
        raise ValueError(
            f"The {name} of {data.path} is not known. Give the preset its fields, or say which they are with "
            f"data.describe({name}=[...]). The fields of numbers are {listing(numbers, 30)}."
        )
    return keys


def _by_name(fields: Fields) -> dict[str, Keys]:
    fields = [fields] if isinstance(fields, str) else fields
    return dict(fields) if isinstance(fields, Mapping) else {field: field for field in fields}


def _observation_windows(
    data: View, fields: Fields, size: Size, offsets: int | Sequence[int] = 0, **options: Any
) -> Windows:
    """Make the same window over each field. Text stays one string per sample."""
    windows = {}
    for name, keys in _by_name(fields).items():
        field = data.fields[_as_keys(keys)[0]]
        own = _window_over(keys, offsets, size=size if field.is_picture else None, **options)
        windows[name] = _window_over(keys) if field.kind == "text" else own
    return windows


def _goal_windows(data: View, fields: Fields, size: Size, shift: int = 0) -> Windows:
    """Make windows at the goal step. Fields that come without names are named `goal/<field>`."""
    names = fields if isinstance(fields, Mapping) else {f"goal/{field}": field for field in _by_name(fields)}
    return _observation_windows(data, names, size, origin="goal", shift=shift)


def _merge_windows(*parts: Windows, **more: Window) -> Windows:
    names = [name for part in (*parts, more) for name in part]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"Two windows would be named {repeated[0]!r}. Name the observation: {{name: field}}.")
    return {name: window for part in (*parts, more) for name, window in part.items()}


def _to_normalize(data: View, windows: Windows, actions: Container[str] = ("action",)) -> list[str]:
    """Name the windows of actions and of float observations, but not of frames, text, flags, counters or time."""
    return [
        name
        for name, window in windows.items()
        if any(
            field and field.kind == "numeric" and (field.dtype.kind == "f" or name in actions)
            for field in map(data.fields.get, set(_keys_of(window)) - {data.source.time_key})
        )
    ]


def _stats_for(stats: Statistics, name: str, window: Window) -> Stats | None:
    """Find a window's entry among the caller's statistics, by its name or its field's."""
    if stats is None:
        return None
    has_fields = all(key in stats for key in _keys_of(window))
    if name not in stats and not has_fields:
        raise ValueError(f"stats has nothing for {name!r}. Give a dict by window name; this one has {list(stats)}.")
    if name in stats and not (has_fields and isinstance(window, _OverParts)):  # or a field has the window's name
        return stats[name]
    return side_by_side([stats[key] for key in _keys_of(window)])


def _normalizers(
    data: View,
    windows: Windows,
    mode: str | None,
    stats: Statistics,
    *,
    actions: Container[str] = ("action",),
    skip: Dims = (),
    clip: bool = False,
) -> list[Normalize]:
    """Normalize with statistics in which each step counts once, however the windows overlap. `skip` is the actions'."""
    names = _to_normalize(data, windows, actions) if mode else []
    if names and stats is None:
        found = measure_stats(data, list(dict.fromkeys(key for name in names for key in _keys_of(windows[name]))))
        stats = {name: side_by_side([found[key] for key in _keys_of(windows[name])]) for name in names}
    clip = clip and mode != "mean_std"
    steps = []
    for name in names:
        own = _stats_for(stats, name, windows[name])
        steps.append(Normalize(name, str(mode), skip=skip if name in actions else (), clip=clip, stats=own))
    return steps


def _history(length: int, stride: int = 1) -> range:
    """Return the offsets of `length` steps that end with the sample's own."""
    return range(-(length - 1) * stride, 1, stride)


def _resolve_action(
    loader: str, data: View, observations: Fields | None, action: Keys | None, rewrite: bool | None, stats: Statistics
) -> tuple[View, Fields, Keys]:
    """The dataset's own action is the loader's rewritten one, if it has one. Any other field stays as it is stored."""
    is_own = action is None or _as_keys(action) in (data.roles.action, (FIELDS[loader],))
    if rewrite or (rewrite is None and is_own and rewrite_of(data, loader)):
        if not is_own:
            raise ValueError(f"rewrite=True makes the action from the dataset's own. Leave out {action!r}.")
        stored, data, action = data, with_rewrites(data, [FIELDS[loader]]), FIELDS[loader]
        if stats and "action" in stats and stats["action"].skipped is not None:  # which demoreel measured
            _require_not_of_stored(stats["action"], stored, data, loader)
    return data, *_resolve_fields(data, observations, action)


def _require_not_of_stored(own: Stats, stored: View, rewritten: View, loader: str) -> None:
    """Statistics of the stored action will do only where the rewrite leaves all that is normalized as it is."""
    before = side_by_side(list(measure_stats(stored, stored.roles.action).values()))
    if own == before:
        key = FIELDS[loader]
        after, mask = arrays_of(measure_stats(rewritten, key)[key])["mean"], action_mask(rewritten, [key], loader)
        if after.shape != stats_shape(before) or (after != arrays_of(before)["mean"])[mask].any():
            raise ValueError(
                f"stats are those of the stored action of {stored.path}, and the preset rewrites it as its original "
                "does. Leave stats out, or pass rewrite=False."
            )


def _absolute(loader: str, data: View, action: Keys, stats: Statistics) -> Dims:
    """Find the action's dimensions that the loader does not normalize. A checkpoint's statistics decide first."""
    if (own := _stats_for(stats, "action", _window_over(action))) is not None and "mask" in own.notes:
        mask = own.notes["mask"]
    elif own is not None and own.skipped is None:  # another tool's, which normalized everything
        mask = []
    else:
        mask = action_mask(data, _as_keys(action), loader)
    return [at for at, is_normalized in enumerate(mask) if not is_normalized]


def _add_callers_transforms(samples: Samples, transforms: Transforms, rewrite: bool | None) -> Samples:
    """Add the caller's transforms, unless one of them may do by hand what the rewrite has done."""
    reader = reader_of(samples)
    is_unasked = rewrite is None and any(key in FIELDS.values() for key in reader.recipe.fields)
    for transform in as_transforms(transforms):
        if is_unasked and _changes_action(reader, transform):
            raise ValueError(
                f"The preset rewrites the action of {reader.data.source.meaning.recorder} as its original does, "
                f"and your {type(transform).__name__} changes the action too. If it does that job by hand, remove it, "
                "or pass rewrite=False. To have both, pass rewrite=True."
            )
        reader = add_transforms(reader, [transform])
    return samples_of(reader)


def _changes_action(reader: SampleReader, transform: Transform) -> bool:
    if isinstance(transform, Gripper | Rescale | Rotation | Slice):
        return transform.key == "action"
    if not isinstance(transform, Apply) or "action" not in reader.recipe.schema:
        return False
    tried = np.linspace(0, len(reader) - 1, min(len(reader), _SAMPLES_TRIED), dtype=np.int64)
    before, after = (read_batch(one, tried) for one in (reader, add_transforms(reader, [transform])))
    return not np.array_equal(before["action"], after.get("action", ()), equal_nan=True)


def _fill_by_modality(data: View, keys: Keys) -> dict[str, Any]:
    """Choose a fill that is zero where `modality.json`, the source of all slices, has deltas or velocities."""
    source, (key, *others) = data.source, _as_keys(keys)
    is_stated = source.column(key).is_slice or source.meaning.origins.get(("dimensions", key)) in ("files", "user")
    if others or not is_stated or not any(column.is_slice for column in source.columns.values()):
        return {}
    known = data.fields[key].dimensions or ()
    absolute = [at for at, one in enumerate(known) if one.motion not in ("delta", "velocity")]
    if len(absolute) == len(known):
        return {}
    return {"fill": "neutral", "absolute": absolute} if absolute else {"fill": "zero"}


def _with_act_floor(normalize: Normalize) -> Normalize:
    stats = normalize.stats
    if stats is None or stats.std is None:
        return normalize
    floored = {**arrays_of(stats), "std": stats.std.clip(_ACT_LEAST_STD)}
    return replace(normalize, stats=Stats(notes=stats.notes, **floored))
