"""The vectorized planner against naive loops."""

import pickle

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from demoreel.dataset.column import starts_of
from demoreel.sampling.clocks import FixedRate, Timestamps
from demoreel.sampling.plan import AnchorIndex, Planner, StepClock

LENGTHS = st.lists(st.integers(1, 9), min_size=1, max_size=4)
OFFSETS = st.lists(st.integers(-12, 12), min_size=1, max_size=6)
# The milliseconds between an episode's steps: uneven, and sometimes none.
GAPS = st.lists(st.lists(st.sampled_from([0, 20, 49, 50, 51, 100, 333]), max_size=9), min_size=1, max_size=3)


def naive(wanted, last, hold):
    real = [step for step in wanted if 0 <= step <= last]
    steps = []
    for step in wanted:
        if hold and real:
            steps.append(min(real, key=lambda other: abs(other - step)))
        else:
            steps.append(min(max(step, 0), last))
    return steps, [step not in real for step in wanted]


def every_step(lengths):
    return AnchorIndex.of(np.arange(len(lengths)), 0, np.array(lengths)).locate(np.arange(sum(lengths)))


def assert_planned(plan, lengths, wanted_of, hold=False, limits=None):
    starts = starts_of(lengths)
    for sample, (episode, step) in enumerate(zip(*every_step(lengths), strict=True)):
        last = lengths[episode] - 1 if limits is None else limits[sample]
        steps, is_pad = naive(wanted_of(episode, step), last, hold)
        assert (plan.rows[sample] - starts[episode]).tolist() == steps
        assert plan.is_pad[sample].tolist() == is_pad


def milliseconds(gaps):
    return [1_690_000_000_000 + np.cumsum([0, *own]) for own in gaps]


@given(LENGTHS, OFFSETS, st.booleans(), st.booleans(), st.integers(0, 99))
def test_steps(lengths, offsets, hold, limited, seed):
    episodes, steps = every_step(lengths)
    limits = np.random.default_rng(seed).integers(np.array(lengths)[episodes]) if limited else None
    plan = Planner(starts_of(lengths), StepClock(np.array(offsets)), hold).plan(episodes, steps, limits)
    assert_planned(plan, lengths, lambda _, step: [step + offset for offset in offsets], hold, limits)


@given(LENGTHS, OFFSETS, OFFSETS)
def test_shifts_never_move_an_origin_before_the_start(lengths, offsets, shifts):
    plan = Planner(starts_of(lengths), StepClock(np.array(offsets)), shifts=np.array(shifts)).plan(*every_step(lengths))
    assert_planned(plan, lengths, lambda _, step: [max(step + s, 0) + offset for s in shifts for offset in offsets])


@given(GAPS, OFFSETS, st.sampled_from([2, 5, 10, 20, 25, 50]), st.booleans())
def test_hops(gaps, offsets, rate, hold):
    times = milliseconds(gaps)

    def landing(own, step, hops):
        way = np.sign(hops)
        for _ in range(abs(hops)):
            here = own[step]
            while 0 <= step < len(own) and (own[step] - here) * way < 1000 // rate:
                step += way
            if not 0 <= step < len(own):
                break
        return step

    lengths, clock = list(map(len, times)), Timestamps.of([t / 1000 for t in times]).hops(rate, np.array(offsets))
    plan = Planner(starts_of(lengths), clock, hold).plan(*every_step(lengths))
    assert_planned(plan, lengths, lambda e, step: [landing(times[e], step, hops) for hops in offsets], hold)


@given(GAPS, st.lists(st.integers(-400, 400), min_size=1, max_size=5))
def test_nearest(gaps, offsets):
    times, half = milliseconds(gaps), 20.25

    def nearest(own, target):
        if not own[0] - half < target < own[-1] + half:
            return own[0] if target < own[0] else own[-1], True
        best = min(own, key=lambda time: abs(time - target))
        return best, abs(best - target) > 15

    lengths = list(map(len, times))
    clock = Timestamps.of([t / 1000 for t in times], 2 * half / 1000).nearest(np.array(offsets) / 1000, 0.015)
    plan = Planner(starts_of(lengths), clock).plan(*every_step(lengths))
    for sample, (episode, step) in enumerate(zip(*every_step(lengths), strict=True)):
        found = zip(np.concatenate(times)[plan.rows[sample]], plan.is_pad[sample], strict=True)
        assert list(found) == [nearest(times[episode], times[episode][step] + offset) for offset in offsets]


@given(LENGTHS, OFFSETS, st.sampled_from([10, 20, 30, 50]), st.sampled_from([3, 5, 10, 15, 60]))
def test_a_fixed_rate_equals_even_timestamps(lengths, offsets, fps, rate):
    recorded, fixed = Timestamps.of([np.arange(n) / fps for n in lengths], 1 / fps), FixedRate(1 / fps)
    for make in (lambda t: t.hops(rate, np.array(offsets)), lambda t: t.nearest(np.array(offsets) / 40, None)):
        plans = [Planner(starts_of(lengths), make(timing)).plan(*every_step(lengths)) for timing in (recorded, fixed)]
        np.testing.assert_array_equal(*plans)
    episodes = np.arange(len(lengths))
    counts = [timing.steps_before_end(1 / rate, episodes, np.array(lengths)) for timing in (recorded, fixed)]
    np.testing.assert_array_equal(*counts)


def test_float32_rounding_does_not_lengthen_a_hop():
    times = (np.arange(62_000) / 30).astype(np.float32).astype(np.float64)
    steps = np.arange(61_000)
    wanted, _ = Timestamps.of([times]).hops(10, np.array([1, 2])).wanted(np.zeros_like(steps), steps)
    np.testing.assert_array_equal(wanted, steps[:, None] + [3, 6])


@given(st.lists(st.sampled_from([0, 0, 1, 2, 3, 40, 150, 1000]), min_size=1, max_size=30).filter(any))
def test_many_samples_are_located_among_stretches_of_any_lengths(counts):
    places = [(episode, 3 + step) for episode, count in enumerate(counts) for step in range(count)]
    stretches = AnchorIndex.of(np.arange(len(counts)), 3, np.array(counts))
    pickled = pickle.dumps(stretches)
    samples = np.random.default_rng(0).permutation(len(places) + 500) % len(places)
    assert list(zip(*stretches.locate(samples), strict=True)) == [places[sample] for sample in samples]
    assert pickle.dumps(stretches) == pickled
