"""Columns that are small enough to hold whole: one contiguous array each, so that a batch is one `take`."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from demoreel.dataset.column import NO_HOLES, Column, Gap, Holes, WrappedColumn, read_values, runs
from demoreel.dataset.field import TEXT, TEXT_FIELD, Field, as_text
from demoreel.errors import DamageError, DataError, Problem
from demoreel.kernels import library
from demoreel.runtime.threads import Once
from demoreel.storage.cache import Cache, Draft, Entry, Pieces, release_pages

SMALL_STEP_BYTES = 1024
_BLOCK_BYTES = 4 << 20
_MANY_ROWS = 4096  # fewer do not repay a call through ctypes
# One episode of a field: its readable rows (masked where the recorder marked them absent), or why there are none.
EpisodeValues = np.ndarray | DataError


def is_small(field: Field) -> bool:
    return field.kind == "text" or (field.nbytes <= SMALL_STEP_BYTES and not field.is_picture)


@dataclass(frozen=True)
class _Held:
    values: np.ndarray  # for text, positions in `words`
    words: np.ndarray | None
    absent: np.ndarray | None


class SmallColumn(Column):
    """A column that is loaded whole on first use. Text is held as numbers and a list of the distinct strings."""

    in_memory = True

    def __init__(
        self,
        field: Field,
        starts: np.ndarray,
        load: Callable[[], Entry],
        gaps: Mapping[int, Gap] | None = None,
        holes: Holes = NO_HOLES,
    ) -> None:
        super().__init__(field, starts, gaps)
        self._holes = holes
        self._held = Once(lambda: self._hold(load()))

    def prepare(self) -> None:
        self._held()

    def release(self) -> None:
        release_pages(self._held().values)

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        held = self._held()
        self._require_readable(rows)
        if held.words is None:
            take_rows(held.values, rows, out)
        else:
            out[...] = held.words[held.values[rows]]

    def holes(self) -> Holes:
        return self._holes

    def _require_readable(self, rows: np.ndarray) -> None:
        self.holes().require_readable(rows)
        if self.gaps:
            self.locate(rows)

    def absent(self, rows: np.ndarray) -> np.ndarray | None:
        absent = self._held().absent
        return None if absent is None else absent[rows]

    def _hold(self, entry: Entry) -> _Held:
        self.gaps = {**self.gaps, **{episode: Gap(0, reason) for episode, reason in entry.meta.get("faults", [])}}
        values, absent = entry.arrays["values"], None
        if spans := entry.meta.get("absent"):
            absent = np.zeros(len(values), bool)
            for start, stop in spans:
                absent[start:stop] = True
        words = np.array(entry.meta["words"], TEXT) if self.field.kind == "text" else None
        return _Held(values, words, absent)


class RowStatus:
    """The rows that are absent or damaged, from the array "status" of a cache entry, which has a code for each row.

    A row with the code 0 has its value, one from `first_damaged` up is damaged, and one in between is absent. `load`
    gives the entry, and `reason` words why a row cannot be read.
    """

    def __init__(
        self, field: Field, load: Callable[[], Entry], first_damaged: int, reason: Callable[[int], Problem]
    ) -> None:
        self.entry = Once(load)
        self._first_damaged, self._reason = first_damaged, reason
        self._first_refused = first_damaged if field.dtype.kind in "fc" else 1  # an absent float reads as NaN

    @cached_property
    def holes(self) -> Holes:
        return Holes.where(self.entry().arrays["status"] >= self._first_refused, self._reason)

    def absent(self, rows: np.ndarray) -> np.ndarray | None:
        return None if self._is_absent is None else self._is_absent[rows]

    @cached_property
    def _is_absent(self) -> np.ndarray | None:
        status = self.entry().arrays["status"]
        is_absent = (status > 0) & (status < self._first_damaged)
        return is_absent if is_absent.any() else None


class MarkedColumn(SmallColumn):
    """A small column whose cache entry has the status of each row beside the values."""

    def __init__(
        self, field: Field, starts: np.ndarray, status: RowStatus, gaps: Mapping[int, Gap] | None = None
    ) -> None:
        super().__init__(field, starts, status.entry, gaps)
        self._status = status

    def holes(self) -> Holes:
        return self._status.holes

    def absent(self, rows: np.ndarray) -> np.ndarray | None:
        return self._status.absent(rows)


def plain_array(column: Column) -> np.ndarray | None:
    """Return the array of numbers that a column copies its rows from, unless a read may do more than that or fail."""
    inner = column
    while isinstance(inner, WrappedColumn) and type(inner).read is WrappedColumn.read:
        inner = inner.inner
    if not isinstance(inner, SmallColumn) or column.field.kind != "numeric":
        return None
    values = inner._held().values
    is_whole = not column.gaps and not column.holes() and column.absent(column.starts[:0]) is None
    return values if is_whole and (values.shape[1:], values.dtype) == (column.field.shape, column.field.dtype) else None


def take_rows(values: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """Fill `out` with `values[rows]`. NumPy has fast loops only for rows of a few sizes, so C takes the others."""
    size = values[:1].nbytes if len(rows) >= _MANY_ROWS else 0
    if size > 4 and size not in (8, 16, 32) and _is_plain_copy(values, rows, out):
        rows = np.ascontiguousarray(rows, np.int64)
        if not library().take_rows(values.ctypes.data, len(values), size, rows.ctypes.data, len(rows), out.ctypes.data):
            raise IndexError(f"A row is not one of the {len(values):,} that there are.")
    else:
        values.take(rows, 0, out, "wrap")  # rows are in range; the default mode would copy `out` twice


def _is_plain_copy(values: np.ndarray, rows: np.ndarray, out: np.ndarray) -> bool:
    is_alike = (out.shape, out.dtype) == ((rows.size, *values.shape[1:]), values.dtype) and not out.dtype.hasobject
    return is_alike and values.flags.c_contiguous and out.flags.carray


def episode_text(texts: Sequence[str], starts: np.ndarray) -> SmallColumn:
    """Make a column of a text that stays the same through each episode."""

    def load() -> Entry:
        codes = np.repeat(np.arange(len(texts), dtype=np.int32), np.diff(starts))
        return Entry({"words": list(texts)}, {"values": codes})

    return SmallColumn(TEXT_FIELD, starts, load)


@dataclass(frozen=True)
class SmallColumns:
    """Makes the small columns of one dataset. Each is gathered from the source once, and from then on is cached."""

    cache: Cache | None  # with None, each is gathered once in every process
    variant: object  # the options that decide which episodes there are
    depends_on: object

    def make(
        self,
        key: str,
        field: Field,
        starts: np.ndarray,
        episodes: Callable[[], Iterable[EpisodeValues]],
        gaps: Mapping[int, Gap] | None = None,
        holes: Holes = NO_HOLES,
    ) -> SmallColumn:
        def load() -> Entry:
            if self.cache is None:
                return _gather(field, starts, episodes(), gaps or {}).in_memory()
            name, depends_on = ("values", self.variant, key), (self.depends_on, field)
            return self.cache.load(name, depends_on, lambda: _gather(field, starts, episodes(), gaps or {}))

        return SmallColumn(field, starts, load, gaps, holes)


def _gather(field: Field, starts: np.ndarray, episodes: Iterable[EpisodeValues], gaps: Mapping[int, Gap]) -> Draft:
    meta: dict[str, Any] = {"faults": [], "absent": []}
    dtype = np.dtype(np.int32) if field.kind == "text" else field.dtype

    def blocks() -> Iterator[np.ndarray]:
        codes: dict[str, int] = {}
        rows = starts.tolist()
        for episode, (start, stop, values) in enumerate(zip(rows[:-1], rows[1:], episodes, strict=True)):
            readable = min(gaps[episode].first_step, stop - start) if episode in gaps else stop - start
            if isinstance(values, DataError):
                meta["faults"].append((episode, values.problem))
                readable = 0
            elif readable:
                if values.shape != (readable, *field.shape):
                    raise AssertionError(f"A reader gave {values.shape} for {readable} rows of {field.shape}.")
                if type(values) is not np.ndarray:
                    absent = np.ma.getmaskarray(values).reshape(readable, -1).any(axis=1)
                    edges = np.flatnonzero(np.diff(absent, prepend=False, append=False)) + start
                    meta["absent"] += edges.reshape(-1, 2).tolist()
                    values = np.ma.filled(values, np.nan)
                if field.kind == "text":
                    numbers = [codes.setdefault(as_text(text), len(codes)) for text in values.flat]
                    values = np.array(numbers, dtype).reshape(values.shape)
                yield values
            if readable < stop - start:
                yield np.zeros((stop - start - readable, *field.shape), dtype)  # in a gap, so never served
        meta["words"] = list(codes)

    return Draft(meta, {"values": Pieces((int(starts[-1]), *field.shape), dtype, blocks())})


def episode_values(column: Column) -> Iterator[EpisodeValues]:
    """Read a column episode by episode, as `SmallColumns.make` takes it. Many episodes are read at once."""
    starts, counts = column.starts[:-1], np.diff(column.starts)
    for episode, gap in column.gaps.items():
        counts[episode] = gap.first_step
    for first, last in runs(starts * max(column.field.nbytes, 64) // _BLOCK_BYTES):
        rows = [np.arange(start, start + n) for start, n in zip(starts[first:last], counts[first:last], strict=True)]
        together = _attempt(column, np.concatenate(rows))
        if isinstance(together, DataError):
            yield from (_attempt(column, of_episode) for of_episode in rows)
        else:
            yield from np.split(together, np.cumsum(counts[first : last - 1]))


def _attempt(column: Column, rows: np.ndarray) -> EpisodeValues:
    try:
        return read_values(column, rows)
    except DamageError as error:
        return error


def mixed_types(key: str, stored: Mapping[str, tuple[str, np.dtype]], read_as: np.dtype) -> list[Problem]:
    """The episodes that store a field in another dtype than most. `stored` has each one's file and dtype, by id."""
    usual = Counter(dtype for _, dtype in stored.values()).most_common(1)[0][0]
    return [
        Problem(
            f"{file} stores {key!r} as {dtype}, and other episodes have {usual}. It is read as {read_as}.",
            "mixed-precision" if {dtype.kind, usual.kind} in ({usual.kind}, {"i", "u"}) else "changing-field",
            file=file,
            episode=episode,
            field=key,
            expected=str(usual),
            found=str(dtype),
        )
        for episode, (file, dtype) in stored.items()
        if dtype != usual
    ]
