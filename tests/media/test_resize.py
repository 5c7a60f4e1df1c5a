from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from builders.pixels import resized as by_definition
from demoreel.media.resize import resize_bilinear, resize_nearest

sizes = st.tuples(st.integers(1, 40), st.integers(1, 40))


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


@given(stored=sizes, size=sizes, channels=st.sampled_from([(), (1,), (2,), (3,), (4,), (5,)]))
def test_bilinear_is_antialiased(stored, size, channels):
    frame = noise(*stored, *channels)
    resized = resize_bilinear(frame, size)
    assert (resized.shape, resized.dtype) == ((*size, *channels), np.uint8)
    np.testing.assert_allclose(resized, by_definition(frame, size), rtol=0, atol=1.5)


@pytest.mark.parametrize("size", [(50, 70), (50, 701), (640, 30)])
@pytest.mark.parametrize("turn", [np.asarray, np.flipud, np.fliplr])
@pytest.mark.parametrize("channels", [3, 4])
def test_large_frames(size, turn, channels):
    frame = turn(noise(601, 701, channels))
    np.testing.assert_allclose(resize_bilinear(frame, size), by_definition(frame, size), rtol=0, atol=1.5)


def test_frames_of_as_many_bytes_keep_their_own_pixels():
    for seed, shape in enumerate([(64, 48, 4), (64, 64, 3), (32, 128, 3), (96, 128, 1), (64, 64, 3)]):
        frame = noise(*shape, seed=seed)
        np.testing.assert_allclose(resize_bilinear(frame, (20, 20)), by_definition(frame, (20, 20)), rtol=0, atol=1.5)


@pytest.mark.parametrize(("dtype", "scale", "error"), [(np.float32, 1 / 255, 1e-5), (np.uint16, 257, 0.51)])
def test_deep_pixels_keep_their_dtype_and_range(dtype, scale, error):
    frame = (noise(20, 30, 3).astype(float) * scale).astype(dtype)
    resized = resize_bilinear(frame, (9, 41))
    assert resized.dtype == dtype
    np.testing.assert_allclose(resized, by_definition(frame, (9, 41)), rtol=0, atol=error)


def test_results_are_not_overwritten_by_later_ones_or_other_threads():
    frames = [noise(64, 64, 3, seed=seed) for seed in range(64)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda frame: resize_bilinear(frame, (20, 20)), frames))
    np.testing.assert_allclose(results, [by_definition(frame, (20, 20)) for frame in frames], rtol=0, atol=1.5)


def test_nearest_samples_pixel_centres_and_blends_nothing():
    depth = np.array([[0, 1, 2, 3, 4, 5], [0, 1234, 9, 9, 65535, 9]], np.uint16)
    np.testing.assert_array_equal(resize_nearest(depth, (1, 2)), np.uint16([[1234, 65535]]), strict=True)
    np.testing.assert_array_equal(resize_nearest(depth[..., None], (4, 6))[..., 0], depth.repeat(2, axis=0))
