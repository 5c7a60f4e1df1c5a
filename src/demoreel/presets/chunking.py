"""Loaders of action-chunking policies that train on one robot."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from demoreel.dataset.dataset import Dataset
from demoreel.presets.parts import (
    Fields,
    Keys,
    Size,
    Statistics,
    Transforms,
    assembled,
    at_goal,
    by_step,
    given,
    history,
    inputs,
    joined,
    listed,
    named,
    observing,
    over,
    role,
    to_normalize,
)
from demoreel.sampling.anchors import Anchors
from demoreel.sampling.samples import Samples
from demoreel.sampling.window import Window
from demoreel.transforms.actions import Relative, Rotation
from demoreel.transforms.arranging import Concat, Drop
from demoreel.transforms.padding import Fill, Mask
from demoreel.transforms.scaling import Normalize
from demoreel.transforms.statistics import Stats
from demoreel.transforms.step import Transform

_LEROBOT_TOLERANCE_SECONDS = 1e-4
_LEROBOT_DTYPES = {"f": "float32", "i": "int64", "u": "int64"}
_ACT_LEAST_STD = 0.01


def lerobot(
    data: Dataset,
    delta_timestamps: Mapping[str, Sequence[float]],
    others: Fields = (),
    *,
    drop_n_last_frames: int = 0,
    size: Size = None,
    normalize: str | None = None,
    stats: Statistics = None,
    transforms: Transforms = (),
) -> Samples:
    """LeRobotDataset: for each field, seconds that lie on the frame grid. `others` are read at the step alone.

    As there, numbers come as float32 or int64, however they are stored.
    """
    if data.fps is None:
        raise ValueError(f"{data.path} has no rate, which delta_timestamps need. Open it with fps=.")
    windows = observing(data, others, size)
    for key, deltas in delta_timestamps.items():
        if off := [d for d in deltas if abs(d - round(d * data.fps) / data.fps) > _LEROBOT_TOLERANCE_SECONDS]:
            raise ValueError(f"The delta_timestamps {off} of {key!r} are not multiples of 1/{data.fps:g} s.")
        windows |= observing(data, key, size, [round(delta * data.fps) for delta in deltas])
    for name, window in windows.items():
        field = data.fields[window.field]
        if field.kind == "numeric" and (dtype := _LEROBOT_DTYPES.get(field.dtype.kind, field.dtype)) != field.dtype:
            windows[name] = replace(window, dtype=dtype)
    steps = [*by_step(data, windows, normalize, stats), *transforms]
    return assembled(data, windows, steps, anchors=Anchors(skip_last=drop_n_last_frames))


def diffusion_policy(
    data: Dataset,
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
    """Diffusion Policy. The current action is slot `pad_before`. `n_obs_steps` reads only so many observations."""
    observations, action = inputs(data, observations, action)
    before, after = (min(max(pad, 0), horizon - 1) for pad in (pad_before, pad_after))
    if before + after >= horizon:
        raise ValueError("pad_before + pad_after must be below horizon, or samples would lie past an episode's end.")
    offsets = range(-before, horizon - before)
    windows = joined(observing(data, observations, size, offsets[:n_obs_steps]), action=over(action, offsets))
    steps = [*by_step(data, windows, normalize, stats), *transforms]
    return assembled(data, windows, steps, anchors=Anchors(skip_last=horizon - 1 - before - after))


def robomimic(
    data: Dataset,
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
    """robomimic's SequenceDataset, with `pad_mask` [T, 1] true where real. Only observations are normalized.

    `goals` are read as with `goal_mode="last"`, where they are the `next_obs` fields.
    """
    observations, action = inputs(data, observations, action, "actions")
    first, last = (0 if pad_frame_stack else frame_stack - 1), (0 if pad_seq_length else seq_length - 1)
    offsets = range(1 - frame_stack, seq_length)
    windows = joined(observing(data, observations, size, offsets), at_goal(data, goals, size, -last))
    steps = [*by_step(data, windows, normalize, stats), Mask("action", "pad_mask", last_axis="one"), *transforms]
    windows = joined(windows, action=over(action, offsets))
    return assembled(data, windows, steps, anchors=Anchors(skip_first=first, skip_last=last))


def act(
    data: Dataset,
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
    """ACT: one random step per episode and epoch, and `is_pad`. On a real robot, the chunk starts a step early."""
    observations, action = inputs(data, observations, action)
    actions = over(action, range(chunk), shift=0 if sim else -1, fill="zero")
    windows = joined(observing(data, observations, size), action=actions)
    steps = [
        *map(_with_act_floor, by_step(data, windows, normalize, stats)),
        Mask("action", "is_pad", true_for="padding"),
        *transforms,
    ]
    return assembled(data, windows, steps, anchors=Anchors(one_per_episode=True))


def _with_act_floor(normalize: Normalize) -> Normalize:
    stats = normalize.stats
    if stats is None or stats.std is None:
        return normalize
    return replace(normalize, stats=Stats(notes=stats.notes, **{**stats._known, "std": stats.std.clip(_ACT_LEAST_STD)}))


def umi(
    data: Dataset,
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
    """UMI. Numbers are read `latency` steps after the frames.

    `pose` names the two observations that hold the position and the rotation vector. They then become "pose", which,
    like the first six dimensions of the action, is made relative to the newest pose and given as position and 6D.
    """
    observations, action = inputs(data, observations, action)
    windows: dict[str, Window] = {}
    offsets = history(obs_horizon, stride)
    for name, key in named(observations).items():
        late = {"latency": latency, "rotation": "rotvec" if pose and name == pose[1] else None}
        options = late if data.fields[listed(key)[0]].kind == "numeric" else {"fill": "hold"}
        windows |= observing(data, {name: key}, size, offsets, **options)
    windows = joined(windows, action=over(action, range(action_horizon), stride=stride, fill="hold"))
    keys, posed = to_normalize(data, windows), ("action", "pose") if pose else ()
    steps: list[Transform] = [Concat(pose, "pose")] if pose else []
    steps += [Relative(key, "pose", range(6), pose="rotvec") for key in posed]
    steps += [Rotation(key, "rotvec", "6d", range(3, 6)) for key in posed]
    for key in dict.fromkeys([*(key for key in keys if key not in (pose or ())), *posed]) if normalize else ():
        own = given(stats, key, windows.get(key, Window(key)))
        steps.append(
            Normalize(key, str(normalize), skip=range(3, 9) if key in posed else (), stats=own, fit_padding=True)
        )
    anchors = Anchors(skip_last=0 if action_padding else (action_horizon - 1) * stride)
    return assembled(data, windows, [*steps, *transforms], anchors=anchors)


def wholearm(
    data: Dataset,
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
    """AirExo's windows: hops at `freq`, history newest first, and the future values of `state` as the action."""
    observations, state = inputs(data, observations, role(data, "state") if state is None else state)
    hops = {"hop_rate": freq, "fill": "hold"}
    windows = observing(data, observations, size, range(0, -history_horizon - 1, -1), **hops)
    windows = joined(windows, action=over(state, range(1, action_horizon + 1), hop_rate=freq, fill="hold"))
    keys = to_normalize(data, windows) if normalize else []
    steps: list[Transform] = [Normalize(key, str(normalize), stats=given(stats, key, windows[key])) for key in keys]
    if action_delta:
        windows = joined(windows, action_start=over(state))
        steps = [Relative("action", "action_start", against="previous"), Fill("action"), Drop("action_start"), *steps]
    return assembled(data, windows, [*steps, *transforms], anchors=Anchors(min_seconds_left=1 / freq))
