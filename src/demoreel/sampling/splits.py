"""Notice when samples mix training and validation data."""

import re
import warnings

import numpy as np

from demoreel.dataset.dataset import Dataset
from demoreel.errors import DataWarning

TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])")
VALIDATION = re.compile(r"(?<![a-z])(val|valid|validation|dev|eval|test)(?![a-z])")


def warn_of_mixed_splits(data: Dataset) -> None:
    splits = {name: np.isin(data._episodes, members) for name, members in data._source.splits.items()}
    if any(members.all() for name, members in splits.items() if _is_role(name)):
        return
    training = [name for name, members in splits.items() if members.any() and TRAINING.search(name.lower())]
    validation = [name for name, members in splits.items() if members.any() and VALIDATION.search(name.lower())]
    if training and validation:
        first, second = min(training, key=len), min(validation, key=len)
        warnings.warn(
            f"These samples span the splits {first!r} and {second!r} of {data.path}. "
            f"To keep validation data out of training, open it with split={first!r}.",
            DataWarning,
            stacklevel=3,
        )


def _is_role(split: str) -> bool:
    return bool(TRAINING.search(split.lower()) or VALIDATION.search(split.lower()))
