"""Recognize what should not leave a machine with a dataset that is published: paths, accounts and credentials."""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

_ROOTS = "home|Users|root|mnt|media|nfs|net|tmp|var|opt|srv|usr|scratch|data|datasets|workspace|content|Volumes"
# A ROS topic and a simulator's prim begin with a slash too, so a path is told by its first folder or its extension.
_LOCAL_PATH = re.compile(
    rf"(?<![\w./\\<>-])(/({_ROOTS})[0-9]*/|(/[\w.@+-]+)+\.[A-Za-z]\w{{1,7}}\b|~\w*/|[A-Za-z]:(\\|/(?!/))|\\\\[\w.-]+\\)"
    r"|\bfile:/"
)
_CREDENTIAL = re.compile(r"://[^/\s]*@|[?&][\w-]*(sig|signature|token|key|secret|password|credential)=", re.IGNORECASE)
_PRIVATE_KEY = re.compile(
    r"(.*[/.])?(user|user_?(name|id)|login|host_?name|(\w+_)?(e_?mail|password|secret|(api|access|auth|hf)_?(key|token)))",
    re.IGNORECASE,
)
_PATH_KEY = re.compile(r".*(path|dir|directory|folder|file|file_?name|root)s?", re.IGNORECASE)
_PATH_ROOT = re.compile(r"/(?!World/)")  # Isaac Sim's prims have paths too


def is_private(value: Any, key: str = "") -> bool:
    """Whether a value under this key holds, at any depth, a local path, a user's account or a credential."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist() if value.dtype.kind in "OSTU" else None
    if isinstance(value, Mapping):
        return any(is_private(name) or is_private(item, str(name)) for name, item in value.items())
    if isinstance(value, list | tuple):
        return any(is_private(item, key) for item in value)
    if isinstance(value, bytes | bytearray):
        value = value.decode("latin-1")
    if not (isinstance(value, str) and value):
        return False
    is_path = _LOCAL_PATH.search(value) or (_PATH_KEY.fullmatch(key) and _PATH_ROOT.match(value))
    return bool(is_path or _CREDENTIAL.search(value) or _PRIVATE_KEY.fullmatch(key) or _is_private_json(value))


def _is_private_json(text: str) -> bool:
    """robomimic and others keep JSON in a string."""
    try:
        return text.lstrip().startswith(("{", "[")) and is_private(json.loads(text))
    except (ValueError, RecursionError):
        return False
