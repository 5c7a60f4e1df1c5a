"""The values of the output's columns: those of the source, and those that LeRobot derives."""

from collections.abc import Iterator, Sequence

import numpy as np

from demoreel.dataset.column import starts_of
from demoreel.dataset.field import TASK, Field
from demoreel.errors import DataError
from demoreel.storage.threads import Once
from demoreel.tools.convert.lerobot.features import Feature
from demoreel.tools.convert.lerobot.names import INDEXES, TIMESTAMP
from demoreel.tools.convert.request import Request

_DERIVED = {TIMESTAMP: Field((), np.dtype(np.float32))} | dict.fromkeys(INDEXES, Field((), np.dtype(np.int64)))


class Steps:
    """Episodes are numbered by their position in the request. The list of tasks begins with `first_tasks`."""

    def __init__(self, request: Request, features: Sequence[Feature], first_tasks: Sequence[str]) -> None:
        self.request, self.lengths, self.fps = request, request.lengths, float(request.data.fps or 0)
        self.starts = starts_of(self.lengths)
        given = {feature.name: feature for feature in features}
        self._task = given.pop(TASK, None)
        self._derived = [Feature("", name, field) for name, field in _DERIVED.items() if name not in given]
        self.features = [*given.values(), *self._derived]
        self._first_tasks = first_tasks
        self._task_numbers = Once(self._number_tasks)

    def __getstate__(self) -> dict[str, object]:
        self._task_numbers()  # here, or each worker would go through all episodes
        return vars(self)

    def tasks(self) -> list[str]:
        return [
            *self._first_tasks,
            *(task for task, at in self._task_numbers().items() if at >= len(self._first_tasks)),
        ]

    def tasks_of(self, episode: int) -> list[str]:
        return list(dict.fromkeys(self._task_texts(episode)))

    def pieces(self, feature: Feature, episode: int) -> Iterator[np.ndarray]:
        """As stored, a few steps at a time. Each is valid until the next is taken."""
        field = feature.field
        if any(feature is derived for derived in self._derived):
            yield self._derive(feature.name, episode).astype(field.dtype)
            return
        for piece in self.request.pieces(feature.source, episode):
            if field.kind == "text":
                self._require_utf8(feature, episode, set(piece.flat))
            yield piece.reshape(len(piece), *field.shape).astype(field.dtype, copy=False)

    def _derive(self, name: str, episode: int) -> np.ndarray:
        steps = np.arange(self.lengths[episode])
        if name == "task_index":
            return np.array(list(map(self._task_numbers().__getitem__, self._task_texts(episode))))
        if name == "episode_index":
            return np.full_like(steps, episode)
        return {TIMESTAMP: steps / self.fps, "frame_index": steps, "index": self.starts[episode] + steps}[name]

    def _task_texts(self, episode: int) -> list[str]:
        if self._task is None:
            return [""] * self.lengths[episode]
        return [text for piece in self.pieces(self._task, episode) for text in piece.tolist()]

    def _number_tasks(self) -> dict[str, int]:
        numbers = {task: number for number, task in reversed(list(enumerate(self._first_tasks)))}
        repeats = len(self._first_tasks) - len(numbers)
        for episode in range(len(self.lengths)):
            for task in self.tasks_of(episode):
                numbers.setdefault(task, len(numbers) + repeats)
        return numbers

    def _require_utf8(self, feature: Feature, episode: int, texts: set[str]) -> None:
        for text in texts:
            try:
                text.encode()
            except UnicodeEncodeError:
                raise DataError(
                    f"{self.request.data.path}: {feature.source!r} of episode {self.request.data[episode].id} holds "
                    "bytes that are not UTF-8, which LeRobot cannot store. Leave the field out, or rewrite the text."
                ) from None
