"""Open an RLDS folder: index the shards that are asked for, give each feature a column, and say what is lost."""

from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from demoreel.dataset.column import Column, Gap
from demoreel.dataset.field import TASK, TEXT_FIELD
from demoreel.dataset.small_columns import SmallColumns
from demoreel.dataset.source import OpenOptions, Source
from demoreel.errors import UNREADABLE, DataError, Problem, counted, facts_of
from demoreel.formats.rlds.columns import step_column
from demoreel.formats.rlds.episodes import Episodes
from demoreel.formats.rlds.features import Feature, Schema, read_schema
from demoreel.formats.rlds.index import RECORD, ShardIndex, build_index
from demoreel.formats.rlds.records import ShardReader
from demoreel.formats.rlds.shards import Shard, read_name, read_splits
from demoreel.formats.rlds.tasks import task_column
from demoreel.formats.rlds.values import UnevenError
from demoreel.formats.saved_meaning import FILE, with_meaning_file
from demoreel.runtime.executors import map_shards
from demoreel.storage.cache import Cache, digest
from demoreel.storage.files import SourceFile, content_file
from demoreel.storage.locations import Location

# Each declared shard, with its index or the reason that it has none.
Indexed = list[tuple[Shard, ShardIndex | DataError]]


def lost_episodes(indexed: Indexed) -> list[str]:
    declared: Counter[str] = Counter()
    found: Counter[str] = Counter()
    for shard, index in indexed:
        declared[shard.split] += shard.episodes
        found[shard.split] += len(index.episodes) + index.stepless if isinstance(index, ShardIndex) else 0
    return [
        _with_shortfall(problem, shard, found[shard.split], declared[shard.split])
        for shard, index in indexed
        for problem in _shard_problems(shard, index)
    ]


def shard_notes(indexed: Indexed) -> list[str]:
    whole = [(shard, index) for shard, index in indexed if isinstance(index, ShardIndex)]
    notes: list[str] = [
        Problem(
            f"{shard.path} holds {index.records:,} records where {shard.episodes:,} are declared. All are read.",
            "stale-total",
            file=shard.path,
            expected=shard.episodes,
            found=index.records,
        )
        for shard, index in whole
        if index.records > shard.episodes
    ]
    if stepless := sum(index.stepless for _, index in whole):
        notes.append(f"Left out for having no steps: {counted(stepless, 'episode')}.")
    return notes


def feature_gaps(episodes: Episodes, ids: list[str]) -> tuple[dict[int, dict[int, Gap]], list[str]]:
    """The gaps of each feature by episode, and a line for each feature that lacks something."""
    gaps: dict[int, dict[int, Gap]] = defaultdict(dict)
    faults: dict[int, list[str]] = defaultdict(list)
    empty: dict[int, list[tuple[str, int]]] = defaultdict(list)
    scattered: dict[int, list[Problem]] = defaultdict(list)  # episodes whose empty frames make no gap
    for shard, first in zip(episodes.shards, episodes.shard_starts.tolist(), strict=False):
        for number, position, cause in shard.faults:
            feature = episodes.features[number]
            text = f"{_record(shard, position)}: {feature.name!r} cannot be read, as {cause}."
            reason = Problem(text, "absent-field" if feature.optional else "missing-field", file=shard.file.path)
            gaps[number][first + position] = Gap(0, reason)
            if not feature.optional:
                faults[number].append(reason)
        for number, position, count, empty_from in shard.empty_frames:
            empty[number].append((_record(shard, position), count))
            if empty_from < episodes.lengths[first + position]:
                text = f"{_record(shard, position)} holds an empty frame: the recorder stored no image for this step."
                gaps[number][first + position] = Gap(
                    empty_from, Problem(text, "empty-frame", file=shard.file.path, frames=count)
                )
            else:
                text = f"{_record(shard, position)} has {counted(count, 'empty frame')}."
                place: dict[str, Any] = {"episode": ids[first + position], "field": episodes.features[number].name}
                scattered[number].append(Problem(text, "empty-frame", file=shard.file.path, **place, frames=count))
    lines: list[str] = [
        Problem(f"{reasons[0]} It is lost in {counted(len(reasons), 'episode')}.", parts=[])
        for reasons in faults.values()
    ]
    for number, places in empty.items():
        frames = counted(sum(count for _, count in places), "empty frame")
        name = episodes.features[number].name
        lines.append(
            Problem(
                f"{name!r} has {frames} in {counted(len(places), 'episode')}, the first in {places[0][0]}.",
                parts=scattered[number],
            )
        )
    return gaps, lines


def _with_shortfall(problem: str, shard: Shard, found: int, declared: int) -> Problem:
    text = f"{problem} Split {shard.split!r} has {found:,} of {counted(declared, 'episode')}."
    code = facts_of(problem).get("code")
    return Problem(
        text, "missing-shard" if code == "missing-file" else code, file=shard.path, expected=declared, found=found
    )


def _shard_problems(shard: Shard, index: ShardIndex | DataError) -> list[str]:
    if isinstance(index, DataError):
        return [str(index)] if shard.episodes else []
    if index.problems or index.records >= shard.episodes:
        return index.problems
    return [
        Problem(
            f"{shard.path} holds {index.records:,} of its {counted(shard.episodes, 'record')}. Copy it again.",
            "cut-off-file",
        )
    ]


def _record(shard: ShardIndex, position: int) -> str:
    return f"{shard.file.path}, record {shard.episodes[position, RECORD]}"


def read_rlds(path: Location, options: OpenOptions) -> Source:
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
    path: Location,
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
        except UNREADABLE as error:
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
