import struct

import numpy as np
import pytest

pytest.importorskip("rosbags")

from rosbags.interfaces import Nodetype

import demoreel as dr
from builders import ros
from demoreel.formats.ros.containers import Channel
from demoreel.formats.ros.decoder import Decoder, UnreadableError

NAN = np.nan
RGB = ros.frame(0, (4, 6, 3))
DEPTH = np.arange(24, dtype=np.uint16).reshape(4, 6) * 1000


@pytest.fixture(params=["bag", "mcap"])
def opened(request, tmp_path):
    return lambda messages, **options: dr.open(ros.write(tmp_path / "x", request.param, messages), **options)


def test_joints_are_matched_by_name_and_unused_effort_spoils_nothing(opened):
    """Known fault F20."""
    effort = [NAN, NAN]
    data = opened(
        [ros.joints(0, ["a", "b"], [1, 2], effort=effort), ros.joints(1, ["b", "a"], [20, 10], effort=effort)]
    )
    assert data.fields["joint_states/position"].names == ("a", "b")
    assert data[0]["joint_states/position"][:].tolist() == [[1, 2], [10, 20]]
    batch = dr.Samples(data, {"x": dr.Window("joint_states/position", offsets=[0])}).take([0, 1])
    assert not batch["x_is_pad"].any()
    assert "joint_states/velocity" not in data.fields


def test_joints_keep_the_order_of_the_first_message_like_the_unnamed_command_beside_them(opened):
    names = ["pan", "lift", "elbow", "gripper"]
    messages = [ros.joints(0, names, [1, 2, 3, 4]), ros.joints(1, names[::-1], [8, 7, 6, 5], velocity=[4, 3, 2, 1])]
    messages += [ros.number("/arm/commands", time, np.arange(2, 6) + 4 * time, "Float64MultiArray") for time in (0, 1)]
    data = opened(ros.in_order(messages))
    assert data.fields["joint_states/position"].names == data.fields["joint_states/velocity"].names == tuple(names)
    assert data[0]["joint_states/velocity"][1].tolist() == [1, 2, 3, 4]
    windows = {"state": dr.Window("joint_states/position"), "action": dr.Window("arm/commands/data", offsets=[0])}
    batch = dr.Samples(data, windows, [dr.Relative("action", "state")]).take([0, 1])
    assert batch["action"].tolist() == [[[1] * 4]] * 2


def test_later_bags_are_matched_to_the_first_by_name(tmp_path):
    for bag, names in enumerate(["cab", "bca", "bca"]):
        ros.write(tmp_path / str(bag), "bag", [ros.joints(0, list(names), list(map(ord, names)))])
    data = dr.open(tmp_path)
    assert data.fields["joint_states/position"].names == tuple("cab")
    assert [episode["joint_states/position"][0].tolist() for episode in data] == [list(b"cab")] * 3


def test_an_arm_and_its_gripper_may_share_a_topic(opened):
    arm = [ros.joints(time, ["j10", "j2"], [time + 10, time + 2], velocity=[1, 2]) for time in (0, 1, 2)]
    gripper = [ros.joints(time, ["finger"], [-time]) for time in (0.5, 1.5)]
    data = opened(arm + gripper)
    assert data.fields["joint_states/position"].names == ("j10", "j2", "finger")
    expected = [[10, 2, -0.5], [11, 3, -0.5], [11, 3, -1.5], [12, 4, -1.5]]
    assert data[0]["joint_states/position"][:].tolist() == expected
    assert data[0]["joint_states/velocity"][:].tolist() == [[1, 2]] * 4


def test_values_that_cannot_be_matched_to_joints_are_absent(opened):
    given = [(["a", "b"], [1, 2]), (["a", "b"], [3]), (["a", "a"], [4, 5]), (["a", "b"], []), (["b", "a"], [7, 6])]
    data = opened([ros.joints(time, *pair) for time, pair in enumerate(given)])
    np.testing.assert_array_equal(data[0]["joint_states/position"][:], [[1, 2], *[[NAN, NAN]] * 3, [6, 7]])


@pytest.mark.parametrize("count", [1, 2])
def test_a_trajectory_of_one_point_is_a_vector_of_named_joints(opened, count):
    def command(time, names, positions):
        points = [{"positions": positions, "time_from_start": {"sec": 1, "nanosec": 500_000_000}}] * count
        return ros.Sent("/command", time, "trajectory_msgs/JointTrajectory", {"joint_names": names, "points": points})

    data = opened([command(0, ["b", "a"], [2, 1]), command(1, ["a", "b"], [3, 4])])
    positions, seconds = (
        data[0][f"command/points/{member}"][:].tolist() for member in ("positions", "time_from_start")
    )
    assert data.fields["command/points/positions"].names == ("b", "a")
    assert positions == ([[2, 1], [4, 3]] if count == 1 else [[[2, 1]] * 2, [[4, 3]] * 2])
    assert seconds == ([1.5, 1.5] if count == 1 else [[1.5, 1.5]] * 2)


