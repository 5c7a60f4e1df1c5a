"""Make the footer that a Parquet file lacks, from the headers of its pages.

Only the footer names the columns and says where they lie. So the caller says what columns it expects, the pages must
hold just the numbers and sizes of values that follow from that, and the caller is shown each row group to judge it.
"""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any, NamedTuple

import pyarrow.parquet as pq

from demoreel.errors import DamageError
from demoreel.formats.lerobot import tables
from demoreel.formats.lerobot.tables import MAGIC, FooterlessFile
from demoreel.storage import limits, thrift
from demoreel.storage.files import SourceFile
from demoreel.storage.thrift import BINARY, I32, I64, LIST, STRUCT, Struct, Typed

# The numbers in this module are those of parquet.thrift.
_DATA_PAGE, _DICTIONARY_PAGE, _DATA_PAGE_V2 = 0, 2, 3
_HEADER_FIELDS = {_DATA_PAGE: 5, _DICTIONARY_PAGE: 7, _DATA_PAGE_V2: 8}
_BY_DICTIONARY = (2, 8)
_CODECS = (1, 6, 2, 0)  # Snappy, Zstandard, gzip and none
_TYPES = ("BOOLEAN", "INT32", "INT64", "INT96", "FLOAT", "DOUBLE", "BYTE_ARRAY", "FIXED_LEN_BYTE_ARRAY")
_VALUE_BYTES = {"INT32": 4, "INT64": 8, "FLOAT": 4, "DOUBLE": 8, "FIXED_LEN_BYTE_ARRAY": 2}  # the last are half floats
_HEADER_BYTES = (1 << 8, 1 << 12, 1 << 16)  # read in turn; a header holds its page's least and greatest value
_ABSENT = Typed(0, None)
_FOOTER_END = 8  # its length and the magic


class _Page(NamedTuple):
    start: int  # of its header
    stop: int
    values: int
    unpacked_bytes: int
    is_dictionary: bool
    uses_dictionary: bool


class _Leaf(NamedTuple):
    """One stored column. `width` is the number of its values in a row, or None if that varies."""

    path: str
    physical_type: str
    width: int | None


class _Group(NamedTuple):
    rows: int
    chunks: list[Sequence[_Page]]
    end: int  # the number of the page after it


def with_footer(
    file: SourceFile, schema: Any, widths: dict[str, int | None], is_true: Callable[[Any], bool], leading: bool = False
) -> FooterlessFile | None:
    """Return the file with a footer for its whole row groups, up to the first that is not, or None if it has none.

    `widths` has the values in a row of each column of the Arrow `schema` where that is not one. `is_true` is given each
    group as a table. With `leading`, other columns may follow those of the schema.
    """
    empty = io.BytesIO()
    pq.write_table(schema.empty_table(), empty)
    size = int.from_bytes(empty.getvalue()[-_FOOTER_END : -len(MAGIC)], "little")
    template, _ = thrift.read_struct(empty.getvalue()[-_FOOTER_END - size :])
    stored = pq.read_metadata(empty).schema
    leaves = [
        _Leaf(leaf.path, leaf.physical_type, widths.get(_column_of(leaf.path, schema.names), 1))
        for leaf in map(stored.column, range(len(stored)))
    ]

    def mended(groups: list[_Group], codec: int) -> FooterlessFile:
        return FooterlessFile.of(file, _footer(template, leaves, groups, codec))

    def holds(group: _Group, codec: int) -> bool:
        with suppress(DamageError), tables.parquet(mended([group], codec)) as opened:
            table = opened.read(use_threads=False)
            table.validate(full=True)
            return len(table) == group.rows and is_true(table)
        return False

    pages, groups, codecs, at = list(_pages(file)), list[_Group](), list(_CODECS), 0
    while at < len(pages):
        options = ((group, codec) for group in _groups_at(pages, at, leaves) for codec in codecs)
        if found := next((option for option in options if holds(*option)), None):
            groups.append(found[0])
            at, codecs = found[0].end, [found[1]]
        elif leading:
            at += 1
        else:
            break
    return mended(groups, codecs[0]) if groups else None


def _column_of(path: str, names: Sequence[str]) -> str:
    return max((name for name in names if f"{path}.".startswith(f"{name}.")), key=len)


def _pages(file: SourceFile) -> Iterator[_Page]:
    """Yield the pages that are there in full."""
    at = len(MAGIC)
    if file.size < at or file.open().read(0, at) != MAGIC:
        return
    while found := _struct_at(file, at):
        header, size = found
        if _number(header, 1) is None and header.get(3, _ABSENT).kind == STRUCT:
            at += size  # before version 18, Arrow described each column chunk after its pages too
        elif (page := _page(header, at, size)) and page.stop <= file.size:
            yield page
            at = page.stop
        else:
            return


