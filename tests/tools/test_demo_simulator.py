import json

import h5py
import numpy as np
import pytest

from demoreel.tools.demo.recording import record
from demoreel.tools.demo.render import render
from demoreel.tools.demo.simulator import Simulator, expert_actions


def play(simulator, actions):
    return np.stack([simulator.step(action)["eef_pos"] for action in actions])


def test_expert_grasps_every_target_smoothly():
    tasks, lengths = set(), set()
    for seed in range(100):
        simulator = Simulator(seed)
        actions = expert_actions(simulator, seed)
        assert not simulator.succeeded
        assert np.abs(np.diff(np.vstack([simulator.joints, actions])[:, :3], axis=0)).max() < 0.15
        path = play(simulator, actions)
        assert simulator.succeeded
        assert np.linalg.norm(path[-1] - simulator.target.centre) < 0.001
        assert actions[[0, -1], 3].tolist() == [0, 1]
        tasks.add(simulator.task)
        lengths.add(len(actions))
    assert tasks == {"reach for the red cube", "reach for the blue ball", "reach for the green cone"}
    assert 40 <= min(lengths) < 45 and 62 < max(lengths) <= 70


def test_success_needs_closed_fingers():
    simulator = Simulator()
    play(simulator, expert_actions(simulator) * [1, 1, 1, 0])
    assert not simulator.succeeded


def test_success_needs_the_named_prop():
    simulator = Simulator()
    play(simulator, expert_actions(simulator))
    simulator.target = next(prop for prop in simulator.props if prop != simulator.target)
    assert not simulator.succeeded


def test_reset_restores_the_scene():
    simulator = Simulator(3)
    observation, frame = simulator.observe(), render(simulator)
    play(simulator, expert_actions(simulator))
    assert not np.array_equal(render(simulator), frame)
    np.testing.assert_equal(simulator.reset(3), observation)
    np.testing.assert_array_equal(render(simulator), frame)


@pytest.mark.parametrize("action", [[0.0], [0.0, 0.0, np.nan, 0.0]])
def test_malformed_actions_are_refused(action):
    with pytest.raises(ValueError, match="shoulder, elbow, wrist, gripper"):
        Simulator().step(action)


def test_every_prop_shows_in_a_thumbnail():
    thumbnail = render(Simulator()).reshape(32, 4, 32, 4, 3).mean(axis=(1, 3))
    for channel in range(3):
        lead = thumbnail[..., channel] - np.delete(thumbnail, channel, axis=-1).max(axis=-1)
        assert (lead > 60).sum() >= 2


def test_recording_has_robomimic_layout(tmp_path):
    path = tmp_path / "demo.hdf5"
    existed = []
    record(path, episodes=6, on_episode=lambda: existed.append(path.exists()))
    assert existed == [False] * 6
    assert list(tmp_path.iterdir()) == [path]

    with h5py.File(path) as file:
        data = file["data"]
        assert file["mask/train"][:].tolist() == [b"demo_0", b"demo_1", b"demo_2", b"demo_3", b"demo_4"]
        assert file["mask/valid"][:].tolist() == [b"demo_5"]
        assert json.loads(data.attrs["env_args"]) == {"env_name": "PlanarReach", "env_kwargs": {"control_freq": 20}}
        assert data.attrs["total"] == sum(len(demo["actions"]) for demo in data.values())
        for demo in data.values():
            steps = demo.attrs["num_samples"]
            assert demo.attrs["language_instruction"].startswith("reach for the ")
            for key in ("actions", "obs/joint_pos", "obs/eef_pos", "obs/target_pos"):
                assert demo[key].shape == (steps, len(demo[key].attrs["names"]))
                assert demo[key].dtype == np.float32
            assert demo["dones"][:].tolist() == [0] * (steps - 1) + [1]
            assert (demo["rewards"][0], demo["rewards"][steps - 1]) == (0, 1)
            frames = demo["obs/camera_image"]
            assert (frames.shape, frames.dtype) == ((steps, 128, 128, 3), np.uint8)
            assert (frames.chunks, frames.compression) == ((1, 128, 128, 3), "gzip")


def test_observations_precede_their_actions(tmp_path):
    record(tmp_path / "demo.hdf5", episodes=1)
    with h5py.File(tmp_path / "demo.hdf5") as file:
        joints, actions = file["data/demo_0/obs/joint_pos"][:], file["data/demo_0/actions"][:]
    simulator = Simulator()
    simulator.joints = joints[15]
    np.testing.assert_allclose(simulator.step(actions[15])["joint_pos"], joints[16], atol=1e-6)


def test_seed_decides_the_recording(tmp_path):
    for name, seed in [("first", 0), ("again", 0), ("other", 1)]:
        record(tmp_path / name, episodes=1, seed=seed)
    assert (tmp_path / "first").read_bytes() == (tmp_path / "again").read_bytes() != (tmp_path / "other").read_bytes()


def test_interrupted_recording_leaves_nothing(tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        record(tmp_path / "demo.hdf5", on_episode=interrupt)
    assert not list(tmp_path.iterdir())


def test_existing_file_is_refused_before_any_work(tmp_path):
    path = tmp_path / "demo.hdf5"
    path.write_text("precious")
    with pytest.raises(FileExistsError, match="already exists"):
        record(path, on_episode=lambda: pytest.fail("recorded an episode"))
    assert path.read_text() == "precious"


def test_file_that_appears_during_recording_is_kept(tmp_path):
    path = tmp_path / "demo.hdf5"
    with pytest.raises(FileExistsError):
        record(path, episodes=1, on_episode=lambda: path.write_text("precious"))
    assert path.read_text() == "precious"
    assert list(tmp_path.iterdir()) == [path]


def test_empty_recording_is_refused(tmp_path):
    with pytest.raises(ValueError, match="at least 1 episode"):
        record(tmp_path / "demo.hdf5", episodes=0)
