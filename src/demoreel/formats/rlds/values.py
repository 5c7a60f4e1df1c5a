"""Turn a feature's stored list into an array, as TFDS would."""

import math
import zlib
from contextlib import suppress
from typing import Any

import numpy as np

from demoreel.dataset.field import TEXT, as_text
from demoreel.errors import DamageError
from demoreel.formats.rlds.metadata import UNKNOWN, Feature, Shape
from demoreel.formats.rlds.records import Example, ListKind, RecordError, decode_varints, split_items
from demoreel.media.images import decode_image
from demoreel.storage import limits


class UnevenError(DamageError):
    """Values that differ in shape. That is valid in TFDS, but they do not make an array."""


def stored_shape(example: Example, feature: Feature, rows: int, count: int) -> Shape:
    """Return the shape of one of `rows` rows that hold `count` values in all. What needs decoding stays UNKNOWN."""
    outer, inner = feature.sequences, feature.item_shape
    if feature.is_ragged:
        outer = tuple(_constant(example, feature.lengths_key(level), 1)[0] for level in range(len(outer)))
    if feature.stores_shape:
        inner = _constant(example, feature.shape_key, len(inner))
    counted, uncounted = (outer + inner, ()) if feature.encoding == "none" else (outer, inner)
    if UNKNOWN in counted:
        if counted.count(UNKNOWN) > 1:
            raise UnevenError("its shape is not stored")
        size = count // max(1, -rows * math.prod(counted))
        counted = tuple(size if known == UNKNOWN else known for known in counted)
    if count != (expected := rows * math.prod(counted)):
        raise RecordError(f"it holds {count:,} values where {expected:,} belong")
    return counted + uncounted


def decode_rows(feature: Feature, data: bytearray, rows: int, shape: Shape, where: str) -> np.ndarray:
    """Return an array [rows, *shape]. Encoded values fill in the dimensions that are UNKNOWN."""
    try:
        if feature.encoding == "none":
            return _plain_values(feature, data).reshape(rows, *shape)
        outer, inner = shape[: len(feature.sequences)], shape[len(feature.sequences) :]
        items = [_decode_item(feature, item, inner, where) for item in split_items(data)]
        values = np.stack(items) if items else np.empty((0, *(max(size, 0) for size in inner)), feature.dtype)
        return values.reshape(rows, *outer, *values.shape[1:])
    except (ValueError, zlib.error, RecordError) as error:
        raise DamageError(
            f"{where}: {feature.key!r} does not hold {feature.dtype} values of shape {shape} ({error}). "
            "Its shape varies, or the file is corrupt."
        ) from error


def decode_frame(feature: Feature, data: bytes | bytearray, where: str) -> np.ndarray:
    if feature.dtype == np.float32:  # the four bytes of each number are the channels of an RGBA PNG
        pixels = decode_image(data, where)
        if pixels.shape[2] != 4 or pixels.dtype != np.uint8:
            raise DamageError(f"{where}: {feature.key!r} holds a float32 image that is not an RGBA PNG. It is corrupt.")
        return pixels.view("<f4")
    channels = feature.item_shape[2]
    return decode_image(data, where, None if channels == UNKNOWN else channels, fast_dct=True)


def metadata_value(example: Example, feature: Feature, where: str) -> Any:
    """Return a Python scalar, a list of strings or an array, or None if the record has no value of one shape."""
    if feature.values_key not in example:
        return None
    try:
        stored = example.find(feature.values_key, feature.list_kind)
        with suppress(UnevenError):
            shape = stored_shape(example, feature, 1, len(example.value_ends(stored)))
            values = decode_rows(feature, example.data(stored), 1, shape, where)
            return values.tolist()[0] if feature.dtype == TEXT or not shape else values[0]
    except RecordError as error:
        raise RecordError(f"{where}: {feature.key!r} cannot be read, as {error}. Copy the file again.") from error
    return None


def _constant(example: Example, key: str, width: int) -> Shape:
    """Return the `width` sizes that the list at `key` repeats."""
    sizes = example.integers(key)
    if len(sizes) % width or sizes.min(initial=0) < 0:
        raise RecordError("its stored shape is broken")
    sizes = sizes.reshape(-1, width)
    if (sizes != sizes[:1]).any():
        raise UnevenError("its shape varies")
    return tuple(sizes[0].tolist()) if len(sizes) else (0,) * width


def _plain_values(feature: Feature, data: bytearray) -> np.ndarray:
    if feature.list_kind == ListKind.FLOATS:
        return np.frombuffer(data, "<f4").astype(feature.dtype, copy=False)
    if feature.list_kind == ListKind.INTEGERS:
        return decode_varints(data).astype(feature.dtype, copy=False)  # which keeps the bits of a uint64
    return np.array([as_text(item) for item in split_items(data)], TEXT)


def _decode_item(feature: Feature, data: bytes | bytearray, shape: Shape, where: str) -> np.ndarray:
    if feature.encoding == "image":
        frame = decode_frame(feature, data, where)
        if frame.dtype != feature.dtype or any(a not in (b, UNKNOWN) for a, b in zip(shape, frame.shape, strict=True)):
            raise ValueError(f"a frame is {frame.dtype} {frame.shape}")
        return frame
    if feature.encoding == "zlib":
        most = limits.MAX_STEP_BYTES if UNKNOWN in shape else math.prod(shape) * feature.dtype.itemsize
        inflater = zlib.decompressobj()
        data = inflater.decompress(data, min(most, limits.MAX_STEP_BYTES) + 1)
        if not inflater.eof:
            raise ValueError(f"its zlib stream does not end within {most:,} bytes")
    return np.frombuffer(data, feature.dtype).reshape(shape)
