"""Gather a topic's messages into a series for each of its values, and find when each message happened.

A message has two times, in integer nanoseconds: when the recorder received it, and the stamp in its header.
"""

import math
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from demoreel.dataset.field import picture_kind
from demoreel.errors import DamageError
from demoreel.formats.alignment import DAMAGED, EMPTY, PRESENT, UNMENTIONED
from demoreel.formats.ros import clouds, decoder, poses, video
from demoreel.formats.ros.containers import Channel, Message
from demoreel.formats.ros.decoder import TEXT, Decoder, Leaf, UnreadableError, common_name, decoder_for, full_name
from demoreel.formats.ros.pictures import FrameFormat
from demoreel.formats.ros.protobuf_json import LEAVES, MIXED, JsonDecoder, ProtobufDecoder, as_bytes
from demoreel.media.bitstreams import StreamParser
from demoreel.storage import limits

_NO_STAMP = -1
_LATENCY_SECONDS = (-0.05, 0.5)  # of a topic's quickest message, if its stamps are on the recorder's clock
_ENCODER_SECONDS = 5  # in place of the latter, for an encoder that looks ahead
_STAMP_DISORDER_SECONDS = 0.1  # two publishers may share a topic
_STORED_DISORDER_SECONDS = 0.25  # a recorder's threads store messages a little out of order
_MAX_VALUE_BYTES = 16 << 10
_MAX_LEAVES = 1000
_DECODES_TRIED = 16
IN_JSON = -1  # in place of where bytes start in their message
_DEPTH_UNITS = {"16UC": "mm", "32FC": "m"}  # as REP 118 sets them
_NO_DISTANCE = re.compile(r"(?<![a-z])ir(?![a-z])|infra|thermal|confidence|disparity", re.IGNORECASE)
# Where each type has the names of its joints.
JOINT_STATES = {
    "sensor_msgs/msg/JointState": "name",
    "foxglove.JointStates": "joints/name",
    "foxglove_msgs/msg/JointStates": "joints/name",
}
JOINT_TRAJECTORY = "trajectory_msgs/msg/JointTrajectory"
# By the last part of a type's name, the members that it needs beside `data`.
_PICTURES = {
    "Image": {"height", "width", "encoding", "step"},
    "RawImage": {"height", "width", "encoding", "step"},
    "CompressedImage": {"format"},
    "CompressedVideo": {"format"},
    "FFMPEGPacket": {"encoding"},
}
_CLOUDS = {"PointCloud2": {"point_step"}, "PointCloud": {"point_stride"}}
_PER_JOINT = re.compile(r"(.*/)?((position|effort|acceleration|displacement)s?|velocity|velocities)")
_REPORTS = (
    "rosgraph_msgs/msg/Log",
    "rosgraph_msgs/msg/Clock",
    "rcl_interfaces/msg/Log",
    "rcl_interfaces/msg/ParameterEvent",
    "rosbag2_interfaces/msg/WriteSplitEvent",
    "diagnostic_msgs/msg/DiagnosticArray",
)
_DECODERS: dict[str, Callable[[Channel], ProtobufDecoder | JsonDecoder]] = {
    "protobuf": lru_cache(256)(ProtobufDecoder),
    "json": lru_cache(256)(JsonDecoder),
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
    """Where a frame or a point cloud is. A frame of video has only its `number` and, as its `layout`, its key frame."""

    number: int  # among its topic's messages, as stored
    file: int
    offset: int  # as in `Message`
    row: int
    start: int  # of the pixels in the message, or `IN_JSON`
    size: int
    layout: int


class TopicData(NamedTuple):
    """A topic's messages, run by run of the recorder's clock, and within each run in order of time."""

    times: np.ndarray
    series: dict[str, Series]  # by key
    edges: list[int]  # where each run begins, and then the total
    is_stamped: list[bool]  # for each run, whether the times are the headers' stamps
    arrays: dict[str, np.ndarray]  # the index of a video
    links: dict[tuple[str, str], np.ndarray]  # by parent and child, rows of `poses.TRANSFORM`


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
        self._decoders: dict[Channel, Decoder | ProtobufDecoder | JsonDecoder] = {}
        self._encoding, self._is_read = channel.encoding, True
        self._leaves: dict[str, Leaf] = {}
        self._parts: dict[str, _ValueCollector] = {}
        self._packed: _FrameCollector | _CloudCollector | None = None
        self._links: dict[tuple[str, str], poses.Link] | None = None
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
        if not self._is_read:
            return
        try:
            values = self._decoder(message.channel).decode(message.data)
            self._stamps[number] = values.get(decoder.STAMP, _NO_STAMP)
            if LEAVES in values and not values[LEAVES].items() <= self._leaves.items():
                self._learn(values[LEAVES])
            if self._links is not None:
                for parent, child, stamp, pose in poses.transforms_in(values, _NO_STAMP):
                    self._links[parent, child].add(number, stamp, pose)
            elif self._packed:
                self._packed.add(number, values, file, message)
            if self._parts:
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
        links = {frames: _timed(link, times, edges) for frames, link in (self._links or {}).items()}
        stream = self._packed.stream if isinstance(self._packed, _FrameCollector) else None
        is_late = stream is not None and (stream.is_reordered or self.type.endswith("FFMPEGPacket"))
        order, is_stamped = np.empty(len(times), np.int64), []
        for start, stop in pairwise(edges):
            if (sound := _sound_stamps(times[start:stop], stamps[start:stop], is_late)) is not None:
                times[start:stop] = sound
            is_stamped.append(sound is not None)
            order[start:stop] = start + times[start:stop].argsort(kind="stable")
        found: dict[str, Series] = {}
        try:
            if stream and isinstance(self._packed, _FrameCollector):
                frames = stream.finish(times, edges, self.damaged)
                series, arrays = self._packed.finish_video(stream, frames)
                return TopicData(frames.times, {self.name: series}, frames.edges, is_stamped, arrays, {})
            found = self._packed.finish(len(times), self.unread) if self._packed else {}
        except UnreadableError as reason:
            self.unread[self.name] = str(reason)
        for path in self._parts:
            try:
                if values := self._values(path):
                    found[key_of(self.name, path)] = values
            except UnreadableError as reason:
                self.unread[key_of(self.name, path)] = str(reason)
        for key, (about, stored, states) in found.items():
            states[self.damaged] = DAMAGED
            about = {**about, "is_extra": True} if isinstance(self._packed, _CloudCollector) else about
            found[key] = Series(about, stored[order], states[order])
        if not (found or links or self.unread):
            self.unread[self.name] = "its messages do not decode" if self.damaged else "its messages hold no values"
        return TopicData(times[order], found, edges, is_stamped, {}, links)

    def _values(self, path: str) -> Series | None:
        joints = dict.fromkeys(name for order in self._orders for name in order)
        if (series := self._parts[path].finish(len(self.times), joints)) is None:
            return None
        about, values, states = series
        shape, leaf = about["shape"], self._leaves[path]
        if not about["has_joints"]:  # the message leaves the member out, and an earlier one must not stand in
            states[states == UNMENTIONED] = EMPTY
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
        if self.type in _REPORTS or common_name(self.type) == "foxglove.Log":
            raise UnreadableError("it is the system's own reporting")
        if common_name(self.type) in decoder.TRANSFORMS:
            self._links = defaultdict(poses.Link)
        if channel.encoding not in _DECODERS:
            self._learn(decoder_for(channel).leaves)

    def _learn(self, leaves: dict[str, Leaf]) -> None:
        """Prepare to collect these values. A ROS definition gives all at once, and other messages tell their own."""
        is_first, name = not self._leaves, re.split(r"[./]", self.type)[-1]
        new = {path: leaf for path, leaf in leaves.items() if self._leaves.get(path) != leaf}
        for path, leaf in new.items():
            if leaf.dtype == MIXED or path in self._leaves:
                self._drop(path, "its type changes")
        new = {path: leaf for path, leaf in new.items() if path not in self._leaves}
        self._leaves = leaves = self._leaves | new
        if len(leaves) > _MAX_LEAVES and self._encoding in _DECODERS:
            raise UnreadableError(f"its messages have over {_MAX_LEAVES:,} different members")
        if is_first and name in (packed := _PICTURES | _CLOUDS):
            is_standard = self.type.startswith(("foxglove.", "sensor_msgs/msg/")) and self._encoding == "json"
            has_bytes = leaves.get("data") in (Leaf("B", is_array=True), Leaf(TEXT))
            if (has_bytes and packed[name] <= leaves.keys()) or (is_standard and name in _PICTURES):
                self._packed = _FrameCollector(self.name, name) if name in _PICTURES else _CloudCollector(self.name)
        if self._packed or self._links is not None:  # Foxglove's cloud says where its origin is
            new = {path: leaf for path, leaf in new.items() if path == "pose" and name in _CLOUDS}
        may_be_joints = "Joint" in self.type or self._encoding in _DECODERS
        members = ("name", "names", "joint_names") if may_be_joints else ("joint_names",)
        lists = [path for path, leaf in leaves.items() if leaf.dtype == TEXT and leaf.is_array]
        self._joint_names = min((path for path in lists if path.split("/")[-1] in members), key=len, default=None)
        usual = members if self._encoding in _DECODERS else ()
        if self._joint_names and self._joint_names in (JOINT_STATES.get(self.type, "joint_names"), *usual):
            self._per_joint = _per_joint(leaves, self._joint_names)
        self._parts |= {path: _ValueCollector(leaf) for path, leaf in new.items() if leaf.dtype != MIXED}
        if self._per_joint:
            self._parts.pop(self._joint_names or "", None)

    def _decoder(self, channel: Channel) -> Decoder | ProtobufDecoder | JsonDecoder:
        if (found := self._decoders.get(channel)) is not None:
            return found
        if channel.encoding in _DECODERS:
            self._decoders[channel] = _DECODERS[channel.encoding](channel._replace(topic=""))
            is_alike = (channel.encoding, full_name(channel.type)) == (self._encoding, self.type)
        else:
            own = self._decoders[channel] = decoder_for(channel)
            is_alike = own.leaves == self._leaves
        if not is_alike:
            raise UnreadableError("its messages are of differing types")
        return self._decoders[channel]

    def _add_values(self, number: int, values: dict[str, Any]) -> None:
        names = values.get(self._joint_names) if self._joint_names else ()
        joints = tuple(map(str, names)) if isinstance(names, list) else ()
        if joints:
            if joints not in self._orders:
                self._orders[joints] = hash(frozenset(joints))
            self._publishers[number] = self._orders[joints]
        add = _ValueCollector.add_partial if LEAVES in values else _ValueCollector.add
        for path, part in list(self._parts.items()):
            try:
                add(part, number, values.get(path), joints if path in self._per_joint else ())
            except UnreadableError as reason:
                self._drop(path, str(reason))

    def _drop(self, path: str, reason: str) -> None:
        if not self._packed and self._links is None:
            self.unread.setdefault(key_of(self.name, path), reason)
        self._parts.pop(path, None)

    def _give_up(self, reason: UnreadableError) -> None:
        self.unread, self._is_read = {self.name: str(reason)}, False
        self._parts, self._packed, self._links = {}, None, None


def _timed(link: poses.Link, received: np.ndarray, edges: list[int]) -> np.ndarray:
    """Return a link's transforms as rows of `poses.TRANSFORM`. `received` and `edges` are of the topic's messages."""
    rows, stamps = np.empty(len(link.messages), poses.TRANSFORM), np.array(link.stamps)
    rows["time"], rows["pose"] = received[link.messages], np.reshape(link.poses, (len(rows), -1))
    for run, (start, stop) in enumerate(pairwise(np.searchsorted(link.messages, edges))):
        rows["run"][start:stop] = run
        if (sound := _sound_stamps(rows["time"][start:stop], stamps[start:stop])) is not None:
            rows["time"][start:stop] = sound
    return rows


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
        except (OverflowError, TypeError, ValueError):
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

    def add_partial(self, number: int, value: Any, joints: tuple[str, ...]) -> None:
        """Like `add`, for a value that may be None or hold None, where its message leaves something out."""
        if value is None or (isinstance(value, list) and all(item is None for item in value)):
            value = []
        elif joints and isinstance(value, list) and len(value) == len(set(joints)) == len(joints) and None in value:
            self.add(number, [], tuple(name for name, item in zip(joints, value, strict=True) if item is None))
            joints = tuple(name for name, item in zip(joints, value, strict=True) if item is not None)
            value = [item for item in value if item is not None]
        elif self._dtype.kind != "f" and _holds_none(value):  # in floats, it becomes NaN
            value = []
        self.add(number, value, joints)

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


def _holds_none(value: Any) -> bool:
    return any(map(_holds_none, value)) if isinstance(value, list) else value is None


def _locate(number: int, values: dict[str, Any], file: int, message: Message) -> tuple[memoryview, Place]:
    """Return the bytes of a message's `data`, and their place. Raises ValueError if it has none."""
    data = as_bytes(values.get("data"))
    start, size = (
        (values[decoder.DATA_START], len(data)) if decoder.DATA_START in values else (IN_JSON, len(message.data))
    )
    return data, Place(number, file, message.offset, message.row, start, size, 0)


def _series_of(places: array, count: int, about: dict[str, Any], otherwise: int) -> Series:
    """Make a series of `count` messages from the places of some. The others have the state `otherwise`."""
    found = np.frombuffer(places, np.int64).reshape(-1, len(Place._fields))
    values, states = np.zeros((count, found.shape[1]), np.int64), np.full((count, 1), otherwise, np.uint8)
    values[found[:, 0]], states[found[:, 0]] = found, PRESENT
    return Series(about, values, states)


class _CloudCollector:
    """Notes where each point cloud is, and how its points are packed."""

    def __init__(self, topic: str) -> None:
        self._topic, self._most_points = topic, 0
        self._places: dict[str, array] = {}
        self._layouts: dict[str, dict[clouds.Part | None, int]] = {}

    def add(self, number: int, values: dict[str, Any], file: int, message: Message) -> None:
        data, place = _locate(number, {"data": "", **values}, file, message)
        parts, count = clouds.parts_of(values, len(data))
        self._most_points = max(self._most_points, count)
        for name, part in parts.items() if count else ():
            layouts = self._layouts.setdefault(name, {})
            layout = layouts.setdefault(part, len(layouts))
            self._places.setdefault(name, array("q")).extend(place._replace(layout=layout))

    def finish(self, count: int, unread: dict[str, str]) -> dict[str, Series]:
        found = {}
        for name, layouts in self._layouts.items():
            key, parts = key_of(self._topic, name), [part for part in layouts if part]
            looks = {(part.layout.read_as.str, len(part.layout.offsets), part.names) for part in parts}
            if len(looks) != 1 or None in layouts:
                unread[key] = "its type changes, or no float holds it"
                continue
            ((dtype, width, names),) = looks
            about: dict[str, Any] = {
                "shape": [self._most_points, *[width] * (width > 1)],
                "dtype": dtype,
                "kind": "numeric",
            }
            about |= {"names": None, "columns": names, "layouts": [part.layout for part in parts], "is_cloud": True}
            about["unit"] = "m" if name == "points" and np.dtype(parts[0].layout.dtype).kind == "f" else None
            found[key] = _series_of(self._places[name], count, about, EMPTY)
        return found


class _FrameCollector:
    """Notes where each frame is. One of each format is decoded, to learn what the field looks like."""

    def __init__(self, topic: str, type_name: str) -> None:
        self._topic, self._type_name = topic, type_name
        self._places = array("q")
        self._layouts: dict[FrameFormat, int] = {}
        self._counts: Counter[FrameFormat] = Counter()
        self._looks: dict[FrameFormat, tuple[tuple[int, ...], np.dtype]] = {}
        self._scales: set[float] = set()
        self._parser: Callable[[], StreamParser] | None = None
        self.stream: video.Stream | None = None  # if the messages are video

    def add(self, number: int, values: dict[str, Any], file: int, message: Message) -> None:
        """Raises ValueError if the message does not hold a frame."""
        data, place = _locate(number, values, file, message)
        is_raw = "step" in _PICTURES[self._type_name]
        if not isinstance(encoding := values.get("encoding" if is_raw or "format" not in values else "format"), str):
            raise ValueError("it names no format")
        if not is_raw and ((parser := video.parser_for(encoding)) or self.stream):
            if not self._places and parser:
                self._parser, self.stream = parser, video.Stream(parser())
            if data and (parser != self._parser or not self.stream):
                raise ValueError(f"its format, {encoding[:60]!r}, is not that of the first")
            if self.stream:
                self.stream.add(number, message.sequence, data)
                self._places.extend(place)
            return
        layout = FrameFormat(encoding)
        if is_raw:
            height, width, step = [clouds.whole_number(values, key) for key in ("height", "width", "step")]
            layout = FrameFormat(encoding, height, width, step, bool(values.get("is_bigendian")))
        layout.require_size(len(data) if layout.height or not is_raw else 0)
        self._counts[layout] += 1
        if scale := values.get(decoder.DEPTH_SCALE):
            self._scales.add(scale)
        if layout not in self._looks and self._counts[layout] <= _DECODES_TRIED:
            with suppress(DamageError):
                frame = layout.decode(data, self._topic)
                self._looks[layout] = frame.shape, frame.dtype
        self._places.extend((*place[:-1], self._layouts.setdefault(layout, len(self._layouts))))

    def finish(self, count: int, unread: dict[str, str]) -> dict[str, Series]:
        if not self._counts:
            return {}
        if not self._looks:
            raise UnreadableError(
                f"its frames, of the format {next(iter(self._counts)).encoding[:60]!r}, do not decode"
            )
        usual = max(self._looks, key=self._counts.__getitem__)
        shape, dtype = self._looks[usual]
        kind, unit = self._kind_and_unit(usual, shape[2])
        about = {"shape": shape, "dtype": dtype.str, "kind": kind, "names": None, "layouts": list(self._layouts)}
        # OpenCV's types name no colours. cv_bridge gives them to a frame that it passes through, which is BGR.
        about |= {"unit": unit, "channel_order": "bgr" if usual.encoding in ("8UC3", "8UC4") else "rgb"}
        return {self._topic: _series_of(self._places, count, about, UNMENTIONED)}

    def finish_video(self, stream: video.Stream, frames: video.Frames) -> tuple[Series, dict[str, np.ndarray]]:
        """Return a series with a row for each frame, and the arrays of the stream's index."""
        kind, _ = self._kind_and_unit(FrameFormat(""), 3)
        about: dict[str, Any] = {"shape": (*stream.about["size"], 3), "dtype": "|u1", "kind": kind, "names": None}
        about |= {"layouts": [], "unit": None, "channel_order": "rgb", "video": stream.about}
        places = np.zeros((len(frames.times), len(Place._fields)), np.int64)
        places[:, 0], places[:, -1] = frames.numbers, frames.keys
        states = np.where(frames.keys < 0, DAMAGED, PRESENT).astype(np.uint8)[:, None]
        pieces = np.frombuffer(self._places, np.int64).reshape(-1, len(Place._fields))
        return Series(about, places, states), {**stream.arrays, "places": pieces}

    def _kind_and_unit(self, layout: FrameFormat, channels: int) -> tuple[str, str | None]:
        kind, unit = picture_kind(self._topic), _DEPTH_UNITS.get(layout.encoding[:4].upper())
        if channels > 1:
            return "image" if kind == "depth" else kind, None  # depth that is coloured for people to look at
        if self._scales:
            return "depth", "mm" if np.allclose(list(self._scales), 0.001) else None
        is_foxglove = self._type_name == "RawImage"  # where these types are plain brightness, too
        if kind == "segmentation" or not unit or (is_foxglove and kind != "depth"):
            return kind, None
        return "depth", None if _NO_DISTANCE.search(self._topic) else unit


def _sound_stamps(received: np.ndarray, stamps: np.ndarray, is_late: bool = False) -> np.ndarray | None:
    """The stamps of one topic, if they tell better than `received` when its messages were made.

    They do if they are on the recorder's clock, keep its pace, and neither go back nor stand still. A damaged message
    has `_NO_STAMP`, and is given the topic's usual latency. With `is_late`, the messages come from a video
    encoder, which holds frames back and may send them in another order.
    """
    known = stamps != _NO_STAMP
    order = received[known].argsort(kind="stable")
    made, seen = stamps[known][order], received[known][order]
    if not made.any():
        return None
    made = np.sort(made) if is_late else made
    latency = (seen - made) / 1e9
    shares_clock = _LATENCY_SECONDS[0] <= latency.min() <= (_ENCODER_SECONDS if is_late else _LATENCY_SECONDS[1])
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
