"""What padded slots hold, and masks in the forms that models expect."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import numpy as np

from demoreel.transforms.base import Step, Transform, require_choice
from demoreel.transforms.schema import (
    FILLER_SUFFIX,
    PAD_SUFFIX,
    Batch,
    Dims,
    Schema,
    Spec,
    dim_mask,
    mask_spec,
    require_free,
    spec_of,
)


def padding_writer(key: str, spec: Spec, fill: str, absolute: Dims) -> Callable[[np.ndarray, np.ndarray], None]:
    """Make a function that, given values and their mask, writes the fill "zero" or "neutral" into the padded slots."""
    if fill == "zero":
        if absolute != ():
            raise ValueError("absolute goes with the fill 'neutral'.")
        zero = "" if spec.field.kind == "text" else 0
        return lambda values, is_pad: values.__setitem__(is_pad, zero)
    if spec.field.kind != "numeric":
        raise ValueError(f"the fill 'neutral' is for actions, but {key!r} is {spec.field.kind}.")
    relative = ~dim_mask(key, spec.field, absolute)
    ahead = np.array(spec.offsets) >= 0 if spec.time else np.True_  # history before the start keeps the edge

    def blank(values: np.ndarray, is_pad: np.ndarray) -> None:
        slots = is_pad & ahead
        values[slots] = np.where(relative, values.dtype.type(0), values[slots])

    return blank


@dataclass(frozen=True)
class Fill(Transform):
    """Fill padded slots as `Window(fill=)` does, but at this point among the transforms, such as after `Normalize`.

    Args:
        key: The key of the sample to change.
        fill: "zero" zeroes all padding. "neutral" zeroes only that past the end, and not in `absolute`.
        absolute: With "neutral", the dimensions that keep their value, such as a gripper.

    Examples:
        >>> data, windows = dr.open("demos.hdf5"), {"action": dr.Window("action", range(4))}
        >>> dr.Samples(data, windows, [dr.Fill("action", "zero")])[18]["action"][:, 0].tolist()
        [4.75, 5.0, 0.0, 0.0]
    """

    key: str
    fill: str = "zero"
    _: KW_ONLY
    absolute: Dims = ()

    def _bind(self, schema: Schema) -> Step:
        require_choice("fill", self.fill, ("zero", "neutral"))
        spec = _windowed(schema, self.key)
        if spec.field.kind == "text":
            raise ValueError("text is filled by its Window.")
        blank = padding_writer(self.key, spec, self.fill, self.absolute)

        def forward(batch: Batch) -> None:
            if self.key + PAD_SUFFIX in batch:
                batch[self.key] = batch[self.key].copy()
                blank(batch[self.key], batch[self.key + PAD_SUFFIX])

        return Step((self.key,), {self.key: spec}, forward, exact=False)


@dataclass(frozen=True)
class Mask(Transform):
    """Copy a window's padding mask to a new key, in the form that a model expects.

    Args:
        key: The key whose mask is copied.
        into: The key of the copy.
        true_for: Whether it is true for "real" slots or for "padding".
        last_axis: With none, it is [T]. "one" makes it [T, 1], and "dims" [T, D], in which the zeros that `Widen` added
            count as padding.

    Examples:
        >>> data, windows = dr.open("demos.hdf5"), {"action": dr.Window("action", range(4))}
        >>> dr.Samples(data, windows, [dr.Mask("action", "valid")])[18]["valid"].tolist()
        [True, True, False, False]
    """

    key: str
    into: str
    _: KW_ONLY
    true_for: str = "real"
    last_axis: str | None = None

    def _bind(self, schema: Schema) -> Step:
        require_choice("true_for", self.true_for, ("real", "padding"))
        require_choice("last_axis", self.last_axis, (None, "one", "dims"))
        spec = _windowed(schema, self.key)
        require_free(schema, self.into)
        last = {None: (), "one": (1,), "dims": (spec.width,)}[self.last_axis]

        def forward(batch: Batch) -> None:
            is_pad = batch.get(self.key + PAD_SUFFIX)
            if is_pad is None:
                is_pad = np.zeros(np.shape(batch[self.key])[: 1 + len(spec.time)], bool)
            is_pad = np.repeat(is_pad[..., None], last[0], axis=-1) if last else is_pad
            if self.last_axis == "dims" and spec.has_filler_mask:
                is_pad = is_pad | batch[self.key + FILLER_SUFFIX].reshape(-1, *[1] * len(spec.time), spec.width)
            batch[self.into] = is_pad != (self.true_for == "real")

        return Step((self.key,), {self.into: mask_spec((*spec.time, *last), self.true_for == "padding")}, forward)


@dataclass(frozen=True)
class OctoActionMask(Transform):
    """Octo's mask [B, history, chunk, dims], which counts one step past the goal as real.

    `steps` holds the step numbers of the history, and `goal` that of the goal.
    """

    key: str
    steps: str
    goal: str
    into: str

    def _bind(self, schema: Schema) -> Step:
        spec, history = _windowed(schema, self.key), _windowed(schema, self.steps)
        spec_of(schema, self.goal)
        offsets = np.add.outer(history.offsets, spec.offsets)[..., None]

        def forward(batch: Batch) -> None:
            if self.steps in batch and self.goal in batch:
                ahead = (batch[self.goal] - batch[self.steps][:, -1]).reshape(-1, 1, 1, 1)
                batch[self.into] = np.repeat(offsets <= ahead + 1, spec.width, axis=-1)

        return Step((self.steps, self.goal), {self.into: mask_spec(spec.shape, False)}, forward, takes_any=True)


def _windowed(schema: Schema, key: str) -> Spec:
    spec = spec_of(schema, key)
    if not spec.time:
        raise ValueError(f"{key!r} has no time axis, and so no padding. Give its Window a list of offsets.")
    return spec
