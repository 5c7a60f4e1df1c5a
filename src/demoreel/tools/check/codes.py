"""The codes of findings. Users filter by them, so none is ever renamed. docs/checking.md lists them too."""

from typing import Literal, NamedTuple

from demoreel.errors import Problem

Severity = Literal["error", "warning", "note"]


class Meaning(NamedTuple):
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
    "wrong-rows": (_EDITED, "Correct the metadata, or convert the dataset to write it anew."),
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
CODES = {code: Meaning(severity, *texts) for severity, codes in _BY_SEVERITY.items() for code, texts in codes.items()}


def is_error(problem: Problem) -> bool:
    return CODES[str(problem.code)].severity == "error"
