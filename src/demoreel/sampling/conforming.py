"""The transforms that give the datasets of a mix the same keys and shapes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from demoreel.dataset.field import Field
from demoreel.transforms.arranging import Widen
from demoreel.transforms.layout import Batch, Layout, Spec
from demoreel.transforms.padding import Presence
from demoreel.transforms.step import Step, Transform, keep

DATASET_KEY = "dataset_index"


@dataclass(frozen=True)
class DatasetIndex(Transform):
    """Adds the position of the samples' dataset in its mix."""

    index: int

    def _bind(self, layout: Layout) -> Step:
        def forward(batch: Batch) -> None:
            batch[DATASET_KEY] = np.full(len(next(iter(batch.values()))), self.index, np.int64)

        return Step((), {DATASET_KEY: Spec(Field((), np.dtype(np.int64)))}, forward, keep)


def conformers(layouts: Sequence[Layout]) -> list[list[Transform]]:
    """For each layout, what to add after its own transforms."""
    extra: list[list[Transform]] = [[] for _ in layouts]
    for key in dict.fromkeys(key for layout in layouts for key in layout):
        if key == DATASET_KEY:
            raise ValueError(f"A mix adds the key {DATASET_KEY!r} itself. Rename yours.")
        specs = {number: layout[key] for number, layout in enumerate(layouts) if key in layout}
        common = _common(key, specs)
        for number, transforms in enumerate(extra):
            own = specs.get(number)
            if own and (own.width < common.width or common.has_filler_mask > own.has_filler_mask):
                transforms.append(Widen(key, common.width))
            if len(specs) < len(layouts):
                transforms.append(Presence(key, None if own else common))
    return [[*transforms, DatasetIndex(number)] for number, transforms in enumerate(extra)]


def _common(key: str, specs: dict[int, Spec]) -> Spec:
    first_number, first = next(iter(specs.items()))
    for number, spec in specs.items():
        if advice := _conflict(first, spec):
            shapes = [f"{one.field.kind} {one.field.dtype} {one.shape}" for one in (first, spec)]
            raise ValueError(f"{key!r} is {shapes[0]} in dataset {first_number} but {shapes[1]} in {number}. {advice}")
    widest = max(specs.values(), key=lambda spec: spec.width)
    masked = any(spec.has_filler_mask or spec.width < widest.width for spec in specs.values())
    return replace(widest, has_filler_mask=masked and widest.at_padding is None)


def _conflict(first: Spec, second: Spec) -> str:
    if first.field.kind != second.field.kind:
        return "Give different things different names."
    if first.time != second.time:
        return "Give both windows the same number of slots."
    if first.field._is_picture and (first.shape, first.field.dtype) != (second.shape, second.field.dtype):
        return "Give both windows the same size, and both the same transforms."
    if first.at_padding != second.at_padding:
        return "Make both masks true for the same thing."
    if first.at_padding is not None and first.shape[:-1] == second.shape[:-1]:
        return ""
    vectors = first.field.kind == "numeric" and len(first.field.shape) == len(second.field.shape) == 1
    return "" if vectors or first.shape == second.shape else "Only vectors can be widened to match."
