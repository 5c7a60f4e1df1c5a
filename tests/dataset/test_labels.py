"""The labels of a marks file become fields, and say nothing of what was not labelled."""

import json
import pickle
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import demoreel as dr
from builders import episodes, ros
from builders.command_line import run
from builders.lerobot import Built
from demoreel.dataset.marks import Contents, Marks
from demoreel.dataset.outcomes import stated_outcomes
from demoreel.dataset.view import view_of

FIXTURES = Path(__file__).parents[1] / "fixtures"
V3 = FIXTURES / "marks_v3.json"
TASK = "wipe the café's table"


def marks(path, data, **by_position):
    """Write a file as a script does. The keywords are positions, such as `at0`."""
    chosen = {data[int(at.removeprefix("at"))]: mark for at, mark in by_position.items()}
    entries = {episode.id: {"length": len(episode), **mark} for episode, mark in chosen.items()}
    path.write_text(json.dumps({"format": "demoreel-marks", "version": 3, "episodes": entries}))
    return path


def values(data, key):
    return [episode[key][:].tolist() for episode in data]


def assert_labelled_as_in_the_fixture(data):
    assert [episode.task for episode in data] == [TASK, "count", "count"]
    assert values(data, "subtask") == [[""] * 4, ["reach", "", "lift"], [""] * 4]
    assert values(data, "episode_success") == [[0] * 4, [1] * 3, [-1] * 4]
    assert [one and one.success for one in stated_outcomes(view_of(data))] == [False, True, None]
    assert [episode.meta.get("success") for episode in data] == [False, True, None]


@pytest.fixture
def data(tmp_path):
    return episodes.counting(tmp_path, [4, 4, 4], fps=10, task="count")


def test_version_3_applies_and_is_written_only_for_labels(data, tmp_path):
    labelled = data.select(V3)
    assert_labelled_as_in_the_fixture(pickle.loads(pickle.dumps(labelled)))
    assert labelled.roles == data.roles
    (loaded := Marks.load(V3)).save(again := tmp_path / "again.json")
    assert again.read_text() == V3.read_text()
    for name in ("demo_0", "demo_1"):
        loaded.set(name, 4, task=None, success=None, subtasks=[])
    loaded.save(again)
    assert json.loads(again.read_text())["version"] == 1


@pytest.mark.parametrize("to", ["pack", "lerobot-v3.0", "lerobot-v2.1", "rlds", "hdf5"])
def test_every_output_keeps_the_labels_and_takes_changed_ones(data, tmp_path, to):
    def write(view):
        out = tmp_path / "out"
        return dr.open(dr.pack(view, out) if to == "pack" else dr.convert(view, out, to, overwrite=True))

    assert_labelled_as_in_the_fixture(write(data.select(V3)))
    (changed := tmp_path / "marks.json").write_text(V3.read_text().replace("lift", "drop").replace("true", "false"))
    again = write(data.select(changed))
    assert (again[1]["subtask"][2], again[1]["episode_success"][0]) == ("drop", 0)
    assert [one and one.success for one in stated_outcomes(view_of(again))] == [False, False, None]


def test_labels_are_windowed_and_follow_resampling(data):
    labelled = data.select(V3)
    batch = dr.Samples(
        labelled[1:2],
        {"subtask": dr.Window("subtask", offsets=range(2)), "episode_success": dr.Window("episode_success")},
    ).take([0, 1])
    assert (batch["subtask"], batch["episode_success"].tolist()) == ([["reach", ""], ["", "lift"]], [1, 1])
    assert values(labelled.edit(resample=5), "subtask")[1] == ["reach", "lift"]
    assert values(labelled.edit(set_meta={2: {"success": True}}), "episode_success")[2] == [1] * 4


def test_only_kept_leaves_out_what_has_no_verdict(data, tmp_path):
    assert [episode.id for episode in data.select(V3, only_kept=True)] == ["demo_1"]
    assert data[2:].select(V3).fields.keys() == data.select(V3).fields.keys()
    with pytest.raises(ValueError, match="marks file"):
        data.select([0], only_kept=True)
    command = ["pack", str(data.path), str(tmp_path / "out"), "--only-kept"]
    assert (run(*command)[0], run(*command, "--marks", str(V3))[0]) == (2, 0)
    assert values(dr.open(tmp_path / "out"), "subtask") == [["reach", "", "lift"]]


