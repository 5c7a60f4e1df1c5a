"""What the stand-ins give Diffusion Policy and robomimic, without either. The values were checked against their own."""

import json
import pickle
import re
import sys
import textwrap
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

import demoreel as dr
from builders import hdf5, remote
from builders.command_line import run
from demoreel.trainers import diffusion_policy
from demoreel.trainers.robomimic import SequenceDataset

torch = pytest.importorskip("torch")
remote_servers, web = remote.remote_servers, remote.web
LENGTHS = (4, 6, 5)
SHAPES = {
    "obs": {"agentview_image": {"shape": [3, 6, 8], "type": "rgb"}, "state": {"shape": [3]}},
    "action": {"shape": [7]},
}
WINDOW = {"horizon": 4, "pad_before": 1, "pad_after": 2}


def install(monkeypatch, name, **members):
    vars(module := ModuleType(name)).update(members)
    monkeypatch.setitem(sys.modules, name, module)


def first_batch(dataset, size=3, **options):
    return next(iter(torch.utils.data.DataLoader(dataset, size, **options)))


def rows(width, number, steps):
    return hdf5.vectors(LENGTHS[number], width, number)[steps]


@pytest.fixture
def path(tmp_path):
    return hdf5.robomimic(tmp_path / "lift.hdf5", LENGTHS)


@pytest.fixture
def with_splits(tmp_path):
    return hdf5.robomimic(tmp_path / "split.hdf5", LENGTHS, {"train": [0, 2], "valid": [1]})


class Normalizer(dict):
    """Keeps what each key was fitted to."""

    def fit(self, values):
        self.update(values)


@pytest.fixture
def trainer(monkeypatch):
    """An imitation of Diffusion Policy, which validates on the last episode and names each normalizer's kind."""
    bases = {name: type(name, (), {"get_normalizer": None}) for name in ("BaseImageDataset", "BaseLowdimDataset")}
    install(monkeypatch, "diffusion_policy.dataset.base_dataset", **bases)
    install(
        monkeypatch,
        "diffusion_policy.common.sampler",
        get_val_mask=lambda count, ratio, seed: np.arange(count) >= count - bool(ratio),
        downsample_mask=lambda mask, most, seed: mask & (mask.cumsum() <= (most or len(mask))),
    )
    install(
        monkeypatch,
        "diffusion_policy.model.common.normalizer",
        LinearNormalizer=Normalizer,
        SingleFieldLinearNormalizer=SimpleNamespace(create_manual=lambda scale, offset, _: (scale, offset)),
    )
    kinds = ("get_identity", "get_range", "robomimic_abs_action_only", "robomimic_abs_action_only_dual_arm")
    install(
        monkeypatch,
        "diffusion_policy.common.normalize_util",
        array_to_stats=lambda values: {"min": values.min(0), "max": values.max(0)},
        get_image_range_normalizer=lambda: "colours",
        **{f"{kind}_normalizer_from_stat": lambda _, kind=kind: kind for kind in kinds},
    )
    yield SimpleNamespace(**bases)
    diffusion_policy._with_trainers_base.cache_clear()


def test_an_image_batch_is_nested_and_not_normalized(trainer, path):
    dataset = diffusion_policy.RobomimicReplayImageDataset(SHAPES, str(path), n_obs_steps=2, val_ratio=0.1, **WINDOW)
    batch = first_batch(pickle.loads(pickle.dumps(dataset)))

    assert isinstance(dataset, trainer.BaseImageDataset)
    assert (len(dataset), len(dataset.get_validation_dataset())) == (10, 5)
    assert (list(batch), sorted(batch["obs"])) == (["obs", "action"], ["agentview_image", "state"])
    frames = hdf5.frames(4)[[[0, 0], [0, 1], [1, 2]]].transpose(0, 1, 4, 2, 3).astype(np.float32) / 255
    np.testing.assert_array_equal(batch["obs"]["agentview_image"].numpy(), frames, strict=True)
    np.testing.assert_array_equal(batch["obs"]["state"][2].numpy(), rows(3, 0, [1, 2]), strict=True)
    np.testing.assert_array_equal(dataset[3]["action"].numpy(), rows(7, 0, [2, 3, 3, 3]), strict=True)
    assert dataset.get_normalizer() == {"action": "get_identity", "state": "get_range", "agentview_image": "colours"}


