"""What `check` returns."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, get_args

from demoreel.dataset.view import View
from demoreel.errors import DataError, Problem, counted
from demoreel.storage.folders import natural_key
from demoreel.storage.locations import Location
from demoreel.tools.check.codes import CODES, Severity

_RANKS = {code: rank for rank, code in enumerate(CODES)}
_LONGEST_PATH = 400


@dataclass(frozen=True)
class Finding:
    """One thing that `check` found to be broken or suspect.

    Attributes:
        code: The kind of fault, under a name that stays the same in every release.
        severity: "error" if it is provably broken, "warning" if it is probably harmful, or "note".
        message: The place and the fault, in a sentence whose wording may change.
        file: The file at fault, or else the dataset's path.
        episode: The id of the episode concerned, or None.
        field: The key of the field concerned, or None.
        step: The first step concerned, or None.
        numbers: The figures behind the message, such as "expected" and "found".
        cause: The likely cause.
        remedy: What to do about it.

    Examples:
        >>> finding = dr.check("broken.hdf5").findings[0]
        >>> finding.code, finding.episode, finding.field, finding.step
        ('non-finite-action', 'demo_1', 'action', 5)
    """

    code: str
    severity: Severity
    message: str
    file: str
    episode: str | None
    field: str | None
    step: int | None
    numbers: dict[str, Any]
    cause: str
    remedy: str


class CheckResult:
    """The findings about a dataset, and the dataset itself if it opens."""

    def __init__(self, path: Location, data: View | None, problems: Iterable[Problem]) -> None:
        self.path, self.data = path, data
        self.findings = sorted((_finding(problem, path) for problem in problems), key=_order)

    def sound(self) -> View:
        """Return a view of the episodes that have no error."""
        if self.data is None:
            raise DataError(f"{self.path} does not open, so it has no sound episodes. {self.findings[0].message}")
        broken = {finding.episode for finding in self.findings if finding.severity == "error"}
        return self.data.select(lambda episode: episode.id not in broken)

    def tally(self) -> str:
        counts = Counter(finding.severity for finding in self.findings)
        return ", ".join(counted(counts[severity], severity) for severity in get_args(Severity))


def _finding(problem: Problem, root: Location) -> Finding:
    code, place = str(problem.code), (problem.episode, problem.field, problem.step)
    severity, cause, remedy = CODES[code]
    file = problem.file or named_file(problem.text, root) or str(root)
    return Finding(code, severity, _placed(problem.text, *place), file, *place, dict(problem.numbers), cause, remedy)


def _order(finding: Finding) -> tuple[Any, ...]:
    return _RANKS[finding.code], finding.field or "", natural_key(finding.episode or ""), finding.step or 0


def named_file(text: str, root: Location) -> str | None:
    """The first path at or below `root` that a sentence names. It may hold spaces if it exists."""
    if (start := text.find(str(root))) < 0:
        return None
    tail = text[start + len(str(root)) :][:_LONGEST_PATH]
    paths = [f"{root}{tail[: end.start()]}" for end in re.finditer(r"[:,.]?(\s|$)", tail)]
    return next(filter(os.path.isfile, paths), paths[0])


def _placed(text: str, episode: str | None, field: str | None, step: int | None) -> str:
    """A message that can be read alone."""
    parts = [episode and f"Episode {episode}", field and repr(field), step is not None and f"step {step}"]
    if not (place := ", ".join(part for part in parts if part)):
        return text
    return f"{place}: " + re.sub(r"^(It|Its|The|No|Time|For|Step)\b", lambda word: word[0].lower(), text)
