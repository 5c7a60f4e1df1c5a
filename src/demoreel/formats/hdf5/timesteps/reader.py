"""Recognize files that have a group for every step, and join them into one dataset."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from demoreel.dataset.column import Column, Holes, starts_of
from demoreel.dataset.field import STEP_NUMBER, TASK, Field, as_text
from demoreel.dataset.small_columns import MarkedColumn, RowStatus, SmallColumn, episode_text, is_small
from demoreel.dataset.source import OpenOptions, Source
from demoreel.errors import UNREADABLE, DamageError, DataError, Problem, counted, listing
from demoreel.formats.conventions import add_column, with_channels_last
from demoreel.formats.hdf5.files import (
    H5PY_ERRORS,
    as_name,
    attributes,
    file_names,
    has_filter_plugins,
    members,
    open_as_stream,
    open_file,
    plain_value,
)
from demoreel.formats.hdf5.timesteps.index import (
    ABSENT,
    DUPLICATE,
    FAULTY,
    STEP,
    THROUGH_H5PY,
    FileIndex,
    Form,
    IndexedEpisode,
    episode_paths,
    field_for,
)
from demoreel.runtime.executors import map_shards
from demoreel.storage import limits
from demoreel.storage.cache import Cache, Draft, Entry, digest
from demoreel.storage.files import SourceFile
from demoreel.storage.locations import Location, as_path
from demoreel.storage.scattered import read_scattered

if TYPE_CHECKING:
    import h5py

_SETUP = "setup/"
_EPISODES_TRIED = 64
_NAMES_SHOWN = 4


def holds_timesteps(file: SourceFile) -> bool:
    """Whether one of the first episodes has a `timestep_N`. The answer is cached, which spares loading h5py."""

    def look() -> Draft:
        with open_file(file) as handle:
            for path in episode_paths(handle.id)[:_EPISODES_TRIED]:
                with suppress(*H5PY_ERRORS):
                    if any(map(STEP.fullmatch, members(handle.id, path))):
                        return Draft({"holds": True})
        return Draft({"holds": False})

    return Cache(as_path(file.path)).load("holds timesteps", file, look).meta["holds"]


def read_timesteps(root: Location, files: list[SourceFile], options: OpenOptions) -> Source:
    if options.get("episodes") is not None or options.get("length_from") is not None:
        raise ValueError(f"{root} has a group for every step, which leaves no use for episodes=... or length_from=...")
    cache = Cache(root)
    names = dict(zip(files, file_names(root, files), strict=True))
    prefixes = {file: f"{name}/" if len(files) > 1 else "" for file, name in names.items()}
    file_indexes, missing = _index_files(prefixes, cache)
    episodes = [(file_index, episode) for file_index in file_indexes for episode in file_index.episodes]
    ids = [prefixes[one.file] + episode.path for one, episode in episodes]
    lengths = np.array([episode.steps for _, episode in episodes], np.int64)
    starts = starts_of(lengths)
    numbers = np.concatenate([np.empty(0, np.int64), *(file_index.numbers for file_index in file_indexes)])
    fields, unread = _fields(root, file_indexes)
    linked = [file for file_index in file_indexes for file in file_index.linked]
    version = digest((files, linked, has_filter_plugins()))
    columns: dict[str, Column] = {}
    for key, field in fields.items():
        index = _FieldIndex(key, field, file_indexes, cache, version)
        if is_small(field):
            columns[key] = MarkedColumn(field, starts, index)
        else:
            columns[key] = with_channels_last(key, _Frames(field, starts, index))
    step_numbers = SmallColumn(Field((), numbers.dtype), starts, lambda: Entry({}, {"values": numbers}))
    add_column(columns, STEP_NUMBER, step_numbers)
    if TASK not in fields or (fields[TASK].kind, fields[TASK].shape) != ("text", ()):
        add_column(columns, TASK, episode_text([episode.task for _, episode in episodes], starts))
    return Source(
        format="hdf5",
        path=root,
        ids=ids,
        lengths=lengths,
        columns=columns,
        meta=lambda number: _episode_meta(episodes[number][0].file, episodes[number][1]),
        variant="RoboMME",
        missing=missing,
        notes=_duplicate_notes(ids, episodes) + _gap_notes(ids, starts, numbers),
        unread=unread,
        file_of=lambda number: episodes[number][0].file.path,
        version=version,
        files=lambda: [*files, *linked],
        linked_files=[file.path for file in linked if as_path(file.path).is_file()],
    )


def _index_files(prefixes: dict[SourceFile, str], cache: Cache) -> tuple[list[FileIndex], list[Problem]]:
    """Index the files, and list what is wrong. `prefixes` has what the episode ids of each file start with."""
    files = list(prefixes)

    def attempt(file: SourceFile) -> FileIndex | DataError:
        try:
            entry = cache.load(("timesteps index", file.path), file, partial(_build_index, file))
            return FileIndex.from_entry(file, entry)
        except UNREADABLE as error:
            if len(files) == 1:
                raise
            return error

    file_indexes, missing = [], []
    for found in map_shards(attempt, files, "Listing steps", threads=1):  # h5py runs one call at a time
        if isinstance(found, DataError):
            missing.append(found.problem)
            continue
        file = found.file
        missing += [one.replace(file=file.path, episode=f"{prefixes[file]}{one.episode}") for one in found.missing]
        if found.episodes:
            file_indexes.append(found)
        elif not found.missing:
            text = f"{file.path} has no episode_N/timestep_M groups, unlike the others."
            missing.append(Problem(text, "empty-episode", file=file.path))
    return file_indexes, missing


def _build_index(file: SourceFile) -> Draft:
    from demoreel.formats.hdf5.timesteps.indexing import index_file

    return index_file(file)


def _fields(root: Location, file_indexes: Sequence[FileIndex]) -> tuple[dict[str, Field], dict[str, str]]:
    forms: dict[str, Counter[Form]] = {}
    for file_index in file_indexes:
        for key, found in file_index.forms.items():
            forms.setdefault(key, Counter()).update(found)
    fields, unread = {}, {}
    for key in sorted(forms):
        if forms[key]:
            field = fields[key] = field_for(key, forms[key])
            limits.require_step_size(f"{root}: {key!r}", field.shape, field.dtype.itemsize)
        else:
            unread[key] = "no step holds it as text or as an array of numbers"
    return fields, unread


def _duplicate_notes(ids: list[str], episodes: list[tuple[FileIndex, IndexedEpisode]]) -> list[Problem]:
    paths, parts = [], []
    for id_, (file_index, episode) in zip(ids, episodes, strict=True):
        if names := episode.duplicates:
            paths += [f"{id_}/{name}" for name in names]
            parts.append(
                Problem(_not_read(names), "duplicate-step", file=file_index.file.path, episode=id_, groups=names)
            )
    return [Problem(_not_read(paths), parts=parts)] if paths else []


def _not_read(groups: list[str]) -> str:
    return f"Not read as steps: {counted(len(groups), 'duplicate group')} ({listing(groups, _NAMES_SHOWN)})."


def _gap_notes(ids: list[str], starts: np.ndarray, numbers: np.ndarray) -> list[Problem]:
    rows = np.setdiff1d(np.flatnonzero(np.diff(numbers) != 1) + 1, starts, assume_unique=True)
    places, parts = [], []
    for row, episode in zip(rows.tolist(), (starts.searchsorted(rows) - 1).tolist(), strict=True):
        jump = f"from {numbers[row - 1]} to {numbers[row]}"
        places.append(f"{ids[episode]} {jump}")
        parts.append(
            Problem(f"Step numbers jump {jump}.", "dropped-frames", episode=ids[episode], step=row - starts[episode])
        )
    text = f"Step numbers jump ({listing(places, _NAMES_SHOWN)}). The steps on either side are read as neighbours."
    return [Problem(text, parts=parts)] if places else []


def _episode_meta(file: SourceFile, episode: IndexedEpisode) -> dict[str, Any]:
    """Read the members of an episode's `setup` under their own names, and any others under their paths."""
    with open_file(file) as handle:
        group = handle[as_name(episode.path)]
        found: dict[str, Any] = {}
        _collect(group, "", found, {group}, f"{file.path}: {episode.path}")
    meta = {key: value for key, value in found.items() if not key.startswith(_SETUP)}
    meta.update({key.removeprefix(_SETUP): value for key, value in found.items() if key.startswith(_SETUP)})
    if episode.duplicates:
        meta["duplicate_steps"] = list(episode.duplicates)
    return meta


