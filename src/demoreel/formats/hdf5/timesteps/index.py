"""The index of a file that has a group for every step: its episodes, its steps, and the fields that each step has."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from demoreel.dataset.field import TEXT, TEXT_FIELD, Field, as_text
from demoreel.dataset.small_columns import is_small
from demoreel.errors import Problem
from demoreel.formats.conventions import stored_kind
from demoreel.formats.hdf5.files import H5PY_ERRORS, members
from demoreel.storage.cache import Entry
from demoreel.storage.files import SourceFile, natural_key

_EPISODE = re.compile(rb"episode_[0-9]+(_.*)?")
STEP = re.compile(rb"timestep_(-?[0-9]{1,18})")
DUPLICATE = re.compile(rb"timestep_[0-9]+_.*", re.DOTALL)  # the recorder's suffix is `_dupK`
NO_ADDRESS = 0  # of what is reached through a soft or external link, and so may lie in another file
_MOST_OUTER_GROUPS = 32
# A dtype's `str` and a shape. The recorder's mark for no value has a form of its own.
Form = tuple[str, tuple[int, ...]]
NO_VALUE: Form = ("", ())
# A row's status. From FAULTY up it numbers the causes that the index lists.
PRESENT, ABSENT, FAULTY = 0, 1, 2
THROUGH_H5PY = -1  # in place of an offset: the value is compressed, converted, or in another file
DAMAGED = -1  # in place of a layout, for a step whose group cannot be listed


class IndexedEpisode(NamedTuple):
    path: str
    steps: int
    task: str
    duplicates: list[str]


class StepFields(NamedTuple):
    """Which fields each step has, and where their headers lie."""

    layouts: list[list[str]]  # the distinct lists of fields that steps have
    layout_of_row: np.ndarray
    addresses: np.ndarray  # row after row, one for each field of its layout

    def places(self, key: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows that have this field, or may have it but could not be listed, and its address in each."""
        # The last entry of each table is that of DAMAGED.
        counts = np.array([*map(len, self.layouts), 0])[self.layout_of_row]
        positions = np.array([*(keys.index(key) if key in keys else -1 for keys in self.layouts), -1])
        positions = positions[self.layout_of_row]
        has_it = positions >= 0
        addresses = np.full(len(counts), NO_ADDRESS, np.uint64)
        addresses[has_it] = self.addresses[(counts.cumsum() - counts + positions)[has_it]]
        rows = np.flatnonzero(has_it | (self.layout_of_row == DAMAGED))
        return rows, addresses[rows]


@dataclass(frozen=True)
class FileIndex:
    """The index of one file. Its rows are its steps, episode after episode."""

    file: SourceFile
    linked: list[SourceFile]  # other files that its links lead to
    episodes: list[IndexedEpisode]
    paths: np.ndarray  # of each row's group, as bytes
    numbers: np.ndarray  # the M of each row's `timestep_M`
    step_fields: StepFields
    forms: dict[str, Counter[Form]]
    missing: list[Problem]

    @classmethod
    def from_entry(cls, file: SourceFile, entry: Entry) -> "FileIndex":
        meta, arrays = entry.meta, entry.arrays
        forms = {
            key: Counter({(dtype, tuple(shape)): count for dtype, shape, count in found})
            for key, found in meta["forms"].items()
        }
        return cls(
            file=file,
            linked=sorted(SourceFile(*other) for other in meta["also_depends_on"]),
            episodes=[IndexedEpisode(*episode) for episode in meta["episodes"]],
            paths=arrays["paths"],
            numbers=arrays["numbers"],
            step_fields=StepFields(meta["layouts"], arrays["layouts"], arrays["addresses"]),
            forms=forms,
            missing=meta["missing"],
        )


def episode_paths(file_id: Any) -> list[bytes]:
    """List the episodes in natural order. Early recordings keep them in a group that is named after the task."""
    top = members(file_id)
    paths = [name for name in top if _EPISODE.fullmatch(name)]
    if not paths and len(top) <= _MOST_OUTER_GROUPS:
        for outer in top:
            with suppress(*H5PY_ERRORS):  # not a group
                paths += [b"%s/%s" % (outer, name) for name in members(file_id, outer) if _EPISODE.fullmatch(name)]
    return sorted(paths, key=lambda path: natural_key(as_text(path)))


def without_leading_ones(shape: Sequence[int]) -> tuple[int, ...]:
    """Drop the first axes of length 1, which a simulator that runs a batch of one leaves on some values."""
    first = next((axis for axis, size in enumerate(shape) if size != 1), len(shape))
    return tuple(shape[first:])


def field_for(key: str, forms: Counter[Form]) -> Field:
    """Make a field with the commonest shape of its steps, in a dtype that holds each variant of that."""
    families: dict[tuple[bool, tuple[int, ...]], Counter[Form]] = {}
    for form, count in forms.items():
        if form != NO_VALUE:
            families.setdefault((form[0] == TEXT.str, without_leading_ones(form[1])), Counter())[form] = count
    if not families:
        return TEXT_FIELD
    variants = max(families.values(), key=Counter.total)
    shape = min((shape for _, shape in variants), key=len)
    commonest = np.dtype(variants.most_common(1)[0][0][0])
    if commonest == TEXT:
        return Field(shape, TEXT, "text")
    field = Field(shape, commonest, stored_kind(key, shape, commonest))
    # One odd frame should not widen a whole camera.
    return Field(shape, np.result_type(*(dtype for dtype, _ in variants))) if is_small(field) else field
