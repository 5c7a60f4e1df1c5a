"""Line the series of each episode up with its steps.

Rows are matched by time where both sides have times, and otherwise by their numbers or their order. Where that could
shift a row, the series is left out.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from demoreel.dataset.field import TEXT_FIELD, Field, as_text
from demoreel.errors import Problem, counted
from demoreel.formats import alignment
from demoreel.formats.alignment import DAMAGED, EMPTY, PRESENT, STALE
from demoreel.formats.folders import files, tables
from demoreel.formats.folders.files import suffix_of
from demoreel.formats.folders.findings import Findings
from demoreel.formats.folders.layout import Spans, filled
from demoreel.formats.folders.mending import mark_cut
from demoreel.formats.folders.metadata import IN_META, MOST_META_VALUES, entry_of, span_bounds
from demoreel.formats.folders.numbering import counted_from, is_dense, is_gapless, rows_at, usual_origin
from demoreel.formats.folders.series import USUAL_EXTRA_ROWS, Episode, Lined, Series, holding
from demoreel.formats.folders.times import has_pause, is_other_clock, is_steady

_HOLD = "hold"  # in place of the key in `fill`


class Misfit(Exception):
    """A series cannot be lined up. The argument says why, as the end of a sentence about its file."""


def line_up(findings: Findings, key: str, episodes: list[Episode]) -> bool:
    """Line one key up in every episode, and tell whether it is a field."""
    having = [(one, one.recording.series[key]) for one in episodes if key in one.recording.series]
    if not having:
        return False
    if key == "index" and len(having) < len(episodes):  # pandas saves none for a table that has all its rows
        findings.unread[key] = "only some episodes have it"
        return False
    usual, origin = having[0][1], usual_origin([series for _, series in having])
    allowed = findings.stream(usual).extra_rows or USUAL_EXTRA_ROWS
    extras = Counter(len(series) - len(one) for one, series in having if is_gapless(series, origin))
    extra = max(allowed, key=lambda own: (extras[own], own == 0))
    if findings.is_inferred and extras[extra] < 2 and usual.file != having[0][0].clock.file:
        extra = 0  # one episode does not show that a last frame after the last action is the recorder's habit
    misfits, short = [], 0
    for episode, series in having:
        try:
            lined = episode.lined[key] = _lined(findings, series, episode, origin, allowed, extra)
            if not extra and len(lined.rows) > len(episode):  # unlike other episodes
                _distrust_last_row(findings, episode, series)
            short += lined.by == "row" and lined.rows.item(-1) < 0 and len(series) < len(episode.clock)
        except Misfit as misfit:
            path, steps = findings.path(series), f"{counted(len(episode), 'step')} of {findings.path(episode.clock)}"
            text = f"{path} cannot be lined up with the {steps}: {key!r} {misfit}."
            code = "short-video" if series.holder == "video" and len(series) < len(episode) else "wrong-rows"
            episode.lined[key] = Problem(text, code, file=path, episode=episode.recording.id, field=key)
            misfits.append((episode, series))
    is_fixed = len({len(series) for _, series in having}) == 1
    fitting = len(having) - len(misfits) - (0 if findings.stream(usual).step else short)
    if 2 * fitting > len(having) or (
        2 * fitting == len(having) and not (is_fixed and _may_be_setting(findings, usual))
    ):
        for episode, series in misfits:
            _distrust_last_row(findings, episode, series)
        for episode in episodes:
            if key not in episode.lined:
                episode.lined[key] = findings.lack(episode.recording, key, usual)
        return True
    reason = next((own for one, _ in having if isinstance(own := one.lined[key], Problem)), None)
    for episode, series in having:
        del episode.lined[key]
        if _may_be_setting(findings, series):
            episode.recording.meta[key] = series.read()
    is_list = usual.field.kind == "text" or all(2 * len(series) < len(one) for one, series in having)
    if (_may_be_setting(findings, usual) and (is_fixed or is_list or not findings.is_inferred)) or (
        len(usual) == 1 and usual.is_small
    ):
        findings.unread[key] = IN_META
        for episode, series in having if len(usual) == 1 else ():
            episode.recording.meta[key] = series.read()[0] if len(series) == 1 else series.read()
        return False
    for episode, series in misfits:
        _distrust_last_row(findings, episode, series)
    episode, series = having[0]
    why = reason or f"{findings.path(series)} has {counted(len(series), 'row')} for {counted(len(episode), 'step')}."
    findings.unread[key] = "it cannot be lined up with the steps"
    if not tables.is_bookkeeping(key):
        findings.missing.append(
            Problem(f"{key!r} is left out. {why}", "unread-field", file=findings.path(series), field=key)
        )
        findings.wants_layout = True
    return False


def _may_be_setting(findings: Findings, series: Series) -> bool:
    is_table = suffix_of(findings.listing.names[series.file]) in files.ROWS
    is_stream = series.has_file_per_row or series.times is not None or (is_table and len(series) > 4)
    return series.is_small and not is_stream and series.data.size <= MOST_META_VALUES


def _distrust_last_row(findings: Findings, episode: Episode, misfit: Series) -> None:
    """A table with no line end, and fewer rows than another stream, may have been cut inside its last number."""
    for series in [one for one in episode.recording.series.values() if one.may_be_cut and len(one) < len(misfit)]:
        mark_cut(series, findings.listing)


def _lined(
    findings: Findings, series: Series, episode: Episode, origin: int | None, allowed: Sequence[int], extra: int
) -> Lined:
    clock, stream, by = episode.clock, findings.stream(series), "row"
    same_rows = len(series) == len(clock) and (
        series is clock
        or (series.times is not None and clock.times is not None and np.array_equal(series.times, clock.times))
        or (series.times is not None and clock.times is not None and is_other_clock(series.times, clock.times))
        or ((series.file, series.stream) == (clock.file, clock.stream) and series.times is None)
    )
    if same_rows:
        rows = episode.own_rows
    elif series.times is not None and episode.times is not None:
        return _by_time(findings, series, episode.times)
    elif stream.time and series.times is None and episode.times is not None:
        raise Misfit(f"has {counted(len(series), 'row')}, and not as many times")
    elif stream.step and series.numbers is not None and len(series) != len(episode):
        wanted = np.arange(len(episode)) if episode.numbers is None else episode.numbers
        if not np.isin(series.numbers, wanted).all():
            raise Misfit("names steps that the episode does not have")
        return _filled(findings, series, rows_at(series.numbers, wanted), episode)
    elif "unknown" in (series.order, clock.order):
        path = findings.path(series if series.order == "unknown" else clock)
        raise Misfit(f"could shift, as {path} is out of order. Sort it and number it anew, or add a column 'step'")
    elif _may_shift_by_repeat(series, clock, extra):
        raise Misfit(
            f"could shift, as {findings.path(series if series.order == 'repeats' else clock)} has a step twice"
        )
    else:
        rows = _by_row(series, episode, origin, allowed, extra)
        is_odd = len(rows) > len(episode) + extra and allowed is USUAL_EXTRA_ROWS and not findings.layout.name
        if is_odd and not _lacks_no_step(episode):
            raise Misfit(
                "has a row more, and no times or numbers that tell which. If it is the last, give the layout's stream "
                "extra_rows = [0, 1]"
            )
        if (
            skips_first_row(episode, series, rows)
            and not extra
            and findings.is_inferred
            and len(findings.gatherer.recordings) > 1
        ):
            raise Misfit("has a row more than in other episodes, and its numbers start before those of the steps")
        if not findings.stream(clock).by and _contradicts_numbers(series, episode, rows):
            raise Misfit("has only some of the steps' numbers, so its order and its numbers disagree")
    status = np.where(rows < 0, DAMAGED, PRESENT if series.status is None else series.status[rows])
    return Lined(series, rows, status, by)


def _by_time(findings: Findings, series: Series, steps: np.ndarray) -> Lined:
    series = series.take(np.argsort(series.times, kind="stable"))  # type: ignore[arg-type]
    rule = alignment.Rule(findings.layout.align_by, findings.layout.align_tolerance)
    rule = rule.for_field(series.field.kind if series.is_small else "image", series.field.dtype)
    states = np.zeros(len(series), np.uint8) if series.status is None else series.status
    if series.times is not None and _is_one_of_a_log(series.times, states != EMPTY):
        states = np.where(states == EMPTY, alignment.UNMENTIONED, states)
    picks = alignment.pick(series.times, states, alignment.Steps(steps), rule)  # type: ignore[arg-type]
    if (picks.status == STALE).all():
        raise Misfit("has no time near theirs, as if it came from another clock")
    if rule.method != "interpolate":
        return Lined(series, picks.first, picks.status, "time")
    values, status = alignment.take(series.read(), [picks])
    return Lined(holding(series, values), np.arange(len(steps)), status, "time")


def _is_one_of_a_log(times: np.ndarray, has_value: np.ndarray) -> bool:
    """Whether a key has values all along, but only in its own rows of a log that has a row for each message."""
    own = times[has_value]
    if not 3 < len(own) <= (len(times) + 1) // 2 or alignment.even_rate(gaps := np.diff(own)) is None:
        return False
    return bool(np.ptp(times) - np.ptp(own) < 2 * np.median(gaps))


def _filled(findings: Findings, series: Series, rows: np.ndarray, episode: Episode) -> Lined:
    """A sparse series has no value at some steps, or takes that of the stream's `fill`, or keeps its last."""
    if findings.stream(series).fill == _HOLD:
        return Lined(series, np.maximum.accumulate(rows).clip(0), np.zeros(len(rows), np.uint8), "step number")
    other = episode.recording.series.get(filled(findings.stream(series).fill, series.values))
    if (
        other
        and series.is_small
        and other.is_small
        and (len(other), other.field.shape) == (len(rows), series.field.shape)
    ):
        values = other.read().astype(np.result_type(other.field.dtype, series.field.dtype))
        values[rows >= 0] = series.read()[rows[rows >= 0]]
        return Lined(holding(series, values), np.arange(len(rows)), np.zeros(len(rows), np.uint8), "step number")
    return Lined(series, rows, np.where(rows < 0, EMPTY, PRESENT), "step number")


