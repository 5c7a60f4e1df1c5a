import errno
import fractions
import json
import pickle

import numpy as np
import pytest

import demoreel as dr
from builders.scenes import START, random_frames, write_frame, write_scene
from demoreel.dataset.view import view_of
from demoreel.formats.scenes import reader
from demoreel.storage.file_errors import unreadable
from demoreel.storage.pickles import Pickled


def numbered(count, **more):
    return [{"joint": np.full(2, 10.0 + n), "image": np.full((20, 20, 3), n, np.uint8), **more} for n in range(count)]


def open_partly(path, message):
    with pytest.warns(dr.DataWarning, match=message) as caught:
        data = dr.open(path)
    assert len(caught) == 1
    return data


@pytest.mark.parametrize("protocol", [None, 2, 3, 4, 5])
def test_values_equal_what_was_saved(tmp_path, protocol):
    frames = random_frames(4)
    frames[1]["image"] = np.asfortranarray(frames[1]["image"])
    frames[2]["image"] = np.ascontiguousarray(frames[2]["image"].transpose(2, 0, 1)).transpose(1, 2, 0)
    frames[2]["depth"] = frames[2]["depth"].astype(">f8")
    frames[3]["robot_left"] = frames[3]["robot_left"].astype(">f8")
    write_scene(tmp_path / "scene1", frames, protocol=protocol)
    data = dr.open(tmp_path)
    assert (data.format, data.fps) == ("scenes", None)
    assert [data.fields[key].kind for key in ("image_up", "depth", "image_rep")] == ["image", "depth", "numeric"]
    for key, first in frames[0].items():
        expected = np.stack([frames[step][key] for step in (3, 1, 1, 0, 2)]).astype(first.dtype)
        np.testing.assert_array_equal(data[0][key][[3, 1, 1, 0, 2]], expected, strict=True)


def test_scenes_come_in_natural_order_without_strays(tmp_path):
    for name in ("scene10", "scene2", "scenes_old"):
        write_scene(tmp_path / name, numbered(2))
    (tmp_path / "scene3").write_text("a file")
    assert [episode.id for episode in dr.open(tmp_path)] == ["scene2", "scene10"]
    assert [episode.id for episode in dr.open(tmp_path / "scene10")] == ["scene10"]


def test_frames_are_trimmed_and_sorted_with_repeats_kept(tmp_path):
    times = [70, 0, 20, 99, 20, 45]
    paths = write_scene(tmp_path / "scene1", numbered(6), times, start_time=START + 20, stop_time=START + 70)
    paths[1].unlink()  # trimmed away, so not missed
    episode = dr.open(tmp_path)[0]
    assert episode["joint"][:, 0].tolist() == [14, 14, 15, 10]
    assert episode.timestamps.tolist() == [1690000000.02, 1690000000.02, 1690000000.045, 1690000000.07]
    assert (episode["time"][:] - START).tolist() == [20, 20, 45, 70]
    assert (episode.meta["user"], episode.task) == ("ada", "")


def test_raw_in_the_wild_frames(tmp_path):
    write_scene(tmp_path / "scene1", [{"encoder_left": np.arange(8.0), "encoder_right": np.ones(8)}])
    data = dr.open(tmp_path)
    assert set(data.fields) == {"timestamp", "time", "encoder_left", "encoder_right", "task"}
    assert data[0]["encoder_left"][0].tolist() == list(range(8))


def test_python_values_and_nested_keys(tmp_path):
    shared = {"arm": {"pose": [1.0, 2.0], "ok": True}, "timestamp": np.int16(3), "ragged": [[1], [1, 2]]}
    write_scene(tmp_path / "scene1", [{**shared, "note": "né", "force": 0}, {**shared, "note": "b", "force": 0.5}])
    episode = dr.open(tmp_path)[0]
    found = {key: episode[key][:].tolist() for key in ("arm/pose", "arm/ok", "stored/timestamp", "note", "force")}
    assert found == {
        "arm/pose": [[1, 2], [1, 2]],
        "arm/ok": [True, True],
        "stored/timestamp": [3, 3],
        "note": ["né", "b"],
        "force": [0, 0.5],
    }
    assert type(episode["note"][0]) is str
    with pytest.raises(dr.DataError, match="'ragged' is not read as a field"):
        episode["ragged"]


