"""The lists of texts under meta/, into which columns such as task_index and subtask_index point."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from demoreel.dataset.field import TASK, Field
from demoreel.dataset.numbered_texts import numbered_texts, texts_by_number
from demoreel.formats.lerobot.metadata import DatasetFiles, read_info
from demoreel.formats.lerobot.texts import NO_TEXT
from demoreel.formats.lerobot.writer.inherited import Inherited
from demoreel.formats.writing.request import Request

NUMBER = Field((), np.dtype(np.int64))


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
    """Whether the source is a LeRobot dataset, or a pack of one."""
    return Inherited(request.data).is_lerobot or {"episode_index", "task_index"} <= request.data.fields.keys()


def source_list(request: Request, name: str) -> list[str] | None:
    """The whole list of tasks or subtasks, if all sources have the same one, numbered from 0 without a hole."""
    source = request.data.source
    first, *others = (_declared(one.path, name) if one.format == "lerobot" else {} for one in source.merged or [source])
    is_whole = first and max(first) == len(first) - 1 and all(other == first for other in others)
    return [first[number] for number in sorted(first)] if is_whole else None


def _declared(root: Path, name: str) -> dict[int, str]:
    from demoreel.formats.lerobot.metadata import declared_texts

    files = DatasetFiles.of_metadata(read_info(root))
    file = next(iter(files.task_lists), None) if name == TASK else files.text_lists.get(name)
    return declared_texts(file, name, []) if file else {}


def listed_texts(request: Request) -> dict[str, str]:
    """For each column but task_index whose numbers point into a list, the key of the field that has their texts."""
    stored, pairs = Inherited(request.data).feature_names, numbered_texts(request.data.fields)
    return {
        key: text
        for key, text in pairs.items()
        if text != TASK and text not in stored and has_lerobots_columns(request)
        if texts_by_number(request.column(key), request.column(text)) is not None
    }


def texts_in_order(request: Request, keys: Iterable[str]) -> list[str]:
    """The texts that these columns use, ordered by their numbers. It stands in for a list that is no longer there."""
    pairs = numbered_texts(request.data.fields)
    used = (texts_by_number(request.column(key), request.column(pairs[key])) or {} for key in keys if key in pairs)
    numbered = sorted(pair for texts in used for pair in texts.items())
    return list(dict.fromkeys(text for number, text in numbered if number != NO_TEXT))
