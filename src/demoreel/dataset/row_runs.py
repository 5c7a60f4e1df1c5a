"""Copy each window of consecutive rows as one piece. `take` copies row by row, and waits longer for memory."""

from dataclasses import dataclass
from functools import cache

import numpy as np

_LEAST_LENGTH = 4
_LEAST_ROWS = 8192  # fewer do not repay the further calls
_MOST_PADDED = 0.25
_MALLOC_KEEPS_BYTES = 16 << 20


@dataclass(frozen=True)
class RowRuns:
    rows: np.ndarray  # [B, T]
    padded: np.ndarray  # the windows that repeat a row
    firsts: np.ndarray  # [B], and 0 for those

    @classmethod
    def of(cls, rows: np.ndarray) -> "RowRuns | None":
        """In `rows` [B, T], each slot has the row of the slot before it, or the next. None if `take` is as quick."""
        count, length = rows.shape
        if length < _LEAST_LENGTH or rows.size < _LEAST_ROWS:
            return None
        firsts = rows[:, 0].copy()
        padded = np.flatnonzero(rows[:, -1] - firsts != length - 1)
        firsts[padded] = 0
        return cls(rows, padded, firsts) if len(padded) <= _MOST_PADDED * count else None

    def copied_from(self, values: np.ndarray) -> np.ndarray | None:
        """The same as `values[self.rows]`, for numbers. None if that is empty, or too large for malloc to reuse."""
        length, row_bytes = self.rows.shape[1], values[:1].nbytes
        if not 0 < self.rows.size * row_bytes < _MALLOC_KEEPS_BYTES:
            return None
        _let_malloc_reuse_memory()
        memory = values.ravel().view(np.uint8)
        every_run = np.ndarray(len(values) - length + 1, f"V{length * row_bytes}", memory.data, strides=row_bytes)
        out = every_run[self.firsts].view(values.dtype).reshape(*self.rows.shape, *values.shape[1:])
        out[self.padded] = values.take(self.rows[self.padded], 0)
        return out


@cache
def _let_malloc_reuse_memory() -> None:
    """Indexing cannot fill a pooled buffer, and fresh pages would halve its speed.

    glibc hands large blocks back to the system until it has seen a larger one freed: see M_MMAP_THRESHOLD in
    mallopt(3). From then on, in the whole process, each thread's heap may keep twice that size unused.
    """
    np.empty(_MALLOC_KEEPS_BYTES, np.uint8)
