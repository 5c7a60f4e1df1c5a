"""The task text of each step."""

import numpy as np

from demoreel.dataset.column import Column, Gap
from demoreel.dataset.field import TEXT, TEXT_FIELD
from demoreel.dataset.small_columns import episode_text
from demoreel.errors import DataError, Problem


class IndexedTasks(Column):
    """Follows task_index, so the text can change within an episode. `tasks` ascend by index."""

    in_memory = True

    def __init__(self, task_index: Column, tasks: list[tuple[int, str]], where: str) -> None:
        super().__init__(TEXT_FIELD, task_index.starts, task_index.gaps)
        self._task_index, self._where = task_index, where
        self._known = np.array([number for number, _ in tasks], np.int64)
        self._texts = np.array([text for _, text in tasks], TEXT)

    def prepare(self) -> None:
        self._task_index.prepare()

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        field = self._task_index.field
        numbers = np.empty(len(rows), field.dtype)
        self._task_index.read(rows, numbers.reshape(len(rows), *field.shape))
        positions = self._known.searchsorted(numbers)
        unknown = self._known.take(positions, mode="clip") != numbers
        if unknown.any():
            raise DataError(
                Problem(
                    f"{self._where} has no task {numbers[unknown][0]}. Restore the file the recorder wrote.",
                    "bad-metadata",
                    file=self._where,
                )
            )
        out[...] = self._texts[positions]


def listed_tasks(tasks: list[list[str]], starts: np.ndarray, is_indexed: bool) -> Column:
    """Without a list of tasks, each episode's own must do. If steps have an index, that takes exactly one."""
    column = episode_text([texts[0] if texts else "" for texts in tasks], starts)
    if is_indexed:
        unknown = Gap(
            0, Problem("The list of tasks in meta/ is missing, empty or damaged. Copy it again.", "bad-metadata")
        )
        column.gaps = {episode: unknown for episode, texts in enumerate(tasks) if len(texts) != 1}
    return column
