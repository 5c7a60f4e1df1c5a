"""Write bags with the writers of `rosbags`: `write(folder / "x", "mcap", [Sent("/topic", seconds, "type", {...})])`."""

import io
from functools import cache
from typing import NamedTuple

import numpy as np
from PIL import Image
from rosbags import rosbag1, rosbag2
from rosbags.interfaces import Nodetype
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

START_NS = 1_700_000_000 * 10**9
KINDS = ("bag", "bag bz2", "bag lz4", "db3", "db3 message", "db3 file", "mcap", "mcap storage", "mcap file")
FFMPEG_PACKET = "ffmpeg_image_transport_msgs/FFMPEGPacket"
_STAMPED = "builtin_interfaces/Time timestamp\n"
CUSTOM = {
    "ffmpeg_image_transport_msgs/msg/FFMPEGPacket": (
        "std_msgs/Header header\nint32 width\nint32 height\nstring encoding\nuint64 pts\nuint8 flags\n"
        "bool is_bigendian\nuint8[] data\n"
    ),
    "foxglove_msgs/msg/CompressedVideo": f"{_STAMPED}string frame_id\nuint8[] data\nstring format\n",
    "foxglove_msgs/msg/JointState": "string name\nfloat64 position\nfloat64 velocity\n",
    "foxglove_msgs/msg/JointStates": f"{_STAMPED}foxglove_msgs/JointState[] joints\n",
    "foxglove_msgs/msg/FrameTransform": (
        f"{_STAMPED}string parent_frame_id\nstring child_frame_id\n"
        "geometry_msgs/Vector3 translation\ngeometry_msgs/Quaternion rotation\n"
    ),
    "foxglove_msgs/msg/FrameTransforms": "foxglove_msgs/FrameTransform[] transforms\n",
    "tf2_msgs/msg/TFMessage": "geometry_msgs/TransformStamped[] transforms\n",
    "lab/msg/Part": "uint8 id\nfloat64[] weights\nstring label\n",
    "lab/msg/Command": "string[] joint_names\nfloat64[] positions\nint16[] efforts\nfloat64 speed\n",
    "lab/msg/Single": "string name\nfloat32 cmd\n",
    "lab/msg/Impedance": "string[] joint_names\nfloat64[] positions\nfloat64[] gains\n",
    "lab/msg/Reading": (
        "bool ok\nfloat64 level\nstring note\nint16[3] counts\nbuiltin_interfaces/Duration age\nint8 mode\n"
        "lab/Part[] parts\nuint64 ticks\ngeometry_msgs/Pose[] goals\nfloat32[] spare\n"
    ),
}


class Sent(NamedTuple):
    topic: str
    seconds: float
    type: str
    values: dict | bytes  # members that are left out are zero or empty


@cache
def typestore(is_ros1):
    store = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)
    for name, text in CUSTOM.items():
        if name not in store.types:
            store.register(get_types_from_msg(text, name))
    return store


def build(store, description, value):
    kind, about = description
    if kind == Nodetype.NAME:
        members = store.fielddefs[about][1]
        assert (value or {}).keys() <= dict(members).keys()
        return store.types[about](*(build(store, inner, (value or {}).get(key)) for key, inner in members))
    if kind == Nodetype.BASE:
        return value if value is not None else "" if about[0] == "string" else 0
    element, length = about
    items = value if value is not None else [None] * (length if kind == Nodetype.ARRAY else 0)
    if element[0] == Nodetype.BASE and element[1][0] != "string":
        return np.array(items if value is not None else [0] * len(items), element[1][0])
    return [build(store, element, item) for item in items]


def write(path, kind, messages, little_endian=True):
    """`kind` is one of KINDS. Returns the bag's path, which for ROS 1 has `.bag` added."""
    container, _, compression = kind.partition(" ")
    store = typestore(container == "bag")
    path.parent.mkdir(parents=True, exist_ok=True)
    if container == "bag":
        writer = rosbag1.Writer(path := path.with_name(f"{path.name}.bag"))
        writer.chunk_threshold = 4000
        if compression:
            writer.set_compression(writer.CompressionFormat[compression.upper()])
    else:
        plugin = rosbag2.StoragePlugin.MCAP if container == "mcap" else rosbag2.StoragePlugin.SQLITE3
        writer = rosbag2.Writer(path, version=9, storage_plugin=plugin)
        if compression:
            writer.set_compression(rosbag2.CompressionMode[compression.upper()], rosbag2.CompressionFormat.ZSTD)
    with writer:
        connections = {}
        for topic, seconds, name, data in messages:
            name = name.replace("/", "/msg/")
            if (topic, name) not in connections:
                connections[topic, name] = writer.add_connection(topic, name, typestore=store)
            if isinstance(data, dict):
                message = build(store, (Nodetype.NAME, name), data)
                if container == "bag":
                    data = store.serialize_ros1(message, name)
                else:
                    data = store.serialize_cdr(message, name, little_endian=little_endian)
            writer.write(connections[topic, name], START_NS + round(seconds * 1e9), data)
    return path


