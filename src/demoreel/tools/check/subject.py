"""The episodes under examination, and what their fields are for, as far as the names tell."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from demoreel.dataset.blocks import Block, blocks_of
from demoreel.dataset.dataset import Dataset
from demoreel.dataset.small_columns import is_small
from demoreel.dataset.source import Source
from demoreel.errors import DataError, Problem, listing
from demoreel.transforms.statistics import Stats, measure


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])({pattern})s?(?![a-z])", re.IGNORECASE)


MAIN_ACTIONS = ("action", "actions")
_ACTION = _words("action")
_NOT_THIS_STEPS = re.compile(r"obs(ervations?)?[/.]|next|(.*[/._])?(prev(ious)?|last)_action", re.IGNORECASE)
_ROBOT = _words("state|proprio|qpos|joint|pos|position|pose|eef|ee|tcp|quat|orientation|robot|gripper|arm|command")
_BOOKKEEPING = _words(
    "index|idx|id|number|timestamp|time|stamp|reward|discount|done|terminal|terminated?|truncated|timeout|success|is|has"
    "|mask|pad|valid|annotation|embedding|language|intrinsic|extrinsic|calibration|covariance|next|info|compress"
    "|logit|prob|logp|logprob"
)
# What a simulator saves in order to restore a scene. It is not trained on, and objects at rest make it constant.
_SIMULATOR = re.compile(r"(env_|sim_|initial_)states?($|/)|states($|/)")
_MOST_NAMED = 8


def is_action(key: str) -> bool:
    return bool(_ACTION.search(key)) and not _NOT_THIS_STEPS.match(key) and not _BOOKKEEPING.search(key)


class Subject:
    def __init__(self, data: Dataset) -> None:
        self.data = data
        self.episodes = np.unique(data._episodes)
        self.unreadable: set[str] = set()  # fields that fail as a whole
        self._stats: dict[str, Stats] = {}

    @property
    def source(self) -> Source:
        """Not an attribute, so that a subject can be pickled."""
        return self.data._source

    @cached_property
    def cut(self) -> set[str]:
        """The ids of the episodes from which edits have left out steps."""
        recorded = {
            lead + episode: length
            for lead, source in self.source.originals
            for episode, length in zip(source.ids, source.lengths.tolist(), strict=True)
        }
        steps = zip(self.source.ids, self.source.lengths.tolist(), strict=True)
        return {episode for episode, length in steps if recorded.get(episode, length) != length}

    @cached_property
    def scanned(self) -> list[str]:
        """The fields that are read whole, even by the default pass."""
        columns = self.source.columns.items()
        return [
            key
            for key, column in columns
            if not column.is_slice and (is_small(column.field) or (is_action(key) and column.field.kind == "numeric"))
        ]

    @cached_property
    def numeric(self) -> list[str]:
        fields = {key: self.source.columns[key].field for key in self.scanned}
        return [key for key, field in fields.items() if field.dtype.kind in "buif" and field._step_bytes]

    @cached_property
    def signals(self) -> list[str]:
        """The numeric fields that a policy may be trained on."""
        keys = [key for key in self.numeric if not (_BOOKKEEPING.search(key) or _SIMULATOR.match(key))]
        return [key for key in keys if key != self.source.time_key and (self.is_float(key) or self.is_robots(key))]

    @cached_property
    def action(self) -> str | None:
        """The field that tells best whether the robot moves."""
        keys = list(filter(is_action, self.signals))
        return max(keys, key=lambda key: (key in MAIN_ACTIONS, self.stats(key)._known["count"].sum()), default=None)

    def is_float(self, key: str) -> bool:
        return self.source.columns[key].field.dtype.kind == "f"

    def is_robots(self, key: str) -> bool:
        """Whether the field is an action, or the robot's own state."""
        return bool(_ACTION.search(key) or _ROBOT.search(key))

    def blocks(self, key: str) -> Iterator[Block]:
        """Of the episodes in which the field can be read."""
        if key not in self.unreadable:
            yield from (one for one in blocks_of(self.source.columns[key], self.episodes) if isinstance(one, Block))

    def absences(self, key: str) -> Iterator[tuple[str, int, int]]:
        """The id of each episode with steps that are marked as absent, the first such step, and their count."""
        column = self.source.columns[key]
        for episode in [] if key in self.unreadable else np.setdiff1d(self.episodes, list(column.gaps)).tolist():
            with suppress(DataError):  # which is a finding of its own
                absent = column.absent(np.arange(*column.starts[episode : episode + 2]))
                if absent is not None and absent.any():
                    yield self.source.ids[episode], int(absent.argmax()), int(absent.sum())

    def stats(self, key: str) -> Stats:
        """Of the finite values, with the dimensions in one row."""
        if key not in self._stats:
            width = int(np.prod(self.source.columns[key].field.shape))
            self._stats[key] = measure(lambda: (block.numbers for block in self.blocks(key)), (width,))
        return self._stats[key]

    def span(self, key: str) -> np.ndarray:
        known = self.stats(key)._known
        return known["max"] - known["min"]

    def dimensions(self, key: str, which: Sequence[int]) -> str:
        """Such as "dimensions 0 (x), 1 (y)"."""
        names = self.source.columns[key].field.names
        labels = [f"{at} ({names[at]})" if names and at < len(names) else str(at) for at in which]
        return f"dimension{'' if len(which) == 1 else 's'} {listing(labels, _MOST_NAMED)}"

    def problem(self, text: str, code: str, key: str, block: Block, row: int, **numbers: Any) -> Problem:
        episode = self.source.ids[block.episodes[row]]
        return Problem(text, code, episode=episode, field=key, step=block.steps[row], **numbers)
