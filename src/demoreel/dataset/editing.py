"""Check what a caller asks of `Dataset.edit`, and make the views.

An edit is a small declaration. A view's pickle holds it and the way to open what it was applied to. Episodes keep
their numbers in the source, so the view has the same selection.
"""

import math
import operator
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, Protocol

import numpy as np

from demoreel.dataset.description import Description
from demoreel.dataset.description_files import load_description
from demoreel.dataset.episode import EpisodeView
from demoreel.dataset.field_edits import Describe, DropFields, FixFrames, Pairs, RenameFields, RewriteTasks, task_texts
from demoreel.dataset.idle import IDLE_TOLERANCE
from demoreel.dataset.marks import Contents, Marks
from demoreel.dataset.source import Source
from demoreel.dataset.step_edits import Resample, TrimEach, TrimEnds, TrimIdle
from demoreel.dataset.view import View
from demoreel.errors import DataError, unknown_name
from demoreel.storage.cache import digest


class Edit(Protocol):
    """Pickles, and has a faithful `repr`."""

    def apply(self, data: View) -> Source: ...


def edit(
    data: View,
    *,
    drop_episodes: Iterable[int] | Iterable[str] | Callable[[EpisodeView], object] | None = None,
    trim: tuple[int, int] | None = None,
    trim_idle: str | None = None,
    idle_tolerance: float = IDLE_TOLERANCE,
    drop_fields: str | Iterable[str] = (),
    resample: float | None = None,
    tasks: Mapping[str, str] | Callable[[str], str] | None = None,
    channel_order: Mapping[str, str] | None = None,
    flip: Mapping[str, str] | None = None,
    rename: Mapping[str, str] | None = None,
) -> View:
    """Apply the edits that `Dataset.edit` describes, in the order of the arguments."""
    if drop_episodes is not None:
        data = data.select(np.flatnonzero(~np.isin(data.episodes, data.episodes[data.positions(drop_episodes)])))
    if trim is not None:
        data = _trim(data, trim)
    if trim_idle is not None:
        data = _trim_idle(data, trim_idle, idle_tolerance)
    if dropped := _keys(drop_fields):
        data = apply_edit(data, DropFields(dropped))
    if resample is not None:
        data = _resample(data, resample)
    if tasks is not None:
        data = _rewrite_tasks(data, tasks)
    if channel_order or flip:
        fixes = _pairs("channel_order", channel_order), _pairs("flip", flip)
        data = apply_edit(data, FixFrames(*fixes))
    return apply_edit(data, RenameFields(_pairs("rename", rename))) if rename else data


def apply_edit(data: View, edit: Edit) -> View:
    reopen = partial(_reopened, data.opener(), edit)
    return View(_applied(data, edit), reopen, None if data.is_whole else data.episodes)


def _reopened(opener: Callable[[], View], edit: Edit) -> Source:
    return _applied(opener(), edit)


def _applied(data: View, edit: Edit) -> Source:
    before = data.source
    edits = digest((before.edits, data.episodes.tolist(), edit))
    version = None if before.version is None else (before.version, edits)
    return replace(edit.apply(data), edits=edits, version=version, originals=before.as_opened)


def apply_marks(data: View, file: str | os.PathLike[str]) -> View:
    """Leave out the episodes that a marks file drops, and trim the others as it says."""
    marks = Marks.load(file)
    marks.follow(Contents(data.source))
    data = data.select(lambda episode: marks.get(episode.id).verdict != "drop")
    spans = []
    for episode in data:
        _, start, stop = marks.get(episode.id)
        if (span := (start or 0, stop or len(episode))) != (0, len(episode)):
            spans.append((episode.number, *span))
    return apply_edit(data, TrimEach(tuple(spans))) if spans else data


def describe(data: View, file: str | os.PathLike[str] | None, keywords: Mapping[str, Any] | None = None) -> View:
    """The file is read here, so a pickle does not depend on it."""
    if file is not None:
        from_file = load_description(file)
        try:
            data = apply_edit(data, Describe(from_file))
        except (KeyError, ValueError) as error:
            raise DataError(f"{os.fspath(file)} does not fit this dataset. {error}") from None
    stated = Description.parse(keywords or {})
    return data if stated == Description() else apply_edit(data, Describe(stated))


def _trim(data: View, trim: tuple[int, int]) -> View:
    try:
        first, last = map(operator.index, trim)
    except (TypeError, ValueError):
        first = last = -1
    if min(first, last) < 0:
        raise ValueError(f"trim is how many steps to cut from the start and the end, such as (5, 0), not {trim!r}.")
    return apply_edit(data, TrimEnds(first, last)) if first or last else data


def _trim_idle(data: View, key: str, tolerance: float) -> View:
    if not isinstance(key, str):
        raise TypeError(f"trim_idle names a field of positions, such as 'observation.state', not {key!r}.")
    if not tolerance >= 0:
        raise ValueError(f"The tolerance for idle steps must be 0 or more, not {tolerance!r}.")
    return apply_edit(data, TrimIdle(str(key), float(tolerance)))


def _resample(data: View, fps: float) -> View:
    if not (isinstance(fps, Real) and math.isfinite(fps) and fps > 0):
        raise ValueError(f"The rate to resample to must be a positive number, not {fps!r}.")
    return data if fps == data.fps else apply_edit(data, Resample(float(fps)))


def _rewrite_tasks(data: View, tasks: Mapping[str, str] | Callable[[str], str]) -> View:
    """A function is called here, once for each text, so it need not pickle."""
    texts = task_texts(data)
    given = _pairs("tasks", {text: tasks(text) for text in texts} if callable(tasks) else tasks)
    if unknown := sorted({old for old, _ in given}.difference(texts)):
        raise unknown_name("task", unknown[0], texts, data.path)
    changes = tuple((old, new) for old, new in given if old != new)
    return apply_edit(data, RewriteTasks(changes)) if changes else data


def _keys(given: str | Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(map(str, [given] if isinstance(given, str) else given))))


def _pairs(keyword: str, given: Mapping[str, str] | None) -> Pairs:
    if not isinstance(given, Mapping | None):
        raise TypeError(f"{keyword} takes a dict, not {given!r}.")
    for key, value in (given or {}).items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise TypeError(f"{keyword} maps strings to strings, not {key!r} to {value!r}.")
    return tuple(sorted((str(key), str(value)) for key, value in (given or {}).items()))
