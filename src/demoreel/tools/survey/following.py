"""Learn how the state answers the action in a usual episode, and find the episodes in which it does otherwise.

A dimension of the action is paired with the dimension of the state that moves most like it. That one's change in a step
is fitted as a linear function of its own value and of the actions around the usual lag. One model thus covers targets,
deltas and speeds, in any units.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from demoreel.errors import Problem, counted
from demoreel.tools.survey.motion import sentence, stretch_of
from demoreel.tools.survey.peers import BULK, FEWEST_PEERS, FEWEST_TO_COMPARE, Evidence, Peers, quantile, scores_of
from demoreel.tools.survey.signals import Curves, Signals

_USUAL_LAGS = (0, 1, 2, 3, 4, 6, 8, 11)  # steps. A cheap servo at 50 Hz is about ten behind.
_TAPS = (-1, 0, 1, 2)  # the actions, counted back from the usual lag, that explain a step
_SHIFTS = np.arange(-15, 16)  # the lags that are tried in each episode, counted from the usual one
_PAIRED_PAST = 0.45  # the correlation from which on a state is taken to answer an action
_FEWEST_STEPS = 8  # below which a correlation means nothing
_REFITS = 3  # each leaves out the episodes that fitted worst
_RIDGE = 1e-6  # keeps the fit defined where actions of neighbouring steps are equal
_EXACT_WITHIN = 0.03  # of a usual step's change. A simulator's errors are smaller, and differences there mean nothing.
_LEAST_ERROR, _LEAST_LAG, _LEAST_MATCH = 0.15, 0.15, 0.06  # least standard deviations: of a logarithm, steps, a cosine
_OFFSET_PAST = 0.8  # the share of the squared error that one constant explains, from which on it is an offset
# Near certain: the peers' states track their actions closely, and this one at no lag.
_TRACKS_PAST, _UNRELATED_BELOW, _SURE_STEPS = 0.8, 0.3, 30


class _Pair(NamedTuple):
    action: int
    state: int
    is_target: bool  # the state's change goes with the action's change, and not with the action itself
    lag: int
    sign: float


class Following:
    """Is shown each block of episodes, and measures how well and how late their states follow their actions."""

    def __init__(self, signals: Signals) -> None:
        self._signals = signals
        self._pairs = _find_pairs(signals)
        self._states = [pair.state for pair in self._pairs]
        sample, shape = signals.sample, (len(signals.lengths), len(self._pairs))
        self._step = quantile(np.sqrt(sample.mean(sample.changes[:, self._states] ** 2)), BULK)
        self._drive = quantile(np.sqrt(sample.mean(self._drives(sample) ** 2)), BULK)
        self._weights = [
            _fit(sample, self._inputs(sample, pair), sample.changes[:, pair.state]) for pair in self._pairs
        ]
        self._error, self._bias, self._match = (np.full(shape, np.nan) for _ in range(3))
        self._lag, self._best = np.full(shape[0], np.nan), np.full(shape[0], np.nan)

    def see(self, curves: Curves) -> None:
        if not self._pairs:
            return
        errors, at = self._errors(curves), curves.positions
        is_long = np.where(curves.lengths >= _FEWEST_STEPS, 1, np.nan)
        self._error[at] = np.sqrt(curves.mean(errors**2)) * is_long[:, None]
        self._bias[at] = curves.mean(errors)
        drives, changes = self._drives(curves) / self._drive, curves.changes[:, self._states] / self._step
        squares = curves.mean(drives**2) * curves.mean(changes**2)
        # Where both hardly move, their noise need not agree.
        self._match[at] = np.where(squares > BULK**8, curves.mean(drives * changes) / np.sqrt(squares), np.nan)
        self._lag[at], self._best[at] = _best_shifts(curves, np.nan_to_num(drives), np.nan_to_num(changes)) * is_long

    def evidence(self, peers: Peers) -> Iterator[Evidence]:
        if not self._pairs:
            return
        logs = np.log(np.hypot(self._error, _EXACT_WITHIN))
        is_switch = np.array([self._signals.meanings[pair.state].part == "gripper" for pair in self._pairs])
        pooled = logs[:, ~is_switch if not is_switch.all() else is_switch].mean(axis=1)
        error = peers.deviation(np.column_stack([logs, pooled]), _LEAST_ERROR)
        match = peers.deviation(np.column_stack([self._match, 1 - np.sqrt(1 - self._best.clip(max=1))]), _LEAST_MATCH)
        # A brisk episode has larger errors, and a gentle one a poorer match. A fault shows in both.
        worse, poorer = error.z.clip(0), (-match.z).clip(0)
        z = np.maximum(worse, (worse + np.minimum(poorer, 3 * worse + 2)) / math.sqrt(2))
        lag = peers.deviation(np.where(self._best > BULK * peers.usual(self._best), self._lag, np.nan), _LEAST_LAG)
        scores, late = scores_of(z), scores_of(abs(lag.z) * (abs(lag.excess) > 0.5))
        is_unrelated = (peers.usual(self._best, 1 - BULK) > _TRACKS_PAST) & (self._best < _UNRELATED_BELOW)
        is_sure = is_unrelated & (scores >= 1) & (self._signals.lengths >= _SURE_STEPS) & (peers.count >= FEWEST_PEERS)

        def explain(at: int) -> Problem:
            if late[at] >= min(1, scores[at]):
                return self._explain_lag(lag.excess.item(at))
            which = int(z[at, :-1].argmax())
            return self._explain_error(at, which, math.exp(error.excess[at, which]))

        yield Evidence(np.hypot(scores, late), explain, is_sure & (late < 1))

    def _explain_lag(self, steps: float) -> Problem:
        signals, pair, whole = self._signals, self._pairs[0], max(1, round(abs(steps)))
        seconds = f" ({whole / fps:.2g} s)" if (fps := signals.subject.source.fps) else ""
        text = (
            f"{signals.keys[pair.state]!r} follows {signals.keys[pair.action]!r} {counted(whole, 'step')}{seconds} "
            f"{'later' if steps > 0 else 'earlier'} than in other episodes."
        )
        return Problem(text, "other-lag", field=signals.keys[pair.action])

    def _explain_error(self, at: int, which: int, times: float) -> Problem:
        signals, pair = self._signals, self._pairs[which]
        state, action = signals.name(pair.state), signals.name(pair.action)
        if self._bias[at, which] ** 2 > _OFFSET_PAST * self._error[at, which] ** 2 and self._match[at, which] > BULK:
            text = f"{state} follows {action} with an offset that other episodes do not have."
            return Problem(sentence(text), "offset", field=signals.keys[pair.state])
        start, stop = stretch_of(self._errors(signals.episode(at))[:, which])
        text = f"{state} does not follow {action} as in other episodes"
        text += ": it moves the other way." if self._match[at, which] < -_PAIRED_PAST else "."
        return Problem(
            sentence(text), "unfollowed-action", field=signals.keys[pair.state], step=start, stop=stop, ratio=times
        )

    def _drives(self, curves: Curves) -> np.ndarray:
        """For each pair, the part of the action with which the state's change should rise and fall."""
        drives = np.empty((len(curves.values), len(self._pairs)))
        for at, pair in enumerate(self._pairs):
            own = (curves.changes if pair.is_target else curves.values)[:, pair.action]
            drives[:, at] = pair.sign * curves.shifted(own, pair.lag)
        drives[curves.steps == 0] = 0
        return drives

    def _inputs(self, curves: Curves, pair: _Pair) -> np.ndarray:
        action, state = curves.values[:, pair.action], curves.values[:, pair.state]
        taps = [curves.shifted(action, pair.lag + tap) for tap in _TAPS]
        inputs = np.column_stack([*taps, curves.shifted(state, 1), np.ones(len(state))])
        inputs[curves.steps == 0] = 0
        return inputs

    def _errors(self, curves: Curves) -> np.ndarray:
        """How far each step's change is from the model's, in usual steps."""
        expected = [
            self._inputs(curves, pair) @ weights for pair, weights in zip(self._pairs, self._weights, strict=True)
        ]
        return np.asarray((curves.changes[:, self._states] - np.column_stack(expected)) / self._step)


