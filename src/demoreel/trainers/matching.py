"""Find the fields that a trainer asks for by its own names, such as "state" or "wrist_image"."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from demoreel.dataset.column import ChangedColumn, Column
from demoreel.dataset.derived_columns import reorder_like, resize_frames
from demoreel.dataset.editing import apply_edit
from demoreel.dataset.field import TASK, Field, are_incompatible, format_dimensions
from demoreel.dataset.guesses import words_of
from demoreel.dataset.source import Roles, Source
from demoreel.dataset.view import View
from demoreel.errors import DataError, listing
from demoreel.formats.writing.naming import field_uses
from demoreel.formats.writing.training import for_training
from demoreel.trainers.sources import Entry

Size = tuple[int, int] | None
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


class Wanted(NamedTuple):
    """What a trainer asks for under one of its names.

    Attributes:
        role: Which fields may stand for it.
        names: What it may be called, in the order in which they are tried. "state" and "actions" also mean those roles,
            and "image" the only camera.
        size: The (height, width) of its frames. With none, the entry's or else the stored one.
    """

    role: Literal["action", "observation", "other"]
    names: Sequence[str]
    size: Size = None


def find_field(data: View, wanted: Wanted) -> str | None:
    """Find a field by its key, or by the name that `convert` would give it in HDF5. A role that the user gave wins."""
    uses = {key: use for key, use in field_uses(data).items() if data.fields[key].kind != "text"}
    for name in wanted.names:
        if wanted.role == "observation":
            role = "state" if name == "state" else ""
            alike = [key for key, use in uses.items() if use.role == "observation" and "_".join(use.path) == name]
            only_camera = data.roles.cameras if name == "image" and len(data.roles.cameras) == 1 else ()
            keys = [f"obs/{name}", name, *alike, *only_camera]
        else:
            role = "action" if wanted.role == "action" and name in ("action", "actions") else ""
            keys = [name, *(key for key, use in uses.items() if not use.path and f"{use.role}s" == name)]
        of_role = getattr(data.roles, role) if role else ()
        is_described = data.source.meaning.origins.get((role, "")) == "user"
        if found := [key for key in ([*of_role, *keys] if is_described else [*keys, *of_role]) if key in uses]:
            return found[0]
    return None


def arrange(entries: Sequence[Entry], wanted: Mapping[str, Wanted]) -> list[View]:
    """Return views that have these fields alone, with numbers as float32 and frames as [H, W, C].

    A policy has one input for all datasets, so dimensions are put in the first one's order, and must mean the same.
    """
    views: list[View] = []
    for given, options in entries:
        data, chosen = with_vectors(given), []
        for name, one in wanted.items():
            if (key := find_field(data, one)) is None:
                raise _lacks(data, one)
            size = one.size or options.get("size")
            if size is not None and not (np.shape(size) == (2,) and all(type(n) is int and n > 0 for n in size)):
                raise ValueError(f"size is a height and a width, such as [96, 96]; not {size!r}.")
            like = views[0].fields[name] if views else None
            chosen.append(_Chosen(name, key, one.role, size and (size[0], size[1]), like))
        views.append(apply_edit(data, _Arrange(tuple(chosen))))
        for name in wanted:
            _require_alike(name, views[0], views[-1])
    return views


def _lacks(data: View, wanted: Wanted) -> DataError:
    name = wanted.names[0]
    if name in ("state", "action", "actions"):
        advice = f'Say which fields make it up: "describe": {{"{name.removesuffix("s")}": [KEY, ...]}}'
    else:
        advice = f'Ask for another, or give a field that name: "edit": {{"rename": {{KEY: "{name}"}}}}'
    keys = [key for key, field in data.fields.items() if field.kind != "text" and " + " not in key]
    what = "field" if wanted.role == "other" else wanted.role
    return DataError(f"{data.path} has no {what} {name!r}. Its fields are {listing(keys, 30)}. {advice}.")


def _require_alike(name: str, first: View, other: View) -> None:
    ours, theirs = first.fields[name], other.fields[name]
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        told = [f"{field.dtype} {field.shape}" for field in (ours, theirs)]
        advice = 'Give both one "size".' if ours.is_picture and theirs.is_picture else "A policy takes only one."
    elif any(map(are_incompatible, ours.dimensions or (), theirs.dimensions or ())):
        told = [format_dimensions(field.dimensions or ()) for field in (ours, theirs)]
        advice = "A policy could not tell them apart."
    elif ours.unit and theirs.unit and ours.unit != theirs.unit:
        told, advice = [f"in {ours.unit}", f"in {theirs.unit}"], "A policy could not tell them apart."
    else:
        return
    raise DataError(f"{name!r} is {told[0]} in {first.path}, but {told[1]} in {other.path}. {advice}")


class _Chosen(NamedTuple):
    name: str
    key: str
    role: str
    size: Size
    like: Field | None


@dataclass(frozen=True)
class _Arrange:
    """The edit that keeps the chosen fields, under their new names."""

    chosen: tuple[_Chosen, ...]

    def apply(self, data: View) -> Source:
        source = data.source
        columns = {one.name: _arranged_column(data, one) for one in self.chosen}
        numbers = [one for one in self.chosen if not columns[one.name].field.is_picture]
        # A step that lacks a value of the action or the state is no sample, and that must hold for every observation.
        action, state = (tuple(one.name for one in numbers if one.role == role) for role in ("action", "observation"))
        cameras = tuple(name for name, column in columns.items() if column.field.kind == "image")
        meaning = source.meaning.rekeyed({one.key: one.name for one in self.chosen}.get)
        meaning = replace(meaning, roles=Roles(action, state, cameras), action_is_next_state=False)
        return replace(source, columns={TASK: source.column(TASK), **columns}, meaning=meaning, time_key=None)


def _arranged_column(data: View, chosen: _Chosen) -> Column:
    column = data.source.column(chosen.key)
    if column.field.kind == "image" and column.field.dtype != np.uint8:
        raise DataError(f"{chosen.key!r} of {data.path} holds {column.field.dtype}, and the trainer takes only bytes.")
    if column.field.is_picture:
        column = resize_frames(column, chosen.size) if chosen.size else column
        shape = (*column.field.shape, 1)[:3]
    elif chosen.role == "other":  # a reward or a flag is one number, however it is stored
        shape = () if column.field.shape == (1,) else column.field.shape
    else:
        column = reorder_like(column, chosen.like) if chosen.like else column
        shape = (math.prod(column.field.shape),) if chosen.role == "action" else column.field.shape or (1,)
    dtype = column.field.dtype if column.field.kind == "image" else np.dtype(np.float32)
    if (shape, dtype) == (column.field.shape, column.field.dtype):
        return column
    names = column.field.names if shape[-1:] == column.field.shape[-1:] else None
    return ChangedColumn(
        column, partial(_reshaped, shape), replace(column.field, shape=shape, dtype=dtype, names=names)
    )


def _reshaped(shape: tuple[int, ...], rows: np.ndarray) -> np.ndarray:
    return rows.reshape(len(rows), *shape)
