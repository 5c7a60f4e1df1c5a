"""Loaders of action-chunking policies that train on one robot."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from demoreel.dataset.view import DatasetLike, view_of
from demoreel.presets.parts import (
    Fields,
    Keys,
    Size,
    Statistics,
    Transforms,
    as_keys,
    build_samples,
    by_name,
    goal_windows,
    history,
    keys_of_role,
    merge_windows,
    normalizers,
    observation_windows,
    resolve_fields,
    stats_for,
    to_normalize,
    window_over,
)
from demoreel.sampling.anchors import Anchors
from demoreel.sampling.samples import Samples
from demoreel.sampling.window import Window
from demoreel.transforms.actions import Relative, Rotation
from demoreel.transforms.arranging import Concat, Drop
from demoreel.transforms.base import Transform
from demoreel.transforms.padding import Fill, Mask
from demoreel.transforms.scaling import Normalize
from demoreel.transforms.statistics import Stats, arrays_of

_LEROBOT_TOLERANCE_SECONDS = 1e-4
_LEROBOT_DTYPES = {"f": "float32", "i": "int64", "u": "int64"}
_ACT_LEAST_STD = 0.01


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
    windows = observation_windows(data, others, size)
    for key, deltas in delta_timestamps.items():
        if off := [d for d in deltas if abs(d - round(d * data.fps) / data.fps) > _LEROBOT_TOLERANCE_SECONDS]:
            raise ValueError(f"The delta_timestamps {off} of {key!r} are not multiples of 1/{data.fps:g} s.")
        windows |= observation_windows(data, key, size, [round(delta * data.fps) for delta in deltas])
    for name, window in windows.items():
        field = data.fields[window.field]
        if field.kind == "numeric" and (dtype := _LEROBOT_DTYPES.get(field.dtype.kind, field.dtype)) != field.dtype:
            windows[name] = replace(window, dtype=dtype)
    steps = [*normalizers(data, windows, normalize, stats), *transforms]
    return build_samples(data, windows, steps, anchors=Anchors(skip_last=drop_n_last_frames))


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
    observations, action = resolve_fields(data, observations, action)
    before, after = (min(max(pad, 0), horizon - 1) for pad in (pad_before, pad_after))
    if before + after >= horizon:
        raise ValueError("pad_before + pad_after must be below horizon, or samples would lie past an episode's end.")
    offsets = range(-before, horizon - before)
    windows = merge_windows(
        observation_windows(data, observations, size, offsets[:n_obs_steps]), action=window_over(action, offsets)
    )
    steps = [*normalizers(data, windows, normalize, stats), *transforms]
    return build_samples(data, windows, steps, anchors=Anchors(skip_last=horizon - 1 - before - after))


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
    stats: Statistics = None,
    transforms: Transforms = (),
) -> Samples:
    """Make the samples of robomimic's SequenceDataset. Only observations are normalized.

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
        normalize: A mode of `Normalize`, or None for raw values.
        stats: Statistics by window name, in place of measured ones.
        transforms: More transforms, which come last.

    Returns:
        Samples of T = frame_stack - 1 + seq_length steps, with `pad_mask` [T, 1] true where a step is real.

    Examples:
        >>> dr.presets.robomimic(dr.open("demos.hdf5"), ["state"], seq_length=10).recipe.shapes
        {'state': (10, 7), 'action': (10, 7), 'pad_mask': (10, 1)}
    """
    data = view_of(data)
    observations, action = resolve_fields(data, observations, action, "actions")
    first, last = (0 if pad_frame_stack else frame_stack - 1), (0 if pad_seq_length else seq_length - 1)
    offsets = range(1 - frame_stack, seq_length)
    windows = merge_windows(
        observation_windows(data, observations, size, offsets), goal_windows(data, goals, size, -last)
    )
    steps = [*normalizers(data, windows, normalize, stats), Mask("action", "pad_mask", last_axis="one"), *transforms]
    windows = merge_windows(windows, action=window_over(action, offsets))
    return build_samples(data, windows, steps, anchors=Anchors(skip_first=first, skip_last=last))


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
    observations, action = resolve_fields(data, observations, action)
    actions = window_over(action, range(chunk), shift=0 if sim else -1, fill="zero")
    windows = merge_windows(observation_windows(data, observations, size), action=actions)
    steps = [
        *map(_with_act_floor, normalizers(data, windows, normalize, stats)),
        Mask("action", "is_pad", true_for="padding"),
        *transforms,
    ]
    return build_samples(data, windows, steps, anchors=Anchors(one_per_episode=True))


def _with_act_floor(normalize: Normalize) -> Normalize:
    stats = normalize.stats
    if stats is None or stats.std is None:
        return normalize
    return replace(
        normalize, stats=Stats(notes=stats.notes, **{**arrays_of(stats), "std": stats.std.clip(_ACT_LEAST_STD)})
    )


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
    observations, action = resolve_fields(data, observations, action)
    windows: dict[str, Window] = {}
    offsets = history(obs_horizon, stride)
    for name, key in by_name(observations).items():
        late = {"latency": latency, "rotation": "rotvec" if pose and name == pose[1] else None}
        options = late if data.fields[as_keys(key)[0]].kind == "numeric" else {"fill": "hold"}
        windows |= observation_windows(data, {name: key}, size, offsets, **options)
    windows = merge_windows(windows, action=window_over(action, range(action_horizon), stride=stride, fill="hold"))
    keys, posed = to_normalize(data, windows), ("action", "pose") if pose else ()
    steps: list[Transform] = [Concat(pose, "pose")] if pose else []
    steps += [Relative(key, "pose", range(6), pose="rotvec") for key in posed]
    steps += [Rotation(key, "rotvec", "6d", range(3, 6)) for key in posed]
    for key in dict.fromkeys([*(key for key in keys if key not in (pose or ())), *posed]) if normalize else ():
        own = stats_for(stats, key, windows.get(key, Window(key)))
        steps.append(
            Normalize(key, str(normalize), skip=range(3, 9) if key in posed else (), stats=own, fit_padding=True)
        )
    anchors = Anchors(skip_last=0 if action_padding else (action_horizon - 1) * stride)
    return build_samples(data, windows, [*steps, *transforms], anchors=anchors)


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
    observations, state = resolve_fields(data, observations, keys_of_role(data, "state") if state is None else state)
    hops = {"hop_rate": freq, "fill": "hold"}
    windows = observation_windows(data, observations, size, range(0, -history_horizon - 1, -1), **hops)
    windows = merge_windows(
        windows, action=window_over(state, range(1, action_horizon + 1), hop_rate=freq, fill="hold")
    )
    keys = to_normalize(data, windows) if normalize else []
    steps: list[Transform] = [Normalize(key, str(normalize), stats=stats_for(stats, key, windows[key])) for key in keys]
    if action_delta:
        windows = merge_windows(windows, action_start=window_over(state))
        steps = [Relative("action", "action_start", against="previous"), Fill("action"), Drop("action_start"), *steps]
    return build_samples(data, windows, [*steps, *transforms], anchors=Anchors(min_seconds_left=1 / freq))
