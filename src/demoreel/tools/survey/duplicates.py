"""Find episodes that nearly repeat another, without comparing all pairs.

A copy with noise or at another speed has nearly the same sketch, which is a few means over time. A copy that was cut
has some of the very same rows. Both are found by sorting.
"""

from collections.abc import Callable, Iterator

import numpy as np

from demoreel.errors import Problem
from demoreel.tools.survey.peers import BULK, FEWEST_TO_COMPARE, Evidence, quantile
from demoreel.tools.survey.signals import Curves, Signals

_PARTS = 12  # of an episode's time, in a sketch
_MIXES = 8  # of the dimensions, in a sketch
_ORDERS, _NEIGHBOURS = 6, 4  # sketches are sorted along so many directions, and each is compared with the next few
_CELL = 0.5  # of the sketches' spread: the size of the cells by which they are sorted
_ROWS_KEPT = 16  # the rows with the lowest hashes, which any long part of an episode shares with the whole
_SHARED_ROWS = 5  # of those. One or two can be a home pose.
_NEAR_WITHIN = 0.15  # of the dimensions' scales
_NEARER_BY = 4  # times nearer than episodes usually are to their nearest
_COPY_SCORE = 8.0
ORIGINAL_SCORE = 0.99  # no suspect, but the next to look at, since it may be the copy after all
_SHAKIER_BY = 1.02  # times. A smaller difference does not show which of two has had noise added.
_OTHER_SCENE_WEIGHT = 0.25  # the same motion in another scene may be meant, as when it is rendered again


