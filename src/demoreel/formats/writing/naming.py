"""What a field is to a policy, from which targets derive their usual names.

The dataset's roles say which fields are the action, the state and the cameras. Other keys are only spelled anew.
"""

import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

from demoreel.dataset.field import TASK, Field
from demoreel.dataset.view import View

Role = Literal["action", "observation", "reward", "done", "task", "time", "bookkeeping", "other"]

_OBSERVATIONS = ("observation", "observations", "obs")
_ACTIONS = ("action", "actions", "action_dict")
_CAMERA_GROUPS = ("images", "image", "sensor_data")
_NAMED: dict[str, Role] = {
    **dict.fromkeys(("reward", "rewards", "next.reward"), "reward"),
    **dict.fromkeys(("done", "dones", "next.done", "is_terminal", "terminated"), "done"),
}
_BOOKKEEPING = {
    "lerobot": ("index", "episode_index", "frame_index", "task_index"),
    "rlds": ("is_first", "is_last"),
    "pack": ("episode_index", "frame_index", "task_index", "is_first", "is_last"),
}


class Use(NamedTuple):
    """`path` is the key's parts without those that only say the role; none for a role's main field.

    So "actions" is ("action", ()), "observations/images/top" is ("observation", ("top",)), and the arm's state is
    ("observation", ("state",)). Bookkeeping is what the source's format derives from an episode's place and length.
    """

    role: Role
    path: tuple[str, ...]


MAIN = {"action": Use("action", ()), "state": Use("observation", ("state",))}


def uses(data: View) -> dict[str, Use]:
    """For every field. Two fields may come out alike, which `distinct` mends once they have names.

    A field that is spelled like the action or the state, while another has that role, steps aside.
    """
    found = {key: _use(key, field, data) for key, field in data.fields.items()}
    for role, main in MAIN.items():
        if len(keys := getattr(data.roles, role)) == 1:
            aside = Use("other", ("source_action",)) if role == "action" else Use("observation", ("source_state",))
            found = {key: main if key in keys else aside if use == main else use for key, use in found.items()}
    return found


def distinct(names: Mapping[str, str], separator: str, taken: tuple[str, ...] = ()) -> dict[str, str]:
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
    if any(key in _BOOKKEEPING.get(source.format, ()) for source in data.source.merged or [data.source]):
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
