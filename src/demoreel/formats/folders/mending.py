"""Mend what saving did to a table: rows out of order, and a last row that was cut."""

import numpy as np

from demoreel.errors import Problem
from demoreel.formats.folders import tables
from demoreel.formats.folders.files import Listing
from demoreel.formats.folders.findings import Findings
from demoreel.formats.folders.series import Recording, Series
from demoreel.formats.folders.times import order_of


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
