"""Read the thousands of like datasets of one field without asking HDF5 to open each.

A dataset's header gives its type, its shape and the address of its bytes. So once HDF5 has opened one, any other
whose header is the same byte for byte, but for that address, is its twin. All else is left to HDF5.

One step's value of one field, as it is stored.
"""

import math
import struct
from typing import Any

import numpy as np
from h5py import h5d, h5s, h5t

from demoreel.dataset.field import TEXT, Field, as_text
from demoreel.errors import DamageError
from demoreel.formats.hdf5.timesteps.index import NO_ADDRESS, without_leading_ones
from demoreel.storage import limits
from demoreel.storage.files import SourceFile

_NONE = "None"
_MOST_MODELS = 16
_LONGEST_HEADER = 512
_ADDRESS_BYTES = 8
# Version 1 is what h5py writes by default. Later headers end in a checksum, so no two are alike.
_HEADER_START = struct.Struct("<B7xI4x")  # version, and the size of the rest
# A text of variable length is a reference into a heap, which the texts of neighbouring steps share.
_TEXT_REFERENCE = struct.Struct("<IQI")  # its length, the heap's address, its number there
_HEAP_START = struct.Struct("<5s3xQ")  # signature and version, and the heap's size
_HEAP_ITEM = struct.Struct("<H6xQ")  # number and size, before bytes that are padded to a multiple of 8


class Stored:
    """Opens one dataset after another. Steps mostly share a type, so what was learnt of the last one is kept."""

    def __init__(self) -> None:
        self._type: Any = None

    def open(self, group: Any, path: bytes) -> "Stored":
        self.id = h5d.open(group, path)
        self.shape: tuple[int, ...] | None = self.id.shape
        stored_type = self.id.get_type()
        if self._type is None or not stored_type.equal(self._type):
            dtype = stored_type.dtype
            self._read_dtype, self._memory_type = dtype, h5t.py_create(dtype)
            self._type, self._is_text = stored_type, isinstance(stored_type, h5t.TypeStringID)
            self._is_plain = dtype.isnative and stored_type.equal(h5t.py_create(dtype, logical=True))
            self.dtype: np.dtype = TEXT if self._is_text else np.dtype(dtype.str).newbyteorder("=")
            self.is_readable = self._is_text or dtype.kind in "buifc"
        return self

    def is_none(self) -> bool:
        """The recorder writes the text "None", or a dataset with no extent, where it has no value."""
        return self.shape is None or (self._is_text and self.shape in ((), (1,)) and self._text() == _NONE)

    def require_fit(self, field: Field) -> None:
        fits = self.shape == field.shape or without_leading_ones(self.shape or ()) == without_leading_ones(field.shape)
        if not (fits and self.is_readable and self._is_text == (field.kind == "text")):
            raise DamageError(f"holds {_described(self.dtype, self.shape)}, and {_unlike(field)}", "changing-field")
        if not self.id.get_storage_size() and field.nbytes:
            if self.id.get_create_plist().get_layout() == h5d.VIRTUAL:  # HDF5 fills in for sources that are missing
                raise DamageError("is a virtual dataset, which is not read in this layout", "unsupported")
            raise DamageError("was created but never written", "missing-rows")

    def offset(self, field: Field) -> int | None:
        """Where the bytes lie, if they are the field's values just as they are."""
        is_whole = self._is_plain and self.dtype == field.dtype and self.id.get_storage_size() == field.nbytes
        return self.id.get_offset() if is_whole and not self.id.get_create_plist().get_external_count() else None

    def values(self, field: Field) -> np.ndarray:
        """In the field's shape and dtype, which must hold them exactly. Call `require_fit` first."""
        values = self._read().reshape(field.shape)
        if self._is_text or values.dtype == field.dtype:
            return values
        with np.errstate(all="ignore"):
            cast = values.astype(field.dtype)
            if (
                not np.array_equal(cast.astype(values.dtype), values, equal_nan=True)
                or ((cast < 0) != (values < 0)).any()
            ):
                raise DamageError(f"holds {self.dtype} values that would change if converted, and {_unlike(field)}")
        return cast

    def _read(self) -> np.ndarray:
        shape = self.shape or ()
        limits.require_within("it", "bytes", math.prod(shape) * self._read_dtype.itemsize, limits.MAX_STEP_BYTES)
        if self.id.get_create_plist().get_external_count():  # HDF5 would look on this machine, wherever the file is
            raise DamageError("has external storage, which is not read", "unsupported")
        values = np.zeros(shape, self._read_dtype)
        if values.size:
            self.id.read(h5s.ALL, h5s.ALL, values, self._memory_type)
        return values

    def _text(self) -> str:
        return as_text(self._read().item())