@pytest.mark.parametrize(("arms", "kind"), [(1, ""), (2, "_dual_arm")])
def test_absolute_actions_get_the_first_two_rows_of_their_matrix(trainer, tmp_path, arms, kind):
    pose = np.tile([1, 2, 3, 0, 0, np.pi / 2, -1], (2, arms))
    arrays = {"data/demo_0/actions": pose, "data/demo_0/obs/a": [[1.0], [-4.0]], "data/demo_0/obs/b": [[2.0], [0.0]]}
    file = hdf5.write(tmp_path / "abs.hdf5", arrays)
    dataset = diffusion_policy.RobomimicReplayLowdimDataset(file, obs_keys=["b", "a"], abs_action=True)

    assert isinstance(dataset, trainer.BaseLowdimDataset)
    assert dataset[0]["obs"].tolist() == [[2, 1]]
    np.testing.assert_allclose(dataset[0]["action"].numpy(), [[1, 2, 3, 0, -1, 0, 1, 0, 0, -1] * arms], atol=1e-6)
    assert dataset.get_all_actions().shape == (2, 10 * arms)
    assert dataset.get_normalizer()["action"] == f"robomimic_abs_action_only{kind}"
    assert np.array(dataset.get_normalizer()["obs"]).tolist() == [[0.25, 0.25], [0, 0]]


def test_push_t_shows_only_the_pusher_and_is_fitted_to_every_episode(trainer, tmp_path):
    own = {"action": hdf5.vectors(5, 2), "state": hdf5.vectors(5, 5), "img": hdf5.frames(5)}
    own["keypoint"] = hdf5.vectors(5, 18).reshape(5, 9, 2)
    file = hdf5.write(tmp_path / "t.hdf5", {f"data/demo_{n}/{key}": own[key] for n in range(3) for key in own})
    image, lowdim = (
        kind(file, val_ratio=0.1, max_train_episodes=1)
        for kind in (diffusion_policy.PushTImageDataset, diffusion_policy.PushTLowdimDataset)
    )

    assert {key: value.shape for key, value in image[1]["obs"].items()} == {"agent_pos": (1, 2), "image": (1, 3, 6, 8)}
    assert lowdim[1]["obs"].tolist() == [[*own["keypoint"][1].ravel(), *own["state"][1, :2]]]
    assert (len(lowdim), len(lowdim.get_validation_dataset())) == (5, 10)
    assert (image.get_normalizer()["agent_pos"].shape, lowdim.get_normalizer()["obs"].shape) == ((15, 2), (15, 20))


@pytest.mark.parametrize(("source", "trained"), [("path", [0, 1]), ("with_splits", [0, 2])])
def test_a_task_of_ones_own_keeps_validation_out_of_the_normalizer(trainer, request, source, trained):
    dataset = diffusion_policy.LowdimDataset(request.getfixturevalue(source), val_ratio=0.1)
    actions = np.concatenate([rows(7, number, ...) for number in trained])

    assert (len(dataset), len(dataset.get_validation_dataset())) == (len(actions), 15 - len(actions))
    np.testing.assert_array_equal(dataset.get_normalizer()["action"], actions)


