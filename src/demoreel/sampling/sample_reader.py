"""The inside of `Samples`: from sample numbers to the steps that they stand for, and on to a batch."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from demoreel.dataset.derived_columns import reorder_like
from demoreel.dataset.field import STEP
from demoreel.dataset.view import View
from demoreel.errors import DamageError
from demoreel.sampling.anchors import Anchors, Goal, goal_steps, index_anchors
from demoreel.sampling.batches import Allocate, BatchReader, PendingBatch, Traits
from demoreel.sampling.bound_recipe import BoundRecipe
from demoreel.sampling.clocks import Timing, timing_of
from demoreel.sampling.gather import BatchAnchors, Gatherer, column_of, without_absent_values
from demoreel.sampling.plan import AnchorIndex
from demoreel.storage.cache import digest
from demoreel.storage.locations import is_remote
from demoreel.transforms.draws import Draws
from demoreel.transforms.functions import Apply

_ROWS_IN_IDENTITY = 16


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
        return self._gatherer.sample_bytes

    @property
    def traits(self) -> Traits:
        can_join = not any(isinstance(step, Apply) for step in self.recipe.transforms)
        return Traits(can_join, self._gatherer.in_memory, any(map(is_remote, self.data.paths)), is_contiguous=True)

    def prepare(self) -> "SampleReader":
        """Index and load what the windows read, so that neither a wait nor a mistake is left for the first batch."""
        _ = self._gatherer
        return self

    def start(self, samples: np.ndarray, draws: Draws, allocate: Allocate, most_jobs: int) -> PendingBatch:
        return self._gatherer.start(self.find_anchors(self._anchor_numbers(samples, draws), draws), allocate, most_jobs)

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
    def _gatherer(self) -> Gatherer:
        return Gatherer(self.data.source, self.recipe.windows.items(), self.recipe.pipeline, self.timing)

    @cached_property
    def _episode_ends(self) -> np.ndarray | None:
        return self.index.episode_ends() if self.anchors.one_per_episode else None

    def _anchor_numbers(self, samples: np.ndarray, draws: Draws) -> np.ndarray:
        ends = self._episode_ends
        return samples if ends is None else draws.integers("anchor", ends[samples], ends[samples + 1] - 1)


def _unpickle(
    data: View, recipe: BoundRecipe, anchors: Anchors, goal: Goal, augment: bool, index: AnchorIndex | None
) -> SampleReader:
    timing = cache(partial(timing_of, data))
    if index is None:
        wanted = index_anchors(anchors, data, timing)
        index, _ = without_absent_values(wanted, data.source, recipe.windows.values(), timing)
    return SampleReader(data, recipe, anchors, goal, augment, timing, index).prepare()
