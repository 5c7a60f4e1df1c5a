"""What `check` finds in ROS bags, and what it leaves alone."""

import numpy as np
import pytest

pytest.importorskip("rosbags")

import demoreel as dr
from builders import ros


def moving(steps=50, phase=0, start=0):
    return [ros.joints(start + step / 10, ["a"], [np.sin(step / 9 + phase)]) for step in range(steps)]


def alarms(report):
    return [(one.code, one.episode, one.field, one.step) for one in report.findings if one.severity != "note"]


@pytest.mark.parametrize(
    ("topic", "having", "expected"),
    [
        ("/debug", 1, [("rare-field", None, "debug/data", None)]),
        ("/debug", 2, [("missing-field", "2", "debug/data", 0)]),
        ("/action", 1, [("missing-field", bag, "action/data", 0) for bag in "12"]),
    ],
)
def test_an_extra_topic_in_a_few_bags_does_not_condemn_the_rest(tmp_path, topic, having, expected):
    for bag in range(3):
        extra = [ros.number(topic, step / 10, step) for step in range(50)]
        ros.write(tmp_path / str(bag), "mcap", moving(phase=bag) + extra * (bag < having))
    assert alarms(dr.check(tmp_path)) == expected


@pytest.mark.parametrize("position", [1, np.nan])
def test_f20_the_unused_effort_of_an_action_is_no_error(tmp_path, position):
    values = [{"name": ["a"], "position": [position * step], "effort": [np.nan]} for step in range(9)]
    messages = [ros.Sent("/action", step / 10, "sensor_msgs/JointState", one) for step, one in enumerate(values)]
    report = dr.check(ros.write(tmp_path / "x", "mcap", messages))
    assert len(report.sound()) == (position == 1)


@pytest.mark.parametrize("kind", ["bag", "db3", "mcap"])
def test_a_clock_that_was_reset_is_an_error_and_parts_stored_out_of_order_are_not(tmp_path, kind):
    for name, start in (("reset", 0), ("shuffled", 5)):
        messages = moving(phase=1, start=start) + moving()
        ros.write(tmp_path / name, kind, messages + [one._replace(topic="/other") for one in messages])
    report = dr.check(tmp_path)
    assert [(one.code, one.episode) for one in report.findings if one.severity == "error"] == [
        ("time-backwards", "reset")
    ]


def test_a_second_camera_that_falls_silent_has_dropped_frames(tmp_path):
    messages = [ros.image("/a", step / 10, ros.frame(step)) for step in range(50)]
    messages += [ros.image("/b", step / 10, ros.frame(step)) for step in range(50) if not 15 < step < 30]
    assert alarms(dr.check(ros.write(tmp_path / "x", "mcap", messages))) == [("dropped-frames", "x", "b", 19)]
