"""Sample numbers in, rows and masks out: integer arithmetic on a whole batch, with no I/O.

Every loader's windows are a choice at each of four stages:

    anchors   which steps are samples        `AnchorIndex`
    clock     which step each slot wants     `Clock`
    limit     the last step that is real     the episode's last, or the sample's goal
    fill      what a slot outside reads      the edge, or the nearest real slot
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

# What a clock asks for when a slot lies before or after its episode and it cannot say how far.
BEFORE, AFTER = -1, 2**62
_FEW_SAMPLES = 128  # a binary search finds so many sooner than the guide's several calls do


@dataclass(frozen=True)
class AnchorIndex:
    """The steps that are samples, as stretches of consecutive steps. Memory grows with stretches, not with steps."""

    episodes: np.ndarray  # the episode of each stretch
    ends: np.ndarray  # one past the number of each stretch's last sample
    shifts: np.ndarray  # a sample's number minus its step

    @classmethod
    def of(cls, episodes: np.ndarray, first_steps: np.ndarray | int, counts: np.ndarray) -> "AnchorIndex":
        ends = np.cumsum(counts, dtype=np.int64)
        return cls(episodes, ends, ends - counts - first_steps)

    def __len__(self) -> int:
        return self.ends.item(-1) if len(self.ends) else 0

    def locate(self, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Find the episode [B] and the step [B] of `samples` [B]."""
        stretches = self._search(samples) if len(samples) <= _FEW_SAMPLES else self._look_up(samples)
        return self.episodes[stretches], samples - self.shifts[stretches]

    def only(self, kept: np.ndarray) -> "AnchorIndex":
        """Keep the samples for which the mask `kept` is true."""
        samples = np.flatnonzero(kept)
        firsts = np.flatnonzero((np.diff(samples, prepend=-2) > 1) | np.isin(samples, self.ends))
        return AnchorIndex.of(*self.locate(samples[firsts]), np.diff(firsts, append=len(samples)))

    def _search(self, samples: np.ndarray) -> np.ndarray:
        return self.ends.searchsorted(samples, side="right")

    def _look_up(self, samples: np.ndarray) -> np.ndarray:
        """Unlike a search of shuffled samples, this takes no more steps as the stretches grow in number."""
        bits, guide = self._guide
        stretches = guide[samples >> bits]
        stretches += self.ends[stretches] <= samples
        further = np.flatnonzero(self.ends[stretches] <= samples)  # past a stretch that is shorter than most
        stretches[further] = self._search(samples[further])
        return stretches

    @cached_property
    def _guide(self) -> tuple[int, np.ndarray]:
        """The stretch of every `2**bits`-th sample. There are at most two of those to a stretch."""
        bits = max(1, len(self) // len(self.ends)).bit_length() - 1
        return bits, self._search(np.arange(0, len(self), 1 << bits))

    def __reduce__(self) -> tuple[type, tuple[np.ndarray, ...]]:
        return AnchorIndex, (self.episodes, self.ends, self.shifts)  # without the guide

    def episode_ends(self) -> np.ndarray:
        """Return 0, and then the end of each episode that has samples. An episode may be selected twice in a row."""
        first_steps = np.append(0, self.ends[:-1]) - self.shifts
        is_last = (np.diff(self.episodes) != 0) | (np.diff(first_steps) <= 0)
        return np.unique([0, *self.ends[:-1][is_last], len(self)])


class Clock(Protocol):
    def wanted(self, episodes: np.ndarray, origins: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the step [B, T] that each slot wants, perhaps outside the episode, and a mask of those that miss."""
        ...


@dataclass(frozen=True)
class StepClock:
    offsets: np.ndarray  # [T]

    def wanted(self, episodes: np.ndarray, origins: np.ndarray) -> tuple[np.ndarray, None]:
        return origins[:, None] + self.offsets, None


class Plan(NamedTuple):
    rows: np.ndarray  # [B, T], numbered through the whole column
    is_pad: np.ndarray  # [B, T]


@dataclass(frozen=True)
class Planner:
    """Plans one window over one column, whose episode `e` has the rows `starts[e]` to `starts[e + 1]`."""

    starts: np.ndarray
    clock: Clock
    hold: bool = False
    shifts: np.ndarray | None = None  # [W]; the plan then has W * T slots

    def plan(self, episodes: np.ndarray, origins: np.ndarray, limits: np.ndarray | None = None) -> Plan:
        """Plan a batch from three arrays [B]. `limits` are the last steps that are real, if not the episodes' own."""
        if self.shifts is None:
            return self._plan(episodes, origins, limits)
        size, count = len(origins), len(self.shifts)
        shifted = np.maximum(origins[:, None] + self.shifts, 0).reshape(-1)
        plan = self._plan(episodes.repeat(count), shifted, None if limits is None else limits.repeat(count))
        return Plan(*(part.reshape(size, count * part.shape[1]) for part in plan))

    def _plan(self, episodes: np.ndarray, origins: np.ndarray, limits: np.ndarray | None) -> Plan:
        first = self.starts[episodes][:, None]
        last = self.starts[episodes + 1][:, None] - first - 1
        if limits is not None:
            last = np.minimum(last, limits[:, None])
        wanted, missed = self.clock.wanted(episodes, origins)
        steps = np.maximum(wanted, 0)
        np.minimum(steps, last, out=steps)
        outside = steps != wanted
        if self.hold:
            steps = _hold_nearest(steps, outside)
        return Plan(steps + first, outside if missed is None else outside | missed)


def _hold_nearest(steps: np.ndarray, outside: np.ndarray) -> np.ndarray:
    """Slots outside read the nearest real slot's step. A window with no real slot keeps the edge."""
    earliest = np.where(outside, AFTER, steps).min(axis=1, keepdims=True)
    latest = np.where(outside, BEFORE, steps).max(axis=1, keepdims=True)
    return np.where(latest == BEFORE, steps, np.minimum(np.maximum(steps, earliest), latest))