def test_a_merge_with_unlabelled_data_has_what_that_states(data):
    steps = {"obs": np.zeros((2, 1), np.float32), "action": np.ones((2, 1), np.float32)}
    merged = dr.merge([dr.from_episodes([steps | {"success": True}, steps], fps=10), data.select(V3)])
    assert values(merged, "episode_success")[:3] == [[1, 1], [-1, -1], [0] * 4]
    assert values(merged, "subtask")[1::2] == [["", ""], ["reach", "", "lift"]]


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ([{"success": np.True_}, {"success": 0}, {}], [True, False, None]),
        ([{"is_episode_successful": False}, {"success": 0.5}, {"success_rate": 1}], [False, None, None]),
        ([{"failure": True}, {"failure": False}], [False, None]),
        ([{"next.success": np.array([0, 1, 0])}, {"next.success": np.zeros(3, int)}], [True, False]),
        ([{"next.success": np.zeros(3, bool)}] * 2, [None, None]),
        ([{"reward": np.array([0, 0, 1])}], [None]),
    ],
)
def test_an_outcome_is_only_what_is_stated(stated, expected):
    data = view_of(dr.from_episodes([{"action": np.zeros((3, 2)), **own} for own in stated]))
    assert [one and one.success for one in stated_outcomes(data)] == expected
    assert stated_outcomes(data, {data[0].id: True})[0] == (True, "its label")


def test_a_label_overrules_the_metadata_and_leaves_the_recorded_flags(tmp_path):
    own = {"action": np.zeros((3, 2)), "next.success": np.array([False, False, True]), "is_episode_successful": True}
    data = dr.from_episodes([own, own])
    labelled = data.select(marks(tmp_path / "marks.json", data, at0={"success": False}))
    assert labelled[0].meta == {"is_episode_successful": False, "success": False}
    assert values(labelled, "episode_success") == [[0] * 3, [1] * 3]
    assert values(labelled, "next.success") == values(data, "next.success")


def test_the_metadata_says_what_the_field_says(tmp_path):
    flagged = {"action": np.zeros((2, 2)), "next.success": np.array([False, True])}
    data = dr.from_episodes([flagged | {"success": 0.75}, flagged, flagged | {"failure": True}], fps=10)
    labelled = data.select(marks(tmp_path / "marks.json", data, at0={"success": False}))
    assert labelled[0].meta == {"success": False, "source_success": 0.75}
    assert [episode.meta["success"] for episode in dr.merge([labelled, data[1:]])] == [False, True, False, True, False]


def test_lerobot_can_filter_by_success_however_it_was_recorded(data, tmp_path):
    recorded = data.edit(set_meta={1: {"success": np.int64(1)}, 2: {"success": 0.5}})
    labelled = recorded.select(marks(tmp_path / "marks.json", data, at0={"success": False}))
    dr.convert(labelled, tmp_path / "out", "lerobot")
    listed = pq.read_table(tmp_path / "out/meta/episodes/chunk-000/file-000.parquet").to_pydict()
    assert (listed["success"], listed["source_success"]) == ([False, True, None], [None, None, 0.5])


def test_a_flag_that_some_episodes_lack_stays_one_through_rlds(data, tmp_path):
    view = data.edit(set_meta={0: {"checked": False, "note": "false"}, 1: {"checked": np.True_}})
    for number, to in enumerate(["rlds", "rlds", "lerobot"]):
        view = dr.open(dr.convert(view, tmp_path / str(number), to))
        assert [episode.meta.get("checked") for episode in view] == [False, True, None]
        assert view[0].meta["note"] == '"false"'


