"""Cut recordings into episodes, and choose the series whose rows are their steps."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import median_low
from typing import Any

import numpy as np

from demoreel.dataset.guesses import Hint, is_whole_action, may_be_action
from demoreel.errors import Problem, listing
from demoreel.formats.folders import tables
from demoreel.formats.folders.findings import Findings
from demoreel.formats.folders.layout import compiled
from demoreel.formats.folders.lending import lend_to_arrays, lend_to_frames
from demoreel.formats.folders.metadata import IN_META, MOST_META_VALUES, span_bounds
from demoreel.formats.folders.numbering import counted_from, is_dense, rows_at, usual_origin
from demoreel.formats.folders.series import USUAL_EXTRA_ROWS, Episode, Recording, Series
from demoreel.formats.folders.times import has_pause, is_steady, slips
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
    cut, rows = findings.layout.cut, bounds.max(initial=0)
    long = {
        key: one for key, one in whole.series.items() if key not in (cut.ranges, cut.starts, cut.stops, cut.lengths)
    }
    each = {}
    if any(len(one) == rows for one in long.values()):  # the bounds count these rows, and so no others
        for key, one in list(long.items()):
            numbers = one.numbers if one.has_file_per_row else None
            count = len(one) if numbers is None else numbers.item(-1) - numbers.item(0) + 1
            if numbers is not None and count - rows in USUAL_EXTRA_ROWS and not bounds.min():
                long[key] = replace(one, numbers=numbers - numbers[0])  # files may count from 1, and rows do not
            elif count - rows not in USUAL_EXTRA_ROWS and (numbers is None or count > rows):
                del long[key]
                if one.is_small and len(one) == len(bounds):
                    each[key] = one.read()
                else:
                    _leave_uncut(findings, whole, key, rows)
    for number, (start, stop) in sorted(enumerate(bounds.tolist()), key=lambda item: item[1]):
        series, meta = {}, whole.meta | {key: values[number] for key, values in each.items()}
        for key, one in long.items():
            is_named = one.has_file_per_row and one.numbers is not None
            first, end = (one.numbers if is_named else np.arange(len(one))).searchsorted((start, stop))  # type: ignore[union-attr]
            if first < end:
                series[key] = one.take(np.arange(first, end))
        yield replace(whole, id=f"{whole.id}/{start}", series=series, meta=meta, span=(start, stop))


def _leave_uncut(findings: Findings, whole: Recording, key: str, rows: int) -> None:
    series = whole.series[key]
    if series.is_small and series.data.size <= MOST_META_VALUES and 2 * len(series) < rows:
        whole.meta[key] = series.read()
        findings.unread[key] = IN_META
        return
    path = findings.path(series)
    text = f"{key!r} is left out. {path} has {len(series):,} rows, and the episodes are cut out of {rows:,}."
    findings.unread[key] = "it cannot be lined up with the steps"
    findings.missing.append(Problem(text, "unread-field", file=path, field=key))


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
    lend_to_arrays(findings.layout, recordings)
    cameras = [key for key, own in by_key.items() if own[0].field.kind == "image" and rank(key)[0]]
    for key in [key for key, own in by_key.items() if own[0].field.is_picture]:
        lend_to_frames(findings.layout, key, lead, recordings)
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
    _count_lost_first_rows([one for one in episodes if not one.clock.has_file_per_row])
    streams = {series.stream for one in episodes for series in one.recording.series.values()}
    others = [one for one in recordings if any(_is_foreign(series, streams) for series in one.series.values())]
    if findings.is_inferred and others:
        finding = f"is not one dataset: {others[0].id} has other kinds of file than {episodes[0].recording.id}."
        raise findings.refuse(f"{finding} Open each alone.")
    return episodes


def _count_lost_first_rows(episodes: list[Episode]) -> None:
    """Find the tables that begin late, where most count their steps from 0 or 1, or their time from 0."""
    first_step = median_low([0 if one.numbers is None else one.numbers.item(0) for one in episodes] or [0])
    first_time = median_low([one.times.item(0) for one in episodes if one.times is not None] or [0])
    for one in episodes:
        if one.numbers is not None and first_step <= 1 and is_dense(one.numbers):
            one.lost_first = max(0, one.numbers.item(0) - first_step)
        elif one.numbers is None and one.times is not None and is_steady(one.times):
            gap = np.median(np.diff(one.times))
            one.lost_first = max(0, round((one.times[0] - first_time) / gap)) if first_time <= 2 * gap else 0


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
