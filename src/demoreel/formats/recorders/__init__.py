"""The table of known recorders and datasets: how to recognize each, and what its data means.

The table is data: a TOML file for each format lies beside this one, and docs/meaning.md explains an entry.
"""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from demoreel.dataset.column import Column, has_rows, read_values
from demoreel.dataset.description import Description
from demoreel.dataset.field import TASK
from demoreel.dataset.source import Source
from demoreel.errors import DamageError
from demoreel.runtime.threads import map_threads
from demoreel.storage.cache import Cache, Draft, digest

# How an episode fits a signature. It is UNSURE if it has lost the very field that would tell.
MISSES, UNSURE, FITS = range(3)
_MOST_FILES = 32  # whose metadata is read
_COMMENT_BYTES = 1024  # a JPEG file's comment precedes its tables and pixels


@dataclass(frozen=True)
class Signature:
    """What the files of one recorder have. All that is given must hold. In a key, `*` stands for any text.

    Attributes:
        name: The names that the dataset may give itself.
        fields: Keys that it stores, whether or not they have a row for each step.
        lacks: Keys that it does not store.
        only: It has no fields but those that the signature names.
        widths: The number of dimensions of some vectors, or the width of some frames.
        stored_as: The dtype of some fields, or their Zarr codec.
        encoded: Keys of frames that are stored as JPEG or PNG.
        raw: Keys of frames that are not.
        marked: For some encoded frames, a text in the header of an episode's first one.
        equal: Keys of fields that hold the same values.
        within: For some fields, a bound on the size of all their dimensions, which holds at most steps.
        meta: For some entries of the episodes' metadata, a regular expression that is found in its text.
        unless: Signatures that the files do not have.
    """

    name: list[str] = field(default_factory=list)
    fields: list[str] = field(default_factory=list)
    lacks: list[str] = field(default_factory=list)
    only: bool = False
    widths: dict[str, int] = field(default_factory=dict)
    stored_as: dict[str, str] = field(default_factory=dict)
    encoded: list[str] = field(default_factory=list)
    raw: list[str] = field(default_factory=list)
    marked: dict[str, str] = field(default_factory=dict)
    equal: list[str] = field(default_factory=list)
    within: dict[str, float] = field(default_factory=dict)
    meta: dict[str, str] = field(default_factory=dict)
    unless: list["Signature"] = field(default_factory=list)

    @staticmethod
    def parse(stated: Mapping[str, Any]) -> "Signature":
        return Signature(**{**stated, "unless": [Signature.parse(other) for other in stated.get("unless", ())]})

    def fit(self, source: Source, meta: Callable[[int], dict[str, Any] | None]) -> np.ndarray:
        """Return MISSES, UNSURE or FITS for each episode. `meta` gives its metadata, or None if unreadable."""
        fit = np.full(len(source.ids), FITS, np.int8)
        for test in self._tests(source, meta):
            if not (fit := np.minimum(fit, test).astype(np.int8)).any():
                break
        return fit

    def _tests(self, source: Source, meta: Callable[[int], dict[str, Any] | None]) -> Iterator[np.ndarray | int]:
        """Yield the result of each test. The cheap ones come first, so that most datasets need no read."""
        named = [*self.fields, *self.widths, *self.encoded, *self.raw, *self.marked, *self.equal, *self.within]
        named += self.stored_as
        yield FITS * self._has_keys(source, named)
        for pattern in named:  # a pattern needs only one of its fields in an episode
            if present := [has_rows(column) for column in _columns(source, pattern)]:
                yield np.where(np.any(present, axis=0), FITS, UNSURE)
        for patterns, wanted in ((self.encoded, True), (self.raw, False)):
            for column in [column for pattern in patterns for column in _columns(source, pattern)]:
                fits = [not there or column.is_encoded_in(n) == wanted for n, there in enumerate(has_rows(column))]
                yield FITS * np.array(fits)
        yield FITS * (not self.meta or _has_meta(source, meta, self.meta))
        if self.equal:
            yield _of_values(
                lambda first, *others: all(np.array_equal(first, one) for one in others), source, self.equal
            )
        for key, bound in self.within.items():
            yield _of_values(partial(_is_mostly_within, bound), source, [key])
        for pattern, text in self.marked.items():
            look = partial(_has_mark, _columns(source, pattern), text.encode())
            yield np.array(map_threads(look, range(len(source.ids)), "Reading frame headers"))
        for other in self.unless:
            yield FITS - other.fit(source, meta)

    def _has_keys(self, source: Source, named: list[str]) -> bool:
        if self.name and source.name not in self.name:
            return False
        stored = [*source.columns, *source.unread]
        return (
            all(_among(stored if pattern in self.fields else source.columns, pattern) for pattern in named)
            and not any(_among(stored, pattern) for pattern in self.lacks)
            and (not self.only or set(stored) <= {TASK, *named})
            and all(_width(column) == width for key, width in self.widths.items() for column in _columns(source, key))
            and all(
                stored_as in (column.field.dtype.name, column.codec)
                for key, stored_as in self.stored_as.items()
                for column in _columns(source, key)
            )
        )


