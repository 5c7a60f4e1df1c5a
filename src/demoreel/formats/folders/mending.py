"""Mend what saving did to a table: a header among its rows, rows out of order, and a last row that was cut."""

import numpy as np

from demoreel.errors import DamageError, Problem
from demoreel.formats.folders import tables
from demoreel.formats.folders.files import Listing
from demoreel.formats.folders.findings import Findings
from demoreel.formats.folders.series import Recording, Series, series_by_key
from demoreel.formats.folders.times import is_out_of_order


def drop_headers(findings: Findings, recordings: list[Recording]) -> None:
    """Decide whether 0, 1, 2 above whole numbers is a header. It is a row unless every episode starts with it."""
    for key, own in series_by_key(recordings).items():
        if tables.is_bookkeeping(key) or not all(one.may_have_header for one in own):
            continue
        having, width = [one.series for one in recordings if key in one.series], own[0].data[0].size
        more = {len(one[key]) - len(other) for one in having for other in one.values() if other is not one[key]}
        if width > 2 and len(own) > 1:
            for one in having:
                one[key] = one[key].take(np.arange(1, len(one[key])))
        elif width > 2 or (1 in more and 0 not in more) or (width == 2 and 0 not in more):
            path, row = findings.path(own[0]), ",".join(map(str, range(width)))
            text = f"{path} starts with {row}, which may be a header or a row. Save it with names for its columns."
            raise DamageError(text, "bad-metadata", file=path)


def sort_by_time(recording: Recording) -> None:
    """Put the rows of tables that were saved reversed or shuffled in the order of their times."""
    with_values = {one.file for key, one in recording.series.items() if not tables.is_bookkeeping(key)}
    for key, one in recording.series.items():
        is_free = one.order == "as saved" and one.holder != "video" and not one.has_file_per_row
        if is_free and one.file in with_values and one.times is not None and is_out_of_order(one.times):
            one = recording.series[key] = one.take(np.argsort(one.times, kind="stable"))
            one.numbers = None  # which counted the rows as they were saved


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
