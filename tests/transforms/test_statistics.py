import json
import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from demoreel.errors import DataError
from demoreel.transforms import quantiles
from demoreel.transforms.statistics import QUANTILES, Stats, measure, stats_from_json, stats_to_json

SHAPES = {
    "normal": lambda random, size: random.normal(3, 2, size),
    "two values": lambda random, size: random.choice([-1.0, 1.0], size),
    "mostly zero": lambda random, size: random.normal(size=size) * (random.random(size) < 0.02),
    "outliers": lambda random, size: random.standard_cauchy(size) ** 5,
    "ascending": lambda random, size: np.sort(random.random(size), axis=0),
    "float32": lambda random, size: random.normal(1000, 0.01, size).astype(np.float32),
    "uint8": lambda random, size: random.integers(0, 256, size, np.uint8),
    "bool": lambda random, size: random.random(size) < 0.3,
    "holes": lambda random, size: random.random(size) + random.choice([0, 0, 0, np.nan, np.inf, -np.inf], size),
}


class Passes:
    def __init__(self, values, block=1000):
        self.values, self.block, self.made = values, block, 0

    def __call__(self):
        self.made += 1
        return (self.values[start : start + self.block] for start in range(0, len(self.values), self.block))


def assert_like_numpy(stats, values):
    for index in np.ndindex(values.shape[1:]):
        column = values[(slice(None), *index)].astype(np.float64)
        finite = column[np.isfinite(column)]
        assert (stats.count[index], stats.skipped[index]) == (len(finite), len(column) - len(finite))
        if not len(finite):
            assert all(np.isnan(stats[name][index]) for name in ("mean", "std", "min", "max", *QUANTILES))
            continue
        assert (stats.min[index], stats.max[index]) == (finite.min(), finite.max())
        assert stats.mean[index] == pytest.approx(finite.mean(), rel=1e-12, abs=1e-12 * finite.std())
        assert stats.std[index] == pytest.approx(finite.std(), rel=1e-10)
        assert [stats[name][index] for name in QUANTILES] == np.quantile(finite, list(QUANTILES.values())).tolist()


@given(
    kind=st.sampled_from(sorted(SHAPES)),
    rows=st.sampled_from([0, 1, 2, 7, 500, 20_000]),
    shape=st.sampled_from([(), (1,), (3,), (2, 2)]),
    block=st.sampled_from([333, 100_000]),
    held=st.sampled_from([16, 1000, 40_000, 1 << 24]),
    seed=st.integers(0, 1000),
)
def test_statistics_equal_numpys_whatever_the_memory(kind, rows, shape, block, held, seed):
    values = SHAPES[kind](np.random.default_rng(seed), (rows, *shape))
    assert_like_numpy(measure(Passes(values, block), shape, held=held), values)


@pytest.mark.parametrize("kind", SHAPES)
def test_one_pass_if_all_fits_and_two_if_not(kind):
    values = SHAPES[kind](np.random.default_rng(0), (200_000, 3))
    fits, exceeds, moments_only = Passes(values), Passes(values, 7777), Passes(values)
    stats = measure(fits, (3,))
    assert measure(exceeds, (3,), held=150_000) == stats
    assert measure(moments_only, (3,), quantiles=False, held=100).q01 is None
    assert (fits.made, exceeds.made, moments_only.made) == (1, 2, 1)
    assert_like_numpy(stats, values)


@pytest.mark.parametrize("rows", [20_000, 200_000])
def test_ten_times_the_rows_take_no_more_passes_where_few_rows_fit(rows):
    """The room is that of a thousand dimensions, and each row comes 16 times, as it does through a window."""
    values = np.random.default_rng(0).normal(size=(rows // 16, 2)).cumsum(axis=0).repeat(16, axis=0)
    assert_like_numpy(measure(passes := Passes(values), (2,), held=2 * 8388), values)
    assert passes.made == 2


def test_a_bracket_that_misses_costs_passes_but_not_exactness(monkeypatch):
    monkeypatch.setattr(quantiles, "_SIGMAS", 0)
    monkeypatch.setattr(quantiles, "_CHUNK_VALUES", 8000)
    passes = Passes(np.random.default_rng(0).normal(size=(77_777, 8)))
    assert_like_numpy(measure(passes, (8,), held=80_000), passes.values)
    assert passes.made > 2


def test_memory_stays_bounded():
    def blocks():
        random = np.random.default_rng(0)
        return (random.random((10_000, 4)) for _ in range(200))  # 64 MB

    tracemalloc.start()
    try:
        measure(blocks, (4,), held=200_000)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_values_that_change_between_passes_are_refused():
    sizes = iter([5000] + [10] * 100)
    with pytest.raises(DataError, match="changed"):
        measure(lambda: [np.arange(next(sizes))], (), held=1000)


def test_a_large_offset_does_not_swamp_the_spread():
    stats = measure(Passes(1.7e9 + np.tile([-0.25, 0.25], 400_000)), ())
    assert (stats.mean, stats.std) == (1.7e9, 0.25)


def test_a_constant_has_its_own_mean_and_no_spread():
    stats = measure(Passes(np.full(1001, 0.1)), ())
    assert (stats.mean, stats.std, stats.q01, stats.q99) == (0.1, 0, 0.1, 0.1)


def test_quantiles_follow_the_linear_rule_and_pool_over_blocks():
    stats = measure(Passes(np.arange(10, 15)), ())
    assert [stats.q01, stats.q99] == pytest.approx([10.04, 13.96])
    stats = measure(lambda: [np.zeros(50), np.empty(0), np.full(50, 100)], ())
    assert (stats.q01, stats.q99) == (0, 100)


@given(st.lists(st.floats(), max_size=4) | st.floats())
def test_json_is_strict_and_exact(values):
    stats = Stats(mean=values, count=3)
    again = stats_from_json(json.loads(json.dumps(stats_to_json(stats), allow_nan=False)))
    assert again == stats == pickle.loads(pickle.dumps(stats))
    assert hash(again) == hash(stats)
    np.testing.assert_array_equal(again.mean, values)


def test_stats_are_values_that_cannot_be_changed():
    mean = np.array([1.0, 2.0])
    stats = Stats(mean=mean, std=[3, 4], count=5)
    mean[0] = 9
    assert (stats["mean"].tolist(), stats.count.tolist(), stats.q01) == ([1, 2], [5, 5], None)
    assert (stats.std.dtype, stats.count.dtype) == (np.float64, np.int64)
    assert stats != Stats(mean=[1, 2], std=[3, 4])
    assert repr(stats) == "Stats(count=[5, 5], mean=[1., 2.], std=[3., 4.])"
    with pytest.raises(ValueError, match="read-only"):
        stats.mean[0] = 0
    with pytest.raises(AttributeError):
        stats.mean = mean
    with pytest.raises(KeyError, match="Did you mean 'mean'"):
        stats["means"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"p01": [1]}, "Did you mean 'q01'"),
        ({"mean": [1, 2], "std": [1]}, "one shape"),
        ({"mean": ["left"]}, "array of numbers"),
        ({"std": [1, -1]}, "negative"),
        ({"count": [1.5]}, "whole numbers"),
    ],
)
def test_statistics_that_make_no_sense_are_refused(given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Stats(**given)
