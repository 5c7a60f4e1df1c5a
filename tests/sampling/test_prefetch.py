import math
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import demoreel as dr
from builders import hdf5
from builders.episodes import arm, assert_same_batch, dataset
from demoreel.loading import prefetch, ranks
from demoreel.loading.prefetch import Bundler
from demoreel.sampling.batches import PendingBatch, Traits, reader_of
from demoreel.sampling.order import Shuffle
from demoreel.sampling.samples import SampleReader

WINDOWS = {"image": dr.Window("image", [-1, 0]), "state": dr.Window("state"), "task": dr.Window("task")}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return arm(tmp_path_factory.mktemp("data"), [40, 41], camera=(160, 160))


@pytest.fixture
def eager(monkeypatch):
    """Bundles of four from the first batch on, however slow the machine is."""
    monkeypatch.setattr(prefetch, "_ENOUGH_SECONDS", math.inf)
    monkeypatch.setattr(prefetch, "_BUNDLE_BATCHES", 4)


def owner(array):
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def test_frames_made_together_equal_those_made_alone(data, eager):
    samples = dr.Samples(data, WINDOWS, [dr.RandomCrop("image", (32, 32)), dr.ToFloat("image"), dr.Normalize("state")])
    for source in (samples, dr.Mix([samples, samples])):
        together = list(dr.Loader(source, 2, threads=2))
        assert owner(together[0]["image"]) is owner(together[3]["image"])
        for ours, alone in zip(together, dr.Loader(source, 2, threads=0), strict=True):
            assert_same_batch(ours, alone)


def test_a_users_function_sees_each_batch_by_itself(data, eager):
    samples = dr.Samples(data, WINDOWS, [lambda batch: {**batch, "state": batch["state"] - batch["state"][0]}])
    assert not any(batch["state"][0].any() for batch in dr.Loader(samples, 2))


def test_a_frame_that_fails_in_a_bundle_fails_in_its_own_batchs_turn(tmp_path, eager):
    jpegs = [hdf5.jpeg(step) for step in range(16)]
    jpegs[12] = jpegs[12][:200]
    data = dr.open(hdf5.aloha(tmp_path / "episode_0.hdf5", jpegs=jpegs))
    samples, seen = dr.Samples(data, {"x": dr.Window("observations/images/cam_high")}), []
    with pytest.raises(dr.DataError, match=r"Sample 12 \(episode episode_0, step 12\)"):
        seen.extend(batch["x"] for batch in dr.Loader(samples, 2, shuffle=False))
    np.testing.assert_array_equal(np.concatenate(seen), samples.take(range(12))["x"])


def test_a_bundles_memory_is_reused_once_all_its_batches_are_dropped(data, eager):
    loader = dr.Loader(dr.Samples(data, WINDOWS), 2, drop_last=True, threads=2)
    assert len({owner(batch["image"]).ctypes.data for _ in range(3) for batch in loader}) <= 7


@pytest.mark.parametrize(("seconds", "sizes"), [(1, [2] * 6), (0.02, [2, 4, 4, 2]), (0.001, [2, 8, 2])])
def test_only_quick_batches_are_joined(seconds, sizes):
    clock, started = [0.0], []

    def start(samples):
        started.append(len(samples))
        return PendingBatch([lambda: clock.append(clock[-1] + seconds * len(samples))], lambda: {"x": samples})

    for jobs, finish in Bundler().bundles(start, iter(np.arange(12).reshape(6, 2)), 4, lambda: clock[-1]):
        jobs[0]()
        assert {len(batch["x"]) for batch in finish()} == {2}
    assert started == sizes


def test_a_mix_knows_that_it_has_remote_data(data, monkeypatch):
    remote = dr.Samples(data, {"image": WINDOWS["image"]})
    monkeypatch.setattr("demoreel.sampling.samples.is_remote", lambda path: True)
    assert reader_of(dr.Mix([remote])).traits == Traits(can_join=True, is_remote=True)


@pytest.mark.parametrize("threads", [0, 2])
def test_a_mix_of_many_datasets_starts_each_of_them_once_for_many_batches(tmp_path, eager, monkeypatch, threads):
    rng, windows = np.random.default_rng(0), {"action": dr.Window("action", range(4))}
    widths = [[{"action": rng.normal(number, size=(40, 2 + number % 3))}] for number in range(10)]
    folders = [tmp_path / str(number) for number in range(10)]
    for folder in folders:
        folder.mkdir()
    mix = dr.Mix([dr.Samples(data, windows, [dr.Normalize("action")]) for data in map(dataset, folders, widths)])
    start, started = SampleReader.start, []
    monkeypatch.setattr(SampleReader, "start", lambda *given: started.append(1) or start(*given))
    batches = list(dr.Loader(mix, 10, threads=threads))
    assert len(started) == 10
    for batch, samples in zip(batches, Shuffle(400, 0, 0)(np.arange(400)).reshape(40, 10), strict=True):
        assert_same_batch(batch, mix.take(samples))


