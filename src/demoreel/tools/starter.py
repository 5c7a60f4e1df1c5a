"""Suggest what to train on at first, by the dataset's roles, as windows and as code to paste."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from demoreel.dataset.column import readable_rows, runs
from demoreel.dataset.field import TASK
from demoreel.dataset.guesses import is_named_action, is_signal
from demoreel.dataset.view import View
from demoreel.errors import listing
from demoreel.sampling.window import Window

_HISTORY = (-1, 0)
_CHUNK = range(8)
_FRAME_SIZE = (224, 224)
_RESIZED_PAST = 256
_MOST_CAMERAS = 4
_POOLED_CHUNK = 4  # frames
_MOST_CANDIDATES = 8
_VIDEO_DEMO = "info/is_video_demo"  # RoboMME's policies see those steps, and are not trained to act on them
_STORAGE_WORDS = ("rgb", "colors", "compressed", "data", "vector", "position")


def starter_fields(data: View) -> list[str]:
    """Choose the cameras, the state and the action, but none that would leave no episode complete.

    A dataset with none of these gives one field, so that there is something to load.
    """
    roles = data.roles
    cameras = [key for key in roles.cameras if whole_episodes(data, [key])][:_MOST_CAMERAS]
    chosen: list[str] = []
    for keys in (roles.action, roles.state, *([camera] for camera in cameras)):
        if whole_episodes(data, [*chosen, *keys]):  # all the parts of a role, or none
            chosen += keys
    if chosen:
        return [key for key in dict.fromkeys([*cameras, *roles.state, *roles.action]) if key in chosen]
    readable = [key for key in data.fields if whole_episodes(data, [key])]
    return sorted(readable, key=lambda key: (data.fields[key].kind == "text", not is_signal(key)))[:1]


def starter_windows(data: View, keys: Sequence[str]) -> dict[str, Window]:
    """Take a chunk of each action, a short history of each camera, and one step of the rest."""
    roles = data.roles
    names = [key if key in roles.action else "state" if (key,) == roles.state else _short_name(key) for key in keys]
    windows = {}
    for key, name in zip(keys, names, strict=True):
        field = data.fields[key]
        if field.is_picture:
            window = Window(key, _HISTORY, size=_FRAME_SIZE if max(field.shape[:2]) > _RESIZED_PAST else None)
        else:
            window = Window(key, _CHUNK if key in roles.action else 0)
        windows[name if names.count(name) == 1 else key] = window
    if data.source.meaning.action_is_next_state:
        for key in (key for key in roles.state if key in keys):
            name = "action" if len(roles.state) == 1 else f"action/{key}"
            windows[name] = Window(key, range(_CHUNK.start + 1, _CHUNK.stop + 1))
    return windows


def _open_questions(data: View) -> list[str]:
    """Ask which fields are the action and the state, where that is not known and some field could be it."""
    roles = data.roles
    taken = {*roles.action, *roles.state, data.source.time_key}
    numbers = [key for key, field in data.fields.items() if field.kind == "numeric" and len(field.shape) <= 1]
    free = [key for key in numbers if key not in taken and is_signal(key) and all(data.fields[key].shape)]
    commands = list(filter(is_named_action, free))
    candidates = {"action": commands or free, "state": [key for key in free if key not in commands]}
    if data.source.meaning.action_is_next_state:
        del candidates["action"]
    return [
        f"Which fields are the {role}? Choose among {listing([_quoted(key) for key in keys], _MOST_CANDIDATES)}, "
        f"and add: data = data.describe({role}=[...])"
        for role, keys in candidates.items()
        if keys and not getattr(roles, role)
    ]


def whole_episodes(data: View, keys: Iterable[str]) -> list[int]:
    """The positions of the episodes in which none of these fields is known to lack rows."""
    lacking = {episode for key in keys for episode in data.source.column(key).gaps}
    return [position for position, episode in enumerate(data.episodes.tolist()) if episode not in lacking]


def starter_code(
    data: View, path: str, options: Mapping[str, Any], with_task: bool = False, description: str | None = None
) -> str:
    """Write Python that opens the dataset as `data` was opened, and loads a batch from it."""
    options = {keyword: value for keyword, value in options.items() if keyword != "checksums"}
    splits = (data.declared or data.source).splits
    if "split" not in options and 0 < len(training := splits.get("train", ())) < len(data):
        options["split"], data = "train", data.select(list(training))
    data = data.first() if data.declared else data
    keys = starter_fields(data)
    keys += [TASK] if with_task and TASK not in keys and whole_episodes(data, [*keys, TASK]) else []
    arguments = [_quoted(path), *(f"{keyword}={_quoted(value)}" for keyword, value in options.items())]
    described = "" if description is None else f".describe({_quoted(description)})"
    lines = ["import demoreel as dr", "", f"data = dr.open({', '.join(arguments)}){described}"]
    lines += [*(f"# {question}" for question in _open_questions(data)), *_selection(data, keys)]
    lines.append("samples = dr.Samples(data, {")
    lines += [f"    {_quoted(name)}: {_window_code(window)}," for name, window in starter_windows(data, keys).items()]
    if _VIDEO_DEMO in data.fields:
        lines.append(f"}}, anchors=dr.Anchors(where={{{_quoted(_VIDEO_DEMO)}: False}}))  # not the conditioning video")
    else:
        lines.append("})")
    pool = 'pool="2GB", ' if pool_pays(data, keys) else ""
    return "\n".join([*lines, f"batch = next(iter(dr.Loader(samples, {pool}batch_size=64)))"])


def pool_pays(data: View, keys: Iterable[str]) -> bool:
    """Tell whether any of these fields is video, or has its frames in compressed chunks. No frame is read for that."""
    for key in keys:
        column = data.source.column(key)
        if column.is_video:
            return True
        if column.field.is_picture and len(data):
            rows = readable_rows(column, data.episodes.item(0))
            if len(rows) >= _POOLED_CHUNK * max(1, len(np.unique(column.chunks(rows)))):
                return True
    return False


def _window_code(window: Window) -> str:
    arguments = [_quoted(window.field)]
    if isinstance(offsets := window.offsets, tuple):
        is_chunk = len(offsets) > len(_HISTORY) and offsets == tuple(range(offsets[0], offsets[-1] + 1))
        bounds = f"{offsets[0]}, " * bool(offsets[0]) + str(offsets[-1] + 1)
        arguments.append(f"offsets={f'range({bounds})' if is_chunk else list(offsets)}")
    if window.size is not None:
        arguments.append(f"size={window.size}")
    return f"dr.Window({', '.join(arguments)})"


def _selection(data: View, keys: Sequence[str]) -> list[str]:
    whole = whole_episodes(data, keys)
    if len(whole) == len(data):
        return []
    spans = [(whole[start], whole[stop - 1] + 1) for start, stop in runs(np.array(whole) - np.arange(len(whole)))]
    parts = [str(start) if stop == start + 1 else f"*range({start}, {stop})" for start, stop in spans]
    return [f"data = data.select([{', '.join(parts)}])  # the others lack data"]


def _short_name(key: str) -> str:
    """The last part of a key that says more than how a value is stored, such as "head_camera" for "head_camera/rgb"."""
    parts = [part for part in re.split(r"[/.]", key) if part]
    telling = [part for part in parts if part not in _STORAGE_WORDS]
    return (telling or parts or [key])[-1]


def _quoted(value: object) -> str:
    """Write a literal as `repr` does, but in the double quotes that formatters prefer."""
    literal = repr(value)
    return f'"{literal[1:-1]}"' if literal.startswith("'") and '"' not in literal else literal
