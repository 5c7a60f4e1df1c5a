"""demoreel's own format: Arrow shards and a JSON manifest. docs/formats/pack.md specifies it."""

from collections.abc import Iterator

from demoreel.dataset.source import OpenOptions, Source
from demoreel.errors import Problem
from demoreel.storage.files import as_spelled
from demoreel.storage.locations import Location

DESCRIPTION = "packs"
BOOKKEEPING = ("episode_index", "frame_index", "task_index", "is_first", "is_last")  # its source's
NEEDS_NO_LISTING = True
MANIFEST = "demoreel-pack.json"
SHARDS = "shards"
UNFINISHED = "demoreel-pack.unfinished"
# For damage that keeps a shard's size, which a second call of `pack` does not notice.
REMEDY = "Copy it again, or delete it and pack again."


def recognizes(path: Location) -> bool:
    return (
        as_spelled(path / MANIFEST).is_file()
        or (path / UNFINISHED).is_dir()
        or any(path.glob(f"{SHARDS}/meta-00000-*.arrow"))
    )


def read(path: Location, options: OpenOptions) -> Source:
    from demoreel.formats.pack.reader import read_pack

    return read_pack(path, options)


def check(source: Source, deep: bool) -> Iterator[Problem]:
    from demoreel.formats.pack.manifest import read_manifest

    yield from read_manifest(source.path).errors
    if deep:
        from demoreel.formats.pack.checks import wrong_checksums  # which loads Arrow

        yield from wrong_checksums(source.path)
