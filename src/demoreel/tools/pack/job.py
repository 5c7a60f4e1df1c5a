"""What `pack` and `embed` share: both write a pack, and differ in how they treat frames."""

import operator
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from demoreel.dataset.field import TASK
from demoreel.dataset.locations import locations_of, single_sources
from demoreel.dataset.preparing import prepare_for_cluster
from demoreel.dataset.view import View
from demoreel.errors import DamageError, DataError, OutputExistsError
from demoreel.formats.pack import MANIFEST, SHARDS, UNFINISHED
from demoreel.formats.pack.manifest import VERSION, NewerPackError, read_manifest
from demoreel.formats.pack.reader import is_whole
from demoreel.formats.pack.writer import Treatment
from demoreel.output.progress import Report
from demoreel.output.transaction import Plan, write_in_place
from demoreel.storage import limits
from demoreel.storage.cache import digest
from demoreel.storage.locations import Location, look_again
from demoreel.storage.outputs import output_path, require_apart, require_unaliased
from demoreel.tools.origin import Origin
from demoreel.tools.pack.plan import SHARD_NAME, PackPlan
from demoreel.tools.pack.replacing import require_no_loss


class PackJob:
    """`treat` changes a field's lossless treatment, and `settings` is JSON that differs whenever its result would."""

    index_name = MANIFEST
    unfinished_name = UNFINISHED

    def __init__(
        self, origin: Origin, settings: dict[str, Any], treat: Callable[[Treatment], Treatment], overwrite: bool
    ) -> None:
        if not len(origin.given):
            raise ValueError(f"This selection of {origin.given.path} has no episode, so there is nothing to write.")
        self._origin = origin
        self._settings = settings
        self._treat = treat
        self._overwrite = overwrite
        self._key = digest((VERSION, origin.fingerprint, settings))

    def write(self, out: str | os.PathLike[str], report: Report) -> Path:
        folder = output_path(out).absolute()
        for path in (folder, folder / SHARDS):  # which may be a link to another disk
            require_apart(locations_of(self._origin.given), path)
        write_in_place(self, folder, report)
        return folder

    def is_done(self, out: Location) -> bool:
        look_again(out)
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
        for source in single_sources(data.source):
            if source.format == "pack":
                require_unaliased(out, source.path, out, source.path)
        if not self._overwrite and old.key != self._key:
            require_no_loss(out, data, self._settings["fields"] or data.fields)

    def own_parts(self, out: Location) -> set[str]:
        look_again(out)
        return {f"{SHARDS}/{file.name}" for file in (out / SHARDS).glob("*.arrow") if SHARD_NAME.fullmatch(file.name)}

    def unused_parts(self, out: Location) -> set[str]:
        look_again(out)
        with suppress(DamageError):  # a manifest that cannot be read may use any
            used = read_manifest(out).shards() if (out / MANIFEST).exists() else ()
            return self.own_parts(out) - {f"{SHARDS}/{shard.file}" for shard in used}
        return set()

    def plan(self) -> PackPlan:
        data, size = self._origin.data, self._settings["size"]
        keys = self._settings["fields"] or data.fields
        prepare_for_cluster(data, keys)
        treatments = [self._treat(_lossless(data, key, size)) for key in keys]
        return PackPlan(self._origin, self._key, self._settings, treatments)


def chosen_fields(data: View, fields: Iterable[str] | None) -> list[str] | None:
    """In the source's order, with the task and the timestamps. None stands for all."""
    if fields is None:
        return None
    wanted = [fields] if isinstance(fields, str) else list(fields)
    if not wanted:
        raise ValueError("fields is empty. Name the fields to keep, or leave it out to keep all.")
    for key in wanted:
        data.source.column(key)
    kept = [key for key in data.fields if key in (*wanted, TASK, data.source.time_key)]
    return None if len(kept) == len(data.fields) else kept


def checked_size(size: tuple[int, int] | None) -> tuple[int, int] | None:
    if size is None:
        return None
    try:
        height, width = map(operator.index, size)
    except (TypeError, ValueError):
        height = width = 0
    if min(height, width) < 1 or height * width > limits.MAX_IMAGE_PIXELS:
        raise ValueError(f"size is (height, width), from 1 to {limits.MAX_IMAGE_PIXELS:,} pixels in all, not {size!r}.")
    return height, width


def _lossless(data: View, key: str, size: tuple[int, int] | None) -> Treatment:
    field = data.fields[key]
    if field.kind == "text":
        return Treatment(key, field, "text")
    if field.dtype.hasobject:
        raise DataError(f"{data.path}: {key!r} holds Python objects, which a pack cannot. Choose the other fields.")
    if size is None or not field.is_picture:
        return Treatment(key, field, "raw")
    return Treatment(key, replace(field, shape=(*size, *field.shape[2:])), "raw", size)
