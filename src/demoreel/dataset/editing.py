"""Edit a dataset: trim or resample its steps, label its episodes, and drop, join, rename or correct its fields.

An edit is a small declaration. A view's pickle holds it and the way to open what it was applied to. Episodes keep their
numbers in the source, so the view has the same selection, and those outside it stay as they are.
"""

import json
import math
import operator
import os
import pickle
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral, Real
from typing import Any, Protocol

import numpy as np

from demoreel.dataset.colour_order import request_order
from demoreel.dataset.column import ChangedColumn, Column
from demoreel.dataset.derived_columns import (
    FLIPS,
    ChangedEpisodes,
    JoinedColumn,
    flip_frames,
    joined_origins,
    reorder_like,
)
from demoreel.dataset.description import Description, apply_description, load_description
from demoreel.dataset.field import IDLE_TOLERANCE, PERSISTENT, TASK, TEXT, TEXT_FIELD, order_by_name
from demoreel.dataset.guesses import role_named, with_guesses
from demoreel.dataset.labels import SetOutcomes, SetSubtasks
from demoreel.dataset.mapped_columns import KeptSteps, keep_steps
from demoreel.dataset.marks import Contents, Marks
from demoreel.dataset.numbered_texts import follow_texts, numbered_texts
from demoreel.dataset.outcomes import EPISODE_SUCCESS, outcome_in
from demoreel.dataset.source import Fact, Origin, Source
from demoreel.dataset.step_fields import RetimedMessages, accumulate_deltas, find_motion, with_kept_steps
from demoreel.dataset.view import EpisodeView, View
from demoreel.errors import DataError, Problem, counted, listing, unknown_name
from demoreel.storage.cache import digest

_SLACK = 1e-3  # of a step or a rate, which may have been measured or rounded
_STEP_COUNTS = ("length", "num_samples", "num_steps", "elapsed_steps", "episode_length", "episode_len")
_Pairs = tuple[tuple[str, str], ...]
_Lists = tuple[tuple[str, tuple[str, ...]], ...]
# A value for some episodes, by id or position, or a function that gives each episode's.
ForEpisodes = Mapping[Any, Any] | Callable[[EpisodeView], Any]
_EMBEDDING = re.compile(r"(lang(uage)?|instruction|task|text)_emb(ed(ding)?s?)?(_[0-9]+)?$")


class Edit(Protocol):
    """A change to a source. It must pickle, and its `repr` must identify it, since packs store a digest of that."""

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
    set_task: ForEpisodes | None = None,
    set_meta: ForEpisodes | None = None,
    channel_order: Mapping[str, str] | None = None,
    flip: Mapping[str, str] | None = None,
    join: Mapping[str, Iterable[str]] | None = None,
    reorder: Mapping[str, Iterable[str]] | None = None,
    rename: Mapping[str, str] | None = None,
) -> View:
    """Apply the edits that `Dataset.edit` describes, in the order of the arguments."""
    # Positions count in the view that was given, also where episodes are dropped.
    new_tasks, new_meta = _by_episode(data, "set_task", set_task), _by_episode(data, "set_meta", set_meta)
    if drop_episodes is not None:
        data = data.select(np.flatnonzero(~np.isin(data.episodes, data.episodes[data.positions(drop_episodes)])))
    if trim is not None:
        data = _trim(data, trim)
    if trim_idle is not None:
        data = _trim_idle(data, trim_idle, idle_tolerance)
    if dropped := tuple(sorted(set(map(str, [drop_fields] if isinstance(drop_fields, str) else drop_fields)))):
        data = apply_edit(data, DropFields(dropped))
    if resample is not None:
        data = _resample(data, resample)
    if tasks is not None:
        data = _rewrite_tasks(data, tasks)
    if set_task is not None:
        data = _set_tasks(data, new_tasks)
    if set_meta is not None:
        data = _set_meta(data, new_meta)
    if channel_order or flip:
        fixes = _parse_pairs("channel_order", channel_order), _parse_pairs("flip", flip)
        data = apply_edit(data, FixFrames(*fixes))
    if join:
        data = apply_edit(data, JoinFields(_parse_lists("join", join)))
    if reorder:
        data = apply_edit(data, ReorderDimensions(_parse_lists("reorder", reorder)))
    return apply_edit(data, RenameFields(_parse_pairs("rename", rename))) if rename else data


