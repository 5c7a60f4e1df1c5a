"""The transforms that give the datasets of a mix the same keys, shapes and columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from demoreel.dataset.dimensions import format_dimensions
from demoreel.dataset.field import Field
from demoreel.sampling.fitting import Upstream
from demoreel.transforms.arranging import Rename, Widen
from demoreel.transforms.base import Step, Transform, no_op
from demoreel.transforms.functions import Apply
from demoreel.transforms.padding import Mask, OctoActionMask, Presence
from demoreel.transforms.pairing import align_columns, components_of
from demoreel.transforms.schema import FILLER_SUFFIX, Batch, Schema, Spec, spec_of

DATASET_KEY = "dataset_index"


@dataclass(frozen=True)
class DatasetIndex(Transform):
    """Adds the position of the samples' dataset in its mix."""

    index: int

    def _bind(self, schema: Schema) -> Step:
        def forward(batch: Batch) -> None:
            batch[DATASET_KEY] = np.full(len(next(iter(batch.values()))), self.index, np.int64)

        return Step((), {DATASET_KEY: Spec(Field((), np.dtype(np.int64)))}, forward, no_op)


@dataclass(frozen=True)
class Place(Transform):
    """Put the first dimensions of `key` into `columns` of a vector that is `width` wide, and filler into the rest.

    With `masked`, `<key>_dim_is_pad` is true at the filler.
    """

    key: str
    columns: Sequence[int]
    width: int
    masked: bool = True

    def _bind(self, schema: Schema) -> Step:
        spec, mask, columns = spec_of(schema, self.key), self.key + FILLER_SUFFIX, list(self.columns)
        count = len(columns)
        if not 0 < count <= spec.width or len(set(columns) & set(range(self.width))) < count:
            raise ValueError(f"columns must be up to {spec.width} different numbers below {self.width}, not {columns}.")

        def placed(values: np.ndarray, filler: bool) -> np.ndarray:
            wide = np.full((*values.shape[:-1], self.width), filler, values.dtype)
            wide[..., columns] = values[..., :count]
            return wide

        def forward(batch: Batch) -> None:
            values = batch[self.key] = placed(batch[self.key], bool(spec.at_padding))
            if self.masked:
                batch[mask] = placed(batch.get(mask, np.zeros((len(values), count), bool)), True)

        def backward(batch: Batch) -> None:
            wide = batch[self.key]
            batch[self.key] = np.full((*wide.shape[:-1], spec.width), spec.at_padding or 0, wide.dtype)
            batch[self.key][..., :count] = wide[..., columns]
            batch.pop(mask, None)

        wide = replace(_widened(spec, self.width), has_filler_mask=self.masked)
        return Step((self.key,), {self.key: wide}, forward, backward)


def conformers(members: Sequence[Upstream], by_position: bool) -> list[list[Transform]]:
    """For each dataset of a mix, what to add after its own transforms."""
    schemas = [member.schema for member in members]
    specs = {
        key: {number: schema[key] for number, schema in enumerate(schemas) if key in schema}
        for key in dict.fromkeys(key for schema in schemas for key in schema)
    }
    commons = {key: _common(key, own) for key, own in specs.items()}
    extra: list[list[Transform]] = [[] for _ in schemas]
    if DATASET_KEY in specs:
        _require_conformed(members)
        return extra
    moved = {} if by_position else {key: _columns(key, own, members) for key, own in specs.items()}
    for number, member in enumerate(members):
        for mask, key in _masks_of_dimensions(member.samples.recipe.transforms).items():
            if mask in member.schema and (columns := moved.get(key, {}).get(number)):
                moved[mask][number] = columns[: member.schema[mask].width]
    for key, common in commons.items():
        if places := moved.get(key):
            width = max(common.width, *(max(columns) + 1 for columns in places.values()))
            has_filler = common.has_filler_mask or any(len(columns) < width for columns in places.values())
            common = replace(_widened(common, width), has_filler_mask=has_filler and common.at_padding is None)
        for number, transforms in enumerate(extra):
            own, columns = specs[key].get(number), (places or {}).get(number)
            if columns and columns != list(range(len(columns))):
                transforms.append(Place(key, columns, common.width, common.has_filler_mask))
            elif own and (own.width < common.width or common.has_filler_mask > own.has_filler_mask):
                transforms.append(Widen(key, common.width))
            if len(specs[key]) < len(schemas):
                transforms.append(Presence(key, None if own else common))
    return [[*transforms, DatasetIndex(number)] for number, transforms in enumerate(extra)]