def _find_pairs(signals: Signals) -> list[_Pair]:
    sample = signals.sample
    actions, states = (np.flatnonzero(signals.is_live & own) for own in (signals.is_action, ~signals.is_action))
    is_long = sample.lengths >= _FEWEST_STEPS
    if not (len(actions) and len(states)) or is_long.sum() < FEWEST_TO_COMPARE:
        return []

    def unit(values: np.ndarray) -> np.ndarray:
        """Scale each episode to length 1, so that each has one vote, whatever its units."""
        sizes = np.sqrt(sample.reduce(np.add, values**2))
        return np.nan_to_num(values / sample.to_rows(np.where(is_long[:, None], sizes, np.nan)), posinf=0, neginf=0)

    changes = unit(sample.changes[:, states])
    forms = unit(np.column_stack([sample.values[:, actions], sample.changes[:, actions]]))
    cosines = np.stack([sample.shifted(forms, lag).T @ changes for lag in _USUAL_LAGS]) / is_long.sum()
    cosines = cosines.reshape(len(_USUAL_LAGS), 2, len(actions), len(states))
    pairs = []
    # A state with a role is the one that is trained on, so it is paired even if another field follows better.
    for allowed in (signals.has_role[states], ~signals.has_role[states]):
        for at, action in enumerate(actions.tolist()):
            own = cosines[:, :, at] * allowed
            lag, is_target, state = np.unravel_index(abs(own).argmax(), own.shape)
            if abs(best := own[lag, is_target, state]) > _PAIRED_PAST:
                pairs.append(_Pair(action, int(states[state]), bool(is_target), _USUAL_LAGS[lag], np.sign(best)))
    return pairs


