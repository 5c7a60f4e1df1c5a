"""The recordings are those that tests/peers/write_lerobot_killed.py made LeRobot leave."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import demoreel as dr
from builders import takes
from builders.buckets import local_contents
from builders.command_line import run
from demoreel.formats import opening

TOP, WRIST = takes.CAMERAS
# The takes that can be proved.
RECORDINGS = {
    "first-rows": "012",
    "first-encoded": "012",
    "streaming-rows": "01",
    "batched": "012",
    "many-files": "012",
    "dropped-h264": "02",
    "dropped-listed": "0234",
    "resumed-rows": "0123",
    "resumed-encoded": "0123",
    # The video of take 2 is still there, and just as long as take 4, whose stills are followed by some of take 3.
    "again-rows": "014",
    "again-moved": "014",
    "again-saved": "0145",
    "again-finished": "0145",
    "again-streaming": "01",
    # The rows are of take 3, and half of the stills or all of them of take 4.
    "retaken-rows": "012",
    "retaken-encoded": "012",
    "retaken-equal": "014",  # the video of take 2 is just as long as the temporary one of take 4
    # Take 3 was streamed, and the stills of take 2 lie under its number.
    "switched-rows": "01",
    "switched-interrupted": "01",
    "switched-saved": "013",
    # Ctrl-C came while take 2 was saved. Its rows, and after "moved" one camera's frames, stay in the finished files.
    "interrupted-rows": "012",
    "interrupted-moved": "012",
    "continued-rows": "0134",
    "continued-again": "015",
}
# The same in a copy that has not kept the times of the files.
UNDATED = {
    "first-rows": "012",
    "resumed-rows": "012",
    "resumed-encoded": "0123",
    "again-rows": "01",
    "again-encoded": "01",
    "again-moved": "014",
    "retaken-encoded": "012",
    "retaken-equal": "01",
    "switched-rows": "01",
    "switched-saved": "01",
    "interrupted-rows": "01",
}


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("killed")
    with tarfile.open(Path(__file__).parents[2] / "fixtures/lerobot_killed.tar.xz") as archive:
        archive.extraction_filter = lambda entry, _: entry
        archive.extractall(folder)
    return folder


@pytest.fixture
def copy_of(killed, tmp_path):
    return lambda name: shutil.copytree(killed / name, tmp_path / name)


def repaired(source, tmp_path, **options):
    return dr.repair(source, tmp_path / "out", progress=False, **options)


def takes_in(result, has_tasks=True):
    """Return the take of each episode, all of whose values and frames must be that take's."""
    found = []
    for episode in dr.open(result):
        take, steps = int(episode["action"][0, 0]), range(len(episode))
        for key in takes.values_of(0, 0):
            wanted = [takes.values_of(take, step)[key] for step in steps]
            np.testing.assert_array_equal(episode[key][:].reshape(len(episode), -1), wanted)
        for camera in filter(episode.__contains__, takes.CAMERAS):
            assert list(map(takes.spelled_in, episode[camera][:])) == [(take, step) for step in steps]
        assert episode.task == (takes.task_of(take) if has_tasks else "")
        found.append(take)
    return found


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


def proved_takes(source):
    """Like `takes_in` of a repair, without the time that writing takes."""
    data = opening.salvage(*opening.resolve(source, {}))
    gaps = {number for camera in takes.CAMERAS for number in data.source.columns[camera].gaps}
    found = []
    for episode in (one for one in data if one.number not in gaps):
        found.append(take := int(episode["action"][0, 0]))
        for camera in takes.CAMERAS:
            assert list(map(takes.spelled_in, episode[camera][:])) == [(take, step) for step in range(len(episode))]
    return "".join(map(str, found))


def copy_without_times(source, target, order=("meta", "videos", "data", "images")):
    """Date the files as a copy does that takes one folder after another."""
    copy = shutil.copytree(source, target)
    folders = [*map(copy.joinpath, order), *copy.glob("tmp*")]
    for second, path in enumerate(path for folder in folders for path in sorted(folder.rglob("*"))):
        os.utime(path, (second, second))
    return copy


@pytest.mark.parametrize("name", RECORDINGS)
def test_each_episode_that_can_be_proved_has_its_own_frames(killed, name):
    assert proved_takes(killed / name) == RECORDINGS[name]


