"""Decide which arrays of HDF5 files are fields, and make a column of each."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from demoreel.dataset.column import Column, DecodedColumn, Gap, read_values, runs, starts_of
from demoreel.dataset.field import TEXT, Field, array_kind, picture_kind
from demoreel.dataset.small_columns import SmallColumns, episode_values, is_small, mixed_types
from demoreel.errors import DamageError, Problem, counted
from demoreel.formats.conventions import is_channels_first, stored_kind, with_channels_last
from demoreel.formats.hdf5.episodes import ENDS_KEYS, Episodes, block_name, leaf_of_each_block, leaves_by_key
from demoreel.formats.hdf5.index import Form, Index
from demoreel.formats.hdf5.metadata import MAX_META_ARRAY_BYTES
from demoreel.formats.hdf5.rows import raw_colours, read_band, read_leaf, read_rows, row_bytes
from demoreel.formats.large_chunks import LARGE_CHUNK_BYTES, LargeChunks
from demoreel.storage import limits

# Rows that are used one by one are read in blocks of about this size, so that they share reads and chunks.
_BLOCK_BYTES = 4 << 20
# A read of fewer rows than this is taken for a shuffled sample, which would not repay putting tiles together.
_FEWEST_SCANNED = 4
_LARGEST_BAND_BYTES = 4 << 30  # HDF5's own limit for one chunk


@dataclass(frozen=True)
class StoredField:
    """A field, and for each episode the leaf that holds it and the row at which the episode starts there."""

    field: Field
    column_type: "type[_Arrays | _Frames]"
    leaves: np.ndarray
    first_rows: np.ndarray
    starts: np.ndarray
    gaps: dict[int, Gap]
    notes: list[Problem]

    def first_values(self, index: Index, episode: int, count: int) -> np.ndarray:
        """Read the first steps of an episode as they are stored, without loading the whole field."""
        return read_leaf(index, self.leaves[episode], self.first_rows[episode] + np.arange(count))


def find_fields(
    index: Index, episodes: Episodes, missing: list[Problem]
) -> tuple[dict[str, StoredField], dict[str, str | Problem]]:
    """Return the fields, and for each other key why it is none. Rows that a field lacks are added to `missing`."""
    fields, blocks = {}, len(episodes.blocks)
    unread: dict[str, str | Problem] = {}
    is_cut = np.bincount(episodes.block_numbers, minlength=blocks) > 1
    for key, leaves in leaves_by_key(episodes.blocks).items():
        found: StoredField | Problem | str = f"only {len(leaves):,} of {blocks:,} episodes have it"
        if key in ENDS_KEYS:
            unread[key] = "it marks where episodes end"
            continue
        if 2 * len(leaves) >= blocks:
            found = _Candidate(index, episodes, key, leaf_of_each_block(leaves, blocks), is_cut).settle(missing)
        if isinstance(found, Problem):
            unread[key] = found
        elif isinstance(found, str):
            is_loss = _is_loss(index, key, leaves, episodes.block_steps)
            unread[key] = Problem(found, "unread-field") if is_loss else found
        else:
            fields[key] = found
    return fields, unread


def _is_loss(index: Index, key: str, leaves: dict[int, int], steps: np.ndarray) -> bool:
    """Whether an array that is no field is more than a setting, for which the episodes' meta is the right place."""
    records, steps = index.leaves[list(leaves.values())], steps[list(leaves)]
    for number in np.unique(records["form"]).tolist():
        form, rows = index.forms[number], max(1, int(records["rows"][records["form"] == number].max()))
        if form.why_unread or rows * (field := field_of(key, form)).nbytes > MAX_META_ARRAY_BYTES:
            return True
        if field.is_picture and len(field.shape) == 3 and rows > 1:
            return True
    return bool(np.ptp(steps) and np.ptp(records["rows"]) and (2 * records["rows"] > steps).all())


def field_of(key: str, form: Form) -> Field:
    if form.frame is not None:
        shape, dtype = form.frame[0], np.dtype(form.frame[1])
        kind = array_kind(key, shape, dtype)
        return Field(shape, dtype, picture_kind(key) if kind == "numeric" else kind)
    if form.content == "text":
        return Field(form.shape, TEXT, "text")
    shape, dtype = form.shape, np.dtype(form.dtype).newbyteorder("=")
    names = form.names if form.names and shape == (len(form.names),) else None
    return Field(shape, np.dtype(dtype.str), stored_kind(key, shape, dtype), names)


