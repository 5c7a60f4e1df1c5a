"""LeRobot's usual name for each field, the names that it keeps for itself, and its lists of tasks and subtasks."""

import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from demoreel.dataset.field import PERSISTENT, SUBTASK, TASK, TEXT_FIELD, Field
from demoreel.dataset.numbered_texts import numbered_texts, text_key, texts_by_number
from demoreel.dataset.source import Source
from demoreel.formats.lerobot.metadata import DatasetFiles, declared_texts, read_info
from demoreel.formats.lerobot.texts import MEMBERS, NO_TEXT, list_name
from demoreel.formats.lerobot.writer.source import VECTORS, SourceInfo
from demoreel.formats.writing.base import LeftOut, Request
from demoreel.formats.writing.naming import MAIN, Use, field_uses, is_grid_of_trimmed, make_distinct, why_unusual
from demoreel.formats.writing.training import is_made

TIMESTAMP = "timestamp"
INDEXES = ("frame_index", "episode_index", "index", "task_index")
_NOT_ALLOWED = re.compile(r"[^\w.\- ]|^\.|\.$")  # a camera's name is also that of a folder
_NEAR_ENOUGH = 2e-5  # seconds; LeRobot allows a frame to be 1e-4 off, and rounds on the way
_ALL_CAMERAS = "LeRobot gives every camera to the policy"
_ROLE_NAMES = {"reward": "next.reward", "done": "next.done", "task": TASK}
NUMBER = Field((), np.dtype(np.int64))


def default_names(request: Request) -> dict[str, str | LeftOut]:
    source_info, found = SourceInfo(request.data), field_uses(request.data)
    listed = listed_texts(request)
    reasons = {key: why for key, use in found.items() if (why := _why_not(request, source_info, key, use))}
    reasons |= {key: f"the output numbers the texts of {text!r} anew, under this name" for key, text in listed.items()}
    names = {text: key for key, text in listed.items()}
    # A LeRobot source keeps its names, unless a vector is made for a role or the user has given it to another field.
    meaning = request.data.source.meaning
    moved = {
        key: VECTORS[role]
        for role, main in MAIN.items()
        for key, use in found.items()
        if use == main and (is_made(request.data, key) or meaning.origins.get((role, "")) == "user")
    }
    for key in sorted(found, key=lambda key: found[key].role not in ("task", "time")):  # they get their names first
        if key not in reasons and key not in names:
            own, usual = allowed_name(key.replace("/", ".")), _usual_name(request, key, found[key])
            is_moved = key in moved or found[key].role == "time" or own in moved.values()
            keeps_own = (source_info.is_lerobot and not is_moved) or usual in names.values()
            names[key] = own if keeps_own else usual
    has_no_grid = not any(name == TIMESTAMP and found[key].role == "time" for key, name in names.items())
    language = [key for key in MEMBERS if request.data.fields.get(key) != TEXT_FIELD]
    names = make_distinct(names, "/", (*INDEXES, *language, *([TIMESTAMP] if has_no_grid else [])))
    return {key: LeftOut(key, reasons[key]) if key in reasons else names[key] for key in found}


def require_allowed(request: Request, source: str, name: str) -> None:
    field = request.field(source)
    if name in INDEXES or (name in MEMBERS and (source, field) != (name, TEXT_FIELD)):
        raise ValueError(f"LeRobot keeps the name {name!r} for a column of its own. Give {source!r} another.")
    if not name or name != allowed_name(name):
        raise ValueError(f"{name!r} cannot name a LeRobot feature. Use letters, digits, '_', '-' and inner dots.")
    if name == TASK and (field.kind, field.shape) != ("text", ()):
        raise ValueError(f"LeRobot's {TASK!r} is one text for each step, and {source!r} is not. Give it another name.")
    if name == TIMESTAMP and not _is_on_grid(request, source):
        raise ValueError(
            f"LeRobot's {TIMESTAMP!r} is the step's number divided by the rate, since it finds video frames by it. "
            f"{source!r} holds other values, so give it another name."
        )


def points_into_tasks(key: str, fields: Mapping[str, Field]) -> bool:
    """Tell whether a field's numbers are in the list of tasks, as GR00T's annotations are."""
    return key in fields and key != "task_index" and bool(text_key(key, fields[key])) and list_name(key, fields) == TASK


