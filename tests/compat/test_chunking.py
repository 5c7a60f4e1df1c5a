import copy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import demoreel as dr
from demoreel.compat import chunk_act_obs


def trajectory(**more):
    actions = np.arange(10, 15, dtype=np.float32)[:, None].repeat(2, axis=1)
    observation = {"state": np.arange(5), "text": {"word": np.array(list("abcde"))}, "pair": (np.arange(5),)}
    return {"observation": observation, "action": actions, "task": {}, **more}


def test_history_strides_back_and_is_masked_before_the_start():
    observation = chunk_act_obs(trajectory(), backward_windows_size=2, backward_delta=2)["observation"]
    assert observation["state"].tolist() == [[0, 0, 0], [0, 0, 1], [0, 0, 2], [0, 1, 3], [0, 2, 4]]
    assert observation["pad_mask"].astype(int).tolist() == [[0, 0, 1], [0, 0, 1], [0, 1, 1], [0, 1, 1], [1, 1, 1]]
    assert observation["text"]["word"][4].tolist() == ["a", "c", "e"]
    assert observation["pair"][0][3].tolist() == [0, 1, 3]


def test_actions_are_neutral_past_the_goal(caplog):
    traj = trajectory(task={"timestep": np.array([1, 4, 2, 4, 4])}, absolute_action_mask=np.tile([False, True], (5, 1)))
    actions = chunk_act_obs(traj, forward_window_size=2)["action"]
    assert actions.dtype == np.float32
    assert actions[..., 0].tolist() == [[10, 11, 0], [11, 12, 13], [12, 0, 0], [13, 14, 0], [14, 0, 0]]
    assert actions[..., 1].tolist() == [[10, 11, 11], [11, 12, 13], [12, 12, 12], [13, 14, 14], [14, 14, 14]]
    assert not caplog.records


def test_without_a_mask_every_dimension_is_relative_and_it_warns(caplog):
    assert chunk_act_obs(trajectory())["action"].shape == (5, 1, 2)
    assert not caplog.records
    assert chunk_act_obs(trajectory(), forward_window_size=1)["action"][4].tolist() == [[14, 14], [0, 0]]
    assert "no absolute_action_mask was provided" in caplog.text


def test_the_input_is_unchanged_and_other_keys_pass_through():
    traj = trajectory(dataset_name=np.array(["bridge"] * 5))
    before = copy.deepcopy(traj)
    chunked = chunk_act_obs(traj, 1, 1, 3)
    chunked["action"][:] = chunked["observation"]["state"][:] = -1
    np.testing.assert_equal(traj, before)
    assert chunked["dataset_name"] is traj["dataset_name"]


def test_an_empty_trajectory():
    chunked = chunk_act_obs({"observation": {"x": np.zeros((0, 3))}, "action": np.zeros((0, 2))}, 1, 1, 2)
    assert (chunked["observation"]["x"].shape, chunked["action"].shape) == ((0, 2, 3), (0, 3, 2))


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"backward_windows_size": -1}, "backward_windows_size must be 0 or more"),
        ({"task": {"timestep": np.full(5, -1)}}, {}, "Step -1 is outside"),
        ({"task": {"timestep": np.full(5, 9)}}, {"forward_window_size": 1}, "Step 5 is outside"),
        ({"observation": {"short": np.zeros(4)}}, {}, r"Step 4 is outside an array of shape \(4,\)"),
        ({"action": np.zeros(5)}, {}, r"\(steps, dimensions\)"),
    ],
)
def test_mistakes_are_refused(change, options, message):
    with pytest.raises(ValueError, match=message):
        chunk_act_obs(trajectory(**change), **options)


def test_importing_compat_loads_no_framework():
    code = "import sys, demoreel.compat; sys.exit(bool({'torch', 'tensorflow'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@given(st.integers(0, 3), st.integers(1, 3), st.integers(0, 8), st.sets(st.integers(0, 1)), st.booleans())
def test_samples_from_an_rlds_folder_are_the_same(history, delta, future, absolute, with_goals):
    data = dr.open(Path(__file__).parents[1] / "fixtures/rlds", split="train")
    windows = {
        "state": dr.Window("observation/state", range(-history, 1), stride=delta),
        "action": dr.Window(
            "action/world_vector", range(future + 1), fill="neutral", absolute=sorted(absolute), until="goal"
        ),
        "goal": dr.Window("@step", origin="goal"),
    }
    samples, first = dr.Samples(data, windows, goal=dr.Goal("uniform" if with_goals else "last")), 0
    for episode in data:
        batch, actions = samples.take(range(first, first := first + len(episode))), episode["action/world_vector"][:]
        traj = {
            "observation": {"state": episode["observation/state"][:]},
            "action": actions,
            "task": {"timestep": batch["goal"]} if with_goals else {},
            "absolute_action_mask": np.isin(np.indices(actions.shape)[1], list(absolute)),
        }
        chunked = chunk_act_obs(traj, history, delta, future)
        np.testing.assert_array_equal(batch["action"], chunked["action"], strict=True)
        np.testing.assert_array_equal(batch["state"], chunked["observation"]["state"], strict=True)
        np.testing.assert_array_equal(~batch["state_is_pad"], chunked["observation"]["pad_mask"], strict=True)


@pytest.mark.parametrize("goals", [2, [[1], [2], [2]]])
def test_goals_need_one_axis(goals):
    with pytest.raises(ValueError, match=r"must have the shape \(steps,\)"):
        chunk_act_obs({"observation": {}, "action": np.ones((3, 2)), "task": {"timestep": goals}})
