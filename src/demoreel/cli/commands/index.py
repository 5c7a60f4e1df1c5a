"""`demoreel index`."""

from typing import Annotated

import typer

from demoreel.cli.arguments import DatasetArgument, JsonFlag, RayFlag, running_on
from demoreel.cli.output import show, show_json
from demoreel.errors import byte_size, counted

_FOR_COPIES = (
    "Read all the data for checksums, so that the export holds for copies too. The default, unless it is remote."
)
_TRUST_COPY = "Take copied files for the same if their sizes, times and a few blocks are, without reading them all."


def index(
    path: DatasetArgument,
    export: Annotated[str | None, typer.Option(metavar="FILE.index", help="Also write the index to this file.")] = None,
    import_from: Annotated[
        str | None, typer.Option("--import", metavar="FILE.index", help="Take the index from this file.")
    ] = None,
    for_copies: Annotated[bool | None, typer.Option(help=_FOR_COPIES, show_default=False)] = None,
    trust_copy: Annotated[bool, typer.Option("--trust-copy", help=_TRUST_COPY)] = False,
    ray: RayFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Build a dataset's index ahead of training, or share it as one file."""
    from demoreel.storage.cache_settings import cache_folder
    from demoreel.tools import index as indexing

    with running_on(ray):
        if path.description is not None and import_from is None:
            path.open()  # an index holds for every description, but one that does not fit is told now
        done = indexing.index(
            path.path,
            export=export,
            import_from=import_from,
            for_copies=for_copies,
            trust_copy=trust_copy,
            **path.options,
        )
    if path.description is not None and import_from is not None:
        path.open()  # only now, since opening builds what the import brings
    if as_json:
        show_json(done)
        return
    size = f"{counted(done.episodes, 'episode')} and {counted(done.steps, 'step')}"
    show(f"Indexed {size}: {byte_size(done.bytes)} in {cache_folder()}")
    if import_from is not None:
        cached = done.entries - done.imported - done.built
        show(
            f"Entries: {done.imported:,} imported, {done.built:,} built from the data, {cached:,} in the cache already"
        )
    if done.compared_bytes:
        show(f"Read {byte_size(done.compared_bytes)} to compare this copy with what was indexed")
    if done.exported:
        show(f"Exported to {done.exported}")
