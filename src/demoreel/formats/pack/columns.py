"""A pack's fields as columns."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from demoreel.dataset.column import Column
from demoreel.dataset.small_columns import SmallColumn, is_small
from demoreel.errors import DataError
from demoreel.formats.pack import REMEDY
from demoreel.formats.pack.jpeg import decode_into
from demoreel.formats.pack.layout import CODE, Layout, encoded_extents
from demoreel.formats.pack.manifest import Block
from demoreel.storage.cache import Cache
from demoreel.storage.cache_file import MAPPED_PAST_BYTES, Draft, Entry, Pieces
from demoreel.storage.files import SourceFile


def column_of(key: str, layout: Layout, cache: Cache) -> Column:
    if layout.stored.encoding == "jpeg":
        return _JpegColumn(layout)
    return _WholeColumn(key, layout, cache) if is_small(layout.stored.field) else _RawColumn(layout)


class _WholeColumn(SmallColumn):
    def __init__(self, key: str, layout: Layout, cache: Cache) -> None:
        super().__init__(layout.stored.field, layout.starts, partial(_load_whole, key, layout, cache), layout.gaps)
        self._layout = layout

    def _require_readable(self, rows: np.ndarray) -> None:
        if self._layout.holes:
            self._layout.blocks_of(rows)
        super()._require_readable(rows)


class _RawColumn(Column):
    """Rows go from the file straight into the batch."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout.stored.field, layout.starts, layout.gaps)
        self._layout = layout
        self._absent_edges = np.array(_absent_spans(layout), np.int64).reshape(-1)

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        self._layout.read_raw(rows, out)

    def holes(self) -> dict[int, str]:
        holes = {row: reason for start, stop, reason in self._layout.holes for row in range(start, stop)}
        absent = self.absent(rows := np.array(list(holes), np.int64))  # which is no damage
        return holes if absent is None else {row: holes[row] for row in rows[~absent].tolist()}

    def absent(self, rows: np.ndarray) -> np.ndarray | None:
        return self._absent_edges.searchsorted(rows, side="right") % 2 == 1 if len(self._absent_edges) else None


class _JpegColumn(_RawColumn):
    """Not a DecodedColumn: every frame has the field's size, so it is decoded in place and never resized to it."""

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        slots: dict[int, list[int]] = {}
        for slot, row in enumerate(rows.tolist()):
            slots.setdefault(row, []).append(slot)
        distinct = sorted(slots)
        for row, (file, data) in zip(distinct, self._layout.read_encoded(np.array(distinct, np.int64)), strict=True):
            first, *repeats = slots[row]
            decode_into(data, out[first], file.path)
            for slot in repeats:
                out[slot] = out[first]


def _absent_spans(layout: Layout) -> list[tuple[int, int]]:
    return [span for shard in layout.stored.shards for span in shard.absent]


def _load_whole(key: str, layout: Layout, cache: Cache) -> Entry:
    """A long field goes through the cache, whose pages all ranks share."""
    if layout.starts.item(-1) * layout.row_bytes > MAPPED_PAST_BYTES:
        return cache.load(("values", key), (layout.files, layout.stored), partial(_whole, layout))
    return _whole(layout).in_memory()


def _whole(layout: Layout) -> Draft:
    field, total = layout.stored.field, layout.starts.item(-1)
    dtype = CODE if field.kind == "text" else field.dtype
    meta: dict[str, Any] = {"absent": _absent_spans(layout), "words": []}

    def unserved(rows: int) -> np.ndarray:
        return np.zeros((rows, *field.shape), dtype)  # in a gap or a hole

    def blocks() -> Iterator[np.ndarray]:
        row = 0
        for file, shard in zip(layout.files, layout.shards, strict=True):
            words = [] if shard.words is None else _read_words(file, shard.words)
            for block in shard.blocks:
                values = np.empty((block.rows, *field.shape), dtype)
                file.open().read_into(block.values_at, values.reshape(-1).view(np.uint8).data)
                if field.kind == "text":
                    if ((values < 0) | (values >= len(words))).any():
                        raise _corrupt_text(file)
                    values += len(meta["words"])
                yield unserved(block.first_row - row)
                yield values
                row = block.first_row + block.rows
            meta["words"] += words
        yield unserved(total - row)

    return Draft(meta, {"values": Pieces((total, *field.shape), dtype, blocks())})


def _read_words(file: SourceFile, words: Block) -> list[str]:
    extents = encoded_extents(file, [words])
    data = file.open().read(words.values_at, int(extents[:, 1].sum()))
    try:
        return [data[at : at + size].decode(errors="surrogatepass") for at, size in extents - (words.values_at, 0)]
    except UnicodeDecodeError:
        raise _corrupt_text(file) from None


def _corrupt_text(file: SourceFile) -> DataError:
    return DataError(f"{file.path} is corrupt: its text does not decode. {REMEDY}")
