"""The values of the output's columns: those of the source, and those that LeRobot derives."""

from collections.abc import Iterator, Sequence

import numpy as np

from demoreel.dataset.column import starts_of
from demoreel.dataset.field import TASK, Field
from demoreel.dataset.numbered_texts import numbered_texts
from demoreel.errors import DataError
from demoreel.formats.lerobot.texts import list_name
from demoreel.formats.lerobot.writer.features import Feature
from demoreel.formats.lerobot.writer.names import (
    INDEXES,
    NUMBER,
    TIMESTAMP,
    TextList,
    points_into_tasks,
    source_list,
    texts_in_order,
)
from demoreel.formats.writing.base import Request
from demoreel.runtime.threads import Once

_DERIVED = {TIMESTAMP: Field((), np.dtype(np.float32))} | dict.fromkeys(INDEXES, NUMBER)


class Steps:
    """Episodes are numbered by their position in the request."""

    def __init__(self, request: Request, features: Sequence[Feature]) -> None:
        self.request, self.lengths, self.fps = request, request.lengths, float(request.data.fps or 0)
        self.starts = starts_of(self.lengths)
        given = {feature.name: feature for feature in features}
        # For each column of numbers in a list, the texts to number.
        self._listed = {"task_index": given.pop(TASK, None)}
        number_keys = {text: key for key, text in numbered_texts(request.data.fields).items()}
        for texts in (feature for feature in features if feature.storage == "listed"):
            self._listed[texts.name], given[texts.name] = texts, Feature(number_keys[texts.source], texts.name, NUMBER)
        self._derived = {name: Feature("", name, field) for name, field in _DERIVED.items() if name not in given}
        self.features = [*given.values(), *self._derived.values()]
        self._list_names = {name: list_name(name, given) for name in self._listed}
        self._lists = Once(self._make_lists)

    def __getstate__(self) -> dict[str, object]:
        self._lists()  # here, or each worker would go through all episodes
        return vars(self)

    def lists(self) -> dict[str, list[str]]:
        """The texts of the tasks, and of the subtasks and the like, by the list's name."""
        return {name: own.texts for name, own in self._lists().items()}

    def tasks(self) -> list[str]:
        return self._lists()[TASK].texts

    def tasks_of(self, episode: int) -> list[str]:
        return list(dict.fromkeys(self._texts("task_index", episode)))

    def pieces(self, feature: Feature, episode: int) -> Iterator[np.ndarray]:
        """As stored, a few steps at a time. Each is valid until the next is taken."""
        field = feature.field
        if feature.name in self._derived or (feature.name in self._listed and field.kind != "text"):
            yield self._derive(feature.name, episode).astype(field.dtype)
            return
        for piece in self.request.pieces(feature.source, episode):
            if field.kind == "text":
                self._require_utf8(feature, episode, set(piece.flat))
            yield piece.reshape(len(piece), *field.shape).astype(field.dtype, copy=False)

    def _derive(self, name: str, episode: int) -> np.ndarray:
        steps = np.arange(self.lengths[episode])
        if name in self._listed:
            return self._lists()[self._list_names[name]].numbers(self._texts(name, episode))
        if name == "episode_index":
            return np.full_like(steps, episode)
        return {TIMESTAMP: steps / self.fps, "frame_index": steps, "index": self.starts[episode] + steps}[name]

    def _texts(self, column: str, episode: int) -> list[str]:
        if (feature := self._listed[column]) is None:
            return [""] * self.lengths[episode]
        return [text for piece in self.pieces(feature, episode) for text in piece.tolist()]

    def _make_lists(self) -> dict[str, TextList]:
        """A list that any column but task_index points into begins as the source's, so that its numbers stay."""
        pointing: dict[str, list[str]] = {}
        for one in self.features:
            if points_into_tasks(one.source, self.request.data.fields):
                pointing.setdefault(TASK, ["task_index"]).append(one.source)
            elif one.source and one.name in self._listed:
                pointing.setdefault(self._list_names[one.name], []).append(one.source)
        lists = {name: TextList() for name in self._list_names.values()}
        for name, keys in pointing.items():
            lists[name] = TextList(source_list(self.request, name) or texts_in_order(self.request, keys))
        for column, name in self._list_names.items():
            for episode in range(len(self.lengths)):
                texts = dict.fromkeys(self._texts(column, episode))
                lists[name].add(text for text in texts if text or column == "task_index")  # the others have NO_TEXT
        return lists

    def _require_utf8(self, feature: Feature, episode: int, texts: set[str]) -> None:
        for text in texts:
            try:
                text.encode()
            except UnicodeEncodeError:
                raise DataError(
                    f"{self.request.data.path}: {feature.source!r} of episode {self.request.data[episode].id} holds "
                    "bytes that are not UTF-8, which LeRobot cannot store. Leave the field out, or rewrite the text."
                ) from None
