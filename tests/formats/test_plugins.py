"""What a format gets from `demoreel.plugins`: its options, its checks, and safety that it need not ask for."""

import json
import multiprocessing
import os
import pickle
import subprocess
import sys
import time
from collections import UserList
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest

import demoreel as dr
from builders import hdf5, toy_format
from builders.command_line import run
from demoreel.dataset.source import OpenOptions
from demoreel.formats import registry
from demoreel.plugins import Format, Option, Recording, register

installed = toy_format.installed
TESTS = Path(__file__).parents[1]
FRAMES = np.arange(4 * 6 * 8 * 3).reshape(4, 6, 8, 3).astype(np.uint8)


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "registered", dict(registry.registered))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "robot.toy"


@pytest.fixture
def action(path):
    return toy_format.write(path)["action"]


def actions(data):
    return np.concatenate([episode["action"][:] for episode in data])


def python(*arguments, more_paths=()):
    paths = os.pathsep.join([*map(str, more_paths), *filter(None, [os.environ.get("PYTHONPATH")]), str(TESTS)])
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True, check=False)


def test_an_option_is_a_keyword_of_open_and_travels_with_the_dataset(path, action, tmp_path):
    data = dr.open(path, gain=np.int64(2))
    np.testing.assert_array_equal(actions(dr.open(path)), action)
    for view in (data, pickle.loads(pickle.dumps(data)), dr.open(dr.pack(data, tmp_path / "pack"))):
        np.testing.assert_array_equal(actions(view), 2 * action)
    np.testing.assert_array_equal(actions(dr.open(dr.pack(dr.open(path, gain=3), tmp_path / "pack"))), 3 * action)
    merged = pickle.loads(pickle.dumps(dr.merge({"a": data, "b": dr.open(path)})))
    np.testing.assert_array_equal(actions(merged), np.concatenate([2 * action, action]))


def test_a_process_that_has_not_registered_the_format_opens_a_pickle(path, action, tmp_path):
    (tmp_path / "data.pickle").write_bytes(pickle.dumps(dr.open(path, gain=2)))
    script = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb'))[0]['action'][0, 0].item())"
    assert float(python("-c", script, tmp_path / "data.pickle").stdout) == 2 * action[0, 0]


class Negated(toy_format.Toy):
    def read(self, path):
        return Recording({id: one | {"action": -one["action"]} for id, one in super().read(path).episodes.items()})


def test_a_pickle_keeps_its_class_when_the_name_is_registered_again(path, action):
    pickled = pickle.dumps(dr.open(path))
    register("toy", Negated)
    np.testing.assert_array_equal(actions(dr.open(path)), -action)
    np.testing.assert_array_equal(actions(pickle.loads(pickled)), action)


def test_a_format_that_opens_its_path_reads_from_a_web_server(path, action, web):
    data = dr.open(web.put(path), gain=2)
    for view in (data, pickle.loads(pickle.dumps(data))):
        np.testing.assert_array_equal(actions(view), 2 * action)


def test_cached_values_depend_on_the_options_and_the_version(path, action, monkeypatch):
    def assert_scaled(factor, **options):
        data = dr.open(path, **options)
        np.testing.assert_array_equal(actions(data), factor * action)
        np.testing.assert_array_equal(dr.stats(data)["action"].max, factor * action.max(axis=0))

    def read_negated(self, path, read=toy_format.Toy.read):
        self.gain = -self.gain
        return read(self, path)

    for version in (None, "1"):
        monkeypatch.setattr(toy_format.Toy, "version", version)
        for gain in (1, 2, 1):
            assert_scaled(gain, gain=gain)
    monkeypatch.setattr(toy_format.Toy, "read", read_negated)
    for version in (None, "2"):
        monkeypatch.setattr(toy_format.Toy, "version", version)
        np.testing.assert_array_equal(actions(dr.open(path)), -action)


