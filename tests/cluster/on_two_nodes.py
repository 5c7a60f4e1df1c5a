"""Started by test_ray.py. The driver and each node have a cache of their own."""

import json
import os
import signal
import subprocess
import sys
import time
import warnings
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import ray

import demoreel as dr
from builders import lerobot, manual, rlds
from builders.command_line import run
from builders.docstrings import ON_RAY, run_examples, write_datasets
from builders.every_format import BUILDERS, files_in, readable_values
from builders.ray_cluster import two_nodes
from demoreel.cluster.broadcast import Broadcast, SharedEntries
from demoreel.errors import ClusterError, OutputError
from demoreel.formats.pack.writer import FieldShard
from demoreel.runtime.executors import Shards, cluster, map_shards
from demoreel.storage import cache as caching
from demoreel.transforms.statistics import stats_to_json

_PATIENCE = 120


@pytest.fixture(scope="module")
def bucket(remote_servers):
    """None where S3 cannot be served."""
    with ExitStack() as stack:
        store = None
        with suppress(pytest.skip.Exception):
            store = stack.enter_context(remote_servers.using("s3"))
        yield store


@pytest.fixture(scope="module")
def nodes(bucket, tmp_path_factory):
    """After `bucket`, so that they inherit its address and keys."""
    with two_nodes(tmp_path_factory.mktemp("nodes")) as started:
        ray.init(started.address)  # once, as each connection gets new workers
        try:
            yield started
        finally:
            ray.shutdown()


@pytest.fixture(autouse=True)
def _connected(nodes, cache):
    """Each test has the cluster, and an empty cache."""


@pytest.fixture
def toy(tmp_path):
    rlds.write_toy(folder := tmp_path / "toy", 8)
    return folder


def content(path):
    return {file.relative_to(path): file.read_bytes() for file in files_in(path)}


def wait_for(condition):
    deadline = time.monotonic() + _PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextmanager
def alone(monkeypatch, tmp_path):
    """For the local run, which must not find the cluster's results in the cache."""
    with monkeypatch.context() as patch:
        patch.setenv("DEMOREEL_CACHE", str(tmp_path / "local-cache"))
        yield


@contextmanager
def local_copy(folder):
    """A path to the folder that only this process can follow, like one on a disk that is not shared."""
    descriptor = os.open(folder, os.O_RDONLY)
    high = os.dup2(descriptor, 900)  # which no worker has open
    try:
        yield Path(f"/proc/self/fd/{high}")
    finally:
        os.close(descriptor)
        os.close(high)


def everything(path, out):
    data = dr.open(path)
    statistics = {key: stats_to_json(found, notes=True) for key, found in dr.stats(data, images=True).items()}
    return content(dr.pack(data, out, frames="jpeg", progress=False)), statistics, dr.check(data, deep=True).findings


@pytest.mark.parametrize("kind", BUILDERS)
def test_packs_statistics_and_findings_are_those_of_a_local_run(kind, tmp_path, monkeypatch):
    path = BUILDERS[kind](tmp_path / "data")
    with alone(monkeypatch, tmp_path):
        expected = everything(path, tmp_path / "local")
    with dr.on_ray():
        assert everything(path, tmp_path / "spread") == expected


def test_a_registered_format_and_its_option_reach_the_workers(tmp_path):
    class Table(dr.plugins.Format):  # which no worker can import
        gain = dr.plugins.Option(float, "What the actions are multiplied by.", 1.0)

        def read(self, path):
            return dr.plugins.Recording([{"action": np.loadtxt(path) * self.gain}])

    dr.plugins.register("table", Table)
    np.savetxt(path := tmp_path / "run.txt", np.ones((5, 2)))
    data = dr.open(path, format="table", gain=2)
    driver = os.getpid()
    with dr.on_ray():
        assert map_shards(lambda _: (os.getpid() == driver, data[0]["action"][0, 0]), [0, 1], "") == [(False, 2)] * 2
        assert (dr.open(dr.pack(data, tmp_path / "pack"))[0]["action"][:] == 2).all()


def test_damage_is_found_and_packed_as_in_a_local_run(toy, tmp_path, monkeypatch):
    shards = sorted(toy.glob("*tfrecord*"))
    shards[0].unlink()
    shards[2].write_bytes(shards[2].read_bytes()[:-40])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dr.DataWarning)
        with alone(monkeypatch, tmp_path):
            expected = everything(toy, tmp_path / "local")
        with dr.on_ray():
            assert everything(toy, tmp_path / "spread") == expected
    assert {"missing-shard", "cut-off-file"} <= {finding.code for finding in expected[2]}


