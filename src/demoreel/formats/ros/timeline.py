"""Choose the steps of every episode. They depend on which fields are the robot's commands and which its state."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from demoreel.dataset.column import starts_of
from demoreel.dataset.field import Dimension, Dimensions, parse_dimensions
from demoreel.dataset.guesses import words_of
from demoreel.dataset.source import OpenOptions
from demoreel.errors import DataError, listing, unknown_name
from demoreel.formats.alignment import (
    PRESENT,
    RAGGED_END_SECONDS,
    STALE,
    Picks,
    Rule,
    Steps,
    even_rate,
    pick,
    pick_by_dimension,
    regular_times,
    take,
    trim_ragged_ends,
)
from demoreel.formats.ros import poses
from demoreel.formats.ros.index import BagIndex
from demoreel.formats.ros.topics import JOINT_STATES, JOINT_TRAJECTORY, key_of
from demoreel.storage.cache import Draft, Entry
from demoreel.storage.locations import Location

_COMMAND = {"action", "actions", "cmd", "cmds", "command", "commands", "commanded", "desired", "setpoint", "target"}
# These report on a command, or on something else that is called a target.
_REPORT = {"ack", "detected", "distance", "error", "feedback", "marker", "object", "result", "status"}
_NO_MOTION = {
    *("camera", "exposure", "led", "leds", "light", "lights", "mode", "record", "reset", "sound"),
    *("fps", "gain", "gains", "override", "scale", "scaling", "temperature"),
}
_LEADER = {"gello", "leader", "master"}
_GRIPPER = {"claw", "finger", "gripper", "hand"}
# Where a command's value lies in its message, the likeliest first. "" is the whole message, as of a Twist.
_VALUES = (
    *("position", "positions", "points/positions", "joints/position", "command/position", "cmd", "command", "data"),
    *("", "pose", "transform", "twist", "velocity", "velocities", "points/velocities", "displacements"),
    *("wrench", "effort", "points/effort"),
)
_RATE = {"effort", "force", "jog", "speed", "torque", "twist", "vel", "velocities", "velocity", "wrench"}
_CHANGE = {"delta", "displacements"}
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

    def picks(self, index: BagIndex, arrays: _Arrays, key: str, times: np.ndarray, first: int) -> list[Picks]:
        """Choose the messages of one bag's field for steps at `times`, before which `first` steps were left out."""
        topic = index.fields[key]["topic"]
        steps = Steps(times, np.arange(first, first + len(times)) if topic == self.topic else None)
        return pick_by_dimension(arrays[f"times {topic}"], arrays[f"states {key}"], steps, self._rule(index, key))

    def pose(self, index: BagIndex, arrays: _Arrays, key: str, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a frame's pose and its status, for steps at `times`."""

        def link(number: int) -> tuple[np.ndarray, np.ndarray]:
            about, rows = index.facts["links"][number], arrays[f"link {number}"]
            states = poses.states_of(rows["pose"])
            if about["is_static"] and (states == PRESENT).all() and (rows["pose"] == rows["pose"][0]).all():
                return rows["pose"][:1].repeat(len(times), axis=0), np.full(len(times), PRESENT)
            if not (in_run := rows["run"] == index.run).any():
                return np.full((len(times), len(poses.NAMES)), np.nan), np.full(len(times), STALE)
            tolerance = self.tolerances.get(about["topic"], self.tolerances.get(OTHER_TOPICS))
            rule = Rule("hold", np.inf) if about["holds"] else Rule(self.method, tolerance)
            return take(rows["pose"][in_run], [pick(rows["time"][in_run], states[in_run], Steps(times), rule)], 3)

        return poses.chained(index.fields[key]["chain"], link)

    def _rule(self, index: BagIndex, key: str) -> Rule:
        name = index.fields[key]["topic"]
        topic, tolerance = index.topics[name], self.tolerances.get(name, self.tolerances.get(OTHER_TOPICS))
        rule = Rule(self.method, tolerance)
        if tolerance is None and key in self.action and _stays_in_force(key, topic["type"]):
            # A controller keeps its target until the next. But where a stream of them ends, the demonstration does.
            rule = Rule(self.method, None, holds_in_pauses=True) if topic["is_stream"] else Rule("hold", np.inf)
        return rule.for_field(index.fields[key]["kind"], np.dtype(index.fields[key]["dtype"]))


@dataclass(frozen=True)
class Timeline:
    """The steps of all episodes."""

    entry: Entry

    @cached_property
    def starts(self) -> np.ndarray:
        return starts_of(self.entry.meta["lengths"])

    def steps(self, episode: int) -> tuple[np.ndarray, int]:
        """Return the times of an episode's steps in nanoseconds, and how many were left out before them."""
        start, stop = self.starts[episode : episode + 2]
        return self.entry.arrays["times"][start:stop], self.entry.meta["firsts"][episode]

    def seconds(self) -> np.ndarray:
        times = self.entry.arrays["times"]
        return (times - times[self.starts[:-1]].repeat(np.diff(self.starts))) / 1e9

    def rate(self) -> float | None:
        return even_rate(np.delete(np.diff(self.entry.arrays["times"]), self.starts[1:-1] - 1))


def choose_alignment(root: Location, indexes: Sequence[BagIndex], options: OpenOptions) -> Alignment:
    """Settle what the steps are and how topics are lined up with them, from the options or else from the bags."""
    action, state = _action_and_state(indexes)
    topic, fps = None, None
    if options.get("align_to") is not None:
        topic = _named_topic(root, indexes, options.get("align_to"))
    elif options.fps is not None:
        fps = float(options.fps)
    else:
        topic = _default_topic(root, indexes, action)
    return Alignment(topic, fps, options.get("align_by") or "hold", _tolerances(root, indexes, options), action, state)


def _tolerances(root: Location, indexes: Sequence[BagIndex], options: OpenOptions) -> dict[str, float]:
    given, found = options.get("align_tolerance"), dict[str, float]()
    if not isinstance(given, Mapping):
        given = {} if given is None else {OTHER_TOPICS: given}
    for name, seconds in given.items():
        topic = name if name == OTHER_TOPICS else _named_topic(root, indexes, name)
        if found.setdefault(topic, float(seconds)) != seconds:
            raise ValueError(f"align_tolerance gives more than one number of seconds for /{topic}.")
    return dict(sorted(found.items()))


def _named_topic(root: Location, indexes: Sequence[BagIndex], name: str) -> str:
    """Find the topic that `name` means: a topic, with or without its slash, or the key of one of its fields."""
    topics = {topic: topic for index in indexes for topic in index.topics}
    known = {key: about["topic"] for index in indexes for key, about in index.fields.items()} | topics
    if key_of(name) not in known:
        raise unknown_name("topic", name, [f"/{topic}" for topic in sorted(topics)], root)
    return known[key_of(name)]


def _default_topic(root: Location, indexes: Sequence[BagIndex], action: Sequence[str]) -> str:
    """Choose among the topics that most bags have a camera, else joint states, else an even topic, or else refuse."""
    bags, messages, even = Counter[str](), Counter[str](), Counter[str]()
    ranks: dict[str, int] = {}
    for index in indexes:
        for topic, kind in {(about["topic"], about["kind"]) for about in index.timed_fields.values()}:
            is_joints = index.topics[topic]["type"] in JOINT_STATES
            rank = {"image": 4, "text": 0, "numeric": 1 + is_joints}.get(kind, 3)
            ranks[topic] = max(rank if index.topics[topic]["count"] > 1 else -1, ranks.get(topic, -1))
        bags.update(index.topics.keys())
        messages.update({topic: about["count"] for topic, about in index.topics.items()})
        even.update({topic: about["is_even"] for topic, about in index.topics.items()})
    best = max((bags[topic], rank) for topic, rank in ranks.items())
    alike = sorted(topic for topic, rank in ranks.items() if (bags[topic], rank) == best)
    if best[1] != 1 or len(alike) == 1:
        return next(topic for topic in alike if 2 * messages[topic] >= max(messages[other] for other in alike))
    types = {topic: about["type"] for index in indexes for topic, about in index.topics.items()}
    moving = [topic for topic in alike if not words_of(f"{topic} {types[topic]}") & _HOUSEKEEPING] or alike
    commands = {index.fields[key]["topic"] for index in indexes for key in action if key in index.fields}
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


def choose_steps(indexes: Sequence[BagIndex], alignment: Alignment) -> Draft:
    """Build the cache entry of a `Timeline`: each bag's steps, without those at its ends that lack a topic."""
    meta: dict[str, Any] = {"lengths": [], "firsts": [], "left_out": 0, "stale": Counter()}
    episodes = [np.empty(0, np.int64)]
    for index in indexes:
        arrays = index.load()
        times = _every_step(index, arrays, alignment)
        stale: dict[str, np.ndarray] = {}
        first, stop = 0, _steps_before_damage(index, arrays, times) if index.ends_early else len(times)
        for key, about in index.timed_fields.items():
            if "chain" in about:
                continue
            topic = index.topics[about["topic"]]
            is_regular = topic["is_stream"] or (topic["is_even"] and topic["count"] > 3)
            is_needed = is_regular and key in (*alignment.action, *alignment.state)
            for picks in alignment.picks(index, arrays, key, times, 0):
                is_stale = picks.status == STALE
                stale[about["topic"]] = is_stale | stale.get(about["topic"], False)
                # An arm's rare gripper may share its topic, and must not cut the arm's steps.
                if is_needed and 4 * len(fresh := np.flatnonzero(~is_stale)) >= len(times):
                    first, stop = max(first, fresh.item(0)), min(stop, fresh.item(-1) + 1)
                elif topic["count"] > 1 or picks.status[-1] != STALE:  # not a setting that is sent once
                    first, stop = trim_ragged_ends(times, is_stale, first, stop)
                if about.get("video", {}).get("before_key") and not is_stale.all():  # it begins at its first key frame
                    first = max(first, int(is_stale.argmin()))
        if first >= stop:
            first, stop = 0, len(times)
        episodes.append(times[first:stop].copy())
        meta["lengths"].append(stop - first)
        meta["firsts"].append(first)
        meta["left_out"] += len(times) - (stop - first)
        meta["stale"] += Counter({topic: int(is_stale[first:stop].sum()) for topic, is_stale in stale.items()})
    return Draft(meta, {"times": np.concatenate(episodes)})


def _every_step(index: BagIndex, arrays: _Arrays, alignment: Alignment) -> np.ndarray:
    if alignment.fps is None:
        return arrays[f"times {alignment.topic}"]
    topics = [arrays[f"times {about['topic']}"] for about in index.timed_fields.values()]
    begin, end = min(times.item(0) for times in topics), max(times.item(-1) for times in topics)
    return regular_times(begin, end, alignment.fps, index.bag.path)


def _steps_before_damage(index: BagIndex, arrays: _Arrays, times: np.ndarray) -> int:
    """Count the steps up to the first running topic's last message. Later ones might need a message that is lost."""
    lasts = [arrays[f"times {about['topic']}"].item(-1) for about in index.timed_fields.values()]
    end = min(last for last in lasts if max(lasts) - last <= RAGGED_END_SECONDS * 1e9)
    return int(times.searchsorted(end, side="right"))


def _action_and_state(indexes: Sequence[BagIndex]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the keys of the action and of the state, each in order of their names, with grippers last."""
    found = Counter(pair for index in indexes for pair in _candidates(index))

    def keys(role: str) -> tuple[str, ...]:
        bags = {key: count for (own, key), count in found.items() if own == role}
        usual = [key for key, count in bags.items() if 2 * count > max(bags.values())]
        return tuple(sorted(usual, key=lambda key: (bool(words_of(key) & _GRIPPER), key)))

    commands, poses, leaders = keys("command"), keys("pose command"), keys("leader")
    if any(not (words_of(key) & _GRIPPER or "twist" in words_of(key) or "vel" in words_of(key)) for key in commands):
        return commands, keys("state")  # a target pose or a leader arm beside these is what they were computed from
    return (*(poses or leaders), *commands), keys("state")


def is_named_command(name: str) -> bool:
    return bool(words_of(name) & _COMMAND)


def dimensions_of(key: str, about: dict[str, Any]) -> Dimensions | None:
    """Return what the type of a pose, a twist or a list of joints says of its numbers."""
    names, motion = ",".join(about["names"] or ()), "delta" if words_of(key) & _CHANGE else "position"
    if len(about["shape"]) != 1:
        return None
    if about.get("has_joints"):  # whether they are positions, the key says
        return tuple(Dimension(None, "gripper" if words_of(name) & _GRIPPER else "joint") for name in about["names"])
    if re.fullmatch(r"(position|translation)\.x,\1\.y,\1\.z,(\w+)\.x,\2\.y,\2\.z,\2\.w", names):
        return parse_dimensions(f"{motion} xyz, {motion} quat_xyzw")
    if names in ("x,y,z,w", "w,x,y,z"):
        return parse_dimensions(f"{motion} quat_{names.replace(',', '')}")
    if names.startswith("linear.x") and not words_of(key) & {"accel", "acceleration"}:
        return parse_dimensions("velocity xyz, 3 velocity rotation")
    return None


def _stays_in_force(key: str, type_name: str) -> bool:
    """Whether a command is a target, which a controller keeps. What becomes of a velocity is not in the bag."""
    return not (words_of(key) | words_of(type_name)) & (_RATE | _CHANGE)


def _candidates(index: BagIndex) -> Iterator[tuple[str, str]]:
    for topic, about in index.topics.items():
        own, named = {key: field for key, field in index.fields.items() if field["topic"] == topic}, words_of(topic)
        own = {key: field for key, field in own.items() if not field.get("is_extra")}
        is_command = about["type"] == JOINT_TRAJECTORY or is_named_command(f"{topic} {about['type'].split('/')[-1]}")
        if is_command and not named & (_REPORT | _NO_MOTION) and "/_action/" not in topic:
            if len(own.get(f"{topic}/name", {}).get("words", ())) > 1:  # each message is for another joint or group
                continue
            numbers = [key for key, field in own.items() if field["kind"] == "numeric" and len(field["shape"]) < 2]
            floats = [key for key in numbers if np.dtype(own[key]["dtype"]).kind == "f" and "time" not in words_of(key)]
            likely = [key for path in _VALUES if (key := f"{topic}/{path}".rstrip("/")) in numbers]
            for key in likely[:1] or (floats if len(floats) == 1 else []):
                yield "pose command" if own[key]["quaternion"] is not None else "command", key
        elif about["type"] in JOINT_STATES:
            for key in {f"{topic}/position", f"{topic}/joints/position"} & own.keys():
                yield "leader" if named & _LEADER else "state", key
