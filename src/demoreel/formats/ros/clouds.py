"""The points of PointCloud2 messages and of Foxglove's PointCloud, which are packed as records of named numbers."""

from typing import Any, NamedTuple

import numpy as np

# By the number that a message gives for a type.
_ROS_TYPES = dict(enumerate(["i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8"], 1))
_FOXGLOVE_TYPES = dict(enumerate(["u1", "i1", "u2", "i2", "u4", "i4", "f4", "f8"], 1))


class PointFormat(NamedTuple):
    """Where one field's numbers lie in a cloud."""

    dtype: str
    offsets: tuple[int, ...]  # of each in a point
    point_bytes: int
    # Only if rows are padded:
    width: int = 0
    row_bytes: int = 0

    @property
    def read_as(self) -> np.dtype:
        """The smallest float that holds the numbers exactly. An integer has no NaN for a point that is not there."""
        return np.promote_types(self.dtype, np.float32)

    def decode(self, data: memoryview, where: str) -> np.ndarray:
        """Return floats [points, numbers], or [points] if there is one number."""
        row_bytes, dtype = self.row_bytes or self.point_bytes, np.dtype(self.dtype)
        shape, strides = (len(data) // row_bytes, self.width or 1), (row_bytes, self.point_bytes)
        out = np.empty((*shape, len(self.offsets)), self.read_as)
        for number, offset in enumerate(self.offsets if len(data) else ()):
            out[..., number] = np.ndarray(shape, dtype, data, offset, strides)
        return out.reshape(-1, len(self.offsets)) if len(self.offsets) > 1 else out.reshape(-1)


class Part(NamedTuple):
    """One field of a cloud."""

    layout: PointFormat
    names: tuple[str, ...] | None


def parts_of(values: dict[str, Any], size: int) -> tuple[dict[str, Part | None], int]:
    """Return a message's fields by name, with None for one of an unknown type, and its number of points.

    Raises ValueError if `size` bytes are not such points.
    """
    is_ros = "point_step" in values
    stride = whole_number(values, "point_step" if is_ros else "point_stride")
    count, padding = size // max(1, stride), (0, 0)
    if is_ros:
        height, width, row_bytes = (whole_number(values, key) for key in ("height", "width", "row_step"))
        count = height * width
        if size != count * stride and size == height * row_bytes and row_bytes > width * stride > 0:
            padding = width, row_bytes
    if size != count * stride and padding == (0, 0):
        raise ValueError(f"{size:,} bytes are not {count:,} points of {stride:,} bytes")
    order, types = ">" if values.get("is_bigendian") else "<", _ROS_TYPES if is_ros else _FOXGLOVE_TYPES
    parts: dict[str, Any] = {}
    try:
        names = values.get("fields/name", [])
        kinds, offsets = values.get("fields/datatype" if is_ros else "fields/type"), values.get("fields/offset")
        counts = values.get("fields/count", [1] * len(names))
        for name, kind, offset, repeats in zip(names, kinds or [], offsets or [], counts, strict=True):
            if name in ("", "_"):  # PCL's padding
                continue
            if kind not in types:
                parts[str(name)] = None
                continue
            dtype = np.dtype(order + types[kind])
            stop = offset + (repeats or 1) * dtype.itemsize  # many drivers leave the count at 0
            if not 0 <= offset < stop <= min(stride, 1 << 16) or offset % 1:
                raise ValueError
            places, labels = tuple(range(int(offset), int(stop), dtype.itemsize)), None
            if name in ("rgb", "rgba") and (dtype.itemsize, len(places)) == (4, 1):  # PCL's 0xAARRGGBB, often as float
                shifts = (2, 1, 0, 3) if order == "<" else (1, 2, 3, 0)
                dtype, places, labels = np.dtype("u1"), tuple(places[0] + at for at in shifts[: len(name)]), tuple(name)
            parts[str(name)] = Part(PointFormat(dtype.str, places, stride, *padding), labels)
    except (LookupError, TypeError, ValueError):
        if count:
            raise ValueError("its fields do not fit its points") from None
        return {}, 0
    axes = {axis: parts[axis].layout for axis in "xyz" if parts.get(axis)}
    if len(axes) > 1 and len({(one.dtype, len(one.offsets)) for one in axes.values()}) == 1:
        layout = next(iter(axes.values()))._replace(offsets=tuple(one.offsets[0] for one in axes.values()))
        parts = {"points": Part(layout, tuple(axes))} | {name: own for name, own in parts.items() if name not in axes}
    return parts, count


def whole_number(values: dict[str, Any], key: str) -> int:
    """Return a size that a message states, which in JSON may be anything. Raises ValueError unless it is one."""
    if not isinstance(value := values.get(key), (int, float)) or not 0 <= value < 1 << 32 or value % 1:
        raise ValueError(f"its {key} is missing or no size")
    return int(value)


def padded(points: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Fill a cloud up to the field's number of points with NaN, which is how a cloud marks a point that it lacks."""
    if len(points) == shape[0]:
        return points
    out = np.full(shape, np.nan, points.dtype)
    out[: len(points)] = points
    return out
