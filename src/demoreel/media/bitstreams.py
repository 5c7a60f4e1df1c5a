"""Find the frames of a bare H.264, HEVC or AV1 stream, which has no container to list them.

Only headers are read. They tell where a frame begins, when it is shown, and whether the frames that it is predicted
from are there. A decoder would paint over the missing ones. The names in comments are those of the three standards.
"""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

_START_CODE = b"\0\0\1"
_AV1_BEGINNING = re.compile(rb"\x12\0[\x0a\x1a\x2a\x32]")  # a temporal delimiter, and what may follow
_AV1_KINDS = (*range(1, 9), 15)
_HEADER_BYTES = 192  # more than the part of a frame's header that is read
_LONGEST_SETTINGS = 1 << 16


class UnsupportedError(Exception):
    """The stream is of a kind that is not read. The message completes "because ..."."""


@dataclass(slots=True)
class Frame:
    """One frame, in decoding order."""

    start: int  # of its packet in the stream, which ends where the next begins
    header_start: int  # of its own first header, after any settings and start code
    size: tuple[int, int] = (0, 0)  # height and width
    order: int = 0  # in which frames are shown, since the count last began
    is_key: bool = False  # decoding can begin here
    restarts_order: bool = False
    is_leading: bool = False  # it is stored after a key frame, but predicted from frames before that
    is_whole: bool = False  # its header is sound, and shows no sign that a frame before it is lost
    period: int = 0  # at which the stream's count of frames starts again, or 0 if it counts nothing
    counter: int = 0  # that count, in a codec that starts it at a key frame
    slices: int = 1
    settings: bytes = b""  # the parameter sets that are in force at a key frame


class _Bits:
    """Reads a header. Raises ValueError at its end."""

    def __init__(self, data: bytes) -> None:
        self._value, self._left = int.from_bytes(data, "big"), 8 * len(data)

    def take(self, count: int = 1) -> int:
        if count > self._left:
            raise ValueError
        self._left -= count
        taken = self._value >> self._left
        self._value -= taken << self._left
        return taken

    def golomb(self, most: int = 1 << 32) -> int:
        """Read ue(v), or skip se(v)."""
        if (value := self.take(2 * (self._left - self._value.bit_length()) + 1) - 1) > most:
            raise ValueError
        return value

    def skip_golombs(self, count: int) -> None:
        for _ in range(count):
            self.golomb()


class StreamParser(ABC):
    """Is fed a stream in pieces, which may be cut anywhere."""

    decoder: str  # FFmpeg's name
    _PREFIX_BYTES = 0  # before each unit

    def __init__(self) -> None:
        self.frames: list[Frame] = []
        self.size = 0  # of all that was fed
        self._pending = bytearray()  # the end of the stream, from the unit that is not complete yet
        self._next_start: int | None = None  # of a packet that has begun, and has no picture yet
        self._settings: dict[tuple[int, int], bytes] = {}

    def feed(self, piece: memoryview) -> None:
        self._pending += piece
        self.size += len(piece)
        self._parse(len(piece), is_final=False)

    def finish(self) -> list[Frame]:
        """Return the frames. `size` is then where the last one ends."""
        self._parse(0, is_final=True)
        self.size = self.size - len(self._pending) if self._next_start is None else self._next_start
        return self.frames

    @abstractmethod
    def _parse(self, new_bytes: int, is_final: bool) -> None:
        """Take the complete units out of `_pending`."""

    def _begin_packet(self, offset: int) -> None:
        if self._next_start is None:
            self._next_start = offset

    def _add_frame(self, offset: int) -> Frame:
        start = offset if self._next_start is None else self._next_start
        self.frames.append(frame := Frame(start, offset + self._PREFIX_BYTES))
        self._next_start = None
        return frame

    def _mark_key(self, frame: Frame) -> None:
        settings = b"".join(unit for _, unit in sorted(self._settings.items()))
        frame.is_key, frame.settings = True, settings