def test_poses_twists_and_wrenches_are_vectors(opened):
    force = {"force": {"x": 1, "z": 3}, "torque": {"y": 5}}
    data = opened(
        [
            ros.Sent("/tool", 0, "geometry_msgs/PoseStamped", {"pose": ros.pose([1, 2, 3], [0, 0, 0.6, 0.8])}),
            ros.Sent("/cmd_vel", 0, "geometry_msgs/Twist", {"linear": {"x": 1}, "angular": {"z": 6}}),
            ros.Sent("/ft", 0, "geometry_msgs/WrenchStamped", {"header": {"frame_id": "tcp"}, "wrench": force}),
            ros.Sent("/raw", 0, "std_msgs/Float32MultiArray", {"data": [1, 2]}),
        ]
    )
    assert {key: data[0][key][0].tolist() for key in list(data.fields)[:-2]} == {
        "cmd_vel": [1, 0, 0, 0, 0, 6],
        "ft/wrench": [1, 0, 3, 0, 5, 0],
        "raw/data": [1, 2],
        "tool/pose": [1, 2, 3, 0, 0, 0.6, 0.8],
    }
    assert data.fields["tool/pose"].names[2:4] == ("position.z", "orientation.x")
    assert data.fields["raw/data"].dtype == np.float32


@pytest.mark.parametrize(("kind", "little_endian"), [("bag", True), ("db3", True), ("mcap", False)])
@pytest.mark.parametrize("note", ["", "é", "four", "seven.."])  # each shifts the padding of what follows
def test_a_type_that_only_the_bag_defines_is_flattened(tmp_path, kind, little_endian, note):
    parts = [{"id": 200, "weights": [0.5], "label": note}, {"id": 2, "weights": [1.5], "label": "b"}]
    values = {"ok": True, "level": 0.25, "note": note, "counts": [1, -2, 3], "age": {"sec": -2, "nanosec": 250_000_000}}
    values |= {"mode": -3, "parts": parts, "ticks": 2**64 - 1, "goals": [ros.pose([1, 2, 3], [0, 0, 0, 1])]}
    episode = dr.open(ros.write(tmp_path / "x", kind, [ros.Sent("/r", 0, "lab/Reading", values)], little_endian))[0]
    assert {key[2:]: (episode[key][:].tolist()[0], episode[key].dtype) for key in episode if key[:2] == "r/"} == {
        "ok": (True, bool),
        "level": (0.25, np.float64),
        "note": (note, object),
        "counts": ([1, -2, 3], np.int16),
        "age": (-1.75, np.float64),
        "mode": (-3, np.int8),
        "parts/id": ([200, 2], np.uint8),
        "parts/weights": ([[0.5], [1.5]], np.float64),
        "parts/label": ([note, "b"], object),
        "ticks": (2**64 - 1, np.uint64),
        "goals": ([[1, 2, 3, 0, 0, 0, 1]], np.float64),
    }


def test_a_definition_may_be_idl():
    text = "module lab { module msg { struct Grip { boolean shut; double width; }; }; };"
    text = f"{'=' * 80}\nIDL: lab/msg/Grip\n{text}"
    values = Decoder(Channel("/g", "lab/msg/Grip", "cdr", text)).decode(
        memoryview(struct.pack("<xBxx?7xd", 1, True, 0.5))
    )
    assert (values["shut"], values["width"]) == (True, 0.5)


IDL_OF_ROSBAG2 = """\
================================================================================
IDL: lab/msg/Grip
// generated from rosidl_adapter/resource/msg.idl.em

#include "builtin_interfaces/msg/Time.idl"
  #include <lab/msg/Finger.idl>

module lab {
  module msg {
    typedef double double__2[2];
    module Grip_Constants {
      const uint8 OPEN = 1;
    };
    @verbatim (language="comment", text=
      "#1 of the grippers, see" "\\n"
      "https://example.org/grip")
    struct Grip {
      builtin_interfaces::msg::Time since;

      @default (value=0.0)
      double__2 range;

      sequence<lab::msg::Finger, 5> fingers;
    };
  };
};

================================================================================
IDL: lab/msg/Finger
#ifndef LAB__MSG__FINGER__IDL
#define LAB__MSG__FINGER__IDL
module lab { module msg { struct Finger { float force; }; }; };
#endif

================================================================================
IDL: builtin_interfaces/msg/Time
module builtin_interfaces { module msg { struct Time { int32 sec; uint32 nanosec; }; }; };
"""


