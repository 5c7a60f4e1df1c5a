"""Read Parquet files, and turn their columns into NumPy."""

import io
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from demoreel.dataset.field import TEXT, TEXT_FIELD, Field
from demoreel.dataset.small_columns import EpisodeValues
from demoreel.errors import DamageError
from demoreel.formats.lerobot.texts import MEMBERS, messages_as_text
from demoreel.storage.cache import digest
from demoreel.storage.file_errors import error_class
from demoreel.storage.files import SourceFile

MAGIC = b"PAR1"
_BATCH_ROWS = 64
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_NUMBERS = {pa.from_numpy_dtype(np.dtype(code)): np.dtype(code) for code in "?bhiqBHIQefd"}
NUMBER_NAMES = frozenset(dtype.name for dtype in _NUMBERS.values())


class FooterlessFile(SourceFile):
    """A Parquet file that was cut off, with a `footer` that was made for its whole row groups."""

    footer: bytes

    @classmethod
    def of(cls, file: SourceFile, footer: bytes) -> "FooterlessFile":
        mended = cls(*file)
        mended.footer = MAGIC + footer + len(footer).to_bytes(4, "little") + MAGIC
        return mended

    def metadata(self) -> Any:
        return pq.read_metadata(io.BytesIO(self.footer))

    def __repr__(self) -> str:
        """What is cached of a file goes by this."""
        return f"{super().__repr__()} with the footer {digest(self.footer)}"


@lru_cache(2)
def _footer_of(file: SourceFile) -> dict[str, Any]:
    """Return a place to keep a parsed footer. A file is opened once for each column, and parsing that is slow."""
    return {}


@contextmanager
def parquet(file: SourceFile) -> Iterator[Any]:
    """Open a Parquet file. Whatever goes wrong in the block becomes an error that names it."""
    file.require_content()
    try:
        with file.path_or_stream() as source, pa.input_stream(source, compression=None) as stream:
            settings = {"buffer_size": 1 << 20, "pre_buffer": False, "page_checksum_verification": True}
            footer = {"parsed": file.metadata()} if isinstance(file, FooterlessFile) else _footer_of(file)
            opened = pq.ParquetFile(stream, metadata=footer.get("parsed"), **settings)
            footer["parsed"] = opened.metadata
            yield opened
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, OSError) and error.errno:
            raise error_class(error)(f"{file.path} cannot be read: {os.strerror(error.errno)}.") from error
        opened = file.open()
        if file.size < 2 * len(MAGIC) or opened.read(file.size - len(MAGIC), len(MAGIC)) != MAGIC:
            text = (
                f"{file.path} has no Parquet footer, as an unfinished write or copy leaves it. "
                "If the recorder was killed, or there is no whole copy, `demoreel repair` saves what it holds."
            )
            raise DamageError(text, "cut-off-file", file=file.path) from error
        text = f"{file.path} is not readable Parquet ({str(error).strip()}). Copy it again."
        raise DamageError(text, "corrupt-file", file=file.path) from error


def whole_column(opened: Any, key: str) -> Any:
    if holds_messages(opened.schema_arrow.field(key)):
        return _message_texts(opened, key)
    return opened.read([key], use_threads=False).column(key).combine_chunks()


def read_episodes(file: SourceFile, key: str, spans: list[list[int]], field: Field) -> list[EpisodeValues]:
    """Read the episodes of a file, each given as its first row and length."""
    try:
        with parquet(file) as opened:
            column = whole_column(opened, key)
    except DamageError as error:
        return [error] * len(spans)
    return _convert_episodes(column, spans, field, f"{file.path}: {key!r}")


def _convert_episodes(column: Any, spans: list[list[int]], field: Field, where: str) -> list[EpisodeValues]:
    """Convert the episodes all at once, or one by one if that fails."""
    start, stop = min(first for first, _ in spans), max(map(sum, spans))
    try:
        values = to_numpy(column.slice(start, stop - start), field, where)
    except DamageError as error:
        return [error] if len(spans) == 1 else [_convert_episodes(column, [span], field, where)[0] for span in spans]
    return [values[first - start : first - start + length] for first, length in spans]


def holds_messages(column: Any) -> bool:
    """Whether a column of a schema is one of LeRobot's language columns. With no message at all, it has no type."""
    return column.name in MEMBERS and (isinstance(column.type, _LISTS) or pa.types.is_null(column.type))


def _message_texts(opened: Any, key: str) -> Any:
    """Turn each list of messages into text. Most steps repeat the list before, so only changes are converted."""
    numbers: dict[str, int] = {}
    codes: list[int] = []
    previous = None
    for row in chain.from_iterable(batches(opened, key)):
        if previous is None or not row.equals(previous):
            try:
                number = numbers.setdefault(messages_as_text(row.as_py(), key), len(numbers))
            except (ValueError, TypeError) as error:
                raise pa.ArrowInvalid(f"{key!r} holds no list of messages: {error}") from error
        codes.append(number)
        previous = row
    return pa.DictionaryArray.from_arrays(pa.array(codes, pa.int32()), pa.array(numbers, pa.large_string()))


