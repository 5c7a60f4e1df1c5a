"""What cannot be read: what the reader reported on opening, and what a read of the small fields adds."""

from collections.abc import Iterable, Iterator

import numpy as np

from demoreel.dataset.blocks import Failure, blocks_of
from demoreel.errors import UNREADABLE, Problem, counted, facts_of
from demoreel.formats.registry import has_trait
from demoreel.tools.check.codes import CODES
from demoreel.tools.check.subject import Subject


def coded(lines: Iterable[str], otherwise: str = "damaged") -> Iterator[Problem]:
    """Each sentence or its parts, with a known code."""
    for line in lines:
        facts = facts_of(line)
        if "parts" in facts:
            yield from coded(facts["parts"], otherwise)
        else:
            yield Problem(line, None if facts.get("code") in CODES else otherwise)


def from_error(error: Exception) -> Problem:
    """A missing codec says nothing about the data."""
    return Problem(str(error), "unsupported" if isinstance(error, ImportError) else None)


def without_stale_step(subject: Subject, problem: Problem) -> Problem:
    """A reader numbers steps as they were recorded. After a cut, only the columns know where the fault lies."""
    if "step" not in problem.facts or problem.facts.get("episode") not in subject.cut:
        return problem
    return Problem(problem[:], **problem.facts | {"step": None})


def reported(subject: Subject) -> Iterator[Problem]:
    source = subject.source
    for problem in (*coded(source.missing), *coded(source.notes, "assumed")):
        yield without_stale_step(subject, problem)
    for key, why in source.unread.items():
        if code := facts_of(why).get("code"):
            code = "changing-field" if code == "uneven-field" and subject.is_action(key) else code
            yield Problem(f"It is not read, because {why}.", **{**facts_of(why), "code": code, "field": key})


def sparing_rare_fields(subject: Subject, problems: Iterable[Problem]) -> Iterator[Problem]:
    """One bag with an extra topic does not make all the others broken."""
    source, rare = subject.source, set()
    formats = {one.variant.removeprefix("from ") if one.format == "pack" else one.format for _, one in source.as_opened}
    may_differ = all(has_trait(name, "FIELDS_MAY_DIFFER") for name in formats)
    for key, column in source.columns.items() if may_differ else ():
        lacking = sum(facts_of(gap.reason).get("code") == "missing-field" for gap in column.gaps.values())
        if 2 * lacking > len(source.ids) and not subject.is_action(key):
            rare.add(key)
            found = len(source.ids) - lacking
            text = f"It is in only {found:,} of the {counted(len(source.ids), 'episode')}."
            yield Problem(text, "rare-field", field=key, expected=len(source.ids), found=found)
    yield from (one for one in problems if one.facts["code"] != "missing-field" or one.facts.get("field") not in rare)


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
            problem = without_stale_step(subject, Problem(reason, episode=source.ids[episode], field=key))
            yield Problem(problem, step=problem.facts.get("step", step))
    for episode in subject.episodes[: None if deep else 1].tolist():
        try:
            source.meta(episode)
        except UNREADABLE as error:
            yield Problem(str(error))  # for no episode: its steps can still be trained on


def _lost_places(subject: Subject, key: str) -> Iterator[tuple[int, int, str]]:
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