def nearest(sketches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find a near neighbour of each row, and the root mean square of their difference, which is infinite for none.

    A neighbour that is much nearer than the rest is almost always found. For others, the distance is an upper bound.
    """
    count = len(sketches)
    others, distances = np.arange(count), np.full(count, np.inf)
    usable = np.flatnonzero(np.isfinite(sketches).all(axis=1))
    points = sketches[usable]
    for order in range(_ORDERS if len(usable) > 1 else 0):
        along = points @ _mixing(points.shape[1], 4, order)
        spread = quantile(abs(along - quantile(along, 0.5)), BULK)
        cells = np.floor(np.nan_to_num(along[:, 1:] / (_CELL * spread[1:]), posinf=0, neginf=0))
        # Cells part the episodes only where there are enough of them to fill those.
        depth = int(np.log10(len(usable))) - 1
        ordered = np.lexsort([along[:, 0], *cells.T[: max(0, depth)]])
        for gap in range(1, min(_NEIGHBOURS * (1 if depth > 0 else 4), len(usable) - 1) + 1):
            first, second = usable[ordered[:-gap]], usable[ordered[gap:]]
            apart = np.sqrt(((sketches[first] - sketches[second]) ** 2).mean(axis=1))
            for own, other in ((first, second), (second, first)):
                is_nearer = apart < distances[own]
                others[own[is_nearer]], distances[own[is_nearer]] = other[is_nearer], apart[is_nearer]
    return others, distances


def _mixing(inputs: int, outputs: int, seed: int = 0) -> np.ndarray:
    """Make a fixed matrix that looks random, and keeps the mean square of what it multiplies."""
    numbers = np.arange(inputs * outputs, dtype=float) + 1 + seed * inputs * outputs
    return np.asarray(((numbers**2 * np.sqrt(2)) % 1 - 0.5).reshape(inputs, outputs) * np.sqrt(12 / max(1, inputs)))


class Duplicates:
    """Is shown each block of episodes, and keeps a sketch and a few hashes of each."""

    def __init__(self, signals: Signals) -> None:
        self._signals, count = signals, len(signals.lengths)
        self._columns = np.flatnonzero(signals.is_live)
        width = len(self._columns)
        self._mix = _mixing(width, _MIXES) if width > _MIXES else np.eye(width)
        self._sketches = np.full((count, _PARTS * self._mix.shape[1]), np.nan)
        self._rests = np.zeros(count, int)  # how many values are those of the step before, which noise leaves none of
        self._hashes = np.full((count, _ROWS_KEPT), np.nan)

    def see(self, curves: Curves) -> None:
        if not len(self._columns):
            return
        values = np.nan_to_num(curves.values[:, self._columns] / self._signals.scale[self._columns])
        is_moving = (abs(curves.changes[:, self._columns]) > 0).any(axis=1)
        self._rests[curves.positions] = curves.reduce(np.add, (curves.changes == 0).sum(axis=1))
        mixed = values @ self._mix
        hashes = np.where(is_moving, np.sin((values * _mixing(values.shape[1], 1).T).sum(axis=1) * 1e6), np.nan)
        for at, start, stop in zip(
            curves.positions.tolist(), curves.edges.tolist(), curves.edges[1:].tolist(), strict=False
        ):
            lowest = np.unique(hashes[start:stop])[:_ROWS_KEPT]
            if not np.isnan(lowest[0]):  # episodes in which nothing moves are not copies of each other
                self._hashes[at, : len(lowest)] = lowest
                self._sketches[at] = _means_over_time(mixed[start:stop]).reshape(-1)

    def evidence(self, shake: np.ndarray, same_scene: Callable[[int, int], bool]) -> Iterator[Evidence]:
        """Yield copies of rows apart from near ones, since a dataset may be full of one kind and not of the other."""
        if not len(self._columns):
            return
        others, distances = nearest(self._sketches)
        apart = np.where((distances > 0) & np.isfinite(distances), distances, np.nan)
        usual = np.nan_to_num(quantile(apart, BULK, FEWEST_TO_COMPARE), nan=_NEAR_WITHIN / _NEARER_BY)
        if (distances == 0).mean() > BULK:  # the few that have no twin do not tell what is usual
            usual = np.asarray(_NEAR_WITHIN * _NEARER_BY)
        nearness = np.minimum(usual / _NEARER_BY, _NEAR_WITHIN) / np.maximum(distances, np.finfo(float).tiny)
        exact = dict.fromkeys(self._overlaps(), _COPY_SCORE)
        near = {
            (at, others.item(at)): min(2 * nearness.item(at), _COPY_SCORE)
            for at in np.flatnonzero(nearness > 1).tolist()
        }
        near = {pair: score for pair, score in near.items() if pair not in exact and pair[::-1] not in exact}
        roughness = np.nansum(shake / self._signals.scale, axis=1)
        yield self._blame(exact, roughness, same_scene, "It repeats actions and states of episode {}, value for value.")
        yield self._blame(near, roughness, same_scene, "Its actions and states are nearly those of episode {}.")

    def _blame(
        self,
        pairs: dict[tuple[int, int], float],
        roughness: np.ndarray,
        same_scene: Callable[[int, int], bool],
        text: str,
    ) -> Evidence:
        """Score the one of each pair that looks like the copy: the shorter, the noisier, or else the later."""
        subject, lengths = self._signals.subject, self._signals.lengths
        scores, originals = np.zeros(len(lengths)), {}
        for pair, score in pairs.items():
            original, copy = sorted(pair, key=lambda at: (-lengths[at], -self._rests[at], at))
            is_tie = (lengths[original], self._rests[original]) == (lengths[copy], self._rests[copy])
            if is_tie and roughness[original] > _SHAKIER_BY * roughness[copy]:
                original, copy = copy, original
            score *= 1 if same_scene(original, copy) else _OTHER_SCENE_WEIGHT
            scores[original] = max(scores[original], min(score, ORIGINAL_SCORE))
            if score > scores[copy]:
                scores[copy], originals[copy] = score, subject.source.ids[subject.episodes[original]]
        return Evidence(scores, lambda at: Problem(text.format(originals[at]), "near-duplicate"))

    def _overlaps(self) -> Iterator[tuple[int, int]]:
        """Yield pairs that share rows. Each holder of a row is paired with its first holder only."""
        hashes = self._hashes.reshape(-1)
        order = np.argsort(hashes, kind="stable")[: np.isfinite(hashes).sum()]
        owners, is_new = order // _ROWS_KEPT, np.diff(hashes[order], prepend=np.nan) != 0
        firsts = owners[np.maximum.accumulate(np.where(is_new, np.arange(len(order)), 0))]
        pairs, counts = np.unique((firsts * len(self._hashes) + owners)[~is_new], return_counts=True)
        # Where many episodes share rows, as in a grid world or after a scripted start, that says nothing.
        is_shared = counts >= _SHARED_ROWS
        is_whole = counts == np.isfinite(self._hashes[pairs % len(self._hashes)]).sum(axis=1)
        is_rare = len(np.unique(pairs[~is_whole] % len(self._hashes))) <= max(1, (1 - BULK) * len(self._hashes))
        yield from (divmod(pair, len(self._hashes)) for pair in pairs[is_shared & (is_whole | is_rare)].tolist())


def _means_over_time(values: np.ndarray) -> np.ndarray:
    """Average over equal parts of the time, which may begin between two steps."""
    totals = np.concatenate([np.zeros_like(values[:1]), values.cumsum(axis=0)])
    whole, fraction = np.divmod(np.arange(_PARTS + 1) * len(values), _PARTS)
    ends = totals[whole] + values.take(whole, axis=0, mode="clip") * (fraction / _PARTS)[:, None]
    return np.asarray(np.diff(ends, axis=0) * _PARTS / len(values))