def test_check_and_index_take_the_options(path, action, tmp_path, monkeypatch):
    assert not [one for one in dr.check(path, deep=True).findings if one.severity == "error"]
    report = dr.check(path, deep=True, gain=100)
    (found,) = [one for one in report.findings if one.severity == "error"]
    assert (found.code, found.episode, found.field) == ("damaged", "run_1", "action")
    assert [episode.id for episode in report.sound()] == ["run_0", "run_2", "run_3"]

    monkeypatch.setattr(toy_format.Toy, "version", "1")
    exported = tmp_path / "toy.index"
    assert dr.index(path, export=exported, gain=2).built
    monkeypatch.setenv("DEMOREEL_CACHE", str(tmp_path / "another cache"))
    with pytest.raises(dr.DataError, match="exported with gain=2, not 3"):
        dr.index(path, import_from=exported, gain=3)
    with pytest.raises(TypeError, match="Did you mean 'gain'"):
        dr.index(path, import_from=exported, gian=2)
    assert dr.index(path, import_from=exported).imported
    np.testing.assert_array_equal(actions(dr.open(path, gain=2)), 2 * action)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"gian": 2}, TypeError, "Did you mean 'gain'.*\n  gain: What the actions are multiplied by"),
        ({"gian": None}, TypeError, "Did you mean 'gain'"),
        ({"chanel_order": "bgr"}, TypeError, "Did you mean 'channel_order'"),
        ({"align_by": "hold"}, ValueError, "are for ROS bags, and .*robot.toy is toy"),
        ({"episodes": [0, 1]}, TypeError, r"select\(\[0, 1\]\)"),
        ({"gain": 0}, ValueError, "gain cannot be 0. What the actions"),
        ({"gain": 2.5}, TypeError, "gain must be a whole number, not 2.5"),
        ({"gain": True}, TypeError, "gain must be a whole number"),
    ],
)
def test_a_mistaken_option_is_refused(path, action, options, error, message):
    for function in (dr.open, dr.check, dr.index):
        with pytest.raises(error, match=message):
            function(path, **options)


def test_a_plugins_option_is_refused_for_another_format_unless_it_is_none(tmp_path):
    path = hdf5.aloha(tmp_path / "episode_0.hdf5")
    assert len(dr.open(path, gain=None, align_to=None)) == 1
    with pytest.raises(ValueError, match=r"gain=... is for toy files.*is hdf5"):
        dr.open(path, gain=2)


def test_the_commands_take_an_option_and_pass_it_on(path, action):
    assert "gain=2," in run("info", path, "--option", "gain=2").out
    assert run("check", path, "--deep", "--option", "gain=100").status == 1
    for pair, message in [
        ("gian=2", "Did you mean 'gain'"),
        ("gain=high", "whole number, not 'high'"),
        ("gain", "NAME=VALUE"),
        ("fps=3", "Use --fps"),
    ]:
        done = run("info", path, "--option", pair)
        assert (done.status, message in done.err) == (2, True), done.err


