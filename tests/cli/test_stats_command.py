import json

import numpy as np
import pytest

from builders import toy_format
from builders.command_line import run

installed = toy_format.installed


@pytest.fixture
def path(tmp_path):
    action = np.array([[1, np.nan], [np.inf, np.nan], [3, np.nan], [2, np.nan]])
    more = {"reward\x1b[2J": np.arange(4), "wide": np.zeros((4, 70)), "cloud": np.zeros((4, 2000))}
    toy_format.write(tmp_path / "runs.toy", [3, 1], action=action, **more)
    return tmp_path / "runs.toy"


def test_json_has_a_list_per_dimension(path):
    found = run("stats", path, "--json").json
    assert list(found) == ["action", "state", "reward\x1b[2J", "wide"]
    assert [found["action"][name] for name in ("count", "skipped", "mean")] == [[3, 0], [1, 4], [2, None]]
    assert [found["reward\x1b[2J"][name] for name in ("count", "min", "max", "q01")] == [[4], [0], [3], [0.03]]
    assert run("stats", path, "--json", "--split", "val", "--field", "action").json["action"]["mean"] == [2, None]


def test_the_table_shows_each_dimension_and_says_what_it_leaves_out(path):
    status, out, err = run("stats", path)
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert (status, err, lines[0]) == (0, "", f"{path}: 2 episodes, 4 steps")
    assert lines[2:5] == [
        "field dimension count skipped mean std min q01 q50 q99 max",
        "action 0 3 1 2 0.8165 1 1.02 2 2.98 3",
        "1 0 4 - - - - - - -",
    ]
    assert "\x1b" not in out
    assert lines[-4:] == [
        "and 66 more (--json)",
        "",
        "Add --images to measure camera.",
        "Fields of over 1,024 values a step need --field: cloud.",
    ]


def test_image_statistics_state_their_sample_and_scale(path):
    out = run("stats", path, "--images", "--frames", 2, "--seed", 5).out
    assert "camera: the pixels of 2 frames (seed 5), on a scale of 0 to 1." in out
    assert run("stats", path, "--images", "--json").json["camera"]["notes"]["frames"] == 4


def test_another_tools_file_is_written_but_not_over_an_existing_one(path, tmp_path):
    out = tmp_path / "statistics.json"
    command = ["stats", path, "--field", "state", "--rename", "state=action", "--out", out, "--layout", "openvla"]
    assert run(*command, "--dataset", "toy").status == 0
    refused = run(*command)
    assert (refused.status, "--overwrite" in refused.err) == (2, True)
    assert json.loads(out.read_text())["toy"]["num_trajectories"] == 2
    assert run(*command, "--overwrite").status == 0
    assert len(json.loads(out.read_text())["action"]["q99"]) == 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--field", "actoin"], "Did you mean 'action'"),
        (["--field", "task"], "holds text"),
        (["--layout", "octo"], "--out"),
        (["--field", "state", "--out", "new.json", "--layout", "openpi"], "'actions'"),
        (["--out", "new.json", "--rename", "state"], "KEY=NAME"),
        (["--out", "new.json", "--rename", "stat=x"], "Did you mean 'state'"),
        (["--out", "new.json", "--rename", "state=action"], "same name"),
    ],
)
def test_mistakes_end_with_status_2(path, monkeypatch, flags, message):
    monkeypatch.chdir(path.parent)
    status, out, err = run("stats", path, *flags)
    assert (status, out, message in err) == (2, "", True)
    assert not (path.parent / "new.json").exists()
