"""`demoreel.check`."""

import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from demoreel.dataset.editing import describe
from demoreel.dataset.source import Source
from demoreel.dataset.view import DatasetLike, View, prepare_for_cluster, view_of
from demoreel.errors import UNREADABLE, DataError, DataWarning, Problem, UnknownNameError
from demoreel.formats import registry
from demoreel.formats.detection import locate
from demoreel.formats.opening import open as open_dataset
from demoreel.storage.locations import Location, as_path, is_remote
from demoreel.tools.check import damage, frames, motion, values
from demoreel.tools.check.report import CheckResult, is_error, named_file
from demoreel.tools.check.subject import Subject

_OF_VALUES = (
    values.non_finite,
    values.absent_actions,
    values.constant_dimensions,
    values.clock,
    motion.discontinuities,
    motion.idle_ends,
    motion.action_lag,
    values.duplicates,
    values.unusual_lengths,
    values.empty_tasks,
)


def check(data: DatasetLike | str | os.PathLike[str], deep: bool = False, **options: Any) -> CheckResult:
    """Check a dataset, or what `open` makes of a path with these keywords."""
    if isinstance(data, DatasetLike):
        if options:
            raise TypeError(f"This dataset is open already, so {', '.join(options)} must be given to open.")
        return _examined(view_of(data), deep, deep)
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
        return _unopened(as_path(path), options.get("format"), error)
    return _examined(describe(opened, description), deep, checksums)


def _unopened(path: Location, format: str | None, error: DataError) -> CheckResult:
    """Raises `error` unless it is about damage to a dataset."""
    problems = list(damage.coded([damage.from_error(error)])) or [error.problem.replace(code="damaged")]
    if all(one.code == "unsupported" for one in problems):
        raise error
    try:
        root, _ = locate(path, format)
    except DataError:
        raise error from None
    report = CheckResult(root, None, problems)
    if report.findings[0].severity != "error":
        return CheckResult(root, None, [*problems, Problem(f"{root} has no readable episode.", "damaged")])
    return report


def _examined(data: View, deep: bool, checksums: bool) -> CheckResult:
    subject = Subject(data)
    with np.errstate(all="ignore"):  # the values may be anything
        prepare_for_cluster(data, data.fields)
        lines = [*damage.reported(subject), *damage.unreadable(subject, deep), *_of_format(subject, checksums)]
        for examine in _OF_VALUES:
            lines += examine(subject)
        lines += frames.large_fields(subject, deep)
    numbers = {episode: number for number, episode in enumerate(subject.source.ids)}
    problems = _relevant(subject, _merged(list(damage.sparing_rare_fields(subject, damage.coded(lines)))))
    return CheckResult(data.path, data, (_with_file(subject, numbers, problem) for problem in problems))


def errors_in_files(data: View) -> list[Problem]:
    """The errors that only the files show, such as a wrong checksum. A pack records them, as it outlives the files.

    A remote source's checksums are not verified, which would download it a second time.
    """
    subject = Subject(data)
    checksums = not any(map(is_remote, data.paths))
    problems = list(_relevant(subject, _of_format(subject, checksums, will_read=True)))
    return [problem for problem in problems if is_error(problem)]


def _of_format(subject: Subject, checksums: bool, will_read: bool = False) -> Iterator[Problem]:
    """What the files declare does not describe an edited view, so of that it inherits only the errors."""
    for lead, source in subject.source.as_opened:
        for problem in damage.coded(_of_files(source, checksums, will_read)):
            if not subject.source.edits or is_error(problem):
                episode = problem.episode and lead + problem.episode
                yield damage.without_stale_step(subject, problem.replace(episode=episode))


def _of_files(source: Source, checksums: bool, will_read: bool) -> Iterator[Problem]:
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


def _relevant(subject: Subject, problems: Iterable[Problem]) -> Iterator[Problem]:
    """Those about the episodes examined. Of a selection, the files' other faults are left out."""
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


def _merged(problems: list[Problem]) -> Iterator[Problem]:
    """A file's fault is met on opening, and again in each field of each episode that it touches."""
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
