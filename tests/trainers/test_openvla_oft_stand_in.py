"""What the stand-in hands to OpenVLA-OFT's batch transform. The keys, layouts and values are those it was run on."""

import pickle
from itertools import islice
from types import SimpleNamespace as Namespace

import numpy as np
import pytest
from PIL import Image

import demoreel as dr
from builders import episodes, hdf5, rlds
from builders.modules import install

torch = pytest.importorskip("torch")

from demoreel.trainers import openvla_oft  # noqa: E402

MASK = [True] * 6 + [False]


def changes_gripper(trajectory):
    return {**trajectory, "action": None}


@pytest.fixture(autouse=True)
def oft(monkeypatch):
    config = {
        "image_obs_keys": {"primary": "image", "wrist": None},
        "state_obs_keys": ["EEF_state", "gripper_state"],
        "action_normalization_mask": MASK,
        "standardize_fn": changes_gripper,
    }
    configs = {"libero_10_no_noops": config, "changed": config}
    install(
        monkeypatch,
        "prismatic.vla.datasets.rlds.oxe",
        OXE_NAMED_MIXTURES={"both": [("a.hdf5", 1.0), ("b.hdf5", 3.0), ("a.hdf5", 5.0)]},
        get_oxe_dataset_kwargs_and_weights=lambda root, spec, load_camera_views: ([configs[spec[0][0]]], [1]),
    )
    install(monkeypatch, "prismatic.vla.datasets.rlds.oxe.configs", OXE_DATASET_CONFIGS=configs)
    sizes = {"NUM_ACTIONS_CHUNK": 3, "ACTION_DIM": 7, "PROPRIO_DIM": 7}
    mode = Namespace(value="bounds_q99")
    return install(monkeypatch, "prismatic.vla.constants", **sizes, ACTION_PROPRIO_NORMALIZATION_TYPE=mode)


class Keep:
    def __init__(self, use_wrist_image=False, use_proprio=True):
        self.use_wrist_image, self.use_proprio = use_wrist_image, use_proprio

    def __call__(self, step):
        return step


def arm(tmp_path, name="a.hdf5", **options):
    return episodes.arm(tmp_path / name, **options).edit(tasks={"": "Lift"})


def stand_in(data, name="mine", transform=None, **options):
    return openvla_oft.RLDSDataset("", name, transform or Keep(), (8, 10), datasets={name: data}, **options)


def scaled(values, every):
    low, high = np.quantile(every, [0.01, 0.99], axis=0)
    return (2 * (values - low) / (high - low) - 1).clip(-1, 1)


def keys_of(steps):
    return [step["action"].tobytes() for step in steps]


def test_a_step_is_nested_normalized_and_resized_with_lanczos(tmp_path):
    data = arm(tmp_path, lengths=[6])
    dataset = pickle.loads(pickle.dumps(stand_in(data)))
    steps = {step["observation"]["timestep"].item(): step for step in islice(dataset, 4)}
    assert (sorted(steps), len(dataset)) == ([0, 1, 2, 3], 6)

    step, seen, actions, states = steps[2], steps[2]["observation"], data[0]["action"][:], data[0]["state"][:]
    assert (step["dataset_name"], step["task"]) == (b"mine", {"language_instruction": b"Lift"})
    assert list(seen) == ["image_primary", "proprio", "timestep", "pad_mask_dict", "pad_mask"]
    assert step["action"].dtype == seen["proprio"].dtype == np.float32
    np.testing.assert_allclose(step["action"], scaled(actions[2:5], actions), atol=1e-5)
    np.testing.assert_allclose(seen["proprio"], scaled(states[2:3], states), atol=1e-5)
    frame = Image.fromarray(data[0]["image"][2]).resize((10, 8), Image.Resampling.LANCZOS)
    np.testing.assert_array_equal(seen["image_primary"], np.asarray(frame)[None], strict=True)

    (statistics,) = dataset.dataset_statistics.values()
    assert (statistics["num_transitions"], statistics["num_trajectories"]) == (6, 1)
    assert (
        set(statistics["action"]) - {"mask"}
        == set(statistics["proprio"])
        == {"mean", "std", "min", "max", "q01", "q99"}
    )
    np.testing.assert_allclose(statistics["action"]["q99"], np.quantile(actions, 0.99, axis=0), atol=1e-6)


