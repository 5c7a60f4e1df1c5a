"""The recorder: what it writes, what it refuses, and what is left when it dies."""

import errno
import gc
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import demoreel as dr
from demoreel.formats.lerobot.writer import appending, recording

TESTS = Path(__file__).parents[1]
CAMERA, DEPTH = "observation.images.top", "observation.images.depth"


def step(n):
    return {
        "action": np.array([n, -n], np.float32),
        CAMERA: np.full((32, 48, 3), [40 + 10 * n, 90, 200], np.uint8),
        DEPTH: np.full((32, 48), 40_000 + n, np.uint16),
        "note": f"step {n} é",
        "next.done": n == 3,
    }


def add_episode(recorder, first=0, steps=4, task="wipe", make=step):
    for n in range(first, first + steps):
        recorder.add(make(n))
    recorder.end_episode(task=task)


def numbers(n):
    return {"action": np.array([n, n % 7], np.float32)}


def actions(path):
    return [episode["action"][:, 0].tolist() for episode in dr.open(path)]


def files(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def findings(path):
    """Those about the files. The values here are too regular to pass for a robot's."""
    return [str(one) for one in dr.check(path, deep=True).findings if one.severity == "error" or "stale" in one.code]


def test_what_is_added_is_read_back_although_the_buffers_are_used_again(tmp_path):
    with dr.Recorder(tmp_path / "new/data", fps=30, names={"action": ["x", "y"]}, units={DEPTH: "mm"}) as recorder:
        buffers = step(0)
        for n in range(4):
            for key, value in step(n).items():
                if isinstance(value, np.ndarray):
                    buffers[key][...] = value
                else:
                    buffers[key] = value
            recorder.add(buffers | ({"task": "reach"} if n == 0 else {}))
        recorder.end_episode(task="wipe")
        recorder.add(step(9))
        recorder.discard_episode()
        add_episode(recorder, 4, 1, "dry")
    data = dr.open(tmp_path / "new/data")
    assert (data.fps, data.fields["action"].names, data.fields[DEPTH].unit) == (30, ("x", "y"), "mm")
    assert [episode["task"][:].tolist() for episode in data] == [["reach", "wipe", "wipe", "wipe"], ["dry"]]
    for key in step(0):
        found, wanted = np.concatenate([episode[key][:] for episode in data]), [step(n)[key] for n in range(5)]
        if key == CAMERA:
            np.testing.assert_allclose(found.astype(int), wanted, atol=4)
        else:
            np.testing.assert_array_equal(found.reshape(np.shape(wanted)), wanted)
    assert findings(data.path) == []
    assert sorted(path.name for path in data.path.iterdir()) == ["README.md", "data", "meta", "videos"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"action": np.zeros(3, np.float32)}, r"float32 \(3,\) in this step"),
        ({"action": np.zeros(2)}, "float64"),
        ({"action": [1e300, 0]}, "float64"),
        ({"action": None}, "must be a number"),
        ({"next.done": 0.5}, "bool"),
        ({"note": 3}, "must be a text"),
        ({"note": "\udc80"}, "UTF-8"),
        ({CAMERA: np.zeros((32, 32, 3), np.uint8)}, "32, 48, 3"),
        ({"extra": 1}, "also has 'extra'"),
    ],
)
def test_a_step_that_does_not_fit_is_refused_at_once_and_the_episode_goes_on(tmp_path, change, message):
    with dr.Recorder(tmp_path, fps=30) as recorder:
        recorder.add(step(0))
        with pytest.raises(dr.DataError, match=message):
            recorder.add(step(1) | change)
        recorder.add(step(2) | {"action": [2, 0.1]})
        recorder.end_episode()
    assert actions(tmp_path) == [[0, 2]]


