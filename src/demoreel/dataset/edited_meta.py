"""Keep an episode's metadata true to its edited values."""

from collections.abc import Mapping
from typing import Any


def without_statistics(meta: dict[str, Any]) -> dict[str, Any]:
    """Stored statistics describe the values and names that were recorded."""
    return {key: value for key, value in meta.items() if str(key).partition("/")[0] != "stats"}


def with_rate(meta: dict[str, Any], fps: float) -> dict[str, Any]:
    return meta | {"fps": fps} if "fps" in meta else meta


def reworded(value: Any, texts: Mapping[str, str]) -> Any:
    """With each string that is one of `texts` replaced, at any depth."""
    if isinstance(value, dict):
        return {key: reworded(item, texts) for key, item in value.items()}
    if isinstance(value, list):
        return [reworded(item, texts) for item in value]
    return texts.get(value, value) if isinstance(value, str) else value
