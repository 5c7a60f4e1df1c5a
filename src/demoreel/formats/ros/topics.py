"""Gather a topic's messages into a series for each of its values, and find when each message happened.

A message has two times, in integer nanoseconds: when the recorder received it, and the stamp in its header.
"""

import math
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from demoreel.dataset.field import picture_kind
from demoreel.errors import DamageError
from demoreel.formats.alignment import DAMAGED, EMPTY, PRESENT, UNMENTIONED
from demoreel.formats.ros import decoder
from demoreel.formats.ros.containers import Channel, Message
from demoreel.formats.ros.decoder import TEXT, Decoder, Leaf, UnreadableError, decoder_for, full_name
from demoreel.formats.ros.pictures import FrameFormat
from demoreel.storage import limits

_NO_STAMP = -1
_LATENCY_SECONDS = (-0.05, 0.5)  # of a topic's quickest message, if its stamps are on the recorder's clock
_STAMP_DISORDER_SECONDS = 0.1  # two publishers may share a topic
_STORED_DISORDER_SECONDS = 0.25  # a recorder's threads store messages a little out of order
_MAX_VALUE_BYTES = 16 << 10
_DECODES_TRIED = 16
_DEPTH_UNITS = {"16UC": "mm", "32FC": "m"}  # as REP 118 sets them
_NO_DISTANCE = re.compile(r"(?<![a-z])ir(?![a-z])|infra|thermal|confidence|disparity", re.IGNORECASE)
JOINT_STATE = "sensor_msgs/msg/JointState"
JOINT_TRAJECTORY = "trajectory_msgs/msg/JointTrajectory"
_PICTURES = {
    "sensor_msgs/msg/Image": {"height": "I", "width": "I", "encoding": TEXT, "is_bigendian": "B", "step": "I"},
    "sensor_msgs/msg/CompressedImage": {"format": TEXT},
}
_PER_JOINT = re.compile(r"(.*/)?((position|effort|acceleration|displacement)s?|velocity|velocities)")
_REPORTS = (
    "rosgraph_msgs/msg/Log",
    "rosgraph_msgs/msg/Clock",
    "rcl_interfaces/msg/Log",
    "rcl_interfaces/msg/ParameterEvent",
    "rosbag2_interfaces/msg/WriteSplitEvent",
    "diagnostic_msgs/msg/DiagnosticArray",
)
_NOT_READ = {
    **dict.fromkeys(_REPORTS, "it is the system's own reporting"),
    **dict.fromkeys(("tf2_msgs/msg/TFMessage", "tf/msg/tfMessage"), "its messages are about differing frames"),
    "sensor_msgs/msg/PointCloud2": "it holds packed point clouds",
}


class Arrivals(NamedTuple):
    """The messages of one topic in the order of the bag: their numbers in it, and when they were received."""

    numbers: np.ndarray
    received: np.ndarray


class Series(NamedTuple):
    """One value of a topic over all its messages."""

    about: dict[str, Any]  # for JSON: the field's shape, dtype, kind and names, and what else its reading needs
    values: np.ndarray  # a row for each message. Text is positions in `about["words"]`, and a frame is a `Place`
    states: np.ndarray  # [messages, joints], or [messages, 1]


class Place(NamedTuple):
    """Where a frame is."""

    number: int  # among its topic's messages, as stored
    file: int
    offset: int  # as in `Message`
    row: int
    start: int  # of the pixels in the message
    size: int
    layout: int


class TopicData(NamedTuple):
    """A topic's messages, run by run of the recorder's clock, and within each run in order of time."""

    times: np.ndarray
    series: dict[str, Series]  # by key
    edges: list[int]  # where each run begins, and then the total
    is_stamped: list[bool]  # for each run, whether the times are the headers' stamps


def key_of(topic: str, path: str = "") -> str:
    return f"{topic}/{path}".strip("/")


