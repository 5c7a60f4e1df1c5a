"""The texts of a LeRobot step: those that its numbers stand for, such as its task, and its language columns.

A language column holds a list of messages for each step, which demoreel gives as JSON text. A message in
`language_persistent` holds from its `timestamp` on, and every step lists all those of its episode. A message in
`language_events` belongs to its own step.
"""

import json
from collections.abc import Container, Iterable, Iterator
from typing import Any

import numpy as np

from demoreel.dataset.column import ChangedColumn, Column, Gap, runs
from demoreel.dataset.field import PERSISTENT, SUBTASK, TASK, TEXT, TEXT_FIELD
from demoreel.dataset.small_columns import EpisodeValues, episode_text, episode_values
from demoreel.errors import DamageError, DataError, Problem

NO_TEXT = -1  # annotation tools give this number to steps that nobody has labelled
_GALAXEA = ("coarse_task_index", "quality_index", "coarse_quality_index")
EVENTS = "language_events"
# The members of a message, in LeRobot's order.
MEMBERS = {
    PERSISTENT: ("role", "content", "style", "timestamp", "camera", "tool_calls"),
    EVENTS: ("role", "content", "style", "camera", "tool_calls"),
}
Message = dict[str, Any]


def list_name(key: str, keys: Container[str]) -> str:
    """The list under meta/ that the column `key` would point into, in a dataset with the columns `keys`.

    It is "subtask" for subtask_index and meta/subtasks.parquet. GR00T and Galaxea put all their texts among the tasks.
    """
    is_task = key.startswith("annotation.") or (key in _GALAXEA and _GALAXEA[0] in keys)
    return TASK if is_task else key.removesuffix("_index")


class IndexedTexts(ChangedColumn):
    """The text for each step's number in a column such as task_index. `texts` ascend by number."""

    def __init__(self, numbers: Column, texts: list[tuple[int, str]], name: str, where: str) -> None:
        super().__init__(numbers, self._texts_of, TEXT_FIELD)
        self._name, self._where = name, where
        self._known = np.array([number for number, _ in texts], np.int64)
        self._texts = np.array([text for _, text in texts], TEXT)

    def _texts_of(self, numbers: np.ndarray) -> np.ndarray:
        numbers = numbers.reshape(-1)
        positions = self._known.searchsorted(numbers)
        unknown = self._known.take(positions, mode="clip") != numbers
        if unknown.any():
            text = f"{self._where} has no {self._name} {numbers[unknown][0]}. Restore the file the recorder wrote."
            raise DamageError(text, "bad-metadata", file=self._where)
        return self._texts[positions]


def listed_tasks(tasks: list[list[str]], starts: np.ndarray, is_indexed: bool) -> Column:
    """Make the task from each episode's own list, for want of the dataset's. With an index, that must have one."""
    column = episode_text([texts[0] if texts else "" for texts in tasks], starts)
    if is_indexed:
        unknown = Problem("The list of tasks in meta/ is missing, empty or damaged. Copy it again.", "bad-metadata")
        column.gaps = {episode: Gap(0, unknown) for episode, texts in enumerate(tasks) if len(texts) != 1}
    return column


def messages_as_text(messages: Iterable[Message] | None, key: str) -> str:
    """Write messages as JSON, with times and tool calls as LeRobot's loader gives them, however they are stored."""
    loaded = [dict.fromkeys(MEMBERS[key]) | message for message in messages or ()]
    for message in loaded:
        if message.get("timestamp") is not None:
            message["timestamp"] = np.float32(message["timestamp"]).item()
        if calls := message["tool_calls"]:
            message["tool_calls"] = [json.loads(call) if isinstance(call, str) else call for call in calls]
    return json.dumps(loaded, ensure_ascii=False)


def stored_messages(text: str) -> list[Message]:
    """The inverse of `messages_as_text`. In Parquet, each tool call is JSON text of its own."""
    messages = json.loads(text)
    for message in messages:
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [json.dumps(call, ensure_ascii=False) for call in calls]
    return messages


def active_subtasks(persistent: Column, timestamps: Column) -> Iterator[EpisodeValues]:
    """Yield for each episode the subtask that began last at or before each step, or "" before the first."""
    for texts, times in zip(episode_values(persistent), episode_values(timestamps), strict=True):
        if isinstance(texts, DataError) or isinstance(times, DataError):
            yield texts if isinstance(texts, DataError) else times
            continue
        subtasks = np.full(len(texts), "", TEXT)
        try:
            for start, stop in runs(texts):
                own = [message for message in json.loads(texts[start]) if message["style"] == SUBTASK]
                for message in sorted(own, key=lambda message: message["timestamp"]):
                    has_begun = times[start:stop].reshape(-1).astype(np.float32) >= np.float32(message["timestamp"])
                    subtasks[start:stop][has_begun] = message["content"] or ""
        except (ValueError, TypeError, KeyError) as error:
            yield DamageError(f"{PERSISTENT!r} holds no list of timed messages ({error}).", "bad-metadata")
        else:
            yield subtasks
