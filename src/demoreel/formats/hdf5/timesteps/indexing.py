"""Visit one field in every step: gather its values if they are small, and otherwise note where they lie."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from demoreel.dataset.field import Field
from demoreel.dataset.small_columns import as_text
from demoreel.errors import DataError
from demoreel.formats.hdf5.h5_files import H5PY_ERRORS
from demoreel.formats.hdf5.timesteps.columns import ABSENT, FAULTY, PRESENT, THROUGH_H5PY
from demoreel.formats.hdf5.timesteps.layout import as_name, file_of, opened_for_one_pass
from demoreel.formats.hdf5.timesteps.recording import Recording
from demoreel.formats.hdf5.timesteps.stored import Stored
from demoreel.storage.cache import also_depend_on
from demoreel.storage.cache_file import Draft
from demoreel.storage.files import SourceFile


def gather_values(recordings: Sequence[Recording], key: str, field: Field) -> Draft:
    shape = (_row_count(recordings), *field.shape)
    is_text = field.kind == "text"
    values = np.zeros(shape, np.int32 if is_text else field.dtype)
    codes: dict[str, int] = {}

    def keep(row: int, stored: Stored, is_linked: bool) -> None:
        found = stored.values(field)
        if is_text:
            values.reshape(len(values), -1)[row] = [codes.setdefault(as_text(text), len(codes)) for text in found.flat]
        else:
            values[row] = found

    meta, status = _visit(recordings, key, field, keep)
    if values.dtype.kind in "fc" and values.size:
        status[(status == PRESENT) & np.isnan(values).reshape(len(values), -1).all(axis=1)] = ABSENT
        values[status == ABSENT] = np.nan
    return Draft({**meta, "words": list(codes)}, {"values": values, "status": status})


def locate_frames(recordings: Sequence[Recording], key: str, field: Field) -> Draft:
    offsets = np.full(_row_count(recordings), THROUGH_H5PY, np.int64)

    def keep(row: int, stored: Stored, is_linked: bool) -> None:
        if not is_linked and (offset := stored.offset(field)) is not None:
            offsets[row] = offset

    meta, status = _visit(recordings, key, field, keep)
    return Draft(meta, {"offsets": offsets, "status": status})


def _row_count(recordings: Sequence[Recording]) -> int:
    return sum(len(recording.paths) for recording in recordings)


def _visit(
    recordings: Sequence[Recording], key: str, field: Field, keep: Callable[[int, Stored, bool], None]
) -> tuple[dict[str, Any], np.ndarray]:
    """Call `keep` for each row whose value fits the field. Returns the distinct faults, and each row's status."""
    status = np.full(_row_count(recordings), ABSENT, np.int32)
    faults: dict[str, int] = {}
    linked: set[SourceFile] = set()
    suffix, first_row = b"/" + as_name(key), 0
    for recording in recordings:
        rows = recording.rows_to_read(key)
        with opened_for_one_pass(recording.file) as file_id:
            stored, file_number = Stored(), file_id.fileno
            for row, path in zip((rows + first_row).tolist(), recording.paths[rows].tolist(), strict=True):
                try:
                    stored.open(file_id, path + suffix)
                    if is_linked := stored.id.fileno != file_number:
                        linked.add(file_of(stored.id))
                    if stored.shape is None or (field.kind != "text" and stored.is_none()):
                        continue
                    stored.require_fit(field)
                    keep(row, stored, is_linked)
                    status[row] = PRESENT
                except (DataError, *H5PY_ERRORS) as error:
                    fault = str(error) if isinstance(error, DataError) else f"cannot be read by HDF5 ({error})"
                    status[row] = FAULTY + faults.setdefault(fault, len(faults))
        first_row += len(recording.paths)
    meta: dict[str, Any] = {"causes": list(faults)}
    also_depend_on(meta, linked)
    return meta, status
