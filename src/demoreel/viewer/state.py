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
class ViewerState:
    """The dataset that one viewer shows, how it was opened, and its marks."""

    data: View
    location: str  # as typed
    open_options: dict[str, Any]
    marks: MarksFile
    recipe: Recipe | None = None
    description: str | None = None  # the file that `data` was described with

    def __post_init__(self) -> None:
        """Index a large remote dataset now. Pages name episodes by position, which indexing may change."""
        _ = self.data.lengths

    @cached_property
    def main_fields(self) -> list[str]:
        """The cameras, state and actions that a policy would most likely take."""
        return starter_fields(self.data)

    @cached_property
    def ids(self) -> list[str]:
        return self.data.ids

    def position_of(self, wanted: str) -> int:
        """Find an episode by its id as an address spells it, without any bytes that are not UTF-8."""
        for position, name in enumerate(self.ids):
            if _NOT_UNICODE.sub("\ufffd", name) == wanted:
                return position
        raise unknown_name("episode", wanted, self.ids, self.data.path)
