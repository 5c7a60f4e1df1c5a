"""Read and write JSON, YAML and TOML files: the metadata of datasets, and the small files that people edit."""

import io
import json
import re
import sys
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from demoreel.errors import DamageError
from demoreel.storage import limits
from demoreel.storage.file_errors import naming_os_errors
from demoreel.storage.files import content_file, require_existing
from demoreel.storage.locations import Location, as_path
from demoreel.storage.outputs import write_whole

_LANGUAGES = {".yaml": "YAML", ".yml": "YAML", ".toml": "TOML"}  # any other file is JSON
_MAX_BYTES = 64 << 20
_MAX_VALUES = 10_000_000  # YAML's aliases can make a small file stand for a huge one
_EXPONENT = re.compile(r"^[-+]?[0-9]+\.?[0-9]*[eE][-+]?[0-9]+$")
_NUMBER_LIST = re.compile(r"\[\n(?:\s*(?:[-+.\de]+|null),?\n)+\s*\]")


def read_json(path: Location) -> dict[str, Any]:
    """Read the object in a JSON file of a dataset."""
    return parse_json(_read_metadata(path), str(path))


def read_json_lines(path: Location) -> Iterator[dict[str, Any]]:
    """Read the object on each line of a dataset's file, skipping blank lines."""
    for number, line in enumerate(_read_metadata(path).splitlines(), 1):
        if line.removeprefix(BOM_UTF8).strip():
            yield parse_json(line, f"{path}, line {number},")


def parse_json(data: bytes | bytearray, where: str) -> dict[str, Any]:
    return _parse(data, where, "JSON", json.loads)


def read_document(path: Location, language: str | None = None) -> dict[str, Any]:
    """Read a file that a person may have edited, and refuse a key that is given twice.

    Without a `language`, the file's name tells it.
    """
    require_existing(path)
    file = content_file(path)
    limits.require_within(path, "bytes", file.size, _MAX_BYTES)
    with naming_os_errors(path):
        data = as_path(file.path).read_bytes()  # in one go, since another process may replace the file at any time
    language = language or _LANGUAGES.get(path.suffix.lower(), "JSON")
    document = _parse(data, str(path), language, {"JSON": _load_json, "YAML": _load_yaml, "TOML": _load_toml}[language])
    _require_within_limits(path, document)
    return document


def write_document(path: Location, document: dict[str, Any]) -> None:
    """Write a file for people to read, in the language that its name tells."""
    plain, language = json.loads(json.dumps(document)), _LANGUAGES.get(path.suffix.lower())  # tuples become lists
    if language == "YAML":
        import yaml

        text = yaml.safe_dump(plain, sort_keys=False, default_flow_style=None, width=120)
    elif language == "TOML":
        import tomli_w

        text = tomli_w.dumps(_without_null(plain))
    else:
        text = _NUMBER_LIST.sub(_on_one_line, json.dumps(plain, indent=2, allow_nan=False)) + "\n"
    write_whole(path, text.encode())


def version_fault(version: object, newest: int) -> str | None:
    """Say why one of demoreel's own files cannot be read, in a sentence without its subject. Return None if it can."""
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


def _read_metadata(path: Location) -> bytearray:
    file = content_file(path)
    limits.require_within(path, "bytes of metadata", file.size, limits.MAX_METADATA_BYTES)
    return file.open().read(0, file.size)


def _parse(data: bytes | bytearray, where: str, language: str, load: Callable[[str], Any]) -> dict[str, Any]:
    try:
        document = load(data.decode(json.detect_encoding(data), "surrogatepass"))  # which heeds a byte order mark
    except RecursionError:
        text = f"{where} is nested past the limit of {limits.MAX_DEPTH} levels. It is corrupt."
        raise DamageError(text, "corrupt-file") from None
    except ValueError as error:
        raise DamageError(f"{where} is not valid {language}: {error}.{_advice(error)}", "corrupt-file") from None
    if not isinstance(document, dict):
        text = f"{where} holds a {language} {type(document).__name__} where an object belongs."
        raise DamageError(text, "bad-metadata")
    return document


def _advice(error: ValueError) -> str:
    if isinstance(error, UnicodeDecodeError):
        return " Save it as UTF-8, or copy it again."
    if not isinstance(error, json.JSONDecodeError):
        return ""
    if error.msg.startswith("Unterminated") or not error.doc[error.pos :].strip("\0 \t\r\n"):
        return " It is cut off, or lacks a closing bracket or quote."
    return " JSON takes double quotes, and no comments or trailing commas."


def _load_json(text: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(entries := dict(pairs)) < len(pairs):
            ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
            # The parser tells no position, so the line is known only if no other object has that key.
            found = list(re.finditer(re.escape(json.dumps(key)) + r"\s*:", text))
            line = text.count("\n", 0, found[1].start()) + 1 if len(found) == 2 else None
            raise ValueError(f"line {line}: " * bool(line) + f"the key {key!r} is given twice")
        return entries

    return json.loads(text, object_pairs_hook=unique)


def _load_yaml(text: str) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):  # type: ignore[misc]
        def compose_mapping_node(self, anchor: Any) -> Any:
            node, seen = super().compose_mapping_node(anchor), set()
            for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
                if key.value in seen:
                    raise ValueError(f"in line {key.start_mark.line + 1}, the key {key.value!r} is given twice")
                seen.add(key.value)
            return node

    # YAML 1.1 would read 1e-3 as text.
    Loader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+0123456789"))
    try:
        return yaml.load(io.StringIO(text), Loader)
    except (yaml.YAMLError, LookupError, AttributeError) as error:  # the last two come from a tag such as `!!bool 7`
        raise ValueError(" ".join(str(error).replace('in "<file>",', "in").split())) from None


def _load_toml(text: str) -> Any:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    return tomllib.loads(text)


def _require_within_limits(path: Location, document: dict[str, Any]) -> None:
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


def _on_one_line(numbers: re.Match[str]) -> str:
    return f"[{' '.join(numbers[0][1:-1].split())}]"


def _without_null(value: Any) -> Any:
    """TOML has no null. An entry is left out, and in a list of numbers it stands for NaN."""
    if isinstance(value, dict):
        return {key: _without_null(inner) for key, inner in value.items() if inner is not None}
    if isinstance(value, list):
        return [_without_null(inner) for inner in value]
    return float("nan") if value is None else value
