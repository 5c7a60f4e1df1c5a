"""`demoreel embed`."""

from typing import Annotated, Any

import typer

from demoreel.cli.arguments import DatasetArgument, JsonFlag, RayFlag, parse_size, running_on
from demoreel.cli.commands.pack import FieldsFlag, OutArgument, OverwriteFlag, show_pack


def embed(
    src: DatasetArgument,
    out: OutArgument,
    encoder: Annotated[str, typer.Option(metavar="NAME", help="A pretrained timm model.")] = "resnet18",
    size: Annotated[str | None, typer.Option(metavar="HxW", help="Its input size, in place of its own.")] = None,
    fields: FieldsFlag = None,
    batch_size: Annotated[int, typer.Option(metavar="N", help="The most frames encoded at once.")] = 64,
    device: Annotated[str | None, typer.Option(metavar="NAME", help="Such as cpu. By default, a GPU if any.")] = None,
    overwrite: OverwriteFlag = False,
    ray: RayFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a pack with a frozen encoder's features in place of frames.

    If it is stopped, the same command continues. It needs: pip install 'demoreel[embed]'
    """
    from demoreel.tools import embed as embedding

    options: dict[str, Any] = {"size": parse_size(size), "fields": fields or None, "batch_size": batch_size}
    with running_on(ray):
        written = embedding.embed(src.open(), out, encoder, device=device, overwrite=overwrite, **options)
    show_pack(written, as_json)
