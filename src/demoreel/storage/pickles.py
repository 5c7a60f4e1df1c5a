"""Read pickled .npy and .pkl files without running their code. Arrays and torch tensors both come back as NumPy.

A first pass walks the opcodes, checks every length that they claim, and steps over large payloads. What is left is
unpickled with stand-ins for NumPy's constructors. NumPy's own trust their arguments, and can be made to read bytes as
pointers. The stand-ins only note a shape, a dtype and where the bytes are.
"""

import io
import math
import operator
import pickle
import pickletools
import re
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from demoreel.errors import DamageError, DataError
from demoreel.storage import limits
from demoreel.storage.files import SourceFile
from demoreel.storage.locations import Location

SKIPPED_PAST_BYTES = 1024
_BLOCK = 4096
_LONGEST_HEAD = 9  # an opcode and an 8-byte length
_MAX_LINE_BYTES = 1 << 16

_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_PLAIN_DTYPE = re.compile(r"[biufcSUO][0-9]{1,9}")
_TICKS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}  # nanoseconds in each unit of NumPy's dates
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
_TORCH_DTYPES = {f"torch.uint{8 * size}": np.dtype(f"<u{size}") for size in (2, 4, 8)}  # whose storage has no type
_TORCH_STORAGE = re.compile(r"torch\.(storage\.)?\w+Storage")


# Extension codes reach a global without naming it, so they are left out.
_ARGUMENTS = {ord(op.code): op.arg.n if op.arg else 0 for op in pickletools.opcodes if not op.name.startswith("EXT")}
_STOP, _FRAME, _LONG_BINPUT, _PUT = pickle.STOP + pickle.FRAME + pickle.LONG_BINPUT + pickle.PUT
_TWO_LINES = pickle.GLOBAL + pickle.INST
_RAW_BYTES = pickle.BINBYTES + pickle.BINBYTES8 + pickle.BYTEARRAY8
_PLAIN_SIZES = {
    code: 1 + size for code, size in _ARGUMENTS.items() if size >= 0 and code not in (_STOP, _FRAME, _LONG_BINPUT)
}


class _ByteSource(NamedTuple):
    """Something to read from by offset."""

    where: str
    size: int
    read: Callable[[int, int], bytes | bytearray]


class Extent(NamedTuple):
    """Bytes that were stepped over, and are still only in the file."""

    offset: int
    size: int


def load_pickled(path: str | Location) -> Any:
    """Return what was saved, such as the dict of `np.save(path, a_dict)`. A global off the allow-list is refused."""
    pickled = Pickled(SourceFile.at(path))
    return pickled.whole(pickled.outline)


class Pickled:
    """A pickle whose large payloads have not been read. In `outline`, each array is a `PickledArray`.

    It lies from `start` to `end` in the file, or in a `member` that was unpacked from it. With `with_records`, an
    object of an unknown class is a dict of its attributes. Its class is never imported. `storages` tells where the
    values of tensors lie, by their names in a file of `torch.save`.
    """

    def __init__(
        self,
        file: SourceFile,
        start: int | None = None,
        member: bytes | None = None,
        with_records: bool = False,
        storages: Mapping[str, Extent] | None = None,
    ) -> None:
        file.require_content()
        self._source = _ByteSource(file.path, file.size, file.open().read)
        if member is not None:
            self._source = _ByteSource(file.path, len(member), lambda offset, size: member[offset : offset + size])
        with _blaming_file(file.path):
            start = _pickle_start(self._source) if start is None else start
            outline, self.end = _unpickle(self._source, start, with_records, storages)
        if isinstance(outline, PickledArray) and not outline.shape and isinstance(outline.payload, list):
            (outline,) = outline.payload
        self.outline = outline

    def whole(self, part: Any) -> Any:
        """Return a part of the outline, with its arrays read."""
        with _blaming_file(self._source.where):
            return self._load(part, 0, {})

    def nanoseconds(self, dates: "PickledArray") -> np.ndarray:
        """Read an array that has a `tick`. It is masked where it has no date."""
        with _blaming_file(self._source.where):
            counts = PickledArray().describe(dates.payload, np.dtype("<i8"), dates.shape, "C", dates.axes)
            return np.ma.masked_equal(counts.build(self._source), np.iinfo(np.int64).min) * dates.tick

    def head(self, payload: Any, size: int) -> bytes:
        """Return the first bytes of a payload."""
        payload = Extent(payload.offset, min(size, payload.size)) if isinstance(payload, Extent) else payload[:size]
        with _blaming_file(self._source.where):
            return bytes(_payload_bytes(payload, self._source))

    def _load(self, part: Any, depth: int, done: dict[int, Any]) -> Any:
        if id(part) not in done:  # a few bytes can refer to one value billions of times
            limits.require_depth(self._source.where, depth)
            done[id(part)] = self._rebuild(part, lambda inner: self._load(inner, depth + 1, done))
        return done[id(part)]

    def _rebuild(self, part: Any, whole: Callable[[Any], Any]) -> Any:
        if isinstance(part, Extent):
            return bytes(self._source.read(*part))
        if isinstance(part, PickledArray):
            if part.dtype is not None and part.dtype.hasobject:
                return np.fromiter(map(whole, part.payload), object, len(part.payload)).reshape(part.shape)
            return part.build(self._source)
        if isinstance(part, dict):
            return {whole(key): whole(value) for key, value in part.items()}
        if isinstance(part, list | tuple | set | frozenset):
            return type(part)(map(whole, part))
        if part is None or isinstance(part, str | bytes | bytearray | int | float):
            return part
        raise ValueError("it holds a type or a function where a value belongs")


