"""What `demoreel train lerobot` gives the trainer, without LeRobot. tests/peers runs the trainer itself."""

import json
import pickle
import shutil
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest

import demoreel as dr
from builders import episodes, hdf5, lerobot
from builders.command_line import run
from demoreel.dataset.view import view_of
from demoreel.trainers.lerobot import LeRobotDataset, script
from demoreel.trainers.lerobot.checkpoints import FILE, RunRecord
from demoreel.trainers.lerobot.script import Choice, TrainingData
from demoreel.trainers.robomimic import SequenceDataset
from demoreel.trainers.versions import Trainer

CHECKPOINT = Path(__file__).parents[1] / "fixtures/checkpoint_v1"
CAMERA = "observation.images.image"


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def training_data(*datasets, episodes=None, eval_split=0, **choices):
    return TrainingData(Choice({}, list(map(view_of, datasets)), **choices), episodes, eval_split)


def values(data, key):
    return np.concatenate([episode[key][:] for episode in data])


def vectors(path, width=2, names=None, **options):
    steps = np.arange(4.0 * width).reshape(4, width)
    return episodes.dataset(path, [{"action": steps, "state": -steps}], names and {"action": names}, **options)


@pytest.fixture
def masked(tmp_path):
    return dr.open(hdf5.robomimic(tmp_path / "a.hdf5", (4, 6, 5), {"train": [0, 2], "valid": [1]}))


def test_an_item_has_lerobots_keys_shapes_and_dtypes(tmp_path, torch):
    data = episodes.arm(tmp_path, fps=10)
    deltas = {"action": [0, 0.1, 0.2], CAMERA: [-0.1, 0]}
    dataset = pickle.loads(pickle.dumps(LeRobotDataset(data, delta_timestamps=deltas)))
    item, episode = dataset[13], data[1]

    assert torch.equal(item[CAMERA], torch.from_numpy(episode["image"][3:5]).permute(0, 3, 1, 2) / 255)
    assert torch.equal(item["action"], torch.from_numpy(episode["action"][[4, 5, 5]]))
    assert torch.equal(item["observation.state"], torch.from_numpy(episode["state"][4]))
    assert item["action_is_pad"].tolist() == [False, False, True]
    assert [item[key].item() for key in ("episode_index", "frame_index", "index", "task_index")] == [1, 4, 13, 0]
    assert item["timestamp"] == torch.tensor(0.4)
    assert dataset.meta.features[CAMERA]["shape"] == (12, 16, 3)
    assert dataset.meta.stats[CAMERA]["mean"].shape == (3, 1, 1)
    assert LeRobotDataset(data, return_uint8=True)[0][CAMERA].dtype == torch.uint8


def test_chosen_episodes_keep_their_numbers(tmp_path, torch):
    dataset = LeRobotDataset(episodes.arm(tmp_path), episodes=[2, 1])
    assert (dataset.episodes, dataset.num_frames, dataset.meta.total_frames) == ([1, 2], 18, 27)
    assert dataset[dataset.absolute_to_relative_idx[20]]["index"] == 20
    assert "timestamp" not in dataset[0]  # there is no rate
    with pytest.raises(ValueError, match="has no rate"):
        LeRobotDataset(episodes.arm(tmp_path / "b.hdf5"), delta_timestamps={"action": [0]})


def test_the_parts_of_a_role_are_joined_and_grey_becomes_colour(tmp_path, torch):
    grey = np.arange(3 * 4 * 6, dtype=np.uint8).reshape(3, 4, 6, 1)
    steps = {"action": np.zeros(3), "arm": np.ones((3, 2)), "grip": np.arange(3), "camera": grey}
    item = LeRobotDataset(episodes.dataset(tmp_path, [steps]).describe(action=["arm", "grip"]), return_uint8=True)[2]
    assert (item["action"].tolist(), item["action"].dtype) == ([1, 1, 2], torch.float32)
    assert item["observation.images.camera"].tolist() == [grey[2, ..., 0].tolist()] * 3


