"""Sum up each episode's curves in a few numbers for each dimension."""

from dataclasses import dataclass, fields

import numpy as np

from demoreel.tools.survey.signals import Curves, Signals

_SAME_WITHIN = 1e-6  # of a dimension's scale, which is the rounding of float32


@dataclass(frozen=True)
class Summaries:
    """Arrays [episodes, dimensions], which are NaN where an episode has no values."""

    mean: np.ndarray
    deviation: np.ndarray
    low: np.ndarray
    high: np.ndarray
    start: np.ndarray
    end: np.ndarray
    speed: np.ndarray  # the mean size of a step's change
    shake: np.ndarray  # the mean size of the change in that change
    jolt: np.ndarray  # the largest
    pinned: np.ndarray  # the share of the steps at the episode's highest or lowest value, if those differ
    frozen: np.ndarray  # the most steps in a row in which the dimension's whole field repeats itself


class Summarizer:
    """Is shown each block of episodes, and fills in their summaries."""

    def __init__(self, signals: Signals) -> None:
        self._signals = signals
        shape = (len(signals.lengths), signals.width)
        self.summaries = Summaries(*(np.full(shape, np.nan) for _ in fields(Summaries)))

    def see(self, curves: Curves) -> None:
        values, at, found = curves.values, curves.positions, self.summaries
        low, high = curves.reduce(np.minimum, values), curves.reduce(np.maximum, values)
        found.mean[at], found.deviation[at], found.low[at], found.high[at] = (
            curves.mean(values),
            curves.deviations(),
            low,
            high,
        )
        found.start[at], found.end[at] = values[curves.edges[:-1]], values[curves.edges[1:] - 1]
        is_read = np.where(np.isnan(low), np.nan, 1)
        shakes = abs(curves.difference(curves.changes, 2))
        found.speed[at], found.shake[at] = curves.mean(abs(curves.changes)) * is_read, curves.mean(shakes) * is_read
        found.jolt[at] = curves.reduce(np.maximum, shakes) * is_read
        found.pinned[at] = curves.mean(at_extremes(curves, low, high).astype(np.float32)) * is_read
        for place in self._signals.places.values():
            longest = curves.reduce(np.maximum, repeats(curves, place))
            found.frozen[at, place] = longest[:, None] * is_read[:, place]


def at_extremes(curves: Curves, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Flag the values that are their episode's lowest or highest, in the dimensions that move."""
    slack = np.where(high > low, _SAME_WITHIN * (high - low), np.nan)
    return np.asarray((curves.values <= curves.to_rows(low + slack)) | (curves.values >= curves.to_rows(high - slack)))


def repeats(curves: Curves, place: slice) -> np.ndarray:
    """Count for each row how many steps in a row have left these columns as they were."""
    rows = np.arange(len(curves.values))
    is_new = (abs(curves.changes[:, place]) > 0).any(axis=1) | (curves.steps == 0)
    return np.asarray(rows - np.maximum.accumulate(np.where(is_new, rows, 0)))


def longest_run(flags: np.ndarray) -> tuple[int, int]:
    """Return the start and the stop of the longest stretch of set flags, or of all steps if none is set."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
    start, stop = edges[np.diff(edges).argmax()].tolist() if len(edges) else (0, len(flags))
    return start, stop
