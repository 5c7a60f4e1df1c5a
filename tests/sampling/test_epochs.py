"""Passes of torch's DataLoader draw what the epochs of demoreel's own loader draw."""

import copy
import pickle

import numpy as np
import pytest

import demoreel as dr
from builders.episodes import arm, counting, everything

torch = pytest.importorskip("torch")
DataLoader, Subset, ConcatDataset = (
    getattr(torch.utils.data, name) for name in ("DataLoader", "Subset", "ConcatDataset")
)
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")

FORKED = {"num_workers": 2, "multiprocessing_context": "fork"}
PERSISTENT = FORKED | {"persistent_workers": True}
WAYS = pytest.mark.parametrize("options", [{}, FORKED, PERSISTENT], ids=["alone", "forked", "persistent"])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return counting(tmp_path_factory.mktemp("data"), [60] * 8)


def drawn(data):
    return dr.Samples(data, {"x": dr.Window("obs")}, anchors=dr.Anchors(one_per_episode=True))


@pytest.fixture
def samples(data):
    return drawn(data)


def values(batches, key="x"):
    return [value for batch in batches for value in np.asarray(batch[key]).ravel().tolist()]


def epoch(source, number, seed=0, key="x"):
    loader = dr.Loader(source, 4, shuffle=False, seed=seed, threads=0)
    loader.set_epoch(number)
    return values(loader, key)


class Wrapper:
    """A user's own dataset, which reads one sample at a time."""

    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


def mixed(data):
    return dr.Mix([dr.Samples(data[part], {"x": dr.Window("obs")}) for part in (slice(4), slice(4, 8))], length=12)


@WAYS
@pytest.mark.parametrize("make", [drawn, mixed])
def test_each_pass_is_the_next_epoch_and_indexing_stays_as_it_was(data, make, options):
    loader = DataLoader(source := make(data), 2, **options)
    passes = [values(loader) for _ in range(3)]
    assert passes == [epoch(source, number) for number in range(3)]
    assert passes[0] != passes[1] != passes[2]
    assert values(source[index] for index in range(len(source))) == values([everything(source)]) == passes[0]


def test_workers_that_get_a_pickle_count_on_and_hear_of_a_set_epoch(data):
    mix = mixed(data)
    assert values(DataLoader(mix, 2)) == epoch(mix, 0)
    loader = DataLoader(mix, 2, num_workers=1, multiprocessing_context="spawn", persistent_workers=True)
    assert [values(loader), values(loader)] == [epoch(mix, 1), epoch(mix, 2)]
    mix.set_epoch(9, seed=4)
    assert values(loader) == epoch(mix, 9, seed=4)


@WAYS
@pytest.mark.parametrize(
    "wrap", [Wrapper, lambda one: ConcatDataset([Subset(one, range(3)), Subset(one, range(3, 8))])]
)
def test_wrapped_samples_move_on_too_also_in_a_new_loader(samples, wrap, options):
    passes = [values(loader) for loader in (DataLoader(wrap(samples), 2, **options) for _ in "ab") for _ in "ab"]
    assert passes == [epoch(samples, number) for number in range(4)]


@WAYS
@pytest.mark.parametrize("batching", [{"batch_size": None}, {"batch_sampler": [[0, 1, 2], [3, 4, 5, 6, 7]]}])
def test_any_way_of_batching_moves_on(samples, batching, options):
    loader = DataLoader(samples, **batching, **options)
    assert [values(loader), values(loader)] == [epoch(samples, 0), epoch(samples, 1)]


@WAYS
def test_a_pass_that_is_left_early_counts_as_one(samples, options):
    loader = DataLoader(samples, 1, **options)
    assert values([next(iter(loader))]) == epoch(samples, 0)[:1]
    assert values(loader) == epoch(samples, 1)


@pytest.mark.parametrize("options", [{}, FORKED], ids=["alone", "forked"])
def test_an_iterator_that_is_replaced_unread_takes_no_epoch(samples, options):
    """Lightning does that when it reloads its loaders."""
    loader = DataLoader(samples, 2, **options)
    unread = iter(loader)
    assert [values(loader), values(loader)] == [epoch(samples, 0), epoch(samples, 1)]
    del unread


@WAYS
def test_other_loaders_make_no_loader_skip_an_epoch(data, samples, options):
    """A mix that skipped epochs would never serve some of its samples."""
    assert len(values(DataLoader(drawn(data), 2, **options))) == len(samples)
    first, second = DataLoader(samples, 2, **options), DataLoader(samples, 2, **options)
    together = list(zip(first, second, strict=True))
    assert [values(own) for own in zip(*together, strict=True)] == [epoch(samples, 0), epoch(samples, 1)]
    assert [values(second), values(first)] == [epoch(samples, 2), epoch(samples, 1)]


@WAYS
def test_an_epoch_that_was_set_holds_until_the_next_is(samples, options):
    loader = DataLoader(samples, 2, **options)
    samples.set_epoch(5, seed=2**70)
    assert values(loader) == values(loader) == epoch(samples, 5, seed=2**70)
    samples.set_epoch(2)
    assert values(loader) == values([everything(samples)]) == epoch(samples, 2, seed=2**70)
    samples.set_epoch(2, 0)
    assert values(loader) == epoch(samples, 2)


@WAYS
def test_a_seed_alone_leaves_the_passes_to_count(samples, options):
    samples.set_epoch(seed=7)
    loader = DataLoader(samples, 2, **options)
    assert [values(loader), values(loader)] == [epoch(samples, number, seed=7) for number in range(2)]


@WAYS
def test_accelerate_keeps_the_seed(samples, options):
    accelerate = pytest.importorskip("accelerate")
    samples.set_epoch(0, seed=7)
    loader = accelerate.Accelerator(cpu=True).prepare(DataLoader(samples, 2, **options))
    assert [values(loader) for _ in range(3)] == [epoch(samples, number, seed=7) for number in range(3)]


@pytest.mark.parametrize("options", [FORKED, PERSISTENT], ids=["forked", "persistent"])
def test_samples_that_are_made_in_a_worker_move_on_as_torchs_seed_says(data, options):
    class Lazy:
        def __len__(self):
            return len(data)

        def __getitem__(self, index):
            return drawn(data)[index]

    def passes(workers):
        loader = DataLoader(Lazy(), 2, generator=torch.Generator().manual_seed(0), **options | {"num_workers": workers})
        return [values(loader), values(loader)]

    first, second = passes(2)
    assert first != second
    assert [first, second] == passes(1)


@pytest.mark.parametrize("make", [drawn, mixed])
@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_copy_has_an_epoch_of_its_own(data, make, clone):
    (source := make(data)).set_epoch(3, seed=1)
    loader, other = DataLoader(source, 2, **PERSISTENT), clone(source)
    assert values(loader) == values([everything(other)]) == epoch(source, 3, seed=1)
    other.set_epoch(4)
    assert values(loader) == values([everything(source)]) == epoch(source, 3, seed=1)


def test_demoreels_own_loader_is_not_moved(samples):
    before = values(dr.Loader(samples, 4))
    values(DataLoader(samples, 2))
    assert values(dr.Loader(samples, 4)) == before


def test_the_act_preset_sees_other_steps_in_each_pass(tmp_path):
    samples = dr.presets.act(arm(tmp_path, [30] * 4), ["state"], chunk=3)
    loader = DataLoader(samples, 2)
    passes = [values(loader, "action") for _ in range(2)]
    assert passes == [epoch(samples, number, key="action") for number in range(2)]
    assert passes[0] != passes[1]
