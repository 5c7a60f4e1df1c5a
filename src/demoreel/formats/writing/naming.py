"""What a field is to a policy, from which writers derive its usual name, and which fields need not be written.

The dataset's roles say which fields are the action, the state and the cameras. Other keys are only spelled anew. A
flag, a text or a timestamp may say no more than the order of the steps, the task or the rate.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from demoreel.dataset.column import ChangedColumn, Column, read_values
from demoreel.dataset.derived_columns import step_numbers
from demoreel.dataset.field import TASK, Field
from demoreel.dataset.view import View
from demoreel.errors import DamageError, counted
from demoreel.formats.registry import member_of
from demoreel.formats.writing.base import Request

Role = Literal["action", "observation", "reward", "done", "task", "time", "bookkeeping", "other"]

_OBSERVATIONS = ("observation", "observations", "obs")
_ACTIONS = ("action", "actions", "action_dict")
_CAMERA_GROUPS = ("images", "image", "sensor_data")
_NAMED: dict[str, Role] = {
    **dict.fromkeys(("reward", "rewards", "next.reward"), "reward"),
    **dict.fromkeys(("done", "dones", "next.done", "is_terminal", "terminated"), "done"),
}
_ENDS = {"is_first": 0, "is_last": -1}
FLAGS = tuple(_ENDS)
_NEAR_ENOUGH = 1e-4  # seconds, as in LeRobot
_LONGEST_TRIM = 1e5  # seconds; later times are those of a clock, and worth keeping


class Use(NamedTuple):
    """A field's role, and the `path` of its key without the parts that only say the role. A main field has none.

    So "actions" is ("action", ()), "observations/images/top" is ("observation", ("top",)), and the arm's state is
    ("observation", ("state",)). Bookkeeping is what the source's format derives from an episode's place and length.
    """

    role: Role
    path: tuple[str, ...]


MAIN = {"action": Use("action", ()), "state": Use("observation", ("state",))}


def field_uses(data: View) -> dict[str, Use]:
    """Return every field's use. Two fields may come out alike, which `make_distinct` mends once they have names.

    A field that is spelled like the action or the state, while another has that role, steps aside.
    """
    found = {key: _use(key, field, data) for key, field in data.fields.items()}
    for role, main in MAIN.items():
        if len(keys := getattr(data.roles, role)) == 1:
            aside = Use("other", ("source_action",)) if role == "action" else Use("observation", ("source_state",))
            found = {key: main if key in keys else aside if use == main else use for key, use in found.items()}
    return found


def make_distinct(names: Mapping[str, str], separator: str, taken: tuple[str, ...] = ()) -> dict[str, str]:
    """Number each name that is taken, repeats an earlier one, or is both a value and a group of others."""
    used, found = set(taken), {}
    groups = {name[:at] for name in names.values() for at in range(len(name)) if name[at] == separator}
    for key, name in names.items():
        candidate, number = name, 1
        while candidate in used or candidate in groups:
            number += 1
            candidate = f"{name}_{number}"
        used.add(candidate)
        found[key] = candidate
    return found


def _use(key: str, field: Field, data: View) -> Use:
    parts = tuple(part for part in re.split(r"[/.]", key) if part) or ("field",)
    if key == TASK and field.kind == "text":
        return Use("task", ())
    if key == data.source.time_key:
        return Use("time", parts)
    if any(key in member_of(source.format, "BOOKKEEPING", ()) for source in data.source.parts):
        return Use("bookkeeping", parts)
    if key in _NAMED and field.shape in ((), (1,)) and field.kind == "numeric":
        return Use(_NAMED[key], ())
    if parts[0] in _ACTIONS and not field.is_picture:
        return Use("action", parts[1:])
    if parts[0] in _OBSERVATIONS:
        path = parts[1:] or ("image" if field.is_picture else "state",)
        return Use("observation", path[1:] if field.is_picture and path[0] in _CAMERA_GROUPS and path[1:] else path)
    if key in data.roles.cameras + data.roles.state or (field.is_picture and parts[0] not in ("next", "next_obs")):
        return Use("observation", parts)
    return Use("other", parts)


def is_flag(key: str, field: Field) -> bool:
    return key in FLAGS and field.dtype == bool and not field.shape


def usual_flag(key: str, length: int) -> np.ndarray:
    """Return `is_first` or `is_last` of an episode that is whole. One that was cut short has no `is_last`."""
    values = np.zeros(length, bool)
    values[_ENDS[key]] = True
    return values


def why_unusual(request: Request, key: str) -> str | None:
    """Say what is lost with `is_first` or `is_last` in a format without it. None if it was recorded as usual."""
    if not is_flag(key, request.field(key)):
        return None
    recorded = (_recorded(*request.column(key).uncut(episode)) for episode in request.data.episodes.tolist())
    count = sum(values is not None and not np.array_equal(values, usual_flag(key, len(values))) for values in recorded)
    lost = f"in {counted(count, 'episode')} it does not mark just the {key.removeprefix('is_')} step"
    return f"the target has no such flag, and {lost}; give it a name to keep it" if count else None


def _recorded(column: Column, episode: int) -> np.ndarray | None:
    """Return an episode's flags, or None if they are damaged."""
    if episode in column.gaps:
        return None
    try:
        return read_values(column, np.arange(*column.starts[episode : episode + 2]))
    except DamageError:
        return None


def has_task(request: Request) -> bool:
    positions = range(len(request.data))
    return TASK in request.data.fields and any(any(request.values(TASK, position)) for position in positions)


def repeats_task(request: Request, key: str) -> bool:
    """The task is often a second name for a text field. A format with a place for the task holds that text once."""
    source = request.data.source
    if TASK not in source.columns or source.column(key).field != source.column(TASK).field:
        return False
    return source.column(key) is source.column(TASK) or all(
        np.array_equal(request.values(key, position), request.values(TASK, position))
        for position in range(len(request.data))
    )


def is_grid_of_trimmed(data: View) -> bool:
    """Tell whether the timestamps step evenly at the rate, and start late only because steps were trimmed."""
    if not (data.fps and data.source.time_key and data.source.is_started_late):
        return False
    is_late, column = False, data.source.columns[data.source.time_key]
    has_starts = not any(source.is_started_late for _, source in data.source.as_opened)  # a trimmed pack has none
    for episode in data:
        times = np.asarray(episode.timestamps)[: len(episode)]
        errors = abs(times - times[0] - np.arange(len(times)) / data.fps)
        if not (0 <= times[0] < _LONGEST_TRIM and (errors <= _NEAR_ENOUGH).all()):
            return False
        recorded, number = column.uncut(episode.number)
        if has_starts and read_values(recorded, recorded.starts[number : number + 1]).item() > _NEAR_ENOUGH:
            return False  # they started late before the trim too
        is_late |= bool(times[0] > _NEAR_ENOUGH)
    return is_late


def counted_from_zero(data: View) -> View:
    """Return a view with LeRobot's timestamps in place of its own, for a comparison in this process."""
    key, fps = str(data.source.time_key), float(data.fps or 0)
    steps = step_numbers(np.diff(data.source.columns[key].starts))
    times = ChangedColumn(steps, lambda steps: (steps / fps).astype(np.float32), Field((), np.dtype(np.float32)))
    source = replace(data.source, columns={**data.source.columns, key: times})
    return View(source, lambda: source, data.episodes)
