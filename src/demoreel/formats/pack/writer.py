"""The work of writing one shard.

Write one shard: an Arrow IPC file with one column, a block of rows at a time.
"""

import hashlib
import json
import math
import mmap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import IO, Any, Protocol

import numpy as np
import pyarrow as pa

from demoreel.dataset.column import Column, LostRows
from demoreel.dataset.derived_columns import resized
from demoreel.dataset.field import TEXT_FIELD, Field
from demoreel.dataset.view import View
from demoreel.errors import DataError, facts_of
from demoreel.formats.pack import jpeg, metadata
from demoreel.formats.pack.manifest import Block, Encoding, Shard, StoredField
from demoreel.formats.writing.rows import Piece, Span, read_span, regrouped
from demoreel.output.parts import Receipt
from demoreel.runtime.executors import Advance

BLOCK_BYTES = 8 << 20
_MEASURED_EVERY = 16  # frames, for the PSNR


class ShardWriter:
    """Takes ascending rows. It holds one block in memory; for text, the shard's numbers and distinct strings."""

    def __init__(self, out: IO[bytes], field: Field, encoding: Encoding) -> None:
        self._sink = _HashingSink(out)
        self._field = field
        self._encoding = encoding
        self._schema = pa.schema([pa.field("value", _arrow_type(field, encoding), nullable=False)])
        self._writer = pa.ipc.new_file(self._sink, self._schema)
        self._buffer = np.empty(BLOCK_BYTES, np.uint8)
        self._ends = [0]  # of each addition to the buffer
        self._first_row = self._next_row = 0
        self._blocks: list[tuple[int, int]] = []
        self._words: dict[str, int] = {}
        self._text_blocks: list[np.ndarray] = []

    def add(self, first_row: int, values: np.ndarray) -> None:
        """Rows of a "raw" or "text" field."""
        rows = len(values)
        if self._encoding == "text":
            values = np.array([self._words.setdefault(text, len(self._words)) for text in values.flat], "<i4")
        self._append(first_row, rows, np.ascontiguousarray(values).reshape(-1).view(np.uint8))

    def add_encoded(self, row: int, data: bytes) -> None:
        """One row of a "jpeg" or "json" field."""
        self._append(row, 1, np.frombuffer(data, np.uint8))

    def finish(self, name: str) -> Shard:
        self._flush()
        # An Arrow file has one dictionary, which must be known before the first batch.
        encoded = [word.encode(errors="surrogatepass") for word in self._words]
        words = _binary_array(np.cumsum([0, *map(len, encoded)]), b"".join(encoded))
        for (_, rows), codes in zip(self._blocks, self._text_blocks, strict=False):
            self._write(self._per_row(pa.DictionaryArray.from_arrays(_plain_array(pa.int32(), codes), words), rows))
        self._writer.close()
        self._sink.out.flush()
        # By its descriptor, as a file that is made for an upload has no name.
        with pa.BufferReader(mmap.mmap(self._sink.out.fileno(), 0, access=mmap.ACCESS_READ)) as mapped:
            blocks, dictionary = _locate(mapped, self._blocks)
        return Shard(name, self._sink.out.tell(), self._sink.hash.hexdigest(), blocks, dictionary)

    def _append(self, first_row: int, rows: int, data: np.ndarray) -> None:
        if first_row != self._next_row or self._ends[-1] + len(data) > len(self._buffer):
            self._flush()
            self._first_row = first_row
        if len(data) > len(self._buffer):
            self._buffer = np.empty(len(data), np.uint8)
        self._ends.append(self._ends[-1] + len(data))
        self._buffer[self._ends[-2] : self._ends[-1]] = data
        self._next_row = first_row + rows

    def _flush(self) -> None:
        rows, data = self._next_row - self._first_row, self._buffer[: self._ends[-1]]
        if not rows:
            return
        self._blocks.append((self._first_row, rows))
        if self._encoding == "text":
            self._text_blocks.append(data.copy())
        elif self._encoding == "raw":
            self._write(self._per_row(_plain_array(_item_type(self._field.dtype), data), rows))
        else:
            self._write(_binary_array(np.array(self._ends), data))
        self._first_row, self._ends = self._next_row, [0]

    def _per_row(self, items: Any, rows: int) -> Any:
        row_type = self._schema.field(0).type
        return items if items.type == row_type else pa.Array.from_buffers(row_type, rows, [None], children=[items])

    def _write(self, values: Any) -> None:
        self._writer.write_batch(pa.RecordBatch.from_arrays([values], schema=self._schema))


