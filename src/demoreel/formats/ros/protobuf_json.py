"""Decode protobuf and JSON messages to the flat values that `decoder` gives for ROS messages.

Unlike a ROS message, these may leave a member out, and JSON need not have a schema. So each message tells its own
leaves, and a member that it lacks is not among its values. A proto3 number without `optional` cannot be left out: it is
zero.
"""

import base64
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from demoreel.dataset.field import as_text
from demoreel.errors import needing_extra
from demoreel.formats.ros.containers import Channel
from demoreel.formats.ros.decoder import DATA_START, STAMP, STAMP_PATHS, TEXT, Leaf, UnreadableError
from demoreel.storage import limits

LEAVES = "@leaves"  # those of one message
MIXED = "mixed"  # in place of a dtype, for a list that holds both text and numbers
_BYTES = "bytes"
# By the numbers of `FieldDescriptorProto.Type`. Groups and messages have none.
_PROTOBUF_CODES = dict(enumerate([*"dfqQiQI?", TEXT, None, None, _BYTES, *"Iiiqiq"], 1))
_TIMES = {
    frozenset(keys): keys for keys in (("seconds", "nanos"), ("sec", "nsec"), ("sec", "nanosec"), ("secs", "nsecs"))
}
_XYZ, _XYZW = tuple("xyz"), tuple("xyzw")
_VECTORS = {frozenset(keys): keys for keys in (_XYZ, _XYZW)}
_PAIRS = {
    frozenset(parts): parts
    for parts in (
        {"position": _XYZ, "orientation": _XYZW},
        {"translation": _XYZ, "rotation": _XYZW},
        {"linear": _XYZ, "angular": _XYZ},
        {"force": _XYZ, "torque": _XYZ},
    )
}
_INTEGER = re.compile(r"-?[0-9]{1,20}")
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")
_EXACT = 1 << 53  # up to here, a float holds every integer


@dataclass(eq=False)
class _Type:
    """What a schema declares of a value, or of the elements of a list."""

    code: str | None = None  # a dtype, `_BYTES`, or None if it is left to the value
    members: dict[str, "_Type"] = field(default_factory=dict)
    others: "_Type | None" = None  # of the values of a map


_UNDECLARED = _Type()


class ProtobufDecoder:
    """Decodes with Google's library, by the descriptors in the file."""

    def __init__(self, channel: Channel) -> None:
        with needing_extra("ros", "Reading protobuf messages"):
            from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

        self._errors, self._message = (message.DecodeError, RecursionError), message.Message
        self._types: dict[Any, _Type] = {}
        self._unset: dict[Any, dict[str, Any]] = {}
        pool = descriptor_pool.DescriptorPool()

        def add(name: str) -> None:  # after those that it imports
            if (file := files.pop(name, None)) is not None:
                for imported in file.dependency:
                    add(imported)
                pool.Add(file)

        try:
            stored = descriptor_pb2.FileDescriptorSet.FromString(channel.definition.encode(errors="surrogateescape"))
            files = {file.name: file for file in stored.file}
            for name in list(files):
                add(name)
            descriptor = pool.FindMessageTypeByName(channel.type)
            self._type = self._describe(descriptor)
            # Protobuf 4 crashes on a nested message whose class is not held.
            self._classes = {one: message_factory.GetMessageClass(one) for one in self._types}
            self._class = self._classes[descriptor]
        except (*self._errors, KeyError, TypeError, ValueError):
            raise UnreadableError(f"the file's definition of {channel.type} does not parse") from None

    def decode(self, data: memoryview) -> dict[str, Any]:
        """Return the message's values by path. Raises ValueError if it does not fit."""
        stored = bytes(data)
        try:
            tree = self._plain(self._class.FromString(stored))
        except self._errors:
            raise ValueError("it does not fit its definition") from None
        values = _flatten(tree, self._type, is_json=False)
        if isinstance(tree.get("data"), bytes):
            values[DATA_START] = stored.find(tree["data"])
        return values

    def _describe(self, descriptor: Any) -> _Type:
        if descriptor not in self._types:
            own = self._types[descriptor] = _Type()  # before its members, which may be of this type
            for one in descriptor.fields:
                inner = self._describe(one.message_type) if one.message_type else _Type(_PROTOBUF_CODES[one.type])
                is_map = one.message_type and one.message_type.GetOptions().map_entry
                own.members[one.name] = _Type(others=inner.members.get("value")) if is_map else inner
            self._unset[descriptor] = {
                one.name: None if one.has_presence and not one.has_default_value else one.default_value
                for one in descriptor.fields
            }
        return self._types[descriptor]

    def _plain(self, value: Any) -> Any:
        """Turn a message into dicts and lists, with None for what it leaves out."""
        if isinstance(value, (float, int, str, bytes)):
            return value
        if isinstance(value, self._message):
            given = {one.name: self._plain(own) for one, own in value.ListFields() if not one.is_extension}
            return self._unset[value.DESCRIPTOR] | given
        if isinstance(value, Mapping):
            return {as_text(key) if isinstance(key, bytes) else str(key): self._plain(value[key]) for key in value}
        return list(value) if isinstance(value[0], (float, int)) else list(map(self._plain, value))


