"""Find which frames a scene has, what they hold, and where their large values lie.

Opening a dataset looks at one frame of each file size. The first read of a scene indexes all its frames.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from demoreel.dataset.field import TEXT, Field
from demoreel.dataset.small_columns import is_small
from demoreel.errors import DamageError, Problem
from demoreel.formats.scenes import META
from demoreel.runtime.executors import cache_by_cluster
from demoreel.runtime.threads import Once, map_threads
from demoreel.storage import limits
from demoreel.storage.cache import Cache, Draft, digest
from demoreel.storage.decoding import blaming, get_entry
from demoreel.storage.documents import read_json
from demoreel.storage.file_errors import naming_os_errors
from demoreel.storage.files import SourceFile
from demoreel.storage.locations import FolderEntry, Location, scandir
from demoreel.storage.pickles import Extent, Pickled, PickledArray
from demoreel.storage.scattered import looking_ahead

NOT_RAW = -1
_ABSENT = -1  # the size given to a file that is not there
_MAX_KEYS = 10_000


class StoredArray(NamedTuple):
    """How a value is stored: its bytes hold `stored_shape` in C order, and it is their transpose by `axes`."""

    stored_shape: tuple[int, ...]
    stored_dtype: str
    axes: tuple[int, ...]

    @classmethod
    def from_json(cls, parts: list[Any]) -> "StoredArray":
        return cls(tuple(parts[0]), parts[1], tuple(parts[2]))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.stored_shape[axis] for axis in self.axes)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.stored_dtype).newbyteorder("=")


class Frame:
    """One frame's file, seen as flat keys. Its large arrays are located, and read only when they are asked for."""

    def __init__(self, file: SourceFile) -> None:
        self._pickled = Pickled(file)
        if not isinstance(self._pickled.outline, dict):
            raise DamageError(
                f"{file.path} holds no dict of a frame's values. Restore the file that the recorder wrote."
            )
        self.layouts: dict[str, StoredArray] = {}
        self.unread: list[str] = []
        self._values: dict[str, PickledArray | np.ndarray] = {}
        for count, (key, value) in enumerate(_flatten(self._pickled.outline, "", file.path, 1)):
            limits.require_within(file.path, "keys", count, _MAX_KEYS)
            if value is not None and not isinstance(value, dict):
                if key in self._values:
                    raise DamageError(f"{file.path} has two values that would both be the field {key!r}. Rename one.")
                self._add(key, value, file.path)

    def offset(self, key: str) -> int:
        """Return where the value's bytes lie in the file, or NOT_RAW."""
        payload = getattr(self._values[key], "payload", None)
        return payload.offset if isinstance(payload, Extent) else NOT_RAW

    def value(self, key: str) -> np.ndarray:
        value = self._values[key]
        return value if isinstance(value, np.ndarray) else np.asarray(self._pickled.whole(value))

    def _add(self, key: str, value: Any, where: str) -> None:
        if isinstance(value, PickledArray) and value.dtype is not None and value.dtype.kind in "buif":
            limits.require_step_size(where, value.shape, value.dtype.itemsize)
            self._values[key], self.layouts[key] = value, StoredArray(value.shape, value.dtype.str, value.axes)
        elif (array := self._plain_array(value)) is not None:
            self._values[key] = array
            self.layouts[key] = StoredArray(array.shape, array.dtype.str, tuple(range(array.ndim)))
        else:
            self.unread.append(key)

    def _plain_array(self, value: Any) -> np.ndarray | None:
        """Return a number, a text or a rectangular list of either as an array, and None for anything else."""
        if isinstance(value, Extent | bytes) or (isinstance(value, PickledArray) and value.dtype is None):
            return None
        value = self._pickled.whole(value)
        if _claimed_items(value) > limits.MAX_EPISODE_STEPS:
            return None
        try:
            array = np.asarray(value)
        except ValueError:  # ragged
            return None
        if array.dtype.kind in "UO":
            array = np.array(value, TEXT)
            return array if all(isinstance(item, str) for item in array.flat) else None
        return array if array.dtype.kind in "buif" else None


def _frame_or_fault(file: SourceFile) -> Frame | Problem:
    """Return the frame, or why it is damaged. That is cached, so a failure that may pass is raised instead."""
    try:
        return Frame(file)
    except DamageError as error:
        return error.problem.replace(file=file.path)


def _flatten(values: dict[Any, Any], prefix: str, where: str, depth: int) -> Iterator[tuple[str, Any]]:
    limits.require_depth(where, depth)
    for name, value in values.items():
        if isinstance(name, str | int):
            yield f"{prefix}{name}", value
            if isinstance(value, dict):
                yield from _flatten(value, f"{prefix}{name}/", where, depth + 1)


def _claimed_items(value: Any) -> int:
    """Count the items of nested lists. Lists that share their rows can stand for far more than the file holds."""
    return len(value) * _claimed_items(value[0]) if isinstance(value, list | tuple) and value else np.size(value)


@dataclass(frozen=True)
class Scene:
    """One scene's folder. `files` and `times` have an entry for each step, and a step in `faults` is unreadable."""

    folder: Location
    times: list[int]  # Unix milliseconds
    files: list[SourceFile]
    meta: SourceFile
    fingerprint: str  # of `files`
    faults: dict[int, Problem]
    layouts: dict[int, dict[str, StoredArray]]  # by file size
    unread: list[str]