def is_described(content: Any, stored: StoredField, shard: Shard) -> bool:
    """Whether Arrow itself finds the type and the blocks that the manifest claims in a mapped file."""
    with pa.BufferReader(content) as mapped:
        reader = pa.ipc.open_file(mapped)
        found = reader.schema.types, [len(reader.get_batch(number)) for number in range(reader.num_record_batches)]
        if found != ([_arrow_type(stored.field, stored.encoding)], [block.rows for block in shard.blocks]):
            return False
        return _locate(mapped, [block[:2] for block in shard.blocks]) == (shard.blocks, shard.words)


class _HashingSink:
    closed = False

    def __init__(self, out: IO[bytes]) -> None:
        self.out = out
        self.hash = hashlib.sha256()

    def write(self, data: Any) -> None:
        self.hash.update(data)
        self.out.write(data)


def _item_type(dtype: np.dtype) -> Any:
    """Arrow packs booleans into bits, and lacks the rarer dtypes. Those are stored as their bytes."""
    is_shared = dtype.kind in "iuf" and dtype.itemsize <= 8 and not dtype.str.startswith(">")
    return pa.from_numpy_dtype(dtype) if is_shared else pa.uint8()


def _arrow_type(field: Field, encoding: Encoding) -> Any:
    if encoding == "text":
        item, items = pa.dictionary(pa.int32(), pa.large_binary()), math.prod(field.shape)
    elif encoding == "raw":
        item = _item_type(field.dtype)
        items = field.nbytes // item.byte_width
    else:
        return pa.large_binary()
    return item if items == 1 and not field.shape else pa.list_(item, items)