def _collect(group: "h5py.Group", prefix: str, found: dict[str, Any], seen: set["h5py.Group"], where: str) -> None:
    import h5py

    limits.require_depth(where, prefix.count("/"))
    found.update({prefix + name: value for name, value in attributes(group).items()})
    for name in members(group.id):
        if not prefix and (STEP.fullmatch(name) or DUPLICATE.fullmatch(name)):
            continue
        member, key = None, prefix + as_text(name)
        with suppress(KeyError, RuntimeError):  # a broken link
            member = group[name]
        if isinstance(member, h5py.Dataset):
            size = (member.size or 0) * member.dtype.itemsize
            limits.require_within(f"{where}/{key}", "bytes of metadata", size, limits.MAX_METADATA_BYTES)
            found[key] = plain_value(member[()])
        elif isinstance(member, h5py.Group) and member not in seen:
            seen.add(member)
            _collect(member, f"{key}/", found, seen, where)


class _FieldIndex(RowStatus):
    """What one pass over a field found: which rows it has, and their values or their offsets."""

    def __init__(self, key: str, field: Field, file_indexes: Sequence[FileIndex], cache: Cache, version: str) -> None:
        load = partial(cache.load, ("timesteps field", key), (version, field), self._build)
        super().__init__(field, load, FAULTY, self._why_unreadable)
        self.key, self.file_indexes, self._field = key, file_indexes, field
        self.file_starts = starts_of([len(file_index.paths) for file_index in file_indexes])

    def problem(self, row: int, cause: Problem) -> Problem:
        file_index, path = self.place(row)
        text = f"{file_index.file.path}: {as_text(path)} {cause}. Leave out that episode with `select`, or this field."
        return Problem(text, cause.code, file=file_index.file.path)

    def place(self, row: int) -> tuple[FileIndex, bytes]:
        number = int(self.file_starts.searchsorted(row, side="right")) - 1
        file_index = self.file_indexes[number]
        return file_index, b"%s/%s" % (file_index.paths[row - self.file_starts[number]], as_name(self.key))

    def _why_unreadable(self, row: int) -> Problem:
        if (status := self.entry().arrays["status"][row]) != ABSENT:
            return self.problem(row, self.entry().meta["causes"][status - FAULTY])
        what = "text" if self._field.kind == "text" else self._field.dtype
        return self.problem(row, Problem(f"has no value, and {what} has no NaN to stand for that"))

    def _build(self) -> Draft:
        from demoreel.formats.hdf5.timesteps.indexing import index_frames, index_values

        return (index_values if is_small(self._field) else index_frames)(self.file_indexes, self.key, self._field)


