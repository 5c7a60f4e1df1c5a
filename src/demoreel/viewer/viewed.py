"""What one viewer shows."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from demoreel.dataset.view import View
from demoreel.errors import unknown_name
from demoreel.sampling.recipe import Recipe
from demoreel.tools.starter import starter_fields
from demoreel.viewer.marking import MarksFile

_NOT_UNICODE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Viewed:
    data: View
    location: str  # as typed
    open_options: dict[str, Any]
    marks: MarksFile
    recipe: Recipe | None = None
    description: str | None = None  # the file that `data` was described with

    def __post_init__(self) -> None:
        """Pages name episodes by position, which may move until a large remote dataset is indexed."""
        _ = self.data.lengths

    @cached_property
    def main_fields(self) -> list[str]:
        """The likeliest cameras, state and actions."""
        return starter_fields(self.data)

    @cached_property
    def ids(self) -> list[str]:
        return [episode.id for episode in self.data]

    def position_of(self, wanted: str) -> int:
        """From an id as an address spells it, which has no way to write bytes that are not UTF-8."""
        for position, name in enumerate(self.ids):
            if _NOT_UNICODE.sub("\ufffd", name) == wanted:
                return position
        raise unknown_name("episode", wanted, self.ids, self.data.path)