def batches(opened: Any, key: str, groups: list[int] | None = None) -> Iterator[Any]:
    """Yield a column a few rows at a time, for those that are too large to hold."""
    for group in range(opened.num_row_groups) if groups is None else groups:
        for batch in opened.iter_batches(_BATCH_ROWS, [group], [key], use_threads=False):
            yield batch.column(key)


def storage_of(kind: Any) -> str | None:
    """Return "encoded" for images, else the dtype of the innermost values, or None if this type makes no field."""
    if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
        kind = kind.field("bytes").type
    if pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
        return "encoded"
    while isinstance(kind, (*_LISTS, pa.BaseExtensionType, pa.DictionaryType)):
        kind = kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind.value_type
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return TEXT.name
    return _NUMBERS[kind].name if kind in _NUMBERS else None


def step_shape(array: Any) -> tuple[int, ...] | None:
    """Return the shape of the first row that holds something."""
    shape: list[int] = []
    while isinstance((array := _plain(array)).type, _LISTS):
        array = next((row.values for row in array if row.is_valid), None)
        if array is None:
            return None
        shape.append(len(array))
    return tuple(shape)


def row_lengths(array: Any) -> set[int]:
    """Return the distinct lengths of the rows in a column of lists."""
    array = _plain(array)
    return set(_values(array.value_lengths())[_valid(array)].tolist()) if isinstance(array.type, _LISTS) else set()


def encoded_rows(array: Any) -> list[bytes]:
    """Return the bytes of each image, which are empty where there is none."""
    if pa.types.is_struct(array.type):
        array = array.flatten()[array.type.get_field_index("bytes")]
    return [data or b"" for data in array.to_pylist()]


def to_numpy(array: Any, field: Field, where: str) -> np.ndarray:
    """Convert the rows of `array`. The result is masked where floats are null."""
    if isinstance(array.type, pa.DictionaryType) and field == TEXT_FIELD and not array.null_count:
        return to_numpy(array.dictionary, field, where)[_values(array.indices)]  # each long text is held once
    sizes: list[int] = []
    rows, present = len(array), None
    while isinstance((array := _plain(array)).type, _LISTS):
        lengths = _values(array.value_lengths())[_valid(array)]
        # A level with nothing but nulls does not show its size.
        size = int(lengths[0]) if len(lengths) else next(iter(field.shape[len(sizes) :]), 1)
        if (lengths != size).any():
            text = f"{where} has rows of {lengths.min()} to {lengths.max()} values, and a field has one shape."
            raise DamageError(text, "changing-field")
        sizes.append(size)
        present = _without_nulls(present, array)
        present, array = None if present is None else present.repeat(size), array.flatten()
    if tuple(sizes) != field.shape and not math.prod(sizes) == math.prod(field.shape) == 1:
        text = f"{where} has the shape {tuple(sizes)}, and the rest of the dataset has {field.shape}."
        raise DamageError(text, "changing-field", expected=field.shape, found=sizes)
    present = _without_nulls(present, array)
    if present is not None and field.dtype.kind != "f":
        raise DamageError(f"{where} has null values, and only floats can stand for those, as NaN.", "missing-rows")
    values = np.array(array.to_pylist(), TEXT) if field.dtype == TEXT else _values(array)
    if present is None:
        return values.astype(field.dtype, copy=False).reshape(rows, *field.shape)
    filled = np.full(len(present), np.nan, field.dtype)
    filled[present] = values[_valid(array)]
    return np.ma.masked_array(filled, ~present).reshape(rows, *field.shape)


def _plain(array: Any) -> Any:
    if isinstance(array.type, pa.BaseExtensionType):  # Hugging Face's Array2D and kin, once `datasets` is imported
        return array.storage
    return array.dictionary_decode() if isinstance(array.type, pa.DictionaryType) else array


def _without_nulls(present: np.ndarray | None, array: Any) -> np.ndarray | None:
    """`present` marks the slots that `array` fills, or is None for all. Unmark those that it fills with null."""
    if not array.null_count:
        return present
    present = np.ones(len(array), bool) if present is None else present.copy()
    present[present] = _valid(array)
    return present


def _valid(array: Any) -> Any:
    return _bits(array, 0) if array.null_count else slice(None)


def _values(array: Any) -> np.ndarray:
    """View an array's own buffer. pyarrow's conversion imports pandas, which takes longer than most reads."""
    dtype = _NUMBERS[array.type]
    if not len(array):
        return np.empty(0, dtype)
    if dtype.kind == "b":
        return _bits(array, 1)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def _bits(array: Any, buffer: int) -> np.ndarray:
    skipped_bytes, skipped_bits = divmod(array.offset, 8)
    packed = np.frombuffer(array.buffers()[buffer], np.uint8)[skipped_bytes:]
    return np.unpackbits(packed, count=skipped_bits + len(array), bitorder="little")[skipped_bits:].view(bool)
