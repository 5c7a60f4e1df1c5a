"""Keep a dataset's validation splits out of training, since no trainer would notice them."""

import numpy as np

from demoreel.dataset.guesses import VALIDATION
from demoreel.dataset.view import View
from demoreel.errors import DataError, listing


def without_validation(data: View) -> tuple[View, View]:
    """Divide the episodes into those to train on and those of validation splits, unless one split was asked for."""
    names = [name for name in data.splits if VALIDATION.search(name.lower()) and data.source.options.split is None]
    is_held = np.isin(data.episodes, [number for name in names for number in data.source.splits[name].tolist()])
    if len(data) and is_held.all():
        raise DataError(
            f"Every episode of {data.path} is in a validation split ({listing(names)}). "
            f"To train on one all the same, open it with split={names[0]!r}."
        )
    return data.select(np.flatnonzero(~is_held)), data.select(np.flatnonzero(is_held))
