"""Columns whose values are in the Parquet files, and the slices of them that GR00T's meta/modality.json names.

pyarrow is imported only for what the cache does not hold.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from demoreel.dataset.column import ChangedColumn, Column, DecodedColumn, Gap, read_values, runs, starts_of
from demoreel.dataset.description import with_field
from demoreel.dataset.field import Dimension, Field, fill_unknown, rotation_width
from demoreel.dataset.small_columns import EpisodeValues
from demoreel.errors import DamageError
from demoreel.formats.large_chunks import CachedRows
from demoreel.storage.cache import Cache, Draft, StoredEntry
from demoreel.storage.decoding import Object, blaming, decode, get_entry
from demoreel.storage.documents import read_json
from demoreel.storage.files import SourceFile
from demoreel.storage.locations import Location

_VECTORS = {"state": "observation.state", "action": "action"}
# GR00T's own datasets differ in the order of a quaternion's numbers and in whether Euler axes turn with the body, so
# those names tell only that a slice is a rotation.
_ROTATION_FORMS = {"axis_angle": "rotvec", "rotation_6d": "6d", "matrix": "matrix"}


@dataclass(frozen=True)
class Tables:
    """The data files, and for each episode its file, its first row there and its length."""

    files: list[SourceFile]
    rows: np.ndarray
    starts: np.ndarray
    cache: Cache

    def episodes(self, key: str, field: Field, gaps: Mapping[int, Gap]) -> Iterator[EpisodeValues]:
        """Yield each episode of a small field. A file is read once for the episodes that follow each other in it."""
        from demoreel.formats.lerobot import tables

        for start, stop in runs(self.rows[:, 0]):
            file = self.files[self.rows[start, 0]]
            if start in gaps:
                yield from [DamageError(gaps[start].reason)] * (stop - start)
            else:
                yield from tables.read_episodes(file, key, self.rows[start:stop, 1:].tolist(), field)


class _SpilledColumn(DecodedColumn):
    """Parquet gives no row without those around it, so each file's rows are copied once to the cache, unpacked."""

    def __init__(self, key: str, field: Field, source: Tables, gaps: Mapping[int, Gap]) -> None:
        super().__init__(field, source.starts, gaps)
        self._key, self._source = key, source
        self._spills: dict[int, CachedRows] = {}
        self._group = lru_cache(4)(lambda file, group: list(self._unpacked(file, [group])))
        self._group_starts = lru_cache(1024)(self._read_group_starts)

    def _blobs(self, rows: np.ndarray) -> Iterator[tuple[str, bytes | bytearray]]:
        """Yield the path of each row's file, and the row's bytes."""
        episodes, steps = self.locate(rows)
        files, firsts, _ = self._source.rows[episodes].T
        for file, row in zip(files.tolist(), (firsts + steps).tolist(), strict=True):
            yield self._source.files[file].path, self._blob(file, row)

    def _blob(self, file: int, row: int) -> bytes | bytearray:
        if file not in self._spills:
            self._spills.setdefault(file, CachedRows(partial(self._spill, file)))
        if (blob := self._spills[file].get(row)) is not None:
            return blob
        starts = self._group_starts(file)
        group = int(starts.searchsorted(row, side="right")) - 1
        return self._group(file, group)[row - starts[group]]

    def _spill(self, file: int) -> StoredEntry | None:
        source = self._source.files[file]
        return self._source.cache.store(
            ("rows", self._key, source.path), (source, self.field), lambda: Draft(blobs=self._unpacked(file, None))
        )

    def _unpacked(self, file: int, groups: list[int] | None) -> Iterator[bytes]:
        from demoreel.formats.lerobot import tables

        source = self._source.files[file]
        with tables.parquet(source) as opened:
            for batch in tables.batches(opened, self._key, groups):
                if self.is_encoded:
                    yield from tables.encoded_rows(batch)
                else:
                    values = tables.to_numpy(batch, self.field, f"{source.path}: {self._key!r}")
                    yield from (row.tobytes() for row in np.asarray(values))

    def _read_group_starts(self, file: int) -> np.ndarray:
        from demoreel.formats.lerobot import tables

        with tables.parquet(self._source.files[file]) as opened:
            return starts_of([opened.metadata.row_group(group).num_rows for group in range(opened.num_row_groups)])


