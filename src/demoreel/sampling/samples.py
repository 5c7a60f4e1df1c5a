"""A dataset seen as training samples: one per anchor step, each a set of windows around that step.

`Samples` is the public face of a `SampleReader`. Each transform is fitted to what the reader gives before it.
"""

import re
import warnings
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, SupportsIndex

import numpy as np

from demoreel.dataset.derived_columns import reorder_like
from demoreel.dataset.field import STEP, Field, order_by_name
from demoreel.dataset.guesses import TRAINING, VALIDATION, with_evidence
from demoreel.dataset.view import DatasetLike, View, checked_position, view_of
from demoreel.errors import DamageError, DataWarning, listing
from demoreel.formats.registry import has_trait
from demoreel.sampling.action_rewrites import with_rewrites
from demoreel.sampling.anchors import Anchors, Goal, goal_steps, index_anchors, require_usable_goal
from demoreel.sampling.batches import BatchReader, MapDataset, PendingBatch, Supply, Traits, seed_and_epoch
from demoreel.sampling.bound_recipe import BoundRecipe, bind_recipe
from demoreel.sampling.clocks import StepRate, Timing, timing_of
from demoreel.sampling.gather import BatchAnchors, Gatherer, column_of, without_absent_values
from demoreel.sampling.plan import AnchorIndex
from demoreel.sampling.recipe import Recipe, bound_of
from demoreel.sampling.window import (
    Window,
    is_timed,
    require_no_blended_rotations,
    require_no_skipped_deltas,
    require_recorded,
)
from demoreel.storage.cache import digest
from demoreel.storage.files import natural_key
from demoreel.storage.locations import is_remote
from demoreel.transforms.base import Transform, fit, transform_to_json
from demoreel.transforms.draws import Draws
from demoreel.transforms.frames import FloatConversion, ToFloat, without_keys
from demoreel.transforms.functions import Apply
from demoreel.transforms.pipeline import error_context, label_of
from demoreel.transforms.schema import PAD_SUFFIX, Allocate, Batch, Schema, numbers_of, owner_of
from demoreel.transforms.statistics import (
    V1_KEY,
    Stats,
    arrays_of,
    measure,
    stats_from_json,
    stats_shape,
    stats_to_json,
    with_names,
)

_ROWS_IN_IDENTITY = 16
_BLOCK_BYTES = 8 << 20
_EXAMPLES_AT = (1, 2)  # in thirds of the samples, since a robot stands still at the start
_JOINTS_OF_A_BAG = re.compile(r".*/((position|effort|acceleration|displacement)s?|velocity|velocities)")


