"""Cut clips out of videos and join them, moving their packets and decoding nothing."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import IO, Any, NamedTuple

import numpy as np

from demoreel.media.mp4 import Orientation
from demoreel.media.video_encoder import frame_rate
from demoreel.media.video_index import Stream, VideoIndex, video_stream
from demoreel.media.video_units import carries_settings, starts_afresh

_CODECS = {"libdav1d": "av1", "libaom-av1": "av1", "av1": "av1", "h264": "h264", "hevc": "hevc", "mpeg4": "mpeg4"}


class Setup(NamedTuple):
    """Clips can be joined if theirs are equal."""

    stream: Stream
    orientation: Orientation
    in_packets: bool  # the clip brings settings that replace the header's, also for clips after it

    @property
    def codec(self) -> str:
        return _CODECS[self.stream.codec]

    @property
    def size(self) -> tuple[int, int]:
        """The height and width at which frames are shown."""
        return self.orientation.size(self.stream.height, self.stream.width)


@dataclass(frozen=True)
class Cut:
    """Packets that follow each other, and decode to a clip's frames with no help from any other."""

    video: VideoIndex
    packets: range
    shown_at: np.ndarray  # each packet's frame, counted from the clip's start
    keys: frozenset[int]  # the packets that are key frames
    setup: Setup

    @classmethod
    def of(cls, video: VideoIndex, frames: np.ndarray) -> "Cut | None":
        """None if these frames cannot be had without encoding them again."""
        stream, packets, keys = video.stream, video.frame_packets[frames], video.frame_entries[frames]
        first, shown_at = packets.item(0), np.argsort(packets)
        is_unbroken = np.array_equal(packets[shown_at], first + np.arange(len(frames))) and (np.diff(frames) == 1).all()
        if stream.codec not in _CODECS or not is_unbroken or keys.min() != first:
            return None
        head = memoryview(video.file.open().read(video.packet_offsets.item(first), video.packet_sizes.item(first)))
        if not starts_afresh(head, stream.codec, stream.extradata):
            return None
        setup = Setup(stream, video.orientation, carries_settings(head, stream.codec, stream.extradata))
        return cls(video, range(first, first + len(frames)), shown_at, frozenset(keys.tolist()), setup)

    @property
    def size(self) -> int:
        return int(self.video.packet_sizes[self.packets.start : self.packets.stop].sum(dtype=np.int64))

    @property
    def delay(self) -> int:
        """By how many frames decoding must run ahead of showing."""
        return int((np.arange(len(self.packets)) - self.shown_at).max())


def join_cuts(out: IO[bytes], cuts: Iterable[Cut], fps: float, delay: int) -> None:
    """The cuts share a `Setup`, and `delay` is the largest of theirs. Frame n is shown at n / fps, whatever it was."""
    import av

    rest, tick, done = iter(cuts), 1 / frame_rate(fps), 0
    first = next(rest)
    with av.open(out, "w", format="mp4") as container:
        stream = _stream_like(first.video, container)
        stream.time_base = tick
        for cut in chain([first], rest):
            video, opened = cut.video, cut.video.file.open()
            for step, (number, frame) in enumerate(zip(cut.packets, cut.shown_at.tolist(), strict=True)):
                packet = av.Packet(video.packet_sizes.item(number))
                opened.read_into(video.packet_offsets.item(number), memoryview(packet))
                packet.stream, packet.time_base, packet.is_keyframe = stream, tick, number in cut.keys
                packet.pts, packet.dts, packet.duration = done + frame, done + step - delay, 1
                container.mux(packet)
            done += len(cut.packets)
    out.seek(0, os.SEEK_END)


def _stream_like(video: VideoIndex, container: Any) -> Any:
    with video_stream(video.file) as (_, template):
        return container.add_stream_from_template(template, opaque=True)
