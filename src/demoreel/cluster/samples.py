"""Serve samples as a Ray Data dataset."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from demoreel.cluster.connecting import connect
from demoreel.errors import needing_extra
from demoreel.sampling.batches import reader_of, seed_and_epoch
from demoreel.sampling.mix import Mix
from demoreel.sampling.order import Shuffle
from demoreel.sampling.samples import Samples

if TYPE_CHECKING:
    import ray.data

    from demoreel.cluster.broadcast import Broadcast, SharedEntries

_BLOCK_BYTES = 32 << 20


def ray_dataset(samples: Samples | Mix, *, shuffle: bool = False) -> "ray.data.Dataset":
    """Serve one epoch as a lazy Ray Data dataset.

    Unless this process is connected to Ray, it connects as `on_ray()` does, and stays so.

    Args:
        samples: Their `set_epoch(epoch, seed)` decides the goals, the augmentations and the shuffled order.
        shuffle: Give the rows in the order of a shuffling `Loader`. No data is moved for that.

    Returns:
        A dataset with a row for each sample, whose values are those of `samples.take`.

    Examples:
        >>> samples = dr.Samples(dr.open("demos.hdf5"), {"action": dr.Window("action", range(4))})
        >>> [batch["action"].shape for batch in dr.ray_dataset(samples).iter_batches(batch_size=64)]
        [(64, 4, 7), (16, 4, 7)]
    """
    if not isinstance(samples, Samples | Mix):
        raise TypeError(f"ray_dataset takes a Samples or a Mix, not {type(samples).__name__}.")
    with needing_extra("ray", "ray_dataset"):
        import ray.data
    connect(None)

    from demoreel.cluster.broadcast import Broadcast

    count, cores = len(samples), ray.cluster_resources().get("CPU", 1)
    order = Shuffle(count, *seed_and_epoch(samples)) if shuffle else None
    broadcast = Broadcast.of((samples, order), _entries(ray.get_runtime_context().worker.worker_id))
    blocks = max(1, min(count, max(math.ceil(count / _rows_at_once(samples)), 2 * int(cores))))
    positions = ray.data.range(count, override_num_blocks=blocks)
    positions.context.execution_options.preserve_order = True

    def read_samples(batch: Any) -> Iterator[dict[str, np.ndarray]]:
        yield from _batches(broadcast, batch["id"])

    return positions.map_batches(read_samples, batch_size=None)


@lru_cache(1)
def _entries(connection: object) -> "SharedEntries":
    """Give all epochs one copy of the index, since Ray keeps for good what a function refers to."""
    from demoreel.cluster.broadcast import SharedEntries

    return SharedEntries()


def _rows_at_once(samples: Samples | Mix) -> int:
    return max(1, _BLOCK_BYTES // max(1, reader_of(samples).sample_bytes))


def _batches(broadcast: "Broadcast", positions: np.ndarray) -> Iterator[dict[str, np.ndarray]]:
    samples, order = broadcast.receive().value
    numbers, size = positions if order is None else order(positions), _rows_at_once(samples)
    for start in range(0, len(numbers), size):
        batch = samples.take(numbers[start : start + size])
        yield {key: np.array(values, object) if isinstance(values, list) else values for key, values in batch.items()}