def _require_conformed(members: Sequence[Upstream]) -> None:
    """Samples that were made from the recipes of a mix need nothing more, if they come in its order."""
    recipes = [member.samples.recipe for member in members]
    for number, recipe in enumerate(recipes):
        if DatasetIndex(number) not in recipe.transforms or recipe.shapes != recipes[0].shapes:
            raise ValueError(
                f"A mix adds the key {DATASET_KEY!r} itself. Rename yours, or give the recipes of one mix in its order."
            )


def _columns(key: str, specs: dict[int, Spec], members: Sequence[Upstream]) -> dict[int, list[int]]:
    """For each dataset, the columns that its dimensions go to. It is empty if all stay where they are."""
    first = next(iter(specs.values()))
    if len(specs) < 2 or first.at_padding is not None or first.field.kind not in ("numeric", "depth"):
        return {}
    fields = {number: members[number].meaning(key) for number in specs}
    if first.field.kind == "numeric" and len(first.field.shape) == 1:
        vectors = {number: components_of(fields[number], _was_delta(members[number], key)) for number in specs}
        columns = align_columns([vectors[number][: spec.real_width] for number, spec in specs.items()])
        return {} if all(own == list(range(len(own))) for own in columns) else dict(zip(specs, columns, strict=True))
    for (number, one), (other_number, other) in combinations(fields.items(), 2):
        ours, theirs = (
            components_of(own if not own.shape else Field((), own.dtype, unit=own.unit))[0] for own in (one, other)
        )
        if ours.means_other_than(theirs):
            raise ValueError(
                f"{key!r} is {_meaning(one)} in dataset {number} but {_meaning(other)} in {other_number}. "
                "Convert one with a transform, or give different things different names."
            )
    return {}


def _was_delta(member: Upstream, key: str) -> bool:
    """Whether a user's function has a part in making `key` from deltas, as when it brings them to a common scale."""
    recipe = member.samples.recipe
    windows, pipeline = recipe._pipeline.needed_for([key])
    if not any(isinstance(recipe.transforms[number], Apply) for number in pipeline.numbers):
        return False
    windows = {key} & windows or windows  # a function that is given every key most likely makes each from itself
    return any(one.motion == "delta" for name in windows for one in recipe._cuts[name].stored.dimensions or ())


def _meaning(field: Field) -> str:
    return " ".join(filter(None, [format_dimensions(field.dimensions or ()), field.unit and f"in {field.unit}"]))


def _masks_of_dimensions(transforms: Sequence[Transform]) -> dict[str, str]:
    """The masks that have an entry for each dimension of a key, with that key. They must move as it does."""
    keys: dict[str, str] = {}
    for step in transforms:
        if isinstance(step, OctoActionMask) or (isinstance(step, Mask) and step.last_axis == "dims"):
            keys[step.into] = step.key
        elif isinstance(step, Rename):
            new = {step.key: step.into}
            keys = {new.get(mask, mask): new.get(key, key) for mask, key in keys.items()}
    return keys


def _widened(spec: Spec, width: int) -> Spec:
    """Columns that several datasets share have no one name or meaning."""
    wide = spec.with_field(shape=(*spec.field.shape[:-1], width), names=None, unit=None, dimensions=None)
    return replace(wide, real_width=None)


def _common(key: str, specs: dict[int, Spec]) -> Spec:
    first_number, first = next(iter(specs.items()))
    for number, spec in specs.items():
        if advice := _conflict(first, spec):
            shapes = [f"{one.field.kind} {one.field.dtype} {one.shape}" for one in (first, spec)]
            raise ValueError(f"{key!r} is {shapes[0]} in dataset {first_number} but {shapes[1]} in {number}. {advice}")
    widest = max(specs.values(), key=lambda spec: spec.width)
    masked = any(spec.has_filler_mask or spec.width < widest.width for spec in specs.values())
    return replace(widest, has_filler_mask=masked and widest.at_padding is None)


def _conflict(first: Spec, second: Spec) -> str:
    if first.field.kind != second.field.kind:
        return "Give different things different names."
    if first.time != second.time:
        return "Give both windows the same number of slots."
    if first.field.is_picture and (first.shape, first.field.dtype) != (second.shape, second.field.dtype):
        return "Give both windows the same size, and both the same transforms."
    if first.at_padding != second.at_padding:
        return "Make both masks true for the same thing."
    if first.at_padding is not None and first.shape[:-1] == second.shape[:-1]:
        return ""
    vectors = first.field.kind == "numeric" and len(first.field.shape) == len(second.field.shape) == 1
    return "" if vectors or first.shape == second.shape else "Only vectors can be widened to match."
