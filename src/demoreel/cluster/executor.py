"""The driver's side: hand shards to Ray as tasks, and gather their outcomes."""

import math
import pickle
import uuid
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from demoreel.cluster.entries import Parcels, adopt
from demoreel.cluster.shipping import Shipment
from demoreel.cluster.worker import Board, Outcome, run_task
from demoreel.errors import ClusterError, DataWarning
from demoreel.runtime.executors import Advance, Shards
from demoreel.runtime.threads import Item, Result
from demoreel.storage.locations import Location, as_path
from demoreel.storage.outputs import write_whole
from demoreel.version import __version__

_MOST_TASKS = 4096  # or four for each core. Past that, a task takes several items.
_TASKS_FOR_A_GPU = 16  # few, since Ray starts a new process for each
_RETRIES = 3
_SECONDS_BETWEEN_LOOKS = 0.25
_SECONDS_TO_STOP = 10


class RayExecutor:
    def __init__(self) -> None:
        self._parcels = Parcels()
        # By default, Ray was seen to queue shards on a busy node for ten seconds while another stood idle.
        options = {"num_cpus": 1, "max_retries": _RETRIES, "scheduling_strategy": "SPREAD"}
        self._on_cpu, self._on_gpu = (ray.remote(num_gpus=gpus, **options)(run_task) for gpus in (0, 1))

    def run(self, shards: Shards[Item, Result], advance: Advance) -> list[Result]:
        if not shards.items:
            return []
        resources, count = ray.cluster_resources(), len(shards.items)
        gpus = resources.get("GPU", 0) if shards.wants_gpu else 0
        task = self._on_gpu if gpus else self._on_cpu
        size = math.ceil(count / (gpus * _TASKS_FOR_A_GPU or max(_MOST_TASKS, 4 * resources.get("CPU", 0))))
        shipment = Shipment.of((shards.work, shards.items), self._parcels)
        running: dict[Any, int] = {}  # the position of each task's first item
        with ExitStack() as stack:
            marker = shards.output and _new_marker(as_path(shards.output))
            board = shards.output and stack.enter_context(_board())  # other shards are short, and count when done
            stack.callback(_stop, running)
            for start in range(0, count, size):
                running[task.remote(shipment, range(count)[start : start + size], marker, board)] = start
            return _gathered(running, _Progress(advance, board), stops_at_once=shards.output is not None)


class _Progress:
    def __init__(self, advance: Advance, board: Any) -> None:
        self._advance, self._board = advance, board
        self._done: dict[int, int] = {}
        self._asked: Any = None

    def note(self, task: int, done: int) -> None:
        if (more := done - self._done.get(task, 0)) > 0:
            self._done[task] = done
            self._advance(more)

    def look(self) -> None:
        """Never waits: the work does not depend on the board."""
        if self._board is None:
            return
        if self._asked is None or ray.wait([self._asked], timeout=0)[0]:
            with suppress(RayError):
                for task, done in ({} if self._asked is None else ray.get(self._asked)).items():
                    self.note(task, done)
            self._asked = self._board.news.remote()


def _gathered(running: dict[Any, int], progress: _Progress, stops_at_once: bool) -> list[Any]:
    """Unless it `stops_at_once`, the error is that of the first item that has one, as on threads."""
    results: dict[int, list[Any]] = {}
    failures: dict[int, BaseException] = {}
    while running and not (failures and (stops_at_once or min(failures) < min(running.values()))):
        ready, _ = ray.wait(list(running), num_returns=len(running), timeout=_SECONDS_BETWEEN_LOOKS)
        for task in ready:
            start, outcome = running.pop(task), _outcome(task)
            results[start], failure, said = pickle.loads(outcome.content)
            if failure is not None:
                failures[start] = failure
            for message in said:
                warnings.warn(message, DataWarning, stacklevel=2)
            adopt(outcome.entries)
            progress.note(start, outcome.done)
        progress.look()
    if failures:
        raise failures[min(failures)]
    return [result for start in sorted(results) for result in results[start]]


def _outcome(task: Any) -> Outcome:
    try:
        return ray.get(task)
    except RayTaskError as error:  # `run_task` returns the work's errors, so it could not start
        cause = str(error.cause).strip().splitlines()[-1:]
        raise ClusterError(
            f"A Ray worker cannot run demoreel: {''.join(cause)}\n  Install demoreel {__version__} on every node."
        ) from None
    except RayError as error:
        raise ClusterError(
            f"Ray gave up on a shard ({type(error).__name__}). Its worker or node died each time, perhaps for lack of "
            "memory; Ray's logs tell. The same call continues from what is done."
        ) from None


def _stop(running: dict[Any, int]) -> None:
    """So that nothing writes to an output once its lock is given up. Asked first, workers clear up after themselves."""
    tasks = list(running)
    for force in (False, True):
        for task in reversed(tasks):  # the waiting ones first, or they would start in place of the others
            ray.cancel(task, force=force)
        if tasks:
            _, tasks = ray.wait(tasks, num_returns=len(tasks), timeout=_SECONDS_TO_STOP)


def _new_marker(folder: Location) -> Location:
    """It goes with the folder, once the output is finished."""
    marker = folder / f"{uuid.uuid4().hex}.marker"
    write_whole(marker, b"Workers look for this file, to be sure that they write where the driver reads.\n")
    return marker


@contextmanager
def _board() -> Iterator[Any]:
    board = ray.remote(num_cpus=0, max_restarts=-1)(Board).remote()
    try:
        yield board
    finally:
        ray.kill(board)
