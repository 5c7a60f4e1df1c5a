"""Find the bytes that hold each row of a pack's fields, and refuse a manifest whose blocks do not add up."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from functools import partial

import numpy as np

from demoreel.dataset.column import Gap, Holes, starts_of
from demoreel.errors import UNREADABLE, DamageError, Problem
from demoreel.formats.images import fits_jpeg
from demoreel.formats.pack import MANIFEST, REMEDY, SHARDS
from demoreel.formats.pack.manifest import Block, Manifest, Shard, StoredField
from demoreel.runtime.threads import Once
from demoreel.storage import limits
from demoreel.storage.decoding import blaming
from demoreel.storage.files import SourceFile
from demoreel.storage.locations import Location
from demoreel.storage.scattered import read_scattered

CODE = np.dtype("<i4")
_OFFSET = np.dtype("<i8")


class FieldIndex:
    """Where the rows of one field lie. A shard that is lost or cut off leaves gaps, and a line in `damage`."""

    def __init__(self, folder: Location, stored: StoredField, starts: np.ndarray) -> None:
        self.stored = stored
        self.starts = starts
        self.row_bytes = _row_bytes(stored)
        self.gaps = dict(stored.gaps)
        self._spans = [span for shard in stored.shards for span in shard.holes]
        self.holes = Holes([span[:2] for span in self._spans], self._why_hole)
        self.damage: list[Problem] = []
        self.shards: list[Shard] = []
        self.files: list[SourceFile] = []
        _check_extents(stored, self.row_bytes)
        _check_coverage(stored, starts)
        for shard in stored.shards:
            self._admit(folder / SHARDS / shard.file, shard)
        table = [(number, *block[:3]) for number, shard in enumerate(self.shards) for block in shard.blocks]
        self._file, self._first, rows, self._values_at = np.array(table, np.int64).reshape(-1, 4).T.copy()
        self._stop = self._first + rows
        self._extents = [
            Once(partial(encoded_extents, file, shard.blocks))
            for file, shard in zip(self.files, self.shards, strict=True)
        ]
        # Counting only stored rows, the place of each block's first row within its shard.
        self._place = starts_of(rows)[:-1] - starts_of(rows)[self._file.searchsorted(self._file)]

    def read_raw(self, rows: np.ndarray, out: np.ndarray) -> None:
        """Fill `out` with rows of equal size. Rows that follow each other in both places are one read."""
        files, offsets = self._places_of(rows)
        is_edge = np.ones(len(rows) + 1, bool)
        is_edge[1:-1] = (offsets[1:] - offsets[:-1] != self.row_bytes) | (files[1:] != files[:-1])
        edges = is_edge.nonzero()[0]
        firsts, places = edges[:-1], (edges * self.row_bytes).tolist()
        stretches = zip(files[firsts].tolist(), offsets[firsts].tolist(), places, places[1:], strict=False)
        read_scattered(self.files, sorted(stretches), out.reshape(-1).view(np.uint8).data)

    def read_lines(self, rows: np.ndarray, tops: np.ndarray, heights: np.ndarray, out: np.ndarray) -> None:
        """Fill only `heights` lines of pixels in each frame of `out`, from the line `tops` on."""
        (files, offsets), line_bytes = self._places_of(rows), self.row_bytes // out.shape[1]
        skipped = tops * line_bytes
        starts = np.arange(0, out.nbytes, self.row_bytes) + skipped
        stretches = np.array([files, offsets + skipped, starts, starts + heights * line_bytes]).T
        read_scattered(self.files, stretches[files.argsort(kind="stable")], out.reshape(-1).view(np.uint8).data)

    def _places_of(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The number of each raw row's file, and its offset there."""
        blocks = self.blocks_of(rows)
        return self._file[blocks], self._values_at[blocks] + (rows - self._first[blocks]) * self.row_bytes

    def read_encoded(self, rows: np.ndarray) -> list[tuple[SourceFile, memoryview]]:
        """Return the file and the bytes of each of these rows, which differ in size."""
        blocks = self.blocks_of(rows)
        places = self._place[blocks] + rows - self._first[blocks]
        stretches, end = [], 0
        for file, place in zip(self._file[blocks].tolist(), places.tolist(), strict=True):
            offset, size = self._extents[file]()[place].tolist()
            stretches.append((file, offset, end, end := end + size))
        data = np.empty(end, np.uint8).data
        read_scattered(self.files, stretches, data)
        return [(self.files[file], data[start:stop]) for file, _, start, stop in stretches]

    def blocks_of(self, rows: np.ndarray) -> np.ndarray:
        """Return the block that holds each row. Raises DataError for a row that is not stored."""
        blocks = self._first.searchsorted(rows, side="right") - 1
        self.holes.require_readable(rows)
        if self.gaps:
            lacking = rows[(blocks < 0) | (rows >= self._stop[blocks])] if len(self._stop) else rows
            if len(lacking):
                raise DamageError(self.gaps[self._episode_of(lacking.item(0))].reason)
        return blocks

    def _why_hole(self, row: int) -> Problem:
        start, _, reason = self._spans[bisect_right(self._spans, row, key=lambda span: span.start) - 1]
        text = f"The source lacked this row, like those before it. The first: {reason}"
        return reason if row == start else Problem(text)

    def _episode_of(self, row: int) -> int:
        return int(self.starts.searchsorted(row, side="right")) - 1

    def _admit(self, path: Location, shard: Shard) -> None:
        try:
            file = SourceFile.at(path)
            if file.size != shard.bytes:
                file.require_content()
                text = f"{path} has {file.size:,} bytes, not {shard.bytes:,}. Copy it again, or pack again."
                raise DamageError(text, "cut-off-file", file=path, expected=shard.bytes, found=file.size)
        except UNREADABLE as error:
            self.damage.append(error.problem)
            for block in shard.blocks:
                self._add_gaps(block, error.problem)
        else:
            self.shards.append(shard)
            self.files.append(file)

    def _add_gaps(self, block: Block, reason: Problem) -> None:
        for episode in range(self._episode_of(block.first_row), self._episode_of(block.first_row + block.rows - 1) + 1):
            gap = Gap(max(0, block.first_row - self.starts.item(episode)), reason)
            self.gaps[episode] = min(gap, self.gaps.get(episode, gap))


