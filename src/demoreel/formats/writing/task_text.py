"""The task is often a second name for a text field. A target with a place for the task holds that text once."""

import numpy as np

from demoreel.dataset.field import TASK
from demoreel.formats.writing.request import Request


def has_task(request: Request) -> bool:
    positions = range(len(request.data))
    return TASK in request.data.fields and any(any(request.values(TASK, position)) for position in positions)


def repeats_task(request: Request, key: str) -> bool:
    source = request.data.source
    if TASK not in source.columns or source.column(key).field != source.column(TASK).field:
        return False
    return source.column(key) is source.column(TASK) or all(
        np.array_equal(request.values(key, position), request.values(TASK, position))
        for position in range(len(request.data))
    )
