"""Decode ROS 1 and CDR messages straight to flat values: `pose/position` and not objects within objects.

`rosbags` parses the message definitions. Its decoders are not used, because they run code made from a bag's text.
"""

import re
import struct
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from demoreel.dataset.field import as_text
from demoreel.errors import needing_extra
from demoreel.formats.ros.containers import Channel
from demoreel.storage import limits

# Each type's members, as a name and a description in the form of `rosbags`.
_Types = dict[str, list[tuple[str, Any]]]
_BASE, _NAME, _ARRAY, _SEQUENCE = range(1, 5)
_MAX_CHARACTERS = 1 << 20
_IDL_PART = re.compile(r"^={80}\nIDL: .*\n", re.MULTILINE)
# A bag holds every included file as a part of its own, and `rosbags` has no preprocessor.
_DIRECTIVE = re.compile(r"^[ \t]*#.*", re.MULTILINE)
DATA_START = "@data"  # where the array `data` starts in the message
STAMP = "@stamp"  # of the header, in nanoseconds
STAMPS = "@stamps"  # a list of those, in a message of several transforms
STAMP_PATHS = {
    "header/stamp": STAMP,
    "timestamp": STAMP,
    "transforms/header/stamp": STAMPS,
    "transforms/timestamp": STAMPS,
}
TRANSFORMS = ("tf2_msgs/msg/TFMessage", "tf/msg/tfMessage", "foxglove.FrameTransform", "foxglove.FrameTransforms")
DEPTH_SCALE = "@scale"  # metres for each unit of depth, which the RealSense SDK appends to every Image that it records
TEXT = "O"
_CODES = {
    "bool": "?",
    "char": "B",
    "octet": "B",
    "byte": "B",
    "float32": "f",
    "float64": "d",
    "int8": "b",
    "int16": "h",
    "int32": "i",
    "int64": "q",
    "uint8": "B",
    "uint16": "H",
    "uint32": "I",
    "uint64": "Q",
}
_GEOMETRY = ("Vector3", "Point", "Point32", "Quaternion", "Pose", "Transform", "Twist", "Accel", "Wrench")


class UnreadableError(Exception):
    """A topic or one of its members is not read. The message completes "because ..."."""


_VECTORS = {f"geometry_msgs/msg/{name}" for name in _GEOMETRY}
_TIME, _DURATION = "builtin_interfaces/msg/Time", "builtin_interfaces/msg/Duration"
_BOOKKEEPING = ("std_msgs/msg/Header", "std_msgs/msg/MultiArrayLayout")
_PLACEHOLDER = "structure_needs_at_least_one_member"
_CDR_HEAD = 4
_MAX_MEMBERS = 10_000
# Takes the message and a position in it, puts values in the dict, and returns the position after them.
_Step = Callable[[memoryview, int, dict[str, Any]], int]


class Leaf(NamedTuple):
    """One value of a message."""

    dtype: str
    names: tuple[str, ...] | None = None
    quaternion: int | None = None  # where one starts on the last axis
    is_array: bool = False  # false for a lone value beside arrays in a list, as a trajectory point's time is


class Decoder:
    def __init__(self, channel: Channel) -> None:
        self._is_cdr = channel.encoding == "cdr"
        self._may_have_scale = not self._is_cdr and full_name(channel.type) == "sensor_msgs/msg/Image"
        types, self._steps = _types_of(channel), []
        for order in "><":  # as CDR numbers them
            compiler = _Compiler(types, order, self._is_cdr, common_name(channel.type))
            self._steps.append(compiler.member("", (_NAME, full_name(channel.type)), 0))
        self.leaves = compiler.leaves

    def decode(self, data: memoryview) -> dict[str, Any]:
        """Return the message's values by path. Arrays are views of `data`. Raises ValueError if it does not fit."""
        head = _CDR_HEAD * self._is_cdr
        values: dict[str, Any] = {DATA_START: 0}
        if self._is_cdr and bytes(data[:2]) not in (b"\0\0", b"\0\1"):
            raise ValueError("it is not plain CDR")
        try:
            end = head + self._steps[data[1] if self._is_cdr else 1](data[head:], 0, values)
        except struct.error:
            raise ValueError("it is shorter than its definition") from None
        if self._may_have_scale and len(data) - end == 4:
            (values[DEPTH_SCALE],) = struct.unpack_from("<f", data, end)
        elif not 0 <= len(data) - end <= 3 * self._is_cdr:  # CDR may be padded to four bytes
            raise ValueError("its size does not fit its definition")
        values[DATA_START] += head
        return values


_shared_decoder = lru_cache(256)(Decoder)


