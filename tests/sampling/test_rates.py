import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import demoreel as dr
from builders.episodes import counting, dataset, everything

FIXTURES = Path(__file__).parents[1] / "fixtures"
POSE = "delta xyz, delta {}, position gripper"


def first_slots(data, window):
    return dr.Samples(data, {"x": window})[0]["x"].ravel().tolist()


def test_a_rate_takes_the_step_nearest_to_each_tick(tmp_path):
    data = counting(tmp_path, [40], fps=30)
    assert first_slots(data, dr.Window("obs", range(7), rate=20)) == [0, 1, 3, 4, 6, 7, 9]
    assert first_slots(data, dr.Window("obs", range(7), hop_rate=20)) == [0, 2, 4, 6, 8, 10, 12]


def test_jitter_in_timestamps_does_not_speed_a_window_up(tmp_path):
    times = np.arange(200) / 50 + np.random.default_rng(0).uniform(0, 0.004, 200)
    data = dataset(tmp_path, [{"action": np.arange(200.0), "timestamp": times}])
    assert first_slots(data, dr.Window("action", range(50), rate=50)) == list(range(50))


@pytest.mark.parametrize("timestamps", [False, True])
def test_a_rate_above_the_datas_is_refused(tmp_path, timestamps):
    values = {"action": np.arange(20.0)} | ({"timestamp": np.arange(20) / 5} if timestamps else {})
    data = dataset(tmp_path, [values], fps=5)
    with pytest.raises(ValueError, match="rate=10 is above the data's 5 steps per second"):
        dr.Samples(data, {"x": dr.Window("action", range(4), rate=10)})
    assert first_slots(data, dr.Window("action", range(3), rate=10, stride=2)) == [0, 1, 2]


def test_a_recipe_of_version_1_keeps_its_hops(tmp_path):
    data, file = counting(tmp_path, [40], fps=30), tmp_path / "recipe.json"
    dr.Samples(data, {"x": dr.Window("obs", range(3), rate=20)}).recipe.save(file)
    assert dr.Samples(data, dr.Recipe.load(file))[0]["x"].ravel().tolist() == [0, 1, 3]
    file.write_text(json.dumps(json.loads(file.read_text()) | {"version": 1}))
    dr.Recipe.load(file).save(again := tmp_path / "again.json")
    for saved in (file, again):
        assert dr.Samples(data, dr.Recipe.load(saved))[0]["x"].ravel().tolist() == [0, 2, 4]


