"""One window over one field: what it gives, how it is planned, and what becomes of the rows once they are read."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from demoreel.dataset import rotations
from demoreel.dataset.derived_columns import resizer
from demoreel.dataset.field import Field
from demoreel.sampling.clocks import Timing
from demoreel.sampling.plan import Clock, Planner, StepClock
from demoreel.sampling.window import Window
from demoreel.transforms.layout import Spec
from demoreel.transforms.padding import blanking


class Cut:
    """Needs no data, so that training and deployment share it. Raises ValueError if the window cannot work."""

    def __init__(self, window: Window, stored: Field) -> None:
        self.window = window
        self.stored = stored
        self.fraction = window.latency % 1  # of the way to the next step
        slots = window._slots
        time = (*np.shape(window.shift), *slots.shape)
        self.spec = replace(Spec(stored, time, tuple(slots.tolist()) if time else ()), field=self._field())
        self._blank = None
        if window.fill in ("zero", "neutral"):
            self._blank = blanking(window.field, self.spec, window.fill, window.absolute)

    @property
    def plan_key(self) -> Window:
        """Equal for windows that have the same plan."""
        window, fill = self.window, "hold" if self.window.fill == "hold" else "edge"
        return replace(window, field="", size=None, dtype=None, fill=fill, absolute=(), rotation=None)

    def planners(self, starts: np.ndarray, timing: Callable[[], Timing]) -> list[Planner]:
        """One, or two if the window lies between steps."""
        window, slots = self.window, self.window._slots.reshape(-1)
        clocks: list[Clock]
        if window._is_timed:
            clocks = [clock_of(window, timing(), window.tolerance)]
        else:
            clocks = [
                StepClock(slots + late) for late in sorted({math.floor(window.latency), math.ceil(window.latency)})
            ]
        shifts = None if window.shift == 0 else np.array(window.shift, np.int64, ndmin=1)
        return [Planner(starts, clock, window.fill == "hold", shifts) for clock in clocks]

    def finish(self, values: np.ndarray, following: np.ndarray | None, is_pad: np.ndarray) -> None:
        """Interpolate and fill in place. Values are [B, slots, ...], and the mask [B, slots]."""
        if following is not None and self.window.rotation is not None:
            values[...] = rotations.slerp(values, following, self.fraction, self.window.rotation)
        elif following is not None:
            values += (following - values) * self.fraction
        if self._blank is not None:
            self._blank(values.reshape(len(values), *self.spec.shape), is_pad.reshape(len(values), *self.spec.time))

    def as_read(self, values: np.ndarray) -> np.ndarray:
        """Values [..., *step] from outside a dataset, resized and cast as those from a dataset are."""
        stored, field = self.stored, self.spec.field
        if not stored.is_picture:
            return _as_numbers(values, field.dtype, self.window.dtype is not None)
        alike = values.dtype in (stored.dtype, field.dtype)
        if not alike and (stored.kind == "image" or (values.dtype.kind == "f") != (stored.dtype.kind == "f")):
            raise ValueError(
                f"its frames are {values.dtype}, but it was made for {stored.dtype}. Their scale may differ."
            )
        lead = values.ndim - len(stored.shape)
        frames = values.reshape(-1, *values.shape[lead:])
        if self.window.size is not None:
            frames = np.array([resizer(stored)(frame, self.window.size) for frame in frames], frames.dtype)
        elif frames.shape[1:] != stored.shape:
            raise ValueError(f"its frames are {frames.shape[1:]}, but it was made for {stored.shape} and has no size.")
        return frames.astype(field.dtype, copy=False).reshape(*values.shape[:lead], *field.shape)

    def _field(self) -> Field:
        window, field = self.window, self.stored
        if window.size is not None:
            if not field.is_picture:
                raise ValueError(
                    f"it has a size, but {window.field!r} is {field.kind} of shape {field.shape}, not frames."
                )
            field = replace(field, shape=(*window.size, *field.shape[2:]))
        if window.dtype is not None:
            if field.kind == "text":
                raise ValueError(f"it has a dtype, but {window.field!r} is text.")
            field = replace(field, dtype=window.dtype)
        if self.fraction and (field.kind != "numeric" or field.dtype.kind != "f"):
            raise ValueError("only floats can be interpolated. Give a whole latency, or for numbers dtype='float32'.")
        if window.rotation is not None and field.shape != (rotations.width_of(window.rotation),):
            raise ValueError(f"{window.field!r} has the shape {field.shape}, so it is no {window.rotation!r}.")
        return field


def clock_of(window: Window, timing: Timing, tolerance: float | None) -> Clock:
    """The clock of a window that counts in time."""
    slots = window._slots.reshape(-1)
    if window.hop_rate is not None:
        return timing.hops(window.hop_rate, slots)
    return timing.nearest(slots if window.rate is None else slots / window.rate, tolerance)


def _as_numbers(values: np.ndarray, dtype: np.dtype, is_asked_for: bool) -> np.ndarray:
    """Live numbers come as any type. They are not rounded or wrapped to fit the whole numbers that a dataset held."""
    if values.dtype.kind not in "buif":
        raise ValueError(f"it takes numbers, not {values.dtype}.")
    with np.errstate(invalid="ignore"):
        cast = values.astype(dtype)
    return cast if is_asked_for or dtype.kind == "f" or (cast == values).all() else values.astype(np.float64)
