"""Compare the summaries of each episode's actions and states with those of its peers."""

import math
from collections.abc import Iterator

import numpy as np

from demoreel.errors import Problem, counted
from demoreel.tools.survey.peers import BULK, FEWEST_PEERS, Evidence, Peers, quantile, scores_of
from demoreel.tools.survey.signals import Signals
from demoreel.tools.survey.summaries import Summaries, at_extremes, longest_run, repeats

# The least standard deviations, which keep a very regular dataset from making a suspect of every small difference.
_LEAST_SIZE, _LEAST_SHAKE, _LEAST_JOLT, _LEAST_LENGTH = 0.12, 0.15, 0.2, 0.08  # of a logarithm, so about a share
_LEAST_PLACE = 0.2  # of a dimension's scale
_LEAST_SHARE = 0.025  # of an episode's steps
_NOISE = 0.003  # of a dimension's scale. It is added before a logarithm, since nothing smaller matters.
_UNITS = {
    180 / math.pi: ("degrees", "radians"),
    100.0: ("centimetres or per cent", "metres or shares"),
    1000.0: ("millimetres", "metres"),
}
_UNITS_WITHIN = 1.3  # times the ratio of two units
_OTHER_UNITS_PAST = 20  # times the usual size. No way of doing a task differs so much.
_SAME_SHAPE_WITHIN = 2  # times the usual ratio of peak to mean size. A lone spike makes that larger.
_STUCK_BELOW = 0.03  # of the usual range
_MOST_MOVE = 0.2  # a dimension is expected to move if the peers at this quantile move it
_SWITCH_PAST = 0.5  # the usual share of steps at an end of the range, from which on that is how a dimension works
_FEWEST_STEPS = 5  # of an episode in which nothing can be said to stand still
_UNUSUAL_LENGTH_PAST = 3  # times the median length, or its reciprocal
# Faults that are all or nothing have no distance to measure, so they are scored by how harmful they are.
_EMPTY_SCORE, _STUCK_GRIPPER_SCORE, _STUCK_SCORE = 10, 4, 3
# Good demonstrations differ in where and how long they work, so these say less than the same distance elsewhere.
_PLACE_WEIGHT = 0.7


def unusual_lengths(lengths: np.ndarray, peers: Peers) -> Evidence:
    found = peers.deviation(np.log(np.maximum(lengths, 1)), _LEAST_LENGTH)
    usual = peers.usual(lengths.astype(float))
    is_far = (lengths * _UNUSUAL_LENGTH_PAST < usual) | (lengths > _UNUSUAL_LENGTH_PAST * usual)
    is_far &= peers.count >= FEWEST_PEERS

    def explain(at: int) -> Problem:
        text = f"It has {counted(lengths.item(at), 'step')}, and the median is {usual[at]:,.0f}."
        return Problem(text, "unusual-length", steps=lengths[at], usual=usual[at])

    return Evidence(np.maximum(scores_of(abs(found.z)), is_far), explain, is_far)


