"""Find where each frame of a video lies, and which packets it takes to decode it."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import dropwhile, pairwise, takewhile
from typing import IO, Any, NamedTuple

import numpy as np

from demoreel.errors import DamageError
from demoreel.media.containers import AVI, MP4, container_of, require_whole
from demoreel.media.mp4 import Orientation, declared_orientation, steady_times
from demoreel.storage import limits
from demoreel.storage.cache import Cache, Draft
from demoreel.storage.file_errors import error_class
from demoreel.storage.files import SourceFile
from demoreel.storage.scattered import Span

_H264_PLAIN_SLICES = {1, 2}
_HEVC_IDR_SLICES = {19, 20}
_PARAMETER_SETS = {"h264": {7, 8}, "hevc": {32, 33, 34}}
# Which byte of the extradata gives the width of a length, and how to shift and mask a header to get the kind.
_NAL_HEADERS = {"h264": (4, 0, 31), "hevc": (21, 1, 63)}
_START_CODE = re.compile(b"\0\0\1(.)", re.DOTALL)
_BLOCK_HEADER_BYTES = 16  # more than Matroska puts before a packet
_NEVER = -(1 << 62)


@dataclass(frozen=True)
class CodecParameters:
    """All that a decoder is set up from. Videos with equal parameters share decoders."""

    codec: str
    extradata: bytes
    height: int
    width: int
    # The container's colour tags, for bitstreams that carry none.
    colorspace: int
    color_range: int
    is_strict: bool = False  # bytes may be missing, so what does not keep to the standard is taken for damage
    # What a container states in place of the codec, for raw and lossless video above all.
    tag: str = ""
    pixel_format: str = ""
    pixel_bits: int = 0


@dataclass(frozen=True)
class VideoIndex:
    """The packets of a video in decoding order, and its frames in the order in which a player shows them."""

    file: SourceFile
    stream: CodecParameters
    orientation: Orientation
    packet_offsets: np.ndarray
    packet_sizes: np.ndarray
    frame_times: np.ndarray  # seconds after the first frame
    frame_packets: np.ndarray  # the packet that holds each frame
    frame_entries: np.ndarray  # the key packet from which decoding reaches each frame

    @classmethod
    def of(cls, file: SourceFile, cache: Cache, span: tuple[float, ...] = ()) -> "VideoIndex":
        entry = cache.load(("video", file.path, *span), file, lambda: _build_index(file, span))
        stream = entry.meta["stream"] | {"extradata": bytes.fromhex(entry.meta["stream"]["extradata"])}
        return cls(file, CodecParameters(**stream), Orientation(*entry.meta["orientation"]), **entry.arrays)

    @classmethod
    def of_span(cls, file: SourceFile, cache: Cache, start: float, stop: float) -> "VideoIndex":
        """Index at least the frames between these times, and read little else. Frames are numbered within the span."""
        if stop < math.inf and not cache.has(("video", file.path)):
            with suppress(DamageError):  # the whole video tells what is amiss
                return cls.of(file, cache, (start, stop))
        return cls.of(file, cache)

    @cached_property
    def frame_interval(self) -> float:
        """The mean number of seconds between frames; 0 if there is only one."""
        return (self.frame_times.item(-1) - self.frame_times.item(0)) / max(1, len(self.frame_times) - 1)

    @property
    def duration(self) -> float:
        return self.frame_times.item(-1) + self.frame_interval

    def packets(self, first: int, last: int) -> Iterator[Any]:
        """Read the packets from `first`, which is a key, to `last`, as FFmpeg takes them."""
        import av

        opened = self.file.open()
        for number in range(first, last + 1):
            packet = av.Packet(self.packet_sizes.item(number))
            opened.read_into(self.packet_offsets.item(number), memoryview(packet))
            yield packet

    def settings_in(self, number: int, packet: memoryview) -> bytes:
        """Return the settings that a packet puts in place of those in the file's header."""
        return _parameter_sets(packet, self.stream.codec, self.stream.extradata)

    def byte_spans(self, first: int, last: int) -> list[Span]:
        """Tell which bytes `packets` will read."""
        start = self.packet_offsets.item(first)
        return [(self.file, start, self.packet_offsets.item(last) + self.packet_sizes.item(last) - start)]


def probe_video(file: SourceFile) -> tuple[tuple[int, int], str]:
    """Read from the header the height and width at which frames are shown, and FFmpeg's name of their format."""
    with video_stream(file) as (_, stream):
        context = stream.codec_context
        return _orientation(file).size(context.height, context.width), context.pix_fmt or ""


def count_frames(file: SourceFile, cache: Cache) -> int:
    """Count the frames that a player shows. The video is indexed only if its header leaves doubt."""
    times = steady_times(file) if container_of(file) == MP4 else None
    return len(VideoIndex.of(file, cache).frame_times if times is None else times)


def _orientation(file: SourceFile) -> Orientation:
    return declared_orientation(file) if container_of(file) == MP4 else Orientation()


