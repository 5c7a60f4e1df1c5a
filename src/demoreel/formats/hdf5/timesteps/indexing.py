"""Visit one field in every step: gather its values if they are small, and otherwise note where they lie."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from demoreel.dataset.field import Field, as_text
from demoreel.errors import DataError
from demoreel.formats.hdf5.h5_files import H5PY_ERRORS
from demoreel.formats.hdf5.low_level import as_name, opened_for_one_pass
from demoreel.formats.hdf5.timesteps.columns import ABSENT, FAULTY, PRESENT, THROUGH_H5PY
from demoreel.formats.hdf5.timesteps.header_templates import Finder
from demoreel.formats.hdf5.timesteps.layout import NO_ADDRESS
from demoreel.formats.hdf5.timesteps.recording import Recording
from demoreel.formats.hdf5.timesteps.stored import Stored
from demoreel.storage.cache_file import Draft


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
    suffix, first_row = b"/" + as_name(key), 0
    for recording in recordings:
        rows, addresses = recording.listing.places(key)
        places = zip((rows + first_row).tolist(), recording.paths[rows].tolist(), addresses.tolist(), strict=True)
        with opened_for_one_pass(recording.file) as file_id:
            finder = Finder(recording.file, file_id)
            for row, path, address in places:
                try:
                    stored = finder.open(path + suffix, address)
                    if stored.shape is None or (field.kind != "text" and stored.is_none()):
                        continue
                    stored.require_fit(field)
                    keep(row, stored, address == NO_ADDRESS and stored.id.fileno != file_id.fileno)
                    status[row] = PRESENT
                except (DataError, *H5PY_ERRORS) as error:
                    fault = str(error) if isinstance(error, DataError) else f"cannot be read by HDF5 ({error})"
                    status[row] = FAULTY + faults.setdefault(fault, len(faults))
        first_row += len(recording.paths)
    return {"causes": list(faults)}, status
