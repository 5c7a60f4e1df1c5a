"""What the stand-in hands to GR00T's processor. The keys, layouts and values are those that GR00T was run on."""

import json
import pickle
from types import SimpleNamespace as Namespace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import demoreel as dr
from builders import episodes, hdf5
from builders.modules import install
from demoreel.trainers.groot import DatasetFactory

JOINTS = ["pan", "lift", "elbow", "flex", "roll", "yaw", "gripper"]


@pytest.fixture(autouse=True)
def groot(monkeypatch):
    class Planner:
        """Makes a shard of each episode, backwards."""

        def __init__(self, dataset_path, embodiment_tag, modality_configs):
            loader, horizon = single.LeRobotEpisodeLoader(), len(modality_configs["action"].delta_indices)
            steps = [np.arange(length - horizon + 1)[::-1] for length in loader.episode_lengths]
            self.sharded_episodes = [[pair] for pair in enumerate(steps)]

    def build(config, processor):
        datasets = []
        for path in config.data.datasets[0].dataset_paths:
            factory.generate_stats(path)
            configs = config.data.modality_configs["new"]
            datasets.append(
                factory.ShardedSingleStepDataset(dataset_path=path, embodiment_tag="new", modality_configs=configs)
            )
            datasets[-1].set_processor(processor)
        return Namespace(datasets=datasets), None

    class Factory:
        def __init__(self, config):
            self.config = config

        def build(self, processor):
            return build(self.config, processor)

    single = install(
        monkeypatch,
        "gr00t.data.dataset.sharded_single_step_dataset",
        ShardedSingleStepDataset=Planner,
        LeRobotEpisodeLoader=None,
    )
    writing = dict.fromkeys(["generate_stats", "generate_rel_stats"], lambda _: pytest.fail("It wrote to the dataset"))
    factory = install(
        monkeypatch, "gr00t.data.dataset.factory", DatasetFactory=Factory, ShardedSingleStepDataset=Planner, **writing
    )
    kinds = Namespace(EPISODE_STEP=Namespace(value="episode_step"))
    install(monkeypatch, "gr00t.data.types", VLAStepData=Namespace, MessageType=kinds)
    return factory


def how(rep="absolute", kind="non_eef", form="default"):
    return Namespace(rep=Namespace(value=rep), type=Namespace(value=kind), format=Namespace(value=form), state_key=None)


def content(messages):
    (message,) = messages
    assert message["type"] == "episode_step"
    return message["content"]


def shards(data, groups=("arm", "gripper"), actions=None, cameras=("front",), **options):
    def modality(keys, indices=(0,), **more):
        return Namespace(modality_keys=list(keys), delta_indices=list(indices), **more)

    configs = {
        "video": modality(cameras, [-2, 0]),
        "state": modality(groups),
        "action": modality(groups, range(3), action_configs=actions),
        "language": modality(["annotation.human.task_description"]),
    }
    spec = Namespace(dataset_paths=["mine"], embodiment_tag="new")
    config = Namespace(data=Namespace(datasets=[spec], modality_configs={"new": configs}))
    return DatasetFactory(config, datasets={"mine": data}, **options).build(content)[0].datasets[0]


@pytest.fixture
def arm(tmp_path):
    return episodes.arm(tmp_path, fps=10).edit(tasks={"": "lift"}).describe(names={"action": JOINTS, "state": JOINTS})


def test_a_shard_has_raw_steps_with_whole_chunks_in_the_planned_order(arm):
    dataset = pickle.loads(pickle.dumps(shards(arm)))
    assert [dataset.get_shard_length(at) for at in range(len(dataset))] == [7, 4, 10]

    for step, found in zip([3, 2, 1, 0], dataset.get_shard(1), strict=True):
        state, action = arm[1]["state"][step : step + 1], arm[1]["action"][step : step + 3]
        episodes.assert_same_batch(found.states, {"arm": state[:, :6], "gripper": state[:, 6:]})
        episodes.assert_same_batch(found.actions, {"arm": action[:, :6], "gripper": action[:, 6:]})
        assert isinstance(found.images["front"], list)
        np.testing.assert_array_equal(found.images["front"], arm[1]["image"][[max(0, step - 2), step]], strict=True)
        assert (found.text, found.embodiment) == ("lift", "new")


