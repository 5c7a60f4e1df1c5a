"""Which episodes say that they succeeded, and which that they failed.

Recorders state that under a few names, in an episode's metadata or in a flag for each step. Nothing else is taken for
an outcome: a reward or the end of an episode means another thing in each dataset.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from demoreel.dataset.field import Field
from demoreel.dataset.source import Source
from demoreel.dataset.view import EpisodeView, View
from demoreel.errors import DamageError

SUCCESS = "success"  # the key of a label in an episode's metadata
EPISODE_SUCCESS = "episode_success"  # the field that labels make, which has one value throughout an episode
UNKNOWN = -1  # its value where nothing states the outcome
_GROUP = r"((next|infos?|meta|metadata|episode_metadata)[/.])?(is_)?(episode_)?"
_SUCCEEDED = re.compile(_GROUP + r"(success(ful)?|succeeded)", re.IGNORECASE)
_FAILED = re.compile(_GROUP + r"(fail(ed|ure)?)", re.IGNORECASE)
# DROID's recorder moves each episode into one of two folders, and its RLDS keeps only the path.
_DROID_PATH, _DROID_FOLDER = "recording_folderpath", re.compile(r"/(success|failure)(?=/)")
_WORDS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class Outcome(NamedTuple):
    """Whether an episode succeeded, and what says so: "its label", "its metadata 'success'" or "its field ..."."""

    success: bool
    stated_by: str


def stated_outcomes(data: View, labels: Mapping[str, bool | None] | None = None) -> list[Outcome | None]:
    """Return the outcome that each episode states, or None where it is not known.

    `labels`, by episode id, are marks that have not been applied to `data`. A label counts most, then the episode's
    metadata, and then a field. A flag that no episode of the dataset ever sets was not recorded, and states nothing.
    """
    source = data.source
    keys = [key for key, column in source.columns.items() if _SUCCEEDED.fullmatch(key) and is_flag(column.field)]
    keys.sort(key=lambda key: key != EPISODE_SUCCESS)
    is_recorded = cache(partial(_is_ever_set, source))

    def outcome(episode: EpisodeView) -> Outcome | None:
        if (label := (labels or {}).get(episode.id)) is not None:
            return Outcome(label, "its label")
        return _in_metadata(episode) or _in_fields(episode, keys, is_recorded)

    return [outcome(episode) for episode in data]


def is_flag(field: Field) -> bool:
    return field.kind == "numeric" and field.shape in ((), (1,)) and field.dtype.kind in "buif"


def outcome_in(meta: Mapping[str, Any]) -> Outcome | None:
    """Return the outcome that an episode's metadata states."""
    for key in _outcome_keys(meta):
        is_set, means_success = bool(_truth(meta[key])), bool(_SUCCEEDED.fullmatch(key))
        if means_success or is_set:  # an episode that did not fail may only have run out of time
            return Outcome(is_set and means_success, f"its metadata {key!r}")
    if isinstance(path := meta.get(_DROID_PATH), str) and (folders := _DROID_FOLDER.findall(path)):
        return Outcome(folders[-1] == "success", f"its metadata {_DROID_PATH!r}")
    return None


def with_outcome(meta: Mapping[str, Any], success: bool) -> dict[str, Any]:
    """Return metadata that states this outcome, also under each name that the recorder used for it."""
    restated = {key: success == bool(_SUCCEEDED.fullmatch(key)) for key in _outcome_keys(meta)}
    return {**_with_score_aside(meta), **restated, SUCCESS: success}


def with_success_entry(episode: EpisodeView, meta: dict[str, Any]) -> dict[str, Any]:
    """Add `success` where the outcome is stated under another name, so that one filter finds every episode.

    In a dataset with labels it is a bool in every episode that has it, as a column of LeRobot's list needs one type.
    """
    column = episode.source.columns.get(EPISODE_SUCCESS)
    keys = [EPISODE_SUCCESS] if column and is_flag(column.field) else []
    if not keys and meta.get(SUCCESS) is not None:
        return meta
    outcome = outcome_in(meta) or _in_fields(episode, keys, lambda _: True)
    return _with_score_aside(meta) | ({SUCCESS: outcome.success} if outcome else {})


def _with_score_aside(meta: Mapping[str, Any]) -> dict[str, Any]:
    """Keep a score or a remark that was recorded as `success` under another name."""
    is_score = meta.get(SUCCESS) is not None and _truth(meta[SUCCESS]) is None
    return {f"source_{key}" if is_score and key == SUCCESS else key: value for key, value in meta.items()}


def _outcome_keys(meta: Mapping[str, Any]) -> list[str]:
    named = (key for key in meta if _SUCCEEDED.fullmatch(str(key)) or _FAILED.fullmatch(str(key)))
    return sorted((key for key in named if _truth(meta[key]) is not None), key=lambda key: key != SUCCESS)


def _in_metadata(episode: EpisodeView) -> Outcome | None:
    with suppress(DamageError):
        return outcome_in(episode.meta)
    return None


def _truth(value: Any) -> bool | None:
    """Read a yes or a no, as it is stored in JSON, in an attribute of HDF5 or in a table. A score is neither."""
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    if isinstance(value, str | bytes):
        return _WORDS.get((value if isinstance(value, str) else value.decode("latin-1")).strip().lower())
    return bool(value) if isinstance(value, int | float) and value in (0, 1) else None


def _in_fields(episode: EpisodeView, keys: list[str], is_recorded: Callable[[str], bool]) -> Outcome | None:
    for key in keys:
        flags = _flags(episode, key)
        if not (len(flags) and np.isin(flags, (0, 1)).all()):
            continue
        if flags.any() or key == EPISODE_SUCCESS or (len(flags) >= len(episode) and is_recorded(key)):
            return Outcome(bool(flags.any()), f"its field {key!r}")
    return None


def _flags(episode: EpisodeView, key: str) -> np.ndarray:
    try:
        return episode.read_until_gap(key)
    except DamageError:
        return np.empty(0)


def _is_ever_set(source: Source, key: str) -> bool:
    return any((_flags(EpisodeView(source, number), key) == 1).any() for number in range(len(source.ids)))
