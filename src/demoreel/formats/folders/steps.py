"""Cut recordings into episodes, and choose the series whose rows are their steps."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import median_low
from typing import Any

import numpy as np

from demoreel.dataset.guesses import Hint, is_whole_action, may_be_action, words_of
from demoreel.errors import Problem, listing
from demoreel.formats.folders import tables
from demoreel.formats.folders.findings import Findings
from demoreel.formats.folders.layout import compiled
from demoreel.formats.folders.metadata import span_bounds
from demoreel.formats.folders.numbering import counted_from, is_dense, is_gapless, rows_at, usual_origin
from demoreel.formats.folders.series import USUAL_EXTRA_ROWS, Episode, Recording, Series
from demoreel.formats.folders.times import has_pause, slips
from demoreel.storage import limits


def cut_apart(findings: Findings, whole: Recording) -> Iterator[Recording]:
    if findings.layout.cut is None:
        yield whole
        return
    bounds = span_bounds(findings.layout.cut, whole)
    if bounds is None:
        text = f"{whole.id} is left out, as nothing says where its episodes lie."
        findings.missing.append(Problem(text, "bad-metadata", episode=whole.id))
        return
    cut = findings.layout.cut
    long = {key: one for key, one in whole.series.items() if key not in (cut.ranges, cut.starts, cut.stops)}
    for start, stop in sorted(bounds.tolist()):
        series = {}
        for key, one in long.items():
            is_named = one.has_file_per_row and one.numbers is not None
            first, end = (one.numbers if is_named else np.arange(len(one))).searchsorted((start, stop))  # type: ignore[union-attr]
            if first < end:
                series[key] = one.take(np.arange(first, end))
        yield replace(whole, id=f"{whole.id}/{start}", series=series, meta=dict(whole.meta), span=(start, stop))


def choose_clock(findings: Findings, recordings: list[Recording], by_key: dict[str, list[Series]]) -> str:
    """Choose the series that gives the steps: a camera that has times, as in a bag, or else the action."""
    if not by_key:
        raise findings.refuse(f"has no episode with steps.{findings.unmatched()}")
    for pattern in findings.layout.steps_from:
        if keys := list(filter(compiled(pattern).fullmatch, sorted(by_key))):
            return max(keys, key=lambda key: len(by_key[key]))
    if findings.layout.steps_from:
        raise findings.refuse(
            f"has no {findings.layout.steps_from[0]!r} for steps_from. It has {listing(list(by_key))}."
        )

    def rank(key: str) -> tuple[Any, ...]:
        own = by_key[key]
        length, is_numeric = median_low(map(len, own)), own[0].field.kind == "numeric"
        is_action = is_numeric and not tables.is_bookkeeping(key) and may_be_action(key) and "nam" not in key
        is_common = 2 * len(own) >= max(map(len, by_key.values()))
        is_robot = is_numeric and bool(Hint.ROBOT.search(key))
        return (
            is_common,
            length > 1,
            is_whole_action(key),
            is_action,
            (is_numeric and length > 16) or is_robot,
            length,
            is_numeric,
        )

    lead = max(by_key, key=rank)
    cameras = [key for key, own in by_key.items() if own[0].field.kind == "image" and rank(key)[0]]
    for key in [key for key, own in by_key.items() if own[0].field.is_picture]:
        _borrow_times(key, lead, recordings)
    if by_key[lead][0].times is None:
        return lead
    timed = [key for key in sorted(cameras) if by_key[key][0].times is not None]
    # With a frame for each row, one loop wrote both, and every row stays a step.
    is_apart = [_differ_in_length(key, lead, recordings) or _drops_frames(key, lead, recordings) for key in timed]
    # Frames that only the table's own times would leave out are lined up with it by row.
    has_untimed = any(by_key[key][0].times is None for key in cameras)
    return timed[0] if any(is_apart) and not has_untimed else lead


def episodes_of(findings: Findings, recordings: list[Recording], key: str, clocks: list[Series]) -> list[Episode]:
    episodes, origin = [], usual_origin(clocks)
    for recording in recordings:
        if (clock := recording.series.get(key)) is None:
            findings.missing += _without_steps(findings, recording, key, clocks[0])
            continue
        rows, numbers = np.arange(len(clock)), clock.numbers
        if (
            clock.has_file_per_row
            and numbers is not None
            and (recording.span or clock.times is None or is_dense(numbers))
        ):
            places = numbers - recording.span[0] if recording.span else counted_from(numbers, origin)
            count = recording.span[1] - recording.span[0] if recording.span else places.item(-1) + 1
            limits.require_within(findings.path(clock), "steps", count, limits.MAX_EPISODE_STEPS)
            if count > len(clock):  # a step whose file is lost stays a step, so that no other moves
                rows, stride = (
                    rows_at(places, np.arange(count)),
                    1 if len(numbers) < 2 else (numbers[-1] - numbers[0]) // (places[-1] - places[0]),
                )
                numbers = numbers[0] + (np.arange(count) - places[0]) * stride
        times = None if clock.times is None else clock.times[np.maximum.accumulate(rows).clip(0)]
        episodes.append(Episode(recording, clock, rows, numbers, times))
    streams = {series.stream for one in episodes for series in one.recording.series.values()}
    others = [one for one in recordings if any(_is_foreign(series, streams) for series in one.series.values())]
    if findings.is_inferred and others:
        finding = f"is not one dataset: {others[0].id} has other kinds of file than {episodes[0].recording.id}."
        raise findings.refuse(f"{finding} Open each alone.")
    return episodes


def _without_steps(findings: Findings, recording: Recording, key: str, usual: Series) -> Iterator[Problem]:
    fault = findings.lack(recording, key, usual)
    yield fault.replace(text=f"{recording.id} is left out: {fault}", episode=recording.id)


def _is_foreign(series: Series, streams: set[int]) -> bool:
    """Whether a series of measurements comes from none of these streams."""
    return series.stream not in streams and series.field.dtype.kind == "f" and len(series) > 1


def _differ_in_length(key: str, other: str, recordings: list[Recording]) -> bool:
    """Whether two series have different numbers of rows in most episodes."""
    both = [one.series for one in recordings if key in one.series and other in one.series]
    return 2 * sum(len(own[key]) != len(own[other]) for own in both) > len(both)


def _drops_frames(key: str, lead: str, recordings: list[Recording]) -> bool:
    """Whether a camera has as many frames as there are rows in some episode, although it dropped one."""
    both = [(one.series[key], one.series[lead]) for one in recordings if key in one.series and lead in one.series]
    return any(len(own) == len(rows) and has_pause(own.times) and slips(own.times, rows.times) for own, rows in both)


def _borrow_times(key: str, lead: str, recordings: list[Recording]) -> None:
    """Give frames that do not match the steps by row the times of the one table that has a row for each of them."""
    having = [one for one in recordings if key in one.series and lead in one.series]
    if not having or any(one.series[key].times is not None or one.series[lead].times is None for one in having):
        return
    fits = all(len(one.series[key]) - len(one.series[lead]) in USUAL_EXTRA_ROWS for one in having)
    lent = []
    for recording in having:
        frames = recording.series[key]
        tables_ = {
            one.file: (name, one)
            for name, one in recording.series.items()
            if one.times is not None and len(one) == len(frames) and one.is_small
        }
        tables_.pop(recording.series[lead].file, None)
        named = [
            one
            for name, one in tables_.values()
            if key.lower() in name.lower() or (words_of(name) >= words_of(key) and not any(map(str.isdigit, key)))
        ]
        lenders = named if named or fits else [one for _, one in tables_.values()]
        if len(lenders) == 1 and is_gapless(frames, None):
            lent.append((frames, lenders[0].times, recording.series[lead].times))
    # Counts that fit prove nothing where the camera's own times show that it dropped a frame.
    if not fits or any(slips(times, steps) for _, times, steps in lent):
        for frames, times, _ in lent:
            frames.times = times