def _plain_array(item: Any, data: np.ndarray) -> Any:
    return pa.Array.from_buffers(item, len(data) // item.byte_width, [None, pa.py_buffer(data)])


def _binary_array(offsets: np.ndarray, data: Any) -> Any:
    buffers = [None, pa.py_buffer(offsets.astype("<i8")), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def _locate(mapped: Any, written: list[tuple[int, int]]) -> tuple[list[Block], Block | None]:
    """Where Arrow put each block and the dictionary: read from a memory map, its arrays point into the file."""
    blocks, words = [], None
    mapped.seek(0)
    whole = mapped.read_buffer()
    reader = pa.ipc.open_file(whole)

    def offset(buffer: Any) -> int:
        if not buffer:
            return 0
        if not 0 < buffer.address - whole.address < whole.size:
            raise AssertionError("Arrow copied a buffer, so its place in the file is unknown.")
        return buffer.address - whole.address

    def block(first_row: int, rows: int, array: Any) -> Block:
        *_, offsets, values = array.buffers()
        return Block(first_row, rows, offset(values), offset(offsets) if array.type == pa.large_binary() else None)

    for number, (first_row, rows) in enumerate(written):
        items = reader.get_batch(number).column(0)
        items = items.values if pa.types.is_fixed_size_list(items.type) else items
        if pa.types.is_dictionary(items.type):
            words, items = block(0, len(items.dictionary), items.dictionary), items.indices
        blocks.append(block(first_row, rows, items))
    return blocks, words


class Encoder(Protocol):
    """Turns frames [B, H, W, C] into float32 features [B, D], on any thread."""

    batch_size: int
    description: dict[str, Any]
    wants_gpu: bool

    def __call__(self, frames: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True)
class Treatment:
    """How one field of the source is stored."""

    key: str
    stored: Field
    encoding: Encoding
    size: tuple[int, int] | None = None
    quality: int = 0
    encoder: Encoder | None = None

    def column(self, data: View) -> Column:
        column = data.source.column(self.key)
        column.prepare()  # first, since loading can reveal gaps
        return column if self.size is None else resized(column, self.size)


@dataclass(frozen=True)
class FieldShard:
    name: str
    work: int
    expected_bytes: int
    data: View
    treatment: Treatment
    spans: tuple[Span, ...]

    @property
    def wants_gpu(self) -> bool:
        return self.treatment.encoder is not None and self.treatment.encoder.wants_gpu

    def write(self, out: IO[bytes], advance: Advance) -> Receipt:
        treatment, column = self.treatment, self.treatment.column(self.data)
        holes: list[LostRows] = []
        pieces = self._pieces(column, holes, advance)
        if (encoder := treatment.encoder) is not None:
            pieces = (Piece(row, encoder(frames)) for row, frames in regrouped(pieces, encoder.batch_size))
        writer = ShardWriter(out, treatment.stored, treatment.encoding)
        errors: list[float] = []
        for first_row, values in pieces:
            self._require_fit(values, treatment.stored)
            if treatment.encoding != "jpeg":
                writer.add(first_row, values)
                continue
            for row, frame in enumerate(values, first_row):
                writer.add_encoded(row, encoded := jpeg.encode(frame, treatment.quality))
                if row % _MEASURED_EVERY == 0 or not errors:
                    errors.append(_squared_error(frame, encoded))
        shard = replace(writer.finish(PurePosixPath(self.name).name), absent=self._absent(), holes=holes)
        facts = [facts_of(hole.reason) for hole in holes]  # which a reason loses as JSON
        return {"shard": shard.to_json(), "facts": facts, "squared_error": sum(errors), "measured": len(errors)}

    def _pieces(self, column: Column, holes: list[LostRows], advance: Advance) -> Iterator[Piece]:
        row_work = self.work // sum(span.rows for span in self.spans)
        for source_row, pack_row, rows in self.spans:
            for row, values in read_span(column, source_row, source_row + rows):
                place = row - source_row + pack_row
                if isinstance(values, DataError):
                    self._require_expected(column, row, values)
                    hole = holes.pop() if holes and holes[-1].stop == place else LostRows(place, place, str(values))
                    holes.append(hole._replace(stop=place + 1))
                    advance(row_work)
                else:
                    self._require_fit(values, column.field)
                    yield Piece(place, values)
                    advance(row_work * len(values))

    def _require_expected(self, column: Column, row: int, fault: DataError) -> None:
        """A row may be lacking if it is marked absent, or if the source opened as only partly there."""
        source = self.data.source
        is_expected = source.missing or np.any(source.column(self.treatment.key).absent(np.array([row])))
        if not is_expected:
            episode = int(column.starts.searchsorted(row, side="right")) - 1
            raise source.read_error(self.treatment.key, episode, row - column.starts.item(episode), fault) from fault

    def _require_fit(self, values: np.ndarray, field: Field) -> None:
        if (values.shape[1:], values.dtype) != (field.shape, field.dtype):
            raise DataError(
                f"{self.data.path}: a step of {self.treatment.key!r} is {values.dtype} {values.shape[1:]}, but the "
                f"field is {field.dtype} {field.shape}.{' Frames of mixed sizes need a size.' * field.is_picture}"
            )

    def _absent(self) -> list[tuple[int, int]]:
        spans: list[tuple[int, int]] = []
        column = self.data.source.column(self.treatment.key)
        for source_row, pack_row, rows in self.spans:
            if (flags := column.absent(np.arange(source_row, source_row + rows))) is not None:
                edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)) + pack_row
                spans += zip(edges[::2].tolist(), edges[1::2].tolist(), strict=True)
        return spans


@dataclass(frozen=True)
class MetaShard:
    """The metadata of some episodes, one in each row."""

    name: str
    work: int
    expected_bytes: int
    data: View
    episodes: range

    def write(self, out: IO[bytes], advance: Advance) -> Receipt:
        writer = ShardWriter(out, TEXT_FIELD, "json")
        for position in self.episodes:
            writer.add_encoded(position, encoded_meta(self.data, position))
            advance(self.work // len(self.episodes))
        return {"shard": writer.finish(PurePosixPath(self.name).name).to_json()}


def encoded_meta(data: View, position: int) -> bytes:
    return json.dumps(metadata.to_json(data[position].meta)).encode()


def _squared_error(frame: np.ndarray, encoded: bytes) -> float:
    decoded = np.empty(frame.shape, np.uint8)
    jpeg.decode_into(encoded, decoded, "The encoder's output")
    difference = np.subtract(decoded, frame, dtype=np.float32)
    return float(np.square(difference, out=difference).mean())