@pytest.mark.parametrize("is_pose", [False, True])
def test_each_slot_of_a_relative_action_has_its_own_statistics(arm, is_pose):
    relative = how("relative", "eef", "xyz+rotvec") if is_pose else how("relative")
    found = shards(arm, actions=[relative, how()]).get_dataset_statistics()

    chunks = []
    for episode, step in [(one, at) for one in arm for at in range(len(one) - 2)]:
        state, action = episode["state"][step][:6], episode["action"][step : step + 3][:, :6]
        back = Rotation.from_rotvec(state[3:]).inv()
        pose = [back.apply(action[:, :3] - state[:3]), (back * Rotation.from_rotvec(action[:, 3:])).as_rotvec()]
        chunks.append(np.hstack(pose) if is_pose else action - state)
    grips = np.concatenate([episode["state"][:] for episode in arm])[:, 6:]
    assert {key: list(groups) for key, groups in json.loads(json.dumps(found)).items()} == {
        "state": ["arm", "gripper"],
        "action": ["arm", "gripper"],
        "relative_action": ["arm"],
    }
    for own, rows in ((found["relative_action"]["arm"], np.array(chunks)), (found["state"]["gripper"], grips)):
        expected = [rows.mean(0), rows.std(0), rows.min(0), rows.max(0), *np.quantile(rows, [0.01, 0.99], axis=0)]
        np.testing.assert_allclose(
            [own[key] for key in ("mean", "std", "min", "max", "q01", "q99")], expected, atol=1e-5
        )


def test_groups_that_the_data_does_not_locate_must_be_given(arm):
    with pytest.raises(dr.DataError, match=r"state.left.* does not say where"):
        shards(arm, ["left", "right"])
    places = {"left": range(3), "right": range(3, 7)}
    fields = {f"{role}.{name}": dims for role in ("state", "action") for name, dims in places.items()}
    step = shards(arm, list(places), fields=fields).get_shard(0)[-1]
    np.testing.assert_array_equal(step.actions["right"], arm[0]["action"][:3][:, 3:])
    with pytest.raises(ValueError, match="among 7 dimensions"):
        shards(arm, list(places), fields={**fields, "state.right": range(3, 8)})
    with pytest.raises(ValueError, match=r"fields has 'state.middle'"):
        shards(arm, list(places), fields={**fields, "state.middle": range(1)})


def test_modality_json_locates_groups_and_cameras(tmp_path):
    frames = {key: np.full((4, 16, 16, 3), level, np.uint8) for key, level in (("cam_a", 50), ("cam_b", 200))}
    data = episodes.dataset(tmp_path, [{"action": np.eye(4), "state": -np.eye(4), **frames}], fps=10)
    dr.convert(data.edit(tasks={"": "lift"}), out := tmp_path / "out", to="lerobot-v2.1")
    groups = {"left": {"start": 2, "end": 4}, "right": {"start": 0, "end": 2}}
    video = {"front": {"original_key": "observation.images.cam_b"}}
    annotation = {"human.task_description": {"original_key": "task_index"}}
    declared = {"state": groups, "action": groups, "video": video, "annotation": annotation}
    (out / "meta/modality.json").write_text(json.dumps(declared))

    step = shards(out, list(groups)).get_shard(0)[-1]
    assert (step.actions["left"].tolist(), step.states["right"].tolist()) == ([[0, 0], [0, 0], [1, 0]], [[-1, 0]])
    assert (step.images["front"][0].mean(), step.text) == (pytest.approx(200, abs=3), "lift")


def test_a_validation_split_is_in_neither_the_shards_nor_the_statistics(tmp_path):
    data = dr.open(hdf5.robomimic(tmp_path / "a.hdf5", (4, 6, 5), {"train": [0, 2], "valid": [1]}))
    dataset = shards(data.edit(tasks=lambda _: "lift"), ["all"])

    assert [dataset.get_shard_length(at) for at in range(len(dataset))] == [2, 3]
    actions = np.concatenate([data[at]["actions"][:] for at in (0, 2)])
    np.testing.assert_allclose(dataset.get_dataset_statistics()["action"]["all"]["mean"], actions.mean(0), atol=1e-6)


def test_another_interface_is_refused(arm, groot, monkeypatch):
    monkeypatch.delattr(groot, "generate_rel_stats")
    with pytest.raises(ImportError, match=r"run with GR00T .*N1.7.* has no generate_rel_stats"):
        shards(arm)


def test_the_preset_scales_each_slot_of_a_relative_action_by_its_own_bounds(arm):
    options = {"action_indices": range(3), "allow_padding": False, "normalize": "quantile", "video_indices": [-2, 0]}
    samples = dr.presets.groot(arm, relative=[dr.Relative("action", "state")], **options)
    actions = episodes.everything(samples)["action"]

    assert [samples.recipe.shapes[key] for key in ("image", "state", "action")] == [(2, 12, 16, 3), (1, 7), (3, 7)]
    np.testing.assert_allclose([actions.min(0), -actions.max(0)], -1, atol=1e-5)
