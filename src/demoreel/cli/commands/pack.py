"""`demoreel pack`."""

from typing import Annotated, Any

import typer

from demoreel.cli.arguments import JsonFlag, RayFlag, parse_size, running_on
from demoreel.cli.commands._packs import FieldsFlag, OutArgument, OverwriteFlag, show_pack
from demoreel.cli.edits import EditedSources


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
    from demoreel.tools.pack import packing

    options: dict[str, Any] = {"size": parse_size(size), "frames": frames, "quality": quality, "fields": fields or None}
    with running_on(ray):
        written = packing.pack(src.open(), out, overwrite=overwrite, **options)
    show_pack(written, as_json)
