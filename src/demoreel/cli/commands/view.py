"""`demoreel view`."""

from pathlib import Path
from typing import Annotated

import typer

from demoreel.cli.arguments import DatasetArgument
from demoreel.cli.output import note
from demoreel.errors import listing


def view(
    path: DatasetArgument,
    port: Annotated[
        int | None, typer.Option(metavar="N", min=0, max=65535, help="Default: 8642, or any if that is taken.")
    ] = None,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Where to listen. Default: this machine only.")
    ] = "127.0.0.1",
    recipe: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A saved recipe, to show what the model sees.")
    ] = None,
    marks: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Where marks are kept. Default: in your data folder.")
    ] = None,
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Only print the address.")] = False,
) -> None:
    """Watch and curate a dataset in the browser.

    It prints its address, which holds a secret token, and runs until Ctrl-C. It needs: pip install 'demoreel[view]'
    """
    from demoreel.sampling.recipe import load_until_function
    from demoreel.sampling.samples import Samples
    from demoreel.viewer.marking import MarksFile
    from demoreel.viewer.server import open_browser, serve
    from demoreel.viewer.state import ViewerState

    loaded, function = (None, None) if recipe is None else load_until_function(recipe)
    data = path.open()
    if loaded is not None:
        Samples(data[:0], loaded)  # refuses, here and not on every page, a recipe that is for other fields
    marks_file = MarksFile(data, marks)

    def on_ready(address: str) -> None:
        print(address, flush=True)
        note(f"Marks are saved in {marks_file.path}")
        if marks_file.set_aside:
            note(
                f"The marks of {listing(marks_file.set_aside)} were made at another rate. They are kept, and not shown."
            )
        note("Press Ctrl-C to stop.")
        if not no_browser:
            open_browser(address)

    state = ViewerState(
        data, path.path, path.options, marks_file, loaded, path.description, function, path.open, tuple(path.flags())
    )
    serve(state, host, port, on_ready)