def decoder_for(channel: Channel) -> Decoder:
    """Return a shared decoder, because parsing a definition is slow and the bags of a dataset repeat them."""
    return _shared_decoder(channel._replace(topic=""))


def full_name(type_name: str) -> str:
    """Spell a type as ROS 2 does: ROS 1's `sensor_msgs/Image` is `sensor_msgs/msg/Image`."""
    return type_name.replace("/", "/msg/") if type_name.count("/") == 1 else type_name.replace("::", "/")


def common_name(type_name: str) -> str:
    """Like `full_name`, but spell each of Foxglove's types alike in every encoding: `foxglove.RawImage`."""
    return re.sub(r"^foxglove(_msgs)?/(msg/)?", "foxglove.", full_name(type_name))


def _types_of(channel: Channel) -> _Types:
    with needing_extra("ros", "Reading a ROS bag"):
        from rosbags.typesys import TypesysError, get_types_from_idl, get_types_from_msg

    name, text = full_name(channel.type), channel.definition
    if channel.encoding not in ("ros1", "cdr"):
        raise UnreadableError(f"its messages are {channel.encoding or 'of no known encoding'}, which is not read")
    if len(text) > _MAX_CHARACTERS:
        raise UnreadableError(f"its definition is longer than the limit of {_MAX_CHARACTERS:,} characters")
    if not text.strip():  # ROS 2 stored none in SQLite before Iron; in ROS 1 it is a type with no members
        return {name: []} if channel.encoding == "ros1" else _standard_types()
    try:
        if _IDL_PART.match(text) or re.search(r"^\s*module\s+\w+\s*\{", text, re.MULTILINE):
            parsed = [get_types_from_idl(part) for part in _IDL_PART.split(_DIRECTIVE.sub("", text)) if part.strip()]
        else:
            parsed = [get_types_from_msg(text, name)]
    except TypesysError:
        raise UnreadableError(f"the bag's definition of {channel.type} does not parse") from None
    return {name: members for types in parsed for name, (_, members) in types.items()}


@cache
def _standard_types() -> _Types:
    from rosbags.typesys import Stores, get_typestore

    return {name: members for name, (_, members) in get_typestore(Stores.ROS2_HUMBLE).fielddefs.items()}


