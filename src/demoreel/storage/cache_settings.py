"""Where the cache is and how much room remote bytes get in it, as the environment says."""

import os
import re
from functools import cache
from pathlib import Path

import platformdirs

_LIMIT_VARIABLE = "DEMOREEL_CACHE_LIMIT"
_USUAL_LIMIT = 50 * 10**9
_SIZE = re.compile(r"\s*([0-9]+(?:\.[0-9]+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def cache_folder() -> Path:
    chosen = os.environ.get("DEMOREEL_CACHE")
    try:
        return Path(chosen or platformdirs.user_cache_dir("demoreel")).expanduser().absolute()
    except RuntimeError:  # a user with no home, as in some containers, gets a cache that cannot be written
        return Path(os.devnull, "demoreel")


def size_limit() -> int:
    text = os.environ.get(_LIMIT_VARIABLE) or str(_USUAL_LIMIT)
    if (limit := parse_size(text)) is None:
        raise ValueError(f"{_LIMIT_VARIABLE} must be a size, such as 200GB, not {text!r}.")
    return limit


@cache
def parse_size(text: str) -> int | None:
    """Read a number of bytes, such as "2GB" or "512 MiB". The result is None if the text is no size."""
    if not (match := _SIZE.fullmatch(text)):
        return None
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index((match[2] or " ").lower()))
