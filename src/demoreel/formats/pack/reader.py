"""Open a pack. The manifest says where every buffer lies, so no Arrow library is needed."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from demoreel.dataset.column import starts_of
from demoreel.dataset.derived_columns import FLIPS
from demoreel.dataset.field import MIXED_FLIP
from demoreel.dataset.source import OpenOptions, Source
from demoreel.errors import DataError, Problem
from demoreel.formats.pack import MANIFEST, REMEDY, metadata
from demoreel.formats.pack.columns import column_of
from demoreel.formats.pack.jpeg import fits_jpeg
from demoreel.formats.pack.layout import Layout
from demoreel.formats.pack.manifest import Manifest, StoredField, read_manifest
from demoreel.formats.saved_meaning import with_flips, with_saved_meaning
from demoreel.storage import limits
from demoreel.storage.cache import Cache
from demoreel.storage.files import SourceFile
from demoreel.storage.json_files import expecting_layout


def read_pack(folder: Path, options: OpenOptions) -> Source:
    manifest = read_manifest(folder)
    _require_not_applied(folder, manifest, options)
    meta, layouts = _layouts(folder, manifest)
    every = [meta, *layouts.values()]
    if options.checksums:
        from demoreel.formats.pack.verifying import verify

        verify(folder, every)
    cache, files = Cache(folder), [SourceFile.at(folder / MANIFEST), *(file for one in every for file in one.files)]
    source = Source(
        format="pack",
        path=folder,
        ids=manifest.ids,
        lengths=np.array(manifest.lengths, np.int64),
        columns={key: column_of(key, layout, cache) for key, layout in layouts.items()},
        meta=partial(_episode_meta, meta),
        variant=f"from {manifest.source.get('format')}",
        fps=manifest.fps,
        time_key=manifest.time_key,
        splits={name: np.array(members, np.int64) for name, members in manifest.splits.items()},
        missing=[*(line for layout in every for line in layout.damage), *manifest.missing],
        notes=[*manifest.notes, *manifest.changes()],
        unread=manifest.unread,
        version=files,
        files=lambda: files,
    )
    if manifest.meaning is None:
        return with_flips(source, _flips_without_meaning(manifest))
    return with_saved_meaning(source, manifest.meaning, folder / MANIFEST)


def _flips_without_meaning(manifest: Manifest) -> dict[str, str]:
    """A pack of release 0.1.0 has the flip of `open` among its options, and that of an edit in a note."""
    flips = {}
    for key in manifest.fields:
        ways = [way for way in FLIPS if way == manifest.source["options"].get("flip")]
        ways += [way for way in FLIPS if f"{key} was flipped ({way})." in manifest.notes]
        if ways:
            flips[key] = ways[0] if len(ways) == 1 else MIXED_FLIP
    return flips


def is_whole(folder: Path, manifest: Manifest) -> bool:
    """Whether every shard is there at its size. Raises DataError for a manifest that `open` would refuse."""
    meta, layouts = _layouts(folder, manifest)
    return not any(layout.damage for layout in (meta, *layouts.values()))


def wrong_checksums(folder: Path) -> Iterator[Problem]:
    """A problem for each episode that has rows in a corrupt shard."""
    from demoreel.formats.pack.verifying import corrupt_shards

    manifest = read_manifest(folder)
    meta, layouts = _layouts(folder, manifest)
    keys = {layout: key for key, layout in layouts.items()}
    for layout, shard, problem in corrupt_shards(folder, [meta, *keys]):
        ends = [(block.first_row, block.first_row + block.rows - 1) for block in shard.blocks]
        spans = (layout.starts.searchsorted(ends, side="right") - 1).tolist()
        episodes = sorted({episode for first, last in spans for episode in range(first, last + 1)})
        yield from [Problem(problem, episode=manifest.ids[n], field=keys.get(layout)) for n in episodes] or [problem]


def _layouts(folder: Path, manifest: Manifest) -> tuple[Layout, dict[str, Layout]]:
    """Of the metadata, and of each field."""
    with expecting_layout(folder / MANIFEST):
        if manifest.meta.encoding != "json":
            raise ValueError(f"metadata in the encoding {manifest.meta.encoding!r}")
        meta = Layout(folder, manifest.meta, np.arange(len(manifest.ids) + 1))
        return meta, {key: _layout(folder, stored, manifest.lengths) for key, stored in manifest.fields.items()}


def _layout(folder: Path, stored: StoredField, lengths: list[int]) -> Layout:
    field = stored.field
    limits.require_step_size(folder / MANIFEST, field.shape, field.dtype.itemsize)
    encodings = ["text"] if field.kind == "text" else ["raw", "jpeg"] if fits_jpeg(field) else ["raw"]
    if stored.encoding not in encodings or (field._is_picture and len(field.shape) < 2):
        raise ValueError(f"{field.kind} of {field.dtype} {field.shape} in the encoding {stored.encoding!r}")
    return Layout(folder, stored, starts_of(lengths if stored.rows is None else stored.rows))


def _episode_meta(layout: Layout, episode: int) -> dict[str, Any]:
    ((file, data),) = layout.read_encoded(np.array([episode]))
    try:
        return dict(json.loads(bytes(data), object_hook=metadata.from_json))
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DataError(f"{file.path} is corrupt ({error}). {REMEDY}") from error


def _require_not_applied(folder: Path, manifest: Manifest, options: OpenOptions) -> None:
    """A script that only swapped its path would turn the frames back, and nothing would show it."""
    applied = manifest.source["options"]
    for name, value in (("flip", options.flip), ("channel_order", options.channel_order)):
        if value not in (None, "rgb") and value == applied.get(name):
            raise DataError(
                Problem(
                    f"{folder} was packed with {name}={value!r}, and a second time would undo it. "
                    f"Open it without {name}.",
                    "unsupported",
                )
            )
