"""The meaning that demoreel saves in its outputs, and that their readers restore. docs/meaning.md specifies it.

Other tools edit datasets and know nothing of this record. So it also tells what was written, and is believed only while
that is still there.
"""

import hashlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, get_args

from demoreel.dataset.derived_columns import FLIPS
from demoreel.dataset.description import Description, apply_description, description_of, with_field
from demoreel.dataset.field import MIXED_FLIP, Field, Kind
from demoreel.dataset.source import ORIGINS, Meaning, Roles, Source
from demoreel.errors import DamageError, Problem, UnknownNameError
from demoreel.storage.cache import Cache, Draft
from demoreel.storage.decoding import Count, Object, get_entry
from demoreel.storage.documents import read_json, version_fault
from demoreel.storage.files import SourceFile
from demoreel.storage.locations import Location

VERSION = 1
FILE = "demoreel-meaning.json"
ATTRIBUTE = "demoreel_meaning"  # of an HDF5 file's group of demos
CHECKED_STEPS = 64  # at the start of an HDF5 file's first and last demo
# A Parquet file ends with the range of each column, and a TFRecord file with the checksum of its last episode.
_TAIL_BYTES = 16 << 10
# The entries that are read here. `Description.parse` checks the others.
_ENTRIES = {
    "channel_order": dict[str, str],
    "fields": dict[str, tuple[str, Count]],  # the kind and the size of each
    "origins": list[tuple[str, str, str]],
    "action_is_next_state": bool,
    "recorder": str | None,
}

Saved = Mapping[str, Any]


def meaning_to_json(source: Source) -> dict[str, Any]:
    """A source's meaning with the origin of each fact. The output is to hold its frames as they are served."""
    meaning = source.meaning
    return {
        "format": "demoreel-meaning",
        "version": VERSION,
        **description_of(source).to_json(),
        "channel_order": dict(sorted(meaning.channel_order.items())),
        "flips": {key: column.field.flip for key, column in source.columns.items() if column.field.flip},
        "recorder": meaning.recorder,
        "action_is_next_state": meaning.action_is_next_state,
        "origins": sorted([name, key, origin] for (name, key), origin in meaning.origins.items()),
        "fields": {key: [column.field.kind, math.prod(column.field.shape)] for key, column in source.columns.items()},
    }


def history_to_json(source: Source, credits: Saved) -> dict[str, Any]:
    """What an output saves of its past: its sources, and whether a trim has cut off some episode's start or end."""
    trims = {"started_late": source.is_started_late, "cut_short": source.is_cut_short}
    return {"credits": credits} | {name: True for name, is_so in trims.items() if is_so}


def checksum(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=8).hexdigest()


def tail_checksum(file: IO[bytes]) -> str:
    """Of a file's size and its last bytes."""
    size = file.seek(0, 2)
    file.seek(max(0, size - _TAIL_BYTES))
    return checksum(b"%d " % size + file.read())


def with_meaning_file(source: Source, path: Location, episodes: int) -> Source:
    """A folder's source with the meaning that is saved at `path`, if any is. Its metadata declares `episodes`."""
    if not path.is_file():
        return source
    file, files = SourceFile.at(path), source.files
    source = replace(source, version=(source.version, file), files=lambda: [*files(), file])
    try:
        saved = read_json(path)
    except DamageError:
        saved = {}
    return with_saved_meaning(source, saved, path, lambda saved: _has_files(source.path, saved, episodes))


def _has_files(root: Location, saved: Saved, episodes: int) -> bool:
    """A file that is not there, as in a partial download, is no sign of a change."""
    checksums = get_entry(saved, "checksums", dict[str, str])
    names = [name for name in checksums if not Path(name).anchor and ".." not in Path(name).parts]
    files = {name: SourceFile.at(root / name) for name in names if (root / name).is_file()}

    def tails() -> Draft:
        found = {}
        for name, file in files.items():
            with file.stream() as stream:
                found[name] = tail_checksum(stream)
        return Draft(found)

    if get_entry(saved, "episodes", Count) != episodes:
        return False
    return bool(Cache(root).load("tails", files, tails).meta.items() <= checksums.items())