@pytest.mark.parametrize("name", UNDATED)
def test_a_copy_without_times_loses_only_an_episode_that_could_be_another_take(killed, name, tmp_path):
    assert proved_takes(copy_without_times(killed / name, tmp_path / name)) == UNDATED[name]


def test_no_order_of_copying_makes_a_later_takes_stills_look_older_than_the_rows(killed, tmp_path):
    for number, order in enumerate([("meta", "images", "data"), ("images", "meta", "data")]):
        copy = copy_without_times(killed / "retaken-whole", tmp_path / str(number), ("videos", *order))
        (copy / "meta/info.json").touch()
        assert proved_takes(copy) == "012"


@pytest.mark.parametrize(
    ("name", "kept", "lost", "why"),
    [
        ("images", [0, 1, 2], [], ""),
        ("streaming-streamed", [0, 1, 2], [], ""),
        ("dropped", [0, 2], ["1"], "The encoder kept 6 frames for its 7 steps"),
        ("again-encoded", [0, 1, 4], ["2"], "no table holds its rows now"),
        ("retaken-whole", [0, 1, 2], ["3"], "A later take was recorded over its stills"),
        ("continued-moved", [0, 1, 3, 4], [None], "An interrupted take of episode 2 was recorded anew"),
    ],
)
def test_what_is_not_saved_is_listed_with_its_cause(killed, tmp_path, name, kept, lost, why):
    result = repaired(killed / name, tmp_path)
    assert (takes_in(result), [loss.episode for loss in result.lost]) == (kept, lost)
    assert TOP in dr.open(result).fields and all(why in loss.why for loss in result.lost)


def test_no_pixel_changes_the_source_stays_and_the_result_is_sound(killed, tmp_path):
    before = local_contents(killed / "resumed-rows")
    result = repaired(killed / "resumed-rows", tmp_path)
    data, finished = dr.open(result), dr.open(killed / "finished")
    np.testing.assert_array_equal(data[1][TOP][:], finished[1][TOP][:])
    np.testing.assert_array_equal(data[3][TOP][:], [takes.frame_of(3, step, TOP) for step in range(6)])
    assert f"{TOP!r} is stored as av1 video, copied, and lossless h264 video for episode 3." in result.notes
    assert not {
        one.code for one in dr.check(data, deep=True).findings if one.severity == "error" or "stale" in one.code
    }
    assert (list(data.fields), len(dr.open(result, split="train"))) == (list(finished.fields), 4)
    assert local_contents(killed / "resumed-rows") == before


def test_a_copy_in_a_bucket_repairs_the_same(killed, s3, tmp_path):
    assert takes_in(repaired(s3.put(killed / "again-moved"), tmp_path)) == [0, 1, 4]


def test_open_and_check_name_the_remedy(killed):
    with pytest.raises(dr.DataError, match="`demoreel repair`") as error:
        dr.open(killed / "first-rows")
    findings = dr.check(killed / "first-rows").findings
    assert "download" not in str(error.value) and all("`demoreel repair`" in one.remedy for one in findings)
    with pytest.warns(dr.DataWarning, match="`demoreel repair`"):
        dr.open(killed / "resumed")


def test_the_command_tells_what_was_recovered_and_what_is_lost(killed, tmp_path):
    told = json.loads(run("repair", killed / "first-3", tmp_path / "a", "--json").out)
    assert (told["episodes"], told["steps"], told["recovered"][1]) == (2, 12, {"id": "1", "steps": 6})
    assert [(loss["episode"], loss["step"]) for loss in told["lost"]] == [("2", 0)]
    outcome = run("repair", killed / "streaming-rows", tmp_path / "b", "--drop-field", TOP, "--drop-field", WRIST)
    assert (outcome.status, takes_in(tmp_path / "b")) == (0, [0, 1, 2]) and "Recovered 3 episodes" in outcome.out


def test_a_table_that_is_cut_shorter_than_its_videos_gives_its_first_episodes(copy_of, tmp_path):
    cut(table := (source := copy_of("first-saved")) / "data/chunk-000/file-000.parquet", table.stat().st_size - 100)
    result = repaired(source, tmp_path)
    assert (takes_in(result), [loss.episode for loss in result.lost]) == ([0, 1], ["2"])


