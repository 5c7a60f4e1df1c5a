"""How a format describes its raw structure: items that are looked at only when asked for."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from demoreel.dataset.field import as_text

PREVIEW_ELEMENTS = 20
PREVIEW_CHARACTERS = 200


def _nothing(*_: object) -> Any:
    return None


@dataclass(frozen=True)
class Item:
    """A group, an array, or something else that has a name in a group."""

    kind: Literal["group", "dataset", "datatype", "unreadable"]
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    link: str | None = None  # the target, if it is reached through a link
    problem: str | None = None  # why it is unreadable
    identity: object = None  # equal for two names of one group
    holds_episodes: bool = False  # its members are episodes, whatever their names
    members: Callable[[], list[str]] = list
    member: Callable[[str], "Item"] = _nothing
    attributes: dict[str, Callable[[], str]] = field(default_factory=dict)  # each gives a preview
    preview: Callable[[], str | None] = _nothing


def preview(value: Any, total: int | None = None) -> str:
    """A value in one short line. `total` is the number of elements, if `value` is only the first of them."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        return preview(value[()])
    if isinstance(value, np.ndarray | list | tuple):
        first = value.flat[:PREVIEW_ELEMENTS] if isinstance(value, np.ndarray) else value[:PREVIEW_ELEMENTS]
        total = total or (value.size if isinstance(value, np.ndarray) else len(value))
        rest = f" ... ({total:,} in all)" if total > len(first) else ""
        return f"[{', '.join(map(preview, first))}]{rest}"
    text = as_text(value) if isinstance(value, bytes) else str(value)
    shown, rest = text[:PREVIEW_CHARACTERS], f" ... ({len(text):,} characters)" if text[PREVIEW_CHARACTERS:] else ""
    return (f"'{shown}'" if isinstance(value, bytes | str) else shown) + rest
