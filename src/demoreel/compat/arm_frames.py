"""The two frame transforms that only the whole-arm datasets need."""

from dataclasses import dataclass

import numpy as np

from demoreel.transforms.frames import FrameTransform
from demoreel.transforms.layout import Spec
from demoreel.transforms.step import FrameChange

_SMALL_SIDES = 128


@dataclass(frozen=True)
class HalfTurn(FrameTransform):
    """Turn by 180 degrees. Unlike `open(flip="both")`, this comes after the resize."""

    def _change(self, spec: Spec) -> tuple[Spec, FrameChange]:
        return spec, lambda frames, _, out: np.copyto(out, frames[:, ::-1, ::-1])


@dataclass(frozen=True)
class TorchNearest(FrameTransform):
    """Resize by torchvision's NEAREST, which samples at pixel corners. `Window` uses centres."""

    size: tuple[int, int]

    def _change(self, spec: Spec) -> tuple[Spec, FrameChange]:
        # torch finds positions in float32, except in its kernel for large float64 pictures. That moves some by a pixel.
        precise = spec.field.dtype == np.float64 and sum(self.size) > _SMALL_SIDES
        rows, columns = (_sources(old, new, precise) for old, new in zip(spec.field.shape, self.size, strict=False))

        def change(frames: np.ndarray, _: np.ndarray | None, out: np.ndarray) -> None:
            out[...] = frames.take(rows, axis=1).take(columns, axis=2).reshape(out.shape)

        return spec.with_field(shape=tuple(self.size)), change


def _sources(old: int, new: int, precise: bool) -> np.ndarray:
    if precise:
        return np.arange(new) * old // new
    positions = np.arange(new, dtype=np.float32) * (np.float32(old) / np.float32(new))
    return np.minimum(positions.astype(np.int64), old - 1)
