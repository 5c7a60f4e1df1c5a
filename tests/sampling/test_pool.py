"""The pool gives the plain loader's samples in another order, and decodes each frame about once."""

import json
import pickle
import random
import threading
import warnings
from collections import Counter
from itertools import islice
from pathlib import Path

import h5py
import numpy as np
import pytest

import demoreel as dr
from builders.every_format import BUILDERS
from builders.lerobot import CAMERA, Built
from builders.scenes import write_task
from builders.video import moving_frames, write_video
from demoreel.compat import WholeArmDataset
from demoreel.media import video_decoder
from demoreel.sampling.order import Departures

pytestmark = pytest.mark.filterwarnings("ignore:This loader decodes")
WRIST, SIZE, GOP = "observation.images.wrist", (32, 48), 25
FRAME_BYTES = 32 * 48 * 3 // 2 + 512
WHERE = {"episode": dr.Window("@episode"), "step": dr.Window("@step")}
FIXTURE = Path(__file__).parents[1] / "fixtures/loader_state_v3.json"


def record(root, files, gop=GOP):
    """Each file is one encoding, so an episode that is not the first of its file begins between key frames."""
    built = Built(root, files, gop=gop)
    for key in (CAMERA, WRIST):
        built.set_feature(key, dtype="video", shape=[*SIZE, 3])
    for file, lengths in enumerate(files):
        frames = moving_frames(sum(lengths), SIZE) // 2 + np.uint8(7 * file)
        write_video(built.video(file), frames, gop=gop)
        write_video(Path(str(built.video(file)).replace(CAMERA, WRIST)), frames[:, ::-1], gop=gop)
    for number, (file, start, stop) in enumerate(
        (file, sum(lengths[:at]), sum(lengths[: at + 1]))
        for file, lengths in enumerate(files)
        for at in range(len(lengths))
    ):
        clip = {"chunk_index": 0, "file_index": file, "from_timestamp": start / 30, "to_timestamp": stop / 30}
        built.set_episode(number, {f"videos/{WRIST}/{key}": value for key, value in clip.items()})
    return built


@pytest.fixture(scope="module")
def regular(tmp_path_factory):
    return dr.open(record(tmp_path_factory.mktemp("regular") / "data", [[60]] * 10).root)


@pytest.fixture(scope="module")
def irregular(tmp_path_factory):
    return dr.open(record(tmp_path_factory.mktemp("irregular") / "data", [[33, 41, 58, 29, 1, 38], [70, 47, 83]]).root)


def steps_only(path, lengths):
    with h5py.File(path, "w") as file:
        for number, length in enumerate(lengths):
            file[f"data/demo_{number}/actions"] = 1000.0 * number + np.arange(length, dtype=np.float32)[:, None]
    return dr.Samples(dr.open(path), {"id": dr.Window("actions")})


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return steps_only(tmp_path_factory.mktemp("small") / "small.hdf5", [37, 5, 90, 64, 1, 71, 43])


@pytest.fixture
def decoded(monkeypatch):
    """A list that grows by one for each picture that any decoder makes."""
    pictures, real = [], video_decoder._Decoder._pictures

    def counting(self, *arguments):
        for picture in real(self, *arguments):
            pictures.append(None)
            yield picture

    monkeypatch.setattr(video_decoder._Decoder, "_pictures", counting)
    return pictures


def contents(batches):
    """Count the samples by all their values."""
    return Counter(
        tuple((name, np.asarray(values[at]).tobytes()) for name, values in batch.items())
        for batch in batches
        for at in range(len(next(iter(batch.values()))))
    )


def ids(batches):
    return [int(value) for batch in batches for value in batch["id"].reshape(-1)]


