"""A shard as an Arrow file: writing one, and confirming that one is laid out as its manifest says."""

import hashlib
import math
import mmap
from typing import IO, Any

import numpy as np
import pyarrow as pa

from demoreel.dataset.field import Field
from demoreel.formats.pack.manifest import Block, Encoding, Shard, StoredField

BLOCK_BYTES = 8 << 20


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