def _by_row(
    series: Series, episode: Episode, origin: int | None, allowed: Sequence[int], usual_extra: int
) -> np.ndarray:
    """Return each step's row, and any row after the last step. A step with no row has -1."""
    steps, numbers, own = len(episode), episode.numbers, series.numbers
    if episode.lost_first and numbers is not None and is_gapless(series, origin):
        first = numbers.item(0) - episode.lost_first
        if len(series) == numbers[-1] - first + 1 + usual_extra and (own is None or own[0] >= first):
            return np.append(numbers - first, np.arange(len(series) - usual_extra, len(series))[:1])
    clock_skips = numbers is not None and is_dense(numbers) and numbers[-1] - numbers[0] >= steps
    if own is not None and numbers is not None:
        rows = rows_at(own, numbers)
        if (rows >= 0).all() and (
            clock_skips or len(series) - steps in allowed or (len(series) > steps and not is_dense(numbers))
        ):
            is_last_extra = len(series) == steps + 1 and rows[-1] == steps - 1
            return np.append(rows, steps) if is_last_extra else rows
        if not is_dense(own) and not is_dense(numbers) and np.isin(own, numbers).all():
            return rows
        if clock_skips and not np.isin(own, numbers).all():
            raise Misfit("is numbered differently, and the steps' numbers have a gap, so rows could shift")
        if clock_skips:
            return rows
    if clock_skips and numbers is not None and own is None and len(series) - (numbers[-1] - numbers[0] + 1) == 0:
        return numbers - numbers[0]
    places = np.arange(len(series)) if own is None else counted_from(own, origin)
    extra = places.item(-1) + 1 - steps
    if places[-1] + 1 > len(series) or (extra < 0 and extra not in allowed and own is not None and origin is not None):
        may_lack_first = origin is None and extra < usual_extra
        if extra > usual_extra or may_lack_first or not is_dense(own):  # type: ignore[arg-type]
            raise Misfit(f"has {counted(len(series), 'row')} with a gap in their numbers, so rows could shift")
        return rows_at(places, np.arange(steps + max(extra, 0)))
    if extra not in allowed:
        raise Misfit(f"has {counted(len(series), 'row')}, and no times or numbers that tell which is which")
    if extra != usual_extra and allowed is USUAL_EXTRA_ROWS:
        # One side has lost a row. That is harmless only if it was the last.
        if extra > usual_extra and has_pause(episode.times):
            raise Misfit("has a row more, and the steps' times have a gap, so rows could shift")
        if extra < usual_extra and (own is None or origin is None):
            raise Misfit("has a row less than in other episodes, and no times or numbers that tell which")
    return np.arange(steps + min(extra, 1))


