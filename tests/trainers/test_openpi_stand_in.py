"""What the stand-in hands to openpi's transforms. The keys, layouts and values are those that openpi was run on."""

import json
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace as Namespace

import numpy as np
import pytest

import demoreel as dr
from builders import episodes, hdf5
from builders.modules import install
from demoreel.trainers.openpi import create_data_loader

ALOHA = {"images": {"cam_high": "observation.images.top"}, "state": "observation.state", "actions": "action"}
LIBERO = {"image": "image", "wrist": "wrist_image", "state": "state", "actions": "actions", "prompt": "prompt"}


@dataclass
class Pick:
    structure: dict

    def __call__(self, item):
        return {name: Pick(key)(item) if isinstance(key, dict) else item[key] for name, key in self.structure.items()}


@dataclass
class Resize:
    height: int
    width: int


@dataclass
class Chain:
    functions: list

    def __call__(self, item):
        for function in self.functions:
            item = function(item)
        return item

    __getitem__ = __call__


@dataclass
class DataConfig:
    repo_id: str
    asset_id: str
    repack_transforms: Namespace
    data_transforms: Namespace
    action_sequence_keys: list
    prompt_from_task: bool
    norm_stats: dict | None = None
    rlds_data_dir: str | None = None
    model_transforms: Namespace = field(default_factory=lambda: Namespace(inputs=[Resize(8, 8)]))


@dataclass
class Config:
    data: Namespace
    assets_dirs: Path
    model: Namespace


@pytest.fixture(autouse=True)
def openpi(monkeypatch):
    def create_data_loader(config, **options):
        made = config.data.create(config.assets_dirs, config.model)
        dataset = module.transform_dataset(module.create_torch_dataset(made, config.model.action_horizon), made)
        return Namespace(dataset=dataset, norm_stats=made.norm_stats, options=options)

    def transform_dataset(dataset, data_config, skip_norm_stats=False):
        return Chain([dataset.__getitem__, *data_config.repack_transforms.inputs, *data_config.data_transforms.inputs])

    module = install(
        monkeypatch,
        "openpi.training.data_loader",
        create_data_loader=create_data_loader,
        create_torch_dataset=lambda data_config, action_horizon: pytest.fail("LeRobot was asked"),
        transform_dataset=transform_dataset,
    )
    install(monkeypatch, "openpi.transforms", compose=Chain, ResizeImages=Resize)
    install(monkeypatch, "openpi.shared.normalize", load=lambda at: json.loads((at / "norm_stats.json").read_text()))
    return module


@pytest.fixture
def config(tmp_path):
    def make(keys=ALOHA, repo_id="mine", asset_id=None, transforms=(), assets_dir=None, **more):
        groups = Namespace(inputs=[Pick(keys)]), Namespace(inputs=list(transforms))
        made = DataConfig(str(repo_id), asset_id or str(repo_id), *groups, [keys["actions"]], "prompt" in keys, **more)
        assets = Namespace(asset_id=asset_id, assets_dir=assets_dir)
        factory = Namespace(repo_id=made.repo_id, assets=assets, create=lambda *_: made)
        return Config(factory, tmp_path / "assets", Namespace(action_horizon=3))

    return make


def arm(tmp_path, name="a", **options):
    return episodes.arm(tmp_path / f"{name}.hdf5", **options)


def test_items_are_raw_with_bytes_channels_first_and_the_last_action_repeated(tmp_path, config):
    data = arm(tmp_path)
    loader = create_data_loader(config(repo_id=data.path, asset_id="arm"), shuffle=True)
    dataset = pickle.loads(pickle.dumps(loader.dataset))  # openpi spawns its workers

    assert (len(dataset), loader.options) == (27, {"shuffle": True})
    for item in (dataset[np.int64(13)], dataset.__getitems__([0, 13])[1]):
        np.testing.assert_array_equal(item["images"]["cam_high"], data[1]["image"][4].transpose(2, 0, 1), strict=True)
        np.testing.assert_array_equal(item["state"], data[1]["state"][4], strict=True)
        np.testing.assert_array_equal(item["actions"], data[1]["action"][[4, 5, 5]], strict=True)


def test_statistics_are_of_what_the_transforms_make_and_no_frame_is_read_for_them(tmp_path, config):
    data, frames = arm(tmp_path), []

    def relative(item):
        frames.append(item["images"]["cam_high"])
        item["actions"] -= item["state"]  # in place, as openpi's is
        return item

    loader = create_data_loader(config(transforms=[relative]), data=data)
    assert len(set(map(id, frames))) == 1

    items = loader.dataset.__getitems__(range(27))
    for key in ("state", "actions"):
        rows, found = np.array([item[key] for item in items]).reshape(-1, 7), loader.norm_stats["norm_stats"][key]
        assert list(found) == ["mean", "std", "q01", "q99"]
        expected = [rows.mean(0), rows.std(0), *np.quantile(rows, [0.01, 0.99], axis=0)]
        np.testing.assert_allclose(list(found.values()), expected, atol=1e-5)