class Samples(MapDataset["SampleReader"]):
    """The training samples of a dataset, one for each step, in the order of episodes and then of steps.

    `samples[i]` is a dict of NumPy arrays and text. Pass the samples to `Loader`, or to torch's DataLoader.

    Args:
        data: The dataset, or a view of one.
        windows: The windows by the names that they get in a sample. Or a `Recipe`, whose transforms are then used
            as they were fitted, as validation data needs.
        transforms: Applied in order, each fitted on what reaches it. A plain function is taken as `Apply(function)`.
        anchors: Which steps are samples. With none, all.
        goal: How each sample's goal step is chosen. With none, it is the episode's last.
        augment: With False, random changes to frames give what they give at deployment.

    Raises:
        DataError: If a window names a field that does not exist.
        ValueError: If a window or a transform does not fit the data.

    Examples:
        >>> windows = {"image": dr.Window("image", [-1, 0]), "action": dr.Window("action", range(8))}
        >>> samples = dr.Samples(dr.open("demos.hdf5"), windows, [dr.Normalize("action")])
        >>> len(samples), samples[0]["image"].shape, samples.locate(25)
        (80, (2, 48, 64, 3), ('demo_1', 5))
        >>> samples.set_epoch(3)
        >>> samples.take([0, 25])["action"].shape
        (2, 8, 7)
    """

    def __init__(
        self,
        data: DatasetLike,
        windows: Mapping[str, Window] | Recipe,
        transforms: Iterable[Transform | Callable[[Batch], Batch]] = (),
        *,
        anchors: Anchors | None = None,
        goal: Goal | None = None,
        augment: bool = True,
    ) -> None:
        if not isinstance(data, DatasetLike):
            raise TypeError(f"Samples takes what demoreel.open returns, not {type(data).__name__}.")
        if not isinstance(anchors, Anchors | None) or not isinstance(goal, Goal | None):
            raise TypeError("anchors takes demoreel.Anchors(...), and goal takes demoreel.Goal(...).")
        declared = as_transforms(transforms)
        data = with_rewrites(view_of(data), [window.field for window in _windows_of(windows).values()])
        anchors, goal, timing = anchors or Anchors(), goal or Goal(), cache(partial(timing_of, data))
        require_usable_goal(goal, data.source)
        recipe = _bind_to_data(windows, data, timing)
        with error_context("The anchors"):
            wanted = index_anchors(anchors, data, timing)
            index, causes = without_absent_values(wanted, data.source, recipe.windows.values(), timing)
        if len(data) and not len(index):
            message = f"No step of {data.path} passes {anchors} and has its action and state."
            warnings.warn(message, DataWarning, stacklevel=2)
        elif causes.keys() - set(anchors.present):
            warnings.warn(_left_out(data, len(wanted), len(index), causes), DataWarning, stacklevel=2)
        _warn_of_mixed_splits(data)
        reader = SampleReader(data, recipe, anchors, goal, bool(augment), timing, index)
        super().__init__(add_transforms(reader, declared))

    @property
    def recipe(self) -> Recipe:
        """The windows and the fitted transforms, to save for deployment or to use on other data."""
        return Recipe(self._reader.recipe)

    def on(self, data: DatasetLike, *, augment: bool = False) -> "Samples":
        """Make the same samples of other data, such as validation data.

        Args:
            data: A dataset with the same fields.
            augment: Whether frames are changed at random, as in training.

        Returns:
            Samples with the same windows, anchors, goal and fitted statistics.

        Raises:
            ValueError: If a field differs in shape or meaning, or the rate differs.

        Examples:
            >>> train, val = dr.open("demos.hdf5").train_val_split(0.25)
            >>> samples = dr.Samples(train, {"action": dr.Window("action")}, [dr.Normalize("action")])
            >>> len(samples), len(samples.on(val))
            (60, 20)
        """
        other = Samples(data, self.recipe, anchors=self._reader.anchors, goal=self._reader.goal, augment=augment)
        _require_held_out(view_of(data), self._reader.data)
        return other

    def locate(self, index: SupportsIndex) -> tuple[str, int]:
        """Find where a sample comes from.

        Args:
            index: The sample's number.

        Returns:
            The id of its episode, and its step in that episode.

        Raises:
            IndexError: If there is no such sample.
        """
        samples = np.array([checked_position(index, len(self), "sample")])
        return self._reader.locate(samples, Draws(*seed_and_epoch(self), samples))

    def __repr__(self) -> str:
        return f"<Samples: {len(self):,} of {list(self._reader.recipe.schema)} from {str(self._reader.data.path)!r}>"


def _bind_to_data(windows: Mapping[str, Window] | Recipe, data: View, timing: Callable[[], Timing]) -> BoundRecipe:
    """Check new windows, or a recipe that was fitted elsewhere, against this dataset's fields and rate."""
    declared, trained = _windows_of(windows), bound_of(windows) if isinstance(windows, Recipe) else None
    columns = {window.field: column_of(data.source, window.field) for window in declared.values()}
    if trained:  # a model goes on getting its joints in the order that it was trained on
        columns = {key: reorder_like(column, trained.fields[key]) for key, column in columns.items()}
    fields = {key: column.field for key, column in columns.items()}
    rate = StepRate(data.fps)
    for name, window in declared.items():
        with error_context(f"The window {name!r}"):
            if is_timed(window):
                rate = StepRate.of(timing(), data.fps)
                require_recorded(window, timing())
            # A model goes on getting what it was trained on, but deltas at another rate are not that.
            if not trained or (is_timed(window) and rate.differs_from(trained.rate)):
                require_no_skipped_deltas(window, data, timing)
                require_no_blended_rotations(window, fields[window.field])
    return trained.rebind(fields, rate, data.path) if trained else bind_recipe(declared, fields, rate)


