"""Keep a few frames of an episode's camera as thumbnails, by which it can be compared with the other episodes."""

from typing import NamedTuple

import numpy as np

from demoreel.media.resize import resize_bilinear

SAMPLED_AT = (0, 0.25, 0.5, 0.75, 1)  # of an episode's length
BLACK_UP_TO = 8  # of 255
SIDE = 16  # enough for the layout of a scene and the pose of an arm, in under 1 KB a frame
_DETAIL_SIDE = 192  # a blur that is lost at about the size that policies see does no harm


class Glance(NamedTuple):
    """The frames at `sampled_steps`."""

    thumbnails: np.ndarray  # uint8 [frames, SIDE, SIDE, 3]
    detail: np.ndarray  # for each frame, the contrast between neighbouring pixels over that across four


Glances = dict[str, dict[int, Glance | None]]  # by camera and episode; None where frames could not be read


def sampled_steps(count: int | np.ndarray) -> np.ndarray:
    """Return a step for each of `SAMPLED_AT`, given an episode's length or several. Some steps may be the same."""
    return np.asarray(np.multiply.outer(count - 1, SAMPLED_AT), int)


def glance_at(frame: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the thumbnail and the detail of a colour or grey frame."""
    frame = frame.reshape(*frame.shape[:2], -1)
    if frame.dtype != np.uint8:
        frame = np.nan_to_num(frame.astype(np.float32))
        top = np.iinfo(np.uint16).max if frame.max() > 2 * 255 else 255 if frame.max() > 2 else 1
        frame = (frame * (255 / top)).clip(0, 255).astype(np.uint8)
    frame = frame[..., :3] if frame.shape[2] >= 3 else frame[..., :1].repeat(3, axis=2)
    small = resize_bilinear(frame, (min(frame.shape[0], _DETAIL_SIDE), min(frame.shape[1], _DETAIL_SIDE)))
    grey = small[..., 1].astype(np.float32)  # green, which holds most of the detail
    fine, coarse = (_contrast(grey, gap) for gap in (1, 4))
    return resize_bilinear(small, (SIDE, SIDE)).copy(), float(np.sqrt(fine / coarse)) if coarse else np.nan


def _contrast(grey: np.ndarray, gap: int) -> float:
    changes = grey[gap:] - grey[:-gap], grey[:, gap:] - grey[:, :-gap]
    return sum(float(np.einsum("ij,ij->", own, own)) for own in changes)