@pytest.mark.parametrize(
    ("first", "message"),
    [
        ({"obs/state": 1.0}, "cannot name"),
        ({"timestamp": 1.0}, "column of its own"),
        ({CAMERA: np.zeros((3, 32, 48), np.uint8)}, "height x width x RGB"),
        ({CAMERA: np.zeros((32, 48, 3), np.float32)}, "as uint8"),
        ({}, "no values"),
    ],
)
def test_a_first_step_that_lerobot_cannot_hold_is_refused(tmp_path, first, message):
    with dr.Recorder(tmp_path, fps=30) as recorder, pytest.raises(dr.DataError, match=message):
        recorder.add(first)
    assert not list(tmp_path.iterdir())


def test_what_cannot_be_continued_is_refused_and_left_as_it_is(tmp_path):
    with dr.Recorder(data := tmp_path / "data", fps=30) as recorder:
        add_episode(recorder, make=numbers)
        recorder.add(numbers(4))
        with pytest.raises(dr.DataError, match="Another recorder"):
            dr.Recorder(data, fps=30)
        recorder.end_episode()
    old = shutil.copytree(TESTS / "fixtures/lerobot_v21", tmp_path / "old")
    cut = shutil.copytree(data, tmp_path / "cut")
    (cut / "data/chunk-000/file-002.parquet").write_bytes(b"PAR1, and no footer, as LeRobot leaves it when killed")
    before = files(tmp_path)
    for path, fps, message in [
        (data, 10, "30 steps per second, not 10"),
        (tmp_path, 30, "not a LeRobot dataset"),
        (data / "meta/info.json", 30, "is a file"),
        (old, dr.open(old).fps, "v2.1"),
        (cut, 30, "file-002"),
    ]:
        with pytest.raises(dr.DataError, match=message):
            dr.Recorder(path, fps=fps)
    for stated in ({"names": {"action": ["x", "y"]}}, {"units": {"action": "m"}}):
        with pytest.raises(dr.DataError, match="'action' is"):
            dr.Recorder(data, fps=30, **stated)
    with dr.Recorder(data, fps=30) as recorder, pytest.raises(dr.DataError, match="lacks 'action' and also has 'a'"):
        recorder.add({"a": 1})
    assert files(tmp_path) == before


def test_an_exception_keeps_the_ended_episodes_and_a_forgotten_one_is_reported(tmp_path):
    with pytest.raises(KeyboardInterrupt), dr.Recorder(tmp_path, fps=30) as recorder:
        add_episode(recorder, steps=2)
        recorder.add(step(7))
        raise KeyboardInterrupt
    with pytest.warns(dr.DataWarning, match="1 step"), dr.Recorder(tmp_path, fps=30) as recorder:
        recorder.add(step(8))
    assert actions(tmp_path) == [[0, 1]]
    assert not [thread for thread in threading.enumerate() if thread.name == "demoreel-recorder"]


@pytest.mark.parametrize("fixture", ["lerobot_v30", "lerobot_v30_h264"])
def test_a_dataset_that_lerobot_recorded_is_continued(tmp_path, fixture):
    path = shutil.copytree(TESTS / "fixtures" / fixture, tmp_path / "data")
    before, original = findings(path), dr.open(TESTS / "fixtures" / fixture)
    keys = json.loads((path / "meta/info.json").read_text())["features"].keys() - recording.DERIVED.keys()
    with dr.Recorder(path, fps=original.fps) as recorder:
        add_episode(recorder, steps=len(original[0]), task="new", make=lambda n: {k: original[0][k][n] for k in keys})
    data = dr.open(path)
    assert dr.diff(original, data[:-1]).same
    assert dr.diff(original[:1], data[-1:], fields={key: key for key in keys}).same
    assert (data[-1].task, len(dr.open(path, split="train")), findings(path)) == ("new", len(original) + 1, before)


