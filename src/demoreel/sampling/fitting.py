"""Fit transforms to the data that reaches them, reading only the windows that each depends on."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from demoreel.dataset.derived_columns import reorder_like
from demoreel.dataset.field import Field, order_by_name
from demoreel.dataset.guesses import with_evidence
from demoreel.errors import listing
from demoreel.formats.registry import has_trait
from demoreel.sampling.bound_recipe import bind_recipe
from demoreel.sampling.gather import Gatherer
from demoreel.sampling.sample_reader import SampleReader
from demoreel.storage.files import natural_key
from demoreel.transforms.base import Transform, fit, transform_to_json
from demoreel.transforms.draws import Draws
from demoreel.transforms.functions import Apply
from demoreel.transforms.pipeline import error_context, label_of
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

_BLOCK_BYTES = 8 << 20
_EXAMPLES_AT = (1, 2)  # in thirds of the samples, since a robot stands still at the start
_JOINTS_OF_A_BAG = re.compile(r".*/((position|effort|acceleration|displacement)s?|velocity|velocities)")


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

    def measure(self, key: str, quantiles: bool, padding: bool) -> Stats:
        reader, spec, anchors = self.reader, numbers_of(self.schema, key), self._anchor_count

        def build() -> Stats:
            gatherer = self._gatherer([key])
            size = max(1, _BLOCK_BYTES // max(1, gatherer.sample_bytes))

            def blocks() -> Iterator[np.ndarray]:
                for start in range(0, anchors, size):
                    batch = self._batch(gatherer, np.arange(start, min(start + size, anchors)))
                    values = batch[key].reshape(-1, *spec.field.shape)
                    yield values if padding or not spec.time else values[~batch[key + PAD_SUFFIX].reshape(-1)]

            return measure(blocks, spec.field.shape, quantiles)

        windows, pipeline = reader.recipe.pipeline.needed_for([key])
        transforms = [reader.recipe.transforms[number] for number in pipeline.steps]
        if any(isinstance(transform, Apply) for transform in transforms):  # a function may change and keep its name
            return build()
        bound = reader.recipe.windows
        recipe = (
            [(name, bound[name].window, bound[name].stored) for name in sorted(windows)],
            [(type(transform).__name__, transform_to_json(transform)) for transform in transforms],
        )
        name = ("statistics", key, quantiles, padding, recipe, reader.anchors_digest(), reader.goal)
        return stats_from_json(reader.data.remember(name, lambda: stats_to_json(build())))

    def reorder(self, key: str, stats: Stats) -> Stats:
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
