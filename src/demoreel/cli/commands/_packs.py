"""What `pack` and `embed` share: their flags, and the summary of what they wrote."""

from pathlib import Path
from typing import Annotated

import typer

from demoreel.cli.output import show, show_json, show_table
from demoreel.errors import byte_size, counted, listing

OutArgument = Annotated[str, typer.Argument(metavar="OUT", help="The folder to write.", show_default=False)]
FieldsFlag = Annotated[
    list[str] | None,
    typer.Option("--field", metavar="KEY", help="Keep only this field, the task and timestamps. May be repeated."),
]
OverwriteFlag = Annotated[
    bool, typer.Option("--overwrite", help="Replace a pack at OUT even if it holds data that its source has lost.")
]


def show_pack(folder: Path, as_json: bool) -> None:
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
        show_json({"path": folder, **counts, "fields": fields, "missing": manifest.missing})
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
