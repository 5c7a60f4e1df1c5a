"""Release 0.1.0 sorted a bag's joints by name. What it stored goes on meaning the same joints."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("rosbags")

import demoreel as dr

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


def test_a_stored_loader_state_resumes_with_its_recipe():
    loader = dr.Loader(dr.Samples(dr.open(STORED / "arm.bag"), dr.Recipe.load(STORED / "recipe.json")), 2, seed=3)
    loader.load_state_dict(json.loads((STORED / "loader_state.json").read_text()))
    assert [batch["state"].tolist() for batch in loader] == SERVED["rest_of_epoch"]
