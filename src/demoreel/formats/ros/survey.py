"""What one pass over a bag finds, which is cached: the times of each topic, its values, and where its frames are."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from demoreel.errors import Problem, counted
from demoreel.formats.ros.bag import Bag, Scan
from demoreel.formats.ros.topic import Topic, key_of
from demoreel.storage.cache import Cache
from demoreel.storage.cache_file import Draft, Entry

# Raise this with any change to what a survey holds or how steps are aligned.
REVISION = 3


@dataclass(frozen=True)
class Survey:
    """Holds the facts, and loads the arrays when asked: a dataset's messages together may not fit in memory."""

    bag: Bag
    facts: dict[str, Any]
    load: Callable[[], Entry]

    @classmethod
    def of(cls, bag: Bag, cache: Cache) -> "Survey":
        arguments = ("survey", str(bag.path)), (bag, REVISION), partial(_survey, bag)
        if stored := cache.store(*arguments):
            return cls(bag, stored.meta, partial(cache.load, *arguments))
        entry = _survey(bag).in_memory()
        return cls(bag, entry.meta, lambda: entry)

    @property
    def topics(self) -> dict[str, dict[str, Any]]:
        """The type and count of every topic that has messages."""
        return self.facts["topics"]

    @property
    def fields(self) -> dict[str, dict[str, Any]]:
        """For each key its `Series.about`, and its topic."""
        return self.facts["fields"]


def _survey(bag: Bag) -> Draft:
    scan, topics = Scan(bag), dict[str, Topic]()
    for file, message in scan.messages():
        if (name := key_of(message.channel.topic)) not in topics:
            topics[name] = Topic(message.channel)
        topics[name].add(file, message)
    arrays: dict[str, np.ndarray] = {}
    fields: dict[str, dict[str, Any]] = {}
    unread: dict[str, str] = {}
    for name, topic in sorted(topics.items()):
        arrays[f"times {name}"], found = topic.finish()
        for key, series in found.items():
            if key in fields:
                unread[f"{key} of /{name}"] = "another topic has that key"
                continue
            fields[key] = {**series.about, "topic": name}
            arrays[f"values {key}"], arrays[f"states {key}"] = series.values, series.states
        unread |= topic.unread
    damage = [_damage(bag, topic) for topic in topics.values() if topic.damaged]
    custom = scan.declared.get("custom_data")
    facts = {
        "kind": scan.kind,
        "ends_early": scan.ends_early,
        "topics": {name: {"type": topic.type, "count": len(topic.times)} for name, topic in sorted(topics.items())},
        "fields": fields,
        "unread": unread,
        "problems": scan.problems + damage + _clock_resets(bag, list(topics.values())),
        "custom_data": {str(key): str(value) for key, value in custom.items()} if isinstance(custom, dict) else {},
    }
    return Draft(facts, arrays)


def _clock_resets(bag: Bag, topics: list[Topic]) -> list[str]:
    """A reset shows in most topics. In one alone, a script wrote one publisher's messages after another's."""
    resets = [topic.clock_reset() for topic in topics if len(topic.times) > 1]
    if np.count_nonzero(resets) <= max(1, len(resets) / 2):
        return []
    text = (
        f"{bag.path}: the recorder's clock goes back by {max(resets):.3g} s, so the steps mix messages from before "
        "and after that. Leave out the episode with `select`."
    )
    return [Problem(text, "time-backwards", file=bag.path, seconds=max(resets))]


def _damage(bag: Bag, topic: Topic) -> str:
    count, total = len(topic.damaged), len(topic.times)
    text = (
        f"{bag.path}: {count:,} of {counted(total, 'message')} of /{topic.name} cannot be read: {topic.first_damage}."
    )
    code = "empty-frame" if topic.first_damage.endswith("empty") else "corrupt-file"
    return Problem(text, code, file=bag.path, damaged=count, messages=total)
