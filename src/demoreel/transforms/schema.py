"""What each key of a batch looks like, so that a transform can be checked before any data is read."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np

from demoreel.dataset.derived_columns import FLIPS
from demoreel.dataset.field import MIXED_FLIP, UNKNOWN_FLIP, Field, Kind, format_dimensions, parse_dimensions
from demoreel.errors import listing, suggestion
from demoreel.storage.decoding import Count, Object, as_dtype, get_entry

Batch = dict[str, Any]
Allocate = Callable[[tuple[int, ...], np.dtype], np.ndarray]
# Dimensions of a vector, by position or by name.
Dims = int | str | slice | Sequence[int | str]

PAD_SUFFIX = "_is_pad"
FILLER_SUFFIX = "_dim_is_pad"
MASK_SUFFIXES = (PAD_SUFFIX, FILLER_SUFFIX)


@dataclass(frozen=True)
class Spec:
    """One key of a batch, shaped [B, *time, *field.shape]. With time axes it has a mask, `<key>_is_pad` [B, *time]."""

    field: Field
    time: tuple[int, ...] = ()
    offsets: tuple[float, ...] = ()  # of the slots along the last time axis, in the window's own unit
    channels_first: bool = False
    has_filler_mask: bool = False
    is_normalized: bool = False
    real_width: int | None = None  # of a vector that was widened: how many dimensions come before the filler
    white: int | None = None  # of colour that was stored as integers, whatever it has been cast to
    at_padding: bool | None = None  # for a key that is itself a mask: what it holds at padding

    def __post_init__(self) -> None:
        if self.white is None and self.field.kind == "image" and self.field.dtype.kind in "ui":
            object.__setattr__(self, "white", int(np.iinfo(self.field.dtype).max))

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.time, *self.field.shape)

    @property
    def width(self) -> int:
        return self.field.shape[-1] if self.field.shape else 1

    def with_field(self, **changes: Any) -> "Spec":
        return replace(self, field=replace(self.field, **changes))

    def as_float(self) -> "Spec":
        """Float64 stays, and so do integers too wide for float32. The rest becomes float32."""
        return self.with_field(dtype=np.promote_types(self.field.dtype, np.float32))

    def to_json(self) -> dict[str, Any]:
        return {"field": field_to_json(self.field), **{name: getattr(self, name) for name in _SAVED}}

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> "Spec":
        saved: dict[str, Any] = {name: value[name] for name in _SAVED if name in value}
        saved |= {name: tuple(own) for name, own in saved.items() if isinstance(own, list)}
        return cls(field_from_json(get_entry(value, "field", Object)), **saved)


# Recipe files hold these names.
_SAVED = ("time", "offsets", "channels_first", "has_filler_mask", "is_normalized", "real_width", "white", "at_padding")
Schema = Mapping[str, Spec]


class PinnedMemory(ABC):
    """An `Allocate` for a GPU. Any other is only asked for windows, since NumPy's own is faster for the rest."""

    @abstractmethod
    def __call__(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray: ...


class PinnedBatch(Batch):
    """A batch in the making, all of whose arrays should lie in pinned memory."""

    def __init__(self, allocate: PinnedMemory) -> None:
        self.allocate = allocate


def new_array(batch: Batch, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Allocate an array that will be filled and put into this batch."""
    return batch.allocate(shape, dtype) if isinstance(batch, PinnedBatch) else np.empty(shape, dtype)


def field_to_json(field: Field) -> dict[str, Any]:
    known = {
        "names": field.names and list(field.names),
        "unit": field.unit,
        "flip": field.flip,
        "dimensions": field.dimensions and format_dimensions(field.dimensions),
    }
    stated = {name: value for name, value in known.items() if value}
    return {"shape": list(field.shape), "dtype": field.dtype.name, "kind": field.kind, **stated}


def field_from_json(value: Mapping[str, Any]) -> Field:
    names = get_entry(value, "names", tuple[str, ...], None) or None
    if value.get("kind", "numeric") not in get_args(Kind):
        raise ValueError(f"{value['kind']!r} is no kind of field. There are {listing(get_args(Kind))}.")
    if value.get("flip") not in (None, *FLIPS, MIXED_FLIP, UNKNOWN_FLIP):
        raise ValueError(f"{value['flip']!r} is no flip. There are {listing(list(FLIPS))}.")
    shape = get_entry(value, "shape", tuple[Count, ...])
    dimensions = parse_dimensions(get_entry(value, "dimensions", str)) if "dimensions" in value else None
    if dimensions and len(dimensions) != math.prod(shape):
        raise ValueError(f"{value['dimensions']!r} are {len(dimensions)} dimensions, for a field of shape {shape}.")
    dtype = as_dtype(get_entry(value, "dtype", str))
    return Field(**{**value, "shape": shape, "dtype": dtype, "names": names, "dimensions": dimensions})


def spec_of(schema: Schema, key: str) -> Spec:
    if key not in schema:
        known = listing([repr(other) for other in schema], 30)
        raise ValueError(f"there is no key {key!r}.{suggestion(str(key), schema)} The keys that reach it are {known}.")
    return schema[key]


def numbers_of(schema: Schema, key: str) -> Spec:
    spec = spec_of(schema, key)
    if spec.field.kind != "numeric":
        hint = " For frames, use ToFloat." if spec.field.is_picture else ""
        raise ValueError(f"{key!r} is {spec.field.kind}, not numbers.{hint}")
    return spec


def vector_of(schema: Schema, key: str) -> Spec:
    spec = numbers_of(schema, key)
    if len(spec.field.shape) != 1:
        hint = "" if spec.field.shape else f" Concat([{key!r}], {key!r}) makes it a vector of one."
        raise ValueError(f"a step of {key!r} has the shape {spec.field.shape}, but a vector is needed.{hint}")
    return spec


def require_free(schema: Schema, key: str, *replaced: str) -> None:
    if not isinstance(key, str) or (key.endswith(PAD_SUFFIX) and key.removesuffix(PAD_SUFFIX) in schema):
        raise ValueError(f"{key!r} cannot be a key: give a text that is not the name of a mask.")
    if key in schema and key not in replaced:
        raise ValueError(f"there is a key {key!r} already. Choose another name.")


def without_filler(spec: Spec, key: str) -> Spec:
    if spec.has_filler_mask:
        raise ValueError(f"{key!r} has filler dimensions. Put Widen after this transform.")
    return spec


def mask_spec(shape: tuple[int, ...], at_padding: bool) -> Spec:
    return Spec(Field(shape, np.dtype(bool)), at_padding=at_padding)


def dim_positions(key: str, field: Field, dims: Dims | None) -> np.ndarray:
    """Turn `dims` into positions along the field's last axis. None stands for all of them."""
    width = field.shape[-1] if field.shape else 1
    if dims is None:
        return np.arange(width)
    listed = dims if isinstance(dims, Sequence) and not isinstance(dims, str) else [dims]
    positions = [_dim_position(key, field, width, dim) for dim in listed]
    if len(set(positions)) < len(positions):
        raise ValueError(f"{dims!r} names a dimension of {key!r} twice.")
    return np.array(positions, np.int64)


def dim_mask(key: str, field: Field, dims: Dims) -> np.ndarray:
    """Make a mask that is true at `dims`, in the shape of one step."""
    chosen = np.isin(dim_positions(key, field, None), dim_positions(key, field, dims))
    return np.broadcast_to(chosen, field.shape) if field.shape else chosen.reshape(())


def _dim_position(key: str, field: Field, width: int, dim: object) -> int:
    if isinstance(dim, str):
        if not field.names:
            raise ValueError(f"the dimensions of {key!r} have no names, so give positions in place of {dim!r}.")
        if dim not in field.names:
            raise ValueError(
                f"{key!r} has no dimension {dim!r}.{suggestion(dim, field.names)} It has {listing(field.names, 40)}."
            )
        return field.names.index(dim)
    if isinstance(dim, bool) or not isinstance(dim, int):
        raise ValueError(f"dimensions are given by position or by name, not as {dim!r}.")
    if not -width <= dim < width:
        raise ValueError(f"{key!r} is {width} wide, so it has no dimension {dim}. Positions count from 0.")
    return dim % width


def owner_of(name: str, schema: Container[str]) -> str | None:
    """Find the key that an entry of a batch is, or is a mask of."""
    keys = [name, *(name.removesuffix(suffix) for suffix in MASK_SUFFIXES)]
    return next((key for key in keys if key in schema), None)