def _why_not(request: Request, source_info: SourceInfo, key: str, use: Use) -> str | None:
    fields = request.data.fields
    if use.role == "bookkeeping" or (key in INDEXES and has_lerobots_columns(request)):
        return why_unusual(request, key) or "the output numbers its steps, episodes and tasks anew"
    if use.role == "time" and not _is_on_grid(request, key) and is_grid_of_trimmed(request.data):
        return "the output counts time from each episode's new first step"
    if (whole := source_info.slices.get(key)) in fields:
        kept = "modality.json names it" if request.options["modality"] else "ask for modality.json to keep its name"
        return f"it is a part of {whole!r}; {kept}"
    if points_into_tasks(key, fields) and has_lerobots_columns(request) and source_list(request, TASK) is None:
        return "its numbers point into a list of tasks that the output does not keep"
    is_stored = "subtask_index" in fields or key in source_info.feature_names
    if key == SUBTASK and PERSISTENT in fields and not is_stored:
        return f"it is read from {PERSISTENT!r}; give it a name to store it as a column too"
    if fields[key].is_picture and key not in request.data.roles.cameras:
        if use.path[:1] in (("next",), ("next_obs",)) and not source_info.is_lerobot:
            return f"{_ALL_CAMERAS}, and this one shows the next step; give it a name to keep it"
        if fields[key].kind == "image" and request.data.source.meaning.origins.get(("cameras", "")) == "user":
            return f"{_ALL_CAMERAS}, and this one is not among those described; give it a name to keep it"
    return None


def _usual_name(request: Request, key: str, use: Use) -> str:
    if use.role == "time":
        return TIMESTAMP if _is_on_grid(request, key) else "recorded_timestamp"
    if use.role in _ROLE_NAMES:
        return _ROLE_NAMES[use.role]
    prefix: list[str] = [use.role] if use.role in ("action", "observation") else []
    if use.role == "observation" and request.field(key).is_picture:
        prefix.append("images")
    return allowed_name(".".join([*prefix, *use.path]))


def allowed_name(name: str) -> str:
    return _NOT_ALLOWED.sub("_", name)


def _is_on_grid(request: Request, key: str) -> bool:
    field, fps = request.field(key), float(request.data.fps or 0)
    if field.shape not in ((), (1,)) or field.dtype not in (np.float32, np.float64):
        return False
    for position, length in enumerate(request.lengths):
        times, grid = request.values(key, position).reshape(-1), np.arange(length) / fps
        if not ((abs(times - grid) <= _NEAR_ENOUGH) | (times == grid.astype(field.dtype))).all():
            return False
    return True


class TextList:
    """Begins with `first`, so that a source's numbers can stay as they are, and gains each text that is new."""

    def __init__(self, first: Sequence[str] = ()) -> None:
        self.texts = list(first)
        self._numbers = {text: number for number, text in reversed(list(enumerate(first)))}

    def add(self, texts: Iterable[str]) -> None:
        for text in texts:
            if self._numbers.setdefault(text, len(self.texts)) == len(self.texts):
                self.texts.append(text)

    def numbers(self, texts: Iterable[str]) -> np.ndarray:
        return np.array([self._numbers.get(text, NO_TEXT) for text in texts])


def has_lerobots_columns(request: Request) -> bool:
    """Tell whether the source is a LeRobot dataset, or a pack of one."""
    return SourceInfo(request.data).is_lerobot or {"episode_index", "task_index"} <= request.data.fields.keys()


def source_list(request: Request, name: str) -> list[str] | None:
    """Return the whole list of tasks or subtasks, if all sources have the same one, numbered from 0 without a hole."""
    source = request.data.source
    first, *others = (_declared(one, name) if one.format == "lerobot" else {} for one in source.parts)
    is_whole = first and max(first) == len(first) - 1 and all(other == first for other in others)
    return [first[number] for number in sorted(first)] if is_whole else None


def _declared(source: Source, name: str) -> dict[int, str]:
    files = DatasetFiles.of_metadata(read_info(source.path, source.rebuilt))
    file = next(iter(files.task_lists), None) if name == TASK else files.text_lists.get(name)
    return declared_texts(file, name, []) if file else {}


def listed_texts(request: Request) -> dict[str, str]:
    """Map each column but task_index whose numbers point into a list to the field that has their texts."""
    stored, pairs = SourceInfo(request.data).feature_names, numbered_texts(request.data.fields)
    return {
        key: text
        for key, text in pairs.items()
        if text != TASK and text not in stored and has_lerobots_columns(request)
        if texts_by_number(request.column(key), request.column(text)) is not None
    }


def texts_in_order(request: Request, keys: Iterable[str]) -> list[str]:
    """Return the texts that these columns use, ordered by their numbers, in place of a list that is gone."""
    pairs = numbered_texts(request.data.fields)
    used = (texts_by_number(request.column(key), request.column(pairs[key])) or {} for key in keys if key in pairs)
    numbered = sorted(pair for texts in used for pair in texts.items())
    return list(dict.fromkeys(text for number, text in numbered if number != NO_TEXT))