def test_a_known_dataset_is_rewritten_once_and_unlabelled_episodes_are_skipped(tmp_path, oft, monkeypatch):
    monkeypatch.setattr(oft, "PROPRIO_DIM", 8)
    observation = rlds.group({"image": rlds.image(8, 10, 3), "state": rlds.tensor("float32", 8)})
    features = {
        "action": rlds.tensor("float32", 7),
        "observation": observation,
        "language_instruction": rlds.tensor("string"),
    }
    episode = {
        "steps/action": np.array([[0] * 6 + [grip] for grip in (-1, 1, -1)], np.float32),
        "steps/observation/state": np.eye(3, 8, dtype=np.float32),
        "steps/observation/image": [rlds.png(np.full((8, 10, 3), 9, np.uint8))] * 3,
    }
    both = [{**episode, "steps/language_instruction": [text] * 3} for text in (b"", b"open")]
    rlds.write(folder := tmp_path / "libero_10_no_noops/1.0.0", features, {"train": both})
    rlds.edit_json(folder / "dataset_info.json", lambda info: info.update(name="libero_10"))
    for shard in folder.glob("toy-*"):
        shard.rename(shard.with_name(shard.name.replace("toy", "libero_10")))
    dataset = openvla_oft.RLDSDataset(tmp_path, "libero_10_no_noops", Keep(use_wrist_image=True), (8, 10))

    assert dataset.dataset_statistics["libero_10_no_noops"]["action"]["mask"].tolist() == MASK
    for step in islice(dataset, 3):
        seen = step["observation"]
        assert (step["action"][:, 6].tolist(), step["task"]["language_instruction"]) == ([1, 0, 1], b"open")
        assert (seen["image_primary"].min(), seen["image_wrist"].max()) == (9, 0)
        assert (seen["pad_mask_dict"]["image_primary"], seen["pad_mask_dict"]["image_wrist"]) == (True, False)


def test_a_transform_in_tensorflow_is_never_left_out_in_silence(tmp_path):
    (tmp_path / "changed").mkdir()
    data = arm(tmp_path, "changed/a.hdf5")
    with pytest.raises(dr.DataError, match="changes 'changed' with changes_gripper"):
        openvla_oft.RLDSDataset(tmp_path, "changed", Keep(), (8, 10))
    assert len(stand_in(data, "changed")) == 27


def test_a_mixture_is_weighted_by_size_and_each_dataset_has_its_own_statistics(tmp_path):
    datasets = {"a.hdf5": arm(tmp_path, lengths=[12]), "b.hdf5": arm(tmp_path, "b.hdf5", lengths=[6, 6], seed=1)}
    dataset = openvla_oft.RLDSDataset("", "both", Keep(), (8, 10), datasets=datasets)

    assert (len(dataset), list(dataset.dataset_statistics)) == (48, ["a.hdf5", "b.hdf5"])
    assert [step["dataset_name"] for step in islice(dataset, 18)].count(b"a.hdf5") in (4, 5)


def test_ranks_and_workers_share_an_epoch(tmp_path, monkeypatch):
    data, found = arm(tmp_path, lengths=[10, 14]), []
    for rank, worker in np.ndindex(2, 2):
        monkeypatch.setattr(openvla_oft, "distributed_rank", lambda rank=rank: (rank, 2))
        monkeypatch.setattr(openvla_oft, "get_worker_info", lambda at=worker: Namespace(id=at, num_workers=2))
        found += keys_of(islice(stand_in(data), 5))
    assert len(set(found)) == 20


def test_validation_is_apart_finite_unchanged_and_scaled_as_training(tmp_path, oft, monkeypatch):
    data = dr.open(hdf5.robomimic(tmp_path / "a.hdf5", (4, 6, 5), {"train": [0, 2], "valid": [1]}))
    data = data.edit(tasks=lambda _: "lift")
    monkeypatch.setattr(oft, "ACTION_DIM", data.fields["actions"].shape[0])
    training, validation, plain = (
        stand_in(data, transform=Keep(use_proprio=False), train=train, image_aug=augment)
        for train, augment in ((True, True), (False, True), (False, False))
    )

    assert len(list(validation)) == 4
    assert len(set(keys_of(islice(training, 20))) - set(keys_of(validation))) == 5
    assert validation.dataset_statistics["mine"]["num_transitions"] == 9
    np.testing.assert_equal(list(validation), list(plain))


def test_validation_of_a_mixture_has_each_sample_once(tmp_path):
    splits = {"a.hdf5": (4, 9), "b.hdf5": (9, 4)}
    paths = {name: hdf5.robomimic(tmp_path / name, own, {"train": [0], "valid": [1]}) for name, own in splits.items()}
    datasets = {name: {"path": path, "edit": {"tasks": lambda _: "lift"}} for name, path in paths.items()}
    steps = openvla_oft.RLDSDataset("", "both", Keep(use_proprio=False), (8, 10), train=False, datasets=datasets)

    found = sorted((step["dataset_name"], step["observation"]["timestep"].item()) for step in steps)
    assert found == [(b"a.hdf5", step) for step in range(7)] + [(b"b.hdf5", step) for step in range(2)]


def test_augmentation_changes_only_frames(tmp_path):
    data = arm(tmp_path)
    plain, changed = (next(iter(torch.utils.data.DataLoader(stand_in(data, image_aug=on), 4))) for on in (False, True))
    assert torch.equal(plain["action"], changed["action"])
    assert not torch.equal(plain["observation"]["image_primary"], changed["observation"]["image_primary"])


def test_what_does_not_fit_the_model_is_refused(tmp_path):
    with pytest.raises(dr.DataError, match="5 dimensions, but OpenVLA-OFT's ACTION_DIM is 7"):
        stand_in(arm(tmp_path, "b.hdf5", width=5))
    data = arm(tmp_path)
    with pytest.raises(dr.DataError, match="camera 'image_wrist', and no camera"):
        stand_in(data, transform=Keep(use_wrist_image=True))
    with pytest.raises(dr.DataError, match="no validation split"):
        stand_in(data, train=False)
