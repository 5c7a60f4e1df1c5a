"""Line up streams that come at their own rates with the steps of an episode.

A stream is a series of messages, such as the readings of a sensor or the frames of a camera, each with a time in
integer nanoseconds. `pick` chooses the messages that stand for each step, by holding the latest, taking the nearest or
interpolating, and `take` gives the values. Nothing here reads a file or knows of a format.

    >>> times, values = np.array([0, 100, 200]) * 10**6, np.array([0.0, 1.0, 2.0])
    >>> steps = Steps(regular_times(0, 300 * 10**6, fps=20))
    >>> picks = pick(times, np.full(3, PRESENT), steps, Rule("interpolate", tolerance=None))
    >>> take(values, [picks])[0].tolist()
    [0.0, 0.5, 1.0, 1.5, 2.0, nan, nan]
"""

from typing import NamedTuple

import numpy as np

from demoreel.storage import limits

# The state of a value in a message, and the status of a step. A step has the state of the message that it takes, or is
# STALE if none is near enough. A message in which the value is UNMENTIONED is passed over. The worst is the greatest.
PRESENT, EMPTY, STALE, DAMAGED, UNMENTIONED = range(5)
METHODS = {
    "hold": "takes each {stream}'s latest message",
    "nearest": "takes each {stream}'s nearest message",
    "interpolate": "interpolates floats, and takes the nearest of the rest",
}
RAGGED_END_SECONDS = 1  # how much sooner or later than the others a stream may begin or end
USUAL_GAPS = 3  # the default tolerance: a message or two may be late or lost
LEAST_TOLERANCE_SECONDS = 0.1  # a recorder's own hiccups are longer than the gaps of a fast stream
_UNIT_NORM = 0.01
_STREAM_GAP_SECONDS = 0.5  # a stream with longer gaps is sent now and then
_EVEN_SHARE = 0.9
_STEADY = 0.01  # between the mean and the median of the gaps


class Rule(NamedTuple):
    """How a stream is lined up with the steps."""

    method: str  # one of METHODS
    tolerance: float | None  # how many seconds a message may be from its step; with None, USUAL_GAPS of the stream's
    holds_in_pauses: bool = False  # between two messages, the earlier stands in where none is within the tolerance

    def for_field(self, kind: str, dtype: np.dtype) -> "Rule":
        """Adapt the rule to a field: only floats are interpolated, and text holds until it changes."""
        if kind == "text":
            return Rule("hold", np.inf)
        can_blend = kind == "numeric" and dtype.kind == "f"
        return self._replace(method="nearest") if self.method == "interpolate" and not can_blend else self


class Steps(NamedTuple):
    """The steps of one episode."""

    times: np.ndarray
    # If they are the messages of the very stream that is lined up, their numbers. Two messages can have one time.
    messages: np.ndarray | None = None


class Picks(NamedTuple):
    """For each step, the numbers of two messages, the weight of the second, and the step's status."""

    first: np.ndarray
    second: np.ndarray
    weight: np.ndarray
    status: np.ndarray


def pick(times: np.ndarray, states: np.ndarray, steps: Steps, rule: Rule) -> Picks:
    """Choose the messages for each step. `times`, which ascend, and `states` have an entry for each message."""
    messages = np.flatnonzero(states != UNMENTIONED)
    if not len(messages):
        nothing = np.zeros(len(steps.times), np.int64)
        return Picks(nothing, nothing, np.zeros(len(nothing)), np.full(len(nothing), STALE))
    times, last = times[messages], len(messages) - 1
    if steps.messages is None:
        before = times.searchsorted(steps.times, side="right") - 1
    else:
        before = messages.searchsorted(steps.messages, side="right") - 1
    first, second = before.clip(0), (before + 1).clip(max=last)
    age = np.where(before < 0, np.inf, steps.times - times[first])
    wait = np.where(before == last, np.inf, times[second] - steps.times)
    weight = np.zeros(len(before))
    if rule.method == "hold":
        second, distance = first, age
    elif rule.method == "nearest":
        first = second = np.where(wait < age, second, first)
        distance = np.minimum(age, wait)
    else:
        second, distance = np.where(age == 0, first, second), np.where(age == 0, 0, np.maximum(age, wait))
        np.divide(age, age + wait, weight, where=np.isfinite(distance) & (age > 0))
    tolerance = _usual_tolerance(times) if rule.tolerance is None else np.round(rule.tolerance * 1e9)
    is_fresh = np.isfinite(distance) & (distance <= tolerance)
    if rule.holds_in_pauses:
        is_held = ~is_fresh & (before >= 0) & (before < last)
        first, second = np.where(is_held, before, first), np.where(is_held, before, second)
        weight[is_held], is_fresh[is_held] = 0, True
    first, second = messages[first], messages[second]
    return Picks(first, second, weight, np.where(is_fresh, np.maximum(states[first], states[second]), STALE))


