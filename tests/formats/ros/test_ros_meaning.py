"""What a bag's types and names say of its fields, and that no action is ever NaN."""

import pickle

import numpy as np
import pytest

pytest.importorskip("rosbags")

import demoreel as dr
from builders import ros
from builders.command_line import run
from demoreel.dataset.field import format_dimensions
from demoreel.dataset.view import view_of

STATE, ACTION = "joint_states/position", "arm_controller/commands/data"
JOINTS = {"name": ["a", "b"], "position": [1, 2], "velocity": [3, 4], "effort": [5, 6]}
TRAJECTORY = {"joint_names": ["a", "b"], "points": [{"positions": [1, 2], "velocities": [3, 4]}]}
TOPICS = {
    "/joint_states": ("sensor_msgs/JointState", JOINTS),
    "/leader/joint_states": ("sensor_msgs/JointState", JOINTS),
    "/hdas/feedback_arm_left": ("sensor_msgs/JointState", JOINTS),
    "/motion_target/target_joint_state_arm_left": ("sensor_msgs/JointState", JOINTS),
    "/motion_target/target_pose_arm_left": ("geometry_msgs/PoseStamped", {"pose": ros.pose([1, 2, 3], [0, 0, 0, 1])}),
    "/robot/joint_trajectory": ("trajectory_msgs/JointTrajectory", TRAJECTORY),
    "/arm_controller/commands": ("std_msgs/Float64MultiArray", {"data": [1, 2]}),
    "/gripper/command": ("std_msgs/Float64", {"data": 1}),
    "/arm/out": ("lab/Command", {"joint_names": ["a"], "positions": [1], "efforts": [2]}),
    "/cmd_vel": ("geometry_msgs/Twist", {}),
    "/command_status": ("std_msgs/Int32", {"data": 1}),
    "/led/command": ("std_msgs/Float64", {"data": 1}),
}


@pytest.fixture
def opened(tmp_path):
    return lambda messages, **options: dr.open(ros.write(tmp_path / "x", "mcap", ros.in_order(messages)), **options)


def sent(topics):
    return [ros.Sent(topic, step / 10, *TOPICS[topic]) for topic in topics for step in range(3)]


@pytest.mark.parametrize(
    ("topics", "action"),
    [
        ([], []),
        (["/command_status", "/led/command"], []),
        (["/arm_controller/commands"], [ACTION]),
        (
            ["/gripper/command", "/robot/joint_trajectory"],
            ["robot/joint_trajectory/points/positions", "gripper/command/data"],
        ),
        (["/arm/out", "/cmd_vel"], ["arm/out/positions", "cmd_vel"]),
        (["/leader/joint_states"], ["leader/joint_states/position"]),
        (["/leader/joint_states", "/arm_controller/commands"], [ACTION]),
        (
            ["/motion_target/target_pose_arm_left", "/gripper/command"],
            ["motion_target/target_pose_arm_left/pose", "gripper/command/data"],
        ),
    ],
)
def test_command_topics_are_the_action_and_joint_positions_the_state(opened, topics, action):
    data = opened(
        [*sent(["/joint_states", *topics]), *(ros.image("/eye", step / 10, ros.frame(0)) for step in range(3))]
    )
    assert data.roles == (tuple(action), (STATE,), ("eye",))


def test_a_target_pose_beside_the_joint_targets_of_galaxea_is_no_part_of_the_action(opened):
    roles = opened(sent([topic for topic in TOPICS if topic.startswith(("/hdas", "/motion_target"))])).roles
    assert roles[:2] == (("motion_target/target_joint_state_arm_left/position",), ("hdas/feedback_arm_left/position",))


def test_settings_and_distances_are_no_part_of_the_action(opened):
    others = [
        ros.Sent(topic, step / 10, *TOPICS["/gripper/command"])
        for topic in ("/target_distance", "/speed_scaling/command")
        for step in range(3)
    ]
    assert opened([*sent(["/joint_states", "/arm_controller/commands"]), *others]).roles.action == (ACTION,)


def test_info_does_not_dwell_on_a_cameras_options(opened):
    option = ros.Sent("/sensor/option/Gain/value", 0, *TOPICS["/gripper/command"])
    data = opened([option, *(ros.image("/eye", step / 10, ros.frame(0)) for step in range(9))])
    shown = run("info", data.path).out
    assert "Which fields" not in shown and "Stale, of" not in shown


def test_commands_to_one_joint_after_another_are_no_action(opened):
    commands = [
        ros.Sent("/commands/single", time, "lab/Single", {"name": name, "cmd": 1}) for time, name in enumerate("aba")
    ]
    assert opened(commands).roles.action == ()