class Topic:
    """Collects the messages of one topic as a bag is read."""

    def __init__(self, channel: Channel) -> None:
        self.name, self.type = key_of(channel.topic), full_name(channel.type)
        self.times = array("q")  # of receipt
        self._numbers, self._stamps, self._publishers = array("q"), array("q"), array("q")
        self.unread: dict[str, str] = {}  # by key
        self.damaged: list[int] = []
        self.first_damage = ""
        self._decoders: dict[Channel, Decoder] = {}
        self._leaves: dict[str, Leaf] = {}
        self._parts: dict[str, _ValueCollector] = {}
        self._frames: _FrameCollector | None = None
        self._joint_names: str | None = None  # the member that holds them
        self._per_joint: set[str] = set()
        self._orders: dict[tuple[str, ...], int] = {}  # each list of joints as it first came, and its publisher
        try:
            self._prepare(channel)
        except UnreadableError as reason:
            self._give_up(reason)

    def add(self, number_in_bag: int, file: int, message: Message) -> None:
        number = len(self.times)
        self.times.append(message.time)
        self._numbers.append(number_in_bag)
        self._stamps.append(_NO_STAMP)
        self._publishers.append(0)
        if not (self._parts or self._frames):
            return
        try:
            values = self._decoder(message.channel).decode(message.data)
            self._stamps[number] = values.get(decoder.STAMP, _NO_STAMP)
            if self._frames:
                self._frames.add(number, values, file, message)
            else:
                self._add_values(number, values)
        except UnreadableError as reason:
            self._give_up(reason)
        except ValueError as error:
            self.damaged.append(number)
            self.first_damage = self.first_damage or str(error)

    def stored(self) -> list[Arrivals]:
        """Split the arrivals by publisher, as far as the joints tell: a script may write one after the other."""
        numbers, times, publishers = (np.array(part) for part in (self._numbers, self.times, self._publishers))
        return [Arrivals(numbers[publishers == one], times[publishers == one]) for one in np.unique(publishers)]

    def finish(self, resets: Sequence[int]) -> TopicData:
        """Put the messages in order. `resets` are the numbers in the bag of those that begin a new run."""
        times, stamps = np.array(self.times, np.int64), np.frombuffer(self._stamps, np.int64)
        edges = [0, *np.searchsorted(self._numbers, resets).tolist(), len(times)]
        order, is_stamped = np.empty(len(times), np.int64), []
        for start, stop in pairwise(edges):
            if (sound := _sound_stamps(times[start:stop], stamps[start:stop])) is not None:
                times[start:stop] = sound
            is_stamped.append(sound is not None)
            order[start:stop] = start + times[start:stop].argsort(kind="stable")
        found = {}
        for path in [""] if self._frames else self._parts:
            try:
                if series := self._frames.finish(len(times)) if self._frames else self._values(path):
                    series.states[self.damaged] = DAMAGED
                    found[key_of(self.name, path)] = Series(series.about, series.values[order], series.states[order])
            except UnreadableError as reason:
                self.unread[key_of(self.name, path)] = str(reason)
        if not (found or self.unread):
            self.unread[self.name] = "its messages do not decode" if self.damaged else "its messages hold no values"
        return TopicData(times[order], found, edges, is_stamped)

    def _values(self, path: str) -> Series | None:
        joints = dict.fromkeys(name for order in self._orders for name in order)
        if (series := self._parts[path].finish(len(self.times), joints)) is None:
            return None
        about, values, states = series
        shape, leaf = about["shape"], self._leaves[path]
        if path not in self._per_joint and leaf.is_array and shape[-1] in map(len, self._orders) and not leaf.names:
            if len(self._orders) > 1:
                raise UnreadableError(
                    "its messages name their joints in differing orders, which it may or may not follow"
                )
            about["beside"] = list(joints)
        if self.type == JOINT_TRAJECTORY and path.startswith("points/") and shape[0] == 1:
            return Series({**about, "shape": shape[1:]}, values[:, 0], states)
        return series

    def _prepare(self, channel: Channel) -> None:
        if self.type in _NOT_READ:
            raise UnreadableError(_NOT_READ[self.type])
        self._leaves = leaves = decoder_for(channel).leaves
        dtypes = {path: leaf.dtype for path, leaf in leaves.items()}
        if self.type in _PICTURES and dtypes == {**_PICTURES[self.type], "data": "B"}:
            self._frames = _FrameCollector(self.name)
            return
        members = ("name", "names", "joint_names") if "Joint" in self.type else ("joint_names",)
        lists = [path for path, leaf in leaves.items() if leaf.dtype == TEXT and leaf.is_array]
        self._joint_names = min((path for path in lists if path.split("/")[-1] in members), key=len, default=None)
        if self._joint_names == ("name" if self.type == JOINT_STATE else "joint_names"):
            self._per_joint = _per_joint(leaves, self._joint_names)
        hidden = self._joint_names if self._per_joint else None
        self._parts = {path: _ValueCollector(leaf) for path, leaf in leaves.items() if path != hidden}

    def _decoder(self, channel: Channel) -> Decoder:
        if channel not in self._decoders:
            self._decoders[channel] = decoder_for(channel)
            if self._decoders[channel].leaves != self._leaves:
                raise UnreadableError("its messages are of differing types")
        return self._decoders[channel]

    def _add_values(self, number: int, values: dict[str, Any]) -> None:
        names = values[self._joint_names] if self._joint_names else ()
        joints = tuple(map(str, names)) if isinstance(names, list) else ()
        if joints:
            if joints not in self._orders:
                self._orders[joints] = hash(frozenset(joints))
            self._publishers[number] = self._orders[joints]
        for path, part in list(self._parts.items()):
            try:
                part.add(number, values[path], joints if path in self._per_joint else ())
            except UnreadableError as reason:
                self.unread[key_of(self.name, path)] = str(reason)
                del self._parts[path]

    def _give_up(self, reason: UnreadableError) -> None:
        self.unread, self._parts, self._frames = {self.name: str(reason)}, {}, None


