"""Sound datasets, in the many ways that recorders write them."""

import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import demoreel as dr
from builders.lerobot import CAMERA, Built, grey, png
from demoreel.dataset.field import Field
from demoreel.dataset.view import view_of
from demoreel.formats.lerobot.tables import to_numpy

IMAGE = "observation.images.wrist"


def whole(data, key):
    return np.concatenate([episode[key][:] for episode in data])


@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
def test_each_version_reads(tmp_path, version):
    data = pickle.loads(pickle.dumps(dr.open(Built(tmp_path, version=version).root)))
    assert (data.format, data.fps, data.splits) == ("lerobot", 30, ("train",))
    assert [(e.id, len(e), e.task) for e in data] == [("0", 3, "pick"), ("1", 4, "place"), ("2", 5, "pick")]
    assert data[1].meta["tasks"] == ["place"]
    assert whole(data, "action").tolist() == [[row, -row] for row in range(12)]
    np.testing.assert_allclose(whole(data, CAMERA).mean((1, 2, 3)), grey(range(12)), atol=2)
    np.testing.assert_allclose(data[1].timestamps, np.arange(4) / 30, atol=1e-6)


def test_splits_are_ranges_of_episode_numbers(tmp_path):
    Built(tmp_path, camera=False).set_info(splits={"train": "0:2", "val": "2:100", "share": "20%"})
    assert dr.open(tmp_path).splits == ("train", "val")
    assert [[e.id for e in dr.open(tmp_path, split=name)] for name in ("train", "val")] == [["0", "1"], ["2"]]


@pytest.mark.parametrize("names", [["x", "y"], [["x", "y"]], {"motors": ["x", "y"]}, {"y": 1, "x": 0}, ["axis"], None])
def test_names(tmp_path, names):
    Built(tmp_path, camera=False).set_feature("action", names=names)
    assert dr.open(tmp_path).fields["action"].names == (None if names in (["axis"], None) else ("x", "y"))


def test_what_is_stored_wins_over_what_is_declared(tmp_path):
    built = Built(tmp_path, files=[[2], [1]])
    built.set_feature("action", shape=[7], dtype="int8")
    built.set_feature(CAMERA, shape=[3, 480, 640])
    built.set_column(1, "action", [[0.1, 0.2]])
    data = dr.open(tmp_path)
    assert whole(data, "action").tolist() == [[0, 0], [1, -1], [0.1, 0.2]]
    assert data.fields[CAMERA].shape == data[0][CAMERA][0].shape == (16, 32, 3)


def test_a_column_that_is_no_field_says_why(tmp_path):
    Built(tmp_path, files=[[1]], camera=False).set_column(0, "events", [[{"role": "user"}]])
    with pytest.raises(dr.DataError, match="neither numbers, text nor images"):
        dr.open(tmp_path)[0]["events"]


@pytest.mark.parametrize("width", [2, 300], ids=["held whole", "read by row"])
def test_null_floats_are_nan_and_padding(tmp_path, width):
    rows = [None, [1.0] * width, [2.0] * (width - 1) + [None], [3.0] * width]
    Built(tmp_path, files=[[4]], camera=False).set_column(0, "force", rows)
    sample = dr.Samples(dr.open(tmp_path), {"force": dr.Window("force", offsets=range(4))})[0]
    np.testing.assert_array_equal(sample["force"][:, [0, -1]], [[np.nan] * 2, [1, 1], [2, np.nan], [3, 3]])
    assert sample["force_is_pad"].tolist() == [True, False, True, False]


def _pair_or_null(values):
    return st.none() | st.lists(values, min_size=2, max_size=2)


@given(st.lists(_pair_or_null(_pair_or_null(st.none() | st.floats(-9, 9))), min_size=1), st.integers(0), st.booleans())
def test_nested_rows_equal_pythons_view_of_them(rows, start, is_fixed):
    size, start = 2 if is_fixed else -1, start % len(rows)
    array = pa.array(rows, pa.list_(pa.list_(pa.float64(), size), size)).slice(start)
    expected = np.array([[pair or [None] * 2 for pair in row or [None] * 2] for row in rows[start:]], float)
    values = to_numpy(array, Field((2, 2), np.dtype(float)), "")
    np.testing.assert_array_equal(np.asarray(values), expected)
    np.testing.assert_array_equal(np.ma.getmaskarray(values), np.isnan(expected))


def test_tasks_are_found_by_index_under_either_column_name(tmp_path):
    Built(tmp_path, files=[[3]], camera=False).set_column(0, "task_index", [7, 2, 7])
    pq.write_table(pa.table({"task_index": [7, 2], "__index_level_0__": ["a", "b"]}), tmp_path / "meta/tasks.parquet")
    assert dr.open(tmp_path)[0]["task"][:].tolist() == ["a", "b", "a"]


def test_without_task_index_an_episode_has_the_task_it_lists(tmp_path):
    Built(tmp_path, files=[[1, 1]], camera=False).set_column(0, "task_index", None)
    assert [episode.task for episode in dr.open(tmp_path)] == ["pick", "place"]


