"""Samples from several datasets in set proportions, brought to the same keys, shapes and columns."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from itertools import combinations
from typing import Any, SupportsIndex

import numpy as np

from demoreel.dataset.column import starts_of
from demoreel.dataset.field import Field, format_dimensions
from demoreel.dataset.guesses import is_named_pose
from demoreel.dataset.view import DatasetLike, checked_position, locations_of
from demoreel.sampling.batches import (
    COLUMNS,
    BatchReader,
    MapDataset,
    PendingBatch,
    Supply,
    Traits,
    reader_of,
    seed_and_epoch,
)
from demoreel.sampling.bound_recipe import BoundRecipe
from demoreel.sampling.order import Shuffle, Shuffles
from demoreel.sampling.recipe import Recipe, save_mix_recipes
from demoreel.sampling.samples import ReaderOutput, SampleReader, Samples, add_transforms, samples_of
from demoreel.sampling.stacks import Stack, stacks_of
from demoreel.storage.cache import digest
from demoreel.storage.outputs import output_path, require_apart
from demoreel.transforms.arranging import DATASET_KEY, DatasetIndex, Place, Presence, Rename, Widen, shared_spec
from demoreel.transforms.base import Transform, at_least, transform_to_json
from demoreel.transforms.draws import Draws
from demoreel.transforms.frames import FloatConversion
from demoreel.transforms.functions import Apply
from demoreel.transforms.padding import Mask, OctoActionMask
from demoreel.transforms.pairing import Component, align_columns, components_of, is_of_pose
from demoreel.transforms.schema import Allocate, Batch, Spec

_LARGE_BYTES = 1 << 20
_FEWEST_STACKED = 3  # a batch from fewer datasets is made sooner by their own readers


class Mix(MapDataset["MixReader"]):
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
        shares = shares / shares.sum()
        length = int(sizes[shares > 0].sum()) if length is None else at_least(1, "length", length)
        members = _conform([reader_of(one) for one in samples], by_position)
        counts = _apportion(shares, length)
        if not counts[shares > 0].all():
            least = int(np.ceil(1 / shares[shares > 0].min()))
            raise ValueError(f"An epoch of {length:,} samples has no room for the rarest dataset. Give length={least}.")
        super().__init__(MixReader(members, shares, counts))

    @property
    def recipes(self) -> tuple[Recipe, ...]:
        """Each dataset's recipe, with the columns and the masks that the mix gives it."""
        return tuple(Recipe(member.recipe) for member in self._reader.members)

    def save_recipes(self, path: str | os.PathLike[str]) -> None:
        """Write all the recipes to one file, from which `Recipe.load(path, dataset=n)` reads one.

        Args:
            path: The file to write. It is JSON, or YAML or TOML if its name ends so.

        Raises:
            DataError: If the file cannot be written, or may not replace what is there.
        """
        out = output_path(path)
        require_apart([place for member in self._reader.members for place in locations_of(member.data)], out)
        save_mix_recipes([(member.data.path.name, member.recipe) for member in self._reader.members], out)

    def on(self, datasets: Sequence[DatasetLike], *, augment: bool = False, length: int | None = None) -> "Mix":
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
        members = self._reader.members
        if isinstance(datasets, DatasetLike) or len(datasets) != len(members):
            raise ValueError(f"Give a list with a dataset for each of the {len(members)} in the mix, in order.")
        others = [samples_of(member).on(data, augment=augment) for member, data in zip(members, datasets, strict=True)]
        return Mix(others, self._weights, balance=self._balance, length=length)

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
        return self._reader.locate(Draws(*seed_and_epoch(self), samples))

    def __repr__(self) -> str:
        return f"<Mix: {len(self):,} samples an epoch, {self._reader.counts.tolist()} from its datasets>"