@contextmanager
def video_stream(file: SourceFile) -> Iterator[tuple[Any, Any]]:
    import av

    try:
        with file.path_or_stream() as source, _open(source, container_of(file)) as container:
            if not container.streams.video or container.streams.video[0].codec_context is None:
                raise DamageError(f"{file.path} has no video track that FFmpeg can decode.")
            stream = container.streams.video[0]
            pixels = stream.codec_context.height * stream.codec_context.width
            limits.require_within(file.path, "pixels in a frame", pixels, limits.MAX_IMAGE_PIXELS)
            yield container, stream
    except (av.FFmpegError, OSError) as error:
        text = f"{file.path} is not a readable video ({error.strerror}). It is cut off or corrupt."
        raise error_class(error)(text, "corrupt-file", file=file.path) from error


def _open(source: str | IO[bytes], container: str) -> Any:
    """The format is named so that a playlist posing as a video cannot make FFmpeg open other files or hosts."""
    import av

    open_video: Any = partial(av.open, source, format=container)
    try:
        return open_video()
    except UnicodeDecodeError:
        # A tag is not UTF-8. PyAV 19 accepts that and has no such keyword, but LeRobot 0.6 needs PyAV 15.
        if not isinstance(source, str):
            source.seek(0)
        return open_video(metadata_errors="ignore")


class _Packet(NamedTuple):
    offset: int
    size: int
    shown_at: int
    decoded_at: int  # never later than it, or any packet after it, is shown
    is_entry: bool
    is_hidden: bool


def _packets(container: Any, stream: Any, is_at_start: bool = True) -> Iterator[_Packet]:
    codec, extradata = stream.codec_context.name, stream.codec_context.extradata or b""
    for packet in container.demux(stream):
        if packet.is_corrupt:  # the file ends inside it
            break
        if packet.size and packet.pts is not None:
            is_entry = packet.is_keyframe and (is_at_start or _stands_alone(memoryview(packet), codec, extradata))
            decoded_at = _NEVER if packet.dts is None else packet.dts
            yield _Packet(packet.pos, packet.size, packet.pts, decoded_at, is_entry, packet.is_discard)
            is_at_start = False


def _packets_outside_mp4(file: SourceFile, container: Any, stream: Any) -> list[_Packet]:
    """List the packets of an AVI or Matroska file.

    AVI does not say when a frame is shown. If frames may be stored out of order, they are decoded once to find out.
    """
    context, packets, shown = stream.codec_context, list[_Packet](), list[int]()
    is_avi, extradata, shift = container_of(file) == AVI, context.extradata or b"", 0
    must_decode = is_avi and (context.has_b_frames or context.name in _NAL_HEADERS)
    context.thread_count, context.options = 1, {"err_detect": "explode", "strict": "strict", "skip_loop_filter": "all"}
    for packet in container.demux(stream):
        if packet.is_corrupt:
            break
        if not packet.size:
            continue
        if not packets:
            room = min(packet.size + _BLOCK_HEADER_BYTES, file.size - packet.pos)
            shift = bytes(file.open().read(packet.pos, room)).find(bytes(packet))
        if shift < 0 or (packets and packet.pos + shift < packets[-1].offset + packets[-1].size):
            text = f"{file.path} does not store its frames one by one. Remux it with `ffmpeg -i IN -c copy OUT.mov`."
            raise DamageError(text, "unsupported", file=file.path)
        if not is_avi and packet.pts is None and context.has_b_frames:
            text = f"{file.path} does not say in which order its frames are shown. Encode it again with FFmpeg."
            raise DamageError(text, "unsupported", file=file.path)
        is_entry = packet.is_keyframe and (not packets or _stands_alone(memoryview(packet), context.name, extradata))
        time = next(
            (own for own in (packet.dts if is_avi else packet.pts, packet.dts) if own is not None), len(packets)
        )
        packets.append(_Packet(packet.pos + shift, packet.size, time, _NEVER, is_entry, False))
        if must_decode:
            packet.pts = len(packets) - 1
            shown += [frame.pts for frame in context.decode(packet)]
    if not must_decode:
        return packets
    shown += [frame.pts for frame in context.decode(None)]
    times = dict(zip(shown, (packet.shown_at for packet in packets), strict=False))
    if len(times) < len(shown) or None in times:
        raise DamageError(f"{file.path} has packets with several frames. Encode it again with FFmpeg.", "unsupported")
    return [
        one._replace(shown_at=times.get(n, 0), is_hidden=n not in times, is_entry=one.is_entry and n in times)
        for n, one in enumerate(packets)
    ]


def _first_time(packets: Iterator[_Packet]) -> int:
    times: list[int] = []
    for packet in packets:
        times += [] if packet.is_hidden else [packet.shown_at]
        if times and packet.decoded_at >= min(times):
            break
    return min(times, default=0)


