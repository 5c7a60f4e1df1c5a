"""One frame file, seen as flat keys. Its large arrays are located, and read only when asked for."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from demoreel.dataset.field import TEXT
from demoreel.errors import DamageError, Problem
from demoreel.storage import limits
from demoreel.storage.files import SourceFile
from demoreel.storage.pickled_arrays import Extent, PickledArray
from demoreel.storage.pickles import Pickled

NOT_RAW = -1
ABSENT = -1  # the size given to a file that is not there
_MAX_KEYS = 10_000


class Layout(NamedTuple):
    """A value's bytes hold `stored_shape` in C order, and the value is their transpose by `axes`."""

    stored_shape: tuple[int, ...]
    stored_dtype: str
    axes: tuple[int, ...]

    @classmethod
    def from_json(cls, parts: list[Any]) -> "Layout":
        return cls(tuple(parts[0]), parts[1], tuple(parts[2]))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.stored_shape[axis] for axis in self.axes)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.stored_dtype).newbyteorder("=")


class Frame:
    def __init__(self, file: SourceFile) -> None:
        self._pickled = Pickled(file)
        if not isinstance(self._pickled.outline, dict):
            raise DamageError(
                f"{file.path} holds no dict of a frame's values. Restore the file that the recorder wrote."
            )
        self.layouts: dict[str, Layout] = {}
        self.unread: list[str] = []
        self._values: dict[str, PickledArray | np.ndarray] = {}
        for count, (key, value) in enumerate(_walk(self._pickled.outline, "", file.path, 1)):
            limits.require_within(file.path, "keys", count, _MAX_KEYS)
            if value is not None and not isinstance(value, dict):
                if key in self._values:
                    raise DamageError(f"{file.path} has two values that would both be the field {key!r}. Rename one.")
                self._add(key, value, file.path)

    def offset(self, key: str) -> int:
        """Where the value's bytes lie in the file, or NOT_RAW."""
        payload = getattr(self._values[key], "payload", None)
        return payload.offset if isinstance(payload, Extent) else NOT_RAW

    def value(self, key: str) -> np.ndarray:
        value = self._values[key]
        return value if isinstance(value, np.ndarray) else np.asarray(self._pickled.whole(value))

    def _add(self, key: str, value: Any, where: str) -> None:
        if isinstance(value, PickledArray) and value.dtype is not None and value.dtype.kind in "buif":
            limits.require_step_size(where, value.shape, value.dtype.itemsize)
            self._values[key], self.layouts[key] = value, Layout(value.shape, value.dtype.str, value.axes)
        elif (array := self._plain_array(value)) is not None:
            self._values[key], self.layouts[key] = array, Layout(array.shape, array.dtype.str, (*range(array.ndim),))
        else:
            self.unread.append(key)

    def _plain_array(self, value: Any) -> np.ndarray | None:
        """Of a number, a text, or an even list of either."""
        if isinstance(value, Extent | bytes) or (isinstance(value, PickledArray) and value.dtype is None):
            return None
        value = self._pickled.whole(value)
        if _claimed_items(value) > limits.MAX_EPISODE_STEPS:
            return None
        try:
            array = np.asarray(value)
        except ValueError:  # ragged
            return None
        if array.dtype.kind in "UO":
            array = np.array(value, TEXT)
            return array if all(isinstance(item, str) for item in array.flat) else None
        return array if array.dtype.kind in "buif" else None


def frame_or_fault(file: SourceFile) -> Frame | str:
    """A fault is cached for as long as the file stays the same, so a failure that may pass is raised instead."""
    try:
        return Frame(file)
    except DamageError as error:
        return Problem(str(error), file=file.path)


def _walk(values: dict[Any, Any], prefix: str, where: str, depth: int) -> Iterator[tuple[str, Any]]:
    limits.require_depth(where, depth)
    for name, value in values.items():
        if isinstance(name, str | int):
            yield f"{prefix}{name}", value
            if isinstance(value, dict):
                yield from _walk(value, f"{prefix}{name}/", where, depth + 1)


def _claimed_items(value: Any) -> int:
    """Lists that share their rows can stand for far more items than the file holds."""
    return len(value) * _claimed_items(value[0]) if isinstance(value, list | tuple) and value else np.size(value)
