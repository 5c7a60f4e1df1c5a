"""A pack outlives its source, so it may be the only copy of its data. Such a pack is not replaced."""

import uuid
from pathlib import Path

from demoreel.dataset.source import Source
from demoreel.errors import DataError, OutputExistsError
from demoreel.formats.pack.manifest import Manifest, read_manifest
from demoreel.storage.locations import as_path, is_remote, look_again
from demoreel.storage.outputs import remove, write_whole


def require_no_loss(out: Path, source: Source) -> None:
    """Refuse if the pack at `out` holds what `source` lacks, and its own source is gone or has lost a part."""
    try:
        old = read_manifest(out)
    except DataError:
        return
    _require_another(out, source)
    if _first_lost(old, source, may_grow=False) is None:
        return  # without a look at its source, which may be far away
    merged = old.source.get("merged")
    for made_from in map(str, merged if isinstance(merged, list) else [old.source.get("path")]):
        is_gone = not _is_there(made_from)
        damaged = (one.path for one in source.merged or [source] if one.missing)
        is_depleted = not is_gone and any(_is_same(path, made_from) for path in damaged)
        if (is_gone or is_depleted) and (lost := _first_lost(old, source, may_grow=is_depleted)):
            raise OutputExistsError(
                f"{out} may be the only copy of {lost}: its source, {made_from}, "
                f"{'is gone' if is_gone else 'no longer has all of it'}. "
                "Open the pack as it is, choose another folder, or remove this one."
            )


def _require_another(out: Path, source: Source) -> None:
    """One pack can have two unrelated names, as when its bucket is also mounted or served on the web."""
    if not (packs := [one.path for one in source.merged or [source] if one.format == "pack"]):
        return
    write_whole(marker := out / f"{uuid.uuid4().hex}.marker", b"Does the source show this file too?\n")
    try:
        for path in packs:
            if _is_there(str(path / marker.name)):
                raise OutputExistsError(f"{out} is the source, {path}, by another name. Choose a new folder.")
    finally:
        remove(marker)


def _is_there(location: str) -> bool:
    """One that this user cannot reach counts as gone."""
    try:
        look_again(location)
        path = as_path(location)
        # Some stores keep a folder that has been emptied.
        return any(path.iterdir()) if is_remote(path) and path.is_dir() else path.exists()
    except (DataError, ImportError):
        return False


def _is_same(path: Path, other: str) -> bool:
    return str(path) == other if is_remote(path) or is_remote(other) else path.samefile(other)


def _first_lost(old: Manifest, source: Source, may_grow: bool) -> str | None:
    """Unrelated datasets share ids such as demo_0, so at another path only an episode of equal length is the same."""
    numbers = {name: number for number, name in enumerate(source.ids)}
    for name, length in zip(old.ids, old.lengths, strict=True):
        steps = source.lengths.item(numbers[name]) if name in numbers else -1
        if steps < length or (steps > length and not may_grow):
            return f"episode {name}"
    for key, stored in old.fields.items():
        if key not in source.columns:
            return repr(key)
        gaps = source.columns[key].gaps
        for position, (name, rows) in enumerate(zip(old.ids, stored.rows or old.lengths, strict=True)):
            held = stored.gaps[position].first_step if position in stored.gaps else rows
            if numbers[name] in gaps and gaps[numbers[name]].first_step < held:
                return f"{key!r} of episode {name}"
    return None