def counts_all_steps(episode: Episode) -> bool | None:
    """Whether the steps' own numbers show that none was lost, or None without any. pandas counts its index anew."""
    numbers, clock = episode.numbers, episode.clock
    if episode.lost_first:
        return False
    if numbers is not None and (clock.order == "by step" or clock.has_file_per_row) and numbers[0] <= 1:
        return bool(counted_from(numbers, None)[-1] + 1 == len(numbers))
    return None


def skips_first_row(episode: Episode, series: Series, rows: np.ndarray) -> bool:
    """Whether the numbers put a series' one extra row before the first step, and not after the last."""
    return bool(rows[0] == 1 and len(series) == len(episode) + 1 and not episode.lost_first)


def _lacks_no_step(episode: Episode) -> bool:
    return is_steady(episode.times) if (is_whole := counts_all_steps(episode)) is None else is_whole


def _may_shift_by_repeat(series: Series, clock: Series, extra: int) -> bool:
    """Whether a row that was written twice may be why two series differ in length otherwise than they usually do."""
    if "repeats" in (series.order, clock.order):
        return len(series) != len(clock) or bool(extra)
    is_short = len(series) < len(clock) + extra and is_gapless(series, None)
    return is_short and clock.times is not None and not np.diff(clock.times).all()


def _contradicts_numbers(series: Series, episode: Episode, rows: np.ndarray) -> bool:
    """Whether a table names files by numbers that are no count of its rows, and `rows` would give it other files."""
    own, numbers = series.numbers, episode.numbers
    if own is None or numbers is None or numbers[0] <= 1 or episode.clock.has_file_per_row or rows[0] < 0:
        return False
    return bool(series.has_file_per_row and own[rows[0]] != numbers[0] and 2 * np.isin(numbers, own).sum() > len(own))


