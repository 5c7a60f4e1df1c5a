import re
import runpy
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from builders.command_line import run
from builders.scenes import write_scene
from builders.timesteps import write_robomme, write_steps, write_values

ORIGINAL = Path(__file__).parents[3] / "shared/reference/inspect_actions.py"


@pytest.fixture(scope="module")
def robomme(tmp_path_factory):
    return write_robomme(tmp_path_factory.mktemp("timeline") / "record.h5")


def runs(*arguments):
    outcome = run("timeline", *arguments, "--json")
    assert outcome.status == 0, outcome.err
    return outcome.json["episodes"][0]["runs"]


def spans(*arguments):
    return [(one["start"], one["stop"]) for one in runs(*arguments)]


def test_robomme_watches_the_four_fields(robomme):
    found = run("timeline", robomme, "--json").json
    assert [episode["id"] for episode in found["episodes"]] == ["episode_0", "episode_2", "episode_10"]
    assert spans(robomme) == [(0, 1), (1, 2), (2, 4), (4, 5), (5, 8), (8, 9), (9, 12)]
    assert found["episodes"][0]["runs"][2] == {
        "start": 2,
        "stop": 4,
        "steps": 2,
        "position": 2,
        "values": {
            "action/choice_action": '{"choice": "A"}',
            "info/is_subgoal_boundary": False,
            "info/is_video_demo": False,
            "action/waypoint_action": [0] * 7,
        },
        "changed": ["info/is_video_demo", "action/waypoint_action"],
    }


def test_the_text_counts_folded_steps_and_marks_changes(robomme):
    assert run("timeline", robomme, "-e", "2", "-f", "is_video_demo", "-f", "waypoint_action[0]").out == (
        "episode_2  (5 steps)\n"
        "  step 0\n"
        "    info/is_video_demo         True\n"
        "    action/waypoint_action[0]  absent\n"
        "  ... 1 identical step folded, up to step 1\n"
        "  step 2\n"
        "  * info/is_video_demo         False\n"
        "  * action/waypoint_action[0]  0.0\n"
        "  ... 1 identical step folded, up to step 3\n"
        "  step 4\n"
        "    info/is_video_demo         False\n"
        "  * action/waypoint_action[0]  1.0\n"
    )


def test_steps_go_by_their_stored_numbers_and_duplicates_are_told(tmp_path):
    steps = {n: {"choice_action": "B" if n == "6_dup1" else "A"} for n in (5, 6, "6_dup1", 20, 21, 22, 23, 24)}
    path = write_steps(tmp_path / "a.h5", {0: steps})
    assert [(one["start"], one["stop"], one["steps"]) for one in runs(path)] == [(5, 25, 7)]
    assert spans(path, "-t", 21, "-w", 1) == [(5, 7), (20, 21), (21, 22), (22, 25)]
    assert "episode_0/timestep_6_dup1" in run("timeline", path).err


def test_nan_equals_nan(tmp_path):
    path = write_values(
        tmp_path / "a.h5", "waypoint_action", [[np.nan] * 2] * 3 + [[np.nan, 1]] * 2 + [[np.inf, 1]] * 2
    )
    assert spans(path) == spans(path, "--tolerance", 5) == [(0, 3), (3, 5), (5, 7)]


def test_an_absent_flag_is_not_false(tmp_path):
    path = write_values(tmp_path / "a.h5", "info/is_video_demo", [None, None, False, None, True])
    assert [one["values"]["info/is_video_demo"] for one in runs(path)] == [None, False, None, True]


def test_tolerance_counts_from_the_start_of_a_run(tmp_path):
    path = write_values(tmp_path / "a.h5", "x", np.uint8([9, 8, 7, 6, 5, 5, 9]))
    assert spans(path, "-f", "x", "--tolerance", 2) == [(0, 3), (3, 6), (6, 7)]


def test_text_is_shown_and_not_obeyed(tmp_path):
    out = run("timeline", write_values(tmp_path / "a.h5", "choice_action", [b"\x1b[2J[bold]x[/]\n\xff"])).out
    assert r"'\x1b[2J[bold]x[/]\n\udcff'" in out and "\x1b" not in out


