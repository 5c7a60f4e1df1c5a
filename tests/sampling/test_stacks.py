import copy
import pickle

import numpy as np
import pytest

import demoreel as dr
from builders.episodes import counting, dataset
from demoreel.kernels import library
from demoreel.sampling.batches import reader_of
from demoreel.sampling.order import Shuffle, Shuffles
from demoreel.sampling.samples import SampleReader, samples_of

WINDOWS = [
    {},
    {"offsets": [-2, 0]},
    {"offsets": range(5), "stride": 2},
    {"offsets": [-3, 1, 4], "fill": "hold"},
    {"offsets": range(3), "shift": [-1, 0], "latency": 1},
]
UNSTACKED_WINDOWS = [{"fill": "zero"}, {"until": "goal"}, {"dtype": "float16"}, {"rate": 5}]
SCALINGS = [
    lambda key: [],
    lambda key: [dr.Normalize(key)],
    lambda key: [dr.Normalize(key, "quantile", clip=True)],
    lambda key: [dr.Rescale(key, (1, 0), (0, 1), clip=True)],  # makes -0.0 of 1
    lambda key: [dr.Rescale(key, (0, 1), (3, -2), dims=-1), dr.Normalize(key, "min_max", skip=[0])],
]
DTYPES = ["f4", "f4", "f8", "f2", "i2", "i8", "u1", "?"]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def random_mix(path, rng):
    """Most of its datasets are alike, and some differ in one way."""
    shapes = {"action": None, "other": pick(rng, [None, (), (2, 2)])}
    common = {key: (pick(rng, DTYPES), pick(rng, WINDOWS), pick(rng, SCALINGS)) for key in shapes}
    common["action"] = (common["action"][0], pick(rng, WINDOWS[1:]), common["action"][2])
    members = []
    for number in range(9):
        oddity = rng.integers(20)
        names = list(rng.permutation(list("abcdef"))[: rng.integers(1, 6)])
        episodes = [{"steps": np.arange(steps)} for steps in (4, *rng.integers(1, 9, rng.integers(3)))]
        windows, transforms = {}, []
        for key, (dtype, options, scaling) in common.items():
            shape = (len(names),) if shapes[key] is None else shapes[key]
            dtype, scaling = (pick(rng, DTYPES), pick(rng, SCALINGS)) if oddity == 0 else (dtype, scaling)
            for episode in episodes:
                values = rng.integers(0, 9, (len(episode["steps"]), *shape)) / pick(rng, [1, 3])
                episode[key] = values.astype(dtype)
            if key == "action" and oddity == 1:
                options = {"offsets": options["offsets"], "shift": options.get("shift", 0)} | pick(
                    rng, UNSTACKED_WINDOWS
                )
            if key == "action" or oddity not in (2, 3, 4, 5):
                windows[key] = dr.Window(key, **options)
                transforms += scaling(key)
        transforms += {
            6: [dr.Widen("action", 7)],
            7: [dr.Widen("action", 7), dr.Normalize("action")],
            8: [dr.Fill("action")],
        }.get(oddity, [])
        data = dataset(path / f"{number}.hdf5", episodes, {"action": [str(name) for name in names]}, fps=10)
        members.append(dr.Samples(data[::-1] if oddity == 9 else data, windows, transforms))
    return dr.Mix(members, rng.integers(1, 4, len(members)), length=200), members


@pytest.mark.parametrize("seed", range(12))
def test_a_batch_has_the_bits_that_each_dataset_gives(tmp_path, seed):
    rng = np.random.default_rng(seed)
    mix, members = random_mix(tmp_path, rng)
    mix.set_epoch(seed % 3, seed)
    conformed = [samples_of(member) for member in reader_of(mix).members]
    numbers = [{own.locate(index): index for index in range(len(own))} for own in members]
    for size in (4, 12, 150):
        indices = rng.integers(len(mix), size=size)
        batch, places = mix.take(indices), [mix.locate(index) for index in indices]
        for number in sorted({place[0] for place in places}, reverse=True):
            at = [position for position, place in enumerate(places) if place[0] == number]
            own = conformed[number].take([numbers[number][places[position][1:]] for position in at])
            assert own.keys() == batch.keys()
            for key, values in own.items():
                assert batch[key].shape[1:] == values.shape[1:]
                assert batch[key][at].tobytes() == values.astype(batch[key].dtype).tobytes(), key
        assert list(batch) == list(mix.take([0])) == list(mix.take([len(mix) - 1]))
        assert {key: one.dtype for key, one in batch.items()} == {key: one.dtype for key, one in mix.take([0]).items()}


def alike(path, count):
    data = [counting(path / f"{number}.hdf5", [3, 2 + number]) for number in range(count)]
    return [dr.Samples(one, {"action": dr.Window("action", range(3))}, [dr.Normalize("action")]) for one in data]


def test_only_datasets_that_differ_are_read_on_their_own(tmp_path, monkeypatch):
    members = alike(tmp_path, 6)
    members[2] = dr.Samples(counting(tmp_path, [4]), {"action": dr.Window("action", range(3), fill="zero")})
    mix, started, start = dr.Mix(members), [], SampleReader.start
    mix.take(range(len(mix)))
    monkeypatch.setattr(SampleReader, "start", lambda reader, *given: started.append(reader) or start(reader, *given))
    mix.take(range(len(mix)))
    assert started == [reader_of(mix).members[2]]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda mix: pickle.loads(pickle.dumps(mix))])
def test_a_copy_does_not_read_the_memory_of_its_original(tmp_path, duplicate):
    mix = dr.Mix(alike(tmp_path, 3))
    batch = mix.take(range(len(mix)))
    other = duplicate(mix)
    assert "_stacks" in vars(reader_of(mix))
    assert "_stacks" not in vars(reader_of(other))
    np.testing.assert_array_equal(other.take(range(len(mix)))["action"], batch["action"])


def test_shuffles_in_one_table_keep_their_orders():
    counts = [1, 5, 256, 257, 3000]
    shuffles = [Shuffle(count, 7, -number) for number, count in enumerate(counts)]
    together = Shuffles(shuffles)(np.arange(5).repeat(counts), np.concatenate([np.arange(count) for count in counts]))
    alone = [shuffle(np.arange(count)) for shuffle, count in zip(shuffles, counts, strict=True)]
    np.testing.assert_array_equal(together, np.concatenate(alone))


@pytest.mark.parametrize(("row", "is_read"), [(-1, False), (2, True), (3, False)])
def test_no_row_is_taken_from_outside_its_array(row, is_read):
    values, out = np.arange(6.0).reshape(3, 2), np.full(3, 9.0)
    given = [np.array(one, np.int64) for one in ([values.ctypes.data, 3, 2], [1, -1, 0], [0], [row])]
    assert library().take_from_arrays(*(one.ctypes.data for one in given), 1, 1, 3, 8, out.ctypes.data) == is_read
    assert out.tolist() == ([5, 0, 4] if is_read else [9, 9, 9])