def test_the_statistics_are_true_and_an_episode_rewrites_little(tmp_path, monkeypatch):
    monkeypatch.setattr(appending, "_EPISODES_IN_A_LIST", 2)
    monkeypatch.setattr(appending, "CHUNK_SIZE", 3)
    for run in range(2):
        with dr.Recorder(tmp_path, fps=30) as recorder:
            for episode in range(4 * run, 4 * run + 4):
                add_episode(recorder, episode * 5, 5, make=numbers)
    values = np.array([numbers(n)["action"] for n in range(40)], float)
    stats = json.loads((tmp_path / "meta/stats.json").read_text())["action"]
    wanted = {"mean": values.mean(0), "std": values.std(0), "max": values.max(0), "q10": np.quantile(values, 0.1, 0)}
    for name, figure in wanted.items():
        np.testing.assert_allclose(stats[name], figure)
    assert [len(pq.read_table(file)) for file in tmp_path.glob("meta/episodes/*/*")] == [2] * 4
    assert (sum(actions(tmp_path), []), findings(tmp_path)) == (list(range(40)), [])  # noqa: RUF017


def test_slow_encoding_is_reported_and_drops_nothing(tmp_path, monkeypatch):
    may_go, encode = threading.Event(), recording.encode_lossless
    monkeypatch.setattr(recording, "WAITING_BYTES", 20_000)
    monkeypatch.setattr(recording, "encode_lossless", lambda *given: may_go.wait() and encode(*given))
    monkeypatch.setattr(recording.warnings, "warn", lambda text, *_, **__: (said.append(text), may_go.set()))
    said = []
    with dr.Recorder(tmp_path, fps=30) as recorder:
        add_episode(recorder, steps=12)
    monkeypatch.undo()
    assert ["fallen behind" in text for text in said] == [True]
    assert dr.open(tmp_path)[0][DEPTH][:, 0, 0, 0].tolist() == list(range(40_000, 40_012))


