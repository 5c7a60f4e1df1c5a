"""An output keeps its source's meaning, for as long as it holds what was written."""

import json
import pickle
import shutil
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import demoreel as dr
from builders import episodes
from demoreel.dataset.view import view_of

FIXTURES = Path(__file__).parents[1] / "fixtures"
OUTPUTS = ["pack", "lerobot", "lerobot-v2.1", "rlds", "hdf5"]
RED = np.full((4, 16, 16, 3), (200, 20, 20), np.uint8)
PHRASES = "delta xyz, position gripper closed=1 open=-1"


def described(folder):
    values = np.arange(16, dtype="f4").reshape(4, 4)
    data = episodes.dataset(folder, [{"cmd": values, "obs/q": -values, "obs/top": RED[..., ::-1]}] * 2)
    facts = {"units": {"obs/q": "deg"}, "dimensions": {"cmd": PHRASES}, "channel_order": {"obs/top": "bgr"}}
    return data.describe(action="cmd", state="obs/q", fps=10, **facts)


def written(data, path, to):
    return Path(dr.pack(data, path) if to == "pack" else dr.convert(data, path, to))


def assert_described(data):
    (action,), (state,), (camera,) = data.roles
    assert (data.fps, data.fields[state].unit, data.fields[action].dimensions[3].closed) == (10, "deg", 1)
    assert view_of(data).source.meaning.origins["dimensions", action] == "user"
    assert_red(data, camera)


def assert_red(data, camera):
    assert np.abs(data[0][camera][0].astype(int) - RED[0]).max() < 10


@pytest.mark.parametrize("to", OUTPUTS)
def test_meaning_comes_back_and_colours_are_corrected_once(tmp_path, to):
    path = written(described(tmp_path), tmp_path / "out", to)
    data = dr.open(path)
    (camera,) = data.roles.cameras
    assert_described(data)
    assert_described(dr.open(dr.pack(data, tmp_path / "again")))
    assert_red(dr.open(path, channel_order="bgr"), camera)
    for order in ("bgr", "rgb"):
        assert_red(data.edit(channel_order={camera: order}), camera)
    assert_red(data.describe(channel_order={camera: "bgr"}), camera)
    assert "demoreel_meaning" not in data[0].meta


@pytest.mark.parametrize("to", OUTPUTS)
def test_a_description_takes_back_the_correction_of_an_outputs_colours(tmp_path, to):
    data = dr.open(written(described(tmp_path), tmp_path / "out", to))
    (camera,) = data.roles.cameras
    undone = data.describe(channel_order={camera: "rgb"})
    for view in (undone, pickle.loads(pickle.dumps(undone)), dr.open(dr.pack(undone, tmp_path / "again"))):
        assert np.abs(view[0][camera][0].astype(int) - RED[0, ..., ::-1]).max() < 10
        assert_red(view.describe(channel_order={camera: "bgr"}), camera)
        assert_red(view.edit(channel_order={camera: "bgr"}), camera)


def test_one_order_for_an_output_of_two_orders_is_refused(tmp_path):
    data = described(tmp_path)
    both = dr.open(dr.pack(dr.merge([data, data.describe(channel_order={"obs/top": "rgb"})]), tmp_path / "out"))
    with pytest.raises(ValueError, match="different colour orders"):
        both.describe(channel_order={"obs/top": "rgb"})


def test_the_table_does_not_correct_an_output_that_has_its_sources_name(tmp_path):
    data = described(tmp_path).edit(rename={"obs/top": "observation/hand_image"})
    output = dr.open(dr.convert(data, tmp_path / "berkeley_autolab_ur5", "rlds"))
    assert_red(output, "observation/hand_image")
    assert view_of(output).source.meaning.recorder is None


def test_features_are_no_cameras_and_no_state(tmp_path):
    data = episodes.dataset(tmp_path, [{"action": np.zeros((4, 2)), "obs": RED}])
    features = dr.open(dr.embed(data, tmp_path / "out", lambda frames: frames.mean(axis=(1, 2))))
    assert (data.roles.cameras, features.roles) == (("obs",), (("action",), (), ()))


def scale_hdf5(path):
    with h5py.File(path, "r+") as file:
        for demo in file["data"].values():
            demo["actions"][...] *= 2


def scale_parquet(path):
    for file in path.glob("data/*/*.parquet"):
        table = pq.read_table(file)
        scaled = pa.array([[2 * x for x in row] for row in table["action"].to_pylist()], table["action"].type)
        pq.write_table(table.set_column(table.column_names.index("action"), "action", scaled), file)


def swap_shards(path):
    other = described(path.parent / "other").describe(action="obs/q", state="cmd")
    for shard in Path(dr.convert(other, path.parent / "other" / path.name, "rlds")).glob("*.tfrecord*"):
        shutil.copy(shard, path)


@pytest.mark.parametrize(("to", "change"), [("hdf5", scale_hdf5), ("lerobot", scale_parquet), ("rlds", swap_shards)])
def test_a_meaning_is_not_believed_once_the_values_have_changed(tmp_path, to, change):
    path = written(described(tmp_path), tmp_path / "out", to)
    assert_described(dr.open(path))
    change(path)
    data = dr.open(path, channel_order="bgr")
    assert not any(field.unit or field.dimensions for field in data.fields.values())
    assert any("has changed since" in note.text for note in view_of(data).source.notes)
    assert_red(data, data.roles.cameras[0])


def test_a_split_that_another_tool_adds_changes_nothing(tmp_path):
    path = written(described(tmp_path), tmp_path / "out", "hdf5")
    with h5py.File(path, "r+") as file:
        file["mask/train"] = np.array(["demo_0"], "S")
    assert_described(dr.open(path))


@pytest.mark.parametrize(("text", "words"), [("{", "damaged"), ('{"version": 1}', "damaged"), ('{"version": 2}', "2")])
def test_a_meaning_that_cannot_be_read_is_reported(tmp_path, text, words):
    path = written(described(tmp_path), tmp_path / "out", "rlds")
    (path / "demoreel-meaning.json").write_text(text)
    with pytest.warns(dr.DataWarning, match=words):
        assert dr.open(path).fps is None


@pytest.mark.parametrize("name", ["pack", "lerobot", "rlds", "data.hdf5"])
def test_version_1_stays_readable(name):
    assert_described(dr.open(FIXTURES / "meaning_v1" / name))


def test_an_output_is_not_up_to_date_after_another_description(tmp_path):
    data = described(tmp_path)
    other = data.describe(units={"obs/q": "rad"})
    assert [dr.open(dr.pack(one, tmp_path / "pack")).fields["obs/q"].unit for one in (data, other)] == ["deg", "rad"]
    dr.convert(data, tmp_path / "out", "hdf5")
    with pytest.raises(FileExistsError, match="not known to be this conversion"):
        dr.convert(other, tmp_path / "out", "hdf5")


def test_a_pack_with_sorted_joints_is_replaced_without_being_taken_for_the_only_copy(tmp_path):
    folder = shutil.copytree(FIXTURES / "sorted_joints_v1", tmp_path / "old")
    assert "meaning" not in json.loads((folder / "pack" / "demoreel-pack.json").read_text())
    data = dr.open(folder / "arm.bag")
    assert dict(dr.open(folder / "pack").fields) != dict(data.fields)
    assert dict(dr.open(dr.pack(data, folder / "pack")).fields) == dict(data.fields)