def _packets_around(
    file: SourceFile, container: Any, stream: Any, origin: int, first: float, last: float
) -> list[_Packet]:
    """List the packets from a key frame shown no later than `first` to the last that may be shown by `last`."""

    def needed(packets: Iterator[_Packet]) -> list[_Packet]:
        return list(takewhile(lambda packet: packet.decoded_at <= last, packets))

    back = 0.0
    while first - back > origin:
        container.seek(int(first - back), stream=stream)
        packets = needed(dropwhile(lambda packet: not packet.is_entry, _packets(container, stream, is_at_start=False)))
        if packets and packets[0].shown_at <= first:
            return packets
        back = 4 * back + 0.1 / float(stream.time_base)
    with video_stream(file) as opened:  # anew, as a seek would pass over what an edit list hides
        return needed(_packets(*opened))


def _build_index(file: SourceFile, span: tuple[float, ...]) -> Draft:
    if not (is_mp4 := container_of(file) == MP4):
        require_whole(file)
    with video_stream(file) as (container, stream):
        context = stream.codec_context
        meta = {
            "codec": context.name,
            "extradata": (context.extradata or b"").hex(),
            "height": context.height,
            "width": context.width,
            "colorspace": int(context.colorspace),
            "color_range": int(context.color_range),
        }
        time_base = float(stream.time_base)
        origin, first, last = None, -math.inf, math.inf
        if not is_mp4 or context.name == "rawvideo":
            tag = context.codec_tag if context.name in ("rawvideo", "mpeg4") else ""
            meta |= {"tag": tag, "pixel_format": context.pix_fmt or "", "pixel_bits": context.bits_per_coded_sample}
        if not is_mp4:
            packets = _packets_outside_mp4(file, container, stream)
        elif not span:
            packets = list(_packets(container, stream))
        else:
            origin = _first_time(_packets(container, stream))
            first, last = (origin + seconds / time_base for seconds in span)
            packets = _packets_around(file, container, stream, origin, first, last)
    offsets, sizes, pts, _, is_key, is_hidden = np.array(packets, np.int64).reshape(-1, 6).T
    # An edit list hides packets that are only there to be decoded from.
    shown = np.flatnonzero((is_hidden == 0) & (first <= pts) & (pts <= last))
    shown = shown[np.argsort(pts[shown], kind="stable")]
    keys = np.flatnonzero(is_key)
    if not len(shown) or not len(keys):
        raise DamageError(
            f"{file.path} holds no frame that can be decoded. It is cut off or corrupt.", "corrupt-file", file=file.path
        )
    # By display time, not position: in an open GOP, frames stored after a key frame but shown before it
    # depend on the group before.
    entries = keys[(np.searchsorted(pts[keys], pts[shown], side="right") - 1).clip(0)]
    arrays = {
        "packet_offsets": offsets,
        "packet_sizes": sizes.astype(np.int32),
        "frame_times": (pts[shown] - (pts[shown[0]] if origin is None else origin)) * time_base,
        "frame_packets": shown.astype(np.int32),
        "frame_entries": entries.astype(np.int32),
    }
    return Draft({"stream": meta, "orientation": list(_orientation(file))}, arrays)


def _stands_alone(packet: memoryview, codec: str, extradata: bytes) -> bool:
    """Whether decoding can start at a key frame. H.264 also marks as keys frames that only begin a recovery."""
    return codec != "h264" or _H264_PLAIN_SLICES.isdisjoint(_nal_types(packet, codec, extradata))


def starts_afresh(packet: memoryview, codec: str, extradata: bytes) -> bool:
    """Whether a key frame may follow another video. In HEVC, all but IDR frames go on counting from the last one."""
    return codec != "hevc" or not _HEVC_IDR_SLICES.isdisjoint(_nal_types(packet, codec, extradata))


def carries_settings(packet: memoryview, codec: str, extradata: bytes) -> bool:
    """Whether a packet replaces the settings in the file's header, as the key frames of joined videos do."""
    return bool(_parameter_sets(packet, codec, extradata))


def _parameter_sets(packet: memoryview, codec: str, extradata: bytes) -> bytes:
    units = _nal_units(packet, codec, extradata) if codec in _PARAMETER_SETS else ()
    return b"".join(unit for kind, unit in units if kind in _PARAMETER_SETS[codec])


def _nal_types(packet: memoryview, codec: str, extradata: bytes) -> Iterator[int]:
    return (kind for kind, _ in _nal_units(packet, codec, extradata))


def _nal_units(packet: memoryview, codec: str, extradata: bytes) -> Iterator[tuple[int, memoryview]]:
    """Yield each unit of an H.264 or HEVC packet with its type. MP4 stores each as its length, then its header."""
    width_at, shift, mask = _NAL_HEADERS[codec]
    if extradata.startswith((b"\0\0\1", b"\0\0\0\1")):  # as in AVI, where a start code comes before each
        for start, stop in pairwise([*(found.start(1) for found in _START_CODE.finditer(packet)), len(packet) + 3]):
            yield packet[start] >> shift & mask, packet[start : stop - 3]
        return
    if len(extradata) <= width_at:
        return
    at, width = 0, (extradata[width_at] & 3) + 1
    while (start := at + width) < len(packet):
        at = start + int.from_bytes(packet[at:start], "big")
        yield packet[start] >> shift & mask, packet[start:at]
