"""The inside of a `Recipe`: windows and transforms that are bound to the fields which they read, but to no data.

Training reads through one, and so does a running robot. The arrays that a caller hands to it are checked here too.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from demoreel.dataset.field import MIXED_FLIP, UNKNOWN_FLIP, Field, are_incompatible, format_dimensions
from demoreel.errors import listing, suggestion
from demoreel.sampling.clocks import StepRate
from demoreel.sampling.window import BoundWindow, Window, is_timed
from demoreel.transforms.base import Transform
from demoreel.transforms.pipeline import Pipeline, error_context
from demoreel.transforms.scaling import Normalize
from demoreel.transforms.schema import FILLER_SUFFIX, PAD_SUFFIX, Batch, Schema, Spec, owner_of
from demoreel.transforms.statistics import with_names


@dataclass(frozen=True, eq=False)
class BoundRecipe:
    """Bound windows by name, and the transforms after them, both as they are declared and as a pipeline of steps."""

    windows: Mapping[str, BoundWindow]
    rate: StepRate
    pipeline: Pipeline
    transforms: tuple[Transform, ...] = ()

    @property
    def declared_windows(self) -> dict[str, Window]:
        return {name: bound.window for name, bound in self.windows.items()}

    @property
    def fields(self) -> dict[str, Field]:
        """The stored fields that the windows read, by key."""
        return {bound.window.field: bound.stored for bound in self.windows.values()}

    @property
    def schema(self) -> Schema:
        """The keys that come out of the last transform."""
        return self.pipeline.schema

    @property
    def uses_goal(self) -> bool:
        return any("goal" in (bound.window.origin, bound.window.until) for bound in self.windows.values())

    def declaration(self) -> tuple[Any, ...]:
        """Return the arguments of `bind_recipe` that make this recipe, by which recipes compare and pickle."""
        return self.declared_windows, self.fields, self.rate, self.transforms

    def __reduce__(self) -> tuple[Any, ...]:
        return bind_recipe, self.declaration()

    def then(self, transform: Transform) -> "BoundRecipe":
        """Add a fitted transform at the end."""
        pipeline = self.pipeline.then(transform)
        if isinstance(transform, Normalize) and transform.stats is not None:
            # With their names, statistics that are taken out of the recipe still go to the right dimensions.
            transform = replace(transform, stats=with_names(transform.stats, self.schema[transform.key].field.names))
        return replace(self, pipeline=pipeline, transforms=(*self.transforms, transform))

    def rebind(self, fields: Mapping[str, Field], rate: StepRate, where: object) -> "BoundRecipe":
        """Bind the same recipe to the fields of the dataset at `where`, whose numbers must mean the same."""
        for key, own in self.fields.items():
            other = fields[key]
            renamed = own.names and other.names and own.names != other.names
            if own.kind != other.kind or (not own.is_picture and (own.shape != other.shape or renamed)):
                raise ValueError(f"The recipe was made for {key!r} as {own}, but {where} has {other}.")
            if own.unit and other.unit and own.unit != other.unit:
                raise ValueError(f"The recipe was made for {key!r} in {own.unit}, but {where} has it in {other.unit}.")
            if own.flip != other.flip and {own.flip, other.flip}.isdisjoint({MIXED_FLIP, UNKNOWN_FLIP}):
                raise ValueError(
                    f"The recipe was made for {key!r} with flip={own.flip!r}, but {where} has flip={other.flip!r}. "
                    "Open it in the same way. If its frames lie the same way already, use "
                    "Samples(data, recipe.windows, recipe.transforms)."
                )
            if any(map(are_incompatible, own.dimensions or (), other.dimensions or ())):
                made, has = (format_dimensions(field.dimensions or ()) for field in (own, other))
                raise ValueError(f"The recipe was made for {key!r} as '{made}', but {where} has '{has}'.")
        counts_steps = any(bound.spec.time and not is_timed(bound.window) for bound in self.windows.values())
        if counts_steps and rate.differs_from(self.rate):
            raise ValueError(
                f"The recipe counts steps at {self.rate.fps:g} fps, but {where} has {rate.fps:g}, so its windows "
                "would span other times. Resample the data, or make the windows with rate=."
            )
        named = {key: replace(field, names=field.names or self.fields[key].names) for key, field in fields.items()}
        return bind_recipe(self.declared_windows, named, rate, self.transforms)


def bind_recipe(
    windows: Mapping[str, Window], fields: Mapping[str, Field], rate: StepRate, transforms: Sequence[Transform] = ()
) -> BoundRecipe:
    """Check windows and fitted transforms against the stored fields. Raise ValueError if one cannot work."""
    bound = {}
    for name, window in windows.items():
        with error_context(f"The window {name!r}"):
            bound[name] = BoundWindow(window, fields[window.field])
            if not isinstance(name, str) or (bound[name].spec.time and name + PAD_SUFFIX in windows):
                raise ValueError("a name must be a text, and no other window may have the name of its mask.")
    recipe = BoundRecipe(bound, rate, Pipeline({name: window.spec for name, window in bound.items()}))
    for transform in transforms:
        recipe = recipe.then(transform)
    return recipe


def as_batch(given: Mapping[str, Any], schema: Schema, any_size: bool) -> tuple[Batch, bool]:
    """Check a caller's sample or batch. Return it as a batch of NumPy arrays, and whether it was a single sample.

    A time axis may have any length, as when only the start of a chunk is used. With `any_size`, so may frames.
    """
    if not isinstance(given, Mapping):
        raise TypeError(f"A recipe takes a dict with some of the keys {list(schema)}, not {type(given).__name__}.")
    batch, sizes = {}, {}
    for name, value in given.items():
        key = owner_of(name, schema)
        if key is None:
            raise ValueError(
                f"The recipe has no key {name!r} here.{suggestion(str(name), schema)} "
                f"Its keys are {listing([repr(known) for known in schema], 30)}."
            )
        spec = schema[key]
        values = np.array(value, object) if name == key and spec.field.kind == "text" else as_array(value)
        axes = len(spec.shape) if name == key else 1 if name == key + FILLER_SUFFIX else len(spec.time)
        if values.ndim not in (axes, axes + 1) or (name == key and not _fits(values.shape, spec, any_size)):
            raise ValueError(f"{name!r} has the shape {values.shape}, but one sample of {key!r} has {spec.shape}.")
        sizes[name] = len(values) if values.ndim > axes else None
        values = values if values.ndim > axes else values[None]
        batch[name] = values.tolist() if values.dtype == object else values
    if not batch or len({size or 1 for size in sizes.values()}) > 1:
        raise ValueError(f"Give at least one key, and the same number of samples in each, not {sizes}.")
    return batch, set(sizes.values()) == {None}


def unbatch(batch: Batch, single: bool) -> Batch:
    return {name: values[0] for name, values in batch.items()} if single else batch


def as_array(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):  # a torch tensor, on any device, of any float type
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() and value.element_size() < 4 else value
        return value.numpy()
    return np.asarray(value)


def _fits(shape: tuple[int, ...], spec: Spec, any_size: bool) -> bool:
    free = 2 if any_size and spec.field.is_picture else 0
    return shape[len(shape) - len(spec.field.shape) + free :] == spec.field.shape[free:]