def with_saved_meaning(
    source: Source, saved: Saved | str, where: Location | str, is_unchanged: Callable[[Saved], bool] = lambda _: True
) -> Source:
    """A source that demoreel wrote, with the meaning that it saved at `where`, which may be given as JSON text.

    If the data has changed since, all that is kept is which cameras were corrected, as they must not be again.
    """
    source = replace(source, meaning=replace(source.meaning, is_restored=True))
    try:
        record = json.loads(saved) if isinstance(saved, str) else saved
        if fault := version_fault(get_entry(record, "version", Any), VERSION):
            return _with_fault(source, f"The meaning in {where} {fault}", where)
        # These three hold whatever else has changed.
        source = replace(source, saved_credits=record.get("credits"), is_cut_short=record.get("cut_short") is True)
        source = replace(source, is_started_late=record.get("started_late") is True)
        for key, kind in _ENTRIES.items():
            get_entry(record, key, kind)
        source = with_flips(_with_colours(source, record), get_entry(record, "flips", dict[str, str], {}))
        if all(_fits(source, record, key) for key in record["fields"]) and is_unchanged(record):
            return _with_facts(source, record)
    except (ValueError, RecursionError, UnknownNameError):
        return _with_fault(source, f"The meaning in {where} is damaged, and is not used. Copy the file again.", where)
    note = f"The data has changed since demoreel wrote it, so the meaning in {where} is not used."
    return replace(source, notes=[*source.notes, Problem(note)])


def with_flips(source: Source, flips: Mapping[str, str]) -> Source:
    """A source that knows how its stored frames were turned, which a robot's frames must be too."""
    if not set(flips.values()) <= {*FLIPS, MIXED_FLIP}:
        raise ValueError(f"{dict(flips)} are not all flips.")
    turned = {
        key: with_field(column, replace(column.field, flip=flips[key]))
        for key, column in source.columns.items()
        if key in flips and column.field.is_picture
    }
    return replace(source, columns={**source.columns, **turned})


def _with_fault(source: Source, text: str, where: Location | str) -> Source:
    return replace(source, missing=[*source.missing, Problem(text, "bad-metadata", file=where)])


def _fits(source: Source, saved: Saved, key: str) -> bool:
    """Whether a field has the size that it was written with, and the files give it no other names or unit."""
    if key not in source.columns:
        return False
    field, names = source.columns[key].field, get_entry(saved, "names", dict[str, list[str]], {})
    return (
        math.prod(field.shape) == saved["fields"][key][1]
        and (not field.names or list(field.names) == names.get(key, list(field.names)))
        and field.unit in (None, get_entry(saved, "units", Object, {}).get(key))
    )


def _origins(saved: Saved) -> dict[tuple[str, str], Any]:
    return {(name, key): ORIGINS[ORIGINS.index(origin)] for name, key, origin in saved["origins"]}


def _with_colours(source: Source, saved: Saved) -> Source:
    orders = {key: order for key, order in saved["channel_order"].items() if key in source.columns}
    meaning = replace(
        source.meaning,
        channel_order=orders,
        corrected=frozenset(key for key, order in orders.items() if order != "rgb"),
        origins={(name, key): by for (name, key), by in _origins(saved).items() if name == "channel_order"},
    )
    return replace(source, meaning=meaning)


def _with_facts(source: Source, saved: Saved) -> Source:
    columns = dict(source.columns)
    for key, (kind, _) in saved["fields"].items():  # a reader of plain arrays can only guess which are frames
        if kind != (field := columns[key].field).kind and _may_be(field, kind):
            columns[key] = with_field(columns[key], replace(field, kind=kind))
    stated = {name: saved.get(name) for name in (*Roles._fields, "units", "names", "dimensions")}
    stated["fps"] = None if source.fps else saved.get("fps")
    try:
        description = Description.parse(stated)
    except TypeError as error:  # which a description raises for an entry of the wrong type
        raise ValueError(error) from error
    restored = apply_description(replace(source, columns=columns), description, "files")
    meaning: Meaning = replace(
        restored.meaning,
        action_is_next_state=saved["action_is_next_state"],
        recorder=saved["recorder"],
        origins=_origins(saved),
    )
    return replace(restored, meaning=meaning)


def _may_be(field: Field, kind: str) -> bool:
    kinds: Sequence[str] = get_args(Kind)
    return kind in kinds and "text" not in (kind, field.kind) and len(field.shape) in (2, 3)