@pytest.mark.parametrize(
    ("to", "size"), [("lerobot-v3.0", None), ("lerobot-v2.1", (32, 32)), ("rlds", None), ("hdf5", None)]
)
def test_a_conversion_of_an_edited_merge_is_that_of_a_local_run(to, size, tmp_path):
    parts = [dr.open(lerobot.Built(tmp_path / name).root) for name in "ab"]
    data = dr.merge(parts).select([3, 0, 1]).edit(tasks=lambda text: text.upper())
    local = dr.convert(data, tmp_path / "local" / "out", to, size=size, progress=False)
    with dr.on_ray():
        spread = dr.convert(data, tmp_path / "spread" / "out", to, size=size, progress=False)

    assert spread.psnr == local.psnr
    assert readable_values(spread.path) == readable_values(local.path) != {}


def test_an_encoder_runs_on_the_node_that_has_a_gpu(toy, tmp_path):
    def encoder(frames):
        gpus = len(ray.get_gpu_ids()) if ray.get_runtime_context().get_task_id() else 0
        return np.stack([frames.mean(axis=(1, 2, 3)), np.full(len(frames), gpus)], axis=1)

    with dr.on_ray():
        out = dr.embed(toy, tmp_path / "features", encoder, fields=[camera := _camera(toy)], progress=False)

    for source, embedded in zip(dr.open(toy), dr.open(out), strict=True):
        np.testing.assert_array_equal(embedded[camera][:], encoder(source[camera][:]) + np.array([0, 1]))


def _camera(path):
    return next(key for key, field in dr.open(path).fields.items() if field.kind == "image")


def test_both_nodes_work_and_each_worker_opens_the_dataset_once_from_the_drivers_index(toy, tmp_path, nodes):
    class ForbiddingIndexing:
        def __reduce__(self):
            return forbid, ()

    def forbid():
        def write(path, *rest, **options):
            if path.suffix == ".entry":  # the snapshot describes a node's own disk, so each node must take one
                pytest.fail("A worker built an entry.")
            return allowed(path, *rest, **options)

        caching.write_then_rename, allowed = write, caching.write_then_rename
        return allowed

    def work(allowed, data, episode):
        data[0]["action"][:]
        caching.write_then_rename = allowed
        (tmp_path / f"node-{caching.cache_folder().name}").touch()
        wait_for(lambda: len(list(tmp_path.glob("node-*"))) == 2)
        values = data[episode]["action"][:].tolist()
        return os.getpid(), vars(data).setdefault("mark", os.urandom(8)), values

    data = dr.open(toy)
    expected = [episode["action"][:].tolist() for episode in data]
    with dr.on_ray():
        found = map_shards(partial(work, ForbiddingIndexing(), data), range(len(data)), "Reading")

    assert [values for *_, values in found] == expected
    assert len({(worker, mark) for worker, mark, _ in found}) == len({worker for worker, *_ in found})
    for node in nodes.caches:
        assert content(node / (own := caching.Cache(toy).folder).name).items() >= {
            (Path(file.name), file.read_bytes()) for file in own.glob("*.entry")
        }


@pytest.mark.parametrize("kind", ["rlds", "hdf5-folder", "scenes", "ros2-mcap", "lerobot-v3.0"])
def test_the_index_is_built_by_workers_and_lands_in_the_drivers_cache(kind, tmp_path, monkeypatch):
    path, built = BUILDERS[kind](tmp_path / "data"), []
    with monkeypatch.context() as patch:
        patch.setattr(caching, "write_then_rename", _noting(built, caching.write_then_rename))
        outcome = run("index", path, "--ray", "--export", tmp_path / "spread.index", "--json")
    with alone(monkeypatch, tmp_path):
        local = run("index", path, "--json").json

    assert outcome.status == 0, outcome.err
    assert outcome.json["entries"] == local["entries"]
    on_driver = [file for file, *_ in built if file.suffix == ".entry"]  # a snapshot is no part of the index
    assert local["built"] - len(on_driver) >= 3  # what is left joins the files' own entries
    assert run("index", path, "--json").json["built"] == 0


def _noting(calls, function):
    return lambda *arguments, **options: (calls.append(arguments), function(*arguments, **options))[1]


