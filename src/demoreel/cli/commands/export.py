"""`demoreel export`."""

from typing import TYPE_CHECKING, Annotated

import typer

from demoreel.cli.arguments import DatasetArgument
from demoreel.cli.output import note
from demoreel.errors import byte_size, counted, listing, unknown_name

if TYPE_CHECKING:
    from demoreel.dataset.view import EpisodeView, View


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
    chosen = _episode(path.open(), episode)
    from demoreel.render.export import export as export_episode

    written = export_episode(chosen, out, fields=fields or None, overwrite=overwrite, progress=True)
    note(f"Wrote {written}: episode {chosen.id}, {counted(len(chosen), 'step')}, {byte_size(written.stat().st_size)}.")


def _episode(data: "View", wanted: str | None) -> "EpisodeView":
    from demoreel.dataset.view import named

    if wanted is None:
        return data[0]
    ids = data.ids
    found = [ids.index(wanted)] if wanted in ids else named(wanted, ids)
    if not found:
        raise unknown_name("episode", wanted, ids, data.path)
    if len(found) > 1:
        raise ValueError(f"{wanted!r} could be {listing([repr(ids[one]) for one in found])}. Give the whole id.")
    return data[found[0]]