def _windows_of(windows: Mapping[str, Window] | Recipe) -> Mapping[str, Window]:
    given = windows.windows if isinstance(windows, Recipe) else windows
    if not isinstance(given, Mapping) or not all(isinstance(window, Window) for window in given.values()):
        raise TypeError("Give windows by name, such as {'action': Window('action', offsets=range(8))}.")
    if not given:
        raise ValueError("Give at least one window, such as {'action': Window('action')}.")
    return given


def as_transforms(transforms: Iterable[Transform | Callable[[Batch], Batch]]) -> list[Transform]:
    """Check a user's list of transforms, and wrap its plain functions in `Apply`."""
    if isinstance(transforms, Transform) or callable(transforms):
        raise TypeError("transforms is a list, such as [Normalize('action')].")
    declared = []
    for transform in transforms:
        if isinstance(transform, type) or not (isinstance(transform, Transform) or callable(transform)):
            raise TypeError(f"{transform!r} is neither a transform, such as Normalize('action'), nor a function.")
        declared.append(transform if isinstance(transform, Transform) else Apply(transform))
    return declared


def _left_out(data: View, wanted: int, kept: int, causes: Mapping[str, tuple[int, int]]) -> str:
    """Word the warning for steps that are no samples because of absent values."""
    places = [
        f"{key!r} (first at step {step} of episode {data.source.ids[at]!r})" for key, (at, step) in causes.items()
    ]
    present = next(iter(causes)) if len(causes) == 1 else list(causes)
    return (
        f"{wanted - kept:,} of {wanted:,} steps of {data.path} are no samples, because their windows reach "
        f"steps that have no value of {listing(places)}. Nothing was recorded there, as before the first message of a "
        "command that is sent only on events. To keep those steps, give that field's window offsets and fill='zero', "
        f"and mask the loss with its _is_pad key. To leave them out, say so with anchors=Anchors(present={present!r})."
    )