def test_elsewhere_the_discrete_fields_are_watched(tmp_path):
    steps = np.arange(20)
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        file["data/demo_0/actions"] = np.stack([np.sin(steps), np.where(steps < 8, -1, 1)], axis=1)
        file["data/demo_0/dones"] = (steps == 19).astype(int)
        file["data/demo_0/obs/touching"] = steps > 11
        file["data/demo_0/obs/gripper_qpos"] = steps[:, None] * 0.5
        file["data/demo_0/obs/counter"] = steps
    watched = run("timeline", tmp_path / "a.hdf5", "--json").json["fields"]
    assert set(watched) == {"actions[1]", "dones", "obs/touching", "obs/gripper_qpos > 4.75"}
    assert spans(tmp_path / "a.hdf5") == [(0, 8), (8, 10), (10, 12), (12, 19), (19, 20)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-f", "action/joint_actoin"], "Did you mean 'action/joint_action'"),
        (["-f", "obs/front_rgb"], "holds frames"),
        (["-f", "joint_action[8]"], "no element 8"),
        (["-f", "joint_action[elbow]"], "no element name 'elbow'"),
        (["-e", "1"], "no episode '1'"),
        (["-t", "1", "-w", "-1"], "window must be"),
        (["--tolerance", "nan"], "tolerance must be"),
    ],
)
def test_mistakes_exit_with_2(robomme, arguments, message):
    outcome = run("timeline", robomme, *arguments)
    assert (outcome.status, outcome.out) == (2, "") and message in outcome.err


def test_unreadable_input_exits_with_2(tmp_path):
    assert run("timeline", tmp_path / "none.h5").status == 2
    outcome = run("timeline", write_values(tmp_path / "a.h5", "pose", [[0.5, 1], [0.7, 2]]), "--task", "")
    assert outcome.status == 2 and "--field" in outcome.err


STATES = st.fixed_dictionaries(
    {"action/choice_action": st.sampled_from(["A", "B", "None"])},
    optional={
        "info/is_subgoal_boundary": st.booleans(),
        "info/is_video_demo": st.booleans(),
        "action/waypoint_action": st.sampled_from([np.float32([0.1, 2]), np.float64([0.1, 2]), np.zeros(2)]),
    },
)


@pytest.mark.skipif(not ORIGINAL.exists(), reason="needs the shared folder")
@settings(max_examples=30)
@given(
    stretches=st.lists(st.tuples(STATES, st.integers(1, 4), st.integers(0, 3), st.booleans()), min_size=1, max_size=6),
    around=st.none() | st.integers(0, 20),
    window=st.integers(0, 3),
)
def test_marks_the_same_steps_as_the_original(tmp_path_factory, stretches, around, window):
    steps, number = {}, 0
    for values, length, gap, ungrouped in stretches:
        stored = {key.rpartition("/")[2] if ungrouped else key: value for key, value in values.items()}
        steps.update(dict.fromkeys(range(number + gap, number + gap + length), stored))
        number += gap + length
    path = write_steps(tmp_path_factory.mktemp("original") / "a.h5", {0: steps})
    printed = []
    original = runpy.run_path(str(ORIGINAL), {"print": printed.append})["inspect_actions"]
    original(path, around, window)
    marked = [int(number) for number in re.findall(r"timestep_(\d+):", "\n".join(printed))]
    skipped = [int(count) for count in re.findall(r"\((\d+) identical", "\n".join(printed))]
    ours = runs(path, "-w", window, *([] if around is None else ["-t", around]))
    assert [one["start"] for one in ours] == marked
    assert [one["steps"] - 1 for one in ours if one["steps"] > 1] == skipped


def test_a_gripper_with_several_readings_is_watched_by_its_position(tmp_path):
    positions = [3] * 6 + [90, 200] + [228] * 6
    frames = [
        {"gripper_left": np.array([position, step % 3, 1690 + step]), "gripper_vel": np.array([step, -step])}
        for step, position in enumerate(positions)
    ]
    write_scene(tmp_path / "scene1", frames)
    found = run("timeline", tmp_path, "--json").json
    assert found["fields"] == ["gripper_left[0]"]
    assert [one["start"] for one in found["episodes"][0]["runs"]] == [0, 6, 7, 8]
