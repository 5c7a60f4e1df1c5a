"""Windows: what to read around each sample's step.

`Window` is the user's declaration. `BoundWindow` is one that has been checked against the field that it reads.
"""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from demoreel.dataset import rotations
from demoreel.dataset.derived_columns import resizer
from demoreel.dataset.field import Field, holds_rotation
from demoreel.dataset.step_fields import delta_actions
from demoreel.dataset.view import View
from demoreel.sampling.clocks import Timing
from demoreel.sampling.plan import Clock, Planner, StepClock
from demoreel.storage.limits import MAX_IMAGE_PIXELS
from demoreel.transforms.base import changed_options, freeze, require_choice
from demoreel.transforms.padding import padding_writer
from demoreel.transforms.schema import Dims, Spec

_SLACK = 0.02  # of a rate that was measured, or that is 29.97 and called 30
_MAX_OFFSET = 2**30  # far past any episode, and safe from overflow even when multiplied by a stride
_MAX_SLOTS = 1_000_000


@dataclass(frozen=True, repr=False)
class Window:
    """One entry of a sample: the values of a field at some steps around the sample's own step, its anchor.

    A list of T offsets gives an array [T, ...] of T slots, and a mask `<name>_is_pad` [T], which is true where a slot
    lies outside the episode. A single int gives neither the time axis nor the mask.

    Args:
        field: The key of the field. "@step" reads the step's number, and "@episode" the episode's id.
        offsets: Steps from the anchor, such as `[-1, 0]` for a history or `range(8)` for a chunk of actions.
        size: Resize frames to (height, width).
        dtype: Cast values as `astype` does, without scaling.
        stride: Multiplies the offsets.
        rate: Offsets count ticks at this many per second, which must not be more than the data has. Each slot is the
            step nearest to its tick.
        hop_rate: In place of `rate`: offsets count hops, each to the closest step that is at least one period from
            the landing before. So the slots come more slowly than this, unless the period is a whole number of steps.
        seconds: In place of offsets: each slot is the step nearest to this many seconds from the sample's.
        tolerance: With `seconds`, a slot whose nearest step is more than this many seconds off is padding.
        fill: What padding holds. "edge": the first or last step. "hold": the nearest real slot of this window.
            "zero". "neutral": the edge, but past the end zero in the dimensions that are not `absolute`.
        absolute: With `fill="neutral"`, the dimensions that keep their last value, such as a gripper.
        until: "end" of the episode, or "goal": slots past the sample's goal step are padding.
        origin: Count from the sample's own step, the "anchor", or from its "goal" step.
        shift: Move the origin by so many steps, but not before the first. A list adds an axis before time.
        latency: Read this many steps later. A fraction interpolates: linearly, or along the shortest turn if
            `rotation` names the form of rotation that the field holds.
        rotation: The form of rotation that the field holds, such as "rotvec", for a fractional `latency`.

    Raises:
        ValueError: If an option is out of range, or two cannot go together.

    Examples:
        >>> sample = dr.Samples(dr.open("demos.hdf5"), {"step": dr.Window("@step", [-2, 0, 2])})[1]
        >>> sample["step"].tolist(), sample["step_is_pad"].tolist()
        ([0, 1, 3], [True, False, False])
    """

    field: str
    offsets: int | Sequence[int] = 0
    _: KW_ONLY
    size: tuple[int, int] | None = None
    dtype: Any = None
    stride: int = 1
    rate: float | None = None
    hop_rate: float | None = None
    seconds: float | Sequence[float] | None = None
    tolerance: float | None = None
    fill: str = "edge"
    absolute: Dims = ()
    until: str = "end"
    origin: str = "anchor"
    shift: int | Sequence[int] = 0
    latency: float = 0.0
    rotation: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.field, str):
            raise TypeError(f"A window's field is a name such as 'action', not {self.field!r}.")
        try:
            self._settle_types()
            self._check_values()
            self._check_combination()
        except (TypeError, ValueError) as error:
            raise type(error)(f"Window({self.field!r}): {error}") from None

    def __repr__(self) -> str:
        options = [f"{name}={value!r}" for name, value in window_to_json(self).items() if name != "field"]
        return f"Window({', '.join([repr(self.field), *options])})"

    def _settle_types(self) -> None:
        settled = {
            "offsets": _one_or_many(self.offsets, _whole, "offsets are whole steps, such as 0 or [-1, 0]"),
            "shift": _one_or_many(self.shift, _whole, "shift is in whole steps; for a fraction, use latency"),
            "size": None if self.size is None else _size(self.size),
            "dtype": None if self.dtype is None else _dtype(self.dtype),
            "absolute": freeze(self.absolute),
        }
        if self.seconds is not None:
            settled["seconds"] = _one_or_many(self.seconds, _finite, "seconds are numbers, such as [-0.1, 0]")
        numbers = dict.fromkeys(("rate", "hop_rate", "tolerance", "latency"), _finite)
        for name, convert in {"stride": _whole, **numbers}.items():
            if (value := getattr(self, name)) is not None:
                settled[name] = _converted(convert, value, f"{name} is one {'whole ' * (convert is _whole)}number")
        for name, value in settled.items():
            object.__setattr__(self, name, value)

    def _check_values(self) -> None:
        require_choice("fill", self.fill, ("edge", "hold", "zero", "neutral"))
        require_choice("until", self.until, ("end", "goal"))
        require_choice("origin", self.origin, ("anchor", "goal"))
        rates = [rate for rate in (self.rate, self.hop_rate) if rate is not None]
        if min([self.stride, *rates]) <= 0 or (self.tolerance or 0) < 0:
            raise ValueError("stride and rate must be positive, and tolerance cannot be negative.")
        if self.rotation is not None:
            rotations.width_of(self.rotation)

    def _check_combination(self) -> None:
        no_axis = slots_of(self).ndim == 0
        mistakes = {
            "seconds takes the place of offsets, stride and rate.": self.seconds is not None
            and (self.offsets, self.stride, self.rate, self.hop_rate) != (0, 1, None, None),
            "give rate or hop_rate, not both.": None not in (self.rate, self.hop_rate),
            "tolerance needs a list of seconds, so that a mask can show the misses.": self.tolerance is not None
            and (self.seconds is None or no_axis),
            "a fill of zeros needs a list of offsets, so that a mask can show them.": no_axis
            and self.fill in ("zero", "neutral"),
            "absolute goes with fill='neutral'.": self.absolute != () and self.fill != "neutral",
            "a list of shifts needs a list of offsets.": no_axis and isinstance(self.shift, tuple),
            "latency counts steps, so it cannot go with rate or seconds.": is_timed(self) and self.latency != 0,
            "with rate or seconds, shift cannot be positive.": is_timed(self) and np.max(self.shift) > 0,
        }
        for message, made in mistakes.items():
            if made:
                raise ValueError(message)