def test_an_idl_definition_may_include_others():
    message = struct.pack("<xBxxiIddIff", 1, 2, 500_000_000, 0.25, 0.75, 2, 3, 4)
    values = Decoder(Channel("/g", "lab/msg/Grip", "cdr", IDL_OF_ROSBAG2)).decode(memoryview(message))
    assert (values["since"], values["range"].tolist(), values["fingers/force"]) == (2.5, [0.25, 0.75], [3, 4])


@pytest.mark.parametrize(
    ("encoding", "definition", "reason"),
    [("ros1", "lab/Loop inner", "nested too deeply"), ("ros1", "= 3", "does not parse"), ("protobuf", "", "protobuf")],
)
def test_unusable_definitions_say_why(encoding, definition, reason):
    with pytest.raises(UnreadableError, match=reason):
        Decoder(Channel("/x", "lab/Loop", encoding, definition))


@pytest.mark.parametrize(
    ("messages", "key", "reason"),
    [
        ([ros.number("/x", n, [0] * n, "Float64MultiArray") for n in (1, 2)], "x/data", "its length changes"),
        ([ros.number("/x", 0, [0] * 3000, "Float64MultiArray")], "x/data", "larger than the limit"),
        ([ros.number("/x", 0, 1.0), ros.number("/x", 1, 1, "Int64")], "x", "differing types"),
        ([ros.transforms("/tf", 0, [])], "tf", "hold no values"),
        ([ros.image("/x", 0, RGB[..., 0], "yuv411")], "x", "yuv411"),
        ([ros.compressed("/x", 0, b"\0\0\0\1video", "h264")], "x", "no key frame"),
    ],
)
def test_what_is_not_read_says_why(tmp_path, messages, key, reason):
    data = dr.open(ros.write(tmp_path / "x", "db3", [*messages, ros.number("/other", 0, 1.0)]))
    with pytest.raises(dr.DataError, match=reason):
        data.fields[key]


def raw(pixels, encoding, padding=0):
    return ros.image("/eye", 0, pixels, encoding, padding)


def packed(pixels, form, head=b""):
    return ros.compressed("/eye", 0, head + ros.encoded(pixels), form)


RED_AND_WHITE = np.uint8([[[254, 0, 0]] * 2, [[255, 255, 255]] * 2])
PICTURES = {
    "padded rows": (raw(RGB, "rgb8", 2), RGB, "image"),
    "bgr8": (raw(RGB[..., ::-1], "bgr8"), RGB, "image"),
    "rgba8": (raw(RGB[..., [0, 1, 2, 0]], "rgba8"), RGB, "image"),
    "bgra8": (raw(RGB[..., [2, 1, 0, 0]], "bgra8"), RGB, "image"),
    "mono8": (raw(RGB[..., 0], "mono8"), RGB[..., :1], "image"),
    "big-endian mono16": (raw(DEPTH.astype(">u2"), "mono16"), DEPTH[..., None], "image"),
    "16UC1": (raw(DEPTH, "16UC1"), DEPTH[..., None], "depth"),
    "32FC1": (raw(np.float32(DEPTH), "32FC1"), np.float32(DEPTH)[..., None], "depth"),
    "uyvy": (raw(np.uint8([[[90, 81], [240, 81]], [[128, 235]] * 2]), "yuv422"), RED_AND_WHITE, "image"),
    "yuyv": (raw(np.uint8([[[81, 90], [81, 240]], [[235, 128]] * 2]), "yuv422_yuy2"), RED_AND_WHITE, "image"),
    "png": (packed(RGB, "rgb8; png compressed bgr8"), RGB, "image"),
    "png of swapped colours": (packed(RGB[..., ::-1], "rgb8; png compressed rgb8"), RGB, "image"),
    "depth png": (packed(DEPTH, "16UC1; compressedDepth png", bytes(12)), DEPTH[..., None], "depth"),
    "inverse depth": (
        packed(np.uint16([[0, 3, 6]]), "32FC1; compressedDepth", struct.pack("<iff", 0, 8, 2)),
        np.float32([[[NAN], [8], [2]]]),
        "depth",
    ),
}


