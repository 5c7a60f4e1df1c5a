"""The episodes that dataset_info.json declares, and reading a few of them without indexing the others."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np

from demoreel.dataset.source import SMALLEST_FILE_BYTES, Catalog, OpenOptions, Source
from demoreel.errors import UNREADABLE
from demoreel.formats.rlds.features import Schema, read_schema
from demoreel.formats.rlds.index import RECORD, ShardIndex, build_index
from demoreel.formats.rlds.reader import source_of
from demoreel.formats.rlds.shards import Shard, read_splits
from demoreel.runtime.threads import map_threads
from demoreel.storage import limits
from demoreel.storage.cache import Cache, digest
from demoreel.storage.files import SourceFile, content_file
from demoreel.storage.locations import Location

COSTLY_BYTES = 32 << 20
_FRAMING_BYTES = 16  # around each record, which TFDS leaves out of its count
_MOST_EPISODES = 1 << 24


def read_catalog(path: Location, options: OpenOptions, always: bool) -> Catalog | None:
    """Unless `always`, None if indexing is cheap or done, or if a shard is lost or cut off, which an open reports."""
    splits = read_splits(path / "dataset_info.json")
    wanted = {name: shards if options.split in (None, name) else [] for name, shards in splits.items()}
    shards, cache = [shard for own in wanted.values() for shard in own if shard.episodes], Cache(path)
    if not always and not _is_costly(shards, cache):
        return None
    limits.require_within(path / "dataset_info.json", "episodes", sum(one.episodes for one in shards), _MOST_EPISODES)
    ids = [shard.episode_id(record) for shard in shards for record in range(shard.episodes)]
    ends = np.cumsum([0, *(sum(shard.episodes for shard in own) for own in wanted.values())])
    members = {name: np.arange(ends[number], ends[number + 1]) for number, name in enumerate(wanted)}
    read = partial(_read_some, path, splits, read_schema(path / "features.json"))
    return Catalog("rlds", path, ids, members, read)


def _is_costly(shards: list[Shard], cache: Cache) -> bool:
    try:
        files = [SourceFile.at(shard.path) for shard in shards]
    except UNREADABLE:
        return False
    sizes = [file.size for file in files]
    for split, declared in {shard.split: shard.split_bytes for shard in shards}.items():
        own = [(size, shard.episodes) for size, shard in zip(sizes, shards, strict=True) if shard.split == split]
        size, records = map(sum, zip(*own, strict=True))
        if declared not in (0, size, size - records * _FRAMING_BYTES):
            return False
    is_whole = min(sizes, default=0) >= SMALLEST_FILE_BYTES
    return is_whole and sum(sizes) > COSTLY_BYTES and not all(cache.has(("shard", file.path)) for file in files)


def _read_some(path: Location, splits: dict[str, list[Shard]], schema: Schema, ids: Sequence[str]) -> Source | None:
    cache, layout = Cache(path), digest(schema.steps)
    records: dict[Shard, list[int]] = defaultdict(list)
    for split, _, number in (name.rpartition("/") for name in ids):
        shard = splits[split][bisect_right(splits[split], int(number), key=lambda one: one.first_episode) - 1]
        records[shard].append(int(number) - shard.first_episode)

    def index(shard: Shard) -> ShardIndex:
        file, own = content_file(shard.path), records[shard]
        build = partial(build_index, file, schema.steps, own)
        return ShardIndex.of(file, cache.load(("records", file.path, own), (file, layout), build))

    indexed = list(zip(records, map_threads(index, list(records), "Indexing episodes"), strict=True))
    if any(found.episodes[:, RECORD].tolist() != records[shard] for shard, found in indexed):
        return None
    return source_of(path, schema, splits, indexed, variant=list(ids))
