"""RLDS's flags on an episode's first and last step. They are data: one that was cut short has no `is_last`."""

import numpy as np

from demoreel.dataset.column import Column
from demoreel.dataset.field import Field
from demoreel.errors import DataError, counted
from demoreel.formats.writing.request import Request

_ENDS = {"is_first": 0, "is_last": -1}
FLAGS = tuple(_ENDS)


def is_flag(key: str, field: Field) -> bool:
    return key in FLAGS and field.dtype == bool and not field.shape


def usual(key: str, length: int) -> np.ndarray:
    """Of an episode that is whole."""
    values = np.zeros(length, bool)
    values[_ENDS[key]] = True
    return values


def why_unusual(request: Request, key: str) -> str | None:
    """For a target without such a flag: what is lost with it, if it was not recorded as usual."""
    if not is_flag(key, request.field(key)):
        return None
    recorded = (_recorded(*request.column(key).uncut(episode)) for episode in request.data.episodes.tolist())
    count = sum(values is not None and not np.array_equal(values, usual(key, len(values))) for values in recorded)
    lost = f"in {counted(count, 'episode')} it does not mark just the {key.removeprefix('is_')} step"
    return f"the target has no such flag, and {lost}; give it a name to keep it" if count else None


def _recorded(column: Column, episode: int) -> np.ndarray | None:
    """None if it is damaged."""
    if episode in column.gaps:
        return None
    rows = np.arange(*column.starts[episode : episode + 2])
    try:
        column.read(rows, values := np.empty(len(rows), bool))
    except DataError as error:
        if isinstance(error.__cause__, OSError):  # a failed read says nothing about the data
            raise
        return None
    return values
