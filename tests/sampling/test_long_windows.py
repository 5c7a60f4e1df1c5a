"""A large batch has its rows copied in C. It must give what small batches give."""

import numpy as np
import pytest

import demoreel as dr
from builders import packs, timesteps
from builders.episodes import assert_same_batch, counting, dataset
from demoreel.dataset.small_columns import take_rows
from demoreel.errors import Problem
from demoreel.kernels import library

LENGTHS = [300, 2, 450, 1, 280]
BATCH = 2000


@pytest.fixture
def copies(monkeypatch):
    seen, copy = [], library().take_rows
    monkeypatch.setattr(library(), "take_rows", lambda *given: seen.append(given) or copy(*given))
    return seen


def three_wide(path):
    """As `counting`, with rows of a size that NumPy has no fast loop for."""
    steps = [100 * number + np.arange(length, dtype=np.float32) for number, length in enumerate(LENGTHS)]
    return dataset(path, [dict.fromkeys(["obs", "action"], own[:, None] * np.float32([1, 2, 3])) for own in steps])


def shuffled(samples):
    return np.random.default_rng(0).permutation(BATCH) % len(samples)


def assert_equals_small_batches(samples):
    order = shuffled(samples)
    small = [samples.take(part) for part in np.split(order, 20)]
    whole = samples.take(order)
    assert_same_batch(whole, {key: np.concatenate([part[key] for part in small]) for key in small[0]})
    assert all(values.flags.c_contiguous and values.flags.writeable for values in whole.values())


def test_the_values_are_the_recorded_ones(tmp_path, copies):
    samples = dr.Samples(three_wide(tmp_path), {"x": dr.Window("obs", range(-2, 6))})
    places = [(episode, step) for episode, length in enumerate(LENGTHS) for step in range(length)]
    order = shuffled(samples)
    wanted = [
        [100 * episode + min(max(step + offset, 0), LENGTHS[episode] - 1) for offset in range(-2, 6)]
        for episode, step in (places[sample] for sample in order)
    ]
    assert samples.take(order)["x"][..., 0].tolist() == wanted
    assert len(copies) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"offsets": range(-7, 1), "fill": "hold"},
        {"offsets": range(3, 11), "fill": "zero"},
        {"offsets": range(8), "latency": 2},
        {"offsets": range(8), "latency": 0.5},
        {"offsets": range(8), "stride": 2},
        {"offsets": range(8), "shift": [0, 1]},
        {"offsets": range(8, 0, -1)},
        {"offsets": [0, 2, 1, 3, 3, 5]},  # its ends are as far apart as those of a run
        {"offsets": range(500)},  # all are padded
    ],
)
def test_every_kind_of_window(tmp_path, copies, options):
    data = three_wide(tmp_path).select([4, 1, 2])
    assert_equals_small_batches(dr.Samples(data, {"x": dr.Window("obs", **options)}))
    assert copies


@pytest.mark.parametrize(("dtype", "shape"), [("?", (5,)), ("u1", (7,)), (">f4", (3,)), ("f2", (9,)), ("i8", (2, 5))])
def test_every_kind_of_number(tmp_path, copies, dtype, shape):
    rng = np.random.default_rng(0)
    episodes = [{"x": rng.integers(3, size=(n, *shape)).astype(dtype), "action": np.ones((n, 1))} for n in LENGTHS]
    assert_equals_small_batches(dr.Samples(dataset(tmp_path, episodes), {"x": dr.Window("x", range(8))}))
    assert len(copies) == 1


@pytest.mark.parametrize("width", [0, 1, 5, 7, 9, 15, 17, 31, 32, 33, 64, 65, 1000])
def test_rows_of_any_size(width):
    values = np.random.default_rng(0).integers(256, size=(1050, width), dtype=np.uint8)
    rows = (np.arange(1000)[:, None] + np.arange(5)).reshape(-1)
    take_rows(values, rows, out := np.zeros((len(rows), width), np.uint8))
    np.testing.assert_array_equal(out, values[rows])


@pytest.mark.parametrize("first", [-1, 1])
def test_a_row_outside_the_values_is_never_read(first):
    with pytest.raises(IndexError):
        take_rows(np.zeros((5000, 3)), first + np.arange(5000), np.zeros((5000, 3)))


def test_text(tmp_path):
    samples = dr.Samples(counting(tmp_path, LENGTHS, task="stack"), {"x": dr.Window("task", range(8))})
    assert samples.take(shuffled(samples))["x"] == [["stack"] * 8] * BATCH


def test_a_row_marked_as_absent_is_padding(tmp_path, copies):
    values = [None if step == 50 else np.full(3, float(step)) for step in range(100)]
    data = dr.open(timesteps.write_values(tmp_path / "record.h5", "x", values))
    samples = dr.Samples(data, {"x": dr.Window("x", range(8), fill="zero")})
    batch = samples.take([48] * BATCH)
    assert batch["x"][-1, :, 0].tolist() == [48, 49, 0, 51, 52, 53, 54, 55]
    assert batch["x_is_pad"][-1].nonzero()[0].tolist() == [2]
    assert len(copies) == 1


def with_a_refused_row(folder):
    return dr.open(timesteps.write_values(folder / "record.h5", "x", [None if n == 50 else n for n in range(100)]))


def packed(folder, **damage):
    column = packs.ArrayColumn(np.arange(100.0), [100], **damage)
    dr.pack(packs.dataset(folder, {"x": column}, [100], missing=[Problem("some rows")]), folder / "pack")
    return packs.open_partial(folder / "pack")


@pytest.mark.parametrize(
    "make",
    [
        with_a_refused_row,
        lambda folder: packed(folder, faults=[50]),
        lambda folder: packed(folder, gaps={0: packs.Gap(50, Problem("it is cut off"))}),
    ],
)
def test_an_unreadable_row_inside_a_window_is_never_served(tmp_path, make):
    samples = dr.Samples(make(tmp_path), {"x": dr.Window("x", range(8))})
    assert samples.take([42] * BATCH)["x"][-1].tolist() == list(range(42, 50))
    with pytest.raises(dr.DataError, match=r"Sample 47 \(episode .*, step 47\) cannot read 'x' at step 50"):
        samples.take([42] * BATCH + [47])
