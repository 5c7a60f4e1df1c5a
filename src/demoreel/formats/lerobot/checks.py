"""Compare what a dataset's metadata declares, its statistics included, with what its tables and videos hold."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from demoreel.dataset.blocks import Block, blocks_of
from demoreel.dataset.field import TASK, Field
from demoreel.dataset.small_columns import is_small
from demoreel.dataset.source import Source
from demoreel.errors import UNREADABLE, Problem, counted, listing
from demoreel.formats.lerobot.metadata import (
    DatasetFiles,
    DeclaredEpisode,
    Feature,
    Info,
    declared_episodes,
    declared_tasks,
    read_info,
)
from demoreel.media.mp4 import declared_size
from demoreel.storage.decoding import Object, as_numbers, blaming, get_entry
from demoreel.storage.documents import read_json, read_json_lines
from demoreel.storage.files import as_spelled
from demoreel.storage.locations import Location

# A stored figure may be off by a share of the dimension's range, and by a share of its magnitude. The second allows
# for sums in float32, which give a constant dimension a spread.
_TOLERANCES = {"min": (0.01, 1e-4), "max": (0.01, 1e-4), "mean": (0.02, 1e-3), "std": (0.05, 1e-2)}
_Measured = dict[str, np.ndarray]  # "count" and the names above, each [episodes, dimensions]


def check_dataset(source: Source) -> Iterator[Problem]:
    info = read_info(source.path, source.rebuilt)
    files = DatasetFiles.of(info)
    damage: list[Problem] = []  # which the reader has reported
    declared, tasks = declared_episodes(info, files, damage), declared_tasks(info, files, damage)
    if not damage and not source.rebuilt and declared.keys() >= set(map(int, source.ids)):
        yield from _stale_totals(info, files, declared, len(tasks))
    yield from _declared_types(source, info, files)
    yield from _frame_sizes(source, files, declared)
    yield from _numbering(source, info, declared)
    if source.options.task is None:
        yield from _conflicting_tasks(source, declared, set(tasks.values()))
    yield from _stale_statistics(source, info, is_whole=len(source.ids) == len(declared) and not damage)


def _stale_totals(
    info: Info, files: DatasetFiles, declared: dict[int, DeclaredEpisode], tasks: int
) -> Iterator[Problem]:
    path = files.info.path
    stated = read_json(info.root / "meta" / "info.json")
    counts = {"total_tasks": tasks}
    if len(declared) > info.total_episodes:  # the reader reports the opposite
        counts["total_episodes"] = len(declared)
    if all(episode.length is not None for episode in declared.values()):
        counts["total_frames"] = sum(episode.length or 0 for episode in declared.values())
    if info.file_per_episode:
        counts["total_videos"] = len(declared) * len(info.video_paths)
    for name, found in counts.items():
        if isinstance(total := stated.get(name), int | float) and total != found:
            text = f"{path} has {name} = {total:,}, and the lists in meta/ make it {found:,}."
            yield Problem(text, "stale-total", file=path, expected=total, found=found)
    end = max(declared, default=-1) + 1
    for name, span in info.splits.items():
        if span.stop > end:
            text = f"{path} gives the split {name!r} episodes {span.start}:{span.stop}, and the last is {end - 1}."
            yield Problem(text, "stale-total", file=path, expected=span.stop, found=end)


def _declared_types(source: Source, info: Info, files: DatasetFiles) -> Iterator[Problem]:
    for key, feature in info.features.items():
        if key in source.columns and (difference := _difference(feature, source.columns[key].field)):
            expected, found = difference
            text = f"{files.info.path} declares {expected}, and the files hold {found}."
            yield Problem(text, "declared-type", file=files.info.path, field=key, expected=expected, found=found)


def _difference(feature: Feature, field: Field) -> tuple[str, str] | None:
    """Return what is declared and what is stored, if they differ."""
    if feature.dtype in ("image", "video"):
        sizes = feature.frame_size, field.shape[:2]
        expected, found = (f"frames of {'x'.join(map(str, size))}" for size in sizes)
        return (expected, found) if field.is_picture and expected != found else None
    if field.kind == "text":
        return None
    with suppress(TypeError, ValueError, SyntaxError):  # not a name that NumPy knows
        if np.dtype(feature.dtype) != field.dtype:
            return feature.dtype, str(field.dtype)
    if feature.shape == field.shape or math.prod(feature.shape) == math.prod(field.shape) == 1:
        return None
    return f"the shape {feature.shape}", str(field.shape)


def _frame_sizes(source: Source, files: DatasetFiles, declared: dict[int, DeclaredEpisode]) -> Iterator[Problem]:
    own = {
        clip.path for number in map(int, source.ids) if number in declared for clip in declared[number].clips.values()
    }
    for key, videos in files.videos.items():
        sizes: dict[str, tuple[int, ...]] = {}
        for video in (video for video in videos if video.path in own or not source.is_excerpt):
            with suppress(*UNREADABLE):
                sizes |= {video.path: found} if (found := declared_size(video)) else {}
        if key not in source.columns or len(set(sizes.values())) < 2:
            continue
        usual = source.columns[key].field.shape[:2]
        for number, episode in declared.items():
            path = episode.clips[key].path if key in episode.clips else ""
            if (size := sizes.get(path, usual)) != usual:
                text = f"{path} has frames of {size[0]}x{size[1]}, and other videos have {usual[0]}x{usual[1]}."
                yield Problem(text, "changing-field", file=path, episode=number, field=key, expected=usual, found=size)


def _numbering(source: Source, info: Info, declared: dict[int, DeclaredEpisode]) -> Iterator[Problem]:
    """Check the columns by which LeRobot's own loader finds an episode's videos and neighbouring rows."""
    numbers = np.array(source.ids, np.int64)
    yield from _misnumbered(source, "episode_index", numbers, 0, "the file's name says")
    if not info.file_per_episode:
        stated = [declared[n].record.get("dataset_from_index") if n in declared else None for n in numbers.tolist()]
        firsts = np.array([first if isinstance(first, int | float) else np.nan for first in stated])
        yield from _misnumbered(source, "index", firsts, 1, "dataset_from_index in meta/episodes makes it")
    for block in _blocks(source, "frame_index"):
        skips = np.flatnonzero(block.follows & (np.diff(block.numbers[:, 0]) > 1)) + 1
        for row, *_ in block.by_episode(skips):
            before, after = block.values[row - 1 : row + 1, 0].tolist()
            text = f"It skips from {before} to {after}."
            yield Problem(text, "dropped-frames", **_place(source, "frame_index", block, row))


def _misnumbered(source: Source, key: str, firsts: np.ndarray, stride: int, claim: str) -> Iterator[Problem]:
    for block in _blocks(source, key):
        expected = firsts[block.episodes] + stride * block.steps
        for row, *_ in block.by_episode(np.flatnonzero(np.isfinite(expected) & (block.numbers[:, 0] != expected))):
            wanted, found = int(expected[row]), block.values[row, 0]
            text = f"It is {found}, and {claim} {wanted}."
            yield Problem(text, "wrong-rows", **_place(source, key, block, row), expected=wanted, found=found)


def _conflicting_tasks(source: Source, declared: dict[int, DeclaredEpisode], known: set[str]) -> Iterator[Problem]:
    """Find episodes whose task_index means another task than their metadata says. A reworded task is no conflict."""
    for block in _blocks(source, TASK) if "task_index" in source.columns else ():
        for row in block.edges[:-1].tolist():
            episode, text = declared.get(int(source.ids[block.episodes[row]])), block.values[row, 0]
            if episode and episode.tasks and text not in episode.tasks and known.issuperset(episode.tasks):
                stated, place = listing(list(map(repr, episode.tasks))), _place(source, TASK, block, row)
                message = f"Its task_index means {text!r}, and its metadata says {stated}."
                yield Problem(message, "conflicting-task", **place, expected=episode.tasks, found=text)


def _blocks(source: Source, key: str) -> Iterator[Block]:
    column = source.columns.get(key)
    if column and math.prod(column.field.shape) == 1 and (column.field.kind == "text") == (key == TASK):
        yield from (found for found in blocks_of(column, np.arange(len(source.ids))) if isinstance(found, Block))


def _place(source: Source, key: str, block: Block, row: int) -> dict[str, Any]:
    return {"episode": source.ids[block.episodes[row]], "field": key, "step": block.steps[row]}


def _stale_statistics(source: Source, info: Info, is_whole: bool) -> Iterator[Problem]:
    """Compare the statistics by which LeRobot normalizes with the values: those of all only if it `is_whole`."""
    per_episode, overall = (as_spelled(info.root / "meta" / name) for name in ("episodes_stats.jsonl", "stats.json"))
    if not (expected := per_episode if info.version == "v2.1" else overall).is_file():
        yield Problem(f"{expected} is missing.", "no-statistics", file=expected)
    keys = [key for key in info.features if key in source.columns and _is_vector(source.columns[key].field)]
    try:
        if expected == per_episode and per_episode.is_file():  # LeRobot then ignores a stats.json that is left over
            yield from _stale_for_episodes(source, per_episode, keys)
        elif overall.is_file() and (stored := read_json(overall)) and is_whole:
            yield from _stale_for_dataset(source, overall, stored, keys)
    except UNREADABLE as error:
        yield error.problem


def _is_vector(field: Field) -> bool:
    """Whether statistics can be compared. LeRobot's releases differ in the axes over which they measure a matrix."""
    return field.kind == "numeric" and len(field.shape) <= 1 and is_small(field)