def index_fields(folder: Location, manifest: Manifest) -> tuple[FieldIndex, dict[str, FieldIndex]]:
    """Return the index of the episodes' metadata, and that of each field."""
    with blaming(folder / MANIFEST):
        if manifest.meta.encoding != "json":
            raise ValueError(f"metadata in the encoding {manifest.meta.encoding!r}")
        meta = FieldIndex(folder, manifest.meta, np.arange(len(manifest.ids) + 1))
        return meta, {key: _index_field(folder, stored, manifest.lengths) for key, stored in manifest.fields.items()}


def _index_field(folder: Location, stored: StoredField, lengths: list[int]) -> FieldIndex:
    field = stored.field
    limits.require_step_size(folder / MANIFEST, field.shape, field.dtype.itemsize)
    encodings = ["text"] if field.kind == "text" else ["raw", "jpeg"] if fits_jpeg(field) else ["raw"]
    if stored.encoding not in encodings or (field.is_picture and len(field.shape) < 2):
        raise ValueError(f"{field.kind} of {field.dtype} {field.shape} in the encoding {stored.encoding!r}")
    return FieldIndex(folder, stored, starts_of(lengths if stored.rows is None else stored.rows))


def encoded_extents(file: SourceFile, blocks: Sequence[Block]) -> np.ndarray:
    """Return the offset and size [N, 2] of each row in these blocks of one shard, from Arrow's own offsets."""
    edges = starts_of([block.rows + 1 for block in blocks]).tolist()
    spans = list(zip(blocks, edges, edges[1:], strict=False))
    offsets = np.empty(edges[-1], _OFFSET)
    width = _OFFSET.itemsize
    stretches = [(0, block.offsets_at or 0, start * width, stop * width) for block, start, stop in spans]
    read_scattered([file], stretches, offsets.view(np.uint8).data)
    parts = [(offsets[start:stop] + block.values_at) for block, start, stop in spans]
    extents = np.concatenate([np.stack([part[:-1], np.diff(part)], axis=1) for part in parts])
    if (extents < 0).any() or (extents > file.size).any() or (extents.sum(axis=1) > file.size).any():
        raise DamageError(f"{file.path} is corrupt: its rows lie outside it. {REMEDY}")
    return extents


def _row_bytes(stored: StoredField) -> int:
    """Return the size of a stored row, or 0 where rows differ in size."""
    if stored.encoding == "text":
        return math.prod(stored.field.shape) * CODE.itemsize
    return stored.field.nbytes if stored.encoding == "raw" else 0


def _check_extents(stored: StoredField, row_bytes: int) -> None:
    for shard in stored.shards:
        sized = [(block, stored.encoding in ("jpeg", "json")) for block in shard.blocks]
        if stored.encoding == "text" and shard.blocks:
            if shard.words is None:
                raise ValueError(f"{shard.file} has no words")
            sized.append((shard.words, True))
        for (_, rows, values_at, offsets_at), has_offsets in sized:
            end = values_at + rows * row_bytes if offsets_at is None else offsets_at + rows * _OFFSET.itemsize
            if end > shard.bytes or has_offsets == (offsets_at is None):
                raise ValueError(f"a block does not fit in {shard.file}")


def _check_coverage(stored: StoredField, starts: np.ndarray) -> None:
    """Require that the blocks ascend, and that with the holes and gaps they hold every row once. Reads rely on it."""
    blocks = [(block.first_row, block.first_row + block.rows) for shard in stored.shards for block in shard.blocks]
    holes = [hole[:2] for shard in stored.shards for hole in shard.holes]
    gaps = [(starts.item(episode) + gap.first_step, starts.item(episode + 1)) for episode, gap in stored.gaps.items()]
    spans = sorted(blocks + holes + gaps)
    edges = [0, *(edge for span in spans for edge in span), starts.item(-1)]
    if edges[::2] != edges[1::2] or edges != sorted(edges) or blocks != sorted(blocks) or holes != sorted(holes):
        raise ValueError("a field's blocks do not match the episodes' lengths")
    absent = [0, *(edge for shard in stored.shards for span in shard.absent for edge in span), starts.item(-1)]
    if absent != sorted(absent):
        raise ValueError("a field's absent rows are out of order")