class Motion:
    """The comparisons of actions and states, each of which gives `Evidence`."""

    def __init__(self, signals: Signals, summaries: Summaries, peers: Peers) -> None:
        self._signals, self._of, self._peers = signals, summaries, peers
        self._noise = _NOISE * signals.scale
        self._range = summaries.high - summaries.low
        self._is_gripper = np.array([one.part == "gripper" for one in signals.meanings], bool)
        self._is_switch = quantile(summaries.pinned, 0.5) > _SWITCH_PAST
        self._is_smooth = signals.is_live & ~self._is_switch & ~self._is_gripper
        # A command for one step says nothing of where the robot is, and neither does a speed.
        is_change = np.array([one.motion in ("delta", "velocity") for one in signals.meanings], bool)
        self._is_place = ~is_change & ~self._is_switch

    def near_certain(self) -> Iterator[Evidence]:
        yield self._other_units()
        yield self._empty_action()

    def doubtful(self) -> Iterator[Evidence]:
        yield from (self._offset(), self._shaky(), self._spike(), self._saturated(), self._stuck(), self._frozen())
        yield self._odd_end(self._of.start, "odd-start")
        yield self._odd_end(self._of.end, "odd-end")

    def _with_fields(self, logs: np.ndarray) -> np.ndarray:
        """Append a column for each field: its smooth dimensions' mean, which varies less than any one of them."""
        means = []
        for place in self._signals.places.values():
            own = logs[:, place][:, self._is_smooth[place]]
            means.append(own.mean(axis=1) if own.shape[1] > 1 else np.full(len(logs), np.nan))
        return np.column_stack([logs, *means])

    def _named(self, column: int) -> tuple[str, str]:
        """Return the key and the name of a column of `_with_fields`."""
        signals = self._signals
        if column < signals.width:
            return signals.keys[column], signals.name(column)
        key = list(signals.places)[column - signals.width]
        return key, repr(key)

    def _log(self, sizes: np.ndarray) -> np.ndarray:
        return np.asarray(np.log(sizes + self._noise))

    def _other_units(self) -> Evidence:
        """Other units change the size of the values and that of their motion by one factor."""
        of, signals, peers = self._of, self._signals, self._peers
        size = np.hypot(of.mean, of.deviation)
        sizes, spreads = (
            peers.deviation(self._with_fields(np.log(np.where(own > 0, own, np.nan))), _LEAST_SIZE)
            for own in (size, of.deviation)
        )
        is_judged = np.append(signals.is_live, np.ones(len(signals.places), bool))
        is_judged = is_judged & (sizes.z * spreads.z > 0)
        # One dimension may well rest in an episode, so only a whole field can be too small.
        is_judged[:, : signals.width] &= (sizes.z[:, : signals.width] > 0) | self._is_far_from_zero(size)
        agreed = np.minimum(abs(sizes.excess), 2 * abs(spreads.excess)) / abs(sizes.excess)
        z = np.where(is_judged, abs(sizes.z) * np.nan_to_num(agreed), 0)

        peaks = np.maximum(abs(of.low), abs(of.high)) / size
        is_same_shape = ~(peaks > _SAME_SHAPE_WITHIN * peers.usual(peaks))
        z[:, : signals.width] *= is_same_shape
        is_sure = np.zeros(z.shape, bool)
        ratios = np.exp(sizes.excess)
        for number, place in enumerate(signals.places.values()):
            column, keeps_shape = signals.width + number, is_same_shape[:, place].all(axis=1)
            z[:, column] *= keeps_shape
            largest = np.fmax.reduce(peers.usual(size[:, place], BULK), axis=1, keepdims=True)
            is_sure[:, place] = (size[:, place] > _OTHER_UNITS_PAST / 2 * largest) & is_same_shape[:, place]
            smallest = np.minimum(abs(sizes.excess[:, column]), abs(spreads.excess[:, column]))
            is_placed = self._is_far_from_zero(size)[:, place].any(axis=1)
            is_sure[:, column] = (smallest > np.log(_OTHER_UNITS_PAST)) & ((ratios[:, column] > 1) | is_placed)
        is_sure &= (scores_of(z) >= 1)[:, None] & (z > 0) & (abs(sizes.excess) > np.log(_OTHER_UNITS_PAST))

        def explain(at: int) -> Problem:
            column = int((z[at] * is_sure[at] if is_sure[at].any() else z[at]).argmax())
            key = self._named(column)[0]
            whole = signals.width + list(signals.places).index(key)
            column = whole if abs(sizes.excess[at, whole]) > BULK * abs(sizes.excess[at, column]) else column
            ratio = float(ratios[at, column])
            times = max(ratio, 1 / ratio)
            text = f"The values of {self._named(column)[1]} are {_about(times)} times "
            text += f"{'larger' if ratio > 1 else 'smaller'} than in other episodes"
            factor = min(_UNITS, key=lambda factor: abs(math.log(times / factor)))
            if abs(math.log(times / factor)) < math.log(_UNITS_WITHIN):
                own, theirs = _UNITS[factor][:: 1 if ratio > 1 else -1]
                text += f", as if in {own} and not {theirs}"
            return Problem(f"{text}.", "other-units", field=key, ratio=ratio)

        return Evidence(scores_of(z), explain, is_sure.any(axis=1) & (peers.count >= FEWEST_PEERS))

    def _is_far_from_zero(self, size: np.ndarray) -> np.ndarray:
        """Flag the dimensions whose size comes more from where they are than from how they move."""
        return np.asarray(self._peers.usual(size, 1 - BULK) > 2 * self._peers.usual(self._of.deviation))

    def _should_move(self) -> np.ndarray:
        """Flag the dimensions that nearly all of an episode's peers move, if it is long enough to move them."""
        low = self._peers.usual(self._range, max(_MOST_MOVE, 1 / max(1, self._peers.count - 1)))
        is_long = self._signals.lengths[:, None] >= _FEWEST_STEPS
        return np.asarray((low > _MOST_MOVE * self._signals.scale) & self._signals.is_live & is_long)

    def _empty_action(self) -> Evidence:
        signals = self._signals
        is_action = signals.is_action & ~self._is_gripper
        is_empty = (self._range[:, is_action] == 0).all(axis=1) & self._should_move()[:, is_action].any(axis=1)

        def explain(at: int) -> Problem:
            key = signals.keys[is_action.argmax()]
            what = "never changes" if self._of.mean[at, is_action].any() else "is zero throughout"
            but = ", but for the gripper" if (self._range[at, signals.is_action] > 0).any() else ""
            return Problem(
                f"The action {key!r} {what}{but}, while it moves in other episodes.", "empty-action", field=key
            )

        return Evidence(_EMPTY_SCORE * is_empty, explain, is_empty & (self._peers.count >= FEWEST_PEERS))

    def _stuck(self) -> Evidence:
        signals, usual = self._signals, self._peers.usual(self._range)
        is_stuck = (self._range <= _STUCK_BELOW * usual) & self._should_move()
        is_gripper = self._is_gripper | self._is_switch
        # An arm that holds a joint nearly still may be at work, but a sensor that never changes is dead.
        scores = is_stuck * np.where(is_gripper, _STUCK_GRIPPER_SCORE, _STUCK_SCORE * (self._range == 0))

        def explain(at: int) -> Problem:
            column = int(scores[at].argmax())
            name, code = signals.name(column), "stuck-dimension"
            if self._is_gripper[column]:
                name, code = f"the gripper, {name},", "stuck-gripper"
            text = (
                f"{name} stays at {self._of.mean[at, column]:.3g}, while it usually moves by {usual[at, column]:.3g}."
            )
            return Problem(sentence(text), code, field=signals.keys[column])

        return Evidence(scores.max(axis=1, initial=0), explain)

    def _offset(self) -> Evidence:
        """An offset moves both ends of a dimension's range the same way."""
        of, signals, least = self._of, self._signals, _LEAST_PLACE * self._signals.scale
        mean, low, high = (self._peers.deviation(own, least) for own in (of.mean, of.low, of.high))
        is_shifted = (low.excess * mean.excess > 0) & (high.excess * mean.excess > 0)
        z = np.median(abs(np.stack([mean.z, low.z, high.z])), axis=0) * is_shifted

        def explain(at: int) -> Problem:
            column = int(z[at].argmax())
            text = (
                f"{signals.name(column)} lies around {of.mean[at, column]:.3g}, "
                f"and in other episodes around {mean.usual[at, column]:.3g}."
            )
            return Problem(sentence(text), "offset", field=signals.keys[column])

        return Evidence(scores_of(z), explain)

    def _odd_end(self, values: np.ndarray, code: str) -> Evidence:
        signals = self._signals
        found = self._peers.deviation(values, _LEAST_PLACE * signals.scale)
        is_state = ~signals.is_action if (signals.is_live & ~signals.is_action).any() else signals.is_action
        z = abs(found.z) * (self._is_place & is_state)

        def explain(at: int) -> Problem:
            column, is_start = int(z[at].argmax()), code == "odd-start"
            step = 0 if is_start else signals.lengths.item(at) - 1
            text = (
                f"It {'starts' if is_start else 'ends'} with {signals.name(column)} at {values[at, column]:.3g}, "
                f"where {found.usual[at, column]:.3g} is usual."
            )
            return Problem(text, code, field=signals.keys[column], step=step, stop=step + 1)

        return Evidence(_PLACE_WEIGHT * scores_of(z), explain)

    def _shaky(self) -> Evidence:
        """Shaking is change that keeps turning round: more of it than usual, or more of it for the distance gone."""
        of, signals = self._of, self._signals
        shake = self._peers.deviation(self._with_fields(self._log(of.shake)), _LEAST_SHAKE)
        share = self._peers.deviation(self._with_fields(self._log(of.shake) - self._log(of.speed)), _LEAST_SHAKE / 2)
        z = np.where((shake.z > 0) & (share.z > 0), np.maximum(shake.z, (shake.z + share.z) / math.sqrt(2)), 0)
        z[:, : signals.width] *= signals.is_live

        def explain(at: int) -> Problem:
            column = int(z[at].argmax())
            key, name = self._named(column)
            curves, place = signals.episode(at), [column] if column < signals.width else signals.places[key]
            shakes = np.nansum(abs(curves.difference(curves.changes, 2) / signals.scale)[:, place], axis=1)
            start, stop = stretch_of(shakes)
            text = f"{name} shakes {_about(math.exp(shake.excess[at, column]))} times as much as in other episodes."
            return Problem(sentence(text), "shaky", field=key, step=start, stop=stop)

        return Evidence(scores_of(z), explain)

    def _spike(self) -> Evidence:
        of, signals = self._of, self._signals
        jolt = self._peers.deviation(self._log(of.jolt), _LEAST_JOLT)
        alone = self._peers.deviation(self._log(of.jolt) - self._log(of.shake), _LEAST_JOLT / 2)
        z = np.where((jolt.z > 0) & (alone.z > 0), (jolt.z + np.minimum(alone.z, jolt.z)) / math.sqrt(2), 0)
        z *= (of.jolt > signals.scale) & ~self._is_switch

        def explain(at: int) -> Problem:
            column, curves = int(z[at].argmax()), signals.episode(at)
            step = max(0, int(abs(curves.difference(curves.changes, 2)[:, column]).argmax()) - 1)
            text = (
                f"{signals.name(column)} jerks {_about(math.exp(jolt.excess[at, column]))} times as hard "
                "as it does at most in a usual episode."
            )
            return Problem(sentence(text), "spike", field=signals.keys[column], step=step, stop=step + 2)

        return Evidence(scores_of(z), explain)

    def _saturated(self) -> Evidence:
        of, signals = self._of, self._signals
        # Every curve has one lowest and one highest step.
        shares = np.where(self._is_smooth & signals.is_action, of.pinned - 2 / signals.lengths[:, None], np.nan)
        found = self._peers.deviation(self._with_fields(shares.clip(0)), _LEAST_SHARE)

        def explain(at: int) -> Problem:
            column = int(np.nan_to_num(found.excess[at, : signals.width]).argmax())
            is_pinned = at_extremes(signals.episode(at), of.low[[at]], of.high[[at]])[:, column]
            start, stop = longest_run(is_pinned)
            text = (
                f"{signals.name(column)} sits at an end of its range in {is_pinned.mean():.0%} of the steps, "
                f"where {self._peers.usual(of.pinned[:, column])[at]:.0%} is usual."
            )
            return Problem(sentence(text), "saturated", field=signals.keys[column], step=start, stop=stop)

        return Evidence(scores_of(found.z), explain)

    def _frozen(self) -> Evidence:
        signals = self._signals
        keys = [key for key, place in signals.places.items() if self._is_smooth[place].any()]
        steps = self._of.frozen[:, [signals.places[key].start for key in keys]]
        found = self._peers.deviation(steps / signals.lengths[:, None], _LEAST_SHARE)

        def explain(at: int) -> Problem:
            key = keys[found.z[at].argmax()]
            start, stop = longest_run(repeats(signals.episode(at), signals.places[key]) > 0)
            text = (
                f"{key!r} keeps the very same values for {counted(stop - start + 1, 'step')}, unlike in other episodes."
            )
            return Problem(text, "frozen-values", field=key, step=max(0, start - 1), stop=stop)

        return Evidence(scores_of(found.z * (steps > 1)), explain)


def stretch_of(sizes: np.ndarray) -> tuple[int | None, int | None]:
    """Find the steps in which most of a total arises, or None and None if it is spread over the episode."""
    shares = np.cumsum(sizes**2) / (sizes**2).sum()
    start, last = shares.searchsorted([0.05, 0.95]).tolist()
    return (start, last + 1) if last + 1 - start < BULK * len(sizes) and last < len(sizes) else (None, None)


def sentence(text: str) -> str:
    return text[0].upper() + text[1:]


def _about(times: float) -> str:
    return f"{times:.1f}" if times < 10 else f"{times:,.0f}" if times < 1e6 else f"{times:.0e}"
