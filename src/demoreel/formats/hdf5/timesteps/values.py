"""Read the value that one step has of one field. Each such value is an HDF5 dataset of its own.

HDF5 opens only a few of a field's thousands of datasets. The others are read by matching their headers to those.
"""

import math
from typing import Any

import numpy as np
from h5py import h5d, h5s, h5t

from demoreel.dataset.field import TEXT, Field, as_text
from demoreel.errors import DamageError
from demoreel.formats.hdf5.headers import Headers, Pattern, addresses_are_offsets
from demoreel.formats.hdf5.timesteps.index import NO_ADDRESS, without_leading_ones
from demoreel.storage import limits
from demoreel.storage.files import SourceFile

_NONE = "None"
_MOST_PATTERNS = 16


class StoredValue:
    """Opens one dataset after another. Steps mostly share a type, so what was learnt of the last one is kept."""

    def __init__(self) -> None:
        self._type: Any = None

    def open(self, group: Any, path: bytes) -> "StoredValue":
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
        """Whether the step has no value, for which the recorder writes the text "None" or a dataset with no extent."""
        return self.shape is None or (self._is_text and self.shape in ((), (1,)) and self._text() == _NONE)

    def require_fit(self, field: Field) -> None:
        fits = self.shape == field.shape or without_leading_ones(self.shape or ()) == without_leading_ones(field.shape)
        if not (fits and self.is_readable and self._is_text == (field.kind == "text")):
            raise DamageError(f"holds {_describe(self.dtype, self.shape)}, and {_unlike(field)}", "changing-field")
        if not self.id.get_storage_size() and field.nbytes:
            if self.id.get_create_plist().get_layout() == h5d.VIRTUAL:  # HDF5 fills in for sources that are missing
                raise DamageError("is a virtual dataset, which is not read in this layout", "unsupported")
            raise DamageError("was created but never written", "missing-rows")

    def offset(self, field: Field) -> int | None:
        """Return where the bytes lie, if they are the field's values just as they are."""
        is_whole = self._is_plain and self.dtype == field.dtype and self.id.get_storage_size() == field.nbytes
        return self.id.get_offset() if is_whole and not self.id.get_create_plist().get_external_count() else None

    def values(self, field: Field) -> np.ndarray:
        """Read the value in the field's shape and dtype, which must hold it exactly. Call `require_fit` first."""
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


class ValueOpener:
    """Opens the datasets of one file. What `open` returns holds until the next call."""

    def __init__(self, file: SourceFile, file_id: Any) -> None:
        self._file, self._file_id = file, file_id
        self._headers, self._stored = Headers(file), StoredValue()
        self._matchers: list[_MatchedValue] = []
        self._tries_left = _MOST_PATTERNS if addresses_are_offsets(file_id) else 0

    def open(self, path: bytes, address: int) -> StoredValue:
        if NO_ADDRESS < address < self._file.size and (self._matchers or self._tries_left):
            header = self._headers.read(address)
            for matcher in self._matchers:
                if matcher.move_to(header):
                    return matcher
            if self._tries_left:
                self._tries_left -= 1
                if pattern := self._headers.fixed_pattern(address, header):
                    matcher = _MatchedValue(self._file, self._headers, pattern)
                    if matcher.learn(self._file_id, path, header):
                        self._matchers.append(matcher)
        return self._stored.open(self._file_id, path)


class _MatchedValue(StoredValue):
    """Keeps the dataset of a pattern open, and reads the bytes of whichever like dataset it was last moved to."""

    def __init__(self, file: SourceFile, headers: Headers, pattern: Pattern) -> None:
        super().__init__()
        self._bytes, self._file_size = file.open(), file.size
        self._headers, self._pattern = headers, pattern

    def learn(self, file_id: Any, path: bytes, header: bytearray) -> bool:
        """Open the pattern's own dataset. Returns whether it is plain, and HDF5 agrees on where its bytes lie."""
        self.open(file_id, path)
        self._size = self.id.get_storage_size()
        is_one_text = self._is_text and self._type.is_variable_str() and math.prod(self.shape or ()) == 1
        is_plain = is_one_text or (self.is_readable and not self._is_text and self._is_plain)
        return is_plain and self._size > 0 and self._pattern.match_address(header) == self.id.get_offset()

    def move_to(self, header: bytearray) -> bool:
        """Go on to the dataset with this header. Returns whether it matches, and its value is there to read."""
        offset = self._pattern.match_address(header)
        if offset is None or offset + self._size > self._file_size:
            return False
        self._offset = offset
        self._found_text = self._headers.text(offset, self._size) if self._is_text else b""
        return self._found_text is not None

    def offset(self, field: Field) -> int | None:
        return self._offset if self.dtype == field.dtype and self._size == field.nbytes else None

    def _read(self) -> np.ndarray:
        if self._is_text:
            return np.full(self.shape or (), self._found_text, object)
        limits.require_within("it", "bytes", self._size, limits.MAX_STEP_BYTES)
        return np.frombuffer(self._bytes.read(self._offset, self._size), self.dtype).reshape(self.shape or ())


def _describe(dtype: np.dtype, shape: tuple[int, ...] | None) -> str:
    return f"{'text' if dtype == TEXT else dtype} {shape}"


def _unlike(field: Field) -> str:
    return f"the field is {_describe(field.dtype, field.shape)}"
