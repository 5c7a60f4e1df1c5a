"""`open(checksums=True)`: each shard is as it was written, and the manifest describes it truly."""

import hashlib
from pathlib import Path

from demoreel.errors import DataError
from demoreel.formats.pack import MANIFEST, REMEDY
from demoreel.formats.pack.layout import Layout
from demoreel.formats.pack.manifest import Shard, StoredField
from demoreel.formats.pack.shard_writer import is_described
from demoreel.storage.files import SourceFile
from demoreel.storage.threads import map_files

_HASHED_AT_ONCE = 1 << 20


def verify(folder: Path, layouts: list[Layout]) -> None:
    def check(found: tuple[StoredField, SourceFile, Shard]) -> None:
        stored, file, shard = found
        if _sha256(file) != shard.sha256:
            raise DataError(f"{file.path} is corrupt: its checksum is wrong. {REMEDY}")
        if not is_described(Path(file.path), stored, shard):
            raise DataError(f"{folder / MANIFEST} is corrupt: {shard.file} is not laid out as it says. {REMEDY}")

    shards = [(one.stored, *pair) for one in layouts for pair in zip(one.files, one.shards, strict=True)]
    map_files(check, shards, "Verifying checksums")


def _sha256(file: SourceFile) -> str:
    opened, found, block = file.open(), hashlib.sha256(), memoryview(bytearray(_HASHED_AT_ONCE))
    for start in range(0, file.size, len(block)):
        opened.read_into(start, block[: file.size - start])
        found.update(block[: file.size - start])
    return found.hexdigest()
