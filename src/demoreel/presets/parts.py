"""What the presets share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from demoreel.dataset.dataset import Dataset
from demoreel.sampling.window import Window
from demoreel.tools.stats import stats
from demoreel.transforms.layout import Batch, Dims
from demoreel.transforms.scaling import Normalize
from demoreel.transforms.step import Transform

Fields = str | Sequence[str] | Mapping[str, str]
Size = tuple[int, int] | None
Transforms = Sequence[Transform | Callable[[Batch], Batch]]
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


def floats(data: Dataset, windows: Windows) -> list[str]:
    """The windows that are normalized. Frames, text, flags and counters are not."""
    fields = {name: data.fields.get(window.field) for name, window in windows.items()}
    return [name for name, field in fields.items() if field and field.kind == "numeric" and field.dtype.kind == "f"]


def by_step(data: Dataset, windows: Windows, mode: str | None, skip: Dims = (), clip: bool = False) -> list[Transform]:
    """Normalize with statistics in which each step counts once, however the windows overlap. `skip` is the action's."""
    if mode is None:
        return []
    keys = {name: windows[name].field for name in floats(data, windows)}
    found = stats(data, list(dict.fromkeys(keys.values()))) if keys else {}
    clip = clip and mode != "mean_std"
    return [
        Normalize(name, mode, skip=skip if name == "action" else (), clip=clip, stats=found[key])
        for name, key in keys.items()
    ]


def history(length: int, stride: int = 1) -> range:
    """The offsets of `length` steps that end with the sample's own."""
    return range(-(length - 1) * stride, 1, stride)
