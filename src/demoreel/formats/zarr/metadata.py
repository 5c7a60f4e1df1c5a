"""Parse an array's `.zarray` (v2) or `zarr.json` (v3) into one description for both."""

import math
import re
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np

from demoreel.dataset.field import TEXT
from demoreel.formats.zarr.codecs import KNOWN, TEXT_CODEC, Codec
from demoreel.storage import limits
from demoreel.storage.decoding import Count, Object, as_dtype, decode, get_entry

_MAX_CHUNKS = 1 << 25
_MAX_TILES = 1 << 16
_PLAIN_V2_TYPE = re.compile(r"[<>|][biufSU][0-9]{1,6}")
_PLAIN_V3_TYPE = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)")
_SHARDING = "sharding_indexed"


class UnsupportedError(Exception):
    """A valid array that is not read. The message completes "it is not read, because"."""


@dataclass(frozen=True)
class Shards:
    shape: tuple[int, ...]
    index_at_start: bool
    index_dtype: str
    has_checksum: bool


@dataclass(frozen=True)
class ArraySpec:
    """How an array is stored. `chunk` is the unit that is decoded. In a sharded array, a file holds several."""

    shape: tuple[int, ...]
    chunk: tuple[int, ...]
    stored_dtype: np.dtype
    axes: tuple[int, ...]  # a chunk's bytes hold its transpose by these, in C order
    codecs: tuple[Codec, ...]  # in the order of encoding
    fill: Any  # None if the array names no value for absent chunks
    key_prefix: str
    separator: str
    may_omit_chunks: bool
    shards: Shards | None = None

    @cached_property
    def dtype(self) -> np.dtype:
        return TEXT if self.stored_dtype.kind in "OSU" else np.dtype(self.stored_dtype.newbyteorder("=").str)

    @cached_property
    def grid(self) -> tuple[int, ...]:
        return tuple(-(-size // side) for size, side in zip(self.shape, self.chunk, strict=True))

    @cached_property
    def per_file(self) -> tuple[int, ...]:
        """How many chunks a file holds along each axis."""
        held = self.shards.shape if self.shards else self.chunk
        return tuple(size // side for size, side in zip(held, self.chunk, strict=True))

    @cached_property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunk) * self.stored_dtype.itemsize

    def key(self, position: tuple[int, ...]) -> str:
        """Return the name of the file that holds the chunk at this position of the grid."""
        numbers = (str(at // count) for at, count in zip(position, self.per_file, strict=True))
        return self.key_prefix + self.separator.join(numbers)


def parse_array(declared: dict[str, Any], where: str) -> ArraySpec:
    """Parse metadata, giving a scalar one dimension of length 1. Raises ValueError if it is malformed."""
    spec = _from_v2(declared) if get_entry(declared, "zarr_format", Any) == 2 else _from_v3(declared)
    held = spec.shards.shape if spec.shards else spec.chunk
    if not len(spec.shape) == len(spec.chunk) == len(held) or 0 in (*spec.chunk, *held, spec.stored_dtype.itemsize):
        raise ValueError(f"chunks of {spec.chunk} in an array of {spec.shape}")
    if any(size % side for size, side in zip(held, spec.chunk, strict=True)):
        raise ValueError(f"chunks of {spec.chunk} in shards of {held}")
    if sorted(spec.axes) != list(range(len(spec.shape))) or spec.separator not in (".", "/"):
        raise ValueError(f"the axes {spec.axes} and the separator {spec.separator!r}")
    limits.require_step_size(where, spec.shape[1:], spec.stored_dtype.itemsize)
    limits.require_within(where, "bytes in a chunk", spec.chunk_bytes, limits.MAX_RECORD_BYTES)
    limits.require_within(
        where, "chunks", max(spec.grid[0], math.prod(spec.grid), math.prod(spec.per_file)), _MAX_CHUNKS
    )
    limits.require_within(where, "chunks side by side", math.prod(spec.grid[1:]), _MAX_TILES)
    if unknown := [codec.name for codec in spec.codecs if codec.name not in KNOWN]:
        why = "could run code" if unknown[0] == "pickle" else "is not one that demoreel decodes"
        raise UnsupportedError(f"its codec {unknown[0]!r} {why}")
    if spec.stored_dtype.hasobject != any(codec.name == TEXT_CODEC for codec in spec.codecs):
        raise UnsupportedError("it holds objects that are not text")
    return spec


def _from_v2(declared: dict[str, Any]) -> ArraySpec:
    get = partial(get_entry, declared)
    name = get("dtype", Any)
    if name != "|O" and not (isinstance(name, str) and _PLAIN_V2_TYPE.fullmatch(name)):
        raise UnsupportedError(f"its type {name} is neither a number nor text")
    shape, dtype = _sizes(declared, "shape"), as_dtype(name)
    configs = [*get("filters", list[Object | None], []), get("compressor", Object | None)]
    codecs = [Codec(str(get_entry(config, "id", Any)), config) for config in configs if config is not None]
    return ArraySpec(
        shape,
        _sizes(declared, "chunks"),
        dtype,
        tuple(range(len(shape)))[:: 1 if get("order", Literal["C", "F"]) == "C" else -1],
        tuple(codecs),
        _fill(get("fill_value", Any), dtype),
        key_prefix="",
        separator=declared.get("dimension_separator") or ".",
        # zarr-python 2 sorts these keys and writes every chunk. zarr-python 3 does neither.
        may_omit_chunks=list(declared) != sorted(declared),
    )


def _from_v3(declared: dict[str, Any]) -> ArraySpec:
    get = partial(get_entry, declared)
    grid, keys = _name_and_config(get("chunk_grid", Any)), _name_and_config(get("chunk_key_encoding", Any))
    if grid.name != "regular" or keys.name not in ("default", "v2") or declared.get("storage_transformers"):
        raise UnsupportedError("its chunks are not laid out in a regular grid")
    shape, chunk, shards = _sizes(declared, "shape"), _sizes(grid.config, "chunk_shape"), None
    codecs = _codecs(declared, "codecs")
    if [codec.name for codec in codecs] == [_SHARDING]:
        inner = codecs[0].config
        shards, chunk, codecs = _shards(chunk, inner), _sizes(inner, "chunk_shape"), _codecs(inner, "codecs")
    axes, dtype = tuple(range(len(shape))), _v3_dtype(_name_and_config(get("data_type", Any)))
    while codecs[0].name == "transpose":
        order = get_entry(codecs.pop(0).config, "order", list[Count])
        if not codecs or max(order, default=0) >= len(axes):
            raise ValueError(f"a transpose by {order} with no codec after it, or with an axis too many")
        axes = tuple(axes[axis] for axis in order) or axes
    if any(codec.name == "bytes" and codec.config.get("endian") == "big" for codec in codecs):
        if codecs[0].name != "bytes":
            raise UnsupportedError("it is filtered and then stored big-endian")
        dtype = dtype.newbyteorder(">")
    separator = keys.config.get("separator", "/" if keys.name == "default" else ".")
    return ArraySpec(
        shape,
        chunk,
        dtype,
        axes,
        tuple(Codec(name.removeprefix("numcodecs."), config) for name, config in codecs if name != "bytes"),
        _fill(get("fill_value", Any), dtype),
        key_prefix=f"c{separator}" if keys.name == "default" else "",
        separator=separator,
        may_omit_chunks=True,
        shards=shards,
    )


def _shards(shape: tuple[int, ...], config: dict[str, Any]) -> Shards:
    layout, *rest = _codecs(config, "index_codecs")
    if layout.name != "bytes" or [codec.name for codec in rest] not in ([], ["crc32c"]):
        raise UnsupportedError("the index of its shards is encoded in an unknown way")
    dtype = ">u8" if layout.config.get("endian") == "big" else "<u8"
    return Shards(shape, config.get("index_location") == "start", dtype, bool(rest))


def _v3_dtype(kind: Codec) -> np.dtype:
    if kind.name in ("string", "variable_length_utf8"):
        return TEXT
    if kind.name == "fixed_length_utf32":
        return as_dtype(f"<U{get_entry(kind.config, 'length_bytes', Count) // 4}")
    if kind.name == "null_terminated_bytes":
        return as_dtype(f"S{get_entry(kind.config, 'length_bytes', Count)}")
    if not _PLAIN_V3_TYPE.fullmatch(kind.name):
        raise UnsupportedError(f"its type {kind.name} is neither a number nor text")
    return np.dtype(kind.name).newbyteorder("<")


def _name_and_config(entry: Any) -> Codec:
    if isinstance(entry, str):
        return Codec(entry, {})
    return Codec(str(get_entry(entry, "name", Any)), get_entry(entry, "configuration", Object, {}))


def _codecs(holder: dict[str, Any], key: str) -> list[Codec]:
    if not (entries := get_entry(holder, key, list[Any])):
        raise ValueError(f"{key} is empty")
    return list(map(_name_and_config, entries))


def _sizes(holder: dict[str, Any], key: str) -> tuple[int, ...]:
    if max(sizes := get_entry(holder, key, list[Count]), default=0) >= 1 << 48:
        raise ValueError(f"the sizes {sizes!r:.80}")
    return tuple(sizes) or (1,)


def _fill(value: Any, dtype: np.dtype) -> Any:
    if dtype.kind in "OSU":  # bytes are in base 64, and the fill of nearly all text is empty
        return "" if value in ("", 0, "0") and dtype.kind != "U" else value if dtype.kind != "S" else None
    if isinstance(value, str) and value.startswith("0x"):
        return np.frombuffer(bytes.fromhex(value[2:]), dtype.newbyteorder(">")).item()
    number = float(value) if isinstance(value, str) else decode(float | bool | None, value, "fill_value")
    return None if number is None else np.array(number, dtype).item()
