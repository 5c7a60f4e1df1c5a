"""Notice frames that stand still, or come early or late. They reach a high PSNR where most of the scene does not move.

So this looks only at the pixels that change between two steps of the first dataset, and asks what share of that
change the second has made. A codec's error, which has nothing to do with the change, averages out of the share.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from demoreel.dataset.column import Column, starts_of
from demoreel.dataset.derived_columns import resized
from demoreel.errors import DataError
from demoreel.runtime.threads import map_files, usable_cores

_SHRINK = 4  # which removes the noise and the fine detail that a codec may drop
# A codec may put off a small change for a step or two, so it takes this many moves in a row, or one long gap.
_RUN, _GAP = 3, 8
_STEP_CHANGE, _GAP_CHANGE = 8 / 255, 16 / 255  # in a pixel that moves
_ABOVE_USUAL_ERROR = 16  # of squares: at a low quality, a codec passes over larger changes
_LEAST_PIXELS = 4
_MOST_MISSED = 0.75  # a frame that is a whole step off misses 1, and a blend of the two steps 0.5
_STEPS_IN_SHARE = 128


class Mistimed(NamedTuple):
    episode: int  # a position among those given
    step: int
    message: str


class _Frame(NamedTuple):
    wanted: np.ndarray
    error: np.ndarray
    usual_error: float  # squared


def mistimed(
    columns: Sequence[Column], first_rows: Sequence[np.ndarray], lengths: np.ndarray, places: int | None
) -> list[Mistimed]:
    """For each episode, the first place at which the second of two colour columns does not move as the first does.

    An episode starts at its `first_rows` in each. `places` is how many to try, spread evenly; None is all.
    """
    height, width = (max(1, min(column.field.shape[axis] for column in columns) // _SHRINK) for axis in (0, 1))
    small = [resized(column, (height, width)) for column in columns]

    for column in columns:
        column.prepare()

    def judge(share: tuple[int, range]) -> Mistimed | None:
        episode, steps = share
        try:
            frames = (
                column.each(first[episode] + np.array(steps)) for column, first in zip(small, first_rows, strict=True)
            )
            return _first_fault(episode, steps, map(_compared, *frames))
        except DataError as error:
            if isinstance(error.__cause__, OSError | ImportError):  # no fault of the data
                raise
            return None  # the comparison of values tells of frames that cannot be read
        finally:
            for column in columns:
                column.release()

    first: dict[int, Mistimed] = {}
    for found in filter(None, map_files(judge, list(_shares(lengths, places)), "Comparing motion", usable_cores())):
        first.setdefault(found.episode, found)
    return list(first.values())


def white_of(frame: np.ndarray) -> int:
    """Floats are taken to run up to 1, or else 255."""
    return int(np.iinfo(frame.dtype).max) if frame.dtype.kind == "u" else 255 if frame.max(initial=0) > 1 else 1


def _shares(lengths: np.ndarray, places: int | None) -> Iterator[tuple[int, range]]:
    """An episode, and steps of it."""
    starts = starts_of(lengths)
    if places is None or places * _GAP >= starts[-1]:
        for episode, length in enumerate(lengths.tolist()):
            for first in range(0, length, _STEPS_IN_SHARE):
                yield episode, range(first, min(first + _STEPS_IN_SHARE + _GAP, length))
        return
    for row in (2 * np.arange(places) + 1) * starts[-1] // (2 * places):
        episode = int(starts.searchsorted(row, side="right")) - 1
        stop = min(row - starts[episode] + _GAP + 1, lengths[episode])
        yield episode, range(max(0, stop - _GAP - 1), stop)


def _compared(ours: np.ndarray, theirs: np.ndarray) -> _Frame:
    scale = np.float32(1 / white_of(ours))
    scaled = (np.nan_to_num(np.atleast_3d(frame) * scale, posinf=0, neginf=0) for frame in (ours, theirs))
    wanted, got = np.broadcast_arrays(*scaled)
    error = got - wanted
    return _Frame(wanted, error, float(np.median(_mean_square(error))))


def _first_fault(episode: int, steps: range, frames: Iterator[_Frame]) -> Mistimed | None:
    recent: deque[_Frame] = deque(maxlen=_GAP + 1)
    moves: deque[tuple[int, np.ndarray]] = deque(maxlen=_RUN)  # steps may lie between, as a slow camera repeats frames
    for step, frame in zip(steps, frames, strict=True):
        recent.append(frame)
        missed = _missed(recent[0], frame, _GAP_CHANGE) if len(recent) > _GAP else None
        if missed is not None and missed.sum() > _MOST_MISSED:
            message = f"Over the next {_GAP} steps it does not move as it should, so it looks frozen or out of step."
            return Mistimed(episode, step - _GAP, message)
        if len(recent) > 1 and (missed := _missed(recent[-2], frame, _STEP_CHANGE)) is not None:
            moves.append((step, missed))
        if len(moves) == _RUN and (first := moves[0][0]) > step - _GAP:
            early, late = np.min([missed for _, missed in moves], axis=0) > _MOST_MISSED
            if early:
                return Mistimed(episode, first - 1, "It fits the step after better, so it looks early or frozen.")
            if late:
                return Mistimed(episode, first, "It fits the step before better, so it looks late or frozen.")
    return None


def _missed(before: _Frame, after: _Frame, least_change: float) -> np.ndarray | None:
    """The share of the change that the earlier frame has made already, and the share that the later has yet to make."""
    change = after.wanted - before.wanted
    moved = _mean_square(change) > max(least_change**2, _ABOVE_USUAL_ERROR * (before.usual_error + after.usual_error))
    if np.count_nonzero(moved) < _LEAST_PIXELS:
        return None
    change = change[moved]
    return np.array([(before.error[moved] * change).sum(), -(after.error[moved] * change).sum()]) / (change**2).sum()


def _mean_square(frame: np.ndarray) -> np.ndarray:
    return np.einsum("hwc,hwc->hw", frame, frame) / frame.shape[2]
