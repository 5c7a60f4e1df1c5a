"""What `check` finds in each format's files and metadata."""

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
from builders import hdf5, rlds, scenes, timesteps, toy_format
from builders.lerobot import CAMERA, SIZE, Built, png
from builders.video import grey_frames, moving_frames, write_video
from demoreel.errors import Problem
from demoreel.media import video_decoder
from demoreel.storage.cache import Cache, Draft

installed = toy_format.installed
FIXTURES = Path(__file__).parents[1] / "fixtures"
SPECIMENS = Path(__file__).parents[3] / "shared/specimens"


def found(path, code, **options):
    """From a second check, so that the facts have been through the cache."""
    first, second = (dr.check(path, **options).findings for _ in range(2))
    assert first == second
    return [finding for finding in second if finding.code == code]


def sound(path, **options):
    return [episode.id for episode in dr.check(path, **options).sound()]


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


def test_a_problem_keeps_its_facts_in_the_cache_an_error_and_a_pickle(tmp_path):
    problem = Problem("All.", parts=[Problem("One.", "missing-rows", file=tmp_path, episode=3, step=np.int64(2))])
    stored = Cache(tmp_path).load("entry", 1, lambda: Draft({"lines": [problem, "Plain."]})).meta["lines"]
    for copy in (stored[0], pickle.loads(pickle.dumps(dr.DataError(problem))).problem):
        assert (str(copy), copy) == ("All.", problem)
        assert copy.parts[0].as_keywords() == {
            "text": "One.",
            "code": "missing-rows",
            "file": str(tmp_path),
            "episode": "3",
            "step": 2,
        }
    assert type(stored[1]) is str


def test_a_plugins_short_field(tmp_path):
    toy_format.write(path := tmp_path / "runs.toy", cut=[1])
    assert [(one.episode, one.field, one.step) for one in found(path, "missing-rows")] == [("run_1", "camera", 1)]
    assert sound(path) == ["run_0", "run_2", "run_3"]
    assert not found(path, "missing-rows", split="val")


@pytest.mark.parametrize("which", ["table", "episode_list"])
def test_f1_a_table_without_its_footer(tmp_path, which):
    cut(file := getattr(Built(tmp_path), which)(1), -8)
    (finding,) = found(tmp_path, "cut-off-file")
    assert finding.file == str(file) and "footer" in finding.message and "unfinished write or copy" in finding.cause
    assert sound(tmp_path) == ["0", "1"]


def test_f2_rows_in_another_file(tmp_path):
    built = Built(tmp_path, [[3], [5]], camera=False)
    built.set_episode(1, {"data/file_index": 0})
    (finding,) = found(tmp_path, "wrong-rows")
    assert (finding.episode, finding.file, finding.numbers) == ("1", str(built.table(0)), {"expected": 5, "found": 0})


def test_f3_a_video_one_frame_short(tmp_path):
    built = Built(tmp_path, [[4], [10]], "v2.1")
    write_video(built.video(1), grey_frames(range(9), SIZE))
    (finding,) = found(tmp_path, "short-video", flip="both")
    assert (finding.episode, finding.field, finding.step, finding.file) == ("1", CAMERA, 9, str(built.video(1)))
    assert (finding.numbers["found"], finding.numbers["expected"]) == (9, 10)
    assert sound(tmp_path) == ["0"]


def test_f4_an_episode_past_its_videos_end_is_found_without_decoding(tmp_path, monkeypatch):
    built = Built(tmp_path, [[10, 10]], fps=10)
    built.set_episode(1, {f"videos/{CAMERA}/from_timestamp": 5.0, f"videos/{CAMERA}/to_timestamp": 6.0})
    monkeypatch.setattr(video_decoder, "decode_frames", None)
    (finding,) = found(tmp_path, "short-video", flip="both")
    assert (finding.episode, finding.file) == ("1", str(built.video(0)))
    assert (finding.numbers["start"], finding.numbers["video_seconds"]) == pytest.approx((5, 2))


