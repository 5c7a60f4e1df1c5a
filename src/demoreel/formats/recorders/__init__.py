"""The table of known recorders and datasets: how to recognize each, and what its data means.

The table is data: a TOML file for each format lies beside this one, and docs/meaning.md explains an entry.
"""

import json
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from importlib.resources import files
from typing import Any

from demoreel.dataset.description import Description
from demoreel.dataset.source import Source
from demoreel.errors import DataError
from demoreel.storage.cache import Cache
from demoreel.storage.cache_file import Draft

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


@dataclass(frozen=True)
class Signature:
    """What the files of one recorder have. All that is given must hold.

    Attributes:
        name: The names that the dataset may give itself.
        fields: Keys that it has. `*` stands for any text.
        lacks: Keys that it does not have.
        widths: The number of dimensions of some fields.
        encoded: Keys of frames that are stored as JPEG or PNG.
        raw: Keys of frames that are not.
        path: A regular expression that is found in the path of the first episode's file.
        meta: For some entries of the first episode's metadata, a regular expression that is found in its text.
    """

    name: list[str] = field(default_factory=list)
    fields: list[str] = field(default_factory=list)
    lacks: list[str] = field(default_factory=list)
    widths: dict[str, int] = field(default_factory=dict)
    encoded: list[str] = field(default_factory=list)
    raw: list[str] = field(default_factory=list)
    path: str = ""
    meta: dict[str, str] = field(default_factory=dict)

    def fits(self, source: Source) -> bool:
        """The cheap tests come first, so that most datasets are told apart without a read."""
        columns = source.columns
        return (
            (not self.name or source.name in self.name)
            and all(any(_matching(source, pattern)) for pattern in (*self.fields, *self.encoded, *self.raw))
            and not any(any(_matching(source, pattern)) for pattern in self.lacks)
            and all(key in columns and columns[key].field.shape == (width,) for key, width in self.widths.items())
            and all(columns[key].is_encoded for pattern in self.encoded for key in _matching(source, pattern))
            and not any(columns[key].is_encoded for pattern in self.raw for key in _matching(source, pattern))
            and (not self.path or bool(re.search(self.path, source.file_of(0) if source.file_of else str(source.path))))
            and (not self.meta or _has_meta(source, self.meta))
        )


@dataclass(frozen=True)
class Recorder:
    """One entry of the table.

    Attributes:
        name: What `info` calls it. An entry without one adds facts to whichever recorder the files match.
        facts: The keywords of `Dataset.describe`, as they stand in the file.
        action_is_next_state: It stores no action, and its own trainers predict the next state.
        note: Something that its users must know and that no fact can state.
    """

    name: str | None
    signature: Signature
    facts: Mapping[str, Any]
    action_is_next_state: bool = False
    note: str | None = None

    @property
    def description(self) -> Description:
        return Description.parse(self.facts)


def recognize(source: Source) -> list[Recorder]:
    """The entries that a source matches, in the table's order, which goes from the general to the particular."""
    return [recorder for recorder in recorders_of(source.format) if source.ids and recorder.signature.fits(source)]


@cache
def recorders_of(format: str) -> list[Recorder]:
    """The table's entries for one format."""
    table = files(__name__) / f"{format}.toml"
    entries = tomllib.loads(table.read_text("utf-8"))["recorder"] if table.is_file() else []
    return [
        Recorder(
            name=entry.pop("name", None),
            signature=Signature(**entry.pop("match")),
            action_is_next_state=entry.pop("action_is_next_state", False),
            note=entry.pop("note", None),
            facts=entry,
        )
        for entry in entries
    ]


def _matching(source: Source, pattern: str) -> Iterator[str]:
    return (key for key in source.columns if fnmatchcase(key, pattern))


def _has_meta(source: Source, wanted: Mapping[str, str]) -> bool:
    """Reading metadata opens a file, which a later `open` should not have to, so the answer is cached."""

    def look() -> Draft:
        try:
            meta = source.meta(0)
        except DataError:  # which `check` reports
            meta = {}
        texts = {name: _as_text(meta[name]) for name in wanted if name in meta}
        return Draft({"fits": all(name in texts and re.search(wanted[name], texts[name]) for name in wanted)})

    if source.version is None:
        return bool(look().meta["fits"])
    return bool(Cache(source.path).load(("recorder", source.ids[0], wanted), source.version, look).meta["fits"])


def _as_text(value: object) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict) else str(value)
