"""Cut a file whose arrays run through many episodes, as D4RL's and replay buffers' do."""

import math
from collections.abc import Mapping

import numpy as np

from demoreel.dataset.column import runs
from demoreel.errors import DataError, Problem
from demoreel.formats.hdf5.index import Index
from demoreel.formats.hdf5.rows import read_leaf
from demoreel.storage import limits

ENDS_KEYS = ("episode_ends", "meta/episode_ends")
_NUMBER_KEYS = ("episode_index", "episode_idx", "episode_id")
_FLAG_KEYS = ("terminals", "timeouts", "dones", "done", "terminated", "truncated", "is_last")
Cut = tuple[list[int], list[str]]


def cut_points(
    index: Index, leaves: Mapping[str, int], flags: tuple[str, ...], steps: int, missing: list[str]
) -> Cut | None:
    """The first row of each episode and then the end of the last, and their names. None if the file is one episode."""
    if flags:
        last = _flagged(index, [leaves[key if key in leaves else key.removeprefix("data/")] for key in flags], steps)
        return _numbered([0, *(np.flatnonzero(last[:-1]) + 1).tolist(), steps])
    if key := next((key for key in ENDS_KEYS if key in leaves), None):
        return _by_ends(index, leaves[key], steps, missing)
    if key := next((key for key in _NUMBER_KEYS if _has_value_per_step(index, leaves.get(key), steps)), None):
        return _by_numbers(read_leaf(index, leaves[key], np.arange(steps)).reshape(-1))
    keys = [key for key in _FLAG_KEYS if _has_value_per_step(index, leaves.get(key), steps)]
    last = _flagged(index, [leaves[key] for key in keys], steps)
    if (last[:-1] & ~last[1:]).any():
        raise DataError(
            Problem(
                f"{index.file(leaves[keys[0]]).path} flags last steps before its end, so it may hold many episodes. "
                f"Cut it there with episodes={','.join(keys)!r}, or read it as one with episodes='/'.",
                "unsupported",
            )
        )
    return None


def _has_value_per_step(index: Index, leaf: int | None, steps: int) -> bool:
    if leaf is None:
        return False
    form = index.form(leaf)
    return form.content == "numbers" and math.prod(form.shape) == 1 and index.leaves["written"][leaf] >= steps


def _flagged(index: Index, leaves: list[int], steps: int) -> np.ndarray:
    last = np.zeros(steps, bool)
    for leaf in leaves:
        if not _has_value_per_step(index, leaf, steps):
            raise DataError(
                Problem(
                    f"{index.where(leaf)} cannot mark the ends of episodes: it lacks a flag for each step.",
                    "unsupported",
                )
            )
        last |= read_leaf(index, leaf, np.arange(steps)).reshape(-1) != 0
    return last


def _numbered(edges: list[int]) -> Cut:
    return edges, [f"episode_{number}" for number in range(len(edges) - 1)]


def _by_numbers(numbers: np.ndarray) -> Cut | None:
    starts = [start for start, _ in runs(numbers)]
    edges, distinct = [*starts, len(numbers)], numbers[starts].tolist()
    if len(starts) == 1:
        return None
    if numbers.dtype.kind not in "iu" or len(set(distinct)) < len(distinct):
        return _numbered(edges)
    return edges, [f"episode_{number}" for number in distinct]


def _by_ends(index: Index, leaf: int, steps: int, missing: list[str]) -> Cut:
    where, count = index.where(leaf), int(index.rows[leaf])
    limits.require_within(where, "episodes", max(count, 0), limits.MAX_EPISODE_STEPS)
    ends = read_leaf(index, leaf).reshape(-1) if count > 0 and _has_value_per_step(index, leaf, count) else np.empty(0)
    if not len(ends) or not (ends == np.round(ends)).all() or ends[0] < 0 or (ends[1:] < ends[:-1]).any():
        raise DataError(
            Problem(
                f"{where} is not a rising list of row numbers. To read the file as one, pass episodes='/'.",
                "bad-metadata",
                file=index.file(leaf).path,
            )
        )
    if ends[-1] != steps:
        missing.append(
            Problem(
                f"{where} ends at row {int(ends[-1]):,}, but the arrays have {steps:,} rows.",
                "wrong-rows",
                file=index.file(leaf).path,
                expected=int(ends[-1]),
                found=steps,
            )
        )
    edges = [0, *(min(int(end), steps) for end in ends)]
    filled = [number for number in range(len(ends)) if edges[number] < edges[number + 1]]
    return [*(edges[number] for number in filled), edges[-1]], [f"episode_{number}" for number in filled]
