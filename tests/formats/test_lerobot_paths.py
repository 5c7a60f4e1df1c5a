"""Hand-made datasets give the blanks in info.json's paths other names than LeRobot does."""

import os
import re

import pytest

import demoreel as dr
from builders.lerobot import CAMERA, Built


def assert_whole(root):
    data = dr.open(root)
    assert [episode["action"][:, 0].tolist() for episode in data] == [[0, 1], [2, 3], [4]]
    assert [round(episode[CAMERA][0].mean() / 6) for episode in data] == [0, 2, 4]


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize(
    ("chunk", "file", "camera"),
    [
        ("chunk_index", "file_index", "video_key"),
        ("episode_chunk", "episode_index", "video_key"),
        ("chunk", "episode", "camera"),
        ("shard", "n", "key"),
    ],
)
def test_blanks_are_known_by_their_places(tmp_path, version, chunk, file, camera):
    built = Built(tmp_path, files=[[2, 2], [1]], version=version)
    names = {"chunk_index": chunk, "episode_chunk": chunk, "file_index": file, "episode_index": file}
    blanks = {old: f"{{{new}:0{6 if old == 'episode_index' else 3}d}}" for old, new in names.items()}
    paths = {key: re.sub(r":0\dd", "", built.info()[key]) for key in ("data_path", "video_path")}
    built.set_info(**{key: path.format(**blanks, video_key=f"{{{camera}}}") for key, path in paths.items()})
    assert_whole(tmp_path)


def test_version_3_with_a_file_named_after_each_episode(tmp_path):
    built = Built(tmp_path, files=[[2], [2], [1]])
    for number in range(3):
        built.set_episode(number, {"data/file_index": 0, f"videos/{CAMERA}/file_index": 0})
        os.renames(built.table(number), tmp_path / f"data/{number}.parquet")
        os.renames(built.video(number), tmp_path / f"videos/{number}.mp4")
    built.set_info(data_path="data/{episode_index}.parquet", video_path="videos/{episode_index}.mp4")
    assert_whole(tmp_path)


@pytest.mark.parametrize("path", ["data/{a}/{b}/{c}.parquet", "data/{chunk_index}.parquet", "data/all.parquet"])
def test_a_path_with_no_single_reading_is_refused(tmp_path, path):
    Built(tmp_path, camera=False).set_info(data_path=path)
    with pytest.raises(dr.DataError, match=r"info\.json.*needs a blank for its file"):
        dr.open(tmp_path)