@pytest.mark.parametrize("name", PICTURES)
def test_pictures_in_their_usual_encodings(opened, name):
    message, expected, kind = PICTURES[name]
    data = opened([message])
    assert data.fields["eye"].kind == kind
    np.testing.assert_array_equal(data[0]["eye"][0], expected, strict=True)


def test_jpeg_is_rgb(opened):
    orange = np.full((16, 16, 3), [250, 120, 10], np.uint8)
    data = opened([ros.compressed("/eye", 0, ros.encoded(orange, "JPEG"), "bgr8; jpeg compressed bgr8")])
    np.testing.assert_allclose(data[0]["eye"][0], orange, atol=3)


def test_frames_of_mixed_sizes_need_a_size(opened):
    data = opened(
        [ros.image("/eye", time, np.full((size, size, 3), size, np.uint8)) for time, size in enumerate([4, 8])]
    )
    with pytest.raises(dr.DataError, match="mixed sizes"):
        data[0]["eye"][:]
    assert dr.Samples(data, {"x": dr.Window("eye", size=(4, 4))}).take([0, 1])["x"][:, 0, 0, 0].tolist() == [4, 8]


def test_the_arrays_of_one_message_never_end_in_differing_orders_of_joints(opened):
    both = {"joint_names": ["b", "a"], "positions": [2, 1]}
    command = ros.Sent("/known", 0, "lab/Command", {**both, "efforts": [20, 10], "speed": 3})
    data = opened([command, ros.Sent("/other", 0, "lab/Impedance", {**both, "gains": [200, 100]})])
    assert {key: np.asarray(data[0][key][0]).tolist() for key in data.fields if "/" in key} == {
        "known/positions": [2, 1],
        "known/efforts": [20, 10],
        "known/speed": 3,
        "other/joint_names": ["b", "a"],
        "other/positions": [2, 1],
        "other/gains": [200, 100],
    }


def impedance(seconds, names):
    values = {"joint_names": list(names), "positions": list(names.encode()), "gains": list(names.encode())}
    return ros.Sent("/stiff", seconds, "lab/Impedance", values)


def test_arrays_that_cannot_be_matched_by_name_are_not_served_in_differing_orders(tmp_path):
    data = dr.open(ros.write(tmp_path / "x", "bag", [impedance(0, "ab"), impedance(1, "ba"), ros.number("/x", 0, 1.0)]))
    for key in ("stiff/positions", "stiff/gains"):
        with pytest.raises(dr.DataError, match="joints in differing orders"):
            data.fields[key]
    for bag, names in enumerate(["ab", "ab", "ba"]):
        ros.write(tmp_path / "many" / str(bag), "bag", [impedance(0, names)])
    with pytest.warns(dr.DataWarning), pytest.raises(dr.DataError, match=r"of b, a, but other bags as .* of a, b"):
        dr.open(tmp_path / "many")[2]["stiff/gains"][0]


def realsense(topic, pixels, encoding, scale):
    """The RealSense SDK appends the metres in a unit of depth, and leaves that out of the definition."""
    sent, store = ros.image(topic, 0, pixels, encoding), ros.typestore(True)
    message = ros.build(store, (Nodetype.NAME, "sensor_msgs/msg/Image"), sent.values)
    return sent._replace(
        values=bytes(store.serialize_ros1(message, "sensor_msgs/msg/Image")) + struct.pack("<f", scale)
    )


def test_frames_of_the_realsense_sdk_are_read(tmp_path):
    messages = [
        realsense("/Color_0/image/data", RGB, "rgb8", 0),
        realsense("/Depth_0/image/data", DEPTH, "mono16", 1e-3),
    ]
    data = dr.open(ros.write(tmp_path / "x", "bag", messages))
    np.testing.assert_array_equal(data[0]["Color_0/image/data"][0], RGB)
    np.testing.assert_array_equal(data[0]["Depth_0/image/data"][0], DEPTH[..., None])
    assert (data.fields["Depth_0/image/data"].kind, data.fields["Depth_0/image/data"].unit) == ("depth", "mm")


def test_a_compressed_bayer_mosaic_is_not_taken_for_a_grey_picture(opened):
    mosaic = ros.compressed("/raw", 0, ros.encoded(RGB[..., 0]), "bayer_rggb8; png compressed ")
    colour = ros.compressed("/colour", 0, ros.encoded(RGB), "bayer_rggb8; png compressed bgr8")
    data = opened([mosaic, colour])
    assert data.fields["raw"].shape == RGB.shape and np.array_equal(data[0]["colour"][0], RGB)
