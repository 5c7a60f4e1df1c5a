import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import demoreel as dr
from builders import episodes, packs
from demoreel.dataset.marks import Mark, Marks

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
    with pytest.raises(ValueError, match="from 2 to 2"):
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
        ({"version": 2}, "Upgrade"),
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
