"""Open an RLDS folder: index the shards that are asked for, and give each step feature a column."""

from functools import partial
from pathlib import Path

import numpy as np

from demoreel.dataset.column import Column, Gap
from demoreel.dataset.field import TASK, TEXT_FIELD
from demoreel.dataset.small_columns import SmallColumns
from demoreel.dataset.source import OpenOptions, Source
from demoreel.errors import DataError
from demoreel.formats.rlds.columns import step_column
from demoreel.formats.rlds.episodes import Episodes
from demoreel.formats.rlds.features import Feature, Schema, read_schema
from demoreel.formats.rlds.index import RECORD, ShardIndex, build_index
from demoreel.formats.rlds.losses import Indexed, feature_gaps, lost_episodes, shard_notes
from demoreel.formats.rlds.records import ShardReader
from demoreel.formats.rlds.shards import Shard, read_splits
from demoreel.formats.rlds.tasks import task_column
from demoreel.formats.rlds.values import UnevenError
from demoreel.storage.cache import Cache, digest
from demoreel.storage.files import content_file
from demoreel.storage.threads import map_files


def read_rlds(path: Path, options: OpenOptions) -> Source:
    splits = read_splits(path / "dataset_info.json")
    schema = read_schema(path / "features.json")
    cache = Cache(path)
    wanted = [shard for name, shards in splits.items() if options.split in (None, name) for shard in shards]
    indexed = _index_shards(wanted, schema.steps, cache)
    readable = [(shard, index) for shard, index in indexed if isinstance(index, ShardIndex)]
    episodes = Episodes([index for _, index in readable], schema.steps)
    if options.checksums:
        map_files(lambda index: ShardReader(index.file).verify(), episodes.shards, "Verifying checksums")
    ids = [shard.episode_id(record) for shard, index in readable for record in index.episodes[:, RECORD].tolist()]
    gaps, lost_values = feature_gaps(episodes, ids)
    small = SmallColumns(cache, options.split, digest((schema, [index.file for index in episodes.shards])))
    columns, unread = _columns(episodes, schema, gaps, small) if len(episodes.lengths) else ({}, {})
    return Source(
        format="rlds",
        path=path,
        ids=ids,
        lengths=episodes.lengths,
        columns=columns,
        meta=partial(episodes.metadata, schema.metadata),
        splits=_split_members(list(splits), readable),
        missing=lost_episodes(indexed) + lost_values,
        notes=shard_notes(indexed),
        unread=schema.unread | unread,
        file_of=lambda episode: episodes.place(episode)[0].file.path,
        version=small.depends_on,
    )


def _index_shards(shards: list[Shard], features: list[Feature], cache: Cache) -> Indexed:
    layout = digest(features)

    def index(shard: Shard) -> ShardIndex | DataError:
        try:
            file = content_file(shard.path)
            return ShardIndex.of(
                file, cache.load(("shard", file.path), (file, layout), lambda: build_index(file, features))
            )
        except DataError as error:
            return error

    return list(zip(shards, map_files(index, shards, "Indexing shards"), strict=True))


def _columns(
    episodes: Episodes, schema: Schema, gaps: dict[int, dict[int, Gap]], small: SmallColumns
) -> tuple[dict[str, Column], dict[str, str]]:
    columns, unread = {}, {}
    for number, feature in enumerate(schema.steps):
        try:
            columns[feature.name] = step_column(episodes, number, gaps.get(number, {}), small)
        except UnevenError as reason:
            unread[feature.name] = str(reason)
    has_own_task = TASK in columns and columns[TASK].field == TEXT_FIELD
    if not has_own_task and (task := task_column(episodes, columns, schema.metadata, small)):
        if TASK in columns:
            columns[f"stored/{TASK}"] = columns.pop(TASK)
        columns[TASK] = task
    return columns, unread


def _split_members(names: list[str], readable: list[tuple[Shard, ShardIndex]]) -> dict[str, np.ndarray]:
    members, first = {}, 0
    for name in names:
        count = sum(len(index.episodes) for shard, index in readable if shard.split == name)
        members[name] = np.arange(first, first + count)
        first += count
    return members
