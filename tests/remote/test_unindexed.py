"""Large remote datasets open from their metadata. Here, every size counts as large."""

import pickle

import numpy as np
import pytest

import demoreel as dr
from builders import lerobot, rlds
from builders.command_line import run
from builders.episodes import assert_same_batch, everything
from demoreel.dataset import unindexed
from demoreel.formats.lerobot import catalog as lerobot_catalog
from demoreel.formats.rlds import catalog as rlds_catalog


def toy(folder, lengths=(3, 4, 5, 6, 7, 8)):
    episodes = [rlds.toy_episode(number, length) for number, length in enumerate(lengths)]
    return rlds.write(folder, rlds.TOY_STEPS, {"train": episodes[:4], "val": episodes[4:]})[0].parent


# How each is written, and what is in the names of episode 3's files alone.
KINDS = {
    "rlds": (toy, "train.tfrecord-00001"),
    "v2.1": (lambda folder: lerobot.Built(folder, ((3, 4), (5, 6), (7, 8)), "v2.1").root, "episode_000003"),
    "v3.0": (lambda folder: lerobot.Built(folder, ((3, 4), (5, 6), (7, 8))).root, "file-001"),
}


@pytest.fixture(autouse=True)
def _all_are_large(monkeypatch):
    monkeypatch.setattr(rlds_catalog, "COSTLY_BYTES", 0)
    monkeypatch.setattr(lerobot_catalog, "COSTLY_BYTES", 0)


def data_read(web):
    """The files of steps of which more than a byte was sent."""
    sent = {one.target for one in web.traffic.requests if one.bytes > 1 and "/meta/" not in one.target}
    return {name for name in sent if any(part in name for part in ("tfrecord", ".parquet", ".mp4"))}


def assert_same_episode(ours, theirs):
    assert (ours.id, len(ours), ours.task, list(ours), ours.meta) == (
        theirs.id,
        len(theirs),
        theirs.task,
        list(theirs),
        theirs.meta,
    )
    assert_same_batch({key: ours[key][:] for key in ours}, {key: theirs[key][:] for key in theirs})


@pytest.mark.parametrize("kind", KINDS)
def test_one_episode_reads_only_its_own_files_and_has_the_same_values(tmp_path, web, kind):
    write, own = KINDS[kind]
    options = {"flip": "vertical", "fps": 5}
    local, data = dr.open(path := write(tmp_path / "data"), **options), dr.open(location := web.put(path), **options)
    assert (len(data), data.splits, data.format, data.fps, data_read(web)) == (6, local.splits, local.format, 5, set())
    assert_same_episode(data[3], local[3])
    assert {own in name for name in data_read(web)} == {True}
    assert dict(data.fields) == dict(local.fields)
    for position in range(-6, 0):
        assert_same_episode(data[position], local[position])
    windows = {"action": dr.Window("action", [0, 1]), "task": dr.Window("task")}
    for which in ([3, 1, 3], [local[5].id]):
        samples = pickle.loads(pickle.dumps(dr.Samples(data.select(which), windows)))
        assert_same_batch(everything(samples), everything(dr.Samples(local.select(which), windows)))
    assert "not indexed yet" in repr(data)
    assert [len(episode) for episode in data] == [3, 4, 5, 6, 7, 8]
    assert "33 steps" in repr(data) == repr(dr.open(location, **options))


@pytest.mark.parametrize("kind", KINDS)
def test_info_tells_what_is_declared_until_the_dataset_is_indexed(tmp_path, web, kind):
    path = KINDS[kind][0](tmp_path / "data")
    local, location = run("info", path, "--json").json, web.put(path)
    about = run("info", location, "--json").json
    assert len(data_read(web)) == (1 if kind == "rlds" else 2)
    assert "not indexed yet" in about["assumed"][0]
    uncounted = {"steps": None, "lengths": None, "tasks": {}} if kind == "rlds" else {}
    keys = ["episodes", "steps", "lengths", "fps", "splits", "fields", "variant", *uncounted]
    assert {key: about[key] for key in keys} == {key: local[key] for key in keys} | uncounted
    assert about["code"] == local["code"].replace(str(path), location)
    assert ("not counted yet" in run("info", location).out) == (kind == "rlds")
    run("index", location)
    assert run("info", location, "--json").json == local | {"path": location, "code": about["code"]}


def test_a_split_is_opened_alone(tmp_path, web):
    location = web.put(toy(tmp_path / "data"))
    data = dr.open(location, split="val")
    assert (len(data), data[1].id, [episode.id for episode in data]) == (2, "val/1", ["val/0", "val/1"])
    with pytest.raises(dr.DataError, match="no split 'test'"):
        dr.open(location, split="test")


def test_views_keep_their_episodes_when_one_turns_out_to_be_lost(tmp_path, web, monkeypatch):
    monkeypatch.setattr(unindexed, "FEW_EPISODES", 2)
    data = dr.open(web.put(toy(tmp_path / "data", (3, 0, 5, 6, 7, 8))))
    view = data.select([3, 1, 2])
    assert (len(data), data[2].id, len(data[2])) == (6, "train/2", 5)
    with pytest.warns(dr.DataWarning, match="its files hold 5"), pytest.raises(dr.DataError, match="steps: train/1"):
        data[1]
    with pytest.warns(dr.DataWarning, match="leaves them out"):
        assert [(episode.id, len(episode)) for episode in view] == [("train/3", 6), ("train/2", 5)]
    assert (sum(map(len, data.train_val_split())), len(data), data[1].id) == (5, 5, "train/2")


def test_a_missing_shard_is_reported_at_once(tmp_path, web):
    next(toy(tmp_path / "data").glob("*train.tfrecord-00000*")).unlink()
    with pytest.warns(dr.DataWarning, match="only partly there"):
        assert dr.open(web.put(tmp_path / "data"))[0].id == "train/2"


def test_rows_that_are_declared_in_the_wrong_file_are_found(tmp_path, web):
    built = lerobot.Built(tmp_path / "data")
    built.set_episode(2, {"data/file_index": 0})
    np.testing.assert_array_equal(dr.open(web.put(built.root))[2]["action"][:, 0], np.arange(7, 12))


def test_the_folders_of_other_episodes_are_not_even_listed(tmp_path, web, monkeypatch):
    monkeypatch.setattr(lerobot_catalog, "COSTLY_FILES", 1)
    data = dr.open(web.put(KINDS["v2.1"][0](tmp_path / "data")))
    assert (len(data), [one for one in web.traffic.requests if "chunk-000" in one.target]) == (6, [])
