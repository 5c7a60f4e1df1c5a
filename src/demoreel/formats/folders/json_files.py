"""Read JSON as recorders and pandas write it: whole or by lines, cut off, under a heading, or with pictures in it."""

import base64
import json
import re
from contextlib import suppress
from typing import Any

from demoreel.errors import DamageError
from demoreel.formats.folders.contents import STEP_LISTS, Contents

_BASE64_PICTURE = re.compile(r"(?:data:image/\w+;base64,)?(?=/9j/|iVBORw0KGgo)")  # how JPEG and PNG files start
_CLOSERS = {"{": "}", "[": "]"}
_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|[][{}"]')


def read_json(text: str, path: str, has_lines: bool, contents: Contents) -> tuple[Any, bool]:
    """Return the tree, and whether it is cut off. Its pictures are stored in `contents`."""
    tree, is_cut = _parsed(text, path, has_lines)
    return _with_stored_base64(tree, contents) if "/9j/" in text or "iVBORw0KGgo" in text else tree, is_cut


def _parsed(text: str, path: str, has_lines: bool) -> tuple[Any, bool]:
    """Parse one JSON value or a series of them, and tell whether it is cut off."""
    decoder, values, at = json.JSONDecoder(), [], 0
    try:
        while start := re.compile(r"\S").search(text, at):
            value, at = decoder.raw_decode(text, start.start())
            values.append(value)
    except (ValueError, RecursionError) as error:
        if values and "\n" not in text[at:].strip():
            return _under_heading(values), True
        if not values and (closed := _closed(text)):
            with suppress(ValueError, RecursionError):
                return json.loads(closed), True
        raise DamageError(f"{path} is not valid JSON: {error}. It is cut off or corrupt.", "corrupt-file") from None
    return _as_rows(values[0]) if len(values) == 1 and not has_lines else _under_heading(values), False


def _under_heading(rows: list[Any]) -> Any:
    """Take a first or last line for metadata, if it has entries of its own and none of the measurements of the rest."""
    if len(rows) < 4 or not all(isinstance(row, dict) for row in rows):
        return rows
    from demoreel.formats.folders.tables import is_bookkeeping

    known = {name for row in rows[1:-1] for name in row}
    measured = {name for name, own in rows[1].items() if not (isinstance(own, str) or is_bookkeeping(name))}
    is_first, is_last = (
        bool(measured and measured.isdisjoint(row) and row.keys() - known) for row in (rows[0], rows[-1])
    )
    if not (is_first or is_last):
        return rows
    heading = (rows[0] if is_first else {}) | (rows[-1] if is_last else {})
    own = {f"episode/{name}" if name in STEP_LISTS else name: value for name, value in heading.items()}
    return own | {"steps": rows[is_first : len(rows) - is_last]}


def _with_stored_base64(tree: Any, contents: Contents) -> Any:
    if isinstance(tree, dict):
        return {name: _with_stored_base64(one, contents) for name, one in tree.items()}
    if isinstance(tree, list):
        return [_with_stored_base64(one, contents) for one in tree]
    if isinstance(tree, str) and (start := _BASE64_PICTURE.match(tree)):
        with suppress(ValueError):
            return contents.store_bytes(base64.b64decode(tree[start.end() :], validate=True))
    return tree


def _as_rows(tree: Any) -> Any:
    """Read a table as pandas saves it: "split", or by default a dict of columns, each a dict by the row's number."""
    if isinstance(tree, dict) and tree.keys() - {"index"} == {"columns", "data"}:
        with suppress(TypeError, ValueError):
            own = [dict(zip(map(str, tree["columns"]), row, strict=True)) for row in tree["data"]]
            return [{"index": n} | row for n, row in zip(tree["index"], own, strict=True)] if "index" in tree else own
    if not (isinstance(tree, dict) and tree and all(isinstance(own, dict) and len(own) > 1 for own in tree.values())):
        return tree
    rows = list(next(iter(tree.values())))
    is_table = all(map(str.isdecimal, rows)) and all(list(own) == rows for own in tree.values())
    if not (is_table and any(isinstance(own[rows[0]], float) for own in tree.values())):
        return tree
    return [{"index": int(row)} | {name: own[row] for name, own in tree.items()} for row in rows]


def _closed(text: str) -> str:
    """Close JSON that ends inside a list of objects, after the last whole one. Return "" for any other."""
    stack: list[str] = []
    ends: dict[int, tuple[int, str]] = {}  # by depth, for the lists that are still open
    for token in _JSON_TOKEN.finditer(text):
        if (mark := token[0]) == '"':
            break
        if mark in _CLOSERS:
            stack.append(_CLOSERS[mark])
        elif mark in "]}":
            ends.pop(len(stack), None)
            if not stack or stack.pop() != mark:
                return ""
            if mark == "}" and stack[-1:] == ["]"]:
                ends[len(stack)] = token.end(), "".join(reversed(stack))
    if not ends:
        return ""
    end, closers = ends[min(ends)]
    return text[:end] + closers
