"""demoreel's own format: Arrow shards and a JSON manifest. docs/formats/pack.md specifies it."""

from pathlib import Path

from demoreel.dataset.source import OpenOptions, Source

MANIFEST = "demoreel-pack.json"
SHARDS = "shards"
UNFINISHED = "demoreel-pack.unfinished"
# For damage that keeps a shard's size, which a second call of `pack` does not notice.
REMEDY = "Copy it again, or delete it and pack again."


def recognizes(path: Path) -> bool:
    return (path / MANIFEST).is_file() or (path / UNFINISHED).is_dir()


def read(path: Path, options: OpenOptions) -> Source:
    from demoreel.formats.pack.reader import read_pack

    return read_pack(path, options)
