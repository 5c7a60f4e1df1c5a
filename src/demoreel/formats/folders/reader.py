"""Open a folder: list its files, load the index that was made of them, and put the columns together."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from demoreel.dataset.column import Column, Gap, starts_of
from demoreel.dataset.description import Description, apply_description
from demoreel.dataset.field import Field
from demoreel.dataset.small_columns import MarkedColumn, RowStatus, SmallColumn, SmallColumns, episode_text
from demoreel.dataset.source import Meaning, OpenOptions, Source
from demoreel.errors import UNREADABLE, DamageError, DataError, Problem, UnknownNameError
from demoreel.formats.alignment import DAMAGED
from demoreel.formats.conventions import with_channels_last, with_task
from demoreel.formats.folders import files
from demoreel.formats.folders.columns import DecodedFrames, FileRows, PickedRows
from demoreel.formats.folders.decoders import DECODERS
from demoreel.formats.folders.files import Listing, layout_file, suffix_of
from demoreel.formats.folders.layout import read_layout
from demoreel.formats.folders.recognizing import Candidate, candidates, take_layout
from demoreel.formats.hdf5.columns import column_of_leaves
from demoreel.formats.hdf5.index import Index
from demoreel.formats.hdf5.reader import load_index
from demoreel.formats.recorders import table_digest
from demoreel.formats.video import CLIP, Camera, VideoColumn
from demoreel.media.video_depth import DepthScale
from demoreel.runtime.threads import map_threads
from demoreel.storage.cache import Cache, Draft, Entry, digest
from demoreel.storage.files import SourceFile
from demoreel.storage.locations import Location, as_path, is_remote

_ENDS = {".jpg": b"\xff\xd9", ".jpeg": b"\xff\xd9", ".png": b"IEND"}
_AS_STORED = DepthScale(0, 65.535, is_logarithmic=False, bits=16, unit="mm")  # which gives each code itself
_TAIL_BYTES = 1024  # some cameras pad their files


def read_folder(root: Location, options: OpenOptions) -> Source:
    path = as_path(options.get("layout")) if options.get("layout") else layout_file(root)
    stated = None if path is None else read_layout(path)
    listing, cache = Listing(root), Cache(root)
    own = digest((listing.version(), stated, table_digest("folders")))
    found = cache.load(("layouts", stated), own, lambda: Draft({"candidates": candidates(listing, stated)})).meta
    inside, known = listing.listed, take_layout(listing, [Candidate(*one) for one in found["candidates"]])
    beside = [listing[number] for number in range(inside, listing.listed)]
    hdf5, hdf5_faults = _hdf5_index(listing)
    version = digest((own, beside, list(map(str, hdf5_faults))))
    entry = cache.load(("folder", stated), version, lambda: _index(listing, known, hdf5, hdf5_faults))
    meta, arrays = entry.meta, entry.arrays
    outside = [SourceFile(*file) for file in meta["also_depends_on"]]
    for file in outside[len(listing.names) - listing.listed :]:
        listing.add(file.path, file)
    small = SmallColumns(cache, ("folder", stated), version)
    columns = {key: _column(key, own, entry, listing, hdf5, small) for key, own in meta["fields"].items()}
    for key, own in meta["fields"].items():
        if own["decode"]:
            if lacking := [name for name in own["using"] if name not in columns]:
                raise DamageError(
                    f"{root}: {key!r} is decoded with {lacking[0]!r}, which is no field.", "missing-field"
                )
            columns[key] = DecodedFrames(
                columns[key], DECODERS[own["decode"]], [columns[name] for name in own["using"]]
            )
    tasks = episode_text(meta["tasks"], starts_of(arrays["lengths"])) if any(meta["tasks"]) else None
    source = Source(
        "folders",
        root,
        meta["ids"],
        arrays["lengths"],
        with_task(columns, tasks),
        lambda episode: json.loads(arrays["meta"][slice(*arrays["meta_starts"][episode : episode + 2])].tobytes()),
        variant=path.name if path else meta["name"] or "worked out from the files",
        meaning=Meaning(recorder=meta["name"] or None),
        fps=meta["fps"],
        time_key=meta["time_key"],
        splits={name: np.array(members, np.int64) for name, members in meta["splits"].items()},
        missing=meta["missing"],
        notes=meta["notes"],
        unread=meta["unread"],
        version=(version, outside),
        files=listing.files,
        file_of=lambda episode: listing[arrays["files"].item(episode)].path,
        linked_files=[file.path for file in (*beside, *outside)],
        recorders="hdf5" if _has_only_own_cameras(meta["fields"]) else "",
    )
    try:
        return apply_description(
            source, Description.parse(meta["facts"]), "user" if path else "table" if meta["name"] else "names"
        )
    except (UnknownNameError, ValueError) as error:
        raise DataError(f"{path}: {error}", "bad-metadata", file=path) from None


def _index(listing: Listing, known: dict[str, Any] | None, hdf5: Index | None, faults: list[Problem]) -> Draft:
    from demoreel.formats.folders.indexing import build_index

    return build_index(listing, known, hdf5, faults)


def _hdf5_index(listing: Listing) -> tuple[Index | None, list[Problem]]:
    """Return the index of the HDF5 files that can be read, and what is wrong with each of the others."""
    own = [listing[number] for number, name in enumerate(listing.names) if name.endswith(files.HDF5)]
    try:
        return load_index(listing.root, own) if own else (None, [])
    except DamageError as error:
        return None, list(error.problem.parts or [error.problem.replace(file=own[0].path)])


def _has_only_own_cameras(fields: dict[str, Any]) -> bool:
    """Whether the recorders of HDF5 files may be looked for. What they say of their cameras holds for no others."""
    groups = {key.partition("/")[0] for key, own in fields.items() if own["holder"] == "hdf5"}
    others = [key for key, own in fields.items() if own["holder"] != "hdf5" and own["field"][2] == "image"]
    return bool(groups) and not any(key.partition("/")[0] in groups for key in others)


def _column(
    key: str, stored: dict[str, Any], entry: Entry, listing: Listing, hdf5: Index | None, small: SmallColumns
) -> Column:
    shape, dtype, kind, names = stored["field"]
    field = Field(tuple(shape), np.dtype(dtype), kind, names and tuple(names))
    starts, data = entry.arrays[stored["starts"]], entry.arrays.get(stored["data"])
    gaps, faults = {episode: Gap(step, reason) for episode, step, reason in stored["gaps"]}, dict(stored["faults"])
    codes = entry.arrays.get(stored["status"], np.broadcast_to(np.uint8(0), starts.item(-1)))
    held = Entry({"words": stored["words"]}, {"values": data, "status": codes})  # type: ignore[dict-item]

    def reason(row: int) -> Problem:
        episode = int(starts.searchsorted(row, side="right")) - 1
        text = f"{listing.root} has no {key!r} for step {row - starts.item(episode):,} of {entry.meta['ids'][episode]}."
        return faults.get(row) or (gaps[episode].reason if codes[row] == DAMAGED else Problem(text, "missing-rows"))

    status = RowStatus(field, lambda: held, DAMAGED, reason)
    if stored["holder"] == "values":
        column = (
            MarkedColumn(field, starts, status, gaps) if stored["status"] else SmallColumn(field, starts, lambda: held)
        )
        return with_channels_last(key, column)
    inner: Column
    if stored["holder"] == "places":
        inner = FileRows(key, field, entry.arrays[stored["data"]], listing, stored["is_encoded"])
        return with_channels_last(key, PickedRows(inner, starts, None, status, gaps))
    if stored["holder"] == "hdf5" and hdf5:
        inner = column_of_leaves(hdf5, key, np.array(stored["sources"]), small)
    else:
        clips = np.array([(number, 0, np.inf) for number in range(len(stored["sources"]))], CLIP)
        videos, depth = [listing[number] for number in stored["sources"]], _AS_STORED if kind == "depth" else None
        camera = Camera(videos, clips, 1, None, Cache(listing.root), depth=depth)
        inner = VideoColumn(field, np.array(stored["source_starts"]), {}, camera)
    is_as_stored = data is None and not stored["status"] and np.array_equal(inner.starts, starts)
    return inner if is_as_stored else PickedRows(inner, starts, data, status, gaps)


def cut_off_stills(source: Source) -> Iterator[Problem]:
    """Find the JPEG and PNG files that lack their end, without decoding any."""

    def look(own: list[SourceFile]) -> list[Problem]:
        found = []
        for file in own:
            try:
                if _ENDS[suffix_of(file.path)] not in file.open().read(
                    max(0, file.size - _TAIL_BYTES), min(file.size, _TAIL_BYTES)
                ):
                    decode_image(file.open().read(0, file.size), file.path)
            except UNREADABLE as error:
                found.append(error.problem.replace(file=file.path))
        return found

    from demoreel.media.images import decode_image

    stills = (
        [] if is_remote(source.path) else [one for one in source.files() if one.size and suffix_of(one.path) in _ENDS]
    )
    for found in map_threads(look, [stills[at : at + 256] for at in range(0, len(stills), 256)], "Looking at frames"):
        yield from found
