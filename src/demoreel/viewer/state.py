"""What one viewer shows."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from demoreel.dataset.view import View
from demoreel.errors import Problem, unknown_name
from demoreel.sampling.recipe import Recipe
from demoreel.storage.locations import is_remote
from demoreel.tools.info import first_tasks
from demoreel.tools.starter import starter_fields
from demoreel.viewer.marking import MarksFile

_NOT_UNICODE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class ViewerState:
    """The dataset that one viewer shows, how it was opened, and its marks."""

    data: View
    location: str  # as typed
    open_options: dict[str, Any]
    marks: MarksFile
    recipe: Recipe | None = None
    description: str | None = None  # the file that `data` was described with
    function: str | None = None  # the user's own, before which `recipe` stops
    open_again: Callable[[], View] | None = None
    flags: tuple[str, ...] = ()  # that make a command open the same
    _stamps: dict[str, tuple[int, int] | None] = field(init=False)  # of the files at fault, when `data` was opened

    def __post_init__(self) -> None:
        """Index a large remote dataset now. Pages name episodes by position, which indexing may change."""
        _ = self.data.lengths
        files = {problem.file for problem in self.problems if problem.file and not is_remote(problem.file)}
        object.__setattr__(self, "_stamps", {file: _stamp(file) for file in files})

    @property
    def problems(self) -> list[Problem]:
        """What was found to be missing or damaged when the dataset was opened."""
        source = self.data.source
        gaps = [gap.reason for column in source.columns.values() for gap in list(column.gaps.values())]
        return [*gaps, *(part for problem in source.missing for part in (problem, *(problem.parts or ())))]

    def renewed(self) -> "ViewerState":
        """Open the dataset again if a missing or damaged file has been put back since. Otherwise, return this state."""
        stamps = {file: _stamp(file) for file in self._stamps}
        if self.open_again is None or stamps == self._stamps:
            return self
        renewed = replace(self, data=self.open_again())
        # With the stamps from before the opening, since a copy may have gone on meanwhile.
        renewed._stamps.update({file: stamps[file] for file in stamps.keys() & renewed._stamps})
        self.marks.follow(renewed.data)
        return renewed

    @cached_property
    def main_fields(self) -> list[str]:
        """The cameras, state and actions that a policy would most likely take."""
        return starter_fields(self.data)

    @cached_property
    def ids(self) -> list[str]:
        return self.data.ids

    @cached_property
    def tasks(self) -> list[str]:
        """Each episode's first task, as it was recorded."""
        return first_tasks(self.data)

    def position_of(self, wanted: str) -> int:
        """Find an episode by its id as an address spells it, without any bytes that are not UTF-8."""
        for position, name in enumerate(self.ids):
            if _NOT_UNICODE.sub("\ufffd", name) == wanted:
                return position
        raise unknown_name("episode", wanted, self.ids, self.data.path)


def _stamp(file: str) -> tuple[int, int] | None:
    try:
        status = Path(file).stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