def _family(key: str, field: Field) -> object:
    """Return what must be equal for leaves to share a column. Pictures may differ in size, as windows resize them."""
    if field.is_picture and not is_channels_first(key, field.shape, field.dtype):
        return "picture", field.shape[2:]
    return field.kind == "text", field.shape


class _Candidate:
    """The arrays of one key in all blocks, which may or may not make a field."""

    def __init__(self, index: Index, episodes: Episodes, key: str, leaves: np.ndarray, is_cut: np.ndarray) -> None:
        self._index, self._episodes, self._key, self._leaves = index, episodes, key, leaves
        self._present = leaves >= 0
        self._records = index.leaves[leaves]
        if episodes.padded:
            self._records["rows"] -= np.isin(leaves, episodes.padded)
        self._extra = np.where(self._present, self._records["rows"] - episodes.block_steps, -1)
        self._fits = (self._extra == 0) | ((self._extra == 1) & ~is_cut)

    def settle(self, missing: list[Problem]) -> StoredField | Problem | str:
        """Return the field, or the reason why this key is none."""
        forms = Counter(self._records["form"][self._present].tolist())
        fields = {n: field_of(self._key, self._index.forms[n]) for n in forms if not self._index.forms[n].why_unread}
        if not fields:
            return self._index.forms[next(iter(forms))].why_unread
        if not self._has_row_per_step():
            block = int((self._present & ~self._fits).argmax())
            rows, steps = int(self._records["rows"][block]), int(self._episodes.block_steps[block])
            found = f"{counted(rows, 'row')} for {counted(steps, 'step')}; " if rows >= 0 else ""
            return f"it does not have one row per step ({found}if small, it is in each episode's meta)"
        families: Counter[object] = Counter()
        for number, field in fields.items():
            families[_family(self._key, field)] += forms[number]
        family, count = families.most_common(1)[0]
        if 2 * count < len(self._leaves):
            return Problem("its shape differs from episode to episode", "uneven-field")
        usable = {
            n: fields[n] for n, _ in forms.most_common() if n in fields and _family(self._key, fields[n]) == family
        }
        return self._stored(usable, missing)

    def _has_row_per_step(self) -> bool:
        surplus = 2 * int(self._fits.sum()) - len(self._fits)
        # On a tie, an array of fixed length has merely met episodes of that length.
        is_fixed = self._present.all() and np.ptp(self._records["rows"]) == 0
        return surplus > 0 or (surplus == 0 and not is_fixed)

    def _stored(self, usable: dict[int, Field], missing: list[Problem]) -> StoredField:
        episodes, blocks = self._episodes, self._episodes.block_numbers
        field, fields = next(iter(usable.values())), usable.values()
        field = replace(
            field,
            dtype=np.result_type(*{other.dtype for other in fields}),
            names=field.names if all(other.names in (None, field.names) for other in fields) else None,
        )
        matches = self._present & np.isin(self._records["form"], list(usable))
        where = self._index.where(self._leaves[matches][0])
        limits.require_step_size(where, field.shape, field.dtype.itemsize)
        # Too few rows are taken to be the first ones. Too many cannot be told apart from another rate.
        readable = np.where(matches & (self._fits | (self._extra < 0)), self._records["written"], 0)
        is_whole = episodes.lengths == episodes.block_steps[blocks]
        counts = episodes.lengths + (is_whole & (self._extra == 1)[blocks])
        available = np.maximum(readable[blocks] - episodes.first_rows, 0)
        short = np.flatnonzero(available < counts).tolist()
        reasons = {block: self._shortfall(block, field, matches[block]) for block in blocks[short].tolist()}
        missing += reasons.values()
        missing += map(self._empty_frames, np.flatnonzero(matches & (self._records["empty_frames"] > 0)).tolist())
        gaps = {episode: Gap(int(available[episode]), reasons[blocks[episode]]) for episode in short}
        notes, starts = self._mixed_types(usable, field), starts_of(counts)
        column_type = _column_type([self._index.forms[number] for number in usable])
        return StoredField(field, column_type, self._leaves[blocks], episodes.first_rows, starts, gaps, notes)

    def _mixed_types(self, usable: dict[int, Field], field: Field) -> list[Problem]:
        if all(other.dtype == field.dtype for other in usable.values()):
            return []
        episodes = self._episodes
        forms = self._records["form"].tolist()
        stored = {
            episode: (self._path(block), usable[forms[block]].dtype)
            for episode, block in zip(episodes.ids, episodes.block_numbers.tolist(), strict=True)
            if self._present[block] and forms[block] in usable
        }
        return mixed_types(self._key, stored, field.dtype)

    def _empty_frames(self, block: int) -> Problem:
        count, episodes = int(self._records["empty_frames"][block]), self._episodes
        first, stop = episodes.block_numbers.searchsorted((block, block + 1)).tolist()
        text = f"{self._index.where(self._leaves[block])} has {counted(count, 'empty frame')}."
        episode = episodes.ids[first] if stop - first == 1 else None
        return Problem(text, "empty-frame", file=self._path(block), episode=episode, field=self._key, frames=count)

    def _path(self, block: int) -> str:
        return self._index.parts[self._episodes.blocks[block].part].file.path

    def _shortfall(self, block: int, field: Field, matches: bool) -> Problem:
        problem = partial(Problem, file=self._path(block))
        if not self._present[block]:
            where = block_name(self._index, self._episodes.blocks[block])
            return problem(f"{where} lacks {self._key!r}, which other episodes have.", "missing-field")
        leaf, record = self._leaves[block], self._records[block]
        where, form = self._index.where(leaf), self._index.form(leaf)
        if form.why_unread:
            return problem(f"{where} cannot be read, because {form.why_unread}.", "missing-field")
        if not matches:
            text = f"{where} has steps of {form.content} {form.shape}, but the field is {field.kind} {field.shape}."
            return problem(text, "changing-field", expected=field.shape, found=form.shape)
        rows, steps = max(int(record["rows"]), 0), int(self._episodes.block_steps[block])
        if not self._fits[block]:
            text = f"{where} has {counted(rows, 'row')} for {counted(steps, 'step')}."
            return problem(text, "missing-rows" if rows < steps else "wrong-rows", expected=steps, found=rows)
        text = f"{where} has room for {rows:,} rows, but was not written from row {record['written']:,} on."
        return problem(text, "missing-rows", expected=rows, found=record["written"])