def _per_joint(leaves: dict[str, Leaf], names: str) -> set[str]:
    """The arrays whose values are matched to the joints by name.

    None if a value beside them may be by joint too, as gains are: it would stay behind in the message's order.
    """
    arrays = {path for path, leaf in leaves.items() if leaf.is_array and path != names}
    known = {path for path in arrays if _PER_JOINT.fullmatch(path) and leaves[path].dtype != TEXT}
    known -= {path for path in known if leaves[path].names}
    # A controller's state has a second set of joints, with names of its own.
    return known if all(path.startswith("multi_dof_") for path in arrays - known) else set()


class _Group:
    """The messages that name the same joints in the same order."""

    def __init__(self) -> None:
        self.numbers, self.empty, self.data = array("q"), array("q"), bytearray()


class _ValueCollector:
    """Collects numbers or text. Where messages name their joints, they are matched by name along the last axis."""

    def __init__(self, leaf: Leaf) -> None:
        self._leaf = leaf
        self._dtype = np.dtype(np.int32 if leaf.dtype == TEXT else leaf.dtype)
        self._groups: dict[tuple[str, ...], _Group] = {}
        self._words: dict[str, int] = {}
        self._shape: tuple[int, ...] | None = None  # without the axis of joints
        self._has_misfits = False

    def add(self, number: int, value: Any, joints: tuple[str, ...] = ()) -> None:
        try:
            values = np.asarray(self._coded(value) if self._leaf.dtype == TEXT else value, self._dtype)
        except ValueError:
            raise UnreadableError("its parts differ in length") from None
        if values.nbytes > _MAX_VALUE_BYTES:
            raise UnreadableError(f"it is larger than the limit of {_MAX_VALUE_BYTES:,} bytes in a message")
        if (group := self._groups.get(joints)) is None:
            group = self._groups[joints] = _Group()
        if not values.size or (joints and values.shape[-1:] != (len(set(joints)),)) or len(set(joints)) < len(joints):
            self._has_misfits |= bool(values.size)
            group.empty.append(number)
            return
        shape = values.shape[:-1] if joints else values.shape
        if self._shape not in (None, shape):
            raise UnreadableError("its length changes between messages")
        self._shape = shape
        group.numbers.append(number)
        group.data += values.tobytes()

    def finish(self, count: int, order: Iterable[str]) -> Series | None:
        """Return the series, or None if every message leaves it empty. `order` has all the joints of the topic."""
        if self._shape is None:
            if self._has_misfits:
                raise UnreadableError("no message has one value for each of its joints")
            return None
        filled = {joints: group for joints, group in self._groups.items() if group.numbers}
        names = list(filter({name for joints in filled for name in joints}.__contains__, order))
        if names and () in filled:
            raise UnreadableError("only some messages name their joints")
        positions, width = {name: position for position, name in enumerate(names)}, len(names) or 1
        if count * width * math.prod(self._shape) * self._dtype.itemsize > 4 * limits.MAX_STEP_BYTES:
            raise UnreadableError(f"it is larger than the limit of {4 * limits.MAX_STEP_BYTES:,} bytes in a bag")
        values = np.zeros((count, math.prod(self._shape), width), self._dtype)
        states = np.full((count, width), UNMENTIONED, np.uint8)
        for joints, group in self._groups.items():
            columns = [positions[name] for name in joints if name in positions] if names else [0]
            states[np.ix_(group.empty, columns)] = EMPTY
            if group.numbers:
                states[np.ix_(group.numbers, columns)] = PRESENT
                stored = np.frombuffer(group.data, self._dtype).reshape(len(group.numbers), -1, len(columns))
                values[np.ix_(group.numbers, range(values.shape[1]), columns)] = stored
        shape = (*self._shape, width) if names else self._shape
        about = {
            "shape": shape,
            "dtype": np.dtype(self._leaf.dtype).str,
            "kind": "text" if self._leaf.dtype == TEXT else "numeric",
            "names": names or self._leaf.names,
            "has_joints": bool(names),
            "quaternion": self._leaf.quaternion,
            "words": list(self._words),
        }
        return Series(about, values.reshape(count, *shape), states)

    def _coded(self, text: Any) -> Any:
        return self._words.setdefault(text, len(self._words)) if isinstance(text, str) else list(map(self._coded, text))