def _stale_for_dataset(source: Source, path: Location, stored: Mapping[str, Any], keys: list[str]) -> Iterator[Problem]:
    for key in keys:
        episodes, measured = _measure(source, key) if key in stored else ([], {})
        if len(episodes) == len(source.ids):
            with blaming(path):
                difference = _wrong_figure(get_entry(stored, key, Object), _pool(measured))
            if difference:
                yield Problem(f"{path} {difference}", "stale-statistics", file=path, field=key, **difference.numbers)


def _stale_for_episodes(source: Source, path: Location, keys: list[str]) -> Iterator[Problem]:
    with blaming(path):
        stored = {
            str(int(get_entry(line, "episode_index", float | str))): get_entry(line, "stats", Object)
            for line in read_json_lines(path)
        }
    if lacking := [episode for episode in source.ids if episode not in stored]:
        text = f"{path} has no line for {counted(len(lacking), 'episode')}, the first being {lacking[0]}."
        yield Problem(text, "no-statistics", file=path, episodes=lacking)
    for key in keys:
        episodes, measured = _measure(source, key)
        wrong = {}
        for position, episode in enumerate(source.ids[number] for number in episodes):
            own = {name: values[position] for name, values in measured.items()}
            with blaming(path):
                if difference := _wrong_figure(get_entry(stored.get(episode, {}), key, Object, {}), own):
                    wrong[episode] = difference
        for episode, difference in list(wrong.items())[:1]:
            text = f"For episode {episode}, {path} {difference} It is wrong for {counted(len(wrong), 'episode')}."
            yield Problem(text, "stale-statistics", file=path, field=key, **difference.numbers, episodes=list(wrong))