@pytest.mark.parametrize(("code", "episodes"), [("missing-shard", 4), ("cut-off-file", 5)])
def test_f5_a_lost_shard(tmp_path, code, episodes):
    last = rlds.write_toy(tmp_path)[-1]
    last.unlink() if code == "missing-shard" else cut(last, -20)
    (finding,) = found(tmp_path, code)
    assert (finding.severity, finding.file, finding.numbers) == ("error", str(last), {"expected": 6, "found": episodes})


def test_f10_depth_video_is_named_as_unread(tmp_path):
    Built(tmp_path).set_feature(CAMERA, info={"video.is_depth_map": True})
    (finding,) = found(tmp_path, "unsupported", deep=True)
    assert finding.field == CAMERA and "depth" in finding.message


def test_f15_statistics_that_a_merge_left_stale(tmp_path):
    Built(tmp_path, [[4], [4]], camera=False).set_feature("task_index", dtype="int64", shape=[1])
    rows = np.arange(8.0)
    true = {"min": [0, -7], "max": [7, 0], "mean": [3.5, -3.5], "std": [rows.std(ddof=1)] * 2}
    (tmp_path / "meta/stats.json").write_text(json.dumps({"action": true, "task_index": {"min": [0], "max": [0]}}))
    (finding,) = found(tmp_path, "stale-statistics")
    assert finding.field == "task_index"
    assert finding.numbers == {"statistic": "max", "dimension": 0, "expected": 0, "found": 1}


