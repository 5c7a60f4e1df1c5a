"""Verify every record's checksum."""

from collections.abc import Iterator
from contextlib import suppress

from demoreel.dataset.source import Source
from demoreel.errors import UNREADABLE, Problem
from demoreel.formats.rlds.records import ShardReader
from demoreel.formats.rlds.shards import Shard, read_splits
from demoreel.runtime.executors import map_shards
from demoreel.storage.files import content_file


def wrong_checksums(source: Source) -> Iterator[Problem]:
    splits = read_splits(source.path / "dataset_info.json")
    shards = [shard for name, shards in splits.items() if source.options.split in (None, name) for shard in shards]
    if source.is_excerpt:  # or a check of a few episodes would download all
        ids = set(source.ids)
        shards = [shard for shard in shards if not ids.isdisjoint(map(shard.episode_id, range(shard.episodes)))]
    for problems in map_shards(_of_shard, shards, "Verifying checksums"):
        yield from problems


def _of_shard(shard: Shard) -> list[Problem]:
    problems = []
    with suppress(*UNREADABLE):  # a lost shard or broken framing, which the reader has reported
        for record, problem in ShardReader(content_file(shard.path)).wrong_checksums():
            problems.append(Problem(problem, episode=shard.episode_id(record)))
    return problems
