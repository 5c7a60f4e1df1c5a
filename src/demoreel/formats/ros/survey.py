"""What one pass over a bag finds, which is cached: the times of each topic, its values, and where its frames are."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from demoreel.errors import DataError, Problem, counted
from demoreel.formats.ros.bag import Bag, Scan
from demoreel.formats.ros.clocks import clock_resets, even_rate, is_stream
from demoreel.formats.ros.topic import Gathered, Topic, key_of
from demoreel.storage.cache import Cache
from demoreel.storage.cache_file import Draft, Entry

# Raise this with any change to what a survey holds or how steps are aligned.
REVISION = 4


@dataclass(frozen=True)
class Survey:
    """One run of the recorder's clock, which is nearly always the whole bag.

    It holds the facts, and loads the arrays when asked: a dataset's messages together may not fit in memory.
    """

    bag: Bag
    facts: dict[str, Any]  # of the whole bag
    load_bag: Callable[[], Entry]
    run: int = 0

    @classmethod
    def of(cls, bag: Bag, cache: Cache) -> list["Survey"]:
        arguments = ("survey", str(bag.path)), (bag, REVISION), partial(_survey, bag)
        load: Callable[[], Entry]
        if stored := cache.store(*arguments):
            facts, load = stored.meta, partial(cache.load, *arguments)
        else:
            entry = _survey(bag).in_memory()
            facts, load = entry.meta, lambda: entry
        return [cls(bag, facts, load, run) for run in range(len(facts["runs"]))]

    @property
    def topics(self) -> dict[str, dict[str, Any]]:
        """Of every topic that has messages: its type, their count, the first one's row, and how they are paced."""
        return self.facts["runs"][self.run]

    @cached_property
    def fields(self) -> dict[str, dict[str, Any]]:
        """For each key its `Series.about`, and its topic."""
        return {key: about for key, about in self.facts["fields"].items() if about["topic"] in self.topics}

    @property
    def ends_early(self) -> bool:
        return self.facts["ends_early"] and self.run == len(self.facts["runs"]) - 1

    def load(self) -> dict[str, np.ndarray]:
        """The arrays "times <topic>", "values <key>" and "states <key>"."""
        arrays, owners = self.load_bag().arrays, {f"times {topic}": about for topic, about in self.topics.items()}
        for key, about in self.fields.items():
            owners[f"values {key}"] = owners[f"states {key}"] = self.topics[about["topic"]]
        return {name: arrays[name][own["first"] : own["first"] + own["count"]] for name, own in owners.items()}


def _survey(bag: Bag) -> Draft:
    scan, topics = Scan(bag), dict[str, Topic]()
    for number, (file, message) in enumerate(scan.messages()):
        if (name := key_of(message.channel.topic)) not in topics:
            topics[name] = Topic(message.channel)
        topics[name].add(number, file, message)
    resets, seconds = clock_resets([publisher for topic in topics.values() for publisher in topic.stored()])
    if resets is None:
        text = (
            f"{bag.path}: the recorder's clock goes back by {seconds:.3g} s, and the messages are not stored in the "
            "order of their arrival, so the runs cannot be told apart. Write each run to a bag of its own."
        )
        raise DataError(Problem(text, "time-backwards", file=bag.path, seconds=seconds))
    gathered = {name: topic.finish(resets) for name, topic in sorted(topics.items())}
    arrays: dict[str, np.ndarray] = {}
    fields: dict[str, dict[str, Any]] = {}
    unread: dict[str, str] = {}
    for name, found in gathered.items():
        arrays[f"times {name}"] = found.times
        for key, series in found.series.items():
            if key in fields:
                unread[f"{key} of /{name}"] = "another topic has that key"
                continue
            fields[key] = {**series.about, "topic": name}
            arrays[f"values {key}"], arrays[f"states {key}"] = series.values, series.states
        unread |= topics[name].unread
    damage = [_damage(bag, topic) for topic in topics.values() if topic.damaged]
    custom = scan.declared.get("custom_data")
    facts = {
        "kind": scan.kind,
        "ends_early": scan.ends_early,
        "runs": [_run(topics, gathered, run) for run in range(len(resets) + 1)],
        "fields": fields,
        "unread": unread,
        "problems": scan.problems + damage,
        "custom_data": {str(key): str(value) for key, value in custom.items()} if isinstance(custom, dict) else {},
    }
    return Draft(facts, arrays)


def _run(topics: dict[str, Topic], gathered: dict[str, Gathered], run: int) -> dict[str, dict[str, Any]]:
    times = {name: found.times[found.edges[run] : found.edges[run + 1]] for name, found in gathered.items()}
    duration = max((int(own[-1] - own[0]) for own in times.values() if len(own)), default=0)
    return {
        name: {
            "type": topics[name].type,
            "count": len(own),
            "first": gathered[name].edges[run],
            "is_stamped": gathered[name].is_stamped[run],
            "is_even": even_rate(np.diff(own)) is not None,
            "is_stream": is_stream(own, duration),
        }
        for name, own in times.items()
        if len(own)
    }


def _damage(bag: Bag, topic: Topic) -> str:
    count, total = len(topic.damaged), len(topic.times)
    text = (
        f"{bag.path}: {count:,} of {counted(total, 'message')} of /{topic.name} cannot be read: {topic.first_damage}."
    )
    code = "empty-frame" if topic.first_damage.endswith("empty") else "corrupt-file"
    return Problem(text, code, file=bag.path, damaged=count, messages=total)
