"""The kinds of file in a folder that take more than a library call: videos, pandas' pickles, tensors and stacks."""

import os

import av
import numpy as np
import pytest

import demoreel as dr
from builders.folders import LENGTHS, TASK, actions, dump, film, frames, made, steps_shown

STEPS = 20
SCENE = np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8).repeat(4, 0).repeat(4, 1)
PAN = np.stack([SCENE[step : step + 16, 2 * step : 2 * step + 32] for step in range(STEPS)])
CODECS = {
    "mjpeg": ("mjpeg", "yuvj420p", {}),
    "mpeg4": ("mpeg4", "yuv420p", {"g": "6"}),
    "mpeg4 with B-frames": ("mpeg4", "yuv420p", {"g": "6", "bf": "2"}),
    "h264 with B-frames": ("libx264", "yuv420p", {"x264-params": "keyint=7:bframes=3:b-adapt=0:scenecut=0"}),
    "h264 with open groups": ("libx264", "yuv420p", {"x264-params": "keyint=7:b-adapt=0:scenecut=0:open-gop=1"}),
    "raw": ("rawvideo", "yuv420p", {}),
    "vp9": ("libvpx-vp9", "yuv420p", {"g": "6"}),
}
VIDEOS = [(codec, suffix) for codec in list(CODECS)[:-1] for suffix in ("avi", "mkv")]


def filmed(root, codec, suffix):
    name, pixel_format, options = CODECS[codec]
    film(path := root / f"cam.{suffix}", PAN, name, pixel_format, **options)
    dump(root / "action.npy", actions(0, STEPS))
    return path


@pytest.mark.parametrize(("codec", "suffix"), [*VIDEOS, ("vp9", "webm"), ("h264 with B-frames", "mov")])
def test_any_frame_is_the_one_that_a_player_shows(tmp_path, codec, suffix):
    with av.open(str(filmed(tmp_path, codec, suffix))) as file:
        played = [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]
    camera = dr.open(tmp_path)[0]["cam"]
    np.testing.assert_array_equal(camera[:], played)
    for step in np.random.default_rng(0).permutation(STEPS).tolist():
        np.testing.assert_array_equal(camera[step], played[step])


@pytest.mark.parametrize("suffix", ["avi", "mkv"])
def test_a_video_that_is_cut_off_is_named(tmp_path, suffix):
    path = filmed(tmp_path, "raw", suffix)
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.warns(dr.DataWarning, match=f"cam.{suffix} is cut off"):
        assert "cam" not in dr.open(tmp_path).fields


def test_an_avi_file_is_encoded_again_for_lerobot(tmp_path):
    filmed(tmp_path / "data", "h264 with B-frames", "avi")
    data = dr.open(tmp_path / "data", fps=10)
    dr.convert(data, tmp_path / "out", "lerobot")
    copy = dr.open(tmp_path / "out")
    errors = np.abs(copy[0][copy.roles.cameras[0]][:][:, None] - data[0]["cam"][:].astype(int)).mean(axis=(2, 3, 4))
    assert errors.argmin(axis=1).tolist() == list(range(STEPS))


def test_a_video_of_16_bits_is_depth_as_it_was_stored(tmp_path):
    depth = np.arange(1 << 16, dtype=np.uint16).reshape(4, 128, 128)
    film(tmp_path / "depth.mkv", depth, "ffv1", "gray16le", level="3")
    dump(tmp_path / "action.npy", actions(0, 4))
    data = dr.open(tmp_path)
    assert (data.fields["depth"].kind, data.fields["depth"].unit) == ("depth", None)
    np.testing.assert_array_equal(data[0]["depth"][:][..., 0], depth)


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_pickled_pandas_table_is_read_by_its_columns(tmp_path, protocol):
    pandas = pytest.importorskip("pandas")
    for e, steps in enumerate(LENGTHS):
        x, y, z = actions(e).T
        columns = {"action_0": x, "count": range(steps), "action_1": y, "task": TASK, "action_2": z}
        columns |= {"image": list(frames(e)), "phase": pandas.Categorical(["b", "a"] * 4)[:steps]}
        columns["contact"] = pandas.array([None, *range(1, steps)], dtype="Int64")
        times = pandas.date_range("2024-05-01", periods=steps, freq="100ms", name="time")
        pandas.DataFrame(columns, times)[::-1].to_pickle(tmp_path / f"episode_{e}.pkl", protocol=protocol)
    episode = (data := dr.open(tmp_path))[1]
    assert (episode["action"][:].tolist(), steps_shown(episode["image"][:], 1)) == (actions(1).tolist(), [*range(8)])
    assert (data.fps, episode["task"][0], episode["phase"][:2].tolist()) == (10, TASK, ["b", "a"])
    assert episode["time"][0] == np.datetime64("2024-05-01", "ns").astype(np.int64)
    np.testing.assert_equal(episode["contact"][:3], [np.nan, 1, 2])


def test_tables_of_pandas_without_names_are_arrays(tmp_path):
    pandas = pytest.importorskip("pandas")
    pandas.DataFrame(actions(1)).to_pickle(tmp_path / "actions.pkl")
    pandas.Series(actions(1)[:, 1]).to_pickle(tmp_path / "reward.pkl")
    [episode] = dr.open(tmp_path)
    assert (episode["actions"][:].tolist(), episode["reward"][2]) == (actions(1).tolist(), 102.25)