class _OpcodeScanner:
    """This copies one pickle, with the persistent id `(offset, size)` in place of each large run of raw bytes."""

    def __init__(self, source: _ByteSource, start: int) -> None:
        self._source = source
        self._copy = bytearray()
        self._next = start  # the offset in the source of the byte after the copy's last

    def copy_without_payloads(self) -> tuple[bytearray, int]:
        """Return the copy, and the offset just past the pickle's end. Raises EOFError if it has no end."""
        copy, at = self._copy, 0
        while True:
            if at + _LONGEST_HEAD > len(copy):
                self._extend(at + 1, at + _LONGEST_HEAD)
            if size := _PLAIN_SIZES.get(copy[at]):
                at += size
            elif copy[at] == _STOP:
                return copy[: at + 1], self._offset(at + 1)
            else:
                at = self._step_over(at)

    def _step_over(self, at: int) -> int:
        code = self._copy[at]
        if code not in _ARGUMENTS:
            raise ValueError(f"byte {self._offset(at):,} is no accepted opcode")
        if code == _FRAME:  # optional, and its length would be wrong once a payload is cut out
            self._extend(at + _LONGEST_HEAD)
            del self._copy[at : at + _LONGEST_HEAD]
            return at
        if code == _LONG_BINPUT:
            self._check_memo(int.from_bytes(self._copy[at + 1 : at + 5], "little"), at)
            return at + 5
        if _ARGUMENTS[code] in _LENGTH_BYTES:
            return self._step_over_payload(at, at + 1 + _LENGTH_BYTES[_ARGUMENTS[code]])
        end = self._line_end(self._line_end(at) if code in _TWO_LINES else at)
        if code == _PUT:
            self._check_memo(int(self._copy[at + 1 : end]), at)
        return end

    def _step_over_payload(self, at: int, start: int) -> int:
        size, offset = int.from_bytes(self._copy[at + 1 : start], "little"), self._offset(start)
        if offset + size > self._source.size:
            raise EOFError
        if size <= SKIPPED_PAST_BYTES or self._copy[at] not in _RAW_BYTES:
            limits.require_within(self._source.where, "bytes in one value", size, limits.MAX_RECORD_BYTES)
            return start + size
        numbers = b"".join(pickle.LONG1 + struct.pack("<Bq", 8, number) for number in (offset, size))
        self._copy[at : start + size] = reference = numbers + pickle.TUPLE2 + pickle.BINPERSID
        self._next = max(self._next, offset + size)
        return at + len(reference)

    def _line_end(self, at: int) -> int:
        while (end := self._copy.find(b"\n", at)) < 0:
            limits.require_within(self._source.where, "bytes in one line", len(self._copy) - at, _MAX_LINE_BYTES)
            self._extend(len(self._copy) + 1)
        return end + 1

    def _check_memo(self, index: int, at: int) -> None:
        """The unpickler allocates a table as long as the highest index, and a real one is below the opcode count."""
        limits.require_within(self._source.where, "earlier values", index, at)

    def _offset(self, at: int) -> int:
        return self._next - (len(self._copy) - at)

    def _extend(self, needed: int, wanted: int = 0) -> None:
        if (lacking := max(needed, wanted) - len(self._copy)) > 0:
            size = min(lacking + _BLOCK, self._source.size - self._next)
            if size > 0:
                self._copy += self._source.read(self._next, size)
                self._next += size
        if len(self._copy) < needed:
            raise EOFError


