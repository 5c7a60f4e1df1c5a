"""Which field of one dataset is which of another."""

from collections.abc import Mapping
from typing import NamedTuple

from demoreel.dataset.dataset import Dataset
from demoreel.dataset.field import TASK
from demoreel.tools.convert.roles import Use, uses

_TASK_IN_RLDS = "language_instruction"
_MOVED_TIME = "recorded_timestamp"


class Matching(NamedTuple):
    pairs: dict[str, str]
    only_a: list[str]
    only_b: list[str]
    ignored: list[str]


def matching(a: Dataset, b: Dataset, given: Mapping[str, str] | None) -> Matching:
    if given is not None:
        return Matching(_checked(a, b, given), [], [], [])
    ours, theirs = uses(a), uses(b)
    pairs = _by_name(a, b, ours)
    ours = {key: use for key, use in ours.items() if key not in pairs}
    theirs = {key: use for key, use in theirs.items() if key not in pairs.values()}
    for key, use in list(ours.items()):
        other = next((other for other, its in theirs.items() if _meaning(its) == _meaning(use)), None)
        if other is not None and use.role != "bookkeeping":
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
