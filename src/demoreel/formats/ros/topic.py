"""Gather a topic's messages into a series for each of its values."""

import re
from array import array
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from demoreel.formats.ros.clocks import NO_STAMP, Stored, sound_stamps
from demoreel.formats.ros.decoder import STAMP, TEXT, Decoder, Leaf, decoder_for
from demoreel.formats.ros.definitions import UnreadableError, full_name
from demoreel.formats.ros.records import Channel, Message
from demoreel.formats.ros.series import DAMAGED, Frames, Series, Values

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


def key_of(topic: str, path: str = "") -> str:
    return f"{topic}/{path}".strip("/")


def _per_joint(leaves: dict[str, Leaf], names: str) -> set[str]:
    """The arrays whose values are matched to the joints by name.

    None if a value beside them may be by joint too, as gains are: it would stay behind in the message's order.
    """
    arrays = {path for path, leaf in leaves.items() if leaf.is_array and path != names}
    known = {path for path in arrays if _PER_JOINT.fullmatch(path) and leaves[path].dtype != TEXT}
    known -= {path for path in known if leaves[path].names}
    # A controller's state has a second set of joints, with names of its own.
    return known if all(path.startswith("multi_dof_") for path in arrays - known) else set()


class Gathered(NamedTuple):
    """A topic's messages, run by run of the recorder's clock, and within each run in order of time."""

    times: np.ndarray
    series: dict[str, Series]  # by key
    edges: list[int]  # where each run begins, and then the total
    is_stamped: list[bool]  # for each run, whether the times are the headers' stamps


class Topic:
    def __init__(self, channel: Channel) -> None:
        self.name, self.type = key_of(channel.topic), full_name(channel.type)
        self.times = array("q")  # of receipt
        self._numbers, self._stamps, self._publishers = array("q"), array("q"), array("q")
        self.unread: dict[str, str] = {}  # by key
        self.damaged: list[int] = []
        self.first_damage = ""
        self._decoders: dict[Channel, Decoder] = {}
        self._leaves: dict[str, Leaf] = {}
        self._parts: dict[str, Values] = {}
        self._frames: Frames | None = None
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
        self._stamps.append(NO_STAMP)
        self._publishers.append(0)
        if not (self._parts or self._frames):
            return
        try:
            values = self._decoder(message.channel).decode(message.data)
            self._stamps[number] = values.get(STAMP, NO_STAMP)
            if self._frames:
                self._frames.add(number, values, file, message)
            else:
                self._add_values(number, values)
        except UnreadableError as reason:
            self._give_up(reason)
        except ValueError as error:
            self.damaged.append(number)
            self.first_damage = self.first_damage or str(error)

    def stored(self) -> list[Stored]:
        """For each publisher, as far as the joints that it names tell: a script may write one after the other."""
        numbers, times, publishers = (np.array(part) for part in (self._numbers, self.times, self._publishers))
        return [Stored(numbers[publishers == one], times[publishers == one]) for one in np.unique(publishers)]

    def finish(self, resets: Sequence[int]) -> Gathered:
        """`resets` are the numbers in the bag of the messages that begin a new run."""
        times, stamps = np.array(self.times, np.int64), np.frombuffer(self._stamps, np.int64)
        edges = [0, *np.searchsorted(self._numbers, resets).tolist(), len(times)]
        order, is_stamped = np.empty(len(times), np.int64), []
        for start, stop in pairwise(edges):
            if (sound := sound_stamps(times[start:stop], stamps[start:stop])) is not None:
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
        return Gathered(times[order], found, edges, is_stamped)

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
            self._frames = Frames(self.name)
            return
        members = ("name", "names", "joint_names") if "Joint" in self.type else ("joint_names",)
        lists = [path for path, leaf in leaves.items() if leaf.dtype == TEXT and leaf.is_array]
        self._joint_names = min((path for path in lists if path.split("/")[-1] in members), key=len, default=None)
        if self._joint_names == ("name" if self.type == JOINT_STATE else "joint_names"):
            self._per_joint = _per_joint(leaves, self._joint_names)
        hidden = self._joint_names if self._per_joint else None
        self._parts = {path: Values(leaf) for path, leaf in leaves.items() if path != hidden}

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