def describe(data: View, file: str | os.PathLike[str] | None, keywords: Mapping[str, Any] | None = None) -> View:
    """Apply a description's file and then the keywords. The file is read here, so a pickle does not depend on it."""
    if file is not None:
        from_file = load_description(file)
        try:
            data = apply_edit(data, Describe(from_file))
        except (KeyError, ValueError) as error:
            raise DataError(f"{os.fspath(file)} does not fit this dataset. {error}") from None
    stated = Description.parse(keywords or {})
    return data if stated == Description() else apply_edit(data, Describe(stated))


def apply_marks(data: View, file: str | os.PathLike[str], only_kept: bool = False) -> View:
    """Leave out the episodes that a marks file drops, and label and trim the others as it says."""
    marks = Marks.load(file)
    marks.follow(Contents(data.source))
    wanted = ("keep",) if only_kept else ("keep", None)
    data = _with_labels(data.select(lambda episode: marks.get(episode.id).verdict in wanted), marks)
    spans = []
    for episode in data:
        mark = marks.get(episode.id)
        if (span := (mark.start or 0, mark.stop or len(episode))) != (0, len(episode)):
            spans.append((episode.number, *span))
    return apply_edit(data, TrimEach(tuple(spans))) if spans else data


def _with_labels(data: View, marks: Marks) -> View:
    """Any label in the file makes its field, so that all splits and selections of a dataset have the same fields."""
    own = sorted({episode.number: marks.get(episode.id) for episode in data}.items())
    data = _set_tasks(data, lambda episode: marks.get(episode.id).task)
    if any(mark.success is not None for mark in marks):
        data = apply_edit(data, SetOutcomes(tuple((n, mark.success) for n, mark in own if mark.success is not None)))
    if any(mark.subtasks for mark in marks):
        data = apply_edit(data, SetSubtasks(tuple((n, mark.subtasks) for n, mark in own if mark.subtasks)))
    return data


def apply_edit(data: View, edit: Edit) -> View:
    reopen = partial(_reopen, data.opener(), edit)
    return View(_apply(data, edit), reopen, None if data.is_whole else data.episodes)


def _reopen(opener: Callable[[], View], edit: Edit) -> Source:
    return _apply(opener(), edit)


def _apply(data: View, edit: Edit) -> Source:
    before = data.source
    edits = digest((before.edits, data.episodes.tolist(), edit))
    version = None if before.version is None else (before.version, edits)
    return replace(edit.apply(data), edits=edits, version=version, originals=before.as_opened)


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
    """Replace task texts. A function is called here, once for each text, so it need not pickle."""
    texts = task_texts(data)
    given = _parse_pairs("tasks", {text: tasks(text) for text in texts} if callable(tasks) else tasks)
    if unknown := sorted({old for old, _ in given}.difference(texts)):
        raise unknown_name("task", unknown[0], texts, data.path)
    changes = tuple((old, new) for old, new in given if old != new)
    return apply_edit(data, RewriteTasks(changes)) if changes else data


def _by_episode(data: View, keyword: str, given: ForEpisodes | None) -> Callable[[EpisodeView], Any]:
    """Return a function that gives an episode's value, or None. It is called by the edit, so it need not pickle."""
    if callable(given):
        return given
    if not isinstance(given, Mapping | None):
        raise TypeError(f"{keyword} takes a dict by episode id or position, or a function, not {given!r}.")
    numbers = data.episodes[data.positions(list(given))].tolist() if given else []
    values = dict(zip(numbers, (given or {}).values(), strict=True))
    return lambda episode: values.get(episode.number)


def _set_tasks(data: View, task_of: Callable[[EpisodeView], Any]) -> View:
    tasks = {}
    for episode in data:
        if not isinstance(task := task_of(episode), str | None):
            raise TypeError(f"set_task gives episode {episode.id} the task {task!r}, which is no string.")
        if task is not None:
            tasks[episode.number] = str(task)
    return apply_edit(data, SetTasks(tuple(sorted(tasks.items())))) if tasks else data


