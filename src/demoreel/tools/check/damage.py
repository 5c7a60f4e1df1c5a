"""What cannot be read: what the reader reported on opening, and what a read of the small fields adds."""

from collections.abc import Iterable, Iterator

import numpy as np

from demoreel.dataset.blocks import Failure, blocks_of
from demoreel.errors import UNREADABLE, DataError, Problem, counted
from demoreel.formats.registry import has_trait
from demoreel.tools.check.report import CODES
from demoreel.tools.check.subject import Subject


def coded(problems: Iterable[Problem], otherwise: str = "damaged") -> Iterator[Problem]:
    """Each sentence or its parts, with a known code."""
    for problem in problems:
        if problem.parts is not None:
            yield from coded(problem.parts, otherwise)
        else:
            yield problem if problem.code in CODES else problem.replace(code=otherwise)


def from_error(error: Exception) -> Problem:
    """A missing codec says nothing about the data."""
    if isinstance(error, DataError):
        return error.problem
    return Problem(str(error), "unsupported" if isinstance(error, ImportError) else None)


def without_stale_step(subject: Subject, problem: Problem) -> Problem:
    """A reader numbers steps as they were recorded. After a cut, only the columns know where the fault lies."""
    return problem.replace(step=None) if problem.step is not None and problem.episode in subject.cut else problem


def reported(subject: Subject) -> Iterator[Problem]:
    source = subject.source
    for problem in (*coded(source.missing), *coded(source.notes, "assumed")):
        yield without_stale_step(subject, problem)
    for key, why in source.unread.items():
        if isinstance(why, Problem) and why.code:
            code = "changing-field" if why.code == "uneven-field" and subject.is_action(key) else why.code
            yield why.replace(text=f"It is not read, because {why}.", code=code, field=key)


def sparing_rare_fields(subject: Subject, problems: Iterable[Problem]) -> Iterator[Problem]:
    """One bag with an extra topic does not make all the others broken."""
    source, rare = subject.source, set()
    may_differ = all(has_trait(name, "FIELDS_MAY_DIFFER") for name in source.recorded_formats)
    for key, column in source.columns.items() if may_differ else ():
        lacking = sum(gap.reason.code == "missing-field" for gap in column.gaps.values())
        if 2 * lacking > len(source.ids) and not subject.is_action(key):
            rare.add(key)
            found = len(source.ids) - lacking
            text = f"It is in only {found:,} of the {counted(len(source.ids), 'episode')}."
            yield Problem(text, "rare-field", field=key, expected=len(source.ids), found=found)
    yield from (one for one in problems if one.code != "missing-field" or one.field not in rare)


def unreadable(subject: Subject, deep: bool) -> Iterator[Problem]:
    source = subject.source
    for key, column in source.columns.items():
        if column.is_slice:
            continue
        try:
            column.prepare()
            places = list(_lost_places(subject, key))
        except (*UNREADABLE, ImportError) as error:
            subject.unreadable.add(key)
            places = [(episode, 0, from_error(error)) for episode in subject.episodes.tolist()]
        for episode, step, reason in places:
            problem = without_stale_step(subject, reason.replace(episode=source.ids[episode], field=key))
            yield problem.replace(step=step) if problem.step is None else problem
    for episode in subject.episodes[: None if deep else 1].tolist():
        try:
            source.meta(episode)
        except UNREADABLE as error:
            yield error.problem  # for no episode: its steps can still be trained on


def _lost_places(subject: Subject, key: str) -> Iterator[tuple[int, int, Problem]]:
    """An episode, a step, and why the field cannot be read there."""
    column = subject.source.columns[key]
    for episode, gap in column.gaps.items():
        yield episode, *gap
    if key in subject.scanned:
        failures = (found for found in blocks_of(column, subject.episodes) if isinstance(found, Failure))
        yield from ((episode, step, from_error(error)) for episode, step, error in failures)
    elif holes := column.holes():
        rows = np.fromiter(holes, np.int64)
        if (absent := column.absent(rows)) is not None:  # which is no damage
            rows = rows[~absent]
        episodes, firsts = np.unique(column.starts.searchsorted(rows, side="right") - 1, return_index=True)
        for episode, row in zip(episodes.tolist(), rows[firsts].tolist(), strict=True):
            yield episode, row - column.starts.item(episode), holes[row]