def slots_of(window: Window) -> np.ndarray:
    """Return a window's slots, in steps, ticks, hops or seconds. There is no axis if the window has no time axis."""
    return np.array(window.offsets, np.int64) * window.stride if window.seconds is None else np.array(window.seconds)


def is_timed(window: Window) -> bool:
    """Tell whether a window counts in time rather than in steps."""
    return (window.rate, window.hop_rate, window.seconds) != (None, None, None)


def lies_ahead(window: Window) -> bool:
    """Tell whether every slot comes after the sample's own step."""
    first = slots_of(window).min()
    return bool(first > 0 if is_timed(window) else first + np.min(window.shift) > 0)


def lies_behind(window: Window) -> bool:
    """Tell whether every slot comes before the sample's own step."""
    last = slots_of(window).max()
    return bool(last < 0 if is_timed(window) else last + np.max(window.shift) + math.ceil(window.latency) < 0)


def window_to_json(window: Window) -> dict[str, Any]:
    return {**changed_options(window), **({} if window.dtype is None else {"dtype": window.dtype.name})}


def _whole(value: Any) -> int:
    return int(_finite(operator.index(value)))


def _finite(value: Any) -> float:
    if isinstance(value, str):
        raise TypeError
    if not (math.isfinite(value) and abs(value) <= _MAX_OFFSET):
        raise ValueError(f"{value} is past the limit of {_MAX_OFFSET:,}.")
    return float(value)


def _converted(convert: Callable[[Any], Any], value: Any, rule: str) -> Any:
    try:
        return convert(value)
    except TypeError:
        raise TypeError(f"{rule}, not {value!r}.") from None


def _one_or_many(values: Any, convert: Callable[[Any], Any], rule: str) -> Any:
    if not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0:
        return _converted(convert, values, rule)
    if operator.length_hint(values) > _MAX_SLOTS:
        raise ValueError(f"a window has at most {_MAX_SLOTS:,} slots.")
    many = _converted(lambda given: tuple(map(convert, given)), values, rule)
    if not many:
        raise ValueError("a list of offsets, seconds or shifts is empty. Give at least one.")
    return many


