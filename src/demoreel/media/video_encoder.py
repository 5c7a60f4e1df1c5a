"""Write MP4 videos in which frame n is shown at exactly n / fps.

`encode_video` encodes RGB or depth frames. `join_clips` copies the packets of other videos, and decodes nothing.
"""

import os
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from demoreel.media.containers import MP4, container_of
from demoreel.media.mp4 import Orientation
from demoreel.media.video_depth import DepthScale
from demoreel.media.video_index import CodecParameters, VideoIndex, carries_settings, starts_afresh, video_stream

_CODECS = {"libdav1d": "av1", "libaom-av1": "av1", "av1": "av1", "h264": "h264", "hevc": "hevc", "mpeg4": "mpeg4"}
ENCODERS = {"av1": "libsvtav1", "h264": "libx264", "hevc": "libx265"}
_RGB_ENCODER = "libx264rgb"
AV1_PRESET = 12
_LEAST_SIDES = {"av1": 16, "h264": 16, "hevc": 64}  # x265 writes past its buffers on narrower frames
_LEAST_SIDE_FOR_THREADS = 64  # on several threads, SVT-AV1 3.0 divides by zero on tiny frames
_LONGEST_SIDE = 8192
_SLOWEST, _FASTEST = Fraction(1), Fraction(240)  # SVT-AV1 refuses other rates; they only steer its choices
_BT601, _LIMITED_RANGE = 6, 1
_starting = threading.Lock()  # SVT-AV1 fills global tables as it starts


@dataclass(frozen=True)
class Encoding:
    """How to encode a video. With `depth`, frames are distances on that scale, and HEVC stores their codes exactly."""

    codec: str
    crf: int
    keyframe_interval: int
    depth: DepthScale | None = None
    is_rgb: bool = False  # H.264 of the colours themselves, which keeps every pixel at a CRF of 0

    @property
    def pixel_format(self) -> str:
        """The format that a frame is decoded to."""
        return self.depth.pixel_format if self.depth else "gbrp" if self.is_rgb else "yuv420p"

    @property
    def encoder(self) -> str:
        return _RGB_ENCODER if self.is_rgb else ENCODERS[self.codec]


def frame_rate(fps: float) -> Fraction:
    """Turn a rate into a fraction, which is exact for 29.97 and for 30000/1001."""
    return Fraction(fps).limit_denominator(10_000)


def allowed_sides(codec: str) -> range:
    """Return the heights and widths that a codec takes. They are even, since 4:2:0 colour pairs pixels."""
    return range(_LEAST_SIDES[codec], _LONGEST_SIDE + 1, 2)


def has_encoder(codec: str | Encoding) -> bool:
    import av

    return (ENCODERS[codec] if isinstance(codec, str) else codec.encoder) in av.codecs_available


def encode_video(
    out: IO[bytes],
    clips: Iterable[Iterable[np.ndarray]],
    size: tuple[int, int],
    fps: float,
    encoding: Encoding,
    threads: int = 1,
) -> None:
    """Encode clips of frames as one video. Each starts on a key frame, so it can later be copied out."""
    import av
    from av.video.frame import PictureType
    from av.video.reformatter import VideoReformatter

    from demoreel.media.video_decoder import one_thread_option

    tick, converter, number = 1 / frame_rate(fps), VideoReformatter(), 0
    with av.open(out, "w", format="mp4") as container:
        stream = _start_stream(container, size, tick, encoding, threads)

        def write(frame: Any) -> None:
            for packet in stream.encode(frame):
                packet.duration = 1  # or the last frame would take no time, and readers would miscount the rate
                container.mux(packet)

        for clip in clips:
            for step, pixels in enumerate(clip):
                if encoding.depth:
                    frame = av.VideoFrame.from_ndarray(encoding.depth.codes(pixels), encoding.pixel_format)
                else:
                    rgb = av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(pixels), "rgb24")
                    frame = converter.reformat(rgb, format=stream.codec_context.pix_fmt, **one_thread_option())
                frame.pts, frame.time_base = number, tick
                frame.pict_type = PictureType.NONE if step else PictureType.I
                write(frame)
                number += 1
        write(None)
    out.seek(0, os.SEEK_END)


def _start_stream(container: Any, size: tuple[int, int], tick: Fraction, encoding: Encoding, threads: int) -> Any:
    os.environ.setdefault("SVT_LOG", "1")  # errors alone; it has no other switch for the banner that it prints
    if encoding.codec == "av1" and min(size) < _LEAST_SIDE_FOR_THREADS:
        threads = 1
    rate = min(max(1 / tick, _SLOWEST), _FASTEST)
    stream = container.add_stream(encoding.encoder, rate, _options(encoding, threads))
    context = stream.codec_context
    context.height, context.width = size
    context.pix_fmt, context.thread_count = "rgb24" if encoding.is_rgb else encoding.pixel_format, threads
    context.time_base = stream.time_base = tick
    if not (encoding.depth or encoding.is_rgb):  # untagged, players take large frames for BT.709
        context.colorspace, context.color_range = _BT601, _LIMITED_RANGE
    with _starting, keep_priority():
        container.start_encoding()
    return stream