def random_samples(data, draw, size=None):
    offsets = draw.choice([0, [-1, 0], [-12, -6, 0], range(0, 9, 4)]) if size is None else [-1, 0]
    fill = draw.choice(["edge", "zero"]) if offsets != 0 else "edge"
    windows = WHERE | {"top": dr.Window(CAMERA, offsets, size=draw.choice([None, (24, 24)]), fill=fill)}
    windows |= {"action": dr.Window("action", range(4)), "wrist": dr.Window(WRIST)}
    if size is not None or draw.random() < 0.4:
        windows["goal"] = dr.Window(draw.choice([CAMERA, WRIST]), origin="goal")
    transforms = [dr.RandomCrop(["top", "wrist"], (12, 12)), dr.ColorJitter("top", brightness=0.3, contrast=0.3)]
    transforms = [*transforms, dr.ToFloat("top")][: size or draw.randrange(4)]
    anchors = draw.choice([None, None, dr.Anchors(skip_first=3, skip_last=2), dr.Anchors(one_per_episode=True)])
    return dr.Samples(data, windows, transforms, goal=dr.Goal("uniform"), anchors=anchors)


@pytest.mark.parametrize("seed", range(14))
def test_an_epoch_has_the_plain_loaders_samples(regular, irregular, seed):
    draw = random.Random(seed)
    if seed % 4 == 3:
        datasets = [random_samples(data, draw, size=3) for data in (regular[:3], irregular[2:6])]
        samples = dr.Mix(datasets, weights=[draw.random() + 0.2, 1], length=draw.choice([90, 500]))
    else:
        views = [regular[:4], irregular[:5], irregular.select([6, 2, 6]), dr.merge([regular[:2], irregular[:3]])]
        samples = random_samples(draw.choice([*views, irregular[5:7].edit(trim=(2, 3))]), draw)
    options = {"pool": draw.choice([1, 40, 150, "300kB", "1GB"]), "shuffle_block": draw.choice([1, 1, 7])}
    pooled = dr.Loader(samples, draw.choice([5, 32]), seed=seed, threads=draw.choice([0, 1, 3]), **options)
    plain = dr.Loader(samples, 64, seed=seed)
    for _ in range(2):
        assert contents(pooled) == contents(plain)


@pytest.mark.parametrize("name", BUILDERS)
def test_every_format_and_field_gives_the_plain_loaders_samples(tmp_path, name):
    data = dr.open(BUILDERS[name](tmp_path / "data"))
    samples = dr.Samples(data, WHERE | {f"window {key}": dr.Window(key, [-1, 0]) for key in data.fields})
    for pool in (4, "1GB"):
        assert contents(dr.Loader(samples, 3, pool=pool)) == contents(dr.Loader(samples))


