"""Gather a topic's messages into a series for each of its values."""

import re
from array import array
from typing import Any

import numpy as np

from demoreel.formats.ros.decoder import TEXT, Decoder, Leaf, decoder_for
from demoreel.formats.ros.definitions import UnreadableError, full_name
from demoreel.formats.ros.records import Channel, Message
from demoreel.formats.ros.series import DAMAGED, Frames, Series, Values

JOINT_STATE = "sensor_msgs/msg/JointState"
_PICTURES = {
    "sensor_msgs/msg/Image": {"height": "I", "width": "I", "encoding": TEXT, "is_bigendian": "B", "step": "I"},
    "sensor_msgs/msg/CompressedImage": {"format": TEXT},
}
_PER_JOINT = re.compile(r"(.*/)?((position|effort|acceleration|displacement)s?|velocity|velocities)")
_DISORDER_SECONDS = 1  # a recorder's threads store messages a little out of order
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
    """The arrays to put in the order of the joints' names.

    None if a value beside them may be by joint too, as gains are: it would stay behind in the message's order.
    """
    arrays = {path for path, leaf in leaves.items() if leaf.is_array and path != names}
    known = {path for path in arrays if _PER_JOINT.fullmatch(path) and leaves[path].dtype != TEXT}
    known -= {path for path in known if leaves[path].names}
    # A controller's state has a second set of joints, with names of its own.
    return known if all(path.startswith("multi_dof_") for path in arrays - known) else set()


class Topic:
    def __init__(self, channel: Channel) -> None:
        self.name, self.type = key_of(channel.topic), full_name(channel.type)
        self.times = array("q")
        self.unread: dict[str, str] = {}  # by key
        self.damaged: list[int] = []
        self.first_damage = ""
        self._decoders: dict[Channel, Decoder] = {}
        self._leaves: dict[str, Leaf] = {}
        self._parts: dict[str, Values] = {}
        self._frames: Frames | None = None
        self._joint_names: str | None = None  # the member that holds them
        self._per_joint: set[str] = set()
        try:
            self._prepare(channel)
        except UnreadableError as reason:
            self._give_up(reason)

    def add(self, file: int, message: Message) -> None:
        number = len(self.times)
        self.times.append(message.time)
        if not (self._parts or self._frames):
            return
        try:
            values = self._decoder(message.channel).decode(message.data)
            if self._frames:
                self._frames.add(number, values, file, message)
            else:
                self._add_values(number, values)
        except UnreadableError as reason:
            self._give_up(reason)
        except ValueError as error:
            self.damaged.append(number)
            self.first_damage = self.first_damage or str(error)

    def finish(self) -> tuple[np.ndarray, dict[str, Series]]:
        """The times in ascending order, and the series in that order by their keys."""
        times, found = np.frombuffer(self.times, np.int64), {}
        order = times.argsort(kind="stable")
        parts: dict[str, Any] = {"": self._frames} if self._frames else self._parts
        for path, part in parts.items():
            try:
                if series := part.finish(len(times)):
                    series.states[self.damaged] = DAMAGED
                    found[key_of(self.name, path)] = Series(series.about, series.values[order], series.states[order])
            except UnreadableError as reason:
                self.unread[key_of(self.name, path)] = str(reason)
        if not (found or self.unread):
            self.unread[self.name] = "its messages do not decode" if self.damaged else "its messages hold no values"
        return times[order], found

    def clock_reset(self) -> float:
        """By how many seconds the stored times go back into those before them, or 0. Sorting then mixes two runs."""
        times = np.frombuffer(self.times, np.int64)
        for at in np.flatnonzero(np.diff(times) < -_DISORDER_SECONDS * 1e9)[:1] + 1:
            if ((times[at:] > times[:at].min()) & (times[at:] < times[at - 1])).any():
                return float(times[at - 1] - times[at]) / 1e9
        return 0

    def _prepare(self, channel: Channel) -> None:
        if self.type in _NOT_READ:
            raise UnreadableError(_NOT_READ[self.type])
        self._leaves = leaves = decoder_for(channel).leaves
        dtypes = {path: leaf.dtype for path, leaf in leaves.items()}
        if self.type in _PICTURES and dtypes == {**_PICTURES[self.type], "data": "B"}:
            self._frames = Frames(self.name)
            return
        names = "name" if self.type == JOINT_STATE else "joint_names"
        if dtypes.get(names) == TEXT and (per_joint := _per_joint(leaves, names)):
            self._joint_names, self._per_joint = names, per_joint
        self._parts = {path: Values(leaf) for path, leaf in leaves.items() if path != self._joint_names}

    def _decoder(self, channel: Channel) -> Decoder:
        if channel not in self._decoders:
            self._decoders[channel] = decoder_for(channel)
            if self._decoders[channel].leaves != self._leaves:
                raise UnreadableError("its messages are of differing types")
        return self._decoders[channel]

    def _add_values(self, number: int, values: dict[str, Any]) -> None:
        names = values[self._joint_names] if self._joint_names else ()
        joints = tuple(map(str, names)) if isinstance(names, list) else ()
        for path, part in list(self._parts.items()):
            try:
                part.add(number, values[path], joints if path in self._per_joint else ())
            except UnreadableError as reason:
                self.unread[key_of(self.name, path)] = str(reason)
                del self._parts[path]

    def _give_up(self, reason: UnreadableError) -> None:
        self.unread, self._parts, self._frames = {self.name: str(reason)}, {}, None
