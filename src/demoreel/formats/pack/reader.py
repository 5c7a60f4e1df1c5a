"""Open a pack, with a column for each field. The manifest says where every buffer lies, so Arrow is not needed."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from demoreel.dataset.column import Column, Holes, starts_of
from demoreel.dataset.derived_columns import FLIPS
from demoreel.dataset.field import MIXED_FLIP
from demoreel.dataset.small_columns import SmallColumn, is_small
from demoreel.dataset.source import OpenOptions, Original, Source
from demoreel.errors import DamageError, DataError, Problem
from demoreel.formats.images import fits_jpeg
from demoreel.formats.pack import MANIFEST, REMEDY, metadata
from demoreel.formats.pack.index import CODE, Layout, encoded_extents
from demoreel.formats.pack.jpeg import decode_into
from demoreel.formats.pack.manifest import Block, Manifest, StoredField, read_manifest
from demoreel.formats.saved_meaning import with_flips, with_saved_meaning
from demoreel.storage import limits
from demoreel.storage.cache import MAPPED_PAST_BYTES, Cache, Draft, Entry, Pieces
from demoreel.storage.decoding import blaming
from demoreel.storage.files import SourceFile
from demoreel.storage.locations import Location


def column_of(key: str, layout: Layout, cache: Cache) -> Column:
    if layout.stored.encoding == "jpeg":
        return _JpegColumn(layout)
    if not is_small(field := layout.stored.field):
        return _RawColumn(layout)
    return SmallColumn(field, layout.starts, partial(_load_whole, key, layout, cache), layout.gaps, layout.holes)


class _RawColumn(Column):
    """Rows go from the file straight into the batch."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout.stored.field, layout.starts, layout.gaps)
        self._layout = layout
        self._absent_edges = np.array(_absent_spans(layout), np.int64).reshape(-1)

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        self._layout.read_raw(rows, out)

    def holes(self) -> Holes:
        return self._layout.holes

    def absent(self, rows: np.ndarray) -> np.ndarray | None:
        return self._absent_edges.searchsorted(rows, side="right") % 2 == 1 if len(self._absent_edges) else None


class _JpegColumn(_RawColumn):
    """Not a DecodedColumn: every frame has the field's size, so it is decoded in place and never resized to it."""

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        slots: dict[int, list[int]] = {}
        for slot, row in enumerate(rows.tolist()):
            slots.setdefault(row, []).append(slot)
        distinct = sorted(slots)
        for row, (file, data) in zip(distinct, self._layout.read_encoded(np.array(distinct, np.int64)), strict=True):
            first, *repeats = slots[row]
            decode_into(data, out[first], file.path)
            for slot in repeats:
                out[slot] = out[first]


def _absent_spans(layout: Layout) -> list[tuple[int, int]]:
    return [span for shard in layout.stored.shards for span in shard.absent]


def _load_whole(key: str, layout: Layout, cache: Cache) -> Entry:
    """A long field goes through the cache, whose pages all ranks share."""
    if layout.starts.item(-1) * layout.row_bytes > MAPPED_PAST_BYTES:
        return cache.load(("values", key), (layout.files, layout.stored), partial(_whole, layout))
    return _whole(layout).in_memory()


def _whole(layout: Layout) -> Draft:
    field, total = layout.stored.field, layout.starts.item(-1)
    dtype = CODE if field.kind == "text" else field.dtype
    meta: dict[str, Any] = {"absent": _absent_spans(layout), "words": []}

    def unserved(rows: int) -> np.ndarray:
        return np.zeros((rows, *field.shape), dtype)  # in a gap or a hole

    def blocks() -> Iterator[np.ndarray]:
        row = 0
        for file, shard in zip(layout.files, layout.shards, strict=True):
            words = [] if shard.words is None else _read_words(file, shard.words)
            for block in shard.blocks:
                values = np.empty((block.rows, *field.shape), dtype)
                file.open().read_into(block.values_at, values.reshape(-1).view(np.uint8).data)
                if field.kind == "text":
                    if ((values < 0) | (values >= len(words))).any():
                        raise _corrupt_text(file)
                    values += len(meta["words"])
                yield unserved(block.first_row - row)
                yield values
                row = block.first_row + block.rows
            meta["words"] += words
        yield unserved(total - row)

    return Draft(meta, {"values": Pieces((total, *field.shape), dtype, blocks())})


def _read_words(file: SourceFile, words: Block) -> list[str]:
    extents = encoded_extents(file, [words])
    data = file.open().read(words.values_at, int(extents[:, 1].sum()))
    try:
        return [data[at : at + size].decode(errors="surrogatepass") for at, size in extents - (words.values_at, 0)]
    except UnicodeDecodeError:
        raise _corrupt_text(file) from None