def test_types_tell_the_dimensions(opened):
    fields = opened(sent(["/joint_states", "/cmd_vel", "/motion_target/target_pose_arm_left"])).fields
    keys = (STATE, "joint_states/velocity", "cmd_vel", "motion_target/target_pose_arm_left/pose")
    assert [format_dimensions(fields[key].dimensions) for key in keys] == [
        "2 position joints",
        "2 velocity joints",
        "velocity xyz, 3 velocity rotation",
        "position xyz, position quat_xyzw",
    ]


def test_encodings_tell_the_unit_of_depth(opened):
    ones = np.ones((2, 2), np.uint16)
    frames = [ros.image("/a", 0, ones, "16UC1"), ros.image("/b", 0, np.float32(ones), "32FC1")]
    frames += [ros.compressed("/c", 0, bytes(12) + ros.encoded(ones), "16UC1; compressedDepth png")]
    frames += [ros.image("/ir/image_raw", 0, ones, "16UC1")]
    fields = opened(frames).fields
    assert [fields[key].unit for key in ("a", "b", "c", "ir/image_raw")] == ["mm", "m", "mm", None]


@pytest.mark.parametrize("options", [{}, {"channel_order": "bgr"}])
def test_a_frame_that_opencv_passed_through_is_in_true_colour(opened, options):
    data = opened([ros.image("/eye", 0, ros.frame(0)[..., ::-1], "8UC3")], **options)
    np.testing.assert_array_equal(data[0]["eye"][0], ros.frame(0))
    np.testing.assert_array_equal(data.describe(channel_order={"eye": "rgb"})[0]["eye"][0], ros.frame(0)[..., ::-1])


def test_the_colour_order_is_known_from_the_encoding(opened):
    meaning = view_of(opened([ros.image("/eye", 0, ros.frame(0), "bgr8")])).source.meaning
    assert meaning.origins["channel_order", "eye"] == "files"


def demonstration(commanded, topic="/arm_controller/commands"):
    """Six seconds at 10 Hz. Joints and commands hold the number of their step."""
    messages = [ros.joints(step / 10, ["a", "b"], [step, -step]) for step in range(60)]
    messages += [ros.number(topic, step / 10, [step, -step], "Float64MultiArray") for step in commanded]
    return messages + [ros.image("/eye", step / 10, ros.frame(step)) for step in range(60)]


def test_an_episode_spans_its_stream_of_commands(opened):
    data = opened(demonstration(range(15, 40)))
    assert data[0][STATE][:, 0].tolist() == list(range(15, 43))
    assert data[0][ACTION][:, 0].tolist() == [*range(15, 40), *[39] * 3]
    assert len(dr.check(data).sound()) == 1


@pytest.mark.parametrize("method", ["hold", "nearest", "interpolate"])
def test_a_stream_of_targets_holds_through_a_pause(opened, method):
    action = opened(demonstration([*range(30), *range(45, 60)]), align_by=method)[0][ACTION][:, 0]
    assert action[:42].tolist() == [*range(30), *[29] * 12] and action[45:].tolist() == list(range(45, 60))
    assert np.isfinite(action).all()


def test_a_target_that_is_sent_when_it_changes_holds_and_a_velocity_does_not(opened):
    rare = [ros.number("/gripper/command", time, time) for time in (0, 0.1, 0.2, 4)]
    rare += [ros.Sent("/cmd_vel", time, "geometry_msgs/Twist", {"linear": {"x": 1}}) for time in (0, 0.1, 0.2, 4)]
    (episode,) = opened([*demonstration(range(60)), *rare], align_by="interpolate")
    assert episode["gripper/command/data"][:].tolist() == [0, 0.1, *[0.2] * 38, *[4] * 20]
    assert np.isnan(episode["cmd_vel"][10:30]).all()


PAUSED = [*range(15, 30), *range(45, 60)]  # with a tolerance of 0.5 s, steps 35 to 44 have no command
WINDOWS = {"state": dr.Window(STATE), "action": dr.Window(ACTION, offsets=range(3))}


@pytest.mark.parametrize("flags", [[], ["--sound"]])
def test_a_command_that_starts_late_leaves_no_nan_in_an_output(opened, tmp_path, flags):
    path = opened(demonstration(range(15, 60))).path
    arguments = ["--to", "lerobot", "--task", "wipe", "--codec", "png", "--map", f"{ACTION}=action", *flags]
    assert run("convert", path, tmp_path / "out", *arguments).status == 0
    assert dr.open(tmp_path / "out")[0]["action"][:, 0].tolist() == list(range(15, 60))