class _FrameCollector:
    """Notes where each frame is. One of each format is decoded, to learn what the field looks like."""

    def __init__(self, topic: str) -> None:
        self._topic = topic
        self._places = array("q")
        self._layouts: dict[FrameFormat, int] = {}
        self._counts: Counter[FrameFormat] = Counter()
        self._looks: dict[FrameFormat, tuple[tuple[int, ...], np.dtype]] = {}
        self._scales: set[float] = set()

    def add(self, number: int, values: dict[str, Any], file: int, message: Message) -> None:
        """Raises ValueError if the message does not hold a frame."""
        if "format" in values:
            layout = FrameFormat(values["format"])
        else:
            layout = FrameFormat(*(values[key] for key in ("encoding", "height", "width", "step", "is_bigendian")))
        start, size = values[decoder.DATA_START], len(values["data"])
        layout.require_size(size if layout.height or "format" in values else 0)
        self._counts[layout] += 1
        if scale := values.get(decoder.DEPTH_SCALE):
            self._scales.add(scale)
        if layout not in self._looks and self._counts[layout] <= _DECODES_TRIED:
            with suppress(DamageError):
                frame = layout.decode(message.data[start : start + size], self._topic)
                self._looks[layout] = frame.shape, frame.dtype
        kind = self._layouts.setdefault(layout, len(self._layouts))
        self._places.extend(Place(number, file, message.offset, message.row, start, size, kind))

    def finish(self, count: int) -> Series | None:
        if not self._counts:
            return None
        if not self._looks:
            raise UnreadableError(
                f"its frames, of the format {next(iter(self._counts)).encoding[:60]!r}, do not decode"
            )
        usual = max(self._looks, key=self._counts.__getitem__)
        shape, dtype = self._looks[usual]
        kind, unit = self._kind_and_unit(usual, shape[2])
        found = np.frombuffer(self._places, np.int64).reshape(-1, len(Place._fields))
        places, states = np.zeros((count, found.shape[1]), np.int64), np.full((count, 1), UNMENTIONED, np.uint8)
        places[found[:, 0]], states[found[:, 0]] = found, PRESENT
        about = {"shape": shape, "dtype": dtype.str, "kind": kind, "names": None, "layouts": list(self._layouts)}
        # OpenCV's types name no colours. cv_bridge gives them to a frame that it passes through, which is BGR.
        about |= {"unit": unit, "channel_order": "bgr" if usual.encoding in ("8UC3", "8UC4") else "rgb"}
        return Series(about, places, states)

    def _kind_and_unit(self, layout: FrameFormat, channels: int) -> tuple[str, str | None]:
        kind, unit = picture_kind(self._topic), _DEPTH_UNITS.get(layout.encoding[:4].upper())
        if channels > 1:
            return "image" if kind == "depth" else kind, None  # depth that is coloured for people to look at
        if self._scales:
            return "depth", "mm" if np.allclose(list(self._scales), 0.001) else None
        if kind == "segmentation" or not unit:
            return kind, None
        return "depth", None if _NO_DISTANCE.search(self._topic) else unit


