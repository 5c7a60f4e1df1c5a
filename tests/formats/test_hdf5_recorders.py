"""The layouts of known recorders, and what their files say of themselves."""

import json
import pickle

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import demoreel as dr
from builders import hdf5
from builders.command_line import run
from demoreel.dataset.view import view_of
from demoreel.tools.demo.recording import record


def test_robomimic(tmp_path):
    lengths = [3, 1, 4, 2, 5, 2, 6, 5, 3, 5, 8, 2]
    data = dr.open(hdf5.robomimic(tmp_path / "lift.hdf5", lengths))
    assert (data.format, data.fps) == ("hdf5", 20)
    assert [(episode.id, len(episode)) for episode in data] == [(f"demo_{n}", steps) for n, steps in enumerate(lengths)]
    assert {key: field.kind for key, field in data.fields.items()} == {
        "actions": "numeric",
        "obs/agentview_image": "image",
        "obs/state": "numeric",
        "task": "text",
    }
    for path, values in hdf5.demos(lengths).items():
        _, name, key = path.split("/", 2)
        assert_array_equal(data[int(name[5:])][key][:], values, strict=True)
    assert data[10].meta["num_samples"] == 8
    assert json.loads(data[10].meta["env_args"])["env_name"] == "Lift"
    assert (data[0].task, data[0].timestamps) == ("", None)


def test_masks_are_splits(tmp_path):
    path = hdf5.robomimic(tmp_path / "lift.hdf5", splits={"train": [2, 0], "valid": [1], "none": []})
    assert set(dr.open(path).splits) == {"train", "valid", "none"}
    assert [episode.id for episode in dr.open(path, split="train")] == ["demo_0", "demo_2"]
    with pytest.raises(dr.DataError, match="no episode of the split"):
        dr.open(path, split="none")


def test_a_pickle_reads_the_same(tmp_path):
    data = pickle.loads(pickle.dumps(dr.open(hdf5.robomimic(tmp_path / "lift.hdf5"))[1:]))
    assert_array_equal(data[0]["obs/agentview_image"][:], hdf5.frames(6, 1))


def test_the_demo_recording(tmp_path):
    record(tmp_path / "demo.hdf5", episodes=1)
    data = dr.open(tmp_path / "demo.hdf5")
    with h5py.File(tmp_path / "demo.hdf5") as file:
        demo = file["data/demo_0"]
        assert data[0].task == demo.attrs["language_instruction"]
        assert data.fields["actions"].names == tuple(demo["actions"].attrs["names"])
        for key in set(data.fields) - {"task"}:
            assert_array_equal(data[0][key][:], demo[key][:], strict=True)


def libero(path, instruction, state_width):
    states = {f"data/demo_{n}/states": hdf5.vectors(steps, state_width) for n, steps in enumerate([3, 4])}
    attributes = {
        "problem_info": json.dumps({"language_instruction": instruction}),
        "macros_image_convention": "opengl",
        "env_args": json.dumps({"env_kwargs": {"control_freq": 20}}),
    }
    hdf5.write(path, hdf5.demos([3, 4]) | states, {"data": attributes})


def test_a_libero_suite_is_one_dataset_with_a_task_per_file(tmp_path):
    for number, (name, text) in enumerate({"open": "open it", "put": '"put it down"', "turn": "turn it"}.items()):
        libero(tmp_path / f"{name}_demo.hdf5", text, state_width=40 + number)
    data = dr.open(tmp_path)
    assert [(episode.id, episode.task) for episode in data][1:3] == [
        ("open_demo/demo_1", "open it"),
        ("put_demo/demo_0", "put it down"),
    ]
    assert any("upside down" in note.text for note in view_of(data).source.notes)
    with pytest.raises(dr.DataError, match="shape differs from episode to episode"):
        data[0]["states"]


