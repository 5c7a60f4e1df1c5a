"""`demoreel export`."""

from typing import Annotated

import typer

from demoreel.cli.arguments import DatasetArgument
from demoreel.cli.output import note
from demoreel.errors import byte_size, counted


def export(
    path: DatasetArgument,
    out: Annotated[str, typer.Argument(metavar="OUT", help="The .mp4 or .gif to write.", show_default=False)],
    episode: Annotated[
        str | None, typer.Option(metavar="ID", help="Its id, or the number that ends it. Default: the first.")
    ] = None,
    fields: Annotated[
        list[str] | None,
        typer.Option("--field", metavar="KEY", help="Draw only these; repeat it. Default: cameras, state, actions."),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a file at OUT.")] = False,
) -> None:
    """Write an episode as an MP4 or GIF of its cameras and curves.

    It plays at the true rate. If the files do not record one, give --fps.
    """
    from demoreel.dataset.view import find_episode
    from demoreel.render.export import export as export_episode

    data = path.open()
    chosen = data[0 if episode is None else data.ids.index(find_episode(episode, data.ids, data.path))]
    written = export_episode(chosen, out, fields=fields or None, overwrite=overwrite, progress=True)
    note(f"Wrote {written}: episode {chosen.id}, {counted(len(chosen), 'step')}, {byte_size(written.stat().st_size)}.")
