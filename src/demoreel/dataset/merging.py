"""Join the episodes of several datasets into one view, as `demoreel.merge` does."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial, reduce
from itertools import combinations
from typing import Any

import numpy as np

from demoreel.dataset.column import Column, starts_of
from demoreel.dataset.derived_columns import reorder_like
from demoreel.dataset.editing import without_statistics
from demoreel.dataset.field import (
    MIXED_FLIP,
    Dimension,
    Field,
    are_incompatible,
    fill_unknown,
    format_dimensions,
)
from demoreel.dataset.labels import with_same_labels
from demoreel.dataset.mapped_columns import concatenate
from demoreel.dataset.numbered_texts import numbered_texts, renumber
from demoreel.dataset.source import OpenOptions, Source, merge_meanings
from demoreel.dataset.view import DatasetLike, View, view_of
from demoreel.errors import DataError, Problem, listing
from demoreel.storage.cache import digest


def merge(datasets: Iterable[DatasetLike] | Mapping[str, DatasetLike]) -> View:
    """Join the episodes of several datasets, in order."""
    if isinstance(datasets, DatasetLike | str):
        raise TypeError("Give the datasets in a list: merge([first, second]).")
    given = dict(datasets) if isinstance(datasets, Mapping) else {str(n): data for n, data in enumerate(datasets)}
    if not given:
        raise ValueError("There is nothing to merge: give at least one dataset.")
    for name, data in given.items():
        if not isinstance(data, DatasetLike):
            raise TypeError(f"merge takes what demoreel.open returns, not {type(data).__name__}.")
        if not (isinstance(name, str) and name) or "/" in name:
            raise ValueError(f"A dataset's name must be a string that is not empty and has no '/', not {name!r}.")
    named = {name: view_of(data) for name, data in given.items()}
    firsts = starts_of([len(data.source.ids) for data in named.values()])
    episodes = np.concatenate([first + data.episodes for first, data in zip(firsts, named.values(), strict=False)])
    reopen = partial(_reopen, {name: data.opener() for name, data in named.items()})
    return View(_merged({name: data.source for name, data in named.items()}), reopen, episodes)


def merged_id(name: object, episode: str) -> str:
    return f"{name}/{episode}"


def _with_merged_ids(name: str, problem: Problem) -> Problem:
    """Prefix the episode in a reader's finding, so that `check` reports it under its id in the merge."""
    parts = problem.parts and [_with_merged_ids(name, part) for part in problem.parts]
    return problem.replace(episode=problem.episode and merged_id(name, problem.episode), parts=parts)


def _distinct(problems: Iterable[Problem]) -> list[Problem]:
    """Drop repeated findings. Two views of one dataset may use the same words, each for episodes of its own."""
    return list({(problem.text, _episodes_of(problem)): problem for problem in problems}.values())


def _episodes_of(problem: Problem) -> tuple[object, ...]:
    return problem.episode, *map(_episodes_of, problem.parts or ())


def _reopen(openers: Mapping[str, Callable[[], View]]) -> Source:
    return _merged({name: opener().source for name, opener in openers.items()})


def _merged(named: Mapping[str, Source]) -> Source:
    """Join the sources, and record what they were."""
    joined = join_sources(named)
    edits = digest([(name, part.edits, part.options) for name, part in named.items()])
    origins = [Problem(f"Episodes {merged_id(name, '*')} are from {part.path}.") for name, part in named.items()]
    return replace(
        joined,
        notes=_distinct([*origins, *joined.notes]),
        version=None if joined.version is None else (joined.version, edits),
        edits=edits,
        originals=[(merged_id(name, lead), one) for name, part in named.items() for lead, one in part.as_opened],
        merged=[source for part in named.values() for source in part.parts],
    )


def join_sources(named: Mapping[str, Source]) -> Source:
    """Put the sources end to end, with each one's name before its episodes' ids."""
    parts = with_same_labels(list(named.values()))
    first, firsts = parts[0], starts_of([len(part.ids) for part in parts])
    for other in parts[1:]:
        _require_alike(first, other)
    parts = [_in_order_of(parts, part) for part in parts]

    def meta(episode: int) -> dict[str, Any]:
        owner = int(firsts.searchsorted(episode, side="right")) - 1
        return parts[owner].meta(episode - firsts.item(owner))

    versions = [(str(part.path), part.version) for part in parts]
    formats = list(dict.fromkeys(part.format for part in parts))
    return Source(
        format=first.format if len(formats) == 1 else "merged",
        path=first.path,
        ids=[merged_id(name, episode) for name, part in named.items() for episode in part.ids],
        lengths=np.concatenate([part.lengths for part in parts]),
        columns=_merge_columns(parts),
        meta=meta,
        variant=f"a merge of {len(parts)} datasets" + f" ({listing(formats)})" * (len(formats) > 1),
        meaning=merge_meanings([part.meaning for part in parts]),
        fps=first.fps,
        time_key=first.time_key,
        splits=_merge_splits(parts, firsts),
        missing=_distinct(_with_merged_ids(name, line) for name, part in named.items() for line in part.missing),
        notes=_merge_notes(named),
        unread={key: why for part in parts for key, why in part.unread.items()},
        version=None if any(part.version is None for part in parts) else versions,
        linked_files=[file for part in parts for file in part.linked_files],
        options=_shared_options(parts),
        is_excerpt=any(part.is_excerpt for part in parts),
        is_started_late=any(part.is_started_late for part in parts),
        is_cut_short=any(part.is_cut_short for part in parts),
        rearranged=frozenset().union(*(part.rearranged for part in parts)),
    )


