"""What `check` finds in the numbers, and what it leaves alone."""

import re
from pathlib import Path

import h5py
import numpy as np
import pytest

import demoreel as dr
from builders import hdf5, lerobot, timesteps
from builders.episodes import dataset
from demoreel.dataset import blocks
from demoreel.tools.check.report import CODES


def smooth(steps=100, width=3, seed=0):
    return np.random.default_rng(seed).normal(0, 0.02, (steps, width)).cumsum(axis=0)


def found(data, code, **options):
    return [finding for finding in dr.check(data, **options).findings if finding.code == code]


def alarms(data, **options):
    return [finding.message for finding in dr.check(data, **options).findings if finding.severity != "note"]


def places(findings):
    return [(finding.episode, finding.field, finding.step) for finding in findings]


def test_the_docs_list_every_code_with_its_severity():
    text = (Path(__file__).parents[2] / "docs/checking.md").read_text()
    sections = {
        severity: text.split(f"### {severity.title()}s")[1].split("\n#")[0] for severity in ("error", "warning", "note")
    }
    listed = {
        code: severity for severity, part in sections.items() for code in re.findall(r"(?m)^\| `([a-z-]+)`", part)
    }
    assert listed == {code: meaning.severity for code, meaning in CODES.items()}


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_f14_an_action_that_is_not_finite_is_an_error(tmp_path, bad):
    data = dataset(tmp_path, [{"action": [[0, 1.0], [1, 2], [2, 4]]}, {"action": [[0, 1.0], [5, bad], [7, 3]]}])
    report = dr.check(data)
    (finding,) = [finding for finding in report.findings if finding.severity == "error"]
    assert (finding.code, *places([finding])) == ("non-finite-action", ("demo_1", "action", 1))
    assert finding.numbers["dimension"] == 1 and finding.file == str(data.path)
    assert [episode.id for episode in report.sound()] == ["demo_0"]
    assert not found(report.sound(), "non-finite-action")


def test_a_state_that_is_not_finite_is_a_warning_and_an_unused_sensor_is_one_finding(tmp_path):
    episodes = [{"action": smooth(seed=n), "state": smooth(seed=9 + n), "effort": smooth() * np.nan} for n in range(3)]
    episodes[2]["state"][40, 1] = np.nan
    data = dataset(tmp_path, episodes)
    assert places(found(data, "non-finite-value")) == [(None, "effort", None), ("demo_2", "state", 40)]
    assert len(dr.check(data).sound()) == 3


def test_robommes_nan_waypoints_are_no_fault(tmp_path):
    report = dr.check(timesteps.write_robomme(tmp_path / "record.h5"), deep=True)
    assert not [one for one in report.findings if one.severity == "error" or one.code.startswith("non-finite")]


def test_f13_constant_and_near_constant_dimensions_are_named(tmp_path):
    action = np.column_stack([np.full(1000, 0.5), np.arange(1000) == 500, smooth(1000, 1)])
    data = dataset(tmp_path, [{"action": action, "rewards": np.zeros(1000)}], names={"action": ["a", "b", "c"]})
    (finding,) = found(data, "constant-dimension")
    assert finding.numbers == {"constant": [0], "near_constant": [1]}
    assert "0 (a)" in finding.message and "1 (b)" in finding.message


@pytest.mark.parametrize(
    ("before", "after", "code"),
    [
        ([3.1], [-3.1], "angle-wrap"),
        ([359.0], [2.0], "angle-wrap"),
        ([2.2, 2.2, 0], [-2.2, -2.2, 0], "angle-wrap"),
        ([0, 0, 0, 1.0], [0, 0, 0, -1.0], "quaternion-flip"),
        ([0.4, 0.6, 0, 0, 0.8], [0.4, -0.6, 0, 0, -0.8], "quaternion-flip"),
    ],
)
@pytest.mark.parametrize("steps", [1, 50])
def test_f18_wraps_and_sign_flips_are_no_jumps(tmp_path, before, after, code, steps):
    state = np.repeat([before, after], steps, axis=0) + smooth(2 * steps, len(before)) / 1000
    data = dataset(tmp_path, [{"state": state, "action": smooth(2 * steps)}])
    assert places(found(data, code)) == [("demo_0", "state", steps)]
    assert not found(data, "jump")