def _set_meta(data: View, entries_of: Callable[[EpisodeView], Any]) -> View:
    changes, outcomes = {}, {}
    for episode in data:
        if not isinstance(entries := entries_of(episode), Mapping | None):
            raise TypeError(f"set_meta takes a dict of entries for episode {episode.id}, not {entries!r}.")
        if entries:
            changes[episode.number] = pickle.dumps(plain_meta(entries, episode.id), protocol=4)
            if EPISODE_SUCCESS in data.fields and (outcome := outcome_in(entries)):
                outcomes[episode.number] = outcome.success
    if outcomes:  # the field must not go on saying what the metadata no longer does
        data = apply_edit(data, SetOutcomes(tuple(sorted(outcomes.items()))))
    return apply_edit(data, SetMeta(tuple(sorted(changes.items())))) if changes else data


def plain_meta(value: Any, episode: str) -> Any:
    """Copy metadata that a user gives, and refuse what no output could store."""
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {str(key): plain_meta(item, episode) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_meta(item, episode) for item in value]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufSU":
        return value.copy()
    if value is None or isinstance(value, str | bytes | int | float):
        return value
    raise TypeError(
        f"The metadata of episode {episode} cannot hold {value!r}. "
        "It takes numbers, text, arrays and None, and lists of those or dicts with keys of text."
    )


def _parse_lists(keyword: str, given: Mapping[str, Iterable[str]]) -> _Lists:
    if not isinstance(given, Mapping):
        raise TypeError(f"{keyword} takes a dict with a list for each field, not {given!r}.")
    lists = []
    for key, names in given.items():
        own = list(names) if isinstance(names, Iterable) and not isinstance(names, str | set | frozenset) else []
        if not (own and all(isinstance(one, str) and one for one in (key, *own))):
            raise TypeError(f"{keyword} maps a key to a list of names, not {key!r} to {names!r}.")
        if twice := [name for name, times in Counter(own).items() if times > 1]:
            raise ValueError(f"{keyword} lists {twice[0]!r} twice for {key!r}.")
        lists.append((str(key), tuple(map(str, own))))
    return tuple(lists)


def _parse_pairs(keyword: str, given: Mapping[str, str] | None) -> _Pairs:
    if not isinstance(given, Mapping | None):
        raise TypeError(f"{keyword} takes a dict, not {given!r}.")
    for key, value in (given or {}).items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise TypeError(f"{keyword} maps strings to strings, not {key!r} to {value!r}.")
    return tuple(sorted((str(key), str(value)) for key, value in (given or {}).items()))


@dataclass(frozen=True)
class TrimEnds:
    first: int
    last: int

    def apply(self, data: View) -> Source:
        if short := [episode.id for episode in data if len(episode) <= self.first + self.last]:
            raise ValueError(
                f"Trimming {self.first} and {self.last} steps leaves nothing of {counted(len(short), 'episode')} of "
                f"{data.path}: {listing(short)}. Trim less, or drop {'it' if len(short) == 1 else 'them'}."
            )
        spans = {episode.number: (self.first, len(episode) - self.last) for episode in data}
        return _keep_spans(data.source, spans, f"The first {self.first} and last {self.last} steps were trimmed.")


@dataclass(frozen=True)
class TrimEach:
    spans: tuple[tuple[int, int, int], ...]  # episode number, start and stop

    def apply(self, data: View) -> Source:
        spans = {episode: (start, stop) for episode, start, stop in self.spans}
        return _keep_spans(data.source, spans, f"Marks trimmed {counted(len(spans), 'episode')}.")


@dataclass(frozen=True)
class TrimIdle:
    key: str
    tolerance: float

    def apply(self, data: View) -> Source:
        field = data.fields[self.key]
        if field.kind != "numeric" or field.dtype.kind not in "buif":
            raise ValueError(f"Idle ends are found from a field of numbers, and {self.key!r} is {field.kind}.")
        spans, still = {}, []
        for episode in data:
            values = episode[self.key][: len(episode)].reshape(len(episode), -1).astype(np.float64)
            steps = np.flatnonzero(find_motion(values, self.tolerance, ends_only=True))
            if len(steps):
                spans[episode.number] = steps.item(0), steps.item(-1) + 1
            else:
                still.append(episode.id)
        note = f"The ends at which {self.key!r} stands still were trimmed."
        return _keep_spans(data.source, spans, note + f" It never moves in {listing(still)}, left whole." * bool(still))


