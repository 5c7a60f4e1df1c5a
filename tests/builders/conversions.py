"""A sound dataset with every kind of field, for each target and its own tool to give back."""

import numpy as np

from builders import packs
from builders.packs import LENGTHS, ArrayColumn, frames
from demoreel.dataset.field import TEXT

STEPS = sum(LENGTHS)
DEPTHS = [0, 1, 1234, 65535]
SPLITS = {"train": np.array([0, 1, 3]), "valid": np.array([2])}


def extremes(dtype):
    limits = np.iinfo(dtype)
    return np.resize(np.array([limits.min, limits.max, 0, 1, 127, limits.max // 2], dtype), (STEPS, 5))


def columns():
    row, rng = np.arange(STEPS), np.random.default_rng(0)
    texts = np.array([["pick", "", "café"][number % 3] for number in range(2 * STEPS)], TEXT)
    whole = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
    return {
        "action": ArrayColumn(np.stack([row / 7, -row], axis=1).astype("f4"), names=("x", "y")),
        "obs/state": ArrayColumn(rng.normal(size=(STEPS, 2, 3))),
        "obs/camera": ArrayColumn(frames(STEPS, 24, 32), kind="image"),
        "obs/grey_image": ArrayColumn(frames(STEPS, channels=()), kind="image"),
        "obs/rgba_image": ArrayColumn(frames(STEPS, channels=(4,)), kind="image"),
        "obs/depth": ArrayColumn(np.resize(np.array(DEPTHS, "u2"), (STEPS, 6, 8)), kind="depth"),
        "obs/far_depth": ArrayColumn(rng.random((STEPS, 6, 8, 1), "f4"), kind="depth"),
        "obs/seg": ArrayColumn(rng.integers(9, size=(STEPS, 6, 8, 1), dtype="u1"), kind="segmentation"),
        "obs/mask": ArrayColumn(rng.random((STEPS, 6, 8)) < 0.5, kind="segmentation"),
        "obs/touch": ArrayColumn(rng.integers(-999, 999, (STEPS, 600), "i2")),
        "reward": ArrayColumn(np.resize([0.1, np.nan, np.inf, 1e-300], STEPS)),
        "done": ArrayColumn(row % 2 == 0),
        "half": ArrayColumn((row / 3).astype("f2")),
        **{f"whole/{dtype}": ArrayColumn(extremes(dtype)) for dtype in whole},
        "words": ArrayColumn(texts.reshape(STEPS, 2), kind="text"),
        "task": ArrayColumn(texts[:STEPS], kind="text"),
    }


def meta(episode):
    return {"seed": episode, "gain": 0.1, "success": episode > 1, "start": np.arange(3.0) / 7, "scene": {"cups": [1]}}


def every_kind(folder, **changes):
    return packs.dataset(folder, columns(), **{"meta": meta, "splits": SPLITS, "fps": 20.0, **changes})


def assert_same_values(got, want, lossy=False):
    """A frame may have gained an axis of one channel."""
    got = np.asarray(got).reshape(want.shape)
    if lossy:
        assert np.abs(got.astype(int) - want).mean() < 3
    elif want.dtype == TEXT:
        assert [text.decode() if isinstance(text, bytes) else text for text in got.flat] == list(want.flat)
    else:
        np.testing.assert_array_equal(got, want, strict=True)
