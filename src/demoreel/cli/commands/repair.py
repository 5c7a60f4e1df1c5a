"""`demoreel repair`."""

from typing import Annotated

import typer

from demoreel.cli.arguments import DatasetArgument, JsonFlag, keywords_as_flags
from demoreel.cli.output import show, show_json

_TARGETS = "A target of convert, or pack. By default the format of SRC, or pack if that has no writer."
_DROP = "Give up this field, to keep the episodes that lack only it. May be repeated."


def repair(
    src: DatasetArgument,
    out: Annotated[str, typer.Argument(metavar="OUT", help="The folder to write; for hdf5, the file.")],
    to: Annotated[str | None, typer.Option(metavar="TARGET", help=_TARGETS)] = None,
    drop_fields: Annotated[list[str] | None, typer.Option("--drop-field", metavar="KEY", help=_DROP)] = None,
    as_json: JsonFlag = False,
) -> None:
    """Save all that can be proved of a damaged dataset or a killed recording, and list what is lost.

    It guesses no value, keeps every pixel, and never writes to SRC. OUT must not exist.
    """
    from demoreel.api.dataset import Dataset
    from demoreel.output.progress import Report
    from demoreel.tools import repair as tool

    result = tool.repair(
        src.path, out, to, drop_fields or [], src.options, Report("Repairing"), Dataset, src.description
    )
    if as_json:
        recovered = [{"id": id, "steps": steps} for id, steps in result.recovered.items()]
        counts = {"episodes": len(recovered), "steps": sum(result.recovered.values())}
        remarks = {"lost": result.lost, "notes": result.notes}
        show_json({"path": result.path, "to": result.to, **counts, "recovered": recovered, **remarks})
    else:
        for line in tool.summary_lines(result):
            show(keywords_as_flags(line))
