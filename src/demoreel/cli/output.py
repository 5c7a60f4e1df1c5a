"""All that commands print. Results go to stdout; progress and warnings to stderr.

A `str` is always shown as text: never as markup, and with control characters escaped. For styles, pass Rich's own
objects, and put any text from a dataset or a path through `plain` first.
"""

import dataclasses
import json
import math
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TextIO

if TYPE_CHECKING:
    from rich.console import Console, RenderableType
    from rich.text import Text

# Control characters, line separators, marks that reorder text, and bytes that were not UTF-8.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_UNBOUNDED_WIDTH = 10_000

# Exit statuses.
FOUND_ERRORS = 1
BAD_INPUT = 2
# As a shell reports death by SIGINT and by SIGPIPE.
INTERRUPTED = 130
PIPE_CLOSED = 141


def plain(value: object) -> str:
    """Escape a value as one line that a terminal shows and does not obey."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), str(value))


def console(stream: TextIO | None = None) -> "Console":
    """Make a Rich console, for stdout by default. In a pipe or a file lines do not wrap, unless COLUMNS is set."""
    from rich.console import Console

    stream = stream or sys.stdout
    width = None if stream.isatty() or os.environ.get("COLUMNS", "").isdecimal() else _UNBOUNDED_WIDTH
    return Console(file=stream, width=width, markup=False, emoji=False, highlight=False)


def show(content: "RenderableType" = "", style: str = "") -> None:
    """Print a line, which is never broken and so can be pasted, or anything that Rich can draw."""
    from rich.text import Text

    screen = console()
    with screen.capture() as captured:  # Rich itself would meet a closed pipe with exit status 1
        if isinstance(content, str):
            screen.print(Text(plain(content), style), soft_wrap=True)
        else:
            screen.print(content, style=style or None)
    sys.stdout.write(re.sub(r"(?<! ) +$", "", captured.get(), flags=re.MULTILINE))


def show_table(
    headers: Sequence[str] | None, rows: Iterable[Sequence[object]], right: Sequence[int] = (), indent: int = 0
) -> None:
    """Print aligned columns; those at the positions in `right` align right. Long cells fold, and are never cut."""
    from rich.padding import Padding
    from rich.table import Table

    cells = [[_cell(value) for value in row] for row in rows]
    table = Table(box=None, show_header=headers is not None, padding=(0, 2, 0, 0), pad_edge=False)
    for position in range(len(headers) if headers else max(map(len, cells), default=0)):
        header = _cell(headers[position] if headers else "")
        table.add_column(header, justify="right" if position in right else "left", overflow="fold")
    for row in cells:
        table.add_row(*row)
    show(Padding(table, (0, 0, 0, indent), expand=False))


def _cell(value: object) -> "Text":
    from rich.text import Text

    return value if isinstance(value, Text) else Text(plain(value))


def show_json(value: Any) -> None:
    """Print strict JSON, in ASCII. NaN and the infinities become null."""
    print(json.dumps(jsonable(value), indent=2, allow_nan=False))


def jsonable(value: Any) -> Any:
    """Turn dataclasses, named tuples, mappings, NumPy's values, bytes and paths into plain JSON values."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, os.PathLike):  # a remote one is a dataclass too
        return os.fspath(value)
    if dataclasses.is_dataclass(value):
        return {field.name: jsonable(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if hasattr(value, "_asdict"):
        return jsonable(value._asdict())
    if isinstance(value, Mapping):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="backslashreplace")
    if hasattr(value, "tolist"):
        listed = value.tolist()
        return jsonable(float(listed) if type(listed) is type(value) else listed)  # a long double stays itself
    if isinstance(value, Iterable):
        return [jsonable(item) for item in value]
    return str(value)


def note(message: str) -> None:
    """Print to stderr. Only indented lines may follow the first, so that a name cannot pose as a second message."""
    print("\n  ".join(map(plain, message.split("\n  "))), file=sys.stderr, flush=True)


def shape_text(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape)) or "scalar"
