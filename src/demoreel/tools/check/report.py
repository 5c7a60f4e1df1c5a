"""The findings that `check` returns, and their codes. Users filter by code, so none is ever renamed.

docs/checking.md lists the codes too.
"""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

from demoreel.dataset.view import View
from demoreel.errors import DataError, Problem, counted
from demoreel.storage.files import natural_key
from demoreel.storage.locations import Location

Severity = Literal["error", "warning", "note"]


class _Explanation(NamedTuple):
    severity: Severity
    cause: str
    remedy: str


_UNFINISHED = "A recording, download or copy was interrupted."
_COPY = "Copy the file again, or train on the episodes that have no error."
_LEAVE_OUT = "Train on the episodes that have no error, or restore the data."
_EDITED = "Episodes were merged, deleted or edited, and the metadata was not brought up to date."
_SETTINGS = "Recordings with different settings were put together."
_LOOK = "Look at the episode, and leave it out if it is bad."

_ERRORS = {
    "missing-file": (_UNFINISHED, _COPY),
    "missing-shard": (_UNFINISHED, _COPY),
    "missing-chunk": (_UNFINISHED, _COPY),
    "empty-file": (_UNFINISHED, _COPY),
    "cut-off-file": ("An unfinished write or copy.", _COPY),
    "pointer-file": ("The repository was cloned without Git LFS.", "Run `git lfs pull` in it."),
    "unreadable-file": ("The system refuses to read the file.", "Check its permissions and the disk."),
    "corrupt-file": ("The file was cut off or overwritten.", _COPY),
    "bad-checksum": ("Bytes changed on a disk or in a transfer.", _COPY),
    "bad-metadata": (_EDITED, "Restore or correct the metadata."),
    "wrong-rows": (_EDITED, "Correct the metadata."),
    "missing-rows": ("A recording was interrupted, or a file is lost.", _LEAVE_OUT),
    "empty-episode": ("A recording was started and never saved.", "Delete the episode, or ignore it: it is not read."),
    "short-video": ("The encoder lost frames, or a merge gave wrong start times.", _LEAVE_OUT),
    "empty-frame": ("The camera gave no image.", "Leave out the episode or the camera."),
    "missing-field": (_SETTINGS, "Leave out the episodes or the field."),
    "changing-field": (_SETTINGS, "Leave out the odd episodes. For frames of mixed sizes, give Window(size=...)."),
    "non-finite-action": ("A controller or a conversion failed. One such value makes the loss NaN.", _LEAVE_OUT),
    "time-backwards": ("The clock was reset, or rows are out of order or of two episodes.", _LEAVE_OUT),
    "damaged": ("The message gives what is known.", _LEAVE_OUT),
}
_WARNINGS = {
    "unsupported": ("demoreel cannot read this as it is installed.", "Follow the message. Until then it is unchecked."),
    "stale-total": (_EDITED, "Correct it for other tools, and make sure no episode is lost. demoreel counts rows."),
    "declared-type": ("The writer did not keep to its declaration.", "Correct it for tools that trust it."),
    "mixed-precision": (_SETTINGS, "Give Window(dtype=...) to choose one type."),
    "uneven-field": (_SETTINGS, "The field is not read. To use it, split the dataset by its shape."),
    "unread-field": (
        "The array does not line up with the steps, or has an unusual type.",
        "If you need it, repair the file.",
    ),
    "rare-field": (_SETTINGS, "Do not train on the field, or select the episodes that have it."),
    "stale-statistics": (_EDITED, "Measure again with `demoreel stats`. demoreel's Normalize does not use the file."),
    "no-statistics": ("The file was not written or not copied.", "Only other tools need it: see `demoreel stats`."),
    "conflicting-task": ("A merge did not renumber the tasks.", "Correct the task_index, which gives the text read."),
    "non-finite-value": ("A sensor dropped out, or is not in use.", "Leave out the episode, field or dimension."),
    "constant-dimension": (
        "An unused joint or a dead sensor.",
        "Drop it with Slice. demoreel's Normalize copes with it; others may divide by zero.",
    ),
    "dropped-frames": ("The recorder fell behind.", "Use windows in seconds, or leave out the episode."),
    "duplicate-step": ("The recorder wrote a step twice.", "Nothing here, as the copy is not read. Other tools may."),
    "black-camera": ("The camera was off or covered, or is a placeholder.", "Leave out the camera or the episode."),
    "frozen-camera": ("The camera hung, and its last frame was repeated.", _LOOK),
    "duplicate-episode": ("An episode was saved or merged twice.", "Leave out the copy, which doubles its weight."),
    "split-leak": ("The splits overlap, so validation looks too good.", "Take it out of one, or use train_val_split."),
    "jump": ("A tracking glitch, a reset or lost steps.", _LOOK),
    "failed": ("The attempt did not succeed.", "Leave it out, unless the policy learns from failures too."),
    "other-units": (_SETTINGS, "Convert the episode's values with `derive`, or leave it out."),
    "empty-action": ("The leader arm or the controller was not connected.", "Leave out the episode."),
    "unfollowed-action": ("The robot was off or blocked, or two recordings were mixed up.", _LOOK),
    "turned-camera": (_SETTINGS, "Leave out the episode, or open it apart with flip= and merge."),
    "swapped-camera": ("The cameras were numbered anew when they were plugged in.", _LOOK),
    "recoloured-camera": (_SETTINGS, "Leave out the episode, or open it apart with channel_order= and merge."),
    "empty-task": ("No instruction was recorded.", "Leave it out if the policy takes text, or give one with task=."),
}
_NOTES = {
    "idle": ("The recording ran before or after the motion.", "Anchors(skip_idle=...) leaves such steps out."),
    "angle-wrap": ("An angle passed the end of its range.", "Take differences with WrapAngles, or use Rotation."),
    "quaternion-flip": ("q and -q are the same rotation.", "Use Rotation to train on a form without the jump."),
    "unusual-length": ("An aborted or forgotten recording, or another task.", _LOOK),
    "action-lag": ("The robot takes time to reach its targets.", "Mind it when you choose a window's offsets."),
    "absent-field": ("The dataset declares the field as optional.", "Leave out these episodes if you use the field."),
    "omitted-chunk": ("Zarr writers leave out chunks that hold only the fill value.", "Make sure that this one did."),
    "assumed": ("The files do not say.", "If it is wrong, pass the keyword or flag that says so."),
}
_BY_SEVERITY: dict[Severity, dict[str, tuple[str, str]]] = {"error": _ERRORS, "warning": _WARNINGS, "note": _NOTES}
# In the order in which findings are given.
CODES = {
    code: _Explanation(severity, *texts) for severity, codes in _BY_SEVERITY.items() for code, texts in codes.items()
}
# The errors but those of a file that is whole elsewhere, and the warnings about metadata that an output makes anew.
_REPAIRED = {*_ERRORS, "stale-total", "stale-statistics", "no-statistics"} - {"pointer-file", "unreadable-file"}
_REPAIR = " Or let `demoreel repair` save all that is sound into a new dataset."


