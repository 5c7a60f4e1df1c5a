import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import demoreel as dr
from builders import episodes, hdf5, packs, ros
from builders.every_format import BUILDERS
from demoreel.dataset.marks import Mark, Marks
from demoreel.dataset.view import view_of
from demoreel.viewer.marking import MarksFile

FIXTURE = Path(__file__).parents[1] / "fixtures" / "marks_v1.json"


def test_version_1_applies_and_is_written_as_it_was(tmp_path):
    data = packs.dataset(tmp_path)
    marked = data.select(FIXTURE)
    assert [(one.id, len(one)) for one in marked] == [("run_0", 3), ("run_2", 3), ("run_3", 3)]
    np.testing.assert_array_equal(marked[0]["action"], data[0]["action"][1:4])
    assert [one.id for one in data[1:3].select(str(FIXTURE))] == ["run_2"]
    Marks.load(FIXTURE).save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(FIXTURE.read_text())


def test_a_mark_is_changed_in_parts_and_cleared(tmp_path):
    marks, name = Marks(), 'a "b"\n\udcff'
    marks.set(name, np.int64(9), verdict="keep")
    marks.set(name, 9, start=np.int64(2))
    with pytest.raises(ValueError, match="2, must come before its stop, 2"):
        marks.set(name, 9, stop=2)
    marks.save(tmp_path / "marks.json")
    assert Marks.load(tmp_path / "marks.json").get(name) == Mark("keep", 2, None)
    marks.set(name, 9, verdict=None, start=None)
    marks.save(tmp_path / "marks.json")
    assert json.loads((tmp_path / "marks.json").read_text())["episodes"] == {}


def test_a_view_does_not_need_the_file_again(tmp_path):
    marks = Marks()
    marks.set("demo_0", 5, start=3)
    marks.save(tmp_path / "marks.json")
    view = episodes.counting(tmp_path, [5]).select(tmp_path / "marks.json")
    (tmp_path / "marks.json").unlink()
    assert pickle.loads(pickle.dumps(view))[0]["obs"][:, 0].tolist() == [3, 4]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"episodes": {"run_0": {"length": 6, "verdict": "drop"}}}, "other data: episode run_0, of 6 steps, has 5"),
        ({"episodes": {"run_14": {"length": 5, "verdict": "drop"}}}, "run_14, of 5 steps, is not in"),
        ({"episodes": {"run_0": {"length": 5, "verdict": "Drop"}}}, "'keep' or 'drop'"),
        ({"episodes": {"run_0": {"length": 5, "stop": 6}}}, "from 0 to 6"),
        ({"episodes": {"run_0": {"length": 5, "stop": 0}}}, "from 0 to 0"),
        ({"episodes": {"run_0": {"length": 5, "start": 1.5}}}, "whole number"),
        ({"episodes": {"run_0": {"length": 5, "end": 3}}}, "may have a verdict"),
        ({"episodes": {"run_0": "drop"}}, "needs a length"),
        ({"episodes": []}, "an object"),
        ({"version": 4}, "Upgrade"),
        ({"episodes": {"run_0": {"length": 5, "content": "abc"}}}, "not as the viewer wrote"),
        ({"format": "recipe"}, "not a marks file"),
    ],
)
def test_marks_that_do_not_fit_are_refused(tmp_path, change, message):
    (tmp_path / "marks.json").write_text(json.dumps(json.loads(FIXTURE.read_text()) | change))
    with pytest.raises(dr.DataError, match=message) as refused:
        packs.dataset(tmp_path).select(tmp_path / "marks.json")
    assert "marks.json" in str(refused.value)


def test_a_lone_string_is_a_path(tmp_path):
    with pytest.raises(FileNotFoundError, match="no marks file at run_0"):
        packs.dataset(tmp_path).select("run_0")


def change_mark(file, episode, change):
    assert file.change(episode, change, seen=file.get(episode.id))[1]


