"""The transforms that a mix adds to each of its datasets. They are not public, but saved recipes name them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from demoreel.dataset.field import Field
from demoreel.storage.decoding import get_entry
from demoreel.transforms.arranging import require_free
from demoreel.transforms.base import Step, Transform, no_op
from demoreel.transforms.padding import mask_spec
from demoreel.transforms.schema import FILLER_SUFFIX, PAD_SUFFIX, Batch, Schema, Spec, spec_of

DATASET_KEY = "dataset_index"
_MISSING_SUFFIX = "_is_missing"


@dataclass(frozen=True)
class DatasetIndex(Transform):
    """Adds the position of the samples' dataset in its mix."""

    index: int

    def _bind(self, schema: Schema) -> Step:
        def forward(batch: Batch) -> None:
            batch[DATASET_KEY] = np.full(len(next(iter(batch.values()))), self.index, np.int64)

        return Step((), {DATASET_KEY: Spec(Field((), np.dtype(np.int64)))}, forward, no_op)


@dataclass(frozen=True)
class Place(Transform):
    """Put the first dimensions of `key` into `columns` of a vector that is `width` wide, and filler into the rest.

    With `masked`, `<key>_dim_is_pad` is true at the filler.
    """

    key: str
    columns: Sequence[int]
    width: int
    masked: bool = True

    def _bind(self, schema: Schema) -> Step:
        spec, mask, columns = spec_of(schema, self.key), self.key + FILLER_SUFFIX, list(self.columns)
        count = len(columns)
        if not 0 < count <= spec.width or len(set(columns) & set(range(self.width))) < count:
            raise ValueError(f"columns must be up to {spec.width} different numbers below {self.width}, not {columns}.")

        def placed(values: np.ndarray, filler: bool) -> np.ndarray:
            wide = np.full((*values.shape[:-1], self.width), filler, values.dtype)
            wide[..., columns] = values[..., :count]
            return wide

        def forward(batch: Batch) -> None:
            values = batch[self.key] = placed(batch[self.key], bool(spec.at_padding))
            if self.masked:
                batch[mask] = placed(batch.get(mask, np.zeros((len(values), count), bool)), True)

        def backward(batch: Batch) -> None:
            wide = batch[self.key]
            batch[self.key] = np.full((*wide.shape[:-1], spec.width), spec.at_padding or 0, wide.dtype)
            batch[self.key][..., :count] = wide[..., columns]
            batch.pop(mask, None)

        wide = replace(shared_spec(spec, self.width), has_filler_mask=self.masked)
        return Step((self.key,), {self.key: wide}, forward, backward)


@dataclass(frozen=True)
class Presence(Transform):
    """Add `<key>_is_missing`. Given the `spec` of a key that is missing, also add that key as masked zeros."""

    key: str
    spec: Spec | None = None

    def _bind(self, schema: Schema) -> Step:
        flag, spec = self.key + _MISSING_SUFFIX, self.spec
        require_free(schema, flag)

        def forward(batch: Batch) -> None:
            size = len(next(iter(batch.values())))
            batch[flag] = np.full(size, spec is not None)
            if spec is not None:
                text = spec.field.kind == "text"
                shape = (size, *spec.shape)
                blank = np.full(shape, "" if text else spec.at_padding or 0, spec.field.dtype)
                batch[self.key] = blank.tolist() if text else blank
                if spec.time:
                    batch[self.key + PAD_SUFFIX] = np.ones((size, *spec.time), bool)
                if spec.has_filler_mask:
                    batch[self.key + FILLER_SUFFIX] = np.ones((size, spec.width), bool)

        return Step((), {flag: mask_spec((), True), **({self.key: spec} if spec else {})}, forward, no_op)

    def _to_json(self) -> dict[str, Any]:
        return {"key": self.key, "spec": self.spec and self.spec.to_json()}

    @classmethod
    def _from_json(cls, options: dict[str, Any]) -> "Presence":
        return cls(get_entry(options, "key", str), get_entry(options, "spec", Spec, None))


def shared_spec(spec: Spec, width: int) -> Spec:
    """Return the spec of a vector whose columns several datasets share, so that they have no one name or meaning."""
    wide = spec.with_field(shape=(*spec.field.shape[:-1], width), names=None, unit=None, dimensions=None)
    return replace(wide, real_width=None)