def list_scene(folder: Location, cache: Cache) -> Scene:
    """List a scene's frames, and open one of each file size.

    That is enough, since a frame that is cut off or has other keys nearly always differs in size.
    """
    meta, times = SourceFile.at(folder / META), _kept_times(folder / META)
    with naming_os_errors(folder), scandir(folder) as entries:
        present = {entry.name.lower(): entry for entry in entries}
    files = [_frame_file(folder, f"{time}.npy", present) for time in times]
    fingerprint = digest(files)
    found = cache.load(("scene", folder.name), fingerprint, lambda: Draft(_probe_frames(files))).meta
    layouts = {
        size: {key: StoredArray.from_json(parts) for key, parts in kind.items()} for size, kind in found["layouts"]
    }
    return Scene(folder, times, files, meta, fingerprint, dict(found["faults"]), layouts, found["unread"])


def _kept_times(path: Location) -> list[int]:
    meta = read_json(path)
    with blaming(path):
        times = get_entry(meta, "timestamps", list[int])
        start, stop = get_entry(meta, "start_time", float), get_entry(meta, "stop_time", float)
        if max(map(abs, times), default=0) >= 2**53:
            raise ValueError("timestamps is not a list of whole milliseconds")
    kept = sorted(time for time in times if start <= time <= stop)
    if not kept:
        raise DamageError(f"{path} lists no frame between its start_time and stop_time.", "empty-episode", file=path)
    return kept


def _frame_file(folder: Location, name: str, present: dict[str, FolderEntry]) -> SourceFile:
    try:
        status = present[name].stat()
    except (KeyError, OSError):
        return SourceFile(str(folder / name), _ABSENT, 0, 0)
    return SourceFile(present[name].path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _probe_frames(files: list[SourceFile]) -> dict[str, Any]:
    layouts: dict[int, dict[str, StoredArray]] = {}
    faults, unread = [], set()
    for step, file in enumerate(files):
        if file.size not in layouts:
            if isinstance(frame := _frame_or_fault(file), Problem):
                faults.append((step, frame))
            else:
                layouts[file.size] = frame.layouts
                unread.update(frame.unread)
    return {"layouts": list(layouts.items()), "faults": faults, "unread": sorted(unread)}


@dataclass(frozen=True)
class SceneField:
    """One field of one scene. For a large field, a row of `rows` is an offset and a position in `layouts`."""

    rows: np.ndarray
    layouts: list[StoredArray]
    faults: dict[int, Problem]  # by step


class FrameIndex:
    """The small values of every frame, and where its large ones lie. Each scene is indexed when it is first read."""

    def __init__(self, scenes: list[Scene], fields: Mapping[str, Field], cache: Cache) -> None:
        self.scenes = scenes
        self._loads = [Once(partial(_load, scene, fields, cache)) for scene in scenes]
        self.prepare = Once(partial(self._load_all, fields, cache))

    def _load_all(self, fields: Mapping[str, Field], cache: Cache) -> None:
        cache_by_cluster(partial(_load, fields=fields, cache=cache), self.scenes, "Indexing scenes")
        map_threads(Once.__call__, self._loads, "Indexing scenes")

    def values(self, scene: int, key: str) -> SceneField:
        return self._loads[scene]()[key]


def find_mismatch(path: str, key: str, layout: StoredArray | None, field: Field) -> Problem | None:
    """Return why a frame cannot give this field, or None if it can. Pictures may differ in height and width."""
    if layout is None:
        return Problem(f"{path} has no value for {key!r}.", "missing-field", file=path)
    free = 2 if field.is_picture else 0
    if len(layout.axes) == len(field.shape) and layout.shape[free:] == field.shape[free:]:
        same_kind = layout.dtype.kind == field.dtype.kind
        if np.can_cast(layout.dtype, field.dtype) and (same_kind or field.kind == "numeric"):
            return None
    text = f"{path} has {key!r} as {layout.dtype} {layout.shape}, but other frames as {field.dtype} {field.shape}."
    return Problem(text, "changing-field", file=path)


def _load(scene: Scene, fields: Mapping[str, Field], cache: Cache) -> dict[str, SceneField]:
    entry = cache.load(("index", scene.folder.name), (scene.fingerprint, fields), lambda: _build(scene, fields))
    return {
        key: SceneField(
            entry.arrays[key] if key in entry.arrays else np.array(entry.meta["texts"][key], object),
            [StoredArray.from_json(parts) for parts in entry.meta["layouts"][key]],
            dict(entry.meta["faults"][key]),
        )
        for key in fields
    }


def _build(scene: Scene, fields: Mapping[str, Field]) -> Draft:
    steps, small = len(scene.files), {key for key, field in fields.items() if is_small(field)}
    rows = {
        key: np.full((steps, *field.shape), "" if field.kind == "text" else 0, field.dtype)
        if key in small
        else np.zeros((steps, 2), np.int64)
        for key, field in fields.items()
    }
    layouts: dict[str, dict[StoredArray, int]] = {key: {} for key in fields}
    faults: dict[str, list[tuple[int, Problem]]] = {key: [] for key in fields}
    for step, file in enumerate(
        looking_ahead(scene.folder, scene.files, lambda file: [(file, 0, 1), (file, file.size - 1, 1)])
    ):
        if isinstance(frame := _frame_or_fault(file), Problem):
            for key in fields:
                faults[key].append((step, frame))
            continue
        for key, field in fields.items():
            layout = frame.layouts.get(key)
            if layout not in layouts[key] and (fault := find_mismatch(file.path, key, layout, field)):
                faults[key].append((step, fault))
                continue
            number = layouts[key].setdefault(frame.layouts[key], len(layouts[key]))
            rows[key][step, ...] = frame.value(key) if key in small else (frame.offset(key), number)
    texts = {key: rows.pop(key).tolist() for key, field in fields.items() if field.kind == "text"}
    meta: dict[str, Any] = {"layouts": {key: list(found) for key, found in layouts.items()}, "faults": faults}
    return Draft({**meta, "texts": texts}, rows)