def test_an_installed_format_is_found_beside_one_that_does_not_load(path, action, tmp_path):
    (record := tmp_path / "site" / "toy_format-1.0.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: toy-format\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text("[demoreel.formats]\nbad = no_such:Bad\ntoy = builders.toy_format:Toy\n")
    done = python("-m", "demoreel", "info", path, "--option", "gain=2", "--json", more_paths=[record.parent])
    assert json.loads(done.stdout)["format"] == "toy"
    assert "'bad' is installed, but does not load" in done.stderr


def test_one_line_builds_a_format_in(path, action, tmp_path, monkeypatch):
    monkeypatch.delitem(registry.registered, "toy")
    monkeypatch.setitem(registry.BUILT_IN, "built", "builders.toy_format:Toy")
    assert dr.open(path, gain=2).format == "built"
    with pytest.raises(dr.DataError, match=r"HDF5 files and toy files \(\*\.toy\)"):
        dr.open(tmp_path)


def test_the_help_of_a_command_lists_the_formats_without_loading_numpy():
    script = "import atexit, sys; atexit.register(lambda: print('numpy' in sys.modules)); "
    shown = " ".join(python("-c", script + "from demoreel.cli import main; main(['info', '--help'])").stdout.split())
    assert ", ".join(registry.BUILT_IN) in shown
    assert shown.endswith("False")


def test_the_text_that_stored_fingerprints_digest_stays_the_same():
    assert repr(OpenOptions.from_keywords({"align_by": "hold", "format": "ros", "fps": 30})) == (
        "OpenOptions(split=None, format='ros', fps=30, task=None, channel_order=None, flip=None, checksums=False, "
        "episodes=None, length_from=None, absent_chunks=None, align_to=None, align_by='hold', align_tolerance=None)"
    )


def test_a_mistake_in_a_class_shows_when_it_is_registered():
    for name, kind, message in [
        ("hdf5", toy_format.Toy, "built-in"),
        ("empty", type("Empty", (Format,), {}), "have a method read"),
        ("clash", type("Clash", (toy_format.Toy,), {"fps": Option(float, "The rate.")}), "option 'fps'"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            register(name, kind)


def opened(folder, read):
    """Open a folder with a format whose `read` is this function of the path."""
    register("own", type("Own", (Format,), {"read": lambda _, path: read(path)}))
    return dr.open(folder, format="own")


def test_lists_texts_and_nested_dicts_become_fields(tmp_path):
    episodes = [
        {"obs": {"q": [[1, 2]] * 4, "image": FRAMES.transpose(0, 3, 1, 2)}, "instruction": "wipe", "done": True},
        {"obs": {"q": [[0.5, 2]] * 4, "image": FRAMES.transpose(0, 3, 1, 2)}, "instruction": ["a", "b"] * 2},
    ]
    data = opened(tmp_path, lambda _: Recording(episodes, fps=5, meaning={"action": "obs/q"}))
    assert (data.fps, data.roles.action, data.roles.cameras) == (5, ("obs/q",), ("obs/image",))
    assert [(one.id, one["obs/q"][3].tolist(), one["task"][3]) for one in data] == [
        ("episode_0", [1, 2], "wipe"),
        ("episode_1", [0.5, 2], "b"),
    ]
    np.testing.assert_array_equal(data[1]["obs/image"][:], FRAMES, strict=True)
    with pytest.raises(KeyError, match="'done' is not read as a field"):
        data[0]["done"]


@pytest.mark.parametrize(
    ("odd", "code", "message"),
    [
        ({"x": np.ones((4, 3))}, "changing-field", r"'x' of episode episode_1 is float64 \(3,\).*float64 \(2,\)"),
        ({"x": [[1, 2], [3], [4], [5]]}, "changing-field", "'x' of episode episode_1 is not an array of one shape"),
        ({"x": np.ones((3, 2))}, "missing-rows", "'x' of episode episode_1 is cut off: it has 3 of 4 steps"),
        ({}, "missing-field", "'x' of episode episode_1 is missing"),
    ],
)
def test_a_field_that_does_not_fit_is_named_and_never_served(tmp_path, odd, code, message):
    usual = {"action": np.zeros(4), "x": np.ones((4, 2))}
    with pytest.warns(dr.DataWarning, match=message):
        data = opened(tmp_path, lambda _: Recording([usual, {"action": np.zeros(4), **odd}, usual]))
    np.testing.assert_array_equal(data[2]["x"][:], usual["x"])
    with pytest.raises(dr.DataError, match=message):
        data[1]["x"][3]
    errors = [(one.code, one.episode, one.field) for one in dr.check(data).findings if one.severity == "error"]
    assert errors == [(code, "episode_1", "x")]


@pytest.mark.filterwarnings("ignore::demoreel.DataWarning")
def test_an_unreadable_episode_costs_only_itself(tmp_path):
    episodes = {"a": dr.DataError("a.log is torn."), "b": {"x": [1]}, "c": {"x": []}}
    with pytest.warns(dr.DataWarning, match=r"(?s)a.log is torn.*c has no steps"):
        data = opened(tmp_path, lambda _: Recording(episodes, splits={"val": ["a", "b"]}))
    assert [episode.id for episode in data] == [one.id for one in dr.open(tmp_path, format="own", split="val")] == ["b"]


@pytest.mark.parametrize(
    "facts", [{"fps": 0}, {"time_key": "y"}, {"splits": {"val": ["b"]}}, {"meaning": {"action": "y"}}], ids=str
)
def test_a_fact_that_does_not_fit_the_episodes_is_refused(tmp_path, facts):
    with pytest.raises((ValueError, KeyError), match=r"fps must be|has no (field 'y'|episode 'b')"):
        opened(tmp_path, lambda _: Recording({"a": {"x": [1]}}, **facts))


def test_a_parsers_error_names_the_file_and_a_bug_stays_a_bug(path, action, tmp_path):
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(dr.DataError, match=r"robot\.toy: the dataset cannot be read \(BadZipFile"):
        dr.open(path)
    assert [one.code for one in dr.check(path).findings] == ["damaged"]
    with pytest.raises(AttributeError):
        opened(tmp_path, lambda path: path.no_such_member)


class Frames:
    """A decoder as people write one: it seeks in one open file, and uses one buffer again."""

    def __init__(self, path):
        self.file, self.buffer, self.process = path.open("rb", buffering=0), np.empty_like(FRAMES[0]), os.getpid()

    def __len__(self):
        return len(FRAMES)

    def __getitem__(self, step):
        assert self.process == os.getpid()
        self.file.seek(step * self.buffer.nbytes)
        time.sleep(0.001)  # which lets another thread seek
        if self.file.readinto(self.buffer) < self.buffer.nbytes:
            raise EOFError("The file ends early.")
        return self.buffer

    def __del__(self):
        self.file.close()


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "runs").mkdir()
    for name in "ab":
        FRAMES.tofile(folder / f"{name}.raw")
    return folder


def read_frames(path):
    return Recording({name: {"camera": Frames(path / f"{name}.raw")} for name in "ab"})


def test_the_arrays_of_an_open_hdf5_file_serve_a_loader(tmp_path):
    words, path = ["é", "b", "b", ""], tmp_path / "own.h5"
    with h5py.File(path, "w") as file:
        file["obs/camera"], file["action"], file["task"], file["rate"] = FRAMES, np.arange(4, dtype=">f4"), words, 5
    with h5py.File(path) as file:
        data = opened(path, lambda _: Recording([file, file]))
        samples = dr.Samples(data, {key: dr.Window(key) for key in ("obs/camera", "action")})
        (batch,) = dr.Loader(samples, batch_size=8, shuffle=False)
        assert data[1]["task"][:].tolist() == words
    np.testing.assert_array_equal(batch["obs/camera"], np.concatenate([FRAMES, FRAMES]), strict=True)
    np.testing.assert_array_equal(batch["action"], np.float32([0, 1, 2, 3] * 2), strict=True)


def test_objects_that_are_no_text_are_not_served_as_text(tmp_path):
    with h5py.File(tmp_path / "run.h5", "w") as file:
        file["words"] = ["a", "b"]
        ragged = file.create_dataset("ragged", (2,), h5py.vlen_dtype(np.float32))
        ragged[0], ragged[1] = [1], [2, 3]
    with h5py.File(tmp_path / "run.h5") as file:
        data = opened(tmp_path, lambda _: Recording([{**file, "dicts": UserList([{}, {}])}]))
        assert data[0]["words"][:].tolist() == ["a", "b"]
        for key in ("ragged", "dicts"):
            with pytest.raises(dr.DataError, match=key):
                data[0][key][:]


@pytest.mark.parametrize("holder", [lambda array: array, list, UserList])
def test_masked_values_are_never_served(tmp_path, holder):
    action, camera = np.ma.arange(8.0).reshape(4, 2), np.ma.array(FRAMES.repeat(16, 1).repeat(16, 2))
    whole = {"action": holder(action.copy()), "camera": holder(camera.copy())}
    action[1, 0] = camera[1, 0] = np.ma.masked
    data = opened(tmp_path, lambda _: Recording([whole, {"action": holder(action), "camera": holder(camera)}]))
    np.testing.assert_array_equal(data[0]["action"][:], action.data)
    np.testing.assert_array_equal(data[1]["camera"][2], camera.data[2])
    for key in whole:
        with pytest.raises(dr.DataError, match=f"{key}.*masked"):
            data[1][key][1]


def test_threads_take_turns_at_a_lazy_array(folder):
    camera, steps = opened(folder, read_frames)[0]["camera"], [0, 1, 2, 3] * 5
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(camera.__getitem__, steps)), FRAMES[steps])
    np.testing.assert_array_equal(camera[:], FRAMES, strict=True)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_opens_its_own_files(folder):
    camera = opened(folder, read_frames)[0]["camera"]
    child = multiprocessing.get_context("fork").Process(target=lambda: np.testing.assert_equal(camera[:], FRAMES))
    child.start()
    child.join()
    assert child.exitcode == 0


