"""One step's value of one field, as it is stored."""

import math
from typing import Any

import numpy as np
from h5py import h5d, h5s, h5t

from demoreel.dataset.field import TEXT, Field, as_text
from demoreel.errors import DataError, Problem
from demoreel.formats.hdf5.timesteps.forms import without_leading_ones
from demoreel.storage import limits

_NONE = "None"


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
            raise DataError(
                Problem(f"holds {_described(self.dtype, self.shape)}, and {_unlike(field)}", "changing-field")
            )
        if not self.id.get_storage_size() and field.nbytes:
            if self.id.get_create_plist().get_layout() == h5d.VIRTUAL:  # HDF5 fills in for sources that are missing
                raise DataError(Problem("is a virtual dataset, which is not read in this layout", "unsupported"))
            raise DataError(Problem("was created but never written", "missing-rows"))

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
                raise DataError(f"holds {self.dtype} values that would change if converted, and {_unlike(field)}")
        return cast

    def _read(self) -> np.ndarray:
        shape = self.shape or ()
        limits.require_within("it", "bytes", math.prod(shape) * self._read_dtype.itemsize, limits.MAX_STEP_BYTES)
        if self.id.get_create_plist().get_external_count():  # HDF5 would look on this machine, wherever the file is
            raise DataError(Problem("has external storage, which is not read", "unsupported"))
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
