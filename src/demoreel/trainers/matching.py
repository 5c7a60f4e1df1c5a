"""Find the fields that a vision-language-action trainer asks for by its own names, such as "wrist_image"."""

import os
import re
from collections.abc import Mapping, Sequence

from demoreel.dataset.guesses import words_of
from demoreel.dataset.view import DatasetLike, View
from demoreel.errors import DataError, listing
from demoreel.formats.writing.training import for_training

Data = DatasetLike | str | os.PathLike[str]
_ON_THE_ARM = frozenset({"wrist", "hand", "gripper"})
_SIDES = frozenset({"left", "right"})


def with_vectors(data: View, roles: Sequence[str] = ("action", "state")) -> View:
    """Return a view in which each of these roles is one field, and every camera has three colours."""
    to_rgb = [key for key in data.roles.cameras if data.fields[key].shape[2:] != (3,)]
    is_plain = all(len(getattr(data.roles, role)) == 1 for role in roles) and not to_rgb
    return data if is_plain else for_training(data, {role: role for role in roles}, {}, to_rgb)


def key_of_role(data: View, role: str) -> str:
    """Return the field that holds the "action" or the "state" in a view that `with_vectors` made."""
    keys: tuple[str, ...] = getattr(data.roles, role)
    if not keys:
        numbers = [key for key, field in data.fields.items() if field.kind == "numeric"]
        raise DataError(
            f"The {role} of {data.path} is not known. Say which fields it is with data.describe({role}=[...]). "
            f"The fields of numbers are {listing(numbers, 30)}."
        )
    return keys[0]


def require_instruction(data: View) -> None:
    """Refuse a dataset in which no episode has the task text that the policy is to follow."""
    if not any(episode.task for episode in data):
        raise DataError(
            f"{data.path} has no instruction, which the policy reads. Give it one with "
            "data.edit(tasks={'': 'pick up the cube'}), or name its field with data.describe(instruction=...)."
        )


def match_cameras(data: View, names: Sequence[str], chosen: Mapping[str, str]) -> dict[str, str]:
    """Find a camera for each of a trainer's names. `chosen` has the fields that are already known for some.

    A name gets the camera that is called so, or else the only one left of its kind: on a wrist (on that side, if the
    name has one) or not. Where several would do, their order decides only if the user has described it.
    """
    found = {name: chosen[name] for name in names if name in chosen}
    for name, key in found.items():
        if not data.fields[key].is_picture:
            raise ValueError(f"{key!r} of {data.path} holds no frames, so it cannot be the camera {name!r}.")
    for name in [name for name in names if name not in found]:
        alike = [key for key in data.roles.cameras if key == name or _last_part(key) == _last_part(name)]
        if name in alike or len(alike) == 1:
            found[name] = name if name in alike else alike[0]
    is_ordered = data.source.meaning.origins.get(("cameras", "")) in ("user", "table")
    lacking = [name for name in names if name not in found]
    for name in lacking:
        unused = [key for key in data.roles.cameras if key not in found.values()]
        fitting = [key for key in unused if _is_of_kind(key, name)]
        if len(names) == len(data.roles.cameras) == 1:
            fitting = unused
        if not fitting or (len(fitting) > 1 and not is_ordered):
            raise DataError(
                f"The trainer asks for the camera {name!r}, and {listing(fitting) or 'no camera'} of {data.path} could "
                f"be meant. Its cameras are {listing(data.roles.cameras) or 'none'}. "
                f"Choose one with fields={{{name!r}: KEY}}."
            )
        found[name] = fitting[0]
    return {name: found[name] for name in names}


def _last_part(key: str) -> str:
    return re.split(r"[./]", key)[-1]


def _is_of_kind(key: str, name: str) -> bool:
    own, wanted = words_of(key), words_of(name)
    if not wanted & _ON_THE_ARM:
        return not own & _ON_THE_ARM
    # A lone wrist camera has no side, and the "left" of a stereo camera is not the robot's.
    return bool(own & _ON_THE_ARM) and (not wanted & _SIDES or own & _SIDES <= wanted)


def chosen_in(datasets: Sequence[View], fields: Mapping[str, str | Sequence[str]]) -> list[dict[str, str]]:
    """Give each dataset of a mix its share of the user's choices. Of several keys for one name, it takes its own."""
    found: list[dict[str, str]] = [{} for _ in datasets]
    for name, given in fields.items():
        keys = [given] if isinstance(given, str) else list(given)
        if unknown := [key for key in keys if not any(key in data.fields for data in datasets)]:
            known = list(dict.fromkeys(key for data in datasets for key in data.fields))
            raise ValueError(f"fields names {unknown[0]!r}, which no dataset has. They have {listing(known, 30)}.")
        for data, own in zip(datasets, found, strict=True):
            if present := [key for key in keys if key in data.fields]:
                own[name] = present[0]
    return found


def require_asked_for(fields: Mapping[str, object], names: Sequence[str]) -> None:
    """Refuse a choice that would have no effect, which is most likely a misspelling."""
    if unknown := [name for name in fields if name not in names]:
        raise ValueError(f"fields has {unknown[0]!r}, but the trainer asks for {listing(names, 30)}.")