def _described(dtype: np.dtype, shape: tuple[int, ...] | None) -> str:
    return f"{'text' if dtype == TEXT else dtype} {shape}"


def _unlike(field: Field) -> str:
    return f"the field is {_described(field.dtype, field.shape)}"


class Finder:
    """Opens one file's datasets. What `open` returns holds until the next call."""

    def __init__(self, file: SourceFile, file_id: Any) -> None:
        self._file, self._file_id = file, file_id
        self._bytes, self._stored = file.open(), Stored()
        self._twins: list[_Twin] = []
        creation = file_id.get_create_plist()
        addresses_are_offsets = not creation.get_userblock() and creation.get_sizes() == (_ADDRESS_BYTES,) * 2
        self._models_left = _MOST_MODELS if addresses_are_offsets else 0

    def open(self, path: bytes, address: int) -> Stored:
        if NO_ADDRESS < address < self._file.size and (self._twins or self._models_left):
            header = self._bytes.read(address, min(_LONGEST_HEADER, self._file.size - address))
            for twin in self._twins:
                if twin.move_to(header):
                    return twin
            if self._models_left:
                self._models_left -= 1
                model = _Twin(self._file)
                if model.learn(self._file_id, path, header):
                    self._twins.append(model)
        return self._stored.open(self._file_id, path)


class _Twin(Stored):
    """Keeps its model open, and reads the bytes of whichever twin it was last moved to."""

    def __init__(self, file: SourceFile) -> None:
        super().__init__()
        self._bytes, self._file_size = file.open(), file.size
        self._heap_address = NO_ADDRESS
        self._heap: dict[int, bytes] = {}

    def learn(self, file_id: Any, path: bytes, header: bytearray) -> bool:
        """Whether this dataset can be a model."""
        self.open(file_id, path)
        version, size = _HEADER_START.unpack_from(header)
        size += _HEADER_START.size
        offset, self._size = self.id.get_offset(), self.id.get_storage_size()
        is_one_text = self._is_text and self._type.is_variable_str() and self._size == _TEXT_REFERENCE.size
        is_numbers = self.is_readable and not self._is_text and self._is_plain
        if version != 1 or size > len(header) or offset is None or not (is_one_text or is_numbers):
            return False
        self._before, *rest = header[:size].split(offset.to_bytes(_ADDRESS_BYTES, "little"))
        self._after = rest[-1] if rest else b""
        return len(rest) == 1 and self._size > 0 and not self.id.get_create_plist().get_external_count()

    def move_to(self, header: bytearray) -> bool:
        """Whether this is the header of a twin whose value is there to read."""
        start = len(self._before)
        if not (header.startswith(self._before) and header.startswith(self._after, start + _ADDRESS_BYTES)):
            return False
        self._offset = int.from_bytes(header[start : start + _ADDRESS_BYTES], "little")
        return self._offset + self._size <= self._file_size and (not self._is_text or self._find_text())

    def offset(self, field: Field) -> int | None:
        return self._offset if self.dtype == field.dtype and self._size == field.nbytes else None

    def _read(self) -> np.ndarray:
        if self._is_text:
            return np.full(self.shape or (), self._found_text, object)
        limits.require_within("it", "bytes", self._size, limits.MAX_STEP_BYTES)
        return np.frombuffer(self._bytes.read(self._offset, self._size), self.dtype).reshape(self.shape or ())

    def _find_text(self) -> bool:
        length, address, number = _TEXT_REFERENCE.unpack(self._bytes.read(self._offset, self._size))
        if address != self._heap_address:
            try:
                self._heap_address, self._heap = address, self._read_heap(address)
            except DamageError:  # HDF5 will say what is wrong with it
                return False
        self._found_text = text = self._heap.get(number)
        return text is not None and len(text) == length and b"\0" not in text

    def _read_heap(self, address: int) -> dict[int, bytes]:
        signature, size = _HEAP_START.unpack(self._bytes.read(address, _HEAP_START.size))
        if signature != b"GCOL\x01" or size > limits.MAX_METADATA_BYTES:
            return {}
        heap, at, items = bytes(self._bytes.read(address, size)), _HEAP_START.size, {}
        while (start := at + _HEAP_ITEM.size) <= size:
            number, length = _HEAP_ITEM.unpack_from(heap, at)
            if not number:  # the free space
                break
            items[number], at = heap[start : start + length], start + (length + 7) // 8 * 8
        return items
