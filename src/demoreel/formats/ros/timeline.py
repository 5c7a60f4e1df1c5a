"""Choose the steps of every episode."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from demoreel.dataset.column import starts_of
from demoreel.errors import unknown_name
from demoreel.formats.ros.alignment import Picks, Rule, Steps, picks_by_joint
from demoreel.formats.ros.series import STALE
from demoreel.formats.ros.survey import Survey
from demoreel.formats.ros.topic import JOINT_STATE, key_of
from demoreel.storage import limits
from demoreel.storage.cache_file import Draft, Entry

RAGGED_END_SECONDS = 1
_EVEN_SHARE = 0.9
_STEADY = 0.01  # between the mean and the median of the gaps


@dataclass(frozen=True)
class Alignment:
    """The steps are the messages of `topic`, or with none, come `fps` times a second."""

    topic: str | None
    fps: float | None
    rule: Rule

    def picks(self, entry: Entry, key: str, times: np.ndarray, first: int) -> list[Picks]:
        """For a field of one bag, at steps of which `first` were left out before these."""
        about = entry.meta["fields"][key]
        steps = Steps(times, np.arange(first, first + len(times)) if about["topic"] == self.topic else None)
        message_times, states = entry.arrays[f"times {about['topic']}"], entry.arrays[f"states {key}"]
        return picks_by_joint(message_times, states, steps, self.rule.for_field(about))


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
        """Steps per second, to three digits, if nearly all steps take about as long, or their jitter cancels."""
        gaps = np.delete(np.diff(self.entry.arrays["times"]), self.starts[1:-1] - 1)
        median = np.median(gaps) if len(gaps) else 0
        is_steady = len(gaps) and abs(gaps.mean() - median) < _STEADY * median
        usual = gaps if is_steady else gaps[np.abs(gaps - median) < median / 2]
        return float(f"{1e9 / usual.mean():.3g}") if len(usual) > _EVEN_SHARE * len(gaps) else None


def named_topic(root: Path, surveys: Sequence[Survey], name: str) -> str:
    """`name` is a topic, with or without its slash, or the key of one of its fields."""
    topics = {topic: topic for survey in surveys for topic in survey.topics}
    known = {key: about["topic"] for survey in surveys for key, about in survey.fields.items()} | topics
    if key_of(name) not in known:
        raise unknown_name("topic", name, [f"/{topic}" for topic in sorted(topics)], root)
    return known[key_of(name)]


def default_topic(surveys: Sequence[Survey]) -> str:
    """Of the topics that most bags have: a camera, else joint states, else any. The first by name that is not slow."""
    bags: Counter[str] = Counter()
    messages: Counter[str] = Counter()
    ranks: dict[str, int] = {}
    for survey in surveys:
        for topic, kind in {(about["topic"], about["kind"]) for about in survey.fields.values()}:
            is_stream = survey.topics[topic]["count"] > 1
            is_joints = survey.topics[topic]["type"] == JOINT_STATE
            rank = {"image": 4, "text": 0, "numeric": 1 + is_joints}.get(kind, 3) if is_stream else -1
            ranks[topic] = max(rank, ranks.get(topic, -1))
        bags.update(survey.topics.keys())
        messages.update({topic: about["count"] for topic, about in survey.topics.items()})
    best = max((bags[topic], rank) for topic, rank in ranks.items())
    alike = sorted(topic for topic, rank in ranks.items() if (bags[topic], rank) == best)
    return next(topic for topic in alike if 2 * messages[topic] >= max(messages[other] for other in alike))


def plan(surveys: Sequence[Survey], alignment: Alignment) -> Draft:
    meta: dict[str, Any] = {"lengths": [], "firsts": [], "left_out": 0, "stale": Counter()}
    episodes = [np.empty(0, np.int64)]
    for survey in surveys:
        entry = survey.load()
        times = _every_step(survey, entry, alignment)
        stale: dict[str, np.ndarray] = {}
        first, stop = 0, _steps_before_damage(survey, entry, times) if survey.facts["ends_early"] else len(times)
        for key, about in survey.fields.items():
            for picks in alignment.picks(entry, key, times, 0):
                is_stale = picks.status == STALE
                stale[about["topic"]] = is_stale | stale.get(about["topic"], False)
                first, stop = _without_ragged_ends(times, is_stale, first, stop)
        if first >= stop:
            first, stop = 0, len(times)
        episodes.append(times[first:stop].copy())
        meta["lengths"].append(stop - first)
        meta["firsts"].append(first)
        meta["left_out"] += len(times) - (stop - first)
        meta["stale"] += Counter({topic: int(is_stale[first:stop].sum()) for topic, is_stale in stale.items()})
    return Draft(meta, {"times": np.concatenate(episodes)})


def _every_step(survey: Survey, entry: Entry, alignment: Alignment) -> np.ndarray:
    if alignment.fps is None:
        return entry.arrays[f"times {alignment.topic}"]
    topics = [entry.arrays[f"times {about['topic']}"] for about in survey.fields.values()]
    begin, end = min(times.item(0) for times in topics), max(times.item(-1) for times in topics)
    count = int((end - begin + 1) * alignment.fps / 1e9) + 1
    limits.require_within(survey.bag.path, f"steps at {alignment.fps:g} fps", count, limits.MAX_EPISODE_STEPS)
    return begin + (np.arange(count) * 1e9 / alignment.fps).round().astype(np.int64)


def _steps_before_damage(survey: Survey, entry: Entry, times: np.ndarray) -> int:
    """After a running topic's last message, the one that a step should take may be among those that are lost."""
    lasts = [entry.arrays[f"times {about['topic']}"].item(-1) for about in survey.fields.values()]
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
