"""Run shards as Ray tasks. The driver's side comes first, and then what runs on the workers."""

import math
import pickle
import time
import traceback
import uuid
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from demoreel.cluster.broadcast import (
    Broadcast,
    SharedEntries,
    UsedEntries,
    adopt_used,
    collect_used,
    dumps,
    picklable,
    this_node,
)
from demoreel.errors import ClusterError, DataError, DataWarning, OutputError
from demoreel.runtime.executors import Advance, Shards
from demoreel.runtime.threads import Item, Result
from demoreel.storage.locations import Location, as_path, forget_listings
from demoreel.storage.outputs import write_whole
from demoreel.version import __version__

_SECONDS_BETWEEN_REPORTS = 0.5
_MOST_TASKS = 4096  # or four for each core. Past that, a task takes several items.
_TASKS_FOR_A_GPU = 16  # few, since Ray starts a new process for each
_RETRIES = 3
_SECONDS_BETWEEN_LOOKS = 0.25
_SECONDS_TO_STOP = 10


class RayExecutor:
    """The `Executor` that `on_ray` puts in place of threads."""

    def __init__(self) -> None:
        self._entries = SharedEntries()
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
        broadcast = Broadcast.of((shards.work, shards.items), self._entries)
        running: dict[Any, int] = {}  # the position of each task's first item
        with ExitStack() as stack:
            marker = shards.output and _new_marker(as_path(shards.output))
            actor = shards.output and stack.enter_context(
                _progress_actor()
            )  # other shards are short, and count when done
            stack.callback(_stop, running)
            for start in range(0, count, size):
                running[task.remote(broadcast, range(count)[start : start + size], marker, actor)] = start
            return _gather(running, _Progress(advance, actor), stops_at_once=shards.output is not None)


class _Progress:
    """Advances the bar by what the tasks report, while they run and when they end."""

    def __init__(self, advance: Advance, actor: Any) -> None:
        self._advance, self._actor = advance, actor
        self._done: dict[int, int] = {}
        self._asked: Any = None

    def note(self, task: int, done: int) -> None:
        if (more := done - self._done.get(task, 0)) > 0:
            self._done[task] = done
            self._advance(more)

    def look(self) -> None:
        """Take the actor's latest news, without waiting, since the work does not depend on it."""
        if self._actor is None:
            return
        if self._asked is None or ray.wait([self._asked], timeout=0)[0]:
            with suppress(RayError):
                for task, done in ({} if self._asked is None else ray.get(self._asked)).items():
                    self.note(task, done)
            self._asked = self._actor.news.remote()


def _gather(running: dict[Any, int], progress: _Progress, stops_at_once: bool) -> list[Any]:
    """Wait for the results. Unless it `stops_at_once`, the error is the first item's that has one, as on threads."""
    results: dict[int, list[Any]] = {}
    failures: dict[int, BaseException] = {}
    while running and not (failures and (stops_at_once or min(failures) < min(running.values()))):
        ready, _ = ray.wait(list(running), num_returns=len(running), timeout=_SECONDS_BETWEEN_LOOKS)
        for task in ready:
            start, outcome = running.pop(task), _outcome(task)
            results[start], failure, warned = pickle.loads(outcome.content)
            if failure is not None:
                failures[start] = failure
            for message in warned:
                warnings.warn(message, DataWarning, stacklevel=2)
            adopt_used(outcome.entries)
            progress.note(start, outcome.done)
        progress.look()
    if failures:
        raise failures[min(failures)]
    return [result for start in sorted(results) for result in results[start]]


def _outcome(task: Any) -> "_Outcome":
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
    """End the tasks, so that none writes once the output is unlocked. They are asked first, and can then clear up."""
    tasks = list(running)
    for force in (False, True):
        for task in reversed(tasks):  # the waiting ones first, or they would start in place of the others
            ray.cancel(task, force=force)
        if tasks:
            _, tasks = ray.wait(tasks, num_returns=len(tasks), timeout=_SECONDS_TO_STOP)


def _new_marker(folder: Location) -> Location:
    """Write a file for the workers to look for. It is deleted with its folder, once the output is finished."""
    marker = folder / f"{uuid.uuid4().hex}.marker"
    write_whole(marker, b"Workers look for this file, to be sure that they write where the driver reads.\n")
    return marker


@contextmanager
def _progress_actor() -> Iterator[Any]:
    actor = ray.remote(num_cpus=0, max_restarts=-1)(_ProgressActor).remote()
    try:
        yield actor
    finally:
        ray.kill(actor)


@dataclass(frozen=True)
class _Outcome:
    """What a task returns. An error is part of it, so that Ray does not wrap it on its way to the caller."""

    content: bytes  # the results, the error or None, and the warnings
    done: int
    entries: UsedEntries


class _ProgressActor:
    """An actor that knows how far each task is. A task that is run again starts from 0, so nothing counts twice."""

    def __init__(self) -> None:
        self._done: dict[int, int] = {}

    def report(self, task: int, done: int) -> None:
        self._done[task] = done

    def news(self) -> dict[int, int]:
        news, self._done = self._done, {}
        return news


def run_task(broadcast: Broadcast, positions: range, marker: Location | None, actor: Any) -> _Outcome:
    done, reported_at = 0, time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, reported_at
        done += amount
        if actor is not None and time.monotonic() - reported_at > _SECONDS_BETWEEN_REPORTS:
            reported_at = time.monotonic()
            actor.report.remote(positions.start, done)

    results, failure = [], None
    used: UsedEntries = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DataWarning)
        try:
            if marker is not None:
                _require_seen(marker)
            received = broadcast.receive()
            work, items = received.value
            with collect_used(received.datasets, received.entries) as used:
                results = [work(items[position], advance) for position in positions]
        except Exception as error:
            failure = picklable(error)
            if not isinstance(error, DataError | ClusterError):  # a fault in code, whose place matters
                vars(failure)["__notes__"] = [f"{this_node()} raised it:\n{traceback.format_exc()}"]
    warned = [str(one.message) for one in caught if issubclass(one.category, DataWarning)]
    return _Outcome(dumps((results, failure, warned)), done, used)


@lru_cache(1)
def _require_seen(marker: Location) -> None:
    """Refuse a folder of the same name on the node's own disk, which does not hold the marker."""
    try:
        forget_listings(marker)
        cause = "" if marker.exists() else "."
    except (DataError, OSError) as error:
        cause = f": {error}"
    if cause:
        raise OutputError(
            f"{this_node()} does not see {marker.parent}{cause}\n  "
            "Write to a disk that all nodes share, or to a bucket that they may all write to."
        )
