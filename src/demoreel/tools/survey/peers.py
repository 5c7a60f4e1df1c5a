"""Robust statistics that say how far an episode is from its peers: the episodes of its task, or else all."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from demoreel.errors import Problem

FEWEST_TO_COMPARE = 3  # with two, nothing tells which is the odd one
FEWEST_PEERS = 5  # for a task to be judged by itself, and for a comparison to be near certain
# Spread is measured at this quantile, so three episodes in ten may be bad without hiding each other.
BULK = 0.7
_BULK_OF_NORMAL = 1.036  # that quantile of the absolute value of a standard normal
# The standard deviations that make a suspect: of one measure, and more for each tenfold number of measures, among which
# chance finds a larger distance.
_FAR, _FAR_PER_TENFOLD = 3.8, 0.8
_SHARED_BY = 3  # times the lowest score in a rare task, up to which its episodes are alike
_PAST_BULK = 2.2  # where a measure has long tails in a dataset, a suspect is this many times as far out as the bulk


class Evidence(NamedTuple):
    """What one comparison found. Sentences are made only for the episodes that need one.

    Attributes:
        scores: One for each episode, of which 1 or more is suspect.
        explain: Words the finding for the episode at a position. Its `stop` is among the problem's numbers.
        certain: A flag for each episode in which the fault is beyond reasonable doubt, so that `check` reports it.
    """

    scores: np.ndarray
    explain: Callable[[int], Problem]
    certain: np.ndarray | None = None


class Deviation(NamedTuple):
    """For each episode and measure: the value, its peers' median, and the distance in standard deviations."""

    values: np.ndarray
    usual: np.ndarray
    z: np.ndarray

    @property
    def excess(self) -> np.ndarray:
        return np.asarray(self.values - self.usual)


class Peers:
    """Groups episodes by their task. Those of a rare task are compared with the whole dataset."""

    def __init__(self, tasks: Sequence[str]) -> None:
        self.count = len(tasks)
        members: dict[str, list[int]] = {}
        for position, task in enumerate(tasks):
            members.setdefault(task, []).append(position)
        self._groups = [np.array(own) for own in members.values() if len(own) >= FEWEST_PEERS]
        self._rare = [np.array(own) for own in members.values() if 1 < len(own) < FEWEST_PEERS]

    def usual(self, values: np.ndarray, share: float = 0.5) -> np.ndarray:
        """Give each episode a quantile of `values` [episodes, ...] among its peers, or NaN if they are too few."""
        found = np.empty(values.shape)
        found[:] = quantile(values, share, FEWEST_TO_COMPARE)
        for group in (group for group in self._groups if len(group) < self.count):
            own = quantile(values[group], share, FEWEST_PEERS)
            found[group] = np.where(np.isnan(own), found[group], own)
        return found

    def deviation(self, values: np.ndarray, least: float | np.ndarray) -> Deviation:
        """Compare `values` [episodes, ...]. The standard deviation counts as at least `least`, and NaN as usual."""
        usual = self.usual(values)
        distance = abs(values - usual)
        # A few episodes can agree by chance, so a task's spread is never less than that within all tasks.
        spread = np.fmax(self.usual(distance, BULK), quantile(distance, BULK)) / _BULK_OF_NORMAL
        spread *= 1 + 2 / max(1, self.count)  # a spread that was measured on few is less sure, as with Student's t
        return Deviation(values, usual, np.nan_to_num((values - usual) / np.hypot(spread, least), posinf=0, neginf=0))

    def excused(self, evidence: Evidence) -> Evidence:
        """Lower the scores that all episodes of a rare task share, since that is how the task differs from the rest."""
        scores = np.nan_to_num(evidence.scores).astype(float)
        for group in self._rare if evidence.certain is None else ():
            scores[group] /= max(1, _SHARED_BY * scores[group].min())
        return evidence._replace(scores=scores)


def quantile(values: np.ndarray, share: float, fewest: int = 1) -> np.ndarray:
    """Take a quantile along the first axis, without NaN. Only the median is interpolated, lest an outlier leak in."""
    if not len(values):
        return np.full(values.shape[1:], np.nan)
    ordered, counts = np.sort(values, axis=0), (~np.isnan(values)).sum(axis=0)
    place = share * np.maximum(counts - 1, 0)
    low, high = (np.take_along_axis(ordered, end(place).astype(int)[None], 0)[0] for end in (np.floor, np.ceil))
    return np.where(counts >= fewest, (low + high) / 2 if share == 0.5 else low, np.nan)


def damped(scores: np.ndarray) -> np.ndarray:
    """Slow the growth of scores past 1, for measures in which good demonstrations too are sometimes far out."""
    return np.minimum(scores, np.sqrt(scores))


def scores_of(z: np.ndarray) -> np.ndarray:
    """Turn distances [episodes, ...] into scores, by each episode's largest. Only positive distances count."""
    z = z.reshape(len(z), -1)
    largest, far = z.max(axis=1, initial=0), _FAR + _FAR_PER_TENFOLD * np.log10(max(1, z.any(axis=0).sum()))
    return np.asarray(largest / max(far, _PAST_BULK * float(quantile(largest, BULK))) / doubt(len(z)))


def doubt(episodes: int) -> float:
    """Return by what to divide a score, since a few episodes show little of the variety that good ones have."""
    return 1 + (FEWEST_PEERS / max(1, episodes)) ** 3
