"""Find where the encoder was started anew in a video that was joined from several, without decoding it."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from demoreel.media.bitstreams import Av1Parser
from demoreel.media.video_index import VideoIndex, starts_afresh

_HEAD_BYTES = 1 << 10  # of a packet, in which x264 names itself
_X264 = b"x264 - core"


class EncoderMarks(NamedTuple):
    """The frames that may be the first of an encoding, and those of them that must be."""

    possible: frozenset[int]
    certain: frozenset[int]


def encoder_marks(video: VideoIndex) -> EncoderMarks | None:
    """Return None if the key frames do not differ in this.

    SVT-AV1 counts frames from zero, but only up to 127. x264 signs its first frame, and x265 makes only that an IDR.
    """
    codec, opened, marked, counts = video.stream.codec, video.file.open(), set(), {}
    keys = np.flatnonzero(video.frame_packets == video.frame_entries).tolist()
    for frame in keys:
        packet = video.frame_packets.item(frame)
        size = min(video.packet_sizes.item(packet), _HEAD_BYTES if codec == "h264" else video.file.size)
        data = memoryview(opened.read(video.packet_offsets.item(packet), size))
        if "av1" in codec or codec == Av1Parser.decoder:
            (parser := Av1Parser()).feed(data)
            if not (found := parser.finish()) or not found[0].period:
                return None
            counts[frame] = parser.last_shown, found[0].period
            is_marked = not parser.last_shown
        else:
            is_marked = _X264 in bytes(data) if codec == "h264" else starts_afresh(data, codec, video.stream.extradata)
        if is_marked:
            marked.add(frame)
    if 0 not in marked or len(marked) == len(keys):
        return None
    wrapped = {key for last, key in pairwise(counts) if not (counts[last][0] + key - last) % counts[last][1]}
    return EncoderMarks(frozenset(marked), frozenset(marked - wrapped))
