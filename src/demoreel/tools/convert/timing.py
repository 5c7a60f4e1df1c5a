"""Notice frames that stand still or come late, which reach a high PSNR where most of the scene does not move.

So this looks only at what moves: the pixels that change much between two steps of the source.
"""

from collections.abc import Iterator
from itertools import chain, pairwise

import numpy as np

from demoreel.dataset.column import Column
from demoreel.dataset.derived_columns import resized
from demoreel.storage.threads import map_files, usable_cores

_NEAR, _FAR = 1, 8  # steps apart; the far one is for slow motion
_SHRINK = 4  # which removes the noise and the fine detail that a codec may drop
_MOVED_LEVELS, _LEAST_MOVED = 32, 8
_ABOVE_USUAL_ERROR = 64  # at a low quality, a codec passes over larger changes
# The two frames' squared errors, as a share of the squared change. A still copy of any picture gives 0.5 or more.
_MOST_ERROR = 0.45
_ROWS_IN_SHARE = 128


def mistimed(expected: Column, output: Column, frames: int | None) -> list[tuple[int, int]]:
    """Pairs of rows between which `output` does not move as `expected` does. `frames` is how many places to try."""
    height, width = (max(1, side // _SHRINK) for side in expected.field.shape[:2])
    columns = [resized(column, (height, width)) for column in (expected, output)]
    shares = list(_shares(expected, frames))
    found = map_files(lambda rows: list(_mistimed(columns, rows)), shares, "Comparing motion", usable_cores())
    return list(chain.from_iterable(found))


def _shares(column: Column, frames: int | None) -> Iterator[np.ndarray]:
    """Ascending rows, each time of one episode."""
    starts = column.starts.tolist()
    if frames is None or frames * 3 >= starts[-1]:
        for start, stop in pairwise(starts):
            yield from (
                np.arange(at, min(at + _ROWS_IN_SHARE + _FAR, stop)) for at in range(start, stop, _ROWS_IN_SHARE)
            )
        return
    rows = (2 * np.arange(frames) + 1) * starts[-1] // (2 * frames)
    for row, episode in zip(rows.tolist(), column.locate(rows)[0].tolist(), strict=True):
        first = max(starts[episode], min(row, starts[episode + 1] - 1 - _FAR))
        near = first + np.array([0, _NEAR, _FAR])
        yield near[near < starts[episode + 1]]


def _mistimed(columns: list[Column], rows: np.ndarray) -> Iterator[tuple[int, int]]:
    recent: dict[int, tuple[np.ndarray, np.ndarray]] = {}
    for column in columns:
        column.prepare()
    for row, *frames in zip(rows.tolist(), *(column.each(rows) for column in columns), strict=True):
        wanted, got = (np.atleast_3d(frame).astype(np.float32) for frame in frames)
        recent[row] = wanted, np.square(got - wanted).mean(axis=2)
        earlier = (other for other in (row - _NEAR, row - _FAR) if other in recent)
        yield from ((other, row) for other in earlier if _share_missed(recent[other], recent[row]) > _MOST_ERROR)
        recent.pop(row - _FAR, None)
    for column in columns:
        column.release()


def _share_missed(before: tuple[np.ndarray, np.ndarray], after: tuple[np.ndarray, np.ndarray]) -> float:
    """Each is a frame of the source, and the output's squared error at each of its pixels."""
    change, error = np.square(after[0] - before[0]).mean(axis=2), before[1] + after[1]
    moved = change > max(_MOVED_LEVELS**2, _ABOVE_USUAL_ERROR * float(np.median(error)))
    if np.count_nonzero(moved) < _LEAST_MOVED:
        return 0.0
    return float(error[moved].sum() / change[moved].sum())
