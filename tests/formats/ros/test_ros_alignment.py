import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation, Slerp

pytest.importorskip("rosbags")

import demoreel as dr
from builders import hdf5, ros
from builders.command_line import run
from demoreel.dataset.view import view_of
from demoreel.formats.alignment import PRESENT, Rule, Steps, pick, take

NAN = np.nan


def clock(times):
    return [ros.number("/clock_ticks", time, float(time)) for time in times]


@pytest.fixture
def opened(tmp_path):
    def open_bag(messages, **options):
        return dr.open(ros.write(tmp_path / "x", "mcap", ros.in_order(messages)), **options)

    return open_bag


@pytest.mark.parametrize(
    ("method", "tolerance", "expected"),
    [
        ("hold", 3, [NAN, 10, 10, 10, 50, NAN]),
        ("hold", 2, [NAN, 10, 10, NAN, 50, NAN]),
        ("nearest", 3, [10, 10, 10, 50, 50, NAN]),
        ("interpolate", 3, [NAN, 10, 20, 40, 50, NAN]),
        ("interpolate", 2, [NAN, 10, NAN, NAN, 50, NAN]),
    ],
)
def test_methods_and_the_mask_of_stale_values(opened, method, tolerance, expected):
    messages = [*clock([0, 2, 3, 5, 6, 10]), ros.number("/x", 2, 10.0), ros.number("/x", 6, 50.0)]
    data = opened(messages, align_to="/clock_ticks", align_by=method, align_tolerance=tolerance)
    np.testing.assert_array_equal(data[0]["x/data"][:], expected)
    batch = dr.Samples(data, {"x": dr.Window("x/data", offsets=range(6))})[0]
    assert batch["x_is_pad"].tolist() == np.isnan(expected).tolist()
    assert f"/x at {np.isnan(expected).sum()}" in view_of(data).source.notes[-1].text


@given(
    st.lists(st.integers(0, 30), min_size=1, max_size=8, unique=True).map(sorted),
    st.sampled_from(["hold", "nearest", "interpolate"]),
    st.integers(0, 12),
)
def test_alignment_matches_its_definition(times, method, tolerance):
    def expected(step):
        near = [time for time in times if abs(time - step) <= tolerance]
        before, after = [time for time in near if time <= step], [time for time in near if time >= step]
        if method == "interpolate":
            return np.interp(step, times, np.square(times)) if before and after else NAN
        return min(before if method == "hold" else near, key=lambda time: abs(time - step), default=NAN) ** 2

    steps, states = np.arange(-2, 33), np.full(len(times), PRESENT)
    picks = pick(np.array(times) * 10**9, states, Steps(steps * 10**9), Rule(method, tolerance))
    np.testing.assert_allclose(take(np.square(times, dtype=float), [picks], None)[0], list(map(expected, steps)))


def test_a_rate_gives_even_steps(opened):
    data = opened(clock([0, 0.3, 1]), fps=4, align_by="interpolate")
    assert data.fps == 4
    assert data[0].timestamps.tolist() == [0, 0.25, 0.5, 0.75, 1]
    np.testing.assert_allclose(data[0]["clock_ticks/data"][:], data[0].timestamps)


@pytest.mark.parametrize(("times", "fps"), [([0, 1, 2.9, 3, 4, 5], 1), ([0, 1, 2, 3, 9, 10], None), ([0], None)])
def test_the_rate_is_measured_through_jitter(opened, times, fps):
    assert opened(clock(times)).fps == fps


@pytest.mark.parametrize("sign", [1, -1])
def test_rotations_are_interpolated_along_the_shorter_arc(opened, sign):
    ends = Rotation.from_rotvec([[0.3, 0, 0.1], [0, 2.5, 0.4]])
    poses = [ros.pose([0, 0, 0], ends.as_quat()[0]), ros.pose([4, 0, 0], sign * ends.as_quat()[1])]
    messages = [ros.Sent("/tool", time, "geometry_msgs/Pose", pose) for time, pose in enumerate(poses)]
    messages += [ros.Sent("/imu", time, "sensor_msgs/Imu", {}) for time in (0, 1)]
    episode = opened(messages, fps=4, align_by="interpolate")[0]
    found = episode["tool"][:]
    assert found[:, 0].tolist() == [0, 1, 2, 3, 4]
    np.testing.assert_allclose(np.linalg.norm(found[:, 3:], axis=1), 1)
    errors = (Rotation.from_quat(found[:, 3:]) * Slerp([0, 1], ends)(episode.timestamps).inv()).magnitude()
    assert errors.max() < 1e-9
    assert not episode["imu/orientation"][:].any()


