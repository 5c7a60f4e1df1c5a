"""Verdicts and trim points by episode, kept in a small file outside the dataset."""

import json
import operator
import os
from pathlib import Path
from types import EllipsisType
from typing import TYPE_CHECKING, NamedTuple

from demoreel.errors import DataError, PathNotFoundError, counted
from demoreel.storage.json_files import read_json
from demoreel.storage.locations import as_path, is_remote, look_again
from demoreel.storage.outputs import output_path, require_replaceable, write_whole

if TYPE_CHECKING:
    from demoreel.dataset.dataset import Dataset

FORMAT = "demoreel-marks"
VERSION = 1


class Mark(NamedTuple):
    """`verdict` is "keep" or "drop". The steps from `start` up to but not including `stop` stay."""

    verdict: str | None = None
    start: int | None = None
    stop: int | None = None


class Marks:
    def __init__(self) -> None:
        self._entries: dict[str, tuple[int, Mark]] = {}  # with each episode's length
        self._name = "The marks"

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Marks":
        look_again(path)
        file, marks = as_path(path) if is_remote(path) else Path(path).expanduser(), cls()
        if not file.is_file():
            raise PathNotFoundError(f"There is no marks file at {file}.")
        stored = read_json(file)
        if stored.get("format") != FORMAT or type(stored.get("version")) is not int:
            raise DataError(f'{file} is not a marks file: it lacks "format": "{FORMAT}" or a version.')
        if stored["version"] > VERSION:
            raise DataError(
                f"{file} has format version {stored['version']}, and this demoreel reads up to version {VERSION}. "
                "Upgrade it: pip install --upgrade demoreel"
            )
        if not isinstance(stored.get("episodes"), dict):
            raise DataError(f'{file} lacks "episodes", an object with an entry for each marked episode.')
        for name, entry in stored["episodes"].items():
            if not isinstance(entry, dict) or "length" not in entry or entry.keys() - {"length", *Mark._fields}:
                raise DataError(f"{file}: episode {name} needs a length, and may have a verdict, a start and a stop.")
            try:
                marks.set(name, **entry)
            except ValueError as error:
                raise DataError(f"{file}: {error}") from None
        marks._name = f"The marks in {file}"
        return marks

    def get(self, id: str) -> Mark:
        """All None for an episode that has no mark."""
        return self._entries[id][1] if id in self._entries else Mark()

    def set(
        self,
        id: str,
        length: int,
        verdict: str | EllipsisType | None = ...,
        start: int | EllipsisType | None = ...,
        stop: int | EllipsisType | None = ...,
    ) -> None:
        """Mark an episode of `length` steps. What is left out stays as it is, and None clears."""
        old, length = self.get(id), _whole_number(id, "length", length)
        verdict = old.verdict if verdict is ... else verdict
        start = old.start if start is ... else None if start is None else _whole_number(id, "start", start)
        stop = old.stop if stop is ... else None if stop is None else _whole_number(id, "stop", stop)
        if verdict not in (None, "keep", "drop"):
            raise ValueError(f"The verdict of episode {id} must be 'keep' or 'drop', not {verdict!r}.")
        first, end = start or 0, length if stop is None else stop
        if not 0 <= first < end <= length:
            raise ValueError(f"Episode {id} has {counted(length, 'step')}, so it cannot run from {first} to {end}.")
        if (mark := Mark(verdict, start, stop)) == Mark():
            self._entries.pop(id, None)
        else:
            self._entries[id] = length, mark

    def save(self, path: str | os.PathLike[str]) -> None:
        """An episode on each line, so that the file reads and merges well under version control."""
        lines = []
        for name, (length, mark) in self._entries.items():
            entry = {"length": length, **{key: value for key, value in mark._asdict().items() if value is not None}}
            lines.append(f"\n  {json.dumps(name)}: {json.dumps(entry)}")
        text = f'{{\n "format": "{FORMAT}",\n "version": {VERSION},\n "episodes": {{{",".join(lines)}\n }}\n}}\n'
        out = output_path(path)
        require_replaceable(out, "a marks file", lambda file: read_json(file).get("format") == FORMAT)
        write_whole(out, text.encode())

    def require_for(self, data: "Dataset") -> None:
        """Refuse marks that were made for other data. They may name episodes outside a selection or split."""
        lengths = dict(zip(data._source.ids, data._source.lengths.tolist(), strict=True))
        for name, (length, _) in self._entries.items():
            if lengths.get(name) != length:
                found = f"has {counted(lengths[name], 'step')} in" if name in lengths else "is not in"
                raise DataError(
                    f"{self._name} are for other data: episode {name}, of {counted(length, 'step')}, {found} "
                    f"{data.path}. Use them with the dataset that was marked."
                )


def _whole_number(episode: str, what: str, value: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ValueError(f"The {what} of episode {episode} must be a whole number, not {value!r}.")
    return operator.index(value)
