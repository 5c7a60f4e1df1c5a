"""The last step of bench: what a pack would gain."""

import shlex
import tempfile
from pathlib import Path

import numpy as np
import pytest

import demoreel as dr
from builders import toy_format
from builders.command_line import run
from demoreel.dataset.view import view_of
from demoreel.tools import bench as bench_pack
from demoreel.tools.bench import Speed

installed = toy_format.installed
QUICK = ("--seconds", 0.04, "--threads", 1)


@pytest.fixture
def path(tmp_path):
    toy_format.write(tmp_path / "my arm.toy")
    return tmp_path / "my arm.toy"


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def speed_of(samples_per_second):
    return Speed(samples_per_second, 0, 0, samples=1, seconds=1, batch_size=4, threads=0)


def test_the_printed_command_writes_a_pack_of_the_size_foretold(path, temporary, monkeypatch):
    monkeypatch.chdir(path.parent)
    done = run("bench", path, "--size", "30x40", "--split", "train", "--flip", "vertical", "--json", *QUICK)
    gain = done.json["pack"]
    assert gain["speed_up"] == pytest.approx(gain["samples_per_second"] / done.json["samples_per_second"])
    assert (done.err, list(temporary.iterdir())) == ("", [])
    assert run(*shlex.split(gain["command"])[1:]).status == 0
    packed, source = dr.open("my arm.reel"), dr.open(path, split="train", flip="vertical")
    expected = dr.Samples(source, {"camera": dr.Window("camera", size=(30, 40))}).take(range(15))["camera"]
    assert np.array_equal(np.concatenate([episode["camera"][:] for episode in packed]), expected)
    assert gain["bytes"] == sum(episode[key][:].nbytes for episode in packed for key in packed.fields)


def test_the_gain_is_shown_only_for_frames_that_are_not_packed(path):
    assert "From a raw pack" in run("bench", path, *QUICK).out
    assert run("bench", path, "--field", "action", "--json", *QUICK).json["pack"] is None
    packed = dr.pack(path, path.with_suffix(".reel"), progress=False)
    assert run("bench", packed, "--json", *QUICK).json["pack"] is None


def test_a_recipe_with_timed_windows_and_step_numbers_is_tried_too(path, tmp_path):
    toy_format.write(path, time=np.arange(19) / 10)
    windows = {"view": dr.Window("camera", seconds=[-0.1, 0], size=(3, 4)), "step": dr.Window("@step")}
    dr.Samples(dr.open(path, split="train"), windows, [dr.RandomFlip("view")]).recipe.save(tmp_path / "recipe.json")
    done = run("bench", path, "--recipe", tmp_path / "recipe.json", *QUICK)
    assert (done.status, done.err, done.out.endswith(".reel' --size 3x4 --field camera\n")) == (0, "", True)


def test_a_trial_that_cannot_be_written_leaves_the_other_figures(path, temporary):
    temporary.rmdir()
    done = run("bench", path, "--json", *QUICK)
    assert (done.status, done.json["pack"], "was not measured" in done.err) == (0, None, True)


def test_the_pack_is_not_proposed_inside_its_source(monkeypatch):
    monkeypatch.chdir(source := Path(__file__).parents[1].resolve() / "fixtures" / "rlds")
    command = run("bench", ".", "--json", *QUICK).json["pack"]["command"]
    assert shlex.split(command)[2:4] == [".", str(source.with_name("rlds.reel"))]


@pytest.mark.parametrize(("rate", "room", "steps"), [(1e6, 1e6, 15), (350, 1e6, 7), (1e6, 500, 3), (1, 1, 1)])
def test_a_trial_is_bounded_by_time_and_disk(path, monkeypatch, rate, room, steps):
    monkeypatch.setattr(bench_pack, "MAX_TRIAL_BYTES", int(room))
    samples = dr.Samples(dr.open(path, split="train"), {"camera": dr.Window("camera", [-1, 0])})
    assert bench_pack.try_pack(samples, speed_of(rate), 0.02).steps == steps


@pytest.mark.parametrize(("sizes", "packed_at"), [([(3, 4), (3, 4)], (3, 4)), ([(3, 4), None], None)])
def test_a_trial_resizes_only_if_every_window_keeps_its_values(path, sizes, packed_at):
    windows = {f"view {number}": dr.Window("camera", size=size) for number, size in enumerate(sizes)}
    samples = dr.Samples(dr.open(path, split="train"), windows)
    assert bench_pack.try_pack(samples, speed_of(1e6), 0.01).size == packed_at


def test_a_trial_holds_the_first_steps_of_the_selection(path, tmp_path):
    data = dr.open(path).select([2, 0, 1])
    packed = dr.open(dr.pack(bench_pack._head(view_of(data), ["camera"], 9), tmp_path / "head", progress=False))
    assert [(episode.id, len(episode)) for episode in packed] == [("run_2", 7), ("run_0", 2)]
    assert np.array_equal(packed[0]["camera"][:], data[0]["camera"][:])
    assert np.array_equal(packed[1]["camera"][:], data[1]["camera"][:2])
