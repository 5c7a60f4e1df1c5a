"""Settle what a table without names leaves open: whether 0, 1, 2 is its header, and its first column a clock."""

from collections import Counter
from dataclasses import replace

import numpy as np

from demoreel.dataset.guesses import is_named_action
from demoreel.errors import DamageError, Problem
from demoreel.formats.alignment import even_rate
from demoreel.formats.folders.files import suffix_of
from demoreel.formats.folders.gathering import Gatherer
from demoreel.formats.folders.series import Series, series_by_key
from demoreel.formats.folders.tables import LEAST_COUNTED, is_bookkeeping
from demoreel.formats.folders.times import as_nanoseconds

_WIDEST_BY_CHANCE = 2  # a first row of 0, or of 0 and 1, is common in counters and flags
_LEAST_UPTIME = 100  # seconds, as `time.monotonic` gives them
_LONGEST_START = 5  # in steps: a recorder's first may come late


def settled_headers(gatherer: Gatherer) -> dict[int, bool]:
    """Return the `numbered_header` of each stream that must be read again. One that stays in doubt is left out."""
    settled = {}
    for number, stream in enumerate(gatherer.layout.stream):
        tops = gatherer.tops.get(stream.files, {})
        counts = Counter(top.kind for top in tops.values())
        if stream.numbered_header is not None or not (counts["doubtful"] or counts["numbers"]):
            continue
        width = max(top.width for top in tops.values())
        if width > _WIDEST_BY_CHANCE and counts["doubtful"] + counts["numbers"] > max(1, counts["none"]):
            is_header: bool | None = True
        elif counts["none"]:  # the same recorder began another table with a row
            is_header = bool(counts["numbers"]) and width > _WIDEST_BY_CHANCE
        else:
            is_header = bool(counts["numbers"] or counts["names"]) or _by_other_streams(gatherer, number)
        if is_header is None:
            why = (
                f"starts with {','.join(map(str, range(width)))}, which may be a header or a row. Save it with names "
                "for its columns, or give its stream numbered_header = true or false in a layout file."
            )
            _leave_out(gatherer, number, min(tops), why, "its first row may be a header")
        elif counts["doubtful" if is_header else "numbers"]:
            settled[number] = is_header
    return settled


def _by_other_streams(gatherer: Gatherer, number: int) -> bool | None:
    """Go by the recorder's other tables, or by the actions. Frames tell nothing, as there is often one more."""
    pattern = gatherer.layout.stream[number].files
    others = {top.kind for own, tops in gatherer.tops.items() if own != pattern for top in tops.values()}
    if suffix_of(pattern) == ".txt":  # which is NumPy's habit
        return False
    if others in ({"numbers"}, {"none"}):
        return others == {"numbers"}
    more = {
        len(own) - len(actions)
        for recording in gatherer.recordings.values()
        for own in recording.series.values()
        for key, actions in recording.series.items()
        if own.stream == number != actions.stream and is_named_action(key)
    }
    return False if more == {0} else None


def take_out_clocks(gatherer: Gatherer, proposal: str) -> list[Problem]:
    """Take a first column of times or steps out of tables without names, and return a note for each.

    A scripted motion may rise as evenly as a clock. Where nothing tells them apart, a layout that was worked out, and
    so has a `proposal`, leaves the table out.
    """
    by_key = {} if gatherer.layout.facts else series_by_key(list(gatherer.recordings.values()))
    rising = {key: own for key, own in by_key.items() if all(_is_bare(gatherer, one) for one in own) and _rise(own)}
    firsts = {key: np.concatenate([one.data[:, 0] for one in own]) for key, own in rising.items()}
    notes = []
    for key, own in rising.items():
        gap = np.median(np.concatenate([np.diff(one.data[:, 0]) for one in own]))
        are_steps = gap == 1 and not (firsts[key] % 1).any()
        is_shared = sum(np.array_equal(firsts[key], other) for other in firsts.values()) > 1
        if (gap < 1 or are_steps) and (is_shared or (len(own) > 1 and any(map(_goes_up_and_down, own)))):
            for one in own:
                first, one.data = one.data[:, 0], one.data[:, 1:]
                one.field = replace(one.field, shape=one.data.shape[1:])
                if are_steps:
                    one.numbers, one.order = first.astype(np.int64), "by step"
                else:
                    one.times = as_nanoseconds(first, "s")
            meaning = "step's number" if are_steps else "time in seconds"
            notes.append(Problem(f"The first column of {key!r} is taken for the {meaning}."))
        elif proposal:
            why = (
                "has no header, and its first column rises like a clock. If it is one, start each such table with "
                f"names, such as time,x,y,z or time_ms,x,y,z. If not, use the layout as it is.{proposal}"
            )
            _leave_out(gatherer, own[0].stream, own[0].file, why, "its first column may be a clock")
    return notes


def _is_bare(gatherer: Gatherer, series: Series) -> bool:
    """Whether a series is all of a table of several floats that has no names, times or step numbers."""
    top = gatherer.tops.get(gatherer.layout.stream[series.stream].files, {}).get(series.file)
    is_plain = series.holder == "values" and series.times is None and series.numbers is None
    return bool(top and top.kind != "names" and is_plain and series.data.dtype.kind == "f" and series.data.ndim == 2)


def _rise(own: list[Series]) -> bool:
    """Whether the first column rises in every episode, and in most of them as a clock or a counter does."""
    long = [one.data for one in own if len(one) >= LEAST_COUNTED]
    never_falls = not any((np.diff(one.data[:, 0]) <= 0).any() for one in own)
    return never_falls and 2 * sum(map(_starts_with_clock, long)) > len(long)


def _starts_with_clock(rows: np.ndarray) -> bool:
    """A clock counts from 0, or from the machine's start with a loop's jitter. No other column keeps its pace."""
    gaps = np.diff(rows, axis=0)
    own, usual = gaps[:, 0], np.median(gaps[:, 0])
    is_uptime = rows[0, 0] > _LEAST_UPTIME and usual < 1 and not np.allclose(own, usual, 1e-4)
    has_twin = np.isclose(gaps[:, 1:], gaps[:, :1], 1e-3).all(axis=0).any()
    return bool((0 <= rows[0, 0] <= _LONGEST_START * usual or is_uptime) and not has_twin and even_rate(own))


def _goes_up_and_down(series: Series) -> bool:
    gaps = np.diff(series.data[:, 1:], axis=0)
    return bool(((gaps > 0).any(axis=0) & (gaps < 0).any(axis=0)).any())


def _leave_out(gatherer: Gatherer, number: int, file: int, why: str, in_short: str) -> None:
    """Leave a stream out, or refuse the dataset if that is its action or all that it has."""
    keys = {key for one in gatherer.recordings.values() for key, own in one.series.items() if own.stream == number}
    others = {key for one in gatherer.recordings.values() for key, own in one.series.items() if own.is_small} - keys
    path = gatherer.listing[file].path
    text = f"{path} {why}"
    if any(map(is_named_action, keys)) or all(map(is_bookkeeping, others)):
        raise DamageError(text, "bad-metadata", file=path)
    for key in sorted(keys):
        gatherer.unread[key] = in_short
        gatherer.problems.append(Problem(f"{key!r} is left out. {text}", "unread-field", file=path, field=key))
        for recording in gatherer.recordings.values():
            recording.series.pop(key, None)