class _AnnexB(StreamParser):
    """A stream of NAL units, each after a start code."""

    _PREFIX_BYTES = len(_START_CODE)

    def _parse(self, new_bytes: int, is_final: bool) -> None:
        data, origin = self._pending, self.size - len(self._pending)
        searched = max(0, len(data) - new_bytes - 2)
        if (start := data.find(_START_CODE)) < 0:
            del data[:-2]
            return
        while start < len(data):
            if (stop := data.find(_START_CODE, max(start + 3, searched))) < 0:
                if not is_final:
                    break
                stop = len(data)
            if stop - start > 4:
                self._unit(origin + start, data, start + 3, stop)
            start = stop
        del data[:start]

    def _unit(self, offset: int, data: bytearray, start: int, stop: int) -> None:
        try:
            if self._is_slice(data[start]):
                self._slice(offset, _unescaped(data[start : min(stop, start + _HEADER_BYTES)]))
            else:
                self._other(offset, bytes(data[start : min(stop, start + _LONGEST_SETTINGS)]).rstrip(b"\0") or b"\0")
        except (ValueError, LookupError):  # a frame whose header or settings do not parse is left as not whole
            pass

    @abstractmethod
    def _is_slice(self, first_byte: int) -> bool: ...

    @abstractmethod
    def _slice(self, offset: int, bits: _Bits) -> None: ...

    @abstractmethod
    def _other(self, offset: int, unit: bytes) -> None: ...


def _unescaped(unit: bytes | bytearray) -> _Bits:
    return _Bits(bytes(unit).replace(b"\0\0\3", b"\0\0"))


def _unwrap(low: int, period: int, before: int) -> int:
    """Return the number nearest to `before` that is `low` modulo `period`."""
    return before + period // 2 - (before + period // 2 - low) % period


def _cropped(bits: _Bits, height: int, width: int, chroma: int, rows: int = 1) -> tuple[int, int]:
    left, right, top, bottom = [bits.golomb() for _ in range(4)] if bits.take() else [0] * 4
    return height - (top + bottom) * rows * (1 + (chroma == 1)), width - (left + right) * (1 + (chroma in (1, 2)))


class _H264Sequence(NamedTuple):
    size: tuple[int, int]
    has_planes: bool
    number_bits: int
    order_bits: int  # 0 if frames are shown as they are stored
    has_fields: bool


