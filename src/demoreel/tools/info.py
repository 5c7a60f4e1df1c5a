"""What a dataset is, without reading its frames."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from demoreel.dataset.dataset import Dataset
from demoreel.dataset.field import TASK, TEXT


@dataclass(frozen=True)
class FieldInfo:
    shape: tuple[int, ...]  # of one step
    dtype: str
    kind: str
    names: tuple[str, ...] | None
    incomplete_episodes: int  # those known to lack some of this field's rows


@dataclass(frozen=True)
class Lengths:
    min: int
    median: float
    max: int


@dataclass(frozen=True)
class Info:
    path: str
    format: str
    variant: str
    episodes: int
    steps: int
    lengths: Lengths | None  # None without episodes
    fps: float | None
    splits: dict[str, int]  # how many of these episodes each holds
    fields: dict[str, FieldInfo]
    tasks: dict[str, int]  # how many episodes start with each, the commonest first
    missing: list[str]
    unread: dict[str, str]
    assumed: list[str]


def describe(data: Dataset) -> Info:
    source, lengths = data._source, data._lengths
    return Info(
        path=str(data.path),
        format=data.format,
        variant=source.variant,
        episodes=len(data),
        steps=int(lengths.sum()),
        lengths=Lengths(int(lengths.min()), float(np.median(lengths)), int(lengths.max())) if len(data) else None,
        fps=data.fps,
        splits={name: int(np.isin(data._episodes, members).sum()) for name, members in source.splits.items()},
        fields={key: _describe_field(data, key) for key in data.fields},
        tasks=dict(Counter(filter(None, first_tasks(data))).most_common()),
        missing=list(source.missing),
        unread=dict(source.unread),
        assumed=list(source.notes),
    )


def _describe_field(data: Dataset, key: str) -> FieldInfo:
    field, gaps = data.fields[key], data._source.column(key).gaps
    incomplete = int(np.isin(data._episodes, list(gaps)).sum())
    dtype = "str" if field.kind == "text" else str(field.dtype)
    return FieldInfo(field.shape, dtype, field.kind, field.names, incomplete)


def first_tasks(data: Dataset) -> list[str]:
    """The task that each episode starts with; "" where there is none, or it cannot be read."""
    column = data._source.column(TASK)
    column.prepare()  # which may find more gaps
    readable = ~np.isin(data._episodes, [episode for episode, gap in column.gaps.items() if gap.first_step == 0])
    texts, tasks = np.empty(readable.sum(), TEXT), np.full(len(data), "", TEXT)
    column.read(column.starts[data._episodes[readable]], texts)
    tasks[readable] = texts
    return tasks.tolist()
