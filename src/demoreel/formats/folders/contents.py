"""What a file holds, as a tree of dicts, lists and values, and the ways to walk it."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from demoreel.dataset.field import Field
from demoreel.dataset.small_columns import SMALL_STEP_BYTES
from demoreel.errors import Problem
from demoreel.formats.folders.layout import compiled

if TYPE_CHECKING:  # only tables need pyarrow
    from demoreel.formats.folders.tables import Top

NO_OFFSET = -1
STEP_LISTS = ("steps", "frames", "data", "timesteps", "trajectory", "transitions", "records", "samples")


@dataclass(frozen=True)
class Stored:
    """An array, or the bytes of a picture, that is still only in its file."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], Any]
    number: int  # among the file's `stored`, or for HDF5 the leaf of its index
    offset: int = NO_OFFSET  # where its bytes lie, if they do so in C order and unpacked
    is_bytes: bool = False
    hdf5_field: Field | None = None


@dataclass(frozen=True)
class Unread:
    """A value that cannot be a field."""

    why: str


@dataclass
class Contents:
    """What a file holds."""

    tree: Any = None
    stored: list[Stored] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)
    fault: Problem | None = None  # it is cut off, and `tree` has what comes before the cut
    top: "Top | None" = None  # of a table of text
    is_table: bool = False  # of pandas, in a pickle
    may_be_cut: bool = False  # its last row has no line end, so that row's last number may be incomplete

    def store(self, shape: tuple[int, ...], dtype: np.dtype, read: Callable[[], Any], offset: int, **more: Any) -> Any:
        """Return a small array itself, and a large one as `Stored`."""
        if not more and (dtype.kind not in "buif" or math.prod(shape) * dtype.itemsize <= SMALL_STEP_BYTES):
            return read()
        is_plain = dtype.isnative
        self.stored.append(
            Stored(shape, dtype.newbyteorder("="), read, len(self.stored), offset if is_plain else NO_OFFSET, **more)
        )
        return self.stored[-1]

    def store_bytes(self, data: bytes) -> Stored:
        return self.store((len(data),), np.dtype(np.uint8), lambda: data, NO_OFFSET, is_bytes=True)


def parts_at(tree: Any, at: str, values: dict[str, str]) -> Iterator[tuple[dict[str, str], Any]]:
    """Yield each part of a tree whose path matches `at`, with the values of the placeholders so far."""
    if not at:
        yield values, tree
        return
    first, _, rest = at.partition("/")
    for name, part in tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else ():
        if found := compiled(first).fullmatch(str(name)):
            yield from parts_at(part, rest, values | found.groupdict())


def flat(tree: Any, prefix: str = "") -> dict[str, Any]:
    """Give a tree's values by their paths. A list of dicts gives a list for each key, with None where it lacks."""
    if isinstance(tree, Mapping):
        found: dict[str, Any] = {}
        for name, value in tree.items():
            path = f"{prefix}/{name}" if prefix else str(name)
            if isinstance(value, dict | list):
                found |= flat(value, path)
            else:
                found[path] = value
        return found
    if isinstance(tree, list) and isinstance(next((item for item in tree[:2] if item is not None), None), dict):
        return transposed([flat(item, prefix) if isinstance(item, dict) else {} for item in tree])
    if isinstance(tree, list) and tree and all(map(_is_record, tree)):
        return flat([dict(enumerate(item)) for item in tree], prefix)
    return {prefix: tree}


def with_steps_on_top(tree: Any) -> Any:
    """If a dict has one list of steps, such as "steps", put that list's keys beside the dict's own."""
    names = (
        [name for name in STEP_LISTS if isinstance(own := tree.get(name), list) and own and isinstance(own[0], dict)]
        if isinstance(tree, dict)
        else []
    )
    if len(names) != 1:
        return tree
    steps = flat(tree[names[0]])
    return {f"episode/{name}" if name in steps else name: own for name, own in tree.items() if name != names[0]} | steps


def _is_record(item: Any) -> bool:
    """Whether a list is a tuple such as (observation, action, reward), whose parts are known by their places."""
    return isinstance(item, list) and len(item) > 1 and isinstance(item[0], dict) and not isinstance(item[1], dict)


def transposed(rows: list[dict[str, Any]]) -> dict[str, list[Any]]:
    return {name: [row.get(name) for row in rows] for name in dict.fromkeys(name for row in rows for name in row)}
