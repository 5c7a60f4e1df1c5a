"""`demoreel convert`."""

import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated, Any

import typer

from demoreel.cli.arguments import JsonFlag, RayFlag, parse_mapping, parse_size, running_on
from demoreel.cli.edits import EditedSources
from demoreel.cli.output import show, show_json
from demoreel.formats.options import Option, parse_value

if TYPE_CHECKING:
    from demoreel.tools.convert import Conversion

_TARGETS = "lerobot (the newest), lerobot-v3.0, lerobot-v2.1, rlds, hdf5, or an installed format that has a writer."
_OWN = "An option of an installed format's writer. May be repeated."
_LICENCE = "LeRobot: the licence on the card, such as cc-by-4.0. Default: the source's."
_MAP = "Write this field under this name, or with no NAME leave it out. May be repeated."


def convert(
    src: EditedSources,
    out: Annotated[str, typer.Argument(metavar="OUT", help="The folder to write; for hdf5, the file.")],
    to: Annotated[str, typer.Option(metavar="TARGET", help=_TARGETS)],
    mapping: Annotated[list[str] | None, typer.Option("--map", metavar="KEY=NAME", help=_MAP)] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show the mapping and the expected size.")] = False,
    size: Annotated[str | None, typer.Option(metavar="HxW", help="Resize every frame, as in 224x224.")] = None,
    codec: Annotated[str | None, typer.Option(metavar="NAME", help="Of colour frames. Depth stays exact.")] = None,
    quality: Annotated[int | None, typer.Option(metavar="NUMBER", help="Of that codec.")] = None,
    keyframe_interval: Annotated[int | None, typer.Option(metavar="FRAMES", help="Of LeRobot's videos.")] = None,
    modality: Annotated[bool, typer.Option("--modality", help="LeRobot: also write GR00T's modality.json.")] = False,
    license: Annotated[str | None, typer.Option(metavar="NAME", help=_LICENCE)] = None,
    write_options: Annotated[list[str] | None, typer.Option("--write-option", metavar="NAME=VALUE", help=_OWN)] = None,
    compare_all: Annotated[bool, typer.Option("--compare-all", help="Compare every frame, not a sample.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a dataset of this format at OUT.")] = False,
    ray: RayFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a dataset as LeRobot, RLDS or robomimic's HDF5, and prove that nothing was lost.

    Nothing is at OUT until it has been read back and compared with SRC. If it is stopped, the same command continues.
    Several sources are merged.
    """
    from demoreel.api.dataset import Dataset
    from demoreel.formats.writing.writers import writer_named
    from demoreel.output.progress import Report
    from demoreel.tools.convert import ConvertJob, summary_lines
    from demoreel.tools.origin import Origin

    writer, frame_size = writer_named(to, Dataset), parse_size(size)
    flags = {"codec": codec, "quality": quality, "keyframe_interval": keyframe_interval, "modality": modality or None}
    options = _parse_options(write_options or [], writer.options, flags | {"license": license})
    stdout = sys.stdout
    with running_on(ray):
        data = src.open()
        names = parse_mapping(mapping or [], list(data.fields))
        job = ConvertJob(Origin(data), out, writer, names, frame_size, options)
        if not as_json:
            with redirect_stdout(stdout):
                for line in summary_lines(job.planned):
                    show(line)
        result = job.planned if dry_run else job.run(Report("Converting"), overwrite, compare_all)
    if as_json:
        show_json({**_as_json(result), "written": not dry_run})
    elif not dry_run:
        show(f"Written and read back: numbers and text equal the source's{_about_frames(result, compare_all)}.")
        for key, psnr in result.psnr.items():
            show(f"  {key}: {'identical' if psnr == float('inf') else f'PSNR {psnr:.1f} dB'}")


def _parse_options(pairs: list[str], declared: Mapping[str, Option], flags: dict[str, Any]) -> dict[str, Any]:
    options = dict(flags)
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals:
            raise ValueError(f"--write-option takes NAME=VALUE, not {pair!r}.")
        if options.get(name) is not None:
            raise ValueError(f"The option {name} is given twice.")
        options[name] = parse_value(name, declared[name], text) if name in declared else text  # which is then refused
    return options


def _about_frames(result: "Conversion", compare_all: bool) -> str:
    if not any(mapped.field.is_picture for mapped in result.fields):
        return ""
    return ", and every frame matches" if compare_all else ", and a sample of frames matches"


def _as_json(result: "Conversion") -> dict[str, Any]:
    fields = {
        mapped.source: {
            "name": mapped.name,
            "key": mapped.key,
            "shape": mapped.field.shape,
            "dtype": "text" if mapped.field.kind == "text" else mapped.field.dtype.name,
            "stored_as": mapped.stored_as,
            "lossy": mapped.lossy,
            "psnr": result.psnr.get(mapped.source),
        }
        for mapped in result.fields
    }
    counts = {"episodes": result.episodes, "steps": result.steps, "expected_bytes": result.expected_bytes}
    remarks = {"left_out": result.left_out, "lacking": result.lacking}
    return {"path": result.path, "to": result.to, **counts, "fields": fields, **remarks}