def test_integers_frames_and_text_are_never_blended(opened):
    messages = [ros.number("/mode", time, 10 * time, "Int32") for time in (0, 1)]
    messages += [ros.image("/eye", time, np.full((2, 2), time, np.float32), "32FC1") for time in (0, 1)]
    messages += [ros.number("/say", time, text, "String") for time, text in enumerate(["reach", "lift"])]
    episode = opened(messages, fps=3, align_by="interpolate")[0]
    assert episode["mode/data"][:].tolist() == [0, 0, 10, 10]
    assert episode["eye"][:, 0, 0, 0].tolist() == [0, 0, 1, 1]
    assert episode["say/data"][:].tolist() == ["reach", "reach", "reach", "lift"]


def test_the_default_tolerance_follows_each_topics_pace(opened):
    slow = [ros.number("/slow", time, 1.0) for time in (0, 2, 4, 6, 8)]
    stalled = [ros.number("/stalled", time / 2, 1.0) for time in (0, 1, 2, 3, 16)]
    episode = opened([*clock(range(9)), *slow, *stalled, ros.number("/say", 0, "lift", "String")])[0]
    assert not np.isnan(episode["slow/data"][:]).any()
    assert np.flatnonzero(np.isnan(episode["stalled/data"][:])).tolist() == [4, 5, 6, 7]
    assert episode["say/data"][8] == "lift"


def test_stale_integers_and_frames_are_refused_and_can_be_left_out(opened, tmp_path):
    messages = clock(range(5))
    for time in (0, 1, 4):
        messages += [ros.number("/mode", time, time, "Int32"), ros.image("/eye", time, ros.frame(time))]
        messages.append(ros.image("/depth", time, np.ones((2, 2), np.float32), "32FC1"))
    data = opened(messages, align_to="clock_ticks/data", align_tolerance=0.5)
    for one in (data, dr.open(dr.pack(data, tmp_path / "x.reel", frames="raw"))):
        for key in ("mode/data", "eye"):
            with pytest.raises(dr.DataError, match=r"step 2: .*has no message in time.*has no NaN"):
                one[0][key][:]
        np.testing.assert_array_equal(one[0]["depth"][:, 0, 0, 0], [1, 1, NAN, NAN, 1])
        measured = dr.stats(one, ["mode/data"], images=True)
        assert (measured["mode/data"].count, measured["mode/data"].skipped) == (3, 2)
        assert measured["eye"].count.tolist() == [3 * 12 * 16] * 3
        windows = {"mode": dr.Window("mode/data"), "eye": dr.Window("eye")}
        batch = dr.Samples(one, windows, anchors=dr.Anchors(present="eye")).take([0, 1, 2])
        assert batch["mode"].tolist() == [0, 1, 4]
        np.testing.assert_array_equal(batch["eye"][2], ros.frame(4))


def test_an_episode_starts_once_its_topics_have(opened):
    late = [ros.number("/late", time / 10, 1.0) for time in range(3, 30)]
    much_later = [ros.number("/much_later", time / 10, 1.0) for time in range(20, 30)]
    data = opened([*clock(np.arange(30) / 10), *late, *much_later])
    np.testing.assert_array_equal(data[0]["clock_ticks/data"][:], np.arange(3, 30) / 10)
    assert np.isnan(data[0]["much_later/data"][:]).sum() == 17
    assert data[0].meta["start_time_ns"] == ros.START_NS + 3 * 10**8
    assert "Left out: 3 steps" in view_of(data).source.notes[3].text


def test_messages_are_put_in_order_and_those_of_one_time_stay_apart(tmp_path):
    messages = [ros.number("/x", time, float(value)) for time, value in [(1, 2), (0, 1), (1, 3), (2, 4)]]
    assert dr.open(ros.write(tmp_path / "x", "bag", messages))[0]["x/data"][:].tolist() == [1, 2, 3, 4]