@dataclass(frozen=True)
class Recorder:
    """One entry of the table.

    Attributes:
        name: What `info` calls it. An entry without one adds facts to whichever recorder the files match.
        facts: The keywords of `Dataset.describe` but for `channel_order`, as they stand in the file.
        channel_order: How some cameras are stored: "rgb", "bgr", or "unknown" if only a later entry can tell. Unlike
            the other facts, it holds for the episodes that fit even if others do not.
        action_is_next_state: It stores no action, and its own trainers predict the next state.
        note: Something that its users must know and that no fact can state.
    """

    name: str | None
    signature: Signature
    facts: Mapping[str, Any]
    channel_order: Mapping[str, str]
    action_is_next_state: bool
    note: str | None

    @staticmethod
    def parse(entry: Mapping[str, Any]) -> "Recorder":
        facts = {key: value for key, value in entry.items() if key != "rewrite"}  # which only presets ask for
        return Recorder(
            name=facts.pop("name", None),
            signature=Signature.parse(facts.pop("match")),
            channel_order=facts.pop("channel_order", {}),
            action_is_next_state=facts.pop("action_is_next_state", False),
            note=facts.pop("note", None),
            facts=facts,
        )

    @property
    def description(self) -> Description:
        return Description.parse(self.facts)


def recognize(source: Source) -> list[tuple[Recorder, np.ndarray]]:
    """Return the entries that some episode may fit, each with how every episode fits it.

    They are in the table's order, which goes from the general to the particular. The answer is cached, so that a later
    `open` neither parses the table nor reads what a signature asks about.
    """
    if not (table := _table(format := source.recorders or source.format)) or not source.ids:
        return []

    def look() -> Draft:
        meta = cache(partial(_readable_meta, source))
        fits = [(entry, Signature.parse(entry["match"]).fit(source, meta)) for entry in entries_of(format)]
        fits = [(entry, fit) for entry, fit in fits if fit.any()]
        return Draft({"entries": [entry for entry, _ in fits]}, {str(n): fit for n, (_, fit) in enumerate(fits)})

    if source.version is None:
        found = look().in_memory()
    else:
        name = "recorders", len(source.ids), list(source.columns)
        found = Cache(source.path).load(name, (source.version, source.name, source.ids[0], digest(table)), look)
    return [(Recorder.parse(entry), found.arrays[str(n)].copy()) for n, entry in enumerate(found.meta["entries"])]


@cache
def entries_of(format: str, kind: str = "recorder") -> list[dict[str, Any]]:
    """Return the table's entries for one format, as they stand in the file. Folders have the kind "layout"."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    entries: list[dict[str, Any]] = tomllib.loads(_table(format)).get(kind, [])
    return entries


def table_digest(format: str) -> str:
    return digest(_table(format))


def entries_with_rewrites() -> list[dict[str, Any]]:
    """Return the entries of the datasets whose actions a well-known loader rewrites."""
    return [entry for entry in entries_of("rlds") if "rewrite" in entry]


@cache
def _table(format: str) -> str:
    path = Path(__file__).with_name(f"{format}.toml")
    return path.read_text("utf-8") if path.is_file() else ""


def _among(keys: Iterable[str], pattern: str) -> list[str]:
    return [key for key in keys if key == pattern or fnmatchcase(key, pattern)]


def _columns(source: Source, pattern: str) -> list[Column]:
    return [source.columns[key] for key in _among(source.columns, pattern)]


def _width(column: Column) -> int | None:
    shape = column.field.shape
    return shape[1] if column.field.is_picture else shape[0] if len(shape) == 1 else None


def _readable_meta(source: Source, episode: int) -> dict[str, Any] | None:
    with suppress(DamageError):  # which is for `check` to report
        return source.meta(episode)
    return None


def _has_meta(source: Source, meta: Callable[[int], dict[str, Any] | None], wanted: Mapping[str, str]) -> bool:
    """Tell whether the metadata matches. The files of a folder may differ, so some from all over it are asked."""
    spread = np.linspace(0, len(source.ids) - 1, min(len(source.ids), _MOST_FILES)).astype(int).tolist()
    files = {source.file_of(episode) if source.file_of else "": episode for episode in reversed(spread)}
    any_was_read = False
    for episode in sorted(files.values()):
        if (own := meta(episode)) is not None:
            any_was_read = True
            for name, expression in wanted.items():
                if not any(re.search(expression, _as_text(own[key])) for key in _among(own, name)):
                    return False
    return any_was_read


def _as_text(value: object) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict) else str(value)


def _of_values(holds: Callable[..., bool], source: Source, keys: list[str]) -> np.ndarray:
    """Return how each episode fits a test that takes its values of these fields."""
    columns, fit = [source.columns[key] for key in keys], np.full(len(source.ids), UNSURE)
    for episode, length in enumerate(source.lengths.tolist()):
        with suppress(DamageError):  # which is for `check` to report
            values = [read_values(column, column.starts[episode] + np.arange(length)) for column in columns]
            fit[episode] = FITS if holds(*values) else MISSES
    return fit


def _is_mostly_within(bound: float, values: np.ndarray) -> bool:
    return bool((np.abs(values.reshape(len(values), -1)) <= bound).all(axis=1).mean() > 0.5)


def _has_mark(cameras: list[Column], mark: bytes, episode: int) -> int:
    for camera in cameras:
        with suppress(DamageError):  # which is for `check` to report
            if not camera.is_encoded_in(episode):
                return MISSES
            if camera.is_encoded:
                [frame] = camera.encoded(camera.starts[episode : episode + 1])
                return FITS if mark in frame[:_COMMENT_BYTES] else MISSES
    return UNSURE
