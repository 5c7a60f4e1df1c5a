import colorsys
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import demoreel as dr
from builders import toy_format
from demoreel.dataset.field import Field
from demoreel.media.resize import resize_bilinear
from demoreel.transforms.augment import ColorJitter, Letterbox, RandomCrop, RandomFlip
from demoreel.transforms.draws import Draws
from demoreel.transforms.pipeline import Pipeline
from demoreel.transforms.schema import Spec

installed = toy_format.installed
HEIGHT, WIDTH = 40, 60
KINDS = {"rgb": "image", "depth": "depth", "labels": "segmentation", "state": "numeric"}
DEPLOYED = None
EVERY = [
    RandomCrop(["rgb", "depth"], (20, 24), scale=(0.3, 0.9), ratio=(0.75, 1.5)),
    RandomFlip(["rgb", "depth"]),
    ColorJitter(["rgb", "depth"], brightness=0.3, contrast=(0.5, 2), saturation=0.5, hue=0.1),
    Letterbox(["rgb", "depth"], (30, 30), fill=(1, 2, 3)),
]


def windows(samples=1, history=2):
    """The same frame throughout. Each pixel's depth is its own number, so a result shows where it came from."""
    rgb = np.random.default_rng(0).integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8)
    depth = np.arange(HEIGHT * WIDTH, dtype=np.uint16).reshape(HEIGHT, WIDTH)
    frames = {"rgb": rgb, "depth": depth, "labels": (depth % 2 * 10).astype(np.uint8)[..., None]}
    return {key: np.broadcast_to(frame, (samples, history, *frame.shape)) for key, frame in frames.items()}


def run(transform, batch, seed=0, first=0):
    layout = {key: Spec(Field(v.shape[2:], v.dtype, KINDS[key]), v.shape[1:2]) for key, v in batch.items()}
    samples = first + np.arange(len(next(iter(batch.values()))))
    draws = None if seed is DEPLOYED else Draws(seed, 0, samples)
    pipeline = Pipeline(layout).then(transform)
    changed = pipeline.forward(dict(batch), draws, done_early=False)
    assert all(changed[key].shape[1:] == spec.shape for key, spec in pipeline.schema.items())
    assert all(changed[key].dtype == batch[key].dtype for key in batch)
    return changed


def box_of(depth):
    """Top, left, height and width of a crop that was not made smaller."""
    (top, left), (bottom, right) = divmod(int(depth[0, 0]), WIDTH), divmod(int(depth[-1, -1]), WIDTH)
    return top, left, bottom - top + 1, right - left + 1


@pytest.mark.parametrize("transform", EVERY[:3])
def test_a_change_follows_from_the_draws_and_holds_through_the_history(transform):
    batch = run(transform, windows(12, 3))["rgb"]
    assert (batch == batch[:, :1]).all()
    assert not (batch == batch[:1]).all()
    np.testing.assert_array_equal(run(transform, windows(4, 3), first=8)["rgb"], batch[8:])
    assert not np.array_equal(run(transform, windows(12, 3), seed=1)["rgb"], batch)


@pytest.mark.parametrize("transform", EVERY)
def test_options_survive_json(transform):
    assert type(transform)._from_json(json.loads(json.dumps(transform._to_json()))) == transform


def test_a_crop_takes_one_box_from_every_key_and_blends_only_colour():
    batch = windows(20)
    cropped = run(RandomCrop(["rgb", "depth", "labels"], (50, 70), scale=(0.2, 0.9), ratio=(0.5, 2)), batch)
    for rgb, depth, labels in zip(*(cropped[key][:, 0] for key in batch), strict=True):
        top, left, height, width = box_of(depth)
        box = batch["rgb"][0, 0, top : top + height, left : left + width]
        np.testing.assert_array_equal(rgb, resize_bilinear(box.copy(), (50, 70)))
        np.testing.assert_array_equal(labels[..., 0], depth % 2 * 10)