def _measure(source: Source, key: str) -> tuple[list[int], _Measured]:
    """Return the episodes that can be read, and their statistics."""
    episodes, parts = [], []
    for block in blocks_of(source.columns[key], np.arange(len(source.ids))):
        if isinstance(block, Block):
            firsts, counts, values = block.edges[:-1], np.diff(block.edges), block.numbers
            mean = np.add.reduceat(values, firsts) / counts[:, None]
            std = np.sqrt(np.add.reduceat((values - mean.repeat(counts, 0)) ** 2, firsts) / counts[:, None])
            parts.append(
                (counts[:, None], np.minimum.reduceat(values, firsts), np.maximum.reduceat(values, firsts), mean, std)
            )
            episodes += block.episodes[firsts].tolist()
    return episodes, dict(zip(("count", *_TOLERANCES), map(np.concatenate, zip(*parts, strict=True)), strict=False))


def _pool(measured: _Measured) -> _Measured:
    count = measured["count"].sum(axis=0)
    weights = measured["count"] / count
    mean = (weights * measured["mean"]).sum(axis=0)
    std = np.sqrt((weights * (measured["std"] ** 2 + (measured["mean"] - mean) ** 2)).sum(axis=0))
    return {"count": count, "min": measured["min"].min(0), "max": measured["max"].max(0), "mean": mean, "std": std}


def _wrong_figure(stored: Mapping[str, Any], found: _Measured) -> Problem | None:
    """Describe the first figure that is off, as the rest of a sentence about its file."""
    span, magnitude = found["max"] - found["min"], np.maximum(abs(found["min"]), abs(found["max"]))
    count = found["count"].item()
    for name, (of_span, of_magnitude) in _TOLERANCES.items():
        if stored.get(name) is None:
            continue
        claimed, true = as_numbers(stored[name], name).reshape(-1), found[name]
        if claimed.shape != true.shape:
            text = f"has a {name} of {counted(len(claimed), 'dimension')}, and the field has {len(true)}."
            return Problem(text, statistic=name, expected=len(claimed), found=len(true))
        allowed = of_span * span + of_magnitude * magnitude + 1e-6
        if name == "std":  # some writers divide by one less than the count
            allowed += true * (math.sqrt(count / max(1, count - 1)) - 1)
        # A dimension with values that are not finite has a finding of its own.
        for at in np.flatnonzero(np.isfinite(true) & ~(abs(claimed - true) <= allowed))[:1].tolist():
            text = f"gives dimension {at} a {name} of {claimed[at]:.6g}, and the values give {true[at]:.6g}."
            return Problem(text, statistic=name, dimension=at, expected=claimed[at], found=true[at])
    return None
