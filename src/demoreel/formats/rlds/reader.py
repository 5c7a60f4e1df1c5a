"""Open an RLDS folder: index the shards that are asked for, give each feature a column, and say what is lost.

Small features are held whole. Frames and large tensors are read a step at a time. A large remote dataset opens from
the episodes that dataset_info.json declares, and only those that are read are indexed.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate, islice, pairwise
from typing import Any

import numpy as np

from demoreel.dataset.column import Column, DecodedColumn, Gap, starts_of
from demoreel.dataset.field import TASK, TEXT, TEXT_FIELD, as_text
from demoreel.dataset.small_columns import EpisodeValues, SmallColumns, is_small
from demoreel.dataset.source import SMALLEST_FILE_BYTES, Catalog, OpenOptions, Source
from demoreel.errors import UNREADABLE, DamageError, DataError, Problem, counted
from demoreel.formats.conventions import add_column
from demoreel.formats.rlds.index import (
    FIRST_ROW,
    LENGTH,
    OFFSET,
    RECORD,
    SIZE,
    ShardIndex,
    UnevenError,
    build_index,
    decode_frame,
    decode_rows,
    metadata_value,
)
from demoreel.formats.rlds.metadata import UNKNOWN, Feature, Schema, Shape, Shard, read_schema, read_splits
from demoreel.formats.rlds.records import Example, RecordError, ShardReader, parse_header
from demoreel.formats.saved_meaning import FILE, with_meaning_file
from demoreel.media.images import require_frame
from demoreel.runtime.executors import map_shards
from demoreel.runtime.threads import map_threads
from demoreel.storage import limits
from demoreel.storage.cache import Cache, digest
from demoreel.storage.documents import read_json
from demoreel.storage.files import SourceFile, content_file
from demoreel.storage.locations import Location
from demoreel.storage.scattered import read_scattered

# Each declared shard, with its index or the reason that it has none.
_Indexed = list[tuple[Shard, ShardIndex | DataError]]
COSTLY_BYTES = 32 << 20
_FRAMING_BYTES = 16  # around each record, which TFDS leaves out of its count
_MOST_EPISODES = 1 << 24
_BYTES_AT_ONCE = 2 << 20
_EPISODES_PROBED = 8
# The last parts of the keys that hold a task, the best first.
_TASK_NAMES = (
    "language_instruction",
    "natural_language_instruction",
    "instruction",
    "task_instruction",
    "task_description",
    "language_annotation",
    "language",
    "task",
    "task_name",
)


class _Episodes:
    """The indexed episodes of a dataset, numbered through its shards. A feature is known by its position."""

    def __init__(self, shards: list[ShardIndex], features: list[Feature]) -> None:
        self.shards = shards
        self.features = features
        self._files = [shard.file for shard in shards]
        self.lengths = np.concatenate([np.empty(0, np.int64), *(shard.episodes[:, LENGTH] for shard in shards)])
        self.starts = starts_of(self.lengths)
        self.shard_starts = starts_of([len(shard.episodes) for shard in shards])
        self._row_index = list(accumulate((feature.needs_row_index for feature in features), initial=0))

    def place(self, episode: int) -> tuple[ShardIndex, int]:
        """Return an episode's shard, and its position there."""
        shard = int(self.shard_starts.searchsorted(episode, side="right")) - 1
        return self.shards[shard], episode - self.shard_starts.item(shard)

    def whole_list(self, feature: int, episode: int) -> tuple[bytearray, str]:
        """Return the stored bytes of all of an episode's steps, and the path that they came from."""
        shard, position = self.place(episode)
        offset, size = shard.lists[position, feature].tolist()
        return shard.file.open().read(shard.episodes.item(position, OFFSET) + offset, size), shard.file.path

    def steps(self, feature: int, episodes: np.ndarray, steps: np.ndarray) -> Iterator[tuple[bytearray, str]]:
        """Yield the stored bytes of each step, and the path that they came from."""
        numbers = self.shard_starts.searchsorted(episodes, side="right") - 1
        positions = episodes - self.shard_starts[numbers]
        stretches, end = [], 0
        for number, position, step in zip(numbers.tolist(), positions.tolist(), steps.tolist(), strict=True):
            shard = self.shards[number]
            start, stop = self._step_span(shard, feature, position, step)
            offset = shard.episodes.item(position, OFFSET) + shard.lists.item(position, feature, 0)
            stretches.append((number, offset + start, end, end := end + stop - start))
            if end >= _BYTES_AT_ONCE:
                yield from self._read(stretches)
                stretches, end = [], 0
        yield from self._read(stretches)

    def _read(self, stretches: list[tuple[int, int, int, int]]) -> Iterator[tuple[bytearray, str]]:
        """Read many stretches together, so that a cold disk has many reads in flight."""
        data = np.empty(stretches[-1][3] if stretches else 0, np.uint8).data  # a bytearray is zeroed under the GIL
        read_scattered(self._files, stretches, data)
        return ((bytearray(data[start:stop]), self._files[number].path) for number, _, start, stop in stretches)

    def metadata(self, features: list[Feature], episode: int) -> dict[str, Any]:
        shard, position = self.place(episode)
        record = shard.episodes[position].tolist()
        example = Example(ShardReader(shard.file).read, record[OFFSET], record[SIZE])
        return {feature.name: metadata_value(example, feature, shard.file.path) for feature in features}

    def _step_span(self, shard: ShardIndex, feature: int, position: int, step: int) -> tuple[int, int]:
        if not self.features[feature].needs_row_index:
            size = shard.lists.item(position, feature, 1) // shard.episodes.item(position, LENGTH)
            return step * size, (step + 1) * size
        index, row = self._row_index[feature], shard.episodes.item(position, FIRST_ROW) + step
        return shard.row_ends.item(index, row - 1) if step else 0, shard.row_ends.item(index, row)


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

    def verify(shard: Shard) -> list[Problem]:
        problems = []
        with suppress(*UNREADABLE):  # a lost shard or broken framing, which the reader has reported
            for record, problem in ShardReader(content_file(shard.path)).wrong_checksums():
                problems.append(problem.replace(episode=shard.episode_id(record)))
        return problems

    for problems in map_shards(verify, shards, "Verifying checksums"):
        yield from problems


