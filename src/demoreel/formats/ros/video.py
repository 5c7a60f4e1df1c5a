"""A camera whose messages are pieces of one H.264, HEVC or AV1 stream.

The pieces, end to end, are the stream. A row of the topic is a frame of it, and not a message: a message may hold
several frames or part of one, and frames may be shown in another order than they are stored.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from demoreel.errors import DamageError
from demoreel.formats.alignment import even_rate
from demoreel.formats.ros.decoder import UnreadableError
from demoreel.media.bitstreams import Av1Parser, Frame, H264Parser, HevcParser, StreamParser, UnsupportedError
from demoreel.media.video_index import VideoIndex
from demoreel.storage import limits
from demoreel.storage.scattered import Span

# A format may name the encoder, as in "h264_nvenc" and "libx265".
_PARSERS: dict[str, Callable[[], StreamParser]] = {
    r"[hx]\.?264|\bavc": H264Parser,
    r"[hx]\.?265|hevc|\bhvc1": HevcParser,
    r"av0?1(?![a-z0-9])|rav1e": Av1Parser,
}
_LONGEST_REORDERING = 16  # frames
_SLACK_BYTES = 4  # the zeros of a start code may count as the end of the frame before


class Frames(NamedTuple):
    """The frames of a stream in order of time, from the first that can be decoded."""

    times: np.ndarray
    numbers: np.ndarray  # in the order shown, as a `VideoIndex` counts them
    keys: np.ndarray  # the packet from which each is decoded, or -1 if it cannot be
    edges: list[int]  # where each run of the clock begins, and then the total


@lru_cache(256)
def parser_for(form: str) -> Callable[[], StreamParser] | None:
    """Return the parser for a message's format, or None if that is no video."""
    form = form.lower()
    parser = next((parser for pattern, parser in _PARSERS.items() if re.search(pattern, form)), None)
    # ffmpeg_image_transport names the codec, its pixels, what it was given, and what the camera sent.
    if parser and re.search(r";(bayer|16u|32f|mono16)[^;]*;[^;]*$", form):
        raise UnreadableError(f"its video, of the format {form[:60]!r}, does not hold colour")
    return parser


