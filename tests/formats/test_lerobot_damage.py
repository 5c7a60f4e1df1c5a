"""Datasets that are damaged, partly there, or not of a version that is read."""

import json
import shutil
import warnings
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import demoreel as dr
from builders.lerobot import CAMERA, Built, png
from demoreel.dataset.view import view_of

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
DAMAGE = {
    "unfinished write or copy": lambda path: path.write_bytes(path.read_bytes()[:-8]),
    "is empty": lambda path: path.write_bytes(b""),
    "Git LFS pointer": lambda path: path.write_bytes(LFS_POINTER),
    "is missing": lambda path: path.unlink(),
}


def open_partial(root, match):
    with pytest.warns(dr.DataWarning, match=match) as caught:
        data = dr.open(root)
    assert len(caught) == 1
    return data


@pytest.mark.parametrize("cause", DAMAGE)
@pytest.mark.parametrize(("version", "file"), [("v2.1", 2), ("v3.0", 1)])
def test_f1_a_damaged_data_file_loses_only_its_episodes(tmp_path, version, file, cause):
    DAMAGE[cause](path := Built(tmp_path, version=version, camera=False).table(file))
    data = open_partial(tmp_path, f"(?s){path.name} .*{cause}.*No rows can be read of episode 2")
    assert [episode["action"][:, 0].tolist() for episode in data] == [[0, 1, 2], [3, 4, 5, 6]]


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_video_loses_only_its_frames(tmp_path, cause):
    DAMAGE[cause](Built(tmp_path).video(0))
    data = open_partial(tmp_path, f"episodes 0-1: .*file-000.mp4 .*{cause}")
    assert (data[0]["action"].shape, round(data[2][CAMERA][0].mean() / 6)) == ((3, 2), 7)
    with pytest.raises(dr.DataError, match=cause):
        data[1][CAMERA][0]


def test_f1_a_cut_off_episode_list_loses_only_the_places_of_frames(tmp_path):
    DAMAGE["unfinished write or copy"](Built(tmp_path).episode_list(1))
    data = open_partial(tmp_path, r"(?s)episodes.chunk-000.file-001.parquet has no Parquet footer.*not list episode 2")
    assert (data[2]["action"][0, 0], data[2].task, data[2].meta) == (7, "pick", {})
    assert round(data[1][CAMERA][0].mean() / 6) == 3
    with pytest.raises(dr.DataError, match="does not say where"):
        data[2][CAMERA][0]


def test_a_cut_off_line_of_episodes_loses_nothing_in_v2(tmp_path):
    DAMAGE["unfinished write or copy"](Built(tmp_path, version="v2.1").root / "meta/episodes.jsonl")
    assert round(open_partial(tmp_path, "line 3, is not valid JSON")[2][CAMERA][0].mean() / 6) == 7


def test_f2_rows_in_another_file_than_declared(tmp_path):
    Built(tmp_path, files=[[3], [5]]).set_episode(1, {"data/file_index": 0})
    data = dr.open(tmp_path)
    assert data[1]["action"][:, 0].tolist() == [3, 4, 5, 6, 7]
    assert "file-000.parquet, with 5 rows expected and 0 found" in view_of(data).source.notes[0].text


def test_f2_rows_in_no_file(tmp_path):
    Built(tmp_path, files=[[2, 1]], camera=False).set_column(0, "episode_index", [0, 0, 9])
    assert len(open_partial(tmp_path, "lacks episode 1: 1 row expected, 0 found")) == 1


def test_interleaved_rows_are_not_passed_off_as_episodes(tmp_path):
    Built(tmp_path, files=[[2, 2], [1]], camera=False).set_column(0, "episode_index", [0, 1, 0, 1])
    assert [episode.id for episode in open_partial(tmp_path, "episode 0 are split or repeated")] == ["2"]


def test_an_episode_listed_at_two_places_gets_the_frames_of_neither(tmp_path):
    Built(tmp_path).set_episode(2, {"episode_index": 1})
    with pytest.raises(dr.DataError, match="does not say where"):
        open_partial(tmp_path, "lists episode 1 again")[1][CAMERA][0]


