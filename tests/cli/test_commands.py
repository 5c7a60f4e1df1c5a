"""info, bench, cache and demo."""

import re
import shutil
import signal
import sys
import threading
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import demoreel as dr
from builders import toy_format
from builders.command_line import run
from demoreel.media import video_decoder
from demoreel.tools import bench
from demoreel.tools.demo import recording as demo_dataset

installed = toy_format.installed
FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def path(tmp_path):
    toy_format.write(tmp_path / "a.toy", task=np.repeat(["pour", "stack", "stack", ""], toy_format.LENGTHS))
    return tmp_path / "a.toy"


def pasted(out):
    """The names that the printed code defines."""
    names = {}
    exec(out[out.index("import demoreel") : out.index("batch_size=64)))") + 16], names)
    return names


def test_info_as_json(path):
    about = run("info", path, "--json", "--fps", 10).json
    assert (about["format"], about["episodes"], about["steps"], about["fps"]) == ("toy", 4, 19, 10)
    assert about["lengths"] == {"min": 3, "median": 4.5, "max": 7}
    assert (about["splits"], about["tasks"]) == ({"train": 3, "val": 1}, {"stack": 2, "pour": 1})
    camera = {"shape": [6, 8, 3], "dtype": "uint8", "kind": "image", "names": None, "incomplete_episodes": 0}
    assert about["fields"]["camera"] == {**camera, "unit": None}


def test_info_counts_only_the_split_asked_for(path):
    about = run("info", path, "--json", "--split", "val").json
    assert (about["episodes"], about["steps"], about["fps"], about["tasks"]) == (1, 4, None, {})


def test_info_says_what_is_missing_unread_and_assumed(path):
    toy_format.write(path, cut=[1])
    done = run("info", path)
    assert (done.status, done.err) == (0, "")
    for text in ["3 to 7 steps", "6x8x3", "run_1 is cut off", "1 of 4 episodes", "not an array", "--channel-order bgr"]:
        assert text in done.out