def test_bags_that_differ_are_named(tmp_path):
    for name in "ab":
        ros.write(tmp_path / name, "bag", [*clock([0, 1]), ros.joints(0, ["a", "b"], [1, 2])])
    ros.write(tmp_path / "c", "bag", [*clock([0, 1]), ros.joints(0, ["a", "z"], [1, 2])])
    ros.write(tmp_path / "d", "bag", clock([0, 1]))
    ros.write(tmp_path / "e", "bag", [ros.number("/x", 0, 1.0)])
    with pytest.warns(dr.DataWarning, match="e.bag has no message of /clock_ticks"):
        data = dr.open(tmp_path)
    assert data[1]["joint_states/position"][0].tolist() == [1, 2]
    for position, cause in [(2, r"c.bag has .* of a, z, but other bags"), (3, "d.bag has no")]:
        with pytest.raises(dr.DataError, match=cause):
            data[position]["joint_states/position"][0]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"align_to": "/clock_tick"}, dr.DataError, "Did you mean '/clock_ticks'"),
        ({"align_to": 30}, TypeError, "For a rate, give fps"),
        ({"align_by": "linear"}, ValueError, "'hold', 'nearest' or 'interpolate'"),
        ({"align_tolerance": -1}, ValueError, "number of seconds"),
        ({"align_tolerance": {"/clock_ticks": -1}}, ValueError, "number of seconds"),
        ({"align_tolerance": {"/clock_tick": 1}}, dr.DataError, "Did you mean '/clock_ticks'"),
        ({"align_tolerance": {"/clock_ticks": 1, "clock_ticks/data": 2}}, ValueError, "more than one"),
        ({"fps": 1e9}, dr.DataError, "the limit is"),
    ],
)
def test_mistaken_keywords(opened, options, error, message):
    with pytest.raises(error, match=message):
        opened(clock([0, 1]), **options)


def test_other_formats_refuse_the_keywords(tmp_path):
    hdf5.write(tmp_path / "x.h5", {"action": np.zeros((3, 2))})
    with pytest.raises(ValueError, match="are for ROS bags"):
        dr.open(tmp_path / "x.h5", align_by="hold")


@pytest.mark.parametrize("sent_at", [0.8, 4.1])
def test_a_rare_command_near_an_end_cuts_no_steps(tmp_path, sent_at):
    messages = [*clock(np.arange(50) / 10), ros.number("/release", sent_at, True, "Bool")]
    assert len(dr.open(ros.write(tmp_path / "x", "mcap", messages))[0]) == 50


def test_each_topic_may_have_its_own_tolerance(opened):
    messages = [*clock(range(6)), *(ros.number(topic, time, 1.0) for topic in ("/a", "/b", "/c") for time in (0, 5))]
    data = opened(messages, align_tolerance={"/b": 2, "a/data": 1})
    for one in (data, pickle.loads(pickle.dumps(data))):
        assert [np.isnan(one[0][f"{topic}/data"][:]).sum() for topic in "abc"] == [3, 2, 0]
    same, other = (view_of(dr.open(data.path, align_tolerance={"a/data": 1, "/b": b})).source.options for b in (2.0, 3))
    assert len({view_of(data).source.options, same, other}) == 2
    assert repr(view_of(data).source.options) == repr(same) != repr(other)
    for flags in (["/a=1,/b=2,3"], ["/a=1", "--align-tolerance", "3", "--align-tolerance", "/b=2"]):
        about = run("info", data.path, "--align-tolerance", *flags, "--json").json
        assert "/a at 3, /b at 2, /c at 1" in about["assumed"][-1]
    assert "align_tolerance={'/a': 1.0}" in run("info", data.path, "--align-tolerance", "/a=1").out.replace('"', "'")
    assert run("info", data.path, "--align-tolerance", "/a=soon").status == 2


def camera_that_stalls(stamp):
    """Frames at 10 Hz, of which those of the second second reach the recorder together. Joints hold their own time."""
    messages = [ros.joints(tick / 50, ["a"], [tick / 5]) for tick in range(151)]
    for step in range(30):
        frame = ros.image("/eye", 2 if 10 <= step < 20 else step / 10, ros.frame(step))
        messages.append(frame if stamp(step) is None else ros.stamped(frame, stamp(step)))
    return messages


def test_frames_that_are_received_together_take_the_joints_of_their_stamps(opened):
    data = opened(camera_that_stalls(lambda step: step / 10))
    assert data[0]["joint_states/position"][:, 0].tolist() == list(range(30))
    np.testing.assert_array_equal(data[0]["eye"][:], [ros.frame(step) for step in range(30)])
    assert data.fps == 10 and "stamps in the headers of /eye" in view_of(data).source.notes[0].text


