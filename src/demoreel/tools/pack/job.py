"""What `pack` and `embed` share: both write a pack, and differ in how they treat frames."""

import operator
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from demoreel.dataset.dataset import Dataset
from demoreel.dataset.field import TASK
from demoreel.dataset.preparing import prepare_for_cluster
from demoreel.errors import DataError, OutputExistsError
from demoreel.formats.pack import MANIFEST, SHARDS, UNFINISHED
from demoreel.formats.pack.manifest import VERSION, NewerPackError, read_manifest
from demoreel.formats.pack.reader import is_whole
from demoreel.storage import limits
from demoreel.storage.cache import digest
from demoreel.storage.locations import is_remote
from demoreel.storage.outputs import output_path
from demoreel.tools.pack.plan import SHARD_NAME, PackPlan
from demoreel.tools.pack.replacing import require_no_loss
from demoreel.tools.pack.shards import Treatment
from demoreel.tools.writing.bucket import write_bucket
from demoreel.tools.writing.folder import write_folder
from demoreel.tools.writing.origin import Origin
from demoreel.tools.writing.progress import Report


class PackJob:
    """`treat` changes a field's lossless treatment, and `settings` is JSON that differs whenever its result would."""

    index_name = MANIFEST
    unfinished_name = UNFINISHED

    def __init__(self, origin: Origin, settings: dict[str, Any], treat: Callable[[Treatment], Treatment]) -> None:
        if not len(origin.given):
            raise ValueError(f"This selection of {origin.given.path} has no episode, so there is nothing to write.")
        self._origin = origin
        self._settings = settings
        self._treat = treat
        self._key = digest((VERSION, origin.fingerprint, settings))

    def write(self, out: str | os.PathLike[str], report: Report) -> Path:
        folder = output_path(out).absolute()
        self._origin.require_apart(folder)
        (write_bucket if is_remote(folder) else write_folder)(self, folder, report)
        return folder

    def is_done(self, out: Path) -> bool:
        try:
            manifest = read_manifest(out)
            return manifest.key == self._key and is_whole(out, manifest)
        except NewerPackError as error:
            raise OutputExistsError(f"{error}\n  Or choose another folder: this one is left as it is.") from None
        except (DataError, OSError):
            return False

    def require_replaceable(self, out: Path) -> None:
        require_no_loss(out, self._origin.data._source)

    def own_files(self, out: Path) -> list[Path]:
        return [file for file in (out / SHARDS).glob("*.arrow") if SHARD_NAME.fullmatch(file.name)]

    def plan(self) -> PackPlan:
        data, size = self._origin.data, self._settings["size"]
        keys = self._settings["fields"] or data.fields
        prepare_for_cluster(data, keys)
        treatments = [self._treat(_lossless(data, key, size)) for key in keys]
        return PackPlan(self._origin, self._key, self._settings, treatments)


def chosen_fields(data: Dataset, fields: Iterable[str] | None) -> list[str] | None:
    """In the source's order, with the task and the timestamps. None stands for all."""
    if fields is None:
        return None
    wanted = [fields] if isinstance(fields, str) else list(fields)
    if not wanted:
        raise ValueError("fields is empty. Name the fields to keep, or leave it out to keep all.")
    for key in wanted:
        data._source.column(key)
    kept = [key for key in data.fields if key in (*wanted, TASK, data._source.time_key)]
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


def _lossless(data: Dataset, key: str, size: tuple[int, int] | None) -> Treatment:
    field = data.fields[key]
    if field.kind == "text":
        return Treatment(key, field, "text")
    if field.dtype.hasobject:
        raise DataError(f"{data.path}: {key!r} holds Python objects, which a pack cannot. Choose the other fields.")
    if size is None or not field._is_picture:
        return Treatment(key, field, "raw")
    return Treatment(key, replace(field, shape=(*size, *field.shape[2:])), "raw", size)