def _sound_stamps(received: np.ndarray, stamps: np.ndarray) -> np.ndarray | None:
    """The stamps of one topic, if they tell better than `received` when its messages were made.

    They do if they are on the recorder's clock, keep its pace, and neither go back nor stand still. A damaged message
    has `_NO_STAMP`, and is given the topic's usual latency.
    """
    known = stamps != _NO_STAMP
    order = received[known].argsort(kind="stable")
    made, seen = stamps[known][order], received[known][order]
    if not made.any():
        return None
    latency = (seen - made) / 1e9
    shares_clock = _LATENCY_SECONDS[0] <= latency.min() <= _LATENCY_SECONDS[1]
    keeps_pace = abs(latency[-1] - latency[0]) <= 1 + 0.1 * (seen[-1] - seen[0]) / 1e9
    goes_back = (np.maximum.accumulate(made) - made).max() > _STAMP_DISORDER_SECONDS * 1e9
    _, firsts, same = np.unique(made, return_index=True, return_inverse=True)
    stands_still = (seen - seen[firsts][same]).max() > _STAMP_DISORDER_SECONDS * 1e9 or 2 * len(firsts) < len(made)
    if not (shares_clock and keeps_pace) or goes_back or stands_still:
        return None
    return np.where(known, stamps, received - int(np.median(seen - made)))


def clock_resets(topics: Sequence[Arrivals]) -> tuple[list[int] | None, float]:
    """The numbers of the messages that begin a new run of the recorder's clock, and its largest step back in seconds.

    A reset shows in most topics. The numbers are None if it shows in each at another place, so that the runs cannot be
    told apart.
    """
    streams = [topic for topic in topics if len(topic.numbers) > 2]
    least = _STORED_DISORDER_SECONDS if len(streams) > 1 else 1  # one topic alone has no witness
    drops = [(topic, found) for topic in streams if len(found := _drops(topic.received, least))]
    if 2 * len(drops) <= len(streams):
        return [], 0
    seconds = max((topic.received[found - 1] - topic.received[found]).max() for topic, found in drops) / 1e9
    received = np.concatenate([topic.received for topic in topics])
    numbers = np.concatenate([topic.numbers for topic in topics])
    order = numbers.argsort()
    candidates = numbers[order][1:][np.diff(received[order]) < -least * 1e9]
    witnesses = np.sum([np.isin(topic.numbers.searchsorted(candidates), found) for topic, found in drops], axis=0)
    starts = candidates[2 * witnesses > len(drops)]
    explains_all = all(np.isin(found, topic.numbers.searchsorted(starts)).all() for topic, found in drops)
    return starts.tolist() if explains_all else None, float(seconds)


def _drops(times: np.ndarray, seconds: float) -> np.ndarray:
    """Find where the times go back and stay back, unless parts of one run are merely stored out of order."""
    found = np.flatnonzero((times[1:-1] < times[:-2] - int(seconds * 1e9)) & (times[2:] < times[:-2])) + 1
    parts = sorted((part.min(), part.max()) for part in np.split(times, found))
    longest = max(1e9, np.diff(times).max())
    return found[:0] if all(0 < later[0] - earlier[1] <= longest for earlier, later in pairwise(parts)) else found
