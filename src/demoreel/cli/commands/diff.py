"""`demoreel diff`."""

import math
from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any

import typer

from demoreel.cli.arguments import DatasetArgument, JsonFlag
from demoreel.cli.output import FOUND_ERRORS, jsonable, show, show_json, show_table
from demoreel.errors import counted, listing

if TYPE_CHECKING:
    from demoreel.tools.diff import Comparison, FieldComparison

_SHOWN_FOR_EACH_FIELD = 3


def diff(
    a: DatasetArgument,
    b: Annotated[str, typer.Argument(metavar="B", help="The dataset to compare it with.", show_default=False)],
    fields: Annotated[
        list[str] | None,
        typer.Option("--field", metavar="KEY[=KEY]", help="Compare only this field, with that of B. May be repeated."),
    ] = None,
    frames: Annotated[
        str | None, typer.Option(metavar="N|all", help="How many frames of each camera to compare. By default, 256.")
    ] = None,
    min_psnr: Annotated[
        float | None, typer.Option(metavar="DB", help="A colour frame differs below this PSNR. By default, 25.")
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", min=0, help="Chooses the frames.")] = 0,
    as_json: JsonFlag = False,
) -> None:
    """Compare two datasets: numbers, text and depth exactly, colour by PSNR.

    The exit status is 1 if they differ. Flags that describe a dataset, such as --split, are for A.
    """
    from demoreel.tools import diff as tool

    if frames not in (None, "all") and not str(frames).isdecimal():
        raise ValueError(f"--frames is a number or all, not {frames!r}.")
    options: dict[str, Any] = {
        "fields": {key: other or key for key, _, other in (one.partition("=") for one in fields or [])} or None,
        "frames": tool.FRAMES if frames is None else None if frames == "all" else int(frames),
        "min_psnr": tool.MIN_PSNR if min_psnr is None else min_psnr,
    }
    found = tool.diff(a.open(), b, seed=seed, **options)
    if as_json:
        show_json({"same": found.same, **jsonable(found)})
    else:
        _show(found)
    if not found.same:
        raise typer.Exit(FOUND_ERRORS)


def _show(found: "Comparison") -> None:
    rows = [
        [key, one.other if one.other != key else "", f"{one.compared:,}", _result(one, found.psnr.get(key))]
        for key, one in found.fields.items()
    ]
    show_table(["field", "in B", "steps", "result"], rows, right=[2])
    if found.reordered:
        show("The episodes are in another order. They were paired by the source_episode in their metadata.")
    if found.ignored:
        show(f"Not compared, since a format derives them: {listing(found.ignored)}")
    seen: Counter[object] = Counter()
    for difference in found.differences:
        seen[group := (difference.field, difference.kind)] += 1
        if seen[group] <= _SHOWN_FOR_EACH_FIELD:
            show(str(difference))
    if hidden := sum(max(0, count - _SHOWN_FOR_EACH_FIELD) for count in seen.values()):
        show(f"--json lists {counted(hidden, 'more difference')}.")
    show("No difference was found." if found.same else "They differ.", "bold")


def _result(one: "FieldComparison", psnr: float | None) -> str:
    is_close = psnr is not None and math.isfinite(psnr)
    parts = [
        f"{one.differing:,} differ" if one.differing else "close" if is_close else "equal" if one.compared else "",
        f"{psnr:.1f} dB" if is_close else "",
        "after resizing" if one.resized else "",
        f"{one.unreadable:,} unreadable in both" if one.unreadable else "",
    ]
    return ", ".join(filter(None, parts)) or "not compared"
