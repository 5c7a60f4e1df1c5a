"""The manifest: what a pack holds, and where each row lies in its shards."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from dataclasses import field as attribute
from functools import partial
from typing import Any, Literal, NamedTuple

from demoreel.dataset.column import Gap, LostRows
from demoreel.dataset.field import TEXT, Field, Kind
from demoreel.errors import DamageError, Problem
from demoreel.formats.pack import MANIFEST, UNFINISHED
from demoreel.formats.typed_json import dtype_from_json, dtype_to_json
from demoreel.storage import limits
from demoreel.storage.decoding import Count, Object, blaming, decode, get_entry
from demoreel.storage.documents import read_json, version_fault
from demoreel.storage.locations import Location

VERSION = 1
Encoding = Literal["raw", "jpeg", "text", "json"]
_PLAIN_NAME = re.compile(r"\w[\w.-]*")


class NewerPackError(DamageError):
    """The pack's format is from after this release."""


class Block(NamedTuple):
    """Consecutive rows that form one record batch, and the file offsets of its buffers."""

    first_row: Count
    rows: Count
    values_at: Count
    offsets_at: Count | None  # for rows that differ in size


@dataclass(frozen=True)
class Shard:
    file: str
    bytes: Count
    sha256: str
    blocks: list[Block]
    words: Block | None = None  # the dictionary of a text field
    absent: list[tuple[Count, Count]] = attribute(default_factory=list)
    # Rows outside any gap that the source could not give, and its reason for the first of each span.
    holes: list[LostRows] = attribute(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        entries = {**vars(self), "holes": [[start, stop, reason.text] for start, stop, reason in self.holes]}
        return {name: value for name, value in entries.items() if value or name == "blocks"}

    def __post_init__(self) -> None:
        if not _PLAIN_NAME.fullmatch(self.file):
            raise ValueError(f"{self.file!r} is not a shard's name")
        decode(list[tuple[Count, Count]], [hole[:2] for hole in self.holes], "holes")


@dataclass(frozen=True)
class StoredField:
    field: Field
    encoding: Encoding
    shards: list[Shard]
    rows: list[int] | None = None  # of each episode, where they differ from the episodes' lengths
    gaps: dict[int, Gap] = attribute(default_factory=dict)
    psnr: float | None = None  # of a JPEG field against its source, in dB
    encoder: dict[str, Any] | None = None  # what turned frames into these features

    def to_json(self) -> dict[str, Any]:
        optional = {
            "names": self.field.names,
            "rows": self.rows,
            "gaps": [[episode, step, reason.text] for episode, (step, reason) in self.gaps.items()] or None,
            "psnr": self.psnr,
            "encoder": self.encoder,
        }
        return {
            "kind": self.field.kind,
            "dtype": None if self.field.kind == "text" else dtype_to_json(self.field.dtype),
            "shape": self.field.shape,
            "encoding": self.encoding,
            **{name: value for name, value in optional.items() if value is not None},
            "shards": [shard.to_json() for shard in self.shards],
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "StoredField":
        get = partial(get_entry, stored)
        dtype = TEXT if get("kind", Kind) == "text" else dtype_from_json(get("dtype", Any))
        gaps = get("gaps", list[tuple[Count, Count, Problem]], [])
        return cls(
            Field(get("shape", tuple[Count, ...]), dtype, stored["kind"], get("names", tuple[str, ...], None)),
            get("encoding", Encoding),
            get("shards", list[Shard]),
            get("rows", list[Count], None),
            {episode: Gap(step, reason) for episode, step, reason in gaps},
            get("psnr", float, None),
            get("encoder", Object, None),
        )


@dataclass(frozen=True)
class Manifest:
    written_by: str
    key: str  # equal for two packs made from the same source in the same way
    source: dict[str, Any]
    settings: dict[str, Any]
    fps: float | None
    time_key: str | None
    missing: list[Problem]
    notes: list[str]
    unread: dict[str, str]
    splits: dict[str, list[Count]]
    ids: list[str]
    lengths: list[Count]
    meta: StoredField
    fields: dict[str, StoredField]
    meaning: Any = None  # packs of release 0.1.0 have none
    errors: list[Problem] = attribute(default_factory=list)  # that `check` found in the source's files

    def shards(self) -> Iterator[Shard]:
        for stored in (self.meta, *self.fields.values()):
            yield from stored.shards

    def how_stored(self, key: str) -> str:
        stored = self.fields[key]
        if stored.encoder is not None:
            return f"features from {stored.encoder.get('name')}"
        if stored.encoding == "jpeg":
            measured = "" if stored.psnr is None else f", PSNR {stored.psnr} dB"
            return f"JPEG of quality {self.settings.get('quality')}{measured}"
        return stored.encoding

    def changes(self) -> list[str]:
        """Where the pack's values are not the source's."""
        changed = (key for key, stored in self.fields.items() if stored.encoding == "jpeg" or stored.encoder)
        return [f"{key} is stored as {self.how_stored(key)}." for key in changed]

    def to_bytes(self) -> bytes:
        """An entry on each line: readable, without a line for every number."""
        fields = ",\n".join(f"  {json.dumps(key)}: {json.dumps(one.to_json())}" for key, one in self.fields.items())
        entries = {"format": "demoreel-pack", "version": VERSION, **vars(self), "meta": self.meta.to_json()}
        reasons = [gap.reason for stored in self.fields.values() for gap in stored.gaps.values()]
        reasons += [
            hole.reason for shard in self.shards() for hole in shard.holes if hole.reason != Problem(hole.reason.text)
        ]
        entries["missing"] = list(map(str, self.missing))
        del entries["errors"]
        if self.missing or reasons or self.errors:
            entries["problems"] = {
                "missing": [_stored_facts(line) for line in self.missing],
                "gaps": {reason.text: _stored_facts(reason, ("code", "file")) for reason in reasons},
                "errors": [[error.text, _stored_facts(error)] for error in self.errors],
            }
        lines = [f' "{name}": {json.dumps(value)},\n' for name, value in entries.items() if name != "fields"]
        return f'{{\n{"".join(lines)} "fields": {{\n{fields}\n }}\n}}\n'.encode()


def read_manifest(folder: Location) -> Manifest:
    path = folder / MANIFEST
    if not path.exists() and (folder / UNFINISHED).exists():
        raise DamageError(
            f"{folder} is an unfinished pack: it is still being written, or the writing was stopped. "
            "Run the same pack or embed call again, and it continues.",
            "missing-file",
            file=path,
        )
    stored = read_json(path)
    with blaming(path):
        if fault := version_fault(version := stored.get("version"), VERSION):
            if type(version) is int and version > VERSION:
                raise NewerPackError(f"The pack {folder} {fault}", "unsupported")
            raise DamageError(f"{path} {fault}", "bad-metadata", file=path)
        manifest = _with_facts(decode(Manifest, stored), get_entry(stored, "problems", Object, None))
        manifest.source["options"] = get_entry(manifest.source, "options", Object, {})
        _check_episodes(manifest, path)
        _check_times(manifest)
    return manifest


def _stored_facts(problem: Problem, names: tuple[str, ...] = ("code", "file", "episode", "field")) -> dict[str, Any]:
    """What `check` needs in order to report a fault of the source in its pack as well."""
    facts = problem.as_keywords()
    stored = {name: facts[name] for name in names if name in facts}
    if "parts" in facts and "episode" in names:
        stored["parts"] = [[part.text, _stored_facts(part)] for part in facts["parts"]]
    return stored


def _problem(problem: Problem, facts: object) -> Problem:
    named = {name: get_entry(facts, name, str, None) for name in ("code", "file", "episode", "field")}
    parts = get_entry(facts, "parts", list[tuple[Problem, Object]], None)
    return problem.replace(**named, parts=parts and [_problem(*part) for part in parts])


def _with_facts(manifest: Manifest, problems: dict[str, Any] | None) -> Manifest:
    if problems is None:
        return manifest
    lines = zip(manifest.missing, get_entry(problems, "missing", list[Object]), strict=True)
    missing = [_problem(*line) for line in lines]
    errors = [_problem(*error) for error in get_entry(problems, "errors", list[tuple[Problem, Object]], [])]
    parts = [part for line in missing for part in ([line] if line.parts is None else line.parts)]
    facts = {part.text: _stored_facts(part, ("code", "file")) for part in parts}
    facts |= get_entry(problems, "gaps", Object)
    for stored in manifest.fields.values():
        for episode, (step, reason) in stored.gaps.items():
            stored.gaps[episode] = Gap(step, _problem(reason, facts.get(reason.text, {})))
        for shard in stored.shards:
            shard.holes[:] = [
                hole._replace(reason=_problem(hole.reason, facts.get(hole.reason.text, {}))) for hole in shard.holes
            ]
    return replace(manifest, missing=missing, errors=errors)


def _check_episodes(manifest: Manifest, path: Location) -> None:
    fields, episodes = manifest.fields.values(), len(manifest.ids)
    for counts in (manifest.lengths, *(stored.rows for stored in fields if stored.rows is not None)):
        if len(counts) != episodes:
            raise ValueError(f"{len(counts):,} lengths for {episodes:,} episodes")
        limits.require_within(path, "steps in an episode", max(counts, default=0), limits.MAX_EPISODE_STEPS)
    for numbers in (*manifest.splits.values(), *(stored.gaps for stored in fields)):
        if (last := max(numbers, default=-1)) >= episodes:
            raise ValueError(f"there is no episode {last:,}")
    if any(members != sorted(set(members)) for members in manifest.splits.values()):
        raise ValueError("a split's episodes do not ascend")


def _check_times(manifest: Manifest) -> None:
    numeric = [key for key, stored in manifest.fields.items() if stored.field.dtype.kind in "iuf"]
    if manifest.time_key not in (None, *numeric):
        raise ValueError(f"the time key {manifest.time_key!r} is not a numeric field")
    if manifest.fps is not None and not 0 < manifest.fps < math.inf:
        raise ValueError(f"{manifest.fps} steps per second")
