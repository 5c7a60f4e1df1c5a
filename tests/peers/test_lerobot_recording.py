"""LeRobot and the recorder take turns at one dataset, and LeRobot reads what a kill leaves."""

import shutil

import numpy as np
import pytest
from lerobot.datasets.lerobot_dataset import LeRobotDataset

import demoreel as dr
from demoreel.formats.lerobot.writer import appending

CAMERA, DEPTH = "observation.images.top", "observation.images.depth"
PICTURE = {"dtype": "video", "names": ["height", "width", "channels"]}
FEATURES = {
    "action": {"dtype": "float32", "shape": (2,), "names": ["x", "y"]},
    "next.done": {"dtype": "bool", "shape": (1,), "names": None},
    "note": {"dtype": "string", "shape": (1,), "names": None},
    CAMERA: PICTURE | {"shape": (64, 64, 3)},
    DEPTH: PICTURE | {"shape": (64, 64, 1), "info": {"is_depth_map": True}},
}


def step(n):
    return {
        "action": np.array([n, -n], np.float32),
        "next.done": np.array([n % 3 == 2]),
        "note": f"step {n}",
        CAMERA: np.full((64, 64, 3), [30 + 15 * n, 90, 200], np.uint8),
        DEPTH: np.full((64, 64, 1), 500 + 100 * n, np.uint16),
        "task": f"task {n // 3}",
    }


def record_with_demoreel(root, episode):
    with dr.Recorder(root, fps=30) as recorder:
        for n in range(3 * episode, 3 * episode + 3):
            recorder.add(step(n))
        recorder.end_episode()


def record_with_lerobot(root, episode):
    if episode:
        theirs = LeRobotDataset.resume("local/turns", root=root)
    else:
        theirs = LeRobotDataset.create("local/turns", 30, FEATURES, root=root)
    for n in range(3 * episode, 3 * episode + 3):
        theirs.add_frame(step(n))
    theirs.save_episode()
    theirs.finalize()


def assert_lerobot_reads(root, episodes):
    theirs = LeRobotDataset("local/turns", root=root, delta_timestamps={"action": [0, 1 / 30]})
    assert (theirs.num_episodes, len(theirs)) == (episodes, 3 * episodes)
    for n in range(len(theirs)):
        item, wanted = theirs[n], step(n)
        assert (item["task"], item["note"], item["next.done"]) == (wanted["task"], wanted["note"], n % 3 == 2)
        assert item["action"][:, 0].tolist() == [n, n + (n % 3 < 2)]
        np.testing.assert_allclose(item[CAMERA].permute(1, 2, 0) * 255, wanted[CAMERA], atol=4)
        np.testing.assert_allclose(item[DEPTH].permute(1, 2, 0), wanted[DEPTH], atol=2)
    return theirs


@pytest.mark.parametrize("first", [0, 1])
def test_each_continues_what_the_other_recorded(tmp_path, first):
    for episode in range(4):
        (record_with_demoreel, record_with_lerobot)[(first + episode) % 2](tmp_path / "data", episode)
    stats = assert_lerobot_reads(tmp_path / "data", 4).meta.stats
    np.testing.assert_allclose([stats["action"][name][0] for name in ("mean", "std")], [5.5, np.arange(12).std()], 1e-5)
    np.testing.assert_allclose(stats[CAMERA]["mean"].ravel() * 255, [112.5, 90, 200], atol=2)


def test_lerobot_reads_every_state_that_a_commit_goes_through(tmp_path, monkeypatch):
    record_with_demoreel(root := tmp_path / "data", 0)
    states, move = [], appending.move

    def keep_state_and_move(source, target):
        states.append(shutil.copytree(root, tmp_path / str(len(states))))
        move(source, target)

    monkeypatch.setattr(appending, "move", keep_state_and_move)
    record_with_demoreel(root, 1)
    for state in states:
        assert_lerobot_reads(state, 1)
    assert_lerobot_reads(root, 2)
