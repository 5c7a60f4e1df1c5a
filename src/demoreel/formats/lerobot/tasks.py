"""The texts that a step's numbers stand for: its task, and perhaps its subtask and other annotations."""

from collections.abc import Container

import numpy as np

from demoreel.dataset.column import ChangedColumn, Column, Gap
from demoreel.dataset.field import TASK, TEXT, TEXT_FIELD
from demoreel.dataset.small_columns import episode_text
from demoreel.errors import DataError, Problem

NO_TEXT = -1  # annotation tools give this number to steps that nobody has labelled
_GALAXEA = ("coarse_task_index", "quality_index", "coarse_quality_index")


def list_name(key: str, keys: Container[str]) -> str:
    """The list under meta/ that the column `key` would point into, in a dataset with the columns `keys`.

    It is "subtask" for subtask_index and meta/subtasks.parquet. GR00T and Galaxea put all their texts among the tasks.
    """
    is_task = key.startswith("annotation.") or (key in _GALAXEA and _GALAXEA[0] in keys)
    return TASK if is_task else key.removesuffix("_index")


class IndexedTexts(ChangedColumn):
    """Follows a column such as task_index, so the text can change within an episode. `texts` ascend by number."""

    def __init__(self, numbers: Column, texts: list[tuple[int, str]], name: str, where: str) -> None:
        super().__init__(numbers, self._texts_of, TEXT_FIELD)
        self._name, self._where = name, where
        self._known = np.array([number for number, _ in texts], np.int64)
        self._texts = np.array([text for _, text in texts], TEXT)

    def _texts_of(self, numbers: np.ndarray) -> np.ndarray:
        numbers = numbers.reshape(-1)
        positions = self._known.searchsorted(numbers)
        unknown = self._known.take(positions, mode="clip") != numbers
        if unknown.any():
            raise DataError(
                Problem(
                    f"{self._where} has no {self._name} {numbers[unknown][0]}. Restore the file the recorder wrote.",
                    "bad-metadata",
                    file=self._where,
                )
            )
        return self._texts[positions]


def listed_tasks(tasks: list[list[str]], starts: np.ndarray, is_indexed: bool) -> Column:
    """Without a list of tasks, each episode's own must do. If steps have an index, that takes exactly one."""
    column = episode_text([texts[0] if texts else "" for texts in tasks], starts)
    if is_indexed:
        unknown = Gap(
            0, Problem("The list of tasks in meta/ is missing, empty or damaged. Copy it again.", "bad-metadata")
        )
        column.gaps = {episode: unknown for episode, texts in enumerate(tasks) if len(texts) != 1}
    return column