@pytest.mark.parametrize("pool", [30, "1GB"])
def test_timed_and_cast_windows_and_functions_give_the_plain_loaders_samples(regular, pool):
    def halve(batch):
        return batch | {"timed": batch["timed"] // 2}

    windows = {"timed": dr.Window(CAMERA, seconds=[-0.2, 0]), "late": dr.Window(WRIST, latency=2, dtype="float32")}
    transforms = [dr.RandomCrop("timed", (8, 8)), halve, dr.RandomCrop("late", (8, 8))]
    samples = dr.Samples(regular[:2], WHERE | windows, transforms)
    assert contents(dr.Loader(samples, 16, pool=pool)) == contents(dr.Loader(samples))


@pytest.mark.parametrize("preload", [False, True])
def test_a_whole_arm_dataset_gives_the_plain_loaders_samples(tmp_path, preload):
    write_task(tmp_path, {1: 6, 2: 7, 3: 5})
    dataset = WholeArmDataset(tmp_path, "gather_balls", obs_image_size=(6, 8), preload=preload)
    assert contents(dr.Loader(dataset, 3, pool=4)) == contents(dr.Loader(dataset))


def test_the_order_follows_from_neither_threads_nor_batch_size(regular):
    samples = dr.Samples(regular[:5], WHERE | {"top": dr.Window(CAMERA)})

    def order(batch_size, **options):
        batches = dr.Loader(samples, batch_size, pool="300kB", **options)
        return [place for batch in batches for place in zip(batch["episode"], batch["step"], strict=True)]

    assert order(8, threads=0) == order(50, threads=3) != order(8, seed=1)


@pytest.mark.parametrize(("offsets", "most"), [(0, 1.1), ([-1, 0], 1.25)])
@pytest.mark.parametrize("name", ["regular", "irregular"])
@pytest.mark.parametrize("crop", [[], [dr.RandomCrop("top", (8, 8))]])
def test_each_frame_is_decoded_about_once(request, decoded, name, offsets, most, crop):
    samples = dr.Samples(request.getfixturevalue(name), {"top": dr.Window(CAMERA, offsets)}, crop)
    for _ in dr.Loader(samples, 16, pool=120):
        pass
    assert len(samples) <= len(decoded) <= most * len(samples)


def test_a_mix_decodes_each_frame_about_once(regular, irregular, decoded):
    mix = dr.Mix([dr.Samples(data, {"top": dr.Window(CAMERA)}) for data in (regular, irregular)])
    for _ in dr.Loader(mix, 16, pool=200):
        pass
    assert len(decoded) <= 1.1 * len(mix)


def test_a_rank_decodes_only_its_own_runs_and_a_resumed_loader_nothing_that_is_long_served(regular, decoded):
    samples = dr.Samples(regular, {"top": dr.Window(CAMERA)})
    assert sum(len(batch["top"]) for batch in dr.Loader(samples, 16, pool=100, rank=1, world_size=3)) == 200
    assert len(decoded) <= 200 + 2 * GOP
    loader = dr.Loader(samples, 10, pool=100, threads=0)
    for _ in zip(range(55), loader, strict=False):
        pass
    decoded.clear()
    resumed = dr.Loader(samples, 10, pool=100)
    resumed.load_state_dict(loader.state_dict())
    assert len(list(resumed)) == 5
    assert len(decoded) <= 2 * 100 + GOP


@pytest.mark.parametrize("pool", [180, "600kB"])
def test_if_everything_fits_the_shuffle_is_global_and_nothing_is_decoded_twice(regular, decoded, pool):
    windows = WHERE | {"top": dr.Window(CAMERA, [-1, 0]), "goal": dr.Window(CAMERA, origin="goal")}
    samples = dr.Samples(regular[:3], windows, [dr.RandomCrop("top", (8, 8))], goal=dr.Goal("uniform"))
    loader = dr.Loader(samples, 32, pool=pool)
    epochs = [list(loader) for _ in range(2)]
    assert len(decoded) == 180 + 1  # one frame is decoded to learn its size
    plain = dr.Loader(samples, 32)
    for epoch in epochs:
        assert [contents([batch]) for batch in epoch] == [contents([batch]) for batch in plain]


@pytest.mark.parametrize("offsets", [0, range(-7, 1)])
def test_the_size_bounds_what_is_held(regular, offsets):
    loader = dr.Loader(dr.Samples(regular, {"top": dr.Window(CAMERA, offsets)}), 4, pool=f"{240 * FRAME_BYTES}B")
    held = [loader._pool.memory.used for _ in loader]
    assert 160 * FRAME_BYTES < max(held) <= 240 * FRAME_BYTES
    assert loader._pool.memory.used == 0


def test_the_size_bounds_a_merge_whose_later_frames_take_more_room(regular, tmp_path):
    merged = dr.merge([regular[:4], dr.open(dr.pack(regular[4:], tmp_path / "pack"))])
    for size in (300 * FRAME_BYTES, 620 * FRAME_BYTES):  # the second would hold all, if all were video
        loader = dr.Loader(dr.Samples(merged, {"top": dr.Window(CAMERA)}), 4, pool=f"{size}B")
        assert max(loader._pool.memory.used for _ in loader) <= size


def test_a_resumed_loaders_first_batch_waits_only_for_its_own_runs(regular, decoded):
    samples = dr.Samples(regular, {"top": dr.Window(CAMERA)})
    loader, resumed = (dr.Loader(samples, 2, pool=200, shuffle_block=GOP, threads=0) for _ in range(2))
    for _ in islice(loader, 150):
        pass
    resumed.load_state_dict(loader.state_dict())
    decoded.clear()
    next(iter(resumed))
    assert len(decoded) <= 2 * GOP + 1


def test_a_loop_that_is_left_ends_its_threads_and_one_that_is_kept_gives_up_its_room(regular, decoded):
    samples, before = dr.Samples(regular, WHERE | {"top": dr.Window(CAMERA)}), threading.active_count()
    loader = dr.Loader(samples, 8, pool=150, threads=2)
    next(iter(loader))
    assert (threading.active_count(), loader._pool.memory.used) == (before, 0)
    first = next(kept := iter(loader))
    assert sum(contents(loader).values()) == 600
    assert contents([first, *kept]) == contents(pickle.loads(pickle.dumps(loader)))


@pytest.mark.filterwarnings("ignore::demoreel.DataWarning")
def test_a_bad_frame_raises_in_its_samples_turn(tmp_path):
    built = record(tmp_path / "data", [[40]] * 6)
    windows = WHERE | {"top": dr.Window(CAMERA)}
    write_video(built.video(2), moving_frames(39, SIZE), gop=GOP)
    samples = dr.Samples(dr.open(built.root), windows)
    served = []
    with pytest.raises(dr.DataError, match=r"step 39\) cannot read") as pooled:
        served.extend(dr.Loader(samples, 1, pool=100))
    with pytest.raises(dr.DataError) as plain:
        samples[119]
    assert str(pooled.value) == str(plain.value)
    assert served
    assert contents(served) <= contents([samples.take([*range(119), *range(120, 240)])])


def test_a_large_field_of_numbers_is_interpolated_from_the_pool(tmp_path):
    with h5py.File(tmp_path / "points.hdf5", "w") as file:
        file["data/demo_0/points"] = np.random.default_rng(0).random((90, 600), np.float32)
        file["data/demo_0/actions"] = np.zeros((90, 2), np.float32)
    samples = dr.Samples(dr.open(tmp_path / "points.hdf5"), {"points": dr.Window("points", [-2, 0], latency=0.25)})
    assert contents(dr.Loader(samples, 8, pool="100kB")) == contents(dr.Loader(samples))


def test_frames_in_compressed_chunks_are_pooled(tmp_path):
    with h5py.File(tmp_path / "chunks.hdf5", "w") as file:
        for number in range(5):
            frames = moving_frames(100, SIZE) + np.uint8(number)
            file.create_dataset(f"data/demo_{number}/obs/image", data=frames, chunks=(50, *SIZE, 3), compression="gzip")
            file[f"data/demo_{number}/actions"] = np.zeros((100, 2), np.float32)
    samples = dr.Samples(dr.open(tmp_path / "chunks.hdf5"), WHERE | {"image": dr.Window("obs/image", [-1, 0])})
    loader = dr.Loader(samples, 32, pool=200)
    next(iter(loader))
    assert loader.state_dict()["plan"]["rules"] == [{"length": 50, "phase": 1, "key_frames": ""}]
    assert contents(loader) == contents(dr.Loader(samples, 32))


@pytest.mark.parametrize("seed", range(40))
def test_no_sample_is_repeated_or_lost_through_several_resumes(small, seed):
    draw = random.Random(seed)
    samples = dr.Mix([small, small], weights=[1, 2], length=400) if seed % 4 == 0 else small
    options = {"pool": draw.choice([1, 10, 60, 200, 1000]), "seed": seed}
    state, served = None, []
    for turn in range(5):
        ranks, size = (1, 9) if turn == 4 else (draw.randrange(1, 5), draw.randrange(1, 9))
        loaders = [dr.Loader(samples, size, rank=rank, world_size=ranks, **options) for rank in range(ranks)]
        count, rests = 1000 if turn == 4 else draw.randrange(1, 3), []
        for loader in loaders:
            if state:
                loader.load_state_dict(state)
            served += ids(islice(batches := iter(loader), count))
            own = json.loads(json.dumps(loader.state_dict()))
            rests.append((own, [ids([batch]) for batch in batches]))
        state = rests[0][0]
        assert all(own == state and len(rest) == len(rests[0][1]) for own, rest in rests)
        loaders[-1].load_state_dict(state)
        assert turn == 4 or [ids([batch]) for batch in loaders[-1]] == rests[-1][1]
    assert sorted(served) == sorted(ids(dr.Loader(samples, seed=seed)))


@pytest.mark.parametrize("is_mix", [False, True])
def test_with_own_shards_a_rank_has_the_plain_loaders_samples_and_resumes(small, is_mix):
    samples = dr.Mix([small, small], length=300) if is_mix else small
    options = {"rank": 1, "world_size": 2, "own_shards": "rank"}
    loader, resumed = (dr.Loader(samples, 8, pool=40, **options) for _ in range(2))
    first = next(batches := iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert ids(resumed) == (rest := ids(batches))
    plain = ids(dr.Loader(samples, 8, **options))
    assert len(plain) == 8 + len(rest)
    assert (Counter(ids([first]) + rest) - Counter(plain)).total() <= 1  # an odd sample sits the epoch out


def test_every_batch_is_well_mixed(tmp_path):
    samples = steps_only(tmp_path / "many.hdf5", [100] * 150)
    for block, least in ((1, 30), (100, 24)):
        loader = dr.Loader(samples, 64, pool=4096, shuffle_block=block, drop_last=True)
        assert min(len(np.unique(batch["id"] // 1000)) for batch in loader) > least


@pytest.mark.parametrize("first", [100, 2000])
def test_a_pool_stays_near_its_size_and_serves_while_it_grows(first):
    order = np.concatenate(list(Departures(2000, first, 0, 0, 30_000, "").from_place(0)))
    held = np.maximum.accumulate(order) - np.arange(len(order))
    assert np.array_equal(np.sort(order), np.arange(30_000))
    assert 1900 < held.max() < 2150
    assert order[:64].max() < first + 250


def test_a_state_saved_by_version_3_resumes(small):
    for name, saved in json.loads(FIXTURE.read_text()).items():
        samples = dr.Mix([small, small], weights=[1, 2], length=200) if name == "mix" else small
        loader = dr.Loader(samples, 7, pool=60, seed=5, rank=1, world_size=2)
        loader.load_state_dict(saved["state"])
        assert ids(loader) == saved["rest_of_epoch"]


def test_a_state_resumes_on_a_pack_unless_its_runs_follow_key_frames(regular, irregular, tmp_path):
    def resumed(data):
        windows = WHERE | {"top": dr.Window(CAMERA), "action": dr.Window("action")}
        next(batches := iter(loader := dr.Loader(dr.Samples(data, windows), 16, pool="400kB")))
        packed = dr.Loader(dr.Samples(dr.open(dr.pack(data, tmp_path / str(len(data)))), windows), 16, pool="400kB")
        packed.load_state_dict(loader.state_dict())
        return [contents([batch]) for batch in packed] == [contents([batch]) for batch in batches]

    assert resumed(regular)
    with pytest.raises(ValueError, match="key frames which this data does not have"):
        resumed(irregular)


def test_mistakes_are_refused(small, regular):
    next(iter(loader := dr.Loader(small, 8, pool=50)))
    state = loader.state_dict()
    for other, saved, message in [
        (dr.Loader(small), state, "saved with a pool"),
        (loader, dr.Loader(small).state_dict(), "saved without a pool"),
        (dr.Loader(small, pool=51), state, "pool=50"),
        (loader, state | {"turns": [[3, 0]]}, "altered"),
        (loader, state | {"plan": None}, "altered"),
        (loader, state | {"plan": state["plan"] | {"rules": []}}, "altered"),
    ]:
        with pytest.raises(ValueError, match=message):
            other.load_state_dict(saved)
    for options in ({"pool": "big"}, {"pool": "4096"}, {"pool": 0}, {"pool": True}, {"pool": 9, "shuffle": False}):
        with pytest.raises(ValueError, match="pool"):
            dr.Loader(small, **options)
    with pytest.raises(ValueError, match="no room"):
        next(iter(dr.Loader(dr.Samples(regular, {"top": dr.Window(CAMERA)}), pool="1kB")))


def test_a_plain_loader_that_decodes_many_frames_for_each_says_so_once(regular, tmp_path):
    def warned(data, **options):
        loader = dr.Loader(dr.Samples(data, {"top": dr.Window(CAMERA)}), 4, **options)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            next(iter(loader)), next(iter(loader))
        return [(str(one.message)[:36], one.filename) for one in caught]

    assert warned(regular) == [("This loader decodes about 12 frames ", __file__)]
    assert not warned(regular, pool=100) + warned(regular, shuffle=False)
    assert not warned(dr.open(record(tmp_path / "data", [[40]], gop=2).root))