def test_the_trainers_own_classes_keep_a_validation_split_out_of_the_normalizer(trainer, tmp_path):
    own = {"action": hdf5.vectors(5, 2), "state": hdf5.vectors(5, 5), "img": hdf5.frames(5)}
    arrays = {f"data/demo_{n}/{key}": own[key] for n in range(3) for key in own}
    arrays |= {"data/demo_2/action": own["action"] + 1000, "mask/valid": np.array([b"demo_2"])}
    dataset = diffusion_policy.PushTImageDataset(hdf5.write(tmp_path / "t.hdf5", arrays))

    assert (len(dataset), len(dataset.get_validation_dataset())) == (10, 5)
    np.testing.assert_array_equal(dataset.get_normalizer()["action"], np.tile(own["action"], (2, 1)))


def test_an_epoch_holds_every_step_of_a_dataset_with_a_small_weight(trainer, path):
    data = dr.open(path)
    dataset = diffusion_policy.LowdimDataset([{"path": data[:2], "weight": 1}, {"path": data[2:], "weight": 4}])
    actions = first_batch(dataset, len(dataset))["action"][:, 0].numpy()

    assert len(dataset) == 5 * sum(LENGTHS[:2])
    assert len(np.unique(actions, axis=0)) == sum(LENGTHS)


def test_a_mix_has_its_weights_one_size_and_one_order_of_joints(trainer, path):
    names = list("abcdefg")
    mix = [
        {"path": path, "weight": 2, "describe": {"names": {"actions": names}}},
        {"path": dr.open(path)[:1], "weight": 0, "describe": {"names": {"actions": names[::-1]}}},
    ]
    shapes = {**SHAPES, "obs": {"image": {"shape": [3, 3, 4], "type": "rgb"}}}
    dataset = diffusion_policy.ImageDataset(shapes, mix, horizon=2, n_obs_steps=1, n_latency_steps=1)
    batch = first_batch(dataset)

    assert (len(dataset), batch["obs"]["image"].shape, batch["action"].shape) == (9, (3, 1, 3, 3, 4), (3, 2, 7))
    assert len(dataset.get_validation_dataset()) == 0
    np.testing.assert_array_equal(dataset.get_all_actions()[15:].numpy(), rows(7, 0, ...)[:, ::-1])


def test_what_diffusion_policy_could_not_learn_from_is_refused(trainer, path, tmp_path):
    kinds = [{"path": path, "describe": {"dimensions": {"actions": f"7 {motion}"}}} for motion in ("delta", "position")]
    with pytest.raises(dr.DataError, match="could not tell them apart"):
        diffusion_policy.LowdimDataset(kinds)
    with pytest.raises(dr.DataError, match="are deltas, and abs_action is for poses"):
        diffusion_policy.RobomimicReplayLowdimDataset(kinds[0], obs_keys=["state"], abs_action=True)
    with pytest.raises(dr.DataError, match=r"'action' is low_dim \[2\], but in .* it is low_dim \[7\]"):
        diffusion_policy.ImageDataset({**SHAPES, "action": {"shape": [2]}}, path)
    with pytest.raises(dr.DataError, match=r"has no observation 'object'. Its fields are"):
        diffusion_policy.LowdimDataset(path, obs_keys=["object"])
    with pytest.raises(ValueError, match="not path, wieght"):
        diffusion_policy.LowdimDataset({"path": path, "wieght": 1})
    dr.convert(dr.open(path), tmp_path / "rlds", to="rlds")
    with pytest.raises(dr.DataError, match=r"leaves them unscaled.*Use LowdimDataset"):
        diffusion_policy.RobomimicReplayLowdimDataset(tmp_path / "rlds", obs_keys=["state"]).get_normalizer()


def test_another_interface_of_diffusion_policy_is_refused(trainer, path, monkeypatch):
    install(monkeypatch, "diffusion_policy.common.sampler")
    with pytest.raises(ImportError, match=r"run with Diffusion Policy 5ba07ac.*has no get_val_mask"):
        diffusion_policy.LowdimDataset(path)


@pytest.fixture
def transitions(tmp_path):
    arrays = hdf5.demos(LENGTHS)
    for number, steps in enumerate(LENGTHS):
        arrays[f"data/demo_{number}/next_obs/state"] = rows(3, number, ...) + 1
        arrays[f"data/demo_{number}/rewards"] = np.arange(steps, dtype=np.float64)
    return hdf5.write(tmp_path / "transitions.hdf5", arrays)