def make_column(index: Index, key: str, stored: StoredField, small: SmallColumns) -> Column:
    column = stored.column_type(index, stored)
    if isinstance(column, _Frames):
        return column
    if is_small(stored.field):
        return small.make(key, stored.field, stored.starts, partial(episode_values, column), stored.gaps)
    return with_channels_last(key, column)


def column_of_leaves(index: Index, key: str, leaves: np.ndarray, small: SmallColumns) -> Column:
    """Make a column in which each of these like arrays is an episode, with all its written rows."""
    records = index.leaves[leaves]
    forms = [index.forms[number] for number, _ in Counter(records["form"].tolist()).most_common()]
    fields = [field_of(key, form) for form in forms]
    field = replace(fields[0], dtype=np.result_type(*{other.dtype for other in fields}))
    starts = starts_of(records["written"])
    stored = StoredField(field, _column_type(forms), leaves, np.zeros(len(leaves), np.int64), starts, {}, [])
    return make_column(index, key, stored, small)


def _column_type(forms: list[Form]) -> "type[_Arrays | _Frames]":
    encoded = [form.frame is not None for form in forms]
    is_mixed = any(encoded) or len({form.shape for form in forms}) > 1
    return _EncodedFrames if all(encoded) else _Frames if is_mixed else _Arrays