def test_the_frames_of_episodes_whose_table_is_gone_are_passed_over(copy_of):
    ((source := copy_of("many-files")) / "data/chunk-000/file-000.parquet").unlink()
    shutil.rmtree(source / "images")
    (source / "data/chunk-000/file-002.parquet").unlink()
    assert proved_takes(source) == "1"


def test_no_episode_takes_the_next_video_for_one_that_is_gone(copy_of):
    ((source := copy_of("many-files")) / f"videos/{TOP}/chunk-000/file-000.mp4").unlink()
    assert proved_takes(source) == "2"


def test_a_video_that_is_cut_off_gives_its_first_frames(copy_of, tmp_path):
    video = (source := copy_of("first-saved")) / f"videos/{TOP}/chunk-000/file-000.mp4"
    cut(video, video.stat().st_size - 60)
    result = repaired(source, tmp_path)
    assert takes_in(result) == [0, 1, 2] and 0 < result.recovered["2"] == result.lost[0].step < 6


@pytest.mark.parametrize(
    ("name", "size", "has_tasks"), [("finished", 0, True), ("first-3", 900, True), ("first-3", 0, False)]
)
def test_tasks_come_from_any_file_that_has_them_and_are_never_made_up(copy_of, tmp_path, name, size, has_tasks):
    cut((source := copy_of(name)) / "meta/tasks.parquet", size)
    result = repaired(source, tmp_path)
    assert takes_in(result, has_tasks) == [0, 1]
    assert [loss.episode for loss in result.lost if loss.field == "task"] == ([] if has_tasks else ["0", "1"])


def test_columns_that_the_statistics_show_to_be_in_another_order_are_not_used(copy_of, tmp_path):
    info = json.loads((path := (source := copy_of("first-saved")) / "meta/info.json").read_text())
    path.write_text(json.dumps(info | {"features": {"observation.state": None} | info["features"]}))
    with pytest.raises(dr.DataError, match="has no footer, and no rows of it can be proved"):
        repaired(source, tmp_path)


def test_a_video_that_was_being_replaced_does_not_cost_the_episode_that_is_still_beside_it(copy_of, killed, tmp_path):
    name, source = f"videos/{TOP}/chunk-000/file-000.mp4", copy_of("first-encoded")
    (source / name).write_bytes((killed / "first-saved" / name).read_bytes()[:-60])
    assert repaired(source, tmp_path).recovered == {"0": 6, "1": 6, "2": 6}


def test_no_table_is_read_if_two_orders_of_its_columns_fit(copy_of):
    table = pq.read_table(path := (source := copy_of("resumed")) / "data/chunk-000/file-000.parquet")
    pq.write_table(table.select([1, 0, *range(2, table.num_columns)]), path)
    assert proved_takes(source) == "012"
    (source / "meta/stats.json").unlink()
    assert proved_takes(source) == "01"


@pytest.mark.parametrize("name", ["batched", "resumed"])
def test_an_emptied_info_is_worked_out_from_the_other_files(copy_of, tmp_path, name):
    cut((source := copy_of(name)) / "meta/info.json", 0)
    assert ["`demoreel repair`" in one.remedy for one in dr.check(source).findings] == [True]
    result = repaired(source, tmp_path)
    assert takes_in(result) == [0, 1, 2] and "the names of dimensions" in result.lost[-1].why
    data = dr.open(result)
    assert (data.fps, data.fields["next.done"].dtype) == (takes.FPS, bool) and set(takes.features()) <= set(data.fields)


def test_the_info_of_another_recording_stands_in_where_the_statistics_do_not_tell(copy_of, killed, tmp_path):
    cut(path := (source := copy_of("first-moved")) / "meta/info.json", 0)
    stats = json.loads((source / "meta/stats.json").read_text())
    (source / "meta/stats.json").write_text(json.dumps(stats | {"observation.state": stats["action"]}))
    with pytest.raises(dr.DataError, match=r"put in its place the info\.json of a recording with the same robot"):
        repaired(source, tmp_path)
    other = json.loads((killed / "finished/meta/info.json").read_text())
    path.write_text(json.dumps(other | {"total_episodes": 0, "total_frames": 0}))
    assert proved_takes(source) == "012"
