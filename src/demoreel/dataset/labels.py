"""The edits that turn the labels of a marks file into fields: an outcome for each episode, and a subtask for each step.

Each field has a value for "not labelled", so that nothing is said of an episode or a step that nobody looked at.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from demoreel.dataset.column import Column, runs, starts_of
from demoreel.dataset.derived_columns import ChangedEpisodes
from demoreel.dataset.field import PERSISTENT, SUBTASK, TEXT_FIELD, Field
from demoreel.dataset.marks import Subtask
from demoreel.dataset.numbered_texts import follow_texts, numbered_texts
from demoreel.dataset.outcomes import (
    EPISODE_SUCCESS,
    UNKNOWN,
    is_flag,
    stated_outcomes,
    with_outcome,
    with_success_entry,
)
from demoreel.dataset.small_columns import SmallColumn, episode_text
from demoreel.dataset.source import Source
from demoreel.dataset.view import EpisodeView, View
from demoreel.errors import DamageError, DataError, Problem, counted
from demoreel.storage.cache import Entry

_OUTCOME_FIELD = Field((), np.dtype(np.int8))
_SAME_TIME = 1e-4  # seconds, as in LeRobot


@dataclass(frozen=True)
class SetOutcomes:
    outcomes: tuple[tuple[int, bool], ...]  # episode number and success

    def apply(self, data: View) -> Source:
        """A recorded flag for each step stays as it is, since a label does not say at which step it would be set."""
        source, outcomes = data.source, dict(self.outcomes)
        column = source.columns.get(EPISODE_SUCCESS) or _stated_outcomes(data)
        if not is_flag(column.field):
            raise _taken(source, EPISODE_SUCCESS, "is not one number for each step")
        changes = {episode: partial(_fill, success) for episode, success in outcomes.items()}

        def meta(episode: int) -> dict[str, Any]:
            stored = source.meta(episode)
            return with_outcome(stored, outcomes[episode]) if episode in outcomes else stored

        note = f"The success of {counted(len(outcomes), 'episode')} was labelled."
        labelled = _with_fields(source, {EPISODE_SUCCESS: ChangedEpisodes(column, changes)}, note)
        return _with_success_entries(replace(labelled, meta=meta))


@dataclass(frozen=True)
class SetSubtasks:
    subtasks: tuple[tuple[int, tuple[Subtask, ...]], ...]  # episode number and spans

    def apply(self, data: View) -> Source:
        """Steps outside the spans keep the dataset's own subtask. LeRobot's numbers and messages follow the text."""
        source, spans = data.source, dict(self.subtasks)
        before, numbers = source.columns.get(SUBTASK) or _no_subtasks(source), f"{SUBTASK}_index"
        if before.field != TEXT_FIELD:
            raise _taken(source, SUBTASK, "is not one text for each step")
        is_numbered = numbers in numbered_texts(data.fields)
        if numbers in source.columns and not is_numbered:
            raise _taken(source, numbers, "has no list of the texts that it stands for")
        changes = {episode: partial(_label_steps, before.starts.item(episode), own) for episode, own in spans.items()}
        columns: dict[str, Column] = {SUBTASK: ChangedEpisodes(before, changes)}
        if is_numbered:
            texts = {episode: [span.text for span in own] for episode, own in spans.items()}
            columns[numbers] = follow_texts(source.columns[numbers], before, columns[SUBTASK], texts)
        note = f"Subtasks of {counted(len(spans), 'episode')} were labelled."
        labelled = _with_fields(source, columns, note)
        if (messages := source.columns.get(PERSISTENT)) is None or messages.field != TEXT_FIELD or not source.fps:
            return labelled
        restated = cache(partial(_with_subtask_messages, labelled))
        changes = {episode: partial(_change_texts, partial(restated, episode)) for episode in spans}
        return replace(labelled, columns={**labelled.columns, PERSISTENT: ChangedEpisodes(messages, changes)})


def with_same_labels(parts: Sequence[Source]) -> list[Source]:
    """Give the parts of a merge the fields of labels that only some of them have."""

    def is_in_some(key: str, field: Field) -> bool:
        return any(key in part.columns and part.columns[key].field == field for part in parts)

    def completed(part: Source) -> Source:
        columns = dict(part.columns)
        if SUBTASK not in columns and f"{SUBTASK}_index" not in columns and is_in_some(SUBTASK, TEXT_FIELD):
            columns[SUBTASK] = _no_subtasks(part)
        if EPISODE_SUCCESS not in columns and is_in_some(EPISODE_SUCCESS, _OUTCOME_FIELD):
            columns[EPISODE_SUCCESS] = _stated_outcomes(View(part, lambda: part))
            return _with_success_entries(replace(part, columns=columns))
        return replace(part, columns=columns)

    return list(map(completed, parts))


def _stated_outcomes(data: View) -> Column:
    lengths = data.source.lengths

    def load() -> Entry:
        values = np.full(len(lengths), UNKNOWN, _OUTCOME_FIELD.dtype)
        values[data.episodes] = [UNKNOWN if one is None else one.success for one in stated_outcomes(data)]
        return Entry({}, {"values": values.repeat(lengths)})

    return SmallColumn(_OUTCOME_FIELD, starts_of(lengths), load)


def _with_success_entries(source: Source) -> Source:
    return replace(source, meta=lambda number: with_success_entry(EpisodeView(source, number), source.meta(number)))


def _no_subtasks(source: Source) -> Column:
    return episode_text([""] * len(source.ids), starts_of(source.lengths))


def _with_fields(source: Source, columns: Mapping[str, Column], note: str) -> Source:
    unread = {key: why for key, why in source.unread.items() if key not in columns}
    return replace(source, columns={**source.columns, **columns}, unread=unread, notes=[*source.notes, Problem(note)])


def _taken(source: Source, key: str, how: str) -> DataError:
    return DataError(f"{source.path} has a field {key!r}, which {how}. Rename or drop it before applying these labels.")


def _fill(success: bool, _: np.ndarray, values: np.ndarray) -> None:
    values[...] = success


def _label_steps(first_row: int, spans: Sequence[Subtask], rows: np.ndarray, texts: np.ndarray) -> None:
    for start, stop, text in spans:
        texts[(rows >= first_row + start) & (rows < first_row + stop)] = text


def _change_texts(change: Callable[[str], str], _: np.ndarray, texts: np.ndarray) -> None:
    texts[...] = list(map(change, texts.tolist()))


def _with_subtask_messages(source: Source, number: int, text: str) -> str:
    """Replace the subtasks among LeRobot's timed messages with those that the episode's steps now have."""
    episode = EpisodeView(source, number)
    subtasks, times = episode[SUBTASK][: len(episode)], np.arange(len(episode)) / float(source.fps or 0)
    if (recorded := episode.timestamps) is not None:  # a message that is a rounding late would miss its first step
        times = np.where(abs(recorded - times) < _SAME_TIME, np.minimum(recorded, times), times)
    new = [
        {"role": "assistant", "content": subtasks[step], "style": SUBTASK, "timestamp": np.float32(times[step]).item()}
        | {"camera": None, "tool_calls": None}
        for step, _ in runs(subtasks)
        if step or subtasks[step]
    ]
    try:
        others = [message for message in json.loads(text) if message["style"] != SUBTASK]
        return json.dumps(sorted([*others, *new], key=lambda message: message["timestamp"]), ensure_ascii=False)
    except (ValueError, TypeError, KeyError) as error:
        raise DamageError(f"{PERSISTENT!r} holds no list of timed messages ({error}). Drop that field.") from error
