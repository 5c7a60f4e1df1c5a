"""`demoreel cache`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from demoreel.cli.arguments import JsonFlag
from demoreel.cli.output import show, show_json, show_table
from demoreel.errors import byte_size, counted, suggestion

if TYPE_CHECKING:
    from demoreel.storage.cache import CachedDataset

_ACTIONS = ("list", "clear")


def cache(
    action: Annotated[str, typer.Argument(metavar="ACTION", help="list or clear.")] = "list",
    path: Annotated[
        Path | None, typer.Argument(metavar="PATH", help="Only the datasets at or below this path.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """List or clear the cache of indexes.

    Clearing is always safe: a dataset is indexed again when it is next opened. DEMOREEL_CACHE sets the folder.
    """
    from demoreel.storage.cache import cache_folder, cached_datasets

    if action not in _ACTIONS:
        raise ValueError(f"The cache's actions are 'list' and 'clear', not {action!r}.{suggestion(action, _ACTIONS)}")
    datasets = sorted(cached_datasets(), key=lambda dataset: dataset.source)
    if path is not None:
        datasets = [dataset for dataset in datasets if dataset.is_below(path)]
    if action == "clear":
        for dataset in datasets:
            dataset.clear()
    size = sum(dataset.size for dataset in datasets)
    summary = f"{counted(len(datasets), 'dataset')}, {byte_size(size)}"
    if as_json:
        listed = [{"path": dataset.source, "bytes": dataset.size} for dataset in datasets]
        show_json({"folder": cache_folder(), "bytes": size, "datasets": listed})
    elif not datasets:
        show(f"Nothing is cached{'' if path is None else f' for {path}'} in {cache_folder()}")
    elif action == "clear":
        show(f"Cleared {summary}, from {cache_folder()}")
    else:
        show_table(["size", "dataset"], map(_row, datasets), right=[0])
        show()
        show(f"{summary}, in {cache_folder()}")


def _row(dataset: "CachedDataset") -> list[str]:
    return [byte_size(dataset.size), dataset.source]
