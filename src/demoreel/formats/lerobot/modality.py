"""GR00T's meta/modality.json, which names slices of the state and action vectors."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from demoreel.dataset.column import ChangedColumn, Column
from demoreel.dataset.description import with_field
from demoreel.dataset.dimensions import Dimension, rotation_width
from demoreel.storage.json_files import expecting_layout, read_json

_VECTORS = {"state": "observation.state", "action": "action"}
# GR00T's own datasets differ in the order of a quaternion's numbers and in whether Euler axes turn with the body, so
# those names tell only that a slice is a rotation.
_ROTATION_FORMS = {"axis_angle": "rotvec", "rotation_6d": "6d", "matrix": "matrix"}


class _Slice(ChangedColumn):
    def __init__(self, whole: Column, part: slice) -> None:
        names, dimensions = whole.field.names, whole.field.dimensions
        field = replace(whole.field, shape=(part.stop - part.start,), names=names and names[part])
        field = replace(field, dimensions=dimensions[part] if dimensions and any(map(any, dimensions[part])) else None)
        super().__init__(whole, lambda values: (values if whole.field.shape else values[:, None])[:, part], field)
        self.is_slice = True

    def absent(self, rows: np.ndarray) -> np.ndarray | None:
        absent = self.inner.absent(rows)
        if absent is None:
            return None
        self.read(rows.reshape(-1), values := np.empty((rows.size, *self.field.shape), self.field.dtype))
        return absent & np.isnan(values).any(axis=1).reshape(rows.shape)


def modality_slices(path: Path, columns: Mapping[str, Column]) -> tuple[dict[str, Column], dict[str, str]]:
    """The slices as columns, and for those that do not fit the data, the reason. A stored key keeps its meaning.

    Among the columns are also the vectors of whose dimensions the file says something, with that on their fields.
    """
    parts: dict[str, tuple[str, slice]] = {}
    described: dict[str, Column] = {}
    unread: dict[str, str] = {}
    declared = read_json(path)
    with expecting_layout(path):
        for group, default in _VECTORS.items():
            for name, entry in (declared.get(group) or {}).items():
                key, source = f"{group}.{name}", entry.get("original_key") or default
                start, stop = int(entry["start"]), int(entry["end"])
                field = columns[source].field if source in columns else None
                if field is None or field.kind != "numeric" or len(field.shape) > 1:
                    unread[key] = f"{path.name} takes it from {source!r}, which is no vector in this dataset"
                elif not 0 <= start < stop <= (width := field.shape[0] if field.shape else 1):
                    unread[key] = f"{path.name} takes it from {start}:{stop} of {source!r}, which has {width} values"
                else:
                    parts[key] = source, slice(start, stop)
                    if any(meaning := _meaning(name, entry, stop - start)):
                        whole = described.get(source, columns[source])
                        dimensions = list(whole.field.dimensions or [Dimension()] * width)
                        dimensions[start:stop] = [meaning.completed_by(known) for known in dimensions[start:stop]]
                        described[source] = with_field(whole, replace(field, dimensions=tuple(dimensions)))
    wholes = {**columns, **described}
    slices = {key: _Slice(wholes[source], part) for key, (source, part) in parts.items() if key not in columns}
    return described | slices, {key: why for key, why in unread.items() if key not in columns}


def _meaning(name: str, entry: Mapping[str, Any], width: int) -> Dimension:
    """GR00T takes a slice for absolute unless told otherwise, but its own files of deltas often say nothing."""
    motion = None
    if isinstance(is_absolute := entry.get("absolute"), bool):
        motion = "velocity" if re.search(r"vel(ocit|s?$)", name) else "position" if is_absolute else "delta"
    if rotation := entry.get("rotation_type"):
        form = _ROTATION_FORMS.get(rotation)
        return Dimension(motion, form if rotation_width(form) == width else "rotation")
    return Dimension(motion, "gripper" if "gripper" in name and width <= 2 else None)
