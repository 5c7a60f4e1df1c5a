"""Decide which of a source's extra files, and entries of info.json, are still true of the output."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from demoreel.dataset.field import TASK
from demoreel.formats.lerobot.writer.inherited import Inherited
from demoreel.formats.lerobot.writer.steps import Steps
from demoreel.formats.lerobot.writer.text_lists import source_list
from demoreel.formats.writing.base import LeftOut
from demoreel.formats.writing.extras import NOTICE

MODALITY = "meta/modality.json"
_ALWAYS_TRUE = ("tools",)  # the functions that a policy may call, which depend on no episode


class Carried:
    """What demoreel cannot read may refer to any episode, step, task or field, so it goes only into a whole copy."""

    def __init__(self, steps: Steps, inherited: Inherited) -> None:
        self._extras, self._has_modality = steps.request.extras, steps.request.options.modality
        files, entries = self._extras.files, self._extras.entries
        is_copy = bool(files or entries) and inherited.is_lerobot and _is_whole_copy(steps, inherited)
        # The source's own list of subtasks may say more than the one that is written, so it is kept if it still fits.
        numbered = [one.name.removesuffix("_index") for one in steps.features if one.name == one.source]
        tables = {table: name for name in numbered for table in files if table.rpartition(".")[0] == f"meta/{name}s"}
        written = steps.lists() if tables else {}
        self._rewritten = [
            table
            for table, name in tables.items()
            if name in written and written[name] != source_list(steps.request, name)
        ]
        self._files = [
            name
            for name in files
            if NOTICE.fullmatch(name) or name in tables or (is_copy and name.startswith("meta/") and name != MODALITY)
            if name not in self._rewritten and self._extras.content(name) is not None
        ]
        self.entries: dict[str, Any] = {
            name: values[0]
            for name, values in entries.items()
            if (is_copy or name in _ALWAYS_TRUE) and all(value == values[0] for value in values)
        }

    def left_out(self) -> Iterator[LeftOut]:
        if MODALITY in self._extras.files and not self._has_modality:
            yield LeftOut(f"the source's {MODALITY}", "it is written only with modality=True (--modality)")
        why = "it may not be true of the output. Copy it if it is"
        yield from self._extras.left_out({*self._files, *self._rewritten, *self.entries, MODALITY}, why)

    def write(self, folder: Path, info: bytes) -> None:
        for name in self._files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(self._extras.content(name, info) or b"")


def _is_whole_copy(steps: Steps, inherited: Inherited) -> bool:
    """Whether every episode, step, task and field keeps its number or name, and frames their size."""
    request, data = steps.request, steps.request.data
    names = {one.name for one in steps.features if one.source in (one.name, "")}
    return (
        not (data.source.edits or data.source.missing or request.options.size)
        and np.array_equal(data.episodes, np.arange(len(data.source.ids)))
        and data.ids == [str(number) for number in range(len(data))]
        and names >= inherited.feature_names
        and inherited.fps == data.fps
        and (source_list(request, TASK) or [])[: len(steps.tasks())] == steps.tasks()
    )
