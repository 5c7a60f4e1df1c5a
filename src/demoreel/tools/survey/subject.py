"""The episodes under examination, and what their fields are for.

The dataset's meaning decides. Fields that it does not speak of are examined too, as their names hint.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from demoreel.dataset.blocks import Block, blocks_of
from demoreel.dataset.field import Dimension, holds_rotation
from demoreel.dataset.guesses import Hint, is_whole_action, may_be_action
from demoreel.dataset.small_columns import is_small
from demoreel.dataset.source import Source
from demoreel.dataset.view import View
from demoreel.errors import UNREADABLE, Problem, listing
from demoreel.transforms.statistics import arrays_of, measure

_MOST_NAMED = 8


class Subject:
    """What every check is given: the episodes, their fields by purpose, and statistics that are measured once."""

    def __init__(self, data: View) -> None:
        self.data = data
        self.episodes = np.unique(data.episodes)
        self.unreadable: set[str] = set()  # fields that fail as a whole
        self._stats: dict[str, dict[str, np.ndarray]] = {}

    @property
    def source(self) -> Source:
        """The source, which is no attribute so that a subject can be pickled."""
        return self.data.source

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
            if not column.is_slice
            and (is_small(column.field) or (self.is_action(key) and column.field.kind == "numeric"))
        ]

    @cached_property
    def numeric(self) -> list[str]:
        fields = {key: self.source.columns[key].field for key in self.scanned}
        return [key for key, field in fields.items() if field.dtype.kind in "buif" and field.nbytes]

    @cached_property
    def signals(self) -> list[str]:
        """The numeric fields that a policy may be trained on."""
        stated = (*self._stated("action"), *self._stated("state"))
        keys = [
            key
            for key in self.numeric
            if key in stated or not (Hint.BOOKKEEPING.search(key) or Hint.SIMULATOR.search(key))
        ]
        return [key for key in keys if key != self.source.time_key and (self.is_float(key) or self.is_robots(key))]

    @cached_property
    def action(self) -> str | None:
        """The field that tells best whether the robot moves."""
        keys = list(filter(self.is_action, self.signals))
        if self.source.meaning.origins.get(("action", "")) == "user":
            keys = [key for key in keys if key in self.data.roles.action] or keys
        return max(
            keys,
            key=lambda key: (is_whole_action(key), may_be_action(key), self.stats(key)["count"].sum()),
            default=None,
        )

    def is_action(self, key: str) -> bool:
        """Tell whether the field is a part of the action, or may be another form of it."""
        return key in self.data.roles.action or may_be_action(key)

    def _stated(self, role: str) -> tuple[str, ...]:
        """Return the fields of a role, unless they are a guess."""
        return () if self.source.meaning.origins.get((role, "")) == "names" else getattr(self.data.roles, role)

    def is_float(self, key: str) -> bool:
        return self.source.columns[key].field.dtype.kind == "f"

    def is_robots(self, key: str) -> bool:
        """Tell whether the field is an action, or the robot's own state."""
        return key in (*self.data.roles.action, *self.data.roles.state) or bool(Hint.ROBOT.search(key))

    def holds_rotations(self, key: str) -> bool:
        dimensions = self.source.columns[key].field.dimensions
        return bool(Hint.ROTATION.search(key)) or any(map(holds_rotation, dimensions or ()))

    def abrupt(self, key: str) -> np.ndarray:
        """Flag the dimensions that change abruptly by nature, as grippers, speeds and forces do."""
        field = self.source.columns[key].field
        names = (*(field.names or ()), *[""] * math.prod(field.shape))[: math.prod(field.shape)]
        hinted = [bool(Hint.ABRUPT.search(key) or Hint.ABRUPT.search(name)) for name in names]
        origins = self.source.meaning.origins
        is_described = origins.get(("dimensions", key)) == "user"
        # An environment's whole observation holds speeds too, in places that nothing tells.
        is_mixed = not (Hint.ROBOT.search(key) or self.is_action(key) or origins.get(("state", "")) == "user")
        for at, known in enumerate(field.dimensions or [Dimension()] * len(hinted)):
            if known.part == "gripper" or known.motion == "velocity":
                # A gripper among a robot's joints is spared only once its values show it to be a switch.
                hinted[at] |= is_described or not Hint.ROBOT.search(key)
            elif is_described and known.part:
                hinted[at] = False
            elif is_mixed and known.motion is None:
                hinted[at] = True
        return np.array(hinted, bool)

    def blocks(self, key: str) -> Iterator[Block]:
        """Read the field, a block of episodes at a time, skipping those in which it cannot be read."""
        if key not in self.unreadable:
            yield from (one for one in blocks_of(self.source.columns[key], self.episodes) if isinstance(one, Block))

    def absences(self, key: str) -> Iterator[tuple[str, int, int]]:
        """Yield the id of each episode with steps that are marked as absent, the first such step, and their count."""
        column = self.source.columns[key]
        for episode in [] if key in self.unreadable else np.setdiff1d(self.episodes, list(column.gaps)).tolist():
            with suppress(*UNREADABLE):  # which is a finding of its own
                absent = column.absent(np.arange(*column.starts[episode : episode + 2]))
                if absent is not None and absent.any():
                    yield self.source.ids[episode], int(absent.argmax()), int(absent.sum())

    def stats(self, key: str) -> dict[str, np.ndarray]:
        """Measure the finite values, with the dimensions in one row."""
        if key not in self._stats:
            width = math.prod(self.source.columns[key].field.shape)
            self._stats[key] = arrays_of(measure(lambda: (block.numbers for block in self.blocks(key)), (width,)))
        return self._stats[key]

    def span(self, key: str) -> np.ndarray:
        known = self.stats(key)
        return known["max"] - known["min"]

    def dimensions(self, key: str, which: Sequence[int]) -> str:
        """Name dimensions for a message, as in "dimensions 0 (x), 1 (y)"."""
        names = self.source.columns[key].field.names
        labels = [f"{at} ({names[at]})" if names and at < len(names) else str(at) for at in which]
        return f"dimension{'' if len(which) == 1 else 's'} {listing(labels, _MOST_NAMED)}"

    def problem(self, text: str, code: str, key: str, block: Block, row: int, **numbers: Any) -> Problem:
        episode = self.source.ids[block.episodes[row]]
        return Problem(text, code, episode=episode, field=key, step=block.steps[row], **numbers)
