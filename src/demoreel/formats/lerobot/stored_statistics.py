"""Compare the statistics in meta/, by which LeRobot normalizes, with the values."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from demoreel.dataset.blocks import Block, blocks_of
from demoreel.dataset.field import Field
from demoreel.dataset.small_columns import is_small
from demoreel.dataset.source import Source
from demoreel.errors import DataError, Problem, counted
from demoreel.formats.lerobot.metadata import Info
from demoreel.storage.folders import as_spelled
from demoreel.storage.json_files import expecting_layout, read_json, read_json_lines

# A stored figure may be off by a share of the dimension's range, and by a share of its magnitude. The second allows
# for sums in float32, which give a constant dimension a spread.
_TOLERANCES = {"min": (0.01, 1e-4), "max": (0.01, 1e-4), "mean": (0.02, 1e-3), "std": (0.05, 1e-2)}
_Measured = dict[str, np.ndarray]  # "count" and the names above, each [episodes, dimensions]


def stale_statistics(source: Source, info: Info, is_whole: bool) -> Iterator[Problem]:
    """Statistics of the whole dataset are compared only if it `is_whole`."""
    per_episode, overall = (as_spelled(info.root / "meta" / name) for name in ("episodes_stats.jsonl", "stats.json"))
    if not (expected := per_episode if info.version == "v2.1" else overall).is_file():
        yield Problem(f"{expected} is missing.", "no-statistics", file=expected)
    keys = [key for key in info.features if key in source.columns and _is_vector(source.columns[key].field)]
    try:
        if expected == per_episode and per_episode.is_file():  # LeRobot then ignores a stats.json that is left over
            yield from _of_episodes(source, per_episode, keys)
        elif overall.is_file() and (stored := read_json(overall)) and is_whole:
            yield from _of_dataset(source, overall, stored, keys)
    except DataError as error:
        yield Problem(str(error))


def _is_vector(field: Field) -> bool:
    """LeRobot's releases differ in the axes over which they measure a matrix."""
    return field.kind == "numeric" and len(field.shape) <= 1 and is_small(field)


def _of_dataset(source: Source, path: Path, stored: Mapping[str, Any], keys: list[str]) -> Iterator[Problem]:
    for key in keys:
        episodes, measured = _measure(source, key) if key in stored else ([], {})
        if len(episodes) == len(source.ids):
            with expecting_layout(path):
                difference = _difference(stored[key], _pooled(measured))
            if difference:
                yield Problem(f"{path} {difference}", "stale-statistics", file=path, field=key, **difference.facts)


def _of_episodes(source: Source, path: Path, keys: list[str]) -> Iterator[Problem]:
    with expecting_layout(path):
        stored = {str(int(line["episode_index"])): dict(line["stats"]) for line in read_json_lines(path)}
    if lacking := [episode for episode in source.ids if episode not in stored]:
        text = f"{path} has no line for {counted(len(lacking), 'episode')}, the first being {lacking[0]}."
        yield Problem(text, "no-statistics", file=path, episodes=lacking)
    for key in keys:
        episodes, measured = _measure(source, key)
        wrong = {}
        for position, episode in enumerate(source.ids[number] for number in episodes):
            own = {name: values[position] for name, values in measured.items()}
            with expecting_layout(path):
                if difference := _difference(stored.get(episode, {}).get(key, {}), own):
                    wrong[episode] = difference
        for episode, difference in list(wrong.items())[:1]:
            text = f"For episode {episode}, {path} {difference} It is wrong for {counted(len(wrong), 'episode')}."
            yield Problem(text, "stale-statistics", file=path, field=key, **difference.facts, episodes=list(wrong))


def _measure(source: Source, key: str) -> tuple[list[int], _Measured]:
    """The episodes that can be read, and their statistics."""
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


def _pooled(measured: _Measured) -> _Measured:
    count = measured["count"].sum(axis=0)
    weights = measured["count"] / count
    mean = (weights * measured["mean"]).sum(axis=0)
    std = np.sqrt((weights * (measured["std"] ** 2 + (measured["mean"] - mean) ** 2)).sum(axis=0))
    return {"count": count, "min": measured["min"].min(0), "max": measured["max"].max(0), "mean": mean, "std": std}


def _difference(stored: Mapping[str, Any], found: _Measured) -> Problem | None:
    """The first figure that is off, as the rest of a sentence about its file."""
    span, magnitude = found["max"] - found["min"], np.maximum(abs(found["min"]), abs(found["max"]))
    count = found["count"].item()
    for name, (of_span, of_magnitude) in _TOLERANCES.items():
        if stored.get(name) is None:
            continue
        claimed, true = np.array(stored[name], np.float64).reshape(-1), found[name]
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
