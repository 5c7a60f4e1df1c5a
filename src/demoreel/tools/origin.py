"""The dataset that an output is made from, and the fingerprint that tells when it has changed."""

import copy
import json
import os
from functools import cached_property
from itertools import chain
from typing import Any

from demoreel.dataset.source import Source
from demoreel.dataset.view import DatasetLike
from demoreel.errors import DataError
from demoreel.formats import opening
from demoreel.formats.saved_meaning import meaning_to_json
from demoreel.output.listing import Listing, list_files
from demoreel.storage.cache import digest
from demoreel.storage.locations import as_path

_NOT_CONTENT = ("checksums", "format")


class Origin:
    """`original` is the dataset as it was passed in. `data` is the same one opened again, and is the one to read."""

    def __init__(self, data: DatasetLike | str | os.PathLike[str]) -> None:
        self.original = opening.open_unless_open(data)
        self._listed = self._files_now()
        # This opens it again, which refuses files that have changed. So the fingerprint is of what was given.
        self.data = copy.copy(self.original)

    @cached_property
    def options(self) -> dict[str, Any]:
        """The keywords of `open` that bear on the values."""
        given = self.original.source.options.keywords()
        if "fps" in given:
            given["fps"] = float(given["fps"])  # 30, 30.0 and NumPy's 30 are one rate
        return {name: value for name, value in given.items() if name not in _NOT_CONTENT}

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the files' names, sizes and times, the options, the selection, the edits and the meaning.

        No content is read. The meaning is in it because it decides values, such as colours and the order of joints.
        """
        options = sorted((name, value) for name, value in self.options.items() if name != "split")
        edits = filter(None, [self.original.source.edits])
        files = "".join(map(digest, self._listed))
        meaning = json.dumps(meaning_to_json(self.original.source), sort_keys=True)
        return digest((files, options, self.original.episodes.tolist(), self.original.fingerprint, meaning, *edits))

    def require_unchanged(self) -> None:
        if (now := self._files_now()) != self._listed and not self._is_only_touched(now):
            paths = " or ".join(map(str, self.original.paths))
            raise DataError(f"{paths} changed while it was being read. Try again once nothing writes to it.")

    def _is_only_touched(self, now: list[Listing]) -> bool:
        """Whether nothing but status-change times differ, and the content is the same, as after `chmod`."""
        if [file[:3] for file in chain(*now)] != [file[:3] for file in chain(*self._listed)]:
            return False
        try:
            copy.copy(self.data)
        except DataError:
            return False
        return True

    def _files_now(self) -> list[Listing]:
        source = self.original.source
        return list(map(_listing_of_source, source.parts))


def _listing_of_source(source: Source) -> Listing:
    root = source.path
    sidecar = [root.with_suffix(".json")] if root.is_file() else []  # such as ManiSkill's, which may come later
    return list_files(root, *sidecar, *map(as_path, source.linked_files))
