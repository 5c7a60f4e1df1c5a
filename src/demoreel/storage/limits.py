"""Sizes past which a file's claims are refused, before any time or memory is spent on them."""

import math
import sys
from collections.abc import Sequence
from typing import Any

from demoreel.errors import DamageError

MAX_DEPTH = 32
MAX_STEP_BYTES = 1 << 30
MAX_IMAGE_PIXELS = 1 << 26
MAX_EPISODE_STEPS = 50_000_000
MAX_METADATA_BYTES = 1 << 30
MAX_RECORD_BYTES = 1 << 31  # protobuf's own limit
MAX_EXPANSION = 10_000  # ten times what deflate can reach


def require_within(where: object, what: str, claimed: int, limit: int) -> None:
    if not 0 <= claimed <= limit:
        raise DamageError(
            f"{where} claims {claimed:,} {what}, and the limit is {limit:,}. It is probably corrupt.",
            "corrupt-file",
            found=claimed,
            limit=limit,
        )


def require_depth(where: object, depth: int) -> None:
    require_within(where, "levels of nesting", depth, MAX_DEPTH)


def require_step_size(where: object, shape: Sequence[int], item_bytes: int) -> None:
    require_within(where, "dimensions", len(shape), MAX_DEPTH - 2)  # a batch adds two, and NumPy 1 allows 32
    sizes = [int(size) for size in (*shape, item_bytes)]  # NumPy's integers would overflow
    if min(sizes) < 0:
        raise DamageError(f"{where} claims steps of the shape {tuple(sizes[:-1])}. It is probably corrupt.")
    require_within(where, "bytes per step", math.prod(sizes), MAX_STEP_BYTES)


def require_characters(array: Any) -> None:
    """NumPy turns any four bytes of a text array into a character, and Python fails on one past Unicode's last."""
    if array.dtype.kind == "U" and array.ravel().view(f"{array.dtype.str[0]}u4").max(initial=0) > sys.maxunicode:
        raise ValueError("a text holds a number that is no character")