class H264Parser(_AnnexB):
    decoder = "h264"

    def __init__(self) -> None:
        super().__init__()
        self._sequences: dict[int, _H264Sequence] = {}
        self._sequence_of: dict[int, int] = {}  # for each picture parameter set
        self._picture: object = None  # what all slices of the current frame have in common
        self._number: int | None = None  # of the last reference frame, or None if frames are lost
        self._order = 0  # of the last reference frame

    def _is_slice(self, first_byte: int) -> bool:
        return first_byte & 31 in (1, 5)

    def _other(self, offset: int, unit: bytes) -> None:
        kind, bits = unit[0] & 31, _unescaped(unit[1:])
        if kind in (6, 7, 8, 9, 14, 15):
            self._begin_packet(offset)
        if kind == 7:
            profile, number = bits.take(24) >> 16, bits.golomb(31)
            self._sequences[number] = self._sequence(bits, profile)
            self._settings[kind, number] = _START_CODE + unit
        elif kind == 8:
            number = bits.golomb(255)
            self._sequence_of[number], self._settings[kind, number] = bits.golomb(31), _START_CODE + unit

    def _sequence(self, bits: _Bits, profile: int) -> _H264Sequence:
        chroma, has_planes = 1, False
        if profile not in (66, 77, 88):
            chroma = bits.golomb(3)
            has_planes = chroma == 3 and bool(bits.take())
            bits.skip_golombs(2)
            for number in range((12 if chroma == 3 else 8) * (bits.take(2) & 1)):  # the scaling lists
                scale = 8
                for _ in range((16 if number < 6 else 64) * bits.take()):
                    code = bits.golomb()
                    if not (scale := (scale + ((code + 1) // 2 if code % 2 else -(code // 2))) % 256):
                        break
        number_bits, order_type = bits.golomb(12) + 4, bits.golomb(2)
        order_bits = bits.golomb(12) + 4 if order_type == 0 else 0
        if order_type == 1:
            bits.take()
            bits.skip_golombs(2)
            bits.skip_golombs(bits.golomb(255))
        bits.golomb()
        bits.take()
        width, height, has_fields = 16 * (bits.golomb() + 1), 16 * (bits.golomb() + 1), not bits.take()
        bits.take(1 + has_fields)
        size = _cropped(bits, height * (1 + has_fields), width, chroma, 1 + has_fields)
        return _H264Sequence(size, has_planes, number_bits, order_bits, has_fields)

    def _slice(self, offset: int, bits: _Bits) -> None:
        is_reference, is_idr = bool(bits.take(3) & 3), bits.take(5) == 5
        is_first = not bits.golomb()
        if is_first:
            frame, before, self._number = self._add_frame(offset), self._number, None
        bits.golomb(9)
        sequence = self._sequences[self._sequence_of[bits.golomb()]]
        bits.take(2 * sequence.has_planes)
        number, period = bits.take(sequence.number_bits), 1 << sequence.number_bits
        if sequence.has_fields and bits.take():
            raise UnsupportedError("its video is interlaced")
        idr_number, low = bits.golomb() if is_idr else None, bits.take(sequence.order_bits)
        picture = number, is_reference, idr_number, low
        if not is_first:
            if picture == self._picture:
                self.frames[-1].slices += 1
            else:  # its first slice is lost
                self._add_frame(offset)
                self._number = None
            self._picture = picture
            return
        self._picture, frame.size, frame.counter, frame.period = picture, sequence.size, number, period
        follows = before is not None and number == (before + 1) % period
        if is_idr:  # frames after any other I-frame may name earlier ones, which FFmpeg takes for damage
            self._mark_key(frame)
            frame.restarts_order, self._order = True, low
        frame.order = _unwrap(low, 1 << sequence.order_bits, self._order) if sequence.order_bits else len(self.frames)
        frame.is_whole = frame.is_key or follows
        if is_reference:
            self._order = frame.order
        if frame.is_whole:
            self._number = number if is_reference else before


_References = list[tuple[int, bool]]  # how far each is from a frame in the order shown, and whether that uses it


class _HevcSequence(NamedTuple):
    size: tuple[int, int]
    has_planes: bool
    order_bits: int
    references: list[_References]


class HevcParser(_AnnexB):
    decoder = "hevc"

    def __init__(self) -> None:
        super().__init__()
        self._sequences: dict[int, _HevcSequence] = {}
        self._pictures: dict[int, tuple[int, int, int]] = {}  # the sequence, and the bits to skip at two places
        self._held: set[int] = set()  # the orders of the frames that later ones may be predicted from
        self._order = 0

    def _is_slice(self, first_byte: int) -> bool:
        return first_byte >> 1 & 63 < 22

    def _other(self, offset: int, unit: bytes) -> None:
        bits = _unescaped(unit)
        kind, layer = bits.take(7) & 63, bits.take(9) >> 3
        if layer or kind not in (32, 33, 34, 35, 39):
            return
        self._begin_packet(offset)
        if kind == 32:
            number = bits.take(4)
        elif kind == 33:
            layers = bits.take(8) >> 1 & 7
            bits.take(96)  # profile_tier_level
            given = [bits.take(2) for _ in range(8 * bool(layers))][:layers]
            bits.take(sum(88 * (flags >> 1) + 8 * (flags & 1) for flags in given))
            number = bits.golomb(15)
            self._sequences[number] = self._sequence(bits, layers)
        elif kind == 34:
            number, sequence, flags = bits.golomb(63), bits.golomb(15), bits.take(5)
            self._pictures[number] = sequence, flags & 7, flags >> 3 & 1
        if kind < 35:
            self._settings[kind, number] = _START_CODE + unit

    def _sequence(self, bits: _Bits, layers: int) -> _HevcSequence:
        chroma = bits.golomb(3)
        has_planes, width, height = chroma == 3 and bool(bits.take()), bits.golomb(), bits.golomb()
        size = _cropped(bits, height, width, chroma)
        bits.skip_golombs(2)
        order_bits = bits.golomb(12) + 4
        bits.skip_golombs(3 * (1 + layers * bits.take()) + 6)
        if bits.take() and bits.take():  # the scaling lists
            for side in (0,) * 6 + (1,) * 6 + (2,) * 6 + (3,) * 2:
                bits.skip_golombs((64 if side else 16) + (side > 1) if bits.take() else 1)
        if bits.take(3) & 1:  # PCM
            bits.take(8)
            bits.skip_golombs(2)
            bits.take()
        references: list[_References] = []
        for _ in range(bits.golomb(64)):
            references.append(self._references(bits, references, in_slice=False))
        return _HevcSequence(size, has_planes, order_bits, references)

    def _references(self, bits: _Bits, earlier: list[_References], in_slice: bool) -> _References:
        """Read st_ref_pic_set."""
        found: _References = []
        if earlier and bits.take():
            model = earlier[-1 - (bits.golomb() if in_slice else 0)]
            shift = (1 - 2 * bits.take()) * (bits.golomb() + 1)
            for distance, _ in [*model, (0, False)]:
                if ((is_used := bool(bits.take())) or bits.take()) and distance + shift:
                    found.append((distance + shift, is_used))
            return sorted(found, key=lambda one: (one[0] > 0, abs(one[0])))
        for sign, count in ((-1, bits.golomb(16)), (1, bits.golomb(16))):
            distance = 0
            for _ in range(count):
                distance += sign * (bits.golomb() + 1)
                found.append((distance, bool(bits.take())))
        return found

    def _slice(self, offset: int, bits: _Bits) -> None:
        kind, layer, sublayer = bits.take(7) & 63, bits.take(6), bits.take(3) - 1
        if layer:
            return
        if not bits.take():
            self.frames[-1].slices += 1
            return
        frame, is_key = self._add_frame(offset), kind >= 16
        bits.take(is_key)
        number, extra_bits, output_bits = self._pictures[bits.golomb()]
        sequence = self._sequences[number]
        bits.take(extra_bits)
        bits.golomb()
        bits.take(output_bits + 2 * sequence.has_planes)
        frame.size, frame.period, frame.is_leading = sequence.size, 1 << sequence.order_bits, kind in (8, 9)
        references: _References = []
        if kind not in (19, 20):  # not IDR
            frame.counter, listed = bits.take(sequence.order_bits), sequence.references
            frame.order = _unwrap(frame.counter, frame.period, self._order)
            if bits.take():
                references = listed[bits.take((len(listed) - 1).bit_length())]
            else:
                references = self._references(bits, listed, in_slice=True)
        if is_key:
            self._mark_key(frame)
            frame.restarts_order = kind < 21 or frame.order <= max(self._held, default=frame.order)
        used = {frame.order + distance for distance, is_used in references if is_used}
        frame.is_whole = is_key or (used <= self._held and frame.order not in self._held)
        self._held &= set() if frame.restarts_order else {frame.order + distance for distance, _ in references}
        if frame.is_whole:
            self._held.add(frame.order)
        if not sublayer and (is_key or kind in (1, 3, 5)):
            self._order = frame.order


class _Av1Sequence(NamedTuple):
    size: tuple[int, int]
    is_still: bool = False
    time_bits: int = 0
    id_bits: int = 0
    order_bits: int = 0
    screen_tools: int = 2  # each is 0, 1, or 2 if a frame chooses
    whole_pixels: int = 2
    removal_bits: int = 0  # of all operating points


class Av1Parser(StreamParser):
    decoder = "libdav1d"

    def __init__(self) -> None:
        super().__init__()
        self._sequence: _Av1Sequence | None = None
        self._slots = [0] * 8  # the order hints of the frames that are held
        self.last_shown = 0  # the order hint of that frame
        self._cuts_units = self._is_astray = False

    def feed(self, piece: memoryview) -> None:
        if self._pending and not self._is_astray and _AV1_BEGINNING.match(piece):  # the rest of a unit is lost
            self._add_frame(self.size - len(self._pending))
            self._pending.clear()
        self._cuts_units |= bool(self._pending)
        super().feed(piece)

    def _parse(self, new_bytes: int, is_final: bool) -> None:
        data, origin, start = self._pending, self.size - len(self._pending), 0
        while start < len(data):
            if self._is_astray:
                if not (found := _AV1_BEGINNING.search(data, start)):
                    start = max(start, len(data) - 2)
                    break
                start, self._is_astray = found.start(), False
            at, size, shift = start + 1 + (data[start] >> 2 & 1), 0, 0
            if has_size := data[start] & 0x83 == 2:
                while at < len(data) and data[at] & 128 and shift < 56:
                    at, size, shift = at + 1, size | (data[at] & 127) << shift, shift + 7
                at, size = at + 1, size | (data[at] & 127 if at < len(data) else 0) << shift
            else:  # it is no OBU, or it runs to the end of the piece
                size = len(data) - at
            is_unit = has_size and data[start] >> 3 in _AV1_KINDS
            swallows_the_rest = is_final and at + size > len(data) and _AV1_BEGINNING.search(data, start + 1)
            if self._cuts_units and (not is_unit or swallows_the_rest):
                self._go_astray()
                start += 1
                continue
            if at + size > len(data):
                break
            try:
                self._unit(origin + start, data[start] >> 3, data, start, at, at + size)
            except ValueError:
                self._add_frame(origin + start)
            start = at + size
        del data[:start]

    def _go_astray(self) -> None:
        """Bytes are lost, so the last unit took some of the next ones. The next temporal delimiter gives a foothold."""
        self._is_astray = True
        if self._next_start is not None:
            self._add_frame(self._next_start)
        elif self.frames:
            self.frames[-1].is_whole = False

    def _unit(self, offset: int, kind: int, data: bytearray, start: int, content: int, stop: int) -> None:
        if kind > 15:
            raise ValueError
        if kind in (1, 2, 3, 6):
            self._begin_packet(offset)
        bits = _Bits(bytes(data[content : min(stop, content + _HEADER_BYTES)]))
        if kind == 1:
            self._sequence, self._settings[0, 0] = self._read_sequence(bits), bytes(data[start:stop])
        elif kind in (3, 6):
            self._frame(offset, bits)

    def _read_sequence(self, bits: _Bits) -> _Av1Sequence:
        is_still, time_bits, delay_bits, removal_bits, point_bits = bool(bits.take(5) & 1), 0, 0, 0, 0
        if is_still:
            bits.take(5)
        else:
            if bits.take():  # timing_info
                if is_even := bits.take(65) & 1:
                    bits.golomb()
                if bits.take():  # decoder_model_info
                    delay_bits, _, point_bits, time_bits = (bits.take(count) + 1 for count in (5, 32, 5, 5))
                    time_bits *= not is_even
            has_delays = bits.take()
            for _ in range(bits.take(5) + 1):  # the operating points
                bits.take(bits.take(17) & 31 > 7)
                if delay_bits and bits.take():
                    bits.take(2 * delay_bits + 1)
                    removal_bits += point_bits
                bits.take(4 * (has_delays and bits.take()))
        width_bits, height_bits = bits.take(4) + 1, bits.take(4) + 1
        width, height = bits.take(width_bits) + 1, bits.take(height_bits) + 1
        if is_still:
            return _Av1Sequence((height, width), True)
        id_bits = bits.take(4) + bits.take(3) + 3 if bits.take() else 0
        has_order = bits.take(8) & 1
        bits.take(2 * has_order)
        screen_tools = 2 if bits.take() else bits.take()
        whole_pixels = 2 if not screen_tools or bits.take() else bits.take()
        order_bits = bits.take(3) + 1 if has_order else 0
        return _Av1Sequence(
            (height, width), False, time_bits, id_bits, order_bits, screen_tools, whole_pixels, removal_bits
        )

    def _frame(self, offset: int, bits: _Bits) -> None:
        if (sequence := self._sequence) is None:
            raise ValueError
        is_key, is_shown, hint = sequence.is_still, True, 0
        if not is_key and bits.take():  # show_existing_frame
            hint = self._slots[bits.take(3)]
        elif not is_key:
            kind, is_shown = bits.take(2), bool(bits.take())
            bits.take(sequence.time_bits if is_shown else 1)
            is_key = kind == 0 and is_shown
            refreshes_all = is_key or kind == 3
            is_resilient = refreshes_all or bits.take()
            bits.take()
            has_tools = bits.take() if sequence.screen_tools == 2 else sequence.screen_tools
            bits.take((has_tools and sequence.whole_pixels == 2) + sequence.id_bits + (kind != 3))
            hint = bits.take(sequence.order_bits)
            bits.take(0 if is_resilient or kind in (0, 2) else 3)
            if sequence.removal_bits and bits.take():
                bits.take(sequence.removal_bits)
            refreshed = 255 if refreshes_all else bits.take(8)
            self._slots = [hint if refreshed >> slot & 1 else held for slot, held in enumerate(self._slots)]
        if is_shown:
            frame, period = self._add_frame(offset), 1 << sequence.order_bits
            frame.size, frame.order = sequence.size, len(self.frames)
            frame.period = period if sequence.order_bits else 0
            frame.is_whole, self.last_shown = is_key or hint == (self.last_shown + 1) % period, hint
            if is_key:
                self._mark_key(frame)
                frame.restarts_order = True
