"""What runs on Ray's workers."""

import time
import traceback
import warnings
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from demoreel.cluster.entries import Used, collecting
from demoreel.cluster.shipping import Shipment, pickled, portable, this_node
from demoreel.errors import ClusterError, DataError, DataWarning, OutputError
from demoreel.storage.locations import Location, look_again

_SECONDS_BETWEEN_REPORTS = 0.5


@dataclass(frozen=True)
class Outcome:
    """An error is returned, not raised, so that it reaches the caller as itself and Ray does not wrap it."""

    content: bytes  # the results, the error or None, and the warnings
    done: int
    entries: Used


class Board:
    """An actor that knows how far each task is. A task that is run again starts from 0, so nothing counts twice."""

    def __init__(self) -> None:
        self._done: dict[int, int] = {}

    def report(self, task: int, done: int) -> None:
        self._done[task] = done

    def news(self) -> dict[int, int]:
        news, self._done = self._done, {}
        return news


def run_task(shipment: Shipment, positions: range, marker: Location | None, board: Any) -> Outcome:
    done, reported_at = 0, time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, reported_at
        done += amount
        if board is not None and time.monotonic() - reported_at > _SECONDS_BETWEEN_REPORTS:
            reported_at = time.monotonic()
            board.report.remote(positions.start, done)

    results, failure = [], None
    used: Used = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DataWarning)
        try:
            if marker is not None:
                _require_seen(marker)
            opened = shipment.opened()
            work, items = opened.value
            with collecting(opened.datasets, opened.parcels) as used:
                results = [work(items[position], advance) for position in positions]
        except Exception as error:
            failure = portable(error)
            if not isinstance(error, DataError | ClusterError):  # a fault in code, whose place matters
                vars(failure)["__notes__"] = [f"{this_node()} raised it:\n{traceback.format_exc()}"]
    said = [str(one.message) for one in caught if issubclass(one.category, DataWarning)]
    return Outcome(pickled((results, failure, said)), done, used)


@lru_cache(1)
def _require_seen(marker: Location) -> None:
    """A folder of the same name on the node's own disk does not hold the marker."""
    try:
        look_again(marker)
        cause = "" if marker.exists() else "."
    except (DataError, OSError) as error:
        cause = f": {error}"
    if cause:
        raise OutputError(
            f"{this_node()} does not see {marker.parent}{cause}\n  "
            "Write to a disk that all nodes share, or to a bucket that they may all write to."
        )
