"""A pack outlives its source, so it may be the only copy of its data. Such a pack is replaced only on request."""

import math
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from demoreel.dataset.column import Column, first_failure
from demoreel.dataset.dataset import Dataset
from demoreel.dataset.derived_columns import ordered_like
from demoreel.dataset.locations import locations_of, single_sources
from demoreel.dataset.source import OpenOptions, Source
from demoreel.errors import DataError, DataWarning, OutputExistsError, listing
from demoreel.formats import opening
from demoreel.formats.pack.manifest import Manifest, read_manifest
from demoreel.formats.pack.reader import read_pack
from demoreel.storage.locations import as_path, is_remote, look_again
from demoreel.storage.outputs import real_path
from demoreel.tools.pack.rows import read_span
from demoreel.tools.writing.origin import files_digest

_WAY_OUT = "Open the pack as it is, choose another folder, or replace it anyway with overwrite=True (--overwrite)."
_STEPS_COMPARED = 32  # of an episode, to tell two recordings apart


def source_files(data: Dataset) -> dict[str, str]:
    """For the manifest: a digest of the files at each place that is read, which shows later that none has changed."""
    return {str(path): files_digest(path) for path in locations_of(data)}


def require_no_loss(out: Path, data: Dataset, packed: Collection[str]) -> None:
    """Refuse unless all that the pack at `out` holds can be made again, from its own source or from that of `data`.

    `packed` are the fields of `data` that the new pack is to hold.
    """
    old = read_manifest(out)
    if _is_untouched(old.source.get("files")):
        return
    held, source = read_pack(out, OpenOptions()), data._source
    merged = old.source.get("merged")
    made_from = list(map(str, merged if isinstance(merged, list) else [old.source.get("path")]))
    is_same_place = any(real_path(one.path) == real_path(path) for one in single_sources(source) for path in made_from)
    # Packing reads these, and fails at any step that cannot be read, unless the source is known to be partial.
    read_anyway = set() if source.missing else set(data._episodes.tolist())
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
    with suppress(DataError, ImportError):
        return isinstance(recorded, dict) and all(
            files_digest(as_path(path)) == then and _is_there(path) for path, then in recorded.items()
        )
    return False


def _opened_again(old: Manifest) -> Source | None:
    with suppress(DataError, ImportError, TypeError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore", DataWarning)
        return opening.open(old.source["path"], **old.source["options"])._source
    return None


def _losses(
    old: Manifest, held: Source, source: Source, may_grow: bool, keys: Collection[str], episodes: Collection[int]
) -> Iterator[str]:
    """Name what `held`, the pack, has and `source` lacks. The steps of `keys` in `episodes` are taken to be readable.

    Unrelated datasets share ids such as demo_0, so without `may_grow` only an episode of equal length is the same.
    """
    numbers = {name: number for number, name in enumerate(source.ids)}
    for name, length in zip(held.ids, held.lengths.tolist(), strict=True):
        steps = source.lengths.item(numbers[name]) if name in numbers else -1
        if steps < length or (steps > length and not may_grow):
            yield f"episode {name}"
            return
    pairs = [(position, numbers[name], name) for position, name in enumerate(held.ids)]
    for key, ours in held.columns.items():
        is_resized = old.settings.get("size") and ours.field._is_picture
        theirs = source.columns.get(key)
        if theirs is None or not (is_resized or old.fields[key].encoder or _size(theirs) >= _size(ours)):
            yield repr(key)
            return
        theirs.prepare()  # which can reveal gaps
        for position, number, name in pairs:
            if _lacks_steps(ours, position, theirs, number, must_read=key not in keys or number not in episodes):
                yield f"{key!r} of episode {name}"
    motion = [key for key, ours in held.columns.items() if _is_motion(ours) and not old.fields[key].encoder]
    motions = [(held.columns[key], ordered_like(source.columns[key], held.columns[key].field)) for key in motion]
    for position, number, name in pairs:
        if _is_another_recording(motions, position, number):
            yield f"episode {name}, whose id another recording has taken"
        with suppress(DataError):  # the pack has lost them too
            if lost := [repr(key) for key in held.meta(position).keys() - _meta_keys(source, number)]:
                yield f"the metadata {listing(sorted(lost))} of episode {name}"


def _size(column: Column) -> int:
    return math.prod(column.field.shape)


def _meta_keys(source: Source, episode: int) -> Collection[str]:
    with suppress(DataError):
        return source.meta(episode).keys()
    return ()


def _rows(column: Column, episode: int) -> np.ndarray:
    """Those before any gap."""
    rows = np.arange(*column.starts[episode : episode + 2])
    return rows[: column.gaps[episode].first_step] if episode in column.gaps else rows


def _lacks_steps(ours: Column, position: int, theirs: Column, number: int, must_read: bool) -> bool:
    held, rows = _rows(ours, position), _rows(theirs, number)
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
    """Vectors of floats, such as joints and actions. Times, counters and rewards are alike in many recordings."""
    return column.field.kind == "numeric" and column.field.dtype.kind == "f" and _size(column) > 1


def _is_another_recording(motions: Iterable[tuple[Column, Column]], position: int, number: int) -> bool:
    """Recorders reuse the names of deleted files, often at one length. After a correction, some motion is the same."""
    differs = False
    for ours, theirs in motions:
        with suppress(DataError):  # `_lacks_steps` tells of that
            held, rows = _rows(ours, position), _rows(theirs, number)
            count = min(len(held), len(rows))
            steps = np.arange(0, count, count // _STEPS_COMPARED + 1)
            before = _values(ours, held[steps])
            if np.array_equal(before, np.broadcast_to(before[:1], before.shape), equal_nan=True):
                continue  # what stands still tells nothing
            if np.array_equal(before, _values(theirs, rows[steps]), equal_nan=True):
                return False
            differs = True
    return differs


def _values(column: Column, rows: np.ndarray) -> np.ndarray:
    column.read(rows, values := np.empty((len(rows), *column.field.shape), column.field.dtype))
    return values


def _is_there(location: str) -> bool:
    """One that this user cannot reach counts as gone."""
    try:
        look_again(location)
        path = as_path(location)
        # Some stores keep a folder that has been emptied.
        return any(path.iterdir()) if is_remote(path) and path.is_dir() else path.exists()
    except (DataError, ImportError):
        return False
