"""compat's whole-arm datasets equal the originals, sample by sample."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import reference_program

import demoreel as dr
from builders.scenes import random_frames, write_scene, write_task
from demoreel import compat

original = reference_program("wholearm.py")
SHELF = "grasp_from_the_curtained_shelf"
IMAGENET_STD = torch.tensor([0.229, 0.224, 0.225])[:, None, None]
LENGTHS = {1: 9, 2: 1, 3: 5, 10: 7, 11: 12, 20: 3}
NORM_STATS = {
    "obs/left_joint": {"mean": np.linspace(-1, 1, 7), "std": np.linspace(0.5, 2, 7)},
    "obs/robot_state_reduced": {"mean": torch.tensor([0.3], dtype=torch.float64), "std": torch.tensor([0.7])},
    "action/robot_reduced": {"mean": 0.1, "std": 3.3},
    "action/left_gripper": {"mean": 0, "std": 2},
    "not/a_key": {"mean": 1, "std": 1},
}
OPTIONS = st.fixed_dictionaries(
    {"task_name": st.sampled_from(["gather_balls", SHELF, "other"])},
    optional={
        "split": st.sampled_from(["train", "val"]),
        "freq": st.sampled_from([3, 7, 10, 12.5, 1000 / 51, 20, 30]) | st.floats(2, 25),
        "preload": st.booleans(),
        "history_horizon": st.integers(0, 3),
        "action_horizon": st.integers(1, 6),
        "obs_visual_rep": st.booleans(),
        "obs_with_depth": st.booleans(),
        "action_delta": st.booleans(),
        "action_gripper_cls": st.booleans(),
        "action_gripper_cls_threshold": st.sampled_from([0, 0.03, 0.3]),
        "norm_stats": st.just(NORM_STATS),
        "scene_filter": st.just(lambda number: number != 3),
        "train_val_filter": st.just(lambda number: number > 2),
    },
)
SIZES = st.tuples(st.integers(2, 40), st.integers(2, 40)) | st.integers(2, 30)


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    kinds = {"left": {}, "both": {"grippers": ("left", "right")}, "wild": {"in_the_wild": True}}
    return {name: write_task(tmp_path_factory.mktemp(name), LENGTHS, **options) for name, options in kinds.items()}


def theirs_for(name, path, options):
    """The original reads depth only once the attribute that it misspells exists."""
    mended = type(name, (getattr(original, name),), {"cfgs_task_name": options["task_name"]})
    return mended(str(path), **options)


def assert_same(ours, theirs, wraps=False):
    assert ours.keys() == theirs.keys()
    for key, expected in theirs.items():
        found = torch.as_tensor(ours[key])
        assert (key, found.dtype, found.shape) == (key, expected.dtype, expected.shape)
        if key == "obs/image":
            assert ((found - expected) * IMAGENET_STD).abs().max() <= 2 / 255
        elif wraps and key.startswith("action/") and "robot" in key:
            turns = (found - expected) / (2 * np.pi)
            assert (turns - turns.round()).abs().max() < 1e-6, key
        else:
            assert torch.equal(found, expected), key


def assert_same_datasets(name, path, options, wraps=False):
    ours, theirs = getattr(compat, name)(str(path), **options), theirs_for(name, path, options)
    assert len(ours) == len(theirs)
    assert (list(ours.data), ours.timestamps) == (theirs.data, theirs.timestamps)
    expected = [theirs[index] for index in range(len(theirs))]
    for sample, their_sample in zip(ours, expected, strict=True):
        assert_same(sample, their_sample, wraps)
    if expected:
        (batch,) = dr.Loader(ours, batch_size=len(ours), shuffle=False)
        assert_same(batch, torch.utils.data.default_collate(expected), wraps)


@settings(max_examples=60)
@given(OPTIONS, SIZES, st.sampled_from(["left", "both"]), st.sampled_from(["joint", "tcp"]))
def test_teleoperated(tasks, options, size, grippers, action_robot):
    wraps = action_robot == "tcp" and options.get("action_delta", False)
    options = {**options, "obs_image_size": size, "action_robot": action_robot, **({"norm_stats": {}} if wraps else {})}
    assert_same_datasets("WholeArmDataset", tasks[grippers], options, wraps)


@settings(max_examples=30)
@given(OPTIONS, SIZES)
def test_in_the_wild(tasks, options, size):
    assert_same_datasets("WholeArmITWDataset", tasks["wild"], {**options, "obs_image_size": size})


def test_half_turns_and_gimbal_lock(tmp_path):
    parts = np.stack(np.meshgrid(*[[-1.0, -0.0, 0.0, 0.5**0.5, 1.0]] * 4), axis=-1).reshape(-1, 4)
    near_lock = np.array([[1, 1, 1, -1], [1, 0, 1, 0]]) + 10.0 ** -np.arange(5, 17)[:, None, None] * [1, 2, -3, 4]
    quaternions = np.concatenate([parts, near_lock.reshape(-1, 4), parts[:1]]).reshape(-1, 2, 4)
    frames = random_frames(len(quaternions) + 1, size=(2, 2))
    for frame, (left, right) in zip(frames, quaternions, strict=False):
        frame["robot_left"][17:21], frame["robot_right"][17:21] = left, right
    write_scene(tmp_path / "scene1", frames)
    assert_same_datasets("WholeArmDataset", tmp_path, {"task_name": "", "obs_visual_rep": True, "action_robot": "tcp"})


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_frames_of_the_recorded_size(tmp_path, dtype):
    frames = random_frames(2, size=(720, 1280))
    write_scene(tmp_path / "scene1", [{**frame, "depth": frame["depth"].astype(dtype)} for frame in frames])
    for size in [(224, 224), (46, 82), (82, 94)]:
        options = {"task_name": "gather_balls", "obs_with_depth": True, "obs_image_size": size}
        assert_same_datasets("WholeArmDataset", tmp_path, options)


def test_fetch_database(tasks):
    options = {"task_name": "gather_balls", "action_horizon": 2, "obs_image_size": (8, 8), "norm_stats": NORM_STATS}
    fields = ["action/robot_reduced", "obs/image", "action/is_pad"]
    ours = compat.WholeArmDataset(tasks["left"], **options).fetch_database(fields)
    theirs = theirs_for("WholeArmDataset", tasks["left"], options).fetch_database(fields)
    assert_same(dict(zip(fields, ours, strict=True)), dict(zip(fields, theirs, strict=True)))
