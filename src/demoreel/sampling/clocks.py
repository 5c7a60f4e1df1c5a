"""How a dataset's steps lie in time, and the clocks of windows that count in time rather than in steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from demoreel.dataset.column import starts_of
from demoreel.dataset.description import RATE_SLACK
from demoreel.dataset.view import View
from demoreel.errors import DataError
from demoreel.sampling.plan import AFTER, BEFORE, Clock, StepClock

_SLACK_SECONDS = 1e-6  # a few times the rounding of Unix time in float64
_SLACK_STEPS = 1e-3  # of a fixed rate, which may have been measured or rounded
_EVEN = 0.01


@dataclass(frozen=True)
class Timestamps:
    """The recorded time of every step. Episodes lie one after another on one axis, so that one search serves all."""

    starts: np.ndarray
    times: np.ndarray
    slack: float  # times that differ by less are equal but for rounding
    period: float  # the usual time between steps
    is_even: bool  # nearly every step takes that long

    @classmethod
    def of(cls, episodes: Sequence[np.ndarray], period: float | None = None) -> "Timestamps":
        """Lay out each episode's times, which are float64 seconds that do not decrease."""
        starts, recorded = starts_of([len(times) for times in episodes]), np.concatenate(episodes)
        slack = _SLACK_SECONDS
        # Rounding shows in the values, not the dtype: files widen float32 times. Whole seconds were never rounded.
        if (recorded.astype(np.float32) == recorded).all() and (recorded % 1).any():
            slack = max(slack, 2 * float(np.spacing(np.float32(np.abs(recorded).max()))))
        steps = np.concatenate([np.diff(times) for times in episodes])
        median = float(np.median(steps[steps > 0])) if (steps > 0).any() else 0.0
        usual = steps[np.abs(steps - median) <= _EVEN * median + slack]
        if period is None:  # the mean, in which the rounding of each time cancels
            period = float(usual.mean()) if len(usual) else median
        present = [times for times in episodes if len(times)]
        begins = np.cumsum([0, *(times[-1] - times[0] + 1 for times in present)])
        laid_out = [times - times[0] + begin for times, begin in zip(present, begins, strict=False)]
        return cls(
            starts,
            np.concatenate(laid_out or [recorded]),
            min(slack, period / 4 or slack),
            period,
            len(usual) >= (1 - _EVEN) * len(steps),
        )

    @property
    def rate(self) -> float:
        """Steps per second: the usual rate, or the mean one where jitter makes that higher."""
        lengths = np.diff(self.starts)
        firsts, lasts = self.starts[:-1][lengths > 0], self.starts[1:][lengths > 0] - 1
        return max(1 / self.period, float((lasts - firsts).sum() / (self.times[lasts] - self.times[firsts]).sum()))

    def hops(self, rate: float, offsets: np.ndarray) -> Clock:
        lengths, gap = np.diff(self.starts), max(1 / rate - self.slack, self.slack)
        nowhere = len(self.times)
        later = self.times.searchsorted(self.times + gap, side="left")
        earlier = self.times.searchsorted(self.times - gap, side="right") - 1
        later[later >= self.starts[1:].repeat(lengths)] = nowhere
        earlier[earlier < self.starts[:-1].repeat(lengths)] = nowhere
        return _HopClock(self.starts, np.append(later, nowhere), np.append(earlier, nowhere), offsets)

    def nearest(self, seconds: np.ndarray, tolerance: float | None) -> Clock:
        return _NearestClock(self, seconds, tolerance)

    def steps_before_end(self, seconds: float, episodes: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Count the steps of each episode that lie at least `seconds` before its last."""
        first = self.starts[episodes]
        latest = self.times[first + lengths - 1] - seconds + self.slack
        return (self.times.searchsorted(latest, side="right") - first).clip(0, lengths)


@dataclass(frozen=True)
class FixedRate:
    """The counterpart of `Timestamps` for steps that have a rate and no recorded times."""

    period: float
    is_even: ClassVar[bool] = True

    @property
    def rate(self) -> float:
        return 1 / self.period

    def hops(self, rate: float, offsets: np.ndarray) -> Clock:
        return StepClock(offsets * max(1, self._steps_in(1 / rate)))

    def nearest(self, seconds: np.ndarray, tolerance: float | None) -> Clock:
        steps = np.ceil(seconds / self.period - 0.5 - _SLACK_STEPS)  # of two as near, the earlier
        off = np.abs(steps * self.period - seconds)
        if tolerance is not None and off.max() > tolerance + _SLACK_SECONDS:
            raise ValueError(
                f"at {1 / self.period:g} fps, no step is within {tolerance:g} s of {seconds[off.argmax()]:g} s. "
                "Choose other seconds, or a wider tolerance."
            )
        return StepClock(steps.astype(np.int64))

    def steps_before_end(self, seconds: float, episodes: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        return (lengths - self._steps_in(seconds)).clip(0)

    def _steps_in(self, seconds: float) -> int:
        return max(0, math.ceil(seconds / self.period - _SLACK_STEPS))


Timing = Timestamps | FixedRate


@dataclass(frozen=True)
class _HopClock:
    starts: np.ndarray
    # The row that one hop from each row lands on. One past the last row stands for nowhere, and leads to itself.
    later: np.ndarray
    earlier: np.ndarray
    offsets: np.ndarray

    def wanted(self, episodes: np.ndarray, origins: np.ndarray) -> tuple[np.ndarray, None]:
        first, nowhere = self.starts[episodes], len(self.later) - 1
        ahead = self._landings(self.later, first + origins, self.offsets.max())
        behind = self._landings(self.earlier, first + origins, -self.offsets.min())
        landings = np.array([*behind[:0:-1], *ahead])
        rows = landings[(self.offsets + len(behind) - 1).clip(0, len(landings) - 1)].T
        return np.where(rows == nowhere, np.where(self.offsets < 0, BEFORE, AFTER), rows - first[:, None]), None

    @staticmethod
    def _landings(table: np.ndarray, rows: np.ndarray, hops: int) -> list[np.ndarray]:
        landings = [rows]
        for hop in range(hops):
            landings.append(table[landings[-1]])
            if hop % 64 == 63 and (landings[-1] == len(table) - 1).all():
                break
        return landings


@dataclass(frozen=True)
class _NearestClock:
    recorded: Timestamps
    seconds: np.ndarray
    tolerance: float | None

    def wanted(self, episodes: np.ndarray, origins: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        times, slack = self.recorded.times, self.recorded.slack
        first, last = self.recorded.starts[episodes][:, None], self.recorded.starts[episodes + 1][:, None] - 1
        own = first + origins[:, None]
        targets = times[own] + self.seconds
        later = times.searchsorted(targets).clip(first, last)
        earlier = np.maximum(later - 1, first)
        rows = np.where(targets - times[earlier] <= times[later] - targets + slack, earlier, later)
        rows = np.where(times[rows] == times[own], own, rows)  # of steps that share a time, the sample's own
        half = self.recorded.period / 2
        steps = np.where(targets < times[first] - max(half - slack, slack), BEFORE, rows - first)
        steps = np.where(targets > times[last] + half + slack, AFTER, steps)
        return steps, None if self.tolerance is None else np.abs(times[rows] - targets) > self.tolerance + slack


class StepRate(NamedTuple):
    """What a recipe keeps of its data's timing."""

    fps: float | None
    is_even: bool = True

    @classmethod
    def of(cls, timing: Timing, declared_fps: float | None) -> "StepRate":
        if not timing.period or (declared_fps and abs(declared_fps * timing.period - 1) < 1e-3):
            return cls(declared_fps, timing.is_even)
        return cls(1 / timing.period, timing.is_even)

    def differs_from(self, other: "StepRate") -> bool:
        """Tell whether both rates are known, and are further apart than two measurements of one would be."""
        return bool(self.fps and other.fps and abs(self.fps / other.fps - 1) > RATE_SLACK)


def timing_of(data: View) -> Timing:
    """Read a dataset's timestamps if it has any, and otherwise go by its rate."""
    source = data.source
    if source.time_key is None:
        if source.fps is None:
            raise ValueError(f"{data.path} has neither timestamps nor a rate. Open it with fps=, or count in steps.")
        return FixedRate(1 / source.fps)
    episodes = [np.empty(0)] * len(source.ids)
    for number, episode in zip(data.episodes.tolist(), data, strict=True):
        times = episodes[number] = np.asarray(episode.timestamps)
        if (wrong := ~np.isfinite(times) | (np.diff(times, prepend=-np.inf) < 0)).any():
            step = wrong.argmax()
            raise DataError(
                f"{data.path}: {source.time_key!r} of episode {episode.id} runs backwards or is not a number at "
                f"step {step} ({times[step]}). Leave the episode out with select, or count in steps."
            )
    return Timestamps.of(episodes)
