"""Show a transform the data that reaches it, reading only the windows that it depends on."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from demoreel.sampling.gather import Gatherer
from demoreel.transforms.draws import Draws
from demoreel.transforms.functions import Apply
from demoreel.transforms.layout import PAD_SUFFIX, Batch, Layout, numbers_of, owner_of
from demoreel.transforms.statistics import Stats, measure

if TYPE_CHECKING:
    from demoreel.sampling.samples import Samples

_BLOCK_BYTES = 8 << 20
_EXAMPLE_SAMPLES = 2


@dataclass(frozen=True)
class Reaching:
    """What comes out of the transforms that `samples` has so far. Every anchor counts once, as drawn in epoch 0."""

    samples: "Samples"

    @property
    def layout(self) -> Layout:
        return self.samples.recipe._layout

    def example(self, keys: Iterable[str]) -> Batch:
        keys = list(keys)
        batch = self._batch(self._gatherer(keys), np.arange(min(_EXAMPLE_SAMPLES, self._anchors)))
        return {name: values for name, values in batch.items() if owner_of(name, self.layout) in keys}

    def measure(self, key: str, quantiles: bool, padding: bool) -> Stats:
        samples, spec, anchors = self.samples, numbers_of(self.layout, key), self._anchors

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
        return Stats._from_json(samples._data._remember(name, lambda: build()._to_json()))

    @property
    def _anchors(self) -> int:
        if not len(self.samples._stretches):
            raise ValueError("there are no samples to learn from. Loosen the anchors, or select more episodes.")
        return len(self.samples._stretches)

    def _gatherer(self, keys: list[str]) -> Gatherer:
        recipe = self.samples.recipe
        windows, pipeline = recipe._pipeline.needed_for(keys)
        cuts = [(name, cut) for name, cut in recipe._cuts.items() if name in windows]
        return Gatherer(self.samples._data._source, cuts, pipeline, self.samples._timing)

    def _batch(self, gatherer: Gatherer, anchors: np.ndarray) -> Batch:
        return gatherer.start(self.samples._located(anchors, Draws(0, 0, anchors)), np.empty, 1).run()
