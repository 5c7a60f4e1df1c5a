"""Read pickled .npy and .pkl files without running their code. Arrays and torch tensors both come back as NumPy."""

import io
import pickle
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from demoreel.errors import DamageError, DataError
from demoreel.storage import limits
from demoreel.storage.files import SourceFile
from demoreel.storage.locations import Location
from demoreel.storage.pickle_stream import Bytes, Skimmer
from demoreel.storage.pickled_arrays import NUMPY_CONSTRUCTORS, Extent, PickledArray, payload_bytes

_NPY_MAGIC = b"\x93NUMPY"
_NPY_HEAD_BYTES = 128
_HOLDS_OBJECTS = re.compile(rb"'descr': *'\|?O[48]?'")
_TORCH_STORAGES = {
    f"torch.{name}Storage": np.dtype(code)
    for name, code in [
        *[("Double", "<f8"), ("Float", "<f4"), ("Half", "<f2"), ("Bool", "?"), ("Byte", "u1")],
        *[("Long", "<i8"), ("Int", "<i4"), ("Short", "<i2"), ("Char", "i1")],
    ]
}


def load_pickled(path: str | Location) -> Any:
    """What was saved: for `np.save(path, a_dict)`, the dict. Any global off the allow-list is refused by name."""
    pickled = Pickled(SourceFile.at(path))
    return pickled.whole(pickled.outline)


class Pickled:
    """A pickle whose large payloads have not been read. In `outline`, each array is a `PickledArray`."""

    def __init__(self, file: SourceFile) -> None:
        file.require_content()
        self._source = Bytes(file.path, file.size, file.open().read)
        with _naming_damage(file.path):
            outline, _ = _unpickle(self._source, _pickle_start(self._source))
        if isinstance(outline, PickledArray) and not outline.shape and isinstance(outline.payload, list):
            (outline,) = outline.payload
        self.outline = outline

    def whole(self, part: Any) -> Any:
        """A part of the outline, with its arrays read."""
        with _naming_damage(self._source.where):
            return self._whole(part, 0, {})

    def _whole(self, part: Any, depth: int, done: dict[int, Any]) -> Any:
        if id(part) not in done:  # a few bytes can refer to one value billions of times
            limits.require_depth(self._source.where, depth)
            done[id(part)] = self._rebuilt(part, lambda inner: self._whole(inner, depth + 1, done))
        return done[id(part)]

    def _rebuilt(self, part: Any, whole: Callable[[Any], Any]) -> Any:
        if isinstance(part, Extent):
            return bytes(self._source.read(*part))
        if isinstance(part, PickledArray):
            if part.dtype is not None and part.dtype.hasobject:
                return np.fromiter(map(whole, part.payload), object, len(part.payload)).reshape(part.shape)
            return part.made(self._source)
        if isinstance(part, dict):
            return {whole(key): whole(value) for key, value in part.items()}
        if isinstance(part, list | tuple | set | frozenset):
            return type(part)(map(whole, part))
        if part is None or isinstance(part, str | bytes | bytearray | int | float):
            return part
        raise ValueError("it holds a type or a function where a value belongs")


class _Unpickler(pickle.Unpickler):
    def __init__(self, skimmed: bytearray, source: Bytes) -> None:
        super().__init__(io.BufferedReader(io.BytesIO(skimmed)), encoding="latin1")
        self._source = source

    def find_class(self, module: str, name: str) -> Any:
        known = f"{module}.{name}"
        if known in _TORCH_STORAGES:
            return known
        # A new object each time, since a pickle can set the attributes of whatever it is handed.
        if known in _NEEDS_SOURCE:
            return partial(_NEEDS_SOURCE[known], self._source)
        if known in _CONSTRUCTORS:
            return partial(_CONSTRUCTORS[known])
        raise DamageError(
            f"{self._source.where} is a pickle that names {known!r}. It is refused, because loading that could run "
            "code. Save only dicts, lists, numbers, text and NumPy arrays."
        )

    def persistent_load(self, reference: Any) -> Any:
        if reference[0] == "storage":
            return reference[1]
        extent = Extent(*reference)
        if not 0 <= extent.offset <= extent.offset + extent.size <= self._source.size:
            raise EOFError
        return extent


def _unpickle(source: Bytes, start: int) -> tuple[Any, int]:
    skimmed, end = Skimmer(source, start).skim()
    return _Unpickler(skimmed, source).load(), end


def _pickle_start(source: Bytes) -> int:
    head = source.read(0, min(source.size, _NPY_HEAD_BYTES))
    if not head.startswith(_NPY_MAGIC):
        return 0
    length_end = 10 if head[6:7] == b"\x01" else 12
    start = length_end + int.from_bytes(head[8:length_end], "little")
    if start >= source.size:
        raise EOFError
    if not _HOLDS_OBJECTS.search(head):
        raise DamageError(f"{source.where} holds a plain array, where a pickled dict belongs.")
    return start


@contextmanager
def _naming_damage(where: str) -> Iterator[None]:
    try:
        yield
    except (DataError, MemoryError):
        raise
    except EOFError:
        raise DamageError(f"{where} is cut off: its pickle has no end. Copy it again.", "cut-off-file") from None
    except Exception as error:  # a damaged pickle can raise nearly any type
        raise DamageError(
            f"{where} is not a readable pickle ({error}). It may be corrupt: copy it again.", "corrupt-file"
        ) from error


def _latin1_bytes(text: str, encoding: str) -> bytes:
    """How protocol 2 stores bytes."""
    if encoding != "latin1":
        raise ValueError(f"it asks for the encoding {encoding!r}")
    return text.encode("latin1")


def _torch_storage(outer: Bytes, payload: Any) -> tuple[str, bytes]:
    """Its type and values, from five pickles (magic number, version, platform, type, keys), a count and the rest."""
    data = payload_bytes(payload, outer)
    source = Bytes(outer.where, len(data), lambda offset, size: data[offset : offset + size])
    parts, end = [], 0
    for _ in range(5):
        part, end = _unpickle(source, end)
        parts.append(part)
    return parts[3], bytes(data[end + 8 :])


def _torch_tensor(
    source: Bytes, storage: tuple[str, bytes], first: int, shape: Any, steps: Any, *_rest: object
) -> PickledArray:
    dtype = _TORCH_STORAGES[storage[0]]
    shape, strides = tuple(map(int, shape)), [int(step) * dtype.itemsize for step in steps]
    limits.require_step_size(source.where, shape, dtype.itemsize)
    if not storage[1] and all(shape):
        raise EOFError
    # Given a buffer that is not empty, this constructor checks that every element lies inside it.
    values = np.ndarray(shape, dtype, bytes(memoryview(storage[1])), int(first) * dtype.itemsize, strides)
    return PickledArray().describe(values.tobytes(), dtype, shape, "C")


_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    **NUMPY_CONSTRUCTORS,
    "collections.OrderedDict": dict,
    "_codecs.encode": _latin1_bytes,
    "__builtin__.bytes": lambda: b"",
}
_NEEDS_SOURCE: dict[str, Callable[..., Any]] = {
    "torch.storage._load_from_bytes": _torch_storage,
    "torch._utils._rebuild_tensor_v2": _torch_tensor,
}
