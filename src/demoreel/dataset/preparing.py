"""Load a dataset's fields once for a whole cluster, and not once on each of its machines."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from demoreel.dataset.view import View
from demoreel.errors import DataError
from demoreel.runtime.executors import cache_by_cluster, cluster


def prepare_for_cluster(data: View, keys: Iterable[str]) -> None:
    """Does nothing unless a cluster is in use. A fault is left for the work that meets it."""
    if cluster() is None:
        return
    columns = {key: data.source.column(key) for key in keys}
    gathered = [key for key, column in columns.items() if column.in_memory]
    # The others first, and from here: they share indexes, whose building is itself spread over the cluster.
    for key in columns:
        if key not in gathered:
            _prepare(data, key)
    cache_by_cluster(partial(_prepare, data), gathered, "Gathering small fields")


def _prepare(data: View, key: str) -> None:
    with suppress(DataError, ImportError):
        data.source.column(key).prepare()
