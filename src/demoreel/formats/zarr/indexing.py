"""Build the index of a store: its arrays, where their chunks lie, and what is lost. The result is cached.

A writer may leave out a chunk that holds only the fill value. That looks the same as a lost chunk, so a chunk counts as
lost unless there is a sign of the other.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from enum import IntEnum
from typing import Any

import numpy as np

from demoreel.dataset.column import LostRows, runs
from demoreel.errors import DamageError, Problem, counted
from demoreel.formats.zarr.arrays import TABLE_WIDTH, Array, Chunk
from demoreel.formats.zarr.codecs import missing_package, without_checksum
from demoreel.formats.zarr.metadata import ArraySpec, UnsupportedError, parse_array
from demoreel.formats.zarr.stores import (
    DATA,
    ENDS,
    V2_ARRAY,
    V2_ATTRIBUTES,
    V2_GROUP,
    V3_NODE,
    Member,
    Place,
    Store,
)
from demoreel.storage import limits
from demoreel.storage.cache import HOLDS_FILE_TIMES, Draft
from demoreel.storage.decoding import blaming
from demoreel.storage.documents import parse_json
from demoreel.storage.files import natural_key
from demoreel.storage.locations import is_remote
from demoreel.storage.scattered import Span, looking_ahead

_NO_CHUNK = 2**64 - 1
_LEAST_TRUSTED = 1024  # a smaller file may be a Git LFS pointer
_IF_OMITTED = "If its writer left out chunks that hold only the fill value, pass absent_chunks='fill'."
_CHUNK_KEY = re.compile(r"(.+?)/(?:c|(?:c[./])?[0-9]+(?:[./][0-9]+)*)")


class _State(IntEnum):
    ABSENT = 0
    STORED = 1
    DAMAGED = 2
    EMPTY = 3  # the index of its shard says that it was not written


class Indexer:
    def __init__(self, store: Store, absent_chunks: str | None, installed: list[str]) -> None:
        self._store, self._absent_chunks, self._installed = store, absent_chunks, installed
        self._files = store.listing()
        self._is_v3 = not any(name.endswith((V2_ARRAY, V2_GROUP)) for name in self._files)
        self._tables: dict[str, np.ndarray] = {}
        self._found: dict[str, Any] = {"arrays": {}, "unread": {}, "missing": [], "notes": []}

    def draft(self) -> Draft:
        declared = self._declared_arrays()
        for name, files in sorted(self._by_array(declared).items(), key=lambda item: natural_key(item[0])):
            try:
                self._add(name, declared.get(name) or self._metadata(name, V2_ARRAY), files)
            except UnsupportedError as reason:
                self._found["unread"][name] = str(reason)
            except DamageError as error:
                self._found["unread"][name] = f"its metadata cannot be read ({str(error).rstrip('.')})"
                self._found["missing"].append(error.problem.replace(field=name.removeprefix(DATA)))
        self._found["attributes"] = self._attributes()
        self._found[HOLDS_FILE_TIMES] = self._store.path.is_dir()
        return Draft({**self._found, "version": 3 if self._is_v3 else 2}, self._tables)

    def _metadata(self, node: str, v2_name: str) -> dict[str, Any]:
        name = f"{node}/{V3_NODE if self._is_v3 else v2_name}".lstrip("/")
        if name not in self._files:
            where = f"{self._store.path}/{name}"
            raise DamageError(f"{where} is missing. Finish the download or copy.", "missing-file", file=where)
        member = self._store.member(name, self._files[name])
        member.require_content()
        limits.require_within(member.where, "bytes of metadata", member.size, limits.MAX_METADATA_BYTES)
        return parse_json(member.read(0, member.size), member.where)

    def _declared_arrays(self) -> dict[str, dict[str, Any] | None]:
        """Read the metadata of each array. It is None where it cannot be read, and the node may then be a group."""
        arrays: dict[str, dict[str, Any] | None] = {}
        suffix = f"/{V3_NODE if self._is_v3 else V2_ARRAY}"
        for node in [name.removesuffix(suffix) for name in self._files if name.endswith(suffix)]:
            if node.startswith(("data/", "meta/")):
                try:
                    if (declared := self._metadata(node, V2_ARRAY)).get("node_type") != "group":
                        arrays[node] = declared
                except DamageError:
                    arrays[node] = None
        return arrays

    def _by_array(self, declared: Mapping[str, object]) -> dict[str, dict[str, Place]]:
        """Group the files by array. Chunks that belong to no array reveal one that has lost its metadata."""
        files: dict[str, dict[str, Place]] = defaultdict(dict, {name: {} for name in declared})
        for name, place in self._files.items():
            owner = name
            while owner and not declared.get(owner):
                owner = owner.rpartition("/")[0]
            if not owner and (match := _CHUNK_KEY.fullmatch(name)) and match[1].startswith(("data/", "meta/")):
                owner = match[1]
            if owner:
                files[owner][name[len(owner) + 1 :]] = place
        return files

    def _add(self, name: str, declared: dict[str, Any], files: dict[str, Place]) -> None:
        where = f"{self._store.path}/{name}/{V3_NODE if self._is_v3 else V2_ARRAY}"
        with blaming(where):
            spec = parse_array(declared, where)
        if "c" in files and not declared["shape"]:
            raise UnsupportedError("it is a single value")
        table, states, damage = _index_chunks(self._store, name, spec, files)
        array = Array(self._store, name, spec, table, missing_package(spec.codecs, self._installed))
        is_camera = array.field.kind == "image"
        rule = "missing" if name == ENDS else self._absent_chunks
        is_blank = states.size > 0 and bool((states == _State.ABSENT).all())
        if is_blank and rule is None and spec.may_omit_chunks and not is_camera and "action" not in name:
            reason = f"it has no chunk at all: either they are lost, or every value is {spec.fill!r}"
            text = f"{array.where} is left out, as {reason}. {_IF_OMITTED}"
            first = f"{array.where}/{spec.key((0,) * len(spec.grid))}"
            self._found["notes"].append(Problem(text, "omitted-chunk", file=first))
            raise UnsupportedError(f"{reason}. {_IF_OMITTED.rstrip('.')}")
        lost, note = _judge_absent(array, states, rule, is_camera)
        self._found["notes"] += [note.replace(field=name.removeprefix(DATA))] if note else []
        losses = sorted([*damage, *lost], key=lambda loss: loss[:2])
        self._found["arrays"][name] = {"declared": declared, "losses": losses}
        self._tables[name] = table

    def _attributes(self) -> dict[str, Any] | None:
        """Merge the attributes of the root and its two groups. The result is None if some are lost."""
        attributes: dict[str, Any] | None = {}
        for group in ("", "data", "meta"):
            has_own_file = not self._is_v3 and f"{group}/{V2_ATTRIBUTES}".lstrip("/") in self._files
            for name in (V2_GROUP, V2_ATTRIBUTES)[: 1 + has_own_file]:
                try:
                    declared = self._metadata(group, name)
                    own = declared if name == V2_ATTRIBUTES else declared.get("attributes")
                    attributes = attributes | own if attributes is not None and isinstance(own, dict) else attributes
                except DamageError as error:
                    self._found["missing"].append(error.problem)
                    attributes = None if self._is_v3 or name == V2_ATTRIBUTES else attributes
        return attributes


def _index_chunks(
    store: Store, name: str, spec: ArraySpec, files: Mapping[str, Place]
) -> tuple[np.ndarray, np.ndarray, list[LostRows]]:
    """Return the table of chunks, their states [band, tile], and the damage. `files` are by their path from `name`."""
    numbers = re.escape(spec.separator).join(["(0|[1-9][0-9]{0,14})"] * len(spec.shape))
    pattern = re.compile(re.escape(spec.key_prefix) + numbers)
    states, rows, damage = np.zeros(math.prod(spec.grid), np.uint8), [], []
    strides = [math.prod(spec.grid[axis + 1 :]) for axis in range(len(spec.grid))]

    # A look at the header of each remote chunk would fetch most of the store. A read tells if one is cut off.
    trusts_sizes = is_remote(store.path) and spec.shards is None

    def is_trusted(size: int) -> bool:
        return trusts_sizes and size >= _LEAST_TRUSTED and (bool(spec.codecs) or size == spec.chunk_bytes)

    def head(file: tuple[str, Place]) -> list[Span]:
        key, place = file
        return [store.span(f"{name}/{key}", place, 0, 1)] if spec.shards is None and not is_trusted(place[0]) else []

    for key, place in looking_ahead(store.path, files.items(), head):
        if not (match := pattern.fullmatch(key)):
            continue
        corner = [int(at) * count for at, count in zip(match.groups(), spec.per_file, strict=True)]
        if not (held := _chunks_in_file(spec, corner, strides)):  # left behind when the array was made shorter
            continue
        try:
            spans = [[0, place[0]]] if is_trusted(place[0]) else _spans(spec, store.member(f"{name}/{key}", place))
        except DamageError as error:
            states[list(held.values())] = _State.DAMAGED
            stop = min((corner[0] + spec.per_file[0]) * spec.chunk[0], spec.shape[0])
            damage.append(LostRows(corner[0] * spec.chunk[0], stop, error.problem))
            continue
        for position, number in held.items():
            is_empty = spans[position] == [_NO_CHUNK, _NO_CHUNK]
            states[number] = _State.EMPTY if is_empty else _State.STORED
            rows += [] if is_empty else [(number, *spans[position], *place)]
    table = np.array(sorted(rows), np.int64).reshape(-1, TABLE_WIDTH)
    return table, states.reshape(spec.grid[0], math.prod(spec.grid[1:])), damage


def _chunks_in_file(spec: ArraySpec, corner: list[int], strides: list[int]) -> dict[int, int]:
    """Map the position in a file of each chunk that lies within the array to its number in the grid."""
    held = {0: 0}
    for first, count, size, stride in zip(corner, spec.per_file, spec.grid, strides, strict=True):
        steps = range(min(count, size - first))
        held = {at * count + step: number + (first + step) * stride for at, number in held.items() for step in steps}
    return held


def _spans(spec: ArraySpec, member: Member) -> list[list[int]]:
    """Return the offset and size of each chunk in a file."""
    member.require_content()
    if spec.shards is None:
        Chunk(spec, member, 0, member.size).require_whole()
        return [[0, member.size]]
    size = 16 * math.prod(spec.per_file) + 4 * spec.shards.has_checksum
    try:
        if member.size < size:
            raise ValueError("it is too short to hold one")
        data = bytes(member.read(0 if spec.shards.index_at_start else member.size - size, size))
        index = np.frombuffer(without_checksum(data) if spec.shards.has_checksum else data, spec.shards.index_dtype)
        spans = index.reshape(-1, 2).tolist()
        if any(sum(span) > member.size for span in spans if span != [_NO_CHUNK, _NO_CHUNK]):
            raise ValueError("a chunk lies past the end")
        if not spec.codecs and any(stored not in (spec.chunk_bytes, _NO_CHUNK) for _, stored in spans):
            raise ValueError("a chunk has the wrong size")
    except ValueError as error:
        text = f"{member.where} is cut off or corrupt: its index of chunks is broken ({error}). Copy it again."
        raise DamageError(text, "cut-off-file", file=member.where) from error
    return spans


def _judge_absent(
    array: Array, states: np.ndarray, rule: str | None, is_camera: bool
) -> tuple[list[LostRows], Problem | None]:
    """Return the lost rows, and a note if a chunk is read as the fill value. `rule` is `open`'s `absent_chunks`."""
    spec, lost, filled = array.spec, {}, []
    may_guess = rule is None and spec.may_omit_chunks and not is_camera
    for tile, column in enumerate(states.T):
        for start, stop in runs(column):
            if column[start] in (_State.STORED, _State.DAMAGED):
                continue
            first = f"{array.where}/{spec.key((start, *array.tiles[tile]))}"
            if spec.fill is not None and (
                rule == "fill"
                or (may_guess and (column[start] == _State.EMPTY or _lies_amid_fill(array, tile, start, stop)))
            ):
                filled.append((first, stop - start))
            elif (start, stop) not in lost:
                lost[start, stop] = _loss(array, first, start, stop, column[start] == _State.EMPTY)
    if not filled:
        return list(lost.values()), None
    count = sum(chunks for _, chunks in filled)
    text = (
        f"{array.where} lacks {counted(count, 'chunk')}, the first {filled[0][0]}. They read as {spec.fill!r}, as "
        "writers leave out chunks that hold only that. To treat them as lost, pass absent_chunks='missing'."
    )
    return list(lost.values()), Problem(text, "omitted-chunk", file=filled[0][0], found=count)


