"""The metadata that goes into an output: each episode's, the source's extra files, and the dataset's meaning."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from demoreel.dataset.description import with_field
from demoreel.dataset.field import TEXT
from demoreel.dataset.source import Source
from demoreel.dataset.view import EpisodeView, View
from demoreel.errors import listing
from demoreel.formats.registry import member_of
from demoreel.formats.saved_meaning import FILE, history_to_json, meaning_to_json, tail_checksum
from demoreel.formats.writing.base import LeftOut, Mapped, Request
from demoreel.formats.writing.credits import credits_of, notice_files
from demoreel.output.parts import Part, Receipt
from demoreel.output.transaction import Transaction
from demoreel.storage.locations import Location

SOURCE_ID = "source_episode"  # in an episode's metadata: its id before the first conversion
# Where LeRobot keeps an episode. Known by name, as they also reach here through packs, merges and older conversions.
_PLACE = re.compile(
    r"dataset_(from|to)_index|(data|meta/episodes|videos/.+)/(chunk|file)_index|videos/.+/(from|to)_timestamp"
)
_CHECKED_SUFFIXES = (".parquet", ".tfrecord")


def with_source_id(episode: EpisodeView) -> dict[str, Any]:
    """Return an episode's metadata with its id, as outputs number episodes anew. An earlier conversion's id stays."""
    kept = {str(key): value for key, value in episode.meta.items() if not _PLACE.fullmatch(str(key))}
    if {"episode_index", "length"} <= kept.keys():  # LeRobot's count, which trimming and resampling leave behind
        kept["length"] = len(episode)
    return {SOURCE_ID: episode.id} | kept


def left_out_metadata(data: View) -> Iterator[LeftOut]:
    """Name what is lost in a format that keeps the episodes' metadata, but none of the source's extras."""
    if places := [key for key in map(str, data[0].meta) if _PLACE.fullmatch(key)]:
        why = "it tells where an episode lies in LeRobot's files, and would be wrong here"
        yield LeftOut(f"episode metadata ({listing(places, 3)})", why)
    yield from Extras(data).left_out()


def as_array(value: Any) -> np.ndarray:
    """Return an array of numbers or text. Anything else, such as a dict or None, becomes JSON text."""
    if isinstance(value, str) or (isinstance(value, list) and value and all(isinstance(item, str) for item in value)):
        return np.array(value, TEXT)
    if isinstance(value, np.ndarray | np.generic | int | float):
        array = np.asarray(value)
        if array.dtype.kind in "biuf" and array.itemsize <= 8 and array.size:
            return array
    return as_json(value)


def as_json(value: Any) -> np.ndarray:
    return np.array(json.dumps(_plain(value), default=str), TEXT)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.decode(errors="surrogateescape") if isinstance(value, bytes | bytearray) else value


def metadata_bytes(episode: EpisodeView) -> int:
    arrays = map(as_array, with_source_id(episode).values())
    return sum(sum(map(len, array.flat)) if array.dtype == TEXT else array.nbytes for array in arrays)


def saved_meaning(request: Request, fields: Sequence[Mapped], checksums: Mapping[str, str]) -> dict[str, Any]:
    """Return the meaning under the output's keys. The checksums show later whether another tool has changed it."""
    source, keys = request.data.source, {mapped.source: mapped.key for mapped in fields}
    columns = {mapped.key: with_field(request.column(mapped.source), mapped.field) for mapped in fields}
    output = replace(source, columns=columns, meaning=source.meaning.rekeyed(keys.get))
    credits = credits_of(request.data, request.options.get("license")).to_json(with_notices=False)
    written = {"episodes": len(request.data), "checksums": dict(checksums)}
    return meaning_to_json(output) | written | history_to_json(source, credits)


def write_folder(
    request: Request,
    fields: Sequence[Mapped],
    parts: Sequence[Part],
    describe: Callable[[Path, Mapping[str, Receipt]], None],
    opened_by: str,
    transaction: Transaction,
) -> Location:
    """Write an output that is a folder: its parts, then its metadata, with the saved meaning beside `opened_by`.

    `describe` is given a local folder and the parts' receipts, and writes the format's metadata there. It may run
    again, and the folder may hold the parts, so it leaves those alone.
    """
    of_numbers = [part.name for part in parts if any(suffix in part.name for suffix in _CHECKED_SUFFIXES)]
    receipts, checksums = transaction.write(parts), {}
    for name in sorted({*of_numbers[:1], *of_numbers[-1:]}):
        with (transaction.space.folder / name).open("rb") as file:
            checksums[name] = tail_checksum(file)
    saved = saved_meaning(request, fields, checksums)

    def write_metadata(folder: Path) -> None:
        describe(folder, receipts)
        lines = ",\n".join(f" {json.dumps(name)}: {json.dumps(value)}" for name, value in saved.items())
        (folder / opened_by).with_name(FILE).write_text(f"{{\n{lines}\n}}\n")

    transaction.destination.add(transaction.space.folder, write_metadata, opened_by)
    return transaction.space.folder


class Extras:
    """What a source holds besides its episodes, such as its licence. An output carries each, or names it as left out.

    `files` and `entries` (of its metadata) hold, by name, what each of the merged sources has, or None.
    """

    def __init__(self, data: View) -> None:
        each = [member_of(source.format, "extras", _notices)(source) for source in data.source.parts]
        self.files: dict[str, list[Location | None]] = _side_by_side([files for files, _ in each])
        self.entries: dict[str, list[Any]] = _side_by_side([entries for _, entries in each])

    def left_out(self, carried: Collection[str] = (), why: str = "only episodes are converted") -> Iterator[LeftOut]:
        if files := [name for name in self.files if name not in carried]:
            yield LeftOut(f"the source's {listing(files, 20)}", why)
        if entries := [repr(name) for name in self.entries if name not in carried]:
            yield LeftOut(f"{listing(entries, 20)} of the source's info.json", why)


def _side_by_side(each: list[dict[str, Any]]) -> dict[str, list[Any]]:
    return {name: [other.get(name) for other in each] for one in each for name in one}


def _notices(source: Source) -> tuple[dict[str, Location], dict[str, Any]]:
    """Of a format that does not list its extras, only the notices are known to be some."""
    return notice_files(source), {}
