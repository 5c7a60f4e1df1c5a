import pickle
import subprocess
import sys

import numpy as np
import pytest

import demoreel as dr
from builders.scenes import START, random_frames, write_scene, write_task
from demoreel.compat import WholeArmDataset, WholeArmITWDataset

BALLS, SHELF = "gather_balls", "grasp_from_the_curtained_shelf"
SMALL = {"obs_image_size": (6, 8)}


def everything(dataset):
    (batch,) = dr.Loader(dataset, batch_size=len(dataset), shuffle=False)
    return batch


def assert_same(first, second):
    assert first.keys() == second.keys()
    for key in first:
        np.testing.assert_array_equal(np.asarray(first[key]), np.asarray(second[key]), key, strict=True)


def counting_frames(count=5, in_the_wild=False):
    frames = random_frames(count, in_the_wild=in_the_wild)
    for step, frame in enumerate(frames):
        frame["robot_left"][:7] = 10 + step
    return frames


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return write_task(tmp_path_factory.mktemp("task"), {1: 6, 2: 5, 10: 4, 11: 4})


@pytest.mark.parametrize("kind", [WholeArmDataset, WholeArmITWDataset])
def test_windows_at_the_recorded_rate(tmp_path, kind):
    write_scene(tmp_path / "scene1", counting_frames(in_the_wild=kind is WholeArmITWDataset))
    batch = everything(kind(tmp_path, BALLS, history_horizon=1, action_horizon=3, **SMALL))
    assert batch["obs/left_joint"][..., 0].tolist() == [[10, 10], [11, 10], [12, 11], [13, 12]]
    assert batch["obs/is_pad"].tolist() == [[0, 1], [0, 0], [0, 0], [0, 0]]
    assert batch["action/left_robot"][..., 0].tolist() == [[11, 12, 13], [12, 13, 14], [13, 14, 14], [14, 14, 14]]
    assert batch["action/is_pad"].tolist() == [[0, 0, 0], [0, 0, 0], [0, 0, 1], [0, 1, 1]]
    assert batch["action/is_terminate"][..., 0].tolist() == [[0, 0, 0], [0, 0, 1], [0, 1, 1], [1, 1, 1]]


def test_hops_hold_their_last_landing_and_deltas_pad_with_zero(tmp_path):
    write_scene(tmp_path / "scene1", counting_frames())
    options = {"freq": 10, "history_horizon": 1, "action_horizon": 3, **SMALL}
    batch = everything(WholeArmDataset(tmp_path, BALLS, **options))
    assert batch["obs/left_joint"][..., 0].tolist() == [[10, 10], [11, 11], [12, 10]]
    assert batch["action/left_robot"][..., 0].tolist() == [[12, 14, 14], [13, 13, 13], [14, 14, 14]]
    assert batch["action/is_terminate"][..., 0].tolist() == [[0, 1, 1], [0, 0, 0], [1, 1, 1]]
    deltas = everything(WholeArmDataset(tmp_path, BALLS, action_delta=True, **options))["action/left_robot"]
    assert deltas[..., 0].tolist() == [[2, 2, 0], [2, 0, 0], [2, 0, 0]]


@pytest.mark.parametrize(
    ("times", "freq", "actions", "terminate"),
    [
        ([0, 49, 98, 147], 20, [12, 13], [0, 1]),  # a hop overshoots
        ([0, 25, 50, 75], 40, [12, 13], [0, 1]),  # 20 Hz at most
        ([0, 142, 143, 285], 7, [12, 13], [0, 1]),  # 142.86 ms
        ([100, 50, 0, 100], 20, [11, 13], [0, 1]),  # unsorted, and the last time twice
    ],
)
def test_uneven_times(tmp_path, times, freq, actions, terminate):
    write_scene(tmp_path / "scene1", counting_frames(4), times)
    batch = everything(WholeArmDataset(tmp_path, BALLS, freq=freq, **SMALL))
    assert batch["action/left_robot"][:, 0, 0].tolist() == actions
    assert batch["action/is_terminate"][:, 0, 0].tolist() == terminate


