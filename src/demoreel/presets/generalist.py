"""Loaders of policies that train on many robots."""

from collections.abc import Sequence

from demoreel.dataset.dataset import Dataset
from demoreel.dataset.field import STEP
from demoreel.presets.parts import (
    Fields,
    Size,
    Statistics,
    Transforms,
    at_goal,
    by_step,
    given,
    history,
    joined,
    named,
    observing,
    to_normalize,
)
from demoreel.sampling.anchors import Anchors, Goal
from demoreel.sampling.samples import Samples
from demoreel.sampling.window import Window
from demoreel.transforms.actions import Relative
from demoreel.transforms.arranging import Widen
from demoreel.transforms.layout import Dims
from demoreel.transforms.padding import Fill, Mask, OctoActionMask
from demoreel.transforms.scaling import Normalize
from demoreel.transforms.statistics import Stats
from demoreel.transforms.step import Transform, frozen


def octo(
    data: Dataset,
    observations: Fields,
    action: str = "action",
    *,
    window_size: int = 2,
    action_horizon: int = 4,
    goal: Goal | None = None,
    goals: Fields = (),
    absolute: Dims = (),
    size: Size = None,
    normalize: str | None = "mean_std",
    stats: Statistics = None,
    transforms: Transforms = (),
) -> Samples:
    """Octo: a chunk for each step of the history, with `timestep_pad_mask` and `action_pad_mask` true where real.

    `goals` are read at the goal step; Octo trains with `Goal("uniform", 0)`. The action's `absolute` dimensions,
    such as the gripper, are not normalized.
    """
    past = history(window_size)
    windows = joined(
        observing(data, observations, size, past),
        at_goal(data, goals, size),
        action=Window(action, range(action_horizon), shift=past),
        timestep=Window(STEP, past),
        goal_timestep=Window(STEP, origin="goal"),
    )
    masks = [
        Mask("timestep", "timestep_pad_mask"),
        OctoActionMask("action", "timestep", "goal_timestep", "action_pad_mask"),
    ]
    return Samples(
        data,
        windows,
        [*by_step(data, windows, normalize, stats, skip=absolute, clip=True), *masks, *transforms],
        goal=goal,
    )


def openvla(
    data: Dataset,
    observations: Fields,
    action: str = "action",
    *,
    window_size: int = 1,
    future_action_window_size: int = 0,
    absolute: Dims = (),
    goal: Goal | None = None,
    goals: Fields = (),
    size: Size = None,
    normalize: str | None = "quantile",
    stats: Statistics = None,
    transforms: Transforms = (),
) -> Samples:
    """OpenVLA: actions are normalized, then made neutral past the goal. `pad_mask` is true for real observations.

    The action's `absolute` dimensions, such as the gripper, are neither normalized nor zeroed. `goals` are read at
    the goal step; OpenVLA trains with `Goal("uniform")`.
    """
    past = history(window_size)
    actions = Window(action, range(past.start, future_action_window_size + 1), until="goal")
    seen = joined(observing(data, observations, size, past), at_goal(data, goals, size))
    windows = joined(seen, action=actions, timestep=Window(STEP, past))
    steps = [
        *by_step(data, windows, normalize, stats, skip=absolute, clip=True),
        Fill("action", "neutral", absolute=absolute),
    ]
    return Samples(data, windows, [*steps, Mask("timestep", "pad_mask"), *transforms], goal=goal)


def openvla_oft(
    data: Dataset,
    observations: Fields,
    action: str = "action",
    *,
    window_size: int = 1,
    future_action_window_size: int = 7,
    absolute: Dims = (),
    size: Size = None,
    normalize: str | None = "quantile",
    stats: Statistics = None,
    transforms: Transforms = (),
) -> Samples:
    """OpenVLA-OFT: as `openvla`, but only steps whose whole chunk is real are samples."""
    past = history(window_size)
    actions = Window(action, range(past.start, future_action_window_size + 1))
    windows = joined(observing(data, observations, size, past), action=actions, timestep=Window(STEP, past))
    steps = [
        *by_step(data, windows, normalize, stats, skip=absolute, clip=True),
        Mask("timestep", "pad_mask"),
        *transforms,
    ]
    return Samples(data, windows, steps, anchors=Anchors(skip_last=future_action_window_size))


def chunk_act_obs(
    data: Dataset,
    observations: Fields,
    action: str = "action",
    *,
    backward_windows_size: int = 0,
    backward_delta: int = 1,
    forward_window_size: int = 0,
    absolute: Dims = (),
    goal: Goal | None = None,
    size: Size = None,
    transforms: Transforms = (),
) -> Samples:
    """What `compat.chunk_act_obs` makes of each episode, straight from a dataset."""
    past = history(backward_windows_size + 1, backward_delta)
    actions = Window(action, range(forward_window_size + 1), until="goal", fill="neutral", absolute=absolute)
    windows = joined(observing(data, observations, size, past), action=actions, timestep=Window(STEP, past))
    return Samples(data, windows, [Mask("timestep", "pad_mask"), *transforms], goal=goal)


def openpi(
    data: Dataset,
    observations: Fields,
    action: str = "action",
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
    """openpi. The action's `delta` dimensions are relative to the observation named `state`.

    Statistics are fitted after that, padding included. pi0 uses "mean_std" and later models "quantile". With
    `width`, the action and the state are then widened with zeros.
    """
    windows = joined(observing(data, observations, size), action=Window(action, range(action_horizon)))
    steps: list[Transform] = [Relative("action", state, dims)] if (dims := frozen(delta)) != () else []
    for key in to_normalize(data, windows) if normalize else ():
        own, shape = given(stats, key, windows[key]), data.fields[windows[key].field].shape
        if own is not None and shape:  # a checkpoint's are as wide as its model
            own = Stats(notes=None, **{name: values[..., : shape[-1]] for name, values in own._known.items()})
        steps.append(Normalize(key, str(normalize), stats=own, fit_padding=True))
    steps += [Widen(key, width) for key in (state, "action")] if width else []
    return Samples(data, windows, [*steps, *transforms])


def groot(
    data: Dataset,
    observations: Fields,
    actions: Fields = "action",
    *,
    observation_indices: Sequence[int] = (0,),
    action_indices: Sequence[int] = range(16),
    not_absolute: Sequence[str] = (),
    allow_padding: bool = True,
    size: Size = None,
    normalize: str | None = "min_max",
    stats: Statistics = None,
    transforms: Transforms = (),
) -> Samples:
    """GR00T N1 and N1.5; with `allow_padding=False`, the samples of N1.6, which also clips to [-1, 1].

    `actions` keep their names, such as those of `modality.json`. Those in `not_absolute` are padded with zeros.
    """
    windows = observing(data, observations, size, observation_indices)
    if unknown := set(not_absolute) - named(actions).keys():
        raise ValueError(f"not_absolute names {sorted(unknown)}, which are not among the actions.")
    for name, key in named(actions).items():
        windows = joined(windows, {name: Window(key, action_indices, fill="zero" if name in not_absolute else "edge")})
    clip = not allow_padding or normalize == "quantile"
    steps = [*by_step(data, windows, normalize, stats, actions=named(actions), clip=clip), *transforms]
    anchors = Anchors(skip_last=0 if allow_padding else max(action_indices) - min(action_indices))
    return Samples(data, windows, steps, anchors=anchors)
