"""Undo what the AV1 encoder does to the priority of threads."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def keeping_priority() -> Iterator[None]:
    """Start an encoder in this block, and the calling thread and the encoder's keep the caller's priority.

    Where it may, as for root, SVT-AV1 gives them the highest real-time priority as it starts, and has no option
    against that. Every later thread and child process would inherit it, and keep all else on the machine from running.
    """
    if sys.platform != "linux":
        yield
        return
    policy, priority = os.sched_getscheduler(0), os.sched_getparam(0)
    others = _thread_ids() - {threading.get_native_id()}
    try:
        yield
    finally:
        for thread in _thread_ids() - others:
            with suppress(ProcessLookupError):  # it has ended
                if os.sched_getscheduler(thread) == os.SCHED_FIFO:
                    os.sched_setscheduler(thread, policy, priority)


def _thread_ids() -> set[int]:
    return {int(folder.name) for folder in Path("/proc/self/task").glob("*")}
