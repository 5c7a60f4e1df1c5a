"""An episode's metadata as text and arrays, which is what other formats can hold."""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from demoreel.dataset.episode import EpisodeView
from demoreel.dataset.field import TEXT
from demoreel.errors import listing
from demoreel.formats.writing.base import LeftOut
from demoreel.tools.diff.compare import SOURCE_ID

# Where LeRobot keeps an episode. Known by name, as they also reach here through packs, merges and older conversions.
_PLACE = re.compile(
    r"dataset_(from|to)_index|(data|meta/episodes|videos/.+)/(chunk|file)_index|videos/.+/(from|to)_timestamp"
)


def with_source_id(episode: EpisodeView) -> dict[str, Any]:
    """Targets number their episodes anew, so the id is kept here. One from an earlier conversion stays."""
    kept = {str(key): value for key, value in episode.meta.items() if not _PLACE.fullmatch(str(key))}
    if {"episode_index", "length"} <= kept.keys():  # LeRobot's count, which trimming and resampling leave behind
        kept["length"] = len(episode)
    return {SOURCE_ID: episode.id} | kept


def left_out(episode: EpisodeView) -> list[LeftOut]:
    places = [key for key in map(str, episode.meta) if _PLACE.fullmatch(key)]
    why = "it tells where an episode lies in LeRobot's files, and would be wrong here"
    return [LeftOut(f"episode metadata ({listing(places, 3)})", why)] if places else []


def as_array(value: Any) -> np.ndarray:
    """Numbers or text. Anything else, such as a dict or None, becomes JSON text."""
    if isinstance(value, str) or (isinstance(value, list) and value and all(isinstance(item, str) for item in value)):
        return np.array(value, TEXT)
    if isinstance(value, np.ndarray | np.generic | int | float):
        array = np.asarray(value)
        if array.dtype.kind in "biuf" and array.itemsize <= 8 and array.size:
            return array
    return as_json(value)


def as_json(value: Any) -> np.ndarray:
    return np.array(json.dumps(_plain(value), default=str), TEXT)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.decode(errors="surrogateescape") if isinstance(value, bytes | bytearray) else value


def expected_bytes(episode: EpisodeView) -> int:
    arrays = map(as_array, with_source_id(episode).values())
    return sum(sum(map(len, array.flat)) if array.dtype == TEXT else array.nbytes for array in arrays)
