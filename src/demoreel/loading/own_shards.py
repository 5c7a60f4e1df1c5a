"""Cut the samples into parts that stay the same in every epoch, so that a rank or a node reads only its own files."""

import numpy as np

from demoreel.loading.cores import launched
from demoreel.sampling.batches import BatchSource
from demoreel.sampling.mix import Mix
from demoreel.sampling.order import Shuffle
from demoreel.transforms.base import at_least
from demoreel.transforms.draws import Draws


def _ranks_on_each_node() -> int:
    ranks, nodes, in_all = launched("LOCAL_WORLD_SIZE"), launched("GROUP_WORLD_SIZE"), launched("WORLD_SIZE")
    if ranks is None:
        raise ValueError(
            "own_shards='node' needs LOCAL_WORLD_SIZE, which torchrun sets. "
            "Give the number of ranks on each node instead, as in own_shards=8."
        )
    if nodes and in_all and ranks * nodes != in_all:  # each node would cut the samples in its own way
        raise ValueError(
            f"own_shards='node' needs nodes of one size, and this one has {ranks} of the {in_all} ranks on {nodes} "
            "nodes. Use own_shards='rank'."
        )
    return ranks


def checked_owner(owner: str | int | None) -> str | int | None:
    """The `own_shards` of a loader."""
    if owner is None or owner in ("rank", "node"):
        return owner
    if isinstance(owner, str | bool):
        raise ValueError(f"own_shards is 'rank', 'node', or how many ranks share a part; not {owner!r}.")
    return at_least(1, "own_shards", owner)


def count_parts(owner: str | int, world_size: int) -> int:
    if owner == "rank" or world_size == 1:
        return world_size
    ranks = owner if isinstance(owner, int) else _ranks_on_each_node()
    if world_size % ranks:
        raise ValueError(f"own_shards needs nodes of one size, and {world_size} ranks make no nodes of {ranks} each.")
    return world_size // ranks


def part_of(samples: BatchSource, number: int, parts: int) -> tuple[BatchSource, range]:
    """What serves one part, and the numbers of the part's samples there. Parts differ in size by one at most."""
    count = len(samples)
    if parts > 1 and isinstance(samples, Mix):
        return _MixPart(samples, number, parts), range(number, count, parts)
    return samples, range(count * number // parts, count * (number + 1) // parts)


class _MixPart(Mix):
    """Every `parts`-th sample of a mix, which keeps its proportions, drawn from one stretch of each dataset."""

    def __init__(self, mix: Mix, number: int, parts: int) -> None:
        vars(self).update(vars(mix), _orders={})
        self._number, self._parts = number, parts
        if (rarest := int(self._counts[self._counts > 0].min())) < parts:  # or some stretches would never be read
            least = int(np.ceil(parts / self._shares[self._shares > 0].min()))
            raise ValueError(
                f"An epoch has {rarest} samples of the rarest dataset, too few for the {parts} parts of own_shards. "
                f"Give the mix length={least + 1}."
            )

    def _own_numbers(self, number: int, draws: Draws) -> np.ndarray:
        """As in a whole mix, each epoch takes the next part of one fixed shuffle, but of this part's stretch."""
        start, size = self._starts.item(number), len(self._members[number])
        turn = (self._number - start) % self._parts  # of the parts, in dealing out this dataset's samples
        taken = draws.epoch * len(range(turn, self._counts.item(number), self._parts))
        first = 0
        if size >= self._parts:  # a smaller dataset is shared by all
            each, spare = divmod(size, self._parts)
            first, size = each * turn + min(turn, spare), each + (turn < spare)
        if (number, draws.seed) not in self._orders:
            self._orders[number, draws.seed] = Shuffle(size, f"{draws.seed} part {self._number}", epoch=-1 - number)
        positions = ((draws.samples - start) // self._parts + taken % size) % size
        return first + self._orders[number, draws.seed](positions)
