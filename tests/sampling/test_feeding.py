import math

import numpy as np
import pytest

import demoreel as dr
from builders import hdf5
from builders.episodes import arm, assert_same_batch
from demoreel.sampling import bundles, feeding, torch_support
from demoreel.sampling.batches import Started, Traits
from demoreel.sampling.bundles import Bundler

WINDOWS = {"image": dr.Window("image", [-1, 0]), "state": dr.Window("state"), "task": dr.Window("task")}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return arm(tmp_path_factory.mktemp("data"), [40, 41], camera=(160, 160))


@pytest.fixture
def eager(monkeypatch):
    """Bundles of four from the first batch on, however slow the machine is."""
    monkeypatch.setattr(bundles, "_ENOUGH_SECONDS", math.inf)
    monkeypatch.setattr(feeding, "_BUNDLE_BATCHES", 4)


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
def test_only_quick_batches_are_joined(monkeypatch, seconds, sizes):
    clock, started = [0.0], []
    monkeypatch.setattr(bundles, "perf_counter", lambda: clock[-1])

    def start(samples):
        started.append(len(samples))
        return Started([lambda: clock.append(clock[-1] + seconds * len(samples))], lambda: {"x": samples})

    for jobs, finish in Bundler().bundles(start, iter(np.arange(12).reshape(6, 2)), most=4):
        jobs[0]()
        assert {len(batch["x"]) for batch in finish()} == {2}
    assert started == sizes


def test_a_mix_knows_that_it_has_remote_data(data, monkeypatch):
    remote = dr.Samples(data, {"image": WINDOWS["image"]})
    monkeypatch.setattr("demoreel.sampling.samples.is_remote", lambda path: True)
    assert dr.Mix([remote])._traits == Traits(can_join=True, is_remote=True)


def test_a_slice_of_a_tensors_memory_is_delivered_as_a_view_of_that_tensor():
    torch = pytest.importorskip("torch")
    whole = torch.arange(24.0).reshape(4, 3, 2)
    part = torch_support._tensor_of(whole.numpy()[1:3, :, None])
    assert torch.equal(part, whole[1:3, :, None])
    assert part.untyped_storage().data_ptr() == whole.data_ptr()
