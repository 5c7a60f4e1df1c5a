"""Load a dataset's fields once for a whole cluster, and not once on each of its machines."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from demoreel.dataset.view import Dataset
from demoreel.errors import DataError
from demoreel.runtime.executors import cache_by_cluster, cluster


def prepare_for_cluster(data: Dataset, keys: Iterable[str]) -> None:
    """Does nothing unless a cluster is in use. A fault is left for the work that meets it."""
    if cluster() is None:
        return
    columns = {key: data._source.column(key) for key in keys}
    gathered = [key for key, column in columns.items() if column.in_memory]
    # The others first, and from here: they share indexes, whose building is itself spread over the cluster.
    for key in columns:
        if key not in gathered:
            _prepare(data, key)
    cache_by_cluster(partial(_prepare, data), gathered, "Gathering small fields")


def _prepare(data: Dataset, key: str) -> None:
    with suppress(DataError, ImportError):
        data._source.column(key).prepare()
