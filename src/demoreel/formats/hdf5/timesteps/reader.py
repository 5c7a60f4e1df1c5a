"""Recognize files that have a group for every step, and join them into one dataset."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from demoreel.dataset.column import Column, starts_of
from demoreel.dataset.field import STEP_NUMBER, TASK, Field
from demoreel.dataset.small_columns import SmallColumn, episode_text
from demoreel.dataset.source import OpenOptions, Source
from demoreel.errors import DataError, Problem, counted, facts_of, listing
from demoreel.formats.hdf5.finding import file_names
from demoreel.formats.hdf5.h5_files import H5PY_ERRORS, opened
from demoreel.formats.hdf5.indexing import installed_filters
from demoreel.formats.hdf5.low_level import members
from demoreel.formats.hdf5.timesteps.columns import column_for
from demoreel.formats.hdf5.timesteps.forms import Form, field_for
from demoreel.formats.hdf5.timesteps.layout import STEP, episode_paths
from demoreel.formats.hdf5.timesteps.recording import RecordedEpisode, Recording
from demoreel.runtime.executors import map_shards
from demoreel.storage import limits
from demoreel.storage.cache import Cache, digest
from demoreel.storage.cache_file import Draft, Entry
from demoreel.storage.files import SourceFile
from demoreel.storage.locations import as_path

_EPISODES_TRIED = 64
_NAMES_SHOWN = 4


def holds_timesteps(file: SourceFile) -> bool:
    """Whether one of the first episodes has a `timestep_N`. The answer is cached, which spares loading h5py."""

    def look() -> Draft:
        with opened(file) as handle:
            for path in episode_paths(handle.id)[:_EPISODES_TRIED]:
                with suppress(*H5PY_ERRORS):
                    if any(map(STEP.fullmatch, members(handle.id, path))):
                        return Draft({"holds": True})
        return Draft({"holds": False})

    return Cache(as_path(file.path)).load("holds timesteps", file, look).meta["holds"]


def read_timesteps(root: Path, files: list[SourceFile], options: OpenOptions) -> Source:
    if options.episodes is not None or options.length_from is not None:
        raise ValueError(f"{root} has a group for every step, which leaves no use for episodes=... or length_from=...")
    cache = Cache(root)
    names = dict(zip(files, file_names(root, files), strict=True))
    prefixes = {file: f"{name}/" if len(files) > 1 else "" for file, name in names.items()}
    recordings, missing = _surveyed(prefixes, cache)
    episodes = [(recording, episode) for recording in recordings for episode in recording.episodes]
    ids = [prefixes[one.file] + episode.path for one, episode in episodes]
    lengths = np.array([episode.steps for _, episode in episodes], np.int64)
    starts = starts_of(lengths)
    numbers = np.concatenate([np.empty(0, np.int64), *(recording.numbers for recording in recordings)])
    fields, unread = _fields(root, recordings)
    linked = [file for recording in recordings for file in recording.linked]
    version = digest((files, linked, installed_filters()))
    columns: dict[str, Column] = {
        key: column_for(key, field, starts, recordings, cache, version) for key, field in fields.items()
    }
    if STEP_NUMBER in columns:
        columns[f"stored/{STEP_NUMBER}"] = columns.pop(STEP_NUMBER)
    columns[STEP_NUMBER] = SmallColumn(Field((), numbers.dtype), starts, lambda: Entry({}, {"values": numbers}))
    if TASK in fields and (fields[TASK].kind, fields[TASK].shape) != ("text", ()):
        columns[f"stored/{TASK}"] = columns.pop(TASK)
    columns.setdefault(TASK, episode_text([episode.task for _, episode in episodes], starts))
    return Source(
        format="hdf5",
        path=root,
        ids=ids,
        lengths=lengths,
        columns=columns,
        meta=lambda number: _meta(*episodes[number]),
        variant="RoboMME",
        missing=missing,
        notes=_duplicate_notes(ids, episodes) + _gap_notes(ids, starts, numbers),
        unread=unread,
        file_of=lambda number: episodes[number][0].file.path,
        version=version,
        files=lambda: [*files, *linked],
        linked_files=[file.path for file in linked if as_path(file.path).is_file()],
    )


def _surveyed(prefixes: dict[SourceFile, str], cache: Cache) -> tuple[list[Recording], list[str]]:
    """`prefixes` has, for each file, what the ids of its episodes start with."""
    files = list(prefixes)

    def attempt(file: SourceFile) -> Recording | DataError:
        try:
            return Recording.of(file, cache)
        except DataError as error:
            if len(files) == 1:
                raise
            return error

    recordings, missing = [], []
    for found in map_shards(attempt, files, "Listing steps", threads=1):  # h5py runs one call at a time
        if isinstance(found, DataError):
            missing.append(str(found))
            continue
        file = found.file
        missing += [
            Problem(one, file=file.path, episode=prefixes[file] + facts_of(one)["episode"]) for one in found.missing
        ]
        if found.episodes:
            recordings.append(found)
        elif not found.missing:
            text = f"{file.path} has no episode_N/timestep_M groups, unlike the others."
            missing.append(Problem(text, "empty-episode", file=file.path))
    return recordings, missing


def _fields(root: Path, recordings: Sequence[Recording]) -> tuple[dict[str, Field], dict[str, str]]:
    forms: dict[str, Counter[Form]] = {}
    for recording in recordings:
        for key, found in recording.forms.items():
            forms.setdefault(key, Counter()).update(found)
    fields, unread = {}, {}
    for key in sorted(forms):
        if forms[key]:
            field = fields[key] = field_for(key, forms[key])
            limits.require_step_size(f"{root}: {key!r}", field.shape, field.dtype.itemsize)
        else:
            unread[key] = "no step holds it as text or as an array of numbers"
    return fields, unread


def _meta(recording: Recording, episode: RecordedEpisode) -> dict[str, Any]:
    from demoreel.formats.hdf5.timesteps.episode_meta import episode_meta

    return episode_meta(recording.file, episode)


def _duplicate_notes(ids: list[str], episodes: list[tuple[Recording, RecordedEpisode]]) -> list[str]:
    paths, parts = [], []
    for id_, (recording, episode) in zip(ids, episodes, strict=True):
        if names := episode.duplicates:
            paths += [f"{id_}/{name}" for name in names]
            parts.append(
                Problem(_not_read(names), "duplicate-step", file=recording.file.path, episode=id_, groups=names)
            )
    return [Problem(_not_read(paths), parts=parts)] if paths else []


def _not_read(groups: list[str]) -> str:
    return f"Not read as steps: {counted(len(groups), 'duplicate group')} ({listing(groups, _NAMES_SHOWN)})."


def _gap_notes(ids: list[str], starts: np.ndarray, numbers: np.ndarray) -> list[str]:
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