class _Frames(Column):
    """A column of values that are too large to hold, and are read from the file straight into the batch."""

    def __init__(self, field: Field, starts: np.ndarray, index: _FieldIndex) -> None:
        super().__init__(field, starts)
        self._index = index
        self._files = [file_index.file for file_index in index.file_indexes]

    def prepare(self) -> None:
        self._index.entry()

    def holes(self) -> Holes:
        return self._index.holes

    def absent(self, rows: np.ndarray) -> np.ndarray | None:
        return self._index.absent(rows)

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        index, size = self._index, self.field.nbytes
        index.holes.require_readable(rows)
        offsets = index.entry().arrays["offsets"][rows]
        files = index.file_starts.searchsorted(rows, side="right") - 1
        others = offsets == THROUGH_H5PY
        places = np.arange(len(rows)) * size
        stretches = np.stack([files, offsets, places, places + size], axis=1)[~others].tolist()
        read_scattered(self._files, sorted(stretches), out.reshape(-1).view(np.uint8).data)
        if (absent := index.absent(rows)) is not None and absent.any():
            out[absent] = np.nan
            others &= ~absent
        for file in set(files[others].tolist()):
            self._read_through_h5py(index.file_indexes[file], rows, others & (files == file), out)

    def _read_through_h5py(self, file_index: FileIndex, rows: np.ndarray, wanted: np.ndarray, out: np.ndarray) -> None:
        from demoreel.formats.hdf5.timesteps.indexing import StoredValue

        stored = StoredValue()
        with (open_file if file_index.linked else open_as_stream)(file_index.file) as handle:
            for row in np.unique(rows[wanted]).tolist():
                try:
                    stored.open(handle.id, self._index.place(row)[1]).require_fit(self.field)
                    out[rows == row] = stored.values(self.field)
                except DamageError as error:
                    raise DamageError(self._index.problem(row, error.problem)) from None