def marked(data, file, **changes):
    """As the viewer does it. The keywords are positions, such as `at0`."""
    for position, change in changes.items():
        change_mark(MarksFile(view_of(data), file), view_of(data)[int(position.removeprefix("at"))], change)
    return file


def record(folder, seeds):
    for number, seed in enumerate(seeds):
        hdf5.aloha(folder / f"episode_{number}.hdf5", seed=seed)
    return dr.open(folder)


def spans(data):
    return [(episode.id, len(episode)) for episode in data]


def test_version_2_follows_its_episodes_and_is_written_as_it_was(tmp_path):
    fixture, data = FIXTURE.with_name("marks_v2.json"), episodes.counting(tmp_path, [4, 4, 4])
    assert [one["obs"][:, 0].tolist() for one in data.select(fixture)] == [[0, 1, 2, 3], [201, 202]]
    Marks.load(fixture).save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == fixture.read_text()


@pytest.mark.parametrize("name", BUILDERS)
def test_marks_apply_to_a_copy_and_a_pack(tmp_path, name):
    data = dr.open(path := BUILDERS[name](tmp_path / "data"))
    file = marked(data, tmp_path / "marks.json", at0={"verdict": "drop"}, at1={"start": 1})
    assert all(entry["content"] for entry in json.loads(file.read_text())["episodes"].values())
    copy = shutil.copytree(tmp_path / "data", tmp_path / "copy") / path.relative_to(tmp_path / "data")
    for other in (path, copy, dr.pack(data, tmp_path / "pack")):
        assert spans(dr.open(other).select(file)) == [(data[1].id, len(data[1]) - 1), *spans(data[2:])]


def test_marks_follow_renumbered_files_and_refuse_other_episodes(tmp_path):
    file = marked(record(tmp_path / "a", [0, 1, 2]), tmp_path / "marks.json", at0={"verdict": "drop"}, at1={"stop": 2})
    renumbered = record(tmp_path / "b", [1, 2, 0])
    assert spans(renumbered.select(file)) == [("episode_0", 2), ("episode_1", 5)]
    for number, seeds in enumerate([[7, 8, 9], [1, 2]]):
        with pytest.raises(dr.DataError, match="other data: episode episode_0, of 5 steps, has other values"):
            record(tmp_path / str(number), seeds).select(file)
    with pytest.raises(dr.DataError, match="cannot tell which episode"):
        record(tmp_path / "twins", [2, 1, 0, 0]).select(file)
    marked(renumbered, file, at1={"verdict": "keep"})
    assert MarksFile(view_of(renumbered), file).of(["episode_2"])["episode_2"]["verdict"] == "drop"
    assert spans(dr.open(tmp_path / "a").select(file)) == [("episode_1", 2), ("episode_2", 5)]


def test_names_types_and_the_order_of_joints_do_not_count(tmp_path):
    data = episodes.arm(tmp_path / "a.hdf5", [5, 5])
    file = marked(data, tmp_path / "marks.json", at1={"verdict": "drop"})
    assert json.loads(file.read_text())["episodes"]["demo_1"]["content"].keys() == {"action", "state"}
    turned = [{key: one[key][:, ::-1].astype(float) for key in ("action", "state")} for one in data]
    for other in (
        episodes.dataset(tmp_path / "b.hdf5", turned, {"action": list("abcdefg")}),
        data.edit(drop_fields="state"),
        data.edit(rename={"action": "a", "state": "s"}),
    ):
        assert spans(other.select(file)) == [("demo_0", 5)]


def test_a_frame_tells_apart_episodes_with_the_same_numbers(tmp_path):
    same = [{"action": np.arange(8.0).reshape(4, 2), "image": hdf5.frames(4, seed)} for seed in range(2)]
    file = marked(episodes.dataset(tmp_path / "a.hdf5", same), tmp_path / "marks.json", at0={"verdict": "drop"})
    swapped = episodes.dataset(tmp_path / "b.hdf5", same[::-1], channel_order="bgr", flip="both")
    assert spans(swapped.select(file)) == [("demo_0", 4)]
    lossy = dr.open(dr.pack(tmp_path / "a.hdf5", tmp_path / "pack", frames="jpeg"))
    assert spans(lossy.select(file)) == [("demo_1", 4)]
    with pytest.raises(dr.DataError, match="other data"):
        episodes.dataset(tmp_path / "c.hdf5", same[1:]).select(file)


