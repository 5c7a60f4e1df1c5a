"""Gather one value of a topic over all its messages."""

import math
import re
from array import array
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from demoreel.dataset.field import picture_kind
from demoreel.errors import DataError
from demoreel.formats.ros.decoder import DATA_START, DEPTH_SCALE, TEXT, Leaf
from demoreel.formats.ros.definitions import UnreadableError
from demoreel.formats.ros.pictures import Layout
from demoreel.formats.ros.records import Message
from demoreel.storage import limits

# What a message says of a value. The steps that take it have the same status, or are STALE. The worst is the greatest.
PRESENT, EMPTY, STALE, DAMAGED, UNMENTIONED = range(5)
MAX_VALUE_BYTES = 16 << 10
_DECODES_TRIED = 16
_DEPTH_UNITS = {"16UC": "mm", "32FC": "m"}  # as REP 118 sets them
_NO_DISTANCE = re.compile(r"(?<![a-z])ir(?![a-z])|infra|thermal|confidence|disparity", re.IGNORECASE)


class Series(NamedTuple):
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


class _Group:
    """The messages that name the same joints in the same order."""

    def __init__(self) -> None:
        self.numbers, self.empty, self.data = array("q"), array("q"), bytearray()


class Values:
    """Numbers or text. Where messages name their joints, they are matched by name along the last axis."""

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
        if values.nbytes > MAX_VALUE_BYTES:
            raise UnreadableError(f"it is larger than the limit of {MAX_VALUE_BYTES:,} bytes in a message")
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
        """None if every message leaves it empty. `order` has all the joints of the topic."""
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


class Frames:
    """Where each frame is. One of each layout is decoded, to learn what the field looks like."""

    def __init__(self, topic: str) -> None:
        self._topic = topic
        self._places = array("q")
        self._layouts: dict[Layout, int] = {}
        self._counts: Counter[Layout] = Counter()
        self._looks: dict[Layout, tuple[tuple[int, ...], np.dtype]] = {}
        self._scales: set[float] = set()

    def add(self, number: int, values: dict[str, Any], file: int, message: Message) -> None:
        """Raises ValueError if the message does not hold a frame."""
        if "format" in values:
            layout = Layout(values["format"])
        else:
            layout = Layout(*(values[key] for key in ("encoding", "height", "width", "step", "is_bigendian")))
        start, size = values[DATA_START], len(values["data"])
        layout.require_size(size if layout.height or "format" in values else 0)
        self._counts[layout] += 1
        if scale := values.get(DEPTH_SCALE):
            self._scales.add(scale)
        if layout not in self._looks and self._counts[layout] <= _DECODES_TRIED:
            with suppress(DataError):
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

    def _kind_and_unit(self, layout: Layout, channels: int) -> tuple[str, str | None]:
        kind, unit = picture_kind(self._topic), _DEPTH_UNITS.get(layout.encoding[:4].upper())
        if channels > 1:
            return "image" if kind == "depth" else kind, None  # depth that is coloured for people to look at
        if self._scales:
            return "depth", "mm" if np.allclose(list(self._scales), 0.001) else None
        if kind == "segmentation" or not unit:
            return kind, None
        return "depth", None if _NO_DISTANCE.search(self._topic) else unit
