"""Checks of arguments that several classes share."""

import operator
from typing import Any


def at_least(least: int, name: str, value: Any) -> int:
    if not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return operator.index(value)
