"""An episode's metadata in LeRobot's list of episodes, where LeRobot's own merge keeps it with its episode.

A flag, a number or a text has a column of its own, so that LeRobot can filter by it. One more column holds JSON with
all other values, and with the types of the numbers, which pandas turns into floats where another row lacks them.
"""

import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from demoreel.errors import DamageError
from demoreel.formats.typed_json import dtype_from_json, from_json, to_json
from demoreel.storage.decoding import Object, blaming, get_entry
from demoreel.storage.documents import version_fault

VERSION = 1
COLUMN = "demoreel_meta"
RESERVED = ("episode_index", "tasks", "length", "dataset_from_index", "dataset_to_index", COLUMN)
_COLUMN_NAME = re.compile(r"[\w.\- ]+")  # LeRobot's own have a slash, or are reserved
_LARGEST_EXACT = 2**53  # as a float
_ARROW_TYPES = {bool: "bool", int: "int64", float: "double", str: "string"}


def column_types(metas: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """Return the name of the Arrow type of each key that can be a column: all its values are plain and of one type."""
    found: dict[str, set[str | None]] = {}
    for meta in metas:
        for key, value in meta.items():
            found.setdefault(key, set()).update(() if value is None else [_type_of(value)])
    alike = {key: kinds.pop() for key, kinds in found.items() if len(kinds) == 1 and _COLUMN_NAME.fullmatch(key)}
    return {key: kind for key, kind in alike.items() if kind}


def to_columns(meta: Mapping[str, Any], types: Mapping[str, str]) -> dict[str, Any]:
    """Return an Arrow scalar for each of the columns in `types`, and for the one that holds the rest."""
    import pyarrow as pa

    plain = {key: value for key, value in meta.items() if key in types and _type_of(value) == types[key]}
    record = {
        "version": VERSION,
        "types": {key: name for key, value in plain.items() if (name := _type_to_restore(value))},
        "values": to_json({key: value for key, value in meta.items() if key not in plain}),
    }
    columns = {key: pa.scalar(_python(plain.get(key)), pa.type_for_alias(kind)) for key, kind in types.items()}
    return columns | {COLUMN: pa.scalar(json.dumps(record), pa.string())}


def from_columns(record: Mapping[str, Any], where: object) -> dict[str, Any]:
    """Return the metadata in a row of the list. A column counts as it is now, also if another tool has changed it."""
    if COLUMN not in record:
        return dict(record)
    meta = {key: value for key, value in record.items() if value is not None and key != COLUMN}
    if record[COLUMN] is None:  # an episode that LeRobot has added
        return meta
    with blaming(where):
        try:
            stored = json.loads(get_entry(dict(record), COLUMN, str), object_hook=from_json)
        except (KeyError, TypeError, RecursionError) as error:
            raise ValueError(f"{COLUMN} is damaged: {error}") from None
        if fault := version_fault(get_entry(stored, "version", Any), VERSION):
            raise DamageError(f"The episode metadata in {where} {fault}", "unsupported")
        types = get_entry(stored, "types", dict[str, str])
        restored = {key: _restored(meta[key], name) for key, name in types.items() if key in meta}
        return dict(get_entry(stored, "values", Object) | meta | restored)


def _python(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) and value.dtype.kind in "biuf" else value


def _type_of(value: Any) -> str | None:
    kind = type(value := _python(value))
    if (kind is int and abs(value) > _LARGEST_EXACT) or (kind is float and not math.isfinite(value)):
        return None
    return None if kind is str and re.search("[\ud800-\udfff]", value) else _ARROW_TYPES.get(kind)


def _type_to_restore(value: Any) -> str | None:
    return value.dtype.str if isinstance(value, np.generic) else "int" if type(value) is int else None


def _restored(value: Any, name: str) -> Any:
    if not isinstance(value, int | float) or not math.isfinite(value):
        return value
    with np.errstate(all="ignore"):
        typed = int(value) if name == "int" else np.array(value).astype(dtype_from_json(name))[()]
    return typed if _python(typed) == value else value
