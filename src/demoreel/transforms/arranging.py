"""Move values between keys: slice, join, rename and widen. Masks go where their values go.

`Place`, `Presence` and `DatasetIndex` are what a mix adds to its datasets. They are not public, but recipes name them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from demoreel.dataset.field import Dimension, Field
from demoreel.storage.decoding import get_entry
from demoreel.transforms.base import Step, Transform
from demoreel.transforms.schema import (
    FILLER_SUFFIX,
    MASK_SUFFIXES,
    PAD_SUFFIX,
    Batch,
    Dims,
    Schema,
    Spec,
    dim_positions,
    mask_spec,
    new_array,
    numbers_of,
    require_free,
    spec_of,
    vector_of,
    without_filler,
)

DATASET_KEY = "dataset_index"
_MISSING_SUFFIX = "_is_missing"


@dataclass(frozen=True)
class Slice(Transform):
    """Keep some dimensions of a vector. The inverse puts them back in their places, with NaN in the others.

    Args:
        key: The key of the sample to change.
        dims: The dimensions to keep, by position or name, in the order wanted.
        into: A new key for them, so that `key` stays as it is.

    Examples:
        >>> data, windows = dr.open("demos.hdf5"), {"action": dr.Window("action", range(4))}
        >>> dr.Samples(data, windows, [dr.Slice("action", [0, 1, 2], into="xyz")]).recipe.shapes
        {'action': (4, 7), 'xyz': (4, 3)}
    """

    key: str
    dims: Dims
    into: str | None = None

    def _bind(self, schema: Schema) -> Step:
        spec, into = without_filler(vector_of(schema, self.key), self.key), self.into or self.key
        dims = dim_positions(self.key, spec.field, self.dims)
        require_free(schema, into, self.key)
        if not len(dims):
            raise ValueError("dims is empty.")

        def forward(batch: Batch) -> None:
            values = batch[self.key]
            out = new_array(batch, (*values.shape[:-1], len(dims)), values.dtype)
            batch[into] = values.take(dims, -1, out, "clip")  # the default mode would copy twice
            _join_masks(batch, [self.key], into)

        def backward(batch: Batch) -> None:
            if into not in batch:
                return
            part, is_pad = batch.pop(into), batch.pop(into + PAD_SUFFIX, None)
            whole = np.full((*part.shape[:-1], spec.width), np.nan, np.promote_types(part.dtype, np.float32))
            whole[..., dims] = part
            if self.key in batch:  # given itself, or begun by another slice
                same_slots = batch[self.key].shape == whole.shape and batch[self.key].dtype.kind == "f"
                whole = np.where(np.isnan(batch[self.key]), whole, batch[self.key]) if same_slots else batch[self.key]
            elif is_pad is not None:
                batch[self.key + PAD_SUFFIX] = is_pad
            batch[self.key] = whole

        names = spec.field.names and tuple(spec.field.names[dim] for dim in dims)
        known = spec.field.dimensions and tuple(spec.field.dimensions[dim] for dim in dims)
        writes = {self.key: spec, into: spec.with_field(shape=(len(dims),), names=names, dimensions=known)}
        return Step((self.key,), writes, forward, backward, exact=False)


@dataclass(frozen=True)
class Concat(Transform):
    """Join vectors or single numbers into one vector. A slot is padding if it is in any of them.

    Args:
        keys: The keys to join, in order, which then leave the sample. They need the same number of slots.
        into: The key of the joined vector.

    Examples:
        >>> windows = {"state": dr.Window("state"), "last_action": dr.Window("action", -1)}
        >>> dr.Samples(dr.open("demos.hdf5"), windows, [dr.Concat(["state", "last_action"], "proprio")]).recipe.shapes
        {'proprio': (14,)}
    """

    keys: Sequence[str]
    into: str

    def _bind(self, schema: Schema) -> Step:
        if isinstance(self.keys, str) or not self.keys or len(set(self.keys)) < len(self.keys):
            raise ValueError("keys is a list of different keys.")
        specs = {key: without_filler(numbers_of(schema, key), key) for key in self.keys}
        require_free(schema, self.into, *self.keys)
        first = specs[self.keys[0]]
        for key, spec in specs.items():
            if len(spec.field.shape) > 1 or spec.time != first.time:
                raise ValueError(f"{key!r} has the shape {spec.shape}; each must be {(*first.time, 'N')} or lack N.")
        ends = np.cumsum([spec.width for spec in specs.values()])
        dtype = np.result_type(*(spec.field.dtype for spec in specs.values()))

        def forward(batch: Batch) -> None:
            parts = [batch.pop(key) if spec.field.shape else batch.pop(key)[..., None] for key, spec in specs.items()]
            shape = (*parts[0].shape[:-1], sum(part.shape[-1] for part in parts))
            batch[self.into] = np.concatenate(parts, axis=-1, out=new_array(batch, shape, np.result_type(*parts)))
            _join_masks(batch, self.keys, self.into)
            for key in specs.keys() - {self.into}:
                batch.pop(key + PAD_SUFFIX, None)

        def backward(batch: Batch) -> None:
            parts, is_pad = np.split(batch.pop(self.into), ends[:-1], axis=-1), batch.pop(self.into + PAD_SUFFIX, None)
            for (key, spec), part in zip(specs.items(), parts, strict=True):
                batch[key] = part if spec.field.shape else part[..., 0]
                if is_pad is not None:
                    batch[key + PAD_SUFFIX] = is_pad

        names = tuple(name for key, spec in specs.items() for name in _names(key, spec))
        known = tuple(one for spec in specs.values() for one in spec.field.dimensions or [Dimension()] * spec.width)
        unit = first.field.unit if len({spec.field.unit for spec in specs.values()}) == 1 else None
        joined = first.with_field(shape=(int(ends[-1]),), dtype=dtype, names=names, unit=unit, dimensions=known)
        return Step(tuple(self.keys), {**dict.fromkeys(self.keys), self.into: joined}, forward, backward)


@dataclass(frozen=True)
class Rename(Transform):
    """Give a key of the sample, and its masks, another name.

    Args:
        key: The name that it has.
        into: The name that it gets.

    Examples:
        >>> data, windows = dr.open("demos.hdf5"), {"action": dr.Window("action", range(4))}
        >>> sorted(dr.Samples(data, windows, [dr.Rename("action", "actions")])[0])
        ['actions', 'actions_is_pad']
    """

    key: str
    into: str

    def _bind(self, schema: Schema) -> Step:
        spec = spec_of(schema, self.key)
        require_free(schema, self.into, self.key)

        def move(batch: Batch, old: str, new: str) -> None:
            for suffix in ("", *MASK_SUFFIXES):
                if old + suffix in batch:
                    batch[new + suffix] = batch.pop(old + suffix)

        return Step(
            reads=(self.key,),
            writes={self.key: None, self.into: spec},
            forward=lambda batch: move(batch, self.key, self.into),
            backward=lambda batch: move(batch, self.into, self.key),
        )


@dataclass(frozen=True)
class Drop(Transform):
    """Take a key and its masks out of the sample, once the transforms that need it have run.

    Args:
        key: The key to take out.

    Examples:
        >>> data = dr.open("demos.hdf5")
        >>> windows = {"state": dr.Window("state"), "action": dr.Window("action", range(4))}
        >>> sorted(dr.Samples(data, windows, [dr.Relative("action", "state"), dr.Drop("state")])[0])
        ['action', 'action_base', 'action_is_pad']
    """

    key: str

    def _bind(self, schema: Schema) -> Step:
        spec_of(schema, self.key)

        def forward(batch: Batch) -> None:
            for suffix in ("", *MASK_SUFFIXES):
                batch.pop(self.key + suffix, None)

        return Step((self.key,), {self.key: None}, forward, exact=False)


@dataclass(frozen=True)
class Widen(Transform):
    """Add zeros to the end of a vector, and a mask `<key>_dim_is_pad` [width] that is true at them.

    Args:
        key: The key of the sample to change.
        width: The number of dimensions that it gets, which is at least as many as it has.

    Examples:
        >>> data, windows = dr.open("demos.hdf5"), {"action": dr.Window("action", range(4))}
        >>> sample = dr.Samples(data, windows, [dr.Widen("action", 9)])[0]
        >>> sample["action"].shape, sample["action_dim_is_pad"][6:].tolist()
        ((4, 9), [False, True, True])
    """

    key: str
    width: int

    def _bind(self, schema: Schema) -> Step:
        spec = spec_of(schema, self.key)
        if spec.at_padding is None:
            vector_of(schema, self.key)
        if not isinstance(self.width, int) or self.width < spec.width:
            raise ValueError(f"{self.key!r} is {spec.width} wide, so it does not fit a width of {self.width!r}.")
        names = spec.field.names and (*spec.field.names, *(f"filler_{n}" for n in range(spec.width, self.width)))
        known = spec.field.dimensions and (*spec.field.dimensions, *[Dimension()] * (self.width - spec.width))
        wide = spec.with_field(shape=(*spec.field.shape[:-1], self.width), names=names, dimensions=known)
        wide = replace(wide, has_filler_mask=spec.at_padding is None, real_width=spec.real_width or spec.width)
        return _placing(self.key, spec, wide, slice(None), slice(spec.width))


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
        spec, columns, count = spec_of(schema, self.key), list(self.columns), len(self.columns)
        if not 0 < count <= spec.width or len(set(columns) & set(range(self.width))) < count:
            raise ValueError(f"columns must be up to {spec.width} different numbers below {self.width}, not {columns}.")
        wide = replace(shared_spec(spec, self.width), has_filler_mask=self.masked)
        return _placing(self.key, spec, wide, slice(count), columns)


@dataclass(frozen=True)
class Presence(Transform):
    """Add `<key>_is_missing`. Given the `spec` of a key that is missing, also add that key as masked zeros."""

    key: str
    spec: Spec | None = None

    def _bind(self, schema: Schema) -> Step:
        flag, spec = self.key + _MISSING_SUFFIX, self.spec
        require_free(schema, flag)

        def forward(batch: Batch) -> None:
            size = len(next(iter(batch.values())))
            batch[flag] = np.full(size, spec is not None)
            if spec is not None:
                text = spec.field.kind == "text"
                shape = (size, *spec.shape)
                blank = np.full(shape, "" if text else spec.at_padding or 0, spec.field.dtype)
                batch[self.key] = blank.tolist() if text else blank
                if spec.time:
                    batch[self.key + PAD_SUFFIX] = np.ones((size, *spec.time), bool)
                if spec.has_filler_mask:
                    batch[self.key + FILLER_SUFFIX] = np.ones((size, spec.width), bool)

        return Step((), {flag: mask_spec((), True), **({self.key: spec} if spec else {})}, forward)

    def _to_json(self) -> dict[str, Any]:
        return {"key": self.key, "spec": self.spec and self.spec.to_json()}

    @classmethod
    def _from_json(cls, options: dict[str, Any]) -> "Presence":
        return cls(get_entry(options, "key", str), get_entry(options, "spec", Spec, None))


@dataclass(frozen=True)
class DatasetIndex(Transform):
    """Adds the position of the samples' dataset in its mix."""

    index: int

    def _bind(self, schema: Schema) -> Step:
        def forward(batch: Batch) -> None:
            batch[DATASET_KEY] = np.full(len(next(iter(batch.values()))), self.index, np.int64)

        return Step((), {DATASET_KEY: Spec(Field((), np.dtype(np.int64)))}, forward)


