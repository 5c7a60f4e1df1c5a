"""Open an RLDS folder: index the shards that are asked for, give each feature a column, and say what is lost.

A large remote one opens from the episodes that dataset_info.json declares, and only those that are read are indexed.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from demoreel.dataset.column import Column, Gap, starts_of
from demoreel.dataset.field import TASK, TEXT_FIELD
from demoreel.dataset.small_columns import SmallColumns
from demoreel.dataset.source import SMALLEST_FILE_BYTES, Catalog, OpenOptions, Source
from demoreel.errors import UNREADABLE, DataError, Problem, counted
from demoreel.formats.conventions import add_column
from demoreel.formats.rlds.columns import Episodes, step_column, task_column
from demoreel.formats.rlds.index import RECORD, ShardIndex, UnevenError, build_index
from demoreel.formats.rlds.metadata import Feature, Schema, Shard, read_schema, read_splits
from demoreel.formats.rlds.records import ShardReader
from demoreel.formats.saved_meaning import FILE, with_meaning_file
from demoreel.runtime.executors import map_shards
from demoreel.runtime.threads import map_threads
from demoreel.storage import limits
from demoreel.storage.cache import Cache, digest
from demoreel.storage.documents import read_json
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
    missing = _lost_episodes(indexed) + source.missing
    return replace(source, missing=missing, notes=_shard_notes(readable) + source.notes)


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
    members = _split_members({name: sum(shard.episodes for shard in own) for name, own in wanted.items()})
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
    counts = {name: sum(len(index.episodes) for shard, index in readable if shard.split == name) for name in splits}
    source = Source(
        format="rlds",
        name=str(read_json(path / "dataset_info.json").get("name", "")),  # by which Open X-Embodiment knows it
        path=path,
        ids=ids,
        lengths=episodes.lengths,
        columns=columns,
        meta=partial(episodes.metadata, schema.metadata),
        splits=_split_members(counts),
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
            entry = cache.load(("shard", file.path), (file, layout), partial(build_index, file, features))
            return ShardIndex.of(file, entry)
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
        add_column(columns, TASK, task)
    return columns, unread


def _split_members(counts: dict[str, int]) -> dict[str, np.ndarray]:
    """Number the episodes of splits that follow each other and have these sizes."""
    edges = pairwise(starts_of(list(counts.values())))
    return {name: np.arange(start, stop) for name, (start, stop) in zip(counts, edges, strict=True)}


def _lost_episodes(indexed: _Indexed) -> list[Problem]:
    declared: Counter[str] = Counter()
    found: Counter[str] = Counter()
    for shard, index in indexed:
        declared[shard.split] += shard.episodes
        found[shard.split] += len(index.episodes) + index.stepless if isinstance(index, ShardIndex) else 0
    lost = []
    for shard, index in indexed:
        if isinstance(index, DataError):
            problems = [index.problem] if shard.episodes else []
        elif not (problems := index.problems) and index.records < shard.episodes:
            text = f"{shard.path} holds {index.records:,} of its {counted(shard.episodes, 'record')}. Copy it again."
            problems = [Problem(text, "cut-off-file")]
        count, expected = found[shard.split], declared[shard.split]
        for problem in problems:
            text = f"{problem} Split {shard.split!r} has {count:,} of {counted(expected, 'episode')}."
            code = "missing-shard" if problem.code == "missing-file" else problem.code
            lost.append(Problem(text, code, file=shard.path, expected=expected, found=count))
    return lost


def _shard_notes(readable: list[tuple[Shard, ShardIndex]]) -> list[Problem]:
    notes = []
    for shard, index in readable:
        if index.records > shard.episodes:
            text = f"{shard.path} holds {index.records:,} records where {shard.episodes:,} are declared. All are read."
            notes.append(Problem(text, "stale-total", file=shard.path, expected=shard.episodes, found=index.records))
    if stepless := sum(index.stepless for _, index in readable):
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
            record, episode = _record_name(shard, position), first + position
            empty[number].append((record, count))
            problem = partial(Problem, code="empty-frame", file=shard.file.path, frames=count)
            if empty_from < episodes.lengths[episode]:
                text = f"{record} holds an empty frame: the recorder stored no image for this step."
                gaps[number][episode] = Gap(empty_from, problem(text))
            else:
                text = f"{record} has {counted(count, 'empty frame')}."
                scattered[number].append(problem(text, episode=ids[episode], field=episodes.features[number].name))
    lines = [Problem(f"{own[0]} It is lost in {counted(len(own), 'episode')}.", parts=[]) for own in faults.values()]
    for number, places in empty.items():
        name, frames = episodes.features[number].name, counted(sum(count for _, count in places), "empty frame")
        text = f"{name!r} has {frames} in {counted(len(places), 'episode')}, the first in {places[0][0]}."
        lines.append(Problem(text, parts=scattered[number]))
    return gaps, lines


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