def test_crops_cover_their_ranges_and_every_position():
    cropped = run(RandomCrop("depth", scale=(0.25, 0.5), ratio=(0.5, 2)), windows(600, 1))["depth"]
    top, left, height, width = np.array([box_of(depth) for depth in cropped[:, 0]]).T
    scale, ratio = height * width / (HEIGHT * WIDTH), width / height / (WIDTH / HEIGHT)
    assert [scale.min(), scale.mean(), scale.max()] == pytest.approx([0.25, 0.375, 0.5], abs=0.015)
    assert [ratio.min(), np.median(ratio), ratio.max()] == pytest.approx([0.5, 1, 2], rel=0.08)
    assert (top.min(), left.min(), (top + height).max(), (left + width).max()) == (0, 0, HEIGHT, WIDTH)


@pytest.mark.parametrize(
    ("options", "box"),
    [
        ({"scale": (0.1, 0.4), "ratio": (0.5, 2)}, (10, 15, 20, 30)),
        ({"scale": 1}, (0, 0, 40, 60)),
        ({"scale": 0.5, "ratio": 100}, (10, 0, 20, 60)),
        ({"scale": 1e-9}, (20, 30, 1, 1)),
    ],
)
def test_deployment_crops_the_centre_at_the_middle_scale(options, box):
    assert box_of(run(RandomCrop("depth", **options), windows(), DEPLOYED)["depth"][0, 0]) == box


@pytest.mark.parametrize("transform", EVERY[1:3])
def test_deployment_neither_flips_nor_jitters(transform):
    np.testing.assert_equal(run(transform, windows(4), DEPLOYED), windows(4))


@pytest.mark.parametrize(("direction", "axis"), [("horizontal", 2), ("vertical", 1)])
def test_a_flip_mirrors_all_its_keys_or_none(direction, axis):
    batch = windows(200, 1)
    flipped = run(RandomFlip(list(batch), direction, probability=0.25), batch)
    chosen = flipped["depth"][:, 0, 0, 0] != 0
    assert 30 < chosen.sum() < 70
    for key, frames in batch.items():
        np.testing.assert_array_equal(
            flipped[key], [np.flip(frames[0], axis) if flip else frames[0] for flip in chosen]
        )


def jittered_plainly(frame, brightness, contrast, saturation, hue):
    weights = [0.299, 0.587, 0.114]
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in frame.reshape(-1, 3) / 255]
    frame = np.reshape([colorsys.hsv_to_rgb((h + hue) % 1, s, v) for h, s, v in hsv], frame.shape)
    frame = (frame * brightness).clip(0, 1)
    frame = (frame * contrast + (1 - contrast) * (frame @ weights).mean()).clip(0, 1)
    return (frame * saturation + (1 - saturation) * (frame @ weights)[..., None]).clip(0, 1) * 255


FACTOR = st.sampled_from([0, 1]) | st.floats(0, 3)


@given(brightness=FACTOR, contrast=FACTOR, saturation=FACTOR, hue=st.floats(-0.5, 0.5).filter(bool))
def test_jitter_equals_the_plain_formulas(brightness, contrast, saturation, hue):
    frames = np.random.default_rng(0).integers(0, 256, (1, 2, 12, 12, 3), np.uint8)
    frames[0, 1] = frames[0, 1] // 86 * 100  # greys, and ties between channels
    by = {"brightness": brightness, "contrast": contrast, "saturation": saturation, "hue": hue}
    jitter = ColorJitter("rgb", white=255, **{name: (value, value) for name, value in by.items()})
    expected = [jittered_plainly(frame, **by) for frame in frames[0]]
    np.testing.assert_allclose(run(jitter, {"rgb": frames.astype(np.float32)})["rgb"][0], expected, rtol=0, atol=0.01)
    # Whole numbers are rounded after the hue, which the factors magnify, and again at the end.
    rounding = 0.51 + 0.5 * brightness * max(1, 2 * contrast - 1) * max(1, 2 * saturation - 1)
    np.testing.assert_allclose(run(jitter, {"rgb": frames})["rgb"][0], expected, rtol=0, atol=rounding)


