"""Plan and write a pack. `pack` and `embed` both do, and differ only in how they store frames.

A pack outlives its source, so it may be the only copy of its data. Such a pack is replaced only on request.
"""

import math
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Integral
from typing import Any, Literal

import numpy as np

from demoreel.dataset.column import Column, Gap, first_failure, readable_rows, starts_of
from demoreel.dataset.derived_columns import reorder_like, resize_frames
from demoreel.dataset.description import with_field
from demoreel.dataset.field import TASK, TEXT_FIELD, at_size
from demoreel.dataset.source import Fact, OpenOptions, Source
from demoreel.dataset.view import DatasetLike, View, locations_of, prepare_for_cluster
from demoreel.errors import DamageError, DataError, DataWarning, OutputExistsError, Problem, listing
from demoreel.formats import opening
from demoreel.formats.images import check_size, encode_jpeg, fits_jpeg
from demoreel.formats.pack import MANIFEST, SHARDS, UNFINISHED
from demoreel.formats.pack.manifest import VERSION, Manifest, NewerPackError, Shard, StoredField, read_manifest
from demoreel.formats.pack.reader import decode_jpeg_into, is_whole, read_pack
from demoreel.formats.pack.writer import Encoder, FieldShard, FieldSpec, MetaShard, encoded_meta, split_into_shards
from demoreel.formats.saved_meaning import history_to_json, meaning_to_json
from demoreel.formats.writing.credits import credits_of
from demoreel.formats.writing.rows import read_span
from demoreel.output.listing import list_files
from demoreel.output.parts import Part, Receipt
from demoreel.output.progress import Report
from demoreel.output.transaction import Plan, write_in_place
from demoreel.storage.cache import digest
from demoreel.storage.decoding import decode
from demoreel.storage.locations import Location, as_path, forget_listings, is_remote, real_path
from demoreel.storage.outputs import output_path, require_apart, require_unaliased
from demoreel.tools.check.checking import errors_in_files
from demoreel.tools.origin import Origin
from demoreel.version import __version__

__all__ = ["Encoder", "FieldSpec", "PackJob", "choose_fields", "pack"]

SHARD_NAME = re.compile(r"(meta|[0-9]+-[\w.-]*)-[0-9]{5,}-[0-9a-f]{8}\.arrow")
# Enough shards to keep many cores busy, and few enough that a reader keeps them all open. Sizes are before JPEG.
_SHARDS_WANTED = 32
MIN_SHARD_BYTES = 16 << 20
_MAX_SHARD_BYTES = 2 << 30
_META_ROWS = 10_000
_FRAMES_SAMPLED = 8
_FILE_OVERHEAD = 4096
_WAY_OUT = "Open the pack as it is, choose another folder, or replace it anyway with overwrite=True (--overwrite)."
_STEPS_COMPARED = 32  # of an episode, to tell two recordings apart
_FRAMES_COMPARED = 3


