"""`demoreel pack`, and the flags and the summary that `embed` shares with it."""

from typing import Annotated, Any

import typer

from demoreel.cli.arguments import JsonFlag, RayFlag, parse_size, running_on
from demoreel.cli.edits import EditedSources
from demoreel.cli.output import show, show_json, show_table
from demoreel.errors import byte_size, counted, listing
from demoreel.storage.locations import Location

OutArgument = Annotated[str, typer.Argument(metavar="OUT", help="The folder to write.", show_default=False)]
FieldsFlag = Annotated[
    list[str] | None,
    typer.Option("--field", metavar="KEY", help="Keep only this field, the task and timestamps. May be repeated."),
]
OverwriteFlag = Annotated[
    bool, typer.Option("--overwrite", help="Replace a pack at OUT even if it holds data that its source has lost.")
]


def pack(
    src: EditedSources,
    out: OutArgument,
    size: Annotated[str | None, typer.Option(metavar="HxW", help="Resize every frame, as in 224x224.")] = None,
    frames: Annotated[str, typer.Option(metavar="raw|jpeg", help="raw is exact and fastest; jpeg is smaller.")] = "raw",
    quality: Annotated[int, typer.Option(metavar="1-100", help="Of JPEG frames.")] = 95,
    fields: FieldsFlag = None,
    overwrite: OverwriteFlag = False,
    ray: RayFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a dataset in the fastest form for training.

    If it is stopped, the same command continues. A pack at OUT that was made otherwise is replaced once the new one is
    complete, unless data would be lost with it.
    """
    from demoreel.tools import pack as packing

    options: dict[str, Any] = {"size": parse_size(size), "frames": frames, "quality": quality, "fields": fields or None}
    with running_on(ray):
        written = packing.pack(src.open(), out, overwrite=overwrite, **options)
    show_pack(written, as_json)


def show_pack(folder: Location, as_json: bool) -> None:
    from demoreel.formats.pack.manifest import read_manifest

    manifest = read_manifest(folder)
    episodes, steps, size = len(manifest.ids), sum(manifest.lengths), sum(shard.bytes for shard in manifest.shards())
    fields = {
        key: {
            "shape": list(stored.field.shape),
            "encoding": stored.encoding,
            "bytes": sum(shard.bytes for shard in stored.shards),
            "psnr": stored.psnr,
            "encoder": stored.encoder,
        }
        for key, stored in manifest.fields.items()
    }
    if as_json:
        counts = {"episodes": episodes, "steps": steps, "bytes": size}
        show_json({"path": folder, **counts, "fields": fields, "missing": list(map(str, manifest.missing))})
        return
    show(f"{folder}: {counted(episodes, 'episode')}, {counted(steps, 'step')}, {byte_size(size)}")
    rows = [
        [key, "x".join(map(str, stored.field.shape)), manifest.how_stored(key)]
        for key, stored in manifest.fields.items()
        if stored.field.is_picture or stored.encoder
    ]
    if rows:
        show_table(None, rows, indent=2)
    if manifest.missing:
        show(f"Like its source, it is only partly there: {listing(manifest.missing, 1, ' ')}")
