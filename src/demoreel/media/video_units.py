"""Look at the kinds of unit in an H.264 or HEVC packet, as MP4 stores them: each is its length, then its header."""

from collections.abc import Iterator

_H264_PLAIN_SLICES = {1, 2}
_HEVC_IDR_SLICES = {19, 20}
_PARAMETER_SETS = {"h264": {7, 8}, "hevc": {32, 33, 34}}
# Which byte of the extradata gives the width of a length, and how to shift and mask a header to get the kind.
_LAYOUTS = {"h264": (4, 0, 31), "hevc": (21, 1, 63)}


def stands_alone(packet: memoryview, codec: str, extradata: bytes) -> bool:
    """H.264 also marks frames as keys that only begin a recovery (open GOP, intra refresh). An IDR slice is sure."""
    return codec != "h264" or _H264_PLAIN_SLICES.isdisjoint(_kinds(packet, codec, extradata))


def starts_afresh(packet: memoryview, codec: str, extradata: bytes) -> bool:
    """Whether a key frame may follow another video. In HEVC, all but IDR frames go on counting from the last one."""
    return codec != "hevc" or not _HEVC_IDR_SLICES.isdisjoint(_kinds(packet, codec, extradata))


def carries_settings(packet: memoryview, codec: str, extradata: bytes) -> bool:
    """Whether a packet replaces the settings in the file's header, as the key frames of joined videos do."""
    return codec in _PARAMETER_SETS and not _PARAMETER_SETS[codec].isdisjoint(_kinds(packet, codec, extradata))


def _kinds(packet: memoryview, codec: str, extradata: bytes) -> Iterator[int]:
    width_at, shift, mask = _LAYOUTS[codec]
    if len(extradata) <= width_at:
        return
    at, width = 0, (extradata[width_at] & 3) + 1
    while at + width < len(packet):
        yield packet[at + width] >> shift & mask
        at += width + int.from_bytes(packet[at : at + width], "big")