def _struct_at(file: SourceFile, at: int) -> tuple[Struct, int] | None:
    for size in _HEADER_BYTES:
        try:
            return thrift.read_struct(bytes(file.open().read(at, min(size, file.size - at))))
        except IndexError:
            continue
        except ValueError:
            break
    return None


def _number(struct: Struct, field: int) -> int | None:
    kind, value = struct.get(field, _ABSENT)
    return value if kind == I32 and 0 <= value < 1 << 31 else None


def _page(header: Struct, start: int, size: int) -> _Page | None:
    kind, unpacked, packed = (_number(header, field) for field in (1, 2, 3))
    own = header.get(_HEADER_FIELDS.get(kind, 0)) if kind is not None else None
    if own is None or own.kind != STRUCT or unpacked is None or packed is None:
        return None
    values, encoding = _number(own.value, 1), _number(own.value, 4 if kind == _DATA_PAGE_V2 else 2)
    if values is None or unpacked > limits.MAX_EXPANSION * packed:
        return None
    return _Page(start, start + size + packed, values, unpacked, kind == _DICTIONARY_PAGE, encoding in _BY_DICTIONARY)


def _groups_at(pages: list[_Page], at: int, leaves: list[_Leaf]) -> Iterator[_Group]:
    """Yield each way in which the pages from `at` make a row group. No header says where a column ends."""
    known = next(number for number, leaf in enumerate(leaves) if leaf.width)
    if (before := _group_of(0, pages, at, leaves[:known])) is None or before.end >= len(pages):
        return
    first = before.end + pages[before.end].is_dictionary
    stop = next((number for number in range(first, len(pages)) if pages[number].is_dictionary), len(pages))
    for values in accumulate(page.values for page in pages[first:stop]):
        rows, rest = divmod(values, leaves[known].width or 1)
        if 0 < rows <= limits.MAX_EPISODE_STEPS and not rest and (group := _group_of(rows, pages, at, leaves)):
            yield group


def _group_of(rows: int, pages: list[_Page], at: int, leaves: list[_Leaf]) -> _Group | None:
    chunks: list[Sequence[_Page]] = []
    for leaf in leaves:
        if at >= len(pages) or not _begins(leaf, pages[at]):
            return None
        stop, values = at + pages[at].is_dictionary, 0
        while stop < len(pages) and not pages[stop].is_dictionary:
            if values >= rows * leaf.width if leaf.width else values and not pages[stop].uses_dictionary:
                break
            values += pages[stop].values
            stop += 1
        if not values or (leaf.width and values != rows * leaf.width):
            return None
        chunks.append(pages[at:stop])
        at = stop
    return _Group(rows, chunks, at)


def _begins(leaf: _Leaf, page: _Page) -> bool:
    """Numbers must come with a dictionary, whose size proves how wide they are. Flags never have one."""
    if leaf.physical_type in _VALUE_BYTES:
        return page.is_dictionary and page.unpacked_bytes == page.values * _VALUE_BYTES[leaf.physical_type]
    return not page.is_dictionary if leaf.physical_type == "BOOLEAN" else page.is_dictionary or not page.uses_dictionary


def _footer(template: Struct, leaves: list[_Leaf], groups: list[_Group], codec: int) -> bytes:
    described = []
    for group in groups:
        chunks = [_chunk(leaf, pages, codec) for leaf, pages in zip(leaves, group.chunks, strict=True)]
        size = sum(page.unpacked_bytes for pages in group.chunks for page in pages)
        described.append(Typed(STRUCT, {1: Typed(LIST, chunks), 2: Typed(I64, size), 3: Typed(I64, group.rows)}))
    footer = template | {3: Typed(I64, sum(group.rows for group in groups)), 4: Typed(LIST, described)}
    return thrift.encode(STRUCT, footer)


def _chunk(leaf: _Leaf, pages: Sequence[_Page], codec: int) -> Typed:
    start, data = pages[0].start, [page for page in pages if not page.is_dictionary]
    described = {
        1: Typed(I32, _TYPES.index(leaf.physical_type)),
        2: Typed(LIST, [Typed(I32, 0)]),  # the encodings, which a reader takes from each page
        3: Typed(LIST, [Typed(BINARY, leaf.path.encode())]),
        4: Typed(I32, codec),
        5: Typed(I64, sum(page.values for page in data)),
        6: Typed(I64, sum(page.unpacked_bytes for page in pages)),
        7: Typed(I64, pages[-1].stop - start),
        9: Typed(I64, data[0].start),
    }
    described |= {11: Typed(I64, start)} if pages[0].is_dictionary else {}
    return Typed(STRUCT, {2: Typed(I64, start), 3: Typed(STRUCT, described)})