class _Compiler:
    """Turns a message's definition into nested functions that each decode one member."""

    def __init__(self, types: _Types, order: str, is_cdr: bool, type_name: str) -> None:
        self._types, self._order, self._is_cdr = types, order, is_cdr
        self._has_transforms = type_name in TRANSFORMS  # whose headers name their parents
        is_foxglove = type_name.startswith("foxglove.")  # which has a `timestamp` in place of a header
        self._stamps = STAMP_PATHS if is_foxglove or self._has_transforms else {"header/stamp": STAMP}
        self._count = struct.Struct(f"{order}I").unpack_from
        self._members_seen = 0
        self.leaves: dict[str, Leaf] = {}

    def member(self, path: str, description: Any, depth: int) -> _Step:
        self._members_seen += 1
        if depth > limits.MAX_DEPTH - 4 or self._members_seen > _MAX_MEMBERS:
            raise UnreadableError(f"its definition is nested too deeply, or has over {_MAX_MEMBERS:,} members")
        kind, about = description
        if kind == _NAME:
            return self._message(path, about, depth)
        if kind == _BASE:
            return self._string(path) if about[0] == "string" else self._numbers(path, self._code(about[0]))
        element, fixed = about[0], about[1] if kind == _ARRAY else None
        if element[0] == _BASE and element[1][0] != "string":
            return self._array(path, self._code(element[1][0]), fixed)
        return self._list(path, element, fixed, depth)

    def _code(self, name: str) -> str:
        if name not in _CODES:
            raise UnreadableError(f"it has a member of the type {name}")
        return "b" if name == "byte" and not self._is_cdr else _CODES[name]

    def _message(self, path: str, name: str, depth: int) -> _Step:
        if name in (_TIME, _DURATION):
            return self._seconds(path, "Ii" if name == _TIME and not self._is_cdr else "ii")
        if name not in self._types:
            raise UnreadableError(f"the bag has no definition of {name}")
        members = [member for member in self._types[name] if member[0] != _PLACEHOLDER]
        before = dict(self.leaves)
        steps = [self.member(f"{path}/{key}".lstrip("/"), about, depth + 1) for key, about in members]
        if not members and self._is_cdr:
            return lambda data, at, out: at + 1
        if name in _BOOKKEEPING and not self._has_transforms:
            self.leaves = before
        elif vector := self._vector(name, members):
            self.leaves = before
            return self._numbers(path, *vector)

        def step(data: memoryview, at: int, out: dict[str, Any]) -> int:
            for inner in steps:
                at = inner(data, at, out)
            return at

        return step

    def _vector(self, name: str, members: list[tuple[str, Any]]) -> tuple[str, tuple[str, ...]] | None:
        """Return the struct code and the names of the numbers, if the type is a pose, a twist or the like."""
        if name not in _VECTORS and sorted(key for key, _ in members) != list("wxyz"):
            return None
        flat: list[tuple[str, Any]] = []
        for key, (kind, about) in members:
            inner = self._types.get(about, []) if kind == _NAME else []
            flat += [(f"{key}.{part}", described) for part, described in inner] or [(key, (kind, about))]
        kinds = {about[0] if kind == _BASE else None for _, (kind, about) in flat}
        return (_CODES[kinds.pop()], tuple(key for key, _ in flat)) if kinds in ({"float32"}, {"float64"}) else None

    def _numbers(self, path: str, code: str, names: tuple[str, ...] | None = None) -> _Step:
        is_rotation = names and sorted(name.rpartition(".")[2] for name in names[-4:]) == list("wxyz")
        self.leaves[path] = Leaf(code, names, len(names) - 4 if names and is_rotation else None)
        layout, align = struct.Struct(self._order + code * len(names or "1")), self._alignment(code)
        unpack, size, part = layout.unpack_from, layout.size, slice(None) if names else 0

        def step(data: memoryview, at: int, out: dict[str, Any]) -> int:
            at += -at % align
            out[path] = unpack(data, at)[part]
            return at + size

        return step

    def _seconds(self, path: str, codes: str) -> _Step:
        self.leaves[path] = Leaf("d")
        unpack, align = struct.Struct(self._order + codes).unpack_from, self._alignment("i")
        if (stamp := self._stamps.get(path)) == STAMPS:
            self.leaves[STAMPS] = Leaf("q")

        def step(data: memoryview, at: int, out: dict[str, Any]) -> int:
            at += -at % align
            seconds, nanoseconds = unpack(data, at)
            out[path] = seconds + nanoseconds / 1e9
            if stamp:
                out[stamp] = seconds * 10**9 + nanoseconds
            return at + 8

        return step

    def _string(self, path: str) -> _Step:
        self.leaves[path] = Leaf(TEXT)
        count, align, terminator = self._count, self._alignment("I"), int(self._is_cdr)

        def step(data: memoryview, at: int, out: dict[str, Any]) -> int:
            at += -at % align + 4
            stop = at + count(data, at - 4)[0]
            out[path] = as_text(data[at : stop - terminator])
            return stop

        return step

    def _array(self, path: str, code: str, fixed: int | None) -> _Step:
        self.leaves[path] = Leaf(code, is_array=True)
        dtype, align, length = np.dtype(self._order + code), self._alignment(code), self._length(fixed)

        def step(data: memoryview, at: int, out: dict[str, Any]) -> int:
            size, at = length(data, at)
            at += -at % align if size else 0
            out[path] = np.frombuffer(data, dtype, size, at)
            if path == "data":
                out[DATA_START] = at
            return at + size * dtype.itemsize

        return step

    def _list(self, path: str, element: Any, fixed: int | None, depth: int) -> _Step:
        """Compile a list of strings or messages. Each value in them becomes a list."""
        before = set(self.leaves)
        inner, length = self.member(path, element, depth + 1), self._length(fixed)
        paths = [key for key in self.leaves if key not in before]
        if not any(self.leaves[key].is_array for key in paths):
            self.leaves.update({key: self.leaves[key]._replace(is_array=True) for key in paths})

        def step(data: memoryview, at: int, out: dict[str, Any]) -> int:
            size, at = length(data, at)
            lists: list[tuple[str, list[Any]]] = [(key, []) for key in paths]
            for _ in range(size):
                if at == (at := inner(data, at, out)):  # of a type with no members
                    break
                for key, values in lists:
                    values.append(out[key])
            out.update(lists)
            return at

        return step

    def _length(self, fixed: int | None) -> Callable[[memoryview, int], tuple[int, int]]:
        count, align = self._count, self._alignment("I")

        def length(data: memoryview, at: int) -> tuple[int, int]:
            if (size := fixed) is None:
                at += -at % align + 4
                size = count(data, at - 4)[0]
            if not 0 <= size <= len(data) - at:
                raise ValueError("an array is longer than the message")
            return size, at

        return length

    def _alignment(self, code: str) -> int:
        return struct.calcsize(f"<{code}") if self._is_cdr else 1
