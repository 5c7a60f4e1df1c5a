"""The base class of transforms, and the checks of options that transforms, windows and loaders share.

A transform is a declaration. Bound to the schema of the keys that reach it, it gives a `Step`, which does the work.
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from demoreel.dataset.field import Field
from demoreel.media.edits import FrameEdit
from demoreel.transforms.schema import Batch, Schema, Spec

if TYPE_CHECKING:
    from demoreel.transforms.statistics import Stats

# Says what to do to each sample's frames, given the samples' random numbers [B, draws], which are None at deployment.
FrameChange = Callable[[np.ndarray | None], FrameEdit]


def no_op(batch: Batch) -> None:
    """Do nothing, for a step that has no work in one direction."""


@dataclass(frozen=True)
class Reference:
    """Another key, which a step needs in both directions."""

    key: str
    base_of: Callable[[np.ndarray], np.ndarray]  # the part of that key's array that is needed
    base: Spec
    undo: Callable[[Batch, np.ndarray], None]  # given that part
    clip: Callable[[Batch, np.ndarray], None] | None  # after `undo`, to the range of training, if that is known


class Scaling(NamedTuple):
    """Computes (x - centre) / spread, and clips it if there are bounds. All four have the result's type of float."""

    centre: np.ndarray
    spread: np.ndarray
    low: np.ndarray | None = None
    high: np.ndarray | None = None

    def apply(self, values: np.ndarray, out: np.ndarray) -> np.ndarray:
        np.subtract(values, self.centre, out, dtype=out.dtype)
        out /= self.spread
        return out if self.low is None else out.clip(self.low, self.high, out=out)


@dataclass(frozen=True)
class Step:
    """`forward` and `backward` put new arrays into the batch. They never write into the arrays that they find."""

    reads: tuple[str, ...]  # the step is skipped for a batch that has none of them
    writes: Mapping[str, Spec | None]  # None takes the key away
    forward: Callable[[Batch], None] = no_op
    backward: Callable[[Batch], None] | None = no_op  # None: there is no way back
    exact: bool = True  # `backward` restores what `forward` was given
    takes_any: bool = False  # it runs on whichever of `reads` there are
    clip: Callable[[Batch], None] | None = None  # after `backward`, to the range of training, if that is known
    reference: Reference | None = None  # in place of `backward`
    # Work that is done ahead of the batch, in place of `forward`:
    frames: Mapping[str, FrameChange] = field(default_factory=dict)  # on each sample's frames, in the decode threads
    draws: int = 0  # how many random numbers those get
    episode: Callable[[np.ndarray], np.ndarray] | None = None  # on each whole episode, before windows are cut
    # What `forward` does to its one key, if it is this simple. A mix can then do it for many datasets at once.
    scaling: Scaling | None = None
    placing: np.ndarray | None = None  # the dimension that each column is taken from, or -1 for filler


class Upstream(Protocol):
    """The data that comes out of the transforms before this one, which a transform may look at while it is fitted."""

    @property
    def schema(self) -> Schema: ...

    def measure(self, key: str, quantiles: bool, padding: bool) -> "Stats":
        """Measure the statistics of a key over all samples, with or without its padded slots."""

    def reorder(self, key: str, stats: "Stats") -> "Stats":
        """Put the dimensions of given statistics into the order of a key's, if both have the same names."""

    def meaning(self, key: str) -> Field:
        """Return a key's field, with what the values show of its dimensions. Names that a transform made up are ""."""

    def example(self, keys: Iterable[str]) -> Batch:
        """Read a small batch of these keys and their masks."""


@dataclass(frozen=True)
class Transform(ABC):
    """A frozen dataclass of plain values, which a recipe file stores under the name of its class.

    Subclasses are public, so the methods that they override have underscores. Only the functions below call them.
    """

    def __post_init__(self) -> None:
        for option in fields(self):
            object.__setattr__(self, option.name, freeze(getattr(self, option.name)))

    @abstractmethod
    def _bind(self, schema: Schema) -> Step:
        """Make the step for these keys, or raise ValueError with a sentence in lower case that says what to change."""

    def _fit(self, upstream: Upstream) -> "Transform":
        """Return the same transform with what it must learn from the data filled in."""
        return self

    def _to_json(self) -> dict[str, Any]:
        return changed_options(self)

    @classmethod
    def _from_json(cls, options: dict[str, Any]) -> "Transform":
        return cls(**options)


def bind(transform: Transform, schema: Schema) -> Step:
    return transform._bind(schema)


def fit(transform: Transform, upstream: Upstream) -> Transform:
    return transform._fit(upstream)


def transform_to_json(transform: Transform) -> dict[str, Any]:
    return transform._to_json()


def transform_from_json(kind: type[Transform], options: dict[str, Any]) -> Transform:
    return kind._from_json(options)


def freeze(value: Any) -> Any:
    """Turn ranges, lists, arrays and the like into tuples, so that options compare, hash and save alike."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, slice):
        if value.stop is None or min(value.start or 0, value.stop) < 0:
            raise ValueError(f"{value} depends on the width. Give both its ends, counted from 0.")
        value = range(value.start or 0, value.stop, value.step or 1)
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        return value
    return tuple(map(freeze, sorted(value) if isinstance(value, Set) else value))


def changed_options(declaration: Any) -> dict[str, Any]:
    """Return the fields of a dataclass that differ from their defaults. Files hold only those, so defaults stay."""
    values = ((option, getattr(declaration, option.name)) for option in fields(declaration))
    return {
        option.name: value
        for option, value in values
        if (value is not None if option.default is None else value != option.default)
    }


def require_choice(name: str, value: object, choices: Iterable[object]) -> None:
    choices = list(choices)
    if value not in choices:
        raise ValueError(f"{name} must be {', '.join(map(repr, choices[:-1]))} or {choices[-1]!r}, not {value!r}.")


def at_least(least: int, name: str, value: Any) -> int:
    if not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return operator.index(value)