def _payload_bytes(payload: Any, source: _ByteSource) -> bytes | bytearray:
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
        self._is_date, self.tick = code == "M8", 0

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if self._is_date and state[1] == "<":
            unit, count = state[-1][1][:2]
            self.tick = _TICKS.get(unit.decode() if isinstance(unit, bytes) else unit, 0) * operator.index(count)
        if self.dtype is not None:
            self.dtype = self.dtype.newbyteorder(state[1])


class PickledArray:
    """An array or a NumPy scalar, not yet made. `dtype` is None for records, dates and other unread kinds."""

    shape: tuple[int, ...] = ()
    dtype: np.dtype | None = None
    payload: Any = None  # bytes, an Extent, or the list of an object array's items
    axes: tuple[int, ...] = ()  # the bytes hold `shape` in C order; the array is its transpose by these axes
    is_scalar = False
    tick = 0  # of dates: the nanoseconds in their unit

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, payload = state[-4:]
        self.describe(payload, dtype, shape, "F" if fortran and dtype.dtype != "O" else "C")

    def describe(
        self, payload: Any, dtype: _PickledDtype | np.dtype, shape: tuple[int, ...], order: str, axes: Any = None
    ) -> "PickledArray":
        self.payload, self.shape = payload, tuple(map(operator.index, shape))
        self.dtype = dtype.dtype if isinstance(dtype, _PickledDtype) else dtype
        self.tick = dtype.tick if isinstance(dtype, _PickledDtype) else 0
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

    def build(self, source: _ByteSource) -> Any:
        """Build an array of any dtype but object, in C order and this machine's byte order."""
        if self.dtype is None:
            raise ValueError("an array holds neither numbers nor text")
        if not self.dtype.itemsize:  # the empty string
            return self.dtype.type()
        stored = np.frombuffer(_payload_bytes(self.payload, source), self.dtype).reshape(self.shape)
        array = stored.transpose(self.axes).astype(self.dtype.newbyteorder("="), order="C")
        limits.require_characters(stored)
        return array[()] if self.is_scalar else array


def _scalar(dtype: _PickledDtype, payload: Any) -> PickledArray:
    scalar = PickledArray().describe(payload, dtype, (), "C")
    scalar.is_scalar = True
    return scalar


def _not_called(*_arguments: object) -> None:
    raise ValueError("it calls numpy.ndarray, which NumPy's own pickles only name")


def _is_value(argument: Any) -> bool:
    return isinstance(argument, dict) or not (callable(argument) or argument in (None, ()))


class _Record(dict[Any, Any]):
    """Stands in for any unknown class or function. It keeps the attributes, and the arguments by their positions."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> "_Record":
        record = super().__new__(cls)
        given = {str(place): one for place, one in enumerate(arguments) if _is_value(one)}
        dict.update(record, given | keywords)
        return record

    def __init__(self, *_arguments: Any, **_keywords: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        is_pair = isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict)  # with `__slots__`
        for part in state if is_pair else [state]:
            self.update(part if isinstance(part, dict) else {} if part is None else {"state": part})

    def __call__(self, *arguments: Any) -> "_Record":
        """Stand in for a method that the pickle has looked up, as that of a time zone does."""
        return _Record(*arguments)

    def append(self, item: Any) -> None:
        self.setdefault("items", []).append(item)


class _Unpickler(pickle.Unpickler):
    def __init__(
        self, stripped: bytearray, source: _ByteSource, with_records: bool, storages: Mapping[str, Extent] | None
    ) -> None:
        super().__init__(io.BufferedReader(io.BytesIO(stripped)), encoding="latin1")
        self._source, self._with_records, self._storages = source, with_records, storages

    def find_class(self, module: str, name: str) -> Any:
        known = f"{module}.{name}"
        as_in_numpy_1 = re.sub(r"^numpy\._core\.", "numpy.core.", known)
        if known in _TORCH_STORAGES or known in _TORCH_DTYPES or _TORCH_STORAGE.fullmatch(known):
            return known
        if self._storages is not None and known == "collections.OrderedDict":  # a model's weights have attributes
            return type("Record", (_Record,), {})
        # A new object each time, since a pickle can set the attributes of whatever it is handed.
        if known in _NEEDS_SOURCE:
            return partial(_NEEDS_SOURCE[known], self._source)
        if as_in_numpy_1 in _CONSTRUCTORS:
            return partial(_CONSTRUCTORS[as_in_numpy_1])
        if self._with_records:
            return type("Record", (_Record,), {})
        raise DamageError(
            f"{self._source.where} is a pickle that names {known!r}. It is refused, because loading that could run "
            "code. Save only dicts, lists, numbers, text and NumPy arrays."
        )

    def persistent_load(self, reference: Any) -> Any:
        if reference[0] == "storage":
            return reference[1] if self._storages is None else (reference[1], self._storages[reference[2]])
        extent = Extent(*reference)
        if not 0 <= extent.offset <= extent.offset + extent.size <= self._source.size:
            raise EOFError
        return extent


def _unpickle(
    source: _ByteSource, start: int, with_records: bool = False, storages: Mapping[str, Extent] | None = None
) -> tuple[Any, int]:
    stripped, end = _OpcodeScanner(source, start).copy_without_payloads()
    return _Unpickler(stripped, source, with_records, storages).load(), end


def _pickle_start(source: _ByteSource) -> int:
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
def _blaming_file(where: str) -> Iterator[None]:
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
    """Rebuild bytes, which protocol 2 stores as Latin-1 text."""
    if encoding != "latin1":
        raise ValueError(f"it asks for the encoding {encoding!r}")
    return text.encode("latin1")


def _torch_storage(outer: _ByteSource, payload: Any) -> tuple[str, bytes]:
    """Return a storage's type and values. It is five pickles, of which the fourth is the type, a count and values."""
    data = _payload_bytes(payload, outer)
    source = _ByteSource(outer.where, len(data), lambda offset, size: data[offset : offset + size])
    parts, end = [], 0
    for _ in range(5):
        part, end = _unpickle(source, end)
        parts.append(part)
    return parts[3], bytes(data[end + 8 :])


