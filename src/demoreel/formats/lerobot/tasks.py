"""The task text of each step."""

import numpy as np

from demoreel.dataset.column import ChangedColumn, Column, Gap
from demoreel.dataset.field import TEXT, TEXT_FIELD
from demoreel.dataset.small_columns import episode_text
from demoreel.errors import DataError, Problem


class IndexedTasks(ChangedColumn):
    """Follows task_index, so the text can change within an episode. `tasks` ascend by index."""

    def __init__(self, task_index: Column, tasks: list[tuple[int, str]], where: str) -> None:
        super().__init__(task_index, self._texts_of, TEXT_FIELD)
        self._where = where
        self._known = np.array([number for number, _ in tasks], np.int64)
        self._texts = np.array([text for _, text in tasks], TEXT)

    def _texts_of(self, numbers: np.ndarray) -> np.ndarray:
        numbers = numbers.reshape(-1)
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
