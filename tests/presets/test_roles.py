"""What the presets take from a dataset's meaning, and where they follow their originals in types and frames."""

import json

import numpy as np
import pytest

import demoreel as dr
from builders.command_line import run
from builders.episodes import assert_same_batch, dataset, everything
from builders.lerobot import Built

PRESETS = sorted(set(dr.presets.__all__) - {"lerobot"})
RANDOM = np.random.default_rng(0)
VALUES = RANDOM.normal(size=(60, 7)).astype(np.float32)
FRAMES = RANDOM.integers(1, 256, (60, 12, 16, 3), np.uint8)


@pytest.fixture
def parts(tmp_path):
    episode = {
        "action": VALUES[:, :1],
        "arm": VALUES[:, 1:3],
        "grip": VALUES[:, 3],
        "a": VALUES[:, 4:6],
        "b": VALUES[:, 6],
    }
    data = dataset(tmp_path / "parts", [{**episode, "image": FRAMES}], fps=20)
    return data.describe(action=["grip", "arm"], state=["b", "a"])


@pytest.mark.parametrize("name", PRESETS)
def test_the_roles_are_the_defaults_and_their_parts_are_joined_in_order(tmp_path, parts, name):
    episode = {"action": VALUES[:, [3, 1, 2]], "state": VALUES[:, [6, 4, 5]], "image": FRAMES}
    whole, preset = dataset(tmp_path / "whole", [episode], fps=20), getattr(dr.presets, name)
    ours = everything(preset(parts))
    theirs = everything(preset(whole, ["image", "state"], "state" if name == "wholearm" else "action"))
    assert ours.keys() == theirs.keys()
    for key in theirs:
        np.testing.assert_allclose(ours[key], theirs[key], atol=1e-6, err_msg=key)


def test_a_recipe_takes_and_returns_the_parts(parts):
    samples = dr.presets.diffusion_policy(parts, horizon=2, pad_before=0, pad_after=0, n_obs_steps=1)
    live = samples.recipe.live()
    np.testing.assert_array_equal(
        live.observe({"a": VALUES[0, 4:6], "b": VALUES[0, 6], "image": FRAMES[0]})["state"], samples[0]["state"]
    )
    commands = live.commands({"action": samples[0]["action"]})
    np.testing.assert_allclose(commands["arm"], VALUES[:2, 1:3], atol=1e-6)
    np.testing.assert_allclose(commands["grip"], VALUES[:2, 3], atol=1e-6)


def test_a_described_action_wins_over_the_usual_key_and_statistics_may_be_by_field(parts):
    given = dr.presets.openvla(parts, {"state": ["b", "a"]}, stats=dr.stats(parts))
    assert given.recipe.shapes["action"] == (1, 3)
    assert_same_batch(everything(given), everything(dr.presets.openvla(parts, {"state": ["b", "a"]})))


def test_an_unknown_role_is_asked_for(parts):
    with pytest.raises(ValueError, match=r"describe\(action="):
        dr.presets.act(parts.edit(drop_fields=["action", "arm", "grip"]))


def test_openpi_pads_frames_between_black_bars(parts):
    frame = dr.presets.openpi(parts, size=(16, 16))[0]["image"]
    np.testing.assert_array_equal(frame, np.pad(FRAMES[0], ((2, 2), (0, 0), (0, 0))))
    rows = dr.presets.openpi(parts, size=(224, 224))[0]["image"].any(axis=(1, 2))
    assert np.flatnonzero(rows)[[0, -1]].tolist() == [28, 195]


def test_groot_pads_with_zeros_what_modality_json_calls_not_absolute(tmp_path):
    root = Built(tmp_path, camera=False).root
    entries = {"move": {"start": 0, "end": 1, "absolute": False}, "hold": {"start": 1, "end": 2}}
    (root / "meta/modality.json").write_text(json.dumps({"action": entries}))
    data, keys = dr.open(root), ["action.move", "action.hold", "action"]
    sample, last = dr.presets.groot(data, [], keys, normalize=None)[-1], data[-1]["action"][-1].tolist()
    assert last[0] != 0
    assert [sample[key][1].tolist() for key in keys] == [[0], last[1:2], [0, *last[1:]]]
    assert dr.presets.groot(data, [], keys, not_absolute=(), normalize=None)[-1]["action"][1].tolist() == last


def test_lerobot_gives_float32_and_int64(tmp_path):
    episode = {"action": VALUES.astype(np.float64), "count": np.arange(60, dtype=np.int16), "flag": np.ones(60, bool)}
    sample = dr.presets.lerobot(dataset(tmp_path, [episode], fps=10), {"action": [0, 0.1]}, ["count", "flag"])[0]
    assert [sample[key].dtype.name for key in episode] == ["float32", "int64", "bool"]


@pytest.mark.parametrize(("gripper", "is_masked"), [([0, 1], True), ([-1, 1], True), ([0, 100], False)])
def test_openvla_s_formula_with_the_written_file_gives_the_gripper_back(tmp_path, gripper, is_masked):
    action = np.column_stack([VALUES[:, :6], np.resize(gripper, 60)])
    data, file = dataset(tmp_path, [{"action": action, "state": VALUES}]), tmp_path / "out.json"
    trained = everything(dr.presets.openvla(data))["action"][:, 0, 6]
    for write in (
        lambda: run("stats", data.path, "--out", file, "--layout", "openvla"),
        lambda: dr.save_stats(dr.stats(data), file, "openvla"),
    ):
        write()
        written = json.loads(file.read_text())["action"]
        assert written["mask"] == [True] * 6 + [not is_masked]
        low, high = written["q01"][6], written["q99"][6]
        np.testing.assert_allclose(trained if is_masked else (trained + 1) / 2 * (high - low) + low, action[:, 6])


@pytest.mark.parametrize(("gripper", "served"), [([0, 1, 1], [0, 1]), ([-1, 1, 1], [-(2**0.5), 0.5**0.5])])
def test_octo_leaves_alone_only_a_gripper_in_its_own_range(tmp_path, gripper, served):
    data = dataset(tmp_path, [{"action": np.column_stack([VALUES[:, :6], np.resize(gripper, 60)]), "state": VALUES}])
    np.testing.assert_allclose(dr.presets.octo(data)[0]["action"][-1, :2, 6], served, atol=1e-6)


@pytest.mark.parametrize("mode", ["quantile", "mean_std"])
def test_openpi_s_formula_with_the_written_file_gives_what_training_saw(tmp_path, mode):
    rare = np.arange(300) == 7
    values = np.column_stack([np.linspace(-1, 2, 300), rare, np.full(300, 0.25)]).astype(np.float32)
    data, file = dataset(tmp_path, [{"action": values, "state": values[:, ::-1]}]), tmp_path / "norm_stats.json"
    assert run("stats", data.path, "--out", file, "--layout", "openpi")[0] == 0
    trained = everything(dr.presets.openpi(data, action_horizon=1, normalize=mode))
    for ours, theirs, raw in (("action", "actions", values), ("state", "state", values[:, ::-1])):
        own = {name: np.array(one) for name, one in json.loads(file.read_text())["norm_stats"][theirs].items()}
        served = {
            "quantile": (raw - own["q01"]) / (own["q99"] - own["q01"] + 1e-6) * 2 - 1,
            "mean_std": (raw - own["mean"]) / (own["std"] + 1e-6),
        }
        np.testing.assert_allclose(served[mode], trained[ours].reshape(raw.shape), atol=1e-3)
