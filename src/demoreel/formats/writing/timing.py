"""Whether a dataset's timestamps say no more than its rate, or contradict it."""

from dataclasses import replace

import numpy as np

from demoreel.dataset.column import Column
from demoreel.dataset.field import Field
from demoreel.dataset.source import Source
from demoreel.dataset.view import View
from demoreel.errors import DataError

_EPISODES_MEASURED = 8
_RATE_SLACK = 0.05
_NEAR_ENOUGH = 1e-4  # seconds, as in LeRobot
_LONGEST_TRIM = 1e5  # seconds; later times are those of a clock, and worth keeping


def is_grid_of_trimmed(data: View) -> bool:
    """Whether the timestamps step evenly at the rate, and start late only because steps were trimmed."""
    if not (data.fps and data.source.time_key and (data.source.edits or "frame_index" in data.fields)):
        return False
    is_late = False
    for episode in data:
        times = np.asarray(episode.timestamps)[: len(episode)]
        errors = abs(times - times[0] - np.arange(len(times)) / data.fps)
        if not (0 <= times[0] < _LONGEST_TRIM and (errors <= _NEAR_ENOUGH).all()):
            return False
        is_late |= bool(times[0] > _NEAR_ENOUGH)
    return is_late


def counted_from_zero(data: View) -> View:
    """With LeRobot's timestamps in place of its own, for a comparison in this process."""
    key = str(data.source.time_key)
    source = replace(data.source, columns={**data.source.columns, key: _StepTimes(data.source, key)})
    return View(source, lambda: source, data.episodes)


class _StepTimes(Column):
    def __init__(self, source: Source, key: str) -> None:
        super().__init__(Field((), np.dtype(np.float32)), source.columns[key].starts)
        self._fps = float(source.fps or 0)

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        out[...] = self.locate(rows)[1] / self._fps


def require_true_rate(data: View) -> None:
    """Refuse a rate that the user gave and the timestamps contradict. It would only relabel the steps."""
    source = data.source
    if not (data.fps and source.time_key and source.options.fps == data.fps):
        return
    intervals = np.concatenate([np.diff(np.asarray(episode.timestamps)) for episode in data[:_EPISODES_MEASURED]])
    if not len(intervals := intervals[intervals > 0]):
        return
    rates = 1 / np.array([np.median(intervals), intervals.mean()])  # pauses spoil one, and uneven steps the other
    if (abs(data.fps / rates - 1) > _RATE_SLACK).all():
        raise DataError(
            f"{data.path} has timestamps of {rates[0]:.4g} steps per second, so fps={data.fps:g} would play it at the "
            f"wrong speed. To lower the rate, use edit(resample=...) (--resample). If the timestamps are wrong, drop "
            f"the field {source.time_key!r}."
        )
