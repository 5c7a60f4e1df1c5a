"""Large remote datasets open from their metadata. Here, every size counts as large."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import demoreel as dr
from builders import lerobot, rlds
from builders.command_line import run
from builders.episodes import assert_same_batch, everything
from demoreel.dataset import unindexed
from demoreel.formats.lerobot import reader as lerobot_reader
from demoreel.formats.rlds import reader as rlds_reader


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
    monkeypatch.setattr(rlds_reader, "COSTLY_BYTES", 0)
    monkeypatch.setattr(lerobot_reader, "COSTLY_BYTES", 0)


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


def test_a_large_view_has_the_whole_dataset_indexed(tmp_path, web, monkeypatch):
    monkeypatch.setattr(unindexed, "FEW_EPISODES", 2)
    view = dr.open(location := web.put(toy(tmp_path / "data"))).select([3, 1, 2])
    assert [(episode.id, len(episode)) for episode in view] == [("train/3", 6), ("train/1", 4), ("train/2", 5)]
    assert "33 steps" in repr(dr.open(location))


@pytest.mark.parametrize("use", [lambda data: data[1], lambda data: (len(data), list(data))])
def test_positions_never_move_under_a_caller_who_has_had_them(tmp_path, web, use):
    data = dr.open(location := web.put(toy(tmp_path / "data", (3, 0, 5, 6, 7, 8))))
    for _ in range(2):
        with pytest.raises(dr.DataError, match=r"declares 6 episodes, and its files hold 5, without train/1.*Open it"):
            use(data)
    data = dr.open(location)
    assert (len(data), data[1].id) == (5, "train/2")


def test_a_lost_episode_is_no_error_for_a_caller_who_has_had_no_position(tmp_path, web):
    data = dr.open(web.put(toy(tmp_path / "data", (0, 4, 5, 6, 7, 8))), split="train")
    assert "action" in data.fields
    assert (len(dr.Samples(data, {"action": dr.Window("action")})), len(data)) == (15, 3)


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"")])
@pytest.mark.parametrize("kind", KINDS)
def test_a_missing_or_empty_file_is_reported_at_once(tmp_path, web, kind, damage):
    write, own = KINDS[kind]
    path = write(tmp_path / "data")
    damage(next(file for file in path.rglob(f"*{own}*") if "meta" not in file.parts and file.suffix != ".mp4"))
    with pytest.warns(dr.DataWarning, match="only partly there"):
        assert len(dr.open(web.put(path))) == len(dr.open(path)) < 6


def test_a_shard_that_is_cut_off_is_reported_at_once(tmp_path, web):
    shards = sorted((path := toy(tmp_path / "data")).glob("*train.tfrecord*"))
    size = sum(shard.stat().st_size for shard in shards) - 4 * 16
    rlds.edit_json(path / "dataset_info.json", lambda info: info["splits"][0].update(numBytes=str(size)))
    assert "not indexed" in repr(dr.open(web.put(path)))
    shards[0].write_bytes(shards[0].read_bytes()[:-1])
    with pytest.warns(dr.DataWarning, match="is cut off"):
        assert len(dr.open(web.put(path))) == 5


def test_rows_that_are_declared_in_the_wrong_file_are_found(tmp_path, web):
    built = lerobot.Built(tmp_path / "data")
    built.set_episode(2, {"data/file_index": 0})
    np.testing.assert_array_equal(dr.open(web.put(built.root))[2]["action"][:, 0], np.arange(7, 12))


def test_episodes_that_claim_the_same_frames_are_reported_at_once(tmp_path, web):
    built = lerobot.Built(tmp_path / "data")
    built.set_episode(2, {f"videos/{lerobot.CAMERA}/file_index": 0})
    with pytest.warns(dr.DataWarning, match="overlaps another"):
        dr.open(web.put(built.root))


def test_a_pointer_in_place_of_a_shard_is_reported_at_once(tmp_path, web):
    shard = next((path := toy(tmp_path / "data")).glob("*train.tfrecord-00001*"))
    shard.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 5000\n")
    with pytest.warns(dr.DataWarning, match="Git LFS pointer"):
        assert len(dr.open(web.put(path))) == 4


@pytest.mark.parametrize("kind", KINDS)
def test_commands_that_look_at_one_episode_index_no_other(tmp_path, web, kind):
    write, own = KINDS[kind]
    location = web.put(path := write(tmp_path / "data"))
    local = dr.open(path)
    dr.Samples(local[:1], {"action": dr.Window("action", [0, 1])}).recipe.save(tmp_path / "recipe.json")
    chosen = ["--episode", local[3].id]
    for more in (["--step", -2], ["--recipe", web.put(tmp_path / "recipe.json")]):
        expected = run("sample", path, *chosen, *more, "--json").json
        assert run("sample", location, *chosen, *more, "--json").json == expected | {"index": None, "samples": None}
    assert f"Sample of episode {local[3].id}, step 0 of 6" in run("sample", location, *chosen).out
    assert run("tree", location, *chosen).status == run("timeline", location, *chosen, "-f", "task").status == 0
    assert run("export", location, tmp_path / "a.mp4", *chosen, "--fps", 5).status == 0
    assert {own in name for name in data_read(web)} == {True}
    assert run("sample", location, "--json").json["keys"] == run("sample", path, "--json").json["keys"]
    assert "not indexed yet" in repr(dr.open(location))


def test_an_augmented_sample_is_the_one_that_a_loader_gives(tmp_path, web):
    local = dr.open(path := KINDS["v3.0"][0](tmp_path / "data"))
    samples = dr.Samples(
        local, {"frame": dr.Window(lerobot.CAMERA)}, transforms=[dr.ColorJitter("frame", brightness=0.5)]
    )
    samples.recipe.save(tmp_path / "recipe.json")
    flags = ["--episode", 3, "--recipe", tmp_path / "recipe.json", "--json"]
    assert run("sample", web.put(path), *flags).json == run("sample", path, *flags).json


def findings(data, **options):
    return [(one.code, one.episode, one.field, one.numbers) for one in dr.check(data, **options).findings]


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_a_check_of_a_selection_finds_what_a_local_one_does(tmp_path, web, version):
    built = lerobot.Built(tmp_path / "data", ((3, 4), (5, 6), (7, 8)), version)
    built.set_info(total_frames=99)
    local, location = dr.open(built.root), web.put(built.root)
    for view in (lambda data: data[3:4], lambda data: data[3:4].edit(trim=(1, 0)), lambda data: dr.merge([data[3:4]])):
        assert findings(view(dr.open(location))) == findings(view(local))
    assert {KINDS[version][1] in name for name in data_read(web)} == {True}
    of_all = findings(dr.open(location)[:])
    assert of_all == findings(local) and "stale-total" in [code for code, *_ in of_all]


def test_a_deep_check_of_a_selection_verifies_only_its_own_shards(tmp_path, web):
    for shard in (path := toy(tmp_path / "data")).glob("*.tfrecord*"):
        content = shard.read_bytes()
        shard.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    found = findings(dr.open(web.put(path))[3:4], deep=True)
    assert found == findings(dr.open(path)[3:4], deep=True) and "train/3" in [episode for _, episode, *_ in found]
    assert {KINDS["rlds"][1] in name for name in data_read(web)} == {True}