def _corrupt_text(file: SourceFile) -> DataError:
    return DamageError(f"{file.path} is corrupt: its text does not decode. {REMEDY}")


def read_pack(folder: Location, options: OpenOptions) -> Source:
    manifest = read_manifest(folder)
    _require_not_applied(folder, manifest, options)
    meta, layouts = _layouts(folder, manifest)
    every = [meta, *layouts.values()]
    if options.checksums:
        from demoreel.formats.pack.checks import verify

        verify(folder, every)
    cache, files = Cache(folder), [SourceFile.at(folder / MANIFEST), *(file for one in every for file in one.files)]
    made_from = manifest.source
    merged = tuple(map(str, made_from["merged"])) if isinstance(made_from.get("merged"), list) else ()
    source = Source(
        format="pack",
        path=folder,
        ids=manifest.ids,
        lengths=np.array(manifest.lengths, np.int64),
        columns={key: column_of(key, layout, cache) for key, layout in layouts.items()},
        meta=partial(_episode_meta, meta),
        variant=f"from {manifest.source.get('format')}",
        copied_from=Original(str(made_from.get("format")), str(made_from.get("path")), merged),
        fps=manifest.fps,
        time_key=manifest.time_key,
        splits={name: np.array(members, np.int64) for name, members in manifest.splits.items()},
        missing=[*(line for layout in every for line in layout.damage), *manifest.missing],
        notes=[Problem(note) for note in (*manifest.notes, *manifest.changes())],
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


def is_whole(folder: Location, manifest: Manifest) -> bool:
    """Whether every shard is there at its size. Raises DataError for a manifest that `open` would refuse."""
    meta, layouts = _layouts(folder, manifest)
    return not any(layout.damage for layout in (meta, *layouts.values()))


def wrong_checksums(folder: Location) -> Iterator[Problem]:
    """A problem for each episode that has rows in a corrupt shard."""
    from demoreel.formats.pack.checks import corrupt_shards

    manifest = read_manifest(folder)
    meta, layouts = _layouts(folder, manifest)
    keys = {layout: key for key, layout in layouts.items()}
    for layout, shard, problem in corrupt_shards(folder, [meta, *keys]):
        ends = [(block.first_row, block.first_row + block.rows - 1) for block in shard.blocks]
        spans = (layout.starts.searchsorted(ends, side="right") - 1).tolist()
        episodes = sorted({episode for first, last in spans for episode in range(first, last + 1)})
        yield from [problem.replace(episode=manifest.ids[n], field=keys.get(layout)) for n in episodes] or [problem]


def _layouts(folder: Location, manifest: Manifest) -> tuple[Layout, dict[str, Layout]]:
    """Of the metadata, and of each field."""
    with blaming(folder / MANIFEST):
        if manifest.meta.encoding != "json":
            raise ValueError(f"metadata in the encoding {manifest.meta.encoding!r}")
        meta = Layout(folder, manifest.meta, np.arange(len(manifest.ids) + 1))
        return meta, {key: _layout(folder, stored, manifest.lengths) for key, stored in manifest.fields.items()}


def _layout(folder: Location, stored: StoredField, lengths: list[int]) -> Layout:
    field = stored.field
    limits.require_step_size(folder / MANIFEST, field.shape, field.dtype.itemsize)
    encodings = ["text"] if field.kind == "text" else ["raw", "jpeg"] if fits_jpeg(field) else ["raw"]
    if stored.encoding not in encodings or (field.is_picture and len(field.shape) < 2):
        raise ValueError(f"{field.kind} of {field.dtype} {field.shape} in the encoding {stored.encoding!r}")
    return Layout(folder, stored, starts_of(lengths if stored.rows is None else stored.rows))


def _episode_meta(layout: Layout, episode: int) -> dict[str, Any]:
    ((file, data),) = layout.read_encoded(np.array([episode]))
    try:
        return dict(json.loads(bytes(data), object_hook=metadata.from_json))
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamageError(f"{file.path} is corrupt ({error}). {REMEDY}") from error


def _require_not_applied(folder: Location, manifest: Manifest, options: OpenOptions) -> None:
    """A script that only swapped its path would turn the frames back, and nothing would show it."""
    applied = manifest.source["options"]
    for name, value in (("flip", options.flip), ("channel_order", options.channel_order)):
        if value not in (None, "rgb") and value == applied.get(name):
            raise DamageError(
                f"{folder} was packed with {name}={value!r}, and a second time would undo it. Open it without {name}.",
                "unsupported",
            )
