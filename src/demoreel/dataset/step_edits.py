"""Edits that leave out steps: trimming and resampling. Episodes outside the selection stay as they are."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from demoreel.dataset.edited_meta import with_rate, without_statistics
from demoreel.dataset.episode import EpisodeView
from demoreel.dataset.field import PERSISTENT, TEXT_FIELD
from demoreel.dataset.idle import moving
from demoreel.dataset.mapped_columns import KeptSteps, cut
from demoreel.dataset.source import Source
from demoreel.dataset.step_fields import Restamped, accumulated, with_kept_steps
from demoreel.dataset.view import View
from demoreel.errors import DataError, Problem, counted, listing

_SLACK = 1e-3  # of a step or a rate, which may have been measured or rounded
_STEP_COUNTS = ("length", "num_samples", "num_steps", "elapsed_steps", "episode_length", "episode_len")


@dataclass(frozen=True)
class TrimEnds:
    first: int
    last: int

    def apply(self, data: View) -> Source:
        if short := [episode.id for episode in data if len(episode) <= self.first + self.last]:
            raise ValueError(
                f"Trimming {self.first} and {self.last} steps leaves nothing of {counted(len(short), 'episode')} of "
                f"{data.path}: {listing(short)}. Trim less, or drop {'it' if len(short) == 1 else 'them'}."
            )
        spans = {episode.number: (self.first, len(episode) - self.last) for episode in data}
        return _trimmed(data.source, spans, f"The first {self.first} and last {self.last} steps were trimmed.")


@dataclass(frozen=True)
class TrimEach:
    spans: tuple[tuple[int, int, int], ...]  # episode number, start and stop

    def apply(self, data: View) -> Source:
        spans = {episode: (start, stop) for episode, start, stop in self.spans}
        return _trimmed(data.source, spans, f"Marks trimmed {counted(len(spans), 'episode')}.")


@dataclass(frozen=True)
class TrimIdle:
    key: str
    tolerance: float

    def apply(self, data: View) -> Source:
        field = data.fields[self.key]
        if field.kind != "numeric" or field.dtype.kind not in "buif":
            raise ValueError(f"Idle ends are found from a field of numbers, and {self.key!r} is {field.kind}.")
        spans, still = {}, []
        for episode in data:
            values = episode[self.key][: len(episode)].reshape(len(episode), -1).astype(np.float64)
            steps = np.flatnonzero(moving(values, self.tolerance, ends_only=True))
            if len(steps):
                spans[episode.number] = steps.item(0), steps.item(-1) + 1
            else:
                still.append(episode.id)
        note = f"The ends at which {self.key!r} stands still were trimmed."
        return _trimmed(data.source, spans, note + f" It never moves in {listing(still)}, left whole." * bool(still))


@dataclass(frozen=True)
class Resample:
    fps: float

    def apply(self, data: View) -> Source:
        source = data.source
        if source.time_key is None and source.fps is None:
            raise ValueError(f"{data.path} has neither timestamps nor a rate to resample from. Open it with fps=...")
        steps, periods = [np.arange(length) for length in source.lengths.tolist()], []
        for episode in data:
            times = _seconds(data, episode)
            if (intervals := np.diff(times)).any():
                periods.append(float(np.median(intervals[intervals > 0])))
                steps[episode.number] = _nearest_to_ticks(times, periods[-1], self.fps)
            else:
                steps[episode.number] = np.zeros(1, np.int64)
        if (rate := 1 / float(np.median(periods)) if periods else source.fps) and self.fps > rate * (1 + _SLACK):
            raise ValueError(
                f"{data.path} has {rate:.5g} steps per second, and {self.fps:g} would need values that were never "
                "recorded. Choose a lower rate."
            )
        lengths = np.array([len(own) for own in steps], np.int64)
        kept = KeptSteps(source.lengths, np.zeros_like(lengths), source.lengths, lengths, np.concatenate(steps))
        summed = accumulated(data, steps)
        note = f"It was resampled to {self.fps:g} fps by leaving out steps."
        note += f" The deltas of {listing(list(summed))} were added up." * bool(summed)
        source = replace(source, columns={**source.columns, **summed})
        fewer = _with_steps(source, kept, note, self.fps)
        return replace(fewer, fps=self.fps, meta=lambda episode: with_rate(fewer.meta(episode), self.fps))


def _seconds(data: View, episode: EpisodeView) -> np.ndarray:
    """Since the episode's first step."""
    if (times := episode.timestamps) is None:
        assert data.fps is not None
        return np.arange(len(episode)) / data.fps
    if not np.isfinite(times).all() or (np.diff(times) < 0).any() or (len(times) > 1 and times[0] == times[-1]):
        raise DataError(
            f"{data.path}: {data.source.time_key!r} of episode {episode.id} runs backwards, stands still or is not a "
            "number. Drop the episode, or drop that field to resample by the rate."
        )
    return times - times[0]


def _nearest_to_ticks(times: np.ndarray, period: float, fps: float) -> np.ndarray:
    """The steps that are the nearest to some multiple of 1 / fps; of two as near, the earlier."""
    midpoints = (times + np.append(times[1:], times[-1] + period)) / 2
    ticks_passed = np.floor((midpoints + _SLACK * period) * fps)
    return np.flatnonzero(np.diff(ticks_passed, prepend=-1))


def _trimmed(source: Source, spans: dict[int, tuple[int, int]], note: str) -> Source:
    firsts, stops = np.zeros(len(source.ids), np.int64), source.lengths.astype(np.int64)
    for episode, span in spans.items():
        firsts[episode], stops[episode] = span
    return _with_steps(source, KeptSteps(source.lengths, firsts, stops, stops - firsts), note)


def _with_steps(source: Source, kept: KeptSteps, note: str, fps: float | None = None) -> Source:
    columns = {
        key: cut(column, kept) if key == source.time_key else with_kept_steps(key, column, kept)
        for key, column in source.columns.items()
    }
    if PERSISTENT in columns and columns[PERSISTENT].field == TEXT_FIELD and source.fps:
        columns[PERSISTENT] = Restamped(columns[PERSISTENT], kept, source.fps, fps or source.fps)
    meta = _recounting(source.meta, kept)
    return replace(source, lengths=kept.lengths, columns=columns, meta=meta, notes=[*source.notes, Problem(note)])


def _recounting(meta: Callable[[int], dict[str, Any]], kept: KeptSteps) -> Callable[[int], dict[str, Any]]:
    def recounted(episode: int) -> dict[str, Any]:
        stored, before, after = meta(episode), kept.before.item(episode), kept.lengths.item(episode)
        if before == after:
            return stored
        counts = [key for key in _STEP_COUNTS if isinstance(stored.get(key), Integral) and stored[key] == before]
        return without_statistics(stored) | {key: type(stored[key])(after) for key in counts}

    return recounted
