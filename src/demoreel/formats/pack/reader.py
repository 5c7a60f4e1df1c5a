"""Open a pack, with a column for each field. The manifest says where every buffer lies, so Arrow is not needed."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import simplejpeg

from demoreel.dataset.column import Column, Holes
from demoreel.dataset.derived_columns import FLIPS
from demoreel.dataset.field import MIXED_FLIP
from demoreel.dataset.small_columns import SmallColumn, is_small
from demoreel.dataset.source import OpenOptions, Original, Source
from demoreel.errors import DamageError, DataError, Problem
from demoreel.formats import typed_json
from demoreel.formats.pack import MANIFEST, REMEDY
from demoreel.formats.pack.index import CODE, FieldIndex, encoded_extents, index_fields
from demoreel.formats.pack.manifest import Block, Manifest, read_manifest
from demoreel.formats.saved_meaning import with_flips, with_saved_meaning
from demoreel.storage.cache import MAPPED_PAST_BYTES, Cache, Draft, Entry, Pieces
from demoreel.storage.files import SourceFile
from demoreel.storage.locations import Location


def read_pack(folder: Location, options: OpenOptions) -> Source:
    manifest = read_manifest(folder)
    _require_not_applied(folder, manifest, options)
    meta, indexes = index_fields(folder, manifest)
    every = [meta, *indexes.values()]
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
        columns={key: _column(key, index, cache) for key, index in indexes.items()},
        meta=partial(_episode_meta, meta),
        variant=f"from {manifest.source.get('format')}",
        copied_from=Original(str(made_from.get("format")), str(made_from.get("path")), merged),
        fps=manifest.fps,
        time_key=manifest.time_key,
        splits={name: np.array(members, np.int64) for name, members in manifest.splits.items()},
        missing=[*(line for index in every for line in index.damage), *manifest.missing],
        notes=[Problem(note) for note in (*manifest.notes, *manifest.changes())],
        unread=manifest.unread,
        version=files,
        files=lambda: files,
    )
    if manifest.meaning is None:
        return with_flips(source, _flips_without_meaning(manifest))
    return with_saved_meaning(source, manifest.meaning, folder / MANIFEST)


def is_whole(folder: Location, manifest: Manifest) -> bool:
    """Tell whether every shard is there at its size. Raises DataError for a manifest that `open` would refuse."""
    meta, indexes = index_fields(folder, manifest)
    return not any(index.damage for index in (meta, *indexes.values()))


def _require_not_applied(folder: Location, manifest: Manifest, options: OpenOptions) -> None:
    """Refuse an option that the pack was made with. A script that only changed its path would undo it unseen."""
    applied = manifest.source["options"]
    for name, value in (("flip", options.flip), ("channel_order", options.channel_order)):
        if value not in (None, "rgb") and value == applied.get(name):
            raise DamageError(
                f"{folder} was packed with {name}={value!r}, and a second time would undo it. Open it without {name}.",
                "unsupported",
            )


def _flips_without_meaning(manifest: Manifest) -> dict[str, str]:
    """Find the flips in a pack of release 0.1.0, which has that of `open` in its options and an edit's in a note."""
    flips = {}
    for key in manifest.fields:
        ways = [way for way in FLIPS if way == manifest.source["options"].get("flip")]
        ways += [way for way in FLIPS if f"{key} was flipped ({way})." in manifest.notes]
        if ways:
            flips[key] = ways[0] if len(ways) == 1 else MIXED_FLIP
    return flips


def _episode_meta(index: FieldIndex, episode: int) -> dict[str, Any]:
    ((file, data),) = index.read_encoded(np.array([episode]))
    try:
        return dict(json.loads(bytes(data), object_hook=typed_json.from_json))
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamageError(f"{file.path} is corrupt ({error}). {REMEDY}") from error


def _column(key: str, index: FieldIndex, cache: Cache) -> Column:
    if index.stored.encoding == "jpeg":
        return _JpegColumn(index)
    if not is_small(field := index.stored.field):
        return _RawColumn(index)
    return SmallColumn(field, index.starts, partial(_load_whole, key, index, cache), index.gaps, index.holes)


class _RawColumn(Column):
    """A field whose rows go from the file straight into the batch."""

    def __init__(self, index: FieldIndex) -> None:
        super().__init__(index.stored.field, index.starts, index.gaps)
        self._index = index
        self._absent_edges = np.array(_absent_spans(index), np.int64).reshape(-1)

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        self._index.read_raw(rows, out)

    def read_boxes(self, rows: np.ndarray, boxes: np.ndarray, out: np.ndarray) -> None:
        self._index.read_lines(rows, boxes[:, 0], boxes[:, 2], out)

    def holes(self) -> Holes:
        return self._index.holes

    def absent(self, rows: np.ndarray) -> np.ndarray | None:
        return self._absent_edges.searchsorted(rows, side="right") % 2 == 1 if len(self._absent_edges) else None


class _JpegColumn(_RawColumn):
    """JPEG frames. Each has the field's size, so it is decoded in place, which a DecodedColumn would not do."""

    read_boxes = Column.read_boxes

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        slots: dict[int, list[int]] = {}
        for slot, row in enumerate(rows.tolist()):
            slots.setdefault(row, []).append(slot)
        distinct = sorted(slots)
        for row, (file, data) in zip(distinct, self._index.read_encoded(np.array(distinct, np.int64)), strict=True):
            first, *repeats = slots[row]
            decode_jpeg_into(data, out[first], file.path)
            for slot in repeats:
                out[slot] = out[first]


def _absent_spans(index: FieldIndex) -> list[tuple[int, int]]:
    return [span for shard in index.stored.shards for span in shard.absent]


def _load_whole(key: str, index: FieldIndex, cache: Cache) -> Entry:
    """Load all of a small field. A long one goes through the cache, whose pages all ranks share."""
    if index.starts.item(-1) * index.row_bytes > MAPPED_PAST_BYTES:
        return cache.load(("values", key), (index.files, index.stored), partial(_whole, index))
    return _whole(index).in_memory()


def _whole(index: FieldIndex) -> Draft:
    field, total = index.stored.field, index.starts.item(-1)
    dtype = CODE if field.kind == "text" else field.dtype
    meta: dict[str, Any] = {"absent": _absent_spans(index), "words": []}

    def unserved(rows: int) -> np.ndarray:
        return np.zeros((rows, *field.shape), dtype)  # in a gap or a hole

    def blocks() -> Iterator[np.ndarray]:
        row = 0
        for file, shard in zip(index.files, index.shards, strict=True):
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


def decode_jpeg_into(data: bytes | memoryview, out: np.ndarray, where: object) -> None:
    try:
        decoded = simplejpeg.decode_jpeg(data, "RGB" if out.shape[2:] == (3,) else "GRAY", buffer=out)
        if decoded.shape[:2] != out.shape[:2]:
            raise ValueError("it has another size")
    except ValueError as error:
        raise DamageError(f"{where} holds a frame that does not decode ({error}). {REMEDY}") from None