def test_no_sample_reaches_an_absent_action(opened, tmp_path):
    data = opened(demonstration(PAUSED), align_tolerance=0.5)
    for one in (data, dr.open(dr.pack(data, tmp_path / "pack", progress=False))):
        with pytest.warns(dr.DataWarning, match="12 of 45 steps"):
            samples = dr.Samples(one, WINDOWS, [dr.Normalize("action")])
        for copy in (samples, pickle.loads(pickle.dumps(samples))):
            batch = copy.take(range(len(copy)))
            assert batch["state"][:, 0].tolist() == [*range(15, 33), *range(45, 60)]
            assert np.isfinite(batch["action"]).all()
        measured = dr.stats(one, ACTION)[ACTION]
        assert (measured.skipped.tolist(), measured.max[0]) == ([10, 10], 59)
    assert len(dr.Samples(data, {"state": dr.Window(STATE)})) == 45


def test_a_command_that_holds_nan_is_absent(opened):
    commands = [ros.number("/command", step / 10, np.nan if step == 1 else step) for step in range(4)]
    with pytest.warns(dr.DataWarning, match="1 of 4 steps"):
        assert dr.Samples(opened(commands), {"x": dr.Window("command/data")}).take(range(3))["x"].tolist() == [0, 2, 3]


@pytest.mark.parametrize("to", ["lerobot", "rlds", "hdf5"])
def test_an_absent_action_is_an_error_and_is_never_converted(opened, tmp_path, to):
    data = opened(demonstration(PAUSED), align_tolerance=0.5, task="wipe")
    errors = [(one.code, one.field, one.step) for one in dr.check(data).findings if one.severity == "error"]
    assert errors == [("non-finite-action", ACTION, 20)]
    with pytest.raises(dr.DataError, match=r"absent or NaN in 10 steps \(x from step 20\).*align_tolerance"):
        dr.convert(data, tmp_path / "out", to, progress=False)
    assert not (tmp_path / "out").exists()
    held = dr.open(data.path, task="wipe", align_tolerance={"/arm_controller/commands": 2})
    assert dr.convert(held, tmp_path / "out", to, dry_run=True, progress=False).steps == 45


def test_a_field_that_the_user_makes_the_action_is_held_to_the_same_rule(opened, tmp_path):
    data = opened(demonstration(range(15, 60), "/teleop"), task="wipe")
    with pytest.raises(dr.DataError, match="absent or NaN in 15 steps"):
        dr.convert(data, tmp_path / "out", "lerobot", mapping={"teleop/data": "action"}, progress=False)
    with pytest.warns(dr.DataWarning, match="15 of 60 steps"):
        assert len(dr.Samples(data.describe(action="teleop/data"), {"action": dr.Window("teleop/data")})) == 45


def test_steps_before_the_first_command_of_a_gripper_are_not_left_out_unsaid(opened, tmp_path):
    key = "gripper/command/data"
    data = opened([*demonstration(range(60)), *(ros.number("/gripper/command", time, time) for time in (2.5, 4))])
    windows = {**WINDOWS, "grip": dr.Window(key, offsets=range(3))}
    for one in (data, dr.open(dr.pack(data, tmp_path / "pack", progress=False))):
        with pytest.warns(dr.DataWarning, match=rf"25 of 60 steps.*'{key}'.*step 0 of episode 'x'.*present='{key}'"):
            samples = dr.Samples(one, windows)
        assert samples.take(range(len(samples)))["state"][:, 0].tolist() == list(range(25, 60))
        assert len(pickle.loads(pickle.dumps(samples))) == 35  # a worker does not warn again
    assert len(dr.Samples(data, windows, anchors=dr.Anchors(present=key))) == 35
    kept = dr.Samples(data, {"grip": dr.Window(key, offsets=range(3), fill="zero")})
    assert len(kept) == 60 and kept[23]["grip_is_pad"].tolist() == [True, True, False]


def test_galaxea_s_grippers_are_known(tmp_path):
    widths = {"hdas/feedback_arm_left": 6, "motion_target/target_joint_state_arm_left": 6}
    widths["motion_target/target_position_gripper_left"] = 1
    messages = [
        ros.Sent(f"/{topic}", step / 10, "sensor_msgs/JointState", {"position": [step] * width})
        for step in range(4)
        for topic, width in widths.items()
    ]
    data = dr.open(ros.write(tmp_path / "x", "mcap", messages))
    assert format_dimensions(data.fields[data.roles.action[-1]].dimensions) == "position gripper closed=0 open=100"
