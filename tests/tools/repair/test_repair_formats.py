import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import demoreel as dr
from builders.every_format import BUILDERS, files_in, readable_values
from builders.lerobot import CAMERA, Built, png

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.mark.parametrize(
    ("name", "target"),
    [("rlds", "rlds"), ("hdf5-folder", "hdf5"), ("zarr-v2", "pack"), ("ros2-mcap", "pack"), ("folders", "pack")],
)
def test_what_is_saved_of_a_cut_file_is_true_and_sound(tmp_path, name, target):
    path = BUILDERS[name](tmp_path / "in")
    truth, steps = readable_values(path), sum(map(len, dr.open(path)))
    largest = max(
        files_in(tmp_path / "in"),
        key=lambda file: ("meta" not in file.parts and file.suffix != ".json", file.stat().st_size, file.name),
    )
    largest.write_bytes(largest.read_bytes()[: largest.stat().st_size // 2])
    packed = dr.repair(path, tmp_path / "packed", "pack", progress=False)
    assert packed.lost and 0 < sum(packed.recovered.values()) <= steps
    assert readable_values(packed.path).items() <= truth.items()
    result = dr.repair(path, tmp_path / "out", progress=False)
    assert (result.to, result.recovered) == (target, packed.recovered)
    assert not [finding for finding in dr.check(result, deep=True).findings if finding.severity == "error"]


def test_version_2_gets_its_lists_totals_and_numbers_anew_and_its_stills_back(tmp_path):
    source, whole = shutil.copytree(FIXTURES / "lerobot_v21", tmp_path / "in"), dr.open(FIXTURES / "lerobot_v21")
    lines = (source / "meta/episodes.jsonl").read_text().splitlines(keepends=True)
    (source / "meta/episodes.jsonl").write_text(lines[0] + lines[2] + lines[3][:20])
    info = json.loads((source / "meta/info.json").read_text())
    (source / "meta/info.json").write_text(json.dumps(info | {"total_episodes": 3}))
    (source / "data/chunk-000/episode_000001.parquet").unlink()
    (table := source / "data/chunk-000/episode_000003.parquet").write_bytes(table.read_bytes()[:-100])
    (source / f"videos/chunk-000/{CAMERA}/episode_000004.mp4").write_bytes(b"")
    (stills := source / f"images/{CAMERA}/episode_000004").mkdir(parents=True)
    for step, frame in enumerate(whole[4][CAMERA]):
        (stills / f"frame_{step:06d}.png").write_bytes(png(frame))

    result = dr.repair(source, tmp_path / "out", progress=False)
    assert (result.to, list(result.recovered), [one.episode for one in result.lost]) == (
        "lerobot-v2.1",
        list("0234"),
        ["1"],
    )
    for number, (episode, original) in enumerate(zip(dr.open(result), whole.select([0, 2, 3, 4]), strict=True)):
        assert (episode["episode_index"][:] == number).all()
        for key in set(original) - {"episode_index", "index", "task_index"}:
            np.testing.assert_array_equal(episode[key][:], original[key][:], key)
    assert not [one for one in dr.check(result).findings if one.severity == "error" or "stale" in one.code]


def test_a_camera_that_no_episode_has_is_given_up_and_the_values_stay(tmp_path):
    shutil.rmtree((built := Built(tmp_path / "in", files=((3, 4, 5),))).root / "videos")
    built.set_column(0, "timestamp", late := [(1 + step) / 30 for length in (3, 4, 5) for step in range(length)])
    result = dr.repair(tmp_path / "in", tmp_path / "out", progress=False)
    assert (result.recovered, [(one.episode, one.field) for one in result.lost]) == (
        {"0": 3, "1": 4, "2": 5},
        [(None, CAMERA)],
    )
    assert [time for episode in dr.open(result) for time in episode["recorded_timestamp"]] == late
    assert result.notes == ("Fields have the format's own names: timestamp -> recorded_timestamp.",)


def test_an_episode_whose_task_or_metadata_cannot_be_read_keeps_its_steps(tmp_path):
    steps = list(map(len, dr.open(path := BUILDERS["pack"](tmp_path / "in"))))
    for shard in [*path.glob("shards/*task*"), *path.glob("shards/meta*")]:
        shard.unlink()
    result = dr.repair(path, tmp_path / "out", progress=False)
    assert [(len(episode), episode.task) for episode in dr.open(result)] == [(count, "") for count in steps]
    assert {(loss.field, loss.step) for loss in result.lost} == {("task", None), (None, None)}


def test_check_does_not_name_repair_for_a_file_that_nothing_can_be_read_of(tmp_path):
    path = BUILDERS["hdf5-file"](tmp_path / "in")
    path.write_bytes(path.read_bytes()[:2000])
    assert ["repair" in finding.remedy for finding in dr.check(path).findings] == [False]


def test_nothing_is_written_if_nothing_can_be_saved(tmp_path):
    shutil.rmtree(Built(tmp_path / "in").root / "data")
    with pytest.raises(dr.DataError, match="holds no episode"):
        dr.repair(tmp_path / "in", tmp_path / "out", progress=False)
    assert [path.name for path in tmp_path.iterdir() if "out" in path.name] == []


def test_frames_keep_every_pixel_in_any_target(tmp_path):
    source = dr.open(FIXTURES / "lerobot_v30")
    result = dr.repair(source.path, tmp_path / "out", "rlds", progress=False)
    np.testing.assert_array_equal(dr.open(result)[2]["observation/top"][:], source[2][CAMERA][:])