class MixReader(BatchReader):
    """Reads `counts[n]` samples an epoch from `members[n]`, numbered one member after another.

    For `own_shards`, a reader serves only one of several parts: every `parts`-th sample of the mix, which keeps its
    proportions, drawn from one stretch of each dataset.
    """

    def __init__(
        self, members: list[SampleReader], shares: np.ndarray, counts: np.ndarray, part: int = 0, parts: int = 1
    ) -> None:
        self.members, self.counts = members, counts
        self._shares, self._starts = shares, starts_of(counts)
        self._part, self._parts = part, parts
        self._orders: dict[int, Shuffles] = {}  # by seed
        self._keys = tuple(members[0].recipe.schema)
        self._dtypes: dict[str, set[np.dtype]] = {}
        for member in members:
            for name, spec in member.recipe.schema.items():
                self._dtypes.setdefault(name, set()).add(spec.field.dtype)

    def __len__(self) -> int:
        return self._starts.item(-1)

    def __getstate__(self) -> dict[str, Any]:
        # Stacks hold addresses in this process's memory.
        return {name: value for name, value in vars(self).items() if name != "_stacks"} | {"_orders": {}}

    @property
    def sample_bytes(self) -> int:
        return 2 * max(member.sample_bytes for member in self.members)  # the members' batches, and the merged one

    @property
    def traits(self) -> Traits:
        can_join, in_memory, is_remote, *_ = zip(*(member.traits for member in self.members), strict=True)
        return Traits(all(can_join), all(in_memory), any(is_remote), members=len(self.members))

    def start(
        self, samples: np.ndarray, draws: Draws, allocate: Allocate, most_jobs: int, supply: Supply | None = None
    ) -> PendingBatch:
        scratch = partial(_allocate_scratch, allocate)
        datasets = self._dataset_of(samples)
        own = self._member_samples(datasets, draws)
        pending = []
        for reader, places in self._readers_of(datasets):
            if isinstance(reader, Stack):
                part = PendingBatch([], partial(reader.read, datasets[places], own[places]))
            else:
                part = reader.start(own[places], draws.part(places), scratch, most_jobs, supply)
            pending.append((places, part))
        jobs = [job for _, batch in pending for job in batch.jobs]
        return PendingBatch(jobs, partial(self._merge, len(samples), pending, allocate))

    def datasets(self) -> list[tuple[SampleReader, int]]:
        return list(zip(self.members, self.counts.tolist(), strict=True))

    def split(self, samples: np.ndarray, draws: Draws) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        datasets = self._dataset_of(samples)
        own = self._member_samples(datasets, draws)
        for number in np.unique(datasets).tolist() or [0]:
            places = np.flatnonzero(datasets == number)
            yield number, places, own[places]

    def without_floats(self) -> tuple[BatchReader, dict[str, FloatConversion]]:
        first, *others = (member.recipe.pipeline.last_conversions() for member in self.members)
        # A device converts a whole batch in one way, so all members must agree.
        left = {key: one for key, one in first.items() if all(other.get(key) == one for other in others)}
        if not left:
            return self, {}
        members = [member.without_floats(but=member.recipe.schema.keys() - left)[0] for member in self.members]
        return MixReader(members, self._shares, self.counts, self._part, self._parts), left

    def locate(self, draws: Draws) -> tuple[int, str, int]:
        """Find the dataset, the episode's id and the step of a batch's only sample."""
        datasets = self._dataset_of(draws.samples)
        return datasets.item(), *self.members[datasets.item()].locate(self._member_samples(datasets, draws), draws)

    def identity(self) -> dict[str, str]:
        identity = {"proportions": digest(self.counts.tolist())[:16]}
        places = [
            [transform_to_json(step) for step in member.recipe.transforms if isinstance(step, Place)]
            for member in self.members
        ]
        if any(places):
            identity[COLUMNS] = digest(places)[:16]
        for number, member in enumerate(self.members):
            identity |= {f"{what} of dataset {number}": value for what, value in member.identity().items()}
        return identity

    def part(self, number: int, parts: int, count: int) -> tuple[BatchReader, range]:
        if parts == 1:
            return self, range(count)
        if (rarest := int(self.counts[self.counts > 0].min())) < parts:  # or some stretches would never be read
            least = int(np.ceil(parts / self._shares[self._shares > 0].min()))
            raise ValueError(
                f"An epoch has {rarest} samples of the rarest dataset, too few for the {parts} parts of own_shards. "
                f"Give the mix length={least + 1}."
            )
        return MixReader(self.members, self._shares, self.counts, number, parts), range(number, count, parts)

    def _dataset_of(self, samples: np.ndarray) -> np.ndarray:
        return self._starts.searchsorted(samples, side="right") - 1

    @cached_property
    def _stacks(self) -> dict[int, Stack]:
        return stacks_of(self.members, _FEWEST_STACKED)

    def _readers_of(self, datasets: np.ndarray) -> Iterator[tuple[SampleReader | Stack, np.ndarray]]:
        """Yield what reads each part of a batch, with the places of its samples. The first dataset's comes first."""
        numbers = np.flatnonzero(np.bincount(datasets)).tolist() or [0]
        stacks = self._stacks if len(numbers) >= _FEWEST_STACKED else {}
        groups: dict[Stack | int, list[int]] = {}
        for number in numbers:
            groups.setdefault(stacks.get(number, number), []).append(number)
        for stack, group in groups.items():
            if isinstance(stack, Stack) and len(group) >= _FEWEST_STACKED:
                yield stack, np.flatnonzero(stack.holds(datasets))
            else:
                yield from ((self.members[number], np.flatnonzero(datasets == number)) for number in group)

    @cached_property
    def _stretches(self) -> np.ndarray:
        """This part's stretch of each dataset: its first sample, its size, and how many of it an epoch takes."""
        stretches, parts = [], self._parts
        for number, member in enumerate(self.members):
            turn = (self._part - self._starts.item(number)) % parts  # when the dataset's samples are dealt out
            first, size = 0, max(1, len(member))  # an empty one has no weight, and is never read
            if size >= parts:  # a smaller dataset is shared by all parts
                each, spare = divmod(size, parts)
                first, size = each * turn + min(turn, spare), each + (turn < spare)
            stretches.append((first, size, len(range(turn, self.counts.item(number), parts))))
        return np.array(stretches)

    def _member_samples(self, datasets: np.ndarray, draws: Draws) -> np.ndarray:
        """Each epoch takes the next piece of one fixed shuffle of this part's stretch, and goes round at its end."""
        if draws.seed not in self._orders:
            seed = draws.seed if self._parts == 1 else f"{draws.seed} part {self._part}"
            numbered = enumerate(self._stretches[:, 1].tolist())
            self._orders[draws.seed] = Shuffles([Shuffle(size, seed, epoch=-1 - number) for number, size in numbered])
        firsts, sizes, _ = self._stretches[datasets].T
        taken = np.array([draws.epoch * each % size for _, size, each in self._stretches.tolist()])[datasets]
        positions = ((draws.samples - self._starts[datasets]) // self._parts + taken) % sizes
        return firsts + self._orders[draws.seed](datasets, positions)

    def _merge(self, size: int, pending: list[tuple[np.ndarray, PendingBatch]], allocate: Allocate) -> Batch:
        parts = [(places, part.finish()) for places, part in pending]
        batch: Batch = {}
        for name in _in_order(self._keys, frozenset(parts[0][1])):
            if isinstance(first := parts[0][1][name], list):
                texts = {place: text for places, part in parts for place, text in zip(places, part[name], strict=True)}
                batch[name] = [texts[place] for place in range(size)]
                continue
            first = np.asarray(first)
            batch[name] = allocate((size, *first.shape[1:]), np.result_type(first.dtype, *self._dtypes.get(name, ())))
            for places, part in parts:
                batch[name][places] = part[name]
        return batch


@lru_cache(64)
def _in_order(schema: tuple[str, ...], keys: frozenset[str]) -> tuple[str, ...]:
    """Members order their keys differently, and which one comes first depends on how many batches are made as one."""
    return (*(key for key in schema if key in keys), *sorted(keys.difference(schema)))


def _allocate_scratch(allocate: Allocate, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """The members' arrays are never handed out, so only those that are worth reusing come from the loader."""
    return (allocate if math.prod(shape) * dtype.itemsize >= _LARGE_BYTES else np.empty)(shape, dtype)


def _apportion(shares: np.ndarray, total: int) -> np.ndarray:
    """Turn shares into whole counts that add up to `total`. The largest remainders round up."""
    exact = shares * total
    counts = np.floor(exact).astype(np.int64)
    counts[np.argsort(counts - exact, kind="stable")[: total - counts.sum()]] += 1
    return counts


def _conform(members: list[SampleReader], by_position: bool) -> list[SampleReader]:
    """Add to each member the transforms that give them all the same keys, shapes and columns."""
    schemas = [member.recipe.schema for member in members]
    specs = {
        key: {number: schema[key] for number, schema in enumerate(schemas) if key in schema}
        for key in dict.fromkeys(key for schema in schemas for key in schema)
    }
    commons = {key: _common_spec(key, own) for key, own in specs.items()}
    extra: list[list[Transform]] = [[] for _ in schemas]
    if DATASET_KEY in specs:
        _require_conformed(members)
        return members
    moved = {} if by_position else {key: _choose_columns(key, own, members) for key, own in specs.items()}
    for number, member in enumerate(members):
        for mask, key in _masks_of_dimensions(member.recipe.transforms).items():
            if mask in member.recipe.schema and (columns := moved.get(key, {}).get(number)):
                moved[mask][number] = columns[: member.recipe.schema[mask].width]
    for key, common in commons.items():
        if places := moved.get(key):
            width = max(common.width, *(max(columns) + 1 for columns in places.values()))
            has_filler = common.has_filler_mask or any(len(columns) < width for columns in places.values())
            common = replace(shared_spec(common, width), has_filler_mask=has_filler and common.at_padding is None)
        for number, transforms in enumerate(extra):
            own, columns = specs[key].get(number), (places or {}).get(number)
            if columns and columns != list(range(len(columns))):
                transforms.append(Place(key, columns, common.width, common.has_filler_mask))
            elif own and (own.width < common.width or common.has_filler_mask > own.has_filler_mask):
                transforms.append(Widen(key, common.width))
            if len(specs[key]) < len(schemas):
                transforms.append(Presence(key, None if own else common))
    return [add_transforms(member, [*extra[number], DatasetIndex(number)]) for number, member in enumerate(members)]


def _require_conformed(members: Sequence[SampleReader]) -> None:
    """Samples that were made from the recipes of a mix need nothing more, if they come in its order."""
    recipes = [Recipe(member.recipe) for member in members]
    for number, recipe in enumerate(recipes):
        if DatasetIndex(number) not in recipe.transforms or recipe.shapes != recipes[0].shapes:
            raise ValueError(
                f"A mix adds the key {DATASET_KEY!r} itself. Rename yours, or give the recipes of one mix in its order."
            )


def _choose_columns(key: str, specs: dict[int, Spec], members: Sequence[SampleReader]) -> dict[int, list[int]]:
    """Choose for each dataset the columns that its dimensions go to. The result is empty if all stay where they are."""
    first = next(iter(specs.values()))
    if len(specs) < 2 or first.at_padding is not None or first.field.kind not in ("numeric", "depth"):
        return {}
    fields = {number: ReaderOutput(members[number]).meaning(key) for number in specs}
    if first.field.kind == "numeric" and len(first.field.shape) == 1:
        vectors = {number: _components(members[number].recipe, key, fields[number]) for number in specs}
        columns = align_columns([vectors[number][: spec.real_width] for number, spec in specs.items()])
        return {} if all(own == list(range(len(own))) for own in columns) else dict(zip(specs, columns, strict=True))
    for (number, one), (other_number, other) in combinations(fields.items(), 2):
        ours, theirs = (
            components_of(own if not own.shape else Field((), own.dtype, unit=own.unit))[0] for own in (one, other)
        )
        if ours.means_other_than(theirs):
            raise ValueError(
                f"{key!r} is {_describe(one)} in dataset {number} but {_describe(other)} in {other_number}. "
                "Convert one with a transform, or give different things different names."
            )
    return {}


def _components(recipe: BoundRecipe, key: str, field: Field) -> tuple[Component, ...]:
    """Describe the dimensions of a key, with what the fields that it is made from suggest of the unknown ones."""
    names, pipeline = recipe.pipeline.needed_for([key])
    has_function = any(isinstance(recipe.transforms[number], Apply) for number in pipeline.steps)
    if has_function:
        names = {key} & names or names  # a function that is given every key most likely makes each from itself
    windows = [recipe.windows[name] for name in names]
    # A function loses the meaning of what it changes, even if it only brings the values to a common scale.
    lost = [one for bound in windows for one in bound.stored.dimensions or ()] if has_function else []
    was_pose = any(map(is_of_pose, lost)) or all(is_named_pose(bound.window.field) for bound in windows)
    return components_of(field, any(one.motion == "delta" for one in lost), was_pose)


def _describe(field: Field) -> str:
    return " ".join(filter(None, [format_dimensions(field.dimensions or ()), field.unit and f"in {field.unit}"]))


def _masks_of_dimensions(transforms: Sequence[Transform]) -> dict[str, str]:
    """Find the masks that have an entry for each dimension of a key, with that key. They must move as it does."""
    keys: dict[str, str] = {}
    for step in transforms:
        if isinstance(step, OctoActionMask) or (isinstance(step, Mask) and step.last_axis == "dims"):
            keys[step.into] = step.key
        elif isinstance(step, Rename):
            new = {step.key: step.into}
            keys = {new.get(mask, mask): new.get(key, key) for mask, key in keys.items()}
    return keys


def _common_spec(key: str, specs: dict[int, Spec]) -> Spec:
    first_number, first = next(iter(specs.items()))
    for number, spec in specs.items():
        if advice := _advice_on_conflict(first, spec):
            shapes = [f"{one.field.kind} {one.field.dtype} {one.shape}" for one in (first, spec)]
            raise ValueError(f"{key!r} is {shapes[0]} in dataset {first_number} but {shapes[1]} in {number}. {advice}")
    widest = max(specs.values(), key=lambda spec: spec.width)
    masked = any(spec.has_filler_mask or spec.width < widest.width for spec in specs.values())
    return replace(widest, has_filler_mask=masked and widest.at_padding is None)


def _advice_on_conflict(first: Spec, second: Spec) -> str:
    if first.field.kind != second.field.kind:
        return "Give different things different names."
    if first.time != second.time:
        return "Give both windows the same number of slots."
    if first.field.is_picture and (first.shape, first.field.dtype) != (second.shape, second.field.dtype):
        return "Give both windows the same size, and both the same transforms."
    if first.at_padding != second.at_padding:
        return "Make both masks true for the same thing."
    if first.at_padding is not None and first.shape[:-1] == second.shape[:-1]:
        return ""
    vectors = first.field.kind == "numeric" and len(first.field.shape) == len(second.field.shape) == 1
    return "" if vectors or first.shape == second.shape else "Only vectors can be widened to match."
