"""The order of an epoch, and each rank's share of it. Pure functions of the seed, the epoch and a position."""

import hashlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

# Saved loader states are positions in this order. To change it, add a version and keep this one.
ORDER_VERSION = 1
PARTS_VERSION = 2  # of states whose ranks keep to their own parts, which older releases must refuse
_ROUNDS = 8
_MIN_SIDE = 16
_BLOCK = 16_384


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