def number(topic, seconds, value, type="Float64"):
    return Sent(topic, seconds, f"std_msgs/{type}", {"data": value})


def joints(seconds, names, position, **more):
    return Sent("/joint_states", seconds, "sensor_msgs/JointState", {"name": names, "position": position, **more})


def stamped(sent, seconds):
    """The message with a header that says that it was made at `seconds`, on the recorder's clock."""
    stamp = dict(zip(("sec", "nanosec"), divmod(START_NS + round(seconds * 1e9), 10**9), strict=True))
    values = {"timestamp": stamp} if sent.type.startswith("foxglove") else {"header": {"stamp": stamp}}
    return sent._replace(values=sent.values | values)


def in_order(messages):
    return sorted(messages, key=lambda sent: sent.seconds)


def pose(position, orientation):
    return {
        "position": dict(zip("xyz", position, strict=True)),
        "orientation": dict(zip("xyzw", orientation, strict=True)),
    }


def transforms(topic, seconds, links, made=None):
    """`links` has a parent, a child and a pose of seven numbers for each."""
    header = {} if made is None else stamped(Sent(topic, 0, "", {}), made).values["header"]
    listed = [
        {
            "header": {**header, "frame_id": parent},
            "child_frame_id": child,
            "transform": dict(zip(("translation", "rotation"), pose(own[:3], own[3:]).values(), strict=True)),
        }
        for parent, child, own in links
    ]
    return Sent(topic, seconds, "tf2_msgs/TFMessage", {"transforms": listed})


def points(count):
    names, formats = ["x", "y", "z", "rgb", "ring"], ["<f4", "<f4", "<f4", "<f4", "<u2"]
    out = np.zeros(count, {"names": names, "formats": formats, "offsets": [0, 4, 8, 16, 21], "itemsize": 24})
    for number, name in enumerate(names):
        out[name] = np.arange(count) + 10 * number
    out["rgb"] = np.uint32(0xFF8001).view("<f4")
    return out


def cloud(topic, seconds, records, padding=0):
    records = np.atleast_2d(records)
    rows = np.pad(records.view(np.uint8), [(0, 0), (0, padding)])
    fields = [
        {"name": name, "offset": offset, "datatype": 7 if dtype.kind == "f" else 4, "count": 1}
        for name, (dtype, offset) in records.dtype.fields.items()
    ]
    values = {"height": len(records), "width": records.shape[1], "fields": fields, "point_step": records.itemsize}
    values |= {"is_bigendian": records.dtype["x"].byteorder == ">", "row_step": rows.shape[1], "data": rows.reshape(-1)}
    return Sent(topic, seconds, "sensor_msgs/PointCloud2", values)


def image(topic, seconds, pixels, encoding="rgb8", padding=0):
    rows = np.ascontiguousarray(pixels).reshape(len(pixels), -1).view(np.uint8)
    rows = np.pad(rows, [(0, 0), (0, padding)], constant_values=99)
    values = {"height": len(pixels), "width": pixels.shape[1], "encoding": encoding, "step": rows.shape[1]}
    values |= {"is_bigendian": int(pixels.dtype.byteorder == ">"), "data": rows.reshape(-1)}
    return Sent(topic, seconds, "sensor_msgs/Image", values)


def compressed(topic, seconds, data, form):
    return Sent(topic, seconds, "sensor_msgs/CompressedImage", {"format": form, "data": np.frombuffer(data, np.uint8)})


def encoded(pixels, form="PNG"):
    Image.fromarray(pixels).save(out := io.BytesIO(), form)
    return out.getvalue()


def frame(step, shape=(12, 16, 3)):
    return np.random.default_rng(step).integers(0, 256, shape, np.uint8)


def demonstration(steps=20, first=0, shape=(12, 16, 3)):
    """Cameras at 10 Hz, and joints at 50 Hz whose positions are the time and its negative."""
    messages = []
    for step in range(first, first + steps):
        messages.append(joints(step / 10, ["a", "b"], [step / 10, -step / 10]))
        messages.append(compressed("/wrist/compressed", step / 10, encoded(frame(step + 1000)), "png"))
        messages.append(image("/top", step / 10, frame(step, shape)))
        messages += [joints(time, ["b", "a"], [-time, time]) for time in step / 10 + np.arange(1, 5) / 50]
    return messages


def assert_demonstration(episode, first=0, shape=(12, 16, 3)):
    steps = first + np.arange(len(episode))
    np.testing.assert_allclose(episode.timestamps, (steps - first) / 10, atol=1e-9)
    np.testing.assert_allclose(episode["joint_states/position"][:], np.stack([steps, -steps], 1) / 10)
    np.testing.assert_array_equal(episode["top"][:], [frame(step, shape) for step in steps])
    np.testing.assert_array_equal(episode["wrist/compressed"][:], [frame(step + 1000) for step in steps])