@pytest.mark.parametrize("name", ["rlds", "lerobot_v21", "lerobot_v30"])
def test_the_code_that_info_prints_runs_at_80_columns(name, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    batch = pasted(run("info", FIXTURES / name, "--flip", "both").out)["batch"]
    assert any(name.startswith("action") and values.shape[1] == 8 for name, values in batch.items())
    assert any(getattr(values, "ndim", 0) == 5 for values in batch.values())


@pytest.mark.parametrize(("cut", "samples"), [([0], 10), ([1], 12), ([0, 1], 7), ([0, 1, 2], 15)])
def test_the_code_that_info_prints_avoids_missing_data(tmp_path, cut, samples):
    path = tmp_path / 'it\'s "a" \\.toy'
    toy_format.write(path, cut=cut)
    with pytest.warns(dr.DataWarning, match="partly there"):
        batch = pasted(run("info", path).out)["batch"]
    assert (len(batch["action"]), "camera" in batch) == (samples, len(cut) < 3)


def test_bench_measures_the_windows_asked_for(path):
    before = set(threading.enumerate()), signal.getsignal(signal.SIGALRM)
    options = "--field camera --size 3x4 --batch-size 5 --threads 1 --seconds 0.05 --json"
    done = run("bench", path, *options.split())
    speed = done.json
    assert (done.err, speed["batch_size"], speed["threads"]) == ("", 5, 1)
    assert speed["windows"] == {"camera": {"field": "camera", "offsets": [-1, 0], "size": [3, 4]}}
    assert speed["samples_per_second"] == pytest.approx(speed["samples"] / speed["seconds"])
    assert speed["bytes_per_second"] == pytest.approx(speed["samples_per_second"] * 2 * (3 * 4 * 3 + 1))
    assert list(speed["seconds_per_sample"]) == ["read", "decode", "resize", "transform", "assemble"]
    assert sum(speed["seconds_per_sample"].values()) > 0
    assert (set(threading.enumerate()), signal.getsignal(signal.SIGALRM)) == before


def test_bench_runs_a_saved_recipe(path, tmp_path):
    windows = {"chunk": dr.Window("action", offsets=range(3))}
    samples = dr.Samples(dr.open(path, split="train"), windows, [dr.Normalize("chunk", "mean_std")])
    samples.recipe.save(tmp_path / "recipe.json")
    words = ["bench", path, "--recipe", tmp_path / "recipe.json", "--seconds", 0.05]
    assert list(run(*words, "--json").json["windows"]) == ["chunk"]
    assert re.search(r"action +3 +2\n", run(*words).out)
    assert run(*words, "--size", "8x8").status == 2


def test_bench_leaves_out_incomplete_episodes_and_says_so(path):
    toy_format.write(path, cut=[1])
    done = run("bench", path, "--seconds", 0.05)
    assert (done.status, "samples per second" in done.out, "Left out 1 episode" in done.err) == (0, True, True)


def test_every_module_that_bench_watches_for_exists():
    assert [module for module in bench._STAGE_OF_MODULE if find_spec(module) is None] == []


def test_bench_tells_stages_apart_by_the_innermost_call():
    def called_from(module, then):
        return eval("lambda: then()", {"__name__": module, "then": then})

    def stage():
        return bench._stage(sys._getframe())

    assert stage() == "assemble"
    assert called_from("demoreel.formats.rlds.reader", called_from("demoreel.media.images", stage))() == "decode"
    assert called_from("demoreel.media.video_decoder", called_from("demoreel.storage.files", stage))() == "read"
    assert called_from("demoreel.dataset.derived_columns", called_from("demoreel.media.resize", stage))() == "resize"


def test_cache_lists_and_clears_one_dataset_or_all(cache, tmp_path, monkeypatch):
    def listed():
        return [Path(dataset["path"]).name for dataset in run("cache", "--json").json["datasets"]]

    assert "Nothing is cached" in run("cache").out
    for name in ("arm", "arm2", "gone"):
        dr.open(shutil.copytree(FIXTURES / "rlds", tmp_path / name))
    shutil.rmtree(tmp_path / "gone")
    assert listed() == ["arm", "arm2", "gone"]
    assert "3 datasets" in run("cache", "list").out
    monkeypatch.chdir(tmp_path / "arm2")
    assert "Cleared 1 dataset" in run("cache", "clear", "../arm").out
    assert listed() == ["arm2", "gone"]
    assert run("cache", "clear").status == 0
    assert not list(cache.iterdir())


@pytest.fixture
def short_demo(monkeypatch):
    monkeypatch.setattr(demo_dataset, "EPISODES", 2)
    monkeypatch.setattr("demoreel.cli.commands.demo._SECONDS", 0.02)


def test_the_demo_runs_twice_and_its_code_runs(cache, short_demo):
    first = run("demo")
    (file,) = cache.rglob("*.hdf5")
    written = file.stat().st_mtime_ns
    second = run("demo")
    assert [(done.status, done.err) for done in (first, second)] == [(0, "")] * 2
    assert file.stat().st_mtime_ns == written
    batch = pasted(second.out)["batch"]
    assert (batch["camera_image"].shape, batch["actions"].shape) == ((64, 2, 128, 128, 3), (64, 8, 4))
    assert batch["task"][0].startswith("reach for the")


def test_the_demo_loads_from_video_and_leaves_its_folder_one_dataset(tmp_path, short_demo, monkeypatch):
    decoded, decode = [], video_decoder._Decoder.decode
    monkeypatch.setattr(video_decoder._Decoder, "decode", lambda *given: decoded.append(1) or decode(*given))
    done = run("demo", tmp_path)
    assert (done.status, bool(decoded), "Decoded" in done.out) == (0, True, True)
    assert [path.name for path in tmp_path.iterdir()] == ["reach.hdf5"]
    assert "obs/camera_image" in dr.open(tmp_path, split="train").fields


def test_the_demo_draws_frames_on_a_colour_terminal(tmp_path, short_demo, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLORTERM": "truecolor", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)
    lines = run("demo", tmp_path / "new" / "folder").out.splitlines()
    assert {line.count("\u2580") for line in lines} == {0, 75}


def test_the_demo_never_replaces_a_users_file(tmp_path):
    (tmp_path / "reach.hdf5").write_text("mine")
    done = run("demo", tmp_path)
    assert (done.status, "already exists" in done.err, (tmp_path / "reach.hdf5").read_text()) == (2, True, "mine")
