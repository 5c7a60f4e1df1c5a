"""Learn how the state answers the action in a usual episode, and find the episodes in which it does otherwise.

A dimension of the action is paired with the dimension of the state that moves most like it. That one's change in a step
is fitted as a linear function of its own value and of the actions around the usual lag. One model thus covers targets,
deltas and speeds, in any units.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from demoreel.dataset.field import holds_rotation
from demoreel.errors import Problem, counted
from demoreel.tools.survey.comparison import sentence, stretch_of
from demoreel.tools.survey.fitting import fit, moments_of
from demoreel.tools.survey.peers import BULK, FEWEST_PEERS, FEWEST_TO_COMPARE, Evidence, Peers, quantile, scores_of
from demoreel.tools.survey.signals import Curves, Signals

_USUAL_LAGS = (0, 1, 2, 3, 4, 6, 8, 11)  # steps. A cheap servo at 50 Hz is about ten behind.
_TAPS = (-1, 0, 1, 2)  # the actions, counted back from the usual lag, that explain a step
_SHIFTS = np.arange(-15, 16)  # the lags that are tried in each episode, counted from the usual one
_PAIRED_PAST = 0.45  # the correlation from which on a state is taken to answer an action
_LEVELS_PAST = 0.6  # the same for the values themselves, which agree more by chance
_FEWEST_STEPS = 8  # below which a correlation means nothing
_MOST_SKIPPED = 0.1  # of an episode's steps
_EXACT_WITHIN = 0.03  # of a usual step's change. A simulator's errors are smaller, and differences there mean nothing.
_LEAST_ERROR, _LEAST_LAG = 0.15, 0.15  # the least standard deviations: of a logarithm, and in steps
_LEAST_BIAS = 0.08  # of a target's scale, or of a delta's usual step
_MATCHED_PAST = 0.25  # of the usual motion. Where action and state hardly move, their noise need not agree.
_RESTORED_WITHIN = 2  # times the usual misfit, at an episode's own lag, for that lag to be what is wrong
_UNRELATED_SCORE = 5
_WEIGHT = 1.3  # a robot answers its commands in the same way whatever it is doing, so a difference here says much
_GRIPPER_BELOW = 0.5  # of the usual match. A gripper that has closed on a thing still matches better.
_ROTATION_WEIGHT = 0.6  # what a delta does to an orientation depends on that orientation, which the model ignores
# Near certain: the peers' states track their actions closely, and this one at no lag.
_TRACKS_PAST, _UNRELATED_BELOW, _SURE_STEPS = 0.8, 0.3, 30


class _Pair(NamedTuple):
    action: int
    state: int
    is_target: bool  # the state's change goes with the action's change, and not with the action itself
    lag: int
    sign: float


class Agreement:
    """Is shown each block of episodes, and measures cheaply whether their states go with their actions at all."""

    def __init__(self, signals: Signals) -> None:
        self._signals, sample = signals, signals.sample
        self.pairs = _find_pairs(signals)
        self.states = [pair.state for pair in self.pairs]
        self.step = quantile(np.sqrt(sample.mean(sample.changes[:, self.states] ** 2)), BULK)
        self._drive = quantile(np.sqrt(sample.mean(self._drives(sample) ** 2)), BULK)
        self._cosine = np.full(len(signals.lengths), np.nan)

    def see(self, curves: Curves) -> None:
        self._cosine[curves.positions] = _cosines(curves, *self.motions(curves), np.array([0]))[:, 0]

    def motions(self, curves: Curves) -> tuple[np.ndarray, np.ndarray]:
        """For each pair, return what the action asks for and how the state changes, each in its usual size."""
        return self._drives(curves) / self._drive, curves.changes[:, self.states] / self.step

    def evidence(self, peers: Peers) -> Evidence:
        signals = self._signals
        is_sure = (peers.usual(self._cosine, 1 - BULK) > _TRACKS_PAST) & (self._cosine < _UNRELATED_BELOW)
        is_sure &= (signals.lengths >= _SURE_STEPS) & (peers.count >= FEWEST_PEERS)
        for at in np.flatnonzero(is_sure).tolist():
            curves = signals.episode(at)
            drives, changes = self.motions(curves)
            # A robot that is told to stay, and stays, does as it is told.
            is_asked = np.sqrt((drives**2).mean()) > _UNRELATED_BELOW
            is_sure[at] = (
                is_asked and np.isfinite(changes).all() and _cosines(curves, drives, changes).max() < _UNRELATED_BELOW
            )

        def explain(at: int) -> Problem:
            state, action = signals.keys[self.pairs[0].state], signals.keys[self.pairs[0].action]
            text = f"{state!r} does not follow {action!r} at any lag, as it does in other episodes."
            return Problem(text, "unfollowed-action", field=state)

        return Evidence(_UNRELATED_SCORE * is_sure, explain, is_sure)

    def _drives(self, curves: Curves) -> np.ndarray:
        """For each pair, the part of the action with which the state's change should rise and fall."""
        drives = np.empty((len(curves.values), len(self.pairs)))
        for at, pair in enumerate(self.pairs):
            own = (curves.changes if pair.is_target else curves.values)[:, pair.action]
            drives[:, at] = pair.sign * curves.shifted(own, pair.lag)
        drives[curves.steps == 0] = 0
        return drives


