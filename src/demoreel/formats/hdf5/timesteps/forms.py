"""Make one field of the shapes and dtypes in which its steps are stored."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from demoreel.dataset.field import TEXT, TEXT_FIELD, Field, array_kind
from demoreel.dataset.small_columns import is_small
from demoreel.formats.conventions import is_channels_first

# A dtype's `str` and a shape. The recorder's mark for no value has a form of its own.
Form = tuple[str, tuple[int, ...]]
NO_VALUE: Form = ("", ())


def without_leading_ones(shape: Sequence[int]) -> tuple[int, ...]:
    """A simulator that runs a batch of one leaves such axes on some values."""
    first = next((axis for axis, size in enumerate(shape) if size != 1), len(shape))
    return tuple(shape[first:])


def field_for(key: str, forms: Counter[Form]) -> Field:
    """The commonest shape, in a dtype that holds each variant of it."""
    families: dict[tuple[bool, tuple[int, ...]], Counter[Form]] = {}
    for form, count in forms.items():
        if form != NO_VALUE:
            families.setdefault((form[0] == TEXT.str, without_leading_ones(form[1])), Counter())[form] = count
    if not families:
        return TEXT_FIELD
    variants = max(families.values(), key=Counter.total)
    shape = min((shape for _, shape in variants), key=len)
    commonest = np.dtype(variants.most_common(1)[0][0][0])
    if commonest == TEXT:
        return Field(shape, TEXT, "text")
    seen_as = (*shape[1:], shape[0]) if is_channels_first(key, shape, commonest) else shape
    field = Field(shape, commonest, array_kind(key, seen_as, commonest))
    # One odd frame should not widen a whole camera.
    return Field(shape, np.result_type(*(dtype for dtype, _ in variants))) if is_small(field) else field
