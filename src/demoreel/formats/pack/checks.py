"""Verify that each shard of a pack is as it was written, and that the manifest describes it truly."""

import hashlib
import mmap
import tempfile
from collections.abc import Iterator
from contextlib import nullcontext
from typing import IO, Any

import pyarrow as pa

from demoreel.errors import DamageError, Problem
from demoreel.formats.pack import MANIFEST, REMEDY
from demoreel.formats.pack.index import FieldIndex, index_fields
from demoreel.formats.pack.manifest import Shard, read_manifest
from demoreel.formats.pack.shards import is_described
from demoreel.runtime.executors import map_shards
from demoreel.storage.files import SourceFile
from demoreel.storage.locations import Location, is_remote

_HASHED_AT_ONCE = 1 << 20


def verify(folder: Location, indexes: list[FieldIndex]) -> None:
    """Raise DataError about the first corrupt shard."""
    for _, _, problem in _corrupt_shards(folder, indexes):
        raise DamageError(problem)


def wrong_checksums(folder: Location) -> Iterator[Problem]:
    """Yield a problem for each episode that has rows in a corrupt shard."""
    manifest = read_manifest(folder)
    meta, indexes = index_fields(folder, manifest)
    keys = {index: key for key, index in indexes.items()}
    for index, shard, problem in _corrupt_shards(folder, [meta, *keys]):
        ends = [(block.first_row, block.first_row + block.rows - 1) for block in shard.blocks]
        spans = (index.starts.searchsorted(ends, side="right") - 1).tolist()
        episodes = sorted({episode for first, last in spans for episode in range(first, last + 1)})
        yield from [problem.replace(episode=manifest.ids[n], field=keys.get(index)) for n in episodes] or [problem]


def _corrupt_shards(folder: Location, indexes: list[FieldIndex]) -> list[tuple[FieldIndex, Shard, Problem]]:
    def check(found: tuple[FieldIndex, SourceFile, Shard]) -> Problem | None:
        index, file, shard = found
        with tempfile.TemporaryFile() if is_remote(folder) else nullcontext() as copy:  # a shard may have gigabytes
            if _sha256(file, copy) != shard.sha256:
                text = f"{file.path} is corrupt: its checksum is wrong. {REMEDY}"
                return Problem(text, "bad-checksum", file=file.path)
            if not is_described(_mapped(file, copy), index.stored, shard):
                text = f"{folder / MANIFEST} is corrupt: {shard.file} is not laid out as it says. {REMEDY}"
                return Problem(text, "bad-metadata", file=folder / MANIFEST)
        return None

    shards = [(one, *pair) for one in indexes for pair in zip(one.files, one.shards, strict=True)]
    problems = map_shards(check, shards, "Verifying checksums", threads=1 if is_remote(folder) else 4)  # one copy
    return [(index, shard, problem) for (index, _, shard), problem in zip(shards, problems, strict=True) if problem]


def _mapped(file: SourceFile, copy: IO[bytes] | None) -> Any:
    if copy is not None:
        copy.flush()
        return mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ)
    with pa.memory_map(file.path) as mapped:
        return mapped.read_buffer()


def _sha256(file: SourceFile, copy: IO[bytes] | None) -> str:
    opened, found, block = file.open(), hashlib.sha256(), memoryview(bytearray(_HASHED_AT_ONCE))
    for start in range(0, file.size, len(block)):
        opened.read_into(start, block[: file.size - start])
        found.update(block[: file.size - start])
        if copy is not None:
            copy.write(block[: file.size - start])
    return found.hexdigest()
