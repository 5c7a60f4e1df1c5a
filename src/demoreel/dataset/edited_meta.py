"""Keep an episode's metadata true to its edited values."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np


def without_statistics(meta: dict[str, Any]) -> dict[str, Any]:
    """Stored statistics describe the values and names that were recorded."""
    return {key: value for key, value in meta.items() if str(key).partition("/")[0] != "stats"}


def with_rate(meta: dict[str, Any], fps: float) -> dict[str, Any]:
    return meta | {"fps": fps} if "fps" in meta else meta


def reworded(value: Any, texts: Mapping[str, str]) -> Any:
    """With each string that is one of `texts` replaced, at any depth. What holds none of them stays as it is."""
    if isinstance(value, dict):
        return {key: reworded(item, texts) for key, item in value.items()}
    if isinstance(value, list):
        return [reworded(item, texts) for item in value]
    if isinstance(value, np.ndarray) and value.dtype.kind in "OTU":
        stored = value.tolist()
        kind = str if value.dtype.kind == "U" else value.dtype  # a fixed width would cut longer text
        return value if (changed := reworded(stored, texts)) == stored else np.array(changed, kind)
    if isinstance(value, str):
        return texts[value] if value in texts else _reworded_json(value, texts)
    return value


def _reworded_json(text: str, texts: Mapping[str, str]) -> str:
    """robomimic's `ep_meta` and LIBERO's `problem_info` are JSON in a string. LIBERO's task is quoted once more."""
    if text.lstrip().startswith(("{", "[", '"')):
        with suppress(ValueError, RecursionError):
            stored = json.loads(text)
            if (changed := json.dumps(reworded(stored, texts))) != json.dumps(stored):
                return changed
    return text
