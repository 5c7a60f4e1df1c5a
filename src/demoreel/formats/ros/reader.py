"""From bags to episodes and columns."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from demoreel.dataset.column import Column, Gap
from demoreel.dataset.field import Field
from demoreel.dataset.marked_columns import MarkedColumn
from demoreel.dataset.small_columns import SmallColumn
from demoreel.dataset.source import OpenOptions, Source
from demoreel.errors import DataError, Problem, counted, listing
from demoreel.formats.numbering import numbering_notes
from demoreel.formats.ros.alignment import LEAST_TOLERANCE_SECONDS, USUAL_GAPS, Rule
from demoreel.formats.ros.bag import Bag, lost_metadata
from demoreel.formats.ros.columns import Aligned, Episodes
from demoreel.formats.ros.finding import SUFFIX, bags_at
from demoreel.formats.ros.frames import FrameColumn
from demoreel.formats.ros.survey import REVISION, Survey
from demoreel.formats.ros.timeline import RAGGED_END_SECONDS, Alignment, Timeline, default_topic, named_topic, plan
from demoreel.storage.cache import Cache, digest
from demoreel.storage.cache_file import Entry
from demoreel.storage.executors import map_shards
from demoreel.storage.file_errors import lasting

_TIME_KEY = "timestamp"
_TAKES = {
    "hold": "takes each topic's latest message",
    "nearest": "takes each topic's nearest message",
    "interpolate": "interpolates floats, and takes the nearest of the rest",
}


def read_bags(root: Path, options: OpenOptions) -> Source:
    cache, paths = Cache(root), bags_at(root)
    names = _ids(root, paths)
    surveys, missing = _surveyed(names, cache)
    missing += lost_metadata(root, paths)
    if not surveys:
        return Source("ros", root, [], np.empty(0, np.int64), {}, lambda _: {}, missing=missing)
    alignment = _alignment(root, surveys, options)
    if (topic := alignment.topic) is not None:
        missing += [_left_out(one, f"has no message of /{topic}") for one in surveys if topic not in one.topics]
        surveys = [survey for survey in surveys if topic in survey.topics]
    version = digest(([survey.bag for survey in surveys], REVISION))
    timeline = Timeline(cache.load(("steps", alignment), version, partial(plan, surveys, alignment)))
    episodes, ids = Episodes(surveys, alignment, timeline, cache, version), [names[one.bag.path] for one in surveys]
    columns: dict[str, Column] = {}
    for key in dict.fromkeys(key for survey in surveys for key in survey.fields):
        field, gaps = _field(key, surveys, ids)
        missing += [gap.reason for gap in gaps.values()]
        aligned, starts = Aligned(key, field, episodes, gaps), episodes.timeline.starts
        column = FrameColumn(aligned) if field._is_picture else MarkedColumn(field, starts, aligned, aligned.gaps)
        columns[f"stored/{key}" if key == _TIME_KEY else key] = column
    seconds = Field((), np.dtype(np.float64))
    columns[_TIME_KEY] = SmallColumn(seconds, timeline.starts, lambda: Entry({}, {"values": timeline.seconds()}))
    return Source(
        "ros",
        root,
        ids,
        np.diff(timeline.starts),
        columns,
        lambda episode: _meta(surveys[episode], timeline.steps(episode)[0]),
        variant=", ".join(sorted({survey.facts["kind"] for survey in surveys})),
        fps=timeline.rate(),
        time_key=_TIME_KEY,
        missing=missing,
        notes=[*_notes(alignment, timeline), *numbering_notes(map(str, paths))],
        unread={key: why for one in surveys for key, why in one.facts["unread"].items() if key not in columns},
        version=version,
        files=lambda: (file for one in surveys for file in (*one.bag.files, *one.bag.companions)),
    )


def _surveyed(ids: dict[Path, str], cache: Cache) -> tuple[list[Survey], list[str]]:
    """The bags that have fields, and all that is wrong."""

    def attempt(path: Path) -> Survey | str:
        try:
            return Survey.of(Bag.at(path), cache)
        except DataError as error:
            return str(lasting(error))

    surveys, missing = [], []
    for found in map_shards(attempt, list(ids), "Reading bags"):
        if isinstance(found, str):
            missing.append(found)
            continue
        episode = ids[found.bag.path] if found.fields else None
        missing += [Problem(problem, episode=episode) for problem in found.facts["problems"]]
        if found.fields:
            surveys.append(found)
        elif reasons := [f"{key!r}, because {why}" for key, why in found.facts["unread"].items()]:
            missing.append(_left_out(found, f"has no topic that is read: {listing(reasons, 4, '; ')}"))
        elif not found.facts["problems"]:
            missing.append(_left_out(found, "holds no message"))
    return surveys, missing


def _left_out(survey: Survey, cause: str) -> str:
    return Problem(f"{survey.bag.path} {cause}. It is left out.", "empty-episode", file=survey.bag.path)


def _alignment(root: Path, surveys: Sequence[Survey], options: OpenOptions) -> Alignment:
    tolerance = None if options.align_tolerance is None else float(options.align_tolerance)
    rule = Rule(options.align_by or "hold", tolerance)
    if options.align_to is not None:
        return Alignment(named_topic(root, surveys, options.align_to), None, rule)
    if options.fps is not None:
        return Alignment(None, float(options.fps), rule)
    return Alignment(default_topic(surveys), None, rule)


def _ids(root: Path, paths: Sequence[Path]) -> dict[Path, str]:
    names = [path.name if path == root else path.relative_to(root).as_posix() for path in paths]
    stems = [SUFFIX.sub("", name) for name in names]
    return dict(zip(paths, stems if len(set(stems)) == len(stems) else names, strict=True))


def _field(key: str, surveys: Sequence[Survey], ids: list[str]) -> tuple[Field, dict[int, Gap]]:
    """As most bags have it, and a gap for each of the others. Only pictures may differ, in height and width."""
    found = {episode: _as_field(survey.fields[key]) for episode, survey in enumerate(surveys) if key in survey.fields}
    ((usual, _),) = Counter(found.values()).most_common(1)
    gaps = {}
    for episode, survey in enumerate(surveys):
        path, field = survey.bag.path, found.get(episode)
        if field is None:
            why = survey.facts["unread"].get(key, "no message holds it")
            text, code = f"{path} has no {key!r}, because {why}.", "missing-field"
        elif _likeness(field) != _likeness(usual):
            text, code = f"{path} has {key!r} as {_look(field)}, but other bags as {_look(usual)}.", "changing-field"
        else:
            continue
        gaps[episode] = Gap(0, Problem(text, code, file=path, episode=ids[episode], field=key))
    return usual, gaps


def _as_field(about: dict[str, Any]) -> Field:
    names = tuple(about["names"]) if about["names"] else None
    return Field(tuple(about["shape"]), np.dtype(about["dtype"]), about["kind"], names)


def _likeness(field: Field) -> object:
    return (field.shape[2:], field.dtype) if field._is_picture else field


def _look(field: Field) -> str:
    return f"{field.dtype} {field.shape}" + (f" of {listing(field.names)}" if field.names else "")


def _meta(survey: Survey, times: np.ndarray) -> dict[str, Any]:
    topics = {f"/{name}": dict(about) for name, about in survey.topics.items()}
    return {**survey.facts["custom_data"], "start_time_ns": times.item(0), "topics": topics}


def _notes(alignment: Alignment, timeline: Timeline) -> list[str]:
    (method, tolerance), facts = alignment.rule, timeline.entry.meta
    steps = f"come {alignment.fps:g} times a second" if alignment.fps else f"are the messages of /{alignment.topic}"
    usual = f"{USUAL_GAPS} of its topic's usual gaps (at least {LEAST_TOLERANCE_SECONDS:g} s)"
    notes = [
        f"Steps {steps}, by the recorder's clock. To choose others, give align_to=... or fps=...",
        f"With align_by={method!r}, a step {_TAKES[method]}.",
        f"A value is stale, and counts as absent, past {usual if tolerance is None else f'{tolerance:g} s'}. "
        "To change that, give align_tolerance=...",
    ]
    if facts["left_out"]:
        notes.append(
            f"Left out: {counted(facts['left_out'], 'step')} within {RAGGED_END_SECONDS} s of a bag's start or end, "
            "where some topic has not begun or has ended."
        )
    if stale := [f"/{topic} at {count:,}" for topic, count in facts["stale"].items()]:
        notes.append(f"Stale, of {counted(int(timeline.starts[-1]), 'step')}: {listing(stale)}.")
    return notes
