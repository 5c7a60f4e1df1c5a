"""The actions that Octo and OpenVLA train on.

open_x_actions.json holds what their own loaders make of the episodes of builders.open_x, under TensorFlow:
Octo at 241fb35, and OpenVLA at c8f03f4, with which OpenVLA-OFT at 213c5ff agrees.
"""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import demoreel as dr
from builders import rlds
from builders.command_line import run
from builders.episodes import assert_same_batch, everything
from builders.open_x import LAYOUTS, STEPS, episode
from demoreel.dataset.view import view_of
from demoreel.formats.pack.manifest import MANIFEST
from demoreel.formats.recorders import entries_of
from demoreel.viewer.model_input import describe_sample

ORIGINALS = json.loads(Path(__file__).with_name("open_x_actions.json").read_text())
ONE_STEP = {"octo": {"window_size": 1, "action_horizon": 1}, "openvla": {}}
LIBERO, BRIDGE, RT_1 = "libero_10_no_noops", "bridge_dataset", "fractal20220817_data"


def published(folder, name, episodes=1):
    features, records = {}, []
    for number in range(episodes):
        records.append({})
        for key, own in episode(name, number).items():
            features[key] = rlds.image(*own.shape[1:]) if own.ndim == 4 else rlds.tensor("float32", *own.shape[1:])
            records[-1][f"steps/{key}"] = list(map(rlds.png, own)) if own.ndim == 4 else own
    for shard in rlds.write(folder / name, features, {"train": records}):
        shard.rename(shard.with_name(shard.name.replace("toy", name)))
    rlds.edit_json(folder / name / "dataset_info.json", lambda info: info.update(name=name))
    return dr.open(folder / name)


def actions(samples):
    return everything(samples)["action"].reshape(len(samples), -1)


def served(data, loader="openvla", **options):
    return actions(getattr(dr.presets, loader)(data, [], normalize=None, **ONE_STEP[loader], **options))


def original(name, loader="openvla"):
    return ORIGINALS[name].get(loader, ORIGINALS[name].get("both"))


@pytest.mark.parametrize("name", [name for name in LAYOUTS if name != "gnm_dataset"])
def test_each_preset_serves_the_action_of_its_original(tmp_path, name):
    data = published(tmp_path, name)
    stored = np.concatenate([episode(name)[key].reshape(STEPS, -1) for key in data.roles.action], axis=1)
    for loader in ONE_STEP:
        np.testing.assert_allclose(served(data, loader), original(name, loader) or stored, atol=2e-5)
    np.testing.assert_array_equal(served(data, rewrite=False), stored)


def test_a_rewrite_that_cannot_be_copied_is_refused(tmp_path):
    data = published(tmp_path, "gnm_dataset")
    with pytest.raises(ValueError, match=r"from the position and the yaw.*cannot do.*rewrite=False"):
        served(data, "octo")
    for as_stored in (served(data, "octo", rewrite=False), served(data, "openvla")):
        np.testing.assert_array_equal(as_stored, episode("gnm_dataset")["action"])


@pytest.mark.parametrize("output", ["pack", "older pack", "rlds"])
def test_an_output_of_a_merge_of_different_datasets_is_refused_as_the_merge_is(tmp_path, output):
    parts = [published(tmp_path, name).edit(tasks={"": "wipe"}) for name in (RT_1, "kuka")]
    merged, out = dr.merge([part.describe(fps=5) for part in parts]), tmp_path / "out"
    dr.convert(merged, out, output) if output == "rlds" else dr.pack(merged, out)
    if output == "older pack":
        rlds.edit_json(out / MANIFEST, lambda manifest: manifest["meaning"].update(origins=[]))
    with pytest.raises(ValueError, match="seems to hold" if output == "older pack" else "a merge of different ones"):
        served(dr.open(out))
    np.testing.assert_array_equal(served(dr.open(out), rewrite=False), served(merged, rewrite=False))


def test_every_rewrite_of_the_table_is_among_these():
    for entry in entries_of("rlds"):
        assert "rewrite" not in entry or LAYOUTS.keys() & entry["match"].get("name", ["droid"])


def test_observations_keep_to_their_actions_and_other_presets_to_the_stored_ones(tmp_path):
    data, stored = published(tmp_path, BRIDGE), episode(BRIDGE)
    batch = everything(dr.presets.openvla(data, normalize=None))
    np.testing.assert_array_equal(batch["state"][:, 0], stored["observation/state"][1:-1])
    np.testing.assert_array_equal(actions(dr.presets.openpi(data, action_horizon=1, normalize=None)), stored["action"])
    np.testing.assert_array_equal(served(data, action="observation/state"), stored["observation/state"])