class JsonDecoder:
    """Decodes JSON. A schema only tells integers from floats and bytes from text, so it may be missing."""

    def __init__(self, channel: Channel) -> None:
        self._type = _UNDECLARED
        with suppress(ValueError, RecursionError):
            schema = json.loads(channel.definition)
            self._type = _from_schema(schema, schema, {})

    def decode(self, data: memoryview) -> dict[str, Any]:
        """Return the message's values by path. Raises ValueError if it is not JSON."""
        return _flatten(_parse(data), self._type, is_json=True)


def data_in_json(message: memoryview) -> memoryview:
    """Return the bytes of a JSON message's member `data`, which cannot be read in place."""
    tree = _parse(message)
    return as_bytes(tree.get("data") if isinstance(tree, dict) else None)


def as_bytes(data: Any) -> memoryview:
    """Return bytes that were decoded as an array, as base64 or as a list of numbers. Raises ValueError for the rest."""
    if isinstance(data, np.ndarray) and data.itemsize == 1:
        return data.view(np.uint8).data
    if isinstance(data, str):
        return memoryview(base64.b64decode(data, b"-_"))
    if isinstance(data, list) and all(type(number) is int for number in data):
        return memoryview(bytes(data))
    raise ValueError("its data is missing or not bytes")


def _parse(data: memoryview) -> Any:
    try:
        return json.loads(bytes(data))
    except (ValueError, RecursionError):
        raise ValueError("it is not JSON") from None


def _from_schema(schema: Any, root: Any, seen: dict[int, _Type]) -> _Type:
    if not isinstance(schema, dict):
        return _UNDECLARED
    if isinstance(link := schema.get("$ref"), str):
        schema = root
        for part in link.split("/")[1:]:
            schema = schema.get(part) if isinstance(schema, dict) else None
        return _from_schema(schema, root, seen) if link.startswith("#") else _UNDECLARED
    if "items" in schema:
        return _from_schema(schema["items"], root, seen)
    if id(schema) not in seen:
        own = seen[id(schema)] = _Type()
        kinds = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
        if schema.get("contentEncoding") == "base64":
            own.code = _BYTES
        elif "number" in kinds:
            own.code = "d"
        elif "integer" in kinds or schema.get("format") in ("int64", "uint64"):
            own.code = "Q" if schema.get("format") == "uint64" else "q"
        if isinstance(members := schema.get("properties"), dict):
            own.members = {name: _from_schema(member, root, seen) for name, member in members.items()}
        own.others = _from_schema(schema.get("additionalProperties"), root, seen)
    return seen[id(schema)]