@pytest.mark.parametrize(("unit", "factor"), [("mm", 1), ("m", 0.001)])
def test_depth_is_left_out_unless_mapped_and_comes_in_the_unit_asked_for(tmp_path, torch, unit, factor):
    depth = np.full((3, 4, 6), 1500, np.uint16)
    data = episodes.dataset(tmp_path, [{"action": np.ones((3, 2)), "depth": depth}]).describe(units={"depth": "mm"})
    assert list(training_data(data).metadata(unit).features) == ["action"]
    mapped = training_data(data, mapping={"depth": (key := "observation.images.depth")})
    meta = mapped.metadata(unit)
    frame = script.Items(meta, mapped.served()[0], {})[0][key]
    assert (meta.depth_keys, frame.shape, frame.dtype) == ([key], (1, 4, 6), torch.float32)
    np.testing.assert_allclose([frame.mean(), meta.stats[key]["mean"].item()], 1500 * factor, rtol=1e-6)


def test_a_validation_split_is_in_neither_training_nor_the_statistics(masked):
    data = training_data(masked)
    assert (data.training.ids, data.validation.ids) == (["demo_0", "demo_2"], ["demo_1"])
    actions, stats = values(masked.select([0, 2]), "actions").astype("f4"), data.metadata("mm").stats["action"]
    np.testing.assert_allclose(stats["mean"], actions.mean(0), atol=1e-6)
    np.testing.assert_allclose(stats["q01"], np.quantile(actions, 0.01, axis=0), atol=1e-6)
    with pytest.raises(dr.DataError, match="None of these episodes"):
        training_data(masked, episodes=[1])
    assert training_data(dr.open(masked.path, split="valid")).training.ids == ["demo_1"]