def test_the_gripper_is_neither_normalized_nor_zeroed(tmp_path):
    data = published(tmp_path, LIBERO)
    chunks = everything(dr.presets.openvla(data, future_action_window_size=1))["action"]
    assert chunks[:, 0, 6].tolist() == [step[6] for step in original(LIBERO)]
    assert chunks[-1, 1].tolist() == [0, 0, 0, 0, 0, 0, 0.5]
    both_arms = actions(dr.presets.octo(published(tmp_path, "aloha_mobile_dataset"), [], **ONE_STEP["octo"]))
    as_stored = np.isclose(both_arms, original("aloha_mobile_dataset", "octo")).all(axis=0)
    assert np.flatnonzero(as_stored).tolist() == [6, 13]


def test_other_data_a_saved_recipe_and_a_pickle_get_the_rewrite_once(tmp_path):
    data = published(tmp_path, BRIDGE, episodes=2)
    samples = dr.presets.openvla(data[:1])
    samples.recipe.save(tmp_path / "recipe.json")
    loaded = dr.Samples(data[:1], dr.Recipe.load(tmp_path / "recipe.json"))
    for again in (samples.on(data[:1]), loaded, pickle.loads(pickle.dumps(samples))):
        assert_same_batch(everything(again), everything(samples))
    live = samples.recipe.live().observe({key: values[1] for key, values in episode(BRIDGE).items() if key != "action"})
    np.testing.assert_array_equal(live["state"], samples[0]["state"])
    of_stored = dr.presets.openvla(data, normalize=None, rewrite=False).recipe
    np.testing.assert_array_equal(actions(dr.Samples(data[:1], of_stored)), episode(BRIDGE)["action"])


@pytest.mark.parametrize("name", [BRIDGE, RT_1, "droid"])
@pytest.mark.parametrize("output", ["pack", "lerobot-v3.0", "rlds"])
def test_a_pack_or_conversion_is_rewritten_too(tmp_path, name, output):
    data, out = published(tmp_path, name).edit(tasks={"": "wipe"}), tmp_path / "copy"
    if output == "pack":
        dr.pack(data, out)
    else:
        dr.convert(data.edit(drop_fields=data.roles.cameras) if data.roles.cameras else data, out, output)
    np.testing.assert_allclose(served(dr.open(out)), original(name), atol=2e-5)


def test_a_mix_of_rewritten_actions_shares_their_columns(tmp_path):
    members = [dr.presets.openvla(published(tmp_path, name), [], normalize=None) for name in (BRIDGE, LIBERO, RT_1)]
    mix = dr.Mix(members)
    known = [step for name in (BRIDGE, LIBERO, RT_1) for step in original(name)]
    assert all(step in known for step in actions(mix).tolist())


def test_a_rewritten_action_is_known_to_hold_a_hands_deltas(tmp_path):
    data = published(tmp_path, BRIDGE)
    joints = dr.presets.octo(published(tmp_path, "berkeley_mvp_converted_externally_to_rlds"), [])
    assert dr.Mix([dr.presets.octo(data, []), joints]).recipes[0].shapes["action"][-1] == 7 + 6 + 1
    with pytest.raises(ValueError, match="holds deltas, and one in 2 steps"):
        dr.Samples(data, {"action": dr.Window("@octo_action", range(2), stride=2)})
    with pytest.raises(ValueError, match="are deltas already"):
        dr.presets.octo(data, normalize=None, transforms=[dr.Relative("action", "state", range(6))])


@pytest.mark.parametrize("folder", [BRIDGE, "kitchen"])
def test_a_pack_without_a_meaning_does_not_miss_its_rewrite_in_silence(tmp_path, folder):
    published(tmp_path, BRIDGE).path.rename(tmp_path / folder)
    dr.pack(dr.open(tmp_path / folder), tmp_path / "pack")
    rlds.edit_json(tmp_path / "pack" / MANIFEST, lambda manifest: manifest.pop("meaning"))
    data = dr.open(tmp_path / "pack")
    if folder == BRIDGE:
        with pytest.raises(ValueError, match=r"seems to hold BridgeData V2.*Pack the dataset again.*rewrite=False"):
            served(data)
    as_stored = served(data, rewrite=False if folder == BRIDGE else None)
    np.testing.assert_array_equal(as_stored, episode(BRIDGE)["action"])


def flip(batch):
    batch["action"][..., 6] = 1 - batch["action"][..., 6].clip(0, 1)
    return batch


