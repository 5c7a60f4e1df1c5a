"""Sum up each episode's curves in a few numbers for each dimension."""

import numpy as np

from demoreel.tools.survey.signals import Curves, Signals, at_extremes


class Extents:
    """Where each dimension lies, which is cheap to measure. Each array is [episodes, dimensions], with NaN for none."""

    def __init__(self, signals: Signals) -> None:
        self.mean, self.deviation, self.low, self.high, self.start, self.end = _unknown(signals, 6)

    def see(self, curves: Curves) -> None:
        values, at = curves.values, curves.positions
        self.mean[at], self.deviation[at] = curves.means, curves.deviations()
        self.low[at], self.high[at] = curves.reduce(np.minimum, values), curves.reduce(np.maximum, values)
        self.start[at], self.end[at] = values[curves.edges[:-1]], values[curves.edges[1:] - 1]


class Textures:
    """How each dimension moves, in arrays like those of `Extents`.

    Attributes:
        speed: The mean size of a step's change.
        shake: The mean size of the change in that change.
        jolt: The largest such change.
        pinned: The share of `pinned_steps`.
        frozen: The most steps in a row in which the dimension's whole field repeats itself.
    """

    def __init__(self, signals: Signals, extents: Extents) -> None:
        self._signals, self._extents = signals, extents
        self.speed, self.shake, self.jolt, self.pinned, self.frozen = _unknown(signals, 5)

    def see(self, curves: Curves) -> None:
        at = curves.positions
        low, high = self._extents.low[at], self._extents.high[at]
        is_read, shakes = np.where(np.isnan(low), np.nan, 1), abs(curves.difference(curves.changes, 2))
        self.speed[at], self.shake[at] = curves.mean(abs(curves.changes)) * is_read, curves.mean(shakes) * is_read
        self.jolt[at] = curves.reduce(np.maximum, shakes) * is_read
        self.pinned[at] = curves.mean(pinned_steps(self._signals, curves, low, high).astype(np.float32)) * is_read
        for place in self._signals.places.values():
            self.frozen[at, place] = curves.reduce(np.maximum, repeats(curves, place))[:, None] * is_read[:, place]


def _unknown(signals: Signals, count: int) -> np.ndarray:
    return np.full((count, len(signals.lengths), signals.width), np.nan)


def pinned_steps(signals: Signals, curves: Curves, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Flag the values at an end of their episode's range, but not while the arm waits to start or has arrived."""
    moves = (abs(curves.changes[:, signals.is_action & signals.is_smooth]) > 0).any(axis=1)
    first = curves.reduce(np.minimum, np.where(moves, curves.steps, len(curves.steps)))
    last = curves.reduce(np.maximum, curves.steps * moves)
    is_under_way = (curves.steps >= curves.to_rows(first) - 1) & (curves.steps <= curves.to_rows(last))
    return np.asarray(at_extremes(curves, low, high) & is_under_way[:, None])


def repeats(curves: Curves, place: slice) -> np.ndarray:
    """Count for each row how many steps in a row have left these columns as they were."""
    rows = np.arange(len(curves.values))
    is_new = (abs(curves.changes[:, place]) > 0).any(axis=1) | (curves.steps == 0)
    return np.asarray(rows - np.maximum.accumulate(np.where(is_new, rows, 0)))
