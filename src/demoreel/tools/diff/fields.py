"""Which field of one dataset is which of another."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from demoreel.dataset.dataset import Dataset
from demoreel.dataset.field import TASK
from demoreel.tools.convert.roles import MAIN, Use, uses
from demoreel.tools.convert.timing import counted_from_zero, is_grid_of_trimmed
from demoreel.tools.convert.vectors import for_training

_TASK_IN_RLDS = "language_instruction"
_ASIDE = (("source_action",), ("source_state",))
_MOVED_TIME = "recorded_timestamp"


class Matching(NamedTuple):
    pairs: dict[str, str]
    only_a: list[str]
    only_b: list[str]
    ignored: list[str]


def as_converted(data: Dataset, other: Dataset) -> Dataset:
    """With the vectors and the times that a conversion to `other` would have made from its fields."""
    if not other._source.meaning.is_restored or other.format == "pack":
        return data
    if other.format == "lerobot" and _MOVED_TIME not in other.fields and not is_grid_of_trimmed(other):
        data = counted_from_zero(data) if is_grid_of_trimmed(data) else data
    roles = {role: role for role in MAIN if len(getattr(other.roles, role)) == 1 and _has_extra(other, data, role)}
    return for_training(data, roles, {}) if roles else data


def _has_extra(output: Dataset, source: Dataset, role: str) -> bool:
    """Whether the output's one vector of this role is as wide as the fields that the source would join for it."""
    is_next_state = role == "action" and source._source.meaning.action_is_next_state
    parts = source.roles.state if is_next_state else getattr(source.roles, role)
    width = sum(math.prod(source.fields[key].shape) for key in parts)
    return (is_next_state or len(parts) > 1) and output.fields[getattr(output.roles, role)[0]].shape == (width,)


def matching(a: Dataset, b: Dataset, given: Mapping[str, str] | None) -> Matching:
    if given is not None:
        return Matching(_checked(a, b, given), [], [], [])
    ours, theirs = uses(a), uses(b)
    pairs = _by_name(a, b, ours)
    for own, others in ((ours, theirs), (theirs, ours)):  # a part that has given its name to the whole
        aside = [key for key, use in own.items() if use.path in _ASIDE and use in others.values()]
        pairs = {key: its for key, its in pairs.items() if key not in aside or ours[key] == theirs[its]}
    ours = {key: use for key, use in ours.items() if key not in pairs}
    theirs = {key: use for key, use in theirs.items() if key not in pairs.values()}
    for key, use in list(ours.items()):
        other = next((other for other, its in theirs.items() if _meaning(its) == _meaning(use)), None)
        is_renamed = b.format == "pack" and use == MAIN["state"] and not a._source.meaning.is_restored  # by an edit
        if other is not None and use.role != "bookkeeping" and not is_renamed:
            pairs[key] = other
            del ours[key], theirs[other]
    if b._source.meaning.is_restored and len(a.roles.cameras) == len(b.roles.cameras):  # a conversion keeps their order
        for key, other in zip(a.roles.cameras, b.roles.cameras, strict=True):
            if key in ours and other in theirs:
                pairs[key] = other
                del ours[key], theirs[other]
    if ours.pop(_TASK_IN_RLDS, None):
        pairs[_TASK_IN_RLDS] = TASK
    # Timestamps that only the second has were made from the rate. Those that only the first has are lost.
    ignored = [key for key, use in ours.items() if use.role == "bookkeeping"]
    ignored += [key for key, use in theirs.items() if use.role in ("bookkeeping", "time") or key == _TASK_IN_RLDS]
    # GR00T's named slices repeat values of another field, which is compared or reported itself.
    ignored += [key for data, lone in ((a, ours), (b, theirs)) for key in lone if data._source.column(key).is_slice]
    only_a, only_b = ([key for key in lone if key not in ignored] for lone in (ours, theirs))
    return Matching({key: pairs[key] for key in a.fields if key in pairs}, only_a, only_b, list(dict.fromkeys(ignored)))


def _by_name(a: Dataset, b: Dataset, ours: Mapping[str, Use]) -> dict[str, str]:
    """A conversion counts the steps of a selection or an edit anew, and moves times that are off its even ones."""
    is_recounted = any(data._source.edits or not data._is_whole for data in (a, b))
    shared = (key for key in a.fields if key in b.fields)
    pairs = {key: key for key in shared if not (is_recounted and ours[key].role == "bookkeeping")}
    if a._source.time_key is not None and _MOVED_TIME in b.fields and _MOVED_TIME not in a.fields:
        pairs[a._source.time_key] = _MOVED_TIME
    return pairs


def _meaning(use: Use) -> tuple[str, str]:
    """Targets join a key's parts in ways of their own."""
    return use.role, "" if use.role == "time" else "_".join(use.path)


def _checked(a: Dataset, b: Dataset, given: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(given, Mapping):
        raise TypeError(f"fields maps keys of the first dataset to keys of the second, not {given!r}.")
    if not given:
        raise ValueError("fields is empty. Name the fields to compare, or leave it out to compare all.")
    for key, other in given.items():
        a._source.column(key)
        b._source.column(other)
    return dict(given)