LIGHTNING = {"MASTER_ADDR": "127.0.0.1", "NODE_RANK": 0, "LOCAL_RANK": 1, "WORLD_SIZE": 4}
SRUN = {"SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_NODEID": 1, "SLURM_CPUS_ON_NODE": 24}


@pytest.mark.parametrize(
    ("variables", "running", "bound_to", "threads"),
    [
        ({}, None, 12, 12),
        ({"LOCAL_WORLD_SIZE": 4, "WORLD_SIZE": 8}, (0, 8), 24, 6),
        ({"LOCAL_WORLD_SIZE": 8}, None, 4, 1),
        (LIGHTNING, None, 48, 12),
        ({"MASTER_ADDR": "localhost"}, (1, 6), 48, 8),  # spawned ranks are told no count
        (LIGHTNING | {"MASTER_ADDR": "node0", "WORLD_SIZE": 16}, (1, 16), 48, 6),  # by the eight GPUs
        (LIGHTNING | {"MASTER_ADDR": "node0"}, (1, 4), 48, 12),
        (SRUN, (5, 11), 24, 6),
        (SRUN | {"SLURM_NODEID": 2}, (9, 11), 24, 8),
        (SRUN | {"LOCAL_WORLD_SIZE": 4}, (5, 11), 6, 6),
        (SRUN | {"SLURM_STEP_TASKS_PER_NODE": "1(x2)", "LOCAL_WORLD_SIZE": 8}, (0, 16), 24, 3),  # srun torchrun
        (LIGHTNING | {"SLURM_STEP_TASKS_PER_NODE": 1}, (1, 4), 24, 6),  # in an interactive job
        ({"SLURM_NTASKS": 4, "SLURM_TASKS_PER_NODE": 4}, None, 12, 12),  # a batch script without srun is one process
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": 8}, None, 24, 6),  # bound to a socket
        ({"MPI_LOCALNRANKS": 4}, None, 12, 12),
        ({"MPI_LOCALNRANKS": 4}, None, 48, 12),
    ],
)
def test_ranks_share_the_cores_under_every_launcher(monkeypatch, variables, running, bound_to, threads):
    machine = SimpleNamespace(
        environ={name: str(value) for name, value in variables.items()}, sched_getaffinity=lambda pid: range(48)
    )
    monkeypatch.setattr(ranks, "os", machine)
    monkeypatch.setattr(ranks, "usable_cores", lambda: bound_to)
    monkeypatch.setattr(ranks, "distributed_rank", lambda: running)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=SimpleNamespace(device_count=lambda: 8)))
    assert prefetch.default_threads() == threads


@pytest.mark.parametrize("holder", ["os.kept = loops", "sys.kept = sys.modules[__name__]"])
def test_the_exit_is_quiet_with_loops_still_held(data, holder):
    script = f"""
import os, sys, demoreel as dr
data = dr.open(sys.argv[1])
windows = [{{"x": dr.Window(key)}} for key in ("image", "state")]
sources = [dr.Samples(data, one, transforms) for one in windows for transforms in ([], [lambda batch: batch])]
loops = [iter(dr.Loader(samples, 2, threads=threads)) for samples in sources for threads in (0, 2)]
print(len(list(map(next, loops))))
{holder}
"""
    ended = subprocess.run([sys.executable, "-c", script, os.fspath(data.path)], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "8\n", "")


@pytest.mark.parametrize(
    ("stored", "largest", "served"),
    [("u1", 255, "uint8"), ("u2", 2**16 - 1, "int32"), ("u4", 2**32 - 1, "int64"), ("u8", 2**63 - 1, "int64")],
)
def test_unsigned_tensors_keep_their_values_and_can_be_computed_with(tmp_path, stored, largest, served):
    torch = pytest.importorskip("torch")
    depth = np.zeros((3, 40, 40), stored)
    depth[1, 2, 3] = largest
    samples = dr.Samples(dataset(tmp_path, [{"action": np.zeros((3, 2)), "depth": depth}]), {"x": dr.Window("depth")})
    (batch,) = dr.Loader(samples, 3, shuffle=False, device="cpu")
    assert batch["x"].dtype == getattr(torch, served)
    assert batch["x"].tolist() == depth.tolist()
    assert (batch["x"].max().item(), (batch["x"] > 0).sum().item()) == (largest, 1)
    assert next(iter(dr.Loader(samples, 3)))["x"].dtype == stored


def test_an_integer_too_large_for_torch_is_refused(tmp_path):
    pytest.importorskip("torch")
    data = dataset(tmp_path, [{"action": np.zeros((3, 2)), "hash": np.full((3, 1), 2**63, np.uint64)}])
    with pytest.raises(ValueError, match=f"'x' holds {2**63}"):
        next(iter(dr.Loader(dr.Samples(data, {"x": dr.Window("hash")}), 3, device="cpu")))