def _fit(sample: Curves, inputs: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """Fit least squares to the episodes that agree, starting from those of a usual size."""
    table = np.column_stack([inputs, changes])
    squares = np.stack([rows.T @ rows / len(rows) for rows in np.split(table, sample.edges[1:-1])])
    squares = squares[np.isfinite(squares).all(axis=(1, 2))]
    sizes = np.log(squares.diagonal(axis1=1, axis2=2) + np.finfo(float).tiny)
    errors = abs(sizes - np.median(sizes, axis=0)).sum(axis=1)
    weights = np.zeros(inputs.shape[1])
    for _ in range(_REFITS):
        total = squares[errors <= quantile(errors, BULK)].sum(axis=0)
        normal = total[:-1, :-1] + _RIDGE * np.diag(total.diagonal()[:-1])
        weights = np.linalg.lstsq(normal, total[:-1, -1], rcond=None)[0]
        residual = np.append(weights, -1)
        errors = squares @ residual @ residual
    return weights


def _best_shifts(curves: Curves, drives: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """For each episode, find the shift, in steps and fractions, at which the two agree best, and their cosine there."""
    drive_squares, change_squares = (np.einsum("ij,ij->i", own, own) for own in (drives, changes))
    lengths, count = curves.to_rows(curves.lengths), len(drives)
    cosines = np.full((len(curves.lengths), len(_SHIFTS)), -1.0)
    for at, shift in enumerate(_SHIFTS.tolist()):
        if abs(shift) < count:
            late, early = slice(max(shift, 0), count + min(shift, 0)), slice(max(-shift, 0), count - max(shift, 0))
            sums = np.zeros((3, count))
            sums[:, late] = (
                np.einsum("ij,ij->i", drives[early], changes[late]),
                drive_squares[early],
                change_squares[late],
            )
            sums *= (curves.steps > max(shift, 0)) & (curves.steps - shift < lengths)
            products, ours, theirs = np.add.reduceat(sums, curves.edges[:-1], axis=1)
            # Little overlap agrees by chance.
            cosines[:, at] = np.where(
                3 * abs(shift) <= curves.lengths, np.nan_to_num(products / np.sqrt(ours * theirs)), -1
            )
    best = cosines.argmax(axis=1).clip(1, len(_SHIFTS) - 2)
    before, peak, after = (cosines[np.arange(len(best)), best + step] for step in (-1, 0, 1))
    fraction = np.nan_to_num((before - after) / (2 * (before - 2 * peak + after))).clip(-0.5, 0.5)
    return np.stack([_SHIFTS[best] + fraction, cosines.max(axis=1)])
