"""Write small MP4 files, and read them the plain way."""

import os
import platform
import struct
from fractions import Fraction

import av
import numpy as np

from demoreel.media.video_encoder import keep_priority
from demoreel.media.yuv import YuvFrame

os.environ.setdefault("SVT_LOG", "0")

ENCODERS = {
    "h264": ("libx264", {"crf": "8", "preset": "veryfast", "x264-params": "scenecut=0:b-adapt=0"}),
    "hevc": ("libx265", {"crf": "8", "preset": "ultrafast", "x265-params": "log-level=none:pools=none:scenecut=0"}),
    "av1": ("libsvtav1", {"crf": "8", "preset": "12", "svtav1-params": "lp=1"}),
    "mpeg4": ("mpeg4", {"qmin": "1", "qmax": "1", "bf": "2", "sc_threshold": "1000000000"}),
}


def grey_frames(levels, size=(64, 64)):
    return np.broadcast_to(np.array(levels, np.uint8)[:, None, None, None], (len(levels), *size, 3))


def moving_frames(count, size=(64, 64)):
    """A texture that slides, so that frames depend on each other and no two are alike."""
    texture = np.random.default_rng(0).integers(256, size=(size[0] // 8, size[1] // 8, 3), dtype=np.uint8)
    return np.stack([np.roll(texture.repeat(8, 0).repeat(8, 1), step, axis=1) for step in range(count)])


def write_video(path, frames, codec="h264", *, fps=30, gop=250, ticks=None, options=None, muxer=None, **context):
    """`frames` are RGB arrays or PyAV frames, shown at `ticks` / `fps`. A negative tick makes an edit list.

    `context` sets attributes of the encoder, such as `pix_fmt`.
    """
    encoder, defaults = ENCODERS.get(codec, (codec, {}))
    path.parent.mkdir(parents=True, exist_ok=True)
    frames = [av.VideoFrame.from_ndarray(f.copy(), "rgb24") if isinstance(f, np.ndarray) else f for f in frames]
    with av.open(str(path), "w", format="mp4", options=muxer or {}) as container:
        stream = container.add_stream(encoder, rate=fps, options={**defaults, "g": str(gop), **(options or {})})
        settings = {"height": frames[0].height, "width": frames[0].width, "pix_fmt": "yuv420p", "thread_count": 1}
        for name, value in (settings | context).items():
            setattr(stream.codec_context, name, value)
        with keep_priority():
            container.start_encoding()
        for frame, tick in zip(frames, range(len(frames)) if ticks is None else ticks, strict=True):
            frame.pts, frame.time_base = tick, Fraction(1, fps)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def repeat_first_frame(path, times):
    """Make a long video cheaply from one of key frames alone, by showing its first frame `times` times."""
    with av.open(str(path)) as source, av.open(str(longer := path.with_suffix(".tmp")), "w", format="mp4") as out:
        stream = out.add_stream_from_template(source.streams.video[0])
        first, *rest = (bytes(packet) for packet in source.demux(video=0) if packet.size)
        time_base = 1 / source.streams.video[0].average_rate
        for tick, data in enumerate([first] * times + rest):
            packet = av.Packet(data)
            packet.stream, packet.time_base, packet.is_keyframe = stream, time_base, True
            packet.pts, packet.dts, packet.duration = tick, tick, 1
            out.mux(packet)
    longer.replace(path)


def join(path, parts):
    """Join videos without encoding them again, as LeRobot v3 does."""
    (names := path.with_suffix(".txt")).write_text("".join(f"file '{part.name}'\n" for part in parts))
    with av.open(str(names), format="concat") as source, av.open(str(path), "w", format="mp4") as out:
        stream = out.add_stream_from_template(source.streams.video[0])
        for packet in source.demux(video=0):
            if packet.size:
                packet.stream = stream
                out.mux(packet)
    return path


def played(path):
    """Every frame, as FFmpeg's own demuxer and decoder give them from front to back."""
    with av.open(str(path)) as container:
        return np.stack([_rgb(frame) for frame in container.decode(video=0)])


def _rgb(frame):
    """FFmpeg rounds colours differently on each kind of processor. demoreel gives those of x86 everywhere."""
    ours = None if platform.machine() in ("x86_64", "AMD64") else YuvFrame.of(frame)
    return frame.to_ndarray(format="rgb24") if ours is None else np.asarray(ours)


def tag_rotation(path, degrees, mirrored=False):
    """Give a video the display matrix that `ffmpeg -display_rotation` would: players turn it counterclockwise."""
    cos, sin = (round(65536 * f(np.radians(degrees))) for f in (np.cos, np.sin))
    flip = -1 if mirrored else 1
    data = bytearray(path.read_bytes())
    struct.pack_into(">5i", data, data.rindex(b"tkhd") + 44, flip * cos, -sin, 0, flip * sin, cos)
    path.write_bytes(data)
