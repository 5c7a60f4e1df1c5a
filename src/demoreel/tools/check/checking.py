"""Run every check on a dataset, and merge what they find."""

import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from demoreel.dataset.editing import describe
from demoreel.dataset.view import DatasetLike, View, prepare_for_cluster, view_of
from demoreel.errors import UNREADABLE, DataError, DataWarning, Problem
from demoreel.formats.detection import locate
from demoreel.formats.opening import open as open_dataset
from demoreel.formats.registry import member_of
from demoreel.storage.locations import Location, as_path, is_remote
from demoreel.tools.check import damage, values
from demoreel.tools.check.report import CODES, CheckResult, is_error, named_file
from demoreel.tools.survey.subject import Subject
from demoreel.tools.survey.surveying import Survey

_FEWEST_SHARING = 3  # episodes with the same note, from which on one sentence is clearer than a list
_VALUE_CHECKS = (
    values.non_finite,
    values.absent_actions,
    values.constant_dimensions,
    values.clock,
    values.discontinuities,
    values.idle_ends,
    values.action_lag,
    values.duplicates,
    values.empty_tasks,
)


def check(data: DatasetLike | str | os.PathLike[str], deep: bool = False, **options: Any) -> CheckResult:
    """Check a dataset, or what `open` makes of a path with these keywords."""
    if isinstance(data, DatasetLike):
        if options:
            raise TypeError(f"This dataset is open already, so {', '.join(options)} must be given to open.")
        return examine(Survey(view_of(data)), deep, deep)
    if not isinstance(data, str | os.PathLike):
        raise TypeError(f"check takes a dataset or its path, not {type(data).__name__}.")
    return check_path(data, deep, options)


def check_path(
    path: str | os.PathLike[str], deep: bool, options: Mapping[str, Any], description: str | None = None
) -> CheckResult:
    """Check what `open` makes of a path with these keywords, as the file `description` describes it."""
    options = dict(options)
    checksums = bool(options.pop("checksums", False)) or deep  # `open` would stop at the first that is wrong
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DataWarning)  # the findings say it
            opened = open_dataset(path, **options)
    except UNREADABLE as error:
        return _check_unopened(as_path(path), options.get("format"), error)
    return examine(Survey(describe(opened, description)), deep, checksums)


def _check_unopened(path: Location, format: str | None, error: DataError) -> CheckResult:
    """Report why a dataset does not open, or raise `error` again if it is not about damage to one."""
    problems = list(damage.with_codes([damage.problem_from(error)])) or [error.problem.replace(code="damaged")]
    if all(one.code == "unsupported" for one in problems):
        raise error
    try:
        root, format = locate(path, format)
    except DataError:
        raise error from None
    # A killed recorder leaves no episode that opens, or an empty file where it was rewriting one.
    is_killed = error.problem.code in ("empty-episode", "empty-file")
    can_repair = is_killed and bool(member_of(format, "read_salvaged", None))
    report = CheckResult(root, None, problems, can_repair)
    if report.findings[0].severity != "error":
        return CheckResult(root, None, [*problems, Problem(f"{root} has no readable episode.", "damaged")], can_repair)
    return report


def examine(survey: Survey, deep: bool, checksums: bool) -> CheckResult:
    """Check the episodes of a survey, which keeps what is measured."""
    subject, data = survey.subject, survey.subject.data
    with np.errstate(all="ignore"):  # the values may be anything
        prepare_for_cluster(data, data.fields)
        found = [
            *damage.found_on_opening(subject),
            *damage.found_on_reading(subject, deep),
            *damage.run_format_checks(subject, checksums),
        ]
        for look in _VALUE_CHECKS:
            found += look(subject)
        found += damage.large_fields(subject, deep, survey.glances)
        found += survey.warnings()
    return result_of(subject, found)


def result_of(subject: Subject, found: list[Problem]) -> CheckResult:
    """Give the problems their codes and files, and say each once."""
    numbers = {episode: number for number, episode in enumerate(subject.source.ids)}
    found = list(damage.excuse_rare_fields(subject, damage.with_codes(found)))
    problems = _merge_shared_notes(subject, _keep_relevant(subject, _merge_repeats(found)))
    return CheckResult(subject.data.path, subject.data, (_with_file(subject, numbers, one) for one in problems))


def errors_in_files(data: View) -> list[Problem]:
    """Find the errors that only the files show, such as a wrong checksum. A pack keeps them, as it outlives those.

    A remote source's checksums are not verified, which would download it a second time.
    """
    if data.source.is_in_repair:
        return []
    subject = Subject(data)
    checksums = not any(map(is_remote, data.paths))
    return list(filter(is_error, _keep_relevant(subject, damage.run_format_checks(subject, checksums, will_read=True))))


def _keep_relevant(subject: Subject, problems: Iterable[Problem]) -> Iterator[Problem]:
    """Keep the problems of the episodes examined. For a selection, the files' other faults are left out."""
    source = subject.source
    chosen = {source.ids[episode] for episode in subject.episodes.tolist()}
    others = set(source.ids) - chosen
    opened = source.ids if source.options.split is None else source.splits[source.options.split]
    is_whole = len(chosen) == len(opened) and not source.is_excerpt
    for problem in problems:
        if problem.episode in chosen or (is_whole and problem.episode not in others):
            yield problem


def _with_file(subject: Subject, numbers: dict[str, int], problem: Problem) -> Problem:
    source = subject.source
    file = problem.file or named_file(problem.text, source.path)
    is_video = (column := source.columns.get(problem.field or "")) is not None and column.is_video
    if file is None and source.file_of and problem.episode in numbers and not is_video:
        file = source.file_of(numbers[problem.episode])
    return problem.replace(file=file)


def _merge_shared_notes(subject: Subject, problems: Iterable[Problem]) -> Iterator[Problem]:
    """Make one note of one that most episodes have, since it describes the dataset and sets no episode apart."""
    notes: dict[tuple[str | None, str | None], list[Problem]] = defaultdict(list)
    for problem in problems:
        if problem.episode is not None and CODES[str(problem.code)].severity == "note":
            notes[problem.code, problem.field].append(problem)
        else:
            yield problem
    for (code, field), alike in notes.items():
        ids, count = list(dict.fromkeys(one.episode for one in alike)), len(subject.episodes)
        if len(ids) < _FEWEST_SHARING or 2 * len(ids) <= count:
            yield from alike
        else:
            text = f"{alike[0].text} This is episode {ids[0]}, one of {len(ids):,} such episodes among {count:,}."
            yield Problem(text, code, field=field, parts=alike, episodes=len(ids), episode_ids=ids)


def _merge_repeats(problems: list[Problem]) -> Iterator[Problem]:
    """Report a file's fault once for each episode, though it is met on opening and again in each field."""
    placed = {problem.text for problem in problems if problem.episode is not None}
    alike: dict[tuple[object, ...], list[Problem]] = defaultdict(list)
    for problem in problems:
        if problem.code == "unsupported":  # once for a field, not for each episode
            alike[problem.code, problem.field or problem.text].append(problem)
        elif problem.episode is not None or problem.text not in placed:
            spans_fields = problem.file is not None and is_error(problem)
            alike[problem.episode, problem.text, None if spans_fields else problem.field].append(problem)
    for group in alike.values():
        facts = {name: value for problem in reversed(group) for name, value in problem.as_keywords().items()}
        if len(fields := sorted({one.field for one in group if one.field is not None})) > 1:
            facts |= {"field": None, "fields": fields}
        if facts["code"] == "unsupported":
            facts |= {"episode": None, "step": None}
        yield Problem(**facts)
