"""Small files that people may edit: JSON, or YAML or TOML if the name ends so."""

import json
import re
from typing import Any

import numpy as np

from demoreel.errors import DataError
from demoreel.storage import limits, syntax
from demoreel.storage.file_errors import naming_os_errors
from demoreel.storage.files import content_file
from demoreel.storage.folders import require_existing
from demoreel.storage.locations import Location, as_path
from demoreel.storage.outputs import write_whole

_YAML = (".yaml", ".yml")
_MAX_BYTES = 64 << 20
_MAX_VALUES = 10_000_000  # YAML's aliases can make a small file stand for a huge one
_NUMBER_LIST = re.compile(r"\[\n(?:\s*(?:[-+.\de]+|null),?\n)+\s*\]")
_PARSERS = {"JSON": syntax.from_json, "YAML": syntax.from_yaml, "TOML": syntax.from_toml}


def read_document(path: Location, language: str | None = None) -> dict[str, Any]:
    """Without a `language`, the file's name tells it."""
    require_existing(path)
    file = content_file(path)
    limits.require_within(path, "bytes", file.size, _MAX_BYTES)
    with naming_os_errors(path):
        data = as_path(file.path).read_bytes()  # in one go, since another process may replace the file at any time
    suffix = path.suffix.lower()
    language = language or ("YAML" if suffix in _YAML else "TOML" if suffix == ".toml" else "JSON")
    try:
        document = _PARSERS[language](syntax.decoded(data))
    except ValueError as error:
        raise DataError(f"{path} is not valid {language}: {error}.") from None
    except RecursionError:
        raise DataError(f"{path} is nested past the limit of {limits.MAX_DEPTH} levels.") from None
    if not isinstance(document, dict):
        raise DataError(f"{path} holds a {type(document).__name__} where a mapping belongs.")
    _require_modest(path, document)
    return document


def version_fault(version: object, newest: int) -> str | None:
    """Why one of demoreel's own files cannot be read, as a sentence without its subject. None if it can."""
    if version is None:
        return f'lacks its format version, such as "version": {newest}.'
    if isinstance(version, bool) or not isinstance(version, int | float | np.integer) or version % 1 or version < 1:
        return f"has the version {version!r}. A version is a whole number from 1, without quotes."
    if version > newest:
        return (
            f"has format version {version}, and this demoreel reads up to version {newest}. "
            "Upgrade demoreel: pip install --upgrade demoreel"
        )
    return None


def write_document(path: Location, document: dict[str, Any]) -> None:
    plain = json.loads(json.dumps(document))  # tuples become lists
    if path.suffix.lower() in _YAML:
        import yaml

        text = yaml.safe_dump(plain, sort_keys=False, default_flow_style=None, width=120)
    elif path.suffix.lower() == ".toml":
        import tomli_w

        text = tomli_w.dumps(_without_null(plain))
    else:
        text = _NUMBER_LIST.sub(_on_one_line, json.dumps(plain, indent=2, allow_nan=False)) + "\n"
    write_whole(path, text.encode())


def _on_one_line(numbers: re.Match[str]) -> str:
    return f"[{' '.join(numbers[0][1:-1].split())}]"


def _without_null(value: Any) -> Any:
    """TOML has no null. An entry is left out, and in a list of numbers it stands for NaN."""
    if isinstance(value, dict):
        return {key: _without_null(inner) for key, inner in value.items() if inner is not None}
    return (
        [_without_null(inner) for inner in value]
        if isinstance(value, list)
        else float("nan")
        if value is None
        else value
    )


def _require_modest(path: Location, document: dict[str, Any]) -> None:
    level: list[Any] = [document]
    for depth in range(limits.MAX_DEPTH + 2):
        holders = [
            value.values() if isinstance(value, dict) else value for value in level if isinstance(value, dict | list)
        ]
        if not holders:
            return
        limits.require_depth(path, depth)
        limits.require_within(path, "values", sum(map(len, holders)), _MAX_VALUES)
        level = [inner for holder in holders for inner in holder]
