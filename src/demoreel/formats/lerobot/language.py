"""LeRobot's language columns, which hold a list of messages for each step. demoreel gives each list as JSON text.

A message in `language_persistent` holds from its `timestamp` on, and every step lists all those of its episode.
A message in `language_events` belongs to its own step.
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from demoreel.dataset.column import Column, runs
from demoreel.dataset.field import TEXT
from demoreel.dataset.small_columns import EpisodeValues, episode_values
from demoreel.dataset.timed_messages import PERSISTENT
from demoreel.errors import DataError, Problem

EVENTS, SUBTASK = "language_events", "subtask"
# The members of a message, in LeRobot's order.
MEMBERS = {
    PERSISTENT: ("role", "content", "style", "timestamp", "camera", "tool_calls"),
    EVENTS: ("role", "content", "style", "camera", "tool_calls"),
}
Message = dict[str, Any]


def messages_as_text(messages: Iterable[Message] | None, key: str) -> str:
    """LeRobot's writers differ in how they store times and tool calls. The text has them as its loader gives them."""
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
    """For each episode, the subtask that began last at or before each step, or "" before the first."""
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
            yield DataError(Problem(f"{PERSISTENT!r} holds no list of timed messages ({error}).", "bad-metadata"))
        else:
            yield subtasks
