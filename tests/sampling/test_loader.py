import gc
import json
import pickle
import threading
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import demoreel as dr
from builders import hdf5
from builders.episodes import arm, assert_same_batch, counting, dataset, everything
from demoreel.sampling.order import Shuffle

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return dr.Samples(counting(tmp_path_factory.mktemp("data"), [20, 7, 26]), {"x": dr.Window("obs")})


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    """Large enough for threads and for buffers that are reused."""
    data = arm(tmp_path_factory.mktemp("data"), [20, 20], camera=(160, 160))
    return dr.Samples(data, {"image": dr.Window("image", [-1, 0]), "step": dr.Window("state")})


def values(batches):
    return [value for batch in batches for value in batch["x"].ravel().tolist()]


def loader_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("demoreel")]


@given(st.integers(1, 3000), st.integers(-5, 2**70), st.integers(0, 9))
def test_a_shuffle_is_a_permutation(count, seed, epoch):
    assert np.sort(Shuffle(count, seed, epoch)(np.arange(count))).tolist() == list(range(count))


def test_the_shuffle_is_global():
    order = Shuffle(100_000, 0, 0)(np.arange(100_000))
    assert abs(np.corrcoef(order, np.arange(100_000))[0, 1]) < 0.01
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.01
    firsts = np.bincount([Shuffle(10, seed, 0)(np.arange(1))[0] for seed in range(1000)])
    assert 65 < firsts.min() <= firsts.max() < 135


def test_order_follows_from_seed_and_epoch(samples):
    loader = dr.Loader(samples, 8, seed=3)
    first, second = values(loader), values(loader)
    assert first != second != values(dr.Loader(samples, 8, seed=4))
    assert sorted(first) == sorted(second) == values(dr.Loader(samples, 8, shuffle=False))
    other = dr.Loader(samples, 5, seed=3, threads=0)
    other.set_epoch(1)
    assert values(other) == second


def test_a_block_shuffle_gives_each_rank_whole_runs_whose_borders_move(tmp_path):
    samples = dr.Samples(counting(tmp_path, [1000]), {"x": dr.Window("obs")})
    loader = dr.Loader(samples, 16, rank=1, world_size=2, drop_last=True, shuffle_block=8)
    epochs = np.array([values(loader) for _ in range(6)]).reshape(6, -1, 8)
    assert (np.diff(epochs) % 1000 == 1).all()
    assert abs(np.corrcoef(epochs[0, :, 0], np.arange(62))[0, 1]) < 0.4
    assert len(set(epochs[:, 0, 0] % 8)) > 1


def test_a_loop_left_early_is_followed_by_a_whole_new_epoch(samples):
    loader, whole = dr.Loader(samples, 8), dr.Loader(samples, 8)
    next(iter(loader))
    whole.set_epoch(1)
    assert values(loader) == values(whole)


@given(st.integers(1, 5), st.integers(1, 10), st.booleans(), st.sampled_from([1, 4, 60]))
def test_ranks_get_equal_disjoint_shares(samples, world_size, batch_size, drop_last, block):
    loaders = [
        dr.Loader(samples, batch_size, rank=r, world_size=world_size, drop_last=drop_last, shuffle_block=block)
        for r in range(world_size)
    ]
    shares = [list(loader) for loader in loaders]
    assert {len(share) for share in shares} == {len(loaders[0])}
    seen = [value for share in shares for value in values(share)]
    each = 53 // world_size
    assert len(seen) == len(set(seen)) == world_size * (each - each % batch_size if drop_last else each)


@given(st.integers(0, 7))
def test_resume_is_exact(samples, handed):
    loader, resumed = dr.Loader(samples, 8), dr.Loader(samples, 8)
    list(loader)
    running = iter(loader)
    list(islice(running, handed))
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    resumed.set_epoch(1)  # as a training loop does
    assert values(resumed) == values(running)
    assert values(resumed) == values(loader)


@pytest.mark.parametrize("block", [1, 4])
def test_resume_with_other_ranks_and_batches_repeats_and_loses_nothing(samples, block):
    before = [dr.Loader(samples, 4, rank=rank, world_size=2, shuffle_block=block) for rank in range(2)]
    seen = [value for loader in before for value in values(islice(loader, 1))]
    assert before[0].state_dict() == before[1].state_dict()
    for rank in range(3):
        after = dr.Loader(samples, 7, rank=rank, world_size=3, shuffle_block=block)
        after.load_state_dict(before[0].state_dict())
        seen += values(after)
    assert sorted(seen) == values(dr.Loader(samples, shuffle=False))


def test_a_state_saved_by_version_1_resumes(samples):
    saved = json.loads((FIXTURES / "loader_state_v1.json").read_text())
    loader = dr.Loader(samples, 8, seed=5)
    loader.load_state_dict(saved["state"])
    assert values(loader) == saved["rest_of_epoch"]