class ImageColumn(_SpilledColumn):
    """A column of PNG, JPEG or TIFF frames."""

    is_encoded = True

    def encoded(self, rows: np.ndarray) -> Iterator[bytes | bytearray]:
        """Yield the frames as stored, or empty bytes where the recorder stored none."""
        return (blob for _, blob in self._blobs(rows))

    def each(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        from demoreel.media.images import decode_image

        channels = 3 if self.field.shape[2] == 3 else None  # a colour frame must not be made to fit a grey field
        return (decode_image(blob, path, channels) for path, blob in self._blobs(rows))


class ArrayColumn(_SpilledColumn):
    """A column of numbers that are too many to hold whole, such as point clouds."""

    def __init__(self, key: str, field: Field, source: Tables, gaps: Mapping[int, Gap], has_nulls: bool) -> None:
        super().__init__(key, field, source, gaps)
        self._has_nulls = has_nulls and field.dtype.kind == "f"

    def each(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        return (np.frombuffer(blob, self.field.dtype).reshape(self.field.shape) for _, blob in self._blobs(rows))

    def absent(self, rows: np.ndarray) -> np.ndarray | None:
        if not self._has_nulls:
            return None
        return np.array([np.isnan(value).any() for value in self.each(rows.reshape(-1))], bool).reshape(rows.shape)


class _Slice(ChangedColumn):
    def __init__(self, whole: Column, part: slice) -> None:
        names, dimensions = whole.field.names, whole.field.dimensions
        field = replace(whole.field, shape=(part.stop - part.start,), names=names and names[part])
        field = replace(field, dimensions=dimensions[part] if dimensions and any(map(any, dimensions[part])) else None)
        super().__init__(whole, lambda values: (values if whole.field.shape else values[:, None])[:, part], field)
        self.is_slice = True

    def absent(self, rows: np.ndarray) -> np.ndarray | None:
        absent = self.inner.absent(rows)
        if absent is None:
            return None
        values = read_values(self, rows.reshape(-1))
        return absent & np.isnan(values).any(axis=1).reshape(rows.shape)


def modality_slices(path: Location, columns: Mapping[str, Column]) -> tuple[dict[str, Column], dict[str, str]]:
    """The slices as columns, and for those that do not fit the data, the reason. A stored key keeps its meaning.

    Among the columns are also the vectors of whose dimensions the file says something, with that on their fields.
    """
    parts: dict[str, tuple[str, slice]] = {}
    described: dict[str, Column] = {}
    unread: dict[str, str] = {}
    declared = read_json(path)
    with blaming(path):
        for group, default in _VECTORS.items():
            for name, entry in decode(dict[str, Object], declared.get(group) or {}, group).items():
                key, source = f"{group}.{name}", get_entry(entry, "original_key", str, "") or default
                start, stop = (int(get_entry(entry, end, float | str)) for end in ("start", "end"))
                field = columns[source].field if source in columns else None
                if field is None or field.kind != "numeric" or len(field.shape) > 1:
                    unread[key] = f"{path.name} takes it from {source!r}, which is no vector in this dataset"
                elif stop > (width := field.shape[0] if field.shape else 1) or not 0 <= start < stop:
                    unread[key] = f"{path.name} takes it from {start}:{stop} of {source!r}, which has {width} values"
                else:
                    parts[key] = source, slice(start, stop)
                    if any(meaning := _meaning(name, entry, stop - start)):
                        whole = described.get(source, columns[source])
                        dimensions = list(whole.field.dimensions or [Dimension()] * width)
                        dimensions[start:stop] = [fill_unknown(meaning, known) for known in dimensions[start:stop]]
                        described[source] = with_field(whole, replace(field, dimensions=tuple(dimensions)))
    wholes = {**columns, **described}
    slices = {key: _Slice(wholes[source], part) for key, (source, part) in parts.items() if key not in columns}
    return described | slices, {key: why for key, why in unread.items() if key not in columns}


def _meaning(name: str, entry: Mapping[str, Any], width: int) -> Dimension:
    """GR00T takes a slice for absolute unless told otherwise, but its own files of deltas often say nothing."""
    motion = None
    if isinstance(is_absolute := entry.get("absolute"), bool):
        motion = "velocity" if re.search(r"vel(ocit|s?$)", name) else "position" if is_absolute else "delta"
    if rotation := get_entry(entry, "rotation_type", str, ""):
        form = _ROTATION_FORMS.get(rotation)
        return Dimension(motion, form if rotation_width(form) == width else "rotation")
    return Dimension(motion, "gripper" if "gripper" in name and width <= 2 else None)
