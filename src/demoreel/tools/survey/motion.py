"""Compare where each episode's actions and states lie, and how far they go."""

import math
from collections.abc import Iterator

import numpy as np

from demoreel.errors import Problem, counted
from demoreel.tools.survey.comparison import Comparison, about, sentence
from demoreel.tools.survey.peers import BULK, FEWEST_PEERS, Evidence, Peers, damped, quantile, scores_of
from demoreel.tools.survey.signals import Signals
from demoreel.tools.survey.summaries import Extents

# The least standard deviations, which keep a very regular dataset from making a suspect of every small difference.
_LEAST_SIZE, _LEAST_LENGTH = 0.12, 0.08  # of a logarithm, so about a share
_LEAST_PLACE, _LEAST_START = 0.2, 0.05  # of a dimension's scale. A start is often set by a program, and so exact.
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
_FEWEST_STEPS = 5  # of an episode in which nothing can be said to stand still
_UNUSUAL_LENGTH_PAST = 3  # times the median length, or its reciprocal
# Faults that are all or nothing have no distance to measure, so they are scored by how harmful they are.
_EMPTY_SCORE, _STUCK_GRIPPER_SCORE, _STUCK_SCORE = 10, 4, 3
# Good demonstrations differ in where and how long they work, so these say less than the same distance elsewhere.
_PLACE_WEIGHT, _END_WEIGHT = 0.8, 0.6
_CUT_BELOW = 0.8  # of the usual length. An episode that is this short too may have been cut, and counts in full.
_ONE_DIMENSION_PAST = 5  # times its usual size, below which one dimension may only have had more to do
_COMMON_STUCK = 0.22  # the share of the other episodes with a dimension at rest, at which that is no longer odd


def unusual_lengths(lengths: np.ndarray, peers: Peers) -> Evidence:
    found = peers.deviation(np.log(np.maximum(lengths, 1)), _LEAST_LENGTH)
    usual = peers.usual(lengths.astype(float))
    is_far = (lengths * _UNUSUAL_LENGTH_PAST < usual) | (lengths > _UNUSUAL_LENGTH_PAST * usual)
    is_far &= peers.count >= FEWEST_PEERS

    def explain(at: int) -> Problem:
        text = f"It has {counted(lengths.item(at), 'step')}, and the median is {usual[at]:,.0f}."
        return Problem(text, "unusual-length", steps=lengths[at], usual=usual[at])

    return Evidence(np.maximum(scores_of(abs(found.z)), is_far), explain, is_far)


def _units_text(name: str, ratio: float) -> str:
    times = max(ratio, 1 / ratio)
    text = (
        f"The values of {name} are {about(times)} times {'larger' if ratio > 1 else 'smaller'} than in other episodes"
    )
    factor = min(_UNITS, key=lambda factor: abs(math.log(times / factor)))
    if abs(math.log(times / factor)) > math.log(_UNITS_WITHIN):
        return f"{text}."
    own, theirs = _UNITS[factor][:: 1 if ratio > 1 else -1]
    return f"{text}, as if in {own} and not {theirs}."