def test_a_state_for_other_data_is_refused(tmp_path):
    def loader(name, **options):
        return dr.Loader(dr.Samples(arm(tmp_path / name, **options), {"a": dr.Window("action")}))

    state = loader("first").state_dict()
    loader("copy").load_state_dict(state)
    for other, changes, message in [
        (loader("longer", lengths=[9, 6, 13]), {}, "other data: the episodes differ"),
        (loader("alike", seed=1), {}, "other data: the values of action differ"),
        (loader("same"), {"seed": 1}, "seed=1"),
        (loader("new"), {"version": 4}, "Upgrade demoreel"),
        (loader("altered"), {"version": 2}, "has 'parts'"),
        (loader("quoted"), {"version": "1"}, "without quotes"),
        (loader("past"), {"position": 99}, "past the 27 samples"),
    ]:
        with pytest.raises(ValueError, match=message):
            other.load_state_dict({**state, **changes})


def test_a_later_batch_never_overwrites_an_earlier_one_or_its_slices(frames):
    kept = [batch["image"][1, 1, :5] for batch in dr.Loader(frames, 4, shuffle=False, threads=3)]
    np.testing.assert_array_equal(kept, everything(frames)["image"][1::4, 1, :5])


def test_memory_is_reused_once_dropped_and_prefetch_is_bounded(frames, monkeypatch):
    monkeypatch.setattr("demoreel.loading.prefetch._BUNDLE_BATCHES", 1)  # test_prefetch.py has it for bundles
    loader = dr.Loader(frames, 4, threads=2)
    assert len({batch["image"].ctypes.data for _ in range(3) for batch in loader}) <= 7


@pytest.mark.parametrize("leave", [StopIteration, KeyboardInterrupt])
def test_leaving_a_loop_leaves_no_thread(frames, leave):
    with pytest.raises(leave):
        for _ in dr.Loader(frames, 4, threads=2):
            assert loader_threads()
            raise leave
    gc.collect()
    assert not loader_threads()


def test_an_error_in_a_thread_names_the_sample_and_comes_in_its_turn(tmp_path):
    jpegs = [hdf5.jpeg(step) for step in range(8)]
    jpegs[5] = jpegs[5][:200]
    data = dr.open(hdf5.aloha(tmp_path / "episode_0.hdf5", jpegs=jpegs))
    samples, seen = dr.Samples(data, {"x": dr.Window("observations/images/cam_high", [1])}), []
    with pytest.raises(
        dr.DataError, match=r"Sample 4 \(episode episode_0, step 4\) cannot read .* at step 5: .*_0.hdf5"
    ):
        seen.extend(dr.Loader(samples, 2, shuffle=False))
    assert len(seen) == 2
    assert not loader_threads()


def test_an_epoch_without_a_batch_is_an_error(samples):
    with pytest.raises(ValueError, match="53 samples give no batch"):
        list(dr.Loader(samples, 64, drop_last=True))


def test_samples_pickle_small_with_their_statistics_and_filters(tmp_path):
    data = arm(tmp_path, [300] * 20, camera=None)[2:]
    anchors = dr.Anchors(where={"action": lambda action: np.arange(len(action)) > 4})
    samples = dr.Samples(data, {"a": dr.Window("action", range(4))}, [dr.Normalize("a")], anchors=anchors)
    assert len(pickle.dumps(samples)) < 5000
    assert_same_batch(everything(pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(samples))))), everything(samples))


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_torchs_data_loader(frames, method):
    torch = pytest.importorskip("torch")
    loader = torch.utils.data.DataLoader(frames, batch_size=20, num_workers=1, multiprocessing_context=method)
    assert_same_batch({key: value.numpy() for key, value in next(iter(loader)).items()}, frames.take(range(20)))


def test_tensors_on_a_device_belong_to_their_caller(frames):
    torch = pytest.importorskip("torch")
    kept = [batch["image"][:, 0] for batch in dr.Loader(frames, 4, shuffle=False, device="cpu")]
    np.testing.assert_array_equal(torch.cat(kept).numpy(), everything(frames)["image"][:, 0], strict=True)


def test_cuda_batches_equal_numpys(frames):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    for ours, theirs in zip(list(dr.Loader(frames, 4, device="cuda")), dr.Loader(frames, 4), strict=True):
        assert_same_batch({key: value.cpu().numpy() for key, value in ours.items()}, theirs)


def test_a_subclasss_own_indexing_is_what_a_data_loader_gets(tmp_path):
    class Doubled(dr.Samples):
        def __getitem__(self, index):
            return {"x": 2 * super().__getitem__(index)["x"]}

    assert Doubled(counting(tmp_path, [3]), {"x": dr.Window("obs")}).__getitems__([2])[0]["x"] == 4


def test_batches_made_together_equal_those_made_alone_and_fail_in_their_turn(tmp_path, monkeypatch):
    monkeypatch.setattr("demoreel.loading.prefetch._ENOUGH_SECONDS", np.inf)  # however slow the machine is
    values = np.arange(300.0)[:, None]
    values[201] = np.nan
    data, windows = (
        dataset(tmp_path, [{"action": values}]),
        {"x": dr.Window("action", range(3)), "t": dr.Window("task")},
    )
    samples = dr.Samples(data, windows, [dr.Normalize("x")])
    for together, alone in zip(list(dr.Loader(samples, 2)), dr.Loader(samples, 2, threads=0), strict=True):
        assert_same_batch(together, alone)
    seen = []
    with pytest.raises(dr.DataError, match="step 201"):
        seen.extend(dr.Loader(dr.Samples(data, {"x": dr.Window("action", dtype="int32")}), 2, shuffle=False))
    assert len(seen) == 100
    assert not loader_threads()