def is_error(problem: Problem) -> bool:
    return CODES[str(problem.code)].severity == "error"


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
        text: The message without its episode, field and step.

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
    text: str


class CheckResult:
    """The findings about a dataset, and the dataset itself if it opens. `can_repair` is for one that does not."""

    def __init__(
        self, path: Location, data: View | None, problems: Iterable[Problem], can_repair: bool = False
    ) -> None:
        self.path, self.data, self._problems = path, data, list(problems)
        can_repair = can_repair or data is not None
        self.findings = sorted((_finding(one, path, can_repair) for one in self._problems), key=_order)

    def shared_notes(self) -> list[Finding]:
        """Return each episode's own part of the notes that `findings` has once for most episodes."""
        parts = (part for one in self._problems if "episode_ids" in one.numbers for part in one.parts or ())
        return sorted((_finding(part, self.path, False) for part in parts), key=_order)

    def sound(self) -> View:
        """Return a view of the episodes that have no error."""
        if self.data is None:
            raise DataError(f"{self.path} does not open, so it has no sound episodes. {self.findings[0].message}")
        broken = {finding.episode for finding in self.findings if finding.severity == "error"}
        return self.data.select(lambda episode: episode.id not in broken)

    def tally(self) -> str:
        counts = Counter(finding.severity for finding in self.findings)
        return ", ".join(counted(counts[severity], severity) for severity in get_args(Severity))


def _finding(problem: Problem, root: Location, can_repair: bool) -> Finding:
    code, place = str(problem.code), (problem.episode, problem.field, problem.step)
    severity, cause, remedy = CODES[code]
    remedy += _REPAIR if can_repair and code in _REPAIRED else ""
    file = problem.file or named_file(problem.text, root) or str(root)
    message = _with_place(problem.text, *place)
    return Finding(code, severity, message, file, *place, dict(problem.numbers), cause, remedy, problem.text)


def _order(finding: Finding) -> tuple[Any, ...]:
    return _RANKS[finding.code], finding.field or "", natural_key(finding.episode or ""), finding.step or 0


def named_file(text: str, root: Location) -> str | None:
    """Find the first path at or below `root` that a sentence names. It may hold spaces if it exists."""
    if (start := text.find(str(root))) < 0:
        return None
    tail = text[start + len(str(root)) :][:_LONGEST_PATH]
    paths = [f"{root}{tail[: end.start()]}" for end in re.finditer(r"[:,.]?(\s|$)", tail)]
    return next(filter(os.path.isfile, paths), paths[0])


def path_shortener(root: Location) -> Callable[[str], str]:
    """Make a function that names the files in a text from the dataset's folder, and that folder by its name."""
    folder = root if root.is_dir() else root.parent
    if not folder.name:  # every path would begin with it
        return str
    start = re.compile(re.escape(str(folder)) + r"(?:([/\\])|(?=[:,.]?(?:\s|$)))")
    return partial(start.sub, lambda found: "" if found[1] else folder.name)


def _with_place(text: str, episode: str | None, field: str | None, step: int | None) -> str:
    """Put the place before the text, so that the message can be read alone."""
    parts = [episode and f"Episode {episode}", field and repr(field), step is not None and f"step {step}"]
    if not (place := ", ".join(part for part in parts if part)):
        return text
    return f"{place}: " + re.sub(r"^(It|Its|The|No|Time|For|Step)\b", lambda word: word[0].lower(), text)