class Motion(Comparison):
    def __init__(self, signals: Signals, extents: Extents, peers: Peers) -> None:
        super().__init__(signals, extents, peers)
        self._range = extents.high - extents.low
        # A command for one step says nothing of where the robot is, and neither does a speed.
        is_change = np.array([one.motion in ("delta", "velocity") for one in signals.meanings], bool)
        self._is_place = ~is_change & ~signals.is_switch
        # What has no role and stays where it is, as a target does, is put elsewhere by design.
        self._place_weights = self._weights * (signals.has_role | signals.is_live)

    def near_certain(self) -> Iterator[Evidence]:
        yield from (self._other_units(), self._empty_action())

    def doubtful(self) -> Iterator[Evidence]:
        yield from (self._offset(), self._stuck(), self._odd_range())
        yield from (self._odd_end(self._of.start, "odd-start"), self._odd_end(self._of.end, "odd-end"))

    def _other_units(self) -> Evidence:
        """Other units change the size of the values and that of their motion by one factor."""
        of, signals, peers, width = self._of, self._signals, self._peers, self._signals.width
        size = np.hypot(of.mean, of.deviation)
        logs = (self._with_fields(np.log(np.where(own > 0, own, np.nan))) for own in (size, of.deviation))
        sizes, spreads = (peers.deviation(own, _LEAST_SIZE) for own in logs)
        is_placed = self._is_far_from_zero(size)
        peaks = np.maximum(abs(of.low), abs(of.high)) / size
        keeps_shape = ~(peaks > _SAME_SHAPE_WITHIN * peers.usual(peaks))
        # One dimension may well rest in an episode, so only a position can be too small by itself.
        is_far = (abs(sizes.excess[:, :width]) > np.log(_ONE_DIMENSION_PAST)) & (is_placed | (sizes.z[:, :width] > 0))
        of_fields = [keeps_shape[:, place].all(axis=1) for place in signals.places.values()]
        is_judged = np.column_stack([signals.is_live & keeps_shape & is_far, *of_fields]) & (sizes.z * spreads.z > 0)
        agreed = np.minimum(1, 2 * abs(spreads.excess / sizes.excess))
        z = np.where(is_judged, abs(sizes.z) * agreed, 0)
        scores = self._scores(z)
        is_sure = self._are_other_units(size, sizes.excess, spreads.excess) & (z > 0) & (scores >= 1)[:, None]
        excess = sizes.excess

        def explain(at: int) -> Problem:
            column = int((z[at] * is_sure[at] if is_sure[at].any() else z[at]).argmax())
            key = self._named(column)[0]
            whole = width + list(signals.places).index(key)
            column = whole if abs(excess[at, whole]) > BULK * abs(excess[at, column]) else column
            ratio = math.exp(excess[at, column])
            return Problem(_units_text(self._named(column)[1], ratio), "other-units", field=key, ratio=ratio)

        return Evidence(scores, explain, np.asarray(is_sure.any(axis=1)) & (peers.count >= FEWEST_PEERS))

    def _are_other_units(self, size: np.ndarray, sizes: np.ndarray, spreads: np.ndarray) -> np.ndarray:
        """Flag the columns whose factor no other way of moving explains. The last two are logarithms of factors."""
        signals, roles = self._signals, self._signals.subject.data.roles
        is_sure = np.minimum(abs(sizes), abs(spreads)) > np.log(_OTHER_UNITS_PAST)
        is_placed, is_active = self._is_far_from_zero(size), (spreads[:, signals.width :] > np.log(BULK)).any(axis=1)
        for whole, (key, place) in enumerate(signals.places.items(), signals.width):
            # A second arm or a force may be at rest in most episodes, and deltas are small when the robot rests.
            is_moving = ((key,) in (roles.action, roles.state)) & ((sizes[:, whole] > 0) | is_active)
            is_sure[:, whole] &= is_placed[:, place].any(axis=1) | is_moving
            largest = np.fmax.reduce(self._peers.usual(size[:, place], BULK), axis=1, keepdims=True)
            is_sure[:, place] &= (2 * size[:, place] > _OTHER_UNITS_PAST * largest) & signals.has_role[place]
        return np.asarray(is_sure)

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
        is_action = signals.is_action & ~signals.is_gripper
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
        is_used = (self._peers.usual(self._range, 1) > _MOST_MOVE * signals.scale) & signals.is_live
        typical = quantile(np.where(self._range > _MOST_MOVE * signals.scale, self._range, np.nan), 0.5)
        rests = (self._range <= _STUCK_BELOW * typical) & (signals.lengths[:, None] >= _FEWEST_STEPS)
        # How odd that is depends on how many others rest, in the tasks in which any episode moves the dimension.
        others = ((rests & is_used).sum(axis=0) - 1) / np.maximum(1, is_used.sum(axis=0) - 1)
        rarity = (rests & is_used & (usual > _MOST_MOVE * signals.scale)) * (1 - others / _COMMON_STUCK).clip(0, 1)
        commanded, sensed = (
            signals.is_gripper & signals.is_live & own for own in (signals.is_action, ~signals.is_action)
        )
        if commanded.any() and sensed.any():
            # Fingers that rest as they were told are no second fault, and fingers that move untold are a sure one.
            is_idle = rests[:, commanded].all(axis=1, keepdims=True)
            moves = (self._range[:, sensed] > BULK * typical[sensed]).any(axis=1, keepdims=True)
            rarity[:, sensed] *= ~is_idle
            rarity[:, commanded] = np.maximum(rarity[:, commanded], is_idle & moves)
        # An arm that holds a joint nearly still may be at work, but a sensor that never changes is dead.
        worth = np.where(
            signals.is_gripper | signals.is_switch, _STUCK_GRIPPER_SCORE, _STUCK_SCORE * (self._range == 0)
        )
        scores = rarity * worth * self._weights

        def explain(at: int) -> Problem:
            column = int(scores[at].argmax())
            name, code = signals.name(column), "stuck-dimension"
            if signals.is_gripper[column]:
                name, code = f"the gripper, {name},", "stuck-gripper"
            text = f"{name} stays at {self._of.mean[at, column]:.3g}, and in others moves by {typical[column]:.3g}."
            return Problem(sentence(text), code, field=signals.keys[column])

        return Evidence(scores.max(axis=1, initial=0), explain)

    def _offset(self) -> Evidence:
        """An offset moves both ends of a dimension's range the same way."""
        of, signals, least = self._of, self._signals, _LEAST_PLACE * self._signals.scale
        mean, low, high, start = (self._peers.deviation(own, least) for own in (of.mean, of.low, of.high, of.start))
        is_shifted = (low.excess * mean.excess > 0) & (high.excess * mean.excess > 0)
        z = np.median(abs(np.stack([mean.z, low.z, high.z])), axis=0) * is_shifted
        z = (
            np.minimum(z, 2 * (start.z * np.sign(mean.z)).clip(0)) * self._place_weights
        )  # and it is there from the start

        def explain(at: int) -> Problem:
            column = int(z[at].argmax())
            text = (
                f"{signals.name(column)} lies around {of.mean[at, column]:.3g}, "
                f"and in other episodes around {mean.usual[at, column]:.3g}."
            )
            return Problem(sentence(text), "offset", field=signals.keys[column])

        return Evidence(scores_of(z), explain)

    def _odd_range(self) -> Evidence:
        signals = self._signals
        found = self._peers.deviation(self._with_fields(self._log(self._range))[:, signals.width :], _LEAST_SIZE / 4)
        z = abs(found.z) * self._weights[[place.start for place in signals.places.values()]]

        def explain(at: int) -> Problem:
            which = int(z[at].argmax())
            key, share = list(signals.places)[which], math.exp(found.excess[at, which])
            return Problem(f"{key!r} moves over {share:.0%} of the range that is usual.", "odd-range", field=key)

        return Evidence(damped(_PLACE_WEIGHT * scores_of(z)), explain)

    def _odd_end(self, values: np.ndarray, code: str) -> Evidence:
        signals = self._signals
        is_start = code == "odd-start"
        found = self._peers.deviation(values, (_LEAST_START if is_start else _LEAST_PLACE) * signals.scale)
        is_state = ~signals.is_action if (signals.is_live & ~signals.is_action).any() else signals.is_action
        is_judged = is_start | (self._is_place & is_state)
        z = abs(found.z) * is_judged * self._place_weights

        def explain(at: int) -> Problem:
            column = int(z[at].argmax())
            step = 0 if is_start else signals.lengths.item(at) - 1
            text = (
                f"It {'starts' if is_start else 'ends'} with {signals.name(column)} at {values[at, column]:.3g}, "
                f"where {found.usual[at, column]:.3g} is usual."
            )
            return Problem(text, code, field=signals.keys[column], step=step, stop=step + 1)

        is_short = signals.lengths < _CUT_BELOW * self._peers.usual(signals.lengths.astype(float))
        weights = np.where(is_short, 1, _PLACE_WEIGHT if is_start else _END_WEIGHT)
        return Evidence(damped(weights * scores_of(z)), explain)