@dataclass(frozen=True)
class Resample:
    fps: float

    def apply(self, data: View) -> Source:
        source = data.source
        if source.time_key is None and source.fps is None:
            raise ValueError(f"{data.path} has neither timestamps nor a rate to resample from. Open it with fps=...")
        steps, periods = [np.arange(length) for length in source.lengths.tolist()], []
        for episode in data:
            times = _step_times(data, episode)
            if (intervals := np.diff(times)).any():
                periods.append(float(np.median(intervals[intervals > 0])))
                steps[episode.number] = _nearest_to_ticks(times, periods[-1], self.fps)
            else:
                steps[episode.number] = np.zeros(1, np.int64)
        if (rate := 1 / float(np.median(periods)) if periods else source.fps) and self.fps > rate * (1 + _SLACK):
            raise ValueError(
                f"{data.path} has {rate:.5g} steps per second, and {self.fps:g} would need values that were never "
                "recorded. Choose a lower rate."
            )
        lengths = np.array([len(own) for own in steps], np.int64)
        kept = KeptSteps(source.lengths, np.zeros_like(lengths), source.lengths, lengths, np.concatenate(steps))
        summed = accumulate_deltas(data, steps)
        note = f"It was resampled to {self.fps:g} fps by leaving out steps."
        note += f" The deltas of {listing(list(summed))} were added up." * bool(summed)
        source = replace(source, columns={**source.columns, **summed})
        fewer = _with_steps(source, kept, note, self.fps)
        return replace(fewer, fps=self.fps, meta=lambda episode: _with_rate(fewer.meta(episode), self.fps))


def _step_times(data: View, episode: EpisodeView) -> np.ndarray:
    """Return the time of each step, in seconds since the episode's first."""
    if (times := episode.timestamps) is None:
        assert data.fps is not None
        return np.arange(len(episode)) / data.fps
    if not np.isfinite(times).all() or (np.diff(times) < 0).any() or (len(times) > 1 and times[0] == times[-1]):
        raise DataError(
            f"{data.path}: {data.source.time_key!r} of episode {episode.id} runs backwards, stands still or is not a "
            "number. Drop the episode, or drop that field to resample by the rate."
        )
    return times - times[0]


def _nearest_to_ticks(times: np.ndarray, period: float, fps: float) -> np.ndarray:
    """The steps that are the nearest to some multiple of 1 / fps; of two as near, the earlier."""
    midpoints = (times + np.append(times[1:], times[-1] + period)) / 2
    ticks_passed = np.floor((midpoints + _SLACK * period) * fps)
    return np.flatnonzero(np.diff(ticks_passed, prepend=-1))


def _keep_spans(source: Source, spans: dict[int, tuple[int, int]], note: str) -> Source:
    firsts, stops = np.zeros(len(source.ids), np.int64), source.lengths.astype(np.int64)
    for episode, span in spans.items():
        firsts[episode], stops[episode] = span
    source = replace(source, is_started_late=source.is_started_late or bool(firsts.any()))
    return _with_steps(source, KeptSteps(source.lengths, firsts, stops, stops - firsts), note)


def _with_steps(source: Source, kept: KeptSteps, note: str, fps: float | None = None) -> Source:
    columns = {
        key: keep_steps(column, kept) if key == source.time_key else with_kept_steps(key, column, kept)
        for key, column in source.columns.items()
    }
    if PERSISTENT in columns and columns[PERSISTENT].field == TEXT_FIELD and source.fps:
        columns[PERSISTENT] = RetimedMessages(columns[PERSISTENT], kept, source.fps, fps or source.fps)
    meta = partial(_recount_meta, source, kept)
    source = replace(source, is_cut_short=source.is_cut_short or bool((kept.stops < kept.before).any()))
    return replace(source, lengths=kept.lengths, columns=columns, meta=meta, notes=[*source.notes, Problem(note)])


def _recount_meta(source: Source, kept: KeptSteps, episode: int) -> dict[str, Any]:
    stored, before, after = source.meta(episode), kept.before.item(episode), kept.lengths.item(episode)
    if before == after:
        return stored
    counts = [key for key in _STEP_COUNTS if isinstance(stored.get(key), Integral) and stored[key] == before]
    return without_statistics(stored) | {key: type(stored[key])(after) for key in counts}