@pytest.fixture
def reaching(tmp_path):
    """Makes a hand that moves and turns about fixed axes, by actions that are its changes from step to step."""

    def make(form="rotvec"):
        rng, episodes = np.random.default_rng(0), []
        for steps in (42, 37):
            moves, turns = rng.normal(0, 0.1, (steps, 3)), Rotation.from_rotvec(rng.normal(0, 0.2, (steps, 3)))
            stored = {"rotvec": turns.as_rotvec(), "quat_xyzw": turns.as_quat(), "euler_xyz": turns.as_euler("xyz")}
            facing = [Rotation.identity()]
            for step in range(steps):
                facing.append(turns[step] * facing[-1])
            place = np.cumsum([np.zeros(3), *moves], axis=0)
            action = np.column_stack([moves, stored[form], np.arange(steps) // 10 % 2])
            episodes.append({"action": action, "state": np.hstack([place, Rotation.concatenate(facing).as_quat()])})
        return dataset(tmp_path / form, episodes, fps=20)

    return make


@pytest.mark.parametrize("form", ["rotvec", "quat_xyzw", "euler_xyz"])
def test_resampling_adds_deltas_up_and_composes_rotations(reaching, form):
    data = reaching(form).describe(dimensions={"action": POSE.format(form)})
    slower = data.edit(resample=5)
    as_turn = {"rotvec": Rotation.from_rotvec, "quat_xyzw": Rotation.from_quat}.get(form)
    for episode, recorded in zip(pickle.loads(pickle.dumps(slower)), data, strict=True):
        action, state = episode["action"][:], episode["state"][: len(episode) + 1]
        np.testing.assert_allclose(action[:, :3], np.diff(state[:, :3], axis=0), atol=1e-12)
        turns = as_turn(action[:, 3:-1]) if as_turn else Rotation.from_euler("xyz", action[:, 3:-1])
        error = turns * Rotation.from_quat(state[:-1, 3:]) * Rotation.from_quat(state[1:, 3:]).inv()
        assert error.magnitude().max() < 1e-9
        np.testing.assert_array_equal(action[:, -1], recorded["action"][::4][:, -1])
    chunks = everything(dr.Samples(slower, {"action": dr.Window("action", range(2))}))["action"]
    np.testing.assert_array_equal(chunks[0], slower[0]["action"][:2])


@pytest.mark.parametrize(
    ("stated", "cause"),
    [
        ({}, "whether its other dimensions are deltas too"),  # the values show that the first three are
        ({"deltas": {"action": range(6)}}, "which of them form a rotation"),
        ({"dimensions": {"action": "delta xyz, 3 delta rotation, gripper"}}, "form or the scale of its rotation"),
    ],
)
def test_deltas_that_cannot_be_added_up_exactly_are_not_resampled(reaching, stated, cause):
    with pytest.raises(ValueError, match=f"holds deltas.*{cause}.*describe"):
        reaching().describe(**stated).edit(resample=5)


def test_a_gripper_told_twice_to_shut_is_told_once(tmp_path):
    data = dataset(tmp_path, [{"action": np.array([1.0, 1, 0, 0, 0, -1])}], fps=10)
    slower = data.describe(dimensions={"action": "delta gripper closed=1 open=-1"}).edit(resample=5)
    assert slower[0]["action"][:].tolist() == [1, 0, -1]


@pytest.mark.parametrize("slower", [{"rate": 5}, {"hop_rate": 5}, {"stride": 4}])
def test_a_window_that_would_skip_deltas_is_refused(reaching, slower):
    data = reaching()
    with pytest.raises(ValueError, match=r"holds deltas, and one in 4 steps.*resample"):
        dr.Samples(data, {"action": dr.Window("action", range(4), **slower)})
    windows = {"state": dr.Window("state", range(4), **slower), "action": dr.Window("action", range(4), rate=20)}
    np.testing.assert_array_equal(dr.Samples(data, windows)[0]["action"], data[0]["action"][:4])


def test_seconds_that_would_skip_deltas_are_refused(reaching):
    data = reaching()
    with pytest.raises(ValueError, match=r"holds deltas, and one in 4 steps.*resample=5"):
        dr.Samples(data, {"action": dr.Window("action", seconds=[0, 0.2, 0.4])})
    assert first_slots(data, dr.Window("action", seconds=[0, 0.05])) == data[0]["action"][:2].ravel().tolist()
    assert first_slots(data, dr.Window("action", [0, 4])) == data[0]["action"][:5:4].ravel().tolist()


def test_a_recipe_does_not_skip_the_deltas_of_faster_data(reaching):
    data = reaching().describe(dimensions={"action": POSE.format("rotvec")})
    samples = dr.Samples(data.edit(resample=5), {"action": dr.Window("action", range(4), rate=5)})
    with pytest.raises(ValueError, match=r"holds deltas, and one in 4 steps.*resample=5"):
        samples.on(data)


def test_relative_refuses_deltas_wherever_transforms_have_put_them(reaching):
    data, windows = reaching(), {"action": dr.Window("action", range(4)), "state": dr.Window("state")}
    with pytest.raises(ValueError, match=r"\[0, 1, 2.*\] of 'action' are deltas already"):
        dr.Samples(data, windows, [dr.Relative("action", "state")])
    with pytest.raises(ValueError, match=r"\[1\] of 'action' are deltas already"):
        dr.Samples(data, windows, [dr.Slice("action", [6, 0]), dr.Relative("action", "state", [0, 1])])
    assert len(dr.Samples(data, windows, [dr.Relative("action", "state", [6])])) == 79
    assert len(dr.Samples(data.describe(deltas={"action": []}), windows, [dr.Relative("action", "state")])) == 79


def test_a_recipe_of_version_2_knows_what_its_fields_mean(reaching):
    recipe = dr.Recipe.load(FIXTURES / "recipe_v2.json")
    data = reaching().describe(dimensions={"action": POSE.format("rotvec")}, units={"state": "m"})
    sample = dr.Samples(data, recipe)[6]
    np.testing.assert_array_equal(sample["ticks"], data[0]["state"][[3, 5, 6]])
    np.testing.assert_array_equal(sample["hops"], data[0]["state"][[2, 4, 6]])
    with pytest.raises(ValueError, match=r"made for 'state' in m, but .* in mm"):
        dr.Samples(data.describe(units={"state": "mm"}), recipe)
    with pytest.raises(ValueError, match="made for 'action' as 'delta xyz, delta rotvec, position gripper', but"):
        dr.Samples(data.describe(deltas={"action": []}), recipe)