def _flatten(tree: Any, declared: _Type, is_json: bool) -> dict[str, Any]:
    leaves: dict[str, Leaf] = {}

    def note(path: str, leaf: Leaf) -> None:
        if leaves.setdefault(path, leaf) != leaf:
            leaves[path] = Leaf(MIXED)

    def visit(path: str, value: Any, own: _Type, out: dict[str, Any], depth: int, in_list: bool) -> None:
        if depth > limits.MAX_DEPTH - 4:
            raise ValueError("it is nested too deeply")
        if isinstance(value, dict):
            keys = frozenset(own.members).union(value)
            if keys in _TIMES and (time := _nanoseconds(*map(value.get, _TIMES[keys]))) is not None:
                out[path] = time // 10**9 + time % 10**9 / 1e9
                note(path, Leaf("d", is_array=in_list))
                if path in STAMP_PATHS:
                    out[STAMP_PATHS[path]] = time
            elif vector := _vector(value, own, keys):
                out[path], code, names = vector
                note(path, Leaf(code, names, len(names) - 4 if names[-1][-1] == "w" else None, in_list))
            else:
                for key, member in value.items():
                    inner = own.members.get(key) or own.others or _UNDECLARED
                    visit(f"{path}/{key}" if path else key, member, inner, out, depth + 1, in_list)
        elif isinstance(value, list) and any(isinstance(item, (dict, list, bytes)) for item in value):
            items: list[dict[str, Any]] = [{} for _ in value]
            for item, found in zip(value, items, strict=True):
                visit(path, item, own, found, depth + 1, True)
            for key in dict.fromkeys(key for found in items for key in found):
                out[key] = [found.get(key) for found in items]
        elif own.code == _BYTES and isinstance(value, (str, bytes)):
            out[path] = np.frombuffer(value if isinstance(value, bytes) else as_bytes(value), np.uint8)
            note(path, Leaf("B", is_array=True))
        elif value is not None:
            is_list = isinstance(value, list)
            listed, dtype = value if is_list else [value], own.code
            if is_json:
                listed, dtype = _typed(listed, dtype)
            elif dtype == TEXT:
                listed = list(map(as_text, listed))
            if listed and dtype:
                out[path] = listed if is_list else listed[0]
                note(path, Leaf(dtype, is_array=in_list or is_list))

    values: dict[str, Any] = {}
    visit("", tree, declared, values, 0, False)
    if not isinstance(values.get(STAMP, 0), int):  # the message is a list
        del values[STAMP]
    values[LEAVES] = leaves
    return values


def _typed(items: list[Any], declared: str | None) -> tuple[list[Any], str | None]:
    """Return JSON values with their dtype. JSON writes 1.0 as 1, so an integer is a float unless declared or huge."""
    is_integer = declared in ("q", "Q")
    if declared and any(isinstance(item, str) for item in items):  # protobuf's JSON writes some numbers as text
        items = [_number(item) if isinstance(item, str) else item for item in items]
    given = [item for item in items if item is not None]
    kinds = set(map(type, given))
    if not kinds or not kinds <= {int, float}:
        return items, None if not kinds else TEXT if kinds == {str} else "?" if kinds == {bool} else MIXED
    is_huge = int in kinds and any(type(item) is int and abs(item) > _EXACT for item in given)
    if (is_integer or is_huge) and all(type(item) is int or item.is_integer() for item in given):
        low, high = min(given), max(given)
        if low >= 0 and high < 1 << 64 and (declared == "Q" or high >= 1 << 63):
            return [None if item is None else int(item) for item in items], "Q"
        return items, "q" if low >= -(1 << 63) and high < 1 << 63 else MIXED
    return items, MIXED if is_huge else "d"


def _number(text: str) -> Any:
    return int(text) if _INTEGER.fullmatch(text) else float(text) if text in _NOT_FINITE else text


def _nanoseconds(seconds: Any, nanoseconds: Any) -> int | None:
    parts = [_number(part) if isinstance(part, str) else part for part in (seconds, nanoseconds)]
    if all(type(part) is int for part in parts) and abs(time := parts[0] * 10**9 + parts[1]) < 1 << 62:
        return time
    return None


def _vector(value: dict[str, Any], own: _Type, keys: frozenset[str]) -> tuple[list[Any], str, tuple[str, ...]] | None:
    """Return the numbers, dtype and names of a point, a pose, a twist or the like. Those left out are None."""
    if keys in _VECTORS:
        parts = [("", _VECTORS[keys], value, own)]
    elif keys in _PAIRS:
        parts = [
            (f"{key}.", axes, value.get(key) or {}, own.members.get(key, _UNDECLARED))
            for key, axes in _PAIRS[keys].items()
        ]
    else:
        return None
    numbers, codes, names = list[Any](), set[str](), list[str]()
    for prefix, axes, given, declared in parts:
        if not isinstance(given, dict) or {*given, *declared.members} not in (set(), set(axes)):
            return None
        numbers += map(given.get, axes)
        codes |= {declared.members.get(axis, _UNDECLARED).code or "d" for axis in axes}
        names += [prefix + axis for axis in axes]
    is_numbers = all(one is None or type(one) is float or (type(one) is int and abs(one) <= _EXACT) for one in numbers)
    return (numbers, "f" if codes == {"f"} else "d", tuple(names)) if is_numbers and codes <= {"d", "f"} else None