def test_a_sequence_has_robomimics_keys(transitions):
    keys = {"obs_keys": ["state"], "dataset_keys": ["actions", "rewards", "dones"]}
    dataset = SequenceDataset(transitions, **keys, frame_stack=2, seq_length=3, get_pad_mask=True, goal_mode="last")
    item, steps = pickle.loads(pickle.dumps(dataset))[4], [0, 0, 1, 2]

    assert sorted(item) == ["actions", "goal_obs", "index", "next_obs", "obs", "pad_mask", "rewards"]
    assert (len(dataset), item["index"], dataset.get_dataset_sampler()) == (15, 4, None)
    np.testing.assert_array_equal(item["actions"], rows(7, 1, steps), strict=True)
    np.testing.assert_array_equal(item["rewards"], np.float32(steps), strict=True)
    np.testing.assert_array_equal(item["next_obs"]["state"], rows(3, 1, steps) + 1)
    np.testing.assert_array_equal(item["goal_obs"]["state"], rows(3, 1, -1) + 1)
    assert item["obs"]["pad_mask"].tolist() == [[False], [True], [True], [True]]


def test_a_batch_is_read_once_and_may_be_collated_in_any_way(path, monkeypatch):
    dataset = SequenceDataset(path, ["image"], seq_length=2, load_next_obs=False)
    expected = torch.utils.data.default_collate([dataset[index] for index in range(3)])
    assert (expected["obs"]["image"].shape, expected["obs"]["image"].dtype) == ((3, 2, 6, 8, 3), torch.uint8)

    backwards = first_batch(dataset, collate_fn=lambda items: torch.utils.data.default_collate(items[::-1]))
    torch.testing.assert_close(backwards["actions"], expected["actions"].flip(0))
    monkeypatch.setattr(torch, "stack", None)
    torch.testing.assert_close(first_batch(dataset), expected)


def test_a_subclasss_items_are_not_skipped(path):
    class Own(SequenceDataset):
        def __getitem__(self, index):
            return super().__getitem__(index)["index"] + 10

    assert first_batch(Own(path, ["state"], load_next_obs=False)).tolist() == [10, 11, 12]


def test_several_datasets_share_their_scale_and_are_drawn_by_weight(path, monkeypatch):
    def by_range(found, config):
        return {key: {"offset": own["min"], "scale": own["max"] - own["min"]} for key, own in found.items()}

    members = {
        "action_stats_to_normalization_stats": by_range,
        "CustomWeightedRandomSampler": lambda *given, **_: given,
    }
    install(monkeypatch, "robomimic.utils.dataset", **members)
    dataset = SequenceDataset(
        [{"path": path, "demo_limit": 1, "weight": 2}, dr.open(path)[2:]],
        ["state"],
        action_config={"actions": {"normalization": "min_max"}},
        load_next_obs=False,
        normalize_weights_by_ds_size=True,
    )
    stored, order = np.concatenate([rows(7, 0, ...), rows(7, 2, ...)]), [8, 0, 4, 3]

    assert dataset.get_dataset_sampler()[0].tolist() == [0.5] * 4 + [0.2] * 5
    expected = (stored - stored.min(0)) / np.ptp(stored, axis=0)
    np.testing.assert_allclose(first_batch(dataset, 4, sampler=order)["actions"][:, 0].numpy(), expected[order], 1e-6)


def test_only_hdf5_is_read_whole_without_a_filter_key(with_splits, tmp_path):
    def count(source, **options):
        return len(SequenceDataset(source, ["state"], load_next_obs=False, **options))

    with pytest.warns(dr.DataWarning, match="span the splits"):
        assert count(with_splits) == 15
    assert count(with_splits, filter_by_attribute="valid") == 6
    dr.convert(dr.open(with_splits), tmp_path / "rlds", to="rlds")
    assert count(tmp_path / "rlds") == 9