def _size(size: tuple[int, int]) -> tuple[int, int]:
    try:
        height, width = map(operator.index, size)
    except (TypeError, ValueError):
        height = width = 0
    if min(height, width) < 1:
        raise ValueError(f"size is (height, width) in whole pixels, not {size!r}.")
    if height * width > MAX_IMAGE_PIXELS:
        raise ValueError(f"size is {size}, and the limit is {MAX_IMAGE_PIXELS:,} pixels.")
    return height, width


def _dtype(dtype: Any) -> np.dtype:
    try:
        if np.dtype(dtype).kind in "buif":
            return np.dtype(dtype).newbyteorder("=")
    except TypeError:
        pass
    raise TypeError(f"dtype is a NumPy number type, such as 'float32', not {dtype!r}.")


class BoundWindow:
    """A window that has been checked against its field. It needs no data, so training and deployment share it."""

    def __init__(self, window: Window, stored: Field) -> None:
        self.window = window
        self.stored = stored
        self.fraction = window.latency % 1  # of the way to the next step
        slots = slots_of(window)
        time = (*np.shape(window.shift), *slots.shape)
        self.spec = replace(Spec(stored, time, tuple(slots.tolist()) if time else ()), field=self._field())
        self._blank = None
        if window.fill in ("zero", "neutral"):
            self._blank = padding_writer(window.field, self.spec, window.fill, window.absolute)

    @property
    def plan_key(self) -> Window:
        """Equal for windows that have the same plan."""
        window, fill = self.window, "hold" if self.window.fill == "hold" else "edge"
        return replace(window, field="", size=None, dtype=None, fill=fill, absolute=(), rotation=None)

    @property
    def is_as_stored(self) -> bool:
        """True if each slot is one row of the field, which `finish` leaves alone."""
        return self._blank is None and not self.fraction

    def planners(self, starts: np.ndarray, timing: Callable[[], Timing]) -> list[Planner]:
        """Make the window's planner, and a second one for the following steps if it lies between steps."""
        window, slots = self.window, slots_of(self.window).reshape(-1)
        clocks: list[Clock]
        if is_timed(window):
            clocks = [clock_of(window, timing(), window.tolerance)]
        else:
            delays = range(math.floor(window.latency), math.ceil(window.latency) + 1)
            clocks = [StepClock(slots + delay) for delay in delays]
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
        """Resize and cast values [..., *step] that come from a caller, as those from a dataset are."""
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
    """Make the clock of a window that counts in time."""
    slots = slots_of(window).reshape(-1)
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


def require_recorded(window: Window, timing: Timing) -> None:
    """Above the data's rate, slots would repeat steps as if time had passed."""
    if window.rate is not None and timing.period and window.rate / window.stride > (1 + _SLACK) * timing.rate:
        raise ValueError(
            f"rate={window.rate:g} is above the data's {timing.rate:.4g} steps per second, so it would need values "
            "that were never recorded. Choose a lower rate."
        )


def require_no_skipped_deltas(window: Window, data: View, timing: Callable[[], Timing]) -> None:
    """A slower window of deltas would hold only a part of the motion. Offsets that skip steps are taken as meant."""
    slots, rate = slots_of(window), window.rate or window.hop_rate
    if slots.size < 2:
        return
    if window.seconds is not None and (closest := np.diff(np.unique(slots))).size:
        rate = 1 / closest.min()
    if rate is None and window.stride == 1:
        return
    steps = window.stride * (1 if rate is None or not timing().period else timing().rate / rate)
    if steps > 1 + _SLACK and window.field in delta_actions(data):
        lower = f"{fps / window.stride:.4g}" if (fps := rate or data.fps) else "FPS"
        raise ValueError(
            f"{window.field!r} holds deltas, and one in {steps:.3g} steps would give only that share of the motion. "
            f"Read every step{' with stride=1' * (rate is None)}, or use data.edit(resample={lower}), which adds them "
            "up. If you do mean single steps, give them as offsets."
        )


def require_no_blended_rotations(window: Window, field: Field) -> None:
    """A straight line between the numbers of two orientations is no turn, and is far off where they wrap."""
    forms = [
        one.part for one in field.dimensions or () if holds_rotation(one) and one.motion not in ("delta", "velocity")
    ]
    if forms and window.latency % 1 and window.rotation is None:
        raise ValueError(
            f"{window.field!r} holds a rotation ({forms[0]}), which cannot be interpolated number by number. "
            "Give a whole latency, or for a field that is only a rotation, its form as rotation=."
        )