def test_gripper_widths_and_classes(tmp_path):
    frames = counting_frames()
    for frame, counts in zip(frames, [0, 255, 250, 51, 51], strict=True):
        frame["gripper_left"][0] = counts
    write_scene(tmp_path / "scene1", frames)
    batch = everything(WholeArmDataset(tmp_path, SHELF, action_horizon=5, **SMALL))
    assert batch["obs/left_gripper"].ravel() == pytest.approx([0.85, 0, 0.85 / 51, 0.68])
    assert batch["action/left_gripper"][0, :, 0].tolist() == [-1, 0, 1, 0, 0]
    assert batch["action/robot_reduced"][0, 0, 6:8].tolist() == [11, -1]
    widths = everything(WholeArmDataset(tmp_path, SHELF, action_horizon=2, action_gripper_cls=False, **SMALL))
    assert widths["action/left_gripper"][3].ravel() == pytest.approx([0.68, 0.68])


def test_tcp_is_roll_pitch_yaw_and_its_deltas_wrap(tmp_path):
    frames, half = counting_frames(), 0.5**0.5
    yaws = [[np.cos(yaw / 2), 0, 0, np.sin(yaw / 2)] for yaw in (3.1, -3.1)]
    for frame, quaternion in zip(frames, [*yaws, [0, 0, 1, 0], [half, 0, half, 0]], strict=False):
        frame["robot_left"][14:21] = [1, 2, 3, *quaternion]
    write_scene(tmp_path / "scene1", frames)
    batch = everything(WholeArmDataset(tmp_path, BALLS, action_robot="tcp", action_delta=True, **SMALL))
    angles = [[0, 0, 3.1], [0, 0, -3.1], [np.pi, 0, np.pi], [0, np.pi / 2, 0]]
    np.testing.assert_allclose(batch["obs/left_tcp"][:, 0], [[1, 2, 3, *turn] for turn in angles], atol=1e-6)
    np.testing.assert_allclose(batch["action/left_robot"][0, 0], [0, 0, 0, 0, 0, 2 * np.pi - 6.2], atol=1e-6)


def test_keys_shapes_and_dtypes(task):
    dataset = WholeArmDataset(task, SHELF, history_horizon=1, action_horizon=3, obs_with_depth=True, **SMALL)
    widths = {"joint": 7, "joint_vel": 7, "tcp": 6, "tcpvel": 6, "fttcp": 6, "ftbase": 6}
    assert {key: (value.shape[1:], value.dtype.name) for key, value in everything(dataset).items()} == {
        **{f"obs/{side}_{key}": ((2, width), "float32") for side in ("left", "right") for key, width in widths.items()},
        "obs/image": ((2, 2, 3, 6, 8), "float32"),
        "obs/depth": ((2, 2, 1, 6, 8), "float64"),
        "obs/left_gripper": ((2, 1), "float32"),
        "obs/robot_state": ((2, 15), "float32"),
        "obs/robot_state_reduced": ((2, 12), "float32"),
        "obs/is_pad": ((2,), "bool"),
        "action/left_robot": ((3, 7), "float32"),
        "action/right_robot": ((3, 7), "float32"),
        "action/left_gripper": ((3, 1), "int64"),
        "action/robot": ((3, 15), "float32"),
        "action/robot_reduced": ((3, 12), "float32"),
        "action/is_terminate": ((3, 1), "int64"),
        "action/is_pad": ((3,), "bool"),
    }


def test_pictures_are_normalized_and_turned_in_the_wild(tmp_path):
    frames = random_frames(2, in_the_wild=True)
    frames[0]["image"][:], frames[0]["depth"] = 0, np.arange(24 * 32.0).reshape(24, 32)
    frames[0]["image"][:12, :16, 0] = 255
    write_scene(tmp_path / "scene1", frames)
    upright, turned = (
        everything(WholeArmITWDataset(tmp_path, name, obs_with_depth=True, **SMALL)) for name in ("other", BALLS)
    )
    assert upright["obs/image"][0, 0, :, 0, 0] == pytest.approx([0.515 / 0.229, -0.456 / 0.224, -0.406 / 0.225])
    assert upright["obs/depth"][0, 0, 0, :2, :2].tolist() == [[0, 4], [128, 132]]
    for key in ("obs/image", "obs/depth"):
        np.testing.assert_array_equal(turned[key], upright[key][..., ::-1, ::-1])
    assert everything(WholeArmITWDataset(tmp_path, BALLS, obs_image_size=9))["obs/image"].shape == (1, 1, 3, 9, 12)


