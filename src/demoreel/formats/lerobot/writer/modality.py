"""Make GR00T's meta/modality.json, which names the vectors, cameras and texts that its policies read."""

import math
from collections.abc import Sequence
from typing import Any

from demoreel.formats.lerobot.writer.features import Feature
from demoreel.formats.lerobot.writer.inherited import VECTORS, Inherited
from demoreel.formats.writing.naming import distinct

_Entries = dict[str, dict[str, Any]]
_KEY = "original_key"
_WHOLE = "all"


def modality(features: Sequence[Feature], inherited: Inherited) -> dict[str, _Entries]:
    """A group keeps the source's entries for the fields that are written. Without any, each field gets one."""
    made = {
        "state": _vectors(features, "observation"),
        "action": _vectors(features, "action"),
        "video": _entries([one for one in features if one.storage == "video" and not one.depth], "observation.images"),
        "annotation": {"human.task_description": {_KEY: "task_index"}},
    }
    names = {feature.source: feature.name for feature in features} | {"task_index": "task_index"}
    return {group: _kept(group, inherited.modality.get(group, {}), names) or own for group, own in made.items()}


def _kept(group: str, entries: _Entries, names: dict[str, str]) -> _Entries:
    prefix = "observation.images" if group == "video" else group
    sources = {name: entry.get(_KEY) or VECTORS.get(group, f"{prefix}.{name}") for name, entry in entries.items()}
    return {name: entries[name] | {_KEY: names[source]} for name, source in sources.items() if source in names}


def _vectors(features: Sequence[Feature], prefix: str) -> _Entries:
    vectors = [
        one
        for one in features
        if one.name.split(".")[0] == prefix and one.field.kind == "numeric" and len(one.field.shape) <= 1
    ]
    entries = _entries(vectors, prefix)
    return {
        name: {"start": 0, "end": math.prod(one.field.shape), **entries[name]}
        for name, one in zip(entries, vectors, strict=True)
    }


def _entries(features: Sequence[Feature], prefix: str) -> _Entries:
    """GR00T splits its keys at dots."""
    names = {
        one.name: _WHOLE if one.name in VECTORS.values() else one.name.removeprefix(f"{prefix}.").replace(".", "_")
        for one in features
    }
    return {name: {_KEY: key} for key, name in distinct(names, "/").items()}