def trim(episode: Episode, keys: list[str]) -> None:
    """Leave out the steps at either end for which a stream has not yet begun, or has already ended."""
    first, stop = 0, len(episode)
    for lined in [own for key in keys if isinstance(own := episode.lined[key], Lined)]:
        stop = min(stop, len(lined.rows))
        if lined.by == "time" and episode.times is not None:
            first, stop = alignment.trim_ragged_ends(episode.times, lined.status == STALE, first, stop)
    episode.kept = (
        slice(first, stop)
        if first < stop
        else slice(0, min(len(own.rows) for own in episode.lined.values() if isinstance(own, Lined)))
    )


def add_spans(spans: Spans, episodes: list[Episode], keys: list[str]) -> list[str]:
    """Make a field of texts, each of which holds for a stretch of steps."""
    for episode in episodes:
        recording, texts = episode.recording, np.full(len(episode), "", object)
        is_named = episode.numbers is not None and episode.clock.has_file_per_row
        numbers = episode.numbers if is_named else np.arange(len(episode)) + (recording.span or (0,))[0]
        bounds, words = span_bounds(spans, recording), entry_of(recording, spans.text)
        if bounds is not None and words is not None and len(words) == len(bounds):
            places = numbers.searchsorted(bounds)  # type: ignore[union-attr]
            for number in np.flatnonzero(places[:, 0] < places[:, 1]).tolist():
                texts[slice(*places[number])] = as_text(words[number])
        series = Series(TEXT_FIELD, "values", texts, episode.clock.file)
        episode.lined[spans.key] = Lined(series, np.arange(len(texts)), np.zeros(len(texts), np.uint8), "spans")
    return [spans.key] * (spans.key not in keys)


def add_times(episodes: list[Episode], keys: list[str]) -> str | None:
    """Return the key of the steps' times in seconds. Times in any other form stay as they are, beside it."""
    if not all(one.times is not None for one in episodes):
        return None
    first = episodes[0]
    for key in [key for key in keys if tables.is_bookkeeping(key)]:
        if isinstance(own := first.lined[key], Lined) and own.by == "row" and own.series.field.dtype.kind == "f":
            values = own.series.read().reshape(-1)
            if len(values) == len(first) and np.allclose(values, first.times / 1e9, 0, 1e-6):  # type: ignore[operator]
                return key
    key = next(name for name in ("timestamp", "time", "seconds", "step_seconds") if name not in keys)
    for episode in episodes:
        whole, rest = np.divmod(episode.times, 10**9)  # type: ignore[arg-type]
        series = Series(Field((), np.dtype(np.float64)), "values", whole + rest / 1e9, episode.clock.file)
        status = np.where(episode.own_rows < 0, EMPTY, PRESENT)
        episode.lined[key] = Lined(series, np.arange(len(episode)), status, "clock")
    keys.append(key)
    return key