def test_tensors_are_read_as_torch_saved_them(tmp_path):
    torch = pytest.importorskip("torch")
    for e, steps in enumerate(LENGTHS):
        both, image = torch.tensor(actions(e, width=5)), torch.tensor(frames(e)).permute(0, 3, 1, 2)
        odd = {"embedding": torch.ones(steps, 2).bfloat16(), "state": torch.nn.Parameter(both[:, 3:])}
        torch.save({"action": both[:, :3], "image": image} | odd, tmp_path / f"episode_{e}.pt")
    torch.save(torch.nn.Linear(20, 20).state_dict(), tmp_path / "policy.pt")
    episode = (data := dr.open(tmp_path))[2]
    assert (episode["action"][:].tolist(), steps_shown(episode["image"][:], 2)) == (actions(2).tolist(), [*range(7)])
    assert (len(data), episode["state"][1].tolist(), "embedding" in data.fields) == (3, [201.75, 202], False)


def stacked(episode, steps=10):
    """Return [steps, 2 cameras, height, width, 3]. The second camera shows the negative of the first."""
    return np.stack([frames(episode, steps), 255 - frames(episode, steps)], axis=1)


def each_step(root, e):
    for step, (action, rgb) in enumerate(zip(actions(e, 10), stacked(e), strict=True)):
        dump(root / f"ep{e}/{step}.npz", {"action": action, "rgb": rgb})


def each_episode(name, arrange=np.asarray):
    return lambda root, e: dump(root / name.format(e), {"action": actions(e, 10), "rgb": arrange(stacked(e))})


STACKS = {
    "plain": each_episode("ep{}.pkl"),
    "packed": each_episode("ep{}.npz"),
    "cameras first": each_episode("ep{}.pkl", lambda stack: stack.swapaxes(0, 1).copy()),
    "channels first": each_episode("ep{}.npz", lambda stack: stack.transpose(0, 1, 4, 2, 3)),
    "lists": each_episode("ep{}.pkl", lambda stack: list(map(list, stack))),
    "a file for each step": each_step,
}


@pytest.mark.parametrize("form", STACKS)
def test_a_stack_gives_a_field_for_each_camera(tmp_path, form):
    for e in range(2):
        STACKS[form](tmp_path, e)
    data = dr.open(tmp_path)
    assert data.roles.cameras == ("rgb/0", "rgb/1")
    np.testing.assert_array_equal(np.stack([data[1][key][:] for key in data.roles.cameras], axis=1), stacked(1))


def test_three_depth_maps_are_not_three_channels(tmp_path):
    depth = np.arange(10 * 3 * 16 * 32, dtype=np.float32).reshape(10, 3, 16, 32)
    np.savez(made(tmp_path / "ep0.npz"), action=actions(0, 10), depth=depth)
    np.testing.assert_array_equal(dr.open(tmp_path)[0]["depth/2"][:].squeeze(), depth[:, 2])


@pytest.mark.filterwarnings("error::demoreel.DataWarning")
@pytest.mark.parametrize("lost", [0, 3])
def test_the_index_of_a_pickled_table_tells_which_row_was_dropped(tmp_path, lost):
    pandas = pytest.importorskip("pandas")
    for e in range(3):
        times = pandas.date_range("2024-05-01", periods=STEPS, freq="100ms", tz="Asia/Tokyo")
        table = pandas.DataFrame({"action": list(actions(e, STEPS)), "time": times})
        film(tmp_path / f"episode_{e}/cam.mp4", frames(e, STEPS))
        (table.drop(index=lost) if e == 1 else table).to_pickle(tmp_path / f"episode_{e}/log.pkl")
    data, kept = dr.open(tmp_path), [step for step in range(STEPS) if step != lost]
    assert steps_shown(data[1]["cam"][:], 1) == (data[1]["action"][:][:, 0] - 100).tolist() == kept
    assert (data.fps, data[0]["time"][0]) == (10, times[0].value)


def test_columns_with_two_levels_keep_their_names(tmp_path):
    pandas = pytest.importorskip("pandas")
    names = pandas.MultiIndex.from_product([["state", "action"], ["x", "y"]])
    table = pandas.DataFrame(actions(1, width=4), columns=names).rename_axis("step")
    table["day", ""] = pandas.period_range("2024", periods=len(table))
    table.to_pickle(tmp_path / "episode_0.pkl")
    [episode] = data = dr.open(tmp_path)
    assert (episode["action"][2].tolist(), episode["step"][2], "day" in data.fields) == ([102.5, 102.75], 2, False)


@pytest.mark.parametrize("suffix", ["pt", "pkl"])
def test_rare_tensors_have_their_values_or_are_left_out(tmp_path, suffix):
    torch = pytest.importorskip("torch")
    action, depth = torch.tensor(actions(1)), np.arange(8 * 32 * 64, dtype=np.uint16).reshape(8, 32, 64) * 4
    tensors = {"action": action, "state": torch.complex(action, action).conj().imag, "depth": torch.from_numpy(depth)}
    tensors |= {"sparse": action.to_sparse(), "embedding": action.bfloat16()}
    path = tmp_path / f"episode_0.{suffix}"
    torch.save(tensors, path) if suffix == "pt" else dump(path, tensors)
    [episode] = data = dr.open(tmp_path)
    assert (set(data.fields), episode["state"][:].tolist()) == (
        {"action", "state", "depth", "task"},
        (-action).tolist(),
    )
    np.testing.assert_array_equal(episode["depth"][:].squeeze(), depth)


def test_no_table_or_file_of_tensors_runs_code(tmp_path):
    pandas, torch = pytest.importorskip("pandas"), pytest.importorskip("torch")

    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    pandas.DataFrame({"action": list(actions(0)), "hook": MakesFolder()}).to_pickle(table := tmp_path / "a.pkl")
    torch.save({"action": torch.tensor(actions(0)), "hook": MakesFolder()}, tensors := tmp_path / "b.pt")
    assert [dr.open(path)[0]["action"][:].tolist() for path in (table, tensors)] == [actions(0).tolist()] * 2
    assert not (tmp_path / "ran").exists()