def test_lerobots_numbered_subtasks_and_tasks_follow(tmp_path):
    built = Built(tmp_path / "in", camera=False)
    built.set_column(0, "subtask_index", [0, 0, 1, 1, -1, 0, 0])
    built.set_column(1, "subtask_index", [1] * 5)
    info = json.loads((path := tmp_path / "in/meta/info.json").read_text())
    info["features"]["subtask_index"] = {"dtype": "int64", "shape": [1]}
    path.write_text(json.dumps(info))
    with pytest.raises(dr.DataError, match="no list of the texts"):
        (data := dr.open(tmp_path / "in")).select(marks(tmp_path / "marks.json", data, at0={"subtasks": [[0, 1, "a"]]}))
    lines = [json.dumps({"subtask_index": number, "subtask": text}) for number, text in enumerate(["reach", "grasp"])]
    path.with_name("subtasks.jsonl").write_text("\n".join(lines))
    label = {"task": "pour", "subtasks": [[0, 1.0, "grasp"], [1, 3, "tilt"]]}
    labelled = (data := dr.open(tmp_path / "in")).select(marks(tmp_path / "marks.json", data, at0=label))
    for view in (labelled, dr.open(dr.convert(labelled, tmp_path / "out", "lerobot"))):
        assert values(view, "subtask")[0] == ["grasp", "tilt", "tilt", *values(data, "subtask")[0][3:]]
        assert values(view, "subtask_index")[0][:3] == [1, 2, 2]
        assert values(view, "subtask")[1:] == values(data, "subtask")[1:]
        assert [episode.task for episode in view][:2] == ["pour", data[1].task]


def test_lerobots_timed_subtasks_follow(tmp_path):
    data = dr.open(FIXTURES / "lerobot_v30_annotated")
    file = marks(tmp_path / "marks.json", data, at0={"start": 1, "subtasks": [[2, 4, "tilt"]]})
    expected = values(data, "subtask")
    expected[0] = [expected[0][1], "tilt", "tilt", *expected[0][4:]]
    output = dr.open(dr.convert(data.select(file).edit(drop_fields=data.roles.cameras), tmp_path / "out", "lerobot"))
    assert values(output, "subtask") == expected
    messages = json.loads(output[0]["language_persistent"][0])
    assert [one["timestamp"] for one in messages if one["content"] == "tilt"] == [np.float32(1 / data.fps)]


def test_a_bags_subtasks_keep_the_same_time_at_another_rate(tmp_path):
    ros.write(tmp_path / "bag", "mcap", ros.demonstration(20, 0))
    data, fast, slow = (view_of(dr.open(tmp_path / "bag", fps=fps)) for fps in (None, 50, 2))
    Marks().save(file := tmp_path / "marks.json")

    def change(view, parts):
        (marked := Marks.load(file)).follow(contents := Contents(view.source))
        marked.change(contents, view[0], parts)
        marked.save(file)

    change(data, {"subtasks": [[1, 3, "reach"], [12, len(data[0]), "lift"]]})
    change(slow, {"success": True})
    with pytest.raises(ValueError, match="no step at this rate"):
        change(slow, {"start": 1})
    (episode,) = dr.open(tmp_path / "bag", fps=50).select(file)
    assert episode["subtask"][:].tolist() == [""] * 5 + ["reach"] * 10 + [""] * 45 + ["lift"] * (len(fast[0]) - 60)
    assert episode.meta["success"] is True


@pytest.mark.parametrize(
    ("mark", "message"),
    [
        ({"success": "false"}, "true or false"),
        ({"task": " "}, "not blank"),
        ({"task": "a\0"}, "must be plain text"),
        ({"subtasks": [[0, 5, "a"]]}, "from 0 to 5"),
        ({"subtasks": [[2, 4, "b"], [0, 3, "a"]]}, "Step 2 of episode demo_0 is in both"),
        ({"subtasks": [0, 2, "a"]}, r"list of \[start, stop, text\]"),
    ],
)
def test_labels_that_do_not_fit_are_refused(data, tmp_path, mark, message):
    with pytest.raises(dr.DataError, match=rf"marks\.json.*{message}"):
        data.select(marks(tmp_path / "marks.json", data, at0=mark))


def test_an_outcome_may_be_stated_in_words(data):
    worded = data.edit(set_meta={0: {"success": "False"}, 1: {"success": b"yes"}, 2: {"success": "maybe"}})
    assert [one and one.success for one in stated_outcomes(view_of(worded))] == [False, True, None]