@pytest.mark.parametrize("own", [dr.Gripper("action", "binarize"), dr.Rescale("action", (-1, 1), (1, 0), 6), flip])
def test_a_rewrite_by_hand_is_not_done_twice_in_silence(tmp_path, own):
    data = published(tmp_path, LIBERO)
    options = {"future_action_window_size": 0, "normalize": None, "transforms": [own]}
    with pytest.raises(ValueError, match=r"changes the action too.*rewrite=False"):
        dr.presets.openvla_oft(data, [], "action", **options)
    by_hand = dr.Samples(data, {"action": dr.Window("action", [0])}, [own])
    np.testing.assert_array_equal(actions(dr.presets.openvla_oft(data, rewrite=False, **options)), actions(by_hand))
    assert len(dr.presets.openvla_oft(data, rewrite=True, **options)) == STEPS


def test_transforms_that_leave_the_action_alone_are_welcome(tmp_path):
    transforms = [dr.ToFloat("observation/image"), lambda batch: {**batch, "state": -batch["state"]}]
    np.testing.assert_array_equal(
        actions(dr.presets.openvla(data := published(tmp_path, LIBERO), normalize=None, transforms=transforms)),
        served(data),
    )


def test_statistics_of_the_stored_action_serve_only_if_they_still_hold(tmp_path):
    libero, droid = published(tmp_path, LIBERO), published(tmp_path, "droid")
    np.testing.assert_array_equal(
        actions(dr.presets.openvla(libero, stats=dr.stats(libero))), actions(dr.presets.openvla(libero))
    )
    with pytest.raises(ValueError, match="stats are those of the stored action"):
        dr.presets.openvla(droid, stats=dr.stats(droid))


def test_what_cannot_be_rewritten_is_refused_with_the_way_out(tmp_path):
    data = published(tmp_path, RT_1)
    others = published(tmp_path, "roboturk")
    for unfit in (
        data.edit(drop_fields="action/gripper_closedness_action"),
        data.describe(action=["action/rotation_delta", "action/world_vector", "action/gripper_closedness_action"]),
        published(tmp_path, "droid").edit(drop_fields="action_dict/cartesian_velocity"),
        dr.merge([data, published(tmp_path, "kuka").describe(fps=3)]),
    ):
        with pytest.raises(ValueError, match="rewrite=False"):
            served(unfit)
        assert len(served(unfit, rewrite=False))
    with pytest.raises(ValueError, match="not known to be one"):
        dr.presets.octo(published(tmp_path, LIBERO), rewrite=True)
    assert len(served(others.describe(action=others.roles.action))) == STEPS


@pytest.mark.parametrize("name", [LIBERO, BRIDGE, RT_1])
def test_openvla_s_formula_with_the_written_file_gives_the_rewritten_action(tmp_path, name):
    data, file = published(tmp_path, name), tmp_path / "dataset_statistics.json"
    assert run("stats", data.path, "--out", file, "--layout", "openvla")[0] == 0
    written = {name: np.array(values) for name, values in json.loads(file.read_text())["action"].items()}
    trained, low, high = actions(dr.presets.openvla(data, [])), written["q01"], written["q99"]
    commands = np.where(written["mask"], (trained + 1) / 2 * (high - low) + low, trained)
    np.testing.assert_allclose(
        commands, np.where(written["mask"], np.clip(original(name), low, high), original(name)), atol=1e-5
    )
    assert written["mask"].tolist() == [True] * 6 + [False]
    np.testing.assert_allclose(actions(dr.presets.openvla(data, [], stats=dr.load_stats(file))), trained, atol=1e-6)


def test_the_tools_that_take_a_recipe_show_the_rewritten_action(tmp_path):
    data, file = published(tmp_path, BRIDGE, episodes=2), tmp_path / "recipe.json"
    recipe = dr.presets.openvla(data, normalize=None).recipe
    recipe.save(file)
    shown = run("sample", data.path, "--recipe", file, "--episode", data[0].id, "--step", -1, "--json").json
    assert shown["keys"]["action"]["values"] == original(BRIDGE)[-1:]
    assert run("bench", data.path, "--recipe", file, "--seconds", 0.05).status == 0
    for step, kept in ((0, 0), (2, 1), (STEPS - 1, -1)):
        entry = next(
            one for one in describe_sample(view_of(data[:1]), recipe, step)[0]["entries"] if one["key"] == "action"
        )
        assert entry["values"] == f"{min(original(BRIDGE)[kept]):g} to {max(original(BRIDGE)[kept]):g}"
