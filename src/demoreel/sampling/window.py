"""What to read around each sample's step."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from demoreel.dataset import rotations
from demoreel.storage.limits import MAX_IMAGE_PIXELS
from demoreel.transforms.layout import Dims
from demoreel.transforms.step import changed_options, frozen, require_choice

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
        options = [f"{name}={value!r}" for name, value in self._to_json().items() if name != "field"]
        return f"Window({', '.join([repr(self.field), *options])})"

    @property
    def _slots(self) -> np.ndarray:
        """In steps, ticks, hops or seconds. It has no axis if the window has no time axis."""
        return np.array(self.offsets, np.int64) * self.stride if self.seconds is None else np.array(self.seconds)

    @property
    def _is_timed(self) -> bool:
        return (self.rate, self.hop_rate, self.seconds) != (None, None, None)

    @property
    def _lies_ahead(self) -> bool:
        """Every slot comes after the sample's own step."""
        return bool(self._slots.min() > 0 if self._is_timed else self._slots.min() + np.min(self.shift) > 0)

    @property
    def _lies_behind(self) -> bool:
        last = self._slots.max()
        return bool(last < 0 if self._is_timed else last + np.max(self.shift) + math.ceil(self.latency) < 0)

    def _to_json(self) -> dict[str, Any]:
        return {**changed_options(self), **({} if self.dtype is None else {"dtype": self.dtype.name})}

    def _settle_types(self) -> None:
        settled = {
            "offsets": _one_or_many(self.offsets, _whole, "offsets are whole steps, such as 0 or [-1, 0]"),
            "shift": _one_or_many(self.shift, _whole, "shift is in whole steps; for a fraction, use latency"),
            "size": None if self.size is None else _size(self.size),
            "dtype": None if self.dtype is None else _dtype(self.dtype),
            "absolute": frozen(self.absolute),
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
        no_axis = self._slots.ndim == 0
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
            "latency counts steps, so it cannot go with rate or seconds.": self._is_timed and self.latency != 0,
            "with rate or seconds, shift cannot be positive.": self._is_timed and np.max(self.shift) > 0,
        }
        for message, made in mistakes.items():
            if made:
                raise ValueError(message)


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