@pytest.mark.parametrize("factors", [(1.1, 0.9, 1.1), (0.7, 1.4, 0.6), (3, 3, 3), (0.01, 100, 1), (100, 0, 0)])
def test_without_a_hue_bytes_are_rounded_once(factors):
    frames = np.random.default_rng(0).integers(0, 256, (1, 2, 24, 24, 3), np.uint8)
    frames[0, :, 0, :2] = [[0], [255]]
    by = dict(zip(["brightness", "contrast", "saturation"], factors, strict=True))
    jitter = ColorJitter("rgb", **{name: (value, value) for name, value in by.items()})
    expected = [jittered_plainly(frame, hue=0, **by) for frame in frames[0]]
    np.testing.assert_allclose(run(jitter, {"rgb": frames})["rgb"][0], expected, rtol=0, atol=0.51)


def test_the_mean_of_a_large_frame_does_not_drift():
    frames = np.full((1, 1, 1080, 1920, 3), 253.3, np.float32)
    flat = run(ColorJitter("rgb", contrast=(0, 0), white=255), {"rgb": frames})["rgb"]
    assert [flat.min(), flat.max()] == pytest.approx([253.3, 253.3], abs=0.01)


def test_one_number_is_a_spread_about_no_change():
    frames = np.full((400, 1, 1, 1, 3), 100, np.uint8)
    for spread, ends in [(0.2, [80, 120]), (1.5, [0, 250])]:
        levels = run(ColorJitter("rgb", brightness=spread), {"rgb": frames})["rgb"]
        assert [int(levels.min()), int(levels.max())] == pytest.approx(ends, abs=4)


def test_a_long_history_of_large_frames_is_jittered_frame_by_frame():
    frames = np.random.default_rng(0).integers(0, 256, (1, 3, 224, 224, 3), np.uint8) // np.uint8(
        [[[[1]]], [[[2]]], [[[4]]]]
    )
    jitter = ColorJitter("rgb", contrast=0.5, hue=0.1)
    alone = [run(jitter, {"rgb": frames[:, [slot]]})["rgb"][0, 0] for slot in range(3)]
    np.testing.assert_array_equal(run(jitter, {"rgb": frames})["rgb"][0], alone)


def test_jitter_leaves_depth_labels_and_a_fourth_channel_alone():
    batch = windows()
    options = {"brightness": 0.5, "hue": 0.5}
    jittered = run(ColorJitter(list(batch), **options), batch)
    np.testing.assert_equal([jittered["depth"], jittered["labels"]], [batch["depth"], batch["labels"]])
    rgba = run(ColorJitter("rgb", **options), {"rgb": np.concatenate([batch["rgb"], batch["labels"]], -1)})["rgb"]
    np.testing.assert_array_equal(rgba, np.concatenate([jittered["rgb"], batch["labels"]], -1))


@pytest.mark.parametrize("channels", [(), (1,), (3,)])
@pytest.mark.parametrize(
    ("dtype", "white", "before", "after"),
    [
        (np.uint8, None, [50, 200], [100, 255]),
        (np.uint16, None, [50, 40_000], [100, 65_535]),
        (np.float32, 1, [0.25, 0.75], [0.5, 1]),
    ],
)
def test_jitter_of_grey_and_deep_frames(channels, dtype, white, before, after):
    frames = np.repeat(np.array(before, dtype), np.prod(channels, dtype=int)).reshape(1, 1, 1, 2, *channels)
    jitter = ColorJitter("rgb", brightness=(2, 2), saturation=0.5, hue=0.5, white=white)
    assert np.unique(run(jitter, {"rgb": frames})["rgb"].round(5)).tolist() == after