@pytest.mark.parametrize("given", [{"norm_stats": {"state": 1}}, {"assets_dir": "base_checkpoint"}])
def test_statistics_from_elsewhere_are_not_replaced(tmp_path, config, given):
    assert create_data_loader(config(**given), data=arm(tmp_path)).norm_stats == given.get("norm_stats")
    assert not (tmp_path / "assets").exists()


@pytest.mark.parametrize("repo_id", ["/data/lift", "../lift", "s3://my-bucket/lift"])
def test_a_name_that_leads_out_of_the_checkpoint_is_refused(config, repo_id):
    with pytest.raises(ValueError, match="asset-id=NAME"):
        create_data_loader(config(repo_id=repo_id))


def test_a_dataset_that_lerobot_has_downloaded_is_found_by_its_id(tmp_path, config, monkeypatch):
    (folder := tmp_path / "home/my-lab/arm").mkdir(parents=True)
    episodes.arm(folder)
    monkeypatch.setenv("HF_LEROBOT_HOME", str(tmp_path / "home"))
    assert len(create_data_loader(config(repo_id="my-lab/arm")).dataset) == 27
    assert (tmp_path / "assets/my-lab/arm/norm_stats.json").exists()


def test_a_validation_split_is_left_out(tmp_path, config):
    path = hdf5.robomimic(tmp_path / "a.hdf5", (4, 6, 5), {"train": [0, 2], "valid": [1]})
    assert len(create_data_loader(config({"state": "state", "actions": "actions"}), data=path).dataset) == 9


def test_cameras_are_told_apart_by_their_kind_and_never_by_chance(tmp_path, config):
    levels = {"front": 1, "side": 2, "eye_in_hand": 3}
    frames = {key: np.full((4, 8, 8, 3), level, np.uint8) for key, level in levels.items()}
    data = episodes.dataset(tmp_path / "a.hdf5", [{"action": np.eye(4), "state": np.eye(4), **frames}])
    with pytest.raises(dr.DataError, match="has no instruction"):
        create_data_loader(config(LIBERO), data=data)
    data = data.edit(tasks={"": "lift"})
    with pytest.raises(dr.DataError, match=r"camera 'image', and .*front.*side.* could be meant"):
        create_data_loader(config(LIBERO), data=data)
    with pytest.raises(ValueError, match="fields has 'imag'"):
        create_data_loader(config(LIBERO), data=data, fields={"image": "side", "imag": "front"})

    for options in ({"data": data, "fields": {"image": "side"}}, {"data": data.describe(cameras=list(levels)[1:])}):
        item = create_data_loader(config(LIBERO), **options).dataset[0]
        assert (item["image"].max(), item["wrist"].max(), item["prompt"]) == (2, 3, "lift")
        assert item["state"].dtype == item["actions"].dtype == np.float32


def test_a_mix_has_its_shares_and_frames_at_the_models_size(tmp_path, config):
    both = [arm(tmp_path), arm(tmp_path, "b", lengths=[13], camera=(16, 16), seed=1)]
    loader = create_data_loader(config(), data=[{"path": both[0], "weight": 1}, {"path": both[1], "weight": 3}])
    items = loader.dataset.__getitems__(range(len(loader.dataset)))

    assert {item["images"]["cam_high"].shape for item in items} == {(3, 8, 8)}
    assert sum(not item["images"]["cam_high"][:, 0].any() for item in items) == 27  # those between black bars
    states = np.concatenate([episode["state"][:] for data in both for episode in data])
    # openpi never sets an epoch, so a step that is not among these would never be trained on.
    assert (len(items), {item["state"].tobytes() for item in items}) == (108, {row.tobytes() for row in states})
    np.testing.assert_allclose(loader.norm_stats["norm_stats"]["state"]["mean"], states.mean(0), atol=1e-6)
    with pytest.raises(dr.DataError, match="for one robot"):
        create_data_loader(config(), data=[both[0], arm(tmp_path, "c", width=5)])


def test_another_interface_is_refused(tmp_path, config, openpi, monkeypatch):
    monkeypatch.setattr(openpi, "create_data_loader", lambda config: "its own")
    with pytest.raises(ImportError, match=r"run with openpi .*15a9616.* does not pass"):
        create_data_loader(config(), data=arm(tmp_path))


def test_lone_numbers_become_vectors(tmp_path, config):
    data = episodes.dataset(tmp_path, [{"action": np.arange(4.0), "state": np.arange(4.0)}])
    item = create_data_loader(config({"state": "state", "actions": "actions"}), data=data).dataset[2]
    assert (item["state"].tolist(), item["actions"].tolist()) == ([2], [[2], [3], [3]])