def test_a_damaged_episode_can_be_marked(tmp_path):
    data = packs.dataset(tmp_path, {"action": packs.ArrayColumn(np.arange(16.0), faults=[1])})
    assert len(data.select(marked(data, tmp_path / "marks.json", at0={"verdict": "drop"}))) == len(data) - 1


def test_marks_of_a_whole_dataset_apply_to_a_split_that_is_read_alone(tmp_path):
    whole = dr.open(path := FIXTURE.with_name("rlds"))
    file = marked(whole, tmp_path / "marks.json", at0={"verdict": "drop"}, **{"at-1": {"verdict": "drop"}})
    assert sum(len(dr.open(path, split=split).select(file)) for split in whole.splits) == len(whole) - 2


def test_a_bags_trim_keeps_the_same_time_at_another_rate(tmp_path):
    for number in range(2):
        ros.write(tmp_path / "bags" / f"run_{number}", "mcap", ros.demonstration(20, number))
    data, fast = dr.open(tmp_path / "bags"), dr.open(tmp_path / "bags", fps=50)
    file = marked(data, tmp_path / "marks.json", at0={"start": 5, "stop": 12}, at1={"verdict": "drop"})
    (kept,) = fast.select(file)
    np.testing.assert_allclose(np.abs(kept["joint_states/position"][:, 0]), np.arange(25, 60) / 50)
    marked(dr.open(tmp_path / "bags", fps=3), file, at0={"verdict": "keep"})
    assert spans(data.select(file)) == [("run_0", 7)]
    file.write_text(file.read_text().replace('"start": 5', '"start": 6'))
    with pytest.raises(dr.DataError, match="in steps of another rate"):
        fast.select(file)
    ros.write(tmp_path / "others" / "run_0", "mcap", ros.demonstration(20, 5))
    with pytest.raises(dr.DataError, match="other data"):
        dr.open(tmp_path / "others", fps=50).select(file)


def test_the_viewer_keeps_marks_of_version_1_that_were_made_at_another_rate(tmp_path):
    data, marks = dr.open(path := BUILDERS["ros1"](tmp_path / "bags")), Marks()
    marks.set(data[0].id, len(data[0]), start=1)
    marks.save(file := tmp_path / "marks.json")
    fast = dr.open(path, fps=50)
    assert MarksFile(view_of(fast), file).of([data[0].id]) == {}
    with pytest.raises(ValueError, match="another rate"):
        marked(fast, file, at0={"verdict": "keep"})
    with pytest.raises(dr.DataError, match="at the same rate"):
        fast.select(file)
    marked(fast, file, at1={"verdict": "drop"})
    assert spans(data.select(file)) == [(data[0].id, len(data[0]) - 1), *spans(data[2:])]


def test_an_episode_named_twice_is_refused(tmp_path):
    lines = ['{"format": "demoreel-marks", "version": 1, "episodes": {', '"a": {"length": 1},', '"a": {"length": 1}}}']
    (tmp_path / "marks.json").write_text("\n".join(lines))
    with pytest.raises(dr.DataError, match="the key 'a' is given twice"):
        Marks.load(tmp_path / "marks.json")


def test_sixty_saves_at_once_from_two_viewers_keep_sixty(tmp_path):
    data, file = episodes.counting(tmp_path, [2] * 60), tmp_path / "marks.json"
    viewers = [MarksFile(view_of(data), file), MarksFile(view_of(data), file)]

    def save(position):
        change_mark(viewers[position % 2], view_of(data)[position], {"verdict": "drop"})
        assert viewers[1 - position % 2].of([data[position].id])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(save, range(60)))
    assert len(data.select(file)) == 0