def test_a_lazy_frame_that_fails_is_named(folder):
    FRAMES[:3].tofile(folder / "b.raw")
    data = opened(folder, read_frames)
    with pytest.raises(dr.DataError, match=r"step 3 of 'camera' in episode b cannot be read \(EOFError"):
        data[1]["camera"][:]
    found = [(one.episode, one.step) for one in dr.check(data, deep=True).findings if one.severity == "error"]
    assert found == [("b", 3)]


@pytest.mark.parametrize("is_mapped", [False, True])
@pytest.mark.parametrize("names_files", [False, True])
def test_nothing_is_served_from_a_changed_file(folder, is_mapped, names_files):
    def read(path):
        files = {name: [path / f"{name}.raw"] for name in "ab"}
        load = (lambda file: np.asarray(np.memmap(file, mode="r", shape=FRAMES.shape))) if is_mapped else Frames
        episodes = {name: {"camera": load(file)} for name, (file,) in files.items()}
        return Recording(episodes, files=files if names_files else {})

    data = opened(folder, read)
    (folder / "b.raw").write_bytes(b"" if is_mapped else FRAMES[::-1].tobytes() + b"\0")
    with pytest.raises(dr.DataError, match=r"b\.raw has changed"):
        data[1]["camera"][0]
    if names_files:
        np.testing.assert_array_equal(data[0]["camera"][:], FRAMES)


def test_a_pickle_refuses_other_values_in_the_same_episodes(path, action):
    pickled = pickle.dumps(dr.open(path))
    toy_format.write(path, action=-action)
    with pytest.raises(dr.DataError, match="has changed"):
        pickle.loads(pickled)