def test_scenes_are_filtered_split_and_in_string_order(tmp_path):
    for number in (1, 2, 10, 11):
        frames = random_frames(2)
        frames[0]["robot_left"][0] = number
        write_scene(tmp_path / f"scene{number}", frames)
    (tmp_path / "scenes_old").mkdir()

    def numbers(**options):
        return everything(WholeArmDataset(tmp_path, BALLS, **options, **SMALL))["obs/left_joint"][:, 0, 0].tolist()

    assert numbers() == [1, 11, 2]
    assert numbers(split="val") == [10]
    assert numbers(split="val", scene_filter=lambda n: n != 11, train_val_filter=lambda n: n == 1) == [10, 2]
    assert len(WholeArmDataset(tmp_path, BALLS, scene_filter=lambda n: False)) == 0


def test_norm_stats_come_last_and_cover_padding(tmp_path):
    write_scene(tmp_path / "scene1", counting_frames(2))
    stats = {"action/left_robot": {"mean": np.full(7, 3.0), "std": np.array([2.0] * 6 + [0])}, "other": {}}
    np.save(tmp_path / "norm_stats.npy", stats)
    for given in (stats, tmp_path / "norm_stats.npy"):
        batch = everything(WholeArmDataset(tmp_path, BALLS, action_horizon=2, action_delta=True, norm_stats=given))
        assert batch["action/left_robot"][0, :, -2:].tolist() == [[-1, -2], [-1.5, -3]]
        assert batch["action/left_robot"].dtype == np.float32
        assert batch["action/robot"][0, :, 0].tolist() == [1, 0]


def test_stored_features_stand_in_for_pictures(tmp_path):
    frames = random_frames(3)
    write_scene(tmp_path / "scene1", frames)
    batch = everything(WholeArmDataset(tmp_path, SHELF, obs_visual_rep=True))
    assert "obs/image" not in batch
    np.testing.assert_array_equal(batch["obs/image_rep"][1], frames[1]["image_rep"][None].astype("f4"), strict=True)


def test_a_pack_gives_the_same_samples(task, tmp_path):
    packed = dr.pack(dr.open(task), tmp_path / "pack", size=(6, 8), frames="raw")
    options = {"freq": 10, "history_horizon": 2, "action_horizon": 3, **SMALL}
    assert_same(*(everything(WholeArmDataset(path, SHELF, **options)) for path in (task, packed)))


def test_embedded_scenes_give_features(tmp_path):
    frames = random_frames(3)
    write_scene(tmp_path / "task/scene1", frames)
    path = dr.embed(tmp_path / "task", tmp_path / "features", lambda images: images[:, 0, 0], progress=False)
    one, two = (
        everything(WholeArmDataset(path, name, obs_visual_rep=True))["obs/image_rep"] for name in (BALLS, SHELF)
    )
    expected = np.array([[[frame["image"][0, 0], frame["image_up"][0, 0]]] for frame in frames[:2]], np.float32)
    np.testing.assert_array_equal(two, expected, strict=True)
    np.testing.assert_array_equal(one, expected[:, :, 0], strict=True)
    with pytest.raises(dr.DataError, match="obs_visual_rep=True"):
        WholeArmDataset(path, BALLS)


def test_preload_reads_nothing_afterwards(tmp_path):
    paths = write_scene(tmp_path / "scene1", random_frames(4))
    expected = everything(WholeArmDataset(tmp_path, BALLS, **SMALL))
    preloaded = WholeArmDataset(tmp_path, BALLS, preload=True, **SMALL)
    for path in paths:
        path.write_bytes(b"")
    everything(preloaded)["obs/image"][:] = 0  # a batch belongs to its caller
    assert_same(everything(preloaded), expected)


