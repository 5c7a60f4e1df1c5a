"""Which message stands for each step. Pure arithmetic on times, which are integer nanoseconds."""

from typing import Any, NamedTuple

import numpy as np

# What a message says of a value. The steps that take it have the same status, or are STALE. The worst is the greatest.
PRESENT, EMPTY, STALE, DAMAGED, UNMENTIONED = range(5)
USUAL_GAPS = 3  # the default tolerance: a message or two may be late or lost
LEAST_TOLERANCE_SECONDS = 0.1  # a recorder's own hiccups are longer than the gaps of a fast topic
_UNIT_NORM = 0.01
_STREAM_GAP_SECONDS = 0.5  # a topic with longer gaps is sent now and then
_EVEN_SHARE = 0.9
_STEADY = 0.01  # between the mean and the median of the gaps


class Rule(NamedTuple):
    method: str
    tolerance: float | None  # seconds
    holds_in_pauses: bool = False  # between two messages, the earlier stands in where none is within the tolerance

    def for_field(self, about: dict[str, Any]) -> "Rule":
        if about["kind"] == "text":  # it is published when it changes
            return Rule("hold", np.inf)
        can_blend = about["kind"] == "numeric" and np.dtype(about["dtype"]).kind == "f"
        return self._replace(method="nearest") if self.method == "interpolate" and not can_blend else self


class Steps(NamedTuple):
    times: np.ndarray
    # If they are the messages of the series' own topic, their numbers. Two messages can have one time.
    messages: np.ndarray | None = None


class Picks(NamedTuple):
    """For each step: two messages, the weight of the second, and the status."""

    first: np.ndarray
    second: np.ndarray
    weight: np.ndarray
    status: np.ndarray


def pick(times: np.ndarray, states: np.ndarray, steps: Steps, rule: Rule) -> Picks:
    """`times` and `states` have an entry for each message."""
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


def picks_by_joint(times: np.ndarray, states: np.ndarray, steps: Steps, rule: Rule) -> list[Picks]:
    """One for all if the joints always come together, else one for each: an arm and its gripper may share a topic."""
    columns = states.T[:1] if (states == states[:, :1]).all() else states.T
    return [pick(times, column, steps, rule) for column in columns]


def aligned(values: np.ndarray, picks: list[Picks], quaternion: int | None) -> tuple[np.ndarray, np.ndarray]:
    """The value and the status of each step. Floats that are not present are NaN."""
    parts = np.split(values, len(picks), axis=-1) if len(picks) > 1 else [values]
    taken = [_take(part, chosen, quaternion) for part, chosen in zip(parts, picks, strict=True)]
    return np.concatenate(taken, axis=-1), np.max([chosen.status for chosen in picks], axis=0)


def _usual_tolerance(times: np.ndarray) -> float:
    gaps = np.diff(times)
    usual = float(np.quantile(gaps[gaps > 0], 0.5, method="lower")) if gaps.any() else 0
    return max(USUAL_GAPS * usual, LEAST_TOLERANCE_SECONDS * 1e9)


def _take(values: np.ndarray, picks: Picks, quaternion: int | None) -> np.ndarray:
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
    """Along the shorter arc. What is no rotation, such as the zeros of an IMU without one, is the nearer of the two."""
    norms = np.linalg.norm([start, stop], axis=-1, keepdims=True)
    cosine = (start * stop).sum(axis=-1, keepdims=True) / norms.prod(axis=0)
    turns = np.arccos(np.abs(cosine).clip(max=1)) / np.pi
    # sin(w * angle) / sin(angle), through `sinc`, which holds at an angle of 0.
    first, second = (share * np.sinc(share * turns) / np.sinc(turns) for share in (1 - weight, weight))
    turned = first * start + second * np.where(cosine < 0, -stop, stop)
    return np.where((np.abs(norms - 1) < _UNIT_NORM).all(axis=0), turned, np.where(weight > 0.5, stop, start))


def even_rate(gaps: np.ndarray) -> float | None:
    """How many come in a second, to three digits, if nearly all gaps are about as long, or their jitter cancels."""
    median = np.median(gaps) if len(gaps) else 0
    is_steady = len(gaps) and abs(gaps.mean() - median) < _STEADY * median
    usual = gaps if is_steady else gaps[np.abs(gaps - median) < median / 2]
    return float(f"{1e9 / usual.mean():.3g}") if len(usual) > _EVEN_SHARE * len(gaps) else None


def is_stream(times: np.ndarray, duration: int) -> bool:
    """Whether a topic is sent all the time for a good part of a recording, and not only when something changes."""
    gaps = np.diff(times)
    return bool(len(gaps)) and bool(4 * gaps[gaps <= _STREAM_GAP_SECONDS * 1e9].sum() >= duration)
