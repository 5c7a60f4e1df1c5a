"""Open an RLDS folder: index the shards that are asked for, give each feature a column, and say what is lost.

A large remote one opens from the episodes that dataset_info.json declares, and only those that are read are indexed.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from demoreel.dataset.column import Column, Gap
from demoreel.dataset.field import TASK, TEXT_FIELD
from demoreel.dataset.small_columns import SmallColumns
from demoreel.dataset.source import SMALLEST_FILE_BYTES, Catalog, OpenOptions, Source
from demoreel.errors import UNREADABLE, DataError, Problem, counted
from demoreel.formats.rlds.columns import Episodes, step_column, task_column
from demoreel.formats.rlds.index import RECORD, ShardIndex, build_index
from demoreel.formats.rlds.metadata import Feature, Schema, Shard, read_name, read_schema, read_splits
from demoreel.formats.rlds.records import ShardReader
from demoreel.formats.rlds.values import UnevenError
from demoreel.formats.saved_meaning import FILE, with_meaning_file
from demoreel.runtime.executors import map_shards
from demoreel.runtime.threads import map_threads
from demoreel.storage import limits
from demoreel.storage.cache import Cache, digest
from demoreel.storage.files import SourceFile, content_file
from demoreel.storage.locations import Location

# Each declared shard, with its index or the reason that it has none.
_Indexed = list[tuple[Shard, ShardIndex | DataError]]
COSTLY_BYTES = 32 << 20
_FRAMING_BYTES = 16  # around each record, which TFDS leaves out of its count
_MOST_EPISODES = 1 << 24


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
    source = _source_of(path, schema, splits, readable, variant=names)
    return replace(source, missing=_lost_episodes(indexed) + source.missing, notes=_shard_notes(indexed) + source.notes)


def read_catalog(path: Location, options: OpenOptions, always: bool) -> Catalog | None:
    """Return the episodes that dataset_info.json declares.

    Unless `always`, return None if indexing is cheap or done, or if a shard is lost or cut off, which `open` reports.
    """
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


def wrong_checksums(source: Source) -> Iterator[Problem]:
    """Yield a problem for each record of the source's shards whose checksum is wrong."""
    splits = read_splits(source.path / "dataset_info.json")
    shards = [shard for name, shards in splits.items() if source.options.split in (None, name) for shard in shards]
    if source.is_excerpt:  # or a check of a few episodes would download all
        ids = set(source.ids)
        shards = [shard for shard in shards if not ids.isdisjoint(map(shard.episode_id, range(shard.episodes)))]
    for problems in map_shards(_wrong_checksums_of, shards, "Verifying checksums"):
        yield from problems


def _source_of(
    path: Location,
    schema: Schema,
    splits: dict[str, list[Shard]],
    readable: list[tuple[Shard, ShardIndex]],
    variant: list[str],
) -> Source:
    """Make the source of indexed shards. `variant` says which episodes were asked for: splits by name, or ids."""
    episodes = Episodes([index for _, index in readable], schema.steps)
    ids = [shard.episode_id(record) for shard, index in readable for record in index.episodes[:, RECORD].tolist()]
    gaps, lost_values = _feature_gaps(episodes, ids)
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
        unread={**schema.unread, **unread},
        file_of=lambda episode: episodes.place(episode)[0].file.path,
        version=(small.depends_on, features),
        files=lambda: [features, *(index.file for index in episodes.shards)],
    )
    return with_meaning_file(source, path / FILE, sum(shard.episodes for own in splits.values() for shard in own))


def _index_shards(shards: list[Shard], features: list[Feature], cache: Cache) -> _Indexed:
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
) -> tuple[dict[str, Column], dict[str, Problem]]:
    columns, unread = {}, {}
    for number, feature in enumerate(schema.steps):
        try:
            columns[feature.name] = step_column(episodes, number, gaps.get(number, {}), small)
        except UnevenError as reason:
            unread[feature.name] = reason.problem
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


def _lost_episodes(indexed: _Indexed) -> list[Problem]:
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


def _shard_notes(indexed: _Indexed) -> list[Problem]:
    whole = [(shard, index) for shard, index in indexed if isinstance(index, ShardIndex)]
    notes: list[Problem] = [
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
        notes.append(Problem(f"Left out for having no steps: {counted(stepless, 'episode')}."))
    return notes


def _feature_gaps(episodes: Episodes, ids: list[str]) -> tuple[dict[int, dict[int, Gap]], list[Problem]]:
    """Return the gaps of each feature by episode, and a line for each feature that lacks something."""
    gaps: dict[int, dict[int, Gap]] = defaultdict(dict)
    faults: dict[int, list[Problem]] = defaultdict(list)
    empty: dict[int, list[tuple[str, int]]] = defaultdict(list)
    scattered: dict[int, list[Problem]] = defaultdict(list)  # episodes whose empty frames make no gap
    for shard, first in zip(episodes.shards, episodes.shard_starts.tolist(), strict=False):
        for number, position, cause in shard.faults:
            feature = episodes.features[number]
            text = f"{_record_name(shard, position)}: {feature.name!r} cannot be read, as {cause}."
            reason = Problem(text, "absent-field" if feature.optional else "missing-field", file=shard.file.path)
            gaps[number][first + position] = Gap(0, reason)
            if not feature.optional:
                faults[number].append(reason)
        for number, position, count, empty_from in shard.empty_frames:
            empty[number].append((_record_name(shard, position), count))
            if empty_from < episodes.lengths[first + position]:
                text = (
                    f"{_record_name(shard, position)} holds an empty frame: the recorder stored no image for this step."
                )
                gaps[number][first + position] = Gap(
                    empty_from, Problem(text, "empty-frame", file=shard.file.path, frames=count)
                )
            else:
                text = f"{_record_name(shard, position)} has {counted(count, 'empty frame')}."
                place: dict[str, Any] = {"episode": ids[first + position], "field": episodes.features[number].name}
                scattered[number].append(Problem(text, "empty-frame", file=shard.file.path, **place, frames=count))
    lines: list[Problem] = [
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


def _with_shortfall(problem: Problem, shard: Shard, found: int, declared: int) -> Problem:
    text = f"{problem} Split {shard.split!r} has {found:,} of {counted(declared, 'episode')}."
    code = "missing-shard" if problem.code == "missing-file" else problem.code
    return Problem(text, code, file=shard.path, expected=declared, found=found)


def _shard_problems(shard: Shard, index: ShardIndex | DataError) -> list[Problem]:
    if isinstance(index, DataError):
        return [index.problem] if shard.episodes else []
    if index.problems or index.records >= shard.episodes:
        return index.problems
    return [
        Problem(
            f"{shard.path} holds {index.records:,} of its {counted(shard.episodes, 'record')}. Copy it again.",
            "cut-off-file",
        )
    ]


def _record_name(shard: ShardIndex, position: int) -> str:
    return f"{shard.file.path}, record {shard.episodes[position, RECORD]}"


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
    return _source_of(path, schema, splits, indexed, variant=list(ids))


def _wrong_checksums_of(shard: Shard) -> list[Problem]:
    problems = []
    with suppress(*UNREADABLE):  # a lost shard or broken framing, which the reader has reported
        for record, problem in ShardReader(content_file(shard.path)).wrong_checksums():
            problems.append(problem.replace(episode=shard.episode_id(record)))
    return problems