def pack(
    data: DatasetLike | str | os.PathLike[str],
    out: str | os.PathLike[str],
    size: tuple[int, int] | None = None,
    frames: Literal["raw", "jpeg"] = "raw",
    quality: int = 95,
    fields: Iterable[str] | None = None,
    *,
    overwrite: bool = False,
    progress: bool = True,
) -> Location:
    """Write a dataset as a pack, which is demoreel's own format and the fastest to train on.

    A second call is free, a stopped one continues, and many ranks may call it at once. A pack at `out` that was made
    from other data or with other options is replaced once the new one is complete, unless data would be lost with it.

    Args:
        data: A dataset, a selection of one, or a path.
        out: The folder to write, here or in a bucket (s3://, gs://).
        size: The (height, width) of every frame. With none, each keeps its own.
        frames: "raw" is exactly what `Window(size=size)` gives. "jpeg" is smaller and slower, and changes pixels
            slightly; depth and labels stay exact.
        quality: Of JPEG frames, from 1 to 100.
        fields: Keep only these, besides the task and the timestamps.
        overwrite: Replace the pack at `out` even if it holds data that its source no longer has.
        progress: Tell on stderr how much disk it needs and how far it is.

    Returns:
        The path of the pack, for `open`.

    Raises:
        DataError: If the source cannot be read, or `out` cannot be written or may not be replaced.

    Examples:
        >>> path = dr.pack("demos.hdf5", "demos.reel", size=(24, 32), progress=False)
        >>> dr.open(path).fields["image"].shape
        (24, 32, 3)
    """
    if frames not in ("raw", "jpeg"):
        raise ValueError(f"frames must be 'raw' or 'jpeg', not {frames!r}.")
    if not (isinstance(quality, Integral) and 1 <= quality <= 100):
        raise ValueError(f"quality must be a whole number from 1 to 100, not {quality!r}.")
    size, origin = check_size(size), Origin(data)
    settings = {
        "size": size,
        "frames": str(frames),
        "quality": int(quality) if frames == "jpeg" else None,
        "fields": choose_fields(origin.original, fields),
    }

    def choose_spec(lossless: FieldSpec) -> FieldSpec:
        is_jpeg = frames == "jpeg" and fits_jpeg(lossless.stored)
        return replace(lossless, encoding="jpeg", quality=int(quality)) if is_jpeg else lossless

    return PackJob(origin, settings, choose_spec, overwrite).write(out, Report("Packing", quiet=not progress))


class PackJob:
    """Writes one pack. `transaction.InPlaceJob` describes the methods.

    `choose_spec` is given the lossless way to store a field, and returns the way in which it is stored. `settings`
    is JSON that differs whenever that result would.
    """

    index_name = MANIFEST
    unfinished_name = UNFINISHED

    def __init__(
        self, origin: Origin, settings: dict[str, Any], choose_spec: Callable[[FieldSpec], FieldSpec], overwrite: bool
    ) -> None:
        if not len(origin.original):
            raise ValueError(f"This selection of {origin.original.path} has no episode, so there is nothing to write.")
        self._origin = origin
        self._settings = settings
        self._choose_spec = choose_spec
        self._overwrite = overwrite
        self._key = digest((VERSION, origin.fingerprint, settings))

    def write(self, out: str | os.PathLike[str], report: Report) -> Location:
        folder = output_path(out).absolute()
        for path in (folder, folder / SHARDS):  # which may be a link to another disk
            require_apart(locations_of(self._origin.original), path)
        write_in_place(self, folder, report)
        return folder

    def is_done(self, out: Location) -> bool:
        forget_listings(out)
        # A failed request must not pass for damage, or a sound pack would be replaced.
        try:  # once it is known for a folder, one listing tells of all shards
            return out.is_dir() and (manifest := read_manifest(out)).key == self._key and is_whole(out, manifest)
        except NewerPackError as error:
            raise OutputExistsError(f"{error}\n  Or choose another folder: this one is left as it is.") from None
        except (DamageError, OSError):
            return False

    def require_replaceable(self, out: Location, plan: Plan) -> None:
        data = self._origin.data
        if not (out / MANIFEST).exists():
            return
        try:
            is_whole(out, old := read_manifest(out))
        except DamageError as error:
            if not self._overwrite and self.own_parts(out) - {part.name for part in plan.parts}:
                raise OutputExistsError(
                    f"{out} holds the shards of another pack, which may be the only copy of its data, and its "
                    f"manifest cannot be read: {error}\n  "
                    "Choose another folder, or replace it anyway with overwrite=True (--overwrite)."
                ) from None
            return
        for source in data.source.parts:
            if source.format == "pack":
                require_unaliased(out, source.path, out, source.path)
        if not self._overwrite and old.key != self._key:
            _require_no_loss(out, data, self._settings["fields"] or data.fields)

    def own_parts(self, out: Location) -> set[str]:
        forget_listings(out)
        return {f"{SHARDS}/{file.name}" for file in (out / SHARDS).glob("*.arrow") if SHARD_NAME.fullmatch(file.name)}

    def unused_parts(self, out: Location) -> set[str]:
        forget_listings(out)
        with suppress(DamageError):  # a manifest that cannot be read may use any
            used = read_manifest(out).shards() if (out / MANIFEST).exists() else ()
            return self.own_parts(out) - {f"{SHARDS}/{shard.file}" for shard in used}
        return set()

    def plan(self) -> "PackPlan":
        data, size = self._origin.data, self._settings["size"]
        keys = self._settings["fields"] or data.fields
        prepare_for_cluster(data, keys)
        specs = [self._choose_spec(_lossless(data, key, size)) for key in keys]
        return PackPlan(self._origin, self._key, self._settings, specs)