DAMAGE = {
    "is missing": lambda path: path.unlink(),
    "is cut off": lambda path: path.write_bytes(path.read_bytes()[:-700]),
    "is empty": lambda path: path.write_bytes(b""),
    "holds a plain array": lambda path: np.save(path, np.ones(3)),
    "holds no dict": lambda path: path.write_bytes(pickle.dumps([1])),
    "is a pickle that names 'fractions.Fraction'": lambda path: write_frame(path, {"a": fractions.Fraction(1, 2)}),
}


@pytest.mark.parametrize("step", [0, 2, 3])
@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_frame_costs_only_its_own_step(tmp_path, cause, step):
    write_scene(tmp_path / "scene1", numbered(2))
    path = write_scene(tmp_path / "scene2", numbered(4))[step]
    DAMAGE[cause](path)
    episode = open_partly(tmp_path, f"{path.name} {cause}")[1]
    others = [other for other in range(4) if other != step]
    assert episode["joint"][others, 0].tolist() == [10 + other for other in others]
    assert episode["image"][others, 0, 0, 0].tolist() == others
    for key in ("joint", "image"):
        with pytest.raises(dr.DataError, match=f"scene2, step {step}.*{path.name} {cause}"):
            episode[key][:]


def test_damage_that_keeps_the_size_is_found_on_reading(tmp_path):
    write_scene(tmp_path / "scene1", numbered(2))
    path = write_scene(tmp_path / "scene2", numbered(3))[1]
    path.write_bytes(bytes(path.stat().st_size))
    data = dr.open(tmp_path)
    assert data[0]["joint"][1, 0] == 11
    for key in ("joint", "image"):
        with pytest.raises(dr.DataError, match=f"{path.name} is not a readable pickle"):
            data[1][key][1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"timestamps": [1', "is not valid JSON"),
        ("[]", "holds a JSON list"),
        ('{"timestamps": [1], "start_time": 0}', "lacks the entry 'stop_time'"),
        ('{"timestamps": ["1"], "start_time": 0, "stop_time": 2}', "holds an unexpected value"),
        ('{"timestamps": [1], "start_time": null, "stop_time": 2}', "holds an unexpected value"),
        ('{"timestamps": [], "start_time": 0, "stop_time": 2}', "lists no frame"),
        ('{"timestamps": [5], "start_time": 0, "stop_time": 2}', "lists no frame"),
        (None, "is missing"),
    ],
)
def test_a_scene_with_bad_metadata_is_left_out(tmp_path, text, cause):
    write_scene(tmp_path / "scene1", numbered(2))
    meta = tmp_path / "scene1/meta.json"
    meta.unlink() if text is None else meta.write_text(text)
    with pytest.raises(dr.DataError, match=f"scene1.meta.json {cause}"):
        dr.open(tmp_path)
    write_scene(tmp_path / "scene2", numbered(2))
    assert [episode.id for episode in open_partly(tmp_path, f"scene1.meta.json {cause}")] == ["scene2"]


def test_a_scene_without_its_frames_is_left_out(tmp_path):
    write_scene(tmp_path / "scene1", numbered(1))[0].unlink()
    write_scene(tmp_path / "scene2", numbered(1))
    assert len(open_partly(tmp_path, "scene1 is left out, as no frame is readable")) == 1


def test_a_key_that_some_frames_lack_or_shape_otherwise(tmp_path):
    write_scene(tmp_path / "scene1", [*numbered(2, grip=np.ones(2)), *numbered(1, grip=np.ones(3))])
    write_scene(tmp_path / "scene2", numbered(2))
    data = open_partly(tmp_path, "scene2, 2 of 2 frames: .* has no value for 'grip'")
    assert data[0]["grip"][:2].tolist() == [[1, 1], [1, 1]]
    with pytest.raises(dr.DataError, match=r"100\.npy has 'grip' as float64 \(3,\)"):
        data[0]["grip"][2]
    with pytest.raises(dr.DataError, match="has no value for 'grip'"):
        data[1]["grip"][0]


