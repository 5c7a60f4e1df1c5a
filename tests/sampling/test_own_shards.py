import json
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import demoreel as dr
from builders.episodes import counting

FIXTURES = Path(__file__).parents[1] / "fixtures"


def counted(folder, lengths):
    return dr.Samples(counting(folder, lengths), {"x": dr.Window("obs")})


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return counted(tmp_path_factory.mktemp("data"), [20, 7, 26])


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return counted(tmp_path_factory.mktemp("other"), [11, 8])


def values(batches):
    """Each sample's value, and 1,000 more if it is from a mix's second dataset."""
    found = (batch["x"].ravel() + 1000 * batch.get("dataset_index", 0) for batch in batches)
    return [int(value) for batch in found for value in batch]


def ranks(samples, world_size, own_shards="rank", batch_size=4, **options):
    options = {"world_size": world_size, "own_shards": own_shards, "threads": 0, **options}
    return [dr.Loader(samples, batch_size, rank=rank, **options) for rank in range(world_size)]


@given(st.integers(1, 4), st.integers(1, 3), st.sampled_from([1, 3]), st.booleans())
def test_nodes_keep_to_one_stretch_and_ranks_get_equal_disjoint_shares(samples, nodes, each, block, drop_last):
    in_order, world_size = values(dr.Loader(samples, shuffle=False)), nodes * each
    loaders = ranks(samples, world_size, each, shuffle_block=block, drop_last=drop_last)
    size = 53 // world_size - (53 // world_size % 4 if drop_last else 0)
    for _ in range(3):
        shares = [values(loader) for loader in loaders]
        assert {len(share) for share in shares} == {size}
        assert len(set().union(*shares)) == size * world_size
        for rank, share in enumerate(shares):
            assert set(share) <= set(in_order[53 * (rank // each) // nodes : 53 * (rank // each + 1) // nodes])


def test_each_epoch_and_part_has_its_own_order_and_no_sample_always_sits_out(tmp_path, samples):
    first, second = ranks(counted(tmp_path, [30, 30]), 2)
    order = values(first)
    assert order != values(first)
    assert order != [value - 100 for value in values(second)]
    loaders = ranks(samples, 4)
    assert len({value for _ in range(6) for loader in loaders for value in values(loader)}) == 53
    assert values(ranks(samples, 2, shuffle=False)[1]) == values(dr.Loader(samples, shuffle=False))[26:52]


def test_a_node_is_as_large_as_torchrun_says(samples, monkeypatch):
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    assert values(dr.Loader(samples, own_shards="node")) == values(dr.Loader(samples))
    with pytest.raises(ValueError, match="needs LOCAL_WORLD_SIZE"):
        ranks(samples, 4, "node")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert list(map(values, ranks(samples, 4, "node"))) == list(map(values, ranks(samples, 4, 2)))
    with pytest.raises(ValueError, match="5 ranks make no nodes of 2"):
        ranks(samples, 5, "node")
    for wrong in ("nodes", True, 0):
        with pytest.raises(ValueError, match="own_shards"):
            dr.Loader(samples, own_shards=wrong)


@pytest.mark.parametrize("here", [2, 4])
def test_nodes_of_different_sizes_are_refused_though_each_divides_the_ranks(samples, monkeypatch, here):
    for name, value in {"WORLD_SIZE": 8, "GROUP_WORLD_SIZE": 3, "LOCAL_WORLD_SIZE": here}.items():  # 2, 2 and 4
        monkeypatch.setenv(name, str(value))
    with pytest.raises(ValueError, match=f"nodes of one size, and this one has {here} of the 8 ranks on 3 nodes"):
        ranks(samples, 8, "node")
    monkeypatch.setenv("GROUP_WORLD_SIZE", str(8 // here))
    assert list(map(values, ranks(samples, 8, "node"))) == list(map(values, ranks(samples, 8, here)))


@pytest.mark.parametrize("mixed", [False, True])
def test_resume_is_exact_and_holds_while_the_number_of_parts_does(samples, other, mixed):
    source = dr.Mix([samples, other]) if mixed else samples
    whole, stopped = list(map(values, ranks(source, 4, 2))), ranks(source, 4, 2)
    seen = [values(islice(loader, 2)) for loader in stopped]
    (state,) = {json.dumps(loader.state_dict()) for loader in stopped}

    def resumed(loaders):
        for loader in loaders:
            loader.load_state_dict(json.loads(state))
        return list(map(values, loaders))

    assert [before + after for before, after in zip(seen, resumed(ranks(source, 4, 2)), strict=True)] == whole
    for node, rest in enumerate(resumed(ranks(source, 2, batch_size=5))):  # one rank on each node, not two
        assert sorted(seen[2 * node] + seen[2 * node + 1] + rest) == sorted(whole[2 * node] + whole[2 * node + 1])
    with pytest.raises(ValueError, match=r"in 2 parts, and there are now 3.*set_epoch\(1\)"):
        ranks(source, 3)[0].load_state_dict(json.loads(state))
    alone = dr.Loader(source, own_shards="rank")
    alone.load_state_dict(json.loads(state))  # torch.distributed may yet start
    with pytest.raises(ValueError, match="there are now 1"):
        values(alone)


def test_a_state_from_the_end_of_an_epoch_holds_for_any_number_of_ranks(samples):
    loader, fresh, resumed = ranks(samples, 2, drop_last=True)[0], ranks(samples, 3)[1], ranks(samples, 3)[1]
    values(islice(loader, len(loader)))
    resumed.load_state_dict(loader.state_dict())
    fresh.set_epoch(1)
    assert (values(resumed), values(resumed)) == ([], values(fresh))


def test_states_with_and_without_own_shards_are_kept_apart(samples):
    plain, own = dr.Loader(samples), dr.Loader(samples, own_shards="rank")
    with pytest.raises(ValueError, match="saved with own_shards"):
        plain.load_state_dict(own.state_dict())
    with pytest.raises(ValueError, match="saved without own_shards"):
        own.load_state_dict(plain.state_dict())


def test_a_state_saved_by_version_2_resumes(samples, other):
    saved = json.loads((FIXTURES / "loader_state_v2.json").read_text())
    for name, source in (("samples", samples), ("mix", dr.Mix([samples, other], [1, 2]))):
        loader = ranks(source, 4, 2, seed=5)[3]
        loader.load_state_dict(saved[name]["state"])
        assert values(loader) == saved[name]["rest_of_epoch"]


@pytest.mark.parametrize("parts", [2, 3, 4, 6])
def test_a_mix_without_weights_gives_every_sample_once(samples, other, parts):
    loaders = ranks(dr.Mix([samples, other]), parts)
    first, second = ([values(loader) for loader in loaders] for _ in range(2))
    assert sorted(value for share in first for value in share) == sorted(values(dr.Loader(dr.Mix([samples, other]))))
    assert first != second
    assert list(map(set, first)) == list(map(set, second))


def test_each_part_of_a_mix_has_its_proportions_and_one_stretch_of_each_dataset(samples, other):
    in_order, seen = sorted(values(dr.Loader(dr.Mix([samples, other])))), []
    for loader in ranks(dr.Mix([samples, other], [1, 3], length=36), 3):
        epochs = [values(loader) for _ in range(6)]
        assert {sum(value >= 1000 for value in epoch) for epoch in epochs} == {9}
        own = Counter(value for epoch in epochs for value in epoch)
        for dataset in (0, 1):
            places = sorted(in_order.index(value) for value in own if value // 1000 == dataset)
            assert places == list(range(places[0], places[-1] + 1))
            counts = [own[in_order[place]] for place in places]
            assert max(counts) - min(counts) <= 1
        seen += own
    assert sorted(seen) == in_order


def test_a_dataset_with_fewer_samples_than_parts_is_shared_or_refused(tmp_path, samples):
    tiny = counted(tmp_path, [2])
    for loader in ranks(dr.Mix([samples, tiny], [1, 1], length=16), 4):
        assert {1000, 1001} <= set(values(loader))
    with pytest.raises(ValueError, match=r"too few for the 4 parts.*length=111"):
        ranks(dr.Mix([samples, tiny]), 4)
    ranks(dr.Mix([samples, tiny], length=111), 4)