def test_modality_slices_are_fields(tmp_path):
    Built(tmp_path, files=[[2]], camera=False).set_column(0, "action", [[1.0, 2.0], [None, 4.0]])
    modality = {
        "action": {"arm": {"start": 0, "end": 1}, "hand": {"start": 1, "end": 2}, "leg": {"start": 1, "end": 5}},
        "state": {"both": {"start": 0, "end": 2, "original_key": "action"}},
    }
    (tmp_path / "meta/modality.json").write_text(json.dumps(modality))
    data = dr.open(tmp_path)
    sample = dr.Samples(data, {part: dr.Window(f"action.{part}", offsets=[0, 1]) for part in ("arm", "hand")})[0]
    assert sample["hand"].tolist() == [[2], [4]]
    assert (sample["arm_is_pad"].tolist(), sample["hand_is_pad"].tolist()) == ([False, True], [False, False])
    assert (data.fields["action.hand"].names, data[0]["state.both"][0].tolist()) == (("y",), [1, 2])
    with pytest.raises(dr.DataError, match="1:5 of 'action', which has 2 values"):
        data[0]["action.leg"]


@pytest.fixture
def pictures(tmp_path):
    """Two files of several row groups: one in Hugging Face's struct, one in plain binary."""
    built = Built(tmp_path / "data", camera=False)
    frames = np.random.default_rng(0).integers(256, size=(12, 5, 6, 3), dtype=np.uint8)
    built.set_column(0, IMAGE, [{"bytes": png(frame), "path": "frame.png"} for frame in frames[:7]])
    built.set_column(1, IMAGE, [png(frame) for frame in frames[7:]])
    return built.root, frames


@pytest.mark.parametrize("is_writable", [True, False])
def test_images_in_parquet(pictures, tmp_path, monkeypatch, is_writable):
    root, frames = pictures
    if not is_writable:
        (tmp_path / "file").touch()
        monkeypatch.setenv("DEMOREEL_CACHE", str(tmp_path / "file/cache"))
    data, order = dr.open(root), np.array([11, 0, 6, 3, 3, 7, 2])
    np.testing.assert_array_equal(dr.Samples(data, {"x": dr.Window(IMAGE)}).take(order)["x"], frames[order])
    assert list(view_of(data).source.columns[IMAGE].encoded(order)) == [png(frame) for frame in frames[order]]


def test_images_outlast_a_cleared_cache(pictures, cache):
    root, frames = pictures
    data = dr.open(root)
    np.testing.assert_array_equal(whole(data, IMAGE), frames)
    for entry in cache.glob("*/*.entry"):
        entry.write_bytes(b"")
    np.testing.assert_array_equal(whole(data, IMAGE), frames)


def test_a_damaged_copy_of_an_image_is_noticed_when_it_is_read_and_not_before(pictures, cache):
    root, frames = pictures
    whole(dr.open(root), IMAGE)
    (entry,) = (entry for entry in cache.glob("*/*.entry") if png(frames[1]) in entry.read_bytes())
    damaged = entry.read_bytes().replace(png(frames[1]), png(frames[2]))
    entry.write_bytes(damaged)
    images = dr.open(root)[0][IMAGE]
    np.testing.assert_array_equal(images[0], frames[0])
    assert entry.read_bytes() == damaged
    np.testing.assert_array_equal(images[:], frames[:3])
    assert png(frames[1]) in entry.read_bytes()


def test_episode_lists_may_have_any_name(tmp_path):
    built = Built(tmp_path)
    for file in range(2):
        built.episode_list(file).rename(built.episode_list(file).with_name(f"file_{file:03d}.parquet"))
    data = dr.open(tmp_path)
    assert (view_of(data).source.missing, data[2].meta["length"], len(data[2][CAMERA][:])) == ([], 5, 5)


def test_depth_images_keep_their_sixteen_bits(tmp_path):
    depth = np.array([[0, 1], [1234, 65535]], np.uint16)
    Built(tmp_path, files=[[1]], camera=False).set_column(0, "observation.depth", [png(depth)])
    data = dr.open(tmp_path)
    assert data.fields["observation.depth"].kind == "depth"
    np.testing.assert_array_equal(data[0]["observation.depth"][0], depth[..., None], strict=True)


def test_a_second_open_reads_no_parquet(pictures):
    script = f"""
import sys, demoreel as dr
episode = dr.open(sys.argv[1])[2]
print(episode["action"][0, 0], episode.task, episode["{IMAGE}"][0].shape, "pyarrow" in sys.modules)
"""
    runs = [subprocess.check_output([sys.executable, "-c", script, pictures[0]], text=True).strip() for _ in range(2)]
    assert runs == ["7.0 pick (5, 6, 3) True", "7.0 pick (5, 6, 3) False"]


def test_a_changed_file_is_noticed(tmp_path):
    built = Built(tmp_path, files=[[1], [1]])
    assert dr.open(tmp_path)[1]["action"][0].tolist() == [1, -1]
    assert dr.open(tmp_path)[0][CAMERA][0].mean() < 2
    built.set_column(1, "action", [[5.0, 6.0]])
    shutil.copy(built.video(1), built.video(0))
    assert dr.open(tmp_path)[1]["action"][0].tolist() == [5, 6]
    assert dr.open(tmp_path)[0][CAMERA][0].mean() > 4


@pytest.mark.parametrize(("episodes", "error"), [([0, 1], TypeError), ("0:2", ValueError)])
def test_lerobots_own_way_to_choose_episodes_is_not_ignored(tmp_path, episodes, error):
    Built(tmp_path, camera=False)
    with pytest.raises(error, match=r"use dr\.open\(path\)\.select"):
        dr.open(tmp_path, episodes=episodes)


def test_opening_one_file_names_the_folder_to_open(tmp_path):
    built = Built(tmp_path / "pick")
    for path in (built.table(0), built.video(0)):
        with pytest.raises(dr.DataError, match=r"Open its folder, .*pick\.$"):
            dr.open(path)
