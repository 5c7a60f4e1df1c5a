"""Release 0.1.0 sorted a bag's joints by name. What it stored goes on meaning the same joints."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("rosbags")

import demoreel as dr
from builders import ros

FIXTURES = Path(__file__).parents[2] / "fixtures"
STORED = FIXTURES / "sorted_joints_v1"
STATE, ACTION = "joint_states/position", "arm/joint_trajectory/points/positions"
OWN_ORDER, SORTED = ("pan", "lift", "elbow", "gripper"), ("elbow", "gripper", "lift", "pan")
SERVED = json.loads((STORED / "served.json").read_text())
RAMP = np.linspace(-1, 1, 6)[:, None].repeat(4, axis=1)  # every joint, scaled by its own range


@pytest.fixture(params=["bag", "new pack", "old pack"])
def data(request, tmp_path):
    data = dr.open(STORED / ("pack" if request.param == "old pack" else "arm.bag"))
    return dr.open(dr.pack(data, tmp_path / "pack", progress=False)) if request.param == "new pack" else data


def test_a_stored_pack_keeps_its_own_order_and_names():
    bag, pack = dr.open(STORED / "arm.bag"), dr.open(STORED / "pack")
    assert (bag.fields[STATE].names, bag[0][STATE][0].tolist()) == (OWN_ORDER, [1, 10, 100, 1000])
    assert (pack.fields[STATE].names, pack[0][STATE][0].tolist()) == (SORTED, [100, 1000, 10, 1])
    assert (pack.fields[ACTION].names, pack[0][ACTION][0].tolist()) == (SORTED, [[200, 2000, 20, 2]])


def test_a_stored_recipe_gets_the_joints_in_the_order_that_it_was_trained_on(data):
    samples = dr.Samples(data, dr.Recipe.load(STORED / "recipe.json"))
    for one in (samples, samples.on(data), pickle.loads(pickle.dumps(samples))):
        batch = one.take(range(6))
        assert {key: batch[key].tolist() for key in ("state", "action")} == SERVED["samples"]
        np.testing.assert_allclose(one.recipe.invert(batch)["state"][0], [100, 1000, 10, 1])


def test_statistics_that_are_taken_out_of_a_stored_recipe_keep_their_joints(data):
    normalize = dr.Recipe.load(STORED / "recipe.json").transforms[0]
    batch = dr.Samples(data, {"state": dr.Window(STATE)}, [normalize]).take(range(6))
    np.testing.assert_allclose(batch["state"], RAMP, atol=1e-12)


def test_a_stored_loader_state_resumes_with_its_recipe():
    loader = dr.Loader(dr.Samples(dr.open(STORED / "arm.bag"), dr.Recipe.load(STORED / "recipe.json")), 2, seed=3)
    loader.load_state_dict(json.loads((STORED / "loader_state.json").read_text()))
    assert [batch["state"].tolist() for batch in loader] == SERVED["rest_of_epoch"]


@pytest.mark.parametrize("key", [STATE, ACTION])
def test_stored_statistics_go_to_the_joints_that_they_were_measured_on(data, key, tmp_path):
    stored = dr.load_stats(STORED / "stats.json")
    dr.save_stats({"renamed": stored[key]}, tmp_path / "again.json")
    for stats in (stored[key], dr.load_stats(tmp_path / "again.json")["renamed"]):
        samples = dr.Samples(data, {"x": dr.Window(key)}, [dr.Normalize("x", "min_max", stats=stats)])
        np.testing.assert_allclose(samples.take(range(6))["x"].reshape(6, 4), RAMP, atol=1e-12)


def test_stored_statistics_of_a_pose_stay_in_place(data):
    normalize = dr.Normalize("x", "min_max", stats=dr.load_stats(STORED / "stats.json")["tool"])
    batch = dr.Samples(data, {"x": dr.Window("tool")}, [normalize]).take(range(6))
    np.testing.assert_allclose(batch["x"][:, :3], RAMP[:, :3], atol=1e-12)


def test_stored_statistics_whose_joints_are_not_known_are_refused(tmp_path):
    stored = json.loads((STORED / "stats.json").read_text())
    (tmp_path / "of_samples.json").write_text(json.dumps({**stored, "fields": {"state": stored["fields"][STATE]}}))
    normalize = dr.Normalize("state", stats=dr.load_stats(tmp_path / "of_samples.json")["state"])
    with pytest.raises(ValueError, match=r"sorted a bag's joints by name.*Measure them again"):
        dr.Samples(dr.open(STORED / "arm.bag"), {"state": dr.Window(STATE)}, [normalize])
    dr.Samples(dr.open(STORED / "pack"), {"state": dr.Window(STATE)}, [normalize])


def test_new_statistics_and_recipes_follow_the_joints_into_a_bag_of_another_order(tmp_path):
    own = dr.open(STORED / "arm.bag")
    dr.save_stats(dr.stats(own, STATE, quantiles=False), tmp_path / "stats.json")
    assert json.loads((tmp_path / "stats.json").read_text()) == json.loads((FIXTURES / "stats_v2.json").read_text())
    messages = [ros.joints(step / 10, OWN_ORDER[::-1], row[::-1]) for step, row in enumerate(own[0][STATE][:])]
    other, windows = dr.open(ros.write(tmp_path / "other", "bag", messages)), {"x": dr.Window(STATE)}
    normalize = dr.Normalize("x", "min_max", stats=dr.load_stats(FIXTURES / "stats_v2.json")[STATE])
    for data in (own, other):
        np.testing.assert_allclose(dr.Samples(data, windows, [normalize]).take(range(6))["x"], RAMP, atol=1e-12)
    trained = dr.Samples(own, windows)
    assert trained.on(other)[0]["x"].tolist() == [1, 10, 100, 1000]
    assert dr.stats(dr.Samples(other, windows))["x"].min.tolist() == [1000, 100, 10, 1]
    assert dr.stats(trained.on(other))["x"].min.tolist() == [1, 10, 100, 1000]
