"""Colour jitter and crops equal torchvision's, given the same factors and box."""

import numpy as np
import pytest
import torch
from synthetic import frames
from torchvision.transforms.v2 import functional

from demoreel.dataset.field import Field
from demoreel.media.edits import FramePass
from demoreel.transforms.augment import ColorJitter, RandomCrop
from demoreel.transforms.schema import Spec

RANDOM = np.random.default_rng(0)
IMAGES = np.stack([frames(RANDOM, 1, 96, 128)[0], RANDOM.integers(256, size=(96, 128, 3), dtype=np.uint8)])
TENSORS = torch.from_numpy(IMAGES).movedim(-1, 1) / 255


def ours(transform, random):
    after, change = transform._change(Spec(Field(IMAGES.shape[1:], IMAGES.dtype, "image")))
    out = np.empty((len(IMAGES), *after.field.shape), np.uint8)
    edit = change(None if random is None else random[None])
    FramePass(edit, IMAGES.shape[1:], 1).run(IMAGES, slice(None), out[None])
    return out


@pytest.mark.parametrize("seed", range(20))
def test_jitter(seed):
    random = np.random.default_rng(seed).random(4)
    theirs = functional.adjust_hue(TENSORS, random[0] - 0.5)
    theirs = functional.adjust_brightness(theirs, 0.5 + random[1])
    theirs = functional.adjust_contrast(theirs, 0.5 + random[2])
    theirs = functional.adjust_saturation(theirs, 0.5 + random[3])
    jitter = ColorJitter("image", brightness=0.5, contrast=0.5, saturation=0.5, hue=0.5)
    np.testing.assert_allclose(ours(jitter, random), theirs.movedim(1, -1).numpy() * 255, rtol=0, atol=2)


@pytest.mark.parametrize("size", [(32, 32), (224, 224)])
def test_crop(size):
    theirs = functional.resized_crop(TENSORS, 24, 32, 48, 64, list(size), antialias=True)
    crop = RandomCrop("image", size, scale=0.25)
    np.testing.assert_allclose(ours(crop, None), theirs.movedim(1, -1).numpy() * 255, rtol=0, atol=2)
