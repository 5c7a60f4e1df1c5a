"""Open a folder of scenes: find which frames each has, what they hold, and where their large values lie.

Each frame is its own file, so a bad one costs only its own step. Opening a dataset looks at one frame of each file
size. The first read of a scene indexes all its frames.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from demoreel.dataset.column import Column, DecodedColumn, Gap, Holes, starts_of
from demoreel.dataset.field import TEXT, Field, array_kind
from demoreel.dataset.small_columns import EpisodeValues, SmallColumn, SmallColumns, is_small
from demoreel.dataset.source import Source
from demoreel.errors import UNREADABLE, DamageError, Problem, counted
from demoreel.formats.scenes import META, scene_folders
from demoreel.runtime.executors import cache_by_cluster, map_shards
from demoreel.runtime.threads import Once, map_threads
from demoreel.storage import limits
from demoreel.storage.cache import Cache, Draft, Entry, digest
from demoreel.storage.decoding import blaming, get_entry
from demoreel.storage.documents import read_json
from demoreel.storage.file_errors import naming_os_errors
from demoreel.storage.files import SourceFile, children
from demoreel.storage.locations import FolderEntry, Location, scandir
from demoreel.storage.pickles import Extent, Pickled, PickledArray
from demoreel.storage.scattered import Span, looking_ahead

NOT_RAW = -1
_ABSENT = -1  # the size given to a file that is not there
_MAX_KEYS = 10_000
Faults = Mapping[int, Problem]  # why a step cannot be read
_TIME_KEY = "timestamp"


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


def _list_scene(folder: Location, cache: Cache) -> Scene:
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
        self._load = partial(_load, fields=fields, cache=cache)
        self._loads = [Once(partial(self._load, scene)) for scene in scenes]
        self.prepare = Once(self._load_all)

    def _load_all(self) -> None:
        cache_by_cluster(self._load, self.scenes, "Indexing scenes")
        map_threads(Once.__call__, self._loads, "Indexing scenes")

    def values(self, scene: int, key: str) -> SceneField:
        return self._loads[scene]()[key]


def _find_mismatch(path: str, key: str, layout: StoredArray | None, field: Field) -> Problem | None:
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
            if layout not in layouts[key] and (fault := _find_mismatch(file.path, key, layout, field)):
                faults[key].append((step, fault))
                continue
            number = layouts[key].setdefault(frame.layouts[key], len(layouts[key]))
            rows[key][step, ...] = frame.value(key) if key in small else (frame.offset(key), number)
    texts = {key: rows.pop(key).tolist() for key, field in fields.items() if field.kind == "text"}
    meta: dict[str, Any] = {"layouts": {key: list(found) for key, found in layouts.items()}, "faults": faults}
    return Draft({**meta, "texts": texts}, rows)


def read_scenes(path: Location) -> Source:
    folders = scene_folders(path)
    if not folders:
        raise DamageError(f"{path} holds no folder named scene<number>. Open the folder of one task.")
    cache = Cache(path)
    listed = map_shards(partial(_readable_scene, cache=cache), folders, "Listing scenes")
    scenes = [scene for scene in listed if isinstance(scene, Scene)]
    missing = [problem for problem in listed if isinstance(problem, Problem)]
    missing += [_summary(scene, scene.faults) for scene in scenes if scene.faults]
    lengths = np.array([len(scene.times) for scene in scenes], np.int64)
    starts, fields = starts_of(lengths), _fields(scenes)
    index = FrameIndex(scenes, fields, cache)
    small = SmallColumns(cache, None, [scene.fingerprint for scene in scenes])

    def seconds() -> Entry:
        return Entry({}, {"values": np.concatenate([scene.times for scene in scenes]) / 1000})

    columns: dict[str, Column] = {_TIME_KEY: SmallColumn(Field((), np.dtype(np.float64)), starts, seconds)}
    for key, field in fields.items():
        mismatches = [_find_mismatches(scene, key, field) for scene in scenes]
        missing += [_summary(scene, steps) for scene, steps in zip(scenes, mismatches, strict=True) if steps]
        faults = [{**scene.faults, **steps} for scene, steps in zip(scenes, mismatches, strict=True)]
        columns[f"stored/{key}" if key == _TIME_KEY else key] = (
            _small_column(key, field, starts, index, faults, small)
            if is_small(field)
            else _LargeColumn(key, field, starts, index, faults)
        )
    unread = {key for scene in scenes for key in scene.unread} - fields.keys()
    return Source(
        "scenes",
        path,
        [scene.folder.name for scene in scenes],
        lengths,
        columns,
        lambda scene: _meta(scenes[scene]),
        time_key=_TIME_KEY,
        missing=missing,
        notes=_stray_notes(path, folders),
        unread=dict.fromkeys(sorted(unread), "it is neither numbers nor text of one shape"),
        file_of=lambda scene: str(scenes[scene].folder),
        version=([(scene.meta, scene.fingerprint) for scene in scenes], list(map(str, missing))),
        files=lambda: (file for scene in scenes for file in (scene.meta, *scene.files)),
    )


class _LargeColumn(DecodedColumn):
    """Pictures and other large arrays, read from inside each frame's pickle by offset."""

    def __init__(self, key: str, field: Field, starts: np.ndarray, index: FrameIndex, faults: Sequence[Faults]) -> None:
        super().__init__(field, starts, _gaps(faults, starts))
        self._key = key
        self._index = index

    def prepare(self) -> None:
        self._index.prepare()

    def holes(self) -> Holes:
        return _holes(
            [self._index.values(scene, self._key).faults for scene in range(len(self.starts) - 1)], self.starts
        )

    def each(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        buffer = np.empty(0, np.uint8)
        scenes = self.starts.searchsorted(rows, side="right") - 1
        steps = zip(scenes.tolist(), (rows - self.starts[scenes]).tolist(), strict=True)
        for scene, step in looking_ahead(self._index.scenes[0].folder, steps, self._span):
            values, file = self._index.values(scene, self._key), self._index.scenes[scene].files[step]
            if step in values.faults:
                raise DamageError(values.faults[step])
            offset, number = values.rows[step].tolist()
            if offset == NOT_RAW:
                value = Frame(file).value(self._key)
            else:
                layout = values.layouts[number]
                if buffer.shape != layout.stored_shape or buffer.dtype != layout.stored_dtype:
                    buffer = np.empty(layout.stored_shape, layout.stored_dtype)
                file.open().read_into(offset, buffer.data.cast("B"))
                value = buffer.transpose(layout.axes)
            yield value.astype(self.field.dtype, copy=False)

    def _span(self, place: tuple[int, int]) -> list[Span]:
        scene, step = place
        offset = self._index.values(scene, self._key).rows.item(step, 0)
        return [(self._index.scenes[scene].files[step], offset, self.field.nbytes)]


def _small_column(
    key: str, field: Field, starts: np.ndarray, index: FrameIndex, faults: Sequence[Faults], small: SmallColumns
) -> Column:
    gaps = _gaps(faults, starts)

    def scenes() -> Iterator[EpisodeValues]:
        index.prepare()
        for scene, known in enumerate(faults):
            values = index.values(scene, key)
            unforeseen = [fault for step, fault in values.faults.items() if step not in known]
            readable = gaps[scene].first_step if scene in gaps else None
            yield DamageError(unforeseen[0]) if unforeseen else values.rows[:readable]

    return small.make(key, field, starts, scenes, gaps, _holes(faults, starts))


def _holes(faults: Sequence[Faults], starts: np.ndarray) -> Holes:
    firsts = zip(starts.tolist(), faults, strict=False)
    return Holes.of({start + step: fault for start, steps in firsts for step, fault in steps.items()})


def _gaps(faults: Sequence[Faults], starts: np.ndarray) -> dict[int, Gap]:
    """Return the faults that run on to the end of their scene, as gaps."""
    gaps = {}
    for scene, (steps, first) in enumerate(zip(faults, np.diff(starts).tolist(), strict=True)):
        while first - 1 in steps:
            first -= 1
        if first in steps:
            gaps[scene] = Gap(first, steps[first])
    return gaps


def _meta(scene: Scene) -> dict[str, Any]:
    scene.meta.require_unchanged()
    return read_json(scene.folder / META)


def _readable_scene(folder: Location, cache: Cache) -> Scene | Problem:
    """Return the scene, or why it is left out."""
    try:
        scene = _list_scene(folder, cache)
    except UNREADABLE as error:
        return Problem(f"{folder.name} is left out: {error}", parts=[error.problem.replace(episode=folder.name)])
    if scene.layouts:
        return scene
    text = f"{folder.name} is left out, as no frame is readable: {scene.faults[0]}"
    return Problem(text, parts=_at_steps(scene, scene.faults))


def _summary(scene: Scene, faults: dict[int, Problem]) -> Problem:
    text = f"{scene.folder.name}, {len(faults):,} of {counted(len(scene.times), 'frame')}: {faults[min(faults)]}"
    return Problem(text, parts=_at_steps(scene, faults))


def _at_steps(scene: Scene, faults: dict[int, Problem]) -> list[Problem]:
    return [fault.replace(episode=scene.folder.name, step=step) for step, fault in faults.items()]


def _fields(scenes: list[Scene]) -> dict[str, Field]:
    votes: defaultdict[str, Counter[StoredArray]] = defaultdict(Counter)
    for scene in scenes:
        frames = Counter(file.size for file in scene.files)
        for size, layouts in scene.layouts.items():
            for key, layout in layouts.items():
                votes[key][layout] += frames[size]
    return {key: _field(key, layouts) for key, layouts in votes.items()}


def _field(key: str, layouts: Counter[StoredArray]) -> Field:
    """Return what most frames hold, widened so that a number that is written as an int or as a float fits."""
    ((usual, _),) = layouts.most_common(1)
    if usual.dtype == TEXT:
        return Field(usual.shape, TEXT, "text")
    kind = array_kind(key, usual.shape, usual.dtype)
    alike = [
        other.dtype
        for other in layouts
        if other.shape == usual.shape and other.dtype.kind in ("buif" if kind == "numeric" else usual.dtype.kind)
    ]
    return Field(usual.shape, np.result_type(*alike), kind)


def _find_mismatches(scene: Scene, key: str, field: Field) -> dict[int, Problem]:
    sizes = {size for size, layouts in scene.layouts.items() if _find_mismatch("", key, layouts.get(key), field)}
    return {
        step: fault
        for step, file in enumerate(scene.files if sizes else [])
        if file.size in sizes and step not in scene.faults
        if (fault := _find_mismatch(file.path, key, scene.layouts[file.size].get(key), field))
    }


def _stray_notes(path: Location, folders: list[Location]) -> list[Problem]:
    strays = {child for child in children(path) if child.name.startswith("scene")} - set(folders)
    return [Problem(f"{stray.name} is not read: a scene is a folder named scene<number>.") for stray in sorted(strays)]