def test_errors_and_warnings_come_back_as_themselves(toy, tmp_path):
    def work(number):
        if number == 2:
            wait_for((tmp_path / "later").exists)
            raise dr.DataError("the first") from PermissionError(13, "Permission denied")
        if number == 3:
            (tmp_path / "later").touch()
            raise OutputError("a later one")

    with dr.on_ray():
        with pytest.raises(dr.DataError) as caught:
            map_shards(work, range(5), "Failing")
        with pytest.warns(dr.DataWarning, match="^careful$"):
            map_shards(lambda text: warnings.warn(text, dr.DataWarning, stacklevel=1), ["careful"], "Warning")

    assert (type(caught.value), str(caught.value), caught.value.__cause__.errno) == (dr.DataError, "the first", 13)


def test_an_output_that_workers_cannot_see_is_refused(toy, tmp_path):
    (tmp_path / "private").mkdir()
    with local_copy(tmp_path / "private") as private:
        outcome = run("pack", toy, private / "out", "--ray")

    assert outcome.status == 2
    assert "does not see" in outcome.err and "all nodes share" in outcome.err and "Traceback" not in outcome.err
    with pytest.raises(dr.DataError):
        dr.open(tmp_path / "private" / "out")


@pytest.mark.parametrize("kind", ["rlds", "hdf5-folder", "scenes", "ros2-mcap", "lerobot-v3.0"])
def test_a_source_that_workers_cannot_see_is_not_taken_for_a_damaged_one(kind, tmp_path):
    toy = BUILDERS[kind](tmp_path / "data")
    with local_copy(toy.parent) as private:
        with dr.on_ray(), pytest.raises(ClusterError, match="does not see the source"):
            dr.check(private / toy.name)
        data = dr.open(private / toy.name)
        with dr.on_ray(), pytest.raises(ClusterError, match="must see the source under the same path"):
            dr.check(data)


def test_a_source_that_workers_see_otherwise_is_refused(toy):
    data = dr.open(toy)
    shard = next(toy.glob("*tfrecord*"))
    shard.write_bytes(shard.read_bytes()[:-1] + bytes([shard.read_bytes()[-1] ^ 1]))  # in its last checksum
    with dr.on_ray(), pytest.raises(ClusterError, match="other than it was"):
        dr.stats(data)


def test_another_release_on_a_node_is_refused():
    with pytest.raises(ClusterError, match=r"not 0\.0\.1"):
        replace(Broadcast.of(None, SharedEntries()), release="0.0.1").receive()


def _dying_in_the_camera_shard(monkeypatch, deaths, times):
    """Its worker is killed with part of the file written."""
    from demoreel.tools import pack as packing

    class Dying(FieldShard):
        def write(self, out, advance):
            if self.spec.stored.kind == "image" and len(list(deaths.iterdir())) < times:
                out.write(b"half a shard")
                out.flush()
                (deaths / str(os.getpid())).touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return FieldShard.write(self, out, advance)

    deaths.mkdir()
    monkeypatch.setattr(packing, "FieldShard", Dying)


def test_a_worker_killed_in_mid_pack_is_replaced(toy, tmp_path, monkeypatch):
    expected = content(dr.pack(toy, tmp_path / "local", progress=False))
    _dying_in_the_camera_shard(monkeypatch, tmp_path / "deaths", times=1)
    outcome = run("pack", toy, tmp_path / "spread", "--ray", "--json")

    assert outcome.json["episodes"] == 8  # and Ray's notice of the death is not among the results
    assert content(tmp_path / "spread") == expected
    assert len(list((tmp_path / "deaths").iterdir())) == 1


