"""Write MCAP files with the `mcap` package: `write(path, [as_json("/topic", seconds, {...})])`."""

import base64
import json
from fractions import Fraction
from functools import cache
from typing import NamedTuple

import av
import numpy as np

from builders.ros import START_NS
from demoreel.media.video_encoder import keep_priority

ENCODERS = {
    "h264": ("libx264", {"x264-params": "keyint=8:scenecut=0:bframes=0:threads=1"}),
    "h264 b": ("libx264", {"x264-params": "keyint=8:scenecut=0:bframes=3:b-adapt=0:threads=1"}),
    "h264 slices": ("libx264", {"x264-params": "keyint=8:scenecut=0:bframes=0:threads=1:slices=3"}),
    "h265": ("libx265", {"x265-params": "keyint=8:scenecut=0:bframes=0:open-gop=0:log-level=none:pools=none"}),
    "h265 b": ("libx265", {"x265-params": "keyint=8:scenecut=0:bframes=3:b-adapt=0:log-level=none:pools=none"}),
    "av1": ("libsvtav1", {"svtav1-params": "keyint=8:lp=1", "preset": "12", "crf": "20"}),
}
# Each field is a name, a type and, if it is not plain, "repeated" or "optional".
MESSAGES = {
    "Joints": ["position double repeated"],
    "Text": ["data string"],
    "CompressedVideo": ["data bytes", "format string"],
    "Part": ["id int32", "weights double repeated"],
    "Reading": [
        *("level float", "ticks int64", "ok bool", "note string", "spare double optional", "mode int32 optional"),
        *("part Part", "parts Part repeated", "timestamp .google.protobuf.Timestamp", "next Reading"),
    ],
}


class Logged(NamedTuple):
    topic: str
    seconds: float
    encoding: str
    schema: tuple[str, bytes] | None
    data: bytes
    sequence: int = 0


def write(path, messages, metadata=None, compression="NONE"):
    from mcap.writer import CompressionType, Writer

    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        writer = Writer(file, chunk_size=4000, compression=CompressionType[compression])
        writer.start()
        channels = {}
        for topic, seconds, encoding, schema, data, sequence in messages:
            if topic not in channels:
                language = {"json": "jsonschema"}.get(encoding, encoding)
                number = writer.register_schema(schema[0], language, schema[1]) if schema else 0
                channels[topic] = writer.register_channel(topic, encoding, number)
            time = START_NS + round(seconds * 1e9)
            writer.add_message(channels[topic], time, data, time, sequence)
        for name, entries in (metadata or {}).items():
            writer.add_metadata(name, entries)
        writer.finish()
    return path


def as_json(topic, seconds, value, name=None, schema=None):
    text = json.dumps(value, default=lambda data: base64.b64encode(data).decode())
    return Logged(topic, seconds, "json", (name, json.dumps(schema or {}).encode()) if name else None, text.encode())


@cache
def definitions():
    from google.protobuf import descriptor_pb2, descriptor_pool, timestamp_pb2

    files = descriptor_pb2.FileDescriptorSet()  # the one that is imported comes last, which readers must allow
    file = files.file.add(name="lab.proto", package="lab", syntax="proto3")
    file.dependency.append("google/protobuf/timestamp.proto")
    timestamp_pb2.DESCRIPTOR.CopyToProto(files.file.add())
    for name, members in MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, (member, kind, *label) in enumerate(map(str.split, members), 1):
            own = message.field.add(name=member, number=number, label=3 if label == ["repeated"] else 1)
            if kind.islower():
                own.type = getattr(own, f"TYPE_{kind.upper()}")
            else:
                own.type, own.type_name = own.TYPE_MESSAGE, kind if "." in kind else f".lab.{kind}"
            if label == ["optional"]:
                own.proto3_optional, own.oneof_index = True, len(message.oneof_decl)
                message.oneof_decl.add(name=f"_{member}")
    pool = descriptor_pool.DescriptorPool()
    for one in reversed(files.file):
        pool.Add(one)
    return pool, files.SerializeToString()


def as_protobuf(topic, seconds, name, **values):
    from google.protobuf.message_factory import GetMessageClass

    pool, stored = definitions()
    message = GetMessageClass(pool.FindMessageTypeByName(f"lab.{name}"))(**values)
    return Logged(topic, seconds, "protobuf", (f"lab.{name}", stored), message.SerializeToString())


@cache
def video(kind, count=24, options=None, pace=2):
    """Return the packets in decoding order, the frame that each holds, and the frames that FFmpeg decodes."""
    name, usual = ENCODERS[kind]
    encoder = av.CodecContext.create(name, "w")
    encoder.height, encoder.width, encoder.pix_fmt, encoder.time_base = 66, 72, "yuv420p", Fraction(1, 10)
    encoder.options, packets = usual | dict(options or ()), []
    with keep_priority():
        encoder.open()
    scene = np.random.default_rng(0).integers(0, 200, (11, 12 + count, 3), np.uint8).repeat(6, 0).repeat(6, 1)
    for number in range(count):
        frame = av.VideoFrame.from_ndarray(scene[:, pace * number : pace * number + 72].copy(), "rgb24")
        frame.pts = number
        packets += encoder.encode(frame)
    packets += encoder.encode()
    decoder = av.CodecContext.create({"libx264": "h264", "libx265": "hevc"}.get(name, "libdav1d"), "r")
    frames = [frame.to_ndarray(format="rgb24") for packet in [*packets, None] for frame in decoder.decode(packet)]
    return [bytes(packet) for packet in packets], [packet.pts for packet in packets], np.stack(frames)


def pieces(kind, data, topic="/eye", times=None):
    """Messages of a video, by default ten a second. None stands for one that is lost."""
    return [
        as_protobuf(
            topic, number / 10 if times is None else times[number], "CompressedVideo", data=piece, format=kind[:4]
        )
        for number, piece in enumerate(data)
        if piece is not None
    ]


def demonstration(steps=10, first=0):
    """An episode as ABC-130k has them, with a channel of JSON beside."""
    messages = [as_protobuf("/instruction", 0, "Text", data="fold")]
    for step, camera in enumerate(pieces("h264", video("h264")[0][:steps], "/top-camera")):
        for side, part, role in np.ndindex(2, 2, 2):
            topic = f"/{('left', 'right')[side]}-{('arm', 'ee')[part]}-{('state', 'action')[role]}"
            position = [first + step + 100 * side + 10 * part + role / 2] * (1 if part else 6)
            messages.append(as_protobuf(topic, step / 10, "Joints", position=position))
        messages += [as_json("/force", step / 10, {"z": first + step}), camera]
    return messages
