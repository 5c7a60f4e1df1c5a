"""Choose the steps of every episode."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from demoreel.dataset.column import starts_of
from demoreel.dataset.guesses import words_of
from demoreel.errors import DataError, listing, unknown_name
from demoreel.formats.ros.alignment import Picks, Rule, Steps, picks_by_joint
from demoreel.formats.ros.clocks import even_rate
from demoreel.formats.ros.roles import stays_in_force
from demoreel.formats.ros.series import STALE
from demoreel.formats.ros.survey import Survey
from demoreel.formats.ros.topic import JOINT_STATE, key_of
from demoreel.storage import limits
from demoreel.storage.cache_file import Draft, Entry

RAGGED_END_SECONDS = 1
OTHER_TOPICS = "*"
_HOUSEKEEPING = {"battery", "heartbeat", "power", "status", "temperature", "temperatures", "voltage"}
_Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Alignment:
    """The steps are the messages of `topic`, or with none, come `fps` times a second."""

    topic: str | None
    fps: float | None
    method: str
    tolerances: Mapping[str, float]  # in seconds, for the topics that the user gave one, or for `OTHER_TOPICS`
    action: tuple[str, ...]
    state: tuple[str, ...]

    def picks(self, survey: Survey, arrays: _Arrays, key: str, times: np.ndarray, first: int) -> list[Picks]:
        """For a field of one bag, at steps of which `first` were left out before these."""
        topic = survey.fields[key]["topic"]
        steps = Steps(times, np.arange(first, first + len(times)) if topic == self.topic else None)
        return picks_by_joint(arrays[f"times {topic}"], arrays[f"states {key}"], steps, self._rule(survey, key))

    def _rule(self, survey: Survey, key: str) -> Rule:
        name = survey.fields[key]["topic"]
        topic, tolerance = survey.topics[name], self.tolerances.get(name, self.tolerances.get(OTHER_TOPICS))
        rule = Rule(self.method, tolerance)
        if tolerance is None and key in self.action and stays_in_force(key, topic["type"]):
            # A controller keeps its target until the next. But where a stream of them ends, the demonstration does.
            rule = Rule(self.method, None, holds_in_pauses=True) if topic["is_stream"] else Rule("hold", np.inf)
        return rule.for_field(survey.fields[key])


@dataclass(frozen=True)
class Timeline:
    """The steps of all episodes."""

    entry: Entry

    @cached_property
    def starts(self) -> np.ndarray:
        return starts_of(self.entry.meta["lengths"])

    def steps(self, episode: int) -> tuple[np.ndarray, int]:
        """Their times in nanoseconds, and how many were left out before them."""
        start, stop = self.starts[episode : episode + 2]
        return self.entry.arrays["times"][start:stop], self.entry.meta["firsts"][episode]

    def seconds(self) -> np.ndarray:
        times = self.entry.arrays["times"]
        return (times - times[self.starts[:-1]].repeat(np.diff(self.starts))) / 1e9

    def rate(self) -> float | None:
        return even_rate(np.delete(np.diff(self.entry.arrays["times"]), self.starts[1:-1] - 1))


def named_topic(root: Path, surveys: Sequence[Survey], name: str) -> str:
    """`name` is a topic, with or without its slash, or the key of one of its fields."""
    topics = {topic: topic for survey in surveys for topic in survey.topics}
    known = {key: about["topic"] for survey in surveys for key, about in survey.fields.items()} | topics
    if key_of(name) not in known:
        raise unknown_name("topic", name, [f"/{topic}" for topic in sorted(topics)], root)
    return known[key_of(name)]


def default_topic(root: Path, surveys: Sequence[Survey], action: Sequence[str]) -> str:
    """Of the topics that most bags have: a camera, else joint states, else an even topic. Without one, it asks."""
    bags, messages, even = Counter[str](), Counter[str](), Counter[str]()
    ranks: dict[str, int] = {}
    for survey in surveys:
        for topic, kind in {(about["topic"], about["kind"]) for about in survey.fields.values()}:
            is_joints = survey.topics[topic]["type"] == JOINT_STATE
            rank = {"image": 4, "text": 0, "numeric": 1 + is_joints}.get(kind, 3)
            ranks[topic] = max(rank if survey.topics[topic]["count"] > 1 else -1, ranks.get(topic, -1))
        bags.update(survey.topics.keys())
        messages.update({topic: about["count"] for topic, about in survey.topics.items()})
        even.update({topic: about["is_even"] for topic, about in survey.topics.items()})
    best = max((bags[topic], rank) for topic, rank in ranks.items())
    alike = sorted(topic for topic, rank in ranks.items() if (bags[topic], rank) == best)
    if best[1] != 1 or len(alike) == 1:
        return next(topic for topic in alike if 2 * messages[topic] >= max(messages[other] for other in alike))
    types = {topic: about["type"] for survey in surveys for topic, about in survey.topics.items()}
    moving = [topic for topic in alike if not words_of(f"{topic} {types[topic]}") & _HOUSEKEEPING] or alike
    commands = {survey.fields[key]["topic"] for survey in surveys for key in action if key in survey.fields}
    busiest = max(messages[topic] for topic in moving)
    usable = [
        topic
        for topic in moving
        if 2 * even[topic] > bags[topic] and (topic in commands or 10 * messages[topic] >= busiest)
    ]
    if not usable:
        counts = [f"/{topic} ({messages[topic]:,})" for topic in sorted(alike, key=lambda topic: -messages[topic])]
        raise DataError(
            f"{root} has no camera, no joint states and no other topic at an even rate, so its steps are not clear. "
            f"Give fps=..., or align_to=... with one of these topics, which have so many messages: {listing(counts)}."
        )
    return max(usable, key=lambda topic: (topic in commands, messages[topic]))


def plan(surveys: Sequence[Survey], alignment: Alignment) -> Draft:
    meta: dict[str, Any] = {"lengths": [], "firsts": [], "left_out": 0, "stale": Counter()}
    episodes = [np.empty(0, np.int64)]
    for survey in surveys:
        arrays = survey.load()
        times = _every_step(survey, arrays, alignment)
        stale: dict[str, np.ndarray] = {}
        first, stop = 0, _steps_before_damage(survey, arrays, times) if survey.ends_early else len(times)
        for key, about in survey.fields.items():
            topic = survey.topics[about["topic"]]
            is_regular = topic["is_stream"] or (topic["is_even"] and topic["count"] > 3)
            is_needed = is_regular and key in (*alignment.action, *alignment.state)
            for picks in alignment.picks(survey, arrays, key, times, 0):
                is_stale = picks.status == STALE
                stale[about["topic"]] = is_stale | stale.get(about["topic"], False)
                # An arm's rare gripper may share its topic, and must not cut the arm's steps.
                if is_needed and 4 * len(fresh := np.flatnonzero(~is_stale)) >= len(times):
                    first, stop = max(first, fresh.item(0)), min(stop, fresh.item(-1) + 1)
                elif topic["count"] > 1 or picks.status[-1] != STALE:  # not a setting that is sent once
                    first, stop = _without_ragged_ends(times, is_stale, first, stop)
        if first >= stop:
            first, stop = 0, len(times)
        episodes.append(times[first:stop].copy())
        meta["lengths"].append(stop - first)
        meta["firsts"].append(first)
        meta["left_out"] += len(times) - (stop - first)
        meta["stale"] += Counter({topic: int(is_stale[first:stop].sum()) for topic, is_stale in stale.items()})
    return Draft(meta, {"times": np.concatenate(episodes)})


def _every_step(survey: Survey, arrays: _Arrays, alignment: Alignment) -> np.ndarray:
    if alignment.fps is None:
        return arrays[f"times {alignment.topic}"]
    topics = [arrays[f"times {about['topic']}"] for about in survey.fields.values()]
    begin, end = min(times.item(0) for times in topics), max(times.item(-1) for times in topics)
    count = int((end - begin + 1) * alignment.fps / 1e9) + 1
    limits.require_within(survey.bag.path, f"steps at {alignment.fps:g} fps", count, limits.MAX_EPISODE_STEPS)
    return begin + (np.arange(count) * 1e9 / alignment.fps).round().astype(np.int64)


def _steps_before_damage(survey: Survey, arrays: _Arrays, times: np.ndarray) -> int:
    """After a running topic's last message, the one that a step should take may be among those that are lost."""
    lasts = [arrays[f"times {about['topic']}"].item(-1) for about in survey.fields.values()]
    end = min(last for last in lasts if max(lasts) - last <= RAGGED_END_SECONDS * 1e9)
    return int(times.searchsorted(end, side="right"))


def _without_ragged_ends(times: np.ndarray, is_stale: np.ndarray, first: int, stop: int) -> tuple[int, int]:
    """A recorder joins and leaves its topics one by one, so nearly every bag starts with some of them missing."""
    inner = is_stale[np.minimum(times - times[:1], times[-1:] - times) > RAGGED_END_SECONDS * 1e9]
    is_running = 2 * inner.sum() <= len(inner)  # a command that is sent now and then says nothing of the recorder
    if is_running and len(fresh := np.flatnonzero(~is_stale)):
        if times[fresh[0]] - times[0] <= RAGGED_END_SECONDS * 1e9:
            first = max(first, fresh.item(0))
        if times[-1] - times[fresh[-1]] <= RAGGED_END_SECONDS * 1e9:
            stop = min(stop, fresh.item(-1) + 1)
    return first, stop