def shared_spec(spec: Spec, width: int) -> Spec:
    """Return the spec of a vector whose columns several datasets share, so that they have no one name or meaning."""
    wide = spec.with_field(shape=(*spec.field.shape[:-1], width), names=None, unit=None, dimensions=None)
    return replace(wide, real_width=None)


def _placing(key: str, narrow: Spec, wide: Spec, taken: slice, columns: slice | list[int]) -> Step:
    """Make the step that puts the `taken` dimensions of a vector into `columns`, and filler into the others."""
    mask, filler = key + FILLER_SUFFIX, bool(narrow.at_padding)

    def placed(batch: Batch, values: np.ndarray, filler: bool) -> np.ndarray:
        out = new_array(batch, (*values.shape[:-1], wide.width), values.dtype)
        out.fill(filler)
        out[..., columns] = values[..., taken]
        return out

    def forward(batch: Batch) -> None:
        values = batch[key] = placed(batch, batch[key], filler)
        if wide.has_filler_mask:
            batch[mask] = placed(batch, batch.get(mask, np.zeros((len(values), narrow.width), bool)), True)

    def backward(batch: Batch) -> None:
        values = batch[key]
        batch[key] = np.full((*values.shape[:-1], narrow.width), filler, values.dtype)
        batch[key][..., taken] = values[..., columns]
        batch.pop(mask, None)

    placing = np.full(wide.width, -1)
    placing[columns] = np.arange(narrow.width)[taken]
    return Step((key,), {key: wide}, forward, backward, placing=placing)


def _names(key: str, spec: Spec) -> Sequence[str]:
    return spec.field.names or ([key] if spec.width == 1 else [f"{key}_{n}" for n in range(spec.width)])


def _join_masks(batch: Batch, keys: Sequence[str], into: str) -> None:
    if masks := [batch[key + PAD_SUFFIX] for key in keys if key + PAD_SUFFIX in batch]:
        batch[into + PAD_SUFFIX] = np.logical_or.reduce(masks, out=new_array(batch, masks[0].shape, np.dtype(bool)))
