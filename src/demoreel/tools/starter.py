"""A first guess at what to train on, from the fields' names and kinds: cameras, state, actions and the task."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from demoreel.dataset.column import runs
from demoreel.dataset.dataset import Dataset
from demoreel.dataset.field import TASK
from demoreel.sampling.window import Window

HISTORY = (-1, 0)
CHUNK = range(8)
_FRAME_SIZE = (224, 224)
_RESIZED_PAST = 256
_MOST_CAMERAS = 4
_MOST_ACTIONS = 6
_ACTION = re.compile(r"([a-z]+_)?actions?($|[/._])")
_OBSERVATION = re.compile(r"obs(ervations?)?($|[/.])")
# The likeliest first.
_STATES = (
    r"(^|[/.])(state|proprio)$",
    r"qpos$|joint_(states/)?pos(itions?)?$",
    r"eef_pos$",
    r"states?$",
    r"^robot(_left)?$",
)


def is_action(key: str) -> bool:
    return bool(_ACTION.match(key))


def starter_fields(data: Dataset) -> list[str]:
    """Fields for a typical policy, leaving out any that would leave no episode whole."""
    keys = [key for key in data.fields if not key.startswith("next") and whole_episodes(data, [key])]
    cameras = [key for key in keys if data.fields[key].kind == "image"]
    numbers = [key for key in keys if data.fields[key].kind == "numeric"]
    actions = [key for key in numbers if key in ("action", "actions")] or list(filter(is_action, numbers))
    others = [key for key in numbers if not is_action(key)]
    states = [key for pattern in _STATES for key in others if re.search(pattern, key)]
    states += sorted(filter(_OBSERVATION.match, others), key=lambda key: len(data.fields[key].shape) != 1)
    chosen: list[str] = []
    for key in [*cameras[:_MOST_CAMERAS], *states[:1], *actions[:_MOST_ACTIONS]] or (numbers or keys)[:1]:
        if whole_episodes(data, [*chosen, key]):
            chosen.append(key)
    return chosen


def starter_windows(data: Dataset, keys: Sequence[str]) -> dict[str, Window]:
    """A chunk of each action, a short history of each camera with large frames resized, and one step of the rest."""
    names = [_short_name(key) for key in keys]
    windows = {}
    for key, name in zip(keys, names, strict=True):
        field = data.fields[key]
        if field._is_picture:
            window = Window(key, HISTORY, size=_FRAME_SIZE if max(field.shape[:2]) > _RESIZED_PAST else None)
        else:
            window = Window(key, CHUNK if is_action(key) else 0)
        windows[name if names.count(name) == 1 else key] = window
    return windows


def whole_episodes(data: Dataset, keys: Iterable[str]) -> list[int]:
    """The positions of the episodes in which none of these fields is known to lack rows."""
    lacking = {episode for key in keys for episode in data._source.column(key).gaps}
    return [position for position, episode in enumerate(data._episodes.tolist()) if episode not in lacking]


def starter_code(data: Dataset, path: str, options: Mapping[str, Any], with_task: bool = False) -> str:
    """Python that opens `path` with `options`, as gave `data`, and loads a batch from it."""
    options = {keyword: value for keyword, value in options.items() if keyword != "checksums"}
    splits = (data._declared or data._source).splits
    if "split" not in options and 0 < len(training := splits.get("train", ())) < len(data):
        options["split"], data = "train", data.select(list(training))
    data = data._first() if data._declared else data
    keys = starter_fields(data)
    keys += [TASK] if with_task and TASK not in keys and whole_episodes(data, [*keys, TASK]) else []
    arguments = [_quoted(path), *(f"{keyword}={_quoted(value)}" for keyword, value in options.items())]
    lines = ["import demoreel as dr", "", f"data = dr.open({', '.join(arguments)})", *_selection(data, keys)]
    lines.append("samples = dr.Samples(data, {")
    lines += [f"    {_quoted(name)}: {window_code(window)}," for name, window in starter_windows(data, keys).items()]
    return "\n".join([*lines, "})", "batch = next(iter(dr.Loader(samples, batch_size=64)))"])


def window_code(window: Window) -> str:
    arguments = [_quoted(window.field)]
    if isinstance(offsets := window.offsets, tuple):
        arguments.append(f"offsets={f'range({len(offsets)})' if offsets == tuple(CHUNK) else list(offsets)}")
    if window.size is not None:
        arguments.append(f"size={window.size}")
    return f"dr.Window({', '.join(arguments)})"


def _selection(data: Dataset, keys: Sequence[str]) -> list[str]:
    whole = whole_episodes(data, keys)
    if len(whole) == len(data):
        return []
    spans = [(whole[start], whole[stop - 1] + 1) for start, stop in runs(np.array(whole) - np.arange(len(whole)))]
    parts = [str(start) if stop == start + 1 else f"*range({start}, {stop})" for start, stop in spans]
    return [f"data = data.select([{', '.join(parts)}])  # the others lack data"]


def _short_name(key: str) -> str:
    return key if is_action(key) else re.split(r"[/.]", key)[-1] or key


def _quoted(value: object) -> str:
    """As `repr`, but in the double quotes that formatters prefer."""
    literal = repr(value)
    return f'"{literal[1:-1]}"' if literal.startswith("'") and '"' not in literal else literal
