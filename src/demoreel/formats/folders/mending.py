"""Mend what saving did to a table: a clock without a name, rows out of order, and a last row that was cut."""

from dataclasses import replace

import numpy as np

from demoreel.errors import Problem
from demoreel.formats.alignment import even_rate
from demoreel.formats.folders import tables
from demoreel.formats.folders.files import Listing
from demoreel.formats.folders.findings import Findings
from demoreel.formats.folders.series import Recording, Series, series_by_key
from demoreel.formats.folders.times import as_nanoseconds, order_of


def take_out_clocks(findings: Findings, recordings: list[Recording]) -> None:
    """In tables without a header, take a first column for times if it counts seconds from 0 in every episode."""
    for key, own in series_by_key(recordings).items() if not findings.layout.facts else ():
        is_bare = all(findings.gatherer.tops.get(findings.stream(one).files) and one.field.names is None for one in own)
        if is_bare and len(own) > 1 and all(map(_starts_with_seconds, own)):
            for one in own:
                one.times, values = as_nanoseconds(one.data[:, 0], "s"), one.data[:, 1:]
                one.field, one.data = replace(one.field, shape=values.shape[1:]), values
            findings.notes.append(Problem(f"The first column of {key!r} is taken for the time in seconds."))


def _starts_with_seconds(series: Series) -> bool:
    """Whether the first column rises evenly from 0, as no command or reading does while the others go up and down."""
    data = series.data
    if series.holder != "values" or series.times is not None or data.dtype.kind != "f" or data.ndim != 2:
        return False
    gaps, others = np.diff(data[:, 0]), np.diff(data[:, 1:], axis=0)
    is_even = len(gaps) > 3 and (gaps > 0).all() and even_rate(gaps) is not None and np.median(gaps) < 1
    return bool(
        is_even and 0 <= data[0, 0] <= 2 * np.median(gaps) and ((others > 0).any(0) & (others < 0).any(0)).any()
    )


def sort_by_time(findings: Findings, recording: Recording) -> None:
    """Put the rows of tables that were saved reversed or shuffled in the order of their times."""
    with_values = {one.file for key, one in recording.series.items() if not tables.is_bookkeeping(key)}
    for key, one in recording.series.items():
        is_free = one.order == "as saved" and one.holder != "video" and not one.has_file_per_row
        if not is_free or one.file not in with_values or one.times is None:
            continue
        if (order := order_of(times := one.times)) == "by time":
            one = recording.series[key] = one.take(np.argsort(one.times, kind="stable"))
            one.numbers = None  # which counted the rows as they were saved
        elif order == "unknown":
            one.order, path, row = order, findings.path(one), np.flatnonzero(np.diff(times) < 0).item(0) + 2
            text = (
                f"{path} goes back in time in row {row:,}, so its rows are out of order or its clock was set back. "
                "They are served as they were saved. Sort them, or add a column 'step'."
            )
            findings.missing.append(Problem(text, "wrong-rows", file=path, episode=recording.id))


def distrust_open_ends(by_key: dict[str, list[Series]], listing: Listing) -> None:
    """A table whose last row has no line end was cut there, if the same recorder ended that row in other episodes."""
    for own in by_key.values():
        ends = {series.file: series.may_be_cut for series in own}
        if 2 * sum(ends.values()) <= len(ends):
            for series in {series.file: series for series in own if series.may_be_cut}.values():
                mark_cut(series, listing)


def mark_cut(series: Series, listing: Listing) -> None:
    path = listing[series.file].path
    text = f"{path} seems cut off in its last row. Copy it again, or if that row is whole, end it with a line break."
    series.faults = {**series.faults, len(series) - 1: Problem(text, "cut-off-file", file=path)}
