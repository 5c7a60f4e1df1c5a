"""`open(checksums=True)`: each shard is as it was written, and the manifest describes it truly."""

import hashlib
import mmap
import tempfile
from contextlib import nullcontext
from typing import IO, Any

import pyarrow as pa

from demoreel.errors import DamageError, Problem
from demoreel.formats.pack import MANIFEST, REMEDY
from demoreel.formats.pack.index import Layout
from demoreel.formats.pack.manifest import Shard
from demoreel.formats.pack.shards import is_described
from demoreel.runtime.executors import map_shards
from demoreel.storage.files import SourceFile
from demoreel.storage.locations import Location, is_remote

_HASHED_AT_ONCE = 1 << 20


def verify(folder: Location, layouts: list[Layout]) -> None:
    for _, _, problem in corrupt_shards(folder, layouts):
        raise DamageError(problem)


def corrupt_shards(folder: Location, layouts: list[Layout]) -> list[tuple[Layout, Shard, Problem]]:
    def check(found: tuple[Layout, SourceFile, Shard]) -> Problem | None:
        layout, file, shard = found
        with tempfile.TemporaryFile() if is_remote(folder) else nullcontext() as copy:  # a shard may have gigabytes
            if _sha256(file, copy) != shard.sha256:
                text = f"{file.path} is corrupt: its checksum is wrong. {REMEDY}"
                return Problem(text, "bad-checksum", file=file.path)
            if not is_described(_mapped(file, copy), layout.stored, shard):
                text = f"{folder / MANIFEST} is corrupt: {shard.file} is not laid out as it says. {REMEDY}"
                return Problem(text, "bad-metadata", file=folder / MANIFEST)
        return None

    shards = [(one, *pair) for one in layouts for pair in zip(one.files, one.shards, strict=True)]
    problems = map_shards(check, shards, "Verifying checksums", threads=1 if is_remote(folder) else 4)  # one copy
    return [(layout, shard, problem) for (layout, _, shard), problem in zip(shards, problems, strict=True) if problem]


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
