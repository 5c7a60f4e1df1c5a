"""Take the tasks, the rate, the splits and the stretches of steps from the episodes' metadata."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from demoreel.dataset.field import as_text
from demoreel.errors import Problem, listing
from demoreel.formats import alignment
from demoreel.formats.conventions import FPS_NAMES, TASK_NAMES, folder_splits, positive
from demoreel.formats.folders.contents import Stored
from demoreel.formats.folders.findings import Findings
from demoreel.formats.folders.layout import Spans
from demoreel.formats.folders.numbering import is_dense
from demoreel.formats.folders.series import Episode, Lined, Recording

MOST_META_VALUES = 4096
IN_META = "it does not have one row per step (if small, it is in each episode's meta)"
# Other names of the rate. They count only at the top of a file, as a part's settings have rates of their own.
_RATE_ENTRY = re.compile(
    r"((meta|metadata|info|config)/)?((control|record|recording|save|target)_)?(fps|hz|freq|frequency|rate|rate_hz)"
)
_NEAR_RATE = 0.05  # a measured rate within this share of a stated one confirms it
_NO_TASK = ("", "None", "?")
_TASK_ENTRIES = (*TASK_NAMES, "instructions", "task_name", "text")


def task_of(findings: Findings, meta: dict[str, Any]) -> str:
    choices = findings.layout.task_from
    keys = [one.key for one in choices if all(str(_plain(meta.get(key))) == own for key, own in one.when.items())]
    for key in keys if choices else _named(meta, _TASK_ENTRIES):
        value = _plain(meta.get(key))
        if isinstance(text := value[0] if isinstance(value, list) and value else value, str) and text not in _NO_TASK:
            return text
    return ""


def rate_of(findings: Findings, episodes: list[Episode]) -> float | None:
    """Return the rate that the metadata states, or else the one that the steps' times show."""
    metas = [one.recording.meta for one in episodes]
    keys = [findings.layout.fps_from or _named(meta, FPS_NAMES) or _other_rates(meta) for meta in metas]
    stated = {
        next(filter(None, (positive(_plain(meta.get(key))) for key in own)), None)
        for meta, own in zip(metas, keys, strict=True)
    }
    gaps = [_gaps(times[one.kept], one) for one in episodes if (times := _step_times(one)) is not None]
    measured = alignment.even_rate(np.concatenate(gaps)) if len(gaps) == len(episodes) else None
    if len(rates := sorted(filter(None, stated))) > 1:
        findings.notes.append(
            Problem(f"Episodes differ in frame rate ({listing([f'{rate:g}' for rate in rates])}), so none is given.")
        )
        return None
    return rates[0] if rates and abs((measured or rates[0]) / rates[0] - 1) < _NEAR_RATE else measured


def _gaps(times: np.ndarray, episode: Episode) -> np.ndarray:
    """Return the times between steps. A lost row says nothing of the rate, so that gap is left out."""
    gaps = np.diff(times)
    if episode.numbers is None or not is_dense(episode.numbers):
        return gaps
    return gaps[np.diff(episode.numbers[episode.kept]) == 1]


def _other_rates(meta: dict[str, Any]) -> list[str]:
    keys = [key for key in meta if _RATE_ENTRY.fullmatch(key.lower())]
    return keys if len({positive(_plain(meta[key])) for key in keys}) == 1 else []


def _step_times(episode: Episode) -> np.ndarray | None:
    """Return the steps' own times, or else those of a series that is lined up with them by row."""
    if episode.times is not None:
        return episode.times
    lined = (own for own in episode.lined.values() if isinstance(own, Lined) and own.by == "row")
    return next((own.series.times[own.rows] for own in lined if own.series.times is not None), None)


def splits_of(episodes: list[Episode]) -> dict[str, list[int]]:
    """An episode is in the split that a folder above it is named after, or that a placeholder `{split}` gives."""
    splits = defaultdict(set, folder_splits(one.recording.id for one in episodes))
    for number, episode in enumerate(episodes):
        if name := episode.recording.values.get("split"):
            splits[name].add(number)
    return {name: sorted(own) for name, own in splits.items()}


def entry_of(recording: Recording, key: str) -> Any:
    if key in recording.series and recording.series[key].is_small:
        return recording.series[key].read()
    value = recording.meta.get(key)
    return value.read() if isinstance(value, Stored) else value


def span_bounds(spans: Spans, recording: Recording) -> np.ndarray | None:
    """Return the start and the stop of each span, or None if the metadata does not have them."""
    try:
        if spans.ranges:
            pairs = np.array(entry_of(recording, spans.ranges), np.int64).reshape(-1, 2)
        elif spans.lengths:
            stops = np.array(entry_of(recording, spans.lengths), np.int64).reshape(-1).cumsum()
            return np.stack([np.append(0, stops[:-1]), stops], axis=1)
        elif spans.first or spans.last or spans.counter:
            flags = np.array(
                [entry_of(recording, key) for key in spans.first or spans.last or [spans.counter]], np.float64
            )
            flags = np.diff(flags, axis=1, prepend=flags[:, :1]).clip(max=0) if spans.counter else flags
            marked = np.flatnonzero(flags.reshape(len(flags), -1).any(axis=0))
            edges = np.unique([0, *(marked + bool(spans.last)), flags.shape[1]])
            return np.stack([edges[:-1], edges[1:]], axis=1)
        else:
            stops = np.array(entry_of(recording, spans.stops), np.int64).reshape(-1)
            starts = entry_of(recording, spans.starts) if spans.starts else np.append(0, stops[:-1] + spans.inclusive)
            pairs = np.stack([np.array(starts, np.int64).reshape(-1), stops], axis=1)
    except (TypeError, ValueError, IndexError):
        return None
    return pairs + np.array([0, spans.inclusive])


def plain_meta(meta: dict[str, Any]) -> dict[str, Any]:
    return {key: own for key, value in meta.items() if (own := _plain(value)) is not None}


def _plain(value: Any) -> Any:
    """Return an entry of the metadata as JSON values, or None if it is too large."""
    if isinstance(value, Stored):
        return _plain(value.read()) if np.prod(value.shape) <= MOST_META_VALUES and not value.is_bytes else None
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist()) if value.size <= MOST_META_VALUES else None
    if isinstance(value, list):
        return [_plain(one) for one in value] if len(value) <= MOST_META_VALUES else None
    if isinstance(value, dict):
        return {str(name): _plain(one) for name, one in value.items()}
    return (
        as_text(value)
        if isinstance(value, bytes)
        else value
        if isinstance(value, str | int | float | None)
        else str(value)
    )


def _named(meta: dict[str, Any], names: Sequence[str]) -> list[str]:
    return [key for name in names for key in meta if key.rpartition("/")[2].lower() == name]
