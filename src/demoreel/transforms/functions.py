"""A user's own function on the batch."""

from collections.abc import Callable, Mapping, Sequence, Sized
from copy import deepcopy
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from demoreel.dataset.field import TEXT, Dimension, Field, holds_rotation
from demoreel.storage.decoding import get_entry
from demoreel.transforms.base import Step, Transform, Upstream
from demoreel.transforms.schema import MASK_SUFFIXES, PAD_SUFFIX, Batch, Schema, Spec, spec_of


@dataclass(frozen=True)
class Apply(Transform):
    """Run your own function on each batch, on the thread that loops over the loader.

    It is also called once when the samples are built, to learn what it returns.

    Args:
        function: It takes a dict of arrays [B, ...], with lists for text, and returns such a dict.
        keys: The keys that it gets, with their masks, while the others pass by. With none, all.
        inverse: What `Recipe.invert` calls to undo it. Without one, the keys that it was given cannot be restored.

    Examples:
        >>> def shout(batch):
        ...     return {"task": [text.upper() for text in batch["task"]]}
        >>> dr.Samples(dr.open("demos.hdf5"), {"task": dr.Window("task")}, [dr.Apply(shout, keys=["task"])])[0]
        {'task': 'LIFT THE CUBE'}
    """

    function: Callable[[Batch], Batch]
    _: KW_ONLY
    keys: Sequence[str] | None = None
    inverse: Callable[[Batch], Batch] | None = None
    _returns: Mapping[str, Spec] | None = field(default=None, init=False, repr=False)

    def _fit(self, upstream: Upstream) -> "Apply":
        """Call the function once, to learn what it returns."""
        given = upstream.example(self._keys(upstream.schema))
        size = len(next(iter(given.values())))
        result = self._call(self.function, deepcopy(given), size)
        masks = {key + suffix for key in result for suffix in MASK_SUFFIXES}
        specs = {key: _spec_of_result(key, given, result, upstream.schema) for key in result if key not in masks}
        return _with_returns(self, self.keys, {key: spec for key, spec in specs.items() if spec is not None})

    def _bind(self, schema: Schema) -> Step:
        keys, returns, inverse = self._keys(schema), self._returns, self.inverse
        if returns is None:
            raise ValueError("what it returns is not known. Take the recipe from Samples, which tries it out.")

        def run(function: Callable[[Batch], Batch], batch: Batch, wanted: Sequence[str]) -> None:
            names = list(batch) if self.keys is None else [key + end for key in wanted for end in ("", *MASK_SUFFIXES)]
            given = {name: batch.pop(name) for name in names if name in batch}
            batch.update(self._call(function, given, len(next(iter(given.values())))))

        return Step(
            reads=keys,
            writes={**dict.fromkeys(keys), **returns},
            forward=lambda batch: run(self.function, batch, keys),
            backward=None if inverse is None else lambda batch: run(inverse, batch, list(returns)),
            exact=False,
            takes_any=True,
        )

    def _keys(self, schema: Schema) -> tuple[str, ...]:
        keys = tuple(schema) if self.keys is None else (self.keys,) if isinstance(self.keys, str) else tuple(self.keys)
        if not keys:
            raise ValueError("keys is empty.")
        for key in keys:
            spec_of(schema, key)
        return keys

    def _call(self, function: Callable[[Batch], Batch], given: Batch, size: int) -> Batch:
        result = function(given)
        if not isinstance(result, Mapping):
            raise TypeError(f"{_name(function)} must return the batch, a dict, not {type(result).__name__}.")
        for key, value in result.items():
            if isinstance(value, Mapping | str) or not isinstance(value, Sized) or len(value) != size:
                raise TypeError(f"{_name(function)} returned a {key!r} that is not an array or list over the samples.")
        return dict(result)

    def _to_json(self) -> dict[str, Any]:
        returns = {key: spec.to_json() for key, spec in (self._returns or {}).items()}
        return {"function": _name(self.function), "keys": self.keys, "returns": returns}


def restore_function(function: Apply | Callable[[Batch], Batch], saved: Mapping[str, Any]) -> Apply:
    """Put a function into the place that a recipe file kept for it."""
    returns = get_entry(saved, "returns", dict[str, Spec])
    return _with_returns(function if isinstance(function, Apply) else Apply(function), saved.get("keys"), returns)


def _with_returns(transform: Apply, keys: Sequence[str] | None, returns: Mapping[str, Spec]) -> Apply:
    fitted = replace(transform, keys=keys)
    object.__setattr__(fitted, "_returns", returns)
    return fitted


def _name(function: object) -> str:
    return getattr(function, "__qualname__", type(function).__qualname__)


def _spec_of_result(key: str, given: Batch, result: Batch, before: Schema) -> Spec | None:
    """Describe a key that a function returned, unless later transforms cannot work on it, as with a tensor."""
    values, old = result[key], before.get(key)
    if isinstance(values, list):
        values = np.array(values, TEXT)
        if not all(isinstance(value, str) for value in values.flat):
            return None
    if not isinstance(values, np.ndarray):
        return None
    if old is not None and values.shape[1:] == old.shape and (values.dtype == TEXT) == (old.field.kind == "text"):
        field = _trace_dimensions(old.field, given[key], values) if key in given and values.dtype != TEXT else old.field
        return replace(old, field=replace(field, dtype=values.dtype))
    time = np.shape(result[key + PAD_SUFFIX])[1:] if key + PAD_SUFFIX in result else ()
    offsets = old.offsets if old is not None and old.time == time else tuple(range(1, time[-1] + 1)) if time else ()
    shape = values.shape[1 + len(time) :]
    return Spec(Field(shape, values.dtype, "text" if values.dtype == TEXT else "numeric"), time, offsets)


def _trace_dimensions(field: Field, before: np.ndarray, after: np.ndarray) -> Field:
    """Work out what still holds of a field after a function. A dimension that was only moved takes its name along."""
    same = partial(np.allclose, rtol=1e-3, atol=0, equal_nan=True)  # a cast changes nothing
    if same(before, after):
        return field
    if len(field.shape) != 1 or not (field.names or field.dimensions):
        return replace(field, unit=None, dimensions=None)
    places = range(field.shape[0])
    origins = [next((old for old in (new, *places) if same(before[..., old], after[..., new])), None) for new in places]
    order = [new if old is None else old for new, old in enumerate(origins)]
    order = order if sorted(order) == list(places) else list(places)
    known = [
        one if old == origin and (old == new or not holds_rotation(one)) else Dimension()
        for new, (old, origin) in enumerate(zip(order, origins, strict=True))
        for one in [field.dimensions[old] if field.dimensions else Dimension()]
    ]
    names = field.names and tuple(field.names[old] for old in order)
    return replace(field, names=names, unit=None if None in origins else field.unit, dimensions=tuple(known))
