"""Open an RLDS folder: index the shards that are asked for, and give each step feature a column."""

from dataclasses import replace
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
from demoreel.formats.rlds.shards import Shard, read_name, read_splits
from demoreel.formats.rlds.tasks import task_column
from demoreel.formats.rlds.values import UnevenError
from demoreel.formats.saved_meaning import FILE, with_meaning_file
from demoreel.runtime.executors import map_shards
from demoreel.storage.cache import Cache, digest
from demoreel.storage.files import SourceFile, content_file


def read_rlds(path: Path, options: OpenOptions) -> Source:
    splits = read_splits(path / "dataset_info.json")
    schema = read_schema(path / "features.json")
    names = [name for name in splits if options.split in (None, name)]
    indexed = _index_shards([shard for name in names for shard in splits[name]], schema.steps, Cache(path))
    readable = [(shard, index) for shard, index in indexed if isinstance(index, ShardIndex)]
    if options.checksums:
        map_shards(
            lambda file: ShardReader(file).verify(), [index.file for _, index in readable], "Verifying checksums"
        )
    source = source_of(path, schema, splits, readable, variant=names)
    return replace(source, missing=lost_episodes(indexed) + source.missing, notes=shard_notes(indexed) + source.notes)


def source_of(
    path: Path,
    schema: Schema,
    splits: dict[str, list[Shard]],
    readable: list[tuple[Shard, ShardIndex]],
    variant: list[str],
) -> Source:
    """`variant` says which episodes were asked for: the names of splits, or ids."""
    episodes = Episodes([index for _, index in readable], schema.steps)
    ids = [shard.episode_id(record) for shard, index in readable for record in index.episodes[:, RECORD].tolist()]
    gaps, lost_values = feature_gaps(episodes, ids)
    small = SmallColumns(Cache(path), variant, digest((schema, variant, [index.file for index in episodes.shards])))
    features = SourceFile.at(path / "features.json")
    columns, unread = _columns(episodes, schema, gaps, small) if len(episodes.lengths) else ({}, {})
    source = Source(
        format="rlds",
        name=read_name(path / "dataset_info.json"),
        path=path,
        ids=ids,
        lengths=episodes.lengths,
        columns=columns,
        meta=partial(episodes.metadata, schema.metadata),
        splits=_split_members(list(splits), readable),
        missing=lost_values,
        unread=schema.unread | unread,
        file_of=lambda episode: episodes.place(episode)[0].file.path,
        version=(small.depends_on, features),
        files=lambda: [features, *(index.file for index in episodes.shards)],
    )
    return with_meaning_file(source, path / FILE, sum(shard.episodes for own in splits.values() for shard in own))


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

    return list(zip(shards, map_shards(index, shards, "Indexing shards"), strict=True))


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
