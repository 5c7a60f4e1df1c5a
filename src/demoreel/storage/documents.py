"""Small files that people may edit: JSON, or YAML or TOML if the name ends so."""

import json
import re
import sys
from pathlib import Path
from typing import Any

from demoreel.errors import DataError
from demoreel.storage import limits
from demoreel.storage.files import content_file, require_existing
from demoreel.storage.json_files import read_json
from demoreel.storage.outputs import write_whole

_YAML = (".yaml", ".yml")
_MAX_BYTES = 64 << 20
_MAX_VALUES = 10_000_000  # YAML's aliases can make a small file stand for a huge one
_NUMBER_LIST = re.compile(r"\[\n(?:\s*(?:[-+.\de]+|null),?\n)+\s*\]")
_EXPONENT = re.compile(r"^[-+]?[0-9]+\.?[0-9]*[eE][-+]?[0-9]+$")


def read_document(path: Path) -> dict[str, Any]:
    require_existing(path)
    suffix = path.suffix.lower()
    if suffix not in (*_YAML, ".toml"):
        return read_json(path)
    file = content_file(path)
    limits.require_within(path, "bytes", file.size, _MAX_BYTES)
    data = bytes(file.open().read(0, file.size))
    try:
        text = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
        document = _from_yaml(text) if suffix in _YAML else _from_toml(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not valid {suffix[1:].upper()}: {error}") from None
    if not isinstance(document, dict):
        raise DataError(f"{path} holds a {type(document).__name__} where a mapping belongs.")
    _require_modest(path, document)
    return document


def write_document(path: Path, document: dict[str, Any]) -> None:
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


def _from_yaml(text: str) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):  # type: ignore[misc]
        """Reads 1e-3 as a number, which YAML 1.1 does not."""

    Loader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+0123456789"))
    try:
        return yaml.load(text, Loader)
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from None


def _from_toml(text: str) -> Any:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    return tomllib.loads(text)


def _require_modest(path: Path, document: dict[str, Any]) -> None:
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
