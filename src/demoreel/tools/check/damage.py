"""Find what cannot be read: what the reader met on opening, what a read of small fields adds, and a format's checks."""

from collections.abc import Iterable, Iterator

import numpy as np

from demoreel.dataset.blocks import Failure, blocks_of
from demoreel.dataset.source import Source
from demoreel.errors import UNREADABLE, DataError, Problem, UnknownNameError, counted
from demoreel.formats import registry
from demoreel.formats.registry import has_trait
from demoreel.tools.check.report import CODES, is_error
from demoreel.tools.check.subject import Subject


def with_codes(problems: Iterable[Problem], otherwise: str = "damaged") -> Iterator[Problem]:
    """Yield each problem, or its parts if it has any, with a known code."""
    for problem in problems:
        if problem.parts is not None:
            yield from with_codes(problem.parts, otherwise)
        else:
            yield problem if problem.code in CODES else problem.replace(code=otherwise)


def problem_from(error: Exception) -> Problem:
    """Describe a failed read. A missing codec is unsupported, as it says nothing about the data."""
    if isinstance(error, DataError):
        return error.problem
    return Problem(str(error), "unsupported" if isinstance(error, ImportError) else None)


def _without_stale_step(subject: Subject, problem: Problem) -> Problem:
    """A reader numbers steps as they were recorded. After a cut, only the columns know where the fault lies."""
    return problem.replace(step=None) if problem.step is not None and problem.episode in subject.cut else problem


def found_on_opening(subject: Subject) -> Iterator[Problem]:
    source = subject.source
    for problem in (*with_codes(source.missing), *with_codes(source.notes, "assumed")):
        yield _without_stale_step(subject, problem)
    for key, why in source.unread.items():
        if isinstance(why, Problem) and why.code:
            code = "changing-field" if why.code == "uneven-field" and subject.is_action(key) else why.code
            yield why.replace(text=f"It is not read, because {why}.", code=code, field=key)


def excuse_rare_fields(subject: Subject, problems: Iterable[Problem]) -> Iterator[Problem]:
    """Report a field that few episodes have just once. One bag with an extra topic does not break the others."""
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


def found_on_reading(subject: Subject, deep: bool) -> Iterator[Problem]:
    source = subject.source
    for key, column in source.columns.items():
        if column.is_slice:
            continue
        try:
            column.prepare()
            places = list(_unreadable_places(subject, key))
        except (*UNREADABLE, ImportError) as error:
            subject.unreadable.add(key)
            places = [(episode, 0, problem_from(error)) for episode in subject.episodes.tolist()]
        for episode, step, reason in places:
            problem = _without_stale_step(subject, reason.replace(episode=source.ids[episode], field=key))
            yield problem.replace(step=step) if problem.step is None else problem
    for episode in subject.episodes[: None if deep else 1].tolist():
        try:
            source.meta(episode)
        except UNREADABLE as error:
            yield error.problem  # for no episode: its steps can still be trained on


def _unreadable_places(subject: Subject, key: str) -> Iterator[tuple[int, int, Problem]]:
    """Yield an episode, a step, and why the field cannot be read there."""
    column = subject.source.columns[key]
    for episode, gap in column.gaps.items():
        yield episode, *gap
    if key in subject.scanned:
        failures = (found for found in blocks_of(column, subject.episodes) if isinstance(found, Failure))
        yield from ((episode, step, problem_from(error)) for episode, step, error in failures)
    elif holes := column.holes():
        rows = np.fromiter(holes, np.int64)
        if (absent := column.absent(rows)) is not None:  # which is no damage
            rows = rows[~absent]
        episodes, firsts = np.unique(column.starts.searchsorted(rows, side="right") - 1, return_index=True)
        for episode, row in zip(episodes.tolist(), rows[firsts].tolist(), strict=True):
            yield episode, row - column.starts.item(episode), holes[row]


def run_format_checks(subject: Subject, checksums: bool, will_read: bool = False) -> Iterator[Problem]:
    """Run the format's own checks. What the files declare does not describe an edited view, which gets only errors."""
    for lead, source in subject.source.as_opened:
        for problem in with_codes(_check_files(source, checksums, will_read)):
            if not subject.source.edits or is_error(problem):
                episode = problem.episode and lead + problem.episode
                yield _without_stale_step(subject, problem.replace(episode=episode))


def _check_files(source: Source, checksums: bool, will_read: bool) -> Iterator[Problem]:
    try:
        reader = registry.format_named(source.format)
    except UnknownNameError:  # no reader made it, so it has no files
        return
    own = getattr(reader, "check", None)
    if will_read:
        own = getattr(reader, "check_before_reading", own)
    try:
        yield from own(source, checksums) if own else ()
    except UNREADABLE as error:
        yield error.problem