def _in_order_of(parts: list[Source], part: Source) -> Source:
    """The part with its dimensions in the order of the first part that names them, where the names are the same."""
    ordered = {}
    for key, column in part.columns.items():
        wanted = next((field for one in parts if (field := one.columns[key].field).names), column.field)
        ordered[key] = reorder_like(column, wanted)
    if not (moved := {key for key, column in part.columns.items() if ordered[key] is not column}):
        return part
    part = replace(part, rearranged=part.rearranged | moved)
    return replace(part, columns=ordered, meta=lambda episode: without_statistics(part.meta(episode)))


def _merge_columns(parts: list[Source]) -> dict[str, Column]:
    """Join each field's columns. A dataset numbers its tasks for itself, so numbers that clash are changed."""
    fields = {key: _merge_field(key, parts) for key in parts[0].columns}
    columns = {key: [part.columns[key] for part in parts] for key in fields}
    columns |= {key: renumber(columns[key], columns[text]) for key, text in numbered_texts(fields).items()}
    return {key: concatenate(field, columns[key]) for key, field in fields.items()}


def _require_alike(first: Source, other: Source) -> None:
    refusal = f"{first.path} and {other.path} cannot be merged:"
    sides = (("first", first, other), ("second", other, first))
    lone = [(side, [repr(key) for key in one.columns if key not in two.columns]) for side, one, two in sides]
    if found := [f"only the {side} has {listing(keys)}" for side, keys in lone if keys]:
        raise DataError(f"{refusal} {'; '.join(found)}. Rename or drop those fields.")
    if first.fps != other.fps:
        rates = " and ".join("unknown" if one.fps is None else f"{one.fps:.10g} fps" for one in (first, other))
        advice = "Resample the faster." if first.fps and other.fps else "Give the one that is lacking with fps=..."
        raise DataError(f"{refusal} their rates are {rates}. {advice}")
    if first.time_key != other.time_key:
        raise DataError(f"{refusal} their timestamps are {first.time_key!r} and {other.time_key!r}. Drop that field.")


def _merge_field(key: str, parts: list[Source]) -> Field:
    """Require the parts to agree in all they know of a field. Names and a unit stay if every part has them."""
    fields = [part.columns[key].field for part in parts]
    distinct = {(field, field.dimensions): part for field, part in zip(fields, parts, strict=True)}
    for ((one, _), first), ((other, _), second) in combinations(distinct.items(), 2):
        if not _agree(one, other):
            raise DataError(
                f"{key!r} is {_describe_field(one)} in {first.path}, but {_describe_field(other)} in {second.path}. "
                "Drop it, or make them agree, before merging."
            )
    width = max(len(field.dimensions or ()) for field in fields)
    known = zip(*(field.dimensions or [Dimension()] * width for field in fields), strict=True)
    return replace(
        fields[0],
        names=fields[0].names if all(field.names for field in fields) else None,
        unit=fields[0].unit if all(field.unit for field in fields) else None,
        flip=fields[0].flip if len({field.flip for field in fields}) == 1 else MIXED_FLIP,
        dimensions=tuple(map(_shared_meaning, known)) or None,
    )


def _shared_meaning(meanings: tuple[Dimension, ...]) -> Dimension:
    """Combine the parts' meanings of a dimension, without claiming one part's motion for another.

    If only some parts hold deltas, it stays a bare delta, which resampling refuses.
    """
    known = reduce(fill_unknown, meanings)
    if all(one.motion for one in meanings):
        return known
    return Dimension("delta") if known.motion == "delta" else known._replace(motion=None)


def _agree(one: Field, other: Field) -> bool:
    if replace(one, names=one.names or other.names, unit=one.unit or other.unit) != replace(
        other, names=other.names or one.names, unit=other.unit or one.unit
    ):
        return False
    return not any(map(are_incompatible, one.dimensions or (), other.dimensions or ()))


def _describe_field(field: Field) -> str:
    unit = f" in {field.unit}" if field.unit else ""
    names = f" named {listing(field.names)}" if field.names else ""
    dimensions = f" ({format_dimensions(field.dimensions)})" if field.dimensions else ""
    return f"{field.kind} of {field.dtype} {field.shape}{unit}{names}{dimensions}"


def _merge_splits(parts: list[Source], firsts: np.ndarray) -> dict[str, np.ndarray]:
    members: dict[str, list[np.ndarray]] = {}
    for first, part in zip(firsts, parts, strict=False):
        for name, episodes in part.splits.items():
            members.setdefault(name, []).append(first + episodes)
    return {name: np.concatenate(pieces) for name, pieces in members.items()}


def _merge_notes(named: Mapping[str, Source]) -> list[Problem]:
    """Gather the parts' notes. One that is not true of every part says which it is about."""
    notes = []
    for name, part in named.items():
        for note in part.notes:
            is_shared = all(note.text in map(str, other.notes) for other in named.values())
            text = note.text if is_shared else f"Of {merged_id(name, '*')}: {note}"
            notes.append(_with_merged_ids(name, note.replace(text=text)))
    return _distinct(notes)


def _shared_options(parts: list[Source]) -> OpenOptions:
    first, *others = (part.options.keywords() for part in parts)
    shared = {name: value for name, value in first.items() if all(one.get(name) == value for one in others)}
    return OpenOptions.from_keywords(shared)
