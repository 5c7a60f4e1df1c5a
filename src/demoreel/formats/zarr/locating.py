"""Find where each chunk of an array lies, and which of its files are damaged. No chunk is decoded."""

import math
import re
from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from demoreel.errors import DataError, Problem
from demoreel.formats.zarr.arrays import TABLE_WIDTH, Loss
from demoreel.formats.zarr.chunks import Chunk
from demoreel.formats.zarr.codecs import without_checksum
from demoreel.formats.zarr.metadata import ArraySpec
from demoreel.formats.zarr.stores import Member, Place, Store
from demoreel.storage.file_errors import raise_if_transient
from demoreel.storage.locations import is_remote
from demoreel.storage.scattered import Span, looking_ahead

_NO_CHUNK = 2**64 - 1
_LEAST_TRUSTED = 1024  # a smaller file may be a Git LFS pointer


class State(IntEnum):
    ABSENT = 0
    STORED = 1
    DAMAGED = 2
    EMPTY = 3  # the index of its shard says that it was not written


class Located(NamedTuple):
    table: np.ndarray
    states: np.ndarray  # [band, tile]
    damage: list[Loss]


def locate_chunks(store: Store, name: str, spec: ArraySpec, files: Mapping[str, Place]) -> Located:
    """`files` are those in the array's folder, by their path from it."""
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
        if not (held := _held(spec, corner, strides)):  # left behind when the array was made shorter
            continue
        try:
            spans = [[0, place[0]]] if is_trusted(place[0]) else _spans(spec, store.member(f"{name}/{key}", place))
        except DataError as error:
            states[list(held.values())] = State.DAMAGED
            stop = min((corner[0] + spec.per_file[0]) * spec.chunk[0], spec.shape[0])
            damage.append(Loss(corner[0] * spec.chunk[0], stop, str(raise_if_transient(error))))
            continue
        for position, number in held.items():
            is_empty = spans[position] == [_NO_CHUNK, _NO_CHUNK]
            states[number] = State.EMPTY if is_empty else State.STORED
            rows += [] if is_empty else [(number, *spans[position], *place)]
    table = np.array(sorted(rows), np.int64).reshape(-1, TABLE_WIDTH)
    return Located(table, states.reshape(spec.grid[0], math.prod(spec.grid[1:])), damage)


def _held(spec: ArraySpec, corner: list[int], strides: list[int]) -> dict[int, int]:
    """For each chunk of a file that lies within the array: its position in the file, and its number in the grid."""
    held = {0: 0}
    for first, count, size, stride in zip(corner, spec.per_file, spec.grid, strides, strict=True):
        steps = range(min(count, size - first))
        held = {at * count + step: number + (first + step) * stride for at, number in held.items() for step in steps}
    return held


def _spans(spec: ArraySpec, member: Member) -> list[list[int]]:
    """The offset and size of each chunk in a file."""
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
        raise DataError(Problem(text, "cut-off-file", file=member.where)) from error
    return spans