def _options(encoding: Encoding, threads: int) -> dict[str, str]:
    own = {
        # Its `lp` is a level of parallelism, up to 6.
        "av1": {"preset": str(AV1_PRESET), "svtav1-params": f"lp={min(threads, 6)}:force-key-frames=1"},
        "h264": {"forced-idr": "1"},
        # With B-frames, it leaves the decoding times of a video of one or two frames unset.
        "hevc": {"forced-idr": "1", "x265-params": f"log-level=error:open-gop=0:bframes=0:pools={threads}"},
    }
    if encoding.depth:
        own["hevc"] |= {"preset": "ultrafast", "x265-params": own["hevc"]["x265-params"] + ":lossless=1"}
    return {"crf": str(encoding.crf), "g": str(encoding.keyframe_interval), **own[encoding.codec]}


@contextmanager
def keep_priority() -> Iterator[None]:
    """Start an encoder in this block, and the calling thread and the encoder's keep the caller's priority.

    Where it may, as for root, SVT-AV1 gives them the highest real-time priority as it starts, and has no option
    against that. Every later thread and child process would inherit it, and keep all else on the machine from running.
    """
    if sys.platform != "linux":
        yield
        return
    policy, priority = os.sched_getscheduler(0), os.sched_getparam(0)
    others = _thread_ids() - {threading.get_native_id()}
    try:
        yield
    finally:
        for thread in _thread_ids() - others:
            with suppress(ProcessLookupError):  # it has ended
                if os.sched_getscheduler(thread) == os.SCHED_FIFO:
                    os.sched_setscheduler(thread, policy, priority)


def _thread_ids() -> set[int]:
    return {int(folder.name) for folder in Path("/proc/self/task").glob("*")}


class ClipSetup(NamedTuple):
    """What clips must have in common to be joined."""

    stream: CodecParameters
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
class Clip:
    """Consecutive packets of a video that decode to some of its frames with no help from any other packet."""

    video: VideoIndex
    packets: range
    shown_at: np.ndarray  # each packet's frame, counted from the clip's start
    keys: frozenset[int]  # the packets that are key frames
    setup: ClipSetup

    @classmethod
    def of(cls, video: VideoIndex, frames: np.ndarray) -> "Clip | None":
        """Return the clip that holds these frames, or None if they would have to be encoded again."""
        stream, packets, keys = video.stream, video.frame_packets[frames], video.frame_entries[frames]
        first, shown_at = packets.item(0), np.argsort(packets)
        is_unbroken = np.array_equal(packets[shown_at], first + np.arange(len(frames))) and (np.diff(frames) == 1).all()
        if stream.codec not in _CODECS or container_of(video.file) != MP4 or not is_unbroken or keys.min() != first:
            return None
        head = memoryview(video.file.open().read(video.packet_offsets.item(first), video.packet_sizes.item(first)))
        if not starts_afresh(head, stream.codec, stream.extradata):
            return None
        setup = ClipSetup(stream, video.orientation, carries_settings(head, stream.codec, stream.extradata))
        return cls(video, range(first, first + len(frames)), shown_at, frozenset(keys.tolist()), setup)

    @property
    def size(self) -> int:
        return int(self.video.packet_sizes[self.packets.start : self.packets.stop].sum(dtype=np.int64))

    @property
    def delay(self) -> int:
        """The number of frames by which decoding must run ahead of showing."""
        return int((np.arange(len(self.packets)) - self.shown_at).max())


def join_clips(out: IO[bytes], clips: Iterable[Clip], fps: float, delay: int) -> None:
    """Write clips that share a `ClipSetup` as one video at `fps`. `delay` is the largest of their delays."""
    import av

    rest, tick, done = iter(clips), 1 / frame_rate(fps), 0
    first = next(rest)
    with av.open(out, "w", format="mp4") as container:
        with video_stream(first.video.file) as (_, template):
            stream: Any = container.add_stream_from_template(template, opaque=True)
        stream.time_base = tick
        for clip in chain([first], rest):
            video, opened = clip.video, clip.video.file.open()
            for step, (number, frame) in enumerate(zip(clip.packets, clip.shown_at.tolist(), strict=True)):
                packet = av.Packet(video.packet_sizes.item(number))
                opened.read_into(video.packet_offsets.item(number), memoryview(packet))
                packet.stream, packet.time_base, packet.is_keyframe = stream, tick, number in clip.keys
                packet.pts, packet.dts, packet.duration = done + frame, done + step - delay, 1
                container.mux(packet)
            done += len(clip.packets)
    out.seek(0, os.SEEK_END)
