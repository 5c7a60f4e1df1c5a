"""Reuse the memory of large batches, since faulting in fresh pages costs more than filling them."""

import math
import weakref
from collections import deque

import numpy as np

_WORTH_REUSE_BYTES = 128 << 10  # below this, malloc reuses memory by itself


class BufferPool:
    """Memory comes back only when the array handed out, and every view or tensor made from it, is gone."""

    def __init__(self, spares: int) -> None:
        self._spare: deque[np.ndarray] = deque(maxlen=spares)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        if size < _WORTH_REUSE_BYTES:
            return np.empty(shape, dtype)
        memory = self._take(size)
        # NumPy points every view at the array that stands on the memoryview, so that array outlives them all.
        lease = np.frombuffer(memory.data, dtype)
        weakref.finalize(lease, self._spare.append, memory).atexit = False
        return lease.reshape(shape)

    def _take(self, size: int) -> np.ndarray:
        for _ in range(len(self._spare)):  # other threads only ever append
            memory = self._spare.popleft()
            if len(memory) == size:
                return memory
            self._spare.append(memory)
        return np.empty(size, np.uint8)