def test_next_observations_are_not_invented(path):
    with pytest.raises(dr.DataError, match=r"has no next_obs/state.*turn off hdf5_load_next_obs"):
        SequenceDataset(path, ["state"])


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Run the command on an imitation of robomimic's script, which prints what it was given."""
    sources = {
        "utils/file_utils": """
            def get_env_metadata_from_dataset(dataset_path): ...
            def get_shape_metadata_from_dataset(dataset_config, all_obs_keys): ...""",
        "utils/train_utils": """
            def get_exp_dir(config): print("made folders")
            def load_data_for_training(config, obs_keys): ...
            def run_epoch(): ...""",
        "utils/obs_utils": """
            OBS_KEYS_TO_MODALITIES = {"state": "low_dim"}
            def get_processed_shape(kind, shape): return list(shape)
            def has_modality(kind, keys): return False""",
        "utils/env_utils": "",
        "scripts/train": """
            import contextlib, json, sys, types
            from robomimic.utils import file_utils, train_utils
            config = types.SimpleNamespace(**json.loads(sys.argv[2]), all_obs_keys=["state"])
            config.values_unlocked = contextlib.nullcontext
            try:
                train_utils.get_exp_dir(config)
                print(config.train["data"], file=sys.stderr)
                name = file_utils.get_env_metadata_from_dataset(config.train["data"])["env_name"]
                shapes = file_utils.get_shape_metadata_from_dataset(dataset_config={}, all_obs_keys=["state"])
                sizes = list(map(len, train_utils.load_data_for_training(config, obs_keys=["state"])))
                print(name, shapes["ac_dim"], shapes["all_shapes"], sizes)
            except Exception as error:
                print("run failed", repr(error))""",
    }
    for name, text in {**sources, "__init__": ""}.items():
        (file := tmp_path / f"site/robomimic/{name}.py").parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(text))
    monkeypatch.syspath_prepend(tmp_path / "site")

    def call(data, *flags, algorithm="bc", rollouts=False, split="train"):
        keys = {"hdf5_filter_key": split, "hdf5_validation_filter_key": "valid", "hdf5_load_next_obs": False}
        experiment = {"validate": True, "rollout": {"enabled": rollouts}}
        config = {"algo_name": algorithm, "train": {"data": str(data), **keys}, "experiment": experiment}
        return run("train", "robomimic", "--config", json.dumps(config), *flags)

    def take_out():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "robomimic"}

    installed = take_out()
    yield call
    take_out()
    sys.modules.update(installed)


def test_the_command_answers_the_scripts_questions(train, with_splits):
    result = train(with_splits)

    assert (result.status, result.out) == (0, "made folders\nLift 7 {'state': [3]} [9, 6]\n")


def test_the_configuration_that_robomimic_saves_has_no_password(train, with_splits, web):
    address = web.put(with_splits)
    result = train(address.replace("://", "://me:hunter2@"))

    assert (result.status, result.out) == (0, "made folders\nLift 7 {'state': [3]} [9, 6]\n")
    assert with_splits.name in result.err
    assert "hunter2" not in result.err


@pytest.mark.filterwarnings("ignore:These samples span")
@pytest.mark.parametrize(
    ("flags", "options", "message"),
    [
        ([], {"split": None}, "demo_1 of .* would be both trained and validated on"),
        ([], {"split": "tarin"}, "has no split 'tarin'"),
        ([], {"rollouts": True}, "names no simulator"),
        ([], {"algorithm": "iql"}, "iql learns from rewards"),
        (["--size", "8x8"], {}, "--size is for lerobot"),
    ],
)
def test_the_command_refuses_before_an_earlier_run_could_be_deleted(train, with_splits, flags, options, message):
    result = train(with_splits, *flags, **options)

    assert (result.status, result.out) == (2, "")
    assert re.search(message, result.err)