def test_a_colour_frame_among_grey_ones_is_not_turned_grey(tmp_path):
    frames = [png(np.zeros(shape, np.uint8)) for shape in [(2, 2), (2, 2, 3)]]
    Built(tmp_path, files=[[2]], camera=False).set_column(0, "image", frames)
    with pytest.raises(dr.DataError, match=r"step 1: .*\(2, 2, 3\)"):
        dr.open(tmp_path)[0]["image"][:]


def test_fewer_rows_than_declared(tmp_path):
    Built(tmp_path, camera=False).set_episode(2, {"length": 10**15})
    assert len(open_partial(tmp_path, "declares 1000000000000000 rows, and .* has 5")[2]) == 5


def test_a_file_left_over_past_the_last_episode_is_no_episode(tmp_path):
    built = Built(tmp_path, version="v2.1", camera=False)
    shutil.copy(built.table(0), built.table(3))
    assert len(dr.open(tmp_path)) == 3


def test_no_data_at_all(tmp_path):
    shutil.rmtree(Built(tmp_path).root / "data")
    with pytest.raises(dr.DataError, match=r"(?s)no episode with readable steps.*file-000.parquet is missing"):
        dr.open(tmp_path)


@pytest.mark.parametrize(
    ("key", "values", "cause"),
    [
        ("action", [[1.0, 2.0], [3.0]], "rows of 1 to 2 values"),
        ("action", [[1.0, 2.0, 3.0]] * 2, r"has the shape \(3,\), and the rest of the dataset has \(2,\)"),
        ("task_index", [0, None], "null values"),
    ],
)
def test_values_that_do_not_fit_fail_their_episode_alone(tmp_path, key, values, cause):
    Built(tmp_path, files=[[2], [1]], camera=False).set_column(0, key, values)
    data = dr.open(tmp_path)
    assert data[1][key][:].ravel()[0] == (2 if key == "action" else 1)
    with pytest.raises(dr.DataError, match=f"file-000.parquet: '{key}' .*{cause}"):
        data[0][key][0]


def test_a_column_that_one_file_lacks(tmp_path):
    Built(tmp_path, camera=False).set_column(0, "action", None)
    data = open_partial(tmp_path, "episodes 0-1 have no column 'action'")
    assert data[2]["action"][0, 0] == 7
    with pytest.raises(dr.DataError, match=r"file-000\.parquet has no column 'action'"):
        data[1]["action"][0]


def test_empty_frames_are_counted_and_never_filled(tmp_path):
    frames = [None, {"bytes": None}, {"bytes": b""}, {"bytes": png(np.full((2, 2, 3), 9, np.uint8))}]
    Built(tmp_path, files=[[4]], camera=False).set_column(0, "image", frames)
    images = open_partial(tmp_path, "'image' has 3 empty frames")[0]["image"]
    assert images[3].mean() == 9
    for step in range(3):
        with pytest.raises(dr.DataError, match="empty frame"):
            images[step]


def test_a_task_index_that_is_not_listed(tmp_path):
    Built(tmp_path, files=[[2]], camera=False).set_column(0, "task_index", [1, 5])
    tasks = dr.open(tmp_path)[0]["task"]
    assert tasks[0] == "place"
    with pytest.raises(dr.DataError, match=r"tasks\.parquet has no task 5"):
        tasks[1]


