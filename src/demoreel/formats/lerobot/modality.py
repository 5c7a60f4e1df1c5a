"""GR00T's meta/modality.json, which names slices of the state and action vectors."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from demoreel.dataset.column import ChangedColumn, Column
from demoreel.storage.json_files import expecting_layout, read_json

_VECTORS = {"state": "observation.state", "action": "action"}


class _Slice(ChangedColumn):
    def __init__(self, whole: Column, part: slice) -> None:
        field = replace(
            whole.field, shape=(part.stop - part.start,), names=whole.field.names and whole.field.names[part]
        )
        super().__init__(whole, lambda values: (values if whole.field.shape else values[:, None])[:, part], field)
        self.is_slice = True

    def absent(self, rows: np.ndarray) -> np.ndarray | None:
        absent = self.inner.absent(rows)
        if absent is None:
            return None
        self.read(rows.reshape(-1), values := np.empty((rows.size, *self.field.shape), self.field.dtype))
        return absent & np.isnan(values).any(axis=1).reshape(rows.shape)


def modality_slices(path: Path, columns: Mapping[str, Column]) -> tuple[dict[str, Column], dict[str, str]]:
    """The slices as columns, and for those that do not fit the data, the reason. A stored key keeps its meaning."""
    slices: dict[str, Column] = {}
    unread: dict[str, str] = {}
    declared = read_json(path)
    with expecting_layout(path):
        for group, default in _VECTORS.items():
            for name, entry in (declared.get(group) or {}).items():
                key, source = f"{group}.{name}", entry.get("original_key") or default
                start, stop = int(entry["start"]), int(entry["end"])
                if key in columns:
                    continue
                field = columns[source].field if source in columns else None
                if field is None or field.kind != "numeric" or len(field.shape) > 1:
                    unread[key] = f"{path.name} takes it from {source!r}, which is no vector in this dataset"
                elif not 0 <= start < stop <= (width := field.shape[0] if field.shape else 1):
                    unread[key] = f"{path.name} takes it from {start}:{stop} of {source!r}, which has {width} values"
                else:
                    slices[key] = _Slice(columns[source], slice(start, stop))
    return slices, unread
