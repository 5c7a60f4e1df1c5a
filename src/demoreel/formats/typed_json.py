"""An episode's metadata as JSON. What JSON lacks is an object whose `$type` says what it stands for."""

import base64
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from demoreel.storage.decoding import as_dtype

_TYPE = "$type"


def dtype_to_json(dtype: np.dtype) -> Any:
    return dtype.str if dtype.names is None else np.lib.format.dtype_to_descr(dtype)


def dtype_from_json(stored: Any) -> np.dtype:
    dtype = as_dtype(stored)
    if dtype.hasobject:  # stored bytes would be taken for pointers
        raise ValueError(f"the dtype {stored!r}")
    return dtype


def to_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return _numpy_to_json(value)
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, list):
        return [to_json(item) for item in value]
    if isinstance(value, Mapping):
        if _TYPE not in value and all(isinstance(key, str) for key in value):
            return {key: to_json(item) for key, item in value.items()}
        return {_TYPE: "dict", "value": [[to_json(key), to_json(item)] for key, item in value.items()]}
    if isinstance(value, tuple):
        return {_TYPE: "tuple", "value": to_json(list(value))}
    if isinstance(value, bytes | bytearray):
        return {_TYPE: "bytes", "value": base64.b64encode(value).decode()}
    if isinstance(value, float | complex):
        return {_TYPE: "float" if isinstance(value, float) else "complex", "value": repr(value)}
    return str(value)  # a library's own object, such as an HDF5 reference


def _numpy_to_json(value: np.ndarray | np.generic) -> dict[str, Any]:
    array = np.asarray(value)
    if array.dtype.hasobject:
        return {_TYPE: "objects", "shape": array.shape, "value": to_json(array.reshape(-1).tolist())}
    return {
        _TYPE: "array" if isinstance(value, np.ndarray) else "scalar",
        "dtype": dtype_to_json(array.dtype),
        "shape": array.shape,
        "value": base64.b64encode(array.tobytes()).decode(),
    }


def from_json(stored: dict[str, Any]) -> Any:
    """An `object_hook` for `json.loads`, which calls it for the innermost objects first."""
    return _BUILDERS[stored[_TYPE]](stored) if _TYPE in stored else stored


def _array(stored: dict[str, Any]) -> np.ndarray:
    data = bytearray(base64.b64decode(stored["value"]))
    return np.frombuffer(data, dtype_from_json(stored["dtype"])).reshape(stored["shape"])


_BUILDERS: dict[str, Callable[[dict[str, Any]], Any]] = {
    "array": _array,
    "scalar": lambda stored: _array(stored)[()],
    "objects": lambda stored: np.fromiter(stored["value"], object).reshape(stored["shape"]),
    "dict": lambda stored: dict(stored["value"]),
    "tuple": lambda stored: tuple(stored["value"]),
    "bytes": lambda stored: base64.b64decode(stored["value"]),
    "float": lambda stored: float(stored["value"]),
    "complex": lambda stored: complex(stored["value"]),
}