@pytest.mark.parametrize("cause", DAMAGE)
def test_without_the_task_list_an_episodes_only_task_is_used(tmp_path, cause):
    Built(tmp_path, camera=False).set_episode(2, {"tasks": ["one", "two"]})
    DAMAGE[cause](tmp_path / "meta/tasks.parquet")
    data = open_partial(tmp_path, f"tasks.parquet .*{cause}")
    assert data[1].task == "place"
    with pytest.raises(dr.DataError, match="list of tasks"):
        data[2]["task"][0]


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"codebase_version": "v1.6"}, "declares LeRobot 'v1.6'"),
        ({"codebase_version": "v4.0"}, "declares LeRobot 'v4.0'"),
        ({"fps": 0}, "must be positive"),
        ({"fps": "fast"}, "unexpected value"),
        ({"features": []}, "unexpected value"),
        ({"features": {"action": {}}}, "lacks the entry 'dtype'"),
        ({"features": {"action": {"dtype": "float32", "shape": [10**6, 10**6]}}}, "the limit is"),
        ({"data_path": "../{file_index}.parquet"}, "leads out of the dataset"),
        ({"data_path": "/{file_index}.parquet"}, "leads out of the dataset"),
        ({"data_path": "{file_index.real}"}, "has a blank that is not"),
        ({"data_path": "{file_index:0999999999d}"}, "has a blank that is not"),
    ],
)
def test_malformed_info(tmp_path, entries, cause):
    Built(tmp_path, camera=False).set_info(**entries)
    with pytest.raises(dr.DataError, match=f"info.json.* {cause}"):
        dr.open(tmp_path)


def test_a_malformed_modality_file_loses_only_its_slices(tmp_path):
    (Built(tmp_path, camera=False).root / "meta/modality.json").write_text('{"action": {"arm": {"start": 0}}}')
    assert "action" in open_partial(tmp_path, "modality.json lacks the entry 'end'").fields


@pytest.mark.parametrize(
    ("files", "name"), [(["meta_data/info.json"], "LeRobot v1"), (["train/state.json", "train/a.arrow"], "before v2.0")]
)
def test_older_layouts_are_refused_by_name(tmp_path, files, name):
    for file in files:
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_text("{}")
    with pytest.raises(dr.DataError, match=name):
        dr.open(tmp_path)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return Built(tmp_path_factory.mktemp("sound"), files=[[2, 2]])


def read_all_that_reads(root):
    """Any error but a DataError gets through."""
    with warnings.catch_warnings(), suppress(dr.DataError):
        warnings.simplefilter("ignore", dr.DataWarning)
        for episode in dr.open(root):
            assert isinstance(episode.meta, dict)
            for key in episode:
                with suppress(dr.DataError):
                    assert len(episode[key][:]) == len(episode)


@settings(max_examples=30)
@given(st.integers(0, 3), st.randoms(use_true_random=False))
def test_changed_bytes_give_values_or_a_data_error(sound, which, random):
    path = [sound.table(0), sound.video(0), sound.episode_list(0), sound.root / "meta/tasks.parquet"][which]
    original = path.read_bytes()
    changed = bytearray(original)
    for _ in range(3):
        changed[random.randrange(len(changed))] = random.randrange(256)
    try:
        path.write_bytes(changed)
        read_all_that_reads(sound.root)
    finally:
        path.write_bytes(original)


@settings(max_examples=30)
@given(st.data(), st.sampled_from([None, -1, 1e-320, 1e308, 10**30, "", "x\0", [], [[-1]], {"a": None}, True]))
def test_odd_entries_in_info_give_values_or_a_data_error(sound, data, value):
    original, info = sound.info(), sound.info()
    parent = data.draw(st.sampled_from([info, info["splits"], info["features"], *info["features"].values()]))
    parent[data.draw(st.sampled_from(sorted(parent)))] = value
    try:
        (sound.root / "meta/info.json").write_text(json.dumps(info))
        read_all_that_reads(sound.root)
    finally:
        sound.set_info(**original)


@pytest.mark.parametrize(("start", "end"), [(-1, 1), (1, 1)])
def test_a_slice_that_is_empty_or_starts_before_its_vector_is_not_read(tmp_path, start, end):
    Built(tmp_path, camera=False)
    (tmp_path / "meta" / "modality.json").write_text(json.dumps({"action": {"arm": {"start": start, "end": end}}}))
    with pytest.raises(dr.DataError, match=f"takes it from {start}:{end} of 'action', which has"):
        dr.open(tmp_path)[0]["action.arm"]
