"""`demoreel sample`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from demoreel.cli.arguments import DatasetArgument, JsonFlag
from demoreel.cli.output import note, shape_text, show, show_json, show_table

if TYPE_CHECKING:
    from demoreel.tools.sample import Entry, Sample

_MOST_LETTERS = 80
_MOST_DRAWN_SLOTS = 32


def sample(
    path: DatasetArgument,
    recipe: Annotated[
        str | None, typer.Option(metavar="FILE", help="A saved recipe. Default: the windows that `info` suggests.")
    ] = None,
    index: Annotated[int | None, typer.Option(metavar="N", help="The sample's number. Default: the first.")] = None,
    episode: Annotated[str | None, typer.Option(metavar="ID", help="In place of --index: an episode's id.")] = None,
    step: Annotated[int | None, typer.Option(metavar="S", help="A step of that episode; -1 is its last.")] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Augment as a Loader with this seed does.")] = 0,
    epoch: Annotated[int, typer.Option(metavar="N", min=0, help="Augment as in this epoch.")] = 0,
    out: Annotated[str | None, typer.Option(metavar="FILE.png", help="Draw the frames and the action chunk.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show one training sample as the model gets it.

    A table of its keys, shapes, ranges and padding; with --out, also a picture.
    """
    from demoreel.render.sample_picture import check_destination, save_picture
    from demoreel.sampling.recipe import Recipe
    from demoreel.storage.outputs import output_path
    from demoreel.tools.sample import one_sample

    if index is not None and (episode is not None or step is not None):
        raise ValueError("Choose the sample with --index, or with --episode and --step, but not both ways.")
    if step is not None and episode is None:
        raise ValueError("--step counts within an episode. Name it with --episode.")
    loaded, data = None if recipe is None else Recipe.load(recipe), path.open()
    if out is not None:
        check_destination(output_path(out), data)
    found = one_sample(data, loaded, index, episode=episode, step=step or 0, epoch=epoch, seed=seed)
    if out is not None:
        save_picture(found, output_path(out))
        note(f"Wrote {out}")
    if as_json:
        place = {name: value for name, value in vars(found).items() if name != "entries"}
        show_json({**place, "keys": {entry.key: _as_json(entry) for entry in found.entries}})
    else:
        _show(found)
        if out is None:
            show()
            show("For a picture of the frames and the action chunk, add --out sample.png")


def _as_json(entry: "Entry") -> dict[str, Any]:
    low, high = entry.range
    return {
        "kind": entry.spec.field.kind,
        "shape": entry.values.shape,
        "dtype": entry.dtype,
        "names": entry.spec.field.names,
        "min": low,
        "max": high,
        "non_finite": entry.non_finite,
        "offsets": entry.spec.offsets if entry.spec.time else None,
        "is_pad": entry.is_pad,
        "dim_is_pad": entry.is_filler,
        "values": entry.values if entry.frames is None else None,
    }


def _show(found: "Sample") -> None:
    show(found.title, "bold")
    rows = [[one.key, shape_text(one.values.shape), one.dtype, _padding(one), _range(one)] for one in found.entries]
    show_table(["key", "shape", "dtype", "padding", "range"], rows, indent=2)
    for entry in found.entries:
        _show_frames(entry)


def _range(entry: "Entry") -> str:
    if entry.spec.field.kind == "text":
        text = " | ".join(f'"{text}"' for text in dict.fromkeys(entry.values.flat))
        return text if len(text) <= _MOST_LETTERS else text[: _MOST_LETTERS - 3] + "..."
    return ", ".join(filter(None, [entry.range_text, f"{entry.non_finite:,} not finite" if entry.non_finite else ""]))


def _padding(entry: "Entry") -> str:
    parts = []
    if (is_pad := entry.is_pad) is not None:
        slots = "".join("x" if pad else "." for pad in is_pad.flat) if is_pad.size <= _MOST_DRAWN_SLOTS else ""
        parts.append(f"{is_pad.sum():,} of {is_pad.size:,} {slots if is_pad.any() else ''}".rstrip())
    if entry.is_filler is not None:
        parts.append(f"{entry.is_filler.sum():,} of {entry.is_filler.size:,} dimensions")
    return ", ".join(parts)


def _show_frames(entry: "Entry") -> None:
    from demoreel.cli.pictures import filmstrip, frames_that_fit
    from demoreel.render.display import colourize

    if entry.frames is not None and (fitting := frames_that_fit()):
        colours, legend = colourize(entry.frames[-fitting:], entry.spec.field.kind)
        remarks = [f"last {fitting} of {len(entry.frames):,}" if len(entry.frames) > fitting else "", legend]
        show()
        show(", ".join(filter(None, [entry.key, *remarks])), "bold")
        show(filmstrip(colours))
