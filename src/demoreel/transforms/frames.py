"""Transforms that work on one sample's frames at a time, which lets them run in the decode threads."""

from abc import abstractmethod
from collections.abc import Container, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np

from demoreel.media.edits import FrameEdit
from demoreel.transforms.base import FrameChange, Step, Transform
from demoreel.transforms.schema import Batch, Schema, Spec, spec_of


@dataclass(frozen=True)
class FrameTransform(Transform):
    """All its keys, and all frames of a window, get the same random numbers. `Recipe.invert` leaves frames as given."""

    keys: str | Sequence[str]
    _DRAWS: ClassVar[int] = 0

    @abstractmethod
    def _change(self, spec: Spec) -> tuple[Spec, FrameChange]:
        """What a key of height x width (x channels) frames becomes, and the function that says how."""

    def _bind(self, schema: Schema) -> Step:
        keys = (self.keys,) if isinstance(self.keys, str) else tuple(self.keys)
        if not keys or len(set(keys)) < len(keys):
            raise ValueError("give each key once, and at least one.")
        changes = {key: self._change(_frames_of(schema, key)) for key in keys}
        return Step(
            reads=keys,
            writes={key: spec for key, (spec, _) in changes.items()},
            frames={key: change for key, (_, change) in changes.items()},
            draws=self._DRAWS,
        )


def _frames_of(schema: Schema, key: str) -> Spec:
    spec = spec_of(schema, key)
    if not spec.field.is_picture:
        raise ValueError(f"{key!r} holds no frames: it is {spec.field.kind}, of shape {spec.field.shape}.")
    if spec.channels_first:
        raise ValueError(f"{key!r} is already channels-first. Put ToFloat after the other frame transforms.")
    return spec


class FloatConversion(NamedTuple):
    """The work of `ToFloat` on one key, for a device to do."""

    factors: tuple[tuple[float, ...], ...]  # a scale for each channel and then a bias for each, rounded to float32
    has_channels: bool  # the frames come as [H, W, C], and not as [H, W]


@dataclass(frozen=True)
class ToFloat(FrameTransform):
    """Turn frames [H, W, C] into float32 [C, H, W], as most models take them.

    Colour that is stored as integers is scaled to [0, 1], while depth and labels keep their values.

    Args:
        keys: One key of frames, or several.
        mean: What is subtracted after that scaling, as one number or one for each channel.
        std: What the result is then divided by, given in the same way.

    Examples:
        >>> data, windows = dr.open("demos.hdf5"), {"image": dr.Window("image")}
        >>> image = dr.Samples(data, windows, [dr.ToFloat("image")])[0]["image"]
        >>> image.shape, image.dtype.name
        ((3, 48, 64), 'float32')
    """

    _: KW_ONLY
    mean: float | Sequence[float] = 0.0
    std: float | Sequence[float] = 1.0

    def _change(self, spec: Spec) -> tuple[Spec, FrameChange]:
        height, width, channels = (*spec.field.shape, 1)[:3]
        edit = FrameEdit(to_float=np.array(self._scale_and_bias(spec), np.float32)[..., 0])
        after = spec.with_field(shape=(channels, height, width), dtype=np.dtype(np.float32), names=None)
        after = after if (self.mean, self.std) == (0, 1) else after.with_field(unit=None)
        return replace(after, channels_first=True, white=None), lambda _: edit

    def _bind(self, schema: Schema) -> Step:
        step = super()._bind(schema)

        def backward(batch: Batch) -> None:
            for key in batch.keys() & step.reads:
                field = schema[key].field
                scale, bias = (part[..., None] for part in self._scale_and_bias(schema[key]))
                frames = np.moveaxis((batch[key] - bias) / scale, -3, -1)
                if field.dtype.kind in "ui":
                    frames = frames.round().clip(np.iinfo(field.dtype).min, np.iinfo(field.dtype).max)
                batch[key] = frames.astype(field.dtype).reshape(*frames.shape[:-3], *field.shape)

        return replace(step, backward=backward)

    def _scale_and_bias(self, spec: Spec) -> tuple[np.ndarray, np.ndarray]:
        """Each [channels, 1]."""
        channels = (*spec.field.shape, 1)[2]
        mean, std = np.array(self.mean, float, ndmin=1), np.array(self.std, float, ndmin=1)
        if {mean.shape, std.shape} - {(1,), (channels,)} or not (std > 0).all() or not np.isfinite(mean).all():
            raise ValueError(f"mean and std take one number or {channels}, one per channel, and std is positive.")
        full = spec.white or 1
        ones = np.ones((channels, 1))
        return ones / (full * std[:, None]), ones * (-mean / std)[:, None]


@dataclass(frozen=True)
class _Skipped(Transform):
    """Holds the place of a transform that was left out, since places name the random streams of those after it."""

    def _bind(self, schema: Schema) -> Step:
        return Step((), {})


def without_keys(transform: FrameTransform, left_out: Container[str]) -> Transform:
    keys = (transform.keys,) if isinstance(transform.keys, str) else transform.keys
    kept = [key for key in keys if key not in left_out]
    return replace(transform, keys=kept) if kept else _Skipped()
