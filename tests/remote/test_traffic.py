"""Only what is needed is fetched, in few requests, several at a time, and once."""

import numpy as np
import pytest

import demoreel as dr
from builders import hdf5, lerobot, rlds
from builders.command_line import run
from builders.every_format import files_in
from builders.remote_data import SHAPE, WRITERS, assert_same_epoch, camera, frames


def size_of(folder):
    return sum(file.stat().st_size for file in files_in(folder))


def files_read(store, part):
    """A web server is asked for the first byte of each file, to learn its size."""
    reads = [one for one in store.traffic.requests if one.range not in (None, "bytes=0-0")]
    return {one.target.partition("?")[0] for one in reads if part in one.target and one.status == 206}


@pytest.mark.parametrize("name", ["pack", "zarr"])
def test_info_fetches_no_frames(store, large, name):
    assert run("info", store.put(large(name))).status == 0
    assert store.traffic.bytes < 0.02 * size_of(large(name))


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_one_episode_of_lerobot_needs_only_its_own_video(web, version, tmp_path):
    local = lerobot.Built(tmp_path / "data", files=[(3,)] * 20, version=version).root
    data = dr.open(web.put(local))
    key = next(key for key, field in data.fields.items() if field.kind == "image")
    assert np.array_equal(data[11][key][:], dr.open(local)[11][key][:])
    assert len(files_read(web, ".mp4")) <= 2  # and one for what the camera is like


@pytest.fixture(scope="module")
def many_shards(tmp_path_factory):
    episodes = [{"steps/camera": list(map(rlds.png, hdf5.frames(12, seed, SHAPE)))} for seed in range(2)] * 30  # 36 MB
    folder = tmp_path_factory.mktemp("shards") / "data"
    rlds.write(folder, {"camera": rlds.image(*SHAPE)}, {"train": episodes})
    return folder


@pytest.mark.parametrize("command", [["info"], ["tree", "--episode", 11], ["timeline", "-e", 11, "-f", "task"]])
def test_a_look_at_rlds_does_not_index_every_shard(web, many_shards, command):
    outcome = run(command[0], web.put(many_shards), *command[1:])
    assert outcome.status == 0, outcome.err
    assert len(files_read(web, "tfrecord")) <= 2


@pytest.mark.parametrize("name", WRITERS)
def test_nothing_is_fetched_twice(web, large, name):
    assert_same_epoch(location := web.put(large(name)), large(name))
    assert web.traffic.bytes < 1.05 * size_of(large(name))
    web.traffic.forget()
    assert_same_epoch(location, large(name), seed=1)
    assert not files_read(web, "")


def test_neighbouring_frames_come_in_one_request(web, large):
    data = dr.open(web.put(large("pack")))
    data[0][camera(data)][0]
    web.traffic.forget()
    assert np.array_equal(data[5][camera(data)][:], frames(0)[60:72])
    assert len(web.traffic.requests) <= 2


@pytest.mark.parametrize("name", ["pack", "long", "zarr"])
def test_the_reads_of_a_batch_are_in_flight_together(web, large, name):
    data = dr.open(web.put(large(name)))
    samples = dr.Samples(data, {"frame": dr.Window(camera(data))})
    samples[0]
    web.traffic.forget()
    web.traffic.company = 3
    rows = [18, 42, 66, 90]
    assert np.array_equal(samples.take(rows)["frame"], frames(0)[rows])
    assert web.traffic.most_at_once >= 3
