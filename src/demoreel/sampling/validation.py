"""Check the arrays that a caller hands to a recipe, and give them a batch axis while it works."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from demoreel.errors import listing, suggestion
from demoreel.transforms.schema import FILLER_SUFFIX, Batch, Schema, Spec, owner_of


def as_batch(given: Mapping[str, Any], schema: Schema, any_size: bool) -> tuple[Batch, bool]:
    """A batch of NumPy arrays and lists of text, and whether one sample was given without a batch axis.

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
