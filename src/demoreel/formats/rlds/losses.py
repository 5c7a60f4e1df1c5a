"""Say what a dataset should hold and does not: shards, records, features and frames."""

from collections import Counter, defaultdict
from typing import Any

from demoreel.dataset.column import Gap
from demoreel.errors import DataError, Problem, counted, facts_of
from demoreel.formats.rlds.episodes import Episodes
from demoreel.formats.rlds.index import RECORD, ShardIndex
from demoreel.formats.rlds.shards import Shard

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
