"""Reuse the memory of large batches, since faulting in fresh pages costs more than filling them."""

import math
import threading
import weakref
from collections import deque

import numpy as np

_WORTH_REUSE_BYTES = 256 << 10  # below this, malloc reuses memory as well and for less
# More than a steady loop ever gives back at once. They fill only when a caller drops many batches that it had kept.
_MAX_SPARES = 64
_MAX_SPARE_BYTES = 1 << 30
_ROUNDED_BELOW_BYTES = 64 << 20
_LINE_BYTES = 64


class BufferPool:
    """Memory comes back only when the array handed out, and every view or tensor made from it, is gone."""

    def __init__(self) -> None:
        self._spare: deque[np.ndarray] = deque(maxlen=_MAX_SPARES)
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return BufferPool, ()

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        if size < _WORTH_REUSE_BYTES:
            return np.empty(shape, dtype)
        with self._lock:
            memory = self._take(size)
        # NumPy points every view at the array that stands on the memoryview, so that array outlives them all.
        lease = np.frombuffer(memory.data[:size], dtype)
        weakref.finalize(lease, self._spare.append, memory).atexit = False
        return lease.reshape(shape)

    def _take(self, size: int) -> np.ndarray:
        """The spare that came back last is the likeliest to be in the CPU's cache still."""
        spares = [self._spare.pop() for _ in range(len(self._spare))]  # meanwhile, finalizers only ever append
        fitting = next((spare for spare in spares if size <= len(spare) <= 2 * size), None)
        room = _MAX_SPARE_BYTES
        for spare in spares:
            if spare is not fitting and (room := room - len(spare)) >= 0:
                self._spare.appendleft(spare)
        return _fresh(size) if fitting is None else fitting


def _fresh(size: int) -> np.ndarray:
    """Starts on a cache line, so that no wide store falls across two."""
    if size < _ROUNDED_BELOW_BYTES:  # so that bundles of other lengths can use it; pages never touched cost nothing
        size = 1 << (size - 1).bit_length()
    memory = np.empty(size + _LINE_BYTES, np.uint8)
    first = -memory.ctypes.data % _LINE_BYTES
    return memory[first : first + size]
