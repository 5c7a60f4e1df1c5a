"""Protobuf and JSON channels, and Foxglove's schemas in each encoding."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

pytest.importorskip("rosbags")

import demoreel as dr
from builders import mcap, ros

NAN = np.nan


def from_json(tmp_path, values, name=None, schema=None):
    messages = [mcap.as_json("/x", n / 100, value, name, schema) for n, value in enumerate(values)]
    return dr.open(mcap.write(tmp_path / "x.mcap", messages))


def assert_absent(episode, key, step):
    with pytest.raises(dr.DataError, match="leaves it empty"):
        episode[key][step]


def test_proto3_zeros_are_values_and_unset_members_are_absent(tmp_path):
    full = {"level": 1.5, "ticks": 2**60 + 1, "ok": True, "note": "a", "spare": 2.0, "mode": 3, "part": {"id": 7}}
    values = [{**full, "next": {"level": 4}}, {}, {"spare": 0.0, "mode": 0, "part": {}}]
    messages = [mcap.as_protobuf("/x", n / 100, "Reading", **own) for n, own in enumerate(values)]
    [episode] = dr.open(mcap.write(tmp_path / "x.mcap", messages))
    assert_array_equal(episode["x/level"][:], np.float32([1.5, 0, 0]), strict=True)
    assert_array_equal(episode["x/ticks"][:], np.int64([2**60 + 1, 0, 0]), strict=True)
    assert (episode["x/ok"][:].tolist(), episode["x/note"][:].tolist()) == ([True, False, False], ["a", "", ""])
    assert_array_equal(episode["x/spare"][:], [2, NAN, 0])
    assert_array_equal(episode["x/next/level"][:], [4, NAN, NAN])
    assert [episode[key][step] for key in ("x/mode", "x/part/id") for step in (0, 2)] == [3, 0, 7, 0]
    assert_absent(episode, "x/mode", 1)
    assert_absent(episode, "x/part/id", 1)


def test_repeated_members_add_an_axis_unless_they_are_ragged(tmp_path):
    def reading(topic, step, *lengths):
        parts = [{"id": n, "weights": [step] * length} for n, length in enumerate(lengths)]
        return mcap.as_protobuf(topic, step / 10, "Reading", parts=parts)

    messages = [reading("/even", 0, 2, 2), reading("/even", 1, 2, 2), reading("/ragged", 0, 2, 1)]
    messages += [reading("/gappy", 0, 2, 0), reading("/growing", 0, 1), reading("/growing", 1, 1, 1)]
    data = dr.open(mcap.write(tmp_path / "x.mcap", messages), align_to="/even")
    assert data[0]["even/parts/weights"][1].tolist() == [[1, 1], [1, 1]]
    for key, reason in {"ragged": "differ in length", "gappy": "differ in length", "growing": "length changes"}.items():
        with pytest.raises(dr.DataError, match=reason):
            data.fields[f"{key}/parts/weights"]


def test_a_timestamp_is_the_message_s_stamp(tmp_path):
    stamps = [{"seconds": ros.START_NS // 10**9, "nanos": n * 10**8} for n in range(3)]
    messages = [mcap.as_protobuf("/x", n / 10 + 0.01 * n * n, "Reading", timestamp=own) for n, own in enumerate(stamps)]
    assert dr.open(mcap.write(tmp_path / "x.mcap", messages))[0].timestamps.tolist() == [0, 0.1, 0.2]


def test_json_keys_that_are_missing_or_null_are_absent(tmp_path):
    values = [{"a": 1, "q": [1, 2], "ok": [True, True]}, {"a": None, "q": [3, None], "ok": [True, None]}]
    [episode] = from_json(tmp_path, [*values, {"a": 0.5, "late": {"b": 2}}])
    assert_array_equal(episode["x/a"][:], [1, NAN, 0.5], strict=True)
    assert_array_equal(episode["x/q"][:], [[1, 2], [3, NAN], [NAN, NAN]])
    assert_array_equal(episode["x/late/b"][:], [NAN, NAN, 2])
    assert_absent(episode, "x/ok", 1)


def test_json_integers_keep_every_digit(tmp_path):
    members = {"a": {"type": "integer"}, "b": {"type": "string", "format": "uint64"}, "c": {"$ref": "#/$defs/c"}}
    schema = {"properties": members, "$defs": {"c": {"type": "array", "items": {"type": "number"}}}}
    value = {"a": str(2**60 + 1), "b": str(2**64 - 1), "c": ["NaN", 1], "bare": 2**60 + 1, "text": "12"}
    [episode] = from_json(tmp_path, [value, {**value, "a": 3.0}], "Reading", schema)
    assert_array_equal(episode["x/a"][:], np.int64([2**60 + 1, 3]), strict=True)
    assert [episode[f"x/{key}"][:].tolist()[0] for key in ("b", "bare", "text")] == [2**64 - 1, 2**60 + 1, "12"]
    assert_array_equal(episode["x/c"][0], [NAN, 1])


@pytest.mark.parametrize("values", [(1, "a"), (1, True), (0.5, 2**60 + 1), (1, [1]), ([1, "a"],), (10**30,)])
def test_a_json_value_whose_type_changes_is_not_read(tmp_path, values):
    data = from_json(tmp_path, [{"a": value, "b": 1} for value in values])
    with pytest.raises(dr.DataError, match="type changes"):
        data.fields["x/a"]


def test_json_vectors_and_joints_are_matched_by_name(tmp_path):
    first = {"q": {"w": 1, "x": 2, "y": 3, "z": 4}, "name": ["a", "b"], "position": [1, 2]}
    second = {"position": [4, 3], "name": ["b", "a"], "q": {"z": 4, "y": 3, "x": 2, "w": 1}}
    data = from_json(tmp_path, [first, second])
    assert data[0]["x/q"][:].tolist() == [[2, 3, 4, 1]] * 2
    assert data.fields["x/q"].dimensions[0].part == "quat_xyzw"
    assert (data[0]["x/position"][:].tolist(), data.fields["x/position"].names) == ([[1, 2], [3, 4]], ("a", "b"))


@pytest.mark.parametrize("data", [b"{", b"[" * 5000, b"\xff"])
def test_a_message_that_does_not_parse_is_damage(tmp_path, data):
    for sound in (mcap.as_json("/x", 0, {"position": [1]}), mcap.as_protobuf("/x", 0, "Joints", position=[1])):
        with pytest.warns(dr.DataWarning, match="1 of 2 messages of /x"):
            [episode] = dr.open(
                mcap.write(tmp_path / f"{sound.encoding}.mcap", [sound, sound._replace(data=data, seconds=1)])
            )
        with pytest.raises(dr.DataError, match="damaged"):
            episode["x/position"][1]


def test_what_foxglove_s_own_sdk_writes(tmp_path):
    foxglove = pytest.importorskip("foxglove")
    from foxglove import messages as m

    packets, _, truth = mcap.video("h264")
    context, points = foxglove.Context(), np.arange(12, dtype="<f4").reshape(4, 3)
    kind = m.PackedElementFieldNumericType.Float32
    fields = [m.PackedElementField(name=axis, offset=4 * n, type=kind) for n, axis in enumerate("xyz")]
    with foxglove.open_mcap(tmp_path / "x.mcap", context=context) as writer:
        writer.write_metadata("session", {"operator": "kim"})
        from foxglove import channels

        opened = {}

        def log(topic, message):
            if topic not in opened:
                made = getattr(channels, f"{type(message).__name__}Channel", foxglove.Channel)
                opened[topic] = made(topic, context=context)
            opened[topic].log(message, log_time=time + 10**6 * (1 + step % 2))

        for step in range(4):
            time = ros.START_NS + step * 10**8
            at, move = {"timestamp": m.Timestamp(*divmod(time, 10**9))}, m.Vector3(x=step, y=0, z=1)
            joints = [m.JointState(name="a", position=step, effort=1), m.JointState(name="b", position=0)]
            raw = {"width": 16, "height": 12, "step": 48, "encoding": "bgr8", "data": ros.frame(step).tobytes()}
            link = {"parent_frame_id": "base", "child_frame_id": "tool", "rotation": m.Quaternion(x=0, y=0, z=0, w=1)}
            log("/a", m.CompressedVideo(**at, format="h264", data=packets[step]))
            log("/raw", m.RawImage(**at, **raw))
            log("/png", m.CompressedImage(**at, format="png", data=ros.encoded(ros.frame(step))))
            log("/joints", m.JointStates(**at, joints=joints[:: (-1) ** step]))
            log("/pose", m.PoseInFrame(**at, pose=m.Pose(position=move, orientation=link["rotation"])))
            log("/frames", m.FrameTransforms(transforms=[m.FrameTransform(**at, **link, translation=move)]))
            log("/cloud", m.PointCloud(**at, point_stride=12, fields=fields, data=points[: step + 1].tobytes()))
            log("/plain", {"grip": step / 2})
    data = dr.open(tmp_path / "x.mcap", align_by="nearest")
    [episode], frames = data, np.stack([ros.frame(step) for step in range(4)])
    assert episode.meta["session"] == {"operator": "kim"}
    assert episode.timestamps.tolist() == [0, 0.1, 0.2, 0.3]
    assert abs(episode["a"][:].astype(int) - truth[:4]).max() <= 3
    assert_array_equal(episode["raw"][:], frames[..., ::-1])
    assert_array_equal(episode["png"][:], frames)
    assert data.roles.state == ("joints/joints/position",)
    assert episode["joints/joints/position"][:].tolist() == [[step, 0] for step in range(4)]
    assert (data.fields["joints/joints/effort"].names, episode["joints/joints/effort"][1].tolist()) == (("a",), [1])
    for key in ("pose/pose", "tf/base/tool"):
        assert episode[key][:].tolist() == [[step, 0, 1, 0, 0, 0, 1] for step in range(4)]
        assert data.fields[key].dimensions[3].part == "quat_xyzw"
    assert_array_equal(episode["cloud/points"][1], [*points[:2], [NAN] * 3, [NAN] * 3])
    assert episode["plain/grip"][:].tolist() == [0, 0.5, 1, 1.5]


def test_foxglove_s_schemas_in_json_and_in_ros(tmp_path):
    joints = [{"name": "a", "position": 1.0}, {"name": "b", "position": 2.0}]
    raw = {"width": 16, "height": 12, "step": 48, "encoding": "rgb8", "data": ros.frame(0).tobytes()}
    messages = [mcap.as_json("/eye", n / 10, raw, "foxglove.RawImage") for n in range(2)]
    messages += [mcap.as_json("/j", n / 10, {"joints": joints[:: (-1) ** n]}, "foxglove.JointStates") for n in range(2)]
    sent = [ros.Sent("/j", n / 10, "foxglove_msgs/JointStates", {"joints": joints[:: (-1) ** n]}) for n in range(2)]
    in_json, in_ros = (
        dr.open(mcap.write(tmp_path / "x.mcap", messages)),
        dr.open(ros.write(tmp_path / "y", "bag", sent)),
    )
    assert_array_equal(in_json[0]["eye"][:], [ros.frame(0)] * 2)
    for data in (in_json, in_ros):
        assert data.roles.state == ("j/joints/position",)
        assert data[0]["j/joints/position"][:].tolist() == [[1, 2]] * 2


def test_a_joint_that_a_message_leaves_out_takes_no_earlier_value(tmp_path):
    values = [
        [{"name": "a", "position": 1}, {"name": "b", "position": 2}],
        [{"name": "a"}, {"name": "b", "position": 3}],
    ]
    [episode] = from_json(tmp_path, [{"joints": joints} for joints in values], "foxglove.JointStates")
    assert_array_equal(episode["x/joints/position"][:], [[1, 2], [NAN, 3]])


def test_abc_130k_is_known_and_its_annotations_join_their_episode(tmp_path):
    for number, task in enumerate(["fold", "wipe"]):
        mcap.write(tmp_path / f"{task}/episode_{number}/episode.mcap", mcap.demonstration(10, number))
        marks = [mcap.as_protobuf("/subtask-annotation", n / 2, "Text", data=text) for n, text in enumerate("ab")]
        mcap.write(tmp_path / f"{task}/episode_{number}/annotation.mcap", marks)
    data = dr.open(tmp_path)
    assert [len(episode) for episode in data] == [10, 10]
    for keys, offset in ((data.roles.state, 0), (data.roles.action, 0.5)):
        row = np.concatenate([data[1][key][2] for key in keys]) - offset
        assert row.tolist() == [*[3] * 6, 13, *[103] * 6, 113]
    assert (data[0]["task"][0], "".join(data[0]["subtask-annotation/data"][:])) == ("fold", "aaaaabbbbb")