def test_pictures_of_two_sizes_resize_to_one(tmp_path):
    write_scene(tmp_path / "scene1", numbered(2))
    write_scene(tmp_path / "scene2", [{**numbered(1)[0], "image": np.full((30, 40, 3), 9, np.uint8)}])
    samples = dr.Samples(dr.open(tmp_path), {"image": dr.Window("image", size=(4, 4))})
    assert samples.take(range(3))["image"][:, 0, 0, 0].tolist() == [0, 1, 9]


def test_the_index_is_cached_per_scene(tmp_path, monkeypatch, cache):
    write_scene(tmp_path / "scene1", numbered(3))
    paths = write_scene(tmp_path / "scene2", numbered(2))
    listing = sorted(tmp_path.rglob("*"))
    dr.open(tmp_path)[0]["joint"][:]
    walked = set()
    monkeypatch.setattr(reader, "Pickled", lambda file: walked.add(file.path) or Pickled(file))
    assert dr.open(tmp_path)[1]["image"][1, 0, 0, 0] == 1
    assert not walked
    write_frame(paths[1], {"time": 0, **numbered(8)[7]})
    assert dr.open(tmp_path)[1]["joint"][:, 0].tolist() == [10, 17]
    assert walked == set(map(str, paths))
    assert sorted(tmp_path.rglob("*")) == listing


def test_a_passing_disk_error_is_not_cached(tmp_path, monkeypatch):
    def fail(file):
        raise unreadable(file.path, OSError(errno.EIO, "Input/output error"))

    write_scene(tmp_path / "scene1", numbered(3))
    joints = dr.open(tmp_path)[0]["joint"]
    with monkeypatch.context() as patch, pytest.raises(dr.DataError, match="cannot be read"):
        patch.setattr(reader, "Pickled", fail)
        joints[:]
    assert dr.open(tmp_path)[0]["joint"][:, 0].tolist() == [10, 11, 12]


def test_changed_trimming_is_noticed(tmp_path):
    write_scene(tmp_path / "scene1", numbered(3))
    assert dr.open(tmp_path)[0]["joint"][0, 0] == 10
    meta = tmp_path / "scene1/meta.json"
    meta.write_text(json.dumps({**json.loads(meta.read_text()), "start_time": START + 1}))
    assert dr.open(tmp_path)[0]["joint"][:, 0].tolist() == [11, 12]


def test_a_frame_that_changes_after_opening_is_an_error(tmp_path):
    path = write_scene(tmp_path / "scene1", numbered(2))[1]
    images = dr.open(tmp_path)[0]["image"]
    images[:]
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(dr.DataError, match=f"{path.name} has changed"):
        images[1]


def test_other_tools_scene_folders_are_not_claimed(tmp_path):
    (tmp_path / "scene1").mkdir()
    (tmp_path / "scene1/mesh.obj").write_text("v 0 0 0")
    with pytest.raises(dr.DataError, match="not a dataset"):
        dr.open(tmp_path)


def test_results_are_remembered_until_a_file_changes(tmp_path):
    paths = write_scene(tmp_path / "scene1", numbered(3))

    def remembered(value):
        return view_of(dr.open(tmp_path)).remember("result", lambda: {"value": value})["value"]

    assert [remembered(1), remembered(2)] == [1, 1]
    write_frame(paths[1], {"time": START + 50, **numbered(3)[2]})
    assert remembered(3) == 3
    meta = tmp_path / "scene1/meta.json"
    meta.write_text(meta.read_text().replace("ada", "grace"))
    assert remembered(4) == 4


def test_keys_that_would_be_one_field_are_refused(tmp_path):
    write_scene(tmp_path / "scene1", numbered(2, **{"a/b": 1.0, "a": {"b": 2.0}}))
    with pytest.raises(dr.DataError, match="would both be the field 'a/b'"):
        dr.open(tmp_path)