def test_isaac_lab_keeps_its_initial_state_in_meta(tmp_path):
    arrays = {}
    for number, steps in {0: 4, 2: 1, 10: 6}.items():
        arrays[f"data/demo_{number}/actions"] = hdf5.vectors(steps)
        arrays[f"data/demo_{number}/obs/actions"] = hdf5.vectors(steps, seed=1)
        arrays[f"data/demo_{number}/initial_state/robot/root_pose"] = hdf5.vectors(1, 7, number)
    env_args = json.dumps({"sim_args": {"dt": 0.01, "decimation": 5}})
    attributes = {"data": {"total": 999, "env_args": env_args}, "data/demo_10": {"success": True}}
    data = dr.open(hdf5.write(tmp_path / "d.hdf5", arrays, attributes, compression="gzip"))
    assert [episode.id for episode in data] == ["demo_0", "demo_2", "demo_10"]
    assert (list(data.fields), data.fps) == (["actions", "obs/actions", "task"], 20)
    assert data[2].meta["success"] is True
    assert_array_equal(data[2].meta["initial_state/robot/root_pose"], hdf5.vectors(1, 7, 10))
    with pytest.raises(dr.DataError, match="one row per step"):
        data[0]["initial_state/robot/root_pose"]


def test_maniskill_keeps_the_last_observation_and_its_sidecar(tmp_path):
    arrays = {}
    for number, steps in enumerate([3, 2]):
        arrays[f"traj_{number}/actions"] = hdf5.vectors(steps)
        arrays[f"traj_{number}/obs/agent/qpos"] = np.arange(steps + 1) + 10 * number
        arrays[f"traj_{number}/obs/sensor_data/base/rgb"] = hdf5.frames(steps + 1, number)
    sidecar = {"env_info": {"env_id": "PickCube-v1"}, "episodes": [{"episode_id": n, "seed": 7 + n} for n in (1, 0)]}
    (tmp_path / "trajectory.json").write_text(json.dumps(sidecar))
    data = dr.open(hdf5.write(tmp_path / "trajectory.h5", arrays))
    assert [len(episode) for episode in data] == [3, 2]
    assert_array_equal(data[1]["obs/sensor_data/base/rgb"][:], hdf5.frames(3, 1))
    last = dr.Samples(data, {"q": dr.Window("obs/agent/qpos", [0, 1, 2])})[4]
    assert (last["q"].tolist(), last["q_is_pad"].tolist()) == ([11, 12, 12], [False, False, True])
    assert (data[1].meta["seed"], data[1].meta["env_info"]) == (8, {"env_id": "PickCube-v1"})


def test_aloha_has_a_file_per_episode(tmp_path):
    for number in (10, 2, 1):
        hdf5.aloha(tmp_path / f"episode_{number}.hdf5", steps=number + 2, seed=number)
    (tmp_path / "._episode_1.hdf5").write_bytes(b"a resource fork")
    data = dr.open(tmp_path)
    assert [episode.id for episode in data] == ["episode_1", "episode_2", "episode_10"]
    batch = dr.Samples(data, {"image": dr.Window("observations/images/cam_high")}).take([18, 0, 3, 1])
    assert_array_equal(
        batch["image"], [hdf5.frames(12, 10)[11], hdf5.frames(3, 1)[0], hdf5.frames(4, 2)[0], hdf5.frames(3, 1)[1]]
    )
    assert data[0].meta == {"sim": False, "compress": False}
    assert dr.open(tmp_path / "episode_2.hdf5")[0].id == "episode_2"


