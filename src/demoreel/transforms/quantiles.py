"""Exact quantiles of more values than memory holds.

The first pass brackets each wanted rank between two values. The next pass counts what lies outside or on the
bracket's ends, and keeps what lies inside: all of it if it fits, or else a sketch that gives a tighter bracket.
Chance decides only how many passes are made, never the result.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np

from demoreel.errors import DataError

Blocks = Callable[[], Iterable[np.ndarray]]
_Ends = tuple[float, float]

_CHUNK_VALUES = 1 << 19
_LEAST_ROWS = 2048  # in a chunk or a sketch, wherever each dimension costs Python calls of its own
_SIGMAS = 5
_MOST_PASSES = 32


def chunks(blocks: Blocks, dimensions: range, least_rows: int = 1) -> Iterator[np.ndarray]:
    """Make one pass over the values, as float64 arrays [dimensions, rows] in which all that is not finite is NaN.

    Each is valid until the next is taken. They do not depend on where the blocks end, so neither does rounding.
    """
    size = max(least_rows, _CHUNK_VALUES // max(1, len(dimensions)))
    chunk, filled = np.empty((len(dimensions), size)), 0
    for block in blocks():
        rest = block.reshape(len(block), math.prod(block.shape[1:]))[:, dimensions.start : dimensions.stop]
        while len(rest):
            part, rest = rest[: size - filled], rest[size - filled :]
            chunk[:, filled : filled + len(part)] = part.T
            filled += len(part)
            if filled == size:
                yield _without_infinities(chunk)
                filled = 0
    if filled:
        yield _without_infinities(chunk[:, :filled])


def _without_infinities(chunk: np.ndarray) -> np.ndarray:
    chunk[np.isinf(chunk)] = np.nan
    return chunk


class Sketch:
    """Keeps all rows (the last axis) while they fit, and from then on every so many in sorted order.

    This is the summary of Munro and Paterson, with random offsets. It places a rank tens of times more closely than a
    random sample of its size, which is what lets a second pass suffice when there is room for few rows.
    """

    def __init__(self, capacity: int, seed: int = 0) -> None:
        self.seen = self._summarized = 0
        self._capacity = capacity
        self._waiting: list[np.ndarray] = []
        self._by_weight: dict[int, np.ndarray] = {}  # each value stands for this many
        self._variance = 0.0  # at most, of a rank that is read from the sketch
        self._random = np.random.default_rng(seed)

    @property
    def is_complete(self) -> bool:
        return self.seen <= self._capacity

    def add(self, chunk: np.ndarray) -> None:
        self.seen += chunk.shape[1]
        self._waiting.append(chunk.copy())
        if self.seen - self._summarized > self._capacity:
            self._summarize()

    def take_sorted(self) -> np.ndarray:
        """Hand over the rows that are not yet summarized, ascending with NaN last, and let go of them."""
        values, self._waiting = np.concatenate(self._waiting, axis=1), []
        values.sort(axis=1)
        return values

    def brackets(self, ranks: np.ndarray) -> Iterator[list[_Ends]]:
        """Yield for each dimension two values that almost surely enclose each of its `ranks` and the next rank."""
        if self._waiting:
            self._summarize()
        parts = self._by_weight
        weights = np.concatenate([np.full(part.shape[1], weight) for weight, part in parts.items()])
        margin = _SIGMAS * math.sqrt(self._variance)
        for dimension, own in enumerate(ranks):
            values = np.concatenate([part[dimension] for part in parts.values()])
            order = values.argsort(kind="stable")[: np.count_nonzero(~np.isnan(values))]
            up_to, ends = weights[order].cumsum(), np.concatenate([[-math.inf], values[order], [math.inf]])
            lows, highs = ends[up_to.searchsorted(own - margin)], ends[up_to.searchsorted(own + 2 + margin) + 1]
            yield list(zip(lows.tolist(), highs.tolist(), strict=True))

    def clear(self) -> None:
        """Let go of the summary, whose memory the next pass needs."""
        self._by_weight = {}

    def _summarize(self) -> None:
        values, stride, self._summarized = self.take_sorted(), 4, self.seen
        while values.shape[1] > stride * max(self._capacity // 2, 16):
            stride *= 2
        values, weight = self._every(stride, values, 1), stride
        while weight in self._by_weight:
            values = np.concatenate([values, self._by_weight.pop(weight)], axis=1)
            values.sort(axis=1)
            values, weight = self._every(2, values, weight), 2 * weight
        self._by_weight[weight] = values

    def _every(self, stride: int, values: np.ndarray, weight: int) -> np.ndarray:
        self._variance += (stride * weight) ** 2 / 4
        return values[:, self._random.integers(stride) :: stride].copy()


def exact_quantiles(
    blocks: Blocks, sketch: Sketch, counts: np.ndarray, levels: Sequence[float], held: int
) -> np.ndarray:
    """Find quantiles [dimensions, levels] by NumPy's linear rule, from a first pass's `sketch` and `counts`."""
    if not counts.any():
        return np.full((len(counts), len(levels)), np.nan)
    last = np.maximum(counts - 1, 0)[:, None]
    positions = last * np.array(levels)
    lower = positions.astype(np.int64)
    ranks = np.stack([lower, np.minimum(lower + 1, last)], axis=-1)

    # Very many dimensions go in groups, since a sketch of a few rows brackets nothing.
    group = len(counts) if sketch.is_complete else max(1, held // min(sketch.seen, 4 * _LEAST_ROWS))
    found = np.empty(ranks.shape)
    for start in range(0, len(counts), group):
        dimensions = range(start, min(start + group, len(counts)))
        if group < len(counts):
            sketch = Sketch(held // len(dimensions))
            for chunk in chunks(blocks, dimensions):
                sketch.add(chunk)
        part = slice(start, dimensions.stop)
        found[part] = _select(blocks, dimensions, sketch, counts[part], ranks[part], held)

    below, above, weight = found[..., 0], found[..., 1], positions - lower
    return np.where(weight < 0.5, below + (above - below) * weight, above - (above - below) * (1 - weight))


def _select(
    blocks: Blocks, dimensions: range, sketch: Sketch, counts: np.ndarray, ranks: np.ndarray, held: int
) -> np.ndarray:
    """Find the values at `ranks` [dimensions, levels, 2]."""
    if sketch.is_complete:
        return np.take_along_axis(sketch.take_sorted(), ranks.reshape(len(ranks), -1), 1).reshape(ranks.shape)
    found = np.full(ranks.shape, np.nan)
    searches = {
        (dimension, level, side): ends
        for dimension, own in enumerate(sketch.brackets(ranks[..., 0]))
        for level, ends in enumerate(own if counts[dimension] else ())
        for side in (0, 1)
    }
    sketch.clear()
    least_rows = max(_LEAST_ROWS, min(held // len(dimensions), 4 * _LEAST_ROWS))
    for attempt in range(1, _MOST_PASSES):
        distinct = {(slot[0], ends) for slot, ends in searches.items()}
        capacity = max(_LEAST_ROWS, held // max(1, len(distinct)))
        brackets = {(dimension, ends): _Bracket(ends, Sketch(capacity, attempt)) for dimension, ends in distinct}
        for chunk in chunks(blocks, dimensions, least_rows) if brackets else ():
            for (dimension, _), bracket in brackets.items():
                bracket.add(chunk[dimension])
        for slot, ends in list(searches.items()):
            outcome = brackets[slot[0], ends].find(ranks.item(slot), ranks.item(*slot[:2], 0))
            if isinstance(outcome, tuple):
                searches[slot] = outcome
            else:
                found[slot] = outcome
                del searches[slot]
        if not searches:
            return found
    raise DataError("The values changed while their quantiles were measured. Try again once nothing writes to them.")


class _Bracket:
    """One pass over one dimension. Values equal to an end are only counted, so ties take no memory."""

    def __init__(self, ends: _Ends, inside: Sketch) -> None:
        self._low, self._high = ends
        self._inside = inside
        self._below_low = self._up_to_low = self._up_to_high = 0

    def add(self, values: np.ndarray) -> None:
        below_low, up_to_high = values < self._low, values <= self._high
        enclosed = values[up_to_high ^ below_low]
        below = int(np.count_nonzero(below_low))
        self._below_low += below
        self._up_to_low += below + int(np.count_nonzero(enclosed == self._low))
        self._up_to_high += below + len(enclosed)
        if len(inside := enclosed[(enclosed > self._low) & (enclosed < self._high)]):
            self._inside.add(inside[None])

    def find(self, rank: int, aim: int) -> float | _Ends:
        """Return the value at `rank`, or the bracket to try next. Ranks that share an `aim` share that bracket."""
        if rank < self._below_low:
            return -math.inf, self._low
        if rank < self._up_to_low:
            return self._low
        if rank >= self._up_to_high:
            return self._high, math.inf
        if rank >= self._up_to_low + self._inside.seen:
            return self._high
        if self._inside.is_complete:
            return self._sorted_inside.item(rank - self._up_to_low)
        [[(low, high)]] = self._inside.brackets(np.array([[aim - self._up_to_low]]))
        return max(low, self._low), min(high, self._high)

    @cached_property
    def _sorted_inside(self) -> np.ndarray:
        return self._inside.take_sorted()
