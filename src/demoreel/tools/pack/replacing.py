"""A pack outlives its source, so it may be the only copy of its data. Such a pack is replaced only on request."""

import math
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

import numpy as np

from demoreel.dataset.column import Column, first_failure, readable_rows
from demoreel.dataset.derived_columns import reorder_like, resize_frames
from demoreel.dataset.source import OpenOptions, Source
from demoreel.dataset.view import View, locations_of
from demoreel.errors import DamageError, DataError, DataWarning, OutputExistsError, listing
from demoreel.formats import opening
from demoreel.formats.images import encode_jpeg
from demoreel.formats.pack.manifest import Manifest, read_manifest
from demoreel.formats.pack.reader import decode_jpeg_into, read_pack
from demoreel.formats.writing.rows import read_span
from demoreel.output.listing import files_record, is_unchanged
from demoreel.storage.locations import Location, as_path, forget_listings, is_remote, real_path

_WAY_OUT = "Open the pack as it is, choose another folder, or replace it anyway with overwrite=True (--overwrite)."
_STEPS_COMPARED = 32  # of an episode, to tell two recordings apart
_FRAMES_COMPARED = 3


def source_files(data: View) -> dict[str, tuple[str, int]]:
    """Record the files at each place that is read, so that the manifest can show later that none has changed."""
    return {str(path): files_record(path) for path in locations_of(data)}


def require_no_loss(out: Location, data: View, packed: Collection[str]) -> None:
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
    """Packs of release 0.1.0 have no such record. A source that cannot be reached counts as changed."""
    with suppress(DataError, ImportError, TypeError):
        return isinstance(recorded, dict) and all(
            is_unchanged(as_path(path), *then) and _is_there(path) for path, then in recorded.items()
        )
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
