"""`--describe`, on every command that takes a dataset."""

import inspect
import pkgutil
import shlex
from importlib import import_module

import numpy as np
import pytest

import demoreel as dr
from builders.command_line import run
from builders.episodes import dataset
from demoreel.cli import commands

# What each needs besides the dataset.
ARGUMENTS = {
    "convert": ["OUT", "--to", "rlds"],
    "diff": ["DATA"],
    "embed": ["OUT", "--encoder", "resnet18"],
    "export": ["out.gif"],
    "pack": ["OUT"],
    "repair": ["OUT"],
    "view": ["--no-browser"],
}
TAKING_A_DATASET = [
    name
    for _, name, _ in pkgutil.iter_modules(commands.__path__)
    if not name.startswith("_")
    and any(
        word in str(inspect.signature(getattr(import_module(f"{commands.__name__}.{name}"), name)))
        for word in ("DatasetArgument", "demoreel.cli.edits")
    )
]


@pytest.fixture
def path(tmp_path, monkeypatch):
    """Nothing in its names tells that `drive` is the action, or that its second dimension is a gripper."""
    monkeypatch.chdir(tmp_path)
    steps = np.arange(40.0)
    drive = np.stack([np.sin(steps / 9), np.cos(steps / 15), steps], axis=1)
    broken = np.where((steps[:, None] == 5) & [True, False, False], np.nan, drive + 1)
    frames = np.random.default_rng(0).integers(256, size=(40, 16, 16, 3), dtype=np.uint8)
    episodes = [{"drive": own, "view": frames} for own in (drive, broken)]
    (tmp_path / "arm.yaml").write_text(
        "action: drive\nfps: 7\nchannel_order: {view: bgr}\ndimensions: {drive: 'joint, position gripper, other'}"
    )
    return dataset(tmp_path / "data", episodes).path


@pytest.mark.parametrize("command", TAKING_A_DATASET)
def test_a_description_that_does_not_fit_is_refused(path, tmp_path, command):
    (tmp_path / "other.toml").write_text('action = ["wheels"]')
    more = [path if word == "DATA" else word for word in ARGUMENTS.get(command, [])]
    status, out, err = run(command, path, *more, "--describe", "other.toml")
    assert (status, out) == (2, "")
    assert "other.toml does not fit" in err


def test_no_command_is_overlooked():
    assert {*ARGUMENTS, "bench", "check", "index", "info", "sample", "stats", "timeline", "tree"} <= {*TAKING_A_DATASET}


def test_check_takes_a_described_action_for_one_and_prints_code_that_does_too(path):
    assert run("check", path).status == 0
    status, out, _ = run("check", path, "--describe", "arm.yaml")
    assert (status, "non-finite-action" in out) == (1, True)
    code = next(line for line in out.splitlines() if "data = " in line).partition("data = ")[2]
    sound = eval(code, {"dr": dr})
    assert (len(sound), sound.roles.action) == (1, ("drive",))


def test_tree_timeline_diff_and_stats_show_the_described_dataset(path):
    described = ["--describe", "arm.yaml"]
    assert "@fps = 7" in run("tree", path, *described).out
    assert run("timeline", path, "--json", *described).json["fields"][0].startswith("drive[1] > ")
    assert (run("diff", path, path).status, run("diff", path, path, *described).status) == (0, 1)
    assert run("stats", path, "--out", "stats.json", "--layout", "openpi", *described).status == 0
    assert dr.load_stats("stats.json")["actions"].mean.shape == (3,)


def test_the_command_that_bench_prints_keeps_the_description(path):
    command = run("bench", path, "--seconds", "0.05", "--json", "--describe", "arm.yaml").json["pack"]["command"]
    words = shlex.split(command)
    assert run(*words[1:]).status == 0
    np.testing.assert_array_equal(dr.open(words[3])[0]["view"][0], dr.open(path)[0]["view"][0][..., ::-1])


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.yaml", "deltas: {drive: [true, false, false]}", "numbers or names of dimensions"),
        ("a.yaml", "dimensions: {drive: 2 joints, gripper}", "in quotes"),
        ("a.yaml", "names: {drive: [x, y, on]}", "in quotes"),
        ("a.yaml", "version: 0", "whole number from 1"),
        ("a.toml", 'units.observation.state = "rad"', "has dots in quotes"),
        ("a.json", '{"dimensions": {"drive": "3 elbows"}}', "dimensions of 'drive': '3 elbows'"),
    ],
)
def test_a_slip_in_a_file_written_by_hand_is_named(path, tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    status, _, err = run("info", path, "--describe", name)
    assert (status, name in err, cause in " ".join(err.split())) == (2, True, True)
