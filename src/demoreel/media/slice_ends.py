"""Tell whether bytes are missing from amid a frame of H.264 or HEVC.

A slice states no length and has no checksum, and its arithmetic code turns any bytes into some picture, which FFmpeg
often returns without complaint. But only a sound slice is decoded to exactly its end. So its picture stays the same
when noise is put after it, and changes when its last bytes are replaced by noise.
"""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, cast

import av
import numpy as np

_START_CODE = re.compile(b"\0\0\1")
_PADDING = re.compile(b"\3\0\0|\0")  # cabac_zero_word, read backwards, and trailing_zero_8bits
# Without this message, FFmpeg marks any H.264 frame that follows no key frame as corrupt.
_RECOVERY_POINT = bytes.fromhex("000001060601c480")
_TAIL_BYTES = 6  # enough to reach past the bits that only close a slice
# Noise can decode to the same picture where a scene stands still, so several are tried. None holds a start code.
_NOISES = [hashlib.shake_256(bytes([seed])).digest(64).replace(b"\0", b"\1") for seed in range(12)]
_BLANK_PIXELS = 8  # the side of the smallest block


def is_whole(
    codec: str, settings: bytes, earlier: Callable[[], Sequence[bytes]], packet: bytes, cuts: Sequence[int]
) -> bool:
    """Tell whether a frame has all its slices, and each has all its bytes.

    Args:
        codec: "h264" or "hevc".
        settings: The parameter sets.
        earlier: Gives the packets before this one, from its key frame on.
        packet: The frame, in Annex B form.
        cuts: The places in it at which bytes may be missing, beside its end.
    """
    slices = list(_slices(codec, packet))
    # A slice of H.264 may run to the next start code. FFmpeg notices by itself if it does not meet the next slice.
    extended = packet
    for _, stop in reversed(slices if codec == "hevc" else slices[-1:]):
        extended = extended[:stop] + _NOISES[0] + extended[stop:]
    tails = [(max(start, stop - _TAIL_BYTES), stop) for start, stop in slices if any(start < at < stop for at in cuts)]

    def changes_at_each_end(decode: Callable[[bytes], bytes | None], picture: bytes) -> bool:
        return all(
            any(decode(packet[:start] + noise[: stop - start] + packet[stop:]) != picture for noise in _NOISES)
            for start, stop in tails
        )

    # How a slice parses does not depend on other frames, so it is first decoded alone, which is far cheaper.
    decode = partial(_decode, codec, settings + _RECOVERY_POINT * (codec == "h264"), ())
    if (picture := decode(packet)) and decode(extended) == picture and changes_at_each_end(decode, picture):
        return True
    if picture == b"":
        return False
    decode = partial(_decode, codec, settings, earlier())
    return bool((picture := decode(packet)) and decode(extended) == picture and changes_at_each_end(decode, picture))


def _slices(codec: str, packet: bytes) -> Iterator[tuple[int, int]]:
    """Yield where each slice begins, after its unit's first byte, and where it ends."""
    backwards = packet[::-1]
    for start, stop in pairwise([*(found.start() for found in _START_CODE.finditer(packet)), len(packet)]):
        if stop > start + 4 and (packet[start + 3] >> 1 < 22 if codec == "hevc" else packet[start + 3] & 31 in (1, 5)):
            while padding := _PADDING.match(backwards, len(packet) - stop):
                stop -= len(padding[0])
            yield start + 4, stop


def _decode(codec: str, settings: bytes, earlier: Sequence[bytes], packet: bytes) -> bytes | None:
    """Return a digest of the frame's pixels. It is empty if some were never written, and None if there is no frame."""
    context = cast(Any, av.CodecContext.create(codec, "r"))  # a new one, whose buffers are still blank
    context.thread_count = 1
    context.options = {"flags": "+output_corrupt", "flags2": "+showall", "apply_cropping": "0", "strict": "strict"}
    packets = [av.Packet(data if number else settings + data) for number, data in enumerate([*earlier, packet])]
    for number, own in enumerate(packets):
        own.pts = number
    try:
        pictures = (picture for own in [*packets, None] for picture in context.decode(own))
        picture = next((picture for picture in pictures if picture.pts == len(earlier)), None)
    except av.FFmpegError:
        return None
    if picture is None or (picture.is_corrupt and codec == "h264"):  # in HEVC, that only means that others are absent
        return None
    planes = [np.frombuffer(plane, np.uint8).reshape(plane.height, -1) for plane in picture.planes]
    depth = (picture.format.components[0].bits + 7) // 8
    planes = [rows[:, : plane.width * depth] for rows, plane in zip(planes, picture.planes, strict=True)]
    if codec == "hevc" and len(planes) == 3 and _has_blank_block(planes):
        return b""
    return hashlib.blake2b(b"".join(rows.tobytes() for rows in planes)).digest()


def _has_blank_block(planes: list[np.ndarray]) -> bool:
    """FFmpeg leaves a missing slice of HEVC as it finds its buffer. No colour has zeros in all three planes."""
    rows, columns = (size // _BLANK_PIXELS for size in planes[0].shape)
    written = np.zeros((rows, columns), bool)
    for plane in planes:
        height, width = plane.shape[0] // rows, plane.shape[1] // columns
        written |= plane.reshape(rows, height, -1).max(1).reshape(rows, columns, width).any(2)
    return not written.all()