@dataclass(frozen=True)
class Describe:
    description: Description

    def apply(self, data: View) -> Source:
        return with_guesses(apply_description(data.source, self.description, "user"))


@dataclass(frozen=True)
class DropFields:
    keys: tuple[str, ...]

    def apply(self, data: View) -> Source:
        source = data.source
        for key in self.keys:
            _require_not_task(source, key)
        return _drop_fields(_with_columns(source, source.columns), self.keys, "an edit dropped it")


def _drop_fields(source: Source, keys: Sequence[str], why: str) -> Source:
    return replace(
        source,
        columns={key: column for key, column in source.columns.items() if key not in keys},
        meaning=source.meaning.rekeyed(lambda key: None if key in keys else key),
        time_key=None if source.time_key in keys else source.time_key,
        unread={**source.unread, **dict.fromkeys(keys, why)},
    )


@dataclass(frozen=True)
class RenameFields:
    pairs: _Pairs

    def apply(self, data: View) -> Source:
        source, names = data.source, dict(self.pairs)
        for old, new in self.pairs:
            _require_not_task(source, old)
            if not new:
                raise ValueError(f"The new name of {old!r} is empty.")
        keys = [names.get(key, key) for key in source.columns]
        if taken := [key for key, times in Counter(keys).items() if times > 1]:
            raise ValueError(f"Two fields of {source.path} would be named {taken[0]!r}. Drop or rename the other.")
        columns = dict(zip(keys, source.columns.values(), strict=True))
        renamed = replace(
            _with_columns(source, columns, *(f"{old} was renamed {new}." for old, new in self.pairs)),
            meaning=source.meaning.rekeyed(lambda key: names.get(key, key)),
            time_key=source.time_key and names.get(source.time_key, source.time_key),
            unread={key: reason for key, reason in source.unread.items() if key not in columns},
            missing=[_with_renamed_field(line, names) for line in source.missing],
        )
        return with_guesses(renamed)  # a new name may tell a role that the old one did not


@dataclass(frozen=True)
class JoinFields:
    joins: _Lists  # each new key and its parts. A field may be a part of several

    def apply(self, data: View) -> Source:
        source, joins = data.source, dict(self.joins)
        used = {part: key for key, parts in self.joins for part in parts}
        joined, origins = {}, dict[Fact, Origin]()
        for key, parts in self.joins:
            if key in source.columns and key not in used:
                raise ValueError(f"{source.path} already has a field {key!r}. Drop it, or join under another name.")
            for part in parts:
                if (field := data.fields[part]).kind != "numeric" or field.dtype.kind not in "buif":
                    raise ValueError(f"Only fields of numbers can be joined, and {part!r} is {field.kind}.")
            joined[key] = JoinedColumn({part: source.columns[part] for part in parts}, source.lengths)
            origins |= joined_origins(source.meaning, key, parts)
        rest = source
        for part, key in used.items():
            rest = _drop_fields(rest, [part], f"it was joined into {key!r}")
        roles = {role: _role_after_join(source, role, joins) for role in ("action", "state")}
        origins |= {(role, ""): "user" for key in joins if (role := role_named(key)) and key in roles[role]}
        meaning = replace(
            rest.meaning,
            roles=rest.meaning.roles._replace(**roles),
            origins={
                fact: by for fact, by in (dict(rest.meaning.origins) | origins).items() if roles.get(fact[0], True)
            },
            action_is_next_state=rest.meaning.action_is_next_state and not roles["action"],
        )
        notes = [f"{listing(parts)} became {key}." for key, parts in self.joins]
        unread = {key: why for key, why in rest.unread.items() if key not in joined}
        result = replace(_with_columns(rest, {**rest.columns, **joined}, *notes), meaning=meaning, unread=unread)
        return with_guesses(replace(result, rearranged=source.rearranged.union(joined)))


