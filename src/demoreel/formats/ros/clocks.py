"""When each message happened, and how a topic is paced. Pure arithmetic on times, which are integer nanoseconds.

A message has two times: when the recorder received it, and the stamp that its publisher put in its header.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

NO_STAMP = -1
_STREAM_GAP_SECONDS = 0.5  # a topic with longer gaps is sent now and then
_LATENCY_SECONDS = (-0.05, 0.5)  # of a topic's quickest message, if its stamps are on the recorder's clock
_STAMP_DISORDER_SECONDS = 0.1  # two publishers may share a topic
_STORED_DISORDER_SECONDS = 0.25  # a recorder's threads store messages a little out of order
_EVEN_SHARE = 0.9
_STEADY = 0.01  # between the mean and the median of the gaps


def sound_stamps(received: np.ndarray, stamps: np.ndarray) -> np.ndarray | None:
    """The stamps of one topic, if they tell better than `received` when its messages were made.

    They do if they are on the recorder's clock, keep its pace, and neither go back nor stand still. A damaged message
    has `NO_STAMP`, and is given the topic's usual latency.
    """
    known = stamps != NO_STAMP
    order = received[known].argsort(kind="stable")
    made, seen = stamps[known][order], received[known][order]
    if not made.any():
        return None
    latency = (seen - made) / 1e9
    shares_clock = _LATENCY_SECONDS[0] <= latency.min() <= _LATENCY_SECONDS[1]
    keeps_pace = abs(latency[-1] - latency[0]) <= 1 + 0.1 * (seen[-1] - seen[0]) / 1e9
    goes_back = (np.maximum.accumulate(made) - made).max() > _STAMP_DISORDER_SECONDS * 1e9
    _, firsts, same = np.unique(made, return_index=True, return_inverse=True)
    stands_still = (seen - seen[firsts][same]).max() > _STAMP_DISORDER_SECONDS * 1e9 or 2 * len(firsts) < len(made)
    if not (shares_clock and keeps_pace) or goes_back or stands_still:
        return None
    return np.where(known, stamps, received - int(np.median(seen - made)))


class Stored(NamedTuple):
    """The messages of one topic in the order of the bag: their numbers in it, and when they were received."""

    numbers: np.ndarray
    received: np.ndarray


def clock_resets(topics: Sequence[Stored]) -> tuple[list[int] | None, float]:
    """The numbers of the messages that begin a new run of the recorder's clock, and its largest step back in seconds.

    A reset shows in most topics. The numbers are None if it shows in each at another place, so that the runs cannot be
    told apart.
    """
    streams = [topic for topic in topics if len(topic.numbers) > 2]
    least = _STORED_DISORDER_SECONDS if len(streams) > 1 else 1  # one topic alone has no witness
    drops = [(topic, found) for topic in streams if len(found := _drops(topic.received, least))]
    if 2 * len(drops) <= len(streams):
        return [], 0
    seconds = max((topic.received[found - 1] - topic.received[found]).max() for topic, found in drops) / 1e9
    received = np.concatenate([topic.received for topic in topics])
    numbers = np.concatenate([topic.numbers for topic in topics])
    order = numbers.argsort()
    candidates = numbers[order][1:][np.diff(received[order]) < -least * 1e9]
    witnesses = np.sum([np.isin(topic.numbers.searchsorted(candidates), found) for topic, found in drops], axis=0)
    starts = candidates[2 * witnesses > len(drops)]
    explains_all = all(np.isin(found, topic.numbers.searchsorted(starts)).all() for topic, found in drops)
    return starts.tolist() if explains_all else None, float(seconds)


def _drops(times: np.ndarray, seconds: float) -> np.ndarray:
    """Where the times go back and stay back. There are none if parts of one run are merely stored out of order."""
    found = np.flatnonzero((times[1:-1] < times[:-2] - int(seconds * 1e9)) & (times[2:] < times[:-2])) + 1
    parts = sorted((part.min(), part.max()) for part in np.split(times, found))
    longest = max(1e9, np.diff(times).max())
    return found[:0] if all(0 < later[0] - earlier[1] <= longest for earlier, later in pairwise(parts)) else found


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
