import numpy as np
import pytest

from builders import hdf5
from builders.command_line import run
from builders.lerobot import Built


@pytest.fixture
def broken(tmp_path):
    arrays = hdf5.demos([4] * 12)
    for number in range(10):
        arrays[f"data/demo_{number}/actions"][1, 2] = np.nan
    return hdf5.write(tmp_path / "demo.hdf5", arrays)


def test_a_sound_dataset_exits_with_0(tmp_path):
    outcome = run("check", hdf5.robomimic(tmp_path / "demo.hdf5"))
    assert (outcome.status, outcome.err) == (0, "")
    assert "0 errors, 0 warnings" in outcome.out


def test_findings_are_grouped_and_an_error_exits_with_1(broken):
    outcome = run("check", broken, "--fps", 20)
    assert outcome.status == 1
    assert outcome.out.count("error non-finite-action (10)") == 1 and "and 2 more" in outcome.out
    assert f"2 episodes with no error: data = dr.check({str(broken)!r}, fps=20.0).sound()" in outcome.out
    assert run("check", broken, "--all").out.count("it is nan in dimension 2") == 10


def test_json(broken):
    outcome = run("check", broken, "--json", "--deep")
    assert (outcome.status, outcome.json["episodes"], outcome.json["sound"]) == (1, 12, ["demo_10", "demo_11"])
    expected = {"code": "non-finite-action", "severity": "error", "episode": "demo_0", "field": "actions", "step": 1}
    assert outcome.json["findings"][0].items() >= expected.items()


def test_a_file_too_damaged_to_open_exits_with_1(broken):
    broken.write_bytes(broken.read_bytes()[:2000])
    outcome = run("check", broken, "--json")
    assert outcome.status == 1
    assert [(one["code"], one["file"]) for one in outcome.json["findings"]] == [("cut-off-file", str(broken))]
    assert "It does not open." in run("check", broken).out


def test_what_is_no_dataset_or_is_not_read_exits_with_2(tmp_path, broken):
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.txt").touch()
    Built(tmp_path / "future", camera=False).set_info(codebase_version="v9.0")
    for arguments in (["absent"], ["empty"], ["notes.txt"], ["future"], [broken.name, "--split", "val"]):
        outcome = run("check", tmp_path / arguments[0], *arguments[1:])
        assert (outcome.status, outcome.out) == (2, "") and outcome.err.startswith("error: ")