def choose_fields(data: View, fields: Iterable[str] | None) -> list[str] | None:
    """Return the keys to pack in the source's order, with the task and the timestamps. None stands for all."""
    if fields is None:
        return None
    wanted = [fields] if isinstance(fields, str) else list(fields)
    if not wanted:
        raise ValueError("fields is empty. Name the fields to keep, or leave it out to keep all.")
    for key in wanted:
        data.source.column(key)
    kept = [key for key in data.fields if key in (*wanted, TASK, data.source.time_key)]
    return None if len(kept) == len(data.fields) else kept


def _lossless(data: View, key: str, size: tuple[int, int] | None) -> FieldSpec:
    field = data.fields[key]
    if field.kind == "text":
        return FieldSpec(key, field, "text")
    if field.dtype.hasobject:
        raise DataError(f"{data.path}: {key!r} holds Python objects, which a pack cannot. Choose the other fields.")
    if size is None or not field.is_picture:
        return FieldSpec(key, field, "raw")
    return FieldSpec(key, at_size(field, size), "raw", size)


class PackPlan:
    """Decides a pack's shards before any is written, and puts its manifest together afterwards."""

    def __init__(self, origin: Origin, key: str, settings: dict[str, Any], specs: Sequence[FieldSpec]) -> None:
        self._origin, self._data = origin, origin.data
        self._pack_key, self._settings = key, settings
        columns = self._data.source.columns.values()
        self._known_on_opening = {gap.reason.text for column in columns for gap in column.gaps.values()}
        encoders = [spec.encoder.description for spec in specs if spec.encoder]
        self.key = digest((key, __version__, MIN_SHARD_BYTES, encoders))
        total = sum(self._row_work(spec) for spec in specs) * int(self._data.lengths.sum())
        self._shard_bytes = min(max(total // _SHARDS_WANTED, MIN_SHARD_BYTES), _MAX_SHARD_BYTES)
        self._meta = list(self._meta_shards())
        self._fields = {one.key: self._field(number, one) for number, one in enumerate(specs)}
        self.parts: list[Part] = [*self._meta, *(shard for _, shards in self._fields.values() for shard in shards)]

    def index(self, receipts: Mapping[str, Receipt]) -> bytes:
        files, errors = _source_files(self._data), errors_in_files(self._data)
        self._origin.require_unchanged()
        data, source = self._data, self._data.source
        fields = {key: _completed(stored, shards, receipts) for key, (stored, shards) in self._fields.items()}
        missing = self._missing(fields)
        origin: dict[str, Any] = {"path": str(data.path), "format": data.format, "variant": source.variant}
        origin |= {"merged": list(map(str, data.paths))} if source.merged else {}
        origin |= {"files": files}
        manifest = Manifest(
            written_by=f"demoreel {__version__}",
            key=self._pack_key,
            source={**origin, "options": self._origin.options, "fingerprint": self._origin.fingerprint},
            settings=self._settings,
            fps=None if data.fps is None else float(data.fps),
            time_key=source.time_key,
            missing=missing,
            notes=[*map(str, source.notes), *(f"When it was packed: {line}" for line in source.missing if not missing)],
            unread={
                **{key: str(why) for key, why in source.unread.items()},
                **{key: "it was left out of the pack" for key in data.fields if key not in fields},
            },
            splits={name: np.flatnonzero(np.isin(data.episodes, one)).tolist() for name, one in source.splits.items()},
            ids=data.ids,
            lengths=data.lengths.tolist(),
            meta=_completed(StoredField(TEXT_FIELD, "json", []), self._meta, receipts),
            fields=fields,
            meaning=self._meaning(fields),
            errors=[error for error in errors if error.field not in data.fields.keys() - fields.keys()],
        )
        is_of_a_pack = data.format == "pack" and not source.merged
        return (_with_history(manifest, read_manifest(data.path)) if is_of_a_pack else manifest).to_bytes()

    def _meaning(self, fields: Mapping[str, StoredField]) -> dict[str, Any]:
        """Features stand under a camera's key, but are no camera, and must not be guessed to be the state."""
        source = self._data.source
        frames_gone = {key for key, stored in fields.items() if stored.encoder}
        meaning = source.meaning.rekeyed(lambda key: key if key in fields and key not in frames_gone else None)
        if frames_gone:
            settled: dict[Fact, Literal["files"]] = {(role, ""): "files" for role in ("action", "state")}
            meaning = replace(meaning, origins={**settled, **meaning.origins})
        columns = {key: with_field(source.columns[key], stored.field) for key, stored in fields.items()}
        credits = credits_of(self._data).to_json(with_notices=True)
        return meaning_to_json(replace(source, columns=columns, meaning=meaning)) | history_to_json(source, credits)

    def _missing(self, fields: Mapping[str, StoredField]) -> list[Problem]:
        """Return the source's warning, unless a choice of episodes or fields has left out every row that it lacks."""
        data, source = self._data, self._data.source
        if not source.missing:  # loading a field can reveal a fault that opening did not
            reasons = {gap.reason.text: gap.reason for one in fields.values() for gap in one.gaps.values()}
            return [reason for text, reason in reasons.items() if text not in self._known_on_opening]
        lacks_rows = any(one.gaps or any(shard.holes for shard in one.shards) for one in fields.values())
        opened = source.ids if source.options.split is None else source.splits[source.options.split]
        is_everything = len(np.unique(data.episodes)) == len(opened) and len(fields) == len(data.fields)
        return source.missing if lacks_rows or is_everything else []

    def _name(self, stem: str, number: int) -> str:
        """With the key in it, a dataset that was opened before the pack was replaced cannot read the new shards."""
        return f"{SHARDS}/{stem}-{number:05}-{self.key[:8]}.arrow"

    def _row_work(self, spec: FieldSpec) -> int:
        return max(1, spec.column(self._data).field.nbytes)

    def _meta_shards(self) -> Iterator[MetaShard]:
        row_bytes = len(encoded_meta(self._data, 0)) + 8
        for number, first in enumerate(range(0, len(self._data), _META_ROWS)):
            episodes = range(first, min(first + _META_ROWS, len(self._data)))
            work = row_bytes * len(episodes)
            yield MetaShard(self._name("meta", number), work, work + _FILE_OVERHEAD, self._data, episodes)

    def _field(self, number: int, spec: FieldSpec) -> tuple[StoredField, list[FieldShard]]:
        data, column = self._data, spec.column(self._data)
        first_rows, counts = column.starts[data.episodes], np.diff(column.starts)[data.episodes]
        gaps, readable = {}, counts.copy()
        for position in np.flatnonzero(np.isin(data.episodes, list(column.gaps))).tolist():
            step, reason = column.gaps[data.episodes.item(position)]
            if step < counts[position]:
                gaps[position], readable[position] = Gap(int(step), reason), step
        work, size = self._row_work(spec), self._row_bytes(spec, first_rows, readable)
        stem = f"{number:02}-{re.sub(r'[^A-Za-z0-9_-]+', '.', spec.key)[-80:]}"
        shards: list[FieldShard] = []
        for spans in split_into_shards(first_rows, starts_of(counts), readable, max(1, self._shard_bytes // work)):
            name, rows = self._name(stem, len(shards)), sum(span.rows for span in spans)
            shards.append(FieldShard(name, rows * work, rows * size + _FILE_OVERHEAD, data, spec, spans))
        own_rows = None if np.array_equal(counts, data.lengths) else counts.tolist()
        encoder = None if spec.encoder is None else spec.encoder.description
        return StoredField(spec.stored, spec.encoding, [], own_rows, gaps, encoder=encoder), shards

    def _row_bytes(self, spec: FieldSpec, first_rows: np.ndarray, readable: np.ndarray) -> int:
        """Return the stored size of a row. For JPEG it is estimated from frames spread over the dataset."""
        stored = spec.stored
        if spec.encoding != "jpeg" or not readable.any():
            return stored.nbytes
        column, before, sizes = spec.column(self._data), starts_of(readable), []
        for place in np.unique(np.linspace(0, before[-1] - 1, _FRAMES_SAMPLED).astype(np.int64)):
            episode = before.searchsorted(place, side="right") - 1
            row = int(first_rows[episode] + place - before[episode])
            for _, frames in read_span(column, row, row + 1):
                if isinstance(frames, np.ndarray) and (frames.shape[1:], frames.dtype) == (stored.shape, stored.dtype):
                    sizes.append(len(encode_jpeg(frames[0], spec.quality)) + 8)
        return sum(sizes) // len(sizes) if sizes else stored.nbytes


def _with_history(new: Manifest, earlier: Manifest) -> Manifest:
    """A pack of a pack still tells what was done to the recording's frames."""
    before = {key: earlier.fields[key] for key in new.fields if key in earlier.fields}
    lossy = [key for key, stored in before.items() if stored.encoding == "jpeg"]
    features = {key: replace(new.fields[key], encoder=one.encoder) for key, one in before.items() if one.encoder}
    return replace(
        new,
        source=new.source | {"options": earlier.source["options"] | new.source["options"]},
        notes=[
            *(note for note in new.notes if note not in earlier.changes()),
            *(f"{key} was read from {earlier.how_stored(key)}." for key in lossy),
        ],
        fields=new.fields | features,
    )


def _completed(stored: StoredField, parts: Sequence[Part], receipts: Mapping[str, Receipt]) -> StoredField:
    own = [receipts[part.name] for part in parts]
    error, measured = (sum(receipt.get(name, 0) for receipt in own) for name in ("squared_error", "measured"))
    psnr = round(10 * math.log10(255**2 * measured / error), 1) if error else None
    return replace(stored, shards=list(map(_shard_of, own)), psnr=psnr)


def _shard_of(receipt: Receipt) -> Shard:
    shard = decode(Shard, receipt["shard"])
    holes = zip(shard.holes, receipt.get("facts", []), strict=True)
    return replace(shard, holes=[hole._replace(reason=hole.reason.replace(**facts)) for hole, facts in holes])


def _source_files(data: View) -> dict[str, tuple[str, int]]:
    """Record the files at each place that is read, as a digest and their latest status change, for `_is_untouched`."""
    listings = {str(path): list_files(path) for path in locations_of(data)}
    return {path: (digest(files), max((file[-1] for file in files), default=0)) for path, files in listings.items()}


def _require_no_loss(out: Location, data: View, packed: Collection[str]) -> None:
    """Refuse unless all that the pack at `out` holds can be made again, from its own source or from that of `data`.

    `packed` are the fields of `data` that the new pack is to hold.
    """
    old = read_manifest(out)
    if _is_untouched(old.source.get("files")):
        return
    held, source = read_pack(out, OpenOptions()), data.source
    merged = old.source.get("merged")
    made_from = list(map(str, merged if isinstance(merged, list) else [old.source.get("path")]))
    is_same_place = any(real_path(one.path) == real_path(path) for one in source.parts for path in made_from)
    # Packing reads these, and fails at any step that cannot be read, unless the source is known to be partial.
    read_anyway = set() if source.missing else set(data.episodes.tolist())
    if (lost := next(_losses(old, held, source, is_same_place, packed, read_anyway), None)) is None:
        return
    if not merged and (own := _opened_again(old)) and not any(_losses(old, held, own, True, (), ())):
        return
    gone = [path for path in made_from if not _is_there(path)]
    raise OutputExistsError(
        f"{out} may be the only copy of {lost}: its source, {listing(gone or made_from)}, "
        f"{'is gone' if gone else 'no longer has all of it'}. {_WAY_OUT}"
    )


def _is_untouched(recorded: object) -> bool:
    """Tell whether every file that a manifest records is as it was. On a disk, more may have been added.

    Packs of release 0.1.0 have no such record. A source that cannot be reached counts as changed.
    """

    def holds(path: str, then: str, newest_ns: int) -> bool:
        files = [file for file in list_files(as_path(path)) if is_remote(path) or file[-1] <= newest_ns]
        return digest(files) == then and _is_there(path)

    with suppress(DataError, ImportError, TypeError):
        return isinstance(recorded, dict) and all(holds(path, *then) for path, then in recorded.items())
    return False


def _opened_again(old: Manifest) -> Source | None:
    with suppress(DataError, ImportError, TypeError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore", DataWarning)
        return opening.open(old.source["path"], **old.source["options"]).source
    return None


def _losses(
    old: Manifest, held: Source, source: Source, may_grow: bool, keys: Collection[str], episodes: Collection[int]
) -> Iterator[str]:
    """Name what `held`, the pack, has and `source` lacks. The steps of `keys` in `episodes` are taken to be readable.

    Unrelated datasets share ids such as demo_0, so without `may_grow` only an episode of equal length is the same.
    """
    numbers = {name: number for number, name in enumerate(source.ids)}
    for name, length in zip(held.ids, held.lengths.tolist(), strict=True):
        there = source.lengths.item(numbers[name]) if name in numbers else -1
        if there < length or (there > length and not may_grow):
            yield f"episode {name}"
            return
    pairs = [(position, numbers[name], name) for position, name in enumerate(held.ids)]
    for key, ours in held.columns.items():
        is_resized = old.settings.get("size") and ours.field.is_picture
        theirs = source.columns.get(key)
        if theirs is None or not (is_resized or old.fields[key].encoder or _size(theirs) >= _size(ours)):
            yield repr(key)
            return
        theirs.prepare()  # which can reveal gaps
        for position, number, name in pairs:
            if _lacks_steps(ours, position, theirs, number, must_read=key not in keys or number not in episodes):
                yield f"{key!r} of episode {name}"
    motion = [key for key, ours in held.columns.items() if _is_motion(ours) and not old.fields[key].encoder]
    motions = [(held.columns[key], reorder_like(source.columns[key], held.columns[key].field)) for key in motion]
    cameras = [key for key, ours in held.columns.items() if ours.field.is_picture]
    for position, number, name in pairs:
        if (steps := _same_steps(motions, position, number, held.lengths.item(position))) is None:
            yield f"episode {name}, whose id another recording has taken"
            return
        for key in cameras:
            quality = old.settings["quality"] if old.fields[key].encoding == "jpeg" else None
            if _has_other_frames(held.columns[key], position, source.columns[key], number, steps, quality):
                yield f"{key!r} of episode {name}, whose frames are others in the source"
        with suppress(DamageError):  # the pack has lost them too
            if lost := [repr(key) for key in held.meta(position).keys() - _meta_keys(source, number)]:
                yield f"the metadata {listing(sorted(lost))} of episode {name}"


def _size(column: Column) -> int:
    return math.prod(column.field.shape)


def _meta_keys(source: Source, episode: int) -> Collection[str]:
    with suppress(DamageError):
        return source.meta(episode).keys()
    return ()


def _lacks_steps(ours: Column, position: int, theirs: Column, number: int, must_read: bool) -> bool:
    held, rows = readable_rows(ours, position), readable_rows(theirs, number)
    if len(rows) < len(held):
        return True
    if not len(held):
        return False
    if (absent := theirs.absent(rows[: len(held)])) is not None:
        before = ours.absent(held)
        if (absent if before is None else absent & ~before).any():
            return True
    first = rows.item(0)
    pieces = read_span(theirs, first, first + len(held)) if must_read else ()
    failed = (row - first for row, values in pieces if isinstance(values, DataError))
    return any(first_failure(ours, held[step : step + 1]) is None for step in failed)


def _is_motion(column: Column) -> bool:
    """Motion is a vector of floats, such as joints. Times, counters and rewards are alike in many recordings."""
    return column.field.kind == "numeric" and column.field.dtype.kind == "f" and _size(column) > 1


def _same_steps(motions: Iterable[tuple[Column, Column]], position: int, number: int, length: int) -> np.ndarray | None:
    """Pair some steps of a packed episode with those of its source, as [N, 2]. None if it is another recording.

    Recorders reuse the names of deleted files, often at one length. After a correction, some motion is the same. After
    a trim or a resampling, it is at other steps.
    """
    spread, differs = np.arange(0, length, length // _STEPS_COMPARED + 1), False
    for ours, theirs in motions:
        with suppress(DamageError):  # `_lacks_steps` tells of that
            held, rows = readable_rows(ours, position), readable_rows(theirs, number)
            steps = spread[spread < min(len(held), len(rows))]
            before = _values(ours, held[steps])
            if np.array_equal(before, np.broadcast_to(before[:1], before.shape), equal_nan=True):
                continue  # what stands still tells nothing
            if np.array_equal(before, _values(theirs, rows[steps]), equal_nan=True):
                return np.stack([steps, steps], axis=1)
            places = defaultdict(list)
            for place, values in enumerate(_values(theirs, rows)):
                places[values.tobytes()].append(place)
            found = [places[values.tobytes()] for values in before]
            unique = np.array([(step, *at) for step, at in zip(steps, found, strict=True) if len(at) == 1])
            if all(found) and len(unique) > 1 and (np.diff(unique[:, 1]) >= 0).all():
                return unique
            differs = True
    return None if differs else np.stack([spread, spread], axis=1)


def _has_other_frames(
    ours: Column, position: int, theirs: Column, number: int, steps: np.ndarray, quality: int | None
) -> bool:
    """Pack a few frames again, at the pack's size and JPEG `quality`, and compare them. `steps` pairs the two."""
    if not theirs.field.is_picture:
        return True
    height, width = ours.field.shape[:2]
    fitted, held, rows = (
        resize_frames(theirs, (height, width)),
        readable_rows(ours, position),
        readable_rows(theirs, number),
    )
    steps = steps[(steps[:, 0] < len(held)) & (steps[:, 1] < len(rows))]
    for step, other in steps[:: len(steps) // _FRAMES_COMPARED + 1]:
        with suppress(DamageError):  # `_lacks_steps` tells of that
            stored, frame = _values(ours, held[[step]])[0], _values(fitted, rows[[other]])[0]
            if not any(_is_packed_as(one, stored, quality, fitted is not theirs) for one in _orientations(frame)):
                return True
    return False


def _orientations(frame: np.ndarray) -> Iterator[np.ndarray]:
    """A pack may have been made with another flip or order of colours."""
    for turned in (frame, frame[::-1], frame[:, ::-1], frame[::-1, ::-1]):
        yield from (turned, turned[..., ::-1])


def _is_packed_as(frame: np.ndarray, stored: np.ndarray, quality: int | None, is_resized: bool) -> bool:
    if (frame.shape, frame.dtype) != (stored.shape, stored.dtype):
        return False
    if quality is not None:
        decode_jpeg_into(encode_jpeg(frame, quality), frame := np.empty_like(stored), "The encoder's output")
    if stored.dtype == np.uint8 and (quality is not None or is_resized):  # which other versions may round otherwise
        return bool(np.abs(np.subtract(frame, stored, dtype=np.int16)).mean() < 1)
    return np.array_equal(frame, stored, equal_nan=True)


def _values(column: Column, rows: np.ndarray) -> np.ndarray:
    column.read(rows, values := np.empty((len(rows), *column.field.shape), column.field.dtype))
    return values


def _is_there(location: str) -> bool:
    """A location that this user cannot reach counts as gone."""
    try:
        forget_listings(location)
        path = as_path(location)
        # Some stores keep a folder that has been emptied.
        return any(path.iterdir()) if is_remote(path) and path.is_dir() else path.exists()
    except (DataError, ImportError):
        return False