def test_a_shard_that_kills_every_worker_leaves_a_pack_that_does_not_open_and_can_be_continued(
    toy, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr("demoreel.cluster.executor._RETRIES", 1)
        _dying_in_the_camera_shard(patch, tmp_path / "deaths", times=100)
        with dr.on_ray(), pytest.raises(ClusterError, match="Ray gave up on a shard"):
            dr.pack(toy, tmp_path / "spread", progress=False)
    with pytest.raises(dr.DataError):
        dr.open(tmp_path / "spread")
    with dr.on_ray():
        continued = content(dr.pack(toy, tmp_path / "spread", progress=False))

    assert continued == content(dr.pack(toy, tmp_path / "local", progress=False))


def test_progress_shows_during_a_shard_and_an_error_stops_the_others(tmp_path):
    def work(number, advance):
        if number == 0:
            wait_for((tmp_path / "progress").exists)
            raise OutputError("The disk is full.")
        with (tmp_path / "writing").open("ab", buffering=0) as file:
            wait_for(lambda: (advance(1), file.write(b"."), False)[-1])

    with dr.on_ray(), pytest.raises(OutputError, match=r"^The disk is full\.$"):
        cluster().run(Shards(work, [0, 1], tmp_path), lambda _: (tmp_path / "progress").touch())
    size = (tmp_path / "writing").stat().st_size
    time.sleep(0.3)

    assert (tmp_path / "writing").stat().st_size == size


def test_a_pack_from_and_to_s3(bucket, toy, tmp_path):
    if bucket is None:
        pytest.skip("needs s3fs, and SeaweedFS's `weed` on the PATH")
    source, local, spread = bucket.put(toy), bucket.fresh(), bucket.fresh()
    assert (outcome := run("pack", source, spread, "--ray")).status == 0, outcome.err
    assert run("convert", source, converted := bucket.fresh(), "--to", "lerobot", "--fps", 5, "--ray").status == 0
    dr.pack(source, local, progress=False)

    def stored(location):
        return {file.removeprefix(location): bucket.read(file) for file in bucket.files(location)}

    assert stored(spread) == stored(local)
    assert readable_values(spread) == readable_values(toy) != {}
    assert len(dr.open(converted)) == 8


def test_a_request_that_fails_on_a_worker_is_not_taken_for_damage(bucket, toy):
    if bucket is None:
        pytest.skip("needs s3fs, and SeaweedFS's `weed` on the PATH")
    source = bucket.put(toy)
    bucket.traffic.fail(403, times=1000, match="^GET .*tfrecord-00001")
    try:
        with dr.on_ray(), pytest.raises(dr.DataError, match=r"tfrecord-00001\S* is closed to you"):
            dr.stats(source)
    finally:
        bucket.traffic.heal()


def _rows_of(dataset):
    (batch,) = dataset.iter_batches(batch_size=10_000)
    return batch


def _assert_same(found, expected):
    assert list(found) == list(expected)
    for key, values in expected.items():
        np.testing.assert_array_equal(
            found[key], np.array(values, object) if type(values) is list else values, strict=True
        )


def test_samples_as_a_ray_dataset(toy):
    windows = {
        "image": dr.Window(_camera(toy), offsets=[-1, 0]),
        "action": dr.Window("action", offsets=range(3)),
        "text": dr.Window("task"),
    }
    samples = dr.Samples(dr.open(toy), windows, [dr.Normalize("action"), dr.ColorJitter("image", brightness=0.5)])
    _assert_same(_rows_of(dr.ray_dataset(samples)), samples.take(range(len(samples))))
    with dr.on_ray():
        measured = dr.stats(samples)
    assert measured == dr.stats(samples)

    mix = dr.Mix([samples, samples.on(dr.open(toy)[:2])], weights=[1, 2])
    mix.set_epoch(3, seed=7)
    loader = dr.Loader(mix, batch_size=len(mix), shuffle=True, seed=7)
    loader.set_epoch(3)
    _assert_same(_rows_of(dr.ray_dataset(mix, shuffle=True)), next(iter(loader)))


def test_another_address_than_the_connected_one_is_refused(nodes):
    with dr.on_ray(nodes.address):
        pass
    with pytest.raises(ValueError, match="is connected to Ray at"), dr.on_ray("local"):
        pass
    assert ray.is_initialized()


@pytest.mark.parametrize("function", ON_RAY)
def test_the_example_in_the_docstring_runs(function, tmp_path):
    write_datasets(tmp_path)
    run_examples(function, tmp_path)


def _command(*arguments, **variables):
    command = [sys.executable, "-m", "demoreel", *map(str, arguments)]
    options = {"capture_output": True, "text": True, "stdin": subprocess.DEVNULL, "timeout": 2 * _PATIENCE}
    return subprocess.run(command, env=os.environ | variables, check=False, **options)


def test_a_command_connects_by_address_and_prints_only_its_result(toy, nodes):
    done = _command("stats", "--ray", nodes.address, toy, "--json")

    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout) == json.loads(run("stats", toy, "--json").out)


def test_a_command_starts_and_ends_a_ray_of_its_own_that_has_no_usage_reporter(toy, tmp_path):
    (own := Path(os.environ["RAY_TMPDIR"], "o")).mkdir()
    done = _command("pack", toy, tmp_path / "spread", "--json", "--ray", "local", RAY_TMPDIR=str(own))

    assert done.returncode == 0, done.stderr
    logs = {file.name for file in own.glob("ray/session_latest/logs/*")}
    assert "raylet.out" in logs and "dashboard.log" not in logs
    assert json.loads(done.stdout)["episodes"] == 8
    assert content(tmp_path / "spread") == content(dr.pack(toy, tmp_path / "local", progress=False))


@pytest.mark.parametrize("page", manual.ON_RAY)
def test_the_manual_s_python_blocks_run(page, request):
    manual.run_page(page, request)
