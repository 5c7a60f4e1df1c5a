"""Parse JSON, YAML and TOML as people type them. A slip, such as a repeated key, is told with its line."""

import json
import re
import sys
from typing import Any

_EXPONENT = re.compile(r"^[-+]?[0-9]+\.?[0-9]*[eE][-+]?[0-9]+$")
_JSON_TOKEN = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*")(\s*:)?|[{}]')
_TOML_PLACE = re.compile(r"(.*) \(at (?:line ([0-9]+), column [0-9]+|end of document)\)", re.DOTALL)


class SlipError(ValueError):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


def decoded(data: bytes) -> str:
    try:
        return data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise SlipError(data.count(b"\n", 0, error.start) + 1, "it is not UTF-8 text") from None


def from_json(text: str) -> Any:
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        raise json_slip(error) from None
    keys: list[set[str]] = []  # of each object that is open
    for token in _JSON_TOKEN.finditer(text):
        if token[0] == "{":
            keys.append(set())
        elif token[0] == "}":
            keys.pop()
        elif token[2]:
            if (key := json.loads(token[1])) in keys[-1]:
                raise _repeated(_line_at(text, token.start()), key)
            keys[-1].add(key)
    return document


def json_slip(error: json.JSONDecodeError) -> SlipError:
    """The cause in plain words. Python's own are those of its parser, and differ between versions."""
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :].strip("\0 \t\r\n")
    if not rest or error.msg.startswith("Unterminated string"):
        return SlipError(error.lineno, "it ends too early. It is cut off, or lacks a closing bracket or quote")
    if "trailing comma" in error.msg or (before.endswith(",") and rest[0] in "]}"):
        line = _line_at(error.doc, error.pos if rest[0] == "," else len(before))
        return SlipError(line, "there is a trailing comma, which JSON does not allow. Remove it")
    advice = "JSON takes double quotes, commas between entries, and no comments"
    return SlipError(error.lineno, f"{error.msg.removesuffix(' at')} (column {error.colno}). {advice}")


def from_yaml(text: str) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):  # type: ignore[misc]
        """Reads 1e-3 as a number, which YAML 1.1 does not."""

        def compose_mapping_node(self, anchor: Any) -> Any:
            node, seen = super().compose_mapping_node(anchor), set()
            for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
                if key.value in seen:
                    raise _repeated(key.start_mark.line + 1, key.value)
                seen.add(key.value)
            return node

        def construct_object(self, node: Any, deep: bool = False) -> Any:
            try:
                return super().construct_object(node, deep)
            except SlipError:
                raise
            except (ValueError, KeyError, AttributeError, IndexError) as error:  # such as a 13th month
                raise SlipError(node.start_mark.line + 1, str(error)) from None

    Loader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+0123456789"))
    try:
        return yaml.load(text, Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        context = f", {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
        raise SlipError(mark.line + 1, f"{error.problem}{context}") from None
    except yaml.reader.ReaderError as error:
        raise SlipError(_line_at(text, error.position), error.reason) from None


def from_toml(text: str) -> Any:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        if not (place := _TOML_PLACE.fullmatch(str(error))):
            raise
        raise SlipError(int(place[2] or _line_at(text, len(text.rstrip()))), place[1]) from None


def _line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _repeated(line: int, key: str) -> SlipError:
    return SlipError(line, f"the key {key!r} is given twice")
