"""Open a pack. The manifest says where every buffer lies, so no Arrow library is needed."""

import hashlib
import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from demoreel.dataset.column import starts_of
from demoreel.dataset.source import OpenOptions, Source
from demoreel.errors import DataError
from demoreel.formats.pack import MANIFEST, metadata
from demoreel.formats.pack.columns import column_of
from demoreel.formats.pack.jpeg import fits_jpeg
from demoreel.formats.pack.layout import Layout
from demoreel.formats.pack.manifest import Manifest, Shard, StoredField, read_manifest
from demoreel.storage import limits
from demoreel.storage.cache import Cache
from demoreel.storage.files import SourceFile
from demoreel.storage.json_files import expecting_layout
from demoreel.storage.threads import map_files

_HASHED_AT_ONCE = 1 << 20


def read_pack(folder: Path, options: OpenOptions) -> Source:
    manifest = read_manifest(folder)
    lengths = np.array(manifest.lengths, np.int64)
    with expecting_layout(folder / MANIFEST):
        layouts = {key: _layout(folder, stored, lengths) for key, stored in manifest.fields.items()}
        meta = Layout(folder, manifest.meta, np.arange(len(lengths) + 1))
    every = [meta, *layouts.values()]
    if options.checksums:
        shards = [pair for layout in every for pair in zip(layout.files, layout.shards, strict=True)]
        map_files(lambda pair: _verify(*pair), shards, "Verifying checksums")
    cache = Cache(folder)
    return Source(
        format="pack",
        path=folder,
        ids=manifest.ids,
        lengths=lengths,
        columns={key: column_of(key, layout, cache) for key, layout in layouts.items()},
        meta=partial(_episode_meta, meta),
        variant=f"from {manifest.source.get('format')}",
        fps=manifest.fps,
        time_key=manifest.time_key,
        splits={name: np.array(members, np.int64) for name, members in manifest.splits.items()},
        missing=[*(line for layout in every for line in layout.damage), *manifest.missing],
        notes=[*manifest.notes, *_changes(manifest)],
        unread=manifest.unread,
        version=(manifest.key, [layout.files for layout in every]),
    )


def _layout(folder: Path, stored: StoredField, lengths: np.ndarray) -> Layout:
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
        raise DataError(f"{file.path} is corrupt ({error}). Copy it again, or pack again.") from error


def _verify(file: SourceFile, shard: Shard) -> None:
    opened, found, block = file.open(), hashlib.sha256(), memoryview(bytearray(_HASHED_AT_ONCE))
    for start in range(0, file.size, len(block)):
        opened.read_into(start, block[: file.size - start])
        found.update(block[: file.size - start])
    if found.hexdigest() != shard.sha256:
        raise DataError(f"{file.path} is corrupt: its checksum is wrong. Copy it again, or delete it and pack again.")


def _changes(manifest: Manifest) -> list[str]:
    """Where the pack's values are not the source's."""
    changed = (key for key, stored in manifest.fields.items() if stored.encoding == "jpeg" or stored.encoder)
    return [f"{key} is stored as {manifest.how_stored(key)}." for key in changed]
