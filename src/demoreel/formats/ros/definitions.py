"""Message definitions, which `rosbags` parses. Its decoders are not used: they run code made from a bag's text."""

import re
from functools import cache
from typing import Any

from demoreel.errors import needing_extra
from demoreel.formats.ros.records import Channel

# Each type's members, as a name and a description in the form of `rosbags`.
Types = dict[str, list[tuple[str, Any]]]
BASE, NAME, ARRAY, SEQUENCE = range(1, 5)
_MAX_CHARACTERS = 1 << 20
_IDL_PART = re.compile(r"^={80}\nIDL: .*\n", re.MULTILINE)
# A bag holds every included file as a part of its own, and `rosbags` has no preprocessor.
_DIRECTIVE = re.compile(r"^[ \t]*#.*", re.MULTILINE)


class UnreadableError(Exception):
    """A topic or one of its members is not read. The message completes "because ..."."""


def full_name(type_name: str) -> str:
    """ROS 1's `sensor_msgs/Image` is ROS 2's `sensor_msgs/msg/Image`."""
    return type_name.replace("/", "/msg/") if type_name.count("/") == 1 else type_name.replace("::", "/")


def types_of(channel: Channel) -> Types:
    with needing_extra("ros", "Reading a ROS bag"):
        from rosbags.typesys import TypesysError, get_types_from_idl, get_types_from_msg

    name, text = full_name(channel.type), channel.definition
    if channel.encoding not in ("ros1", "cdr"):
        raise UnreadableError(f"its messages are {channel.encoding or 'of no known encoding'}, not ROS messages")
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
def _standard_types() -> Types:
    from rosbags.typesys import Stores, get_typestore

    return {name: members for name, (_, members) in get_typestore(Stores.ROS2_HUMBLE).fielddefs.items()}