def _source_of(
    path: Location,
    schema: Schema,
    splits: dict[str, list[Shard]],
    readable: list[tuple[Shard, ShardIndex]],
    variant: list[str],
) -> Source:
    """Make the source of indexed shards. `variant` says which episodes were asked for: splits by name, or ids."""
    episodes = _Episodes([index for _, index in readable], schema.steps)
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
    episodes: _Episodes, schema: Schema, gaps: dict[int, dict[int, Gap]], small: SmallColumns
) -> tuple[dict[str, Column], dict[str, Problem]]:
    columns, unread = {}, {}
    for number, feature in enumerate(schema.steps):
        try:
            columns[feature.name] = _step_column(episodes, number, gaps.get(number, {}), small)
        except UnevenError as reason:
            unread[feature.name] = reason.problem
    has_own_task = TASK in columns and columns[TASK].field == TEXT_FIELD
    if not has_own_task and (task := _task_column(episodes, columns, schema.metadata, small)):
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


def _feature_gaps(episodes: _Episodes, ids: list[str]) -> tuple[dict[int, dict[int, Gap]], list[Problem]]:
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


class _Tensors(DecodedColumn):
    def __init__(self, episodes: _Episodes, number: int, shape: Shape, gaps: Mapping[int, Gap]) -> None:
        self._episodes, self._number, self._feature = episodes, number, episodes.features[number]
        super().__init__(self._feature.field(shape), episodes.starts, gaps)

    def each(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        for data, path in self._stored(rows):
            yield decode_rows(self._feature, data, 1, self.field.shape, path)[0]

    def _stored(self, rows: np.ndarray) -> Iterator[tuple[bytearray, str]]:
        return self._episodes.steps(self._number, *self.locate(rows))


class _Frames(_Tensors):
    """Encoded frames. They may differ in size, which a window's `size` evens out."""

    def encoded(self, rows: np.ndarray) -> Iterator[bytes | bytearray]:
        return (data for data, _ in self._frames(rows))

    def each(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        for data, path in self._frames(rows):
            yield decode_frame(self._feature, data, path)

    def _frames(self, rows: np.ndarray) -> Iterator[tuple[bytearray, str]]:
        for data, path in self._stored(rows):
            del data[: parse_header(data)[0]]  # a bytearray drops its head without a copy
            require_frame(data, path)
            yield data, path


def _step_column(episodes: _Episodes, number: int, gaps: Mapping[int, Gap], small: SmallColumns) -> Column:
    """Return the column of a step feature. Raises UnevenError if its steps differ in shape."""
    feature = episodes.features[number]
    seen = [shape for shard in episodes.shards for shape in shard.shapes.get(feature.key, ())]
    if any(shape is None or shape != seen[0] for shape in seen):
        raise UnevenError("its shape is not the same in every step", "uneven-field")
    shape = tuple(seen[0]) if seen else feature.shape
    if UNKNOWN in shape:
        shape = _probed_shape(_Tensors(episodes, number, shape, gaps))
    limits.require_step_size(f"{episodes.shards[0].file.path}: {feature.key!r}", shape, feature.dtype.itemsize)
    if feature.encoding == "image" and not feature.sequences:
        frames = _Frames(episodes, number, shape, gaps)
        frames.is_encoded = feature.dtype != np.float32  # which an ordinary image decoder would read wrongly
        return frames
    field = feature.field(shape)
    if feature.encoding == "image" or not is_small(field):
        return _Tensors(episodes, number, shape, gaps)
    return small.make(feature.key, field, episodes.starts, lambda: _whole_episodes(episodes, number, shape, gaps), gaps)


def _whole_episodes(episodes: _Episodes, number: int, shape: Shape, gaps: Mapping[int, Gap]) -> Iterator[EpisodeValues]:
    for episode, length in enumerate(episodes.lengths.tolist()):
        if episode in gaps:
            yield DamageError(gaps[episode].reason)
            continue
        data, path = episodes.whole_list(number, episode)  # a failed read is raised, so that it is not cached
        try:
            yield decode_rows(episodes.features[number], data, length, shape, path)
        except DamageError as error:
            yield error


def _probed_shape(column: _Tensors) -> Shape:
    """Decode one step for its shape. The last readable one of an episode is chosen, as it is no empty frame."""
    lengths = enumerate(np.diff(column.starts).tolist())
    readable = ((n, column.gaps[n].first_step if n in column.gaps else length) for n, length in lengths)
    rows = (column.starts[episode] + steps - 1 for episode, steps in readable if steps)
    cause = "no step holds a value"
    for row in islice(rows, _EPISODES_PROBED):
        try:
            return next(column.each(np.array([row]))).shape
        except DamageError as error:
            cause = str(error).rstrip(".")
    raise UnevenError(f"features.json leaves its shape open, and no step tells it ({cause})")


def _task_column(
    episodes: _Episodes, columns: Mapping[str, Column], metadata: list[Feature], small: SmallColumns
) -> Column | None:
    """Find the task text. RLDS has no place for it, so each dataset chose its own.

    Text in the steps wins over text in the episode's metadata, and that over an instruction stored as numbers.
    """
    in_steps = _by_preference([feature for feature in episodes.features if feature.name in columns])
    for feature in in_steps:
        if columns[feature.name].field == TEXT_FIELD:
            return columns[feature.name]
    for feature in _by_preference(metadata):
        if feature.dtype == TEXT and feature.shape == ():
            return _from_metadata(episodes, feature, small)
    for feature in in_steps:
        if feature.name == "observation/instruction" and feature.dtype == np.int32 and feature.shape == (512,):
            return _from_byte_values(episodes, feature, columns[feature.name], small)
    return None


def _by_preference(features: list[Feature]) -> list[Feature]:
    by_depth = sorted(features, key=lambda feature: feature.name.count("/"))
    return [feature for name in _TASK_NAMES for feature in by_depth if feature.name.rpartition("/")[2] == name]


def _from_metadata(episodes: _Episodes, feature: Feature, small: SmallColumns) -> Column:
    def texts() -> Iterator[EpisodeValues]:
        for episode, length in enumerate(episodes.lengths.tolist()):
            try:
                yield np.array([episodes.metadata([feature], episode)[feature.name] or ""] * length, TEXT)
            except RecordError as error:
                yield error

    return small.make(TASK, TEXT_FIELD, episodes.starts, texts)


def _from_byte_values(episodes: _Episodes, feature: Feature, column: Column, small: SmallColumns) -> Column:
    """Language Table stores the UTF-8 bytes of its instruction as 512 integers, padded with zeros."""

    def texts() -> Iterator[EpisodeValues]:
        for values in _whole_episodes(episodes, episodes.features.index(feature), feature.shape, column.gaps):
            if isinstance(values, DataError):
                yield values
            elif values.min() < 0 or values.max() > 255:  # a tokenizer's ids, which are not text
                yield np.array([""] * len(values), TEXT)
            else:
                yield np.array([as_text(row.tobytes().rstrip(b"\0")) for row in values.astype(np.uint8)], TEXT)

    return small.make(TASK, TEXT_FIELD, episodes.starts, texts, column.gaps)
