"""What the presets share."""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from demoreel.dataset.view import View
from demoreel.errors import listing
from demoreel.sampling.samples import Samples
from demoreel.sampling.window import Window
from demoreel.tools.stats.compute import side_by_side
from demoreel.tools.stats.compute import stats as measure_stats
from demoreel.transforms.arranging import Concat
from demoreel.transforms.base import Transform
from demoreel.transforms.scaling import Normalize
from demoreel.transforms.schema import Batch, Dims
from demoreel.transforms.statistics import Stats

Keys = str | Sequence[str]  # several are the parts of one vector
Fields = str | Sequence[str] | Mapping[str, Keys]
Size = tuple[int, int] | None
Transforms = Sequence[Transform | Callable[[Batch], Batch]]
Statistics = Mapping[str, Stats] | None
Windows = dict[str, Window]


@dataclass(frozen=True, repr=False)
class _OverParts(Window):
    """The same window over several fields, of which `field` is the first. `build_samples` reads each and joins them."""

    parts: tuple[str, ...] = ()


def window_over(keys: Keys, offsets: int | Sequence[int] = 0, **options: Any) -> Window:
    """Make a window over one field, or over several as one vector."""
    parts = as_keys(keys)
    return _OverParts(parts[0], offsets, parts, **options) if parts[1:] else Window(parts[0], offsets, **options)


def keys_of(window: Window) -> tuple[str, ...]:
    return window.parts if isinstance(window, _OverParts) else (window.field,)


def as_keys(keys: Keys) -> tuple[str, ...]:
    if not keys:
        raise ValueError("Give a field, or a list of at least one.")
    return (keys,) if isinstance(keys, str) else tuple(keys)


def width_of(data: View, keys: Keys) -> int:
    return sum(math.prod(data.fields[key].shape) for key in as_keys(keys))


def build_samples(data: View, windows: Windows, steps: Transforms, **options: Any) -> Samples:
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


def resolve_fields(
    data: View, observations: Fields | None, action: Keys | None, usual: str = "action"
) -> tuple[Fields, Keys]:
    """Return the observations and the action, where the roles stand in for what the caller left out.

    A caller who lists the observations is naming fields. Then the action is the field that the original calls `usual`,
    if there is one and the user has described no other.
    """
    if action is None:
        is_described = data.source.meaning.origins.get(("action", "")) == "user"
        is_usual = observations is not None and usual in data.fields and not is_described
        action = usual if is_usual else keys_of_role(data, "action")
    return default_observations(data) if observations is None else observations, action


def default_observations(data: View, state: str = "state") -> dict[str, Keys]:
    """Return each camera under its key, and the state."""
    cameras: dict[str, Keys] = {key: key for key in data.roles.cameras}
    return cameras if cameras and not data.roles.state else {**cameras, state: keys_of_role(data, "state")}


def keys_of_role(data: View, name: str) -> tuple[str, ...]:
    keys: tuple[str, ...] = getattr(data.roles, name)
    if not keys:
        numbers = [key for key, field in data.fields.items() if field.kind == "numeric"]
        raise ValueError(
            f"The {name} of {data.path} is not known. Give the preset its fields, or say which they are with "
            f"data.describe({name}=[...]). The fields of numbers are {listing(numbers, 30)}."
        )
    return keys


def by_name(fields: Fields) -> dict[str, Keys]:
    fields = [fields] if isinstance(fields, str) else fields
    return dict(fields) if isinstance(fields, Mapping) else {field: field for field in fields}


def observation_windows(
    data: View, fields: Fields, size: Size, offsets: int | Sequence[int] = 0, **options: Any
) -> Windows:
    """Make the same window over each field. Text stays one string per sample."""
    windows = {}
    for name, keys in by_name(fields).items():
        field = data.fields[as_keys(keys)[0]]
        own = window_over(keys, offsets, size=size if field.is_picture else None, **options)
        windows[name] = window_over(keys) if field.kind == "text" else own
    return windows


def goal_windows(data: View, fields: Fields, size: Size, shift: int = 0) -> Windows:
    """Make windows at the goal step. Fields that come without names are named `goal/<field>`."""
    names = fields if isinstance(fields, Mapping) else {f"goal/{field}": field for field in by_name(fields)}
    return observation_windows(data, names, size, origin="goal", shift=shift)


def merge_windows(*parts: Windows, **more: Window) -> Windows:
    names = [name for part in (*parts, more) for name in part]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"Two windows would be named {repeated[0]!r}. Name the observation: {{name: field}}.")
    return {name: window for part in (*parts, more) for name, window in part.items()}


def to_normalize(data: View, windows: Windows, actions: Container[str] = ("action",)) -> list[str]:
    """Name the windows of actions and of float observations, but not of frames, text, flags, counters or time."""
    return [
        name
        for name, window in windows.items()
        if any(
            field and field.kind == "numeric" and (field.dtype.kind == "f" or name in actions)
            for field in map(data.fields.get, set(keys_of(window)) - {data.source.time_key})
        )
    ]


def stats_for(stats: Statistics, name: str, window: Window) -> Stats | None:
    """Find a window's entry among the caller's statistics, by its name or its field's."""
    if stats is None:
        return None
    has_fields = all(key in stats for key in keys_of(window))
    if name not in stats and not has_fields:
        raise ValueError(f"stats has nothing for {name!r}. Give a dict by window name; this one has {list(stats)}.")
    if name in stats and not (has_fields and isinstance(window, _OverParts)):  # or a field has the window's name
        return stats[name]
    return side_by_side([stats[key] for key in keys_of(window)])


def normalizers(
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
    names = to_normalize(data, windows, actions) if mode else []
    if names and stats is None:
        found = measure_stats(data, list(dict.fromkeys(key for name in names for key in keys_of(windows[name]))))
        stats = {name: side_by_side([found[key] for key in keys_of(windows[name])]) for name in names}
    clip = clip and mode != "mean_std"
    return [
        Normalize(
            name,
            str(mode),
            skip=skip if name in actions else (),
            clip=clip,
            stats=stats_for(stats, name, windows[name]),
        )
        for name in names
    ]


def history(length: int, stride: int = 1) -> range:
    """Return the offsets of `length` steps that end with the sample's own."""
    return range(-(length - 1) * stride, 1, stride)
