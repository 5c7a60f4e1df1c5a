"""Batches of samples, epoch after epoch: shuffled, shared among ranks, prefetched and resumable."""

import operator
import warnings
from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from typing import Any

from demoreel.loading.devices import Device
from demoreel.loading.pool import Pool, PoolPlan, checked_size, frames_decoded_for_each
from demoreel.loading.prefetch import Prefetcher
from demoreel.loading.ranks import checked_owner, count_parts, distributed_rank
from demoreel.sampling.batches import COLUMNS, BatchReader, MapDataset, reader_of
from demoreel.sampling.order import ORDER_VERSION, PARTS_VERSION, POOL_VERSION, RankShare, order_of
from demoreel.storage.decoding import Count, decode
from demoreel.storage.documents import version_fault
from demoreel.transforms.base import at_least
from demoreel.transforms.draws import Draws
from demoreel.transforms.schema import Batch


@dataclass
class _Cursor:
    """The next batch to hand out, as a position in an epoch's global order."""

    epoch: int
    position: int = 0
    in_use: bool = False  # a loop has begun here, so the next loop is the next epoch
    parts: int | None = None  # in mid-epoch with `own_shards`: the position holds only for so many
    # In mid-epoch with a pool: its plan, and each number of ranks that has served it, with its first position.
    plan: PoolPlan | None = None
    turns: list[tuple[int, int]] = field(default_factory=list)