@dataclass(frozen=True, eq=False)
class SampleReader(BatchReader):
    """Reads a recipe's windows around the anchor steps of one dataset, and transforms them.

    Each anchor is one sample, unless `anchors.one_per_episode` makes each episode a sample that draws its anchor.
    """

    data: View
    recipe: BoundRecipe
    anchors: Anchors
    goal: Goal
    augment: bool
    timing: Callable[[], Timing]  # reads the timestamps when it is first called
    index: AnchorIndex

    def __len__(self) -> int:
        return len(self.index) if self._episode_ends is None else len(self._episode_ends) - 1

    @property
    def sample_bytes(self) -> int:
        return self.gatherer.sample_bytes

    @property
    def traits(self) -> Traits:
        can_join = not any(isinstance(step, Apply) for step in self.recipe.transforms)
        return Traits(can_join, self.gatherer.in_memory, any(map(is_remote, self.data.paths)), is_contiguous=True)

    def prepare(self) -> "SampleReader":
        """Index and load what the windows read, so that neither a wait nor a mistake is left for the first batch."""
        _ = self.gatherer
        return self

    def start(
        self, samples: np.ndarray, draws: Draws, allocate: Allocate, most_jobs: int, supply: Supply | None = None
    ) -> PendingBatch:
        return self.gatherer.start(self.anchors_of(samples, draws), allocate, most_jobs, supply)

    def datasets(self) -> list[tuple["SampleReader", int]]:
        return [(self, len(self))]

    def anchors_of(self, samples: np.ndarray, draws: Draws) -> BatchAnchors:
        """Find the episode, the step and the goal of these samples."""
        return self.find_anchors(self._anchor_numbers(samples, draws), draws)

    def without_floats(self, but: Container[str] = ()) -> tuple["SampleReader", dict[str, FloatConversion]]:
        recipe = self.recipe
        left = {key: one for key, one in recipe.pipeline.last_conversions().items() if key not in but}
        if not left:
            return self, {}
        transforms, keys = list(recipe.transforms), set(left)
        for number, step in reversed(recipe.pipeline.steps.items()):
            if isinstance(transform := transforms[number], ToFloat):
                transforms[number] = without_keys(transform, keys)
                keys -= {*step.reads}  # an earlier one had other frames under that name
        recipe = bind_recipe(recipe.declared_windows, recipe.fields, recipe.rate, transforms)
        return replace(self, recipe=recipe).prepare(), left

    def find_anchors(self, numbers: np.ndarray, draws: Draws) -> BatchAnchors:
        """Find the episode, the step and the goal of the anchors with these numbers."""
        episodes, steps = self.index.locate(numbers)
        goals = goal_steps(self.goal, self.data.source, episodes, steps, draws) if self.recipe.uses_goal else None
        return BatchAnchors(episodes, steps, goals, draws, self.augment)

    def locate(self, samples: np.ndarray, draws: Draws) -> tuple[str, int]:
        """Find the episode's id and the step of a batch's only sample."""
        episodes, steps = self.index.locate(self._anchor_numbers(samples, draws))
        return self.data.source.ids[episodes[0]], steps.item()

    def anchors_digest(self) -> str:
        """Digest which steps are samples. Episodes count by their ids, since packing changes their numbers."""
        ids, index = self.data.source.ids, self.index
        places = [ids[episode] for episode in index.episodes.tolist()]
        return digest((places, index.ends.tolist(), index.shifts.tolist()))[:16]

    def identity(self) -> dict[str, str]:
        identity = {"episodes": self.data.fingerprint, "anchors": self.anchors_digest()}
        if self.recipe.uses_goal:
            goal = self.goal
            identity["goals"] = digest((goal.kind, goal.min_distance, goal.max_distance, goal.field))[:16]
        anchors = np.linspace(0, len(self.index) - 1, min(_ROWS_IN_IDENTITY, len(self.index)), dtype=np.int64)
        episodes, steps = self.index.locate(anchors)
        for key, field in self.recipe.fields.items():
            if field.kind == "numeric" and key != STEP:
                column = reorder_like(column_of(self.data.source, key), field)
                values = np.empty((len(steps), *field.shape), field.dtype)
                with suppress(DamageError):  # in a gap: the other fields must tell
                    column.read(column.starts[episodes] + steps, values)
                    identity[f"values of {key}"] = digest(values.tolist())[:16]
        return identity

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds declarations, not values. Filters may be lambdas, so their result stands in for them."""
        anchors = replace(self.anchors, where=dict.fromkeys(self.anchors.where or ()))
        index = self.index if self.anchors.where else None
        return _unpickle, (self.data, self.recipe, anchors, self.goal, self.augment, index)

    @cached_property
    def gatherer(self) -> Gatherer:
        return Gatherer(self.data.source, self.recipe.windows.items(), self.recipe.pipeline, self.timing)

    @cached_property
    def _episode_ends(self) -> np.ndarray | None:
        return self.index.episode_ends() if self.anchors.one_per_episode else None

    def _anchor_numbers(self, samples: np.ndarray, draws: Draws) -> np.ndarray:
        ends = self._episode_ends
        return samples if ends is None else draws.integers("anchor", ends[samples], ends[samples + 1] - 1)


def samples_of(reader: SampleReader) -> Samples:
    """Give a reader its public face."""
    samples = object.__new__(Samples)
    MapDataset.__init__(samples, reader)
    return samples


def _unpickle(
    data: View, recipe: BoundRecipe, anchors: Anchors, goal: Goal, augment: bool, index: AnchorIndex | None
) -> SampleReader:
    timing = cache(partial(timing_of, data))
    if index is None:
        wanted = index_anchors(anchors, data, timing)
        index, _ = without_absent_values(wanted, data.source, recipe.windows.values(), timing)
    return SampleReader(data, recipe, anchors, goal, augment, timing, index).prepare()


def add_transforms(reader: SampleReader, transforms: Iterable[Transform]) -> SampleReader:
    """Return a reader that also has these transforms, each fitted to what comes out of those before it."""
    for transform in transforms:
        with error_context(label_of(transform, len(reader.recipe.transforms))):
            fitted = fit(transform, ReaderOutput(reader))
        reader = replace(reader, recipe=reader.recipe.then(fitted))
    return reader.prepare()


@dataclass(frozen=True)
class ReaderOutput:
    """What comes out of a reader, as the `Upstream` of the next transform. Each anchor counts once, as in epoch 0."""

    reader: SampleReader

    @property
    def schema(self) -> Schema:
        return self.reader.recipe.schema

    def meaning(self, key: str) -> Field:
        recipe, data = self.reader.recipe, self.reader.data
        sources = {recipe.windows[name].window.field for name in recipe.pipeline.needed_for([key])[0]}
        shown = {} if sources.isdisjoint(data.roles.action) else with_evidence(data).columns
        fields = {
            name: reorder_like(shown[name], field).field if name in shown else field
            for name, field in recipe.fields.items()
        }
        found = bind_recipe(recipe.declared_windows, fields, recipe.rate, recipe.transforms).schema[key].field
        stored = {name for field in fields.values() for name in field.names or ()}
        return replace(found, names=found.names and tuple(name if name in stored else "" for name in found.names))

    def example(self, keys: Iterable[str]) -> Batch:
        keys = list(keys)
        batch = self._batch(self._gatherer(keys), np.unique(np.array(_EXAMPLES_AT) * self._anchor_count // 3))
        return {name: values for name, values in batch.items() if owner_of(name, self.schema) in keys}

    def measure(self, key: str, quantiles: bool, padding: bool, by_slot: bool = False) -> Stats:
        """Measure a key over all its slots. With `by_slot`, which needs `padding`, each slot has its own statistics."""
        reader, spec, anchors = self.reader, numbers_of(self.schema, key), self._anchor_count
        shape = spec.shape if by_slot else spec.field.shape

        def blocks(gatherer: Gatherer) -> Iterator[np.ndarray]:
            size = max(1, _BLOCK_BYTES // max(1, gatherer.sample_bytes))
            for start in range(0, anchors, size):
                batch = self._batch(gatherer, np.arange(start, min(start + size, anchors)))
                values = batch[key].reshape(-1, *shape)
                yield values if padding or not spec.time else values[~batch[key + PAD_SUFFIX].reshape(-1)]

        def build() -> Stats:
            return measure(partial(blocks, self._gatherer([key])), shape, quantiles)

        windows, pipeline = reader.recipe.pipeline.needed_for([key])
        transforms = [reader.recipe.transforms[number] for number in pipeline.steps]
        if any(isinstance(transform, Apply) for transform in transforms):  # a function may change and keep its name
            return build()
        bound = reader.recipe.windows
        recipe = (
            [(name, bound[name].window, bound[name].stored) for name in sorted(windows)],
            [(type(transform).__name__, transform_to_json(transform)) for transform in transforms],
        )
        name = ("statistics", key, shape, quantiles, padding, recipe, reader.anchors_digest(), reader.goal)
        return stats_from_json(reader.data.remember(name, lambda: stats_to_json(build())))

    def reorder(self, key: str, stats: Stats) -> Stats:
        field, given, notes = numbers_of(self.schema, key).field, stats_shape(stats), dict(stats.notes)
        names = self._names_in_version_1(key, notes.pop(V1_KEY)) if V1_KEY in notes else notes.get("names")
        if (order := order_by_name(names, field.names)) is None or given[-1:] != (len(order),):
            return stats
        shape = field.shape if given == (1, *field.shape) else given  # the first is a trajectory of one point
        if order == sorted(order) and shape == given:
            return stats
        if "mask" in notes:
            raise ValueError(
                f"its statistics have a mask, and their dimensions are in another order: {listing(names or ())}."
            )
        ordered = {name: values[..., order].reshape(shape) for name, values in arrays_of(stats).items()}
        return with_names(Stats(notes=notes, **ordered), field.names)

    def _names_in_version_1(self, key: str, measured_key: str) -> list[str] | None:
        """Files of version 1 name no dimensions, and the release that wrote them sorted a bag's joints by name."""
        recipe, source = self.reader.recipe, self.reader.data.source
        if not any(has_trait(name, "SORTED_JOINTS_IN_V1") for name in source.recorded_formats):
            return None
        fields = [recipe.windows[name].stored for name in recipe.pipeline.needed_for([key])[0]]
        joints, names = [own for own in map(_joints, fields) if own], self.schema[key].field.names
        if _JOINTS_OF_A_BAG.fullmatch(measured_key) and names and list(names) in joints:
            return sorted(names, key=natural_key)
        if any(own != sorted(own, key=natural_key) for own in joints):
            raise ValueError(
                f"the statistics of {measured_key!r} are from demoreel 0.1, which sorted a bag's joints by name, and "
                "they cannot be matched to the joints in their own order. Measure them again, or use the saved recipe."
            )
        return None

    @property
    def _anchor_count(self) -> int:
        if not len(self.reader.index):
            raise ValueError("there are no samples to learn from. Loosen the anchors, or select more episodes.")
        return len(self.reader.index)

    def _gatherer(self, keys: list[str]) -> Gatherer:
        recipe = self.reader.recipe
        windows, pipeline = recipe.pipeline.needed_for(keys)
        needed = [(name, bound) for name, bound in recipe.windows.items() if name in windows]
        return Gatherer(self.reader.data.source, needed, pipeline, self.reader.timing)

    def _batch(self, gatherer: Gatherer, anchors: np.ndarray) -> Batch:
        return gatherer.start(self.reader.find_anchors(anchors, Draws(0, 0, anchors)), np.empty, 1).run()


