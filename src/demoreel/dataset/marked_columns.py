"""A small column of a format that marks single rows as absent or unreadable."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from demoreel.dataset.column import Gap
from demoreel.dataset.field import Field
from demoreel.dataset.small_columns import SmallColumn
from demoreel.storage.cache_file import Entry


class MarkedRows(Protocol):
    def entry(self) -> Entry: ...

    def require_readable(self, rows: np.ndarray) -> None: ...

    def absent(self, rows: np.ndarray) -> np.ndarray | None: ...


class MarkedColumn(SmallColumn):
    def __init__(
        self, field: Field, starts: np.ndarray, marked: MarkedRows, gaps: Mapping[int, Gap] | None = None
    ) -> None:
        super().__init__(field, starts, marked.entry, gaps)
        self._marked = marked

    def _require_readable(self, rows: np.ndarray) -> None:
        self._marked.require_readable(rows)
        super()._require_readable(rows)

    def absent(self, rows: np.ndarray) -> np.ndarray | None:
        return self._marked.absent(rows)