class Loader:
    """Serve samples in batches, which threads read and decode ahead of the training loop.

    Each loop over a loader is one epoch, whose order depends on `seed` and the epoch's number alone. A batch is a dict
    of arrays [B, ...], with lists for text. Ranks get equal, disjoint shares of an epoch, and the fewer than
    `world_size` samples that are left over sit it out.

    Args:
        samples: A `Samples`, a `Mix` or a dataset of `demoreel.compat`.
        batch_size: The number of samples in a batch on this rank, B.
        shuffle: Whether each epoch has a random order.
        seed: Decides the order, the goals and the augmentations. Give every rank the same one.
        drop_last: Leave out an epoch's last batch if it is short.
        rank: This process's number. With none, it comes from torch.distributed as a loop starts, or else is 0.
        world_size: The number of processes. With none, it comes from there too, or else is 1.
        threads: How many threads read and decode. With none, the cores are divided among this machine's ranks. With 0,
            the caller's thread does it all.
        device: A torch device, on which arrays then arrive as tensors: uint16 as int32, and uint32 and uint64 as int64.
            A GPU is sent each batch ahead, and does the work of `ToFloat`. With none, they are NumPy arrays.
        pool: A size such as "2GB", or a number of samples. Runs of consecutive samples are then decoded front to back
            into a pool of that size, from which batches are drawn at random. Video loads many times faster.
        shuffle_block: Shuffle runs of so many consecutive samples. Without a pool they are served whole, so a slow disk
            seeks less and batches are less mixed. A pool chooses the length of its runs unless this is given.
        own_shards: With "rank" or "node", each of those keeps to one stretch of the samples in every epoch and shuffles
            only that, so its cache stays warm. A number says how many consecutive ranks make a node.

    Raises:
        ValueError: If an option is out of range, or a loop starts that would give no batch.

    Examples:
        >>> samples = dr.Samples(dr.open("demos.hdf5"), {"action": dr.Window("action", range(8))})
        >>> loader = dr.Loader(samples, batch_size=32)
        >>> loader.set_epoch(5)
        >>> next(iter(loader))["action"].shape
        (32, 8, 7)
        >>> resumed = dr.Loader(samples, batch_size=32)
        >>> resumed.load_state_dict(loader.state_dict())
        >>> [len(batch["action"]) for batch in resumed]
        [32, 16]
    """

    def __init__(
        self,
        samples: MapDataset[BatchReader],
        batch_size: int = 64,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        threads: int | None = None,
        device: Any = None,
        pool: int | str | None = None,
        shuffle_block: int = 1,
        own_shards: str | int | None = None,
    ) -> None:
        if not isinstance(samples, MapDataset):
            raise TypeError(f"Loader takes demoreel.Samples(data, windows) or a Mix, not {type(samples).__name__}.")
        self._samples, self._reader = samples, reader_of(samples)
        self._batch_size = at_least(1, "batch_size", batch_size)
        self._shuffle = bool(shuffle)
        self._block = at_least(1, "shuffle_block", shuffle_block)
        if pool is not None and not self._shuffle:
            raise ValueError("pool needs shuffle=True. Samples in order need no pool, so leave it out.")
        if self._block > 1 and pool is None and not (self._shuffle and self._reader.traits.is_contiguous):
            raise ValueError("shuffle_block needs shuffle=True, and does not work on a Mix without a pool.")
        self._device = None if device is None else Device(device)
        if self._device is not None:
            self._reader = self._device.take_over(self._reader)
        self._pool = None if pool is None else Pool(self._reader, checked_size(pool), self._block)
        self._may_advise = self._shuffle and pool is None and self._block == 1 and not self._reader.traits.in_memory
        self._owner = checked_owner(own_shards)
        self._seed = operator.index(seed)
        self._drop_last = bool(drop_last)
        self._rank = None if rank is None else at_least(0, "rank", rank)
        self._world_size = None if world_size is None else at_least(1, "world_size", world_size)
        threads = None if threads is None else at_least(0, "threads", threads)
        self._cursor = _Cursor(0)
        self._prefetcher = Prefetcher(self._batch_size, threads, self._device)
        if rank is not None and world_size is not None:
            self._reader.part(0, self._share().parts, len(samples))  # so that a mistake is told now

    def __len__(self) -> int:
        """Count this rank's batches in a whole epoch."""
        return len(self._share())

    def __iter__(self) -> Generator[Batch, None, None]:
        cursor = _Cursor(self._cursor.epoch + 1) if self._cursor.in_use else self._cursor
        share = self._share(cursor)
        if not len(self):  # or `while True: yield from loader` would spin for ever
            raise ValueError(
                f"{len(self._samples):,} samples give no batch with batch_size={self._batch_size}, "
                f"drop_last={self._drop_last} and world_size={share.world_size * share.parts}."
            )
        self._cursor, cursor.in_use = cursor, True
        made = self._batches(share, cursor)
        with closing(made if self._device is None else self._device.feed(made)) as batches:
            for handed in range(1, len(share) + 1):
                ready = [next(batches)]
                cursor.position = share.position_after(handed)
                if self._owner is not None:
                    cursor.parts = share.parts
                    if handed == len(share):  # the end of an epoch is the same place for any number of parts
                        cursor.position, cursor.parts, cursor.plan = len(self._samples), None, None
                yield ready.pop()  # no reference stays here, so its memory is reused once the caller drops it
        if self._cursor is cursor:
            self._cursor = _Cursor(cursor.epoch + 1)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next loop's epoch. A position just loaded for that same epoch is kept.

        Args:
            epoch: Its number, from 0. Without this call, each loop is the epoch after the last.
        """
        if self._cursor.in_use or self._cursor.epoch != epoch:
            self._cursor = _Cursor(at_least(0, "epoch", epoch))

    @property
    def sampler(self) -> "Loader":
        """The loader itself, for trainers that call `loader.sampler.set_epoch`, as Lightning does."""
        return self

    def state_dict(self) -> dict[str, Any]:
        """Note the loader's position, for a checkpoint.

        Returns:
            A small dict, fit for JSON, that resumes at the next batch not yet handed out. It is the same on every rank.
        """
        cursor = self._cursor
        plan = asdict(cursor.plan) if cursor.plan and 0 < cursor.position < len(self._samples) else None
        pooled = {"plan": plan, "turns": [list(turn) for turn in cursor.turns] if plan else []}
        return {
            **self._settings(),
            "data": dict(self._identity),
            "epoch": self._cursor.epoch,
            "position": self._cursor.position,
            **({} if self._owner is None else {"parts": self._cursor.parts}),
            **({} if self._pool is None else pooled),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next loop finish the saved epoch. The batch size and the number of ranks may have changed.

        With `own_shards`, a state saved in mid-epoch needs as many parts (ranks, or nodes) as there were.

        Args:
            state: What `state_dict` returned.

        Raises:
            ValueError: If the state was saved for other samples, another seed or another way of shuffling.
        """
        if not isinstance(state, Mapping) or "version" not in state:
            raise ValueError("This is not a loader's state. Pass what Loader.state_dict() returned.")
        if fault := version_fault(state["version"], POOL_VERSION):
            raise ValueError(f"This loader state {fault}")
        if state["version"] != _version("parts" in state, "pool" in state):
            raise ValueError(
                f"This loader state was altered: version {PARTS_VERSION} has 'parts', and {POOL_VERSION} has 'pool'."
            )
        for key, keyword, given in (("parts", "own_shards", self._owner), ("pool", "a pool", self._pool)):
            if (key in state) != (given is not None):
                how = "with" if given is None else "without"
                raise ValueError(f"This state was saved {how} {keyword}, which changes the order. Resume {how} it.")
        saved = state.get("data")
        if not isinstance(saved, Mapping) or not _comparable(saved, self._identity):
            raise ValueError("This loader state was saved for other data. Resume with the same samples.")
        if saved.get(COLUMNS) != self._identity.get(COLUMNS):
            how = "with the same datasets, descriptions and transforms" if COLUMNS in saved else "with by_position=True"
            raise ValueError(
                f"This loader state was saved for a mix whose dimensions were in other columns. Make the Mix {how}, "
                "or from its saved recipes."
            )
        for what, own in self._identity.items():
            if saved.get(what, own) != own:  # a window may have been added since
                raise ValueError(f"This loader state was saved for other data: the {what} differ.")
        for key, own in self._settings().items():
            if state.get(key) != own:
                raise ValueError(
                    f"This state was saved with {key}={state.get(key)!r}, but this loader has {key}={own!r}. "
                    "Resume with the same samples, shuffle and seed."
                )
        epoch, position = (at_least(0, f"The state's {key}", state.get(key)) for key in ("epoch", "position"))
        if position > len(self._samples):
            raise ValueError(f"The state's position, {position:,}, is past the {len(self._samples):,} samples.")
        cursor = _Cursor(epoch, position)
        if self._owner is not None and 0 < position < len(self._samples):
            cursor.parts = at_least(1, "The state's parts", state["parts"])
            if self._world_size is not None or distributed_rank():  # if not, the loop's start tells
                self._share(cursor)
        if self._pool is not None and 0 < position < len(self._samples):
            try:
                cursor.plan = decode(PoolPlan, state.get("plan"), "its plan")
                cursor.turns = decode(list[tuple[Count, Count]], state.get("turns"), "its turns")
                _require_turns(cursor.turns, position // (cursor.parts or 1))
            except ValueError as error:
                raise ValueError(f"This loader state was altered: {error}") from None
            self._pool.require_usable(cursor.plan)
        self._cursor = cursor

    def _settings(self) -> dict[str, Any]:
        order = {"shuffle": self._shuffle, "shuffle_block": self._block, "seed": self._seed}
        version = _version(self._owner is not None, self._pool is not None)
        pool = {} if self._pool is None else {"pool": self._pool.size}
        return {"version": version, "samples": len(self._samples), **order, **pool}

    @cached_property
    def _identity(self) -> dict[str, str]:
        return self._reader.identity()

    def _share(self, cursor: _Cursor | None = None) -> RankShare:
        rank, world_size = self._ranks()
        parts = 1 if self._owner is None else count_parts(self._owner, world_size)
        if cursor is not None and cursor.parts not in (None, parts):
            raise ValueError(
                f"This state was saved in mid-epoch with own_shards in {cursor.parts} parts, and there are now "
                f"{parts}. Resume with {cursor.parts}, or skip the state and start the next epoch: "
                f"set_epoch({cursor.epoch + 1})."
            )
        ranks, count = world_size // parts, len(self._samples) // parts  # of each part
        start = cursor.position // parts if cursor else 0
        part, rank = divmod(rank, ranks)
        return RankShare(count, start, rank, ranks, self._batch_size, self._drop_last, self._block > 1, part, parts)

    def _ranks(self) -> tuple[int, int]:
        running = distributed_rank()
        if running is None and self._rank is None and (self._world_size or 1) > 1:
            raise ValueError(f"world_size={self._world_size} needs a rank, as torch.distributed is not running.")
        rank, world_size = running or (0, 1)
        rank = rank if self._rank is None else self._rank
        world_size = world_size if self._world_size is None else self._world_size
        if self._rank is None and world_size == 1:  # every rank was asked to load everything
            rank = 0
        if rank >= world_size:
            raise ValueError(f"rank={rank} needs a world_size above {rank}, not {world_size}.")
        return rank, world_size

    def _batches(self, share: RankShare, cursor: _Cursor) -> Generator[Batch, None, None]:
        reader, numbers = self._reader.part(share.part, share.parts, len(self._samples))
        # Parts of one size would otherwise be shuffled alike.
        seed = self._seed if share.parts == 1 else f"{self._seed} part {share.part}"
        draws = partial(Draws, self._seed, cursor.epoch)
        prefetch = partial(self._prefetcher.batches, draws=draws)
        if self._pool is not None and len(share):
            cursor.plan = cursor.plan or self._pool.plan
            if not cursor.turns or cursor.turns[-1][0] != share.world_size:
                cursor.turns = [*cursor.turns, (share.world_size, share.start)]
            threads = self._prefetcher.threads
            return self._pool.batches(reader, numbers, share, cursor.turns, cursor.plan, draws, seed, threads, prefetch)
        order = order_of(numbers, seed if self._shuffle else None, cursor.epoch, self._block)
        if self._may_advise and len(share):
            self._may_advise = False
            _advise_of_pool(reader, draws(next(share.batches(order))))
        return prefetch(reader, share.batches(order))


def _version(has_parts: bool, has_pool: bool) -> int:
    """A state takes the oldest version that can hold it, so that older releases resume what they can."""
    return POOL_VERSION if has_pool else PARTS_VERSION if has_parts else ORDER_VERSION


def _require_turns(turns: list[tuple[int, int]], position: int) -> None:
    spans = zip(turns, [*(began for _, began in turns[1:]), position], strict=False)
    if (
        not turns
        or turns[0][1]
        or any(not ranks or end < began or (end - began) % ranks for (ranks, began), end in spans)
    ):
        raise ValueError("its turns do not lead to its position.")


def _advise_of_pool(reader: BatchReader, first_batch: Draws) -> None:
    """Warn if the first batch's datasets decode many frames for each one that they serve."""
    datasets = reader.datasets()
    parts = reader.split(first_batch.samples, first_batch) if datasets else ()
    if most := max((frames_decoded_for_each(datasets[number][0], own.item(0)) for number, _, own in parts), default=0):
        warnings.warn(
            f"This loader decodes about {most:.0f} frames for each one that it serves, since they are stored in long "
            'runs from one key frame or chunk. With Loader(..., pool="2GB") it decodes each about once.',
            stacklevel=4,
        )


def _comparable(saved: Mapping[str, str], own: Mapping[str, str]) -> bool:
    """Tell whether two identities share an entry. If both have digests of values, it must be one of those."""
    values = [{what for what in identity if what.startswith("values of ")} for identity in (saved, own)]
    return bool(values[0] & values[1] if all(values) else saved.keys() & own.keys())