class Stream:
    """Collects the pieces of a stream as a bag is read."""

    def __init__(self, parser: StreamParser) -> None:
        self._parser = parser
        self._messages: list[int] = []  # the number of each piece among the topic's messages
        self._sequences: list[int] = []
        self._starts: list[int] = []  # where each begins in the stream
        self._frames: list[Frame] = []
        self.about: dict[str, Any] = {}
        self.arrays: dict[str, np.ndarray] = {}

    def add(self, number: int, sequence: int, piece: memoryview) -> None:
        self._messages.append(number)
        self._sequences.append(sequence)
        self._starts.append(self._parser.size)
        try:
            self._parser.feed(piece)
        except UnsupportedError as reason:
            raise UnreadableError(str(reason)) from None

    @property
    def is_reordered(self) -> bool:
        """Whether some frames are shown before one that is stored earlier."""
        pairs = pairwise(self._parser.frames)
        return any(two.order < one.order and one.is_whole and two.is_whole and not two.is_key for one, two in pairs)

    def finish(self, times: np.ndarray, edges: list[int], damaged: list[int]) -> Frames:
        """Time the frames, and fill `about` and `arrays`. The arguments are of the topic's messages, as stored."""
        starts = np.array([*self._starts, self._parser.size], np.int64)
        try:
            frames = self._frames = self._parser.finish()
        except UnsupportedError as reason:
            raise UnreadableError(str(reason)) from None
        sizes = Counter(frame.size for frame in frames if frame.is_key)
        if not sizes:
            raise UnreadableError("its video has no key frame with its parameter sets, or is not in Annex B form")
        if not all(min(size) > 0 and size[0] * size[1] <= limits.MAX_IMAGE_PIXELS for size in sizes):
            raise UnreadableError(f"its frames are empty, or over the limit of {limits.MAX_IMAGE_PIXELS:,} pixels")
        pieces = starts.searchsorted([frame.header_start for frame in frames], side="right") - 1
        splits_frames = self._find_lost_pieces(starts[:-1], times[self._messages])
        messages = np.array(self._messages)[pieces]
        edges = messages.searchsorted(edges).tolist()
        times = np.concatenate([_spread(times[messages[a:b]], messages[a:b]) for a, b in pairwise(edges)])
        # Stamps that go back as the frames do are when each was taken. Other times only tell the pace.
        is_reordered = self.is_reordered
        are_own_times = is_reordered and 20 * (np.diff(times) < 0).sum() > len(times)
        for frame in messages.searchsorted(damaged).tolist():
            if frame < len(frames) and not frames[frame].is_key:
                frames[frame].is_whole = False
        pauses = _pauses(np.concatenate([np.sort(times[a:b]) for a, b in pairwise(edges)]))
        self._find_hidden_losses(pauses)
        keys, stretches = self._keys()
        if keys.max() < 0:
            raise UnreadableError("no key frame of its video is whole")
        shown = np.lexsort((np.array([frame.order for frame in frames]), stretches))
        is_left_out = np.cumsum(keys[shown] >= 0) == 0  # before the first key frame
        if is_reordered and not are_own_times:
            self._refuse_untimed(shown, stretches, keys, is_left_out)
            self._refuse_early_keys(keys, pauses)
        offsets = np.array([*(frame.start for frame in frames), self._parser.size], np.int64)
        settings = {frame.settings: 0 for frame in frames}
        settings = {own: number for number, own in enumerate(settings)}
        self.arrays = {
            "piece_starts": starts,
            "packet_offsets": offsets[:-1],
            "packet_sizes": np.diff(offsets),
            "packet_settings": np.array([settings[frame.settings] for frame in frames], np.int32),
            "frame_packets": shown.astype(np.int32),
            "frame_entries": keys[shown].astype(np.int32),
        }
        self.about = {
            "decoder": self._parser.decoder,
            "size": sizes.most_common(1)[0][0],
            "settings": [own.hex() for own in settings],
            "frames": int((~is_left_out).sum()),
            "before_key": int(is_left_out.argmin()),
            "lost": int((keys[shown][~is_left_out] < 0).sum()),
            "shares_messages": bool((np.diff(messages) == 0).any()),
            "splits_frames": splits_frames,
        }
        runs = []
        for start, stop in pairwise(edges):
            numbers = np.flatnonzero((start <= shown) & (shown < stop))
            own = times[shown[numbers]] if are_own_times else np.sort(times[start:stop])
            own, numbers = own[~is_left_out[numbers]], numbers[~is_left_out[numbers]]
            order = own.argsort(kind="stable")
            runs.append((own[order], numbers[order]))
        times, numbers = (np.concatenate(part) for part in zip(*runs, strict=True))
        return Frames(times, numbers, keys[shown][numbers], np.cumsum([0, *(len(own) for own, _ in runs)]).tolist())

    def _find_lost_pieces(self, starts: np.ndarray, times: np.ndarray) -> bool:
        """Where a frame takes several messages, one of them may be lost without a gap in the count of frames.

        It shows in the frame's slices, or in the numbers or the even pace of the messages. Returns whether any
        frame takes several, for then those that show nothing here are checked as they are decoded.
        """
        frames, gaps, steps = self._frames, np.diff(times), np.diff(self._sequences)
        before = (
            np.searchsorted([frame.header_start for frame in frames], starts[1:]) - 1
        )  # the frame of each piece's end
        ends = np.array([*(frame.start for frame in frames[1:]), self._parser.size])
        if not ((before >= 0) & (starts[1:] + _SLACK_BYTES < ends[before])).any():
            return False
        ((usual, count),) = Counter(frame.slices for frame in frames).most_common(1)
        for frame in frames if count > 0.75 * len(frames) else ():
            frame.is_whole &= frame.slices == usual
        is_lost = (np.diff(self._messages) > 1) | ((steps > 1) & ((steps == 1).mean() > 0.5))
        if even_rate(gaps) is not None and 8 * len(pauses := _pauses(times)) < len(frames):
            is_lost[[at - 1 for at in pauses]] = True
        for number in before[is_lost & (before >= 0)].tolist():
            frames[number].is_whole = False
        return True

    def _find_hidden_losses(self, pauses: dict[int, int]) -> None:
        """Mark the frames after a pause in which so many would have come that the stream's own count cannot tell.

        Any other pause is the camera's, which dropped frames before they were encoded.
        """
        frames = self._frames
        keys = np.flatnonzero([frame.is_key for frame in frames])
        intervals = Counter(np.diff(keys).tolist())
        interval, count = intervals.most_common(1)[0] if intervals else (len(frames) ** 2, 0)
        lengths = np.diff(keys, append=len(frames))
        for at, missing in pauses.items():
            if (frame := frames[at]).is_key or at < keys[0]:
                continue
            group = keys.searchsorted(at) - 1
            since_key, is_regular = at - keys[group], count > 1 and lengths[group] <= interval
            # The count is as low as it would be after a key frame that was lost in the pause.
            key_was_due = since_key + missing > interval or (0 < frame.counter < since_key and not is_regular)
            hides_key = key_was_due and frame.counter <= missing
            has_wrapped = not frame.period or (missing > 2 and (missing + 1) % frame.period <= 2)
            # AV1 can show a frame again by its slot, and only the next frame tells that the slot held another.
            is_next_lost = at + 1 < len(frames) and not frames[at + 1].is_whole
            frame.is_whole &= not (hides_key or has_wrapped or is_next_lost)

    def _keys(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the key frame of each frame or -1, and a number for each stretch in which their orders compare."""
        keys, stretches, key, earlier, stretch = [], [], -1, -1, 0
        for number, frame in enumerate(self._frames):
            if frame.is_key and frame.is_whole:
                stretch += frame.restarts_order or key < 0
                key, earlier = number, -1 if frame.restarts_order else key
            elif not frame.is_whole and frame.is_leading:
                earlier = -1
            elif not frame.is_whole:
                stretch += key >= 0
                key = earlier = -1
            keys.append(earlier if frame.is_leading else key)
            stretches.append(stretch)
        return np.array(keys), np.array(stretches)

    def _refuse_untimed(self, shown: np.ndarray, stretches: np.ndarray, keys: np.ndarray, left_out: np.ndarray) -> None:
        """Frames take the messages' times in the order shown. After a missing one, they would take a neighbour's."""
        frames = [self._frames[number] for number in shown.tolist()]
        steps, is_alike = np.diff([frame.order for frame in frames]), np.diff(stretches[shown]) == 0
        usual = Counter(steps[is_alike].tolist()).most_common(1)[0][0] if is_alike.any() else 0
        for hole in (np.flatnonzero(is_alike & (steps > usual) & (keys[shown][1:] >= 0)) + 1).tolist():
            stop = next((at for at in range(hole, len(frames)) if frames[at].is_key), len(frames))
            if stop == len(frames) and shown[hole:].max() - shown[hole:].min() < _LONGEST_REORDERING // 4:
                left_out[hole:] = True  # the recording stopped before the frames in between were sent
            keys[shown[hole : stop + (frames[hole].is_key or frames[hole].is_leading)]] = -1

    def _refuse_early_keys(self, keys: np.ndarray, pauses: dict[int, int]) -> None:
        """Frames may be shown before their key frame. If the first of those is lost, the order has no hole for it."""
        for at in pauses:
            key = keys.item(at - 1)
            if key >= 0 and all(frame.order <= self._frames[key].order for frame in self._frames[key:at]):
                own = range(key, min(len(keys), at + _LONGEST_REORDERING))
                keys[[n for n in own if keys[n] == key and self._frames[n].order <= self._frames[key].order]] = -1


def _pauses(times: np.ndarray) -> dict[int, int]:
    """Return the frames that come after a pause, each with how many would have come in it."""
    gaps, pauses = np.diff(times), dict[int, int]()
    if len(gaps) and (usual := np.median(gaps)) > 0:
        for at in (np.flatnonzero(gaps > 1.5 * usual) + 1).tolist():
            # After a delay, the frames that waited come in a burst. After a pause, they stay late.
            ahead = times[at : at + 2 * _LONGEST_REORDERING] - times[at - 1]
            if (missing := round((ahead / usual - np.arange(len(ahead))).min()) - 1) > 0:
                pauses[at] = missing
    return pauses


def _spread(times: np.ndarray, messages: np.ndarray) -> np.ndarray:
    """Give the first frame of a message its time, and spread the others evenly up to the next message."""
    firsts = np.flatnonzero(np.diff(messages, prepend=-1))
    if len(firsts) in (1, len(times)):
        return times
    counts = np.diff(firsts, append=len(times))
    gaps = np.diff(times[firsts]) / counts[:-1]
    usual = np.median(gaps)
    gaps = np.append(np.where((gaps > 0) & (gaps < 1.25 * usual), gaps, usual), usual)  # not over a pause
    return times + ((np.arange(len(times)) - firsts.repeat(counts)) * gaps.repeat(counts)).round().astype(np.int64)


@dataclass(frozen=True)
class StreamIndex(VideoIndex):
    """The index of a stream. Its offsets count through the pieces, which `pieces` reads and `spans_of` locates."""

    piece_starts: np.ndarray
    packet_settings: np.ndarray
    settings: list[bytes]
    pieces: Callable[[range], Iterator[memoryview]]
    spans_of: Callable[[range], list[Span]]
    topic: str
    _whole: set[int] = field(default_factory=set, init=False)  # the packets that are known to lack no bytes

    def packets(self, first: int, last: int) -> Iterator[Any]:
        import av

        settings = self.settings[self.packet_settings.item(first)]  # they may have been sent only once
        for number, data in enumerate(self._data(first, last), first):
            if self.stream.is_strict and self.stream.codec != Av1Parser.decoder and number not in self._whole:
                self._require_whole(first, number, settings, data)
            data = settings + data if number == first else data
            packet = av.Packet(len(data))
            memoryview(packet)[:] = data
            yield packet

    def settings_in(self, number: int, packet: memoryview) -> bytes:
        return self.settings[self.packet_settings.item(number)]

    def _data(self, first: int, last: int) -> Iterator[bytes]:
        wanted = self._pieces_of(first, last)
        pieces, held = self.pieces(wanted), bytearray()
        skipped = self.packet_offsets.item(first) - self.piece_starts.item(wanted.start)
        for size in self.packet_sizes[first : last + 1].tolist():
            while len(held) < skipped + size:
                held += next(pieces)
            yield bytes(held[skipped : skipped + size])
            del held[: skipped + size]
            skipped = 0

    def _require_whole(self, key: int, number: int, settings: bytes, data: bytes) -> None:
        from demoreel.media.slice_ends import is_whole

        own = self._pieces_of(number, number)
        cuts = (self.piece_starts[own.start : own.stop] - self.packet_offsets[number]).tolist()
        earlier = partial(list[bytes], self._data(key, number - 1) if number > key else ())
        if not is_whole(self.stream.codec, settings, earlier, data, cuts):
            raise DamageError(
                f"{self.file.path}: a message of /{self.topic} is lost from amid frame "
                f"{(self.frame_packets == number).argmax():,} of its video, and with it the frames up to the next key "
                "frame.",
                "corrupt-file",
                file=self.file.path,
            )
        self._whole.add(number)

    def byte_spans(self, first: int, last: int) -> list[Span]:
        return self.spans_of(self._pieces_of(first, last))

    def _pieces_of(self, first: int, last: int) -> range:
        start, stop = self.packet_offsets.item(first), self.packet_offsets.item(last) + self.packet_sizes.item(last)
        return range(self.piece_starts.searchsorted(start, side="right") - 1, self.piece_starts.searchsorted(stop))
