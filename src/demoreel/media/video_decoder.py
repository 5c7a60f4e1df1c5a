"""Decode chosen frames of an indexed video, by feeding its packets to a decoder that the thread keeps."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, cast

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from demoreel.errors import DamageError
from demoreel.media.mp4 import Orientation
from demoreel.media.video_depth import DepthScale, holds_depth
from demoreel.media.video_index import CodecParameters, VideoIndex
from demoreel.media.yuv import YuvFrame
from demoreel.storage.scattered import Span, looking_ahead

_DECODERS_PER_THREAD = 8
_BT709, _BT601 = 1, 6
_FULL_RANGE = 2
_OPTIONS = {
    # Assume as much reordering as the level allows. By default, FFmpeg drops frames until it has learnt how much.
    "h264": {"strict": "strict"},
    "libdav1d": {"max_frame_delay": "1"},
}
_per_thread = threading.local()


def decode_frames(
    video: VideoIndex, frames: Sequence[int], depth: DepthScale | None = None
) -> Iterator[np.ndarray | YuvFrame]:
    """Yield the RGB pixels of `frames`, or with `depth` their distances, turned as a player shows them.

    Most come as a `YuvFrame`, which `np.asarray` converts. While the frames ascend, those that share a key frame are
    decoded in one pass.
    """
    idle: dict[CodecParameters, _Decoder] = _per_thread.__dict__.setdefault("idle", {})
    try:
        # Taken out while in use: one that fails is never put back, and two readers never share one.
        decoder = idle.pop(video.stream, None) or _Decoder(video.stream)
        for group in looking_ahead(video.file.path, _group_by_key_frame(video, frames), partial(_byte_spans, video)):
            yield from decoder.decode(video, group, depth)
    except av.FFmpegError as error:
        raise DamageError(f"{video.file.path} does not decode ({error.strerror}). It is cut off or corrupt.") from error
    idle[video.stream] = decoder
    if len(idle) > _DECODERS_PER_THREAD:
        del idle[next(iter(idle))]


def _group_by_key_frame(video: VideoIndex, frames: Sequence[int]) -> Iterator[list[int]]:
    entry_of = video.frame_entries.item
    group: list[int] = []
    for frame in frames:
        if group and (frame < group[-1] or entry_of(frame) != entry_of(group[-1])):
            yield group
            group = []
        group.append(frame)
    if group:
        yield group


def _byte_spans(video: VideoIndex, group: list[int]) -> list[Span]:
    return video.byte_spans(video.frame_entries.item(group[0]), int(video.frame_packets[group].max()))


def _new_context(stream: CodecParameters) -> Any:
    context = cast(Any, av.CodecContext.create(stream.codec, "r"))
    context.thread_count = 1  # the loader's threads already fill the cores
    context.extradata = stream.extradata or None
    context.height, context.width = stream.height, stream.width
    context.colorspace, context.color_range = stream.colorspace, stream.color_range
    if stream.pixel_format:
        context.pix_fmt, context.bits_per_coded_sample = stream.pixel_format, stream.pixel_bits
    if stream.tag:
        context.codec_tag = stream.tag
    # "explode" makes damage an error. By default FFmpeg paints over it with neighbouring pixels.
    strictness = {"strict": "strict"} if stream.is_strict else {}  # by which dav1d checks where each tile ends
    context.options = {"err_detect": "explode", **strictness, **_OPTIONS.get(stream.codec, {})}
    return context


class _Decoder:
    def __init__(self, stream: CodecParameters) -> None:
        self._stream, self._context = stream, _new_context(stream)
        self._settings = b""  # the last that a packet gave
        self._converters: dict[tuple[int, int], Any] = {}

    def decode(self, video: VideoIndex, frames: list[int], depth: DepthScale | None) -> Iterator[np.ndarray | YuvFrame]:
        """Decode ascending `frames` that share a key frame."""
        packets = [video.frame_packets.item(frame) for frame in frames]
        done = 0
        for picture in self._pictures(video, video.frame_entries.item(frames[0]), max(packets)):
            if picture.pts == packets[done]:
                if picture.is_corrupt:
                    break
                pixels = self._pixels(picture, depth, video)
                while picture.pts == packets[done]:
                    yield pixels
                    done += 1
                    if done == len(frames):
                        return
        raise DamageError(f"{video.file.path}: frame {frames[done]:,} does not decode. The video is corrupt.")

    def _pictures(self, video: VideoIndex, first: int, last: int) -> Iterator[Any]:
        """Each picture carries its packet's number as its `pts`, so that no other can be mistaken for it."""
        for number, packet in enumerate(video.packets(first, last), first):
            packet.pts = number
            settings = video.settings_in(number, memoryview(packet))
            if number == first:
                packet.is_keyframe = True  # or FFmpeg would add a PNG frame to the one before
                self._restart(settings)
            self._settings = settings or self._settings
            yield from self._context.decode(packet)
        yield from self._context.decode(None)  # what it holds back for reordering

    def _restart(self, settings: bytes) -> None:
        """Settings from a packet outlast a flush, and so do their colour tags unless the next settings have some."""
        if self._context.is_open and settings != self._settings:
            self._context, self._settings = _new_context(self._stream), b""
        elif self._context.is_open:
            self._context.flush_buffers()

    def _pixels(self, picture: Any, depth: DepthScale | None, video: VideoIndex) -> np.ndarray | YuvFrame:
        stored, turn = picture.format.name, video.orientation.turn
        if depth is not None and depth.fits(stored):
            codes = picture.reformat(format=depth.pixel_format, **one_thread_option()).to_ndarray()
            return turn(depth.distances(codes))
        if depth is None and not holds_depth(stored):
            if (frame := YuvFrame.of(picture)) is None:
                return turn(self._to_rgb(picture))
            return frame if video.orientation == Orientation() else turn(np.asarray(frame))
        kind = "colour" if depth is None else "depth"
        raise DamageError(
            f"{video.file.path} has {stored} pixels, unlike the camera's other videos, which hold {kind}."
        )

    def _to_rgb(self, picture: Any) -> np.ndarray:
        """Older PyAV follows colour tags only if source and target differ, and then keeps them for later frames."""
        colorspace, color_range = tags = picture.colorspace, picture.color_range
        if tags not in self._converters:
            self._converters[tags] = VideoReformatter()
        converted = self._converters[tags].reformat(
            picture,
            format="rgb24",
            dst_colorspace=_BT601 if colorspace == _BT709 else _BT709,
            src_color_range=color_range,
            dst_color_range=_FULL_RANGE,
            **one_thread_option(),
        )
        return converted.to_ndarray()


@cache
def one_thread_option() -> dict[str, int]:
    """Newer PyAV converts colour on a thread per core unless told not to. Older PyAV has no such option."""
    with suppress(TypeError):
        VideoReformatter().reformat(av.VideoFrame(2, 2, "rgb24"), threads=1)
        return {"threads": 1}
    return {}
