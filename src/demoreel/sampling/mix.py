"""Samples from several datasets, in set proportions, as one."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any, SupportsIndex

import numpy as np

from demoreel.dataset.column import starts_of
from demoreel.dataset.locations import locations_of
from demoreel.dataset.positions import checked_position
from demoreel.dataset.view import View
from demoreel.sampling.batches import Allocate, BatchSource, PendingBatch, Traits
from demoreel.sampling.conforming import Place, conformers
from demoreel.sampling.order import Shuffle
from demoreel.sampling.recipe import Recipe
from demoreel.sampling.samples import Samples
from demoreel.storage.cache import digest
from demoreel.storage.outputs import output_path, require_apart
from demoreel.transforms.base import at_least
from demoreel.transforms.draws import Draws
from demoreel.transforms.schema import Batch

COLUMNS = "columns"  # an entry of a loader's state, if the mix has moved any dimension


class Mix(BatchSource):
    """Samples from several datasets, in chosen proportions. It is used as `Samples` are.

    Each dataset keeps its own windows, transforms and statistics, and keys of the same name are batched together.
    `dataset_index` says which dataset a sample is from. Over the epochs, no sample of a dataset repeats until all its
    others have been used.

    Columns that a dataset lacks hold zeros, and `<key>_dim_is_pad` is true at them. A key that it lacks holds zeros,
    all padding, and gets `<key>_is_missing`.

    Args:
        samples: The samples of each dataset.
        weights: Each dataset's share of an epoch, on any scale. With none, every sample is equally likely.
        balance: Multiply each weight by its dataset's size.
        length: The number of samples in an epoch. With none, as many as all datasets have together.
        by_position: Leave each dimension of a vector where it is, whatever it means. Otherwise dimensions are lined up
            by name and meaning, and those that are known to differ get columns of their own.

    Raises:
        ValueError: If the weights do not fit, a dataset is empty, or an epoch has no room for the rarest dataset.

    Examples:
        >>> data, windows = dr.open("demos.hdf5"), {"action": dr.Window("action", range(4))}
        >>> mix = dr.Mix([dr.Samples(data[:1], windows), dr.Samples(data[1:3], windows)], weights=[3, 1])
        >>> mix
        <Mix: 60 samples an epoch, [45, 15] from its datasets>
        >>> mix.set_epoch(3)
        >>> mix.take([0, 59])["dataset_index"].tolist()
        [0, 1]
        >>> mix.locate(0)[:2]
        (0, 'demo_0')
        >>> len(mix.on([data[3:], data[3:]]))
        40
        >>> mix.save_recipes("recipes.json")
        >>> dr.Recipe.load("recipes.json", dataset=1) == mix.recipes[1]
        True
    """

    _lies_in_order = False

    def __init__(
        self,
        samples: Sequence[Samples],
        weights: Sequence[float] | None = None,
        *,
        balance: bool = False,
        length: int | None = None,
        by_position: bool = False,
    ) -> None:
        if not isinstance(samples, Sequence) or not samples or not all(isinstance(one, Samples) for one in samples):
            raise TypeError("Mix takes a list of demoreel.Samples.")
        sizes = np.array([len(one) for one in samples])
        shares = np.ones(len(sizes)) if weights is None else np.array(weights, np.float64)
        if shares.shape != sizes.shape or not (np.isfinite(shares) & (shares >= 0)).all() or not shares.any():
            raise ValueError(f"Give {len(sizes)} weights, none negative and not all zero, not {weights!r}.")
        if not sizes[shares > 0].all():
            raise ValueError(f"{samples[(sizes == 0).argmax()]!r} is empty. Leave it out of the mix.")
        self._weights, self._balance = None if weights is None else shares.tolist(), balance
        shares = shares * sizes if balance or weights is None else shares
        self._shares = shares / shares.sum()
        self._length = int(sizes[shares > 0].sum()) if length is None else at_least(1, "length", length)
        extra = conformers([one._reaching() for one in samples], by_position)
        self._members = [one._extended(transforms) for one, transforms in zip(samples, extra, strict=True)]
        self._orders: dict[tuple[int, int], Shuffle] = {}
        self._counts = _shared_out(self._shares, self._length)
        if not self._counts[shares > 0].all():
            least = int(np.ceil(1 / self._shares[shares > 0].min()))
            raise ValueError(
                f"An epoch of {self._length:,} samples has no room for the rarest dataset. Give length={least}."
            )
        self._starts = starts_of(self._counts)

    @property
    def recipes(self) -> tuple[Recipe, ...]:
        """Each dataset's recipe, with the columns and the masks that the mix gives it."""
        return tuple(member.recipe for member in self._members)

    def save_recipes(self, path: str | os.PathLike[str]) -> None:
        """Write all the recipes to one file, from which `Recipe.load(path, dataset=n)` reads one.

        Args:
            path: The file to write. It is JSON, or YAML or TOML if its name ends so.

        Raises:
            DataError: If the file cannot be written, or may not replace what is there.
        """
        from demoreel.sampling.recipe_files import save_mix

        out = output_path(path)
        require_apart([place for member in self._members for place in locations_of(member._data)], out)
        save_mix([(member._data.path.name, member.recipe) for member in self._members], out)

    def on(self, datasets: Sequence[View], *, augment: bool = False, length: int | None = None) -> "Mix":
        """Make the same mix of other data, such as validation data.

        Args:
            datasets: One dataset for each of the mix's own, in order.
            augment: Whether frames are changed at random, as in training.
            length: The number of samples in an epoch. With none, as many as the new datasets have together.

        Returns:
            A mix with the same weights, columns and fitted statistics.

        Raises:
            ValueError: If the number of datasets differs, or one does not fit its recipe.
        """
        if isinstance(datasets, View) or len(datasets) != len(self._members):
            raise ValueError(f"Give a list with a dataset for each of the {len(self._members)} in the mix, in order.")
        members = [member.on(data, augment=augment) for member, data in zip(self._members, datasets, strict=True)]
        return Mix(members, self._weights, balance=self._balance, length=length)

    def __len__(self) -> int:
        return self._length

    def locate(self, index: SupportsIndex) -> tuple[int, str, int]:
        """Find where a sample of the current epoch comes from.

        Args:
            index: The sample's number.

        Returns:
            The position of its dataset in the mix, the id of its episode, and its step.

        Raises:
            IndexError: If there is no such sample.
        """
        samples = np.array([checked_position(index, len(self), "sample")])
        number, draws = int(self._dataset_of(samples)[0]), self._draws(samples)
        return number, *self._members[number]._place(self._own_numbers(number, draws), draws)

    def __repr__(self) -> str:
        return f"<Mix: {len(self):,} samples an epoch, {self._counts.tolist()} from its datasets>"

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_orders": {}}

    def _start(self, samples: np.ndarray, draws: Draws, allocate: Allocate, parts: int) -> PendingBatch:
        datasets, started = self._dataset_of(samples), []
        for number in np.unique(datasets).tolist() or [0]:
            places = np.flatnonzero(datasets == number)
            own = draws.part(places)
            started.append((places, self._members[number]._start(self._own_numbers(number, own), own, allocate, parts)))
        jobs = [job for _, part in started for job in part.jobs]
        return PendingBatch(jobs, partial(self._merged, len(samples), started, allocate))

    def _merged(self, size: int, started: list[tuple[np.ndarray, PendingBatch]], allocate: Allocate) -> Batch:
        parts = [(places, part.finish()) for places, part in started]
        batch: Batch = {}
        for name, first in parts[0][1].items():
            if isinstance(first, list):
                texts = {place: text for places, part in parts for place, text in zip(places, part[name], strict=True)}
                batch[name] = [texts[place] for place in range(size)]
                continue
            first = np.asarray(first)
            known = [recipe._schema[name].field.dtype for recipe in self.recipes if name in recipe._schema]
            batch[name] = allocate((size, *first.shape[1:]), np.result_type(first.dtype, *known))
            for places, part in parts:
                batch[name][places] = part[name]
        return batch

    def _dataset_of(self, samples: np.ndarray) -> np.ndarray:
        return self._starts.searchsorted(samples, side="right") - 1

    def _own_numbers(self, number: int, draws: Draws) -> np.ndarray:
        """Each epoch takes the next part of one fixed shuffle of the dataset, going round at its end."""
        size = len(self._members[number])
        if (number, draws.seed) not in self._orders:
            self._orders[number, draws.seed] = Shuffle(size, draws.seed, epoch=-1 - number)
        taken = draws.epoch * int(self._counts[number]) % size
        return self._orders[number, draws.seed]((draws.samples - self._starts[number] + taken) % size)

    def _identity(self) -> dict[str, str]:
        identity = {"proportions": digest(self._counts.tolist())[:16]}
        places = [[step._to_json() for step in one.transforms if isinstance(step, Place)] for one in self.recipes]
        if any(places):
            identity[COLUMNS] = digest(places)[:16]
        for number, member in enumerate(self._members):
            identity |= {f"{what} of dataset {number}": value for what, value in member._identity().items()}
        return identity

    @property
    def _traits(self) -> Traits:
        can_join, in_memory, is_remote = zip(*(member._traits for member in self._members), strict=True)
        return Traits(all(can_join), all(in_memory), any(is_remote))

    @property
    def _sample_bytes(self) -> int:
        return 2 * max(member._sample_bytes for member in self._members)  # the parts, and the merged batch


def _shared_out(shares: np.ndarray, total: int) -> np.ndarray:
    """Whole counts that add up to `total`. The largest remainders round up."""
    exact = shares * total
    counts = np.floor(exact).astype(np.int64)
    counts[np.argsort(counts - exact, kind="stable")[: total - counts.sum()]] += 1
    return counts
