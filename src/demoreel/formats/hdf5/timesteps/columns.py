"""Columns over steps that each have a dataset of their own. A field is indexed when it is first read."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from demoreel.dataset.column import Column, starts_of
from demoreel.dataset.derived_columns import channels_last
from demoreel.dataset.field import Field, as_text
from demoreel.dataset.marked_columns import MarkedColumn
from demoreel.dataset.small_columns import is_small
from demoreel.errors import DataError, Problem, facts_of
from demoreel.formats.conventions import is_channels_first
from demoreel.formats.hdf5.h5_files import opened, opened_apart
from demoreel.formats.hdf5.low_level import as_name
from demoreel.formats.hdf5.timesteps.recording import Recording
from demoreel.runtime.threads import Once
from demoreel.storage.cache import Cache
from demoreel.storage.cache_file import Draft, Entry
from demoreel.storage.scattered import read_scattered

# A row's status. From FAULTY up it numbers the causes that the index lists.
PRESENT, ABSENT, FAULTY = 0, 1, 2
THROUGH_H5PY = -1  # in place of an offset: the value is compressed, converted, or in another file


def column_for(
    key: str, field: Field, starts: np.ndarray, recordings: Sequence[Recording], cache: Cache, version: str
) -> Column:
    index = _Index(key, field, recordings, cache, version)
    if is_small(field):
        return MarkedColumn(field, starts, index)
    column = _Frames(field, starts, index)
    return channels_last(column) if is_channels_first(key, field.shape, field.dtype) else column


class _Index:
    """What one pass over a field found: which rows it has, and their values or their offsets."""

    def __init__(self, key: str, field: Field, recordings: Sequence[Recording], cache: Cache, version: str) -> None:
        self.key, self.recordings, self._field = key, recordings, field
        self.file_starts = starts_of([len(recording.paths) for recording in recordings])
        self.entry: Once[Entry] = Once(lambda: cache.load(("timesteps field", key), (version, field), self._build))

    def absent(self, rows: np.ndarray) -> np.ndarray | None:
        return None if self._absent is None else self._absent[rows]

    def require_readable(self, rows: np.ndarray) -> None:
        if self._refused is None or not (refused := self._refused[rows]).any():
            return
        row = rows[refused.argmax()]
        status = self.entry().arrays["status"][row]
        if status == ABSENT:
            what = "text" if self._field.kind == "text" else self._field.dtype
            raise self.fault(row, f"has no value, and {what} has no NaN to stand for that")
        raise self.fault(row, self.entry().meta["causes"][status - FAULTY])

    def holes(self) -> dict[int, str]:
        status, causes = self.entry().arrays["status"], self.entry().meta["causes"]
        return {
            row: str(self.fault(row, causes[status[row] - FAULTY])) for row in np.flatnonzero(status >= FAULTY).tolist()
        }

    def fault(self, row: int, cause: object) -> DataError:
        recording, path = self.place(row)
        return DataError(
            Problem(
                f"{recording.file.path}: {as_text(path)} {cause}. Leave out that episode with `select`, or this field.",
                facts_of(cause).get("code"),
                file=recording.file.path,
            )
        )

    def place(self, row: int) -> tuple[Recording, bytes]:
        number = int(self.file_starts.searchsorted(row, side="right")) - 1
        recording = self.recordings[number]
        return recording, b"%s/%s" % (recording.paths[row - self.file_starts[number]], as_name(self.key))

    @cached_property
    def _absent(self) -> np.ndarray | None:
        absent = self.entry().arrays["status"] == ABSENT
        return absent if absent.any() else None

    @cached_property
    def _refused(self) -> np.ndarray | None:
        refused = self.entry().arrays["status"] >= (FAULTY if self._field.dtype.kind in "fc" else ABSENT)
        return refused if refused.any() else None

    def _build(self) -> Draft:
        from demoreel.formats.hdf5.timesteps.indexing import gather_values, locate_frames

        return (gather_values if is_small(self._field) else locate_frames)(self.recordings, self.key, self._field)


class _Frames(Column):
    """Values too large to hold, read from the file straight into the batch."""

    def __init__(self, field: Field, starts: np.ndarray, index: _Index) -> None:
        super().__init__(field, starts)
        self._index = index
        self._files = [recording.file for recording in index.recordings]

    def prepare(self) -> None:
        self._index.entry()

    def holes(self) -> dict[int, str]:
        return self._index.holes()

    def absent(self, rows: np.ndarray) -> np.ndarray | None:
        return self._index.absent(rows)

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        index, size = self._index, self.field.nbytes
        index.require_readable(rows)
        offsets = index.entry().arrays["offsets"][rows]
        files = index.file_starts.searchsorted(rows, side="right") - 1
        others = offsets == THROUGH_H5PY
        places = np.arange(len(rows)) * size
        stretches = np.stack([files, offsets, places, places + size], axis=1)[~others].tolist()
        read_scattered(self._files, sorted(stretches), out.reshape(-1).view(np.uint8).data)
        if (absent := index.absent(rows)) is not None and absent.any():
            out[absent] = np.nan
            others &= ~absent
        for file in set(files[others].tolist()):
            self._read_through_h5py(index.recordings[file], rows, others & (files == file), out)

    def _read_through_h5py(self, recording: Recording, rows: np.ndarray, wanted: np.ndarray, out: np.ndarray) -> None:
        from demoreel.formats.hdf5.timesteps.stored import Stored

        stored = Stored()
        with (opened if recording.linked else opened_apart)(recording.file) as handle:
            for row in np.unique(rows[wanted]).tolist():
                try:
                    stored.open(handle.id, self._index.place(row)[1]).require_fit(self.field)
                    out[rows == row] = stored.values(self.field)
                except DataError as error:
                    raise self._index.fault(row, error) from None
