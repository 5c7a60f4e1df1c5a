"""The order of an epoch, and each rank's share of it. Pure functions of the seed, the epoch and a position."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise

import numpy as np

from demoreel.transforms.draws import Draws

# Saved loader states are positions in this order. To change it, add a version and keep this one.
ORDER_VERSION = 1
PARTS_VERSION = 2  # of states whose ranks keep to their own parts, which older releases must refuse
POOL_VERSION = 3  # of states with a pool
_ROUNDS = 8
_MIN_SIDE = 16
_BLOCK = 16_384
_FEWEST_ARRIVALS = 1024  # that are worked out at once


class Shuffle:
    """A random permutation of `range(count)` that is computed where needed, not stored.

    It is a Feistel network: a position is a cell of a square grid, and each round moves one coordinate by a random
    amount that depends on the other. The amounts come from SHAKE-256, so no NumPy release can change them.
    """

    def __init__(self, count: int, seed: int | str, epoch: int) -> None:
        self._count = count
        self._side = max(_MIN_SIDE, math.isqrt(max(count, 1) - 1) + 1)
        stream = hashlib.shake_256(f"demoreel order {ORDER_VERSION} {count} {seed} {epoch}".encode())
        random = np.frombuffer(stream.digest(8 * _ROUNDS * self._side), "<u8")
        self._moves = (random % np.uint64(self._side)).astype(np.int64).reshape(_ROUNDS, self._side)
        self._wrapped = np.arange(2 * self._side) % self._side  # a look-up is several times faster than `%`

    def __call__(self, positions: np.ndarray) -> np.ndarray:
        samples = self._scramble(positions)
        outside = np.flatnonzero(samples >= self._count)
        while outside.size:  # the grid is a little larger than `count`: walk on until back inside
            samples[outside] = self._scramble(samples[outside])
            outside = outside[samples[outside] >= self._count]
        return samples

    def _scramble(self, cells: np.ndarray) -> np.ndarray:
        left = cells // self._side
        right = cells - left * self._side
        for moves in self._moves:
            left, right = right, self._wrapped.take(left + moves.take(right))
        return left * self._side + right


class Shuffles:
    """Several shuffles in one table. Each position goes through the one that `which` names for it, all in one pass."""

    def __init__(self, shuffles: Sequence[Shuffle]) -> None:
        self._counts = np.array([one._count for one in shuffles])
        self._sides = np.array([one._side for one in shuffles])
        self._firsts = self._sides.cumsum() - self._sides
        self._moves = np.concatenate([one._moves for one in shuffles], axis=1)

    def __call__(self, which: np.ndarray, positions: np.ndarray) -> np.ndarray:
        samples, counts = self._scramble(which, positions), self._counts[which]
        outside = np.flatnonzero(samples >= counts)
        while outside.size:
            samples[outside] = self._scramble(which[outside], samples[outside])
            outside = outside[samples[outside] >= counts[outside]]
        return samples

    def _scramble(self, which: np.ndarray, cells: np.ndarray) -> np.ndarray:
        sides, firsts = self._sides[which], self._firsts[which]
        left, right = np.divmod(cells, sides)
        for moves in self._moves:
            left, right = right, (left + moves.take(firsts + right)) % sides
        return left * sides + right


class BlockShuffle:
    """A permutation that keeps runs of `block` consecutive samples together. Their borders move with each epoch."""

    def __init__(self, count: int, seed: int | str, epoch: int, block: int) -> None:
        self._count, self._block = count, block
        self._blocks = Shuffle(count // block, seed, epoch)
        self._turn = Shuffle(count, seed, epoch)(np.zeros(1, np.int64))

    def __call__(self, positions: np.ndarray) -> np.ndarray:
        blocks, within = np.divmod(positions, self._block)
        whole = blocks < self._count // self._block  # the short block at the end stays there
        blocks[whole] = self._blocks(blocks[whole])
        return (blocks * self._block + within + self._turn) % self._count


def order_of(samples: range, seed: int | str | None, epoch: int, block: int = 1) -> Callable[[np.ndarray], np.ndarray]:
    """Make the function that maps positions in an epoch to these samples. With no seed they stay in order."""
    if seed is None:
        return lambda positions: samples.start + samples.step * positions
    shuffle = BlockShuffle(len(samples), seed, epoch, block) if block > 1 else Shuffle(len(samples), seed, epoch)
    return lambda positions: samples.start + samples.step * shuffle(positions)


@dataclass(frozen=True)
class RankShare:
    """What one rank takes of the positions from `start` to `count`: as many as each other rank.

    Of the positions that the ranks use up in one step, it takes every `world_size`-th, or one piece if `in_one_piece`.
    If the samples are cut into `parts`, all numbers are of the ranks that share the part `part`.
    """

    count: int
    start: int
    rank: int
    world_size: int
    batch_size: int
    drop_last: bool
    in_one_piece: bool = False
    part: int = 0
    parts: int = 1

    @property
    def samples(self) -> int:
        samples = (self.count - self.start) // self.world_size
        return samples - samples % self.batch_size if self.drop_last else samples

    def __len__(self) -> int:
        return -(-self.samples // self.batch_size)

    def position_after(self, batches: int) -> int:
        """Tell how far the ranks of all parts have come when each has been handed so many batches."""
        return self.parts * (self.start + self.world_size * min(batches * self.batch_size, self.samples))

    def batches(self, order: Callable[[np.ndarray], np.ndarray]) -> Iterator[np.ndarray]:
        block = self.batch_size * max(1, _BLOCK // self.batch_size)
        for first in range(0, self.samples, block):
            own = np.arange(first, min(first + block, self.samples), dtype=np.int64)
            samples = order(self.start + self._positions(own))
            for start in range(0, len(samples), self.batch_size):
                yield samples[start : start + self.batch_size]

    def _positions(self, own: np.ndarray) -> np.ndarray:
        if not self.in_one_piece:
            return self.rank + self.world_size * own
        before = own - own % self.batch_size  # how many each rank has had in earlier steps
        return (self.world_size - 1) * before + self.rank * np.minimum(self.batch_size, self.samples - before) + own


class Spans:
    """Spans of consecutive numbers, laid end to end. Calling it maps positions among them to those numbers."""

    def __init__(self, starts: np.ndarray, lengths: np.ndarray) -> None:
        self._ends = np.cumsum(lengths, dtype=np.int64)
        self._shifts = starts + lengths - self._ends

    def __call__(self, positions: np.ndarray) -> np.ndarray:
        return positions + self._shifts[self.span_at(positions)]

    def span_at(self, positions: np.ndarray) -> np.ndarray:
        return self._ends.searchsorted(positions, side="right")


def shuffle_runs(edges: np.ndarray, seed: int | str, epoch: int) -> Spans:
    """Put in a random order the runs that lie between these edges. `BlockShuffle` does so for runs of one length."""
    order = Shuffle(len(edges) - 1, seed, epoch)(np.arange(len(edges) - 1))
    return Spans(edges[order], np.diff(edges)[order])


@dataclass(frozen=True)
class Departures:
    """The order in which `count` samples leave a pool that they enter one by one, as the numbers of their arrivals.

    Time is counted in arrivals. Each sample stays for a random time of up to twice `size`, so the pool holds `size` on
    average, and any moment's departures come from the last `2 * size` arrivals. No sample stays longer, so any place
    in the order can be found without going through all before it.

    Nothing leaves before `first` have come. From there the pool grows by about one sample for each that leaves. What is
    left when the last has come leaves in a uniformly random order.
    """

    size: int
    first: int
    seed: int | str
    epoch: int
    count: int
    name: str  # tells apart the pools of one epoch

    def from_place(self, start: int) -> Iterator[np.ndarray]:
        """Yield the order, piece by piece, without its first `start`."""
        return (leaving for leaving, _, _ in self._steps(start))

    def left_after(self, gone: int) -> tuple[np.ndarray, int]:
        """Tell which are left when so many are gone: those in the ascending array, and all from the number on."""
        leaving, waiting, arrived = next(self._steps(gone))
        return np.sort(np.concatenate([leaving, waiting])), arrived

    def _steps(self, start: int) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
        """Yield those that leave in each stretch of time, those that then wait, and how many have arrived."""
        now = start  # fewer than `start` have left by then
        waiting = np.arange(max(0, now - 3 * self.size), now)
        waiting = waiting[self._times(waiting) >= now]
        skipped = len(waiting)
        while True:
            stop = min(self.count, now + max(self.size, _FEWEST_ARRIVALS))
            waiting = np.concatenate([waiting, np.arange(now, stop)])
            times = self._times(waiting)
            leaves = times < (stop if stop < self.count else math.inf)
            leaving, waiting = waiting[leaves][times[leaves].argsort(kind="stable")], waiting[~leaves]
            if skipped <= len(leaving):
                yield leaving[skipped:], waiting, stop
            if stop == self.count:
                return
            now, skipped = stop, max(0, skipped - len(leaving))

    def _times(self, arrivals: np.ndarray) -> np.ndarray:
        share, other, last = Draws(0, self.epoch, arrivals).uniform(f"pool {self.seed} {self.name}", 3).T
        begin = np.maximum(arrivals, self.first)
        # The first samples stay as long as those found in a pool that is in full flow, or it would overfill.
        share = np.where(arrivals < self.first, np.minimum(share, other), share)
        times = begin + 2 * np.minimum(begin, self.size) * share
        return np.where(times < self.count, times, self.count + last)


class PoolShare:
    """What one rank takes of a stream of runs: one stretch, which passes through a pool of its own.

    `turns` has the number of ranks, and the position at which they began, for each time that the epoch was begun or
    resumed with another number. The last turn is this one. Each divides what the one before left of the stream.
    """

    def __init__(
        self, share: RankShare, turns: Sequence[tuple[int, int]], departures: Callable[[int, str], Departures]
    ) -> None:
        self._share, self._earlier = share, list[Spans]()
        for number, ((ranks, began), (_, ended)) in enumerate(pairwise(turns)):
            each, starts, lengths = (share.count - began) // ranks, [], []
            for rank in range(ranks):
                scattered, rest = departures(each, f"{number} {rank}").left_after((ended - began) // ranks)
                starts += [rank * each + scattered, [rank * each + rest]]
                lengths += [np.ones_like(scattered), [each - rest]]
            spare = [ranks * each], [(share.count - began) % ranks]
            self._earlier.insert(0, Spans(np.concatenate([*starts, spare[0]]), np.concatenate([*lengths, spare[1]])))
        ranks, began = turns[-1]
        self._own = departures((share.count - began) // ranks, f"{len(turns) - 1} {share.rank}")
        self._gone = (share.start - began) // ranks

    def batches(self) -> Iterator[np.ndarray]:
        """Yield the positions in the stream of each batch's samples."""
        size, count, ready = self._share.batch_size, self._share.samples, np.empty(0, np.int64)
        order = self._own.from_place(self._gone)
        for served in range(0, count, size):
            wanted = min(size, count - served)
            while len(ready) < wanted:
                ready = np.concatenate([ready, self._in_stream(next(order))])
            yield ready[:wanted]
            ready = ready[wanted:]

    def runs(self, stream: Spans) -> Iterator[np.ndarray]:
        """Yield the positions of each run's samples, without those that are already served.

        The runs that fill the pool at first come in the order in which batches need them, so that the first batch
        waits only for its own. The others come in the order of arrival.
        """
        scattered, arrived = self._own.left_after(self._gone)
        runs = self._arriving_runs(stream, scattered, arrived)
        count = len(np.unique(stream.span_at(self._in_stream(scattered))))
        filling = {int(stream.span_at(run[0])): run for run in islice(runs, count)}
        pieces = islice(self._own.from_place(self._gone), 2)  # the first may be all but over
        leaving = self._in_stream(np.concatenate(list(pieces)))
        yield from (filling.pop(span) for span in stream.span_at(leaving).tolist() if span in filling)
        yield from filling.values()
        yield from runs

    def _arriving_runs(self, stream: Spans, scattered: np.ndarray, rest: int) -> Iterator[np.ndarray]:
        run = self._in_stream(scattered)
        for first in range(rest, self._own.count + 1, _BLOCK):
            run = np.concatenate([run, self._in_stream(np.arange(first, min(first + _BLOCK, self._own.count)))])
            *whole, run = np.split(run, np.flatnonzero(np.diff(stream.span_at(run))) + 1)
            yield from whole
        if len(run):
            yield run

    def _in_stream(self, arrivals: np.ndarray) -> np.ndarray:
        positions = self._share.rank * self._own.count + arrivals
        for left in self._earlier:
            positions = left(positions)
        return positions