def _role_after_join(source: Source, role: str, joins: Mapping[str, Sequence[str]]) -> tuple[str, ...]:
    """A joined field takes the place of its parts in the role that its name tells, or else in that of its parts."""
    before, roles = getattr(source.meaning.roles, role), source.meaning.roles
    others = {*roles.action, *roles.state}.difference(before)
    if named := [key for key in joins if role_named(key) == role]:
        return tuple(named[:1])  # it is the whole action or state, as the user has put it together
    takers = {
        part: key for key, parts in joins.items() if not role_named(key) and others.isdisjoint(parts) for part in parts
    }
    gone = {part for parts in joins.values() for part in parts}.difference(takers)
    if not gone.isdisjoint(before) and source.meaning.origins.get((role, "")) == "names":
        return ()  # the guess was wrong, and is made again
    return tuple(dict.fromkeys(takers.get(key, key) for key in before if key not in gone))


@dataclass(frozen=True)
class ReorderDimensions:
    orders: _Lists

    def apply(self, data: View) -> Source:
        source = replace(data.source, rearranged=data.source.rearranged.union(dict(self.orders)))
        columns = dict(source.columns)
        for key, names in self.orders:
            field = data.fields[key]
            if not field.names or math.prod(field.shape[-1:]) != len(field.names):
                raise ValueError(
                    f"The last axis of {key!r} has no names to order it by. Give them with describe(names=)."
                )
            if order_by_name(field.names, names) is None:
                raise ValueError(
                    f"The dimensions of {key!r} are {', '.join(field.names)}, and the new order is {', '.join(names)}. "
                    "It must name each of them once."
                )
            columns[key] = reorder_like(columns[key], replace(field, names=names))
        return _with_columns(source, columns, *(f"The dimensions of {key} were reordered." for key, _ in self.orders))


@dataclass(frozen=True)
class FixFrames:
    channel_orders: _Pairs
    flips: _Pairs

    def apply(self, data: View) -> Source:
        source, notes = data.source, []
        for key, order in self.channel_orders:
            if order not in ("rgb", "bgr"):
                raise ValueError(f"The channel order of {key!r} must be 'rgb' or 'bgr', not {order!r}.")
            source = request_order(source, key, order)
            if order == "bgr":
                notes.append(f"Red and blue of {key} were swapped.")
        columns = dict(source.columns)
        for key, flip in self.flips:
            if not data.fields[key].is_picture:
                raise ValueError(f"Only frames can be flipped, and {key!r} is {data.fields[key].kind}.")
            if flip not in FLIPS:
                raise ValueError(f"The flip of {key!r} must be 'vertical', 'horizontal' or 'both', not {flip!r}.")
            columns[key] = flip_frames(columns[key], flip)
            notes.append(f"{key} was flipped ({flip}).")
        return _with_columns(source, columns, *notes)


@dataclass(frozen=True)
class RewriteTasks:
    pairs: _Pairs

    def apply(self, data: View) -> Source:
        """Formats repeat the text in fields and metadata of their own. An empty string there need not be the task."""
        source, texts = data.source, dict(self.pairs)
        elsewhere = {old: new for old, new in self.pairs if old}
        columns, stale = dict(source.columns), []
        for key, column in source.columns.items():
            if column.field.kind == "text":
                columns[key] = ChangedColumn(column, partial(_replace_rows, texts if key == TASK else elsewhere))
            elif column.field.kind == "numeric" and _EMBEDDING.search(key):
                stale.append(key)
        rewritten = replace(
            source,
            columns=columns,
            meta=lambda episode: _replace_texts(source.meta(episode), elsewhere),
            notes=[*source.notes, Problem("Task text was rewritten.")],
        )
        return _drop_fields(rewritten, stale, "it is an embedding of task text that was rewritten")


@dataclass(frozen=True)
class SetTasks:
    tasks: tuple[tuple[int, str], ...]  # episode number and text

    def apply(self, data: View) -> Source:
        """As in `RewriteTasks`, the copies of an episode's old text change with it."""
        source, tasks = data.source, dict(self.tasks)
        copies = {
            episode: dict.fromkeys(filter(None, EpisodeView(source, episode).read_until_gap(TASK).tolist()), task)
            for episode, task in self.tasks
        }

        def set_text(key: str, episode: int, _: np.ndarray, texts: np.ndarray) -> None:
            texts[...] = tasks[episode] if key == TASK else _replace_rows(copies[episode], texts)

        columns, stale = dict(source.columns), []
        for key, column in source.columns.items():
            if column.field.kind == "text":
                columns[key] = ChangedEpisodes(column, {episode: partial(set_text, key, episode) for episode in tasks})
            elif column.field.kind == "numeric" and _EMBEDDING.search(key):
                stale.append(key)
        for key, text in numbered_texts(data.fields).items():
            new = {episode: [task] for episode, task in self.tasks}
            columns[key] = follow_texts(source.columns[key], source.columns[text], columns[text], new)
        changed = replace(
            source,
            columns=columns,
            meta=lambda episode: _replace_texts(source.meta(episode), copies.get(episode, {})),
            notes=[*source.notes, Problem(f"The task of {counted(len(tasks), 'episode')} was set.")],
        )
        return _drop_fields(changed, stale, "it is an embedding of task text that was changed")


