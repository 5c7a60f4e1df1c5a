"""Decide which arrays are fields, what a step of each looks like, and where episodes fall short of that."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from demoreel.dataset.column import Gap, starts_of
from demoreel.dataset.field import TEXT, Field, array_kind, picture_kind
from demoreel.errors import counted
from demoreel.formats.conventions import is_channels_first
from demoreel.formats.hdf5.episodes import Episodes, leaves_by_key, place, spread
from demoreel.formats.hdf5.flat import ENDS_KEYS
from demoreel.formats.hdf5.index import Form, Index
from demoreel.storage import limits


@dataclass(frozen=True)
class StoredField:
    """A field, and for each episode the leaf that holds it and the row at which the episode starts there."""

    field: Field
    holds: Literal["arrays", "encoded frames", "mixed frames"]
    leaves: np.ndarray
    first_rows: np.ndarray
    starts: np.ndarray
    gaps: dict[int, Gap]


def find_fields(index: Index, episodes: Episodes, missing: list[str]) -> tuple[dict[str, StoredField], dict[str, str]]:
    """The fields, and why each other key is not one."""
    fields, unread, blocks = {}, {}, len(episodes.blocks)
    is_cut = np.bincount(episodes.block_numbers, minlength=blocks) > 1
    for key, leaves in leaves_by_key(episodes.blocks).items():
        found: StoredField | str = f"only {len(leaves):,} of {blocks:,} episodes have it"
        if key in ENDS_KEYS:
            found = "it marks where episodes end"
        elif 2 * len(leaves) >= blocks:
            found = _Candidate(index, episodes, key, spread(leaves, blocks), is_cut).settle(missing)
        if isinstance(found, str):
            unread[key] = found
        else:
            fields[key] = found
    return fields, unread


def _field_of(key: str, form: Form) -> Field:
    if form.frame is not None:
        return Field(form.frame[0], np.dtype(form.frame[1]), picture_kind(key))
    if form.content == "text":
        return Field(form.shape, TEXT, "text")
    shape, dtype = form.shape, np.dtype(form.dtype).newbyteorder("=")
    seen_as = (*shape[1:], shape[0]) if is_channels_first(key, shape, dtype) else shape
    names = form.names if form.names and shape == (len(form.names),) else None
    return Field(shape, np.dtype(dtype.str), array_kind(key, seen_as, dtype), names)


def _family(key: str, field: Field) -> object:
    """Leaves can share a column if this is equal. Pictures may differ in size, since a window can resize them."""
    if field._is_picture and not is_channels_first(key, field.shape, field.dtype):
        return "picture", field.shape[2:]
    return field.kind == "text", field.shape


class _Candidate:
    """One key over all blocks."""

    def __init__(self, index: Index, episodes: Episodes, key: str, leaves: np.ndarray, is_cut: np.ndarray) -> None:
        self._index, self._episodes, self._key, self._leaves = index, episodes, key, leaves
        self._present = leaves >= 0
        self._records = index.leaves[leaves]
        self._extra = np.where(self._present, self._records["rows"] - episodes.block_steps, -1)
        self._fits = (self._extra == 0) | ((self._extra == 1) & ~is_cut)

    def settle(self, missing: list[str]) -> StoredField | str:
        """The field, or why it is none."""
        forms = Counter(self._records["form"][self._present].tolist())
        fields = {n: _field_of(self._key, self._index.forms[n]) for n in forms if not self._index.forms[n].why_unread}
        if not fields:
            return self._index.forms[next(iter(forms))].why_unread
        if not self._has_row_per_step():
            return "it does not have one row per step (if small, it is in each episode's meta)"
        families: Counter[object] = Counter()
        for number, field in fields.items():
            families[_family(self._key, field)] += forms[number]
        family, count = families.most_common(1)[0]
        if 2 * count < len(self._leaves):
            return "its shape differs from episode to episode"
        usable = {
            n: fields[n] for n, _ in forms.most_common() if n in fields and _family(self._key, fields[n]) == family
        }
        return self._stored(usable, missing)

    def _has_row_per_step(self) -> bool:
        surplus = 2 * int(self._fits.sum()) - len(self._fits)
        # On a tie, an array of fixed length has merely met episodes of that length.
        is_fixed = self._present.all() and np.ptp(self._records["rows"]) == 0
        return surplus > 0 or (surplus == 0 and not is_fixed)

    def _stored(self, usable: dict[int, Field], missing: list[str]) -> StoredField:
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
        missing += [
            f"{self._index.where(leaf)} has {counted(count, 'empty frame')}."
            for leaf, count in self._empty_frames(matches)
        ]
        gaps = {episode: Gap(int(available[episode]), reasons[blocks[episode]]) for episode in short}
        return StoredField(
            field, self._holds(usable), self._leaves[blocks], episodes.first_rows, starts_of(counts), gaps
        )

    def _holds(self, usable: dict[int, Field]) -> Literal["arrays", "encoded frames", "mixed frames"]:
        encoded = {self._index.forms[number].frame is not None for number in usable}
        if encoded == {True}:
            return "encoded frames"
        return "arrays" if encoded == {False} and len({f.shape for f in usable.values()}) == 1 else "mixed frames"

    def _empty_frames(self, matches: np.ndarray) -> list[tuple[int, int]]:
        some = matches & (self._records["empty_frames"] > 0)
        return list(zip(self._leaves[some].tolist(), self._records["empty_frames"][some].tolist(), strict=True))

    def _shortfall(self, block: int, field: Field, matches: bool) -> str:
        if not self._present[block]:
            return f"{place(self._index, self._episodes.blocks[block])} lacks {self._key!r}, which other episodes have."
        leaf, record = self._leaves[block], self._records[block]
        where, form = self._index.where(leaf), self._index.form(leaf)
        if form.why_unread:
            return f"{where} cannot be read, because {form.why_unread}."
        if not matches:
            return f"{where} has steps of {form.content} {form.shape}, but the field is {field.kind} {field.shape}."
        if not self._fits[block]:
            steps = counted(int(self._episodes.block_steps[block]), "step")
            return f"{where} has {counted(max(int(record['rows']), 0), 'row')} for {steps}."
        return f"{where} has room for {record['rows']:,} rows, but was not written from row {record['written']:,} on."