def test_hdf5_files_in_a_folder_named_val_are_held_out(tmp_path):
    for name in ("train/a", "train/test", "val/a"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        hdf5.robomimic(tmp_path / f"{name}.hdf5", (4,))
    data = training_data(dr.open(tmp_path, format="hdf5"))
    assert (data.training.ids, data.validation.ids) == (["train/a/demo_0", "train/test/demo_0"], ["val/a/demo_0"])
    assert len(dr.open(tmp_path, format="hdf5", split="val")) == 1
    assert len(SequenceDataset({"path": tmp_path, "open": {"format": "hdf5"}}, ["state"], load_next_obs=False)) == 8


def test_eval_split_holds_out_the_last_episodes_of_each_task(tmp_path):
    data = training_data(dr.open(lerobot.Built(tmp_path, [[2] * 5], camera=False).root), eval_split=0.3)
    assert (data.training.ids, data.validation.ids) == (["0", "1", "2"], ["3", "4"])


def test_stored_statistics_are_used_only_where_they_are_true(tmp_path):
    root = lerobot.Built(tmp_path, [[3, 4, 5]], camera=False).root
    (root / "meta/stats.json").write_text(json.dumps({"action": {"mean": [70, 80], "std": [1, 2]}}))
    data = dr.open(root)
    stats = training_data(data, episodes=[0]).metadata("mm").stats["action"]
    assert (stats["mean"].tolist(), stats["q50"].tolist()) == ([70, 80], [1, -1])
    for changed in (
        training_data(data.edit(trim=(1, 0))),
        training_data(data[:2]),
        training_data(data, eval_split=0.1),
    ):
        mean = values(changed.training, "action").mean(0)
        np.testing.assert_allclose(changed.metadata("mm").stats["action"]["mean"], mean)


def test_datasets_are_mixed_by_weight_with_their_joints_in_one_order(tmp_path, torch):
    first, second = vectors(tmp_path / "a.hdf5", names=["x", "y"]), vectors(tmp_path / "b.hdf5", names=["y", "x"])
    data = training_data(first, second, weights=[3, 1])
    items = script.Items(data.metadata("mm"), data.served()[0], {}, weights=[3, 1])
    found = [(item["episode_index"].item(), (item["action"][1] - item["action"][0]).item()) for item in items]
    assert sorted(found) == [(0, 1)] * 6 + [(1, -1)] * 2
    assert items.meta.stats["action"]["mean"].tolist() == [3.5, 3.5]


def test_dimensions_with_no_name_in_common_are_matched_by_position(tmp_path):
    first = vectors(tmp_path / "a.hdf5", names=["x", "y"])
    assert len(training_data(first, vectors(tmp_path / "b.hdf5", names=["left", "right"])).training) == 2
    with pytest.raises(dr.DataError, match="named"):
        training_data(first, vectors(tmp_path / "c.hdf5", names=["y", "z"]))


def test_datasets_that_a_policy_could_not_tell_apart_are_refused(tmp_path):
    arm, small = episodes.arm(tmp_path / "a.hdf5"), episodes.arm(tmp_path / "b.hdf5", camera=(6, 8))
    others = {
        "Give both one --size": small,
        r"leave it out \(--map image=\)": episodes.arm(tmp_path / "c.hdf5", camera=None),
        r"\(7,\).*\(6,\)": episodes.arm(tmp_path / "d.hdf5", width=6),
        "their rates are": dr.open(arm.path, fps=10),
    }
    for message, other in others.items():
        with pytest.raises(dr.DataError, match=message):
            training_data(arm, other)
    assert training_data(arm, small, size=(4, 4)).training.fields[CAMERA].shape == (4, 4, 3)


def test_an_unknown_action_is_refused_until_it_is_mapped(tmp_path):
    data = episodes.arm(tmp_path).edit(rename={"action": "u"}).describe(action=[])
    with pytest.raises(dr.DataError, match="--map KEY=action"):
        training_data(data)
    np.testing.assert_array_equal(
        values(training_data(data, mapping={"u": "action"}).training, "action"), values(data, "u")
    )
    with pytest.raises(ValueError, match="would not read 'command'"):
        training_data(data, mapping={"u": "command"})


@pytest.mark.filterwarnings("ignore::demoreel.DataWarning")
def test_a_missing_video_is_refused_before_training(tmp_path):
    built = lerobot.Built(tmp_path)
    built.video(1).unlink()
    with pytest.raises(dr.DataError, match=r"Episode 2 lacks.*--sound"):
        training_data(dr.open(built.root))
    assert training_data(dr.open(built.root), episodes=[0, 1]).training.ids == ["0", "1"]


def test_a_pack_serves_the_same_episodes_and_may_not_lie_in_the_source(masked, tmp_path):
    plain, packed = training_data(masked), training_data(masked, pack=str(tmp_path / "pack"))
    ([training], validation), ([expected], _) = packed.served(), plain.served()
    assert (training.format, training.ids, validation.ids) == ("pack", expected.ids, ["demo_1"])
    for key in expected.fields:
        np.testing.assert_array_equal(values(training, key), values(expected, key))
    root = lerobot.Built(tmp_path / "lerobot").root
    with pytest.raises(dr.DataError):
        training_data(dr.open(root), pack=str(root / "pack")).served()
    assert not (root / "pack").exists()


@pytest.mark.parametrize("count", [1, 2])
def test_a_pack_that_is_trained_on_later_still_holds_out_validation(masked, tmp_path, count):
    first = training_data(*[masked] * count, pack=str(tmp_path / "pack"))
    first.served()
    later = training_data(dr.open(tmp_path / "pack"))
    assert (later.training.ids, later.validation.ids) == (first.training.ids, first.validation.ids)
    assert list(later.training.fields) == list(first.training.fields)


def test_a_loop_of_ones_own_takes_paths_options_and_weights(tmp_path, torch):
    first, second = vectors(tmp_path / "a.hdf5"), vectors(tmp_path / "b.hdf5")
    dataset = LeRobotDataset(
        [{"path": first.path, "weight": 1}, {"path": second, "weight": 3, "edit": {"trim": (2, 0)}}]
    )
    found = sorted((item["episode_index"].item(), item["action"][0].item()) for item in dataset)
    assert found == [(0, 0), (0, 2), (0, 4), (0, 6)] + [(1, 4)] * 6 + [(1, 6)] * 6
    with pytest.raises(ValueError, match="cannot express weights"):
        _ = dataset.absolute_to_relative_idx


def test_a_pool_gives_the_frames_that_indexing_gives(tmp_path):
    data = training_data(dr.open(lerobot.Built(tmp_path, [[9, 11], [10]]).root))
    samples = script._ScriptItems(data.metadata("mm"), data.served()[0], {lerobot.CAMERA: [-1, 0]}).samples
    expected = episodes.everything(samples)[lerobot.CAMERA]
    assert expected.shape == (30, 2, 3, *lerobot.SIZE)
    for batch in dr.Loader(samples, 4, pool=16):
        np.testing.assert_array_equal(batch[lerobot.CAMERA], expected[batch["action"][:, 0].astype(int)])


def record_of(data, weights=None):
    return RunRecord.of({"--trim": "1,0"}, training_data(data).training, weights)


def ramp(path):
    frames = np.arange(5 * 4 * 4 * 3, dtype=np.uint8).reshape(5, 4, 4, 3)
    return episodes.dataset(path, [{"action": np.arange(10.0).reshape(5, 2), "image": frames}], task="wipe")


def test_a_checkpoint_of_version_1_knows_its_data(tmp_path):
    data, saved = ramp(tmp_path), RunRecord.load(CHECKPOINT)
    assert saved.flags == {"--trim": "1,0"}
    record_of(data).require_same_data(saved, CHECKPOINT)
    record_of(dr.open(dr.pack(data, tmp_path / "pack", progress=False))).require_same_data(saved, CHECKPOINT)
    changes = {
        "episodes": record_of(data.edit(trim=(0, 1))),
        "weights": record_of(data, [1.0]),
        "values of task": record_of(data.edit(tasks={"wipe": "rub"})),
        f"frames of {CAMERA}": record_of(data.edit(flip={"image": "vertical"})),
    }
    for what, changed in changes.items():
        with pytest.raises(dr.DataError, match=f"the {what} differ"):
            changed.require_same_data(saved, CHECKPOINT)


@pytest.mark.parametrize(("change", "message"), [({"version": 99}, "version 99"), ({"data": 3}, "demoreel.json")])
def test_a_record_that_cannot_be_read_is_refused(tmp_path, change, message):
    file = shutil.copytree(CHECKPOINT, tmp_path / "copy") / FILE
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(dr.DataError, match=message):
        RunRecord.load(tmp_path / "copy")
    assert RunRecord.load(tmp_path) is None


def test_the_command_keeps_its_own_flags_and_passes_on_the_others(tmp_path, monkeypatch):
    calls, path = [], episodes.arm(tmp_path).path
    monkeypatch.setattr(script, "train", lambda *arguments: calls.append(arguments))
    monkeypatch.chdir(tmp_path)
    theirs = ["--policy.type=act", "--steps", "3", '--rename_map={"a": "b"}']
    ours = ["--mix", path.name, "--trim", "1,0", "--weights=2,1", "--map", "image=", "--fps", "5"]
    assert run("train", "lerobot", theirs[0], *ours, *theirs[1:]).status == 0
    assert run("train", "lerobot", "--resume=true", "--trim", "2,0").status == 0
    (passed, choose), (_, choose_again) = calls
    first = choose(str(path), {})
    again = choose_again(str(path), json.loads(json.dumps(first.flags)))

    assert (passed, first.flags["--mix"]) == (theirs, [str(path)])
    assert [[data.lengths[0] for data in one.datasets] for one in (first, again)] == [[8, 8], [7, 7]]
    assert (again.weights, again.mapping, again.datasets[1].fps) == ([2, 1], {"image": None}, 5)


def test_the_command_says_what_is_lacking(monkeypatch):
    monkeypatch.setitem(sys.modules, "lerobot", None)
    assert "pip install 'lerobot[training]==0.6.1'" in run("train", "lerobot", "--dataset.root=a").err
    assert "demoreel train lerobot --dataset.root" in run("train", "--dataset.root=a").err


def test_a_trainer_whose_interface_differs_is_refused(monkeypatch):
    module, trainer = ModuleType("toy_trainer"), Trainer("Toy", ("1.0",), "pip install toy==1.0")
    module.fit, module.__path__ = lambda data: None, []
    monkeypatch.setitem(sys.modules, "toy_trainer", module)
    assert trainer.load("toy_trainer", "fit.__name__") is module
    mistakes = {
        "toy_trainer has no predict": lambda: trainer.load("toy_trainer", "predict"),
        "it has no module toy_trainer.data": lambda: trainer.load("toy_trainer.data"),
        "does not take seed": lambda: trainer.require_parameters(module.fit, "data", "seed"),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(ImportError, match=f"run with Toy 1.0.*{message}.*pip install toy==1.0"):
            mistake()