def test_stale_and_lost_statistics_of_episodes(tmp_path):
    Built(tmp_path, [[4], [4], [4]], "v2.1", camera=False)
    assert found(tmp_path, "no-statistics")
    lines = [{"episode_index": number, "stats": {"action": {"max": [3, 0]}}} for number in range(2)]
    (tmp_path / "meta/episodes_stats.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert [finding.numbers["episodes"] for finding in found(tmp_path, "stale-statistics")] == [["1"]]
    assert [finding.numbers["episodes"] for finding in found(tmp_path, "no-statistics")] == [["2"]]


def test_f15_tasks_that_a_merge_did_not_renumber(tmp_path):
    Built(tmp_path, [[4], [4]], camera=False).set_column(1, "task_index", [0] * 4)
    assert [(one.episode, one.numbers["found"]) for one in found(tmp_path, "conflicting-task")] == [("1", "pick")]
    pq.write_table(pa.table({"task_index": [0, 0], "task": ["pick", "place"]}), tmp_path / "meta/tasks.parquet")
    assert [one.file for one in found(tmp_path, "bad-metadata")] == [str(tmp_path / "meta/tasks.parquet")]
    with pytest.warns(dr.DataWarning):
        assert [episode.task for episode in dr.open(tmp_path)] == ["pick", "place"]


def test_stale_totals_and_declared_types_are_warnings(tmp_path):
    built = Built(tmp_path)
    built.set_info(total_frames=99, total_episodes=4)
    built.set_feature("action", dtype="float64")
    assert sorted((one.numbers["expected"], one.numbers["found"]) for one in found(tmp_path, "stale-total")) == [
        (4, 3),
        (99, 12),
    ]
    assert [one.numbers for one in found(tmp_path, "declared-type")] == [{"expected": "float64", "found": "float32"}]
    assert not [one for one in dr.check(tmp_path).findings if one.severity == "error"]


def test_numbers_by_which_lerobot_would_find_other_rows(tmp_path):
    built = Built(tmp_path, [[3], [4]], camera=False)
    for file, (first, index) in enumerate([(0, [0, 1, 2]), (3, [0, 1, 2, 3])]):
        built.set_column(file, "index", index)
        built.set_column(file, "frame_index", [0, 1, 2, 5][: len(index)])
        table = pq.read_table(built.episode_list(file))
        pq.write_table(table.append_column("dataset_from_index", pa.array([first])), built.episode_list(file))
    assert [(one.episode, one.field) for one in found(tmp_path, "wrong-rows")] == [("1", "index")]
    assert [(one.episode, one.step) for one in found(tmp_path, "dropped-frames")] == [("1", 3)]


@pytest.mark.parametrize("odd", [0, 1])
def test_a_video_of_another_size(tmp_path, odd):
    built = Built(tmp_path, [[4], [4]], "v2.1")
    write_video(built.video(odd), grey_frames(range(4), (32, 32)))
    assert [one.file for one in found(tmp_path, "changing-field")] == [str(built.video(odd))]
    assert dr.check(tmp_path).sound()[0][CAMERA][0].shape == (*SIZE, 3)


def test_a_frozen_video_takes_the_deep_check(tmp_path):
    built = Built(tmp_path, [[40], [40]], "v2.1", fps=10)
    frames = moving_frames(40)
    write_video(built.video(0), frames, fps=10, gop=4)
    write_video(built.video(1), frames[np.minimum(np.arange(40), 12)], fps=10, gop=4)
    assert not found(tmp_path, "frozen-camera")
    assert [one.episode for one in found(tmp_path, "frozen-camera", deep=True)] == ["1"]


def test_an_empty_frame_in_a_table(tmp_path):
    frame = png(np.full((4, 4, 3), 90, np.uint8))
    Built(tmp_path, [[3, 4]], camera=False).set_column(0, "image", [frame] * 4 + [b""] + [frame] * 2)
    assert {(one.episode, one.step) for one in found(tmp_path, "empty-frame")} == {("1", 1)}


@pytest.mark.parametrize(
    ("values", "code"),
    [
        (np.zeros((6, 4), np.float32), "changing-field"),
        (np.zeros((6, 3), np.int32), "changing-field"),
        (np.zeros((6, 3), np.float64), "mixed-precision"),
        (np.zeros((4, 3), np.float32), "missing-rows"),
    ],
)
def test_an_hdf5_array_unlike_the_others(tmp_path, values, code):
    hdf5.write(path := tmp_path / "one.hdf5", hdf5.demos([4, 6, 5]) | {"data/demo_1/obs/state": values})
    assert [(one.episode, one.field, one.file) for one in found(tmp_path, code)] == [
        ("one/demo_1", "obs/state", str(path))
    ]


def test_robomimics_counts(tmp_path):
    with h5py.File(path := hdf5.robomimic(tmp_path / "demo.hdf5"), "a") as file:
        file["data"].attrs["total"], file["data/demo_1"].attrs["num_samples"] = 20, 9
    assert [one.numbers for one in found(path, "stale-total")] == [{"expected": 20, "found": 15}]
    assert sound(path) == ["demo_0", "demo_2"]


def test_robommes_duplicate_skipped_and_odd_steps(tmp_path):
    with h5py.File(path := timesteps.write_robomme(tmp_path / "record.h5", {0: [0, 1, 4], 1: range(9)}), "a") as file:
        file.copy("episode_0/timestep_1", "episode_0/timestep_1_dup1")
        del file["episode_1/timestep_2/obs/front_rgb"]
        file["episode_1/timestep_2/obs/front_rgb"] = np.zeros((9, 9), np.uint8)
    assert [one.episode for one in found(path, "duplicate-step")] == ["episode_0"]
    assert [(one.episode, one.step) for one in found(path, "dropped-frames")] == [("episode_0", 2)]
    assert [(one.episode, one.step) for one in found(path, "changing-field")] == [("episode_1", 2)]


def test_each_lost_frame_of_a_scene_is_one_finding(tmp_path):
    scenes.write_scene(tmp_path / "scene1", scenes.random_frames(4))
    files = scenes.write_scene(tmp_path / "scene2", scenes.random_frames(6, 1))
    for step in (1, 5):
        files[step].unlink()
    assert [(one.file, one.step) for one in found(tmp_path, "missing-file")] == [(str(files[n]), n) for n in (1, 5)]
    assert sound(tmp_path) == ["scene1"]


def test_the_deep_check_verifies_every_records_checksum(tmp_path):
    for shard in rlds.write_toy(tmp_path)[1:]:
        data = bytearray(shard.read_bytes())
        data[-1] ^= 1
        shard.write_bytes(data)
    assert not found(tmp_path, "bad-checksum")
    assert [one.episode for one in found(tmp_path, "bad-checksum", deep=True)] == ["train/3", "train/5"]
    assert len(sound(tmp_path, checksums=True)) == 4


def test_a_pack_keeps_the_errors_that_only_its_sources_files_show(tmp_path):
    for shard in rlds.write_toy(records := tmp_path / "records")[1:]:
        shard.write_bytes(shard.read_bytes()[:-1] + bytes([shard.read_bytes()[-1] ^ 1]))
    with h5py.File(demos := hdf5.robomimic(tmp_path / "demo.hdf5"), "r+") as file:
        file["data/demo_1"].attrs["num_samples"] = 9
    for name, data, code, episodes in [
        ("rlds", records, "bad-checksum", ["train/3", "train/5"]),
        ("pack", tmp_path / "rlds", "bad-checksum", ["train/3", "train/5"]),
        ("merge", dr.merge([dr.open(demos)] * 2)[:4], "missing-rows", ["0/demo_1"]),
        ("sound", dr.check(demos).sound(), "missing-rows", []),
    ]:
        out = dr.pack(data, tmp_path / name)
        assert [one.episode for one in found(out, code)] == episodes
        assert set(sound(out)).isdisjoint(episodes)


def test_the_deep_check_verifies_a_packs_shards(tmp_path):
    shard = next(shutil.copytree(FIXTURES / "pack_v1", tmp_path / "pack").glob("shards/00-action*"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    assert {(one.file, one.field) for one in found(tmp_path, "bad-checksum", deep=True)} == {(str(shard), "action")}


@pytest.mark.parametrize(
    "name", ["lerobot_v30/meta/info.json", "rlds/dataset_info.json", "rlds/features.json", "pack_v1/demoreel-pack.json"]
)
def test_a_dataset_that_does_not_open_gets_a_finding(tmp_path, name):
    folder = name.partition("/")[0]
    shutil.copytree(FIXTURES / folder, tmp_path / folder)
    (tmp_path / name).unlink()
    report = dr.check(tmp_path)
    assert [(one.code, one.file) for one in report.findings] == [("missing-file", str(tmp_path / name))]
    with pytest.raises(dr.DataError, match="does not open"):
        report.sound()


@pytest.mark.parametrize("name", ["lerobot_v21", "lerobot_v30", "lerobot_v30_h264", "rlds"])
def test_what_other_tools_wrote_has_no_error_and_no_stale_metadata(name):
    codes = {one.code for one in dr.check(FIXTURES / name, deep=True).findings if one.severity != "note"}
    assert codes <= {"constant-dimension", "black-camera", "failed"}


@pytest.mark.skipif(not SPECIMENS.is_dir(), reason="needs the shared specimens")
def test_no_sound_specimen_has_an_error():
    for specimen in json.loads((SPECIMENS / "manifest.json").read_text())["specimens"]:
        if specimen["expect"] == "opens":
            assert not [
                one.message for one in dr.check(SPECIMENS / specimen["open"]).findings if one.severity == "error"
            ]


def test_a_merge_keeps_the_findings_of_its_parts_and_an_edit_makes_no_statistics_stale(tmp_path):
    Built(tmp_path / "a", [[3], [5]], camera=False).set_episode(1, {"data/file_index": 0})
    Built(tmp_path / "b", [[3], [5]], camera=False)
    assert sound(dr.merge({name: dr.open(tmp_path / name) for name in "ab"})) == ["a/0", "b/0", "b/1"]
    (tmp_path / "b/meta/stats.json").write_text(json.dumps({"action": {"min": [0, -7]}}))
    assert not found(dr.open(tmp_path / "b").edit(trim=(1, 1)), "stale-statistics")


def test_every_field_of_a_wrong_declared_type_has_its_own_finding(tmp_path):
    built = Built(tmp_path, camera=False)
    for key in ("action", "timestamp"):
        built.set_feature(key, dtype="float64")
    assert [one.field for one in found(tmp_path, "declared-type")] == ["action", "timestamp"]