class _LeafColumn(Column):
    """A column whose rows are those of one leaf for each episode."""

    keeps_place = True

    def __init__(self, index: Index, stored: StoredField) -> None:
        super().__init__(stored.field, stored.starts, stored.gaps)
        self._index, self._stored = index, stored
        self._bands = LargeChunks[np.ndarray]()

    @cached_property
    def _large_leaves(self) -> frozenset[int]:
        """The leaves in which to read one row is to unpack many others."""
        leaves = self._stored.leaves[self._stored.leaves >= 0]
        heights = self._index.leaves["chunk_rows"][leaves]
        row_size = max(1, self.field.nbytes)
        large = leaves[(heights > max(1, LARGE_CHUNK_BYTES // row_size)) & (heights <= _LARGEST_BAND_BYTES // row_size)]
        forms = {leaf: self._index.form(leaf) for leaf in np.unique(large).tolist()}
        return frozenset(
            leaf for leaf, form in forms.items() if form.content == "numbers" and not form.storage.startswith("raw")
        )

    def chunks(self, rows: np.ndarray) -> np.ndarray:
        leaves, places = self._places(rows)
        return (leaves.astype(np.int64) << 32) + places // self._chunk_heights(leaves)

    def _chunk_heights(self, leaves: np.ndarray) -> np.ndarray:
        """Count the rows that are unpacked together in each of these leaves."""
        records = self._index.leaves.take(leaves)
        is_raw = [self._index.forms[number].storage == "raw" for number in records["form"].tolist()]
        return np.where(is_raw, 1, records["chunk_rows"])

    def _by_band(
        self, leaves: np.ndarray, places: np.ndarray
    ) -> Iterator[tuple[slice, Callable[[], np.ndarray] | None, np.ndarray]]:
        """Split rows into stretches of one leaf. One in a large chunk comes with its values, and its rows in them."""
        for start, stop in runs(leaves):
            leaf, own = leaves.item(start), places[start:stop]
            if leaf not in self._large_leaves:
                yield slice(start, stop), None, own
                continue
            form, record = self._index.form(leaf), self._index.leaves[leaf]
            height = int(record["chunk_rows"])
            for first, last in runs(own // height):
                band, within, values = own.item(first) // height, own[first:last] % height, None
                if form.tile == form.shape or last - first >= _FEWEST_SCANNED or (leaf, band) in self._bands:
                    unpack = partial(read_band, self._index, leaf, band)
                    written = min(height, int(record["written"]) - band * height)
                    values = self._bands.share((leaf, band), unpack, within, written)
                yield slice(start + first, start + last), values, within

    def _as_stored(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each row's leaf, and the row as that leaf holds it."""
        leaves, places = self._places(rows)
        for stretch, band, within in self._by_band(leaves, places):
            leaf, own = leaves.item(stretch.start), places[stretch]
            if band:
                yield from ((leaf, band()[row, ...].copy()) for row in within.tolist())  # a view would pin the chunk
            else:
                for block in self._blocks(leaves[stretch], own):
                    yield from ((leaf, row) for row in read_leaf(self._index, leaf, own[block]))

    def _places(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the leaf of each row, and its row there."""
        episodes, steps = self.locate(rows)
        return self._stored.leaves[episodes], self._stored.first_rows[episodes] + steps

    def _blocks(self, leaves: np.ndarray, places: np.ndarray) -> Iterator[slice]:
        """Split rows into blocks. Those that share a compressed chunk stay together, so it is unpacked once."""
        start = 0
        for _, stop in runs(leaves, places // self._chunk_heights(leaves)):
            if (stop - start) * self.field.nbytes >= _BLOCK_BYTES or stop == len(leaves):
                yield slice(start, stop)
                start = stop


class _Arrays(_LeafColumn):
    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        leaves, places = self._places(rows)
        if not self._large_leaves:
            read_rows(self._index, leaves, places, out)
            return
        order = np.lexsort((places, leaves))
        for stretch, band, within in self._by_band(leaves[order], places[order]):
            slots = order[stretch]
            out[slots] = band()[within] if band else read_leaf(self._index, leaves.item(slots[0]), places[slots])

    def each(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        if self._large_leaves:
            yield from (np.asarray(row, self.field.dtype) for _, row in self._as_stored(rows))
        else:
            for block in self._blocks(*self._places(rows)):
                yield from read_values(self, rows[block])


class _Frames(_LeafColumn, DecodedColumn):
    """Frames that are encoded in some episodes, or not all of one size."""

    def is_encoded_in(self, episode: int) -> bool:
        leaf = self._stored.leaves.item(episode)
        return leaf >= 0 and self._index.form(leaf).frame is not None

    def each(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        from demoreel.media.images import decode_image

        for leaf, row in self._as_stored(rows):
            if self._index.form(leaf).frame is None:
                yield row.astype(self.field.dtype, copy=False)
            elif (frame := raw_colours(self._index.paths[leaf], row)) is not None:
                yield frame
            else:
                yield decode_image(row_bytes(row), self._index.where(leaf), self.field.shape[2])


class _EncodedFrames(_Frames):
    is_encoded = True

    def encoded(self, rows: np.ndarray) -> Iterator[bytes | bytearray]:
        """Yield each row's JPEG or PNG file, without padding."""
        for leaf, row in self._as_stored(rows):
            if raw_colours(self._index.paths[leaf], row) is not None:
                raise DamageError(f"{self._index.where(leaf)} holds a frame as raw pixels, and not as a file.")
            if not (data := row_bytes(row)):
                raise DamageError(f"{self._index.where(leaf)} holds an empty frame: the recorder stored no image.")
            yield data
