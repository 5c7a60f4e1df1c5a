"""What the presets share."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from demoreel.dataset.dataset import Dataset
from demoreel.sampling.window import Window
from demoreel.tools.stats import stats as measured
from demoreel.transforms.layout import Batch, Dims
from demoreel.transforms.scaling import Normalize
from demoreel.transforms.statistics import Stats
from demoreel.transforms.step import Transform

Fields = str | Sequence[str] | Mapping[str, str]
Size = tuple[int, int] | None
Transforms = Sequence[Transform | Callable[[Batch], Batch]]
Statistics = Mapping[str, Stats] | None
Windows = dict[str, Window]


def named(fields: Fields) -> dict[str, str]:
    fields = [fields] if isinstance(fields, str) else fields
    return dict(fields) if isinstance(fields, Mapping) else {field: field for field in fields}


def observing(data: Dataset, fields: Fields, size: Size, offsets: int | Sequence[int] = 0, **options: Any) -> Windows:
    """The same window over each field. Text stays one string per sample."""
    windows = {}
    for name, key in named(fields).items():
        field = data.fields[key]
        own = Window(key, offsets, size=size if field._is_picture else None, **options)
        windows[name] = Window(key) if field.kind == "text" else own
    return windows


def at_goal(data: Dataset, fields: Fields, size: Size, shift: int = 0) -> Windows:
    """Fields that come without names are named `goal/<field>`."""
    names = fields if isinstance(fields, Mapping) else {f"goal/{field}": field for field in named(fields)}
    return observing(data, names, size, origin="goal", shift=shift)


def joined(*parts: Windows, **more: Window) -> Windows:
    names = [name for part in (*parts, more) for name in part]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"Two windows would be named {repeated[0]!r}. Name the observation: {{name: field}}.")
    return {name: window for part in (*parts, more) for name, window in part.items()}


def to_normalize(data: Dataset, windows: Windows, actions: Container[str] = ("action",)) -> list[str]:
    """Actions, and observations that are floats. Not frames, text, flags, counters or the time."""
    fields = {name: data.fields.get(window.field) for name, window in windows.items()}
    numbers = {name: field for name, field in fields.items() if field and field.kind == "numeric"}
    floats = [name for name, field in numbers.items() if field.dtype.kind == "f" or name in actions]
    return [name for name in floats if windows[name].field != data._source.time_key]


def given(stats: Statistics, name: str, window: Window) -> Stats | None:
    """A window's entry among the caller's statistics, by its name or its field's."""
    if stats is None:
        return None
    if name not in stats and window.field not in stats:
        raise ValueError(f"stats has nothing for {name!r}. Give a dict by window name; this one has {list(stats)}.")
    return stats[name if name in stats else window.field]


def by_step(
    data: Dataset,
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
        stats = measured(data, list(dict.fromkeys(windows[name].field for name in names)))
        stats = {name: stats[windows[name].field] for name in names}
    clip = clip and mode != "mean_std"
    return [
        Normalize(
            name, str(mode), skip=skip if name in actions else (), clip=clip, stats=given(stats, name, windows[name])
        )
        for name in names
    ]


def history(length: int, stride: int = 1) -> range:
    """The offsets of `length` steps that end with the sample's own."""
    return range(-(length - 1) * stride, 1, stride)