@pytest.mark.parametrize(
    ("size", "rows", "columns"),
    [
        ((31, 30), slice(5, 25), slice(0, 30)),
        ((20, 41), slice(0, 20), slice(5, 35)),
        ((80, 120), slice(80), slice(120)),
    ],
)
def test_letterbox_keeps_the_shape_and_centres_it(size, rows, columns):
    batch = windows()
    boxed = run(Letterbox(["rgb", "labels"], size, fill=(1, 2, 3)), batch)
    expected = np.full((*size, 3), (1, 2, 3), np.uint8)
    expected[rows, columns] = resize_bilinear(batch["rgb"][0, 0], expected[rows, columns].shape[:2])
    np.testing.assert_array_equal(boxed["rgb"][0, 1], expected)
    assert set(np.unique(boxed["labels"])) == {0, 10}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: RandomCrop("rgb", 224), r"size must be \(height, width\)"),
        (lambda: RandomCrop("rgb", (22.5, 10)), "whole pixels"),
        (lambda: RandomCrop("rgb", scale=(0.9, 0.8)), "scale must be"),
        (lambda: RandomCrop("rgb", scale=(0.5, 1.2)), "at most 1"),
        (lambda: RandomCrop("rgb", ratio=0), "ratio must be"),
        (lambda: RandomCrop("rgb", ratio=float("inf")), "ratio must be"),
        (lambda: RandomFlip("rgb", "sideways"), "'horizontal' or 'vertical'"),
        (lambda: RandomFlip("rgb", probability=50), "from 0 to 1"),
        (lambda: ColorJitter("rgb"), "would change nothing"),
        (lambda: ColorJitter("rgb", brightness=-0.1), "brightness must be"),
        (lambda: ColorJitter("rgb", contrast=(-0.1, 0.1)), "contrast must be"),
        (lambda: ColorJitter("rgb", saturation=float("nan")), "saturation must be"),
        (lambda: ColorJitter("rgb", hue=18), "0 to 0.5"),
        (lambda: ColorJitter("rgb", hue=0.1, white=0), "white must be"),
        (lambda: Letterbox("rgb", (0, 10)), "size must be"),
        (lambda: Letterbox("rgb", (10**5, 10**5)), "the limit"),
        (lambda: Letterbox("rgb", (8, 8), fill="black"), "fill must be"),
    ],
)
def test_bad_options_are_refused_at_once(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("transform", "shape", "dtype", "message"),
    [
        (ColorJitter("rgb", hue=0.1), (4, 4, 3), np.float32, "white=1"),
        (ColorJitter("rgb", hue=0.1, white=1000), (4, 4, 3), np.uint8, "only 255"),
        (ColorJitter("rgb", hue=0.1), (4, 4, 6), np.uint8, "6 channels"),
        (Letterbox("rgb", (8, 8), fill=(1, 2)), (4, 4, 3), np.uint8, "3 channels"),
        (Letterbox("rgb", (8, 8), fill=0.5), (4, 4, 3), np.uint8, "cannot hold"),
        (RandomCrop("state"), (4, 4), np.float32, "no frames"),
    ],
)
def test_frames_that_do_not_suit_are_refused_before_any_is_read(transform, shape, dtype, message):
    layout = {transform.keys: Spec(Field(shape, np.dtype(dtype), KINDS[transform.keys]))}
    with pytest.raises(ValueError, match=message):
        Pipeline(layout).then(transform)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_large_white_frame_stays_white(dtype):
    frames = np.full((1, 1, 1080, 1920, 3), np.iinfo(dtype).max, dtype)
    jitter = ColorJitter("rgb", brightness=(1.3, 1.3), contrast=(0.1, 0.1), saturation=(0.7, 0.7))
    assert (run(jitter, {"rgb": frames})["rgb"] == frames).all()


def test_a_loader_augments_alike_whatever_its_batches_and_threads(tmp_path):
    toy_format.write(tmp_path / "runs.toy")
    transforms = [RandomCrop("rgb", (4, 4), scale=(0.3, 1)), RandomFlip("rgb"), ColorJitter("rgb", brightness=0.5)]
    samples = dr.Samples(
        dr.open(tmp_path / "runs.toy", split="train"), {"rgb": dr.Window("camera", [-1, 0])}, transforms
    )

    def epoch(**options):
        return np.concatenate([batch["rgb"] for batch in dr.Loader(samples, shuffle=False, **options)])

    first = epoch(batch_size=15, threads=1)
    np.testing.assert_array_equal(epoch(batch_size=4, threads=2), first)
    np.testing.assert_array_equal(first[0, 0], first[0, 1])  # padding repeats the first frame
    assert not np.array_equal(epoch(batch_size=15, seed=1), first)
    samples.recipe.save(tmp_path / "recipe.json")
    assert list(dr.Recipe.load(tmp_path / "recipe.json").transforms) == transforms
