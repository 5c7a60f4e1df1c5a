"""Stand-ins for NumPy's pickle constructors.

NumPy's own trust their arguments, and can be made to read bytes as pointers. These only note a shape, a dtype and
where the bytes are.
"""

import math
import operator
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from demoreel.storage import limits
from demoreel.storage.pickle_stream import Bytes

_PLAIN_DTYPE = re.compile(r"[biufcSUO][0-9]{1,9}")


class Extent(NamedTuple):
    """Bytes that were stepped over, and are still only in the file."""

    offset: int
    size: int


def payload_bytes(payload: Any, source: Bytes) -> bytes | bytearray:
    if isinstance(payload, Extent):
        return source.read(*payload)
    if isinstance(payload, str):  # Python 2's byte strings
        return payload.encode("latin1")
    if not isinstance(payload, bytes | bytearray):
        raise TypeError(f"a {type(payload).__name__} stands where bytes belong")
    return payload


class _PickledDtype:
    def __init__(self, code: str, *_flags: object) -> None:
        self.dtype = np.dtype("O" if code[0] == "O" else code) if _PLAIN_DTYPE.fullmatch(code) else None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if self.dtype is not None:
            self.dtype = self.dtype.newbyteorder(state[1])


class PickledArray:
    """An array or a NumPy scalar, not yet made. `dtype` is None for records, dates and other unread kinds."""

    shape: tuple[int, ...] = ()
    dtype: np.dtype | None = None
    payload: Any = None  # bytes, an Extent, or the list of an object array's items
    axes: tuple[int, ...] = ()  # the bytes hold `shape` in C order; the array is its transpose by these axes
    is_scalar = False

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, payload = state[-4:]
        self.describe(payload, dtype, shape, "F" if fortran and dtype.dtype != "O" else "C")

    def describe(
        self, payload: Any, dtype: _PickledDtype | np.dtype, shape: tuple[int, ...], order: str, axes: Any = None
    ) -> "PickledArray":
        self.payload, self.shape = payload, tuple(map(operator.index, shape))
        self.dtype = dtype.dtype if isinstance(dtype, _PickledDtype) else dtype
        if not isinstance(self.dtype, np.dtype | None):
            raise TypeError("an array has no dtype")
        self.axes = tuple(range(len(self.shape)) if axes is None else map(operator.index, axes))
        if order == "F":
            self.shape, self.axes = self.shape[::-1], self.axes[::-1]
        if min(self.shape, default=0) < 0 or sorted(self.axes) != list(range(len(self.shape))):
            raise ValueError(f"an array has the shape {self.shape} and the axes {self.axes}")
        if self.dtype is not None:
            wanted = math.prod(self.shape) * (1 if self.dtype.hasobject else self.dtype.itemsize)
            found = payload.size if isinstance(payload, Extent) else len(payload)
            if isinstance(payload, list) != self.dtype.hasobject or (found != wanted and self.dtype.itemsize):
                raise ValueError(f"an array of {self.dtype} {self.shape} comes with {found:,} bytes")
        return self

    def made(self, source: Bytes) -> Any:
        """For any dtype but object. The result is in C order and this machine's byte order."""
        if self.dtype is None:
            raise ValueError("an array holds neither numbers nor text")
        if not self.dtype.itemsize:  # the empty string
            return self.dtype.type()
        stored = np.frombuffer(payload_bytes(self.payload, source), self.dtype).reshape(self.shape)
        array = stored.transpose(self.axes).astype(self.dtype.newbyteorder("="), order="C")
        limits.require_characters(stored)
        return array[()] if self.is_scalar else array


def _scalar(dtype: _PickledDtype, payload: Any) -> PickledArray:
    scalar = PickledArray().describe(payload, dtype, (), "C")
    scalar.is_scalar = True
    return scalar


def _not_called(*_arguments: object) -> None:
    raise ValueError("it calls numpy.ndarray, which NumPy's own pickles only name")


_IN_NUMPY_CORE: dict[tuple[str, str], Callable[..., Any]] = {
    ("multiarray", "_reconstruct"): lambda *_arguments: PickledArray(),
    ("multiarray", "scalar"): _scalar,
    ("numeric", "_frombuffer"): lambda *arguments: PickledArray().describe(*arguments),
}
NUMPY_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "numpy.ndarray": _not_called,
    "numpy.dtype": _PickledDtype,
    **{
        f"numpy.{core}.{module}.{name}": stand_in
        for core in ("core", "_core")  # NumPy 1 and 2
        for (module, name), stand_in in _IN_NUMPY_CORE.items()
    },
}