def pick_by_dimension(times: np.ndarray, states: np.ndarray, steps: Steps, rule: Rule) -> list[Picks]:
    """Like `pick`, for `states` [messages, dimensions], as when an arm and its gripper send apart on one stream.

    The result has one entry if all dimensions always come together, and otherwise one for each.
    """
    columns = states.T[:1] if (states == states[:, :1]).all() else states.T
    return [pick(times, column, steps, rule) for column in columns]


def take(values: np.ndarray, picks: list[Picks], quaternion: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return the value and the status of each step, from a value for each message. Floats not present are NaN.

    If the values hold a quaternion, `quaternion` is where it starts on their last axis.
    """
    parts = np.split(values, len(picks), axis=-1) if len(picks) > 1 else [values]
    taken = [_blend(part, chosen, quaternion) for part, chosen in zip(parts, picks, strict=True)]
    return np.concatenate(taken, axis=-1), np.max([chosen.status for chosen in picks], axis=0)


def even_rate(gaps: np.ndarray) -> float | None:
    """Return the messages a second, to three digits, if nearly all `gaps` are about as long or their jitter cancels."""
    median = np.median(gaps) if len(gaps) else 0
    is_steady = len(gaps) and abs(gaps.mean() - median) < _STEADY * median
    usual = gaps if is_steady else gaps[np.abs(gaps - median) < median / 2]
    return float(f"{1e9 / usual.mean():.3g}") if len(usual) > _EVEN_SHARE * len(gaps) else None


def is_continuous(times: np.ndarray, duration: int) -> bool:
    """Whether messages are sent all the time for a good part of a recording, and not only when something changes."""
    gaps = np.diff(times)
    return bool(len(gaps)) and bool(4 * gaps[gaps <= _STREAM_GAP_SECONDS * 1e9].sum() >= duration)


def regular_times(begin: int, end: int, fps: float, where: object = "The recording") -> np.ndarray:
    """Return the times of steps that come `fps` times a second from `begin` to `end`. Errors name `where`."""
    count = int((end - begin + 1) * fps / 1e9) + 1
    limits.require_within(where, f"steps at {fps:g} fps", count, limits.MAX_EPISODE_STEPS)
    return begin + (np.arange(count) * 1e9 / fps).round().astype(np.int64)


def trim_ragged_ends(times: np.ndarray, is_stale: np.ndarray, first: int, stop: int) -> tuple[int, int]:
    """Narrow the steps from `first` to `stop` to those that have a stream, if it begins or ends only a little apart.

    A recorder joins and leaves its streams one by one, so nearly every recording starts with some of them missing.
    """
    inner = is_stale[np.minimum(times - times[:1], times[-1:] - times) > RAGGED_END_SECONDS * 1e9]
    is_running = 2 * inner.sum() <= len(inner)  # a command that is sent now and then says nothing of the recorder
    if is_running and len(fresh := np.flatnonzero(~is_stale)):
        if times[fresh[0]] - times[0] <= RAGGED_END_SECONDS * 1e9:
            first = max(first, fresh.item(0))
        if times[-1] - times[fresh[-1]] <= RAGGED_END_SECONDS * 1e9:
            stop = min(stop, fresh.item(-1) + 1)
    return first, stop


def _usual_tolerance(times: np.ndarray) -> float:
    gaps = np.diff(times)
    usual = float(np.quantile(gaps[gaps > 0], 0.5, method="lower")) if gaps.any() else 0
    return max(USUAL_GAPS * usual, LEAST_TOLERANCE_SECONDS * 1e9)


def _blend(values: np.ndarray, picks: Picks, quaternion: int | None) -> np.ndarray:
    out = values[picks.first]
    if (between := picks.weight > 0).any():
        start, stop = out[between].astype(np.float64), values[picks.second[between]].astype(np.float64)
        weight = picks.weight[between].reshape(-1, *[1] * (values.ndim - 1))
        with np.errstate(all="ignore"):
            blend = np.where(start == stop, start, start + weight * (stop - start))
            if quaternion is not None:
                part = slice(quaternion, quaternion + 4)
                blend[..., part] = _slerp(start[..., part], stop[..., part], weight)
        out[between] = blend
    if out.dtype.kind == "f":
        out[picks.status != PRESENT] = np.nan
    return out


def _slerp(start: np.ndarray, stop: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Interpolate along the shorter arc. Of values that are no rotation, such as all zeros, the nearer is taken."""
    norms = np.linalg.norm([start, stop], axis=-1, keepdims=True)
    cosine = (start * stop).sum(axis=-1, keepdims=True) / norms.prod(axis=0)
    turns = np.arccos(np.abs(cosine).clip(max=1)) / np.pi
    # sin(w * angle) / sin(angle), through `sinc`, which holds at an angle of 0.
    first, second = (share * np.sinc(share * turns) / np.sinc(turns) for share in (1 - weight, weight))
    turned = first * start + second * np.where(cosine < 0, -stop, stop)
    return np.where((np.abs(norms - 1) < _UNIT_NORM).all(axis=0), turned, np.where(weight > 0.5, stop, start))
