"""Read HDF5 files whose arrays have one row per step, and check the counts that they declare."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from numbers import Real
from typing import Any, cast

import numpy as np

from demoreel.dataset.column import starts_of
from demoreel.dataset.field import as_text
from demoreel.dataset.small_columns import SmallColumns, episode_text
from demoreel.dataset.source import OpenOptions, Source
from demoreel.errors import UNREADABLE, DamageError, DataError, Problem, counted, listing
from demoreel.formats.conventions import (
    folder_splits,
    holds_seconds,
    numbering_notes,
    with_task,
)
from demoreel.formats.hdf5.columns import StoredField, find_fields, make_column
from demoreel.formats.hdf5.episodes import SPLITS_GROUP, Episodes, find_episodes
from demoreel.formats.hdf5.files import episode_ids, files_at, has_filter_plugins, open_file, unread_beside
from demoreel.formats.hdf5.index import Index
from demoreel.formats.hdf5.metadata import EpisodeMeta, inherited_hints
from demoreel.formats.hdf5.rows import read_leaf
from demoreel.formats.saved_meaning import CHECKED_STEPS, Saved, checksum, with_saved_meaning
from demoreel.runtime.executors import map_shards
from demoreel.storage import limits
from demoreel.storage.cache import Cache, Draft, digest
from demoreel.storage.decoding import Count, Object, get_entry
from demoreel.storage.files import SourceFile
from demoreel.storage.locations import Location, as_path

_OWN = {"episodes", "checksums"}  # the entries of a saved meaning that are about its own file


def read_arrays(root: Location, files: list[SourceFile], options: OpenOptions) -> Source:
    index, missing = load_index(root, files)
    episodes = find_episodes(index, options, root, episode_ids(root, files))
    missing += [*index.broken_links, *episodes.missing]
    stored, unread = find_fields(index, episodes, missing)
    version = digest((index.holders, has_filter_plugins()))
    small = SmallColumns(Cache(root), (options.get("episodes"), options.get("length_from")), version)
    columns = {key: make_column(index, key, field, small) for key, field in stored.items()}
    hints = [inherited_hints(index.parts[block.part].hints, block.group) for block in episodes.blocks]
    tasks = [hints[number].get("task", "") for number in episodes.block_numbers]
    rates = sorted({hint["fps"] for hint in hints if "fps" in hint})
    meta = EpisodeMeta(index, episodes, stored)
    source = Source(
        format="hdf5",
        path=root,
        ids=episodes.ids,
        lengths=episodes.lengths,
        columns=with_task(columns, episode_text(tasks, starts_of(episodes.lengths)) if any(tasks) else None),
        meta=meta,
        variant=episodes.variant,
        fps=rates[0] if len(rates) == 1 else None,
        time_key=_time_key(index, stored),
        splits=_splits(index, episodes, missing),
        missing=missing,
        notes=[
            *map(Problem, _notes(stored, hints, rates, options)),
            *(note for found in stored.values() for note in found.notes),
            *numbering_notes(file.path for file in files),
            *_beside_notes(unread_beside(files, meta.sidecar_files.values()) if root.is_dir() else []),
        ],
        unread=unread,
        file_of=lambda episode: index.parts[episodes.block(episode).part].file.path,
        version=(small.depends_on, meta.sidecar_files),
        files=lambda: [*index.holders, *meta.sidecar_files.values()],
        linked_files=[file.path for file in index.link_targets if as_path(file.path).is_file()],
    )
    return _with_saved_meaning(source, index, episodes, stored, [hint.get("meaning") for hint in hints])


def load_index(root: Location, files: list[SourceFile]) -> tuple[Index, list[Problem]]:
    """Return the index of the files that can be read, and what is wrong with each of the others."""
    cache = Cache(root)
    if len(files) == 1:
        return _of_file(cache, files[0]), []
    results: list[Index | DataError] = []

    def attempt(file: SourceFile) -> Index | DataError:
        try:
            return _of_file(cache, file)
        except UNREADABLE as error:
            return error

    def whole() -> Draft:
        results[:] = map_shards(attempt, files, "Indexing HDF5 files", threads=1)
        for result in results:
            if not isinstance(result, Index):
                raise result
        return Index.join(cast(list[Index], results)).draft()

    # Each file has its own entry, so that a folder that grows is not indexed again. This one spares loading them all.
    # It is not stored while a file fails, as the cause may pass.
    with suppress(*UNREADABLE):
        return Index.from_entry(cache.load("hdf5 files", (files, has_filter_plugins()), whole)), []
    readable = [result for result in results if isinstance(result, Index)]
    faults = [result.problem for result in results if isinstance(result, DataError)]
    if not readable:
        raise DamageError(
            f"None of the {len(files):,} HDF5 files in {root} can be read. The first: {faults[0]}", parts=faults
        )
    return Index.join(readable), faults


def _of_file(cache: Cache, file: SourceFile) -> Index:
    def build() -> Draft:
        from demoreel.formats.hdf5.indexing import index_file

        return index_file(file).draft()

    return Index.from_entry(cache.load(("hdf5 file", file.path), (file, has_filter_plugins()), build))


def _with_saved_meaning(
    source: Source, index: Index, episodes: Episodes, stored: dict[str, StoredField], texts: list[str | None]
) -> Source:
    """Apply the meaning that demoreel saved for each block, in `texts`, if all files are as written and agree."""
    if not texts or not all(texts):
        return source
    parts = np.array([block.part for block in episodes.blocks])[episodes.block_numbers]
    by_part = {block.part: str(text) for block, text in zip(episodes.blocks, texts, strict=True)}

    def holds(first: Saved, part: int) -> bool:
        saved, numbers = json.loads(by_part[part]), np.flatnonzero(parts == part)
        episodes, checksums = get_entry(saved, "episodes", Count), get_entry(saved, "checksums", Object)
        if episodes != len(numbers) or any(saved.get(name) != first[name] for name in first.keys() - _OWN):
            return False
        ends = numbers[[0, -1]]
        return all(
            key in stored and _checksum(index, stored[key], ends) in (own, None) for key, own in checksums.items()
        )

    def is_unchanged(first: Saved) -> bool:
        name = ("as written", digest(source.ids))
        found = Cache(source.path).load(
            name, source.version, lambda: Draft({"is": all(holds(first, part) for part in by_part)})
        )
        return bool(found.meta["is"])

    return with_saved_meaning(source, str(texts[0]), source.path, is_unchanged)


def _checksum(index: Index, found: StoredField, episodes: np.ndarray) -> str | None:
    """Sum up the first steps of these episodes. The result is None if they are damaged, which a read will tell."""
    counts = np.diff(found.starts).clip(max=CHECKED_STEPS)
    with suppress(DamageError):
        if not found.gaps:
            return checksum(b"".join(found.first_values(index, n, counts[n]).tobytes() for n in episodes))
    return None


def _time_key(index: Index, stored: dict[str, StoredField]) -> str | None:
    for key, found in sorted(stored.items(), key=lambda item: item[0].count("/")):
        if not found.gaps and holds_seconds(key, found.field, found.starts, partial(found.first_values, index)):
            return key
    return None


def _splits(index: Index, episodes: Episodes, missing: list[Problem]) -> dict[str, np.ndarray]:
    """Read robomimic's filter keys, which are lists of episode names, and folders such as RoboMIND's train and val."""
    numbers = {(episodes.block(n).part, name): n for n, name in enumerate(episodes.names) if name}
    named_parts = {part for part, _ in numbers}
    paths = (whole.removesuffix(name).rstrip("/") for whole, name in zip(episodes.ids, episodes.names, strict=True))
    splits = defaultdict(set, folder_splits(paths))
    for leaf in [leaf for leaf, path in enumerate(index.paths) if path.startswith(SPLITS_GROUP) and path[-1] != "/"]:
        part, form = int(index.leaves["part"][leaf]), index.form(leaf)
        if part in named_parts and (index.rows[leaf] == 0 or (form.content == "text" and not form.shape)):
            limits.require_within(index.where(leaf), "names", max(index.rows[leaf], 0), limits.MAX_EPISODE_STEPS)
            names = [as_text(name) for name in read_leaf(index, leaf)]
            splits[index.paths[leaf].removeprefix(SPLITS_GROUP)] |= {
                numbers[part, name] for name in names if (part, name) in numbers
            }
            if absent := [name for name in names if (part, name) not in numbers]:
                text = f"{index.where(leaf)} lists {counted(len(absent), 'absent episode')}: {listing(absent)}."
                missing.append(Problem(text, "bad-metadata", file=index.file(leaf).path, episodes=absent))
    return {name: np.array(sorted(chosen), np.int64) for name, chosen in splits.items()}


def _notes(
    stored: dict[str, StoredField], hints: list[dict[str, Any]], rates: list[float], options: OpenOptions
) -> list[str]:
    notes = []
    has_camera = any(found.field.kind == "image" for found in stored.values())
    if has_camera and options.flip is None and any("upside_down" in hint for hint in hints):
        notes.append(
            "Frames follow OpenGL's convention, so they are upside down. They are served as stored: "
            "flip='vertical' sets them upright, and flip='both' gives them a half turn."
        )
    if len(rates) > 1 and options.fps is None:
        notes.append(f"Episodes differ in frame rate ({listing([f'{rate:g}' for rate in rates])}), so none is given.")
    return notes


def _beside_notes(paths: list[str]) -> list[Problem]:
    text = f"Only the HDF5 files are read, and not {listing(paths, 3)}. To read those too, pass format='folders'."
    return [Problem(text)] if paths else []


def declared_counts(source: Source) -> Iterator[Problem]:
    """Compare the counts that robomimic's layout declares, and that its loader trusts, with the arrays."""
    if source.variant != "a group per episode":
        return
    files = files_at(source.path)
    id_of, lengths = episode_ids(source.path, files), dict(zip(source.ids, source.lengths.tolist(), strict=True))
    for file in files:
        with suppress(*UNREADABLE), open_file(file) as handle:  # the reader has reported a file that does not open
            if (data := handle.get("data")) is None or not hasattr(data, "keys"):
                continue
            demos = {name: episode for name in data if (episode := id_of(file, name)) in lengths}
            for name, episode in demos.items():
                declared, found = _count(data[name], "num_samples"), lengths[episode]
                if declared is not None and declared != found:
                    text = f"{file.path}: data/{name} has num_samples = {declared:,}, and {counted(found, 'step')}."
                    code = "missing-rows" if declared > found else "stale-total"
                    yield Problem(text, code, file=file.path, episode=episode, expected=declared, found=found)
            declared, found = _count(data, "total"), sum(lengths[episode] for episode in demos.values())
            if demos and declared is not None and declared != found:
                text = f"{file.path}: data has total = {declared:,}, and its episodes have {counted(found, 'step')}."
                yield Problem(text, "stale-total", file=file.path, expected=declared, found=found)


def _count(group: Any, name: str) -> int | None:
    value = group.attrs.get(name)
    return int(float(value)) if isinstance(value, Real) and float(value).is_integer() else None
