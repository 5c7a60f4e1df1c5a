"""Columns whose values are in the Parquet files. pyarrow is imported only for what the cache does not hold."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from demoreel.dataset.column import DecodedColumn, Gap, runs, starts_of
from demoreel.dataset.field import Field
from demoreel.dataset.small_columns import EpisodeValues
from demoreel.errors import DataError
from demoreel.runtime.threads import Once
from demoreel.storage.cache import Cache
from demoreel.storage.cache_file import Draft, StoredEntry
from demoreel.storage.file_errors import raise_if_transient
from demoreel.storage.files import SourceFile

Blob = bytes | bytearray


@dataclass(frozen=True)
class Tables:
    """The data files, and for each episode its file, its first row there and its length."""

    files: list[SourceFile]
    rows: np.ndarray
    starts: np.ndarray
    cache: Cache

    def episodes(self, key: str, field: Field, gaps: Mapping[int, Gap]) -> Iterator[EpisodeValues]:
        """Each episode of a small field, reading a file once for all the episodes that follow each other in it."""
        from demoreel.formats.lerobot import tables

        for start, stop in runs(self.rows[:, 0]):
            file = self.files[self.rows[start, 0]]
            try:
                if start in gaps:
                    raise DataError(gaps[start].reason)
                with tables.parquet(file) as opened:
                    column = tables.whole_column(opened, key)
            except DataError as error:
                yield from [raise_if_transient(error)] * (stop - start)
                continue
            yield from _converted(column, self.rows[start:stop, 1:].tolist(), field, f"{file.path}: {key!r}")


def _converted(column: Any, spans: list[list[int]], field: Field, where: str) -> Iterator[EpisodeValues]:
    """The rows of each first row and length: all in one go, unless that fails, which may be one episode's fault."""
    from demoreel.formats.lerobot import tables

    start, stop = min(first for first, _ in spans), max(map(sum, spans))
    try:
        values = tables.to_numpy(column.slice(start, stop - start), field, where)
    except DataError as error:
        if len(spans) == 1:
            yield error
        else:
            for span in spans:
                yield from _converted(column, [span], field, where)
    else:
        yield from (values[first - start : first - start + length] for first, length in spans)


class _SpilledColumn(DecodedColumn):
    """Parquet gives no row without those around it, so each file's rows are copied once to the cache, unpacked."""

    def __init__(self, key: str, field: Field, source: Tables, gaps: Mapping[int, Gap]) -> None:
        super().__init__(field, source.starts, gaps)
        self._key, self._source = key, source
        self._spills: dict[int, Once[StoredEntry | None]] = {}
        self._group: Callable[[int, int], list[bytes]] = lru_cache(4)(self._read_group)
        self._group_starts: Callable[[int], np.ndarray] = lru_cache(1024)(self._read_group_starts)

    @abstractmethod
    def _blobs_of(self, batch: Any, where: str) -> list[bytes]: ...

    def _blobs(self, rows: np.ndarray) -> Iterator[tuple[str, Blob]]:
        """The path of each row's file, and the row's bytes."""
        episodes, steps = self.locate(rows)
        files, firsts, _ = self._source.rows[episodes].T
        for file, row in zip(files.tolist(), (firsts + steps).tolist(), strict=True):
            yield self._source.files[file].path, self._blob(file, row)

    def _blob(self, file: int, row: int) -> Blob:
        if file not in self._spills:
            self._spills.setdefault(file, Once(partial(self._spill, file)))
        if spill := self._spills[file]():
            try:
                return spill.blob(row)
            except DataError:  # the cache was cleared or damaged, and the next read fills it again
                self._spills[file] = Once(partial(self._spill, file))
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
                yield from self._blobs_of(batch, f"{source.path}: {self._key!r}")

    def _read_group(self, file: int, group: int) -> list[bytes]:
        return list(self._unpacked(file, [group]))

    def _read_group_starts(self, file: int) -> np.ndarray:
        from demoreel.formats.lerobot import tables

        with tables.parquet(self._source.files[file]) as opened:
            return starts_of([opened.metadata.row_group(group).num_rows for group in range(opened.num_row_groups)])


class ImageColumn(_SpilledColumn):
    """PNG, JPEG or TIFF frames."""

    def encoded(self, rows: np.ndarray) -> Iterator[bytes | bytearray]:
        """The frames as stored, empty where the recorder stored none."""
        return (blob for _, blob in self._blobs(rows))

    def each(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        from demoreel.media.images import decode_image

        channels = 3 if self.field.shape[2] == 3 else None  # a colour frame must not be made to fit a grey field
        return (decode_image(blob, path, channels) for path, blob in self._blobs(rows))

    def _blobs_of(self, batch: Any, where: str) -> list[bytes]:
        from demoreel.formats.lerobot import tables

        return tables.encoded_rows(batch)


class ArrayColumn(_SpilledColumn):
    """Numbers that are too many to hold whole, such as point clouds."""

    def __init__(self, key: str, field: Field, source: Tables, gaps: Mapping[int, Gap], has_nulls: bool) -> None:
        super().__init__(key, field, source, gaps)
        self._has_nulls = has_nulls and field.dtype.kind == "f"

    def each(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        return (np.frombuffer(blob, self.field.dtype).reshape(self.field.shape) for _, blob in self._blobs(rows))

    def absent(self, rows: np.ndarray) -> np.ndarray | None:
        if not self._has_nulls:
            return None
        return np.array([np.isnan(value).any() for value in self.each(rows.reshape(-1))], bool).reshape(rows.shape)

    def _blobs_of(self, batch: Any, where: str) -> list[bytes]:
        from demoreel.formats.lerobot import tables

        return [row.tobytes() for row in np.asarray(tables.to_numpy(batch, self.field, where))]
