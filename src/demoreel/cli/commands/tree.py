"""`demoreel tree`."""

import shutil
import sys
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from demoreel.cli.arguments import DatasetArgument, JsonFlag
from demoreel.cli.output import plain, show_json
from demoreel.errors import counted, listing

if TYPE_CHECKING:
    from demoreel.tools.tree import Difference, Node, Repeats

_INDENT = "  "
_NARROWEST_TEXT = 40


def tree(
    path: DatasetArgument,
    episode: Annotated[
        str | None, typer.Option("--episode", "-e", metavar="ID", help="Show this episode: its name or number.")
    ] = None,
    step: Annotated[
        int | None, typer.Option("--timestep", "--step", "-t", metavar="STEP", help="Show this step.")
    ] = None,
    depth: Annotated[int | None, typer.Option("--depth", "-d", metavar="N", help="List only this many levels.")] = None,
    unfold: Annotated[bool, typer.Option("--all", "-a", help="Show every episode and step.")] = False,
    compare: Annotated[bool, typer.Option("--diff", help="Say how the folded ones differ from the one shown.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show the raw structure, with previews of values and repeats folded.

    Any HDF5 file is shown as it is stored, whether or not it is a dataset. Other formats are shown as episodes and
    fields.
    """
    from demoreel.tools.tree import tree as describe

    found = describe(
        path.path,
        episode=episode,
        step=step,
        depth=depth,
        unfold=unfold,
        compare=compare,
        open_options=path.options,
        description=path.description,
    )
    if as_json:
        show_json(found)
        return
    columns = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    for line in (*_lines(found.root, ""), *_difference_lines(found.differences)):
        print(_wrapped(plain(line), columns) if columns else plain(line))


def _wrapped(line: str, columns: int) -> str:
    """Long previews continue further in than their name. That keeps the tree's shape, and every digit."""
    hanging = " " * (len(line) - len(line.lstrip(" "))) + _INDENT * 3
    width = max(columns, len(hanging) + _NARROWEST_TEXT)
    return textwrap.fill(line, width, subsequent_indent=hanging, break_on_hyphens=False)


def _lines(node: "Node", indent: str) -> Iterator[str]:
    name = node.name.rstrip("/") + "/" if node.kind == "group" and indent else node.name
    parts = [
        f"{name} -> {node.link}" if node.link else name,
        "named type" if node.kind == "datatype" else None,
        " ".join(str(part) for part in (node.dtype, node.shape) if part is not None),
        node.preview and f"= {node.preview}",
        node.same_as and f"(the same group as {node.same_as})",
        f"({counted(node.unlisted, 'member')})" if node.unlisted else None,
        node.problem and f"({node.problem})",
    ]
    yield indent + "  ".join(filter(None, parts))
    for key, preview in node.attributes.items():
        yield f"{indent}{_INDENT}@{key} = {preview}"
    for child in node.children:
        yield from _lines(child, indent + _INDENT)
    if node.repeats:
        yield from (f"{indent}... {line}" for line in _folded(node.repeats))


def _folded(repeats: "Repeats") -> Iterator[str]:
    if repeats.count > 1:
        yield f"{repeats.count - 1:,} more folded ({repeats.count:,} in all, {repeats.first} to {repeats.last})"
    if repeats.duplicates:
        yield f"{counted(len(repeats.duplicates), 'duplicate')} folded ({listing(repeats.duplicates, 4)})"


def _difference_lines(differences: "list[Difference] | None") -> Iterator[str]:
    if differences is None:
        return
    yield ""
    yield "The folded ones differ:" if differences else "The folded ones have the same structure as those shown."
    for difference in differences:
        more = difference.count - len(difference.examples)
        likewise = f" (likewise {counted(len(difference.likewise), 'other')})" if difference.likewise else ""
        yield f"{_INDENT}{difference.path} {difference.what}{likewise}"
        yield f"{_INDENT * 2}at {', '.join(difference.examples)}{f', and {more:,} more' if more else ''}"
