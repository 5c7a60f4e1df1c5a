"""Loaders of policies that train on many robots."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from demoreel.dataset.field import STEP
from demoreel.dataset.view import DatasetLike, View, view_of
from demoreel.presets.parts import (
    Fields,
    Keys,
    Size,
    Statistics,
    Transforms,
    as_keys,
    build_samples,
    by_name,
    default_observations,
    goal_windows,
    history,
    keys_of,
    merge_windows,
    normalizers,
    observation_windows,
    resolve_fields,
    stats_for,
    to_normalize,
    width_of,
    window_over,
)
from demoreel.sampling.action_rewrites import FIELDS, rewrite_of, with_rewrites
from demoreel.sampling.anchors import Anchors, Goal
from demoreel.sampling.batches import read_batch, reader_of
from demoreel.sampling.samples import SampleReader, Samples, add_transforms, as_transforms, samples_of
from demoreel.sampling.window import Window
from demoreel.tools.stats.compute import action_mask, side_by_side
from demoreel.tools.stats.compute import stats as measure_stats
from demoreel.transforms.actions import Gripper, Relative, Rotation
from demoreel.transforms.arranging import Slice, Widen
from demoreel.transforms.augment import Letterbox, size_within
from demoreel.transforms.base import Transform, freeze
from demoreel.transforms.functions import Apply
from demoreel.transforms.padding import Fill, Mask, OctoActionMask
from demoreel.transforms.scaling import Normalize, Rescale
from demoreel.transforms.schema import Dims
from demoreel.transforms.statistics import Stats, arrays_of, stats_shape

_SAMPLES_TRIED = 8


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
    data = view_of(data)
    data, observations, action = _resolve_action("octo", data, observations, action, rewrite, stats)
    absolute = _absolute("octo", data, action, stats) if absolute is None else absolute
    past = history(window_size)
    windows = merge_windows(
        observation_windows(data, observations, size, past),
        goal_windows(data, goals, size),
        action=window_over(action, range(action_horizon), shift=past),
        timestep=Window(STEP, past),
        goal_timestep=Window(STEP, origin="goal"),
    )
    masks = [
        Mask("timestep", "timestep_pad_mask"),
        OctoActionMask("action", "timestep", "goal_timestep", "action_pad_mask"),
    ]
    steps = [*normalizers(data, windows, normalize, stats, skip=absolute, clip=True), *masks]
    return _add_callers_transforms(build_samples(data, windows, steps, goal=goal), transforms, rewrite)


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
    data = view_of(data)
    data, observations, action = _resolve_action("openvla", data, observations, action, rewrite, stats)
    absolute = _absolute("openvla", data, action, stats) if absolute is None else absolute
    past = history(window_size)
    actions = window_over(action, range(past.start, future_action_window_size + 1), until="goal")
    seen = merge_windows(observation_windows(data, observations, size, past), goal_windows(data, goals, size))
    windows = merge_windows(seen, action=actions, timestep=Window(STEP, past))
    steps = [
        *normalizers(data, windows, normalize, stats, skip=absolute, clip=True),
        Fill("action", "neutral", absolute=absolute),
        Mask("timestep", "pad_mask"),
    ]
    return _add_callers_transforms(build_samples(data, windows, steps, goal=goal), transforms, rewrite)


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
    data = view_of(data)
    data, observations, action = _resolve_action("openvla", data, observations, action, rewrite, stats)
    absolute = _absolute("openvla", data, action, stats) if absolute is None else absolute
    past = history(window_size)
    actions = window_over(action, range(past.start, future_action_window_size + 1))
    windows = merge_windows(
        observation_windows(data, observations, size, past), action=actions, timestep=Window(STEP, past)
    )
    steps = [
        *normalizers(data, windows, normalize, stats, skip=absolute, clip=True),
        Mask("timestep", "pad_mask"),
    ]
    samples = build_samples(data, windows, steps, anchors=Anchors(skip_last=future_action_window_size))
    return _add_callers_transforms(samples, transforms, rewrite)


def _resolve_action(
    loader: str,
    data: View,
    observations: Fields | None,
    action: Keys | None,
    rewrite: bool | None,
    stats: Statistics,
) -> tuple[View, Fields, Keys]:
    """The dataset's own action is the loader's rewritten one, if it has one. Any other field stays as it is stored."""
    is_own = action is None or as_keys(action) in (data.roles.action, (FIELDS[loader],))
    if rewrite or (rewrite is None and is_own and rewrite_of(data, loader)):
        if not is_own:
            raise ValueError(f"rewrite=True makes the action from the dataset's own. Leave out {action!r}.")
        stored, data, action = data, with_rewrites(data, [FIELDS[loader]]), FIELDS[loader]
        if stats and "action" in stats and stats["action"].skipped is not None:  # which demoreel measured
            _require_not_of_stored(stats["action"], stored, data, loader)
    return data, *resolve_fields(data, observations, action)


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
    if (own := stats_for(stats, "action", window_over(action))) is not None and "mask" in own.notes:
        mask = own.notes["mask"]
    elif own is not None and own.skipped is None:  # another tool's, which normalized everything
        mask = []
    else:
        mask = action_mask(data, as_keys(action), loader)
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
    observations, action = resolve_fields(data, observations, action)
    past = history(backward_windows_size + 1, backward_delta)
    actions = window_over(action, range(forward_window_size + 1), until="goal")
    fill = [Fill("action", "neutral", absolute=absolute)]
    if len(keys_of(actions)) == 1:
        actions, fill = replace(actions, fill="neutral", absolute=absolute), []
    windows = merge_windows(
        observation_windows(data, observations, size, past), action=actions, timestep=Window(STEP, past)
    )
    return build_samples(data, windows, [*fill, Mask("timestep", "pad_mask"), *transforms], goal=goal)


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
    action = resolve_fields(data, observations, action)[1]
    seen = observation_windows(data, default_observations(data, state) if observations is None else observations, size)
    windows = merge_windows(seen, action=window_over(action, range(action_horizon)))
    steps: list[Transform] = [Relative("action", state, dims)] if (dims := freeze(delta)) != () else []
    for name, window in seen.items():
        if window.size and (inner := size_within(data.fields[window.field].shape, window.size)) != window.size:
            windows[name] = replace(window, size=inner)
            steps.append(Letterbox(name, window.size))
    for key in to_normalize(data, windows) if normalize else ():
        own, keys = stats_for(stats, key, windows[key]), keys_of(windows[key])
        shape = (width_of(data, keys),) if keys[1:] else data.fields[keys[0]].shape
        if own is not None and shape:  # a checkpoint's are as wide as its model
            own = Stats(notes=None, **{name: values[..., : shape[-1]] for name, values in arrays_of(own).items()})
        steps.append(Normalize(key, str(normalize), stats=own, fit_padding=True))
    steps += [Widen(key, width) for key in (state, "action")] if width else []
    return build_samples(data, windows, [*steps, *transforms])


def groot(
    data: DatasetLike,
    observations: Fields | None = None,
    actions: Fields | None = None,
    *,
    observation_indices: Sequence[int] = (0,),
    action_indices: Sequence[int] = range(16),
    not_absolute: Sequence[str] | None = None,
    allow_padding: bool = True,
    size: Size = None,
    normalize: str | None = "min_max",
    stats: Statistics = None,
    transforms: Transforms = (),
) -> Samples:
    """Make the samples of GR00T N1 and N1.5, or of N1.6.

    Args:
        data: The dataset, in any format.
        observations: The fields to observe, or a dict of them by name. With none, the cameras and the state.
        actions: Fields that keep their names, such as those of `modality.json`. With none, the dataset's action.
        observation_indices: The steps from the sample's own at which observations are read.
        action_indices: The steps at which actions are read.
        not_absolute: The actions that are padded with zeros. With none, those that `modality.json` calls not absolute.
        allow_padding: False gives the samples of N1.6: only whole chunks, with values clipped to [-1, 1].
        size: The (height, width) to resize frames to.
        normalize: A mode of `Normalize`, or None for raw values.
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
        actions = {"action": resolve_fields(data, observations, None)[1]}
    windows = observation_windows(
        data, default_observations(data) if observations is None else observations, size, observation_indices
    )
    if unknown := set(not_absolute or ()) - by_name(actions).keys():
        raise ValueError(f"not_absolute names {sorted(unknown)}, which are not among the actions.")
    for name, key in by_name(actions).items():
        if not_absolute is None:
            fill = _fill_by_modality(data, key)
        else:
            fill = {"fill": "zero" if name in not_absolute else "edge"}
        windows = merge_windows(windows, {name: window_over(key, action_indices, **fill)})
    clip = not allow_padding or normalize == "quantile"
    steps = [*normalizers(data, windows, normalize, stats, actions=by_name(actions), clip=clip), *transforms]
    anchors = Anchors(skip_last=0 if allow_padding else max(action_indices) - min(action_indices))
    return build_samples(data, windows, steps, anchors=anchors)


def _fill_by_modality(data: View, keys: Keys) -> dict[str, Any]:
    """Choose a fill that is zero where `modality.json`, the source of all slices, has deltas or velocities."""
    source, (key, *others) = data.source, as_keys(keys)
    is_stated = source.column(key).is_slice or source.meaning.origins.get(("dimensions", key)) in ("files", "user")
    if others or not is_stated or not any(column.is_slice for column in source.columns.values()):
        return {}
    known = data.fields[key].dimensions or ()
    absolute = [at for at, one in enumerate(known) if one.motion not in ("delta", "velocity")]
    if len(absolute) == len(known):
        return {}
    return {"fill": "neutral", "absolute": absolute} if absolute else {"fill": "zero"}