def test_a_gripper_beside_three_zeros_is_no_quaternion(tmp_path):
    action = np.column_stack([smooth(), np.zeros((100, 3)), np.repeat([1, -1], 50)])
    assert not found(dataset(tmp_path, [{"action": action}]), "quaternion-flip")


def test_a_glitch_is_a_jump_and_a_switch_or_a_fast_move_is_not(tmp_path):
    glitched = smooth(300)
    glitched[120, 2] += 2
    fast = smooth(300, seed=1) / 50 + np.clip((np.arange(300) - 100) / 4, 0, 1)[:, None]
    switch = np.column_stack([smooth(300, 2), np.arange(300) // 100 % 2])
    data = dataset(tmp_path, [{"state": glitched, "joint_pos": fast, "action": switch}])
    (finding,) = found(data, "jump")
    assert places([finding]) == [("demo_0", "state", 120)] and finding.numbers["dimension"] == 2


def test_f19_idle_steps_are_counted_at_both_ends(tmp_path):
    data = dataset(tmp_path, [{"action": smooth(9, 1)}, {"action": np.array([0.0, 0, 0, 0, 1, 2, 3, 3, 3])[:, None]}])
    (finding,) = found(data, "idle")
    assert (finding.episode, finding.severity, finding.numbers) == ("demo_1", "note", {"start": 3, "end": 2})


@pytest.mark.parametrize("lag", [-1, 0, 1, 4])
def test_the_lag_between_action_and_state(tmp_path, lag):
    motion = smooth(220)
    data = dataset(
        tmp_path, [{"state": motion[10:210], "action": motion[10 + lag : 210 + lag], "qpos": smooth(200, seed=1)}]
    )
    (finding,) = found(data, "action-lag")
    assert finding.numbers == {"state": "state", "steps": lag}


def test_time_that_runs_backwards_and_lost_steps(tmp_path):
    times = np.arange(30) / 10 + np.random.default_rng(0).uniform(-0.02, 0.02, 30)
    clocks = [times, np.delete(np.arange(33) / 10, [7, 8, 9]), np.r_[times[:20], times[:10]]]
    data = dataset(tmp_path, [{"action": smooth(30, seed=n), "timestamp": own} for n, own in enumerate(clocks)])
    assert places(found(data, "time-backwards")) == [("demo_2", "timestamp", 20)]
    (finding,) = found(data, "dropped-frames")
    assert (finding.episode, finding.step, finding.numbers["steps"]) == ("demo_1", 7, 3)


def test_copies_and_overlapping_splits(tmp_path):
    path = hdf5.robomimic(
        tmp_path / "demo.hdf5", [5] * 6, {"train": [0, 1, 2, 5], "valid": [2, 3, 4], "few_valid": [0]}
    )
    with h5py.File(path, "a") as file:
        for copy, original in ((1, 0), (3, 0), (5, 4)):
            del file[f"data/demo_{copy}"]
            file.copy(f"data/demo_{original}", f"data/demo_{copy}")
        file["data/demo_5/obs/agentview_image"][...] = hdf5.frames(5, seed=99)  # the same motion in another scene
    assert [(one.episode, one.numbers["copy_of"]) for one in found(path, "duplicate-episode")] == [("demo_1", "demo_0")]
    assert [(one.episode, one.numbers.get("copy_of")) for one in found(path, "split-leak")] == [
        ("demo_2", None),
        ("demo_3", "demo_0"),
    ]


def test_episodes_that_never_move_are_not_copies(tmp_path):
    assert not found(dataset(tmp_path, [{"action": np.ones((9, 2))}] * 2), "duplicate-episode")


def test_unusual_lengths_and_empty_tasks(tmp_path):
    lengths, texts = [30, 40, 4, 35, 32], ["pick", "pick", "pick", " ", "place"]
    episodes = [
        {"action": smooth(n, seed=n), "task": np.array([text] * n, "S")} for n, text in zip(lengths, texts, strict=True)
    ]
    data = dataset(tmp_path, episodes)
    assert [finding.episode for finding in found(data, "unusual-length")] == ["demo_2"]
    assert [finding.episode for finding in found(data, "empty-task")] == ["demo_3"]


@pytest.mark.parametrize("deep", [False, True])
def test_black_and_frozen_cameras(tmp_path, deep):
    live = hdf5.frames(80)
    cameras = [live, live // 64, np.concatenate([live[:30], live[30:31].repeat(50, 0)]), live[:1].repeat(80, 0)]
    episodes = [{"action": smooth(80, seed=n) * (n != 3), "image": camera} for n, camera in enumerate(cameras)]
    data = dataset(tmp_path, episodes)
    assert places(found(data, "black-camera", deep=deep)) == [("demo_1", "image", 0)]
    assert places(found(data, "frozen-camera", deep=deep)) == [("demo_2", "image", 30 if deep else 39)]


def test_f10_sixteen_bit_depth_is_sound(tmp_path):
    depth = np.array([np.roll([0, 1, 1234, 65535], step).reshape(2, 2) for step in range(8)], np.uint16)
    assert alarms(dataset(tmp_path, [{"action": smooth(8), "depth": depth}]), deep=True) == []


def test_findings_do_not_depend_on_where_blocks_end(tmp_path, monkeypatch):
    episodes = [{"action": smooth(40, seed=n % 4), "state": smooth(40, seed=9 + n % 4)} for n in range(6)]
    episodes[3]["action"][7, 0] = np.nan
    episodes[2]["action"][:5] = episodes[2]["action"][5]
    data = dataset(tmp_path, episodes)
    whole = dr.check(data).findings
    monkeypatch.setattr(blocks, "_BLOCK_VALUES", 500)
    assert dr.check(data).findings == whole
    assert [finding.code for finding in whole] == [
        "non-finite-action",
        "duplicate-episode",
        "duplicate-episode",
        "idle",
    ]


def test_a_late_step_that_the_next_ones_make_up_for_is_not_lost(tmp_path):
    times = np.cumsum([10] * 9 + [20, 2, 8] + [10] * 9) / 1000
    assert not found(dataset(tmp_path, [{"action": smooth(21), "timestamp": times}]), "dropped-frames")


def test_a_finger_that_snaps_shut_among_the_joints_is_no_jump(tmp_path):
    finger = smooth(200, 1, seed=1) / 200 + 0.01 * (np.arange(200) > 60)[:, None]
    assert not found(dataset(tmp_path, [{"action": np.column_stack([smooth(200) * 3, finger])}]), "jump")


def test_a_camera_that_is_always_black_is_one_finding(tmp_path):
    data = dataset(tmp_path, [{"action": smooth(9, seed=n), "image": hdf5.frames(9) * 0} for n in range(3)])
    assert places(found(data, "black-camera")) == [(None, "image", None)]


def test_an_unnamed_gripper_with_a_noisy_sensor_is_no_jump_and_a_sensor_that_fails_once_is(tmp_path):
    episodes = []
    for n in range(4):
        gripper = (np.arange(200) > 90)[:, None] + smooth(200, 1, seed=n) / 200
        episodes.append({"state": np.column_stack([smooth(200, seed=n), gripper]), "action": smooth(200, seed=9 + n)})
    episodes[1]["action"][100:, 0] += 999
    assert places(found(dataset(tmp_path, episodes), "jump")) == [("demo_1", "action", 100)]


def test_a_goal_picture_is_not_frozen_and_logits_are_no_action(tmp_path):
    logits = np.where(smooth(80) > 0, 0, -np.inf)
    episode = {"action": smooth(80), "goal_image": hdf5.frames(1).repeat(80, 0), "action_logits": logits}
    findings = dr.check(dataset(tmp_path, [episode])).findings
    assert [finding.code for finding in findings if finding.severity != "note"] == ["non-finite-value"]


@pytest.mark.parametrize("lost", [None, [1.0, None]])
def test_a_null_action_is_an_error_as_pandas_writes_nan_so(tmp_path, lost):
    built = lerobot.Built(tmp_path / "data", camera=False)
    built.set_column(1, "action", [[1.0, 2], [1.0, 3], lost, [2.0, 2], lost])
    (finding,) = found(built.root, "non-finite-action")
    assert (*places([finding]), finding.numbers) == (("2", "action", 2), {"steps": 2})
    assert finding.file == str(built.table(1))


def test_a_row_out_of_order_is_not_also_lost_steps(tmp_path):
    data = dataset(tmp_path, [{"action": smooth(8), "timestamp": np.array([0, 1, 2, 1, 4, 5, 6, 7]) / 10}])
    assert found(data, "time-backwards") and not found(data, "dropped-frames")
