"""Resized frames are within 2/255 of torchvision's antialiased bilinear resize."""

import h5py
import numpy as np
import pytest
import torch
from synthetic import frames
from torchvision.transforms.v2 import functional

import demoreel as dr

SIZES = {
    "720p down": ((720, 1280), (224, 224)),
    "VGA halved": ((480, 640), (240, 320)),
    "slightly down": ((256, 256), (224, 224)),
    "up": ((84, 84), (224, 224)),
    "down one way and up the other": ((101, 37), (48, 75)),
    "width only": ((64, 96), (64, 50)),
}


@pytest.mark.parametrize(("stored", "size"), SIZES.values(), ids=SIZES)
def test_resize(tmp_path, stored, size):
    rng = np.random.default_rng(0)
    # Noise and single-pixel checks are where resizers differ most.
    noise = rng.integers(256, size=(*stored, 3), dtype=np.uint8)
    checks = np.dstack([np.indices(stored).sum(axis=0) % 2 * 255] * 3).astype(np.uint8)
    images = np.stack([frames(rng, 1, *stored)[0], noise, checks])
    with h5py.File(tmp_path / "demo.hdf5", "w") as file:
        file["data/demo_0/obs/image"] = images
        file["data/demo_0/actions"] = np.zeros((len(images), 2))

    samples = dr.Samples(dr.open(tmp_path / "demo.hdf5"), {"image": dr.Window("obs/image", size=size)})
    ours = samples.take(range(len(images)))["image"]
    theirs = functional.resize(torch.from_numpy(images).movedim(-1, 1).float(), list(size), antialias=True)

    assert ours.dtype == np.uint8
    np.testing.assert_allclose(ours, theirs.movedim(1, -1).numpy(), rtol=0, atol=2)