class Following:
    """Is shown each block of episodes, and measures how well and how late their states follow their actions."""

    def __init__(self, signals: Signals, agreement: Agreement) -> None:
        self._signals, self._agreement = signals, agreement
        self._pairs, self._states, self._step = agreement.pairs, agreement.states, agreement.step
        sample, shape = signals.sample, (len(signals.lengths), len(self._pairs))
        self._weights = [
            _fit(sample, self._inputs(sample, pair), sample.changes[:, pair.state]) for pair in self._pairs
        ]
        self._levels = [_fit(sample, _target(sample, pair), sample.values[:, pair.state]) for pair in self._pairs]
        # A gripper stops on what it holds, which no model of its commands can know.
        is_grip = signals.is_gripper | (signals.is_switch & signals.is_action)
        self._is_arm = np.array([not is_grip[[pair.action, pair.state]].any() for pair in self._pairs], bool)
        self._is_arm |= not self._is_arm.any()
        turns = [holds_rotation(signals.meanings[pair.state]) and not pair.is_target for pair in self._pairs]
        self._trust = np.where(turns, _ROTATION_WEIGHT, 1)
        self._error, self._bias, self._match = (np.full(shape, np.nan) for _ in range(3))
        self._cosines = np.full((shape[0], len(_SHIFTS)), np.nan, np.float32)

    def see(self, curves: Curves) -> None:
        if not self._pairs:
            return
        errors, at = self._errors(curves), curves.positions
        is_long = np.where(curves.lengths >= _FEWEST_STEPS, 1, np.nan)[:, None]
        self._error[at], self._bias[at] = np.sqrt(curves.mean(errors**2)) * is_long, curves.mean(errors)
        # Smooth targets predict a step by their changes alone, so the model above may be blind to an offset.
        for which, (pair, weights) in enumerate(zip(self._pairs, self._levels, strict=True)):
            if pair.is_target:
                apart = curves.values[:, pair.state] - _target(curves, pair) @ weights
                self._bias[at, which] = curves.mean(apart) / self._signals.scale[pair.state]
        drives, changes = self._agreement.motions(curves)
        sizes = np.sqrt(curves.mean(drives**2) * curves.mean(changes**2))
        self._match[at] = np.where(sizes > _MATCHED_PAST, curves.mean(drives * changes) / sizes, np.nan)
        self._cosines[at] = _cosines(curves, drives[:, self._is_arm], changes[:, self._is_arm]) * is_long

    def evidence(self, peers: Peers) -> Iterator[Evidence]:
        if not self._pairs:
            return
        (z, is_offset, scores), (lag, late) = self._errors_scores(peers), self._lag_scores(peers)
        # Some lag always suits best, also in an episode whose fault is another.
        misfit = 1 - self._cosines.max(axis=1)
        is_restored = misfit < _RESTORED_WITHIN * (peers.usual(misfit) + _EXACT_WITHIN)

        def explain(at: int) -> Problem:
            if late[at] >= scores[at] or (late[at] >= 1 and is_restored[at]):
                return self._explain_lag(lag.item(at))
            which = int(z[at].argmax())
            return self._explain_error(at, which, is_offset[at, which])

        yield Evidence(_WEIGHT * np.hypot(scores, late), explain)

    def _errors_scores(self, peers: Peers) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return for each episode and pair a distance and whether it is an offset, and a score for each episode."""
        is_arm = self._is_arm
        logs = np.log(np.hypot(self._error, _EXACT_WITHIN))
        misfits = np.log(1 + _EXACT_WITHIN - np.column_stack([self._match, self._cosines[:, _SHIFTS == 0]]))
        worse = peers.deviation(np.column_stack([logs, logs[:, is_arm].mean(axis=1)]), _LEAST_ERROR).z.clip(0)
        poorer = peers.deviation(misfits, 2 * _LEAST_ERROR).z.clip(0)
        # A brisk episode has larger errors, and a gentle one a poorer match. A fault shows in both.
        z = np.maximum(worse, (worse + np.minimum(poorer, 3 * worse + 2)) / math.sqrt(2))
        z[:, :-1] *= is_arm | (self._match < _GRIPPER_BELOW * peers.usual(self._match))
        biased = abs(peers.deviation(self._bias, _LEAST_BIAS).z) * is_arm * self._trust
        z[:, :-1] *= self._trust
        scores = np.maximum.reduce([scores_of(z[:, :-1]), scores_of(z[:, -1]), scores_of(biased)])
        return (
            np.maximum(z[:, :-1], biased),
            (scores_of(biased) >= 1)[:, None] & (poorer[:, :-1] < 2),
            scores,
        )

    def _lag_scores(self, peers: Peers) -> tuple[np.ndarray, np.ndarray]:
        """Return by how many steps each episode's lag exceeds the usual one, and a score for that."""
        best = self._cosines.max(axis=1)
        lag = peers.deviation(
            np.where(best > BULK * peers.usual(best), _best_shifts(self._cosines), np.nan), _LEAST_LAG
        )
        as_usual = self._cosines[np.arange(len(best)), _SHIFTS.searchsorted(np.nan_to_num(lag.usual) - 0.5)]
        # A lag counts in full if it halves what the usual lag leaves unexplained.
        gain = np.nan_to_num(np.log2((1 - as_usual) / (1 - best))).clip(0, 1)
        return lag.excess, scores_of(abs(lag.z) * gain * (abs(lag.excess) > 0.5))

    def _explain_lag(self, steps: float) -> Problem:
        signals, pair, whole = self._signals, self._pairs[0], max(1, round(abs(steps)))
        seconds = f" ({whole / fps:.2g} s)" if (fps := signals.subject.source.fps) else ""
        text = (
            f"{signals.keys[pair.state]!r} follows {signals.keys[pair.action]!r} {counted(whole, 'step')}{seconds} "
            f"{'later' if steps > 0 else 'earlier'} than in other episodes."
        )
        return Problem(text, "other-lag", field=signals.keys[pair.action])

    def _explain_error(self, at: int, which: int, is_offset: bool) -> Problem:
        signals, pair = self._signals, self._pairs[which]
        state, action = signals.name(pair.state), signals.name(pair.action)
        if is_offset:
            text = f"{state} follows {action} with an offset that other episodes do not have."
            return Problem(sentence(text), "offset", field=signals.keys[pair.state])
        start, stop = stretch_of(self._errors(signals.episode(at))[:, which])
        text = f"{state} does not follow {action} as in other episodes"
        text += ": it moves the other way." if self._match[at, which] < -_PAIRED_PAST else "."
        return Problem(sentence(text), "unfollowed-action", field=signals.keys[pair.state], step=start, stop=stop)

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
        errors = (curves.changes[:, self._states] - np.column_stack(expected)) / self._step
        # The first steps answer actions from before the recording, if it began in mid-motion.
        reach = np.array([pair.lag + _TAPS[-1] for pair in self._pairs])
        is_early = curves.steps[:, None] < np.minimum(reach, _MOST_SKIPPED * curves.to_rows(curves.lengths)[:, None])
        return np.asarray(errors * ~is_early)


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
    levels = unit(sample.values - sample.to_rows(sample.means))
    pairs = []
    is_gripper = signals.is_gripper
    has_grippers = is_gripper[actions].any() and is_gripper[states].any()
    for at, action in enumerate(actions.tolist()):
        least = _PAIRED_PAST
        # A state with a role is the one that is trained on, so another field is paired too only if it follows better.
        for allowed in (signals.has_role[states], ~signals.has_role[states]):
            own = cosines[:, :, at] * (allowed & (is_gripper[states] == is_gripper[action] if has_grippers else True))
            lag, is_target, state = np.unravel_index(abs(own).argmax(), own.shape)
            if abs(best := own[lag, is_target, state]) > least:
                pairs.append(_Pair(action, int(states[state]), bool(is_target), _USUAL_LAGS[lag], np.sign(best)))
                least = abs(best)
        # Fingers that are told to snap shut close slowly, so only their levels go together.
        if least == _PAIRED_PAST:
            alike = levels[:, action] @ levels[:, states] / is_long.sum()
            if alike[state := alike.argmax()] > _LEVELS_PAST:
                pairs.append(_Pair(action, int(states[state]), True, _USUAL_LAGS[cosines[:, 1, at, state].argmax()], 1))
    return pairs