def _torch_tensor(
    source: _ByteSource, storage: tuple[Any, bytes | Extent], first: int, shape: Any, steps: Any, *rest: object
) -> PickledArray:
    """`rest` may name the dtype, and say that the tensor is the negative of what is stored."""
    kind, payload = storage
    named = (_TORCH_DTYPES.get(one) for one in rest if isinstance(one, str))
    if (dtype := next(named, _TORCH_STORAGES.get(kind))) is None:  # NumPy lacks it, as it does bfloat16
        return _unread_tensor()
    is_negated = any(isinstance(one, dict) and one.get("neg") for one in rest)
    shape, strides = tuple(map(int, shape)), [int(step) * dtype.itemsize for step in steps]
    if isinstance(payload, Extent):
        axes = sorted(range(len(shape)), key=lambda axis: -strides[axis])  # in which a permuted tensor is stored
        stored, start = [shape[axis] for axis in axes], int(first) * dtype.itemsize
        size, packed = math.prod(shape) * dtype.itemsize, (math.prod(stored[at + 1 :]) for at in range(len(axes)))
        is_packed = all(shape[a] == 1 or strides[a] == n * dtype.itemsize for a, n in zip(axes, packed, strict=True))
        if is_packed and not is_negated and 0 <= start <= payload.size - size:
            extent = Extent(payload.offset + start, size)
            return PickledArray().describe(extent, dtype, tuple(stored), "C", map(axes.index, range(len(axes))))
        payload = bytes(source.read(*payload))
    limits.require_step_size(source.where, shape, dtype.itemsize)
    if not payload and all(shape):
        raise EOFError
    # Given a buffer that is not empty, this constructor checks that every element lies inside it.
    values = np.ndarray(shape, dtype, bytes(memoryview(payload)), int(first) * dtype.itemsize, strides)
    return PickledArray().describe((-values if is_negated else values).tobytes(), dtype, shape, "C")


def _unread_tensor(*_arguments: object) -> PickledArray:
    return PickledArray().describe(b"", _PickledDtype(""), (0,), "C")


_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "numpy.ndarray": _not_called,
    "numpy.dtype": _PickledDtype,
    "numpy.core.multiarray._reconstruct": lambda *_arguments: PickledArray(),
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": lambda *arguments: PickledArray().describe(*arguments),
    "collections.OrderedDict": dict,
    "torch._utils._rebuild_parameter": lambda tensor, *_rest: tensor,
    "torch._utils._rebuild_qtensor": _unread_tensor,
    "torch._utils._rebuild_sparse_tensor": _unread_tensor,
    "_codecs.encode": _latin1_bytes,
    "__builtin__.bytes": lambda: b"",
}
_NEEDS_SOURCE: dict[str, Callable[..., Any]] = {
    "torch.storage._load_from_bytes": _torch_storage,
    "torch._utils._rebuild_tensor_v2": _torch_tensor,
    "torch._utils._rebuild_tensor_v3": _torch_tensor,
}
