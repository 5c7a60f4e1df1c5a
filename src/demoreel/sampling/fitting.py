"""Show a transform the data that reaches it, reading only the windows that it depends on."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from demoreel.dataset.derived_columns import ordered_like
from demoreel.dataset.field import Field, order_by_name
from demoreel.dataset.guesses import with_evidence
from demoreel.errors import listing
from demoreel.sampling.gather import Gatherer
from demoreel.storage.folders import natural_key
from demoreel.transforms.draws import Draws
from demoreel.transforms.functions import Apply
from demoreel.transforms.schema import PAD_SUFFIX, Batch, Schema, numbers_of, owner_of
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

if TYPE_CHECKING:
    from demoreel.sampling.samples import Samples

_BLOCK_BYTES = 8 << 20
_EXAMPLES_AT = (1, 2)  # in thirds of the samples, since a robot stands still at the start
_JOINTS_OF_A_BAG = re.compile(r".*/((position|effort|acceleration|displacement)s?|velocity|velocities)")


@dataclass(frozen=True)
class Upstream:
    """What comes out of the transforms that `samples` has so far. Every anchor counts once, as drawn in epoch 0."""

    samples: "Samples"

    @property
    def schema(self) -> Schema:
        return self.samples.recipe._schema

    def meaning(self, key: str) -> Field:
        """A key's field, with what the data's values show of its dimensions. Names that a transform made up are ""."""
        recipe, data = self.samples.recipe, self.samples._data
        sources = {recipe._cuts[name].window.field for name in recipe._pipeline.needed_for([key])[0]}
        shown = {} if sources.isdisjoint(data.roles.action) else with_evidence(data).columns
        fields = {
            name: ordered_like(shown[name], field).field if name in shown else field
            for name, field in recipe._fields.items()
        }
        found = recipe._of(recipe.windows, fields, recipe._pace, recipe.transforms)._schema[key].field
        stored = {name for field in fields.values() for name in field.names or ()}
        return replace(found, names=found.names and tuple(name if name in stored else "" for name in found.names))

    def example(self, keys: Iterable[str]) -> Batch:
        keys = list(keys)
        batch = self._batch(self._gatherer(keys), np.unique(np.array(_EXAMPLES_AT) * self._anchors // 3))
        return {name: values for name, values in batch.items() if owner_of(name, self.schema) in keys}

    def measure(self, key: str, quantiles: bool, padding: bool) -> Stats:
        samples, spec, anchors = self.samples, numbers_of(self.schema, key), self._anchors

        def build() -> Stats:
            gatherer = self._gatherer([key])
            size = max(1, _BLOCK_BYTES // max(1, gatherer.sample_bytes))

            def blocks() -> Iterator[np.ndarray]:
                for start in range(0, anchors, size):
                    batch = self._batch(gatherer, np.arange(start, min(start + size, anchors)))
                    values = batch[key].reshape(-1, *spec.field.shape)
                    yield values if padding or not spec.time else values[~batch[key + PAD_SUFFIX].reshape(-1)]

            return measure(blocks, spec.field.shape, quantiles)

        windows, pipeline = samples.recipe._pipeline.needed_for([key])
        transforms = [samples.recipe.transforms[number] for number in pipeline.numbers]
        if any(isinstance(transform, Apply) for transform in transforms):  # a function may change and keep its name
            return build()
        recipe = (
            [(name, samples.recipe.windows[name], samples.recipe._cuts[name].stored) for name in sorted(windows)],
            [(type(transform).__name__, transform._to_json()) for transform in transforms],
        )
        name = ("statistics", key, quantiles, padding, recipe, samples._anchors_digest(), samples._goal)
        return stats_from_json(samples._data.remember(name, lambda: stats_to_json(build())))

    def matched(self, key: str, stats: Stats) -> Stats:
        """Given statistics with their dimensions in the order of those of `key`, if both name the same."""
        field = numbers_of(self.schema, key).field
        names = (
            self._names_in_version_1(key, stats.notes[V1_KEY]) if V1_KEY in stats.notes else stats.notes.get("names")
        )
        if (order := order_by_name(names, field.names)) is None or stats_shape(stats)[-1:] != (len(order),):
            return stats
        shape = (
            field.shape if stats_shape(stats) == (1, *field.shape) else stats_shape(stats)
        )  # of a trajectory of one point
        if order == sorted(order) and shape == stats_shape(stats):
            return stats
        if "mask" in stats.notes:
            raise ValueError(
                f"its statistics have a mask, and their dimensions are in another order: {listing(names or ())}."
            )
        ordered = {name: values[..., order].reshape(shape) for name, values in arrays_of(stats).items()}
        return with_names(
            Stats(notes={name: note for name, note in stats.notes.items() if name != V1_KEY}, **ordered), field.names
        )

    def _names_in_version_1(self, key: str, measured_key: str) -> list[str] | None:
        """Files of version 1 name no dimensions, and the release that wrote them sorted a bag's joints by name."""
        recipe, source = self.samples.recipe, self.samples._data.source
        if not any("ros" in (part.format, part.variant.removeprefix("from ")) for part in source.merged or [source]):
            return None
        fields = [recipe._cuts[name].stored for name in recipe._pipeline.needed_for([key])[0]]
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
    def _anchors(self) -> int:
        if not len(self.samples._stretches):
            raise ValueError("there are no samples to learn from. Loosen the anchors, or select more episodes.")
        return len(self.samples._stretches)

    def _gatherer(self, keys: list[str]) -> Gatherer:
        recipe = self.samples.recipe
        windows, pipeline = recipe._pipeline.needed_for(keys)
        cuts = [(name, cut) for name, cut in recipe._cuts.items() if name in windows]
        return Gatherer(self.samples._data.source, cuts, pipeline, self.samples._timing)

    def _batch(self, gatherer: Gatherer, anchors: np.ndarray) -> Batch:
        return gatherer.start(self.samples._located(anchors, Draws(0, 0, anchors)), np.empty, 1).run()


def _joints(field: Field) -> list[str]:
    """The names of a field's dimensions, unless they are the axes of a pose, a twist or the like."""
    names = list(field.names or ())
    return [] if all(name.rpartition(".")[2] in ("x", "y", "z", "w") for name in names) else names