def _target(curves: Curves, pair: _Pair) -> np.ndarray:
    """The inputs from which a state that has reached its target follows: the action, and a constant."""
    return np.column_stack([curves.shifted(curves.values[:, pair.action], pair.lag), np.ones(len(curves.values))])


def _fit(sample: Curves, inputs: np.ndarray, output: np.ndarray) -> np.ndarray:
    return fit(moments_of(sample, inputs, output), inputs.shape[1])[:, 0]


def _cosines(curves: Curves, drives: np.ndarray, changes: np.ndarray, shifts: np.ndarray = _SHIFTS) -> np.ndarray:
    """For each episode and each shift, measure how well the two agree."""
    drives, changes = (np.where(np.isfinite(own), own, 0) for own in (drives, changes))
    drive_squares, change_squares = (np.einsum("ij,ij->i", own, own) for own in (drives, changes))
    lengths, count = curves.to_rows(curves.lengths), len(drives)
    cosines = np.full((len(curves.lengths), len(shifts)), -1.0)
    for at, shift in enumerate(shifts.tolist()):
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
    return cosines


def _best_shifts(cosines: np.ndarray) -> np.ndarray:
    """Find each episode's peak, in steps and fractions of one."""
    best = cosines.argmax(axis=1).clip(1, len(_SHIFTS) - 2)
    before, peak, after = (cosines[np.arange(len(best)), best + step] for step in (-1, 0, 1))
    fraction = np.nan_to_num((before - after) / (2 * (before - 2 * peak + after))).clip(-0.5, 0.5)
    return np.asarray(_SHIFTS[best] + fraction)