@pytest.mark.parametrize(("stored", "order"), [((255, 0, 0), None), ((255, 0, 0), "rgb"), ((0, 0, 255), "bgr")])
def test_f8_padded_jpeg_frames_in_either_channel_order(tmp_path, stored, order):
    jpegs = [hdf5.jpeg(stored, quality=100), hdf5.jpeg(stored, quality=80)]
    assert len(jpegs[0]) != len(jpegs[1])
    data = dr.open(hdf5.aloha(tmp_path / "episode_0.hdf5", jpegs=jpegs), channel_order=order)
    red = np.full((2, 16, 24, 3), (255, 0, 0))
    np.testing.assert_allclose(data[0]["observations/images/cam_high"][:], red, atol=3)
    shown = run("info", data.path, *(["--channel-order", order] if order else [])).out
    assert ("if red and blue look swapped" in shown) == (order is None)
    assert data[0].meta["compress_len"].tolist() == [[len(jpegs[0]), len(jpegs[1])]]


@pytest.mark.parametrize(
    ("flip", "expected"), [(None, [[1, 2], [3, 4]]), ("vertical", [[3, 4], [1, 2]]), ("both", [[4, 3], [2, 1]])]
)
def test_f9_upside_down_frames_are_turned_only_on_request(tmp_path, flip, expected):
    image = np.array([[[1, 2], [3, 4]]], np.uint8)[..., None].repeat(3, axis=3)
    arrays = {"data/demo_0/actions": hdf5.vectors(1), "data/demo_0/obs/agentview_rgb": image}
    path = hdf5.write(tmp_path / "d.hdf5", arrays, {"data": {"macros_image_convention": "opengl"}})
    assert dr.open(path, flip=flip)[0]["obs/agentview_rgb"][0, :, :, 0].tolist() == expected


@pytest.mark.parametrize(
    ("arrays", "attributes"),
    [
        ({}, {"demo_0": {"ep_meta": json.dumps({"lang": "wipe"})}}),
        ({}, {"demo_0": {"language_instruction": np.bytes_("wipe")}, "/": {"task": "for all"}}),
        ({}, {"/": {"task_description": "wipe"}}),
        ({}, {"demo_0/metadata": {"instruction": "wipe"}}),
        ({"demo_0/language_instruction": "wipe"}, {}),
        ({"demo_0/language_raw": [b"wipe"]}, {}),
        ({"demo_0/obs/instruction": np.array([b"wipe", b"wipe", b"rinse"], "S100")}, {}),
        ({"demo_0/task": [7, 7, 7]}, {"/": {"prompt": "wipe"}}),
    ],
)
def test_task_text(tmp_path, arrays, attributes):
    data = dr.open(hdf5.write(tmp_path / "d.h5", {"demo_0/actions": hdf5.vectors(3)} | arrays, attributes))
    assert data[0].task == "wipe"
    assert ("stored/task" in data.fields) == ("demo_0/task" in arrays)


@pytest.mark.parametrize(
    ("attributes", "fps"),
    [
        ({"fps": 30}, 30),
        ({"fps": [12.5]}, 12.5),
        ({"fps": 0}, None),
        ({"fps": "fast"}, None),
        ({"env_args": "{"}, None),
    ],
)
def test_frame_rate(tmp_path, attributes, fps):
    assert dr.open(hdf5.write(tmp_path / "d.h5", {"action": hdf5.vectors(3)}, {"/": attributes})).fps == fps


def test_files_that_differ_in_frame_rate_have_none(tmp_path):
    for fps in (10, 30):
        hdf5.write(tmp_path / f"{fps}.h5", {"action": hdf5.vectors(3)}, {"/": {"fps": fps}})
    assert dr.open(tmp_path).fps is None


@pytest.mark.parametrize(
    ("times", "are_seconds"),
    [([1.7e9, 1.7e9 + 0.02, 1.7e9 + 0.04], True), ([0.0, 33.0, 66.0], False), ([0, 1, 2], False), ([0.0] * 3, False)],
)
def test_timestamps_are_taken_only_if_they_look_like_seconds(tmp_path, times, are_seconds):
    found = dr.open(hdf5.write(tmp_path / "d.h5", {"action": hdf5.vectors(3), "timestamp": times}))[0].timestamps
    assert found.tolist() == times if are_seconds else found is None