def _joints(field: Field) -> list[str]:
    """Return the names of a field's dimensions, unless they are the axes of a pose, a twist or the like."""
    names = list(field.names or ())
    return [] if all(name.rpartition(".")[2] in ("x", "y", "z", "w") for name in names) else names


def _warn_of_mixed_splits(data: View) -> None:
    held = {name: np.isin(data.episodes, members) for name, members in data.source.splits.items()}
    training = [name for name, members in held.items() if members.any() and TRAINING.search(name.lower())]
    validation = [name for name, members in held.items() if members.any() and VALIDATION.search(name.lower())]
    if training and validation and not any(held[name].all() for name in [*training, *validation]):
        first, second = min(training, key=len), min(validation, key=len)
        warnings.warn(
            f"These samples span the splits {first!r} and {second!r} of {data.path}. "
            f"To keep validation data out of training, open it with split={first!r}.",
            DataWarning,
            stacklevel=3,
        )


def _require_held_out(data: View, trained_on: View) -> None:
    """Refuse episodes of a validation split that are also among those of training."""
    splits = [name for name in data.source.splits if VALIDATION.search(name.lower()) and _is_only_in(data, name)]
    if not splits or data.path != trained_on.path or _is_only_in(trained_on, splits[0]):
        return
    own, seen = ({one.source.ids[number] for number in one.episodes.tolist()} for one in (data, trained_on))
    if leaked := sorted(own & seen):
        raise ValueError(
            f"The training samples hold {listing(leaked)} of the split {splits[0]!r} of {data.path}, so a loss on it "
            "would not be a validation loss. Make them from the training split: open it with split=."
        )


def _is_only_in(data: View, split: str) -> bool:
    return bool(np.isin(data.episodes, data.source.splits.get(split, ())).all())
