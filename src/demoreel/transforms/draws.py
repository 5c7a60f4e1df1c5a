"""Random numbers that follow from a seed, an epoch and a sample's number, however samples are batched or shared."""

import hashlib
from dataclasses import dataclass

import numpy as np

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Draws:
    """The randomness of one batch. Saved loader states rely on these numbers staying as they are."""

    seed: int
    epoch: int
    samples: np.ndarray

    def part(self, which: slice | np.ndarray) -> "Draws":
        return Draws(self.seed, self.epoch, self.samples[which])

    def uniform(self, purpose: object, count: int) -> np.ndarray:
        """Draw `count` numbers in [0, 1) for each sample, [B, count]. Each purpose has a stream of its own."""
        stream = hashlib.blake2b(f"{self.seed} {self.epoch} {purpose}".encode(), digest_size=8).digest()
        keys = _split_mix(np.frombuffer(stream, "<u8") + self.samples.astype(np.uint64) * _GOLDEN)
        bits = _split_mix(keys[:, None] + np.arange(1, count + 1, dtype=np.uint64) * _GOLDEN)
        return (bits >> np.uint64(11)) * 2.0**-53

    def integers(self, purpose: object, low: np.ndarray | int, high: np.ndarray) -> np.ndarray:
        """Draw one whole number from `low` to `high`, both included, for each sample."""
        return low + (self.uniform(purpose, 1)[:, 0] * (high - low + 1)).astype(np.int64)


def _split_mix(bits: np.ndarray) -> np.ndarray:
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
