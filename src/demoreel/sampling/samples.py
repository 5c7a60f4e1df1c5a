"""A dataset seen as training samples: one per anchor step, each a set of windows around that step."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np

from demoreel.dataset.derived_columns import ordered_like
from demoreel.dataset.field import STEP
from demoreel.dataset.positions import checked_position
from demoreel.dataset.view import View
from demoreel.errors import DamageError, DataWarning, listing
from demoreel.sampling.action_rewrites import with_rewrites
from demoreel.sampling.anchors import Anchors, Goal
from demoreel.sampling.batches import Allocate, BatchSource, PendingBatch, Traits
from demoreel.sampling.clocks import StepRate, timing_of
from demoreel.sampling.fitting import Upstream
from demoreel.sampling.gather import BatchAnchors, Gatherer, column_of, without_absent_values
from demoreel.sampling.plan import AnchorIndex
from demoreel.sampling.recipe import Recipe
from demoreel.sampling.splits import require_held_out, warn_of_mixed_splits
from demoreel.sampling.window import (
    Window,
    is_timed,
    require_no_blended_rotations,
    require_no_skipped_deltas,
    require_recorded,
)
from demoreel.storage.cache import digest
from demoreel.storage.locations import is_remote
from demoreel.transforms.base import Transform
from demoreel.transforms.draws import Draws
from demoreel.transforms.functions import Apply
from demoreel.transforms.pipeline import error_context, label_of
from demoreel.transforms.schema import Batch

if TYPE_CHECKING:
    from demoreel.transforms.statistics import Stats

_ROWS_IN_IDENTITY = 16


class Samples(BatchSource):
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
        data: View,
        windows: Mapping[str, Window] | Recipe,
        transforms: Iterable[Transform | Callable[[Batch], Batch]] = (),
        *,
        anchors: Anchors | None = None,
        goal: Goal | None = None,
        augment: bool = True,
    ) -> None:
        if not isinstance(data, View):
            raise TypeError(f"Samples takes what demoreel.open returns, not {type(data).__name__}.")
        if not isinstance(anchors, Anchors | None) or not isinstance(goal, Goal | None):
            raise TypeError("anchors takes demoreel.Anchors(...), and goal takes demoreel.Goal(...).")
        declared = _declared(transforms)
        data = with_rewrites(data, [window.field for window in _windows_of(windows).values()])
        self._data, self._anchors, self._goal = data, anchors or Anchors(), goal or Goal()
        self._augment, self._timing = bool(augment), cache(partial(timing_of, data))
        self._goal._require_usable(data.source)
        self._recipe = self._recipe_of(windows)
        with error_context("The anchors"):
            wanted = self._anchors._stretches(data, self._timing)
            causes = self._use(wanted)
        if len(data) and not len(self):
            warnings.warn(
                f"No step of {data.path} passes {self._anchors} and has its action and state.",
                DataWarning,
                stacklevel=2,
            )
        elif causes.keys() - set(self._anchors.present):
            warnings.warn(_left_out(data, len(wanted), len(self._stretches), causes), DataWarning, stacklevel=2)
        warn_of_mixed_splits(data)
        self._extend(declared)

    @property
    def recipe(self) -> Recipe:
        """The windows and the fitted transforms, to save for deployment or to use on other data."""
        return self._recipe

    def on(self, data: View, *, augment: bool = False) -> "Samples":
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
        twin = Samples(data, self._recipe, anchors=self._anchors, goal=self._goal, augment=augment)
        require_held_out(data, self._data)
        return twin

    def __len__(self) -> int:
        return len(self._stretches) if self._episode_ends is None else len(self._episode_ends) - 1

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
        return self._place(samples, self._draws(samples))

    def __repr__(self) -> str:
        return f"<Samples: {len(self):,} of {list(self._recipe._schema)} from {str(self._data.path)!r}>"

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds declarations, not values. Filters may be lambdas, so their result stands in for them."""
        kept = ("_data", "_goal", "_augment", "_recipe")
        stretches = self._stretches if self._anchors.where else None
        anchors = replace(self._anchors, where=dict.fromkeys(self._anchors.where or ()))
        state = {name: getattr(self, name) for name in kept}
        return {**state, "_epochs": self._epochs.copy(), "_anchors": anchors, "_stretches": stretches}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._timing = cache(partial(timing_of, self._data))
        found = state["_stretches"]
        self._use(self._anchors._stretches(self._data, self._timing) if found is None else found)
        self._extend([])

    def _recipe_of(self, windows: Mapping[str, Window] | Recipe) -> Recipe:
        given = _windows_of(windows)
        columns = {window.field: column_of(self._data.source, window.field) for window in given.values()}
        if isinstance(windows, Recipe):  # a model goes on getting its joints in the order that it was trained on
            columns = {key: ordered_like(column, windows._fields[key]) for key, column in columns.items()}
        fields = {key: column.field for key, column in columns.items()}
        pace = StepRate(self._data.fps)
        for name, window in given.items():
            with error_context(f"The window {name!r}"):
                if is_timed(window):
                    pace = StepRate.of(self._timing(), self._data.fps)
                    require_recorded(window, self._timing())
                # A model goes on getting what it was trained on, but deltas at another rate are not that.
                if not isinstance(windows, Recipe) or (is_timed(window) and pace.differs_from(windows._pace)):
                    require_no_skipped_deltas(window, self._data, self._timing)
                    require_no_blended_rotations(window, fields[window.field])
        if isinstance(windows, Recipe):
            return windows._for_fields(fields, pace, self._data.path)
        return Recipe._of(given, fields, pace)

    def _use(self, stretches: AnchorIndex) -> dict[str, tuple[int, int]]:
        """Make these anchors the samples, but for those that reach absent values. Returns the causes of those."""
        stretches, causes = without_absent_values(
            stretches, self._data.source, self._recipe._cuts.values(), self._timing
        )
        self._stretches, self._episode_ends = stretches, None
        if self._anchors.one_per_episode:
            self._episode_ends = stretches.episode_ends()
        return causes

    def _extend(self, transforms: Iterable[Transform]) -> None:
        for transform in transforms:
            with error_context(label_of(transform, len(self._recipe.transforms))):
                transform = transform._fit(self._reaching())
            self._recipe = self._recipe._then(transform)
        cuts = self._recipe._cuts
        self._gatherer = Gatherer(self._data.source, cuts.items(), self._recipe._pipeline, self._timing)

    def _extended(self, transforms: Iterable[Transform]) -> "Samples":
        longer = object.__new__(Samples)
        vars(longer).update(vars(self), _epochs=self._epochs.copy())
        longer._extend(transforms)
        return longer

    def _start(self, samples: np.ndarray, draws: Draws, allocate: Allocate, parts: int) -> PendingBatch:
        return self._gatherer.start(self._located(self._anchor_numbers(samples, draws), draws), allocate, parts)

    def _anchor_numbers(self, samples: np.ndarray, draws: Draws) -> np.ndarray:
        ends = self._episode_ends
        return samples if ends is None else draws.integers("anchor", ends[samples], ends[samples + 1] - 1)

    def _located(self, anchors: np.ndarray, draws: Draws) -> BatchAnchors:
        episodes, steps = self._stretches.locate(anchors)
        goals = self._goal._steps(self._data.source, episodes, steps, draws) if self._recipe._uses_goal else None
        return BatchAnchors(episodes, steps, goals, draws, self._augment)

    def _place(self, samples: np.ndarray, draws: Draws) -> tuple[str, int]:
        episodes, steps = self._stretches.locate(self._anchor_numbers(samples, draws))
        return self._data.source.ids[episodes[0]], steps.item()

    @property
    def _sample_bytes(self) -> int:
        return self._gatherer.sample_bytes

    @property
    def _traits(self) -> Traits:
        can_join = not any(isinstance(step, Apply) for step in self._recipe.transforms)
        return Traits(can_join, self._gatherer.in_memory, any(map(is_remote, self._data.paths)))

    def _anchors_digest(self) -> str:
        """Of positions in the selection, not numbers in the source, which packing changes."""
        ids, stretches = self._data.source.ids, self._stretches
        places = [ids[episode] for episode in stretches.episodes.tolist()]
        return digest((places, stretches.ends.tolist(), stretches.shifts.tolist()))[:16]

    def _identity(self) -> dict[str, str]:
        identity = {"episodes": self._data.fingerprint, "anchors": self._anchors_digest()}
        if self._recipe._uses_goal:
            goal = self._goal
            identity["goals"] = digest((goal.kind, goal.min_distance, goal.max_distance, goal.field))[:16]
        anchors = np.linspace(0, len(self._stretches) - 1, min(_ROWS_IN_IDENTITY, len(self._stretches)), dtype=np.int64)
        episodes, steps = self._stretches.locate(anchors)
        for key, field in self._recipe._fields.items():
            if field.kind == "numeric" and key != STEP:
                column = ordered_like(column_of(self._data.source, key), field)
                values = np.empty((len(steps), *field.shape), field.dtype)
                with suppress(DamageError):  # in a gap: the other fields must tell
                    column.read(column.starts[episodes] + steps, values)
                    identity[f"values of {key}"] = digest(values.tolist())[:16]
        return identity

    def _reaching(self) -> Upstream:
        return Upstream(self)

    def _numeric_keys(self) -> list[str]:
        schema = self._recipe._schema
        return [key for key, spec in schema.items() if spec.field.kind == "numeric" and spec.at_padding is None]

    def _measure(self, key: str, quantiles: bool = True) -> "Stats":
        """Of `key` as it comes out, without padding."""
        with error_context(f"Statistics of {key!r}"):
            return self._reaching().measure(key, quantiles, padding=False)


def _windows_of(windows: Mapping[str, Window] | Recipe) -> Mapping[str, Window]:
    given = windows.windows if isinstance(windows, Recipe) else windows
    if not isinstance(given, Mapping) or not all(isinstance(window, Window) for window in given.values()):
        raise TypeError("Give windows by name, such as {'action': Window('action', offsets=range(8))}.")
    if not given:
        raise ValueError("Give at least one window, such as {'action': Window('action')}.")
    return given


def _declared(transforms: Iterable[Transform | Callable[[Batch], Batch]]) -> list[Transform]:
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
