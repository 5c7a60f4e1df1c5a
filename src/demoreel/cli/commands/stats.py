"""`demoreel stats`."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from demoreel.cli.arguments import DatasetArgument, JsonFlag, RayFlag, running_on
from demoreel.cli.output import note, show, show_json, show_table
from demoreel.errors import counted, listing, suggestion

if TYPE_CHECKING:
    from demoreel.dataset.field import Field
    from demoreel.dataset.view import View
    from demoreel.transforms.statistics import Stats

_COLUMNS = ("mean", "std", "min", "q01", "q50", "q99", "max")
_SHOWN_WHOLE = 64  # dimensions
_SHOWN_OF_MORE = 4
_LAYOUT_HELP = "Of that file: demoreel (the default), lerobot, groot, openvla, octo, openpi, act or airexo."


def stats(
    path: DatasetArgument,
    field: Annotated[
        list[str] | None, typer.Option("--field", metavar="KEY", help="Only this field. May be repeated.")
    ] = None,
    images: Annotated[bool, typer.Option("--images", help="Also measure cameras, from a sample of frames.")] = False,
    frames: Annotated[int, typer.Option(metavar="N", min=1, help="The size of that sample.")] = 100,
    seed: Annotated[int, typer.Option(metavar="N", min=0, help="Decides that sample.")] = 0,
    out: Annotated[str | None, typer.Option(metavar="FILE", help="Also write a statistics file.")] = None,
    layout: Annotated[str | None, typer.Option(metavar="TOOL", help=_LAYOUT_HELP)] = None,
    rename: Annotated[
        list[str] | None, typer.Option(metavar="KEY=NAME", help="A field's name in that file. May be repeated.")
    ] = None,
    dataset: Annotated[
        str | None, typer.Option(metavar="NAME", help="The dataset's name in an openvla or octo file.")
    ] = None,
    as_stored: Annotated[
        bool, typer.Option("--no-rewrite", help="In such a file, the stored action, not the tool's rewrite of it.")
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that file if it exists.")] = False,
    ray: RayFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure exact statistics of each numeric field.

    NaN and infinity are counted and left out. No frame is decoded unless you ask for a camera.
    """
    from demoreel.dataset.view import locations_of
    from demoreel.storage.outputs import output_path, require_apart, require_free
    from demoreel.tools.stats import compute

    if out is None and (layout or rename or dataset or as_stored or overwrite):
        raise ValueError(
            "--layout, --rename, --dataset, --no-rewrite and --overwrite are about a file. Name it with --out."
        )
    file = None if out is None else output_path(out)
    with running_on(ray):
        data = path.open()
        if file is not None:
            require_apart(locations_of(data), file)
            require_free(file, overwrite)
        names = _names_in_file(compute.chosen_fields(data, field or None, images), rename or [])
        plan = compute.FilePlan(data, names, layout or "demoreel", dataset, by_role=not field, rewrite=not as_stored)
        found = compute.stats(plan.data, plan.keys, frames=frames, seed=seed)
    if file is not None:
        require_free(file, overwrite)  # something may have come there meanwhile
        plan.save(found, file)
        note(f"Wrote {file}")
    if as_json:
        show_json({key: _as_json(entry) for key, entry in found.items()})
    else:
        _show(plan.data, found, all_asked=not field)


def _names_in_file(keys: Sequence[str], renames: Sequence[str]) -> dict[str, str]:
    names = {key: key for key in keys}
    for rename in renames:
        key, _, name = rename.rpartition("=")
        if not (key and name):
            raise ValueError(f"--rename is KEY=NAME, such as observation/state=proprio; not {rename!r}.")
        if key not in names:
            raise ValueError(f"--rename: {key!r} is not among the fields measured.{suggestion(key, keys)}")
        names[key] = name
    if len(set(names.values())) < len(names):
        raise ValueError("--rename gives two fields the same name. Choose another, or leave one out with --field.")
    return names


def _as_json(found: "Stats") -> dict[str, Any]:
    from demoreel.transforms.statistics import arrays_of

    return {**{name: array.reshape(array.shape or 1) for name, array in arrays_of(found).items()}, "notes": found.notes}


def _show(data: "View", found: "dict[str, Stats]", all_asked: bool) -> None:
    from demoreel.transforms.statistics import MOST_DIMENSIONS, arrays_of

    show(f"{data.path}: {counted(len(data), 'episode')}, {counted(int(data.lengths.sum()), 'step')}")
    show()
    counts = ["count", "skipped"] if any(arrays_of(entry)["skipped"].any() for entry in found.values()) else ["count"]
    rows = [row for key, entry in found.items() for row in _rows(key, data.fields[key], entry, counts)]
    headers = ["field", "dimension", *counts, *_COLUMNS]
    show_table(headers, rows, right=range(2, len(headers)))
    remarks = [_sample_remark(key, entry) for key, entry in found.items() if "frames" in entry.notes]
    left_out = {key: field.kind for key, field in data.fields.items() if all_asked and key not in found}
    if cameras := [key for key, kind in left_out.items() if kind in ("image", "depth")]:
        remarks.append(f"Add --images to measure {listing(cameras)}.")
    if wide := [key for key, kind in left_out.items() if kind == "numeric"]:
        remarks.append(f"Fields of over {MOST_DIMENSIONS:,} values a step need --field: {listing(wide)}.")
    for remark in ["", *remarks] if remarks else []:
        show(remark)


def _rows(key: str, field: "Field", found: "Stats", counts: Sequence[str]) -> Iterator[list[str]]:
    import numpy as np

    from demoreel.transforms.statistics import arrays_of, stats_shape

    known = arrays_of(found)
    size = known["count"].size
    names = field.names if field.names and len(field.names) == size and not field.is_picture else None
    shown = size if size <= _SHOWN_WHOLE else _SHOWN_OF_MORE
    for position, index in zip(range(shown), np.ndindex(stats_shape(found)), strict=False):
        label = names[position] if names else ",".join(map(str, index))
        numbers = [f"{known[name].item(position):,}" for name in counts]
        numbers += [_number(known[name].item(position)) for name in _COLUMNS]
        yield [key if position == 0 else "", "RGB"[position] if field.is_picture and size == 3 else label, *numbers]
    if size > shown:
        yield ["", f"and {size - shown:,} more (--json)"]


def _number(value: float) -> str:
    if math.isnan(value):
        return "-"
    return f"{value:.0f}" if 1e4 <= abs(value) < 1e15 else f"{value + 0:.4g}"  # adding 0 drops the sign of -0


def _sample_remark(key: str, found: "Stats") -> str:
    scale = "on a scale of 0 to 1" if found.notes["divisor"] == 255 else "in stored units"
    return f"{key}: the pixels of {counted(found.notes['frames'], 'frame')} (seed {found.notes['seed']}), {scale}."