def test_a_missing_frame_fails_only_the_samples_that_need_it(tmp_path):
    path = write_scene(tmp_path / "scene1", counting_frames())[0]
    path.unlink()
    with pytest.warns(dr.DataWarning, match=path.name):
        dataset = WholeArmDataset(tmp_path, BALLS, **SMALL)
    assert dataset.take([1, 3])["obs/left_joint"][:, 0, 0].tolist() == [11, 13]
    with pytest.raises(dr.DataError, match=f"{path.name} is missing"):
        dataset.take([0])


def test_a_gripper_that_only_some_scenes_have(tmp_path):
    write_scene(tmp_path / "scene1", random_frames(2))
    write_scene(tmp_path / "scene2", random_frames(2, grippers=()))
    with pytest.warns(dr.DataWarning, match="has no value for 'gripper_left'"):
        both, first = (
            everything(WholeArmDataset(tmp_path, BALLS, scene_filter=keep, **SMALL))
            for keep in (bool, {1}.__contains__)
        )
    assert ("obs/left_gripper" in both, "obs/left_gripper" in first) == (False, True)


@pytest.mark.parametrize(
    "options",
    [
        {"split": "test"},
        {"freq": 0},
        {"freq": float("nan")},
        {"action_robot": "cartesian"},
        {"action_horizon": 0},
        {"history_horizon": -1},
    ],
)
def test_bad_arguments(task, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        WholeArmDataset(task, BALLS, **options)


def test_unsuitable_data(task, tmp_path):
    with pytest.raises(FileNotFoundError):
        WholeArmDataset(tmp_path / "absent", BALLS)
    with pytest.raises(ValueError, match="action_robot"):
        WholeArmITWDataset(task, BALLS, action_robot="tcp")
    plain = [
        {key: value for key, value in frame.items() if key != "image_rep"} for frame in random_frames(2, grippers=())
    ]
    write_scene(tmp_path / "plain/scene1", plain)
    write_scene(tmp_path / "wild/scene1", random_frames(2, in_the_wild=True))
    write_scene(tmp_path / "raw/scene1", [{"encoder_left": np.ones(8), "image": plain[0]["image"]}] * 2)
    for kind, name, options, message in [
        (WholeArmDataset, "plain", {"task_name": BALLS, "obs_visual_rep": True}, "'image_rep'.*demoreel embed"),
        (WholeArmDataset, "plain", {"task_name": SHELF}, "gripper_left"),
        (WholeArmDataset, "wild", {"task_name": BALLS}, "WholeArmITWDataset"),
        (WholeArmITWDataset, "raw", {"task_name": BALLS}, "calibration"),
    ]:
        with pytest.raises(dr.DataError, match=message):
            kind(tmp_path / name, **options)


def test_the_loader_needs_no_torch(task):
    code = f"""
import sys, demoreel, demoreel.compat
next(iter(demoreel.Loader(demoreel.compat.WholeArmDataset({str(task)!r}, "gather_balls"), batch_size=2)))
sys.exit("torch" in sys.modules)"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("preload", [False, True])
def test_indexing_gives_tensors(task, preload):
    torch = pytest.importorskip("torch")
    dataset = WholeArmDataset(task, BALLS, preload=preload, batch_size=4, **SMALL)
    batch, samples = everything(dataset), list(dataset)
    assert all(isinstance(value, torch.Tensor) for value in samples[0].values())
    assert_same(torch.utils.data.default_collate(samples), batch)
    assert_same(dataset[-1], samples[-1])
    with pytest.raises(IndexError):
        dataset[len(dataset)]
    assert (dataset.cfgs.task_name, dataset.cfgs["batch_size"], dataset.cfgs.tps) == (BALLS, 4, 0.05)
    for keys in (["obs/image", "action/robot"], ["obs/robot_state"], []):
        assert_same(dict(zip(keys, dataset.fetch_database(keys), strict=True)), {key: batch[key] for key in keys})
    with pytest.raises(KeyError, match="Did you mean 'action/robot'"):
        dataset.fetch_database(["action/robots"])


def test_spawned_workers_with_lambda_filters(task):
    torch = pytest.importorskip("torch")
    dataset = WholeArmDataset(task, BALLS, scene_filter=lambda n: n > 1, train_val_filter=lambda n: True, **SMALL)
    assert len(pickle.dumps(dataset)) < 10_000
    (batch,) = torch.utils.data.DataLoader(dataset, len(dataset), num_workers=1, multiprocessing_context="spawn")
    assert_same(batch, everything(dataset))


def test_data_and_timestamps_list_the_frames_of_each_sample(tmp_path):
    write_scene(tmp_path / "scene1", random_frames(5), [0, 30, 50, 101, 120])
    dataset, scene = WholeArmDataset(tmp_path, BALLS, history_horizon=1, action_horizon=2), str(tmp_path / "scene1")
    assert dataset.timestamps == {scene: [START + time for time in (0, 30, 50, 101, 120)]}
    assert [(one["path"], one["timestamp"] - START) for one in dataset.data] == [(scene, 0), (scene, 30), (scene, 50)]
    assert [one["history_timestamps"] for one in dataset.data] == [[], [], [START]]
    assert dataset.data[0]["action_timestamps"] == [START + 50, START + 101]
    assert dataset.data[2]["action_timestamps"] == [START + 101]


def test_changes_that_would_have_no_effect_are_refused(task):
    dataset = WholeArmDataset(task, BALLS, **SMALL)
    with pytest.raises(TypeError, match=r"cfgs\.norm_stats"):
        dataset.cfgs.norm_stats = {"obs/robot_state": {"mean": 1, "std": 2}}
    for name in ("data", "img_process"):
        with pytest.raises(AttributeError, match=f"Setting {name}"):
            setattr(dataset, name, None)
    dataset.cfgs.note = "mine"
    assert pickle.loads(pickle.dumps(dataset)).cfgs["note"] == "mine"


def test_a_subclass_that_only_shortens_is_read_in_whole_batches(task, monkeypatch):
    torch = pytest.importorskip("torch")

    class FirstThree(WholeArmDataset):
        def __len__(self):
            return 3

    first_three, taken = FirstThree(task, BALLS, **SMALL), []
    take = first_three.take
    monkeypatch.setattr(first_three, "take", lambda indices: taken.append(list(indices)) or take(indices))
    (batch,) = torch.utils.data.DataLoader(first_three, batch_size=4)
    assert taken == [[0, 1, 2]]
    assert torch.equal(batch["action/robot"][2], WholeArmDataset(task, BALLS, **SMALL)[2]["action/robot"])


def test_a_subclass_keeps_its_own_indexing_and_datasets_add_up(task):
    torch = pytest.importorskip("torch")

    class LastTwo(WholeArmDataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return super().__getitem__(super().__len__() - 2 + index)["action/robot"]

    whole, last_two = WholeArmDataset(task, BALLS, **SMALL), LastTwo(task, BALLS, preload=True, **SMALL)
    (batch,) = torch.utils.data.DataLoader(last_two, batch_size=2)
    np.testing.assert_array_equal(batch, everything(whole)["action/robot"][-2:])
    assert torch.equal((whole + last_two)[len(whole) + 1], batch[1])


@pytest.mark.parametrize("entry", [{"mean": 0}, {"mean": np.zeros(3), "std": 1}, {"mean": 0, "std": np.ones((5, 14))}])
def test_statistics_that_do_not_fit_are_named(task, entry):
    with pytest.raises(ValueError, match=r"norm_stats\['obs/robot_state'\]"):
        WholeArmDataset(task, BALLS, norm_stats={"obs/robot_state": entry})


def test_a_gripper_reading_must_be_a_row(tmp_path):
    write_scene(tmp_path / "scene1", [{**frame, "gripper_left": 3} for frame in random_frames(3)])
    with pytest.raises(dr.DataError, match=r"'gripper_left' of shape \(\)"):
        WholeArmDataset(tmp_path, BALLS)
