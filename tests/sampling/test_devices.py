"""Feeding a device. Most tests run twice: on a strict stand-in for CUDA, and on a real GPU if there is one."""

import pickle
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest

import demoreel as dr
from builders import hdf5
from builders.episodes import arm, assert_same_batch, dataset
from demoreel.loading import devices

torch = pytest.importorskip("torch")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

WINDOWS = {
    "image": dr.Window("image", [-1, 0]),
    "goal": dr.Window("image", origin="goal"),
    "state": dr.Window("state"),
    "action": dr.Window("action", range(4)),
    "task": dr.Window("task"),
}
TO_FLOAT = dr.ToFloat("image", mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
# The jitter comes after a transform that the loader leaves out, and must draw the same numbers all the same.
AUGMENTED = [dr.RandomCrop("image", (20, 24)), TO_FLOAT, dr.ColorJitter("goal", brightness=0.3), dr.Normalize("action")]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return arm(tmp_path_factory.mktemp("data"), [11, 12], camera=(32, 40))


@pytest.fixture
def fake(monkeypatch):
    from builders.cuda import FakeCuda

    devices._copy_stream.cache_clear()
    with FakeCuda(monkeypatch) as cuda:
        yield cuda
    devices._copy_stream.cache_clear()
    assert not cuda.is_busy


@pytest.fixture(params=["fake", pytest.param("real", marks=needs_gpu)])
def gpu(request):
    if request.param == "fake":
        return request.getfixturevalue("fake")
    return SimpleNamespace(read=lambda tensor: tensor.cpu().numpy())


def arrays(gpu, batch):
    return {key: value if isinstance(value, list) else gpu.read(value) for key, value in batch.items()}


def assert_as_on_the_cpu(gpu, samples, **options):
    loaders = dr.Loader(samples, 4, device="cuda", **options), dr.Loader(samples, 4, **options)
    for _ in range(2):
        for ours, theirs in zip(*loaders, strict=True):
            assert list(ours) == list(theirs)
            assert all(value.is_contiguous() for value in ours.values() if not isinstance(value, list))
            assert_same_batch(arrays(gpu, ours), theirs)


def halve(batch):
    return {**batch, "image": batch["image"] / 2}


@pytest.mark.parametrize("options", [{"threads": 0}, {"threads": 2}, {"pool": 8}, {"pool": "60kB"}, {"pool": "1GB"}])
@pytest.mark.parametrize("mixed", [False, True])
def test_batches_equal_those_of_the_cpu_bit_for_bit(gpu, data, options, mixed):
    samples = dr.Samples(data, WINDOWS, AUGMENTED)
    assert_as_on_the_cpu(gpu, dr.Mix([samples, samples.on(data[:1])]) if mixed else samples, **options)


CONVERSIONS = {  # the transforms of each member, and whether bytes cross the bus
    "last": ([[TO_FLOAT]], True),
    "with bars": ([[dr.Letterbox("image", (48, 48)), TO_FLOAT]], True),
    "after a function": ([[lambda batch: batch, TO_FLOAT]], True),
    "before a function": ([[TO_FLOAT, halve]], False),
    "before a function of another key": ([[TO_FLOAT, dr.Apply(lambda batch: batch, keys="state")]], True),
    "one of two keys is needed": ([[dr.ToFloat(["image", "goal"]), dr.Rename("goal", "target")]], True),
    "a name is used twice": ([[TO_FLOAT, dr.Rename("image", "first"), dr.Rename("goal", "image"), TO_FLOAT]], False),
    "members agree": ([[TO_FLOAT], [TO_FLOAT]], True),
    "members differ": ([[TO_FLOAT], [dr.ToFloat("image")]], False),
    "a member lacks it": ([[TO_FLOAT], [dr.Drop("image")]], False),
}


def converting(data, case):
    members = [dr.Samples(data, WINDOWS, transforms) for transforms in CONVERSIONS[case][0]]
    return members[0] if len(members) == 1 else dr.Mix(members)


@pytest.mark.parametrize("case", CONVERSIONS)
def test_floats_are_right_wherever_they_are_made(gpu, data, case):
    assert_as_on_the_cpu(gpu, converting(data, case))


@pytest.mark.parametrize("case", CONVERSIONS)
def test_bytes_cross_the_bus_unless_the_cpu_needs_the_floats(fake, data, case):
    next(iter(dr.Loader(converting(data, case), 4, device="cuda")))
    assert {dtype for dtype, shape in fake.sent if len(shape) == 5} == {
        torch.uint8 if CONVERSIONS[case][1] else torch.float32
    }


@pytest.mark.parametrize(("stored", "served"), [("u1", "u1"), ("u2", "i4"), ("u4", "i8")])
def test_every_level_of_grey_and_of_depth_arrives(gpu, tmp_path, stored, served):
    frames = np.linspace(0, np.iinfo(stored).max, 3 * 40 * 40).astype(stored).reshape(3, 40, 40)
    data = dataset(tmp_path, [{"action": np.zeros((3, 2)), "depth": frames}])
    samples = dr.Samples(data, {"x": dr.Window("depth"), "y": dr.Window("depth")}, [dr.ToFloat("y", mean=0.3, std=0.7)])
    (batch,) = dr.Loader(samples, 3, shuffle=False, device="cuda")
    assert_same_batch(arrays(gpu, batch), {"x": frames.astype(served), "y": samples.take(range(3))["y"]})


@pytest.mark.parametrize("threads", [0, 2])
def test_arrays_are_filled_in_pinned_memory(fake, data, threads):
    small = {key: WINDOWS[key] for key in ("state", "action")}
    arranged = [dr.Slice("action", [0, 1], into="xy"), dr.Concat(["state"], "proprio"), dr.Widen("action", 9)]
    sources = [
        dr.Samples(data, WINDOWS, AUGMENTED),
        dr.Samples(data, WINDOWS, [dr.Rename("image", "top"), dr.RandomCrop("top", (8, 8))]),
        dr.Samples(data, small),
        dr.Samples(data, small, arranged),
    ]
    for source in (*sources, dr.Mix(sources[:1] * 2), dr.Mix(sources[2:])):
        assert_as_on_the_cpu(fake, source, threads=threads)
    assert fake.pinned_late == []
    assert fake.pinned_for == {1}
    assert [stream.gpu for stream in fake.streams] == [1]
    assert all(block.is_free for block in fake.blocks)


def test_what_a_function_returns_is_pinned_by_a_copy(fake, data):
    assert_as_on_the_cpu(fake, converting(data, "before a function"))
    assert {(dtype, len(shape)) for dtype, shape in fake.pinned_late} == {(torch.float32, 5)}


def test_a_named_gpu_is_used_in_place_of_the_current_one(fake, data):
    list(dr.Loader(dr.Samples(data, {"state": WINDOWS["state"]}), 4, device="cuda:3"))
    assert fake.pinned_for == {stream.gpu for stream in fake.streams} == {3}


def test_one_batch_is_on_its_way_while_the_caller_has_the_last(fake, data):
    loader = dr.Loader(dr.Samples(data, {"image": WINDOWS["goal"]}, [TO_FLOAT]), 4, device="cuda")
    seen = [(len(fake.sent), fake.is_busy, fake.current is fake.own_stream) for _ in loader]
    assert seen == [
        (2, True, True),
        (3, True, True),
        (4, True, True),
        (5, True, True),
        (6, True, True),
        (6, False, True),
    ]


@pytest.mark.parametrize("pool", [None, 8])
def test_a_state_does_not_count_the_batch_that_is_ahead(gpu, data, pool):
    samples = dr.Samples(data, WINDOWS, AUGMENTED)
    loader, plain, resumed = (dr.Loader(samples, 4, device=device, pool=pool) for device in ("cuda", None, "cuda"))
    loops = iter(loader), iter(plain)
    for _ in islice(zip(*loops, strict=True), 2):
        assert loader.state_dict() == plain.state_dict()
    loops[0].close()
    resumed.load_state_dict(loader.state_dict())
    for ours, theirs in zip(resumed, loops[1], strict=True):
        assert_same_batch(arrays(gpu, ours), theirs)


def test_an_error_comes_in_its_own_batchs_turn(gpu, tmp_path):
    jpegs = [hdf5.jpeg(step) for step in range(8)]
    jpegs[4] = jpegs[4][:200]
    data = dr.open(hdf5.aloha(tmp_path / "episode_0.hdf5", jpegs=jpegs))
    samples, seen = dr.Samples(data, {"x": dr.Window("observations/images/cam_high")}), []
    loader = dr.Loader(samples, 2, shuffle=False, device="cuda")
    with pytest.raises(dr.DataError, match="Sample 4 "):
        seen.extend(gpu.read(batch["x"]) for batch in loader)
    np.testing.assert_array_equal(np.concatenate(seen), samples.take(range(4))["x"])
    assert loader.state_dict()["position"] == 4


def test_a_pickled_loader_converts_once(gpu, data):
    samples = dr.Samples(data, WINDOWS, AUGMENTED)
    loader = pickle.loads(pickle.dumps(dr.Loader(samples, 4, device="cuda")))
    assert_same_batch(arrays(gpu, next(iter(loader))), next(iter(dr.Loader(samples, 4))))
    assert samples[0]["image"].dtype == np.float32


def test_a_batch_that_is_delivered_alone_is_ready(gpu, data):
    batch = dr.Samples(data, WINDOWS).take([0, 1])
    assert_same_batch(arrays(gpu, devices.Device("cuda").deliver(batch)), batch)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_other_devices_get_the_same_tensors(data, device):
    samples = dr.Samples(data, {key: WINDOWS[key] for key in ("image", "goal", "action")}, AUGMENTED)
    for ours, theirs in zip(dr.Loader(samples, 4, device=device), dr.Loader(samples, 4), strict=True):
        expected = {key: torch.from_numpy(values).to(device) for key, values in theirs.items()}
        torch.testing.assert_close(ours, expected, rtol=0, atol=0, check_stride=True)


@needs_gpu
def test_a_stream_that_lags_far_behind_reads_its_own_batches(data):
    samples, stream, kept = dr.Samples(data, WINDOWS, AUGMENTED), torch.cuda.Stream(), []
    with torch.cuda.stream(stream):
        for batch in dr.Loader(samples, 2, device="cuda"):
            torch.cuda._sleep(20_000_000)
            kept.append(batch["image"].clone())
    stream.synchronize()
    expected = np.concatenate([batch["image"] for batch in dr.Loader(samples, 2)])
    np.testing.assert_array_equal(torch.cat(kept).cpu().numpy(), expected)


@needs_gpu
def test_torch_knows_a_slice_of_a_bundle_as_pinned():
    part = torch.from_numpy(devices._Pinned(0)((8, 3), np.dtype(np.float32))[2:4])
    assert part.pin_memory().data_ptr() == part.data_ptr()