def _loss(array: Array, file: str, start: int, stop: int, is_in_shard: bool) -> LostRows:
    spec = array.spec
    first, end = start * spec.chunk[0], min(stop * spec.chunk[0], spec.shape[0])
    files = (stop - 1) // spec.per_file[0] - start // spec.per_file[0]
    what = "lacks chunks" if is_in_shard else f"is missing, as are the next {files:,}" if files else "is missing"
    text = f"{file} {what}, so rows {first:,} to {end - 1:,} are lost. Finish the download, copy or recording."
    return LostRows(
        first, end, Problem(text if spec.fill is None else f"{text} {_IF_OMITTED}", "missing-chunk", file=file)
    )


def _lies_amid_fill(array: Array, tile: int, start: int, stop: int) -> bool:
    """Whether the chunks on both sides of these bands are mostly the fill value, or run into them with it."""
    sides = [(band, edge) for band, edge in ((start - 1, -1), (stop, 0)) if 0 <= band < array.spec.grid[0]]
    return not array.missing_package and bool(sides) and all(_borders_with_fill(array, tile, *side) for side in sides)


def _borders_with_fill(array: Array, tile: int, band: int, edge: int) -> bool:
    spec = array.spec
    try:
        if (chunk := array.chunk(band, tile)) is None:
            return False
        values = chunk.values[(slice(spec.shape[0] - band * spec.chunk[0]), *array.inside(tile))]
    except DamageError:
        return False
    is_fill = (values != values if spec.fill != spec.fill else values == spec.fill).reshape(len(values), -1).all(axis=1)
    # A stored chunk of nothing else shows that the writer keeps those.
    return not is_fill.all() and bool(is_fill[edge] or is_fill.mean() >= 0.5)
