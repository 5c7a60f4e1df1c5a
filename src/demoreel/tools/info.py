"""Summarize what a dataset is, without reading its frames."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from demoreel.dataset.column import has_rows
from demoreel.dataset.description import description_of
from demoreel.dataset.field import TASK, TEXT
from demoreel.dataset.guesses import with_evidence
from demoreel.dataset.source import Catalog, Origin, Roles, Source
from demoreel.dataset.view import View
from demoreel.errors import UNREADABLE
from demoreel.storage.locations import is_remote, revision_of

_NOT_INDEXED = (
    "It is not indexed yet, so the counts are those that its metadata declares, and the fields are the first "
    "episode's. `demoreel index` looks at every file."
)


@dataclass(frozen=True)
class FieldInfo:
    shape: tuple[int, ...]  # of one step
    dtype: str
    kind: str
    names: tuple[str, ...] | None
    unit: str | None
    incomplete_episodes: int  # those known to lack some of this field's rows


@dataclass(frozen=True)
class FactInfo:
    fact: str  # a keyword of `Dataset.describe`
    field: str | None
    value: object
    origin: Origin


@dataclass(frozen=True)
class Lengths:
    min: int
    median: float
    max: int


@dataclass(frozen=True)
class Info:
    path: str
    revision: str | None  # on the Hub: the branch or tag that was opened
    commit: str | None
    format: str
    variant: str
    episodes: int
    steps: int | None  # None if they are not counted yet
    lengths: Lengths | None  # None without episodes, or without a count
    fps: float | None
    recorder: str | None
    roles: Roles
    meaning: list[FactInfo]
    splits: dict[str, int]  # how many of these episodes each holds
    fields: dict[str, FieldInfo]
    tasks: dict[str, int]  # how many episodes start with each, the commonest first
    missing: list[str]
    unread: dict[str, str]
    assumed: list[str]


def summarize(data: View) -> Info:
    if (declared := data.declared) is not None:
        # If the first episode is lost, all have been indexed to make sure.
        with suppress(*UNREADABLE):
            return _as_declared(declared, summarize(data.first()))
    source, lengths = data.source, data.lengths
    revision, commit = revision_of(data.path) or (None, None)
    return Info(
        path=str(data.path),
        revision=revision,
        commit=commit,
        format=data.format,
        variant=source.variant,
        episodes=len(data),
        steps=int(lengths.sum()),
        lengths=_length_range(lengths),
        fps=data.fps,
        recorder=source.meaning.recorder,
        roles=data.roles,
        meaning=_facts(source if is_remote(data.path) else with_evidence(data)),  # which would fetch every action
        splits={name: int(np.isin(data.episodes, members).sum()) for name, members in source.splits.items()},
        fields={key: _describe_field(data, key) for key in data.fields},
        tasks=_count_tasks(first_tasks(data)),
        missing=list(map(str, source.missing)),
        unread={key: str(why) for key, why in source.unread.items()},
        assumed=list(map(str, source.notes)),
    )


def _as_declared(catalog: Catalog, first: Info) -> Info:
    return replace(
        first,
        episodes=len(catalog.ids),
        steps=None if catalog.lengths is None else int(catalog.lengths.sum()),
        lengths=None if catalog.lengths is None else _length_range(catalog.lengths),
        splits={name: len(members) for name, members in catalog.splits.items()},
        tasks=_count_tasks(catalog.tasks or []),
        assumed=[_NOT_INDEXED, *first.assumed],
    )


def _facts(source: Source) -> list[FactInfo]:
    """List what is known of the meaning, apart from the names of dimensions, which the fields have."""
    stated, origins = description_of(source).to_json(), source.meaning.origins
    stated.pop("names", None)
    stated["channel_order"] = dict(source.meaning.channel_order)  # a description leaves out those that are mixed
    return [
        FactInfo(name, key or None, value, origins[name, key])
        for name, entry in stated.items()
        for key, value in (entry.items() if isinstance(entry, dict) else [("", entry)])
        if (name, key) in origins
    ]


def _length_range(lengths: np.ndarray) -> Lengths | None:
    return Lengths(int(lengths.min()), float(np.median(lengths)), int(lengths.max())) if len(lengths) else None


def _count_tasks(tasks: list[str]) -> dict[str, int]:
    return dict(Counter(filter(None, tasks)).most_common())


def _describe_field(data: View, key: str) -> FieldInfo:
    field, gaps = data.fields[key], data.source.column(key).gaps
    incomplete = int(np.isin(data.episodes, list(gaps)).sum())
    dtype = "str" if field.kind == "text" else str(field.dtype)
    return FieldInfo(field.shape, dtype, field.kind, field.names, field.unit, incomplete)


def first_tasks(data: View) -> list[str]:
    """The task that each episode starts with; "" where there is none, or it cannot be read."""
    column = data.source.column(TASK)
    column.prepare()  # which may find more gaps
    readable = has_rows(column)[data.episodes]
    texts, tasks = np.empty(readable.sum(), TEXT), np.full(len(data), "", TEXT)
    column.read(column.starts[data.episodes[readable]], texts)
    tasks[readable] = texts
    return tasks.tolist()
