"""Sample numbers in, rows and masks out: integer arithmetic on a whole batch, with no I/O.

Every loader's windows are a choice at each of four stages:

    anchors   which steps are samples        `Anchors`
    clock     which step each slot wants     `Clock`
    limit     the last step that is real     `last`, one per sample
    fill      what a slot outside reads      `Fill`
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np


@dataclass(frozen=True)
class Anchors:
    """The steps that are samples, as stretches of consecutive steps. Memory grows with stretches, not with steps."""

    episodes: np.ndarray  # the episode of each stretch
    ends: np.ndarray  # one past the number of each stretch's last sample
    shifts: np.ndarray  # a sample's number minus its step

    @classmethod
    def of_stretches(cls, episodes: np.ndarray, first_steps: np.ndarray | int, counts: np.ndarray) -> "Anchors":
        ends = np.cumsum(counts, dtype=np.int64)
        return cls(episodes, ends, ends - counts - first_steps)

    def __len__(self) -> int:
        return self.ends.item(-1) if len(self.ends) else 0

    def locate(self, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The episode [B] and step [B] of `samples` [B]."""
        stretches = self.ends.searchsorted(samples, side="right")
        return self.episodes[stretches], samples - self.shifts[stretches]


class Clock(Protocol):
    def wanted(self, episodes: np.ndarray, origins: np.ndarray) -> np.ndarray:
        """The step [B, T] that each slot asks for. It may lie outside the episode."""
        ...


@dataclass(frozen=True)
class StepClock:
    offsets: np.ndarray  # [T]

    def wanted(self, episodes: np.ndarray, origins: np.ndarray) -> np.ndarray:
        return origins[:, None] + self.offsets


# From the wanted steps [B, T] and the last real step [B, 1], the step [B, T] that each slot reads.
Fill = Callable[[np.ndarray, np.ndarray], np.ndarray]


def edge_fill(wanted: np.ndarray, last: np.ndarray) -> np.ndarray:
    steps = np.maximum(wanted, 0)
    return np.minimum(steps, last, out=steps)


class Plan(NamedTuple):
    rows: np.ndarray  # [B, T], numbered through the whole column
    is_pad: np.ndarray  # [B, T]


@dataclass(frozen=True)
class Planner:
    """Plans one window over one column, whose episode `e` has the rows `starts[e]` to `starts[e + 1]`."""

    starts: np.ndarray
    clock: Clock
    fill: Fill = edge_fill

    def plan(self, episodes: np.ndarray, origins: np.ndarray) -> Plan:
        first = self.starts[episodes][:, None]
        last = self.starts[episodes + 1][:, None] - first - 1
        wanted = self.clock.wanted(episodes, origins)
        steps = self.fill(wanted, last)
        return Plan(steps + first, steps != wanted)
