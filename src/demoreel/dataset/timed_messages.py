"""Keep the times in LeRobot's persistent messages true when an edit leaves out steps."""

import json
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from demoreel.dataset.column import ChangedColumn, Column
from demoreel.dataset.mapped_columns import KeptSteps
from demoreel.errors import DataError

# A text field. Each step has a JSON list of messages, each with the `timestamp` from which on it holds.
PERSISTENT = "language_persistent"
_SLACK = 0.01  # of a step, since the times are float32


class Restamped(ChangedColumn):
    """Messages of the kept steps. Each begins at the first of those steps that it held for, counted at the new rate."""

    def __init__(self, messages: Column, kept: KeptSteps, old_fps: float, new_fps: float) -> None:
        super().__init__(messages, lambda texts: texts)
        self._kept, self._old_fps, self._new_fps = kept, old_fps, new_fps
        self._text: Callable[[int, str], str] = lru_cache(4096)(self._restamp)

    each = Column.each

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        self.inner.read(rows, out)
        out[...] = list(map(self._text, self.locate(rows)[0].tolist(), out.tolist()))

    def _restamp(self, episode: int, text: str) -> str:
        length = self._kept.lengths.item(episode)
        if length == self._kept.before[episode]:
            return text
        steps = self._kept.recorded(np.full(length, episode), np.arange(length))
        try:
            messages = json.loads(text)
            for message in messages:
                old_step = message["timestamp"] * self._old_fps
                if steps[0] - _SLACK <= old_step <= steps[-1] + _SLACK:
                    seconds = steps.searchsorted(old_step - _SLACK) / self._new_fps
                elif old_step < steps[0]:  # it stays in order, before the episode's start
                    seconds = (old_step - steps[0]) / self._old_fps
                else:
                    seconds = (length - 1) / self._new_fps + (old_step - steps[-1]) / self._old_fps
                message["timestamp"] = np.float32(seconds).item()
        except (ValueError, TypeError, KeyError) as error:
            raise DataError(f"{PERSISTENT!r} holds no list of timed messages ({error}). Drop that field.") from error
        return json.dumps(messages, ensure_ascii=False)
