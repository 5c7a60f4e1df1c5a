"""The datasets that a trainer's configuration names, and their fields under the names that it asks for."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from demoreel.api.dataset import Dataset
from demoreel.dataset.column import ChangedColumn, Column
from demoreel.dataset.derived_columns import reorder_like, resize_frames
from demoreel.dataset.editing import apply_edit
from demoreel.dataset.field import TASK, Field, are_incompatible, format_dimensions
from demoreel.dataset.source import Roles, Source
from demoreel.dataset.view import DatasetLike, View, view_of
from demoreel.errors import DataError, listing
from demoreel.formats import opening
from demoreel.formats.writing.naming import field_uses
from demoreel.sampling.samples import Samples
from demoreel.sampling.window import Window
from demoreel.trainers.matching import with_vectors
from demoreel.transforms.base import Transform
from demoreel.transforms.schema import Batch

Size = tuple[int, int] | None
_KEYS = ("path", "open", "marks", "describe", "edit", "size", "weight")
_BLOCK_BYTES = 8 << 20


class Entry(NamedTuple):
    """A dataset in which the action and the state are one field each, and the `options` that came with its path."""

    data: View
    options: Mapping[str, Any]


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


def open_entries(given: Any, more_keys: Sequence[str] = ()) -> list[Entry]:
    """Open a path, a dataset, a dict with a "path" and options, or a list of those. `more_keys` are the trainer's."""
    given = plain(given)
    if not (listed := given if isinstance(given, list) else [given]):
        raise ValueError("Give at least one dataset.")
    return [_open_entry(one if isinstance(one, dict) else {"path": one}, (*_KEYS, *more_keys)) for one in listed]


def plain(value: Any) -> Any:
    """Turn the containers of a trainer's configuration into dicts and lists."""
    if isinstance(value, Mapping):
        return {key: plain(own) for key, own in value.items()}
    return [plain(own) for own in value] if isinstance(value, Sequence) and not isinstance(value, str) else value


def _open_entry(options: dict[str, Any], known: Sequence[str]) -> Entry:
    if "path" not in options or options.keys() - known:
        raise ValueError(
            f"A dataset has a path and may have {listing(known[1:], 30)}; not {listing(list(options), 30)}."
        )
    path, description = options["path"], options.get("describe")
    if isinstance(path, DatasetLike) and options.get("open"):
        raise ValueError("open is for a path, and this dataset is open already.")
    keywords = options.get("open") or {}
    data = Dataset(view_of(path) if isinstance(path, DatasetLike) else opening.open(os.fspath(path), **keywords))
    if description:
        data = data.describe(**description) if isinstance(description, dict) else data.describe(description)
    if options.get("marks"):
        data = data.select(options["marks"])
    if options.get("edit"):
        data = data.edit(**options["edit"])
    if not len(data):
        raise DataError(f"No episode of {data.path} is left to train on.")
    return Entry(with_vectors(view_of(data)), options)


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
    for data, options in entries:
        chosen = []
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


def each_step(data: View, names: Sequence[str], transforms: Sequence[Transform] = ()) -> Iterator[Batch]:
    """Read these fields at every step that has their values, in order and in blocks of rows [N, ...]."""
    windows = {name: Window(name) for name in names}
    # Statistics of one split may be wanted or not, so the caller's own samples are what warns of mixed splits.
    whole = View(replace(data.source, splits={}), data.reopen, data.episodes)
    samples = Samples(whole, windows, transforms)
    rows = max(1, _BLOCK_BYTES // sum(data.fields[name].nbytes for name in names))
    for start in range(0, len(samples), rows):
        yield samples.take(np.arange(start, min(start + rows, len(samples))))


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
