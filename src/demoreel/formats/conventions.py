"""Recognize the names, shapes and file numbers that recorders use by habit, in formats that declare nothing."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from demoreel.dataset.column import Column
from demoreel.dataset.derived_columns import channels_last
from demoreel.dataset.field import TASK, TEXT_FIELD, Field, Kind, array_kind
from demoreel.dataset.guesses import TRAINING, VALIDATION
from demoreel.errors import DamageError, Problem, listing

# Each in order of preference.
TASK_NAMES = (
    "language_instruction",
    "natural_language_instruction",
    "instruction",
    "task_instruction",
    "task_description",
    "language_raw",
    "language",
    "lang",
    "prompt",
    "current_task",
    "task",
)
FPS_NAMES = ("fps", "control_freq", "frame_rate")
TIME_NAMES = ("timestamp", "timestamps", "time")
_TIMES_TRIED = 100
# Outside this, the spacing is more likely a count of steps or of milliseconds than of seconds.
_PLAUSIBLE_SECONDS = (1e-4, 0.99)
_CHANNELS = (1, 3, 4)
_LAST_NUMBER = re.compile(r"(.*?)([0-9]{1,9})([^0-9/]*(?:\.[a-zA-Z]\w*)*)")


def is_channels_first(key: str, shape: tuple[int, ...], dtype: np.dtype) -> bool:
    if len(shape) != 3 or shape[0] not in _CHANNELS or shape[2] in _CHANNELS:
        return False
    return array_kind(key, (*shape[1:], shape[0]), dtype) != "numeric"


def stored_kind(key: str, shape: tuple[int, ...], dtype: np.dtype) -> Kind:
    """Guess the kind of an array of numbers, which may be a picture whose channels come first."""
    return array_kind(key, (*shape[1:], shape[0]) if is_channels_first(key, shape, dtype) else shape, dtype)


def with_channels_last(key: str, column: Column) -> Column:
    """Serve pictures that are stored with their channels first as height x width x channels."""
    return channels_last(column) if is_channels_first(key, column.field.shape, column.field.dtype) else column


def positive(value: Any) -> float | None:
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            return float(value) if 0 < float(value) < math.inf else None
    return None


def holds_seconds(key: str, field: Field, starts: np.ndarray, read: Callable[[int, int], np.ndarray]) -> bool:
    """Whether a field is named and spaced like times. `read(episode, count)` gives an episode's first values."""
    is_named = key.rpartition("/")[2] in TIME_NAMES
    if is_named and field.dtype.kind == "f" and field.shape in ((), (1,)) and len(counts := np.diff(starts)):
        with suppress(DamageError):  # a read of the field will tell
            times = read(int(counts.argmax()), min(int(counts.max()), _TIMES_TRIED))
            gaps = np.diff(times[np.isfinite(times)])
            return len(gaps) > 0 and bool(_PLAUSIBLE_SECONDS[0] <= np.median(gaps) <= _PLAUSIBLE_SECONDS[1])
    return False


def with_task(columns: dict[str, Column], of_episodes: Column | None) -> dict[str, Column]:
    """Add the field of the task. A text for each step is preferred to one for each episode."""
    texts = [key for key, column in columns.items() if column.field == TEXT_FIELD]
    per_step = [key for name in (TASK, *TASK_NAMES) for key in texts if key.rpartition("/")[2] == name]
    task = columns[per_step[0]] if per_step else of_episodes
    if task is None:
        return columns
    if columns.get(TASK, task) is not task:
        columns = {f"stored/{TASK}" if key == TASK else key: column for key, column in columns.items()}
    return columns | {TASK: task}


def add_column(columns: dict[str, Column], key: str, column: Column) -> None:
    """Add a column that demoreel derives. One that the files store under its key becomes `stored/<key>`."""
    if key in columns:
        columns[f"stored/{key}"] = columns.pop(key)
    columns[key] = column


def folder_splits(paths: Iterable[str]) -> dict[str, set[int]]:
    """Return the numbers of the episodes below each folder such as train or val, given each episode's path."""
    splits = defaultdict(set)
    for number, path in enumerate(paths):
        for folder in path.split("/")[:-1]:
            if TRAINING.fullmatch(folder.lower()) or VALIDATION.fullmatch(folder.lower()):
                splits[folder].add(number)
    return dict(splits)


def numbering_notes(paths: Iterable[str]) -> list[Problem]:
    """Note the gaps in the files' numbers, which are the only trace that a lost recording leaves in a folder.

    They are only notes, as people delete bad recordings. Numbers that are mostly gaps are times or ids.
    """
    series: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    for match in filter(None, map(_LAST_NUMBER.fullmatch, paths)):
        series[match[1], match[3]][int(match[2])] = match[2]
    notes: list[Problem] = []
    for (start, end), found in series.items():
        first, last = min(found), max(found)
        if len(found) < last - first + 1 <= 2 * len(found):
            absent = [f"{start}{n:0{len(found[first])}}{end}" for n in range(first, last) if n not in found]
            text = f"The files' numbers skip {listing(absent, 3)}, which is taken to be on purpose."
            notes.append(Problem(text, file=absent[0]))
    return notes