def full_disk(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(("module", "name"), [(appending, "_flush"), (appending, "write_json")])
def test_an_episode_can_be_ended_again_once_the_disk_has_room(tmp_path, monkeypatch, module, name):
    with dr.Recorder(tmp_path, fps=30) as recorder:
        add_episode(recorder, 0, 2)
        with monkeypatch.context() as patch:
            patch.setattr(module, name, full_disk)
            with pytest.raises(dr.DataError, match=r"disk is full.*end_episode again"):
                add_episode(recorder, 2, 2, "dry")
        assert actions(tmp_path) == [[0, 1]]
        recorder.end_episode("dry")
    assert (actions(tmp_path), findings(tmp_path)) == ([[0, 1], [2, 3]], [])


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("scratch_file", ["0", "1", "2"])
def test_an_episode_that_did_not_fit_on_the_disk_is_never_ended(tmp_path, monkeypatch, scratch_file):
    clear = appending.GrowingDataset.clear_scratch
    with dr.Recorder(tmp_path, fps=30) as recorder:
        add_episode(recorder, 0, 2)
        with monkeypatch.context() as patch:
            patch.setattr(
                appending.GrowingDataset,
                "clear_scratch",
                lambda self: (clear(self), (self.scratch / scratch_file).symlink_to("/dev/full")),
            )
            recorder.discard_episode()
        with pytest.raises(dr.DataError, match=r"disk is full.*discard_episode"):
            add_episode(recorder, 2, 2)
        recorder.discard_episode()
        add_episode(recorder, 4, 2)
    assert actions(tmp_path) == [[0, 1], [4, 5]]


def test_every_state_that_a_commit_goes_through_opens_and_is_continued(tmp_path, monkeypatch):
    path, states, moved, flushed, move = tmp_path / "data", [], [], set(), appending.move

    def keep_state():
        states.append((shutil.copytree(path, tmp_path / str(len(states))), ended))

    def checked_move(source, target):
        assert source.stat().st_ino in flushed  # its content is on the disk, and so is the move before it
        assert not moved or moved[-1].parent.stat().st_ino in flushed
        keep_state()
        move(source, target)
        flushed.discard(target.parent.stat().st_ino)
        moved.append(target)

    with monkeypatch.context() as patch, dr.Recorder(path, fps=30) as recorder:
        patch.setattr(appending, "move", checked_move)
        patch.setattr(os, "fsync", lambda descriptor: flushed.add(os.fstat(descriptor).st_ino))
        for ended in range(2):
            add_episode(recorder, ended, 1, f"task {ended}")
            assert moved[-1].parent.stat().st_ino in flushed
    assert len(states) == 13
    for state, ended in states:
        if ended:
            assert actions(state) in ([[0]], [[0], [1]])
        with dr.Recorder(state, fps=30) as recorder:
            add_episode(recorder, 5, 1)
        assert (actions(state), findings(state)) == ([[n] for n in (*range(ended + 1), 5)], [])


def test_kills_lose_no_ended_episode():
    script = TESTS.parent / "benchmarks/record_kills.py"
    subprocess.run([sys.executable, script, "--kills", "4", "--seed", "1"], check=True)


@pytest.mark.parametrize("discards", [False, True])
@pytest.mark.parametrize("later", [[0.5, 1.5], np.array([0.5, 1.5], np.float32)])
def test_python_ints_give_way_to_floats_until_an_episode_has_ended(tmp_path, later, discards):
    with dr.Recorder(tmp_path, fps=10) as recorder:
        recorder.add({"action": [0, 1], "reward": 0, "label": 3})
        if discards:
            recorder.discard_episode()
        recorder.add({"action": later, "reward": 0.25, "label": 4})
        recorder.end_episode()
        with pytest.raises(dr.DataError, match="'label' is float64"):
            recorder.add({"action": later, "reward": 1, "label": 0.5})
    episode = dr.open(tmp_path)[0]
    assert episode["action"][:].tolist() == [[0, 1], [0.5, 1.5]][discards:]
    assert episode["reward"][:].ravel().tolist() == [0, 0.25][discards:]
    assert (episode["action"][:].dtype, episode["label"][:].dtype) == (np.asarray(later).dtype, np.int64)


def test_another_thread_may_end_an_episode_and_no_step_is_lost(tmp_path, monkeypatch):
    publish, arrived = appending.GrowingDataset.publish, threading.Event()

    class Watched:
        """The recorder's lock, which tells when the loop has come to it."""

        def __enter__(self):
            if threading.current_thread() is loop:
                arrived.set()
            lock.acquire()

        def __exit__(self, *_):
            lock.release()

    def publish_as_the_loop_adds(dataset):
        if dataset.episodes == 1 and not arrived.is_set():
            loop.start()
            arrived.wait()
        publish(dataset)

    with dr.Recorder(tmp_path, fps=30) as recorder:
        loop = threading.Thread(target=recorder.add, args=(numbers(4),))
        lock, recorder._lock = recorder._lock, Watched()
        monkeypatch.setattr(appending.GrowingDataset, "publish", publish_as_the_loop_adds)
        add_episode(recorder, make=numbers)
        loop.join()
        add_episode(recorder, 5, 1, make=numbers)
    assert actions(tmp_path) == [[0, 1, 2, 3], [4, 5]]


def test_a_recorder_that_is_never_closed_reports_its_steps_and_ends_its_threads(tmp_path):
    before, recorder = set(threading.enumerate()), dr.Recorder(tmp_path, fps=30)
    add_episode(recorder, make=numbers)
    recorder.add(numbers(4))
    own = [thread for thread in set(threading.enumerate()) - before if thread.name == "demoreel-recorder"]
    with pytest.warns(dr.DataWarning, match="1 step of .* discarded"):
        del recorder
        gc.collect()
    assert own and not any(thread.is_alive() for thread in own)
    with dr.Recorder(tmp_path, fps=30) as recorder:
        add_episode(recorder, 5, 1, make=numbers)
    assert actions(tmp_path) == [[0, 1, 2, 3], [5]]


def test_episodes_are_not_called_safe_if_their_folder_is_gone(tmp_path):
    with dr.Recorder(tmp_path / "data", fps=30) as recorder:
        add_episode(recorder, make=numbers)
        (tmp_path / "data").rename(tmp_path / "moved")
        with pytest.raises(dr.DataError, match="data is gone: it was moved or deleted"):
            add_episode(recorder, make=numbers)
        recorder.discard_episode()
    assert (actions(tmp_path / "moved"), (tmp_path / "data").exists()) == ([[0, 1, 2, 3]], False)