@dataclass(frozen=True)
class SetMeta:
    # Each episode's number and entries. They are pickled, since the `repr` of an array leaves out values.
    entries: tuple[tuple[int, bytes], ...]

    def apply(self, data: View) -> Source:
        source, entries = data.source, dict(self.entries)

        def meta(episode: int) -> dict[str, Any]:
            return source.meta(episode) | (pickle.loads(entries[episode]) if episode in entries else {})

        note = Problem(f"Metadata of {counted(len(entries), 'episode')} was set.")
        return replace(source, meta=meta, notes=[*source.notes, note])


def _replace_rows(texts: Mapping[str, str], rows: np.ndarray) -> np.ndarray:
    return np.array([texts.get(text, text) for text in rows.flat], TEXT).reshape(rows.shape)


def task_texts(data: View) -> list[str]:
    """List each task text that some readable step has."""
    texts: dict[str, None] = {}
    for episode in data:
        try:
            texts |= dict.fromkeys(episode.read_until_gap(TASK).tolist())
        except DataError as error:
            raise DataError(f"{error} Drop the episode before rewriting the tasks.") from error
    return list(texts)


def _with_renamed_field(problem: Problem, names: Mapping[str, str]) -> Problem:
    """Rename the field in a reader's finding, so that `check` reports it under the new name."""
    parts = problem.parts and [_with_renamed_field(part, names) for part in problem.parts]
    return problem.replace(field=problem.field and names.get(problem.field, problem.field), parts=parts)


def _require_not_task(source: Source, key: str) -> None:
    source.column(key)
    if key == TASK:
        raise ValueError(f"Every dataset has the field {TASK!r}. Its text can be rewritten, but it stays.")


def _with_columns(source: Source, columns: Mapping[str, Column], *notes: str) -> Source:
    return replace(
        source,
        columns=columns,
        meta=lambda episode: without_statistics(source.meta(episode)),
        notes=[*source.notes, *map(Problem, notes)],
    )


def without_statistics(meta: dict[str, Any]) -> dict[str, Any]:
    """Drop the stored statistics from metadata, since they describe the values and names as recorded."""
    return {key: value for key, value in meta.items() if str(key).partition("/")[0] != "stats"}


def _with_rate(meta: dict[str, Any], fps: float) -> dict[str, Any]:
    return meta | {"fps": fps} if "fps" in meta else meta


def _replace_texts(value: Any, texts: Mapping[str, str]) -> Any:
    """Replace each string that is one of `texts`, at any depth. What holds none of them stays as it is."""
    if isinstance(value, dict):
        return {key: _replace_texts(item, texts) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_texts(item, texts) for item in value]
    if isinstance(value, np.ndarray) and value.dtype.kind in "OTU":
        stored = value.tolist()
        kind = str if value.dtype.kind == "U" else value.dtype  # a fixed width would cut longer text
        return value if (changed := _replace_texts(stored, texts)) == stored else np.array(changed, kind)
    if isinstance(value, str):
        return texts[value] if value in texts else _replace_in_json(value, texts)
    return value


def _replace_in_json(text: str, texts: Mapping[str, str]) -> str:
    """robomimic's `ep_meta` and LIBERO's `problem_info` are JSON in a string. LIBERO's task is quoted once more."""
    if text.lstrip().startswith(("{", "[", '"')):
        with suppress(ValueError, RecursionError):
            stored = json.loads(text)
            if (changed := json.dumps(_replace_texts(stored, texts))) != json.dumps(stored):
                return changed
    return text
