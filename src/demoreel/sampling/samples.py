"""A dataset seen as training samples: one per anchor step, each a set of windows around that step."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import SupportsIndex

import numpy as np

from demoreel.dataset.derived_columns import reorder_like
from demoreel.dataset.view import DatasetLike, View, checked_position, view_of
from demoreel.errors import DataWarning, listing
from demoreel.sampling.action_rewrites import with_rewrites
from demoreel.sampling.anchors import Anchors, Goal, index_anchors, require_usable_goal
from demoreel.sampling.batches import MapDataset, seed_and_epoch
from demoreel.sampling.bound_recipe import BoundRecipe, bind_recipe
from demoreel.sampling.clocks import StepRate, Timing, timing_of
from demoreel.sampling.fitting import add_transforms
from demoreel.sampling.gather import column_of, without_absent_values
from demoreel.sampling.recipe import Recipe, bound_of
from demoreel.sampling.sample_reader import SampleReader
from demoreel.sampling.splits import require_held_out, warn_of_mixed_splits
from demoreel.sampling.window import (
    Window,
    is_timed,
    require_no_blended_rotations,
    require_no_skipped_deltas,
    require_recorded,
)
from demoreel.transforms.base import Transform
from demoreel.transforms.draws import Draws
from demoreel.transforms.functions import Apply
from demoreel.transforms.pipeline import error_context
from demoreel.transforms.schema import Batch


class Samples(MapDataset[SampleReader]):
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
        warn_of_mixed_splits(data)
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
        require_held_out(view_of(data), self._reader.data)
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


def samples_of(reader: SampleReader) -> Samples:
    """Give a reader its public face."""
    samples = object.__new__(Samples)
    MapDataset.__init__(samples, reader)
    return samples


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
