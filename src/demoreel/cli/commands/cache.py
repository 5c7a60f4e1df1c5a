"""`demoreel cache`."""

from typing import Annotated

import typer

from demoreel.cli.arguments import JsonFlag
from demoreel.cli.output import show, show_json, show_table
from demoreel.errors import byte_size, counted, suggestion

_ACTIONS = ("list", "clear")


def cache(
    action: Annotated[str, typer.Argument(metavar="ACTION", help="list or clear.")] = "list",
    path: Annotated[str | None, typer.Argument(metavar="PATH", help="Only the datasets at or below this path.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """List or clear the cache: indexes, and the blocks that were read of remote files.

    Clearing is always safe: what is needed is made or fetched again. DEMOREEL_CACHE sets the folder, and
    DEMOREEL_CACHE_LIMIT the room for remote blocks (default: 50GB). Those are cleared only if no path is given.
    """
    from demoreel.storage.cache import cached_datasets
    from demoreel.storage.cache_settings import cache_folder, size_limit
    from demoreel.storage.locations import as_path
    from demoreel.storage.outputs import remove
    from demoreel.storage.remote.blocks import blocks_folder, kept_files

    if action not in _ACTIONS:
        raise ValueError(f"The cache's actions are 'list' and 'clear', not {action!r}.{suggestion(action, _ACTIONS)}")
    datasets = sorted(cached_datasets(), key=lambda dataset: dataset.source)
    below = None if path is None else as_path(path)
    if below is not None:
        datasets = [dataset for dataset in datasets if dataset.is_below(below)]
    blocks = kept_files(blocks_folder()) if below is None else []
    if action == "clear":
        for dataset in datasets:
            dataset.clear()
        for file in blocks:
            remove(file.path)
    size, remote_size = sum(dataset.size for dataset in datasets), sum(file.size for file in blocks)
    summary = f"{counted(len(datasets), 'dataset')}, {byte_size(size)}"
    if blocks:
        summary += f", and {byte_size(remote_size)} of remote files (at most {byte_size(size_limit())})"
    if as_json:
        listed = [{"path": dataset.source, "bytes": dataset.size} for dataset in datasets]
        show_json({"folder": cache_folder(), "bytes": size, "remote_bytes": remote_size, "datasets": listed})
    elif not datasets and not blocks:
        show(f"Nothing is cached{'' if below is None else f' for {below}'} in {cache_folder()}")
    elif action == "clear":
        show(f"Cleared {summary}, from {cache_folder()}")
    else:
        if datasets:
            show_table(["size", "dataset"], [[byte_size(one.size), one.source] for one in datasets], right=[0])
            show()
        show(f"{summary}, in {cache_folder()}")
