"""Find where each frame of a video lies, and which packets it takes to decode it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from demoreel.errors import DataError, Problem
from demoreel.media.video_units import stands_alone
from demoreel.storage import limits
from demoreel.storage.cache import Cache
from demoreel.storage.cache_file import Draft
from demoreel.storage.files import SourceFile


@dataclass(frozen=True)
class Stream:
    """All that a decoder is set up from. Videos with equal streams share decoders."""

    codec: str
    extradata: bytes
    height: int
    width: int
    # The container's colour tags, for bitstreams that carry none.
    colorspace: int
    color_range: int


@dataclass(frozen=True)
class VideoIndex:
    """Packets are numbered in decoding order. Frames are numbered in display order, as a player shows them."""

    file: SourceFile
    stream: Stream
    packet_offsets: np.ndarray
    packet_sizes: np.ndarray
    frame_times: np.ndarray  # seconds after the first frame
    frame_packets: np.ndarray  # the packet that holds each frame
    frame_entries: np.ndarray  # the key packet from which decoding reaches each frame

    @classmethod
    def of(cls, file: SourceFile, cache: Cache) -> "VideoIndex":
        entry = cache.load(("video", file.path), file, lambda: _scan(file))
        return cls(file, Stream(**{**entry.meta, "extradata": bytes.fromhex(entry.meta["extradata"])}), **entry.arrays)

    @cached_property
    def frame_interval(self) -> float:
        """The mean number of seconds between frames; 0 if there is only one."""
        return self.frame_times.item(-1) / max(1, len(self.frame_times) - 1)

    @property
    def duration(self) -> float:
        return self.frame_times.item(-1) + self.frame_interval


def describe(file: SourceFile) -> tuple[int, int, bool]:
    """Height, width, and whether the video holds depth, from the file's header."""
    with video_stream(file) as (_, stream):
        return stream.height, stream.width, _is_depth(stream)


def _is_depth(stream: Any) -> bool:
    """One channel of 10 to 16 bits is how recorders store distances."""
    return (stream.codec_context.pix_fmt or "").startswith("gray1")


@contextmanager
def video_stream(file: SourceFile) -> Iterator[tuple[Any, Any]]:
    import av

    try:
        # The format is named so that a playlist posing as a video cannot make FFmpeg open other files or hosts.
        with file.path_or_stream() as source, av.open(source, format="mp4", metadata_errors="ignore") as container:
            if not container.streams.video or container.streams.video[0].codec_context is None:
                raise DataError(f"{file.path} has no video track that FFmpeg can decode.")
            stream = container.streams.video[0]
            limits.require_within(file.path, "pixels in a frame", stream.height * stream.width, limits.MAX_IMAGE_PIXELS)
            yield container, stream
    except (av.FFmpegError, OSError) as error:
        raise DataError(
            Problem(
                f"{file.path} is not a readable video ({error.strerror}). It is cut off or corrupt.",
                "corrupt-file",
                file=file.path,
            )
        ) from error


def _scan(file: SourceFile) -> Draft:
    with video_stream(file) as (container, stream):
        if _is_depth(stream):
            raise DataError(f"{file.path} is depth video, which demoreel does not decode.")
        context = stream.codec_context
        codec, extradata = context.name, context.extradata or b""
        meta = {
            "codec": codec,
            "extradata": extradata.hex(),
            "height": stream.height,
            "width": stream.width,
            "colorspace": int(context.colorspace),
            "color_range": int(context.color_range),
        }
        packets: list[tuple[int, ...]] = []
        for packet in container.demux(stream):
            if packet.is_corrupt:  # the file ends inside it
                break
            if packet.size and packet.pts is not None:
                is_entry = packet.is_keyframe and (not packets or stands_alone(memoryview(packet), codec, extradata))
                packets.append((packet.pos, packet.size, packet.pts, is_entry, packet.is_discard))
        time_base = float(stream.time_base)
    offsets, sizes, pts, is_key, is_hidden = np.array(packets, np.int64).reshape(-1, 5).T
    shown = np.flatnonzero(is_hidden == 0)  # an edit list hides packets that are only there to be decoded from
    shown = shown[np.argsort(pts[shown], kind="stable")]
    keys = np.flatnonzero(is_key)
    if not len(shown) or not len(keys):
        raise DataError(
            Problem(
                f"{file.path} holds no frame that can be decoded. It is cut off or corrupt.",
                "corrupt-file",
                file=file.path,
            )
        )
    # By display time, not position: in an open GOP, frames stored after a key frame but shown before it
    # depend on the group before.
    entries = keys[(np.searchsorted(pts[keys], pts[shown], side="right") - 1).clip(0)]
    arrays = {
        "packet_offsets": offsets,
        "packet_sizes": sizes.astype(np.int32),
        "frame_times": (pts[shown] - pts[shown[0]]) * time_base,
        "frame_packets": shown.astype(np.int32),
        "frame_entries": entries.astype(np.int32),
    }
    return Draft(meta, arrays)
