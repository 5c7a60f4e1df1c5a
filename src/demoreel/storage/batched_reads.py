"""Many reads in one system call, through Linux's `io_submit`.

A thread takes the GIL again after each `preadv`. With reads of tens of microseconds, threads then spend more time
waking each other than copying. This way a whole part of a batch is read without it.
"""

import ctypes
import errno
import platform
import sys
from collections import deque
from contextlib import suppress
from functools import partial

import numpy as np

from demoreel.runtime.threads import at_fork

MOST_READS = 256
# io_setup, io_submit and io_getevents. The C library does not wrap them.
_CALLS = {"x86_64": (206, 209, 208), "aarch64": (0, 2, 4)}.get(platform.machine()) if sys.platform == "linux" else None
_RWF_NOWAIT, _F_GET_SEALS = 8, 1034
# Of `struct iocb` and `struct io_event`, as 64-bit words on a little-endian machine.
_REQUEST_WORDS, _EVENT_WORDS = 8, 4
_ID, _FLAGS, _DESCRIPTOR, _ADDRESS, _SIZE, _OFFSET = range(6)
_RESULT = 2


class _Queue:
    """One thread uses it at a time. The kernel frees it when the process ends."""

    def __init__(self) -> None:
        if _CALLS is None or sys.maxsize < 2**32:
            raise OSError("There is no io_submit here.")
        setup, self._submit, self._collect = _CALLS
        self._syscall = ctypes.CDLL(None, use_errno=True).syscall
        self._syscall.restype, self._syscall.argtypes = ctypes.c_long, [ctypes.c_long] * 6
        context = ctypes.c_long(0)
        if self._syscall(setup, MOST_READS, ctypes.addressof(context), 0, 0, 0) < 0:
            raise OSError(ctypes.get_errno(), "io_setup is refused.")
        self._context = context.value
        self._requests = np.zeros((MOST_READS, _REQUEST_WORDS), np.int64)
        self._requests[:, _ID] = np.arange(MOST_READS)
        self._pointers = self._requests.ctypes.data + self._requests.strides[0] * np.arange(MOST_READS, dtype=np.int64)
        self._events = np.zeros((MOST_READS, _EVENT_WORDS), np.int64)
        self._pointers_at, self._events_at = self._pointers.ctypes.data, self._events.ctypes.data

    def read(
        self, descriptors: np.ndarray, offsets: np.ndarray, addresses: np.ndarray, sizes: np.ndarray, flags: int
    ) -> np.ndarray:
        requests, done = self._requests[: len(sizes)], np.zeros(len(sizes), bool)
        requests[:, _FLAGS] = flags << 32
        requests[:, _DESCRIPTOR] = descriptors << 32  # the low half is the operation, and 0 is a read
        requests[:, _ADDRESS], requests[:, _SIZE], requests[:, _OFFSET] = addresses, sizes, offsets
        waiting = self._syscall(self._submit, self._context, len(sizes), self._pointers_at, 0, 0)
        while waiting > 0:  # reads of the page cache have ended by now
            count = self._syscall(self._collect, self._context, waiting, waiting, self._events_at, 0)
            if count < 0 and ctypes.get_errno() != errno.EINTR:
                raise OSError(ctypes.get_errno(), "io_getevents failed.")
            events = self._events[: max(count, 0)]
            done[events[:, _ID]] = events[:, _RESULT] == sizes[events[:, _ID]]
            waiting -= len(events)
        return done


_idle: deque[_Queue] = deque()
_is_refused = False
at_fork(after_in_child=_idle.clear)  # a child does not inherit them


def read_cached(descriptors: np.ndarray, stretches: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Fill `out[start:stop]` for up to `MOST_READS` rows of offset, start and stop, without waiting for the disk.

    Says which are whole. Where the system refuses the call, none is. `out` is flat and contiguous bytes.
    """
    offsets, starts, stops = stretches.T
    if not out.flags.writeable or ((starts < 0) | (stops < starts) | (stops > len(out))).any():
        raise AssertionError("A stretch lies outside its buffer.")
    queue = _take_queue()
    if queue is None:
        return np.zeros(len(starts), bool)
    read = partial(queue.read, descriptors, offsets, out.ctypes.data + starts, stops - starts)
    done = read(_RWF_NOWAIT)
    if len(done) and not done[0] and _lies_in_memory(descriptors.item(0)):
        done = read(0)
    _idle.append(queue)  # not after an interrupt, which may have left events in it
    return done


def _lies_in_memory(descriptor: int) -> bool:
    """As in /dev/shm, which refuses to promise that a read will not wait, though none does."""
    import fcntl

    try:  # only such files have seals
        fcntl.fcntl(descriptor, _F_GET_SEALS)
    except OSError:
        return False
    return True


def _take_queue() -> _Queue | None:
    global _is_refused
    with suppress(IndexError):
        return _idle.pop()
    try:
        return None if _is_refused else _Queue()
    except OSError:
        _is_refused = True
        return None
