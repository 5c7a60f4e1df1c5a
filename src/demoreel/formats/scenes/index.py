"""Every frame of a scene, walked once and cached: its small values, and where its large ones lie."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from demoreel.dataset.field import Field
from demoreel.dataset.small_columns import is_small
from demoreel.errors import Problem
from demoreel.formats.scenes.frame import Layout, frame_or_fault
from demoreel.formats.scenes.scene import Scene
from demoreel.runtime.executors import cache_by_cluster
from demoreel.runtime.threads import Once, map_threads
from demoreel.storage.cache import Cache
from demoreel.storage.cache_file import Draft
from demoreel.storage.scattered import looking_ahead


@dataclass(frozen=True)
class Values:
    """One field of one scene. For a large field, a row of `rows` is an offset and a position in `layouts`."""

    rows: np.ndarray
    layouts: list[Layout]
    faults: dict[int, str]  # by step


class Index:
    """Each scene is indexed when it is first read."""

    def __init__(self, scenes: list[Scene], fields: Mapping[str, Field], cache: Cache) -> None:
        self.scenes = scenes
        self._loads = [Once(partial(_load, scene, fields, cache)) for scene in scenes]
        self.prepare = Once(partial(self._load_all, fields, cache))

    def _load_all(self, fields: Mapping[str, Field], cache: Cache) -> None:
        cache_by_cluster(partial(_load, fields=fields, cache=cache), self.scenes, "Indexing scenes")
        map_threads(Once.__call__, self._loads, "Indexing scenes")

    def values(self, scene: int, key: str) -> Values:
        return self._loads[scene]()[key]


def misfit(path: str, key: str, layout: Layout | None, field: Field) -> str | None:
    """Why a frame cannot give this field, or None if it can. Pictures may differ in height and width."""
    if layout is None:
        return Problem(f"{path} has no value for {key!r}.", "missing-field", file=path)
    free = 2 if field.is_picture else 0
    if len(layout.axes) == len(field.shape) and layout.shape[free:] == field.shape[free:]:
        same_kind = layout.dtype.kind == field.dtype.kind
        if np.can_cast(layout.dtype, field.dtype) and (same_kind or field.kind == "numeric"):
            return None
    return Problem(
        f"{path} has {key!r} as {layout.dtype} {layout.shape}, but other frames as {field.dtype} {field.shape}.",
        "changing-field",
        file=path,
    )


def _load(scene: Scene, fields: Mapping[str, Field], cache: Cache) -> dict[str, Values]:
    entry = cache.load(("index", scene.folder.name), (scene.fingerprint, fields), lambda: _build(scene, fields))
    return {
        key: Values(
            entry.arrays[key] if key in entry.arrays else np.array(entry.meta["texts"][key], object),
            [Layout.from_json(parts) for parts in entry.meta["layouts"][key]],
            dict(entry.meta["faults"][key]),
        )
        for key in fields
    }


def _build(scene: Scene, fields: Mapping[str, Field]) -> Draft:
    steps, small = len(scene.files), {key for key, field in fields.items() if is_small(field)}
    rows = {
        key: np.full((steps, *field.shape), "" if field.kind == "text" else 0, field.dtype)
        if key in small
        else np.zeros((steps, 2), np.int64)
        for key, field in fields.items()
    }
    layouts: dict[str, dict[Layout, int]] = {key: {} for key in fields}
    faults: dict[str, list[tuple[int, str]]] = {key: [] for key in fields}
    for step, file in enumerate(
        looking_ahead(scene.folder, scene.files, lambda file: [(file, 0, 1), (file, file.size - 1, 1)])
    ):
        if isinstance(frame := frame_or_fault(file), str):
            for key in fields:
                faults[key].append((step, frame))
            continue
        for key, field in fields.items():
            layout = frame.layouts.get(key)
            if layout not in layouts[key] and (fault := misfit(file.path, key, layout, field)):
                faults[key].append((step, fault))
                continue
            number = layouts[key].setdefault(frame.layouts[key], len(layouts[key]))
            rows[key][step, ...] = frame.value(key) if key in small else (frame.offset(key), number)
    texts = {key: rows.pop(key).tolist() for key, field in fields.items() if field.kind == "text"}
    meta: dict[str, Any] = {"layouts": {key: list(found) for key, found in layouts.items()}, "faults": faults}
    return Draft({**meta, "texts": texts}, rows)
