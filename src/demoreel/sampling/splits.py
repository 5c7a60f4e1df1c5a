"""Notice when samples mix training and validation data."""

import re
import warnings

import numpy as np

from demoreel.dataset.view import View
from demoreel.errors import DataWarning, listing

TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])")
VALIDATION = re.compile(r"(?<![a-z])(val|valid|validation|dev|eval|test)(?![a-z])")


def warn_of_mixed_splits(data: View) -> None:
    splits = {name: np.isin(data.episodes, members) for name, members in data.source.splits.items()}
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


def require_held_out(data: View, trained_on: View) -> None:
    """Refuse episodes of a validation split that are also among those of training."""
    splits = [name for name in data.source.splits if VALIDATION.search(name.lower()) and _is_only_in(data, name)]
    if not splits or data.path != trained_on.path or _is_only_in(trained_on, splits[0]):
        return
    own, seen = ({one.source.ids[number] for number in one.episodes.tolist()} for one in (data, trained_on))
    if leaked := sorted(own & seen):
        raise ValueError(
            f"The training samples hold {listing(leaked)} of the split {splits[0]!r} of {data.path}, so a loss on it "
            "would not be a validation loss. Make them from the training split: open it with split=."
        )


def _is_only_in(data: View, split: str) -> bool:
    return bool(np.isin(data.episodes, data.source.splits.get(split, ())).all())


def _is_role(split: str) -> bool:
    return bool(TRAINING.search(split.lower()) or VALIDATION.search(split.lower()))