UNSOUND_STAMPS = {
    "none": lambda step: None,
    "some": lambda step: step / 10 if step % 7 else None,
    "of a clock that is ahead": lambda step: step / 10 + 3,
    "of a clock that is behind": lambda step: step / 10 - 3,
    "of a slow clock": lambda step: step / 30,
    "that stand still": lambda step: min(step, 25) / 10,
    "of whole seconds": lambda step: step // 10,
    "that go back": lambda step: step / 10 - 0.6 * (step > 22),
}


@pytest.mark.parametrize("name", UNSOUND_STAMPS)
def test_unsound_stamps_give_way_to_the_times_of_receipt(opened, name):
    joints = opened(camera_that_stalls(UNSOUND_STAMPS[name]))[0]["joint_states/position"]
    assert joints[:, 0].tolist() == [*range(10), *[20] * 10, *range(20, 30)]


def test_equal_stamps_meet_to_the_nanosecond_whatever_the_latency(opened):
    times = [step / 30 + 1e-9 for step in range(30)]
    messages = [ros.stamped(ros.image("/eye", time + 0.08, ros.frame(0)), time) for time in times]
    messages += [ros.stamped(ros.joints(time + 0.002, ["a"], [step]), time) for step, time in enumerate(times)]
    assert opened(messages)[0]["joint_states/position"][:, 0].tolist() == list(range(30))


@pytest.mark.parametrize("kind", ["bag", "bag lz4", "db3", "mcap"])
@pytest.mark.parametrize(("start", "steps"), [(0, 20), (0, 6), (100, 20)])
def test_each_run_of_a_clock_that_was_reset_is_an_episode(tmp_path, kind, start, steps):
    first = [sent._replace(seconds=sent.seconds + start) for sent in ros.demonstration(steps)]
    second = [sent._replace(seconds=sent.seconds - 5) for sent in ros.demonstration(8, first=50)]
    data = dr.open(ros.write(tmp_path / "x", kind, first + second))
    assert [(episode.id, len(episode)) for episode in data] == [("x/run_0", steps), ("x/run_1", 8)]
    ros.assert_demonstration(data[0])
    ros.assert_demonstration(data[1], first=50)
    assert data[1].meta["topics"]["/top"]["count"] == 8


def test_a_reset_shows_in_a_lone_topic_and_one_late_message_is_none(tmp_path):
    assert [len(one) for one in dr.open(ros.write(tmp_path / "a", "bag", clock([0, 1, 2, 3, 0, 1, 2])))] == [4, 3]
    assert len(dr.open(ros.write(tmp_path / "b", "bag", clock([0, 2, 3, 4, 1, 5, 6])))) == 1


def test_runs_that_cannot_be_told_apart_are_refused(tmp_path):
    messages = [ros.number(topic, time, 1.0) for topic in ("/a", "/b") for time in [*range(4), *range(4)]]
    with pytest.raises(dr.DataError, match=r"clock goes back by 3 s.*a bag of its own"):
        dr.open(ros.write(tmp_path / "x", "bag", messages))


def battery(rate):
    return [ros.Sent("/battery", tick / rate, "sensor_msgs/BatteryState", {"voltage": 12}) for tick in range(3 * rate)]


def tool(times):
    return [ros.Sent("/tool", time, "geometry_msgs/Pose", ros.pose([time, 0, 0], [0, 0, 0, 1])) for time in times]


@pytest.mark.parametrize("battery_rate", [1, 15, 50])
def test_without_camera_and_joints_the_steps_are_an_even_topic_of_the_robot(opened, battery_rate):
    data = opened([*battery(battery_rate), *tool(np.arange(60) / 20)])
    assert data.fps == 20 and "messages of /tool" in view_of(data).source.notes[0].text


def test_without_an_even_topic_the_steps_are_asked_for(opened, tmp_path):
    with pytest.raises(dr.DataError, match=r"steps are not clear. Give fps=\.\.\., or align_to=.*/tool \(6\)"):
        opened([*battery(2), *tool([0, 0.1, 0.2, 1, 2.4, 2.5])])
    assert len(dr.open(tmp_path / "x", align_to="/tool")[0]) == 6
